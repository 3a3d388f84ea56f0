"""Exact quantiles and medians."""

import functools
from collections.abc import Sequence
from typing import get_args

from jax import Array
from jax.typing import ArrayLike

from jaxops._core import dispatch, invalid_values, padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles import fractions
from jaxops._ops.quantiles.position import INTERPOLATING_METHODS, Method
from jaxops._ops.quantiles.rows import QuantileSpec, compute_quantiles

_MAX_Q_COUNT = 2**20


def quantile(
    x: ArrayLike,
    q: ArrayLike | Sequence[float],
    axis: validation.Axes = None,
    keepdims: bool = False,
    *,
    method: Method = "linear",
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
      method: For a quantile between two elements. `lower`, `higher` and `nearest` return one of
        them, in the dtype of `x`. `linear` and `midpoint` return the float dtype of `x`, or the
        default float dtype for integers; float64 for 64-bit integers.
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
    validation.validate_choice("quantile: `method`", method, get_args(Method))
    keywords = (axis, keepdims, where, axis_name, implementation)
    q = fractions.validate_q("quantile", q)
    if q.ndim > 1:
        raise ValueError(
            f"quantile: `q` must be a number or 1-d, got shape {q.shape}. "
            "Flatten it, or map over it with `jax.vmap`."
        )
    validation.check_output_size("quantile", "q", q.shape, _MAX_Q_COUNT)
    with tracing.name_scope(name):
        return _run_quantile("quantile", x, fractions.encode_q("quantile", q), method, *keywords)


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
    with tracing.name_scope(name):
        return _run_quantile("median", x, None, "linear", *keywords)


def _run_quantile(
    op: str,
    x: ArrayLike,
    q: Array | None,
    method: Method,
    axis: validation.Axes,
    keepdims: bool,
    where: ArrayLike | None,
    axis_name: AxisName,
    implementation: str | None,
) -> Array:
    x = validation.validate_array(op, "x", x, ("integer", "float"))
    where = validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)
    options = CountOptions(
        dispatch.create_request(op, implementation),
        validation.validate_axes(op, axis, x.ndim),
        validation.normalise_axis_name(axis_name),
    )
    keepdims = validation.validate_static_bool(op, "keepdims", keepdims)
    kept_axes = options.reduction_axes if keepdims else ()
    batch_shape = tuple(n for a, n in enumerate(x.shape) if a not in options.reduction_axes)
    if q is not None:
        validation.check_output_size(op, "q", q.shape[:-1] + batch_shape)
    if not batch_shape and (padded := padding.pad_reduction(op, x.shape, x, where)):
        (x, where), options = padded, options._replace(reduction_axes=(0,))
    is_float, interpolates = (
        validation.get_kind(x.dtype) == "float",
        method in INTERPOLATING_METHODS,
    )
    float_dtype = x.dtype if is_float else tracing.get_float_for_integers(x.dtype)
    spec = QuantileSpec(options, method, kept_axes, float_dtype)
    compute = functools.partial(compute_quantiles, spec)
    with tracing.allow_parameter_transfers(x):
        if interpolates and tracing.is_wide_integer(x.dtype):
            return tracing.call_with_wide_results(compute, x, q, where).values
        if is_float or interpolates or (where is None and 0 not in x.shape):
            return compute(x, q, where).values
        with tracing.eager_if_concrete(x, q, where, unless=axis_name is not None):
            values, is_empty = compute(x, q, where)
    invalid_values.raise_if_concrete(is_empty, spec.empty_row_message)
    return values
