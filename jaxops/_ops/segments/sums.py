"""Float sums per segment. The feature axes are batch axes of a histogram."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._algorithms.histogram import feature_rows
from jaxops._algorithms.histogram.operation import (
    Histogram,
    HistogramOperands,
    HistogramOutputs,
    build_problem,
)
from jaxops._core.operation import LoweringContext
from jaxops._numerics import floats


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
