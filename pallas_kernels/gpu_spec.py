"""The properties of an NVIDIA GPU that determine launch sizes."""

from typing import NamedTuple, Self

import jax


class GpuSpec(NamedTuple):
    compute_capability: tuple[int, int]
    sm_count: int
    max_shared_memory_bytes: int  # per block, with opt-in

    @classmethod
    def from_device(cls, device: jax.Device | None) -> Self | None:
        if device is None or device.platform != "gpu":
            return None
        major, minor = map(int, device.compute_capability.split("."))
        return cls((major, minor), device.core_count, device.shared_memory_per_block_optin)


# The default if there is no device to query: in the interpreter, and when exporting a kernel.
H100 = GpuSpec((9, 0), 132, 232_448)
