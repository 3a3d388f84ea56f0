"""The interface between jaxops's dispatcher and a GPU kernel."""

import abc
from typing import ClassVar

from pallas_kernels.gpu_spec import GpuSpec


class Kernel[Problem, Result](abc.ABC):
    """One GPU implementation of a kernel family.

    Subclasses are frozen dataclasses that hold their config. Each `get_*_reason` returns None if
    there is no such reason. Only `run` may import Pallas.
    """

    name: ClassVar[str]  # the value of `implementation=` that selects it
    requires_gpu: ClassVar[bool] = True  # False for an interpreter, which `auto` never selects

    def get_unavailable_reason(self, gpu: GpuSpec) -> str | None:
        """Why the kernel cannot run on `gpu` with the installed JAX."""
        if gpu.compute_capability < (8, 0):  # the first with `redux.sync` and merged shared atomics
            return "it needs compute capability 8.0 or later, not {}.{}".format(
                *gpu.compute_capability
            )
        return None

    @abc.abstractmethod
    def get_unsupported_reason(self, problem: Problem, gpu: GpuSpec) -> str | None:
        """Why the kernel cannot solve `problem`."""

    @abc.abstractmethod
    def get_slowdown_reason(self, problem: Problem, gpu: GpuSpec) -> str | None:
        """Why XLA is faster for `problem`."""

    @abc.abstractmethod
    def run(self, problem: Problem, gpu: GpuSpec) -> Result:
        """Traces the kernel's launches."""
