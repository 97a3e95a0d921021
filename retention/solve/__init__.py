"""From a trace's tables to the best timeouts, with their proofs."""
