"""Verification, the compiled loop, and the host code that keeps its slots full."""
