"""Predicates decide which elements compaction flags. XLA and the kernel trace these functions."""

import dataclasses
import operator
from typing import ClassVar, Protocol

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import floats, sort_keys


class Predicate(Protocol):
    """It is part of an `Operation`, so it is a frozen dataclass."""

    # If True, an element with no unmasked predecessor is flagged whatever `compute_flags` returns.
    uses_previous: ClassVar[bool]

    def compute_flags(self, key: Array, previous_key: Array | None) -> Array: ...


@dataclasses.dataclass(frozen=True)
class IsRunStart:
    """Each NaN starts a run, and -0.0 equals 0.0."""

    uses_previous: ClassVar[bool] = True

    def compute_flags(self, key: Array, previous_key: Array | None) -> Array:
        assert previous_key is not None
        return _is_different(key, previous_key)


@dataclasses.dataclass(frozen=True)
class IsNonzero:
    """NaN and subnormals are non-zero."""

    uses_previous: ClassVar[bool] = False

    def compute_flags(self, key: Array, previous_key: Array | None) -> Array:
        return key if key.dtype == bool else _is_different(key, jnp.zeros_like(key))


def _is_different(x: Array, y: Array) -> Array:
    if jnp.iscomplexobj(x):
        return _is_different(x.real, y.real) | _is_different(x.imag, y.imag)
    return sort_keys.compare_floats(operator.ne, x, y) if floats.is_float(x.dtype) else x != y
