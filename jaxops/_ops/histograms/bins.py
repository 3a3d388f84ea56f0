"""The jitted implementations of `histogram_bin_edges` and `histogram_bin_index`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.binning.bins import BinArrays, BinSpec, compute_bins
from jaxops._algorithms.binning.min_max import Column
from jaxops._algorithms.histogram import xla
from jaxops._algorithms.histogram.bin_mappers import ThresholdMapper
from jaxops._algorithms.histogram.problem import HistogramOperands, build_problem
from jaxops._core import dispatch, invalid_values, tracing
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import AxisName, AxisSpec, Target


@tracing.jit_implementation(0, 1)
def compute_edges(
    spec: BinSpec, axis_name: AxisName, x: Array, arrays: BinArrays, where: Array | None
) -> Array:
    name = "xla/edges" if arrays.constants is None else "numpy/edges"
    dispatch.log_algorithm("histogram_bin_edges", name, f"computes {spec.bin_count} bins")
    return compute_bins(spec, arrays, Column(x[..., np.newaxis], where, axis_name)).edges


@tracing.jit_implementation(0, 1)
def compute_bin_indices(
    spec: BinSpec, axis_name: AxisName, x: Array, arrays: BinArrays, where: Array | None
) -> Array:
    dispatch.log_algorithm("histogram_bin_index", "xla/thresholds", f"maps {x.size} values")
    spec, points = spec.add_lookup(x.size), lax.stop_gradient(x)[..., np.newaxis]
    table, _, is_invalid, _ = compute_bins(spec, arrays, Column(points, where, axis_name))
    masks = () if where is None else (lax.broadcast_to_rank(where, x.ndim),)
    operands = HistogramOperands((points,), (lax.broadcast_to_rank(table, points.ndim),), masks)
    traits = dict(takes_target=True, is_elementwise=True, runs_per_shard=True)
    indices = call_deferred(
        _map_to_bins, (spec, tracing.get_default_int()), operands, x.ndim, **traits
    )
    return indices if is_invalid is None else invalid_values.fill_invalid(is_invalid, indices)


def _map_to_bins(
    spec: tuple[BinSpec, np.dtype], operands: HistogramOperands, target: Target
) -> Array:
    (bin_spec, dtype), axes = spec, AxisSpec(operands.data[0].ndim - 1)
    problem = build_problem([ThresholdMapper(bin_spec)], axes, operands)
    return xla.map_bin_indices(
        problem, target, lambda x: jnp.where(x == problem.bin_count, -1, x).astype(dtype)
    )
