"""The jitted implementation of `quantile`, `median` and `segment_quantile`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.operation import select_ranks
from jaxops._algorithms.radix_select.problem import RankedElements, RankOperands, RankSpec
from jaxops._core import invalid_values, sharding, tracing
from jaxops._core.operation import AxisSpec
from jaxops._numerics import floats
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles import fractions
from jaxops._ops.quantiles.interpolation import InterpolationSpec, interpolate_neighbours
from jaxops._ops.quantiles.position import (
    INTERPOLATING_METHODS,
    CumulativeMassRanks,
    Method,
    Position,
    QuantileRanks,
)
from jaxops._ops.quantiles.segments import select_in_segments
from jaxops._ops.quantiles.weights import INVALID_WEIGHTS_MESSAGE, convert_weights
from jaxops._ops.segments.reductions import Segments

type _Selection = tuple[RankedElements, Array | None]  # and the rows that have invalid weights
type SelectElements = Callable[[RankSpec, Array], _Selection]  # of the encoded `q`


class QuantileSpec(NamedTuple):
    options: CountOptions
    method: Method
    kept_axes: tuple[int, ...]  # the reduced axes that `keepdims` restores, with length 1
    float_dtype: np.dtype  # of interpolated values
    segment_count: int | None = None

    @property
    def invalid_q_message(self) -> str:
        scope = "" if self.options.axis_name is None else ", and be equal along `axis_name`"
        return f"{self.options.request.op}: `q` must lie in [0, 1]{scope}"

    @property
    def empty_row_message(self) -> str:
        name, row = ("x", "row") if self.segment_count is None else ("values", "segment")
        return (
            f"{self.options.request.op}: `{name}` needs an unmasked element in every {row} for an "
            f"integer result, got an empty {row}. Convert `{name}` to a float dtype to get NaN."
        )


class QuantileArrays(NamedTuple):
    x: Array
    where: Array | None
    weights: Array | None = None
    ids: Array | None = None


class Quantiles(NamedTuple):
    values: Array
    is_invalid: Array | None  # an empty row of integers, which cannot be NaN; or invalid weights


@tracing.jit_implementation(0)
def compute_quantiles(spec: QuantileSpec, arrays: QuantileArrays, q: Array | None) -> Quantiles:
    """`q` is from `encode_q`. None is the median, which saves a transfer."""
    arrays = jax.tree.map(lambda x: lax.broadcast_to_rank(x, arrays.x.ndim), arrays)
    count_dtype = spec.options.get_count_dtype(arrays.x.shape)
    count_dtype = count_dtype if arrays.weights is None else np.dtype(np.int64)
    return evaluate_quantiles(
        spec, count_dtype, q, functools.partial(_select_in_rows, spec, arrays)
    )


def evaluate_quantiles(
    spec: QuantileSpec, count_dtype: np.dtype, q: Array | None, select: SelectElements
) -> Quantiles:
    rank_spec = RankSpec(QuantileRanks(spec.method), count_dtype, spec.options.request)
    compute = functools.partial(_compute_rows, spec, functools.partial(select, rank_spec))
    q = jnp.asarray(fractions.encode_q("median", np.array(0.5))) if q is None else q
    has_q_axis, q = q.ndim == 2, jnp.atleast_2d(sharding.replicate_axes(q))
    with jax.enable_x64(jax.enable_x64.value or count_dtype == np.int64):
        if q.shape[0] != 0:
            values, is_invalid = compute(q)
            values = jnp.moveaxis(values, -1, 0)
        else:  # the slot count must be positive
            values, is_invalid = jax.vmap(compute)(q[:, None])
            values = values.squeeze(-1)
        values = jnp.expand_dims(values, [axis + 1 for axis in spec.kept_axes])
        return Quantiles(values if has_q_axis else values.squeeze(0), is_invalid)


def _select_in_rows(
    spec: QuantileSpec, arrays: QuantileArrays, rank_spec: RankSpec, q: Array
) -> _Selection:
    (x, mask, weights, ids), options, has_invalid_weights = arrays, spec.options, None
    if ids is not None and spec.segment_count is not None:
        segments = Segments(spec.segment_count, options, ids, mask)
        return select_in_segments(rank_spec, segments, x, q), None
    operands = RankOperands(x, mask, lax.broadcast_to_rank(q, x.ndim + 2))
    if weights is not None:
        masses, has_invalid_weights = convert_weights(weights, x, mask, options)
        operands = operands._replace(masses=masses)
        rank_spec = rank_spec._replace(rank_mapper=CumulativeMassRanks())
    axes = AxisSpec(x.ndim, options.reduction_axes)
    return select_ranks(rank_spec, axes, options.axis_name, operands), has_invalid_weights


def _compute_rows(spec: QuantileSpec, select: Callable[[Array], _Selection], q: Array) -> Quantiles:
    """The values are `[*batch_shape, q_count]`."""
    is_q_invalid = None
    if fractions.is_traced(q):
        q, is_q_invalid = fractions.check_traced_q(q, spec.options.axis_name)
    (values, element_count), has_invalid_weights = select(q)
    if spec.method in INTERPOLATING_METHODS:
        position = Position(lax.broadcast_to_rank(q, element_count.ndim + 2), element_count)
        interpolation = InterpolationSpec(spec.method, spec.float_dtype)
        values = interpolate_neighbours(interpolation, values, position).values
    if is_q_invalid is not None:
        values = invalid_values.report_and_fill(is_q_invalid, spec.invalid_q_message, values)
    if has_invalid_weights is not None:
        is_invalid = has_invalid_weights[..., None]
        values = invalid_values.report_and_fill(is_invalid, INVALID_WEIGHTS_MESSAGE, values)
        return Quantiles(values, is_invalid)
    is_empty = jnp.expand_dims(element_count == 0, -1)
    if floats.is_float(values.dtype):
        return Quantiles(invalid_values.fill_invalid(is_empty, values), None)
    values = invalid_values.report_and_fill(is_empty, spec.empty_row_message, values)
    return Quantiles(values, is_empty)
