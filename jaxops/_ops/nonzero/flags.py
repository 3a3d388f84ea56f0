"""The jitted implementations of `nonzero` and `masked_select`."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._algorithms.compaction.operation import compact_rows
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._core import sharding, tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics.indexing import unravel_index
from jaxops._ops.slices import SliceArrays, SliceSpec


@tracing.jit_implementation(0)
def count_nonzero(request: ImplementationRequest, x: Array) -> Array:
    return compact_rows(
        request, Predicate.IS_NONZERO, 0, sharding.replicate_axes(x).ravel()
    ).flag_count


@tracing.jit_implementation(0, 1)
def find_nonzero(
    request: ImplementationRequest, size: int, x: Array, fill_values: tuple[Array, ...] | None
) -> tuple[Array, ...]:
    """`fill_values` has an entry per axis. None means -1, the padding that compaction writes."""
    keys = sharding.replicate_axes(lax.stop_gradient(x)).ravel()
    flat_indices = compact_rows(request, Predicate.IS_NONZERO, size, keys).indices
    if fill_values is None and x.ndim == 1:
        return (flat_indices,)
    fills = fill_values or (jnp.array(-1),) * x.ndim
    return tuple(
        jnp.where(flat_indices < 0, fill.astype(index.dtype), index)
        for index, fill in zip(unravel_index(flat_indices, x.shape), fills, strict=True)
    )


@tracing.jit_implementation(0)
def select_values(spec: SliceSpec, arrays: SliceArrays) -> tuple[Array, Array, Array]:
    x, mask, fill_value = arrays
    flags = spec.flatten_mask(mask, x)
    assert flags is not None
    compact = functools.partial(compact_rows, spec.request, Predicate.IS_NONZERO, spec.size, flags)
    if spec.axis is None:
        values, indices, *_, count = compact(None, fill_value, spec.move_slices_last(x))
        return values, indices, count
    _, indices, *_, count = compact()
    return spec.gather_slices(x, indices, fill_value), indices, count
