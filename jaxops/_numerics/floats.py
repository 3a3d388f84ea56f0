"""Float conversions that preserve subnormals, which XLA's CPU arithmetic reads as 0."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._numerics.namespace import bitcast, get_namespace


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def to_bits(x: Array) -> Array:
    """The bit pattern of a float, as a signed integer."""
    return bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def from_bits(word: Array) -> Array:
    return bitcast(word, np.dtype(f"f{word.dtype.itemsize}"))


def to_words(x: Array) -> Array:
    """The bits of floats of at least a byte, as unsigned integers. Other arrays are unchanged."""
    is_convertible = is_float(x.dtype) and jnp.finfo(x.dtype).bits >= 8
    return bitcast(x, np.dtype(f"u{x.dtype.itemsize}")) if is_convertible else x


def from_words(words: Array, dtype: np.dtype) -> Array:
    return words if words.dtype == dtype else bitcast(words, dtype)


def widen_float(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, keeping any rounding that made `x`: on a GPU, XLA merges conversions."""
    if x.dtype == dtype or get_namespace(x) is np:
        return x.astype(dtype)
    if x.dtype == jnp.bfloat16:
        return from_bits(to_bits(x).astype(np.int32) << 16).astype(dtype)
    # XLA does not simplify the two XORs. LLVM does, so they cost nothing.
    word = bitcast(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))
    return bitcast(word ^ 1 ^ 1, x.dtype).astype(dtype)


def widen_to_float32(x: Array) -> Array:
    """Returns float32 and float64 unchanged."""
    return x if x.dtype.itemsize >= 4 else widen_float(x, np.float32)


def is_nan(x: Array) -> Array:
    wide = widen_to_float32(x)
    return wide != wide


def multiply_unfused(x: Array, y: Array | float) -> Array:
    """`x * y`. The select keeps compilers from fusing it into a sum, which would round less."""
    product = x * y
    return jnp.where(product == product, product, x)


def make_power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """`2**exponent`, which must be a normal number of `dtype`."""
    info = np.finfo(np.dtype(dtype))
    return from_bits(exponent.astype(f"i{info.dtype.itemsize}") + (info.maxexp - 1) << info.nmant)


def get_exponent(x: Array) -> Array:
    """`floor(log2(abs(x)))` of a normal float64."""
    return (to_bits(abs(x)) >> 52) - 1023


def to_subnormal_ulps(x: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Whether `x` is subnormal or 0; and if so, `x / smallest_subnormal` as `dtype`."""
    word = to_bits(x)
    magnitude = word & np.iinfo(word.dtype).max
    ulps = magnitude.astype(dtype)
    return magnitude < 1 << np.finfo(x.dtype).nmant, get_namespace(x).where(word < 0, -ulps, ulps)


def from_subnormal_ulps(ulps: Array, dtype: np.dtype) -> Array:
    """The subnormal of `dtype` nearest to `ulps * smallest_subnormal`."""
    xp = get_namespace(ulps)
    magnitude = xp.rint(abs(ulps)).astype(f"i{dtype.itemsize}")
    sign_bit = np.iinfo(magnitude.dtype).min
    return from_bits(xp.where(to_bits(ulps) < 0, magnitude | sign_bit, magnitude))


def to_float64(x: Array, exponent: int = 0) -> Array:
    """`x * 2**exponent`. Integers and bools need `exponent` 0. Needs x64."""
    if not is_float(x.dtype):
        return x.astype(np.float64)
    x = widen_to_float32(x)
    info, wide = np.finfo(x.dtype), widen_float(x, np.float64)
    if x.dtype == np.float64 and not exponent:
        return wide
    is_subnormal, ulps = to_subnormal_ulps(x, np.float64)
    subnormal = ulps * 2.0 ** (info.minexp - info.nmant + exponent)
    normal = wide * 2.0**exponent if exponent else wide
    return get_namespace(x).where(is_subnormal, subnormal, normal)


def promote(x: Array, dtype: np.dtype) -> Array:
    """`x` as `dtype`, which is at least as wide if both are floats."""
    if dtype == np.float64:
        return to_float64(x)
    return widen_float(x, dtype) if is_float(x.dtype) else x.astype(dtype)


def from_float64(x: Array, dtype: DTypeLike, exponent: int = 0) -> Array:
    """`x / 2**exponent`, rounded to float32 or float64. Needs x64."""
    info = np.finfo(np.dtype(dtype))
    normal = (x * 2.0**-exponent if exponent else x).astype(info.dtype)
    if info.dtype == np.float64 and not exponent:
        return normal
    subnormal = from_subnormal_ulps(x * 2.0 ** (info.nmant - info.minexp - exponent), info.dtype)
    return get_namespace(x).where(abs(x) < 2.0 ** (info.minexp + exponent), subnormal, normal)
