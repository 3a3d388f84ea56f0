"""The inverse of compaction: expands run lengths into the run that covers each position."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.compaction import xla
from jaxops._core import dispatch, invalid_values, sharding, tracing
from jaxops._core.deferred import call_deferred
from jaxops._numerics.bitset import Bitset
from jaxops._numerics.indexing import gather_values, take


def _expand_row(spec: tuple[int, np.dtype], counts: Array) -> Array:
    """The run index of each position, or -1 past the last run."""
    size, dtype = spec
    if 0 in (size, counts.size):
        return jnp.full(size, -1, dtype)
    # Clamped and in 64 bits, the sum cannot overflow.
    counts = jnp.minimum(counts.astype(np.uint64), jnp.asarray(size, np.uint64))
    stops = jnp.cumsum(counts)
    starts = jnp.minimum(stops - counts, jnp.asarray(size, np.uint64)).astype(dtype)
    is_present = (counts > 0) & (starts < size)
    # A bit at each start makes the prefix sum over the positions 32 times shorter.
    bits = is_present.astype(np.uint32) << (starts & 31).astype(np.uint32)
    words = jnp.zeros((size + 31) // 32, np.uint32).at[starts >> 5].add(bits, mode="drop")
    present_runs = xla.select_by_scatter(
        is_present, Bitset.from_mask(is_present, dtype), counts.size, -1, drops_unflagged=True
    )
    ranks = jnp.maximum(Bitset(words, dtype).compute_inclusive_sum(size) - 1, 0)
    is_covered = jnp.arange(size, dtype=np.uint64) < stops[-1]
    return jnp.where(is_covered, take(present_runs, ranks), -1)


@tracing.jit_implementation(0, 1)
def decode_rows(
    size: int, error_message: str | None, values: Array, counts: Array, fill_value: Array
) -> Array:
    """`error_message` is set if `counts` is traced, and so not validated."""
    values = sharding.replicate_axes(values, [values.ndim - 1])
    counts = sharding.replicate_axes(counts, [counts.ndim - 1])
    if values.shape != jnp.broadcast_shapes(values.shape, counts.shape):
        values, _ = jnp.broadcast_arrays(values, counts)
    counts = sharding.broadcast_like(counts, jax.typeof(values).update(dtype=counts.dtype))
    dispatch.log_algorithm("run_length_decode", "xla/bitset", f"expands {counts.shape[-1]} runs")
    spec = size, tracing.get_default_int()
    run_indices = call_deferred(_expand_row, spec, counts, counts.ndim - 1, runs_per_shard=True)
    decoded = gather_values(values, run_indices, fill_value.astype(values.dtype))
    is_invalid = (counts < 0).any(-1, keepdims=True)
    return invalid_values.report_and_fill(is_invalid, error_message, decoded)
