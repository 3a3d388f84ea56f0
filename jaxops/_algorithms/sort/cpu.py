"""Stable sorts of unsigned keys on the CPU, and the counting loop that they share."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.sort.network import sort_short_rows
from jaxops._core.operation import Target
from jaxops._numerics.indexing import read_element, write_element
from pallas_kernels.sizes import select_index_dtype

MAX_LENGTH = 2**31 - 1
MIN_RADIX_SORT_LENGTH = 1 << 13  # a shorter row does not repay the compile time
_BLOCK_SIZE = 1 << 15  # elements of short rows that are sorted together, in cache
_DIGIT_BITS = range(1, 12)  # more would save passes, but each writes to more cache lines at once
_COUNTER_COST = 3  # of a counter's prefix sum, in records moved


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
    """The sorted keys, which have at most 32 bits, and their indices."""
    return _unpack_indices(sort_short_rows(_pack_with_indices(keys)), keys.dtype)


def sort_by_radix(keys: Array) -> tuple[Array, Array]:
    """As `sort_by_comparison`."""
    pairs = sort_records(_pack_with_indices(keys), lambda x: x >> 32, 8 * keys.dtype.itemsize)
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
        key_bits = 32 + rows_per_block.bit_length()
        words = sort_records(words.ravel(), lambda x: x >> index_bits, key_bits)
        return (words.reshape(block.shape)[:, :count] & (1 << index_bits) - 1).astype(np.int32)

    blocks = jnp.pad(keys, [(0, -row_count % rows_per_block), (0, 0)])
    indices = lax.map(sort_block, blocks.reshape(-1, rows_per_block, length))
    return indices.reshape(-1, count)[:row_count]


def is_radix_sort_faster(length: int, target: Target) -> bool:
    return target.uses_cpu_implementation and MIN_RADIX_SORT_LENGTH <= length <= MAX_LENGTH


def sort_records(records: Array, compute_keys: Callable[[Array], Array], key_bits: int) -> Array:
    """Sorts each row by the unsigned `compute_keys(records)`, least significant digit first.

    It skips a digit that is constant, and all digits if the row is monotonic.
    """
    if records.ndim > 1:  # a batched scalar loop would be a slow scatter
        rows = records.reshape(-1, records.shape[-1])
        rows = lax.map(lambda row: sort_records(row, compute_keys, key_bits), rows)
        return rows.reshape(records.shape)
    digit_bits = min(
        _DIGIT_BITS, key=lambda n: math.ceil(key_bits / n) * (records.size + (_COUNTER_COST << n))
    )
    ascends, descends = _detect_order(compute_keys, records)
    branches = [
        lambda records: records,
        functools.partial(_reverse_runs, compute_keys),
        functools.partial(_sort_by_digits, compute_keys, key_bits, digit_bits),
    ]
    return lax.switch(jnp.where(descends, jnp.where(ascends, 2, 1), 0), branches, records)


def _sort_by_digits(
    compute_keys: Callable[[Array], Array], key_bits: int, digit_bits: int, records: Array
) -> Array:
    shifts, radix, length = range(0, key_bits, digit_bits), 1 << digit_bits, np.int32(records.size)

    def read_digit(records: Array, shift: int, index: Array) -> Array:
        key = compute_keys(read_element(records, index)[0])
        return (key >> shift).astype(np.int32) & radix - 1

    def count_digits(index: Array, counts: list[Array]) -> list[Array]:
        digits = (read_digit(records, shift, index) for shift in shifts)
        return [
            write_element(x, d, read_element(x, d) + 1) for x, d in zip(counts, digits, strict=True)
        ]

    def sort_by_digit(shift: int, starts: Array, source: Array) -> Array:
        def move_record(output: Array, index: Array, destination: Array) -> Array:
            return write_element(output, destination[0], read_element(source, index))

        read_key = functools.partial(read_digit, source, shift)
        return _count_keys(read_key, length, starts, move_record, jnp.zeros_like(source))[1]

    # A digit's counts do not depend on the order, so one pass counts all digits.
    zeros = [jnp.zeros(radix, np.int32)] * len(shifts)
    counts = jnp.stack(lax.fori_loop(0 * length, length, count_digits, zeros))
    starts, varies = jnp.cumsum(counts, 1, np.int32) - counts, counts.max(1) < length
    result = records
    for index, shift in enumerate(shifts):
        run_pass = functools.partial(sort_by_digit, shift, starts[index])
        result = lax.cond(varies[index], run_pass, lambda source: source, result)
    return result


def _detect_order(compute_keys: Callable[[Array], Array], records: Array) -> tuple[Array, Array]:
    """Whether any key is above its predecessor, and whether any is below it."""

    def compare_pair(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, flags = state
        previous, key = (compute_keys(read_element(records, i)[0]) for i in (index - 1, index))
        return index + 1, flags | (previous < key) | (previous > key).astype(np.int32) << 1

    # On most input the loop ends after a few records.
    _, flags = lax.while_loop(
        lambda state: (state[0] < records.size) & (state[1] != 3),
        compare_pair,
        (jnp.int32(1), jnp.int32(0)),
    )
    return flags & 1 != 0, flags & 2 != 0


def _reverse_runs(compute_keys: Callable[[Array], Array], records: Array) -> Array:
    """Reverses the order of the runs of equal keys, but not the order within a run."""
    length = jnp.int32(records.size)

    def read_key(index: Array) -> Array:
        return compute_keys(read_element(records, index)[0])

    def move_last_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
        stop, output = state
        start = lax.while_loop(
            lambda i: (i > 0) & (read_key(i - 1) == read_key(i)), lambda i: i - 1, stop - 1
        )

        def move_record(index: Array, output: Array) -> Array:
            destination = length - stop + index - start
            return write_element(output, destination, read_element(records, index))

        return start, lax.fori_loop(start, stop, move_record, output)

    initial = length, jnp.zeros_like(records)
    return lax.while_loop(lambda state: state[0] > 0, move_last_run, initial)[1]
