"""The mean, variance and standard deviation per segment: computed in float64, and rounded once."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram import subnormal_sums
from jaxops._core import tracing
from jaxops._numerics import floats
from jaxops._numerics.double_double import wrap_to_int64
from jaxops._numerics.scaled_float import ScaledFloat
from jaxops._ops.segments import deviations
from jaxops._ops.segments.deviations import Center, Deviations, RootMagnitudes
from jaxops._ops.segments.reductions import Segments

_HEADROOM_BITS = 64  # so that no sum of float64 values overflows


class MomentSpec(NamedTuple):
    reduction: Literal["mean", "var", "std"]
    dtype: np.dtype  # of the results
    returns_deviations: bool = False


class Moments(NamedTuple):
    values: Array  # arbitrary for an empty segment
    # Each element's distance from its segment's mean; for "std", in standard deviations.
    deviations: Array | None = None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_moments(spec: MomentSpec, segments: Segments, values: Array, counts: Array) -> Moments:
    """`counts` are the sizes of the segments, or 1 for an empty one."""
    with jax.enable_x64(True), tracing.use_standard_promotion():
        if spec.reduction == "mean":
            return Moments(floats.from_float64(_compute_mean(segments, values, counts), spec.dtype))
        return _compute_spread(spec, segments, values, counts)


def _compute_mean(segments: Segments, values: Array, counts: Array) -> Array:
    if not floats.is_float(values.dtype):
        return _compute_integer_mean(segments, values, counts)[0]
    if values.dtype != np.float64:
        return segments.sum_terms(Deviations(), values, Center()) / counts
    split = subnormal_sums.SplitSubnormals(_HEADROOM_BITS)
    normal, scaled = jnp.split(segments.sum_terms(split, values), 2, -1)
    sums = subnormal_sums.merge_subnormal_sums(normal, scaled, _HEADROOM_BITS)
    divisors = ScaledFloat.from_array(counts.astype(np.float64))
    return ScaledFloat.from_array(*sums).divide(divisors).to_array()


def _compute_integer_mean(segments: Segments, values: Array, counts: Array) -> tuple[Array, Center]:
    """The rounded mean; and the mean as a nearby integer plus a remainder, from the exact sum."""
    sums, carry = segments.reduce_values(values, np.int64)
    assert carry is not None
    total, divisors = carry * 2.0**64 + sums, counts.astype(np.float64)
    estimate = total / divisors
    quotient = jnp.rint(estimate)
    # The difference is small, so it is exact although the product may wrap around.
    remainder = (sums - wrap_to_int64(quotient) * counts) / divisors
    mean = jnp.where(abs(total) < 2.0**53, estimate, quotient + remainder)
    return mean, Center(quotient, remainder)


def _find_center(segments: Segments, values: Array, counts: Array) -> Center:
    if not floats.is_float(values.dtype):
        return _compute_integer_mean(segments, values, counts)[1]
    if values.dtype != np.float64:
        return Center(_compute_mean(segments, values, counts))
    center = Center(scale=deviations.select_scale(segments.sum_terms(RootMagnitudes(), values)))
    center = center._replace(mean=segments.sum_terms(Deviations(), values, center) / counts)
    # One more pass recovers the rounding error of the mean, which would bias the variance.
    return center._replace(residual=segments.sum_terms(Deviations(), values, center) / counts)


def _compute_spread(spec: MomentSpec, segments: Segments, values: Array, counts: Array) -> Moments:
    center, is_variance = _find_center(segments, values, counts), spec.reduction == "var"
    variance = segments.sum_terms(Deviations(is_squared=True), values, center) / counts
    result = spread = variance if is_variance else jnp.sqrt(variance)
    if center.scale is not None:
        exponent = -floats.get_exponent(center.scale) * (2 if is_variance else 1)
        result = ScaledFloat.from_array(spread, exponent).to_array()
    moments = Moments(floats.from_float64(result, spec.dtype))
    if not spec.returns_deviations:
        return moments
    unit = spread
    if is_variance:
        unit = jnp.ones_like(spread) if center.scale is None else center.scale
    factors, center = jax.tree.map(segments.gather_results, (_invert_nonzero(unit), center))
    products = deviations.compute_deviations(values, center) * factors
    # An element of no segment has factor 0, and must not contribute its NaN to a gradient.
    return moments._replace(deviations=jnp.where(factors == 0, 0, products).astype(spec.dtype))


def _invert_nonzero(x: Array) -> Array:
    """`1 / x`, or 0 for 0."""
    return jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))


@compute_moments.defjvp
@jax.enable_x64(True)
@tracing.use_standard_promotion()
def _compute_moments_jvp(
    spec: MomentSpec,
    primals: tuple[Segments, Array, Array],
    tangents: tuple[Segments, Array, Array],
) -> tuple[Moments, Moments]:
    """It uses only the outputs of `compute_moments`, so it also gives the higher derivatives."""
    (segments, _, counts), tangent = primals, tangents[1].astype(spec.dtype)
    average = functools.partial(segments.average_tangents, counts=counts)
    if spec.reduction == "mean":
        return compute_moments(spec, *primals), Moments(average(tangent))
    moments = compute_moments(spec._replace(returns_deviations=True), *primals)
    assert moments.deviations is not None
    covariance = average(moments.deviations * tangent)
    spread_tangent = 2 * covariance if spec.reduction == "var" else covariance
    if not spec.returns_deviations:
        return Moments(moments.values), Moments(spread_tangent)
    tangent -= segments.gather_results(average(tangent))
    if spec.reduction == "std":
        tangent -= moments.deviations * segments.gather_results(covariance)
        tangent *= segments.gather_results(_invert_nonzero(moments.values))
    return moments, Moments(spread_tangent, tangent)
