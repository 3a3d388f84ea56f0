"""`segment_reduce`."""
