"""Stable sorts of one row of unsigned keys on the CPU. Each key has at most 32 bits.

XLA's sort of several operands is three times slower than that of one, so each key is packed with
its index into a uint64.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.indexing import read_element, write_element

MAX_LENGTH = 2**31 - 1
MIN_RADIX_SORT_LENGTH = 1 << 13  # a shorter row does not repay the compile time
_RADIX = 256  # a larger one saves passes, but each writes to more cache lines at once


def _pack_with_indices(keys: Array) -> Array:
    return keys.astype(np.uint64) << 32 | jnp.arange(keys.size, dtype=np.uint64)


def _unpack_indices(pairs: Array, key_dtype: np.dtype) -> tuple[Array, Array]:
    return (pairs >> 32).astype(key_dtype), pairs.astype(np.int32)


def sort_by_comparison(keys: Array) -> tuple[Array, Array]:
    """The sorted keys, and their indices."""
    return _unpack_indices(lax.sort(_pack_with_indices(keys), is_stable=False), keys.dtype)


def sort_by_radix(keys: Array) -> tuple[Array, Array]:
    """As `sort_by_comparison`, least significant byte first."""
    pairs, scratch = _pack_with_indices(keys), jnp.zeros(keys.size, np.uint64)
    for shift in range(32, 32 + 8 * keys.dtype.itemsize, 8):
        pairs, scratch = _sort_by_digit(pairs, scratch, shift), pairs
    return _unpack_indices(pairs, keys.dtype)


def _sort_by_digit(pairs: Array, output: Array, shift: int) -> Array:
    """A counting sort that overwrites `output`. XLA compiles each scalar loop to one function."""

    def read_digit(index: Array) -> Array:
        return (read_element(pairs, index)[0] >> shift).astype(np.int32) & _RADIX - 1

    def increment_counter(counters: Array, digit: Array) -> Array:
        return write_element(counters, digit, read_element(counters, digit) + 1)

    def move_pair(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        digit = read_digit(index)
        # Read the updated counter: using the old value makes XLA copy them in every iteration.
        last_indices = increment_counter(state[0], digit)
        destination = read_element(last_indices, digit)[0]
        return last_indices, write_element(state[1], destination, read_element(pairs, index))

    bounds = np.int32(0), np.int32(pairs.size)
    counts = lax.fori_loop(
        *bounds, lambda i, x: increment_counter(x, read_digit(i)), jnp.zeros(_RADIX, np.int32)
    )
    last_indices = jnp.cumsum(counts, dtype=np.int32) - counts - 1
    return lax.fori_loop(*bounds, move_pair, (last_indices, output))[1]
