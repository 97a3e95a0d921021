"""Timing, here or on a server, and the cost model."""
