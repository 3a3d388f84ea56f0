"""`unique` and `unique_all`."""
