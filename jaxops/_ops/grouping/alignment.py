"""The jitted implementation of `align_groups`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._algorithms.sort.counting import CountingSortOutputs
from jaxops._core import dispatch, invalid_values, sharding, tracing
from jaxops._numerics.indexing import gather_values, search_sorted, take


def get_max_block_count(element_count: int, group_count: int, block_size: int) -> int:
    """Each group that is not empty has at most `block_size - 1` elements of padding."""
    padding = jax.core.min_dim(element_count, group_count) * (block_size - 1)
    return (element_count + padding) // block_size


@tracing.jit_implementation(0, 1)
def align_to_blocks(
    block_size: int, error_message: str | None, groups: CountingSortOutputs
) -> tuple[Array, ...]:
    """Returns the fields of `AlignedGroups`. `error_message` is set if `groups` is traced."""
    dispatch.log_algorithm("align_groups", "xla/search", f"aligns {groups.sizes.size} groups")
    dtype = tracing.get_default_int()
    order, inverse, sizes, rank = (sharding.replicate_axes(x).astype(dtype) for x in groups)
    starts, offsets = (
        jnp.cumulative_sum(x, dtype=dtype, include_initial=True)
        for x in (sizes, sizes + -sizes % block_size)
    )
    block_count = get_max_block_count(order.size, sizes.size, block_size)
    block_starts = block_size * jnp.arange(block_count, dtype=dtype)
    block_groups = _find_groups(offsets, block_starts)
    first_sources = take(starts - offsets, block_groups) + block_starts
    sources = first_sources[:, None] + jnp.arange(block_size, dtype=dtype)
    group_stops = take(starts, jnp.minimum(block_groups + 1, sizes.size))
    sources = jnp.where(sources < group_stops[:, None], sources, -1).ravel()
    aligned_inverse = jnp.where(rank >= 0, take(offsets, _find_groups(starts, inverse)) + rank, -1)
    outputs = (
        gather_values(order, sources, dtype.type(-1)),
        sharding.reshape_like(aligned_inverse, groups.inverse),
        offsets,
        jnp.where(block_groups < sizes.size, block_groups, -1),
    )
    return invalid_values.report_and_fill((sizes < 0).any(), error_message, outputs)


def _find_groups(starts: Array, indices: Array) -> Array:
    """The last group that starts at or before each index, which skips the empty ones."""
    return search_sorted(starts, indices, "scan_unrolled").astype(starts.dtype) - 1
