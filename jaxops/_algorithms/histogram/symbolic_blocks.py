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

from jaxops._algorithms.histogram import blocks
from jaxops._algorithms.histogram.cpu import Epilogue
from jaxops._core.operation import Target
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn, TableView, TileMapper

_BLOCK_SIZE = 1 << 14  # in elements
_MAX_INTERLEAVED_ROWS = 64  # a block has at least this many rows, if the input has them


def compute_histogram(
    problem: HistogramProblem,
    epilogue: Epilogue,
    scatter: Callable[[HistogramProblem, Target], Array],
    target: Target,
) -> Sequence[Array]:
    block_shape = _select_block_shape(problem)
    block_results_shape = (*(block_shape[axis] for axis in problem.batch_axes), problem.bin_count)
    combine = {"sum": lax.add, "min": lax.min}[problem.reduction]
    arrays = blocks.squeeze_inputs(problem)

    def write_rows(row_origin: blocks.Origin, outputs: Sequence[Array]) -> Sequence[Array]:
        def add_block(origin: blocks.Origin, results: Array) -> Array:
            block = _slice_problem(problem, arrays, block_shape, row_origin | origin)
            return combine(results, scatter(block, target))

        empty = jnp.full(block_results_shape, problem.identity)
        results = _for_each_block(problem, block_shape, problem.reduction_axes, add_block, empty)
        return blocks.write_blocks(outputs, epilogue(results), row_origin)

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
    update_state: Callable[[blocks.Origin, T], T],
    state: T,
) -> T:
    if not axes:
        return update_state({}, state)
    step_count = math.prod(-(-problem.shape[a] // max_dim(block_shape[a], 1)) for a in axes)

    def run_step(step: Array, state: T) -> T:
        return update_state(blocks.get_block_origin(problem, block_shape, axes, step), state)

    return lax.fori_loop(np.int64(0), jnp.asarray(step_count, np.int64), run_step, state)


def _slice_problem(
    problem: HistogramProblem,
    arrays: Sequence[Array],
    block_shape: tuple[int, ...],
    origin: blocks.Origin,
) -> HistogramProblem:
    def bind_tables(tables: Sequence[TableView]) -> TileMapper:
        mapper = problem.bind_tables(tables)

        def map_tiles(tiles: Sequence[Array], use_fast_path: bool) -> tuple[Array, Array | None]:
            indices, weights = mapper.map_tiles(tiles[:-1], use_fast_path)
            return jnp.where(tiles[-1], indices, problem.bin_count), weights

        return mapper._replace(map_tiles=map_tiles)

    tiles = [blocks.slice_input(x, origin, block_shape) for x in arrays]
    columns = [InputColumn(x, index) for x, (_, index) in zip(tiles, problem.columns, strict=False)]
    return dataclasses.replace(
        problem,
        shape=block_shape,
        columns=(
            *columns,
            InputColumn(blocks.mask_overlap(problem, origin, block_shape)[..., None]),
        ),
        tables=tuple(tiles[len(columns) :]),
        bind_tables=bind_tables,
    )
