"""Stable sorts: the counting sort, and the radix sort that repeats it."""
