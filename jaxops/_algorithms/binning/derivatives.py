"""The derivatives of a histogram's edges and widths, whose values are computed from bit patterns.

Both are linear in the given edges or in the two bounds. An automatic bound is the minimum or the
maximum of the data, and shares its derivative among ties, as `jnp.min` does.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxops._algorithms.binning.min_max import Column
from jaxops._algorithms.binning.operation import BinOperands
from jaxops._core import compat, sharding, tracing
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.scaled_float import ScaledFloat

type _EdgesAndWidths = tuple[Array, ScaledFloat | None]


def attach_derivatives(
    outputs: _EdgesAndWidths, operands: BinOperands, data: Column
) -> _EdgesAndWidths:
    """Returns `outputs`, which were computed from `operands`, as differentiable values."""
    edges = outputs[0]
    if not floats.is_float(edges.dtype):
        return outputs
    with jax.enable_x64(True):  # the edges of integer data are float64
        parameters = operands.edges
        if parameters is None:
            parameters = _stack_bounds(operands, data, edges.dtype)
        _, parameters = compat.match_varying_axes(edges, parameters)
        return _attach_tangents(operands.edges is None, outputs, parameters)


def _stack_bounds(operands: BinOperands, data: Column, dtype: np.dtype) -> Array:
    """An array with the derivative of `[min, max]`. Its value is unused, so XLA removes it."""
    # A concrete bound is an array of words, and has no derivative.
    bounds = [
        jnp.zeros((), dtype) if bound is None or bound.ndim else bound
        for bound in (operands.min, operands.max)
    ]
    given = jnp.stack([bound.astype(dtype) for bound in bounds])
    if operands.min_max_keys is None or not floats.is_float(data.points.dtype):
        return given
    extremes = _average_extremes(data, operands.min_max_keys, dtype)
    is_automatic = (sort_keys.to_key(bounds[0]) == 0) & (sort_keys.to_key(bounds[1]) == 0)
    return jnp.where(is_automatic, extremes, given)


def _average_extremes(data: Column, min_max_keys: Array, dtype: np.dtype) -> Array:
    """The mean of the unmasked elements that equal the minimum, and that for the maximum."""
    points, where, axis_name, column_index = data
    x = sharding.replicate_axes(points, [points.ndim - 1])[..., column_index]
    min_key, max_key = min_max_keys[0], ~min_max_keys[1]
    is_tie = sort_keys.to_key(lax.stop_gradient(x))[..., None] == jnp.stack([min_key, max_key])
    is_tie &= min_key <= max_key  # without data, `min_key` is the key of a NaN
    if where is not None:
        is_tie &= where[..., None]
    axes = tuple(range(x.ndim))
    sums = jnp.where(is_tie, x.astype(dtype)[..., None], 0).sum(axes)
    tie_counts = is_tie.sum(axes, dtype)
    if axis_name is not None:
        # This cannot move into the JVP rule, which JAX may trace where `axis_name` is unbound.
        sums, tie_counts = lax.psum((sums, tie_counts), axis_name)
    return sums / jnp.maximum(tie_counts, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_tangents(
    has_bounds: bool, outputs: _EdgesAndWidths, parameters: Array
) -> _EdgesAndWidths:
    """`parameters` are the two bounds if `has_bounds`, and else the edges."""
    return outputs


@_attach_tangents.defjvp
@tracing.use_standard_promotion()
def _compute_bins_jvp(
    has_bounds: bool,
    primals: tuple[_EdgesAndWidths, Array],
    tangents: tuple[_EdgesAndWidths, Array],
) -> tuple[_EdgesAndWidths, _EdgesAndWidths]:
    with jax.enable_x64(True):
        edges, widths = outputs = _attach_tangents(has_bounds, *primals)
        edge_tangents = tangents[1]
        if has_bounds:
            (low, high), bin_count = jnp.unstack(edge_tangents), edges.size - 1
            fractions = jnp.arange(edges.size, dtype=edges.dtype) / bin_count
            edge_tangents = low * (1 - fractions) + high * fractions
        if widths is None:
            return outputs, (edge_tangents, None)
        mantissa, exponent = widths
        if has_bounds:  # a difference of adjacent edges would lose precision
            width_tangents = (high - low).astype(mantissa.dtype) / bin_count
        else:
            width_tangents = jnp.diff(edge_tangents.astype(mantissa.dtype))
        scales = ScaledFloat(jnp.ones_like(mantissa), -exponent).to_array()
        mantissa_tangents = width_tangents * scales
        return outputs, (edge_tangents, ScaledFloat(mantissa_tangents, zero_from_primal(exponent)))
