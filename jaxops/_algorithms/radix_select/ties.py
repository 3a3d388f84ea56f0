"""The derivative of a selected element, which the elements equal to it share equally."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.operation import GatherFromBins, Histogram
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._algorithms.radix_select import bin_mappers
from jaxops._core import tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys


class TiedArrays(NamedTuple):
    x: Array
    mask: Array | None
    tangent: Array


@tracing.jit_implementation(0, 1, 2)
def average_over_ties(
    request: ImplementationRequest,
    axes: tuple[AxisSpec, ...],
    axis_name: AxisName,
    parts: Sequence[TiedArrays],
    values: Array,
) -> Array:
    """For each of `values`, the mean tangent of the equal elements of its row; 0 for NaN.

    A row continues through all `parts`, each of which has its own `axes`.
    """
    values = lax.stop_gradient(values)
    is_wide = any(part.tangent.dtype == np.float64 for part in parts)
    dtype = np.dtype(np.float64 if is_wide else np.float32)
    histogram = Histogram((bin_mappers.TieMapper(values.shape[-1]),), dtype, request)
    table = bin_mappers.order_slots(sort_keys.to_key(values), values.shape[-1])

    def sum_part(axes: AxisSpec, part: TiedArrays, weights: Array) -> Array:
        points, masks = lax.stop_gradient(part.x)[..., None], jax.tree.leaves(part.mask)
        tables = (jnp.expand_dims(table, axes.reduction_axes),)
        operands = HistogramOperands((points,), tables, tuple(masks), weights)
        return apply_operation(histogram, operands, axes).sums

    def sum_over_ties(weights: Sequence[Array]) -> Array:
        sums = functools.reduce(jnp.add, map(sum_part, axes, parts, weights))
        return sums if axis_name is None else lax.psum(sums, axis_name)

    # Counted as float weights, which cannot overflow.
    counts = sum_over_ties([jnp.ones((1,) * part.x.ndim, dtype) for part in parts])
    means = sum_over_ties([part.tangent for part in parts]) / jnp.maximum(counts, 1)
    per_value = HistogramOperands(
        (values[..., None],),
        (table[..., None, :],),
        (~floats.is_nan(values),),
        means[..., None, :],
    )
    gathered = apply_operation(GatherFromBins(histogram), per_value, AxisSpec(values.ndim))
    return gathered.astype(values.dtype)
