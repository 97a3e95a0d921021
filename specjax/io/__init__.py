"""Users' files, stored formats, provenance and the user-error type. Imports no JAX."""
