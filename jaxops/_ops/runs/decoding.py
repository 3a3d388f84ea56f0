"""The inverse of compaction: expands run lengths into the run that covers each position."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.compaction import xla
from jaxops._core import dispatch, invalid_values, sharding, tracing
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics.bitset import Bitset
from jaxops._numerics.indexing import gather_values, take
from jaxops._ops.runs.decoding_programs import select_decoding_kernel

_MAX_KERNEL_SIZE = 2**30  # its int32 indices also cover the padding of tiles


def _expand_row(size: int, dtype: np.dtype, counts: Array) -> Array:
    """The run index of each position, or -1 past the last run."""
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


@dataclasses.dataclass(frozen=True)
class _ExpandRuns(Operation[Array, Array]):
    size: int
    index_dtype: np.dtype
    request: dispatch.ImplementationRequest

    def get_output_types(self, operands: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.index_dtype)

    def compute_outputs(self, context: LoweringContext, operands: Array) -> Array:
        shape, target = (*context.batch_shape, self.size), context.target
        expand = functools.partial(_expand_row, self.size, self.index_dtype)
        if 0 in (*shape, operands.shape[-1]):
            dispatch.log_algorithm(self.request.op, "xla/empty", "expands no runs")
            return jnp.full(shape, -1, self.index_dtype)
        if target.has_static_shapes and math.prod(shape) < _MAX_KERNEL_SIZE:
            rows = context.flatten_rows(operands)
            kernel = select_decoding_kernel(rows, self.size, target, self.request)
        else:  # raises if a kernel was requested by keyword
            kernel = dispatch.select_kernel((), None, target, self.request, jnp.asarray)
        indices = dispatch.run_first_applicable(
            self.request.op,
            f"expands {operands.shape[-1]} runs",
            kernel,
            Algorithm("xla/bitset", lambda: context.axes.map_rows(expand, operands)),
        )
        return indices.reshape(shape).astype(self.index_dtype)


@tracing.jit_implementation(0, 1, 2)
def decode_rows(
    request: dispatch.ImplementationRequest,
    size: int,
    error_message: str | None,
    values: Array,
    counts: Array,
    fill_value: Array,
) -> Array:
    """`error_message` is set if `counts` is traced, and so not validated."""
    values = sharding.replicate_axes(values, [values.ndim - 1])
    counts = sharding.replicate_axes(counts, [counts.ndim - 1])
    if values.shape != jnp.broadcast_shapes(values.shape, counts.shape):
        values, _ = jnp.broadcast_arrays(values, counts)
    counts = sharding.broadcast_like(counts, jax.typeof(values).update(dtype=counts.dtype))
    operation = _ExpandRuns(size, tracing.get_default_int(), request)
    run_indices = apply_operation(operation, counts, AxisSpec(counts.ndim - 1))
    decoded = gather_values(values, run_indices, fill_value.astype(values.dtype))
    is_invalid = (counts < 0).any(-1, keepdims=True)
    return invalid_values.report_and_fill(is_invalid, error_message, decoded)
