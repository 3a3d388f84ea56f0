"""Weights in fixed point. Their sums are integers, so they are the same in any order."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static

_TOTAL_BITS = 62
_MAX_LENGTH_BITS = 40  # assumed for a symbolic length


@dataclasses.dataclass(frozen=True)
class IntegerMasses(WeightMapper):
    def map_weights(self, weights: Array, bin_parameters: object) -> Array:
        return weights.astype(np.int64)


def convert_to_masses(
    fractions: Array, is_positive: Array, axes: AxisSpec, axis_name: AxisName, tolerance: float
) -> Array:
    """Scales each row by a power of two, and rounds it up to integers whose sum fits int64.

    `fractions` are float32 or float64 in [0, 1], and a row's largest is at least 1/2. The masses
    keep that dtype, which holds them exactly. They are at least 1 where `is_positive`, and else 0.
    Rounding moves a row's sum by at most `tolerance` of it, or else by its length in 2^60.
    Needs x64.
    """
    length = math.prod(fractions.shape[axis] for axis in axes.reduction_axes)
    length *= 1 if axis_name is None else lax.axis_size(axis_name)
    length_bits = length.bit_length() if is_static(length) else _MAX_LENGTH_BITS

    def round_up(x: Array) -> Array:
        return jnp.where(is_positive, jnp.maximum(jnp.ceil(x), 1), 0)

    scaled = fractions * 2.0 ** (_TOTAL_BITS - length_bits)
    if 2.0 ** (2 * length_bits - _TOTAL_BITS + 1) > tolerance:  # use the bits that the sum leaves
        totals = round_up(scaled).astype(np.int64).sum(axes.reduction_axes, keepdims=True)
        totals = totals if axis_name is None else lax.psum(totals, axis_name)
        spare_bits = jnp.maximum(lax.clz(totals) - (64 - _TOTAL_BITS), 0)
        scaled *= floats.make_power_of_two(spare_bits, scaled.dtype)
    return round_up(scaled)
