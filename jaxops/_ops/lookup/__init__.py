"""`searchsorted`, `isin` and `index_of`."""
