"""`quantile` and `median`."""
