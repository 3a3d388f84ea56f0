"""`run_length_encode`, `run_length_decode` and `unique_consecutive`."""
