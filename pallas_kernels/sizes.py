"""Integer arithmetic on array sizes."""

import numpy as np
from jax import export


def select_index_dtype(size: int) -> np.dtype:
    """int32 if it can index `size` elements with headroom for one more tile, else int64."""
    is_small = not export.is_symbolic_dim(size) and size < 2**31 - 2**24
    return np.dtype(np.int32 if is_small else np.int64)


def floor_power_of_two(x: int) -> int:
    """The largest power of two that is at most `x`, or 1."""
    return 1 << max(x, 1).bit_length() - 1


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
