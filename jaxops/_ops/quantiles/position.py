"""Where quantiles lie in a sorted row. The arithmetic is float64, so it needs x64."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._numerics import decimals, floats

Method = Literal["linear", "lower", "higher", "nearest", "midpoint"]
INTERPOLATING_METHODS = ("linear", "midpoint")
_ROUNDINGS = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.rint}


def encode_q(q: np.ndarray) -> np.ndarray:
    """The two uint32 words of each float64, low word first. x64 does not affect them."""
    return np.array(q, "<f8").reshape(-1, 1).view("<u4")


def get_rank_count(method: Method, q: Array) -> int:
    return (2 if method in INTERPOLATING_METHODS else 1) * q.shape[-2]


class Position(NamedTuple):
    q: Array  # [..., q_count, 2] from `encode_q`, or [..., q_count, 1] of any real dtype
    element_count: Array  # [...]

    @property
    def last_rank(self) -> Array:
        return jnp.maximum(self.element_count[..., None] - 1, 0)

    def compute_index(self) -> Array:
        """The real-valued ranks. They are in range even if `q` is invalid."""
        if self.q.shape[-1] == 2:
            words = self.q.astype(np.int64)
            q = floats.from_bits(words[..., 1] << 32 | words[..., 0])
        else:
            q = decimals.widen_as_decimal(self.q[..., 0])
        return floats.multiply_unfused(jnp.where(q > 0, jnp.minimum(q, 1), 0), self.last_rank)

    def compute_interval(self) -> tuple[Array, Array]:
        """The rank of the lower neighbour, and the fraction of the way to the next element.

        An integer rank belongs to the interval above it, and the last rank to the last interval.
        The derivative in `q` is that interval's.
        """
        index = self.compute_index()
        lower = jnp.minimum(jnp.floor(index), jnp.maximum(self.last_rank - 1, 0))
        return lower.astype(self.element_count.dtype), index - lower

    def compute_ranks(self, method: Method) -> Array:
        """For `INTERPOLATING_METHODS`, every lower neighbour's rank and then every upper one's."""
        if method not in INTERPOLATING_METHODS:
            return _ROUNDINGS[method](self.compute_index()).astype(self.element_count.dtype)
        lower, _ = self.compute_interval()
        return jnp.concatenate([lower, jnp.minimum(lower + 1, self.last_rank)], -1)
