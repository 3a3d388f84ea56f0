"""Predicates decide which elements compaction flags. XLA and the kernel trace these functions."""

import enum
import operator

import jax.numpy as jnp
from jax import Array

from jaxops._numerics import floats, sort_keys


class Predicate(enum.Enum):
    IS_RUN_START = enum.auto()  # each NaN starts a run, and -0.0 equals 0.0
    IS_NONZERO = enum.auto()  # NaN and subnormals are non-zero

    @property
    def uses_previous(self) -> bool:
        """If so, an element with no unmasked predecessor is always flagged."""
        return self is Predicate.IS_RUN_START

    def compute_flags(self, key: Array, previous_key: Array | None) -> Array:
        if self.uses_previous:
            assert previous_key is not None
            return _is_different(key, previous_key)
        return key if key.dtype == bool else _is_different(key, jnp.zeros_like(key))


def _is_different(x: Array, y: Array) -> Array:
    if jnp.iscomplexobj(x):
        return _is_different(x.real, y.real) | _is_different(x.imag, y.imag)
    return sort_keys.compare_floats(operator.ne, x, y) if floats.is_float(x.dtype) else x != y
