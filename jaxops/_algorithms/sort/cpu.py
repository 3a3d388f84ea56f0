"""Stable sorts of unsigned keys of at most 32 bits on the CPU, and the counting loop they share."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.indexing import read_element, write_element
from pallas_kernels.sizes import select_index_dtype

MAX_LENGTH = 2**31 - 1
MIN_RADIX_SORT_LENGTH = 1 << 13  # a shorter row does not repay the compile time
_BLOCK_SIZE = 1 << 15  # elements of short rows that are sorted together, in cache
_MAX_DIGIT_BITS = 11  # more would save passes, but each writes to more cache lines at once


def _count_keys[T](
    read_key: Callable[[Array], Array],
    length: np.integer,
    counters: Array,
    record: Callable[[T, Array, Array], T],
    outputs: T,
) -> tuple[Array, T]:
    """Increments each key's counter in order, and calls `record(outputs, index, previous count)`.

    XLA compiles this scalar loop to one function.
    """

    def count_key(index: Array, state: tuple[Array, T]) -> tuple[Array, T]:
        key = read_key(index)
        counters = write_element(state[0], key, read_element(state[0], key) + 1)
        # Read the updated counter: using the old value makes XLA copy them in every iteration.
        return counters, record(state[1], index, read_element(counters, key) - 1)

    return lax.fori_loop(0 * length, length, count_key, (counters, outputs))


def rank_keys(keys: Array, group_count: int) -> tuple[Array, Array]:
    """Each key's rank among the equal keys of its row, and each row's group sizes."""
    batch_shape = keys.shape[:-1]
    row_count = math.prod(batch_shape)
    dtype = select_index_dtype(max(keys.size, row_count * group_count))
    row_offsets = group_count * jnp.arange(row_count, dtype=dtype).reshape(*batch_shape, 1)
    flat_keys = (keys + row_offsets).ravel()
    sizes, ranks = _count_keys(
        lambda index: read_element(flat_keys, index)[0],
        dtype.type(keys.size),
        jnp.zeros(row_count * group_count, dtype),
        write_element,
        jnp.zeros(keys.size, dtype),
    )
    return ranks.reshape(keys.shape), sizes.reshape(*batch_shape, group_count)


def _pack_with_indices(keys: Array) -> Array:
    """XLA's sort of several operands is three times slower than that of one."""
    return keys.astype(np.uint64) << 32 | jnp.arange(keys.size, dtype=np.uint64)


def _unpack_indices(pairs: Array, key_dtype: np.dtype) -> tuple[Array, Array]:
    return (pairs >> 32).astype(key_dtype), pairs.astype(np.int32)


def sort_by_comparison(keys: Array) -> tuple[Array, Array]:
    """The sorted keys, and their indices."""
    return _unpack_indices(lax.sort(_pack_with_indices(keys), is_stable=False), keys.dtype)


def sort_by_radix(keys: Array) -> tuple[Array, Array]:
    """As `sort_by_comparison`."""
    pairs = sort_by_bits(_pack_with_indices(keys), 32, 32 + 8 * keys.dtype.itemsize)
    return _unpack_indices(pairs, keys.dtype)


def argsort_short_rows(keys: Array, count: int) -> Array:
    """The first `count` indices that sort each row of uint32 `keys`, `[row_count, length]`.

    Rows shorter than `MIN_RADIX_SORT_LENGTH` are sorted in blocks, with the row as the top digit.
    """
    (row_count, length), index_bits = keys.shape, MIN_RADIX_SORT_LENGTH.bit_length()
    rows_per_block = min(row_count, _BLOCK_SIZE // length)
    rows = jnp.arange(rows_per_block, dtype=np.uint64)[:, None] << 32

    def sort_block(block: Array) -> Array:
        words = (rows | block) << index_bits | jnp.arange(length, dtype=np.uint64)
        words = sort_by_bits(
            words.ravel(), index_bits, index_bits + 32 + rows_per_block.bit_length()
        )
        return (words.reshape(block.shape)[:, :count] & (1 << index_bits) - 1).astype(np.int32)

    blocks = jnp.pad(keys, [(0, -row_count % rows_per_block), (0, 0)])
    indices = lax.map(sort_block, blocks.reshape(-1, rows_per_block, length))
    return indices.reshape(-1, count)[:row_count]


def sort_by_bits(words: Array, start: int, stop: int) -> Array:
    """Sorts uint64 `words` by their bits from `start` to `stop`, least significant digit first."""
    pass_count = math.ceil((stop - start) / _MAX_DIGIT_BITS)
    digit_bits, scratch = math.ceil((stop - start) / pass_count), jnp.zeros_like(words)
    shifts, radix = range(start, stop, digit_bits), 1 << digit_bits
    length = np.int32(words.size)

    def read_digit(words: Array, shift: int, index: Array) -> Array:
        return (read_element(words, index)[0] >> shift).astype(np.int32) & radix - 1

    def count_digits(index: Array, counts: list[Array]) -> list[Array]:
        digits = (read_digit(words, shift, index) for shift in shifts)
        return [
            write_element(x, d, read_element(x, d) + 1) for x, d in zip(counts, digits, strict=True)
        ]

    def sort_by_digit(words: Array, output: Array, shift: int, counts: Array) -> Array:
        """A counting sort that overwrites `output`."""

        def move_word(output: Array, index: Array, destination: Array) -> Array:
            return write_element(output, destination[0], read_element(words, index))

        starts = jnp.cumsum(counts, dtype=np.int32) - counts
        return _count_keys(
            functools.partial(read_digit, words, shift), length, starts, move_word, output
        )[1]

    # A digit's counts do not depend on the order, so one pass counts all digits.
    zeros = [jnp.zeros(radix, np.int32)] * len(shifts)
    all_counts, result = lax.fori_loop(0 * length, length, count_digits, zeros), words
    for shift, counts in zip(shifts, all_counts, strict=True):
        result, scratch = sort_by_digit(result, scratch, shift, counts), result
    return result
