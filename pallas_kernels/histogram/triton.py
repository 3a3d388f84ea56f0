"""The Triton histogram kernel: each program sums one chunk of one row in registers.

Pallas Triton has no shared-memory atomics, and its global integer `atomic_add` compiles to a float
one. So bin `high * width + low` is counted as the product of two int8 one-hot matrices, which the
tensor cores accumulate exactly in int32.
"""

import contextlib
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import _compat
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram.chunks import select_chunk_count
from pallas_kernels.histogram.config import TritonConfig
from pallas_kernels.histogram.problem import HistogramProblem, TableView, branch_on_fast_path

_MIN_MATRIX_SIZE = 16
_MIN_TILES_PER_CHUNK = 8


class _CountAccumulator:
    """Accumulates `one_hot(high) @ one_hot(low).T`."""

    def __init__(self, problem: HistogramProblem, config: TritonConfig) -> None:
        self.tile_size = config.tile_size
        self.low_bits = max(_MIN_MATRIX_SIZE - 1, math.isqrt(problem.bin_count - 1)).bit_length()
        high_count = pl.next_power_of_2(pl.cdiv(problem.bin_count, 1 << self.low_bits))
        self.shape = self.result_shape = (max(_MIN_MATRIX_SIZE, high_count), 1 << self.low_bits)

    def add_tile(self, sums: Array, bin_indices: Array, weights: Array | None) -> Array:
        def encode_one_hot(digits: Array, depth: int) -> Array:
            classes = lax.broadcasted_iota(np.int32, (depth, self.tile_size), 0)
            return (classes == digits[None, :]).astype(np.int8)

        high = encode_one_hot(bin_indices >> self.low_bits, self.shape[0])
        low = encode_one_hot(bin_indices & (self.shape[1] - 1), self.shape[1])
        contraction = (((1,), (1,)), ((), ()))
        return sums + lax.dot_general(high, low, contraction, preferred_element_type=np.int32)

    def compute_result(self, sums: Array) -> Array:
        return sums


class _WeightAccumulator:
    """Compares each index with every bin: a product would spread a NaN weight to other bins."""

    def __init__(self, problem: HistogramProblem, config: TritonConfig) -> None:
        padded_bin_count = pl.next_power_of_2(problem.bin_count)
        self.tile_size = min(config.tile_size, config.weighted_pair_count // padded_bin_count)
        self.shape, self.result_shape = (self.tile_size, padded_bin_count), (padded_bin_count,)

    def add_tile(self, sums: Array, bin_indices: Array, weights: Array | None) -> Array:
        assert weights is not None
        is_bin = lax.broadcasted_iota(np.int32, self.shape, 1) == bin_indices[:, None]
        return sums + jnp.where(is_bin, jnp.broadcast_to(weights, bin_indices.shape)[:, None], 0)

    def compute_result(self, sums: Array) -> Array:
        return sums.sum(0)


def compute_histogram(
    problem: HistogramProblem, gpu: GpuSpec, config: TritonConfig, interpret: bool
) -> Array:
    """Returns `[row_count, bin_count]`."""
    problem = problem.move_batch_axes_first()
    accumulator = (_WeightAccumulator if problem.is_weighted else _CountAccumulator)(
        problem, config
    )
    chunk_count = select_chunk_count(
        problem.row_count,
        problem.row_length,
        gpu.sm_count * config.programs_per_sm,
        min_chunk_size=_MIN_TILES_PER_CHUNK * accumulator.tile_size,
    )
    program_count, result_shape = problem.row_count * chunk_count, accumulator.result_shape
    kernel = pl.pallas_call(
        functools.partial(_run_program, problem, accumulator, chunk_count),
        out_shape=jax.ShapeDtypeStruct((program_count, *result_shape), problem.partial_dtype),
        out_specs=pl.BlockSpec((None, *result_shape), lambda i: (i, *[0] * len(result_shape))),
        grid=(program_count,),
        compiler_params=plt.CompilerParams(num_warps=config.warp_count),
        interpret=interpret,
        name="jaxops_count_triton",
    )
    columns = [column.array.ravel() for column in problem.columns]
    tables = [table.ravel() for table in problem.tables]
    with contextlib.nullcontext() if interpret else _compat.use_triton_target():
        partials = kernel(columns, tables).reshape(problem.row_count, chunk_count, -1)
    return problem.reduce_partials(partials[..., : problem.bin_count])


def _run_program(
    problem: HistogramProblem,
    accumulator: _CountAccumulator | _WeightAccumulator,
    chunk_count: int,
    columns_gmem: Sequence[jax.Ref],
    tables_gmem: Sequence[jax.Ref],
    partial_gmem: jax.Ref,
) -> None:
    """Sums every `chunk_count`-th tile of one row."""
    to_index, tile_size = problem.index_dtype.type, accumulator.tile_size
    program_index = pl.program_id(0).astype(to_index)
    row = lax.div(program_index, to_index(chunk_count))
    chunk_index = lax.rem(program_index, to_index(chunk_count))

    def view_table(table_gmem: jax.Ref, table: Array) -> TableView:
        start = problem.compute_offset(table.shape, problem.batch_axes, row)
        return TableView(
            lambda index: table_gmem[start + index % table.shape[-1]],
            lambda indices: table_gmem[start + indices],
        )

    mapper = problem.bind_tables(list(map(view_table, tables_gmem, problem.tables)))
    column_starts = [
        problem.compute_offset(array.shape, problem.batch_axes, row) + column_index
        for array, column_index in problem.columns
    ]

    def add_tile(use_fast_path: bool, step: Array, sums: Array) -> Array:
        first_position = (chunk_index + step * chunk_count) * tile_size
        unclamped_positions = first_position + jnp.arange(tile_size, dtype=to_index)
        positions = jnp.minimum(unclamped_positions, problem.row_length - 1)
        tiles = [
            ref[start + problem.compute_offset(array.shape, problem.reduction_axes, positions)]
            for ref, start, (array, _) in zip(
                columns_gmem, column_starts, problem.columns, strict=True
            )
        ]
        bin_indices, weights = mapper.map_tiles(tiles, use_fast_path)
        is_in_bounds = unclamped_positions < problem.row_length
        bin_indices = jnp.where(is_in_bounds, bin_indices, problem.bin_count)
        return accumulator.add_tile(sums, bin_indices, weights)

    def add_tiles(use_fast_path: bool) -> Array:
        step_count = to_index(pl.cdiv(problem.row_length, chunk_count * tile_size))
        zeros = jnp.zeros(accumulator.shape, problem.partial_dtype)
        body = functools.partial(add_tile, use_fast_path)
        return lax.fori_loop(to_index(0), step_count, body, zeros)

    sums = branch_on_fast_path(mapper.has_fast_path, add_tiles)
    partial_gmem[...] = accumulator.compute_result(sums)
