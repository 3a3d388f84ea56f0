"""Floats with a separate exponent, so that no intermediate result overflows or is subnormal."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from jaxops._numerics import floats
from jaxops._numerics.namespace import get_namespace


class ScaledFloat(NamedTuple):
    """`mantissa * 2**exponent`. The mantissa is float32 or float64, and far from its limits."""

    mantissa: Array
    exponent: Array  # int32

    @classmethod
    def from_array(cls, x: Array, exponent: Array | int = 0) -> Self:
        """`x * 2**exponent`."""
        xp, info = get_namespace(x), np.finfo(x.dtype)
        is_subnormal, ulps = floats.to_subnormal_ulps(x, x.dtype)
        normal = xp.where(is_subnormal, ulps, x)
        x_exponent = (floats.to_bits(abs(normal)) >> info.nmant).astype(np.int32) - info.maxexp
        x_exponent = xp.clip(x_exponent, info.minexp, -info.minexp)
        ulp_exponent = xp.where(is_subnormal, np.int32(info.minexp - info.nmant), 0)
        mantissa = normal * floats.make_power_of_two(-x_exponent, x.dtype)
        return cls(mantissa, x_exponent + ulp_exponent + exponent)

    def sum(self, axes: Sequence[int]) -> Self:
        """Keeps the summed axes, with length 1."""
        max_exponent = self.exponent.max(tuple(axes), keepdims=True)
        aligned = _ldexp(self.mantissa, self.exponent - max_exponent)
        return self.from_array(aligned.sum(tuple(axes), keepdims=True), max_exponent)

    def divide(self, other: Self) -> Self:
        return type(self)(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def to_array(self) -> Array:
        info = np.finfo(self.mantissa.dtype)
        ulps = _ldexp(self.mantissa, self.exponent + (info.nmant - info.minexp))
        return get_namespace(ulps).where(
            abs(ulps) < 2.0**info.nmant,
            floats.from_subnormal_ulps(ulps, info.dtype),
            _ldexp(self.mantissa, self.exponent),
        )


def _ldexp(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, in two multiplications since the power alone may be out of range."""
    limit = -2 * np.finfo(x.dtype).minexp
    exponent = get_namespace(exponent).clip(exponent, -limit, limit)
    first, second = exponent >> 1, exponent - (exponent >> 1)
    return x * floats.make_power_of_two(first, x.dtype) * floats.make_power_of_two(second, x.dtype)
