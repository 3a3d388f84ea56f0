"""A histogram as one scatter over the whole input, for accelerators and for XLA's partitioner."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.operation import Target
from jaxops._numerics.indexing import take
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram.problem import HistogramProblem, TableView, branch_on_fast_path
from pallas_kernels.sizes import floor_power_of_two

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


def _select_replica_count(problem: HistogramProblem) -> int:
    replica_bytes = problem.row_count * problem.bin_count * problem.dtype.itemsize
    limit = problem.row_length // (_MIN_ELEMENTS_PER_BIN * problem.bin_count)
    return floor_power_of_two(min(limit, _MAX_REPLICA_BYTES // replica_bytes, _MAX_REPLICA_COUNT))


def map_bin_indices(
    problem: HistogramProblem, target: Target, convert: Callable[[Array], Array]
) -> Array:
    """`convert` of each element's bin index, which is `problem.bin_count` if it is dropped."""
    return branch_on_fast_path(
        should_use_fast_path(problem, target.has_cheap_conditionals),
        lambda is_fast: convert(
            map_block(problem, problem.arrays, is_fast, target.is_single_cpu)[0]
        ),
    )


def compute_histogram(problem: HistogramProblem, target: Target) -> Array:
    return branch_on_fast_path(
        should_use_fast_path(problem, target.has_cheap_conditionals),
        lambda is_fast: scatter_weights(problem, *map_block(problem, problem.arrays, is_fast)),
    )


def scatter_weights(problem: HistogramProblem, bin_indices: Array, weights: Array) -> Array:
    """Returns `[*batch_shape, bin_count, *features]`. Only `weights` has the feature axes."""
    rank, bin_count = bin_indices.ndim, problem.bin_count
    batch_axes = tuple(axis for axis in problem.batch_axes if axis < rank)
    batch_shape, features = problem.batch_shape[: len(batch_axes)], problem.shape[rank:]
    # Consecutive elements update different replicas of the histogram, so that skewed input does
    # not serialise every atomic on one address.
    replica_count = _select_replica_count(problem) if is_static(*problem.shape, bin_count) else 1
    position = jnp.zeros((), np.uint32)
    for axis in problem.reduction_axes if replica_count > 1 else ():
        position = position * np.uint32(problem.shape[axis] % replica_count)
        position += lax.broadcasted_iota(np.uint32, bin_indices.shape, axis)
    replica_offset = (position % replica_count).astype(np.int32) * bin_count
    index = jnp.where(bin_indices < bin_count, replica_offset + bin_indices, -1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(rank, weights.ndim)),
        inserted_window_dims=(len(batch_axes),),
        scatter_dims_to_operand_dims=(len(batch_axes),),
        operand_batching_dims=tuple(range(len(batch_axes))),
        scatter_indices_batching_dims=batch_axes,
    )
    empty = jnp.full((*batch_shape, replica_count * bin_count, *features), problem.identity)
    replicas = SCATTERS[problem.reduction](empty, index[..., None], weights, numbers, mode="drop")
    replicas = replicas.reshape(*batch_shape, replica_count, bin_count * math.prod(features))
    return problem.reduce_partials(replicas).reshape(*batch_shape, bin_count, *features)
