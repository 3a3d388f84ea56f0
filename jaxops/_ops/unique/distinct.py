"""The jitted implementation of `unique` and `unique_all`."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._algorithms.compaction.operation import CompactionOutputs, compact_rows
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._core import dispatch, sharding, tracing, validation
from jaxops._core.dispatch import Algorithm
from jaxops._core.primitive import apply_operation
from jaxops._numerics.indexing import gather_values
from jaxops._numerics.sizes import is_static
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.segments.reductions import Segments
from jaxops._ops.slices import SliceArrays, SliceSpec
from jaxops._ops.unique import words
from jaxops._ops.unique.operation import UniqueBySorting, UniqueOperands

_MAX_KEYS_PER_ELEMENT = 2  # beyond this, sorting is faster than counting
_MAX_KEY_COUNT_FOR_SYMBOLIC_SIZE = 1 << 16


def _should_count(spec: SliceSpec, upper_range: int | None, x: Array) -> bool:
    if spec.axis is not None or jnp.iscomplexobj(x):
        return False
    limit = _MAX_KEY_COUNT_FOR_SYMBOLIC_SIZE
    if is_static(x.size):
        limit = min(_MAX_KEYS_PER_ELEMENT * x.size, validation.MAX_TOTAL_BIN_COUNT)
    return 0 < words.get_key_count(x.dtype, upper_range) <= limit


def _find_by_counting(
    upper_range: int | None, spec: SliceSpec, arrays: SliceArrays
) -> CompactionOutputs:
    """Shards exchange only counts and first indices."""
    (x, where, _), dtype = arrays, tracing.get_default_int()
    ids = x if upper_range is not None else words.compute_keys(lax.stop_gradient(x), None)
    # The keyword requires the compaction kernel. A histogram kernel takes only a limited range.
    options = CountOptions(spec.request._replace(is_keyword=False), tuple(range(x.ndim)), None)
    where = None if where is None else lax.broadcast_to_rank(where, x.ndim)
    segments = Segments(words.get_key_count(x.dtype, upper_range), options, ids, where)
    counts, present_keys, _, ranks, unique_count = compact_rows(
        spec.request, Predicate.IS_NONZERO, spec.size, segments.count_elements()
    )
    flat_indices = jnp.arange(x.size, dtype=dtype).reshape(x.shape)
    first_indices = segments.find_extrema(flat_indices, is_maximum=False)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    values: Any = None if is_float else words.decode_keys(present_keys, x.dtype, upper_range)
    indices = gather_values(first_indices, present_keys, jnp.array(-1, dtype))
    return CompactionOutputs(
        values, indices, counts, segments.gather_results(ranks + 1) - 1, unique_count
    )


def _find_by_sorting(
    upper_range: int | None, spec: SliceSpec, arrays: SliceArrays
) -> CompactionOutputs:
    x, dtype = arrays.x, tracing.get_default_int()
    slices = spec.move_slices_last(sharding.replicate_axes(x))
    columns = slices.reshape(math.prod(slices.shape[:-1]), slices.shape[-1])
    operation = UniqueBySorting(spec.size, upper_range, dtype, spec.request)
    outputs = apply_operation(operation, UniqueOperands(columns, spec.flatten_mask(arrays.mask, x)))
    if spec.axis is not None:
        return outputs
    return outputs._replace(inverse=sharding.reshape_like(outputs.inverse, x))


@tracing.jit_implementation(0, 1)
def find_unique(upper_range: int | None, spec: SliceSpec, arrays: SliceArrays) -> dict[str, Array]:
    (x, _, fill_value), arguments = arrays, (upper_range, spec, arrays)
    outputs = dispatch.run_first_applicable(
        spec.request.op,
        f"finds up to {spec.size} values",
        Algorithm(
            "counting", lambda: _find_by_counting(*arguments), _should_count(spec, upper_range, x)
        ),
        Algorithm("sorting", lambda: _find_by_sorting(*arguments)),
    )
    if outputs.values is None or spec.axis is not None:  # a gather from `x` also has a gradient
        values = spec.gather_slices(x, outputs.indices, fill_value)
    else:
        is_value = jnp.arange(spec.size) < outputs.flag_count
        values = jnp.where(is_value, outputs.values, fill_value.astype(x.dtype))
    return spec.select_outputs(outputs._replace(values=values))
