"""Verification, the compiled round, the scheduler and replay."""
