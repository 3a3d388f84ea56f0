"""Keeps an elementwise function of long vectors vectorised on the CPU, whatever their length.

XLA splits such a loop between cores, and vectorises it only if the chunks are equal.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxops._core import compat
from jaxops._core.operation import Target
from jaxops._numerics.sizes import is_static

CPU_ALIGNMENT = 192  # a multiple of the usual numbers of chunks
_MIN_SPLIT_LENGTH = 1 << 15  # XLA does not split shorter loops


def needs_alignment(shape: tuple[int, ...]) -> bool:
    is_long_vector = len(shape) == 1 and is_static(*shape) and shape[0] >= _MIN_SPLIT_LENGTH
    return is_long_vector and shape[0] % CPU_ALIGNMENT > 0 and compat.HAS_FAST_CONCATENATE


def map_aligned(function: Callable[..., Array], target: Target, *arrays: Array) -> Array:
    """`function(*arrays)`, computed as an aligned part and a remainder where that is faster."""
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    if not (target.uses_cpu_implementation and needs_alignment(shape)):
        return function(*arrays)
    aligned_length = math.prod(shape) // CPU_ALIGNMENT * CPU_ALIGNMENT
    return jnp.concatenate(
        [
            function(*(x if x.size == 1 else x[part] for x in arrays))
            for part in (slice(aligned_length), slice(aligned_length, None))
        ]
    )
