"""Hidden states that an engine extracts, for targets whose layers we never load."""
