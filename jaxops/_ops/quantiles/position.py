"""Where quantiles lie in a sorted row. The arithmetic is float64, so it needs x64."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import floats
from jaxops._ops.quantiles.fractions import decode_q

Method = Literal["linear", "lower", "higher", "nearest", "midpoint"]
INTERPOLATING_METHODS = ("linear", "midpoint")
_ROUNDINGS = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.rint}


class Position(NamedTuple):
    q: Array  # [..., q_count, 1 or 2], from `encode_q`
    element_count: Array  # [...]

    @property
    def last_rank(self) -> Array:
        return jnp.maximum(self.element_count[..., None] - 1, 0)

    def compute_index(self) -> Array:
        """The real-valued ranks. They are in range even if `q` is invalid."""
        q = decode_q(self.q)
        return floats.multiply_unfused(jnp.where(q > 0, jnp.minimum(q, 1), 0), self.last_rank)

    def compute_interval(self) -> tuple[Array, Array]:
        """The rank of the lower neighbour, and the fraction of the way to the next element.

        An integer rank belongs to the interval above it, and the last rank to the last interval.
        The derivative in `q` is that interval's.
        """
        index = self.compute_index()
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
            return _ROUNDINGS[self.method](position.compute_index()).astype(element_count.dtype)
        lower, _ = position.compute_interval()
        return jnp.concatenate([lower, jnp.minimum(lower + 1, position.last_rank)], -1)
