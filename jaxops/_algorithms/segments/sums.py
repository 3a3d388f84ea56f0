"""Float sums and moments per segment. The feature axes are batch axes of a histogram."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import feature_rows
from jaxops._algorithms.histogram.operation import (
    Histogram,
    HistogramOperands,
    HistogramOutputs,
    build_problem,
    solve_problem,
)
from jaxops._core.operation import AxisName, LoweringContext, Operation, OutputTypes
from jaxops._numerics import floats
from jaxops._numerics.scaled_float import ScaledFloat
from pallas_kernels.histogram.problem import TableView, TileMapper


@dataclasses.dataclass(frozen=True)
class SegmentSum(Histogram):
    """A `Histogram` of float weights, which is faster on the CPU for rows without subnormals."""

    def compute_outputs(
        self, context: LoweringContext, operands: HistogramOperands
    ) -> HistogramOutputs:
        assert operands.weights is not None

        def sum_exactly() -> HistogramOutputs:
            return Histogram.compute_outputs(self, context, operands)

        # Preserving subnormals doubles the time of the loop, so it first assumes there are none.
        problem = build_problem(
            self.mappers, context.axes, operands, lambda x: floats.widen_float(x, np.float64)
        )
        if not (
            context.target.uses_cpu_implementation
            and self.request.name == "xla"
            and self.dtype == np.float32
            and feature_rows.is_applicable(problem, context.target)
        ):
            return sum_exactly()
        outputs, has_subnormals = feature_rows.reduce_in_loop(
            problem, lambda x: [floats.from_float64(x, self.dtype)], finds_subnormals=True
        )
        # The conditional holds the bins first, as the caller does, so that XLA transposes nothing.
        rows = lax.cond(
            has_subnormals,
            lambda: jnp.moveaxis(sum_exactly().sums, -1, 0),
            lambda: jnp.moveaxis(outputs[0], -1, 0),
        )
        return HistogramOutputs(jnp.moveaxis(rows, 0, -1))


class MomentOperands(NamedTuple):
    inputs: HistogramOperands
    # The arrays below are `[..., segment_count]`, of size 1 along the reduction axes.
    counts: Array  # over all shards
    center_terms: tuple[Array, ...] = ()  # their float64 sum is the center


@dataclasses.dataclass(frozen=True)
class SegmentMoment(Operation[MomentOperands, HistogramOutputs]):
    """`sum((weights - center) ** power) / counts` in float64, rounding only the result."""

    histogram: Histogram
    power: int

    output_class = HistogramOutputs

    def get_output_types(self, operands: MomentOperands) -> OutputTypes:
        return self.histogram.get_output_types(operands.inputs)

    def compute_outputs(
        self, context: LoweringContext, operands: MomentOperands
    ) -> HistogramOutputs:
        sums = ScaledFloat.from_array(self._sum_powers(context, operands))
        counts = operands.counts.squeeze(context.axes.reduction_axes).astype(np.float64)
        means = sums.divide(ScaledFloat.from_array(counts)).to_array()
        return HistogramOutputs(floats.from_float64(means, self.histogram.dtype))

    def _sum_powers(self, context: LoweringContext, operands: MomentOperands) -> Array:
        histogram, inputs = self.histogram, operands.inputs
        assert inputs.weights is not None
        if not operands.center_terms and inputs.weights.dtype == np.float64:
            return histogram.compute_outputs(context, inputs).sums  # it preserves subnormals
        problem = build_problem(histogram.mappers, context.axes, inputs, floats.to_float64)
        bind_inputs = problem.bind_tables

        def bind_center(tables: Sequence[TableView]) -> TileMapper:
            mapper, (center,) = bind_inputs([]), tables

            def map_tiles(tiles: Sequence[Array], use_fast_path: bool) -> tuple[Array, Array]:
                indices, weights = mapper.map_tiles(tiles, use_fast_path)
                assert weights is not None
                center_bits = center.take(jnp.minimum(indices, problem.bin_count - 1))
                deviations = weights - floats.from_bits(center_bits)
                return indices, deviations * deviations if self.power == 2 else deviations

            return mapper._replace(map_tiles=map_tiles)

        if operands.center_terms:  # the kernels' tables hold integers
            first, *others = map(floats.to_float64, operands.center_terms)
            table = floats.to_bits(sum(others, first))
            problem = dataclasses.replace(problem, tables=(table,), bind_tables=bind_center)
        return solve_problem(problem, target=context.target, request=histogram.request)[0]

    def reduce_shards(self, outputs: HistogramOutputs, axis_name: AxisName) -> HistogramOutputs:
        return self.histogram.reduce_shards(outputs, axis_name)
