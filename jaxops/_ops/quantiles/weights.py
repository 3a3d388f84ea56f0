"""Converts the weights of a quantile to the masses that radix select counts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.masses import convert_to_masses
from jaxops._core import sharding
from jaxops._core.operation import AxisSpec
from jaxops._numerics import floats
from jaxops._numerics.scaled_float import ScaledFloat
from jaxops._ops.counting.counts import CountOptions

INVALID_WEIGHTS_MESSAGE = (
    "quantile: `weights` must be finite and not negative, with a positive sum in every row, got "
    "a row that is not. Mask its invalid elements with `where`."
)


def convert_weights(
    weights: Array, x: Array, mask: Array | None, options: CountOptions
) -> tuple[Array, Array]:
    """The masses, and which rows are invalid. Needs x64."""
    axes, axis_name = AxisSpec(x.ndim, options.reduction_axes), options.axis_name
    is_narrow = floats.is_float(weights.dtype) and weights.dtype.itemsize <= 4
    x, weights = lax.stop_gradient((x, weights))
    weights = floats.to_float64(weights)
    weights = sharding.broadcast_like(weights, jax.typeof(x).update(dtype=weights.dtype))
    # Bit patterns compare subnormals too. A negative weight other than -0.0 becomes a NaN.
    bits, limits = floats.to_bits(weights), np.iinfo(np.int64)
    bits = jnp.where(bits == limits.min, 0, jnp.where(bits < 0, limits.max, bits))
    bits = bits if mask is None else jnp.where(mask, bits, 0)
    max_bits = bits.max(axes.reduction_axes, keepdims=True, initial=0)
    max_bits = max_bits if axis_name is None else lax.pmax(max_bits, axis_name)
    is_invalid = (max_bits == 0) | ~jnp.isfinite(floats.from_bits(max_bits))
    largest = ScaledFloat.from_array(floats.from_bits(max_bits))
    exponent = largest.exponent + floats.get_exponent(largest.mantissa).astype(np.int32) + 1
    fractions = ScaledFloat.from_array(floats.from_bits(bits), -exponent).to_array()
    is_positive = bits > 0
    if floats.is_float(x.dtype):  # a NaN propagates whatever its weight, as in NumPy
        is_positive |= floats.is_nan(x) & (mask is None or mask)
    masses = convert_to_masses(
        fractions, is_positive & ~is_invalid, 0, axes, axis_name, options.request
    )
    return masses.astype(np.float32) if is_narrow else masses, is_invalid.squeeze(
        axes.reduction_axes
    )
