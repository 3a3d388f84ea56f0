"""Where Mosaic GPU kernels run, and the hardware limits that launch configs depend on."""

import jax

from pallas_kernels.gpu_spec import MAX_MOSAIC_DEVICE_COUNT, GpuSpec
from pallas_kernels.kernel import Kernel

WARP_SIZE = 32
WARPGROUP_SIZE = 128  # a block's thread count is a multiple of this
VECTOR_BYTES = 16  # the widest load or store of one thread
SCRATCH_ALIGNMENT = 1024  # Mosaic aligns each shared-memory array to this many bytes
# Of shared memory. A kernel has static bytes beside its scratch arrays, and the driver reserves
# this many for each further block on an SM.
_RESERVED_BYTES = 1024
_MAX_SHORT_ROW_COUNT = 1024  # reasoned: idle lanes matter once the rows fill the GPU

# jaxlib assembles every Mosaic kernel of a process for the architecture of the first. A kernel for
# another architecture fails to assemble, or gets machine code that its GPU cannot load.
_process_capability: tuple[int, int] | None = None


def reserve_architecture(compute_capability: tuple[int, int]) -> None:
    """Records that this process compiles a Mosaic kernel. Only the first call has an effect."""
    global _process_capability
    _process_capability = _process_capability or compute_capability


class BaseMosaicKernel[Problem, Result](Kernel[Problem, Result]):
    name = "mosaic"

    def get_unavailable_reason(self, gpu: GpuSpec) -> str | None:
        if gpu.exceeds_mosaic_device_limit:
            return f"Mosaic GPU runs only on the first {MAX_MOSAIC_DEVICE_COUNT} GPUs of a host"
        reason = super().get_unavailable_reason(gpu)
        if reason or _process_capability in (None, gpu.compute_capability):
            return reason
        return (
            "Mosaic GPU compiles for one compute capability per process, and this process has used "
            "{}.{}, not {}.{}".format(*_process_capability or (), *gpu.compute_capability)
        )


def get_short_rows_reason(row_count: int, row_length: int) -> str | None:
    """For kernels that give each row a warp or a block."""
    if row_length < WARP_SIZE and row_count > _MAX_SHORT_ROW_COUNT:
        return f"rows of fewer than {WARP_SIZE} elements leave most lanes idle"
    return None


def get_max_scratch_bytes(gpu: GpuSpec, blocks_per_sm: int = 1) -> int:
    """Returns the shared memory that the scratch arrays of each of `blocks_per_sm` may occupy."""
    block_bytes = gpu.max_shared_memory_bytes // blocks_per_sm - _RESERVED_BYTES
    return block_bytes - block_bytes % SCRATCH_ALIGNMENT


def get_scratch_bytes(scratch: object) -> int:
    """Returns the shared memory that a pytree of array types occupies, with padding."""
    sizes = (x.size * x.dtype.itemsize for x in jax.tree.leaves(scratch))
    return sum(size + -size % SCRATCH_ALIGNMENT for size in sizes)
