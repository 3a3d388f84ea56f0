"""The six comparisons."""
