"""Sizes the Mosaic kernel's grid, blocks and shared memory for a problem and a GPU.

A region is the elements of a group of adjacent rows. A block reads one chunk of one region, and
updates one slice of the region's accumulators, of which there is one per (row, bin) pair.
"""

import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram.chunks import select_chunk_count
from pallas_kernels.histogram.config import HotBinConfig, MosaicConfig
from pallas_kernels.histogram.problem import HistogramProblem
from pallas_kernels.mosaic.support import (
    VECTOR_BYTES,
    WARPGROUP_SIZE,
    get_max_scratch_bytes,
    get_scratch_bytes,
)
from pallas_kernels.sizes import floor_power_of_two

_SECTOR_BYTES = 32  # the unit in which the GPU reads global memory
_MAX_STRIDED_READ_COUNT = 4  # reading each sector more often costs more than a transposed copy
_SMALL_TABLE_BYTES = 16 << 10
SKETCH_SIZE = 8192  # the counters that estimate the frequencies of sampled accumulators
MAX_TAGGED_BIN_COUNT = 2**27 - 1  # a hot bin's 32-bit tag holds its index, and 5 bits of frequency


class AxisLayout(NamedTuple):
    """The input as `[outer, segment, channel, run]`. Rows are the (outer, channel) pairs."""

    outer_count: int
    segment_count: int
    channel_count: int
    run_length: int

    @property
    def segment_stride(self) -> int:
        return self.channel_count * self.run_length


class Scratch[T](NamedTuple):
    """A block's shared memory: types in the plan, and refs in the kernel."""

    replicas: T  # the replicas of each accumulator, then those of each hot-bin slot
    tables: tuple[T, ...]  # empty if the tables stay in global memory
    bin_lookup: T | None  # the bin of each bit pattern of a 1- or 2-byte element
    hot_tags: T | None
    sketch: T | None


class LaunchPlan(NamedTuple):
    layout: AxisLayout
    group_size: int  # rows per region
    chunk_count: int  # per region
    slice_count: int  # per region
    thread_count: int
    vector_size: int  # elements per load
    vectors_per_thread: int  # per iteration of the main loop
    row_stride: int  # accumulators between the same bin of adjacent rows
    accumulator_count: int  # per slice; also the index of the discard accumulator
    replica_count: int  # of each accumulator in shared memory; 0 if they are in global memory
    hot_bins: HotBinConfig | None
    scratch: Scratch[jax.ShapeDtypeStruct]

    @property
    def group_count(self) -> int:
        """The number of regions per outer index."""
        return math.ceil(self.layout.channel_count / self.group_size)

    @property
    def block_count(self) -> int:
        return self.layout.outer_count * self.group_count * self.chunk_count * self.slice_count

    @property
    def has_global_accumulators(self) -> bool:
        return self.replica_count == 0


def get_axis_layout(problem: HistogramProblem) -> AxisLayout | None:
    """Returns None if batch and reduction axes alternate more often than the layout allows."""
    axes = [axis for axis, size in enumerate(problem.shape) if size != 1]
    groups = itertools.groupby(axes, problem.reduction_axes.__contains__)
    sizes = [math.prod(problem.shape[axis] for axis in group) for _, group in groups]
    if axes and axes[-1] not in problem.reduction_axes:
        sizes.append(1)
    return AxisLayout(*[1] * (4 - len(sizes)), *sizes) if len(sizes) <= 4 else None


