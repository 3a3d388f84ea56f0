"""The jitted implementations of the run-length ops."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.compaction import xla
from jaxops._algorithms.compaction.operation import (
    Compaction,
    CompactionOperands,
    CompactionOutputs,
    compact_rows,
    gather_slices,
)
from jaxops._algorithms.compaction.predicates import IsNonzero, IsRunStart
from jaxops._core import sharding, tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics.indexing import shift_right


@tracing.jit_implementation(0, 1)
def encode_rows(
    request: ImplementationRequest, size: int, x: Array, where: Array | None, fill_value: Array
) -> CompactionOutputs:
    rows = jnp.atleast_1d(x)
    operation = Compaction(IsRunStart(), size, rows.shape[-1], tracing.get_default_int(), request)
    outputs = compact_rows(operation, CompactionOperands(rows, where, fill_value))
    return outputs._replace(inverse=outputs.inverse.reshape(x.shape))


class ConsecutiveSpec(NamedTuple):
    size: int
    axis: int | None
    dtype: np.dtype
    return_inverse: bool
    return_counts: bool


class UniqueRuns(NamedTuple):
    values: Array
    inverse: Array | None
    counts: Array | None


def _compact_slices(
    request: ImplementationRequest,
    size: int,
    axis: int | None,
    x: Array,
    where: Array | None,
    fill_value: Array,
) -> CompactionOutputs:
    """The runs of equal slices along `axis`, or of the flattened `x`."""
    if axis is None or x.ndim == 1:
        if where is not None:
            where = jnp.broadcast_to(sharding.replicate_axes(where), x.shape).ravel()
        return encode_rows(request, size, sharding.replicate_axes(x).ravel(), where, fill_value)
    x = sharding.replicate_axes(x, [axis])
    keys, length = xla.widen_packed(lax.stop_gradient(x)), x.shape[axis]
    differs = IsRunStart().compute_flags(keys, shift_right(keys, axis))
    flags = differs.any([a for a in range(x.ndim) if a != axis]) | (jnp.arange(length) == 0)
    index_dtype = tracing.get_default_int()
    if where is None:
        operation = Compaction(IsNonzero(), size, length, index_dtype, request)
        outputs = compact_rows(operation, CompactionOperands(flags, None, jnp.array(False)))
    else:  # only the predicate of runs takes a mask, so it compares a run id for each slice
        run_ids = jnp.cumsum(flags, dtype=index_dtype)
        outputs = encode_rows(request, size, run_ids, where, jnp.zeros((), index_dtype))
    return outputs._replace(values=gather_slices(x, axis, outputs.indices, fill_value))


@tracing.jit_implementation(0, 1)
def count_runs(
    request: ImplementationRequest, axis: int | None, x: Array, where: Array | None
) -> Array:
    return _compact_slices(request, 0, axis, x, where, jnp.zeros((), x.dtype)).flag_count


@tracing.jit_implementation(0, 1)
def find_unique_runs(
    request: ImplementationRequest,
    spec: ConsecutiveSpec,
    x: Array,
    where: Array | None,
    fill_value: Array,
) -> UniqueRuns:
    outputs = _compact_slices(request, spec.size, spec.axis, x, where, fill_value)
    return UniqueRuns(
        outputs.values,
        outputs.inverse.astype(spec.dtype) if spec.return_inverse else None,
        outputs.counts.astype(spec.dtype) if spec.return_counts else None,
    )
