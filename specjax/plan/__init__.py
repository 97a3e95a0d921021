"""Which drafter to serve at which load, and the settings that say so to an engine."""
