"""The Mosaic GPU histogram kernel: each block reduces into its own accumulators in shared memory.

A block initialises its accumulators, adds one chunk of one region to them, and writes them out as a
partial result. XLA then reduces over the chunks. `mosaic_plan` defines these terms.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram import mosaic_plan
from pallas_kernels.histogram.config import MosaicConfig
from pallas_kernels.histogram.mosaic_accumulators import Accumulators, PendingRun
from pallas_kernels.histogram.mosaic_plan import LaunchPlan, Scratch
from pallas_kernels.histogram.mosaic_region import Element, Region
from pallas_kernels.histogram.problem import (
    HistogramProblem,
    TableView,
    TileMapper,
    branch_on_fast_path,
)
from pallas_kernels.mosaic import block, launch, memory, thread


def compute_histogram(problem: HistogramProblem, gpu: GpuSpec, config: MosaicConfig) -> Array:
    """Returns `[row_count, bin_count]`."""
    if mosaic_plan.needs_transpose(problem, gpu, config):
        problem = problem.move_batch_axes_first()
    plan = mosaic_plan.create_launch_plan(problem, gpu, config)
    result_size = problem.row_count * problem.bin_count
    partials = launch.launch_kernel(
        functools.partial(_run_block, problem, plan),
        name="histogram",
        inputs=([column.array for column in problem.columns], problem.tables),
        outputs=(
            jnp.full((1, result_size), problem.identity)
            if plan.has_global_accumulators
            else jax.ShapeDtypeStruct((plan.chunk_count, result_size), problem.partial_dtype)
        ),
        scratch=plan.scratch,
        block_count=plan.block_count,
        thread_count=plan.thread_count,
        gpu=gpu,
    )
    if problem.is_weighted and problem.reduction == "sum" and len(partials) <= gpu.sm_count:
        # Sums are rounded or divided next. XLA fuses that with additions, but not with a reduction.
        sums = functools.reduce(lax.add, jnp.unstack(partials))
    else:
        sums = problem.reduce_partials(partials)
    return sums.reshape(problem.row_count, problem.bin_count)


def _run_block(
    problem: HistogramProblem,
    plan: LaunchPlan,
    inputs_gmem: tuple[Sequence[jax.Ref], Sequence[jax.Ref]],
    output_gmem: jax.Ref,
    scratch: Scratch[jax.Ref],
) -> None:
    columns_gmem, tables_gmem = inputs_gmem
    # Slices vary fastest, so that the blocks that read one chunk run together and share it in L2.
    slice_index, group_index, outer_index, chunk_index = _unravel_block_index(
        problem.index_dtype,
        (plan.slice_count, plan.group_count, plan.layout.outer_count, plan.chunk_count),
    )
    region = Region(problem, plan, columns_gmem, outer_index, group_index)
    first_bin = slice_index.astype(np.int32) * plan.accumulator_count
    output_row = region.first_row + chunk_index * (
        0 if plan.has_global_accumulators else problem.row_count
    )
    output_start = output_row * problem.bin_count + slice_index * plan.accumulator_count
    accumulators = Accumulators(problem, plan, scratch, output_gmem, output_start)

    accumulators.initialize()
    mapper = _bind_tables(problem, plan, tables_gmem, scratch.tables, region.first_row)
    block.sync_block()
    if scratch.bin_lookup is not None:
        mapper = _tabulate_mapper(mapper, plan, columns_gmem[0].dtype, scratch.bin_lookup)

    def map_element(element: Element, use_fast_path: bool) -> tuple[Array, Array | None]:
        """Returns the element's accumulator in this block's slice, and its weight."""
        bin_index, weight = mapper.map_tiles(element.values, use_fast_path)
        if plan.slice_count > 1:
            offset = (bin_index - first_bin).astype(np.uint32)
            return lax.min(offset, np.uint32(plan.accumulator_count)).astype(np.int32), weight
        if plan.group_size == 1:
            return bin_index, weight
        accumulator_index = element.group_row * plan.row_stride + bin_index
        # A pending run is dropped only if its index is `accumulator_count`, so the discard bin of
        # each row must map to that index.
        if accumulators.combines_runs:
            accumulator_index = lax.select(
                bin_index < problem.bin_count, accumulator_index, np.int32(plan.accumulator_count)
            )
        return accumulator_index, weight

    def visit_samples(visit_accumulator: Callable[[Array], None]) -> None:
        assert plan.hot_bins is not None
        stride = region.size // plan.hot_bins.sample_count | 1  # odd, to sample every channel

        def visit_position(position: Array) -> None:
            (element,) = region.load_elements(position, 1)
            visit_accumulator(map_element(element, mapper.has_fast_path is True)[0])

        first = thread.get_thread_index().astype(problem.index_dtype)
        sample_count = (region.size - 1) // stride + 1
        thread.for_range(
            first, sample_count, plan.thread_count, lambda i: visit_position(i * stride)
        )

    def add_elements(
        elements: Sequence[Element], use_fast_path: bool, run: PendingRun | None
    ) -> PendingRun | None:
        # Mapping first lets the table reads overlap: none may move across an atomic.
        for update in [map_element(element, use_fast_path) for element in elements]:
            run = accumulators.add(run, *update)
        return run

    if plan.hot_bins:
        accumulators.select_hot_accumulators(visit_samples)
    run = accumulators.create_pending_run()
    accumulators.flush_run(_fold_chunk(plan, region, chunk_index, mapper, add_elements, run))
    block.sync_block()
    if plan.hot_bins:
        accumulators.flush_hot_accumulators()
    if not plan.has_global_accumulators:
        if plan.hot_bins:
            block.sync_block()
        _write_partial_result(problem, plan, region, first_bin, accumulators)


def _unravel_block_index(dtype: np.dtype, sizes: Sequence[int]) -> list[Array]:
    """Returns the block's index along each of `sizes`, of which the first varies fastest."""
    remainder, indices = thread.get_block_index(), []
    for size in sizes:
        remainder, index = thread.divide_index(remainder, size)
        indices.append(index.astype(dtype))
    return indices


