"""The histogram family's GPU kernels. Each returns `[row_count, bin_count]`."""

import dataclasses

import jax
from jax import Array

from pallas_kernels import _compat
from pallas_kernels.dtypes import get_unsupported_dtype_reason
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram import mosaic_plan
from pallas_kernels.histogram.config import MosaicConfig, TritonConfig
from pallas_kernels.histogram.problem import HistogramProblem
from pallas_kernels.kernel import Kernel
from pallas_kernels.mosaic.support import BaseMosaicKernel

_FEATURES_REASON = "it would transpose the features, and read the ids for each"


@dataclasses.dataclass(frozen=True)
class MosaicKernel(BaseMosaicKernel[HistogramProblem, Array]):
    config: MosaicConfig = dataclasses.field(default_factory=MosaicConfig)

    def get_unsupported_reason(self, problem: HistogramProblem, gpu: GpuSpec) -> str | None:
        return _get_limit_reason(problem, mosaic_plan.MAX_TAGGED_BIN_COUNT)

    def get_slowdown_reason(self, problem: HistogramProblem, gpu: GpuSpec) -> str | None:
        if problem.has_features and not mosaic_plan.has_feature_tiles(problem, gpu, self.config):
            return _FEATURES_REASON
        if problem.row_count * problem.bin_count <= self.config.max_free_bin_count:
            return None
        min_element_count = self.config.min_elements_per_bin * problem.bin_count
        return _get_small_input_reason(problem, min_element_count, problem.bin_count)

    def run(self, problem: HistogramProblem, gpu: GpuSpec) -> Array:
        from pallas_kernels.histogram import mosaic

        return mosaic.compute_histogram(problem, gpu, self.config)


@dataclasses.dataclass(frozen=True)
class TritonKernel(Kernel[HistogramProblem, Array]):
    config: TritonConfig = dataclasses.field(default_factory=TritonConfig)

    name = "triton"

    def get_unavailable_reason(self, gpu: GpuSpec) -> str | None:
        if not _compat.HAS_TRITON:
            return f"JAX 0.12.2 removed Pallas Triton, and this is JAX {jax.__version__}"
        return super().get_unavailable_reason(gpu)

    def get_unsupported_reason(self, problem: HistogramProblem, gpu: GpuSpec) -> str | None:
        if problem.reduction != "sum":
            return "it computes only sums"
        config = self.config
        limit = config.max_weighted_bin_count if problem.is_weighted else config.max_bin_count
        # Pallas moves to 64-bit offsets only past 2**32 bytes, but its 32-bit ones are signed.
        if any(x.size > 2**31 and x.size * x.dtype.itemsize <= 2**32 for x in problem.arrays):
            return "Pallas Triton cannot index between 2**31 and 2**32 one-byte elements"
        return _get_limit_reason(problem, limit)

    def get_slowdown_reason(self, problem: HistogramProblem, gpu: GpuSpec) -> str | None:
        config = self.config
        limit = (
            config.max_fast_weighted_bin_count if problem.is_weighted else config.max_fast_bin_count
        )
        if problem.has_features:
            return _FEATURES_REASON
        if problem.bin_count > limit:
            return "XLA is faster with this many bins"
        return _get_small_input_reason(problem, config.min_element_count, config.min_row_length)

    def run(self, problem: HistogramProblem, gpu: GpuSpec) -> Array:
        from pallas_kernels.histogram import triton

        return triton.compute_histogram(problem, gpu, self.config, interpret=not self.requires_gpu)


class InterpretedTritonKernel(TritonKernel):
    name = "triton-interpret"
    requires_gpu = False


def _get_limit_reason(problem: HistogramProblem, max_bin_count: int) -> str | None:
    if problem.bin_count > max_bin_count:
        return f"it takes at most {max_bin_count} bins here, not {problem.bin_count}"
    if problem.row_count >= 2**31:
        return f"it takes fewer than 2**31 rows, not {problem.row_count}"
    return get_unsupported_dtype_reason(*(array.dtype for array, _ in problem.columns))


def _get_small_input_reason(
    problem: HistogramProblem, min_element_count: int, min_row_length: int
) -> str | None:
    """A kernel initialises and writes every bin, while a scatter touches only those it hits."""
    if problem.row_count * problem.row_length < min_element_count:
        return "too few elements"
    return "rows too short" if problem.row_length < min_row_length else None


# In order of preference.
KERNELS = (MosaicKernel(), TritonKernel(), InterpretedTritonKernel())
