"""Keys: integers that order exactly as the data does, subnormals included."""

import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._numerics import floats
from jaxops._numerics.namespace import bitcast, get_namespace

type Relation = Callable[..., Array]  # a comparison from `operator`


class KeyPolicy(NamedTuple):
    """A key is int32 or int64, and a float of under 32 bits has the key of the equal float32."""

    merges_zeros: bool = True  # if False, -0.0 precedes 0.0
    # "sign" puts a NaN beyond the infinity of its sign. The others give all NaNs one key, which is
    # next to the smallest or largest key, so that those two remain free.
    nan_order: Literal["sign", "first", "last"] = "sign"
    # For a radix: the key is unsigned instead, and has only the `get_key_bits` of its own dtype.
    is_compact: bool = False


_VALUE_KEYS = KeyPolicy()
RADIX_KEYS = KeyPolicy(merges_zeros=False, is_compact=True)  # each identifies a bit pattern
NUMPY_KEYS = KeyPolicy(nan_order="last")  # equal for the values that NumPy sorts as ties
COMPACT_NUMPY_KEYS = NUMPY_KEYS._replace(is_compact=True)
FIRST_NAN_KEY = 1  # if it is compact


def get_key_dtype(dtype: DTypeLike) -> np.dtype:
    """That of signed keys. Compact keys have the same width."""
    return np.dtype(np.int64 if np.dtype(dtype).itemsize == 8 else np.int32)


def get_key_bits(dtype: np.dtype) -> int:
    """Floats of 8 bits or fewer use the keys of bfloat16, which holds all their values."""
    if dtype == np.bool_:
        return 1
    return max(16, 8 * dtype.itemsize) if floats.is_float(dtype) else jnp.iinfo(dtype).bits


def get_key_bias(dtype: DTypeLike) -> int:
    """What is subtracted from an integer of `dtype` to make it a signed key."""
    return {np.dtype(np.uint32): 2**31, np.dtype(np.uint64): 2**63}.get(np.dtype(dtype), 0)


def to_key(x: Array, policy: KeyPolicy = _VALUE_KEYS) -> Array:
    dtype = get_key_dtype(x.dtype)
    bits = get_key_bits(x.dtype) if policy.is_compact else 8 * dtype.itemsize
    if not floats.is_float(x.dtype):
        word = x.astype(dtype)
    else:
        word = floats.to_bits(x if 8 * x.dtype.itemsize == bits else floats.widen_to_float32(x))
        word = word >> 16 if 8 * word.dtype.itemsize > bits else word.astype(dtype)
        word = _negate_magnitudes(word, bits, policy)
        if policy.nan_order != "sign":
            last_key = dtype.type(2 ** (bits - 1) - 2)
            nan_key = last_key if policy.nan_order == "last" else ~last_key
            word = jnp.where(floats.is_nan(x), nan_key, word)
    offset = _get_offset(x.dtype, policy)
    key = word + offset if offset else word
    return to_unsigned(key) if policy.is_compact else key


def from_key(key: Array, dtype: DTypeLike, policy: KeyPolicy = _VALUE_KEYS) -> Array:
    """The value that has this key: as `dtype` if the key is compact, else at the key's width."""
    dtype, offset = np.dtype(dtype), _get_offset(np.dtype(dtype), policy)
    word = key.astype(get_key_dtype(dtype))
    word = word - offset if offset else word
    if not floats.is_float(dtype):
        return word.astype(dtype) if policy.is_compact or offset else word
    if not policy.is_compact:
        return floats.from_bits(_negate_magnitudes(word, 8 * word.dtype.itemsize, policy))
    bits = get_key_bits(dtype)
    word = _negate_magnitudes(word, bits, policy).astype(f"i{bits // 8}")
    return bitcast(word, jnp.bfloat16 if dtype.itemsize == 1 else dtype).astype(dtype)


def _get_offset(dtype: np.dtype, policy: KeyPolicy) -> np.integer:
    """What is added to a signed word to make it a key, wrapped to the word's dtype."""
    is_signed = dtype != np.bool_ and not jnp.issubdtype(dtype, jnp.unsignedinteger)
    offset = is_signed << get_key_bits(dtype) - 1 if policy.is_compact else get_key_bias(dtype)
    return np.uint64(offset).astype(get_key_dtype(dtype))


def _negate_magnitudes(word: Array, bits: int, policy: KeyPolicy) -> Array:
    """Converts sign and magnitude to two's or ones' complement, or back."""
    if policy.merges_zeros:
        return get_namespace(word).where(word < 0, -(2 ** (bits - 1)) - word, word)
    return word ^ (word >> bits - 1 & 2 ** (bits - 1) - 1)


def to_unsigned(x: Array) -> Array:
    # Not a bitcast: between integers, Mosaic GPU's keeps the old signedness.
    return x.astype(f"u{x.dtype.itemsize}")


def compare_floats(relation: Relation, x: Array, y: Array) -> Array:
    """`relation(x, y)` with IEEE rules, for any two float dtypes."""
    is_wide = 8 in (x.dtype.itemsize, y.dtype.itemsize)
    x, y = map(floats.to_float64 if is_wide else floats.widen_to_float32, (x, y))
    result = relation(to_key(x), to_key(y))
    if relation is operator.ne:
        return result | (x != x) | (y != y)
    return result & (x == x) & (y == y)
