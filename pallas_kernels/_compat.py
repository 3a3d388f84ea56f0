"""The differences between JAX versions that concern the kernels."""

import dataclasses
from contextlib import AbstractContextManager

import jax
from jax.sharding import AbstractDevice, AbstractMesh

HAS_TRITON = jax.__version_info__ < (0, 12, 2)
# The keyword arguments of a `plgpu.RefType` that inline code only reads.
READ_ONLY_REF: dict[str, bool] = {"write": False} if jax.__version_info__ >= (0, 12, 1) else {}


@dataclasses.dataclass(frozen=True, slots=True)
class _AbstractGpu(AbstractDevice):
    compute_capability: str


def use_mosaic_target(compute_capability: tuple[int, int]) -> AbstractContextManager[None]:
    """Makes Mosaic GPU lower the kernels traced in this context for `compute_capability`.

    Otherwise it reads the default device, and assumes 9.0 if that is a CPU.
    """
    version = "{}.{}".format(*compute_capability)
    return _use_device(_AbstractGpu(f"compute capability {version}", None, "cuda", version))


def use_triton_target() -> AbstractContextManager[None]:
    """Names the oldest GPU that the Triton kernel supports. XLA still compiles for the real one.

    Otherwise lowering looks up the default device by name, and fails for a CPU or a virtual GPU.
    """
    return _use_device(AbstractDevice("NVIDIA A100", None, "cuda"))


def _use_device(device: AbstractDevice) -> AbstractContextManager[None]:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))
