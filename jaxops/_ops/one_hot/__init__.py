"""`one_hot`."""
