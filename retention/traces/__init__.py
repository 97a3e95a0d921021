"""Logs in, one `Trace` of integer arrays out.

sources (files, archives) → rows (JSON, CSV, Parquet) → formats → reading → trie → Trace
"""
