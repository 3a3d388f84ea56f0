"""Runs row programs, the bookkeeping between kernels: in one launch on a GPU, or else on arrays.

`pallas_kernels/row_program/problem.py` defines them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import compat, dispatch
from jaxops._core.dispatch import Algorithm, ImplementationRequest
from jaxops._core.operation import AxisSpec, LoweringContext, Operation, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics.indexing import count_leading, take
from jaxops._numerics.namespace import get_namespace
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram.problem import TableView
from pallas_kernels.row_program import KERNELS
from pallas_kernels.row_program.problem import (
    Executor,
    IndexFunction,
    Piece,
    RowProgram,
    RowProgramProblem,
)

__all__ = ["Executor", "Piece", "TableView", "apply_program", "run_on_arrays", "select_kernel"]


class _ArrayExecutor(Executor):
    def __init__(self, xp: ModuleType, max_length: int, is_unrolled: bool) -> None:
        self.xp, self.max_length, self.is_unrolled = xp, max_length, is_unrolled
        self.results: list[Array] = []
        self.indices: Array | None = None  # of the present pass

    def view_table(self, table: Array) -> TableView:
        def take_entries(index: Array) -> Array:
            if index is self.indices and index.shape == table.shape:  # XLA would keep the gather
                return table
            return table[index] if self.xp is np else take(table, jnp.asarray(index))

        return TableView(table.__getitem__, take_entries)

    def compute_piece(self, piece: Piece) -> Array:
        first, *others = (self.xp.arange(size, dtype=np.int32) for size in piece.shape)
        self.indices = first
        values = piece.compute(first[:, None], *others) if others else piece.compute(first)
        return self.xp.broadcast_to(values, piece.shape).ravel()

    def sum_terms(self, length: int, compute_term: IndexFunction) -> Array:
        terms = self.compute_piece(Piece((length,), compute_term))
        self.results.append(terms.sum(dtype=terms.dtype))
        return self.results[-1]

    def scan_terms(self, length: int, compute_term: IndexFunction) -> TableView:
        terms = self.compute_piece(Piece((length,), compute_term))
        return self._record(terms.cumsum(dtype=terms.dtype))

    def count_cumulatively(self, length: int, compute_bin: IndexFunction, size: int) -> TableView:
        bins = self.compute_piece(Piece((length,), compute_bin))
        if self.xp is np:
            return self._record(self.xp.bincount(bins, minlength=size).cumsum(dtype=np.int32))
        return self._record(jnp.zeros(size, np.int32).at[bins].add(1).cumsum(dtype=np.int32))

    def tabulate(self, length: int, compute_entry: IndexFunction) -> TableView:
        return self._record(self.compute_piece(Piece((length,), compute_entry)))

    def search(self, is_true: IndexFunction, start: Array | int, stop: Array | int) -> Array:
        is_known = not isinstance(stop - start, Array)
        distance: Any = stop - start if is_known else self.max_length
        is_unrolled = self.is_unrolled and is_static(distance)
        return count_leading(
            is_true, stop, jnp.asarray(start).astype(np.int32), distance, is_unrolled
        )

    def _record(self, result: Array) -> TableView:
        self.results.append(result)
        return self.view_table(result)


def run_on_arrays(
    program: RowProgram, tables: Any, is_unrolled: bool = False
) -> tuple[list[Array], list[Array]]:
    """One row's outputs, and the result of each pass. It runs in NumPy on NumPy's vectors."""
    leaves = jax.tree.leaves(tables)
    max_length = functools.reduce(jax.core.max_dim, (x.size for x in leaves))
    executor = _ArrayExecutor(get_namespace(*leaves), max_length, is_unrolled)
    outputs = program(executor, jax.tree.map(executor.view_table, tables))
    pieces = (list(map(executor.compute_piece, output)) for output in outputs)
    return list(map(executor.xp.concatenate, pieces)), executor.results


def select_kernel(
    program: RowProgram,
    tables: Any,
    row_count: int,
    target: Target,
    request: ImplementationRequest,
    output_types: Sequence[jax.ShapeDtypeStruct | None] | None = None,
) -> Algorithm[list[Any]]:
    """`tables` are `[row_count or 1, size]`. By default every output is used.

    An output that is not used, or is empty, is None.
    """
    if row_count == 0:
        return Algorithm("", list, False)
    if not target.has_static_shapes or (target.gpu is None and request.name != "mosaic"):
        # No kernel can run. Dispatch says why, or raises, without the cost of tracing a problem.
        return dispatch.select_kernel(KERNELS, cast(RowProgramProblem, None), target, request, list)
    row_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tables)
    all_types, pass_types = jax.eval_shape(functools.partial(run_on_arrays, program), row_types)
    used_types = [x if x is not None and x.size else None for x in output_types or all_types]
    problem = RowProgramProblem(program, tables, row_count, used_types, pass_types)
    return dispatch.select_kernel(KERNELS, problem, target, request, list)


@dataclasses.dataclass(frozen=True, repr=False)
class _RunProgram(Operation[Any, list[Array]]):
    program: Callable[..., Any]
    spec: object
    request: ImplementationRequest

    runs_per_shard = False
    is_piecewise_constant = True

    def __repr__(self) -> str:
        return f"{self.program.__qualname__}({self.spec}, {self.request})"

    def get_output_types(self, operands: Any) -> Any:
        with compat.use_lowering_settings():
            return _run_jitted.eval_shape(self.program, self.spec, False, operands)

    def compute_outputs(self, context: LoweringContext, operands: Any) -> list[Array]:
        target, program = context.target, functools.partial(self.program, self.spec)
        row_count = math.prod(context.batch_shape)
        tables = jax.tree.map(lambda x: context.flatten_rows(x, allows_one_row=True), operands)
        kernel = select_kernel(
            program, tables, row_count, target, self.request, context.output_types
        )
        run_row = functools.partial(_run_jitted, self.program, self.spec, target.platform != "cpu")

        def restore_batch_axes(row_type: jax.ShapeDtypeStruct | None, rows: Array | None) -> Any:
            if row_type is None:
                return None
            shape = context.batch_shape + row_type.shape
            return jnp.zeros(shape, row_type.dtype) if rows is None else rows.reshape(shape)

        def run_kernel() -> list[Any]:
            return list(map(restore_batch_axes, context.output_types, kernel.run()))

        return dispatch.run_first_applicable(
            self.request.op,
            f"runs {self.program.__name__.lstrip('_')} on {row_count} rows",
            kernel._replace(run=run_kernel),
            Algorithm("xla/row-program", lambda: context.axes.map_rows(run_row, operands)),
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_jitted(program: Callable[..., Any], spec: object, is_unrolled: bool, tables: Any) -> Any:
    """Through `jit`'s cache, the output types and the CPU's lowering share one trace."""
    return run_on_arrays(functools.partial(program, spec), tables, is_unrolled)[0]


def apply_program(
    program: Callable[..., Any],
    spec: object,
    tables: Any,
    request: ImplementationRequest,
    target: Target | None = None,
) -> list[Array]:
    """Runs `program(spec, executor, views)` on each row of the pytree `tables`, `[..., size]`.

    `program` is defined at module level, `spec` is hashable, and the outputs are integers.
    """
    axes = AxisSpec(jax.tree.leaves(tables)[0].ndim - 1)
    return apply_operation(_RunProgram(program, spec, request), tables, axes, target=target)
