"""The jitted implementation of `one_hot`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._core import dispatch, invalid_values, tracing
from jaxops._numerics.sort_keys import to_unsigned


@tracing.jit_implementation(0, 1, 2, 3, 4)
def encode_one_hot(
    depth: int, dtype: np.dtype, axis: int, squeeze: bool, error_message: str | None, x: Array
) -> Array:
    """`error_message` is set if an id that is out of range is invalid, and may occur."""
    dispatch.log_algorithm("one_hot", "xla/compare", f"encodes {depth} classes")
    x = x.squeeze(-1) if squeeze else x
    ids = jnp.expand_dims(IdentityMapper(depth).map_ids(x), axis)
    class_shape = [depth if a == axis else 1 for a in range(ids.ndim)]
    is_invalid = to_unsigned(ids) >= depth
    off_value = invalid_values.report_and_fill(is_invalid, error_message, jnp.zeros((), dtype))
    is_class = ids == lax.broadcasted_iota(np.int32, class_shape, axis)
    return jnp.where(is_class, jnp.ones((), dtype), off_value)
