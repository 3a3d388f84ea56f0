"""Addresses and loads the elements of one block's region. See `mosaic_plan` for the terms."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from pallas_kernels.histogram.mosaic_plan import LaunchPlan
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn
from pallas_kernels.mosaic import memory
from pallas_kernels.mosaic.thread import divide_index


class Element(NamedTuple):
    values: list[Array]  # one per column
    group_row: Array  # the int32 index of its row in the region


class Region:
    """A position is an element's index among those of the region, in memory order.

    Vector loads read the `vector_count` aligned vectors that start at position `head_size`.
    """

    def __init__(
        self,
        problem: HistogramProblem,
        plan: LaunchPlan,
        columns_gmem: Sequence[jax.Ref],
        outer_index: Array,
        group_index: Array,
    ) -> None:
        self.problem, self.plan, self.columns_gmem = problem, plan, columns_gmem
        layout, vector_size, to_index = plan.layout, plan.vector_size, problem.index_dtype.type
        # The last group overlaps its predecessor, so that every region has the same size.
        first_channel = lax.min(
            group_index * plan.group_size, to_index(layout.channel_count - plan.group_size)
        )
        self.overlap_row_count = group_index * plan.group_size - first_channel
        self.first_row = outer_index * layout.channel_count + first_channel
        self.start = outer_index * (layout.segment_count * layout.segment_stride)
        self.start += first_channel * layout.run_length
        self.segment_size = plan.group_size * layout.run_length
        self.size = layout.segment_count * self.segment_size
        # If this is false, the plan has made the region contiguous.
        self.is_aligned = math.gcd(layout.segment_stride, self.segment_size) % vector_size == 0
        self.head_size = lax.full_like(self.start, 0)
        if not self.is_aligned:
            self.head_size = lax.min(-self.start & vector_size - 1, to_index(self.size))
        self.vector_count = divide_index(self.size - self.head_size, vector_size)[0]

    def load_vector(self, vector_index: Array) -> list[Element]:
        vector_size = self.plan.vector_size
        return self.load_elements(self.head_size + vector_index * vector_size, vector_size)

    def load_elements(self, position: Array, count: int) -> list[Element]:
        """Returns `count` elements from `position`, which is an aligned vector if `count > 1`."""
        problem, layout = self.problem, self.plan.layout
        segment, offset = self._split_position(position)
        address = self.start + position + segment * (layout.segment_stride - self.segment_size)
        # The elements of a run that lie in one aligned vector share the division by `run_length`.
        run_size = math.gcd(layout.run_length, count) if self.is_aligned else 1
        coordinates = []
        for i in range(0, count, run_size):
            run_segment, run_offset = (
                (segment, offset + i) if self.is_aligned else self._split_position(position + i)
            )
            group_row = lax.full_like(position, 0)
            if self.plan.group_size > 1:
                group_row, run_offset = divide_index(run_offset, layout.run_length)
            coordinates += [(group_row, run_segment, run_offset, j) for j in range(run_size)]

        def load_scalar(column_gmem: jax.Ref, column: InputColumn, i: int) -> Array:
            shape, column_index = column.array.shape, column.column_index
            group_row, segment, run_offset, j = coordinates[i]
            row_position = segment * layout.run_length + run_offset + j
            start = problem.compute_offset(shape, problem.batch_axes, self.first_row + group_row)
            start += problem.compute_offset(shape, problem.reduction_axes, row_position)
            return memory.load(column_gmem, start + column_index)

        vectors = [
            memory.load_vector(ref, address, count)
            if problem.is_contiguous(column)
            else [load_scalar(ref, column, i) for i in range(count)]
            for ref, column in zip(self.columns_gmem, problem.columns, strict=True)
        ]
        return [
            Element([vector[i] for vector in vectors], coordinates[i][0].astype(np.int32))
            for i in range(count)
        ]

    def _split_position(self, position: Array) -> tuple[Array, Array]:
        """Returns the segment of `position`, and its offset in that segment."""
        if self.plan.layout.segment_count == 1:
            return lax.full_like(position, 0), position
        return divide_index(position, self.segment_size)
