"""`Tally` and `StreamingHistogram`, and the additive encodings that are their leaves."""
