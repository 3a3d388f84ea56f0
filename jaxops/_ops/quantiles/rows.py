"""The jitted implementation of `quantile` and `median`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.operation import select_ranks
from jaxops._algorithms.radix_select.problem import RankOperands, RankSpec
from jaxops._core import invalid_values, sharding, tracing
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.sizes import is_static
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles import fractions
from jaxops._ops.quantiles.interpolation import InterpolationSpec, interpolate_neighbours
from jaxops._ops.quantiles.position import INTERPOLATING_METHODS, Method, Position, QuantileRanks


class QuantileSpec(NamedTuple):
    options: CountOptions
    method: Method
    kept_axes: tuple[int, ...]  # the reduced axes that `keepdims` restores, with length 1
    float_dtype: np.dtype  # of interpolated values

    @property
    def invalid_q_message(self) -> str:
        scope = "" if self.options.axis_name is None else ", and be equal along `axis_name`"
        return f"{self.options.request.op}: `q` must lie in [0, 1]{scope}"

    @property
    def empty_row_message(self) -> str:
        return (
            f"{self.options.request.op}: `x` needs an unmasked element in every row for an integer "
            "result, got an empty row. Convert `x` to a float dtype to get NaN."
        )


class Quantiles(NamedTuple):
    values: Array
    is_empty: Array | None  # only for integer values, which cannot be NaN


@tracing.jit_implementation(0)
def compute_quantiles(
    spec: QuantileSpec, x: Array, q: Array | None, where: Array | None
) -> Quantiles:
    """`q` is from `encode_q`. None is the median, which saves a transfer."""
    options = spec.options
    mask = None if where is None else lax.broadcast_to_rank(where, x.ndim)
    row_length = math.prod(x.shape[axis] for axis in options.reduction_axes)
    row_length *= 1 if options.axis_name is None else lax.axis_size(options.axis_name)
    count_dtype = tracing.get_default_int()
    if is_static(row_length):
        count_dtype = np.dtype(np.int32 if row_length < 2**31 else np.int64)
    compute = functools.partial(_compute_rows, spec, count_dtype, x, mask)
    q = jnp.asarray(fractions.encode_q("median", np.array(0.5))) if q is None else q
    has_q_axis, q = q.ndim == 2, jnp.atleast_2d(sharding.replicate_axes(q))
    with jax.enable_x64(jax.enable_x64.value or count_dtype == np.int64):
        if q.shape[0] != 0:
            values, is_empty = compute(q)
            values = jnp.moveaxis(values, -1, 0)
        else:  # the slot count must be positive
            values, is_empty = jax.vmap(compute)(q[:, None])
            values = values.squeeze(-1)
        values = jnp.expand_dims(values, [axis + 1 for axis in spec.kept_axes])
        return Quantiles(values if has_q_axis else values.squeeze(0), is_empty)


def _compute_rows(
    spec: QuantileSpec, count_dtype: np.dtype, x: Array, mask: Array | None, q: Array
) -> Quantiles:
    """The values are `[*batch_shape, q_count]`."""
    options, is_q_invalid = spec.options, None
    if fractions.is_traced(q):
        q, is_q_invalid = _check_traced_q(q, options.axis_name)
    operands = RankOperands(x, mask, lax.broadcast_to_rank(q, x.ndim + 2))
    rank_spec = RankSpec(QuantileRanks(spec.method), count_dtype, options.request)
    axes = AxisSpec(x.ndim, options.reduction_axes)
    values, element_count = select_ranks(rank_spec, axes, options.axis_name, operands)
    if spec.method in INTERPOLATING_METHODS:
        position = Position(lax.broadcast_to_rank(q, element_count.ndim + 2), element_count)
        interpolation = InterpolationSpec(spec.method, spec.float_dtype)
        values = interpolate_neighbours(interpolation, values, position).values
    if is_q_invalid is not None:
        values = invalid_values.report_and_fill(is_q_invalid, spec.invalid_q_message, values)
    is_empty = jnp.expand_dims(element_count == 0, -1)
    if floats.is_float(values.dtype):
        return Quantiles(invalid_values.fill_invalid(is_empty, values), None)
    values = invalid_values.report_and_fill(is_empty, spec.empty_row_message, values)
    return Quantiles(values, is_empty)


def _check_traced_q(q: Array, axis_name: AxisName) -> tuple[Array, Array]:
    """Returns one `q` for all devices, since their counts are summed; and where it is invalid."""
    key = sort_keys.to_key(lax.stop_gradient(q))
    differs: Array | bool = False
    if axis_name is not None:
        key, inverted_min_key = lax.pmax(jnp.stack([key, ~key]), axis_name)
        differs, shared = key != ~inverted_min_key, sort_keys.from_key(key, q.dtype).astype(q.dtype)
        if floats.is_float(q.dtype):  # adds 0, with the mean of the devices' tangents
            shared += lax.pmean(q - lax.stop_gradient(q), axis_name)
        q = shared
    zero_key, one_key = (sort_keys.to_key(jnp.full((), bound, q.dtype)) for bound in (0, 1))
    return q, ((key < zero_key) | (key > one_key) | differs).squeeze(-1)
