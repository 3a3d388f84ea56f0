"""Exact values of any real dtype, as the sum of two float64s."""

from typing import NamedTuple, Self

import numpy as np
from jax import Array

from jaxops._numerics import floats, sort_keys
from jaxops._numerics.namespace import get_namespace

# The encoding is uint32[4], which x64 does not affect: `high` then `low`, each little-endian.
WORD_COUNT = 4


class DoubleDouble(NamedTuple):
    """`high + low`. `high` is the nearest float64, and `low` is non-zero only for integers."""

    high: Array
    low: Array

    @classmethod
    def from_array(cls, x: Array) -> Self:
        if floats.is_float(x.dtype):
            return cls(floats.to_float64(x), get_namespace(x).zeros(x.shape, np.float64))
        high = x.astype(np.float64)
        return cls(high, (x.astype(np.int64) - wrap_to_int64(high)).astype(np.float64))

    @classmethod
    def from_words(cls, words: Array) -> Self:
        words = words.astype(np.int64)
        return cls(*(floats.from_bits(words[..., i + 1] << 32 | words[..., i]) for i in (0, 2)))

    def to_words(self) -> Array:
        xp = get_namespace(*self)
        # The round trip through the key turns -0.0 into 0.0, so equal values have equal words.
        bits = floats.to_bits(sort_keys.from_key(sort_keys.to_key(xp.stack(self)), np.float64))
        words = [bits[0], bits[0] >> 32, bits[1], bits[1] >> 32]
        return xp.stack(words, axis=-1).astype(np.uint32)

    def subtract(self, other: Self) -> Array:
        return (self.high - other.high) + (self.low - other.low)

    def is_greater_than(self, other: Self) -> Array:
        key, other_key = sort_keys.to_key(self.high), sort_keys.to_key(other.high)
        return (key > other_key) | ((key == other_key) & (self.low > other.low))

    def is_integer(self) -> Array:
        truncated = get_namespace(self.high).trunc(self.high)
        return sort_keys.to_key(truncated) == sort_keys.to_key(self.high)


def wrap_to_int64(x: Array) -> Array:
    """An integer-valued float64 modulo 2^64. Exact below 2^70, which exceeds any integer dtype."""
    xp = get_namespace(x)
    x = xp.clip(x, -(2.0**70), 2.0**70)
    high = xp.trunc(x * 2.0**-32)
    return (high.astype(np.int64) << 32) + (x - high * 2.0**32).astype(np.int64)


def encode_number(value: int | float) -> np.ndarray | None:
    """The words of a finite Python number, or None for an integer that two floats cannot hold."""
    high = float(value) + 0.0
    low = value - int(high) if isinstance(value, int) else 0
    return np.array([high, low], "<f8").view("<u4") if float(low) == low else None
