"""Quantiles of a streaming histogram, in float64 so that a tail of one in 2^50 is resolved."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxops._algorithms.binning.edges import compute_even_edges
from jaxops._core import tracing
from jaxops._core.deferred import call_deferred
from jaxops._numerics import decimals, floats
from jaxops._numerics.double_double import DoubleDouble
from jaxops._ops.quantiles import fractions
from jaxops._ops.totals.count_encoding import Totals

_FLOAT64 = np.dtype(np.float64)


class QuantileOperands(NamedTuple):
    totals: Totals  # [below, *counts, above]
    value_words: Array  # the edges or the two bounds
    is_logarithmic: Array
    q: Array  # from `encode_q`


class Estimates(NamedTuple):
    values: Array
    is_invalid: Array  # `q` is outside [0, 1]
    slopes: Array  # the derivatives of `values` in `q`


class EstimateSpec(NamedTuple):
    has_edges: bool
    q_epsilon: float  # of the dtype that `q` was given in
    dtype: np.dtype


def _interpolate_row(spec: EstimateSpec, operands: QuantileOperands) -> Estimates:
    counts, q = operands.totals.to_float(_FLOAT64), fractions.decode_q(operands.q)
    inclusive_sum = jnp.cumsum(counts)
    rank = q * inclusive_sum[-1]
    # Rounding error must not move an integer rank, such as 0.07 * 100, to the next bin.
    epsilon = jnp.where(decimals.is_short_decimal(q), np.finfo(_FLOAT64).eps, spec.q_epsilon)
    rank = jnp.where(abs(rank - rank.round()) <= epsilon * rank, rank.round(), rank)
    # Rank 0 belongs to the first non-empty bin.
    index = jnp.searchsorted(inclusive_sum, jnp.maximum(rank, 0.5))
    fraction = 1 - (inclusive_sum[index] - rank) / counts[index]
    edges = _decode_edges(spec, operands.value_words, counts.size - 2)
    edges = jnp.pad(edges, 1, constant_values=(-np.inf, np.inf))
    left, right = edges[index], edges[index + 1]
    linear = jnp.clip(left * (1 - fraction) + right * fraction, left, right)
    # The harmonic mean has the same relative error at both edges of a geometric bin.
    harmonic = jnp.where((left < 0) & (right > 0), 0, left * (2 / (1 + left / right)))
    inside = jnp.where(operands.is_logarithmic, harmonic, linear)
    value = jnp.where(jnp.isinf(left), left, jnp.where(jnp.isinf(right), right, inside))
    value = jnp.where(inclusive_sum[-1] > 0, value, np.nan)
    # A rank at the end of a bin has the slope of the next non-empty bin, if there is one.
    total = inclusive_sum[-1]
    index = jnp.searchsorted(inclusive_sum, jnp.minimum(rank, total - 0.5), side="right")
    slope = (edges[index + 1] - edges[index]) * (total / counts[index])
    has_slope = jnp.isfinite(value) & jnp.isfinite(slope) & ~operands.is_logarithmic
    return Estimates(
        floats.from_float64(value, spec.dtype),
        ~((q >= 0) & (q <= 1)),
        jnp.where(has_slope, slope, 0).astype(spec.dtype),
    )


def _estimate_rows(spec: EstimateSpec, operands: QuantileOperands) -> Estimates:
    return call_deferred(_interpolate_row, spec, operands, operands.is_logarithmic.ndim)


def _decode_edges(spec: EstimateSpec, value_words: Array, bin_count: int) -> Array:
    values = DoubleDouble.from_words(value_words).high
    if spec.has_edges:
        return values
    return compute_even_edges(values[0], values[1], bin_count, _FLOAT64, False)[: bin_count + 1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def interpolate_quantiles(spec: EstimateSpec, operands: QuantileOperands) -> tuple[Array, Array]:
    """The values, and where `q` is invalid."""
    return _estimate_rows(spec, operands)[:2]


@interpolate_quantiles.defjvp
@jax.enable_x64(True)  # the values may be float64 although x64 is off
@tracing.use_standard_promotion()
def _compute_quantile_jvp(
    spec: EstimateSpec, primals: tuple[QuantileOperands], tangents: tuple[QuantileOperands]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    slopes = _estimate_rows(spec, jax.lax.stop_gradient(primals[0])).slopes
    values, is_invalid = interpolate_quantiles(spec, *primals)
    tangent = slopes * tangents[0].q[..., 0].astype(slopes.dtype)
    return (values, is_invalid), (tangent, zero_from_primal(is_invalid))
