"""The jitted implementations of `nonzero` and `masked_select`."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops._algorithms.compaction.operation import (
    Compaction,
    CompactionOperands,
    CompactionOutputs,
    compact_rows,
    gather_slices,
)
from jaxops._algorithms.compaction.predicates import IsNonzero
from jaxops._core import sharding, tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics.indexing import unravel_index


def _compact_flattened(
    request: ImplementationRequest,
    size: int,
    keys: Array,
    values: Array | None = None,
    fill_value: Array | None = None,
) -> CompactionOutputs:
    keys = sharding.replicate_axes(keys)
    if values is not None:
        keys, values = jnp.broadcast_to(keys, values.shape), sharding.replicate_axes(values).ravel()
    fill_value = jnp.zeros((), keys.dtype) if fill_value is None else fill_value
    operation = Compaction(IsNonzero(), size, -1, tracing.get_default_int(), request)
    return compact_rows(operation, CompactionOperands(keys.ravel(), None, fill_value, values))


@tracing.jit_implementation(0)
def count_nonzero(request: ImplementationRequest, x: Array) -> Array:
    return _compact_flattened(request, 0, x).flag_count


@tracing.jit_implementation(0, 1)
def find_nonzero(
    request: ImplementationRequest, size: int, x: Array, fill_values: tuple[Array, ...] | None
) -> tuple[Array, ...]:
    """`fill_values` has an entry per axis. None means -1, the padding that compaction writes."""
    flat_indices = _compact_flattened(request, size, lax.stop_gradient(x)).indices
    if fill_values is None and x.ndim == 1:
        return (flat_indices,)
    fills = fill_values or (jnp.array(-1),) * x.ndim
    return tuple(
        jnp.where(flat_indices < 0, fill.astype(index.dtype), index)
        for index, fill in zip(unravel_index(flat_indices, x.shape), fills, strict=True)
    )


@tracing.jit_implementation(0, 1, 2)
def select_values(
    request: ImplementationRequest,
    size: int,
    axis: int | None,
    x: Array,
    mask: Array,
    fill_value: Array,
) -> tuple[Array, Array, Array]:
    if axis is None or x.ndim == 1:
        outputs = _compact_flattened(request, size, mask, x, fill_value)
        return outputs.values, outputs.indices, outputs.flag_count
    outputs = _compact_flattened(request, size, jnp.broadcast_to(mask, (x.shape[axis],)))
    return gather_slices(x, axis, outputs.indices, fill_value), outputs.indices, outputs.flag_count
