"""A logged request, as the token ids that the model saw. Imports no JAX."""
