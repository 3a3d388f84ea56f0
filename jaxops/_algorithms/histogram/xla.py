"""A histogram as one scatter over the whole input, for accelerators and for XLA's partitioner."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.operation import Target
from jaxops._numerics.indexing import take, take_rows
from pallas_kernels.histogram.problem import HistogramProblem, TableView, branch_on_fast_path
from pallas_kernels.sizes import floor_power_of_two, is_static

# For fewer elements, a conditional on the fast path costs more than that path saves.
_MIN_BRANCH_ELEMENTS = 2049
# Measured on an H100: larger replicas fall out of the L2 cache.
_MAX_REPLICA_BYTES = 1 << 24
_MAX_REPLICA_COUNT = 1024
# Reasoned: reducing the replicas must cost less than the scatter.
_MIN_ELEMENTS_PER_BIN = 4
SCATTERS = {"sum": lax.scatter_add, "min": lax.scatter_min}


def view_table(table: Array, is_gather_slow: bool = False) -> TableView:
    if table.size == table.shape[-1]:
        table = table.ravel()  # XLA simplifies a slice of a concatenation only in its own shape
    return TableView(
        lambda index: table[..., index],
        functools.partial(take, table),
        is_gather_slow,
        truncate=lambda size: view_table(table[..., :size], is_gather_slow),
    )


def map_block(
    problem: HistogramProblem,
    arrays: Sequence[Array],
    use_fast_path: bool,
    is_gather_slow: bool = False,
) -> tuple[Array, Array]:
    """The bin index and the weight of each element, given a block of each of `problem.arrays`."""
    tiles = [x[..., index] for x, (_, index) in zip(arrays, problem.columns, strict=False)]
    mapper = problem.bind_tables([view_table(x, is_gather_slow) for x in arrays[len(tiles) :]])
    bin_indices, weights = mapper.map_tiles(tiles, use_fast_path)
    weights = jnp.ones((), problem.dtype) if weights is None else weights
    shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    return jnp.broadcast_to(bin_indices, shape), jnp.broadcast_to(weights, shape)


def should_use_fast_path(problem: HistogramProblem, can_branch: bool = True) -> Array | bool:
    """One decision for all rows."""
    has_fast_path = problem.bind_tables(list(map(view_table, problem.tables))).has_fast_path
    if isinstance(has_fast_path, bool):
        return has_fast_path
    is_small = is_static(*problem.shape) and math.prod(problem.shape) < _MIN_BRANCH_ELEMENTS
    return can_branch and not is_small and has_fast_path.all()


def select_replica_count(problem: HistogramProblem) -> int:
    replica_bytes = problem.row_count * problem.bin_count * problem.dtype.itemsize
    limit = problem.row_length // (_MIN_ELEMENTS_PER_BIN * problem.bin_count)
    return floor_power_of_two(min(limit, _MAX_REPLICA_BYTES // replica_bytes, _MAX_REPLICA_COUNT))


def compute_histogram(problem: HistogramProblem, target: Target) -> Array:
    # Consecutive elements update different replicas of the histogram, so that skewed input does
    # not serialise every atomic on one address.
    is_symbolic = not is_static(*problem.shape, problem.bin_count)
    replica_count = 1 if is_symbolic else select_replica_count(problem)
    batch_rank = len(problem.batch_axes)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(),
        inserted_window_dims=(batch_rank,),
        scatter_dims_to_operand_dims=(batch_rank,),
        operand_batching_dims=tuple(range(batch_rank)),
        scatter_indices_batching_dims=problem.batch_axes,
    )

    def scatter_weights(use_fast_path: bool) -> Array:
        bin_indices, weights = map_block(problem, problem.arrays, use_fast_path)
        position = jnp.zeros((), np.uint32)
        for axis in problem.reduction_axes if replica_count > 1 else ():
            position = position * np.uint32(problem.shape[axis] % replica_count)
            position += lax.broadcasted_iota(np.uint32, problem.shape, axis)
        replica_offset = (position % replica_count).astype(np.int32) * problem.bin_count
        index = jnp.where(bin_indices < problem.bin_count, replica_offset + bin_indices, -1)
        empty = jnp.full(
            (*problem.batch_shape, replica_count * problem.bin_count), problem.identity
        )
        replicas = SCATTERS[problem.reduction](
            empty, index[..., None], weights, numbers, mode="drop"
        )
        shape = (*problem.batch_shape, replica_count, problem.bin_count)
        return problem.reduce_partials(replicas.reshape(shape))

    use_fast_path = should_use_fast_path(problem, target.has_cheap_conditionals)
    return branch_on_fast_path(use_fast_path, scatter_weights)


def gather_from_bins(problem: HistogramProblem, per_bin: Array, target: Target) -> Array:
    """Each element's entry of `per_bin`, whose last entry is for the discard bin."""
    return branch_on_fast_path(
        should_use_fast_path(problem, target.has_cheap_conditionals),
        lambda use_fast_path: take_rows(
            per_bin, map_block(problem, problem.arrays, use_fast_path)[0]
        ),
    )
