"""The row-program kernel: a block runs one row's passes in shared memory, then writes outputs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram.problem import TableView
from pallas_kernels.mosaic import block, launch, memory, thread
from pallas_kernels.mosaic.inline import convert_scalar
from pallas_kernels.row_program.mosaic_plan import LaunchPlan
from pallas_kernels.row_program.problem import Executor, IndexFunction, Piece, RowProgramProblem
from pallas_kernels.sizes import divide_rounding_up


def run_program(problem: RowProgramProblem, plan: LaunchPlan, gpu: GpuSpec) -> list[Array | None]:
    outputs: Any = jax.tree.map(
        lambda x: x.update(shape=(problem.row_count, x.size)), problem.output_types
    )
    return launch.launch_kernel(
        functools.partial(_run_block, problem, plan),
        name="row_program",
        inputs=problem.tables,
        outputs=outputs,
        scratch=(plan.results, plan.partials),
        block_count=problem.row_count * plan.blocks_per_row,
        thread_count=plan.thread_count,
        gpu=gpu,
    )


def _run_block(
    problem: RowProgramProblem,
    plan: LaunchPlan,
    tables_gmem: Any,
    outputs_gmem: Sequence[jax.Ref | None],
    scratch: tuple[Sequence[jax.Ref | None], dict[int, jax.Ref]],
) -> None:
    row, part = thread.divide_index(thread.get_block_index(), plan.blocks_per_row)

    def view_row(table: Array, table_gmem: jax.Ref) -> TableView:
        row_count, size = table.shape
        return _view_entries(table_gmem, size, row * size if row_count > 1 else 0)

    def write_element(output_gmem: jax.Ref, start: Array, piece: Piece, index: Array) -> None:
        coordinates = (
            [index] if len(piece.shape) == 1 else thread.divide_index(index, piece.shape[1])
        )
        memory.store(output_gmem, start + index, piece.compute(*coordinates))

    executor = _BlockExecutor(plan.thread_count, *scratch)
    outputs = problem.program(executor, jax.tree.map(view_row, problem.tables, tables_gmem))
    first = part * plan.thread_count + thread.get_thread_index()
    step = plan.blocks_per_row * plan.thread_count
    for pieces, output_gmem in zip(outputs, outputs_gmem, strict=True):
        if output_gmem is not None:
            start = row * (output_gmem.size // problem.row_count)
            for piece in pieces:
                write = functools.partial(write_element, output_gmem, start, piece)
                thread.for_range(first, math.prod(piece.shape), step, write)
                start += math.prod(piece.shape)


def _view_entries(ref: jax.Ref, size: int, start: Array | int = 0) -> TableView:
    def load_entry(index: Any) -> Array:
        return memory.load(ref, start + convert_scalar(index, np.int32))

    return TableView(lambda index: load_entry(index % size), load_entry)


class _BlockExecutor(Executor):
    """Each pass ends with a barrier."""

    def __init__(
        self,
        thread_count: int,
        results_smem: Sequence[jax.Ref | None],
        partials_smem: dict[int, jax.Ref],
    ) -> None:
        self.thread_count, self.partials_smem = thread_count, partials_smem
        self.results_smem: Any = iter(results_smem)

    def sum_terms(self, length: int, compute_term: IndexFunction) -> Array:
        next(self.results_smem)
        first = thread.get_thread_index()
        term = compute_term(lax.min(first, np.int32(length - 1)))
        total = thread.fold_range(
            first + self.thread_count,
            length,
            self.thread_count,
            lambda index, total: total + compute_term(index),
            lax.select(first < length, term, lax.full_like(term, 0)),
        )
        total = block.reduce_block("add", total, self.partials_smem[total.dtype.itemsize])
        block.sync_block()
        return total

    def scan_terms(self, length: int, compute_term: IndexFunction) -> TableView:
        terms_smem = next(self.results_smem)
        self._fill(terms_smem, compute_term)
        return self._scan_in_place(terms_smem)

    def count_cumulatively(self, length: int, compute_bin: IndexFunction, size: int) -> TableView:
        counts_smem = next(self.results_smem)
        self._fill(counts_smem, lambda index: index & 0)
        thread.for_range_in_block(
            self.thread_count,
            length,
            lambda index: memory.update_atomically("add", counts_smem, compute_bin(index), 1),
        )
        block.sync_block()
        return self._scan_in_place(counts_smem)

    def tabulate(self, length: int, compute_entry: IndexFunction) -> TableView:
        entries_smem = next(self.results_smem)
        self._fill(entries_smem, compute_entry)
        return _view_entries(entries_smem, length)

    def search(self, is_true: IndexFunction, start: Array | int, stop: Array | int) -> Array:
        def halve_range(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low >> 1)
            is_below = is_true(middle)
            return lax.select(is_below, middle + 1, low), lax.select(is_below, high, middle)

        bounds = convert_scalar(start, np.int32), convert_scalar(stop, np.int32)
        return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve_range, bounds)[0]

    def _fill(self, ref: jax.Ref, compute_entry: IndexFunction) -> None:
        thread.for_range_in_block(
            self.thread_count,
            ref.size,
            lambda index: memory.store(ref, index, compute_entry(index)),
        )
        block.sync_block()

    def _scan_in_place(self, ref: jax.Ref) -> TableView:
        """Each thread takes a segment. Its length is odd, so that lanes use different banks."""
        segment_length = divide_rounding_up(ref.size, self.thread_count) | 1
        dtype = np.dtype(ref.dtype)
        start = thread.get_thread_index() * segment_length
        stop = lax.min(start + segment_length, np.int32(ref.size))

        def add_term(index: Array, total: Array) -> Array:
            return total + memory.load(ref, index)

        def store_sum(index: Array, total: Array) -> Array:
            memory.store(ref, index, total := add_term(index, total))
            return total

        total = thread.fold_range(start, stop, 1, add_term, convert_scalar(0, dtype))
        inclusive_sum, _ = block.scan_block("add", total, self.partials_smem[dtype.itemsize])
        thread.fold_range(start, stop, 1, store_sum, inclusive_sum - total)
        block.sync_block()
        return _view_entries(ref, ref.size)
