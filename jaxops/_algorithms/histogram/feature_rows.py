"""A histogram whose trailing batch axes share one bin index: it reduces whole rows of weights.

The accumulators are `[*other_batch_axes, bin_count, feature_count]`, so each row is contiguous.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import blocks, cpu, xla
from jaxops._core import compat
from jaxops._core.operation import Target
from jaxops._numerics import floats
from jaxops._numerics.indexing import slice_block, unravel_index
from jaxops._numerics.namespace import prevent_fusion
from pallas_kernels.histogram.problem import HistogramProblem, TableView
from pallas_kernels.sizes import select_index_dtype

# Measured on two x86-64 cores.
_NARROW_FEATURE_COUNTS, _BLOCK_SIZE = range(8, 48), 1 << 13


def is_applicable(problem: HistogramProblem, target: Target) -> bool:
    """Whether the last axis is a feature axis: the weights vary along it, but not the bins."""
    if not (problem.is_weighted and target.is_unpartitioned and problem.has_features):
        return False
    return jax.eval_shape(lambda: _map_all_rows(problem.collapse_axes()))[0].shape[-1] == 1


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


def _move_bins_last(problem: HistogramProblem, rows: Array) -> Array:
    # XLA cancels this transpose against the caller's, if that moves the bins back to the front.
    return rows.swapaxes(-1, -2).reshape(*problem.batch_shape, problem.bin_count)


def compute_by_scatter(original: HistogramProblem, target: Target) -> Array:
    problem = original.collapse_axes()
    bin_indices, weights = _map_all_rows(problem)
    bin_indices = jnp.broadcast_to(bin_indices[..., 0], problem.shape[:-1])
    rows = xla.scatter_weights(problem, bin_indices, jnp.broadcast_to(weights, problem.shape))
    return _move_bins_last(original, rows)


def has_narrow_rows(problem: HistogramProblem) -> bool:
    """Whether it is one matrix, of a width for which LLVM would not vectorise the row loop."""
    shape = problem.collapse_axes().shape
    return len(shape) == 2 and shape[1] in _NARROW_FEATURE_COUNTS and not problem.tables


def compute_in_blocks(original: HistogramProblem, epilogue: cpu.Epilogue) -> list[Array]:
    """For the CPU: converts a block of rows that stays in cache, and scatters it."""
    problem = original.collapse_axes()
    (length, feature_count), columns = problem.shape, _get_columns(problem)
    block_shape = min(length, _BLOCK_SIZE // feature_count), feature_count
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))

    def add_block(step: Array, accumulators: Array) -> Array:
        origin = {0: step * block_shape[0]}
        *tiles, weights = (slice_block(x, [origin[0]], block_shape[:1]) for x in columns)
        # XLA vectorises the conversion of a vector, but not of every width of row.
        indices, weights = _map_rows(
            problem, [*tiles, jnp.broadcast_to(weights, block_shape).ravel()], []
        )
        is_new = blocks.mask_overlap(problem, origin, block_shape)
        indices, weights = (
            jnp.where(is_new, indices, -1),
            prevent_fusion(weights).reshape(block_shape),
        )
        return xla.SCATTERS[problem.reduction](accumulators, indices, weights, numbers, mode="drop")

    step_count = jnp.asarray(math.ceil(length / block_shape[0]), select_index_dtype(2 * length))
    empty = jnp.full((problem.bin_count, feature_count), problem.identity)
    rows = lax.fori_loop(0 * step_count, step_count, add_block, empty)
    return [_move_bins_last(original, x) for x in epilogue(rows)]


def compute_in_loop(
    problem: HistogramProblem, epilogue: cpu.Epilogue, flushing_problem: HistogramProblem | None
) -> list[Array]:
    """Preserving subnormals doubles the loop's time, so `flushing_problem` is tried first."""

    def compute_exactly() -> Sequence[Array]:
        return epilogue(_reduce_in_loop(problem.collapse_axes(), False)[0])

    if flushing_problem is None:
        outputs = compute_exactly()
    else:
        rows, has_subnormals = _reduce_in_loop(flushing_problem.collapse_axes(), True)
        outputs = lax.cond(has_subnormals, lambda _: compute_exactly(), lambda x: x, epilogue(rows))
    return [_move_bins_last(problem, x) for x in outputs]


def _reduce_in_loop(problem: HistogramProblem, finds_subnormals: bool) -> tuple[Array, Array]:
    """For the CPU: one row per iteration, which XLA compiles to a single vectorised loop.

    A scatter would write and read back the converted weights. If `finds_subnormals`, the second
    result is whether the last column, which must be float32 or narrower, has any.
    """
    *outer_shape, feature_count = problem.shape
    dtype = select_index_dtype(math.prod(outer_shape))
    zero, combine = jnp.zeros((), dtype), {"sum": lax.add, "min": lax.min}[problem.reduction]
    # XLA would copy an input to give its unit column axis another layout.
    columns = _get_columns(problem)
    tables = [x.swapaxes(-1, -2) for x in problem.tables]

    def read_row(x: Array, position: Sequence[Array], *core_starts: Array) -> Array:
        """Indexes the outer axes, which broadcast, and one more axis per `core_starts`."""
        starts = [*position, *core_starts]
        return slice_block(x, starts, [1] * len(starts)).reshape(x.shape[len(starts) :])

    def view_table(table: Array, position: Sequence[Array]) -> TableView:
        return TableView(
            lambda i: read_row(table, position, zero + i % table.shape[-2]),
            lambda i: read_row(table, position, i.reshape(()).astype(dtype)),
        )

    def add_row(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        accumulators, min_magnitudes = state
        position = unravel_index(step, outer_shape)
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
    return accumulators[..., :-1, :], (min_magnitudes < min_normal).any()
