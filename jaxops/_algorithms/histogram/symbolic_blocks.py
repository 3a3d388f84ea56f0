"""Splits a histogram with symbolic dimensions into blocks, which bounds its temporaries on the CPU.

There a scatter stores an index and a weight per element. The block shape is itself symbolic, so one
program suits many short rows and one long row.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._algorithms.histogram.cpu import Epilogue
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn, TableView, TileMapper

_BLOCK_SIZE = 1 << 14  # in elements
_MAX_INTERLEAVED_ROWS = 64  # a block has at least this many rows, if the input has them

type _Origin = dict[int, Array]  # the start of a block, by axis


def compute_histogram(
    problem: HistogramProblem, epilogue: Epilogue, count_block: Callable[[HistogramProblem], Array]
) -> Sequence[Array]:
    block_shape = _select_block_shape(problem)
    block_results_shape = (*(block_shape[axis] for axis in problem.batch_axes), problem.bin_count)
    combine = {"sum": lax.add, "min": lax.min}[problem.reduction]
    # XLA would copy an input to give its unit column axis another layout.
    arrays = [x[..., 0] if x.shape[-1] == 1 else x for x in problem.arrays]

    def write_rows(row_origin: _Origin, outputs: Sequence[Array]) -> Sequence[Array]:
        def add_block(origin: _Origin, results: Array) -> Array:
            block = _slice_problem(problem, arrays, block_shape, row_origin | origin)
            return combine(results, count_block(block))

        empty = jnp.full(block_results_shape, problem.identity)
        results = _for_each_block(problem, block_shape, problem.reduction_axes, add_block, empty)
        starts = [*(row_origin[axis] for axis in problem.batch_axes), np.int64(0)]
        return [
            lax.dynamic_update_slice(output, block, starts, allow_negative_indices=False)
            for output, block in zip(outputs, epilogue(results), strict=True)
        ]

    outputs = list(epilogue(jnp.zeros((*problem.batch_shape, problem.bin_count), problem.dtype)))
    return _for_each_block(problem, block_shape, problem.batch_axes, write_rows, outputs)


def _select_block_shape(problem: HistogramProblem) -> tuple[int, ...]:
    """A block's rows are not shorter than their bins, so adding its results costs little."""
    sizes: dict[int, int] = {}

    def fill_axes(axes: Sequence[int], capacity: int) -> int:
        for axis in reversed(axes):
            sizes[axis] = min_dim(problem.shape[axis], max_dim(capacity, 1))
            capacity //= max_dim(sizes[axis], 1)
        return math.prod(sizes[axis] for axis in axes)

    min_row_count = max_dim(min_dim(problem.row_count, _MAX_INTERLEAVED_ROWS), 1)
    capacity = max_dim(_BLOCK_SIZE // min_row_count, problem.bin_count)
    row_size = max_dim(fill_axes(problem.reduction_axes, capacity), problem.bin_count)
    fill_axes(problem.batch_axes, _BLOCK_SIZE // max_dim(row_size, 1))
    return tuple(sizes[axis] for axis in range(len(problem.shape)))


def _for_each_block[T](
    problem: HistogramProblem,
    block_shape: tuple[int, ...],
    axes: Sequence[int],
    update_state: Callable[[_Origin, T], T],
    state: T,
) -> T:
    if not axes:
        return update_state({}, state)
    sizes = {axis: jnp.maximum(jnp.asarray(block_shape[axis], np.int64), 1) for axis in axes}
    counts = {axis: -(-problem.shape[axis] // sizes[axis]) for axis in axes}

    def run_step(step: Array, state: T) -> T:
        origin = {}
        for axis in reversed(axes):
            origin[axis] = lax.rem(step, counts[axis]) * sizes[axis]
            step = lax.div(step, counts[axis])
        return update_state(origin, state)

    return lax.fori_loop(np.int64(0), math.prod(counts.values()), run_step, state)


def _slice_problem(
    problem: HistogramProblem,
    arrays: Sequence[Array],
    block_shape: tuple[int, ...],
    origin: _Origin,
) -> HistogramProblem:
    rank, zero = len(block_shape), np.int64(0)

    def slice_array(x: Array) -> Array:
        core_shape = x.shape[rank:]
        starts = [zero if x.shape[axis] == 1 else origin[axis] for axis in range(rank)]
        sizes = [1 if x.shape[axis] == 1 else block_shape[axis] for axis in range(rank)]
        starts += [zero] * len(core_shape)
        block = lax.dynamic_slice(x, starts, [*sizes, *core_shape], allow_negative_indices=False)
        return block if core_shape else block[..., None]

    # XLA clamps the start of the last block, so it overlaps the previous one. Rows may be computed
    # twice, but elements must not be counted twice.
    mask_shape = [size if a in problem.reduction_axes else 1 for a, size in enumerate(block_shape)]
    is_new = jnp.ones(mask_shape, bool)
    for axis in problem.reduction_axes:
        overlap = origin[axis] - (problem.shape[axis] - block_shape[axis])
        is_new &= lax.broadcasted_iota(np.int64, mask_shape, axis) >= overlap

    def bind_tables(tables: Sequence[TableView]) -> TileMapper:
        mapper = problem.bind_tables(tables)

        def map_tiles(tiles: Sequence[Array], use_fast_path: bool) -> tuple[Array, Array | None]:
            indices, weights = mapper.map_tiles(tiles[:-1], use_fast_path)
            return jnp.where(tiles[-1], indices, problem.bin_count), weights

        return mapper._replace(map_tiles=map_tiles)

    blocks = list(map(slice_array, arrays))
    columns = [
        InputColumn(x, index) for x, (_, index) in zip(blocks, problem.columns, strict=False)
    ]
    return dataclasses.replace(
        problem,
        shape=block_shape,
        columns=(*columns, InputColumn(is_new[..., None])),
        tables=tuple(blocks[len(columns) :]),
        bind_tables=bind_tables,
    )
