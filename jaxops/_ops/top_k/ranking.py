"""Finds the indices of the best elements of one shard. Of equal keys, the earlier is better."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.sort import cpu
from jaxops._algorithms.sort.columns import sort_columns
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import Target
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import gather_values
from jaxops._numerics.sizes import is_static

# Measured on two x86-64 cores.
_CHUNK_SIZE, _MIN_CHUNKS_PER_RESULT = 32, 2
# `lax.top_k` keeps a heap, which is slower than a radix sort for so large a `k`.
_MIN_SORTED_K, _MAX_SORTED_ELEMENTS_PER_RESULT = 48, 16


class Rows(NamedTuple):
    x: Array  # [..., length]
    mask: Array | None


def find_best_indices(rows: Rows, k: int, is_largest_best: bool, target: Target) -> Array:
    """`[..., k]`, best first, and padded with -1."""
    (x, mask), length = rows, rows.x.shape[-1]
    count = jax.core.min_dim(k, length)
    compute_keys = functools.partial(_compute_keys, is_largest_best)
    # Full-width integers leave no key for the masked elements.
    lacks_masked_key = mask is not None and not floats.is_float(x.dtype) and x.dtype.itemsize >= 4
    has_large_k = (
        target.uses_cpu_implementation
        and count >= max(_MIN_SORTED_K, length // _MAX_SORTED_ELEMENTS_PER_RESULT)
        and x.size >= cpu.MIN_RADIX_SORT_LENGTH
    )

    def compute_ascending_keys() -> Array:
        keys = compute_keys(rows)
        return sort_keys.to_unsigned(keys ^ np.iinfo(keys.dtype).max)

    def sort_rows() -> Array:
        words = [compute_ascending_keys()]
        if lacks_masked_key:
            words.insert(0, (~jnp.asarray(mask)).astype(words[0].dtype))
        order = sort_columns("top_k", jnp.stack(words, -2), target).order
        return lax.slice_in_dim(order, 0, count, axis=-1)

    def sort_blocks() -> Array:
        order = cpu.argsort_short_rows(compute_ascending_keys().reshape(-1, length), count)
        return order.reshape(*x.shape[:-1], count)

    indices = dispatch.run_first_applicable(
        "top_k",
        f"selects {k} from rows of {length}",
        Algorithm(
            "xla/empty", lambda: jnp.zeros((*x.shape[:-1], count), np.int32), 0 in (k, *x.shape)
        ),
        Algorithm(
            "sorting",
            sort_rows,
            lacks_masked_key or (has_large_k and length >= cpu.MIN_RADIX_SORT_LENGTH),
        ),
        Algorithm("xla/cpu-radix-sort-blocks", sort_blocks, has_large_k and x.dtype.itemsize <= 4),
        Algorithm(
            "xla/chunk-maxima",
            lambda: _select_by_chunks(compute_keys, rows, k),
            _has_many_chunks(length, k),
        ),
        Algorithm("xla/top-k", lambda: _call_top_k(compute_keys(rows), count)),
    )
    if mask is not None:
        indices = jnp.where(gather_values(mask, indices, jnp.array(False)), indices, -1)
    padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, k - count, 0)]
    return lax.pad(indices, jnp.full((), -1, indices.dtype), padding)


def _compute_keys(is_largest_best: bool, rows: Rows) -> Array:
    """Signed keys, of which the largest is the best. Masked elements get the smallest."""
    keys = sort_keys.to_key(rows.x, sort_keys.NUMPY_KEYS)
    keys = keys if is_largest_best else ~keys
    return keys if rows.mask is None else jnp.where(rows.mask, keys, np.iinfo(keys.dtype).min)


def _call_top_k(keys: Array, k: int) -> Array:
    """XLA has a fast path only for floats, which it orders by their bits, NaNs included."""
    if keys.dtype == np.int32:
        keys = sort_keys.from_key(keys, np.float32, sort_keys.KeyPolicy(merges_zeros=False))
    return lax.top_k(keys, k)[1]


def _has_many_chunks(length: int, k: int) -> bool:
    return is_static(length, k) and length >= _MIN_CHUNKS_PER_RESULT * _CHUNK_SIZE * k


def _select_by_chunks(compute_keys: Callable[[Any], Array], rows: Any, k: int) -> Array:
    """The best `k` elements lie in the `k` chunks with the best maxima, or after the last chunk."""
    *batch_shape, length = jax.tree.leaves(rows)[0].shape
    if not _has_many_chunks(length, k):
        return _call_top_k(compute_keys(rows), k)
    stop = length - length % _CHUNK_SIZE
    chunks = jax.tree.map(lambda x: x[..., :stop].reshape(*batch_shape, -1, _CHUNK_SIZE), rows)
    maxima = compute_keys(chunks).max(-1)
    # In the order of the input, so that the earlier of two tied elements still wins.
    best_chunks = lax.sort(_select_by_chunks(lambda keys: keys, maxima, k), is_stable=False)

    def gather_candidates(x: Array, x_chunks: Array) -> Array:
        best = jnp.take_along_axis(x_chunks, best_chunks[..., None], -2, mode="clip")
        return jnp.concatenate([best.reshape(*batch_shape, -1), x[..., stop:]], -1)

    positions = _call_top_k(compute_keys(jax.tree.map(gather_candidates, rows, chunks)), k)
    chunk_indices = gather_values(
        best_chunks, positions // _CHUNK_SIZE, np.int32(stop // _CHUNK_SIZE)
    )
    return chunk_indices * _CHUNK_SIZE + positions % _CHUNK_SIZE