def _bind_tables(
    problem: HistogramProblem,
    plan: LaunchPlan,
    tables_gmem: Sequence[jax.Ref],
    tables_smem: Sequence[jax.Ref],
    row: Array,
) -> TileMapper:
    """Copies the tables of `row` to `tables_smem`, if any. A `sync_block` must follow."""

    def create_view(table_index: int) -> TableView:
        shape = problem.tables[table_index].shape
        start = lax.full_like(row, 0) + problem.compute_offset(shape, problem.batch_axes, row)

        def load_global(index: Array) -> Array:
            return memory.load(tables_gmem[table_index], start + index.astype(start.dtype))

        def read_entry(index: int) -> Array:
            return load_global(np.int32(index % shape[-1]))  # type: ignore[arg-type]

        if not tables_smem:
            # Without the barrier, LLVM widens the mapper's index arithmetic to 64 bits.
            return TableView(
                read_entry,
                lambda i: load_global(lax.optimization_barrier(i)),
                is_in_global_memory=True,
            )
        table_smem = tables_smem[table_index]
        thread.for_range_in_block(
            plan.thread_count,
            table_smem.size,
            lambda i: memory.store(table_smem, i, load_global(i)),
        )
        return TableView(read_entry, functools.partial(memory.load, table_smem))

    return problem.bind_tables([create_view(i) for i in range(len(tables_gmem))])


