"""Users' prompts, corpora that the target wrote, and their cached features."""
