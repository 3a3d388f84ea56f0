"""The histogram operation, which every counting op is a case of, and its transpose."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import subnormal_sums, xla
from jaxops._algorithms.histogram.bin_mappers import BinMapper
from jaxops._algorithms.histogram.problem import HistogramOperands, build_problem, run_histogram
from jaxops._algorithms.histogram.weight_mappers import ConvertWeights, WeightMapper
from jaxops._core import dispatch, invalid_values
from jaxops._core.operation import AxisName, AxisSpec, LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.indexing import take
from jaxops._numerics.namespace import prevent_fusion


class HistogramOutputs(NamedTuple):
    sums: Array
    # For integer weights: the exact sum is `sums + carry * 2**bits`.
    carry: Array | None = None


@dataclasses.dataclass(frozen=True)
class Histogram(Operation[HistogramOperands, HistogramOutputs]):
    """Counts elements, or sums their weights, in the product of the mappers' bins."""

    mappers: tuple[BinMapper, ...]
    dtype: np.dtype  # of the outputs
    request: dispatch.ImplementationRequest
    # If given, the only output is the reduction of its terms, which have `dtype`.
    weight_mapper: WeightMapper | None = None

    @property
    def is_piecewise_constant(self) -> bool:  # type: ignore[override]
        return self.weight_mapper is None

    @property
    def linear_operand(self) -> str | None:
        return "weights" if floats.is_float(self.dtype) and not self.weight_mapper else None

    def get_output_types(self, operands: HistogramOperands) -> tuple[Any, ...]:
        size = math.prod(mapper.bin_count for mapper in self.mappers)
        size *= self.weight_mapper.sums_per_bin if self.weight_mapper else 1
        sums: Any = jax.ShapeDtypeStruct((size,), self.dtype)
        lacks_carry = operands.weights is None or self.weight_mapper or floats.is_float(self.dtype)
        return HistogramOutputs(sums, None if lacks_carry else sums)

    def compute_outputs(
        self, context: LoweringContext, operands: HistogramOperands
    ) -> HistogramOutputs:
        target, weights = context.target, operands.weights
        build = functools.partial(build_problem, self.mappers, context.axes, operands)
        run = functools.partial(run_histogram, target=target, request=self.request)
        if weights is None:
            return HistogramOutputs(*run(build(), self._convert_counts))
        if self.weight_mapper:
            return HistogramOutputs(*run(build(self.weight_mapper)))
        if target.flushes_subnormals and self.dtype == np.float64:
            (sums,) = run(build(subnormal_sums.SplitSubnormals()))
            totals = subnormal_sums.merge_subnormal_sums(*jnp.split(sums, 2, -1))
            return HistogramOutputs(totals.to_array())
        if floats.is_float(self.dtype):
            plain = build(ConvertWeights(lambda w: floats.widen_float(w, np.float64)))
            if not target.flushes_subnormals:
                return HistogramOutputs(*run(plain, lambda x: [x.astype(self.dtype)]))
            problem = build(ConvertWeights(floats.to_float64))
            return HistogramOutputs(
                *run(problem, lambda x: [floats.from_float64(x, self.dtype)], plain)
            )
        if weights.dtype.itemsize < 8:
            problem = build(ConvertWeights(lambda w: w.astype(np.int64)))
            return HistogramOutputs(*run(problem, self._split_carry))
        (low,) = run(build(ConvertWeights(lambda w: (w & (2**32 - 1)).astype(np.int64))))
        (high,) = run(build(ConvertWeights(lambda w: (w >> 32).astype(np.int64))))
        return _propagate_carry(low, high, 0)

    def _convert_counts(self, counts: Array) -> Sequence[Array]:
        if counts.dtype.itemsize <= self.dtype.itemsize:
            return [counts.astype(self.dtype)]
        # A symbolic row length cannot be validated while tracing.
        overflows = counts > np.iinfo(self.dtype).max
        return [invalid_values.fill_invalid(overflows, counts.astype(self.dtype))]

    def _split_carry(self, sums: Array) -> Sequence[Array]:
        low = sums.astype(self.dtype)
        return [low, ((sums - low) >> 32).astype(self.dtype)]

    def reduce_shards(self, outputs: HistogramOutputs, axis_name: AxisName) -> HistogramOutputs:
        sums, carry = outputs
        if self.weight_mapper and self.weight_mapper.reduction == "min":
            return HistogramOutputs(lax.pmin(sums, axis_name))
        if self.linear_operand:
            return HistogramOutputs(subnormal_sums.psum(sums, axis_name))
        if carry is None:
            return HistogramOutputs(lax.psum(sums, axis_name))
        half_bits = self.dtype.itemsize * 4
        digits = jnp.stack([sums & (2**half_bits - 1), sums >> half_bits, carry])
        return _propagate_carry(*lax.psum(digits, axis_name))

    def transpose(self, axes: AxisSpec, cotangent: Array, operands: HistogramOperands) -> Array:
        assert operands.weights is not None
        broadcast_axes = [axis for axis, size in enumerate(operands.weights.shape) if size == 1]
        per_bin = operands._replace(weights=jnp.expand_dims(cotangent, axes.reduction_axes))
        gathered = apply_operation(GatherFromBins(self), per_bin, AxisSpec(axes.rank))
        return gathered.sum(broadcast_axes, keepdims=True)


def _propagate_carry(lower: Array, upper: Array, carry: Array | int) -> HistogramOutputs:
    """Normalises `lower + upper * 2**(bits / 2) + carry * 2**bits`."""
    half_bits = lower.dtype.itemsize * 4
    upper = upper + (lower >> half_bits)
    sums = (upper << half_bits) | (lower & (2**half_bits - 1))
    return HistogramOutputs(sums, carry + (upper >> half_bits) + (sums < 0).astype(sums.dtype))


@dataclasses.dataclass(frozen=True)
class GatherFromBins(Operation[HistogramOperands, Array]):
    """Gives each element its bin's entry of `weights`, `[..., total_bin_count]`, or 0."""

    histogram: Histogram

    is_piecewise_constant = True
    linear_operand = "weights"

    def get_output_types(self, operands: HistogramOperands) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), self.histogram.dtype)

    def compute_outputs(self, context: LoweringContext, operands: HistogramOperands) -> Array:
        assert operands.weights is not None
        inputs = operands._replace(weights=None)
        problem = build_problem(self.histogram.mappers, context.axes, inputs)
        padded = jnp.pad(operands.weights, [(0, 0)] * context.axes.rank + [(0, 1)])
        if context.target.is_single_cpu:  # XLA would compute an entry again for each element
            padded = prevent_fusion(padded)
        return xla.map_bin_indices(problem, context.target, functools.partial(take, padded))

    def transpose(self, axes: AxisSpec, cotangent: Array, operands: HistogramOperands) -> Array:
        assert operands.weights is not None
        broadcast_axes = tuple(a for a in range(axes.rank) if operands.weights.shape[a] == 1)
        outputs = apply_operation(
            self.histogram,
            operands._replace(weights=cotangent),
            AxisSpec(axes.rank, broadcast_axes),
        )
        return jnp.expand_dims(outputs.sums, broadcast_axes)