def _tabulate_mapper(
    mapper: TileMapper, plan: LaunchPlan, dtype: np.dtype, lookup_smem: jax.Ref
) -> TileMapper:
    """Maps every bit pattern of `dtype` once, and returns a mapper that looks the result up."""
    bits_dtype = np.dtype(f"u{dtype.itemsize}")
    convert = lax.convert_element_type if dtype.kind in "iub" else lax.bitcast_convert_type

    def tabulate_pattern(pattern: Array) -> None:
        value = convert(pattern.astype(bits_dtype), dtype)
        memory.store(
            lookup_smem, pattern, mapper.map_tiles([value], mapper.has_fast_path is True)[0]
        )

    def look_up_bin(values: Sequence[Array], use_fast_path: bool) -> tuple[Array, None]:
        pattern = convert(values[0], bits_dtype).astype(np.int32)
        return memory.load(lookup_smem, pattern).astype(np.int32), None

    thread.for_range_in_block(plan.thread_count, lookup_smem.size, tabulate_pattern)
    block.sync_block()
    return TileMapper(True, look_up_bin)


def _fold_chunk[Carry](
    plan: LaunchPlan,
    region: Region,
    chunk_index: Array,
    mapper: TileMapper,
    add_elements: Callable[[Sequence[Element], bool, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Calls `add_elements` on this thread's share of the chunk. Chunks interleave, tile by tile."""
    thread_index = thread.get_thread_index().astype(chunk_index.dtype)
    thread_count, vector_count = plan.thread_count, region.vector_count

    def fold_vectors(use_fast_path: bool) -> Carry:
        def add_vectors(count: int, first: Array, carry: Carry) -> Carry:
            # All loads are in flight before the first use.
            for elements in [region.load_vector(first + i * thread_count) for i in range(count)]:
                carry = add_elements(elements, use_fast_path, carry)
            return carry

        def fold_tiles(count: int, start: Array | int, stop: Array, carry: Carry) -> Carry:
            first = start + chunk_index * (count * thread_count) + thread_index
            step = plan.chunk_count * count * thread_count
            return thread.fold_range(
                first, stop, step, functools.partial(add_vectors, count), carry
            )

        # The main loop reads full tiles without masks. The second reads one vector per iteration.
        if plan.vectors_per_thread == 1 or not use_fast_path:
            return fold_tiles(1, 0, vector_count, carry)
        full_count = vector_count & -(plan.vectors_per_thread * thread_count)
        after_full = fold_tiles(plan.vectors_per_thread, 0, full_count, carry)
        return fold_tiles(1, full_count, vector_count, after_full)

    carry = branch_on_fast_path(mapper.has_fast_path, fold_vectors)
    if region.is_aligned:
        return carry

    def add_unaligned_element(index: Array, carry: Carry) -> Carry:
        position = lax.select(index < region.head_size, index, index + vectorized_size)
        return add_elements(region.load_elements(position, 1), mapper.has_fast_path is True, carry)

    vectorized_size = vector_count * plan.vector_size
    first, step = chunk_index * thread_count + thread_index, plan.chunk_count * thread_count
    return thread.fold_range(
        first, region.size - vectorized_size, step, add_unaligned_element, carry
    )


def _write_partial_result(
    problem: HistogramProblem,
    plan: LaunchPlan,
    region: Region,
    first_bin: Array,
    accumulators: Accumulators,
) -> None:
    """Writes the bins of this slice, except for rows that the previous group also counted."""
    bin_count, output_start = problem.bin_count, accumulators.output_start

    def write_bin(index: Array) -> None:
        accumulator_index = index
        if plan.group_size > 1:
            accumulator_index += thread.divide_index(index, bin_count)[0] * (
                plan.row_stride - bin_count
            )
        output_index = output_start + index.astype(output_start.dtype)
        memory.store(
            accumulators.output_gmem, output_index, accumulators.load_accumulator(accumulator_index)
        )

    start = region.overlap_row_count.astype(np.int32) * bin_count + thread.get_thread_index()
    stop = lax.min(plan.group_size * bin_count - first_bin, np.int32(plan.accumulator_count))
    thread.for_range(start, stop, plan.thread_count, write_bin)
