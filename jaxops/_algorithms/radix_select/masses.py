"""Weights in fixed point. Their sums are integers, so they are the same in any order."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.operation import Histogram
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core.dispatch import ImplementationRequest
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static

_TOTAL_BITS = 62
_MAX_LENGTH_BITS = 40  # assumed for a symbolic length


@dataclasses.dataclass(frozen=True)
class IntegerMasses(WeightMapper):
    exponent: int = 0

    def map_weights(self, weights: Array, bin_parameters: object) -> Array:
        return (weights * 2.0**self.exponent).astype(np.int64)


def convert_to_masses(
    fractions: Array,
    is_positive: Array,
    tolerance: float,
    axes: AxisSpec,
    axis_name: AxisName,
    request: ImplementationRequest,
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

    exponent = _TOTAL_BITS - length_bits
    scale: Array | float = 2.0**exponent
    if 2.0 ** (length_bits + 1 - exponent) > tolerance:  # use the bits that the sum leaves
        # A histogram of one bin, since a plain sum would store every term in 64 bits.
        ids = jnp.zeros((1,) * (axes.rank + 1), np.int32)
        histogram = Histogram(
            (IdentityMapper(1),), np.dtype(np.int64), request, IntegerMasses(exponent)
        )
        operands = HistogramOperands((ids,), (None,), (), fractions)
        totals = apply_operation(histogram, operands, axes, axis_name=axis_name).sums[..., 0]
        upper_bounds = jnp.expand_dims(totals, axes.reduction_axes) + length
        spare_bits = jnp.maximum(lax.clz(upper_bounds) - (64 - _TOTAL_BITS), 0)
        scale *= floats.make_power_of_two(spare_bits, fractions.dtype)
    return jnp.where(is_positive, jnp.maximum(jnp.ceil(fractions * scale), 1), 0)
