"""Lets one function run in JAX on traced arrays, and in NumPy on constants."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def get_namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of `arrays` is a JAX array, else `numpy`."""
    return jnp if any(isinstance(x, Array) for x in arrays) else np


def bitcast(x: Array, dtype: DTypeLike) -> Array:
    """Reinterprets `x` as `dtype`, which has the same width."""
    return lax.bitcast_convert_type(x, dtype) if isinstance(x, Array) else x.view(dtype)


def prevent_fusion(x: Array) -> Array:
    """Makes XLA compute `x` once, in its own buffer."""
    return lax.optimization_barrier(x) if isinstance(x, Array) else x


def select_tree[T](condition: Array | bool, on_true: T, on_false: T) -> T:
    """`where` for pytrees."""
    return jax.tree.map(
        lambda a, b: get_namespace(condition, a, b).where(condition, a, b), on_true, on_false
    )
