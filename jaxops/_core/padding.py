"""Bounds the number of programs that eager reductions over ever new lengths compile.

A program takes far longer to compile than to run, and its memory is not released. So after a few
shapes of similar size, input is flattened, padded to a rounded length and masked. A shape that
keeps recurring gets its own program after all, which saves the copy.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxops._core import compat, tracing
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
    if not all(map(is_in_host_memory, device_arrays)):
        return _pad_on_device(shape, arrays, where)  # a small program, unlike the op's
    padded, mask = _pad_arrays(shape, *jax.tree.map(np.asarray, (arrays, where)))
    if not device_arrays:
        return padded, mask
    sharding = next((x.sharding for x in device_arrays if x.committed), None)

    def restore_placement(original: Array, x: Array) -> Array:
        with jax.enable_x64(True):  # `x` has the dtype of a JAX array already
            return jax.device_put(x, sharding) if isinstance(original, Array) else x

    return jax.tree.map(restore_placement, arrays, padded), jax.device_put(mask, sharding)


def is_in_host_memory(x: Array) -> bool:
    """Whether `np.asarray(x)` copies nothing."""
    return isinstance(x, np.ndarray) or [d.platform for d in x.sharding.device_set] == ["cpu"]


def _pad_arrays[T](shape: tuple[int, ...], arrays: T, where: Array | None) -> tuple[T, Array]:
    xp, length = get_namespace(*jax.tree.leaves((arrays, where))), math.prod(shape)

    def pad_array(x: Array) -> Array:
        core_shape = x.shape[len(shape) :]
        flat = xp.broadcast_to(x, shape + core_shape).reshape(length, *core_shape)
        padding = xp.zeros((tracing.round_up_size(length) - length, *core_shape), x.dtype)
        return xp.concatenate([flat, padding])

    return jax.tree.map(pad_array, (arrays, xp.asarray(True) if where is None else where))


_pad_on_device = tracing.jit_implementation(0)(_pad_arrays)
