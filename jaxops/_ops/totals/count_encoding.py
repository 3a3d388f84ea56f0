"""Encodes 63-bit totals so that the elementwise sum of encodings is the encoding of the sum.

A total is five uint32 words: four base-2^16 digits, least significant first, and a checksum. The
upper half of each digit's word is spare, so `MAX_TERM_COUNT` encodings add up without overflow.
The checksum is a linear function of the digits plus the number of encodings that were added.
Decoding recovers that term count, and flags a total whose term count or digits are impossible.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

WORD_COUNT = 5
MAX_TERM_COUNT = 2**16
FLAG = np.uint32(2**31)
# Odd and unrelated, so that a change of any digit gives an arbitrary term count.
_CHECKSUM_WEIGHTS = tuple(map(np.uint32, (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F)))


class Totals(NamedTuple):
    """`low + high * 2**32`, from two uint32 arrays. `FLAG` in `high` marks an invalid total."""

    low: Array
    high: Array

    @classmethod
    def from_counts(cls, counts: Array) -> Self:
        """Converts non-negative integers of any dtype."""
        high = counts >> 32 if counts.dtype.itemsize == 8 else jnp.zeros_like(counts)
        return cls(counts.astype(np.uint32), high.astype(np.uint32))

    @classmethod
    def from_words(cls, words: Array) -> Self:
        """Decodes a sum of encodings, propagating the carries between digits."""
        *digits, checksum = jnp.unstack(words.astype(np.uint32), axis=-1)
        term_count = checksum - _compute_checksum(digits)
        is_invalid = term_count > MAX_TERM_COUNT
        for digit in digits:
            is_invalid |= digit > term_count * 0xFFFF
        for index in range(1, len(digits)):
            digits[index] += digits[index - 1] >> 16
        low, high = (digits[i] & 0xFFFF | digits[i + 1] << 16 for i in (0, 2))
        return cls(low, high).flag(is_invalid | (digits[-1] > 0xFFFF))

    def to_words(self) -> Array:
        """Encodes the totals as one term."""
        digits = [self.low & 0xFFFF, self.low >> 16, self.high & 0xFFFF, self.high >> 16]
        return jnp.stack([*digits, _compute_checksum(digits) + 1], axis=-1)

    @property
    def is_flagged(self) -> Array:
        return self.high >= FLAG

    def flag(self, is_invalid: Array) -> Self:
        return type(self)(self.low, jnp.where(is_invalid, self.high | FLAG, self.high))

    def add(self, other: Self) -> Self:
        """A sum that reaches 2^63 carries into the flag. The operands' flags are kept."""
        low = self.low + other.low
        high = self.high + other.high + (low < self.low)
        return type(self)(low, high | (self.high | other.high) & FLAG)

    def to_float(self, dtype: np.dtype) -> Array:
        return self.high.astype(dtype) * 2.0**32 + self.low.astype(dtype)


def _compute_checksum(digits: list[Array]) -> Array:
    first, *others = (x * weight for x, weight in zip(digits, _CHECKSUM_WEIGHTS, strict=True))
    return sum(others, first)
