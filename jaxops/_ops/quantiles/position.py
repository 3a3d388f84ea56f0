"""Where quantiles lie in a sorted row, by NumPy's formulas. They are float64, so they need x64."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import compat
from jaxops._numerics.floats import multiply_unfused
from jaxops._ops.quantiles.fractions import decode_q

Method = Literal[
    "linear",
    "lower",
    "higher",
    "nearest",
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
]
# Hyndman and Fan's alpha and beta. "linear" is (1, 1), with a formula that rounds less.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0.0, 1.0),
    "hazen": (0.5, 0.5),
    "weibull": (0.0, 0.0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
CONTINUOUS_METHODS = ("linear", *_PLOTTING_POSITIONS)
INTERPOLATING_METHODS = (*CONTINUOUS_METHODS, "midpoint", "averaged_inverted_cdf")


class Position(NamedTuple):
    q: Array  # [..., q_count, 1 or 2], from `encode_q`
    element_count: Array  # [...]

    @property
    def last_rank(self) -> Array:
        return jnp.maximum(self.element_count[..., None] - 1, 0)

    def get_fractions(self) -> Array:
        """They are in [0, 1] even if `q` is invalid."""
        q = decode_q(self.q)
        return jnp.where(q > 0, jnp.minimum(q, 1), 0)

    def _compute_unclipped_index(self, method: Method) -> Array:
        q, count = self.get_fractions(), self.element_count[..., None]
        index, scaled = multiply_unfused(q, self.last_rank), multiply_unfused(q, count)
        match method:
            case "linear":
                return index
            case "lower" | "higher" | "nearest":
                return {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.rint}[method](index)
            case "midpoint":
                return (jnp.floor(index) + jnp.ceil(index)) / 2
            case "inverted_cdf":
                return jnp.ceil(scaled - 1)
            case "averaged_inverted_cdf":
                return (jnp.ceil(scaled - 1) + jnp.floor(scaled - 1) + 1) / 2
            case "closest_observation":  # of two equally close ones, the even one from 1
                return jnp.rint(scaled) - 1
        alpha, beta = _PLOTTING_POSITIONS[method]
        return scaled + (alpha + multiply_unfused(q, 1 - alpha - beta)) - 1

    def compute_index(self, method: Method) -> Array:
        """The real-valued ranks."""
        return jnp.clip(self._compute_unclipped_index(method), 0, self.last_rank)

    def compute_index_slope(self, method: Method) -> Array:
        """The derivative of `compute_index` in `q`: from above, except for "linear" at `q = 1`."""
        index = self._compute_unclipped_index(method)
        if method not in _PLOTTING_POSITIONS:
            return jnp.zeros_like(index) + self.last_rank * (method == "linear")
        slope = self.element_count[..., None] + (1 - sum(_PLOTTING_POSITIONS[method]))
        return jnp.where((index >= 0) & (index < self.last_rank), slope, 0)

    def compute_interval(self, method: Method) -> tuple[Array, Array]:
        """The rank of the lower neighbour, and the fraction of the way to the next element.

        An integer rank belongs to the interval above it, and the last rank to the last interval.
        The derivative in `q` is that interval's.
        """
        index = self.compute_index(method)
        lower = jnp.minimum(jnp.floor(index), jnp.maximum(self.last_rank - 1, 0))
        return lower.astype(self.element_count.dtype), index - lower


@dataclasses.dataclass(frozen=True)
class QuantileRanks:
    """For `INTERPOLATING_METHODS`, every lower neighbour's rank and then every upper one's."""

    method: Method

    def get_rank_count(self, q: Array) -> int:
        return (2 if self.method in INTERPOLATING_METHODS else 1) * q.shape[-2]

    def compute_ranks(self, q: Array, element_count: Array) -> Array:
        position = Position(q, element_count)
        if self.method not in INTERPOLATING_METHODS:
            return position.compute_index(self.method).astype(element_count.dtype)
        lower, _ = position.compute_interval(self.method)
        return jnp.concatenate([lower, jnp.minimum(lower + 1, position.last_rank)], -1)


@dataclasses.dataclass(frozen=True)
class CumulativeMassRanks:
    """The first element at which the cumulative mass, divided by the total, reaches `q`."""

    is_descending: bool = False

    def get_rank_count(self, q: Array) -> int:
        return q.shape[-2]

    def compute_ranks(self, q: Array, total: Array) -> Array:
        position = Position(q, total)
        fractions, last_rank = position.get_fractions(), position.last_rank
        # NumPy rounds the quotient, so a mass that is less than half an ulp short reaches `q`.
        half_ulps = (fractions - jnp.nextafter(fractions, 0)) / 2
        mass = _multiply_fraction(fractions, total[..., None])
        mass -= jnp.where(fractions < 1, half_ulps * total[..., None], 0).astype(np.int64)
        ranks = jnp.clip(mass - 1, 0, last_rank)
        return last_rank - ranks if self.is_descending else ranks


def _multiply_fraction(fractions: Array, total: Array) -> Array:
    """`fractions * total` rounded down, from a 128-bit product."""
    fixed = jnp.where(fractions < 1, fractions * 2.0**64, 0).astype(np.uint64)
    product = compat.multiply_high(fixed, total.astype(np.uint64))
    return jnp.where(fractions < 1, product.astype(np.int64), total)
