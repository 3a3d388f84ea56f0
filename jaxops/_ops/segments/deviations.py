"""The float64 terms that the passes of a mean or a variance sum, one per element."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._numerics import floats

_MAX_SCALE_EXPONENT = 1000


class Center(NamedTuple):
    """The deviation of `x` is `x * scale - mean - residual`. The fields are float64, or omitted."""

    mean: Array | None = None
    residual: Array | None = None
    scale: Array | None = None  # a power of two, so that no square overflows or underflows


def select_scale(root_magnitude_sums: Array) -> Array:
    exponent = -2 * floats.get_exponent(root_magnitude_sums)
    exponent = jnp.clip(exponent, -_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)
    return floats.make_power_of_two(exponent, np.float64)


def compute_deviations(x: Array, center: Center) -> Array:
    """Elementwise. 64-bit integers need an integer `center.mean`."""
    mean, residual, scale = center
    if x.dtype.itemsize == 8 and not floats.is_float(x.dtype):
        assert mean is not None
        # Float64 holds each half exactly, so only a difference of over 53 bits is rounded.
        result = (floats.to_float64(x >> 32 << 32) - mean) + floats.to_float64(x & 2**32 - 1)
    else:
        result = floats.to_float64(x) if scale is None else _apply_scale(x, scale)
        result = result if mean is None else result - mean
    return result if residual is None else result - residual


def _apply_scale(x: Array, scale: Array) -> Array:
    """`x * scale` for float64 `x`, which may be subnormal."""
    info = np.finfo(np.float64)
    is_subnormal, ulps = floats.to_subnormal_ulps(x, np.float64)
    ulp_scale_bits = floats.to_bits(scale) + (info.minexp - info.nmant << info.nmant)
    scale = jnp.where(is_subnormal, floats.from_bits(jnp.maximum(ulp_scale_bits, 0)), scale)
    return floats.multiply_unfused(jnp.where(is_subnormal, ulps, x), scale)


@dataclasses.dataclass(frozen=True)
class Deviations(WeightMapper):
    """The bin parameters are a `Center`."""

    is_squared: bool = False

    def map_weights(self, weights: Array, bin_parameters: Center) -> Array:
        deviations = compute_deviations(weights, bin_parameters)
        return deviations * deviations if self.is_squared else deviations


@dataclasses.dataclass(frozen=True)
class RootMagnitudes(WeightMapper):
    """Within a factor of 2 of `sqrt(abs(x))` for float64 `x`, so that the sum cannot overflow."""

    def map_weights(self, weights: Array, bin_parameters: object) -> Array:
        magnitude_bits = floats.to_bits(weights) & np.iinfo(np.int64).max
        return floats.from_bits((magnitude_bits >> 1) + (1023 << 51))  # halves the exponent
