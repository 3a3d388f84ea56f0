"""Comparisons that never wrap, round or flush a value on the way."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import tracing, validation
from jaxops._ops.comparison.exact import (
    MIRRORED_RELATIONS,
    RELATIONS,
    compare_arrays,
    compare_with_number,
)

_NUMBERS = int | float | complex


def less_than(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x < y`, broadcast, with IEEE rules for NaN and no tolerance.

    Two float dtypes promote. Arrays of different integer dtypes, or an integer or bool array and
    an array of another kind, are a `TypeError`. A Python scalar gives NumPy's answer, and an
    integer beyond the range of float64 is compared exactly.

    Examples:
      >>> jaxops.less_than(jnp.array([100], jnp.uint8), 300)
      Array([ True], dtype=bool)
    """
    return _compare("less_than", x, y, name)


def less_equal(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x <= y`. See `less_than`."""
    return _compare("less_equal", x, y, name)


def greater_than(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x > y`. See `less_than`."""
    return _compare("greater_than", x, y, name)


def greater_equal(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x >= y`. See `less_than`."""
    return _compare("greater_equal", x, y, name)


def equal(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x == y`. See `less_than`; complex input is allowed too."""
    return _compare("equal", x, y, name)


def not_equal(x: ArrayLike, y: ArrayLike, *, name: str | None = None) -> Array:
    """Elementwise `x != y`. See `less_than`; complex input is allowed too."""
    return _compare("not_equal", x, y, name)


def _compare(op: str, x: Any, y: Any, name: str | None) -> Array:
    if name is not None:
        with tracing.name_scope(name):
            return _compare(op, x, y, None)
    if isinstance(x, Array) and isinstance(y, Array):
        return _compare_arrays(op, x, y)
    relation = RELATIONS[op]
    x, y = _validate_operand(op, "x", x), _validate_operand(op, "y", y)
    with tracing.allow_parameter_transfers(x, y):
        if isinstance(x, _NUMBERS) and isinstance(y, _NUMBERS):
            return jnp.asarray(relation(x, y))
        if isinstance(x, _NUMBERS):
            return compare_with_number(MIRRORED_RELATIONS.get(relation, relation), y, x)
        if isinstance(y, _NUMBERS):
            return compare_with_number(relation, x, y)
    return _compare_arrays(op, x, y)


@tracing.jit_implementation(0)
def _compare_arrays(op: str, x: Array, y: Array) -> Array:
    """Validates while tracing, since that takes as long as an eager comparison."""
    x, y = _validate_operand(op, "x", x), _validate_operand(op, "y", y)
    return compare_arrays(op, RELATIONS[op], x, y)


def _validate_operand(op: str, name: str, x: Any) -> Any:
    """Returns an array or a Python number."""
    is_ordering = RELATIONS[op] in MIRRORED_RELATIONS
    is_python_number = isinstance(x, _NUMBERS) and not isinstance(x, np.generic)
    if is_python_number and not (is_ordering and isinstance(x, complex)):
        return x
    return validation.validate_array(
        op, name, x, validation.REAL_KINDS if is_ordering else validation.ANY_KIND
    )
