"""The compaction family's GPU kernel. It returns the requested outputs by name."""

import dataclasses

from jax import Array

from pallas_kernels.compaction.config import MosaicConfig
from pallas_kernels.compaction.mosaic_plan import plan_launch
from pallas_kernels.compaction.problem import CompactionProblem
from pallas_kernels.dtypes import get_unsupported_dtype_reason
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import BaseMosaicKernel, get_short_rows_reason
from pallas_kernels.sizes import select_index_dtype


@dataclasses.dataclass(frozen=True)
class MosaicKernel(BaseMosaicKernel[CompactionProblem, dict[str, Array]]):
    config: MosaicConfig = dataclasses.field(default_factory=MosaicConfig)

    def get_unsupported_reason(self, problem: CompactionProblem, gpu: GpuSpec) -> str | None:
        largest = max(problem.row_count, problem.row_length, problem.size)
        if select_index_dtype(largest).itemsize > 4:
            return f"its row count, row length and `size` must fit int32, and one is {largest}"
        return get_unsupported_dtype_reason(problem.keys.dtype, problem.fill_value.dtype)

    def get_slowdown_reason(self, problem: CompactionProblem, gpu: GpuSpec) -> str | None:
        if problem.output_types.keys() <= {"flag_count"}:
            return "XLA counts the flags in a fused reduction"
        return get_short_rows_reason(problem.row_count, problem.row_length)

    def run(self, problem: CompactionProblem, gpu: GpuSpec) -> dict[str, Array]:
        from pallas_kernels.compaction.mosaic import compact

        return compact(problem, self.config, plan_launch(problem, self.config, gpu), gpu)


KERNELS = (MosaicKernel(),)
