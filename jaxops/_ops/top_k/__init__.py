"""`top_k`, `kth_value` and `top_p_threshold`."""
