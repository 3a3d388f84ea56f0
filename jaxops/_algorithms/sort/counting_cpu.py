"""Ranks ids on the CPU, in a scalar loop."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops._numerics.indexing import read_element, write_element
from pallas_kernels.sizes import select_index_dtype


def rank_keys(keys: Array, group_count: int) -> tuple[Array, Array]:
    """Each key's rank among the equal keys of its row, and each row's group sizes."""
    batch_shape = keys.shape[:-1]
    row_count = math.prod(batch_shape)
    dtype = select_index_dtype(max(keys.size, row_count * group_count))
    row_offsets = group_count * jnp.arange(row_count, dtype=dtype).reshape(*batch_shape, 1)
    counter_indices = (keys + row_offsets).ravel()

    def rank_key(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        sizes, ranks = state
        index = read_element(counter_indices, i)[0]
        sizes = write_element(sizes, index, read_element(sizes, index) + 1)
        # Read the updated counter: using the old value makes XLA copy `sizes` in every iteration.
        return sizes, write_element(ranks, i, read_element(sizes, index) - 1)

    empty = (jnp.zeros(row_count * group_count, dtype), jnp.zeros(keys.size, dtype))
    sizes, ranks = lax.fori_loop(dtype.type(0), dtype.type(keys.size), rank_key, empty)
    return ranks.reshape(keys.shape), sizes.reshape(*batch_shape, group_count)
