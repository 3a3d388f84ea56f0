"""Sort keys: int32 or int64 values that order exactly as the data does, subnormals included."""

import operator
from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._numerics import floats
from jaxops._numerics.namespace import get_namespace

type Relation = Callable[..., Array]  # a comparison from `operator`


def get_key_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(np.int64 if np.dtype(dtype).itemsize == 8 else np.int32)


def get_key_bias(dtype: DTypeLike) -> int:
    """What is subtracted from an integer of `dtype` to make it a signed key."""
    return {np.dtype(np.uint32): 2**31, np.dtype(np.uint64): 2**63}.get(np.dtype(dtype), 0)


def to_key(x: Array) -> Array:
    """The keys of -0.0 and 0.0 are equal. A NaN's key lies beyond the infinity of its sign."""
    if floats.is_float(x.dtype):
        return _negate_magnitudes(floats.to_bits(floats.widen_to_float32(x)))
    key, bias = x.astype(get_key_dtype(x.dtype)), get_key_bias(x.dtype)
    return key ^ -bias if bias else key


def from_key(key: Array, dtype: DTypeLike) -> Array:
    """The value of `dtype` that has this key, at the key's width."""
    if floats.is_float(dtype):
        return floats.from_bits(_negate_magnitudes(key))
    return to_unsigned(key ^ -get_key_bias(dtype)) if get_key_bias(dtype) else key


def _negate_magnitudes(word: Array) -> Array:
    """Converts sign and magnitude to two's complement, or back."""
    return get_namespace(word).where(word < 0, np.iinfo(word.dtype).min - word, word)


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
