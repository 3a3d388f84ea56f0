"""Statistics per group."""

from typing import get_args

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.arguments import validate_count_arguments
from jaxops._ops.counting.counts import CountArguments, get_sum_dtype
from jaxops._ops.segments.statistics import Reduction, SegmentSpec, reduce_segments


def segment_reduce(
    values: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    reduction: Reduction = "sum",
    *,
    where: ArrayLike | None = None,
    fill_value: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Reduces the values that share an id. Ids outside `[0, num_segments)` are ignored.

    Float results are differentiable in `values`. Tied extrema share the gradient equally.

    Args:
      values: Bools, integers or floats, `[*ids.shape, *features]`.
      ids: Integer or bool ids, of any shape and in any order.
      num_segments: The number of segments. Static.
      reduction: One of these. Static.
        "sum": as for `weights` in `number_count`; 0 for an empty segment.
        "mean", "var", "std": the mean, the population variance and its square root, computed in
          float64; NaN for an empty segment. Floats give at least float32, 64-bit integers float64,
          and other values the default float dtype. "std" has gradient 0 where it is 0.
        "min", "max": in the dtype of `values`. NaN propagates, and -0.0 is below 0.0. An empty
          segment gets the largest value of the dtype for "min", and the smallest for "max".
        "argmin", "argmax": the first flat index into `ids` of the extremum, or of a NaN; -1 for an
          empty segment. -0.0 ties with 0.0. Indices count through the devices of `axis_name`.
        "logsumexp": `log(sum(exp(values)))` without overflow, in the dtype of "mean"; -inf for an
          empty segment.
      where: A boolean mask that broadcasts to `ids`.
      fill_value: The result of an empty segment, in place of those above. It broadcasts to the
        results, and may be traced.
      axis_name, implementation, name: As for `number_count`.

    Returns:
      The results, `[num_segments, *features]`.

    Examples:
      >>> values, ids = jnp.array([1.0, 5.0, 3.0, 9.0]), jnp.array([0, 2, 0, -1])
      >>> jaxops.segment_reduce(values, ids, 3, "mean").tolist()
      [2.0, nan, 5.0]
      >>> jaxops.segment_reduce(values, ids, 3, "std", fill_value=-1).tolist()
      [1.0, -1.0, 0.0]
      >>> jaxops.segment_reduce(jnp.array([[1, 8], [2, 7]]), jnp.array([0, 0]), 1, "max").tolist()
      [[2, 8]]
    """
    op = "segment_reduce"
    values = validation.validate_array(op, "values", values, ("bool", "integer", "float"))
    ids = validation.validate_array(op, "ids", ids, ("bool", "integer"))
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{op}: `values` must start with the shape of `ids`, {ids.shape}, got shape "
            f"{values.shape}. Move the feature axes last."
        )
    num_segments = validation.validate_size(op, "num_segments", num_segments)
    validation.validate_choice(f"{op}: `reduction`", reduction, get_args(Reduction.__value__))
    where = validation.validate_broadcastable(op, "where", where, ("bool",), ids.shape)
    is_extremum = reduction in ("min", "max")
    has_sums = reduction in ("sum", "mean", "var", "std")
    has_integer_sums = has_sums and validation.get_kind(values.dtype) == "integer"
    _, arguments = validate_count_arguments(
        op,
        ("ids", "num_segments"),
        None,
        values.shape,
        (num_segments,),
        weights=values if has_integer_sums else None,
        where=None,
        axis=range(ids.ndim),
        axis_name=axis_name,
        implementation=implementation,
        weights_name="values",
    )
    options, dtype = arguments.options, _get_result_dtype(reduction, values.dtype)
    if fill_value is not None:
        shape = (num_segments, *values.shape[ids.ndim :])
        fill_value = validation.validate_fill_value(op, fill_value, dtype, shape)
    if padded := padding.pad_reduction(op, ids.shape, (values, ids), where):
        (values, ids), where = padded
        options = options._replace(reduction_axes=(0,))
    if is_extremum:  # its results are elements, which keep 64 bits only if they need them
        values, fill_value = tracing.narrow_integers((values, fill_value))
    spec = SegmentSpec(num_segments, reduction, dtype)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(values, ids):
        return reduce_segments(spec, CountArguments(options, values, where), ids, fill_value).values


def _get_result_dtype(reduction: Reduction, dtype: np.dtype) -> np.dtype:
    if reduction in ("min", "max"):
        return dtype
    if reduction in ("argmin", "argmax"):
        return tracing.get_default_int()
    if reduction == "sum" or validation.get_kind(dtype) == "float":
        return get_sum_dtype(dtype)
    return tracing.get_float_for_integers(dtype)