def needs_transpose(problem: HistogramProblem, gpu: GpuSpec, config: MosaicConfig) -> bool:
    """Returns whether the kernel should read a copy of the input in which rows are contiguous."""
    layout = get_axis_layout(problem)
    if layout is None:
        return True
    width = _select_group_size(problem, layout, gpu, config) * layout.run_length
    sector_size = min(_SECTOR_BYTES // _get_element_bytes(problem), layout.segment_stride)
    return layout.segment_count > 1 and sector_size > _MAX_STRIDED_READ_COUNT * width


def has_feature_tiles(problem: HistogramProblem, gpu: GpuSpec, config: MosaicConfig) -> bool:
    """Returns whether a block holds the bins of enough features to read whole sectors in place."""
    layout = get_axis_layout(problem)
    if layout is None:
        return False
    min_size = min(_SECTOR_BYTES // _get_element_bytes(problem), layout.channel_count)
    return _select_group_size(problem, layout, gpu, config) >= min_size


def create_launch_plan(problem: HistogramProblem, gpu: GpuSpec, config: MosaicConfig) -> LaunchPlan:
    layout = get_axis_layout(problem)
    assert layout is not None
    group_size = _select_group_size(problem, layout, gpu, config)
    region_size = group_size * problem.row_length
    region_count = layout.outer_count * math.ceil(layout.channel_count / group_size)

    # The accumulators go to shared memory, in slices if necessary, or else stay in global memory.
    row_stride = _get_row_stride(problem) if group_size > 1 else problem.bin_count
    slice_count, table_bytes = _select_slice_count(problem, group_size * row_stride, gpu, config)
    has_global_accumulators = slice_count > (
        config.max_weighted_slice_count if problem.is_weighted else config.max_slice_count
    )
    slice_count = 1 if has_global_accumulators else slice_count
    accumulator_count = math.ceil(group_size * row_stride / slice_count)
    accumulator_bytes = (accumulator_count + 1) * problem.partial_dtype.itemsize

    # Long regions get few large blocks, which flush little. Many short ones get small blocks.
    is_long = region_size >= config.min_long_region_size or region_count <= gpu.sm_count
    blocks_per_sm = config.blocks_per_sm if is_long else config.threads_per_sm // WARPGROUP_SIZE
    while (
        blocks_per_sm > 1
        and get_max_scratch_bytes(gpu, blocks_per_sm) < accumulator_bytes + table_bytes
    ):
        blocks_per_sm //= 2
    thread_count = config.threads_per_sm // blocks_per_sm

    vector_size = VECTOR_BYTES // _get_element_bytes(problem)
    if layout.segment_count > 1 and group_size < layout.channel_count:
        vector_size = math.gcd(vector_size, layout.segment_stride, group_size * layout.run_length)
    max_vector_count = _select_vectors_per_thread(problem, vector_size, config)
    tile_size = thread_count * vector_size * max_vector_count
    chunk_count = select_chunk_count(
        region_count * slice_count,
        region_size,
        gpu.sm_count * blocks_per_sm,
        min_chunk_size=tile_size if has_global_accumulators else max(tile_size, accumulator_count),
    )
    if not (problem.is_weighted or problem.tables) and region_size <= config.max_single_block_size:
        chunk_count = 1
    chunk_size = region_size // chunk_count

    # The remaining shared memory goes to a bin lookup table, hot bins and replicas, in that order.
    free_bytes = get_max_scratch_bytes(gpu, blocks_per_sm) - table_bytes
    bin_lookup = _plan_bin_lookup(problem, chunk_size, free_bytes - accumulator_bytes, config)
    hot_bins: HotBinConfig | None
    if has_global_accumulators:
        replica_count = 0
        hot_bins = (
            config.global_weighted_hot_bins if problem.is_weighted else config.global_hot_bins
        )
    else:
        free_bytes -= get_scratch_bytes(bin_lookup)
        replica_count, hot_bins = _select_replicas(
            problem, accumulator_count, chunk_size, free_bytes, config
        )
    total_replica_count = (accumulator_count + 1) * replica_count
    total_replica_count += hot_bins.slot_count * hot_bins.replica_count if hot_bins else 0

    return LaunchPlan(
        layout=layout,
        group_size=group_size,
        chunk_count=chunk_count,
        slice_count=slice_count,
        thread_count=thread_count,
        vector_size=vector_size,
        vectors_per_thread=min(
            max_vector_count, floor_power_of_two(chunk_size // (thread_count * vector_size))
        ),
        row_stride=row_stride,
        accumulator_count=accumulator_count,
        replica_count=replica_count,
        hot_bins=hot_bins,
        scratch=Scratch(
            replicas=_get_type(total_replica_count, problem.partial_dtype),
            tables=tuple(_get_type(x.shape[-1], x.dtype) for x in problem.tables if table_bytes),
            bin_lookup=bin_lookup,
            hot_tags=_get_type(hot_bins.slot_count, np.uint32) if hot_bins else None,
            sketch=_get_type(SKETCH_SIZE, np.uint32) if hot_bins else None,
        ),
    )


def _select_slice_count(
    problem: HistogramProblem, accumulator_count: int, gpu: GpuSpec, config: MosaicConfig
) -> tuple[int, int]:
    """Returns the number of slices for `accumulator_count`, and the bytes of shared tables.

    Large tables stay in global memory if they would cost another slice.
    """
    free_bytes, item_bytes = get_max_scratch_bytes(gpu), problem.partial_dtype.itemsize
    if problem.is_weighted:
        free_bytes -= _get_hot_bin_bytes(problem, config.shared_hot_bins)
    table_bytes = _get_table_bytes(problem)
    if table_bytes > max(_SMALL_TABLE_BYTES, free_bytes - (accumulator_count + 1) * item_bytes):
        table_bytes = 0
    max_accumulator_count = (free_bytes - table_bytes) // item_bytes - 1
    return math.ceil(accumulator_count / max_accumulator_count), table_bytes


def _select_replicas(
    problem: HistogramProblem,
    accumulator_count: int,
    chunk_size: int,
    free_bytes: int,
    config: MosaicConfig,
) -> tuple[int, HotBinConfig | None]:
    """Returns the replica count of accumulators in shared memory, and any cache of hot bins."""
    accumulator_bytes = (accumulator_count + 1) * problem.partial_dtype.itemsize
    max_entry_count = chunk_size // config.min_elements_per_entry
    is_narrow = _get_element_bytes(problem) < 4
    max_count = config.narrow_replica_count if is_narrow else config.replica_count
    max_count = config.weighted_replica_count if problem.is_weighted else max_count
    max_count = min(max_count, max_entry_count // (accumulator_count + 1))
    uncached_count = min(max_count, free_bytes // accumulator_bytes)
    free_bytes -= _get_hot_bin_bytes(problem, config.shared_hot_bins)
    if (
        problem.is_weighted
        and uncached_count < config.min_uncached_replica_count
        and max_entry_count >= SKETCH_SIZE
        and free_bytes >= accumulator_bytes
    ):
        return floor_power_of_two(
            min(max_count, free_bytes // accumulator_bytes)
        ), config.shared_hot_bins
    return floor_power_of_two(uncached_count), None


def _select_group_size(
    problem: HistogramProblem, layout: AxisLayout, gpu: GpuSpec, config: MosaicConfig
) -> int:
    """Returns the number of adjacent rows that a block counts together."""
    if any(math.prod(table.shape[:-1]) > 1 for table in problem.tables):
        return 1  # a block binds the tables of one row
    row_bytes = _get_row_stride(problem) * problem.partial_dtype.itemsize
    fixed_bytes = _get_table_bytes(problem) + problem.partial_dtype.itemsize
    small_block_bytes = get_max_scratch_bytes(gpu, config.threads_per_sm // WARPGROUP_SIZE)
    group_size = min(
        config.short_region_size // problem.row_length,
        (small_block_bytes - fixed_bytes) // row_bytes,
        problem.row_count // gpu.sm_count,
    )
    if layout.segment_count > 1:
        if problem.is_weighted:
            fixed_bytes += _get_hot_bin_bytes(problem, config.shared_hot_bins)
        run_bytes = layout.run_length * _get_element_bytes(problem)
        max_size = (get_max_scratch_bytes(gpu) - fixed_bytes) // row_bytes
        group_size = max(group_size, min(math.ceil(config.segment_bytes / run_bytes), max_size))
    if group_size >= layout.channel_count:
        return layout.channel_count
    # The last group overlaps its predecessor, so equalise the groups, but keep them aligned.
    group_size = floor_power_of_two(group_size)
    alignment = math.gcd(group_size, layout.channel_count, VECTOR_BYTES)
    group_count = math.ceil(layout.channel_count / group_size)
    return math.ceil(layout.channel_count / (group_count * alignment)) * alignment


def _select_vectors_per_thread(
    problem: HistogramProblem, vector_size: int, config: MosaicConfig
) -> int:
    register_bytes = sum(max(4, column.array.dtype.itemsize) for column in problem.columns)
    vector_count = floor_power_of_two(config.bytes_per_thread // (register_bytes * vector_size))
    is_single_input = len(problem.columns) == 1
    return max(vector_count, config.min_vectors_per_thread if is_single_input else 1)


def _plan_bin_lookup(
    problem: HistogramProblem, chunk_size: int, free_bytes: int, config: MosaicConfig
) -> jax.ShapeDtypeStruct | None:
    """Tabulates the bin mapper if it reads tables, and its only input has few bit patterns."""
    dtype = problem.columns[0].array.dtype
    if len(problem.columns) > 1 or not problem.tables or problem.is_weighted or dtype.itemsize > 2:
        return None
    lookup = _get_type(256**dtype.itemsize, np.uint16)
    fits = get_scratch_bytes(lookup) <= free_bytes and problem.bin_count < 2**16
    return lookup if fits and config.min_reads_per_pattern * lookup.size <= chunk_size else None


def _get_row_stride(problem: HistogramProblem) -> int:
    """Includes a discard bin. It is odd, so that the same bin of adjacent rows differs in bank."""
    return (problem.bin_count + 1) | 1


def _get_element_bytes(problem: HistogramProblem) -> int:
    """Returns the largest element size among the columns that are read with vector loads."""
    columns = filter(problem.is_contiguous, problem.columns)
    return max((column.array.dtype.itemsize for column in columns), default=4)


def _get_table_bytes(problem: HistogramProblem) -> int:
    return get_scratch_bytes([_get_type(x.shape[-1], x.dtype) for x in problem.tables])


def _get_hot_bin_bytes(problem: HistogramProblem, hot_bins: HotBinConfig) -> int:
    replicas = _get_type(hot_bins.slot_count * hot_bins.replica_count, problem.partial_dtype)
    return get_scratch_bytes(
        [replicas, *(_get_type(n, "u4") for n in (hot_bins.slot_count, SKETCH_SIZE))]
    )


def _get_type(size: int, dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), dtype)
