"""What a running server needs: the run-time class, and engines' settings."""
