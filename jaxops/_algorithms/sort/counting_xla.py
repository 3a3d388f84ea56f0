"""A counting sort from XLA's sort and scatter, for accelerators and for XLA's partitioner."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.bitset import Bitset
from jaxops._numerics.indexing import scatter_permutation, take
from jaxops._numerics.sizes import is_static
from pallas_kernels.sizes import select_index_dtype


def rank_keys(keys: Array, group_count: int) -> tuple[Array, Array, Array]:
    """For one row: each key's rank among its equals, the group sizes, and the sorted order."""
    index = jnp.arange(keys.size, dtype=select_index_dtype(keys.size))
    if is_static(group_count):  # a radix sort makes a pass per byte
        keys = keys.astype(np.min_scalar_type(group_count))
    sorted_keys, order = lax.sort((keys, index), num_keys=1, is_stable=True)
    groups = jnp.arange(group_count + 1, dtype=keys.dtype)
    if is_static(keys.size):
        starts = jnp.searchsorted(sorted_keys, groups, method="scan_unrolled").astype(index.dtype)
    else:  # a binary search needs a static length
        starts = jnp.zeros(groups.shape, index.dtype).at[keys + 1].add(1).cumsum()
    ranks = scatter_permutation(index - take(starts, sorted_keys.astype(np.int32)), order)
    return ranks, jnp.diff(starts), order


def assign_destinations(
    keys: Array, ranks: Array, sizes: Array, capacity: Array | None
) -> tuple[Array, Array, Array, Array]:
    """One row's order, inverse, sizes and ranks. The last of `sizes` is the discard group."""
    if capacity is None:
        is_kept = keys < sizes.size - 1
    else:
        limits = jnp.append(jnp.minimum(capacity.astype(np.uint64), keys.size), np.uint64(0))
        sizes = jnp.minimum(sizes, limits.astype(sizes.dtype))
        is_kept = ranks < take(sizes, keys)
    inverse = take(jnp.cumsum(sizes, dtype=sizes.dtype) - sizes, keys) + ranks
    if capacity is not None:
        dropped = Bitset.from_mask(~is_kept, ranks.dtype)
        dropped_rank = dropped.compute_inclusive_sum(keys.size) - 1
        inverse = jnp.where(is_kept, inverse, keys.size - dropped.total + dropped_rank)
    order = scatter_permutation(jnp.arange(keys.size, dtype=ranks.dtype), inverse)
    return order, inverse, sizes[:-1], jnp.where(is_kept, ranks, -1)
