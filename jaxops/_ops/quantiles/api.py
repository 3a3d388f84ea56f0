"""Exact quantiles and medians, of rows and of segments."""

import functools
from collections.abc import Sequence
from typing import get_args

from jax import Array
from jax.typing import ArrayLike

from jaxops._core import invalid_values, padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.arguments import validate_row_options
from jaxops._ops.quantiles import fractions
from jaxops._ops.quantiles.position import INTERPOLATING_METHODS, Method
from jaxops._ops.quantiles.rows import QuantileArrays, QuantileSpec, compute_quantiles
from jaxops._ops.quantiles.weights import INVALID_WEIGHTS_MESSAGE

_MAX_Q_COUNT = 2**20


def quantile(
    x: ArrayLike,
    q: ArrayLike | Sequence[float],
    axis: validation.Axes = None,
    keepdims: bool = False,
    *,
    method: Method = "linear",
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """The exact quantiles of `x`, as `np.quantile` gives them in float64.

    Long rows are not sorted and sharded rows are not gathered: a few counting passes, which all
    of `q` share, find the elements. The result is differentiable, and tied elements share the
    gradient equally. An unmasked NaN gives NaN. A row with no unmasked element gives NaN, or is
    invalid if the result is an integer.

    Args:
      x: Integers or floats, of any shape.
      q: A number or a 1-d array, in [0, 1]. It may be traced. A float32 stands for the decimal of
        at most six places that rounds to it, if there is one.
      axis: The axes to reduce; by default, all.
      keepdims: Whether to keep the reduced axes, with length 1.
      method: One of NumPy's 13. `lower`, `higher`, `nearest`, `inverted_cdf` and
        `closest_observation` return an element, in the dtype of `x`. The others return the float
        dtype of `x`, or the default float dtype for integers; float64 for 64-bit integers.
      weights: They broadcast to `x`, and need `method="inverted_cdf"`. A row with a negative or
        non-finite weight, or a total of 0, is invalid.
      where: A mask that broadcasts to `x`. `~jnp.isnan(x)` gives `np.nanquantile`.
      axis_name: A mapped axis to reduce too. `q` must be equal along it.
      implementation, name: As for `number_count`.

    Returns:
      The quantiles, `[*q.shape, ...]`.

    Examples:
      >>> x = jnp.array([[1, 2, 3, 10], [0, 0, 5, 5]])
      >>> jaxops.quantile(x, [0.5, 1], axis=1).tolist()
      [[2.5, 2.5], [10.0, 5.0]]
      >>> jaxops.quantile(x, 0.9, method="lower", where=x > 0)
      Array(5, dtype=int32)
    """
    op, keywords = "quantile", (axis, keepdims, where, axis_name, implementation)
    encoded_q = validate_q_and_method(op, q, method)
    x = validation.validate_array(op, "x", x, validation.NUMBER_KINDS)
    kinds = ("bool", *validation.NUMBER_KINDS)
    weights = validation.validate_broadcastable(op, "weights", weights, kinds, x.shape)
    if weights is not None and method != "inverted_cdf":
        raise ValueError(
            f"{op}: `method` must be 'inverted_cdf' with `weights`, got {method!r}. "
            "Pass that method."
        )
    with tracing.name_scope(name):
        return _run_quantile(op, QuantileArrays(x, None, weights), encoded_q, method, *keywords)


def median(
    x: ArrayLike,
    axis: validation.Axes = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """`quantile(x, 0.5, ...)`: the middle element, or the mean of the middle two.

    Examples:
      >>> jaxops.median(jnp.array([7, 1, 100, 2]))
      Array(4.5, dtype=float32)
    """
    keywords = (axis, keepdims, where, axis_name, implementation)
    x = validation.validate_array("median", "x", x, validation.NUMBER_KINDS)
    with tracing.name_scope(name):
        return _run_quantile("median", QuantileArrays(x, None), None, "linear", *keywords)


def segment_quantile(
    values: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    q: ArrayLike | Sequence[float],
    *,
    method: Method = "linear",
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    name: str | None = None,
) -> Array:
    """The `quantile` of the values that have each id. Ids out of range are ignored.

    It sorts all values once, so its cost does not grow with the number of segments. Sharded
    input is gathered.

    Args:
      values: Integers or floats, of any shape.
      ids: Integer or boolean ids, with the shape of `values`.
      num_segments: The number of segments. Static.
      q, method, where, axis_name, name: As for `quantile`.

    Returns:
      The quantiles, `[*q.shape, num_segments]`. An empty segment gives NaN, or is invalid if the
      result is an integer.

    Examples:
      >>> values, ids = jnp.array([5.0, 1.0, 7.0, 2.0, 9.0]), jnp.array([0, 1, 0, 1, 1])
      >>> jaxops.segment_quantile(values, ids, 3, 0.5).tolist()
      [6.0, 2.0, nan]
    """
    op = "segment_quantile"
    encoded_q = validate_q_and_method(op, q, method)
    values = validation.validate_array(op, "values", values, validation.NUMBER_KINDS)
    ids = validation.validate_array(op, "ids", ids, validation.ID_KINDS)
    if values.shape != ids.shape:
        raise ValueError(
            f"{op}: `values` must have the shape of `ids`, {ids.shape}, got shape {values.shape}. "
            "Map over feature axes with `jax.vmap`."
        )
    num_segments = validation.validate_size(op, "num_segments", num_segments)
    validation.check_count_fits_dtype(op, "ids", ids.size, tracing.get_default_int())
    arrays, keywords = (
        QuantileArrays(values, None, None, ids),
        (None, False, where, axis_name, None),
    )
    with tracing.name_scope(name):
        return _run_quantile(op, arrays, encoded_q, method, *keywords, num_segments)


def validate_q_and_method(op: str, q: object, method: Method) -> Array:
    validation.validate_choice(f"{op}: `method`", method, get_args(Method))
    array = fractions.validate_q(op, q)
    if array.ndim > 1:
        raise ValueError(
            f"{op}: `q` must be a number or 1-d, got shape {array.shape}. "
            "Flatten it, or map over it with `jax.vmap`."
        )
    validation.check_output_size(op, "q", array.shape, _MAX_Q_COUNT)
    return fractions.encode_q(op, array)


def _run_quantile(
    op: str,
    arrays: QuantileArrays,
    q: Array | None,
    method: Method,
    axis: validation.Axes,
    keepdims: bool,
    where: ArrayLike | None,
    axis_name: AxisName,
    implementation: str | None,
    segment_count: int | None = None,
) -> Array:
    x = arrays.x
    where = validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)
    options = validate_row_options(op, x.ndim, axis, axis_name, implementation)
    keepdims = validation.validate_static_bool(op, "keepdims", keepdims)
    kept_axes = options.reduction_axes if keepdims else ()
    batch_shape = tuple(n for a, n in enumerate(x.shape) if a not in options.reduction_axes)
    if q is not None:
        segment_shape = () if segment_count is None else (segment_count,)
        validation.check_output_size(op, "q", q.shape[:-1] + batch_shape + segment_shape)
    if not batch_shape and (padded := padding.pad_reduction(op, x.shape, arrays, where)):
        (arrays, where), options = padded, options._replace(reduction_axes=(0,))
    is_float = validation.get_kind(x.dtype) == "float"
    interpolates = method in INTERPOLATING_METHODS
    float_dtype = x.dtype if is_float else tracing.get_float_for_integers(x.dtype)
    spec = QuantileSpec(options, method, kept_axes, float_dtype, segment_count)
    compute = functools.partial(compute_quantiles, spec)
    arrays, has_weights = arrays._replace(where=where), arrays.weights is not None
    may_be_empty = where is not None or segment_count is not None or 0 in x.shape
    with tracing.allow_parameter_transfers(x):
        if interpolates and tracing.is_wide_integer(x.dtype):
            return tracing.call_with_wide_results(compute, arrays, q).values
        if not has_weights and (is_float or interpolates or not may_be_empty):
            return compute(arrays, q).values
        with tracing.eager_if_concrete(*arrays, q, unless=axis_name is not None):
            values, is_invalid = compute(arrays, q)
    message = INVALID_WEIGHTS_MESSAGE if has_weights else spec.empty_row_message
    invalid_values.raise_if_concrete(is_invalid, message)
    return values
