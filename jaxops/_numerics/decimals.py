"""Recovers the decimal that was typed from the float32 that `jit` rounded it to."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics import floats
from jaxops._numerics.namespace import get_namespace

_DENOMINATOR = 1e6  # in [0, 1], no two decimals of six places round to one float32


def widen_as_decimal(x: Array) -> Array:
    """Real `x` as float64. A float32 becomes the decimal of at most six places that rounds to it.

    A float32 with no such decimal, and any other dtype, keeps its value. A JAX array needs x64.
    """
    if x.dtype != np.float32:
        return floats.to_float64(x)
    return _widen_traced(x) if isinstance(x, Array) else _widen_float32(x)


def _widen_float32(x: Array) -> Array:
    xp, wide = get_namespace(x), floats.to_float64(x)
    # The select changes no value. XLA would multiply by the reciprocal of a constant divisor.
    decimal = xp.rint(wide * _DENOMINATOR) / xp.where(wide == wide, _DENOMINATOR, wide)
    # Bits are compared because the CPU's float comparison reads a subnormal `x` as 0.
    rounds_to_x = floats.to_bits(decimal.astype(np.float32)) == floats.to_bits(x)
    return xp.where(rounds_to_x, decimal, wide)


_widen_traced = jax.custom_jvp(_widen_float32)


@_widen_traced.defjvp
@jax.enable_x64(True)
def _compute_widening_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _widen_traced(jnp.asarray(primals[0])), tangents[0].astype(np.float64)


def widen_list_items[T](items: T) -> T:
    """Applies `widen_as_decimal` to the float32 items of a list that also has other items.

    Converting such a list to one float64 array would make their rounding errors permanent.
    """
    if not isinstance(items, list | tuple):
        return items
    is_float32 = [getattr(x, "dtype", None) == np.float32 for x in items]
    if all(is_float32) or not any(is_float32):
        return items
    with jax.enable_x64(True):
        pairs = zip(items, is_float32, strict=True)
        return [widen_as_decimal(x) if flag else x for x, flag in pairs]  # type: ignore
