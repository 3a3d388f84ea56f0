"""Validates the keywords that every counting op shares."""

import numpy as np
from jax.typing import ArrayLike

from jaxops._core import dispatch, padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.counts import CountArguments, CountOptions

_MAX_INTEGER_WEIGHT_COUNT = 2**31 - 1  # so that a 64-bit accumulator cannot overflow


def validate_row_options(
    op: str, rank: int, axis: validation.Axes, axis_name: AxisName, implementation: str | None
) -> CountOptions:
    return CountOptions(
        dispatch.create_request(op, implementation),
        validation.validate_axes(op, axis, rank),
        validation.normalise_axis_name(axis_name),
    )


def validate_count_arguments[T](
    op: str,
    names: tuple[str, str],
    data: T,
    shape: tuple[int, ...],
    sizes: tuple[int, ...],
    weights: ArrayLike | None,
    where: ArrayLike | None,
    axis: validation.Axes,
    axis_name: AxisName,
    implementation: str | None,
    weights_name: str = "weights",
) -> tuple[T, CountArguments]:
    """`names` are the op's parameter names for the data, of `shape`, and for `sizes`.

    Unless `data`, a pytree, is None, `padding.pad_reduction` may pad it, the weights and the mask.
    """
    options = validate_row_options(op, len(shape), axis, axis_name, implementation)
    kinds: tuple[validation.Kind, ...] = ("bool", "integer", "float")
    has_python_weight = isinstance(weights, float) and not isinstance(weights, np.generic)
    if isinstance(weights, int):  # unlike an int64 array, it does not ask for 64-bit sums
        weights = tracing.narrow_integers(np.asarray(weights))
    weights = validation.validate_broadcastable(op, weights_name, weights, kinds, shape)
    where = validation.validate_broadcastable(op, "where", where, ("bool",), shape)
    batch_shape = tuple(
        size for axis, size in enumerate(shape) if axis not in options.reduction_axes
    )
    validation.check_output_size(op, names[1], sizes, validation.MAX_TOTAL_BIN_COUNT)
    validation.check_output_size(op, names[1], batch_shape + sizes)

    row_length = options.get_row_length(shape)
    kind = "bool" if weights is None else validation.get_kind(weights.dtype)
    if kind == "bool":
        validation.check_count_fits_dtype(op, names[0], row_length, tracing.get_default_int())
    elif (
        kind == "integer"
        and validation.is_static(row_length)
        and row_length > _MAX_INTEGER_WEIGHT_COUNT
    ):
        raise ValueError(
            f"{op}: integer `{weights_name}` are summed over at most {_MAX_INTEGER_WEIGHT_COUNT} "
            f"elements, got {row_length}. Split the input, or use float {weights_name}."
        )
    is_paddable = data is not None and not batch_shape
    if is_paddable and (padded := padding.pad_reduction(op, shape, (data, weights), where)):
        ((data, weights), where), options = padded, options._replace(reduction_axes=(0,))
    options = options._replace(weights_name=weights_name, has_python_weight=has_python_weight)
    return data, CountArguments(options, weights, where)
