"""Distinct values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import tracing, validation
from jaxops._ops import slices
from jaxops._ops.unique.distinct import find_unique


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
    with `inverse`, and other values with `index_of(values, queries, where=counts > 0)`.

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
    keywords = (where, fill_value, axis, implementation)
    find, spec, arrays = _validate_arguments("unique_all", x, upper_range, size, *keywords)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(arrays.x):
        outputs = find(spec, arrays)
    return Unique(num_unique=outputs.pop("flag_count"), **outputs)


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
        values are not ascending in general: see `unique_all`, which also reports the true number.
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
    keywords = (where, fill_value, axis, implementation, dtype)
    find, spec, arrays = _validate_arguments("unique", x, upper_range, size, *keywords)
    spec = slices.request_outputs(
        spec, indices=return_index, inverse=return_inverse, counts=return_counts
    )
    return slices.list_slices(find, spec, arrays, size is not None, name)


def _validate_arguments(
    op: str, x: Any, upper_range: int | None, size: int | None, *keywords: Any
) -> tuple[Callable[..., dict[str, Array]], slices.SliceSpec, slices.SliceArrays]:
    """`keywords` are those of `validate_slice_arguments`."""
    kinds = validation.ANY_KIND if upper_range is None else validation.ID_KINDS
    x = validation.validate_array(op, "x", x, kinds)
    spec, arrays = slices.validate_slice_arguments(op, x, size, *keywords)
    bits = 1 if x.dtype == np.bool_ else jax.dtypes.itemsize_bits(x.dtype)
    max_size = 2**bits if bits < 32 and spec.axis is None else None
    if upper_range is not None:
        if spec.axis is not None:
            raise ValueError(
                f"{op}: `upper_range` does not apply to slices, got {upper_range} with axis "
                f"{spec.axis}. Omit one of the two."
            )
        max_size = upper_range = validation.validate_upper_range(op, upper_range, x.dtype)
    if size is None and max_size is not None:
        spec = spec._replace(size=jax.core.min_dim(x.size, max_size))
    return functools.partial(find_unique, upper_range), spec, arrays
