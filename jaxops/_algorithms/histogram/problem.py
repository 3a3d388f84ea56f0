"""Converts a histogram's operands to a `HistogramProblem`, and runs the best algorithm for it."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram import cpu, cpu_few_bins, feature_rows, symbolic_blocks, xla
from jaxops._algorithms.histogram.bin_mappers import BinMapper, flatten_bin_indices
from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, Target
from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram import KERNELS
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn, TableView, TileMapper


class HistogramOperands(NamedTuple):
    data: tuple[Array, ...]  # each ends with a column axis; in all, one column per mapper
    tables: tuple[Array | None, ...]  # one per mapper
    masks: tuple[Array, ...]
    weights: Array | None = None
    bin_parameters: Any = None  # for a weight mapper: a pytree of float64 `[..., total_bin_count]`


def build_problem(
    mappers: Sequence[BinMapper],
    axes: AxisSpec,
    operands: HistogramOperands,
    weight_mapper: WeightMapper | None = None,
) -> HistogramProblem:
    # This pytree has one leaf per input column, so a list of tiles unflattens to it.
    data: Any = tuple(InputColumn(x, i) for x in operands.data for i in range(x.shape[-1]))
    inputs = operands._replace(data=data, tables=(), bin_parameters=None)
    columns, column_tree = jax.tree.flatten(inputs, lambda x: isinstance(x, InputColumn))
    parameter_bits = jax.tree.map(floats.to_bits, operands.bin_parameters)  # tables hold integers
    tables, table_tree = jax.tree.flatten((operands.tables, parameter_bits))
    bin_counts = [mapper.bin_count for mapper in mappers]
    bin_count = math.prod(bin_counts)

    def bind_tables(views: Sequence[TableView]) -> TileMapper:
        pairs = zip(mappers, table_tree.unflatten(views)[0], strict=True)
        column_mappers = [mapper.bind_table(view) for mapper, view in pairs]

        def map_tiles(flat_tiles: Sequence[Array], is_fast: bool) -> tuple[Array, Array | None]:
            tiles: HistogramOperands = column_tree.unflatten(flat_tiles)
            pairs = zip(column_mappers, tiles.data, strict=True)
            column_indices = [mapper.map_values(x, is_fast) for mapper, x in pairs]
            indices = flatten_bin_indices(column_indices, bin_counts, tiles.masks)
            if weight_mapper is None or tiles.weights is None:
                return indices, None
            parameters = jax.tree.map(
                lambda _, view: floats.from_bits(view.take(jnp.minimum(indices, bin_count - 1))),
                parameter_bits,
                table_tree.unflatten(views)[1],
            )
            if weight_mapper.sums_per_bin == 2:  # the discard bin follows the second sums
                is_offset = weight_mapper.select_second_sum(tiles.weights) | (indices == bin_count)
                indices = jnp.where(is_offset, indices + bin_count, indices)
            return indices, weight_mapper.map_weights(tiles.weights, parameters)

        flags = [mapper.has_fast_path for mapper in column_mappers]
        is_excluded = any(flag is False for flag in flags)
        return TileMapper(not is_excluded and functools.reduce(operator.and_, flags), map_tiles)

    if weight_mapper is None:
        row_length = axes.get_row_length(operands)
        dtype = np.dtype(np.int32 if is_static(row_length) and row_length < 2**31 else np.int64)
    else:
        arguments = (operands.weights, operands.bin_parameters)
        scalars = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), arguments)
        dtype = jax.eval_shape(weight_mapper.map_weights, *scalars).dtype
    return HistogramProblem(
        shape=axes.get_shape(operands),
        reduction_axes=axes.reduction_axes,
        columns=tuple(
            x if isinstance(x, InputColumn) else InputColumn(x[..., None]) for x in columns
        ),
        tables=tuple(tables),
        bind_tables=bind_tables,
        expects_fast_path=all(mapper.expects_fast_path for mapper in mappers),
        bin_count=bin_count * (weight_mapper.sums_per_bin if weight_mapper else 1),
        is_weighted=weight_mapper is not None,
        dtype=dtype,
        reduction=weight_mapper.reduction if weight_mapper else "sum",
        gather_depth=max(mapper.gather_depth for mapper in mappers),
    )


def run_histogram(
    problem: HistogramProblem,
    epilogue: cpu.Epilogue = lambda results: [results],
    flushing_problem: HistogramProblem | None = None,
    *,
    target: Target,
    request: dispatch.ImplementationRequest,
) -> Sequence[Array]:
    """The results, `[*batch_shape, bin_count]`, passed through the elementwise `epilogue`.

    `flushing_problem` is cheaper, and equivalent unless a weight is subnormal.
    """
    shape, is_cpu = (*problem.batch_shape, problem.bin_count), target.uses_cpu_implementation
    is_empty = 0 in (*problem.shape, problem.bin_count)
    has_features = not is_empty and feature_rows.is_applicable(problem, target)
    scatter = feature_rows.compute_by_scatter if has_features else xla.compute_histogram
    return dispatch.run_first_applicable(
        request.op,
        f"counts {problem.row_count} rows of {problem.row_length} into {problem.bin_count} bins",
        Algorithm("xla/empty", lambda: epilogue(jnp.full(shape, problem.identity)), is_empty),
        dispatch.select_kernel(
            KERNELS, problem, target, request, lambda x: epilogue(x.reshape(shape))
        ),
        Algorithm(
            "xla/cpu-feature-blocks",
            lambda: feature_rows.compute_in_blocks(problem, epilogue),
            is_cpu and has_features and feature_rows.has_narrow_rows(problem),
        ),
        Algorithm(
            "xla/cpu-feature-rows",
            lambda: feature_rows.compute_in_loop(problem, epilogue, flushing_problem),
            is_cpu and has_features,
        ),
        Algorithm(
            "xla/cpu-packed-counters",
            lambda: epilogue(cpu_few_bins.compute_histogram(problem).reshape(shape)),
            is_cpu and cpu_few_bins.is_faster(problem),
        ),
        Algorithm("xla/cpu-blocks", lambda: cpu.compute_histogram(problem, epilogue), is_cpu),
        Algorithm(
            "xla/cpu-symbolic-blocks",
            lambda: symbolic_blocks.compute_histogram(problem, epilogue, scatter, target),
            target.is_single_cpu,
        ),
        Algorithm("xla/scatter", lambda: epilogue(scatter(problem, target))),
    )
