"""Exact arithmetic, sort keys and indexing, shared by the algorithms."""
