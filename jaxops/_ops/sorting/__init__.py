"""`sort` and `argsort`."""
