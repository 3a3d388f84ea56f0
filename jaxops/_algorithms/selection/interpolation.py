"""Interpolates between two neighbours in float64, with NumPy's formulas, and rounds once."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.selection.position import (
    Method,
    Position,
    multiply_unfused,
)
from jaxops._core import tracing
from jaxops._core.operation import AxisSpec, LoweringContext, Operation, OutputTypes
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats

_SCALE_EXPONENT = 600  # scales tiny neighbours out of the subnormal range


class InterpolationOperands(NamedTuple):
    neighbours: Array  # the elements of `Position.compute_ranks`
    position: Position


class Interpolated(NamedTuple):
    values: Array
    fractions: Array  # the derivative in the upper neighbour
    slopes: Array  # the derivative in `q`


@dataclasses.dataclass(frozen=True)
class Interpolate(Operation[InterpolationOperands, Interpolated]):
    method: Method
    dtype: np.dtype

    output_class = Interpolated
    runs_per_shard = False

    @property
    def derivative_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    def get_output_types(self, operands: InterpolationOperands) -> OutputTypes:
        shape = operands.position.q.shape[-2:-1]
        dtypes = (self.dtype, self.derivative_dtype, self.derivative_dtype)
        types = (jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes)
        return dict(zip(Interpolated._fields, types, strict=True))

    def compute_outputs(
        self, context: LoweringContext, operands: InterpolationOperands
    ) -> Interpolated:
        return context.axes.map_rows(self._compute_row, operands)

    def _compute_row(self, operands: InterpolationOperands) -> Interpolated:
        neighbours, position = operands
        lower, upper = map(floats.to_float64, jnp.split(neighbours, 2))
        index = position.compute_index()
        fraction = index - jnp.floor(index)
        slope = (upper - lower) * position.last_rank
        # An infinite slope would turn a zero tangent of `q` into NaN.
        slope = slope.astype(self.derivative_dtype)
        slope = jnp.where(jnp.isfinite(slope) & (self.method == "linear"), slope, 0)
        if self.method == "midpoint":
            fraction = jnp.where(fraction > 0, 0.5, 0.0)
        is_scaled = neighbours.dtype == np.float64
        value = (_compute_scaled_lerp if is_scaled else _compute_lerp)(lower, upper, fraction)
        value = jnp.where(jnp.isfinite(lower) & jnp.isfinite(upper), value, lower + upper)
        value = jnp.where(floats.to_bits(lower) == floats.to_bits(upper), lower, value)
        return Interpolated(
            _round_to_dtype(value, self.dtype), fraction.astype(self.derivative_dtype), slope
        )


def _compute_lerp(lower: Array, upper: Array, fraction: Array) -> Array:
    """Steps from the nearer neighbour, as `np.quantile` does. Halfway it is `np.median`'s mean."""
    is_near_lower = fraction < 0.5
    step = multiply_unfused(upper - lower, jnp.where(is_near_lower, fraction, fraction - 1))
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
    exponent = (floats.to_bits(abs(x)) >> 52) - 1023
    ulp_exponent = jnp.clip(exponent, info.minexp, info.maxexp) - info.nmant
    ulps = jnp.rint(x * floats.make_power_of_two(-ulp_exponent, np.float64))
    rounded = ulps * floats.make_power_of_two(ulp_exponent, np.float64)
    return floats.from_float64(rounded, np.float32).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def interpolate_neighbours(operation: Interpolate, neighbours: Array, position: Position) -> Array:
    operands, axes = InterpolationOperands(neighbours, position), AxisSpec(neighbours.ndim - 1)
    return apply_operation(operation, operands, axes).values


@interpolate_neighbours.defjvp
def _compute_interpolation_jvp(
    operation: Interpolate, primals: tuple[Array, Position], tangents: tuple[Array, Position]
) -> tuple[Array, Array]:
    axes = AxisSpec(primals[0].ndim - 1)
    _, fractions, slopes = apply_operation(operation, InterpolationOperands(*primals), axes)
    with jax.enable_x64(True), tracing.use_standard_promotion():
        tangent = jnp.zeros_like(slopes)
        if floats.is_float(tangents[0].dtype):
            lower, upper = jnp.split(tangents[0], 2, axis=-1)
            tangent += (1 - fractions) * lower + fractions * upper
        if floats.is_float(tangents[1].q.dtype):
            tangent += slopes * tangents[1].q[..., 0]
        return interpolate_neighbours(operation, *primals), tangent.astype(operation.dtype)
