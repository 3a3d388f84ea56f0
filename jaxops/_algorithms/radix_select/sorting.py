"""Finds the elements at given ranks by sorting, for short rows that lie on one device."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.problem import RankedElements, RankOperands, RankSpec
from jaxops._algorithms.sort.network import sort_short_rows
from jaxops._core import invalid_values
from jaxops._core.operation import AxisSpec
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import search_sorted, take


def select_by_sorting(spec: RankSpec, axes: AxisSpec, operands: RankOperands) -> RankedElements:
    x, mask, parameters, masses = operands
    policy = sort_keys.RADIX_KEYS._replace(nan_order="first" if spec.propagates_nan else "last")
    key, row_length = sort_keys.to_key(x, policy), axes.get_row_length(operands)

    def convert_to_rows(x: Array) -> Array:
        rows = x.transpose(*axes.batch_axes, *axes.reduction_axes)
        return rows.reshape(*rows.shape[: len(axes.batch_axes)], row_length)

    element_count = jnp.full((), row_length, spec.count_dtype)
    if mask is not None:  # masked elements sort last
        key = jnp.where(mask, key, ~np.zeros((), key.dtype))
        element_count = jnp.broadcast_to(mask, key.shape).sum(axes.reduction_axes, spec.count_dtype)
    compute_ranks = functools.partial(
        spec.rank_mapper.compute_ranks, parameters.squeeze(axes.reduction_axes)
    )
    if masses is None:
        rows, ranks = sort_short_rows(convert_to_rows(key)), compute_ranks(element_count)
    else:
        columns = tuple(map(convert_to_rows, jnp.broadcast_arrays(key, masses)))
        rows, masses = lax.sort(columns, num_keys=1, is_stable=False)
        inclusive_sum = jnp.cumsum(masses.astype(np.int64), -1)
        element_count, batch_axes = inclusive_sum[..., -1], AxisSpec(rows.ndim - 1)
        sums_and_ranks = inclusive_sum, compute_ranks(element_count)
        ranks = batch_axes.map_rows(lambda row: search_sorted(*row), sums_and_ranks)
        ranks = jnp.minimum(ranks, row_length - 1)
    values = sort_keys.from_key(take(rows[..., None, :], ranks), x.dtype, policy)
    if floats.is_float(x.dtype) and spec.propagates_nan:
        values = invalid_values.fill_invalid(rows[..., :1] == sort_keys.FIRST_NAN_KEY, values)
    return RankedElements(values, jnp.broadcast_to(element_count, values.shape[:-1]))
