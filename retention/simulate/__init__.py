"""Replays of a trace, which share no code with the solvers."""
