"""Expands run lengths on a GPU, as two row programs: a prefix sum and a search.

A row of either program is one tile of one row of the input. `tiles` holds its index.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.row_programs import Executor, Piece, TableView, select_kernel
from jaxops._core.dispatch import Algorithm, ImplementationRequest
from jaxops._core.operation import Target

_MAX_TILE_SIZE = 8192  # its 64-bit sums fit the shared memory of every GPU
_POSITIONS_PER_BOUND = 32  # only one of so many positions searches all runs


def select_decoding_kernel(
    counts: Array, size: int, target: Target, request: ImplementationRequest
) -> Algorithm[Array]:
    """From `counts`, `[row_count, run_count]`, it computes each position's run, or -1."""
    row_count, run_count = counts.shape
    tile_size = min(run_count, _MAX_TILE_SIZE)
    # Clamped and in 64 bits, no sum can overflow.
    counts = jnp.minimum(counts.astype(np.uint64), size).astype(np.int32)
    tiles = jnp.pad(counts, [(0, 0), (0, -run_count % tile_size)]).reshape(-1, tile_size)
    tile_sums = tiles.sum(1, np.int64)[None] if run_count > tile_size else None
    tiles_per_row = len(tiles) // row_count
    program = functools.partial(_sum_tile, size, tile_size, tiles_per_row)
    tables = _enumerate_tiles(len(tiles)), tiles, tile_sums
    scan = select_kernel(program, tables, len(tiles), target, request)

    def run_kernels() -> Array:
        (stops,) = scan.run()
        search_size = min(size + -size % _POSITIONS_PER_BOUND, _MAX_TILE_SIZE)
        search_count = -(-size // search_size)
        program = functools.partial(
            _search_tile, tiles_per_row * tile_size, search_size, search_count
        )
        tables = _enumerate_tiles(row_count * search_count), stops.reshape(1, -1)
        required = request._replace(name=scan.name, is_keyword=True)
        (runs,) = select_kernel(program, tables, len(tables[0]), target, required).run()
        return runs.reshape(row_count, -1)[:, :size]

    return Algorithm(scan.name, run_kernels, scan.is_applicable, scan.reason)


def _enumerate_tiles(count: int) -> Array:
    return jnp.arange(count, dtype=np.int32)[:, None]


def _sum_tile(
    size: int, tile_size: int, tiles_per_row: int, executor: Executor, tables: Any
) -> list[list[Piece]]:
    """The end of each run."""
    tiles, counts, tile_sums = tables
    tile = tiles.read_entry(0)
    start: Any = 0
    if tile_sums is not None:
        first = tile - tile % tiles_per_row
        start = executor.sum_terms(
            tiles_per_row, lambda i: jnp.where(first + i < tile, tile_sums.take(first + i), 0)
        )
    sums = executor.scan_terms(tile_size, lambda i: counts.take(i).astype(np.int64))
    return [
        [Piece((tile_size,), lambda i: jnp.minimum(start + sums.take(i), size).astype(np.int32))]
    ]


def _search_tile(
    run_count: int,
    tile_size: int,
    tiles_per_row: int,
    executor: Executor,
    tables: tuple[TableView, TableView],
) -> list[list[Piece]]:
    tiles, stops = tables
    row, tile = divmod(tiles.read_entry(0), np.int32(tiles_per_row))
    first_run, bound_count = row * run_count, tile_size // _POSITIONS_PER_BOUND

    def find_run(bound: Array, offset: Any, start: Any, stop: Any) -> Array:
        position = tile * tile_size + bound * _POSITIONS_PER_BOUND + offset
        return executor.search(lambda run: stops.take(first_run + run) <= position, start, stop)

    bounds = executor.tabulate(bound_count + 1, lambda bound: find_run(bound, 0, 0, run_count))

    def find_run_between_bounds(bound: Array, offset: Array) -> Array:
        run = find_run(bound, offset, bounds.take(bound), bounds.take(bound + 1))
        return jnp.where(run < run_count, run, -1)

    return [[Piece((bound_count, _POSITIONS_PER_BOUND), find_run_between_bounds)]]
