"""Where Mosaic GPU kernels run, and the hardware limits that launch configs depend on."""

from collections.abc import Iterable

from pallas_kernels.gpu_spec import MAX_MOSAIC_DEVICE_COUNT, GpuSpec
from pallas_kernels.kernel import Kernel

WARP_SIZE = 32
WARPGROUP_SIZE = 128  # a block's thread count is a multiple of this
VECTOR_BYTES = 16  # the widest load or store of one thread
SCRATCH_ALIGNMENT = 1024  # Mosaic aligns each shared-memory array to this many bytes
# Of shared memory. A kernel has static bytes beside its scratch arrays, and the driver reserves
# this many for each further block on an SM.
_RESERVED_BYTES = 1024

# jaxlib assembles every Mosaic kernel of a process for the architecture of the first. A kernel for
# another architecture fails to assemble, or gets machine code that its GPU cannot load.
_process_capability: tuple[int, int] | None = None


def reserve_architecture(compute_capability: tuple[int, int]) -> None:
    """Records that this process compiles a Mosaic kernel. Only the first call has an effect."""
    global _process_capability
    _process_capability = _process_capability or compute_capability


def get_unavailable_reason(gpu: GpuSpec) -> str | None:
    """Returns why no Mosaic kernel runs on `gpu`, or None if they do."""
    actual = "{}.{}".format(*gpu.compute_capability)
    if gpu.compute_capability < (8, 0):  # the first with `redux.sync` and merged shared atomics
        return f"it needs compute capability 8.0 or later, not {actual}"
    if gpu.exceeds_mosaic_device_limit:
        return f"Mosaic GPU runs only on the first {MAX_MOSAIC_DEVICE_COUNT} GPUs of a host"
    if _process_capability and _process_capability != gpu.compute_capability:
        reserved = "{}.{}".format(*_process_capability)
        return (
            "Mosaic GPU compiles for one compute capability per process, and this process has "
            f"used {reserved}, not {actual}"
        )
    return None


class BaseMosaicKernel[Problem, Result](Kernel[Problem, Result]):
    name = "mosaic"

    def get_unavailable_reason(self, gpu: GpuSpec) -> str | None:
        return get_unavailable_reason(gpu)


def get_max_scratch_bytes(gpu: GpuSpec, blocks_per_sm: int = 1) -> int:
    """Returns the shared memory that the scratch arrays of each of `blocks_per_sm` may occupy."""
    block_bytes = gpu.max_shared_memory_bytes // blocks_per_sm - _RESERVED_BYTES
    return block_bytes - block_bytes % SCRATCH_ALIGNMENT


def get_scratch_bytes(array_bytes: Iterable[int]) -> int:
    """Returns the shared memory that scratch arrays of `array_bytes` occupy, with padding."""
    return sum(size + -size % SCRATCH_ALIGNMENT for size in array_bytes)
