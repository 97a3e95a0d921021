"""Evicts by a pool's table in a live server, and holds the plug-ins for engines.

`export` copies this package, under another name, into an engine's environment. So it imports the
standard library alone, and its own modules by relative names.

table → leaves → ranking → plugin (with identity and lookup_log) → vllm, sglang
"""
