"""Drafters on disk."""
