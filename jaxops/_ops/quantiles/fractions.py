"""Validates the fractions `q`, and carries them at full precision whatever the x64 setting.

An encoded `q` has one more axis. If `q` is concrete, that holds the two uint32 words of each
float64. If `q` is traced, it has length 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import tracing, validation
from jaxops._core.operation import AxisName
from jaxops._numerics import decimals, floats, sort_keys

INVALID_Q_MESSAGE = "{}: `q` must lie in [0, 1], got {}. Divide a percentile by 100."


def validate_q(op: str, q: object, name: str = "q") -> Array:
    items = decimals.widen_list_items(q)
    return validation.validate_array_like(op, name, items, ("integer", "float"))


def encode_q(op: str, q: Any, message: str = INVALID_Q_MESSAGE) -> Any:
    """Raises if a concrete `q` is outside [0, 1]."""
    if not tracing.is_concrete(q):
        return _append_axis(q)
    q = q if isinstance(q, np.ndarray) else jax.device_get(q)
    values = decimals.widen_as_decimal(q)
    for value in values.ravel().tolist():
        if not 0 <= value <= 1:
            raise ValueError(message.format(op, value))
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


def check_traced_q(q: Array, axis_name: AxisName) -> tuple[Array, Array]:
    """Returns one `q` for all devices, since their counts are summed; and where it is invalid."""
    key = sort_keys.to_key(lax.stop_gradient(q))
    differs: Array | bool = False
    if axis_name is not None:
        key, inverted_min_key = lax.pmax(jnp.stack([key, ~key]), axis_name)
        differs, shared = key != ~inverted_min_key, sort_keys.from_key(key, q.dtype).astype(q.dtype)
        if floats.is_float(q.dtype):  # adds 0, with the mean of the devices' tangents
            shared += lax.pmean(q - lax.stop_gradient(q), axis_name)
        q = shared
    zero_key, one_key = (sort_keys.to_key(jnp.full((), bound, q.dtype)) for bound in (0, 1))
    return q, ((key < zero_key) | (key > one_key) | differs).squeeze(-1)
