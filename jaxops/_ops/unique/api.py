"""Distinct values."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._algorithms.truncation import truncate_arrays
from jaxops._core import dispatch, tracing, validation
from jaxops._ops.unique.distinct import UniqueSpec, find_unique

_MAX_UPPER_RANGE = 2**31 - 1


class Unique(NamedTuple):
    """The result of `unique_all`. Padding has index -1 and count 0."""

    values: Array  # [size], or `size` slices along `axis`; ascending up to the padding
    indices: Array  # [size]: each value's first index, in the flattened input or along `axis`
    inverse: Array  # each element's index in `values`, or -1 if it is masked or out of range
    counts: Array  # [size]
    num_unique: Array  # the true number, even if it exceeds `size`


def unique_all(
    x: ArrayLike,
    *,
    axis: int | None = None,
    size: int | None = None,
    where: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    upper_range: int | None = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Unique:
    """Finds the distinct values, or distinct slices, with static sizes.

    -0.0 joins 0.0, and all NaNs are one value, which comes last. Each value is a copy of its first
    occurrence, which also receives its gradient.

    The padding is `fill_value`, so the padded values are not ascending in general. Look elements up
    with `inverse`, or before a `searchsorted`, pad with the dtype's maximum.

    Args:
      x: An array of any dtype. Complex numbers are ordered by their real part first.
      axis: The axis along which whole slices are compared, lexicographically. None flattens `x`.
      size: How many values to return; static. The default keeps them all: it is the number of
        slices, or the smallest of `x.size`, `upper_range` and the number of bit patterns of the
        dtype. With a smaller one, `inverse` still holds each true index, which may exceed it.
      where: A boolean mask that broadcasts to `x`; or with `axis`, has one entry per slice.
      fill_value: The value of padding; broadcasts to a slice.
      upper_range: Declares integer or boolean ids in `[0, upper_range)`; others are ignored.
        Static, and not for slices. A range of up to twice `x.size` is counted, which is faster
        than sorting and gathers no shards.
      implementation, name: As for `run_length_encode`.

    Returns:
      `Unique(values, indices, inverse, counts, num_unique)`. `inverse` has the shape of `x`, or
      with `axis`, one entry per slice.

    Examples:
      >>> tokens = jnp.array([7, 2, 7, -1])
      >>> [a.tolist() for a in jaxops.unique_all(tokens, size=3, upper_range=10)]
      [[2, 7, 0], [1, 0, -1], [1, 0, 1, -1], [1, 2, 0], 2]
    """
    op, dtype = "unique_all", tracing.get_default_int()
    x, where, axis, upper_range = _validate_input(op, x, where, axis, upper_range)
    length, slice_shape = validation.get_slice_layout(x.shape, axis)
    validation.check_count_fits_dtype(op, "x", length, dtype)
    if size is None:
        size = _get_max_size(x, axis, upper_range)
    else:
        size = validation.validate_output_length(op, size, slice_shape)
    fill_value = validation.validate_fill_value(op, fill_value, x.dtype, slice_shape)
    outputs = ("indices", "inverse", "counts", "unique_count")
    spec = UniqueSpec(
        size, axis, upper_range, dtype, outputs, dispatch.create_request(op, implementation)
    )
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return Unique._make(find_unique(spec, x, where, fill_value))


def unique(
    x: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    size: int | None = None,
    where: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    upper_range: int | None = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Any:
    """Finds the distinct values, or distinct slices, in ascending order.

    Values compare as in `unique_all`, and slices lexicographically.

    Args:
      x: An array of any dtype.
      return_index: Whether to return the index of each value's first occurrence.
      return_inverse: Whether to return each element's index among the values. It has the shape of
        `x`, or with `axis`, one entry per slice.
      return_counts: Whether to return how often each value occurs.
      axis: The axis along which whole slices are compared. None flattens `x`.
      dtype: The integer dtype of the indices, the inverse and the counts.
      size: How many values to return; static, and needed for traced `x` or `where`. Later values
        are cut off, and missing ones are padded with `fill_value`, index -1 and count 0. The padded
        values are not ascending in general: see `unique_all`.
      where, fill_value, upper_range: As for `unique_all`. A masked element's inverse is -1.
      implementation, name: As for `run_length_encode`.

    Returns:
      The values; or if more was asked for, a tuple in the order values, indices, inverse, counts.

    Examples:
      >>> [a.tolist() for a in jaxops.unique(jnp.array([5, 3, 5, 5]), True, True, True)]
      [[3, 5], [1, 0], [1, 0, 1, 1], [1, 3]]
      >>> jaxops.unique(jnp.array([[1, 2], [0, 9], [1, 2]]), axis=0).tolist()
      [[0, 9], [1, 2]]
    """
    op = "unique"
    x, where, axis, upper_range = _validate_input(op, x, where, axis, upper_range)
    length, slice_shape = validation.get_slice_layout(x.shape, axis)
    index_dtype = tracing.get_default_int()
    if dtype is not None:
        index_dtype = validation.validate_dtype(op, dtype, ("integer",))
    validation.check_count_fits_dtype(op, "x", length, index_dtype)
    flags = {
        "indices": validation.validate_static_bool(op, "return_index", return_index),
        "inverse": validation.validate_static_bool(op, "return_inverse", return_inverse),
        "counts": validation.validate_static_bool(op, "return_counts", return_counts),
    }
    names = tuple(name for name, is_requested in flags.items() if is_requested)
    fill_value = validation.validate_fill_value(op, fill_value, x.dtype, slice_shape)
    spec = UniqueSpec(
        0, axis, upper_range, index_dtype, names, dispatch.create_request(op, implementation)
    )
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        if size is not None:
            size = validation.validate_output_length(op, size, slice_shape)
            outputs = find_unique(spec._replace(size=size), x, where, fill_value)
        else:
            validation.check_concrete(op, "size", x, where)
            size = _get_max_size(x, axis, upper_range)
            spec = spec._replace(size=size, requested_outputs=(*names, "unique_count"))
            with tracing.eager_if_concrete():
                zero: Any = np.zeros((), x.dtype)  # `fill_value` may be traced, and is not needed
                padded = find_unique(spec, x, where, zero)
                size = int(jax.device_get(padded.unique_count))
                values, indices, counts = truncate_arrays(
                    size, axis or 0, (padded.values, padded.indices, padded.counts)
                )
            outputs = padded._replace(values=values, indices=indices, counts=counts)
    return (outputs.values, *(getattr(outputs, n) for n in names)) if names else outputs.values


def _validate_input(
    op: str, x: object, where: object, axis: int | None, upper_range: int | None
) -> tuple[Array, Array | None, int | None, int | None]:
    """Returns the four arguments. `axis` is None unless the slices have an axis."""
    kinds = validation.ANY_KIND if upper_range is None else validation.ID_KINDS
    x = validation.validate_array(op, "x", x, kinds)
    axis = None if axis is None else validation.validate_axis(op, axis, x.ndim)
    where = validation.validate_slice_mask(op, "where", where, x.shape, axis)
    axis = None if x.ndim == 1 else axis
    if upper_range is None:
        return x, where, axis, None
    upper_range = validation.validate_static_int(op, "upper_range", upper_range)  # never symbolic
    upper_range = validation.validate_size(op, "upper_range", upper_range, 0, _MAX_UPPER_RANGE)
    if axis is not None:
        raise ValueError(
            f"{op}: `upper_range` does not apply to slices, got {upper_range} with axis {axis}. "
            "Omit one of the two."
        )
    return x, where, None, min(upper_range, validation.get_integer_range(x.dtype)[1] + 1)


def _get_max_size(x: Array, axis: int | None, upper_range: int | None) -> int:
    """An upper bound on the number of distinct values or slices."""
    if axis is not None:
        return x.shape[axis]
    bits = 1 if x.dtype == np.bool_ else jax.dtypes.itemsize_bits(x.dtype)
    if upper_range is None and bits >= 32:
        return x.size
    return jax.core.min_dim(x.size, 2**bits if upper_range is None else upper_range)
