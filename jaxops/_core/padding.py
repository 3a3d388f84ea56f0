"""Bounds the number of programs that eager reductions over ever new lengths compile.

A program takes far longer to compile than to run, and its memory is not released. So after a few
shapes of similar size, input is flattened, padded to a rounded length and masked. A shape that
keeps recurring gets its own program after all, which saves the copy.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from jaxops._core import compat, tracing
from jaxops._core.sharding import replicate_axes
from jaxops._numerics.namespace import get_namespace

_UNPADDED_SHAPES_PER_OCTAVE = 4
_MAX_PADDED_CALLS_PER_SHAPE = 256  # their copies then cost about as much as a compilation


@functools.lru_cache(maxsize=4096)
def _get_call_counter(op: str, shape: tuple[int, ...]) -> Iterator[int]:
    """Counts up to 0, from which `shape` has its own program."""
    shape_index = next(_get_shape_counter(op, math.prod(shape).bit_length()))
    is_padded = shape_index >= _UNPADDED_SHAPES_PER_OCTAVE
    return itertools.count(-_MAX_PADDED_CALLS_PER_SHAPE * is_padded)


@functools.cache
def _get_shape_counter(op: str, octave: int) -> Iterator[int]:
    return itertools.count()


def pad_reduction[T](
    op: str, shape: tuple[int, ...], arrays: T, where: Array | None
) -> tuple[T, Array] | None:
    """Returns `arrays` and `where` padded along one axis, or None if `op` should get them as is.

    `op` reduces all of `shape`. Each array broadcasts to it, or has it as its leading axes.
    """
    if not (shape and compat.is_outside_transformations()):
        return None
    if next(_get_call_counter(op, shape)) >= 0:
        return None
    device_arrays = [x for x in jax.tree.leaves((arrays, where)) if isinstance(x, Array)]
    if any(len(x.sharding.device_set) > 1 for x in device_arrays):
        return None
    sharding = next((_get_placement(x) for x in device_arrays if x.committed), None)
    is_on_accelerator = not all(map(is_in_host_memory, device_arrays))

    def pad_array(x: Array) -> Array:
        if not isinstance(x, Array):
            return _pad_array(shape, x)
        if is_on_accelerator:
            return _pad_on_device(shape, x)  # a small program, unlike the op's
        return put_on_device(_pad_array(shape, np.asarray(x)))

    def put_on_device(x: Any) -> Array:
        with jax.enable_x64(True):  # `x` has the dtype of a JAX array already
            return jax.device_put(x, sharding)

    mask: Any = np.True_ if where is None else where
    if is_on_accelerator:
        mask = _pad_on_device(shape, put_on_device(mask))
    else:
        mask = _pad_array(shape, np.asarray(mask))
        mask = put_on_device(mask) if device_arrays else mask
    return jax.tree.map(pad_array, arrays), mask


def _get_placement(x: Array) -> Sharding:
    """The sharding of `x`, which is on one device, for an array of any rank."""
    return x.sharding.update(spec=jax.P()) if isinstance(x.sharding, NamedSharding) else x.sharding


def is_in_host_memory(x: Array) -> bool:
    """Whether `np.asarray(x)` copies nothing."""
    return isinstance(x, np.ndarray) or [d.platform for d in x.sharding.device_set] == ["cpu"]


def _pad_array(shape: tuple[int, ...], x: Array | np.ndarray) -> Array:
    xp, length, core_shape = get_namespace(x), math.prod(shape), x.shape[len(shape) :]
    flat = xp.broadcast_to(x, shape + core_shape).reshape(length, *core_shape)
    padding = xp.zeros((tracing.round_up_size(length) - length, *core_shape), x.dtype)
    return xp.concatenate([flat, padding])


@tracing.jit_implementation(0)
def _pad_on_device(shape: tuple[int, ...], x: Array) -> Array:
    return _pad_array(shape, replicate_axes(x))
