"""Unsigned keys that order as the values do, and are equal for the values that `unique` merges."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._numerics import floats, sort_keys


def get_key_count(dtype: np.dtype, upper_range: int | None) -> int:
    """The keys of real values lie in `[0, key_count)`. Ids out of range get `key_count` itself."""
    if upper_range is not None:
        return upper_range
    return 2 ** sort_keys.get_key_bits(dtype) - floats.is_float(dtype)


def compute_keys(x: Array, upper_range: int | None) -> Array:
    """For real `x`. The keys are uint32 or uint64."""
    if upper_range is not None:
        return sort_keys.to_unsigned(IdentityMapper(upper_range).clamp_ids(x))
    return sort_keys.to_key(x, sort_keys.COMPACT_NUMPY_KEYS)


def decode_keys(keys: Array, dtype: np.dtype, upper_range: int | None) -> Array:
    """The integers or bools that have these keys."""
    if upper_range is not None:
        return keys.astype(dtype)
    return sort_keys.from_key(keys, dtype, sort_keys.COMPACT_NUMPY_KEYS)


def _select_word_dtype(max_key: int) -> np.dtype:
    # By size, because JAX refuses the `ulonglong` that NumPy selects for 64 bits.
    return np.dtype(f"u{np.min_scalar_type(max_key).itemsize}")


def compute_words(
    x: Array, mask: Array | None, upper_range: int | None
) -> tuple[Array, Array | None]:
    """The sort key of each column of `[..., slice_size, length]`, and which columns are kept.

    The keys are `[..., word_count, length]`, most significant word first, in the narrowest dtype.
    The columns that are not kept share one key, which is above all others.
    """
    if jnp.iscomplexobj(x):
        parts = jnp.where(jnp.isnan(x)[..., None, :], np.nan, jnp.stack([x.real, x.imag], -2))
        x = parts.reshape(*x.shape[:-2], 2 * x.shape[-2], x.shape[-1])
    words, key_count = compute_keys(x, upper_range), get_key_count(x.dtype, upper_range)
    if upper_range is not None:
        is_in_range = words[..., 0, :] < upper_range
        mask = is_in_range if mask is None else mask & is_in_range
    if mask is None:
        return words.astype(_select_word_dtype(key_count - 1)), None
    is_kept = mask[..., None, :]
    if key_count == 2**64 or x.shape[-2] == 0:  # no key is left for the discarded columns
        words = jnp.where(is_kept, words, 0)
        flags = jnp.broadcast_to(~is_kept, (*words.shape[:-2], 1, words.shape[-1]))
        return jnp.concatenate([flags.astype(words.dtype), words], -2), mask
    discard_key = _select_word_dtype(key_count).type(key_count)
    return jnp.where(is_kept, words.astype(discard_key.dtype), discard_key), mask
