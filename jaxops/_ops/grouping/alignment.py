"""The jitted implementation of `align_groups`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.row_programs import Executor, Piece, TableView, apply_program
from jaxops._algorithms.sort.counting import CountingSortOutputs
from jaxops._core import dispatch, invalid_values, sharding, tracing


def get_max_block_count(element_count: int, group_count: int, block_size: int) -> int:
    """Each group that is not empty has at most `block_size - 1` elements of padding."""
    padding = jax.core.min_dim(element_count, group_count) * (block_size - 1)
    return (element_count + padding) // block_size


class AlignmentSpec(NamedTuple):
    block_size: int
    error_message: str | None  # set if the groups are traced, and so not validated
    request: dispatch.ImplementationRequest


@tracing.jit_implementation(0)
def align_to_blocks(spec: AlignmentSpec, groups: CountingSortOutputs) -> tuple[Array, ...]:
    """Returns the fields of `AlignedGroups`."""
    dtype = tracing.get_default_int()
    tables = jax.tree.map(lambda x: sharding.replicate_axes(x).astype(dtype).ravel(), groups)
    if spec.error_message is not None:
        invalid_values.report_invalid((tables.sizes < 0).any(), spec.error_message)
    counts = tables.order.size, tables.sizes.size
    # A program reads no empty table. This entry reaches no output.
    tables = jax.tree.map(lambda x: jnp.zeros(1, dtype) if x.size == 0 else x, tables)
    program_spec = (spec.block_size, *counts)
    order, inverse, *others = apply_program(_align_row, program_spec, tables, spec.request)
    return order, sharding.reshape_like(inverse, groups.inverse), *others


def _align_row(spec: tuple[int, int, int], executor: Executor, tables: Any) -> list[list[Piece]]:
    (block_size, element_count, group_count), (order, inverse, sizes, rank) = spec, tables
    block_count = get_max_block_count(element_count, group_count, block_size)

    def get_previous_size(group: Array) -> Array:
        return jnp.where(group > 0, sizes.take(jnp.maximum(group - 1, 0)), 0)

    def round_up_previous_size(group: Array) -> Array:
        size = get_previous_size(group) + (block_size - 1)
        return size - lax.rem(size, size.dtype.type(block_size))

    starts = executor.scan_terms(group_count + 1, get_previous_size)
    offsets = executor.scan_terms(group_count + 1, round_up_previous_size)
    dtype = starts.read_entry(0).dtype
    is_invalid = (
        executor.sum_terms(
            group_count + 1, lambda group: (get_previous_size(group) < 0).astype(np.int32)
        )
        > 0
    )

    def find_group(boundaries: TableView, index: Array) -> Array:
        """The last group that starts at or before `index`, which skips the empty ones."""
        return executor.search(lambda group: boundaries.take(group + 1) <= index, 0, group_count)

    def get_block_start(block: Array) -> Array:
        return block.astype(dtype) * block_size

    block_groups = executor.tabulate(
        jax.core.max_dim(block_count, 1), lambda block: find_group(offsets, get_block_start(block))
    )

    def get_source(block: Array, position: Array) -> Array:
        group = block_groups.take(block)
        source = starts.take(group) - offsets.take(group) + get_block_start(block) + position
        is_element = source < starts.take(jnp.minimum(group + 1, group_count))
        last_index = jax.core.max_dim(element_count - 1, 0)
        return jnp.where(is_element, order.take(jnp.clip(source, 0, last_index)), -1)

    def get_destination(index: Array) -> Array:
        offset = offsets.take(find_group(starts, inverse.take(index)))
        return jnp.where(rank.take(index) >= 0, offset + rank.take(index), -1)

    def get_block_group(block: Array) -> Array:
        group = block_groups.take(block)
        return jnp.where(group < group_count, group, -1).astype(dtype)

    def create_output(shape: tuple[int, ...], compute: Callable[..., Array]) -> list[Piece]:
        fill = invalid_values.get_fill_value(dtype)[()]
        return [Piece(shape, lambda *indices: jnp.where(is_invalid, fill, compute(*indices)))]

    return [
        create_output((block_count, block_size), get_source),
        create_output((element_count,), get_destination),
        create_output((group_count + 1,), offsets.take),
        create_output((block_count,), get_block_group),
    ]
