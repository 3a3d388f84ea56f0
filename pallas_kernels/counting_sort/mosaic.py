"""A stable counting sort in Mosaic GPU. Each block owns a chunk of one row, and no block waits.

A block needs each group's count in the row and in the chunks before its own. For a short row it
counts them itself; otherwise an earlier launch has counted each chunk. It then takes one tile at a
time. Each warp counts its part of the tile, a scan over the warps turns the counts into ranks, and
each warp ranks 32 ids at a time by finding the lanes that hold the same one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels.counting_sort.config import MosaicConfig
from pallas_kernels.counting_sort.mosaic_plan import LaunchPlan, Scratch
from pallas_kernels.counting_sort.problem import CountingSortProblem
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic import block, launch, memory, thread, warp
from pallas_kernels.mosaic.inline import ZERO, convert_scalar
from pallas_kernels.mosaic.support import WARP_SIZE


class _Inputs[T](NamedTuple):
    ids: T
    capacity: T | None
    chunk_counts: T | None  # [block_count, group_count]


def sort_ids(
    problem: CountingSortProblem, config: MosaicConfig, plan: LaunchPlan, gpu: GpuSpec
) -> dict[str, Array]:
    """Returns the requested outputs by name."""
    block_count = problem.row_count * plan.blocks_per_row
    launch_kernel = functools.partial(
        launch.launch_kernel, block_count=block_count, thread_count=plan.thread_count, gpu=gpu
    )
    create_chunk = functools.partial(_Chunk, problem, config, plan)
    scratch = plan.get_scratch_types(problem.group_count)
    chunk_counts = None
    if not plan.is_single_pass:
        chunk_counts = launch_kernel(
            lambda ids, counts, scratch: create_chunk(ids).count_ids(counts, scratch),
            name="count_ids",
            inputs=problem.ids,
            outputs=ShapeDtypeStruct((block_count, problem.group_count), np.int32),
            scratch=scratch.sizes,
        )
    return launch_kernel(
        lambda inputs, outputs, scratch: _Ranker(
            create_chunk(inputs.ids), inputs, outputs, scratch
        ).rank_ids(),
        name="rank_ids",
        inputs=_Inputs(problem.ids, problem.capacity, chunk_counts),
        outputs=problem.output_types,
        scratch=scratch,
    )


def _clamp_to_range(value: Array, maximum: int) -> Array:
    """Returns the integer `value` as int32, or `maximum` if it is negative or larger."""
    unsigned = np.uint64 if value.dtype.itemsize == 8 else np.uint32
    return lax.min(value.astype(unsigned), unsigned(maximum)).astype(np.int32)


class _Chunk:
    """One block's part of a row."""

    def __init__(
        self,
        problem: CountingSortProblem,
        config: MosaicConfig,
        plan: LaunchPlan,
        ids_ref: jax.Ref,
    ) -> None:
        self.problem, self.config, self.plan, self._ids_ref = problem, config, plan, ids_ref
        self.thread, self.block = thread.get_thread_index(), thread.get_block_index()
        self.row = lax.div(self.block, np.int32(plan.blocks_per_row))
        self.length = plan.tiles_per_block * plan.tile_size
        self.start = (self.block - self.row * plan.blocks_per_row) * self.length
        self.stop = self.start + lax.min(problem.row_length - self.start, np.int32(self.length))
        self.for_range_in_block = functools.partial(thread.for_range_in_block, plan.thread_count)
        self._row_start = self.row.astype(np.int64) * problem.row_length

    def get_flat_index(self, index: Array) -> Array:
        return self._row_start + index.astype(np.int64)

    def read_keys(
        self,
        start: Array,
        stop: Array,
        stride: int,
        max_count: int,
        visit: Callable[[Array, Array], None],
    ) -> None:
        """Calls `visit(index, key)` for the at most `max_count` indices in the range.

        To avoid branches, it may also visit indices from `stop` on, with the key of an invalid id.
        """
        discard_key = self.problem.group_count
        unroll = min(self.config.loads_per_thread, max_count)

        def read_batch(first: Array) -> None:
            indices, last = [first + i * stride for i in range(unroll)], stop - 1
            flat_indices = (self.get_flat_index(lax.min(index, last)) for index in indices)
            ids = [memory.load(self._ids_ref, index) for index in flat_indices]
            for index, value in zip(indices, ids, strict=True):
                key = _clamp_to_range(value, discard_key)
                visit(index, lax.select(index < stop, key, np.int32(discard_key)))

        thread.for_range(start, stop, unroll * stride, read_batch)

    def count_keys(
        self, start: ArrayLike, stop: Array, max_length: int, counts_smem: jax.Ref
    ) -> None:
        """The block adds the keys in `range(start, stop)` to `counts_smem`."""
        stride = self.plan.thread_count
        self.read_keys(
            start + self.thread,
            stop,
            stride,
            -(-max_length // stride),
            lambda _, key: memory.update_atomically("add", counts_smem, key, 1),
        )

    def count_ids(self, chunk_counts_ref: jax.Ref, counts_smem: jax.Ref) -> None:
        """The body of the first of two launches."""
        group_count = self.problem.group_count

        def write_count(group: Array) -> None:
            index = self.block * group_count + group
            memory.store(chunk_counts_ref, index, memory.load(counts_smem, group))

        self.for_range_in_block(group_count + 1, lambda key: memory.store(counts_smem, key, 0))
        block.sync_block()
        self.count_keys(self.start, self.stop, self.length, counts_smem)
        block.sync_block()
        self.for_range_in_block(group_count, write_count)


class _Ranker:
    """The code of one block of the launch that writes the outputs."""

    def __init__(
        self,
        chunk: _Chunk,
        inputs: _Inputs[jax.Ref],
        outputs: dict[str, jax.Ref],
        scratch: Scratch[jax.Ref],
    ) -> None:
        self._chunk, self._inputs, self._outputs, self._smem = chunk, inputs, outputs, scratch
        self._problem, self._plan = chunk.problem, chunk.plan
        self._group_count = chunk.problem.group_count
        self._lane, self._warp = warp.get_lane_index(), warp.get_warp_index()
        self._warp_counts_start = self._warp * (self._group_count + 1)

    def rank_ids(self) -> None:
        chunk, smem = self._chunk, self._smem

        def clear_counts(key: Array) -> None:
            memory.store(smem.earlier_counts, key, 0)
            memory.store(smem.sizes, key, 0)

        chunk.for_range_in_block(self._group_count + 1, clear_counts)
        block.sync_block()
        if self._inputs.chunk_counts is None:
            self._count_row()
        else:
            self._sum_chunk_counts(self._inputs.chunk_counts)
        block.sync_block()
        memory.store(smem.sizes, self._group_count, 0, chunk.thread == 0)  # keeps no invalid id
        kept_count = self._scan_groups(
            self._apply_capacity, functools.partial(memory.store, smem.starts)
        )
        if self._outputs.keys() != {"sizes"}:
            sort_tile = functools.partial(self._sort_tile, kept_count)
            thread.for_range(chunk.start, chunk.stop, self._plan.tile_size, sort_tile)

    def _count_row(self) -> None:
        """Counts the earlier chunks into `earlier_counts`, and the other ones into `sizes`."""
        chunk, length = self._chunk, self._problem.row_length
        if self._plan.blocks_per_row > 1:
            chunk.count_keys(0, chunk.start, length, self._smem.earlier_counts)
        chunk.count_keys(chunk.start, convert_scalar(length, np.int32), length, self._smem.sizes)

    def _sum_chunk_counts(self, chunk_counts_ref: jax.Ref) -> None:
        """As `_count_row`. If there are few groups, several threads share each group's sum."""
        chunk, group_count, chunk_count = self._chunk, self._group_count, self._plan.blocks_per_row
        stride = min(chunk_count, max(1, self._plan.thread_count // group_count))
        unroll = min(chunk.config.loads_per_thread, -(-chunk_count // stride))
        first_block = chunk.row * chunk_count
        last_block = first_block + (chunk_count - 1)

        def sum_group(work_index: Array) -> None:
            phase = lax.div(work_index, np.int32(group_count))
            group = work_index - phase * group_count

            def add_batch(first: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                earlier, total = sums
                for block_index in (first + i * stride for i in range(unroll)):
                    index = lax.min(block_index, last_block) * group_count + group
                    count = memory.load(chunk_counts_ref, index)
                    earlier += lax.select(block_index < chunk.block, count, ZERO)
                    total += lax.select(block_index <= last_block, count, ZERO)
                return earlier, total

            earlier, total = thread.fold_range(
                first_block + phase, last_block + 1, unroll * stride, add_batch, (ZERO, ZERO)
            )
            memory.update_atomically("add", self._smem.earlier_counts, group, earlier)
            memory.update_atomically("add", self._smem.sizes, group, total - earlier)

        chunk.for_range_in_block(stride * group_count, sum_group)

    def _apply_capacity(self, group: Array) -> Array:
        """Sets and returns the number of ids that `group` keeps."""
        chunk, smem, capacity = self._chunk, self._smem, self._problem.capacity
        size = memory.load(smem.earlier_counts, group) + memory.load(smem.sizes, group)
        if capacity is not None:
            row_count, column_count = capacity.shape
            index = chunk.row.astype(np.int64) * (column_count if row_count > 1 else 0)
            index += (group if column_count > 1 else 0 * group).astype(np.int64)
            limit = memory.load(self._inputs.capacity, index)
            size = lax.min(size, _clamp_to_range(limit, self._problem.row_length))
        memory.store(smem.sizes, group, size)
        if "sizes" in self._outputs:
            index = chunk.row.astype(np.int64) * self._group_count + group.astype(np.int64)
            memory.store(self._outputs["sizes"], index, size, chunk.start == 0)
        return size

    def _scan_groups(
        self, get_count: Callable[[Array], Array], use_sum: Callable[[Array, Array], None]
    ) -> Array:
        """Calls `use_sum(group, exclusive sum of get_count)` for each group, and returns the total.

        Thread `i` makes both calls for the groups that equal `i` modulo the thread count. A block
        barrier must separate two scans.
        """

        def scan_batch(first: Array, carry: Array) -> Array:
            group = first + self._chunk.thread
            is_group = group < self._group_count
            count = lax.cond(is_group, lambda: get_count(group), lambda: ZERO)
            inclusive_sum, total = block.scan_block("add", count, self._smem.partials)
            pl.when(is_group)(lambda: use_sum(group, carry + inclusive_sum - count))
            if self._group_count > self._plan.thread_count:
                block.sync_block()  # the next batch overwrites `partials`
            return carry + total

        return thread.fold_range(0, self._group_count, self._plan.thread_count, scan_batch, ZERO)

    def _sort_tile(self, kept_count: Array, tile_start: Array) -> None:
        warp_length = self._plan.items_per_thread * WARP_SIZE
        start = tile_start + self._warp * warp_length
        stop = lax.min(start + warp_length, self._chunk.stop)
        self._count_warp_keys(tile_start, start, stop)
        block.sync_block()
        if self._plan.stages_order:
            staged_count = self._scan_groups(self._count_kept_in_tile, self._set_staging_offset)
        else:
            self._chunk.for_range_in_block(self._group_count, self._scan_warp_counts)
        block.sync_block()
        # The dropped ids follow the kept ones, in the order of the input.
        first_dropped = kept_count + start - self._count_kept_before_warp()
        rank_step = functools.partial(self._rank_step, tile_start, stop)
        thread.fold_range(start, stop, WARP_SIZE, rank_step, first_dropped)
        if self._plan.stages_order:
            block.sync_block()
            self._chunk.for_range_in_block(
                staged_count, functools.partial(self._write_staged, tile_start)
            )

    def _count_warp_keys(self, tile_start: Array, start: Array, stop: Array) -> None:
        """Counts the keys in `range(start, stop)`, and keeps them in shared memory."""
        smem, counts_start = self._smem, self._warp_counts_start

        def count_key(index: Array, key: Array) -> None:
            memory.store(smem.keys, index - tile_start, key, index < stop)
            memory.update_atomically("add", smem.warp_counts, counts_start + key, 1)

        def clear_count(key: Array) -> None:
            memory.store(smem.warp_counts, counts_start + key, 0)

        warp.sync_warp()  # other lanes may still be reading the previous tile's counts
        thread.for_range(self._lane, self._group_count + 1, WARP_SIZE, clear_count)
        warp.sync_warp()
        item_count = self._plan.items_per_thread
        self._chunk.read_keys(start + self._lane, stop, WARP_SIZE, item_count, count_key)

    def _scan_warp_counts(self, group: Array) -> None:
        """Replaces each warp's count of `group` by its first rank, and updates `earlier_counts`."""
        smem, stride = self._smem, self._group_count + 1

        def scan_warp_count(offset: Array, rank: Array) -> Array:
            count = memory.load(smem.warp_counts, offset + group)
            memory.store(smem.warp_counts, offset + group, rank)
            return rank + count

        rank = memory.load(smem.earlier_counts, group)
        rank = thread.fold_range(0, self._plan.warp_count * stride, stride, scan_warp_count, rank)
        memory.store(smem.earlier_counts, group, rank)

    def _count_kept_in_tile(self, group: Array) -> Array:
        self._scan_warp_counts(group)
        refs = self._smem.warp_counts, self._smem.earlier_counts, self._smem.sizes
        first_rank, stop_rank, size = (memory.load(ref, group) for ref in refs)
        return lax.min(stop_rank, size) - lax.min(first_rank, size)

    def _set_staging_offset(self, group: Array, staging_start: Array) -> None:
        first_rank = memory.load(self._smem.warp_counts, group)
        memory.store(self._smem.staging_offsets, group, staging_start - first_rank)

    def _count_kept_before_warp(self) -> Array:
        def add_group(group: Array, total: Array) -> Array:
            rank = memory.load(self._smem.warp_counts, self._warp_counts_start + group)
            return total + lax.min(rank, memory.load(self._smem.sizes, group))

        total = thread.fold_range(self._lane, self._group_count, WARP_SIZE, add_group, ZERO)
        return warp.reduce_warp("add", total)

    def _find_peers(self, key: Array) -> Array:
        """Returns the mask of the lanes that hold `key`."""
        if self._chunk.config.uses_match_instruction:
            return warp.match_any(key)
        different_lanes: ArrayLike = ZERO
        for bit in range(self._group_count.bit_length()):
            # All ones or all zeros. Without the barrier, LLVM extracts the bit twice.
            bit_mask = lax.optimization_barrier(key << 31 - bit >> 31)
            different_lanes = lax.bitwise_or(different_lanes, warp.ballot(bit_mask < 0) ^ bit_mask)
        return lax.bitwise_not(different_lanes)

    def _rank_step(
        self, tile_start: Array, stop: Array, first: Array, next_dropped: Array
    ) -> Array:
        """Ranks the 32 ids from index `first`. Returns the destination of the next dropped id."""
        smem, outputs, lower_lanes = self._smem, self._outputs, warp.get_lower_lanes_mask()
        index = first + self._lane
        is_in_row, offset = index < stop, index - tile_start
        key = memory.load(smem.keys, offset).astype(np.int32)
        key = lax.select(is_in_row, key, np.int32(self._group_count))
        peers, count_index = self._find_peers(key), self._warp_counts_start + key
        rank = memory.load(smem.warp_counts, count_index) + thread.count_bits(peers & lower_lanes)
        warp.sync_warp()
        memory.store(
            smem.warp_counts, count_index, rank + 1, thread.find_highest_bit(peers) == self._lane
        )
        warp.sync_warp()
        is_kept = rank < memory.load(smem.sizes, key)
        dropped_lanes = warp.ballot(~is_kept)
        destination = lax.select(
            is_kept,
            memory.load(smem.starts, key) + rank,
            next_dropped + thread.count_bits(dropped_lanes & lower_lanes),
        )
        per_id = {"inverse": destination, "rank": lax.select(is_kept, rank, np.int32(-1))}
        for name, value in per_id.items():
            if name in outputs:
                memory.store(outputs[name], self._chunk.get_flat_index(index), value, is_in_row)
        is_direct = is_in_row
        if self._plan.stages_order:
            staged_index = memory.load(smem.staging_offsets, key) + rank
            memory.store(smem.staged, staged_index, key << 16 | offset, is_kept)
            is_direct &= ~is_kept  # dropped ids already have consecutive destinations
        if "order" in outputs:
            memory.store(
                outputs["order"], self._chunk.get_flat_index(destination), index, is_direct
            )
        return next_dropped + thread.count_bits(dropped_lanes)

    def _write_staged(self, tile_start: Array, staged_index: Array) -> None:
        """Neighbouring threads mostly hold one group, so their stores to `order` coalesce."""
        smem, entry = self._smem, memory.load(self._smem.staged, staged_index)
        key, index = entry >> 16, tile_start + (entry & 0xFFFF)
        rank = staged_index - memory.load(smem.staging_offsets, key)
        destination = memory.load(smem.starts, key) + rank
        memory.store(self._outputs["order"], self._chunk.get_flat_index(destination), index)
