"""Validates the fractions `q`, and carries them at full precision whatever the x64 setting.

An encoded `q` has one more axis. If `q` is concrete, that holds the two uint32 words of each
float64. If `q` is traced, it has length 1.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._core import tracing, validation
from jaxops._numerics import decimals, floats

INVALID_Q_MESSAGE = "{}: `q` must lie in [0, 1], got {}. Divide a percentile by 100."


def validate_q(op: str, q: object) -> Array:
    items = decimals.widen_list_items(q)
    return validation.validate_array_like(op, "q", items, ("integer", "float"))


def encode_q(op: str, q: Any) -> Any:
    """Raises if a concrete `q` is outside [0, 1]."""
    if not tracing.is_concrete(q):
        return _append_axis(q)
    q = q if isinstance(q, np.ndarray) else jax.device_get(q)
    values = decimals.widen_as_decimal(q)
    for value in values.ravel().tolist():
        if not 0 <= value <= 1:
            raise ValueError(INVALID_Q_MESSAGE.format(op, value))
    # The high word is first: XLA would rewrite the constant [0, n] as an iota, and not fold it.
    return np.array(values, ">f8", order="C")[..., None].view(">u4").astype(np.uint32)


@tracing.jit_implementation()
def _append_axis(q: Array) -> Array:
    return q[..., None]


def is_traced(encoded_q: Array) -> bool:
    return encoded_q.shape[-1] == 1


def decode_q(encoded_q: Array) -> Array:
    """Returns float64, so it needs x64."""
    if is_traced(encoded_q):
        return decimals.widen_as_decimal(encoded_q[..., 0])
    words = encoded_q.astype(np.int64)
    return floats.from_bits(words[..., 0] << 32 | words[..., 1])
