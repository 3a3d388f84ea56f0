"""Sizes the row-program kernel's grid and shared memory. Every constant is reasoned."""

from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import WARP_SIZE, WARPGROUP_SIZE
from pallas_kernels.row_program.problem import RowProgramProblem
from pallas_kernels.sizes import divide_rounding_up

_MAX_THREAD_COUNT = 1024
_MAX_BATCH_THREAD_COUNT = 256  # if the rows fill the GPU, smaller blocks wait less at barriers
_MIN_OUTPUTS_PER_THREAD = 4  # every block of a row repeats all of its passes


class LaunchPlan(NamedTuple):
    thread_count: int
    blocks_per_row: int  # they divide the row's outputs
    results: list[jax.ShapeDtypeStruct | None]  # in shared memory, for each pass but a sum
    partials: dict[int, jax.ShapeDtypeStruct]  # for block collectives, by the bytes of an element


def plan_launch(problem: RowProgramProblem, gpu: GpuSpec) -> LaunchPlan:
    output_size = max((x.size for x in problem.output_types if x is not None), default=1)
    length = max(output_size, *(x.size for x in problem.pass_types))
    limit = _MAX_BATCH_THREAD_COUNT if problem.row_count > 2 * gpu.sm_count else _MAX_THREAD_COUNT
    thread_count = min(length + -length % WARPGROUP_SIZE, limit)
    blocks_per_row = min(
        divide_rounding_up(output_size, thread_count * _MIN_OUTPUTS_PER_THREAD),
        max(1, gpu.sm_count // problem.row_count),
    )
    partials = {
        size: jax.ShapeDtypeStruct((thread_count // WARP_SIZE,), np.dtype(f"i{size}"))
        for size in {max(4, x.dtype.itemsize) for x in problem.pass_types}
    }
    results = [x if x.shape else None for x in problem.pass_types]
    return LaunchPlan(thread_count, blocks_per_row, results, partials)
