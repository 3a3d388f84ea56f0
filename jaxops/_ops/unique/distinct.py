"""The jitted implementation of `unique` and `unique_all`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.compaction.operation import Compaction, CompactionOperands, compact_rows
from jaxops._algorithms.compaction.predicates import IsNonzero
from jaxops._core import dispatch, sharding, tracing, validation
from jaxops._core.dispatch import Algorithm, ImplementationRequest
from jaxops._core.primitive import apply_operation
from jaxops._numerics.indexing import gather_values
from jaxops._numerics.sizes import is_static
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.segments.reductions import Segments
from jaxops._ops.unique import words
from jaxops._ops.unique.operation import UniqueBySorting, UniqueOperands, UniqueOutputs

_MAX_KEYS_PER_ELEMENT = 2  # beyond this, sorting is faster than counting
_MAX_KEY_COUNT_FOR_SYMBOLIC_SIZE = 1 << 16


class UniqueSpec(NamedTuple):
    size: int
    axis: int | None  # None unless slices are compared
    upper_range: int | None
    index_dtype: np.dtype
    requested_outputs: tuple[str, ...]  # fields of `UniqueOutputs`; the others are None
    request: ImplementationRequest


def _should_count(spec: UniqueSpec, x: Array) -> bool:
    if spec.axis is not None or jnp.iscomplexobj(x):
        return False
    limit = _MAX_KEY_COUNT_FOR_SYMBOLIC_SIZE
    if is_static(x.size):
        limit = min(_MAX_KEYS_PER_ELEMENT * x.size, validation.MAX_TOTAL_BIN_COUNT)
    return 0 < words.get_key_count(x.dtype, spec.upper_range) <= limit


def _find_by_counting(spec: UniqueSpec, x: Array, where: Array | None) -> UniqueOutputs:
    """Shards exchange only counts and first indices."""
    key_count, dtype = words.get_key_count(x.dtype, spec.upper_range), tracing.get_default_int()
    ids = x if spec.upper_range is not None else words.compute_keys(lax.stop_gradient(x), None)
    # The keyword requires the compaction kernel. A histogram kernel takes only a limited range.
    options = CountOptions(spec.request._replace(is_keyword=False), tuple(range(x.ndim)), None)
    where = None if where is None else lax.broadcast_to_rank(where, x.ndim)
    segments = Segments(key_count, options, ids, where)
    counts, present_keys, _, ranks, unique_count = compact_rows(
        Compaction(IsNonzero(), spec.size, -1, dtype, spec.request),
        CompactionOperands(segments.count_elements(), None, jnp.zeros((), dtype)),
    )
    flat_indices = jnp.arange(x.size, dtype=dtype).reshape(x.shape)
    first_indices = segments.find_extrema(flat_indices, is_maximum=False)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    return UniqueOutputs(
        None if is_float else words.decode_keys(present_keys, x.dtype, spec.upper_range),
        gather_values(first_indices, present_keys, jnp.array(-1, dtype)),
        segments.gather_results(ranks + 1) - 1,
        counts,
        unique_count,
    )


def _find_by_sorting(spec: UniqueSpec, x: Array, where: Array | None) -> UniqueOutputs:
    operation = UniqueBySorting(
        spec.size, spec.upper_range, tracing.get_default_int(), spec.request
    )
    slices = _move_slices_last(spec, sharding.replicate_axes(x))
    columns = slices.reshape(math.prod(slices.shape[:-1]), slices.shape[-1])
    if where is not None:
        mask_shape = x.shape if spec.axis is None else slices.shape[-1:]
        where = jnp.broadcast_to(sharding.replicate_axes(where), mask_shape).ravel()
    outputs = apply_operation(operation, UniqueOperands(columns, where))
    if spec.axis is not None:
        return outputs._replace(values=None)
    inverse_type = jax.typeof(x).update(dtype=operation.index_dtype)
    return outputs._replace(
        inverse=sharding.broadcast_like(outputs.inverse.reshape(x.shape), inverse_type)
    )


def _move_slices_last(spec: UniqueSpec, x: Array) -> Array:
    if spec.axis is None:
        return sharding.replicate_axes(x).ravel()
    return jnp.moveaxis(sharding.replicate_axes(x, [spec.axis]), spec.axis, -1)


@tracing.jit_implementation(0)
def find_unique(
    spec: UniqueSpec, x: Array, where: Array | None, fill_value: Array
) -> UniqueOutputs:
    outputs = dispatch.run_first_applicable(
        spec.request.op,
        f"finds up to {spec.size} values",
        Algorithm("counting", lambda: _find_by_counting(spec, x, where), _should_count(spec, x)),
        Algorithm("sorting", lambda: _find_by_sorting(spec, x, where)),
    )
    fill_value = fill_value.astype(x.dtype)[..., None]
    if outputs.values is None:
        values = gather_values(_move_slices_last(spec, x), outputs.indices, fill_value)
    else:
        values = jnp.where(jnp.arange(spec.size) < outputs.unique_count, outputs.values, fill_value)
    fields = {
        name: output.astype(spec.index_dtype)
        for name, output in outputs._asdict().items()
        if name in spec.requested_outputs
    }
    fields["values"] = jnp.moveaxis(values, -1, spec.axis or 0)
    return UniqueOutputs._make(map(fields.get, UniqueOutputs._fields))
