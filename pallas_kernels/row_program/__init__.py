"""The row-program family's GPU kernel. It returns `[row_count, size]` for each used output."""

import dataclasses

import jax
from jax import Array

from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import (
    BaseMosaicKernel,
    get_max_scratch_bytes,
    get_scratch_bytes,
    get_short_rows_reason,
)
from pallas_kernels.row_program.mosaic_plan import plan_launch
from pallas_kernels.row_program.problem import RowProgramProblem
from pallas_kernels.sizes import select_index_dtype


@dataclasses.dataclass(frozen=True)
class MosaicKernel(BaseMosaicKernel[RowProgramProblem, list[Array | None]]):
    def get_unsupported_reason(self, problem: RowProgramProblem, gpu: GpuSpec) -> str | None:
        sizes = [x.size for x in jax.tree.leaves(problem.tables)]
        sizes += [problem.row_count * x.size for x in jax.tree.leaves(problem.output_types)]
        if select_index_dtype(max(sizes)).itemsize > 4:
            return f"the sizes of its arrays must fit int32, and one is {max(sizes)}"
        plan = plan_launch(problem, gpu)
        if get_scratch_bytes((plan.results, plan.partials)) > get_max_scratch_bytes(gpu):
            return "this GPU's shared memory is too small for its tables"
        return None

    def get_slowdown_reason(self, problem: RowProgramProblem, gpu: GpuSpec) -> str | None:
        types = jax.tree.leaves((problem.pass_types, problem.output_types))
        return get_short_rows_reason(problem.row_count, max(x.size for x in types))

    def run(self, problem: RowProgramProblem, gpu: GpuSpec) -> list[Array | None]:
        from pallas_kernels.row_program.mosaic import run_program

        return run_program(problem, plan_launch(problem, gpu), gpu)


KERNELS = (MosaicKernel(),)
