"""Logs in, one `Trace` of integer arrays out.

sources (files) → rows → formats → collector → reading → trie → Trace
"""
