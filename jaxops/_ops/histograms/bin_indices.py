"""Each element's bin, from the mapper that the histogram traces."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.binning.bins import BinArrays, BinSpec, compute_bins
from jaxops._algorithms.histogram import xla
from jaxops._algorithms.histogram.bin_mappers import BinMapper
from jaxops._algorithms.histogram.operation import HistogramOperands, build_problem
from jaxops._core import invalid_values, tracing
from jaxops._core.operation import AxisName, AxisSpec, LoweringContext, Operation, OutputTypes
from jaxops._core.primitive import apply_operation
from pallas_kernels.histogram.problem import InputColumn, branch_on_fast_path


class _Outputs(NamedTuple):
    indices: Array


@dataclasses.dataclass(frozen=True)
class _MapToBins(Operation[HistogramOperands, _Outputs]):
    mapper: BinMapper
    index_dtype: np.dtype

    output_class = _Outputs
    is_piecewise_constant = True

    def get_output_types(self, operands: HistogramOperands) -> OutputTypes:
        return {"indices": jax.ShapeDtypeStruct((), self.index_dtype)}

    def compute_outputs(self, context: LoweringContext, operands: HistogramOperands) -> _Outputs:
        problem = build_problem([self.mapper], context.axes, operands)
        is_gather_slow = (
            context.target.uses_cpu_implementation or context.target.uses_symbolic_blocks
        )

        def map_elements(use_fast_path: bool) -> Array:
            indices, _ = xla.map_block(problem, problem.arrays, use_fast_path, is_gather_slow)
            return jnp.where(indices == problem.bin_count, -1, indices).astype(self.index_dtype)

        use_fast_path = xla.should_use_fast_path(problem, context.target.has_cheap_conditionals)
        return _Outputs(branch_on_fast_path(use_fast_path, map_elements))


@tracing.jit_implementation(0, 1)
def compute_bin_indices(
    spec: BinSpec, axis_name: AxisName, x: Array, arrays: BinArrays, where: Array | None
) -> Array:
    spec, points = spec.add_lookup(math.prod(x.shape)), x[..., np.newaxis]
    bins = compute_bins(spec, arrays, InputColumn(points), where, axis_name)
    masks = () if where is None else (lax.broadcast_to_rank(where, x.ndim),)
    tables = (lax.broadcast_to_rank(bins.table, points.ndim),)
    operation = _MapToBins(spec.create_mapper(), tracing.get_default_int())
    operands = HistogramOperands((points,), tables, masks, None)
    (indices,) = apply_operation(operation, operands, AxisSpec(x.ndim))
    if bins.is_invalid is None:
        return indices
    return invalid_values.fill_invalid(bins.is_invalid, indices)
