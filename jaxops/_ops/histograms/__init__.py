"""`histogram`, `histogramdd`, `histogram_bin_edges` and `histogram_bin_index`."""
