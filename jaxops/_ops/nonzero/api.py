"""Selecting elements by a mask."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import dispatch, tracing, validation
from jaxops._ops import slices
from jaxops._ops.nonzero import flags


class Selection(NamedTuple):
    """The result of `masked_select`."""

    values: Array  # [size]; with `axis`, the input's shape with `size` along that axis
    indices: Array  # [size]: into the flattened input or along `axis`, padded with -1
    num_selected: Array  # the true number, even if it exceeds `size`


def nonzero(
    x: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike | Sequence[ArrayLike] = -1,
    implementation: str | None = None,
    name: str | None = None,
) -> tuple[Array, ...]:
    """Finds the indices of the non-zero elements, in row-major order.

    NaN and subnormals are non-zero.

    Args:
      x: An array of any dtype, with at least one axis.
      size: How many indices to return; static, and needed for traced `x`. Later ones are cut off,
        and missing ones are padded with `fill_value`. `masked_select` reports the true number.
      fill_value: The index of padding: one integer, or one per axis.
      implementation, name: As for `run_length_encode`.

    Returns:
      A tuple with one array of indices per axis of `x`.

    Examples:
      >>> [a.tolist() for a in jaxops.nonzero(jnp.array([[0, 7], [5, 0]]))]
      [[0, 1], [1, 0]]
      >>> jax.jit(lambda x: jaxops.nonzero(x, size=3))(jnp.array([True, False, True]))
      (Array([ 0,  2, -1], dtype=int32),)
    """
    op, dtype = "nonzero", tracing.get_default_int()
    x = validation.validate_array(op, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{op}: `x` must have an axis, got shape (). Pass `x[None]`.")
    validation.check_count_fits_dtype(op, "x", x.size, dtype)
    fills = fill_value if isinstance(fill_value, tuple | list) else [fill_value] * x.ndim
    if len(fills) != x.ndim:
        raise ValueError(
            f"{op}: `fill_value` must have one entry for each of {x.ndim} axes, got {len(fills)}. "
            "Pass one integer, or one per axis."
        )
    is_default_fill = isinstance(fill_value, int) and fill_value == -1
    fill_values = None
    if not is_default_fill:
        fill_values = tuple(validation.validate_fill_value(op, fill, dtype, ()) for fill in fills)
    request = dispatch.create_request(op, implementation)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        if size is not None:
            size = validation.validate_output_length(op, size, ())
            return flags.find_nonzero(request, size, x, fill_values)
        validation.check_concrete(op, "size", x)
        with tracing.eager_if_concrete():
            size = int(jax.device_get(flags.count_nonzero(request, x)))
        indices = flags.find_nonzero(request, min(x.size, tracing.round_up_size(size)), x, None)
        return slices.truncate_arrays(size, 0, indices)


def masked_select(
    x: ArrayLike,
    mask: ArrayLike,
    *,
    axis: int | None = None,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    name: str | None = None,
) -> Selection:
    """Selects the elements or slices where `mask` is true. They are differentiable in `x`.

    Without `axis` the mask broadcasts, as in PyTorch, so a 1-d mask applies along the last axis.
    For the rows that `x[mask]` takes with a 1-d mask, pass `axis=0`.

    Args:
      x: An array of any dtype.
      mask: A boolean mask that broadcasts to `x`; or with `axis`, has one entry per slice.
      axis: The axis along which whole slices are selected, as by `np.compress`. None flattens `x`.
      size: How many elements or slices to return; static. The default keeps them all. With a
        smaller one, later ones are cut off, and `num_selected` has their true number.
      fill_value: The value of padding; broadcasts to a slice.
      implementation, name: As for `run_length_encode`.

    Returns:
      `Selection(values, indices, num_selected)`, in row-major order.

    Examples:
      >>> x = jnp.array([[3, -1], [-4, 5]])
      >>> [a.tolist() for a in jaxops.masked_select(x, x > 0, size=3)]
      [[3, 5, 0], [0, 3, -1], 2]
      >>> jaxops.masked_select(x, jnp.array([False, True]), axis=0).values.tolist()
      [[-4, 5], [0, 0]]
    """
    op = "masked_select"
    x = validation.validate_array(op, "x", x)
    if mask is None:
        raise TypeError(f"{op}: `mask` must be a boolean array, got None. Pass `True` to keep all.")
    keywords = (mask, fill_value, axis, implementation)
    spec, arrays = slices.validate_slice_arguments(op, x, size, *keywords, mask_name="mask")
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return Selection(*flags.select_values(spec, arrays))
