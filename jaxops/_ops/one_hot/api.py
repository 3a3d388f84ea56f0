"""One-hot encoding."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._algorithms.binning.min_max import get_id_range
from jaxops._core import tracing, validation
from jaxops._ops.one_hot.encoding import encode_one_hot

_OUT_OF_RANGE = (
    "one_hot: `x` must lie in [0, {}), got {}. {} `allow_out_of_range=True` for rows of zeros."
)


def one_hot(
    x: ArrayLike,
    depth: int | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    allow_out_of_range: bool = False,
    axis: int | None = None,
    squeeze: bool = False,
    name: str | None = None,
) -> Array:
    """Encodes each id as a vector that is 1 at the id and 0 elsewhere.

    Args:
      x: Integer or boolean ids, of any shape.
      depth: The number of classes; static. None or -1 means `max(x) + 1`, for concrete `x`.
      dtype: The dtype of the result.
      allow_out_of_range: Whether an id outside `[0, depth)` gives zeros, or is invalid.
      axis: Where to insert the class axis in the result; last by default.
      squeeze: Whether to remove the last axis of `x` first, so that `[N, 1]` gives `[N, depth]`.
        That axis must have length 1.
      name: A `jax.named_scope` for profiles and HLO.

    Examples:
      >>> jaxops.one_hot(jnp.array([2, 0]), 3).tolist()
      [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
      >>> jaxops.one_hot(jnp.array([[1], [-1]]), 2, allow_out_of_range=True).tolist()
      [[[0.0, 1.0]], [[0.0, 0.0]]]
      >>> jaxops.one_hot(jnp.array([[1], [0]]), 2, squeeze=True).tolist()
      [[0.0, 1.0], [1.0, 0.0]]
    """
    op = "one_hot"
    x = validation.validate_array(op, "x", x, validation.ID_KINDS)
    dtype = validation.validate_dtype(op, dtype, validation.ANY_KIND)
    squeeze = validation.validate_static_bool(op, "squeeze", squeeze)
    if squeeze and x.shape[-1:] != (1,):
        raise ValueError(
            f"{op}: `squeeze` needs `x` with a last axis of length 1, got shape {x.shape}. "
            "Omit `squeeze` to keep every axis."
        )
    axis = validation.validate_axis(op, -1 if axis is None else axis, x.ndim + 1 - squeeze)
    needs_check = not validation.validate_static_bool(op, "allow_out_of_range", allow_out_of_range)
    depth = -1 if depth is None else validation.validate_size(op, "depth", depth, minimum=-1)
    if depth == -1:
        validation.check_concrete(op, "depth", x)
    validation.check_output_size(op, "depth", (*x.shape, depth))
    error_message = None
    if depth == -1 or (needs_check and tracing.is_concrete(x) and validation.is_static(depth)):
        min_id, max_id = get_id_range(x)
        if depth == -1:
            depth = validation.validate_size(op, "depth", max(0, max_id + 1))
            validation.check_output_size(op, "depth", (*x.shape, depth))
        if needs_check and (min_id < 0 or max_id >= depth):
            details = (min_id, "Pass") if min_id < 0 else (max_id, "Increase `depth`, or pass")
            raise ValueError(_OUT_OF_RANGE.format(depth, *details))
    elif needs_check:
        error_message = _OUT_OF_RANGE.format(depth, "an id outside that range", "Pass")
    with tracing.name_scope(name):
        return encode_one_hot(depth, dtype, axis, squeeze, error_message, x)
