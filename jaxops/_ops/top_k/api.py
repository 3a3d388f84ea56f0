"""Selecting by rank and by probability mass, without a sort."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import invalid_values, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.arguments import validate_row_options
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles import fractions
from jaxops._ops.top_k import thresholds
from jaxops._ops.top_k.operation import TopKSpec, select_top_k

_INVALID_P_MESSAGE = "{}: `p` must lie in [0, 1], got {}. Divide a percentage by 100."


class TopK(NamedTuple):
    """The result of `top_k`. Both have the shape of the input, with `k` along `axis`."""

    values: Array
    indices: Array  # along `axis`, padded with -1


def top_k(
    x: ArrayLike,
    k: int,
    axis: int = -1,
    *,
    largest: bool = True,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    name: str | None = None,
) -> TopK:
    """The `k` largest or smallest elements of each row, best first.

    NaN is the largest value, -0.0 ties with 0.0, and of tied elements the earlier comes first. The
    values are differentiable. Each shard of a sharded row sends only its own best `k`.

    Args:
      x: Bools, integers or floats.
      k: The number of elements. Static. A row with fewer unmasked elements is padded with index -1
        and the dtype's worst value, such as -inf.
      axis: The axis of the rows.
      largest: If False, the smallest are the best.
      where: A boolean mask that broadcasts to `x`.
      axis_name: A mapped axis across which the rows continue. Indices count through its devices.
      name: A `jax.named_scope` for profiles and HLO.

    Returns:
      `TopK(values, indices)`.

    Examples:
      >>> values, indices = jaxops.top_k(jnp.array([1.0, 7.0, 3.0, 7.0]), 3)
      >>> values.tolist(), indices.tolist()
      ([7.0, 7.0, 3.0], [1, 3, 2])
    """
    op = "top_k"
    x = validation.validate_array(op, "x", x, validation.REAL_KINDS)
    axis, k = validation.validate_axis(op, axis, x.ndim), validation.validate_size(op, "k", k)
    validation.check_output_size(op, "k", (*x.shape[:axis], k, *x.shape[axis + 1 :]))
    options, where = _validate_rows(op, x, axis, where, axis_name, "xla")
    index_dtype = tracing.get_default_int()
    validation.check_count_fits_dtype(op, "x", options.get_row_length(x.shape), index_dtype)
    spec = TopKSpec(k, validation.validate_static_bool(op, "largest", largest), index_dtype)
    select = functools.partial(select_top_k, spec, options)
    with tracing.name_scope(name):
        if tracing.is_wide_integer(x.dtype):  # narrowing would change the padding
            return TopK(*tracing.call_with_x64(select, x, where))
        return TopK(*select(x, where))


def kth_value(
    x: ArrayLike,
    k: ArrayLike,
    axis: validation.Axes = -1,
    keepdims: bool = False,
    *,
    largest: bool = False,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """The `k`-th smallest or largest element of each row. NaN is the largest value.

    It has the dtype of `x`. Ties share its gradient equally. Sharded rows are not gathered.

    Args:
      x: Bools, integers or floats.
      k: Integers that count from 1, and broadcast to the shape of `x` without `axis`. They may be
        traced. One that exceeds the number of unmasked elements, or is below 1, is invalid.
      axis: The axis or axes of the rows, or None for all.
      largest: Whether `k` counts from the largest element.
      keepdims, where, axis_name, implementation, name: As for `quantile`.

    Examples:
      Each row has its own `k`:

      >>> x = jnp.array([[4, 1, 9], [6, 5, 7]])
      >>> jaxops.kth_value(x, jnp.array([1, 3]), largest=True).tolist()
      [9, 5]
    """
    op = "kth_value"
    x = validation.validate_array(op, "x", x, validation.REAL_KINDS)
    options, where = _validate_rows(op, x, axis, where, axis_name, implementation)
    k = validation.validate_array_like(op, "k", k, ("integer",))
    _check_one_per_row(op, "k", k, x, options)
    spec = thresholds.RowSpec(options, validation.validate_static_bool(op, "keepdims", keepdims))
    largest = validation.validate_static_bool(op, "largest", largest)
    is_checked = where is None and tracing.is_concrete(k) and _is_in_range(k, x, options)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        if is_checked:
            return thresholds.select_kth(spec, largest, x, k, where)[0]
        with tracing.eager_if_concrete(x, k, where, unless=axis_name is not None):
            values, is_invalid = thresholds.select_kth(spec, largest, x, k, where)
    invalid_values.raise_if_concrete(is_invalid, thresholds.INVALID_K_MESSAGE.format("one outside"))
    return values


def top_p_threshold(
    logits: ArrayLike,
    p: ArrayLike,
    axis: validation.Axes = -1,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """The largest logit `t` for which the softmax of the logits `>= t` sums to at least `p`.

    So `logits >= t` is the nucleus, ties included. Probabilities are summed in fixed point: the
    result is right for some `p` within 1e-6, and is the same in every run, batch and sharding.
    A row with a NaN or +inf, or with no finite logit, gives NaN. Sharded rows are not gathered.

    Args:
      logits: Floats. -inf has no mass.
      p: Numbers in [0, 1] that broadcast to the shape of `logits` without `axis`. They may be
        traced. 0 keeps the maximum, and 1 every finite logit.
      axis: The axis or axes of the rows, or None for all.
      where: A boolean mask that broadcasts to `logits`. The softmax is over the unmasked elements.
      keepdims, axis_name, implementation, name: As for `quantile`.

    Examples:
      >>> logits = jnp.log(jnp.array([0.1, 0.5, 0.15, 0.25]))
      >>> (logits >= jaxops.top_p_threshold(logits, 0.7)).tolist()
      [False, True, False, True]
    """
    op = "top_p_threshold"
    logits = validation.validate_array(op, "logits", logits, ("float",))
    options, where = _validate_rows(op, logits, axis, where, axis_name, implementation)
    p = fractions.validate_q(op, p, "p")
    _check_one_per_row(op, "p", p, logits, options)
    spec = thresholds.RowSpec(options, validation.validate_static_bool(op, "keepdims", keepdims))
    encoded_p = fractions.encode_q(op, p, _INVALID_P_MESSAGE)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(logits):
        return thresholds.select_top_p(spec, logits, encoded_p, where)


def _validate_rows(
    op: str,
    x: Array,
    axis: validation.Axes,
    where: object,
    axis_name: AxisName,
    implementation: str | None,
) -> tuple[CountOptions, Array | None]:
    options = validate_row_options(op, x.ndim, axis, axis_name, implementation)
    return options, validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)


def _check_one_per_row(op: str, name: str, values: Array, x: Array, options: CountOptions) -> None:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in options.reduction_axes)
    validation.validate_broadcastable(op, name, values, validation.NUMBER_KINDS, shape)


def _is_in_range(k: Array, x: Array, options: CountOptions) -> bool:
    """Whether concrete `k` is known to be valid. Raises if it is known not to be."""
    if not validation.is_static(length := options.get_row_length(x.shape)):
        return False
    for value in np.unique(jax.device_get(k)).tolist():
        if not 1 <= value <= length:
            raise ValueError(thresholds.INVALID_K_MESSAGE.format(f"{value} for rows of {length}"))
    return True
