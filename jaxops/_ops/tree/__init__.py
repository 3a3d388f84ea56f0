"""`tree.histogram` and `tree.quantile`."""
