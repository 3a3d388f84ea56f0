"""The jitted implementations of the comparisons."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms import elementwise
from jaxops._core import dispatch, tracing, validation
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import Target
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.sort_keys import Relation

RELATIONS: dict[str, Relation] = {
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_OPS = {relation: op for op, relation in RELATIONS.items()}
MIRRORED_RELATIONS: dict[Relation, Relation] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}
_INEXACT = ("float", "complex")
_NARROWED_PAIRS = ({"int32", "int64"}, {"uint32", "uint64"})


def compare_with_number(relation: Relation, x: Array, number: int | float | complex) -> Array:
    if validation.exceeds_float64(number) and validation.get_kind(x.dtype) in _INEXACT:
        # Only an infinity lies beyond `number`, and no float equals it.
        infinity = np.float32(math.inf if number.real > 0 else -math.inf)
        if relation not in MIRRORED_RELATIONS:
            return _compare_inexact(relation, x, np.float32(math.nan))
        if relation(0, number):
            return _compare_inexact(operator.lt if number.real > 0 else operator.gt, x, infinity)
        return _compare_inexact(operator.eq, x, infinity)
    compare, scalars = _convert_number(x.dtype, number)
    return compare(relation, x, *scalars)


@functools.lru_cache(maxsize=256, typed=True)
def _convert_number(dtype: np.dtype, number: Any) -> tuple[Callable[..., Array], list[np.generic]]:
    """The comparison for an array of `dtype`, and the scalars that stand for `number` in it."""
    kind = validation.get_kind(dtype)
    if kind not in _INEXACT and isinstance(number, complex):
        number = math.nan if number.imag else number.real
    if kind in _INEXACT or (isinstance(number, float) and dtype.itemsize == 8):
        # NumPy rounds the number to the array's floats, and 64-bit integers to float64.
        real_dtype = jnp.finfo(dtype if kind in _INEXACT else np.float64).dtype
        parts = (number.real, number.imag) if isinstance(number, complex) else (number,)
        with np.errstate(over="ignore"):
            return _compare_inexact, [np.array(float(p)).astype(real_dtype)[()] for p in parts]
    low, high = validation.get_integer_range(dtype)
    pivot = 0 if number != number else math.trunc(min(max(number, low), high))
    pivot_sign = math.nan if number != number else (pivot > number) - (pivot < number)
    return _compare_with_pivot, [dtype.type(pivot), np.float32(pivot_sign)]


@tracing.jit_implementation(0)
def _compare_with_pivot(relation: Relation, x: Array, pivot: Any, pivot_sign: Any) -> Array:
    """Compares integers with a number, given a neighbour of it and the sign of `pivot - number`."""
    dispatch.log_algorithm(_OPS[relation], "xla/pivot", f"compares {x.dtype} with a number")
    return jnp.where(
        (x == pivot) | (pivot_sign != pivot_sign), relation(pivot_sign, 0), relation(x, pivot)
    )


def _are_integers_of_one_dtype(x: Array, y: Array) -> bool:
    if x.dtype == y.dtype:
        return validation.get_kind(x.dtype) not in _INEXACT
    # With x64 off, one of two 64-bit arrays may have been narrowed.
    return {x.dtype.name, y.dtype.name} in _NARROWED_PAIRS and tracing.get_default_int() == np.int32


def check_comparable(op: str, names: str, x: Array, y: Array) -> None:
    are_floats = all(validation.get_kind(a.dtype) in _INEXACT for a in (x, y))
    if not (are_floats or _are_integers_of_one_dtype(x, y)):
        raise TypeError(
            f"{op}: {names} must have one dtype unless both are floats, got {x.dtype} and "
            f"{y.dtype}. Convert one with `.astype`."
        )


def compare_arrays(op: str, relation: Relation, x: Array, y: Array) -> Array:
    validation.broadcast_shapes(op, "`x` and `y`", x.shape, y.shape)
    if _are_integers_of_one_dtype(x, y):
        dispatch.log_algorithm(op, "xla/integers", f"compares {x.dtype} with {y.dtype}")
        return relation(x, y)
    x_is_weak, y_is_weak = (not a.ndim and jax.typeof(a).weak_type for a in (x, y))
    if y_is_weak and not (x_is_weak and validation.get_kind(x.dtype) in _INEXACT):
        return _compare_with_traced_number(relation, x, y)
    if x_is_weak:
        return _compare_with_traced_number(MIRRORED_RELATIONS.get(relation, relation), y, x)
    check_comparable(op, "`x` and `y`", x, y)
    return _compare_inexact(relation, x, *_split_complex(y))


def _compare_with_traced_number(relation: Relation, x: Array, number: Array) -> Array:
    """`compare_with_number`, after `jit` has made the number a weakly typed scalar."""
    if validation.get_kind(x.dtype) in _INEXACT:
        return _compare_inexact(
            relation,
            x,
            *(_round_number(p, jnp.finfo(x.dtype).dtype) for p in _split_complex(number)),
        )
    if validation.get_kind(number.dtype) == "complex":
        number = jnp.where(
            _compare_inexact(operator.ne, number.imag, np.float32(0)), np.nan, number.real
        )
    low, high = validation.get_integer_range(x.dtype)
    if not floats.is_float(number.dtype):
        number_min, number_max = validation.get_integer_range(number.dtype)
        pivot = jnp.clip(number, max(low, number_min), min(high, number_max))
        pivot_sign = (pivot > number).astype(np.float32) - (pivot < number)
        return _compare_with_pivot(relation, x, pivot.astype(x.dtype), pivot_sign)
    if x.dtype.itemsize == 8:
        return _compare_inexact(relation, x, number)
    truncated = jnp.trunc(number)
    is_above, is_below = number >= float(high + 1), truncated < float(low)
    inside = jnp.sign(sort_keys.to_key(truncated) - sort_keys.to_key(number))
    pivot_sign = jnp.select([number != number, is_above, is_below], [number, -1, 1], inside)
    limits = [np.array(high, x.dtype), np.array(low, x.dtype)]
    return _compare_with_pivot(
        relation, x, jnp.select([is_above, is_below], limits, truncated.astype(x.dtype)), pivot_sign
    )


def _round_number(number: Array, dtype: np.dtype) -> Array:
    if number.dtype == np.float64 and dtype in (np.float32, jnp.bfloat16):
        number = floats.from_float64(number, np.float32)
    if dtype == jnp.bfloat16:  # a conversion would flush subnormals
        return lax.reduce_precision(number.astype(np.float32), exponent_bits=8, mantissa_bits=7)
    return number.astype(dtype)


def _split_complex(x: Array) -> tuple[Array, ...]:
    return (x.real, x.imag) if validation.get_kind(x.dtype) == "complex" else (x,)


@tracing.jit_implementation(0)
def _compare_inexact(relation: Relation, x: Array, real: Any, imaginary: Any = None) -> Array:
    if imaginary is not None or validation.get_kind(x.dtype) == "complex":
        imaginary = jnp.zeros_like(real) if imaginary is None else imaginary
        is_equal = _compare_inexact(operator.eq, x.real, real) & _compare_inexact(
            operator.eq, x.imag, imaginary
        )
        return relation(is_equal, True)
    x = x if floats.is_float(x.dtype) else x.astype(np.float64)
    dispatch.log_algorithm(_OPS[relation], "xla/keys", f"compares {x.dtype} with {real.dtype}")
    if not elementwise.needs_alignment(jnp.broadcast_shapes(x.shape, real.shape)):
        return sort_keys.compare_floats(relation, x, real)
    vectors = lax.stop_gradient((jnp.atleast_1d(x), jnp.atleast_1d(real)))
    return call_deferred(
        _compare_vectors, relation, vectors, 1, takes_target=True, is_elementwise=True
    )


def _compare_vectors(relation: Relation, vectors: tuple[Array, Array], target: Target) -> Array:
    compare = functools.partial(sort_keys.compare_floats, relation)
    return elementwise.map_aligned(compare, target, *vectors)
