"""The model that is being served: its configuration, weights, decoder and chat template."""
