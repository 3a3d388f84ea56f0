"""Sizes the counting-sort kernels' grid and memory for a problem and a GPU."""

from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from pallas_kernels.counting_sort.config import MosaicConfig
from pallas_kernels.counting_sort.problem import CountingSortProblem
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic import support
from pallas_kernels.mosaic.support import WARP_SIZE, WARPGROUP_SIZE
from pallas_kernels.sizes import divide_rounding_up

_MIN_WARP_COUNT = WARPGROUP_SIZE // WARP_SIZE


class Scratch[T](NamedTuple):
    """Shared memory. A key is an id, or `group_count` for an id that is out of range."""

    earlier_counts: T  # per key: its count in the row before the current tile
    sizes: T  # per key: its count in the row, and later the number that are kept
    starts: T  # per key: the index in `order` of its first id
    warp_counts: T  # per warp and key: its count, and later the rank of its next id
    keys: T  # of the current tile
    partials: T  # for block scans
    staged: T | None  # the tile's kept ids, sorted: key << 16 | offset in the tile
    staging_offsets: T | None  # per key: index in `staged`, less rank


class LaunchPlan(NamedTuple):
    warp_count: int
    items_per_thread: int  # in one tile
    tiles_per_block: int
    blocks_per_row: int
    is_single_pass: bool  # if so, each block counts the whole row itself
    stages_order: bool

    @property
    def thread_count(self) -> int:
        return self.warp_count * WARP_SIZE

    @property
    def tile_size(self) -> int:
        return self.thread_count * self.items_per_thread

    def get_scratch_types(self, group_count: int) -> Scratch[ShapeDtypeStruct]:
        per_key = ShapeDtypeStruct((group_count + 1,), np.int32)
        return Scratch(
            earlier_counts=per_key,
            sizes=per_key,
            starts=per_key,
            warp_counts=ShapeDtypeStruct((self.warp_count, group_count + 1), np.int32),
            keys=ShapeDtypeStruct((self.tile_size,), np.int16),
            partials=ShapeDtypeStruct((self.warp_count,), np.int32),
            staged=ShapeDtypeStruct((self.tile_size,), np.int32) if self.stages_order else None,
            staging_offsets=per_key if self.stages_order else None,
        )


def plan_launch(
    problem: CountingSortProblem, config: MosaicConfig, gpu: GpuSpec
) -> LaunchPlan | None:
    """Returns the plan with the most warps that fits shared memory, or None if none does."""
    # With many rows, an SM overlaps the barriers of several small blocks.
    warp_count = config.max_warp_count
    while warp_count > _MIN_WARP_COUNT and (
        warp_count * WARP_SIZE >= 2 * problem.row_length
        or warp_count * problem.row_count >= 2 * config.max_warp_count * gpu.sm_count
    ):
        warp_count //= 2
    while warp_count >= _MIN_WARP_COUNT:
        plan = _plan_tiles(problem, config, gpu, warp_count)
        scratch_bytes = support.get_scratch_bytes(plan.get_scratch_types(problem.group_count))
        if scratch_bytes <= support.get_max_scratch_bytes(gpu):
            return plan
        warp_count //= 2
    return None


def _plan_tiles(
    problem: CountingSortProblem, config: MosaicConfig, gpu: GpuSpec, warp_count: int
) -> LaunchPlan:
    step_count = divide_rounding_up(max(1, problem.row_length), warp_count * WARP_SIZE)
    max_blocks_per_row = max(1, config.blocks_per_sm * gpu.sm_count // max(1, problem.row_count))
    steps_per_block = divide_rounding_up(step_count, max_blocks_per_row)
    tiles_per_block = divide_rounding_up(steps_per_block, config.max_items_per_thread)
    items_per_thread = divide_rounding_up(steps_per_block, tiles_per_block)
    blocks_per_row = divide_rounding_up(step_count, tiles_per_block * items_per_thread)
    return LaunchPlan(
        warp_count,
        items_per_thread,
        tiles_per_block,
        blocks_per_row,
        is_single_pass=blocks_per_row == 1 or problem.row_length <= config.max_single_pass_length,
        stages_order="order" in problem.output_types
        and items_per_thread >= config.min_staged_items_per_thread,
    )
