"""The histogram family: maps each element to a bin, and reduces per bin."""
