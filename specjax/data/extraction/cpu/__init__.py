"""Goes on the PYTHONPATH of vLLM, so it holds the connector and nothing else."""
