"""A stable, lexicographic sort of columns of unsigned words, in a program of constant size."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.sort import cpu
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, Target
from jaxops._numerics.indexing import scatter_permutation, shift_right, take
from jaxops._numerics.sizes import is_static
from pallas_kernels.sizes import select_index_dtype

# A vector of keys -> the sorted keys, and their indices.
type _SortKeys = Callable[[Array], tuple[Array, Array]]

_MAX_SERIAL_WORD_COUNT = 256


class SortedColumns(NamedTuple):
    order: Array
    words: Array  # equal columns are adjacent, and remain equal


def sort_columns(op: str, words: Array, target: Target) -> SortedColumns:
    """Sorts each `[word_count, length]` matrix of `words`, whose first word is most significant."""
    *batch_shape, word_count, length = words.shape
    # The CPU packs a key with its index. That takes two sorts of a 64-bit key.
    packs_keys = target.uses_cpu_implementation and length <= cpu.MAX_LENGTH
    sort_keys = cpu.sort_by_comparison if packs_keys and words.dtype != np.uint64 else _sort_by_xla
    sort = functools.partial(_sort_matrix, sort_keys, False)

    def sort_batch(sort: Callable[[Array], SortedColumns]) -> SortedColumns:
        return AxisSpec(len(batch_shape)).map_rows(sort, words)

    def sort_by_radix() -> SortedColumns:
        sort = functools.partial(_sort_matrix, cpu.sort_by_radix, True)
        if not batch_shape:
            return sort(words)
        # A batched scalar loop would be a slow scatter.
        results = lax.map(sort, words.reshape(-1, word_count, length))
        return SortedColumns(*(x.reshape(*batch_shape, *x.shape[1:]) for x in results))

    return dispatch.run_first_applicable(
        op,
        f"sorts {length} keys of {word_count} words",
        Algorithm(
            "xla/sort-by-chunks",
            lambda: sort_batch(functools.partial(_sort_chunk_ranks, sort)),
            is_static(word_count, length) and word_count > max(_MAX_SERIAL_WORD_COUNT, length),
        ),
        Algorithm("xla/cpu-radix-sort", sort_by_radix, cpu.is_radix_sort_faster(length, target)),
        Algorithm("xla/sort", lambda: sort_batch(sort)),
    )


def _sort_by_xla(keys: Array) -> tuple[Array, Array]:
    """On a GPU, XLA rewrites a sort of one integer key and one value to CUB's radix sort."""
    indices = jnp.arange(keys.size, dtype=select_index_dtype(keys.size))
    return lax.sort((keys, indices), num_keys=1, is_stable=True)


def _sort_matrix(sort_keys: _SortKeys, splits_words: bool, words: Array) -> SortedColumns:
    digits = words
    if splits_words and words.dtype == np.uint64:
        if words.shape[0] == 1:  # the low halves of sorted keys are not sorted, but need no pass
            digits = jnp.where((words[:, :-1] <= words[:, 1:]).all(), 0, words)
        digits = jnp.stack([digits >> 32, digits], 1).astype(np.uint32).reshape(-1, words.shape[1])
    if digits.shape[0] == 1:
        keys, order = sort_keys(digits[0])
        return SortedColumns(order, keys[None])

    def sort_by_digit(order: Array, digit: Array) -> tuple[Array, None]:
        return take(order, sort_keys(take(digit, order))[1]), None

    order = jnp.arange(words.shape[1], dtype=select_index_dtype(words.shape[1]))
    order, _ = lax.scan(sort_by_digit, order, digits, reverse=True)
    return SortedColumns(order, words.at[:, order].get(mode="promise_in_bounds"))


def _sort_chunk_ranks(sort: Callable[[Array], SortedColumns], words: Array) -> SortedColumns:
    """Ranks chunks of words in parallel, so that few, long columns take few sequential sorts."""

    def rank_columns(chunk: Array) -> Array:
        order, sorted_words = sort(chunk)
        return scatter_permutation(
            jnp.cumsum(find_run_starts(sorted_words), dtype=np.uint32), order
        )

    chunk_size = math.isqrt(words.shape[0])
    padded = jnp.pad(words, [(0, -words.shape[0] % chunk_size), (0, 0)])
    return sort(jax.vmap(rank_columns)(padded.reshape(-1, chunk_size, words.shape[1])))


def find_run_starts(words: Array) -> Array:
    """Whether each column of `[..., word_count, length]` differs from the previous one."""
    return (words != shift_right(words, -1)).any(-2) | (jnp.arange(words.shape[-1]) == 0)
