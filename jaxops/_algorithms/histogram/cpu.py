"""A histogram on the CPU: blocks that fit in cache, in partitions that XLA runs on several cores.

XLA's scatter is serial and fuses nothing, so a whole-array scatter writes and reads back an index
per element. Its executor uses another thread only when more than eight operations are ready at
once, so each loop iteration holds 16 independent blocks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.elementwise import CPU_ALIGNMENT
from jaxops._algorithms.histogram import blocks, xla
from jaxops._core import compat
from pallas_kernels.histogram.problem import HistogramProblem, branch_on_fast_path
from pallas_kernels.sizes import select_index_dtype

# An elementwise function of the results, applied block by block so that they are written once.
type Epilogue = Callable[[Array], Sequence[Array]]

_PARTITION_COUNT = 16
_BLOCK_BYTES = 128 << 10  # what one partition writes per iteration
_PARTITION_HISTOGRAM_BYTES = 96 << 10
_MAX_PARTITIONED_BYTES = 512 << 10  # of a single row's bins; more would fall out of the L3 cache
_MAX_REPLICATED_BIN_COUNT, _REPLICA_COUNT = 16, 8
_MAX_SINGLE_BLOCK_LENGTH = 1 << 13
_MAX_PARTITIONED_TABLES = 6  # XLA optimises the bin mappers once per partition
_FORK_JOIN_COST = 30_000  # in elements that one core counts in the same time


class _Plan(NamedTuple):
    block_shape: tuple[int, ...]
    row_partitions: int = 1  # partitions that take different rows
    reduction_partitions: int = 1  # partitions that take different chunks of the same rows

    def count_steps(self, problem: HistogramProblem) -> tuple[int, int]:
        """The iteration counts of the loop over rows, and of the loop within a row."""
        row_blocks, reduction_blocks = (
            math.prod(-(-problem.shape[axis] // self.block_shape[axis]) for axis in axes)
            for axes in (problem.batch_axes, problem.reduction_axes)
        )
        return (
            -(-row_blocks // self.row_partitions),
            -(-reduction_blocks // self.reduction_partitions),
        )

    def estimate_cost(self, problem: HistogramProblem) -> float:
        partition_count = self.row_partitions * self.reduction_partitions
        block_rows = math.prod(self.block_shape[axis] for axis in problem.batch_axes)
        flush_cost = partition_count * block_rows * problem.bin_count / 4
        step_cost: float = math.prod(self.block_shape)
        if partition_count > 1:
            step_cost = step_cost * partition_count / 2 + _FORK_JOIN_COST
        row_steps, reduction_steps = self.count_steps(problem)
        return row_steps * (reduction_steps * step_cost + flush_cost)


def _select_block_shape(
    problem: HistogramProblem, max_elements: int, max_rows: int
) -> tuple[int, ...]:
    """The largest block, filled from the innermost axis, that divides each axis almost evenly."""
    block: list[int] = []
    for axis, size in reversed(list(enumerate(problem.shape))):
        is_reduced = axis in problem.reduction_axes
        limit = max(1, max_elements if is_reduced else min(max_elements, max_rows))
        tile_size = -(-size // -(-size // limit))
        if tile_size > 8 * CPU_ALIGNMENT:
            tile_size = min(size, tile_size + -tile_size % CPU_ALIGNMENT)
        max_elements //= tile_size
        max_rows //= 1 if is_reduced else tile_size
        block.append(tile_size)
    block.reverse()
    if math.prod(block) > 32 * CPU_ALIGNMENT:
        axis = next(axis for axis, tile_size in enumerate(block) if tile_size > 1)
        if block[axis] % 2:  # XLA halves this axis, and vectorises only equal halves
            spans_axis = block[axis] == problem.shape[axis]
            block[axis] = -(-block[axis] // 4) * 2 if spans_axis else block[axis] - 1
    return tuple(block)


def _select_plan(problem: HistogramProblem, use_fast_path: bool) -> _Plan:
    element_bytes = 4 + problem.dtype.itemsize * problem.is_weighted
    if not use_fast_path:  # a binary search stores each key and its lower bound
        element_bytes += sum(4 + table.dtype.itemsize for table in problem.tables) // 2
    elif not compat.FUSES_CHAINED_GATHERS:  # each gather but the last stores its result
        element_bytes += 4 * (problem.gather_depth - 1)
    max_elements = _BLOCK_BYTES // element_bytes
    max_rows = _PARTITION_HISTOGRAM_BYTES // ((problem.bin_count + 1) * problem.dtype.itemsize)
    if (
        problem.row_count == 1
        and problem.bin_count * problem.dtype.itemsize <= _MAX_PARTITIONED_BYTES
    ):
        max_rows = 1
    if problem.row_length >= 512 and any(x.size > x.shape[-1] for x in problem.tables):
        max_rows = min(max_rows, 1)  # XLA vectorises gathers from one table only
    element_count = math.prod(problem.shape)
    serial_elements = element_count if element_count <= max_elements else max_elements // 2
    plans = [_Plan(_select_block_shape(problem, serial_elements, max_rows))]
    is_short_program = len(problem.tables) <= _MAX_PARTITIONED_TABLES
    if max_rows and is_short_program and use_fast_path == problem.expects_fast_path:
        step_count = -(-element_count // (_PARTITION_COUNT * max_elements))
        balanced_size = -(-element_count // (_PARTITION_COUNT * step_count))
        for size in (max_elements, balanced_size, -(-problem.row_length // _PARTITION_COUNT)):
            block = _select_block_shape(problem, min(size, max_elements), max_rows)
            plans += [_Plan(block, _PARTITION_COUNT, 1), _Plan(block, 1, _PARTITION_COUNT)]
    return min(plans, key=lambda plan: plan.estimate_cost(problem))


def compute_histogram(problem: HistogramProblem, epilogue: Epilogue) -> Sequence[Array]:
    def run_loop(
        use_fast_path: bool, outputs: Sequence[Array] = (), is_enabled: Array | bool = True
    ) -> Sequence[Array]:
        loop = _BlockLoop(problem.collapse_axes(), use_fast_path)
        return loop.compute_outputs(outputs, epilogue, is_enabled)

    use_fast_path = xla.should_use_fast_path(problem)
    if problem.row_count == 1 and problem.row_length <= _MAX_SINGLE_BLOCK_LENGTH:
        results = _compute_single_block(problem.collapse_axes(), use_fast_path is True)
        return epilogue(results.reshape(*problem.batch_shape, problem.bin_count))
    output_bytes = problem.row_count * problem.bin_count * problem.dtype.itemsize
    is_output_small = output_bytes <= _PARTITION_COUNT * _PARTITION_HISTOGRAM_BYTES // 4
    if isinstance(use_fast_path, bool) or is_output_small:
        outputs = branch_on_fast_path(use_fast_path, run_loop)
    else:  # a `cond` would copy the outputs, so one of two loops runs zero iterations
        outputs = run_loop(False, run_loop(True, (), use_fast_path), ~use_fast_path)
    return [x.reshape(*problem.batch_shape, problem.bin_count) for x in outputs]


class _BlockLoop:
    def __init__(self, problem: HistogramProblem, use_fast_path: bool) -> None:
        self.problem, self.use_fast_path = problem, use_fast_path
        self.plan = _select_plan(problem, use_fast_path)
        self.block_batch_shape = tuple(self.plan.block_shape[axis] for axis in problem.batch_axes)
        # A discard bin saves the scatter a branch, but costs a copy of the results.
        is_sparse = (
            math.prod(self.block_batch_shape) == 1 and problem.bin_count > problem.row_length
        )
        self.stored_bin_count = problem.bin_count + (not is_sparse)
        # With few bins, consecutive increments often hit one address and serialise. Distribute
        # them round-robin over replicas of the histogram.
        is_contended = (
            problem.bin_count <= _MAX_REPLICATED_BIN_COUNT
            and len(problem.shape) - 1 in problem.reduction_axes
            and self.plan.block_shape[-1] >= 4096
        )
        self.replica_count = _REPLICA_COUNT if is_contended else 1
        self.index_dtype = select_index_dtype(2 * math.prod(problem.shape))
        self.add_block = jax.jit(self._add_block)  # traced once, not once per partition

    def _repeat[T](self, step_count: Array | int, body: Callable[[Array, T], T], state: T) -> T:
        zero = jnp.zeros((), self.index_dtype)
        if isinstance(step_count, int) and step_count == 1:
            return body(zero, state)
        return lax.fori_loop(zero, jnp.asarray(step_count, self.index_dtype), body, state)

    def compute_outputs(
        self, outputs: Sequence[Array], epilogue: Epilogue, is_enabled: Array | bool
    ) -> Sequence[Array]:
        problem, plan = self.problem, self.plan
        row_steps, reduction_steps = plan.count_steps(problem)
        partitions = list(np.ndindex(plan.row_partitions, plan.reduction_partitions))
        combine = {"sum": jnp.add, "min": jnp.minimum}[problem.reduction]

        arrays = blocks.squeeze_inputs(problem)

        @jax.jit
        def write_rows(outputs: Sequence[Array], row_block: Array, partials: Array) -> list[Array]:
            origin = blocks.get_block_origin(
                problem, plan.block_shape, problem.batch_axes, row_block
            )
            replicas = partials.reshape(*self.block_batch_shape, -1, self.stored_bin_count)
            results = epilogue(problem.reduce_partials(replicas)[..., : problem.bin_count])
            return blocks.write_blocks(outputs, results, origin)

        def count_rows(row_step: Array, outputs: Sequence[Array]) -> Sequence[Array]:
            first_block = row_step * plan.row_partitions

            def add_blocks(step: Array, partials: list[Array]) -> list[Array]:
                return [
                    self.add_block(arrays, x, first_block + i, step * plan.reduction_partitions + j)
                    for x, (i, j) in zip(partials, partitions, strict=True)
                ]

            size = math.prod(self.block_batch_shape) * self.replica_count * self.stored_bin_count
            # XLA may hoist this loop out of the outer one, so it needs `is_enabled` too.
            step_count = reduction_steps * is_enabled if reduction_steps > 1 else 1
            empty = [jnp.full(size, problem.identity)] * len(partitions)
            partials = self._repeat(step_count, add_blocks, empty)
            if plan.reduction_partitions > 1:
                partials = [functools.reduce(combine, partials)]
            for i, partial in enumerate(partials):
                outputs = write_rows(outputs, first_block + i, partial)
            return outputs

        shape = (*problem.batch_shape, problem.bin_count)
        outputs = outputs or epilogue(jnp.zeros(shape, problem.dtype))
        return self._repeat(row_steps * is_enabled, count_rows, outputs)

    def _add_block(
        self, arrays: Sequence[Array], partial: Array, row_block: Array, reduction_block: Array
    ) -> Array:
        problem, block = self.problem, self.plan.block_shape
        origin = blocks.get_block_origin(problem, block, problem.batch_axes, row_block)
        origin |= blocks.get_block_origin(problem, block, problem.reduction_axes, reduction_block)
        tiles = [blocks.slice_input(x, origin, block) for x in arrays]
        indices, weights = xla.map_block(problem, tiles, self.use_fast_path, is_gather_slow=True)
        indices = jnp.where(blocks.mask_overlap(problem, origin, block), indices, problem.bin_count)
        if not problem.reduction_axes:  # then no mask above discards the surplus partitions
            indices = jnp.where(reduction_block == 0, indices, problem.bin_count)
        if self.replica_count > 1:
            replica = lax.broadcasted_iota(np.int32, block, len(block) - 1) & _REPLICA_COUNT - 1
            indices += replica * self.stored_bin_count
        stride = self.replica_count * self.stored_bin_count
        for axis in reversed(problem.batch_axes):
            indices += lax.broadcasted_iota(np.int32, block, axis) * stride
            stride *= block[axis]
        return _scatter_block(problem, partial, indices, weights)


def _scatter_block(problem: HistogramProblem, bins: Array, indices: Array, weights: Array) -> Array:
    indices, numbers = indices.reshape(-1, 1), lax.ScatterDimensionNumbers((), (0,), (0,))
    if problem.is_weighted or bins.dtype != indices.dtype:
        scatter = xla.SCATTERS[problem.reduction]
        return scatter(bins, indices, weights.ravel(), numbers, mode="drop")
    return compat.increment_at(bins, indices)


def _compute_single_block(problem: HistogramProblem, use_fast_path: bool) -> Array:
    """The smallest program for one short row: compilation takes as long for any XLA kernel."""
    # Without nested `jit`s, tracing `jax.numpy` for a new shape takes half as long.
    with jax.disable_jit():
        indices, weights = xla.map_block(problem, problem.arrays, use_fast_path, True)
    return _scatter_block(problem, jnp.full(problem.bin_count, problem.identity), indices, weights)
