"""Sorts rows of integers, by a sorting network if they are short."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.sizes import is_static

# Measured on the CPU: XLA's fixed cost per sorted row dominates below this.
_MAX_NETWORK_LENGTH = 4


def sort_short_rows(rows: Array) -> Array:
    """Up to 32 bits, XLA's stable sort is the faster on the CPU: it sorts long rows by radix."""
    length = rows.shape[-1]
    if not is_static(length) or length > _MAX_NETWORK_LENGTH:
        return lax.sort(rows, is_stable=rows.dtype.itemsize <= 4)
    columns = jnp.split(rows, length, axis=-1)
    for step in range(length):  # an odd-even transposition network
        for i in range(step % 2, length - 1, 2):
            pair = columns[i : i + 2]
            columns[i : i + 2] = lax.min(*pair), lax.max(*pair)
    return jnp.concatenate(columns, axis=-1)
