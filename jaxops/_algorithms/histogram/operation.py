"""The histogram operation, which every counting op is a case of, and its transpose."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import cpu, feature_rows, subnormal_sums, symbolic_blocks, xla
from jaxops._algorithms.histogram.bin_mappers import BinMapper, ThresholdMapper, flatten_bin_indices
from jaxops._core import dispatch, invalid_values
from jaxops._core.operation import (
    AxisName,
    AxisSpec,
    LoweringContext,
    Operation,
    OutputTypes,
    Target,
)
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from pallas_kernels.histogram import KERNELS
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn, TableView, TileMapper
from pallas_kernels.sizes import is_static


class HistogramOperands(NamedTuple):
    data: tuple[Array, ...]  # each ends with a column axis; in all, one column per mapper
    tables: tuple[Array | None, ...]  # one per mapper
    masks: tuple[Array, ...]
    weights: Array | None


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

    output_class = HistogramOutputs
    is_piecewise_constant = True

    @property
    def total_bin_count(self) -> int:
        return math.prod(mapper.bin_count for mapper in self.mappers)

    @property
    def linear_operand(self) -> str | None:
        return "weights" if floats.is_float(self.dtype) else None

    def get_output_types(self, operands: HistogramOperands) -> OutputTypes:
        has_carry = operands.weights is not None and not floats.is_float(self.dtype)
        names = HistogramOutputs._fields[: 1 + has_carry]
        return dict.fromkeys(names, jax.ShapeDtypeStruct((self.total_bin_count,), self.dtype))

    def compute_outputs(
        self, context: LoweringContext, operands: HistogramOperands
    ) -> HistogramOutputs:
        target = context.target
        build = functools.partial(build_problem, self.mappers, context.axes, operands)
        run = functools.partial(run_histogram, target=target, request=self.request)
        if operands.weights is None:
            return HistogramOutputs(*run(build(), self._convert_counts))
        if target.flushes_subnormals and self.dtype == np.float64:
            (sums,) = run(subnormal_sums.split_subnormal_bins(build(_widen_to_float64)))
            totals = subnormal_sums.merge_subnormal_sums(*jnp.split(sums, 2, -1))
            return HistogramOutputs(totals.to_array())
        if floats.is_float(self.dtype):
            problem = build(floats.to_float64 if target.flushes_subnormals else _widen_to_float64)
            return HistogramOutputs(*run(problem, lambda x: [floats.from_float64(x, self.dtype)]))
        if operands.weights.dtype.itemsize < 8:
            return HistogramOutputs(*run(build(lambda w: w.astype(np.int64)), self._split_carry))
        (low,) = run(build(lambda w: (w & (2**32 - 1)).astype(np.int64)))
        (high,) = run(build(lambda w: (w >> 32).astype(np.int64)))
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
        if floats.is_float(self.dtype):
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
        (gathered,) = apply_operation(GatherFromBins(self), per_bin, AxisSpec(axes.rank))
        return gathered.sum(broadcast_axes, keepdims=True)


def _widen_to_float64(weights: Array) -> Array:
    return floats.widen_float(weights, np.float64)


def _propagate_carry(lower: Array, upper: Array, carry: Array | int) -> HistogramOutputs:
    """Normalises `lower + upper * 2**(bits / 2) + carry * 2**bits`."""
    half_bits = lower.dtype.itemsize * 4
    upper = upper + (lower >> half_bits)
    sums = (upper << half_bits) | (lower & (2**half_bits - 1))
    return HistogramOutputs(sums, carry + (upper >> half_bits) + (sums < 0).astype(sums.dtype))


def build_problem(
    mappers: Sequence[BinMapper],
    axes: AxisSpec,
    operands: HistogramOperands,
    convert_weights: Callable[[Array], Array] | None = None,
) -> HistogramProblem:
    """`convert_weights` maps a tile of `operands.weights` to the dtype of the accumulators."""
    shape = axes.get_shape(operands)
    # This pytree has one leaf per input column, so a list of tiles unflattens to it.
    data: Any = tuple(InputColumn(x, i) for x in operands.data for i in range(x.shape[-1]))
    inputs = operands._replace(data=data, tables=())
    columns, column_tree = jax.tree.flatten(inputs, lambda x: isinstance(x, InputColumn))
    tables, table_tree = jax.tree.flatten(operands.tables)
    bin_counts = [mapper.bin_count for mapper in mappers]

    def bind_tables(views: Sequence[TableView]) -> TileMapper:
        pairs = zip(mappers, table_tree.unflatten(views), strict=True)
        column_mappers = [mapper.bind_table(view) for mapper, view in pairs]

        def map_tiles(flat_tiles: Sequence[Array], is_fast: bool) -> tuple[Array, Array | None]:
            tiles: HistogramOperands = column_tree.unflatten(flat_tiles)
            indices = [
                mapper.map_values(x, is_fast)
                for mapper, x in zip(column_mappers, tiles.data, strict=True)
            ]
            weights = convert_weights and convert_weights(tiles.weights)  # type: ignore[arg-type]
            return flatten_bin_indices(indices, bin_counts, tiles.masks), weights

        flags = [mapper.has_fast_path for mapper in column_mappers]
        is_excluded = any(flag is False for flag in flags)
        return TileMapper(not is_excluded and functools.reduce(operator.and_, flags), map_tiles)

    if convert_weights is None:
        row_length = math.prod(shape[axis] for axis in axes.reduction_axes)
        dtype = np.dtype(np.int32 if is_static(row_length) and row_length < 2**31 else np.int64)
    else:
        dtype = jax.eval_shape(convert_weights, operands.weights).dtype
    return HistogramProblem(
        shape=shape,
        reduction_axes=axes.reduction_axes,
        columns=tuple(
            x if isinstance(x, InputColumn) else InputColumn(x[..., None]) for x in columns
        ),
        tables=tuple(tables),
        bind_tables=bind_tables,
        expects_fast_path=all(mapper.expects_fast_path for mapper in mappers),
        bin_count=math.prod(bin_counts),
        is_weighted=convert_weights is not None,
        dtype=dtype,
        has_lookup=any(isinstance(x, ThresholdMapper) and x.lookup is not None for x in mappers),
    )


def _keep_results(results: Array) -> Sequence[Array]:
    return [results]


def run_histogram(
    problem: HistogramProblem,
    epilogue: cpu.Epilogue = _keep_results,
    *,
    target: Target,
    request: dispatch.ImplementationRequest,
) -> Sequence[Array]:
    """The results, `[*batch_shape, bin_count]`, passed through the elementwise `epilogue`."""
    shape = (*problem.batch_shape, problem.bin_count)
    sizes = f"{problem.row_count} rows of {problem.row_length} into {problem.bin_count} bins"
    with dispatch.use_implementation(KERNELS, problem, target, request, f"counts {sizes}") as run:
        if 0 in (*problem.shape, problem.bin_count):
            return epilogue(jnp.full(shape, problem.identity))
        if run is not None:
            return epilogue(run().reshape(shape))
        if target.uses_symbolic_blocks:
            return symbolic_blocks.compute_histogram(
                problem, epilogue, lambda block: _run_with_xla(block, _keep_results, target)[0]
            )
        return _run_with_xla(problem, epilogue, target)


def _run_with_xla(
    problem: HistogramProblem, epilogue: cpu.Epilogue, target: Target
) -> Sequence[Array]:
    if feature_rows.is_applicable(problem, target):
        return feature_rows.compute_histogram(problem, epilogue, target)
    if target.uses_cpu_implementation:
        return cpu.compute_histogram(problem, epilogue)
    return epilogue(xla.compute_histogram(problem, target))


class Gathered(NamedTuple):
    values: Array


@dataclasses.dataclass(frozen=True)
class GatherFromBins(Operation[HistogramOperands, Gathered]):
    """Gives each element its bin's entry of `weights`, `[..., total_bin_count]`, or 0."""

    histogram: Histogram

    output_class = Gathered
    is_piecewise_constant = True
    linear_operand = "weights"

    def get_output_types(self, operands: HistogramOperands) -> OutputTypes:
        return {"values": jax.ShapeDtypeStruct((), self.histogram.dtype)}

    def compute_outputs(self, context: LoweringContext, operands: HistogramOperands) -> Gathered:
        assert operands.weights is not None
        inputs = operands._replace(weights=None)
        problem = build_problem(self.histogram.mappers, context.axes, inputs)
        padded = jnp.pad(operands.weights, [(0, 0)] * context.axes.rank + [(0, 1)])
        return Gathered(xla.gather_from_bins(problem, padded, context.target))

    def transpose(self, axes: AxisSpec, cotangent: Array, operands: HistogramOperands) -> Array:
        assert operands.weights is not None
        broadcast_axes = tuple(a for a in range(axes.rank) if operands.weights.shape[a] == 1)
        outputs = apply_operation(
            self.histogram,
            operands._replace(weights=cotangent),
            AxisSpec(axes.rank, broadcast_axes),
        )
        return jnp.expand_dims(outputs.sums, broadcast_axes)
