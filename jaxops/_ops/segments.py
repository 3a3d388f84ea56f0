"""Statistics per group."""

from typing import get_args

from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.histogram.counts import CountArguments
from jaxops._algorithms.segments.reductions import Reduction, SegmentSpec, reduce_segments
from jaxops._core import padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.count_arguments import validate_count_arguments

_REDUCTIONS = get_args(Reduction.__value__)


def segment_reduce(
    values: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    reduction: Reduction = "sum",
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Reduces the values that share an id. Ids outside `[0, num_segments)` are ignored.

    Every reduction is differentiable in float `values`. Tied extrema share the gradient equally.

    Args:
      values: Bools, integers or floats, `[*ids.shape, *features]`.
      ids: Integer ids, of any shape and in any order.
      num_segments: The number of segments. Static.
      reduction: One of these. Static.
        "sum": as for `weights` in `number_count`; 0 for an empty segment.
        "mean", "var": the mean and the population variance, computed in float64; NaN for an empty
          segment. Floats give at least float32, and other values the default float dtype, or
          float64 if they need 64 bits.
        "min", "max": in the dtype of `values`. NaN propagates, and -0.0 is below 0.0. An empty
          segment gets the largest value of the dtype for "min", and the smallest for "max".
      where: A boolean mask that broadcasts to `ids`.
      axis_name, implementation, name: As for `number_count`.

    Returns:
      The results, `[num_segments, *features]`.

    Examples:
      >>> values, ids = jnp.array([1.0, 5.0, 3.0, 9.0]), jnp.array([0, 2, 0, -1])
      >>> jaxops.segment_reduce(values, ids, 3, "mean").tolist()
      [2.0, nan, 5.0]
      >>> jaxops.segment_reduce(jnp.array([[1, 8], [2, 7]]), jnp.array([0, 0]), 1, "max").tolist()
      [[2, 8]]
    """
    op = "segment_reduce"
    values = validation.validate_array(op, "values", values, ("bool", "integer", "float"))
    ids = validation.validate_array(op, "ids", ids, ("integer",))
    if values.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{op}: `values` must start with the shape of `ids`, {ids.shape}, got shape "
            f"{values.shape}. Move the feature axes last."
        )
    num_segments = validation.validate_size(op, "num_segments", num_segments)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(
            f"{op}: `reduction` is unknown, got {reduction!r}. Use one of {', '.join(_REDUCTIONS)}."
        )
    where = validation.validate_broadcastable(op, "where", where, ("bool",), ids.shape)
    arguments = validate_count_arguments(
        op,
        ("ids", "num_segments"),
        values.shape,
        (num_segments,),
        weights=values if reduction == "sum" else None,
        where=None,
        axis=range(ids.ndim),
        axis_name=axis_name,
        implementation=implementation,
        weights_name="values",
    )
    options = arguments.options
    if padded := padding.pad_reduction(op, ids.shape, (values, ids), where):
        (values, ids), where = padded
        options = options._replace(reduction_axes=(0,))
    with tracing.name_scope(name):
        arguments = CountArguments(options, values, where)
        return reduce_segments(SegmentSpec(num_segments, reduction), arguments, ids).values
