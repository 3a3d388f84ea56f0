"""`nonzero` and `masked_select`."""
