"""The operations that the primitive runs, and their XLA implementations."""
