"""A histogram whose trailing batch axes share one bin index: it reduces whole rows of weights.

The accumulators are `[*other_batch_axes, bin_count, feature_count]`, so each row is contiguous.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import cpu, xla
from jaxops._core import compat
from jaxops._core.operation import Target
from jaxops._numerics import floats
from pallas_kernels.histogram.problem import HistogramProblem, TableView
from pallas_kernels.sizes import is_static, select_index_dtype


def is_applicable(problem: HistogramProblem, target: Target) -> bool:
    """Whether the last axis is a feature axis: the weights vary along it, but not the bins."""
    is_empty = 0 in (*problem.shape, problem.bin_count)
    if is_empty or not (problem.is_weighted and target.is_unpartitioned):
        return False
    problem = problem.collapse_axes()
    if len(problem.shape) - 1 not in problem.batch_axes or problem.arrays[0].shape[-2] != 1:
        return False
    return jax.eval_shape(lambda: _map_all_rows(problem))[0].shape[-1] == 1


def _map_all_rows(problem: HistogramProblem) -> tuple[Array, Array]:
    return _map_rows(problem, _get_columns(problem), list(map(xla.view_table, problem.tables)))


def _get_columns(problem: HistogramProblem) -> list[Array]:
    return [array[..., index] for array, index in problem.columns]


def _map_rows(
    problem: HistogramProblem, tiles: Sequence[Array], tables: Sequence[TableView]
) -> tuple[Array, Array]:
    bin_indices, weights = problem.bind_tables(tables).map_tiles(tiles, False)
    assert weights is not None
    return bin_indices, weights


def compute_histogram(
    problem: HistogramProblem, epilogue: cpu.Epilogue, target: Target
) -> list[Array]:
    if target.uses_cpu_implementation:
        return reduce_in_loop(problem, epilogue).outputs
    return _apply_epilogue(problem, epilogue, _reduce_by_scatter(problem.collapse_axes()))


def _apply_epilogue(problem: HistogramProblem, epilogue: cpu.Epilogue, rows: Array) -> list[Array]:
    # XLA cancels this transpose against the caller's, if that moves the bins back to the front.
    shape = (*problem.batch_shape, problem.bin_count)
    return [x.swapaxes(-1, -2).reshape(shape) for x in epilogue(rows)]


def _reduce_by_scatter(problem: HistogramProblem) -> Array:
    *outer_shape, feature_count = problem.shape
    batch_axes, batch_shape = problem.batch_axes[:-1], problem.batch_shape[:-1]
    bin_indices, weights = _map_all_rows(problem)
    # Consecutive rows update different replicas, so that few bins do not serialise the atomics.
    replica_count, replica_offset = 1, jnp.int32(0)
    if is_static(*problem.shape, problem.bin_count) and problem.reduction_axes:
        replica_count = xla.select_replica_count(problem)
        position = lax.broadcasted_iota(np.int32, (*outer_shape, 1), problem.reduction_axes[-1])
        replica_offset = (position & replica_count - 1) * problem.bin_count
    index = jnp.where(bin_indices < problem.bin_count, replica_offset + bin_indices, -1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(len(outer_shape),),
        inserted_window_dims=(len(batch_axes),),
        scatter_dims_to_operand_dims=(len(batch_axes),),
        operand_batching_dims=tuple(range(len(batch_axes))),
        scatter_indices_batching_dims=batch_axes,
    )
    replicas = xla.SCATTERS[problem.reduction](
        jnp.full(
            (*batch_shape, replica_count * problem.bin_count, feature_count), problem.identity
        ),
        jnp.broadcast_to(index, (*outer_shape, 1)),
        jnp.broadcast_to(weights, problem.shape),
        numbers,
        mode="drop",
    )
    replicas = replicas.reshape(*batch_shape, replica_count, problem.bin_count * feature_count)
    return problem.reduce_partials(replicas).reshape(*batch_shape, problem.bin_count, feature_count)


class LoopResult(NamedTuple):
    outputs: list[Array]
    has_subnormals: Array  # False unless they were searched for


def reduce_in_loop(
    original: HistogramProblem, epilogue: cpu.Epilogue, finds_subnormals: bool = False
) -> LoopResult:
    """For the CPU: one row per iteration, which XLA compiles to a single vectorised loop.

    A scatter would write and read back the converted weights. If `finds_subnormals`, the same pass
    searches the last column, which must be float32 or narrower.
    """
    problem = original.collapse_axes()
    *outer_shape, feature_count = problem.shape
    dtype = select_index_dtype(math.prod(outer_shape))
    zero, combine = jnp.zeros((), dtype), {"sum": lax.add, "min": lax.min}[problem.reduction]
    # XLA would copy an input to give its unit column axis another layout.
    columns = _get_columns(problem)
    tables = [x.swapaxes(-1, -2) for x in problem.tables]

    def read_row(x: Array, position: Sequence[Array], *core_starts: Array) -> Array:
        """Indexes the outer axes, which broadcast, and one more axis per `core_starts`."""
        starts = [zero if size == 1 else i for size, i in zip(x.shape, position, strict=False)]
        starts += core_starts
        rest = x.shape[len(starts) :]
        sizes = [1] * len(starts) + list(rest)
        starts += [zero] * len(rest)
        return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False).reshape(rest)

    def view_table(table: Array, position: Sequence[Array]) -> TableView:
        return TableView(
            lambda i: read_row(table, position, zero + i % table.shape[-2]),
            lambda i: read_row(table, position, i.reshape(()).astype(dtype)),
        )

    def add_row(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        accumulators, min_magnitudes = state
        position: list[Array] = []
        for size in map(dtype.type, reversed(outer_shape)):
            is_outermost = len(position) == len(outer_shape) - 1
            position.insert(0, step if is_outermost else lax.rem(step, size))
            step = lax.div(step, size)
        rows = [read_row(column, position) for column in columns]
        bin_index, weights = _map_rows(problem, rows, [view_table(x, position) for x in tables])
        starts = [position[axis] for axis in problem.batch_axes[:-1]]
        starts.append(bin_index.reshape(()).astype(dtype))
        # With a reshape between the slice and the update, XLA would not update in place.
        sizes, starts = [1] * len(starts) + [feature_count], [*starts, zero]
        row = lax.dynamic_slice(accumulators, starts, sizes, allow_negative_indices=False)
        row = combine(row, jnp.broadcast_to(weights, sizes))
        accumulators = lax.dynamic_update_slice(
            accumulators, row, starts, allow_negative_indices=False
        )
        if finds_subnormals:  # the shift drops the sign, and the decrement makes zero the maximum
            word = floats.to_bits(floats.widen_to_float32(rows[-1])).astype(np.uint32)
            min_magnitudes = jnp.minimum(min_magnitudes, (word << 1) - 1)
        return accumulators, min_magnitudes

    min_normal = np.uint32(2**24 - 1)
    shape = (*problem.batch_shape[:-1], problem.bin_count + 1, feature_count)
    state = jnp.full(shape, problem.identity), jnp.full(feature_count, min_normal)
    run_loop = functools.partial(lax.fori_loop, zero, zero + math.prod(outer_shape), add_row)
    accumulators, min_magnitudes = compat.call_row_loop(run_loop, state)
    outputs = _apply_epilogue(original, epilogue, accumulators[..., :-1, :])
    return LoopResult(outputs, (min_magnitudes < min_normal).any())
