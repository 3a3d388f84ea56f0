"""Invalid values: an error if concrete; a filled output and a `checkify` error if traced."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from jaxops._core import compat, tracing
from jaxops._core.operation import AxisName

# By bit width. Two minimum values would sum to 0 when they wrap. A sum of up to 1,000 of these is
# at least 2**20 from 0 in 32 or 64 bits, and is not 0 in 16.
_SIGNED_FILLS = {8: -99, 16: -9_877, 32: -987_654_321, 64: -987_654_321_987_654_321}

# `checkify.debug_check` has an effect, which takes the caller's whole jitted function off JAX's
# fast dispatch path. This identity has none, and becomes that check under `checkify`.
_report_p = Primitive("jaxops_report")
_report_p.def_impl(lambda is_invalid, message: is_invalid)
_report_p.def_abstract_eval(lambda is_invalid, message: is_invalid)
mlir.register_lowering(_report_p, lambda ctx, is_invalid, message: [is_invalid])
batching.defvectorized(_report_p)
compat.register_checkify_rule(
    _report_p, lambda is_invalid, message: checkify.debug_check(~is_invalid.any(), message)
)


def report_invalid(is_invalid: Array, error_message: str) -> Array:
    """Returns `is_invalid`. If any of it is true, `checkify` reports `error_message`."""
    return _report_p.bind(is_invalid, message=error_message)


def raise_if_concrete(is_invalid: Array | None, error_message: str) -> None:
    if is_invalid is None or not tracing.is_concrete(is_invalid):
        return
    with tracing.eager_if_concrete():
        if jax.device_get(is_invalid.any()):  # explicit, so the transfer guard allows it
            raise ValueError(error_message)


def reduce_invalid(is_invalid: Array, axis_name: AxisName) -> Array:
    """Whether a value is invalid on any device along `axis_name`."""
    if axis_name is None:
        return is_invalid
    return lax.pmax(is_invalid.astype(np.int32), axis_name) > 0


def get_fill_value(dtype: DTypeLike) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan, dtype)
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.array(True)
    info = jnp.iinfo(dtype)
    return np.array(_SIGNED_FILLS.get(info.bits, info.min) if info.min else info.max, dtype)


def report_and_fill[T](is_invalid: Array, error_message: str | None, outputs: T) -> T:
    """Fills a pytree where `is_invalid`. Without `error_message`, the input was validated."""
    if error_message is None:
        return outputs
    is_invalid = report_invalid(is_invalid, error_message)
    return jax.tree.map(lambda x: fill_invalid(is_invalid, x), outputs)


def fill_invalid(is_invalid: Array, x: Array) -> Array:
    with jax.enable_x64(True):  # `x` may have 64 bits although x64 is off
        return jnp.where(is_invalid, get_fill_value(x.dtype), x)
