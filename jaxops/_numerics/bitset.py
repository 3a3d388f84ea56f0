"""Rank queries on a bit vector. Prefix sums and compaction then scan one word per 32 flags.

The remaining work per element is a few bit operations, which XLA vectorises.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BIT_INDICES = np.arange(32, dtype=np.uint32)


class Bitset:
    def __init__(self, words: Array, dtype: np.dtype) -> None:
        self.words, self.dtype = words, dtype
        word_counts = self._count_bits(words)
        inclusive_sum = jnp.cumsum(word_counts, dtype=dtype)
        self.exclusive_sum, self.total = inclusive_sum - word_counts, inclusive_sum[-1]

    @classmethod
    def from_mask(cls, mask: Array, dtype: np.dtype) -> Self:
        """Packs a non-empty vector. `dtype` is that of every count and index."""
        word_count = (mask.size + 31) // 32
        bits = lax.pad(mask, False, [(0, 32 * word_count - mask.size, 0)]).reshape(word_count, 32)
        return cls((bits.astype(np.uint32) << _BIT_INDICES).sum(1, dtype=np.uint32), dtype)

    def _count_bits(self, words: Array) -> Array:
        return lax.population_count(words).astype(self.dtype)

    def compute_inclusive_sum(self, length: int) -> Array:
        """`cumsum(mask)`."""
        within_word = self._count_bits(self.words[:, None] << (31 - _BIT_INDICES))
        return lax.slice((self.exclusive_sum[:, None] + within_word).ravel(), [0], [length])
