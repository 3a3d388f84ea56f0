"""The counting-sort family's GPU kernel. It returns the requested outputs by name."""

import dataclasses

import jax
from jax import Array

from pallas_kernels.counting_sort.config import MosaicConfig
from pallas_kernels.counting_sort.mosaic_plan import plan_launch
from pallas_kernels.counting_sort.problem import CountingSortProblem
from pallas_kernels.dtypes import get_unsupported_dtype_reason
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import BaseMosaicKernel, get_short_rows_reason
from pallas_kernels.sizes import select_index_dtype


@dataclasses.dataclass(frozen=True)
class MosaicKernel(BaseMosaicKernel[CountingSortProblem, dict[str, Array]]):
    config: MosaicConfig = dataclasses.field(default_factory=MosaicConfig)

    def get_unsupported_reason(self, problem: CountingSortProblem, gpu: GpuSpec) -> str | None:
        largest = max(problem.ids.shape)
        if select_index_dtype(largest).itemsize > 4:
            return f"its row count and row length must fit int32, and one is {largest}"
        if plan_launch(problem, self.config, gpu) is None:
            return f"this GPU's shared memory is too small for {problem.group_count} groups"
        arrays = jax.tree.leaves((problem.ids, problem.capacity))
        return get_unsupported_dtype_reason(*(x.dtype for x in arrays))

    def get_slowdown_reason(self, problem: CountingSortProblem, gpu: GpuSpec) -> str | None:
        if problem.group_count > self.config.max_fast_group_count:
            return f"more than {self.config.max_fast_group_count} groups need too many counters"
        return get_short_rows_reason(problem.row_count, problem.row_length)

    def run(self, problem: CountingSortProblem, gpu: GpuSpec) -> dict[str, Array]:
        from pallas_kernels.counting_sort.mosaic import sort_ids

        plan = plan_launch(problem, self.config, gpu)
        assert plan is not None
        return sort_ids(problem, self.config, plan, gpu)


KERNELS = (MosaicKernel(),)
