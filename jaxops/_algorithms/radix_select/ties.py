"""The derivative of a selected element, which the elements equal to it share equally."""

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


@tracing.jit_implementation(0, 1, 2)
def average_over_ties(
    request: ImplementationRequest,
    axes: AxisSpec,
    axis_name: AxisName,
    x: Array,
    mask: Array | None,
    values: Array,
    tangent: Array,
) -> Array:
    """For each of `values`, the mean of `tangent` over the equal elements of its row; 0 for NaN."""
    x, values = lax.stop_gradient((x, values))
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    histogram = Histogram((bin_mappers.TieMapper(values.shape[-1]),), dtype, request)
    table = bin_mappers.order_slots(sort_keys.to_key(values))
    row_table = jnp.expand_dims(table, axes.reduction_axes)
    masks = () if mask is None else (mask,)

    def sum_over_ties(weights: Array) -> Array:
        operands = HistogramOperands((x[..., None],), (row_table,), masks, weights)
        sums = apply_operation(histogram, operands, axes).sums
        return sums if axis_name is None else lax.psum(sums, axis_name)

    # Counted as float weights, which cannot overflow.
    means = sum_over_ties(tangent) / jnp.maximum(sum_over_ties(jnp.ones((1,) * x.ndim, dtype)), 1)
    per_value = HistogramOperands(
        (values[..., None],),
        (table[..., None, :],),
        (~floats.is_nan(values),),
        means[..., None, :],
    )
    gathered = apply_operation(GatherFromBins(histogram), per_value, AxisSpec(values.ndim))
    return gathered.astype(x.dtype)
