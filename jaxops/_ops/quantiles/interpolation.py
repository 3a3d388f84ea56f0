"""Interpolates between two neighbours in float64, with NumPy's formulas, and rounds once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._core import compat, tracing
from jaxops._core.deferred import call_deferred
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.double_double import DoubleDouble
from jaxops._ops.quantiles.position import CONTINUOUS_METHODS, Method, Position

_SCALE_EXPONENT = 600  # scales tiny neighbours out of the subnormal range


class Interpolated(NamedTuple):
    values: Array
    fractions: Array  # the derivative in the upper neighbour
    slopes: Array  # the derivative in `q`
    index_slopes: Array  # the derivative of `fractions` in `q`


class InterpolationSpec(NamedTuple):
    method: Method
    dtype: np.dtype


def _interpolate_row(spec: InterpolationSpec, operands: tuple[Array, Position]) -> Interpolated:
    neighbours, position = operands
    _, fraction = position.compute_interval(spec.method)
    index_slope = position.compute_index_slope(spec.method)
    is_wide = tracing.is_wide_integer(neighbours.dtype)
    interpolate = _interpolate_wide_integers if is_wide else _interpolate_floats
    lower, upper = jnp.split(neighbours, 2)
    value, difference = interpolate(lower, upper, fraction)
    # A value that is not finite does not change with `q`.
    slope = jnp.where(jnp.isfinite(value) & (index_slope != 0), difference * index_slope, 0)
    dtype = f"f{max(4, spec.dtype.itemsize)}"
    derivatives = (x.astype(dtype) for x in (fraction, slope, index_slope))
    return Interpolated(_round_to_dtype(value, spec.dtype), *derivatives)


def _interpolate_floats(lower: Array, upper: Array, fraction: Array) -> tuple[Array, Array]:
    """The float64 value and `upper - lower`, for neighbours that float64 holds exactly."""
    compute_lerp = _compute_scaled_lerp if lower.dtype == np.float64 else _compute_lerp
    lower, upper = map(floats.to_float64, (lower, upper))
    value = compute_lerp(lower, upper, fraction)
    value = jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), value, lower + upper)
    is_lower = (fraction == 0) | (floats.to_bits(lower) == floats.to_bits(upper))
    return jnp.where(is_lower, lower, jnp.where(fraction == 1, upper, value)), upper - lower


def _interpolate_wide_integers(lower: Array, upper: Array, fraction: Array) -> tuple[Array, Array]:
    """As `_interpolate_floats`. The step from `lower` is a 128-bit product, so it may cancel."""
    difference = sort_keys.to_unsigned(upper - lower)
    scaled_fraction = jnp.where(fraction == 1, 0, fraction * 2.0**64)
    fixed_fraction = scaled_fraction.astype(np.uint64)
    # The step is `integer_step + remainder / 2**64`. A signed remainder rounds it to nearest.
    remainder = (difference * fixed_fraction).astype(np.int64)
    integer_step = compat.multiply_high(difference, fixed_fraction) + (remainder < 0)
    remainder += difference * (scaled_fraction - jnp.floor(scaled_fraction))
    nearest = jnp.where(fraction == 1, upper, lower + integer_step.astype(lower.dtype))
    high, low = DoubleDouble.from_array(nearest)
    # Smaller neighbours give NumPy's result, and that of a narrower dtype, bit for bit.
    lower, upper = map(floats.to_float64, (lower, upper))
    is_small = jnp.maximum(abs(lower), abs(upper)) < 2.0**52
    value = jnp.where(
        is_small, _compute_lerp(lower, upper, fraction), high + (low + remainder * 2.0**-64)
    )
    return value, difference.astype(np.float64)


def _compute_lerp(lower: Array, upper: Array, fraction: Array) -> Array:
    """Steps from the nearer neighbour, as `np.quantile` does. Halfway it is `np.median`'s mean."""
    is_near_lower = fraction < 0.5
    step = floats.multiply_unfused(upper - lower, jnp.where(is_near_lower, fraction, fraction - 1))
    value = jnp.where(is_near_lower, lower, upper) + step
    return jnp.where(fraction == 0.5, (lower + upper) * 0.5, value)


def _compute_scaled_lerp(lower: Array, upper: Array, fraction: Array) -> Array:
    """`_compute_lerp` for neighbours whose difference may overflow or be subnormal."""
    max_magnitude = jnp.maximum(abs(lower), abs(upper))
    is_tiny, is_huge = max_magnitude < 2.0**-500, max_magnitude > 2.0**1021
    scaled = [
        jnp.where(is_tiny, floats.to_float64(x, _SCALE_EXPONENT), jnp.where(is_huge, x * 0.25, x))
        for x in (lower, upper)
    ]
    value = _compute_lerp(scaled[0], scaled[1], fraction)
    tiny_value = floats.from_float64(value, np.float64, _SCALE_EXPONENT)
    return jnp.where(is_tiny, tiny_value, jnp.where(is_huge, value * 4, value))


def _round_to_dtype(x: Array, dtype: np.dtype) -> Array:
    """Rounds float64 `x` once. A conversion by way of float32 would round twice."""
    if dtype.itemsize >= 4:
        return floats.from_float64(x, dtype)
    info = jnp.finfo(dtype)
    ulp_exponent = jnp.clip(floats.get_exponent(x), info.minexp, info.maxexp) - info.nmant
    ulps = jnp.rint(x * floats.make_power_of_two(-ulp_exponent, np.float64))
    rounded = ulps * floats.make_power_of_two(ulp_exponent, np.float64)
    return floats.from_float64(rounded, np.float32).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def interpolate_neighbours(
    spec: InterpolationSpec, neighbours: Array, position: Position
) -> Interpolated:
    """`neighbours` are the elements at `QuantileRanks`."""
    return call_deferred(_interpolate_row, spec, (neighbours, position), neighbours.ndim - 1)


@functools.partial(interpolate_neighbours.defjvp, symbolic_zeros=True)
@jax.enable_x64(True)
@tracing.use_standard_promotion()
def _compute_interpolation_jvp(
    spec: InterpolationSpec, primals: tuple[Array, Position], tangents: tuple[Array, Position]
) -> tuple[Interpolated, Interpolated]:
    """The fractions and slopes have tangents too, which give the mixed derivative."""
    outputs = interpolate_neighbours(spec, *primals)
    neighbour_tangents, (q_tangent, _) = tangents
    values = fractions = slopes = jnp.zeros_like(outputs.slopes)
    index_slopes = lax.stop_gradient(outputs.index_slopes)
    if is_nonzero_tangent(neighbour_tangents):
        lower, upper = jnp.split(neighbour_tangents.astype(values.dtype), 2, axis=-1)
        values += (1 - outputs.fractions) * lower + outputs.fractions * upper
        slopes += (upper - lower) * index_slopes
    if is_nonzero_tangent(q_tangent) and spec.method in CONTINUOUS_METHODS:
        q_tangent = q_tangent[..., 0].astype(values.dtype)
        values += outputs.slopes * q_tangent
        fractions += index_slopes * q_tangent
    return outputs, Interpolated(
        values.astype(spec.dtype), fractions, slopes, jnp.zeros_like(slopes)
    )


def is_nonzero_tangent(tangent: Array | SymbolicZero) -> bool:
    return not isinstance(tangent, SymbolicZero) and floats.is_float(tangent.dtype)
