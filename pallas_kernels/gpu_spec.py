"""The properties of an NVIDIA GPU that determine launch sizes."""

from typing import NamedTuple, Self

import jax

# jaxlib aborts the process if a Mosaic GPU kernel runs on a later device of the host.
MAX_MOSAIC_DEVICE_COUNT = 8


class GpuSpec(NamedTuple):
    compute_capability: tuple[int, int]
    sm_count: int
    max_shared_memory_bytes: int  # per block, with opt-in
    # Not the ordinal itself, so that the processes of a job compile equal programs.
    exceeds_mosaic_device_limit: bool = False

    @classmethod
    def from_device(cls, device: jax.Device | None) -> Self | None:
        if device is None or device.platform != "gpu":
            return None
        major, minor = map(int, device.compute_capability.split("."))
        return cls(
            (major, minor),
            device.core_count,
            device.shared_memory_per_block_optin,
            get_device_ordinal(device) >= MAX_MOSAIC_DEVICE_COUNT,
        )


def get_device_ordinal(device: jax.Device) -> int:
    """Returns the index of `device` among its host's, or -1 if this process cannot address it."""
    return -1 if device.local_hardware_id is None else device.local_hardware_id


# The default if there is no device to query: in the interpreter, and when exporting a kernel.
H100 = GpuSpec((9, 0), 132, 232_448)
