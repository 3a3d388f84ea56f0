"""Sizes the compaction kernels' grid and memory for a problem and a GPU."""

from typing import NamedTuple

from pallas_kernels.compaction.config import MosaicConfig
from pallas_kernels.compaction.problem import CompactionProblem
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import WARP_SIZE
from pallas_kernels.sizes import divide_rounding_up

TILE_SIZE = WARP_SIZE * 32  # elements per warp and step: one word of flags per lane


class LaunchPlan(NamedTuple):
    is_single_pass: bool  # if so, one warp takes a whole row
    block_count: int
    blocks_per_row: int
    tiles_per_warp: int
    cached_values_per_tile: int  # 0 if the second pass gathers every value from the input


def plan_launch(problem: CompactionProblem, config: MosaicConfig, gpu: GpuSpec) -> LaunchPlan:
    row_count, warp_count = problem.row_count, config.warps_per_block
    tile_count = divide_rounding_up(problem.row_length, TILE_SIZE)
    # Padding is work too, and `size` may exceed the row length.
    work_tile_count = max(tile_count, divide_rounding_up(problem.size, TILE_SIZE))
    if work_tile_count <= 2 or row_count >= config.min_single_pass_rows_per_sm * gpu.sm_count:
        return LaunchPlan(True, divide_rounding_up(row_count, warp_count), 1, tile_count, 0)
    blocks_per_row = min(
        max(1, config.blocks_per_sm * gpu.sm_count // row_count),
        divide_rounding_up(work_tile_count, warp_count),
    )
    caches_values = (
        problem.requests("values")
        and problem.values is None
        and problem.keys.size * problem.keys.dtype.itemsize >= config.min_cached_bytes
    )
    return LaunchPlan(
        is_single_pass=False,
        block_count=row_count * blocks_per_row,
        blocks_per_row=blocks_per_row,
        tiles_per_warp=divide_rounding_up(tile_count, blocks_per_row * warp_count),
        cached_values_per_tile=config.cached_values_per_tile if caches_values else 0,
    )
