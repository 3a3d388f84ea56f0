"""Recovers the decimal that was typed from the float32 that `jit` rounded it to."""

import jax
import numpy as np
from jax import Array, lax

from jaxops._numerics import floats
from jaxops._numerics.namespace import get_namespace

_DENOMINATOR = 1e6  # in [0, 1], no two decimals of six places round to one float32


def widen_as_decimal(x: Array) -> Array:
    """Real `x` as float64. A float32 becomes the decimal of at most six places that rounds to it.

    A float32 with no such decimal, and any other dtype, keeps its value. A JAX array needs x64.
    """
    xp, wide = get_namespace(x), floats.to_float64(x)
    if x.dtype != np.float32:
        return wide
    # The select changes no value. XLA would multiply by the reciprocal of a constant divisor.
    decimal = xp.rint(wide * _DENOMINATOR) / xp.where(wide == wide, _DENOMINATOR, wide)
    # Bits are compared because the CPU's float comparison reads a subnormal `x` as 0.
    rounds_to_x = floats.to_bits(decimal.astype(np.float32)) == floats.to_bits(x)
    return xp.where(rounds_to_x, decimal, wide)


def is_short_decimal(x: Array) -> Array:
    """Whether float64 `x` is a decimal of at most six places, but for its own rounding."""
    return abs(x * _DENOMINATOR - get_namespace(x).rint(x * _DENOMINATOR)) <= 2.0**-31 * abs(x)


def widen_list_items[T](items: T) -> T:
    """Applies `widen_as_decimal` to the float32 items of a list that also has other items.

    Converting such a list to one float64 array would make their rounding errors permanent.
    """
    if not isinstance(items, list | tuple):
        return items
    is_float32 = [getattr(x, "dtype", None) == np.float32 for x in items]
    if all(is_float32) or not any(is_float32):
        return items
    pairs = zip(items, is_float32, strict=True)
    return [_widen_item(x) if flag else x for x, flag in pairs]  # type: ignore[return-value]


def _widen_item(x: Array) -> Array:
    """`widen_as_decimal`, with the derivative of a conversion."""
    if not isinstance(x, Array):
        return widen_as_decimal(x)
    with jax.enable_x64(True):
        wide = x.astype(np.float64)
        return wide + lax.stop_gradient(widen_as_decimal(x) - wide)
