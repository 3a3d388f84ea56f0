"""The input of every histogram implementation: map each element to a bin, then reduce per bin."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
from jax import Array, lax

from pallas_kernels.sizes import select_index_dtype

# A maximum is the minimum of the bitwise complements.
type Reduction = Literal["sum", "min"]


class TableView(NamedTuple):
    """An implementation's access to one row's table. Only the bin mapper knows its format."""

    # Reads at a static index, which may be negative. The result broadcasts against a tile.
    read_entry: Callable[[int], Array]
    take: Callable[[Array], Array]  # gathers a tile of int32 indices
    is_gather_slow: bool = False  # one `take` costs as much as many comparisons
    is_in_global_memory: bool = False  # a `take` of distinct indices costs more than arithmetic
    # A view of the first entries. XLA then need not compute the others.
    truncate: Callable[[int], "TableView"] | None = None


class TileMapper(NamedTuple):
    """The bin mappers of a problem, bound to one row's tables."""

    # Whether `use_fast_path=True` is exact. A Python bool if that is known while tracing.
    has_fast_path: Array | bool
    # (a tile of each column, use_fast_path) -> (int32 bin indices, weights or None)
    map_tiles: Callable[[Sequence[Array], bool], tuple[Array, Array | None]]


class InputColumn(NamedTuple):
    """A per-element input: one column of `[*shape, column_count]`. Axes of size 1 broadcast."""

    array: Array
    column_index: int = 0


@dataclasses.dataclass(frozen=True)
class HistogramProblem:
    """Reduces over `reduction_axes` of `shape`. The other axes are rows of `bin_count` results.

    Bin index `bin_count` is the discard bin: its elements are dropped, whatever their weight.
    """

    shape: tuple[int, ...]
    reduction_axes: tuple[int, ...]
    columns: tuple[InputColumn, ...]
    tables: tuple[Array, ...]  # [*shape, entry_count], of size 1 along every reduction axis
    # Reads the tables' scalar parameters, so call it once per row, outside the loop over tiles.
    bind_tables: Callable[[Sequence[TableView]], TileMapper]
    expects_fast_path: bool  # which branch justifies more compile time
    bin_count: int
    is_weighted: bool
    dtype: np.dtype  # of the weights and the results; wide enough for any bin's sum
    reduction: Reduction = "sum"  # "min" takes int32 or int64 weights
    gather_depth: int = 1  # the longest chain of dependent table reads in the fast path

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.reduction_axes)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.batch_axes)

    @property
    def row_count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.reduction_axes)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (*(column.array for column in self.columns), *self.tables)

    @property
    def has_features(self) -> bool:
        """Whether the innermost axis is a batch axis along which the first column is constant."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        return any(a in self.batch_axes and self.arrays[0].shape[a] == 1 for a in axes[-1:])

    @property
    def identity(self) -> np.generic:
        """The result for an empty bin."""
        return self.dtype.type(0 if self.reduction == "sum" else np.iinfo(self.dtype).max)

    @property
    def partial_dtype(self) -> np.dtype:
        """Wide enough for the sums of one chunk of a row."""
        return self.dtype if self.is_weighted else np.dtype(np.int32)

    @property
    def index_dtype(self) -> np.dtype:
        """Wide enough to index any input, or the partial results."""
        partial_size = self.row_count * max(self.row_length, self.bin_count) + (1 << 28)
        return select_index_dtype(max(partial_size, *(array.size for array in self.arrays)))

    def reduce_partials(self, partials: Array) -> Array:
        """Reduces `[..., partial_count, bin_count]` over its second-to-last axis."""
        if self.reduction == "min":
            return partials.min(-2)
        if self.dtype != np.int32 or partials.shape[-2] == 1:
            return partials.sum(-2, self.dtype)
        # In int32, XLA launches a block per bin for this, which is six times slower on an H100.
        return partials.view(np.uint32).sum(-2, np.uint32).view(np.int32)

    def is_contiguous(self, column: InputColumn) -> bool:
        return column.array.shape == (*self.shape, 1)

    def collapse_axes(self) -> Self:
        """Merges adjacent axes that are reduced alike and broadcast alike in every array."""

        def classify_axis(axis: int) -> tuple[bool, ...]:
            return (axis in self.reduction_axes, *(x.shape[axis] == 1 for x in self.arrays))

        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        groups = [list(group) for _, group in itertools.groupby(axes, classify_axis)]

        def merge_sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(math.prod(shape[axis] for axis in group) for group in groups)

        return self._transform_arrays(
            lambda array: array.reshape(*merge_sizes(array.shape), array.shape[-1]),
            merge_sizes(self.shape),
            tuple(i for i, group in enumerate(groups) if group[0] in self.reduction_axes),
        )

    def move_batch_axes_first(self) -> Self:
        """Transposes the arrays so that each row's elements are contiguous."""
        order, rank = (*self.batch_axes, *self.reduction_axes), len(self.shape)
        return self._transform_arrays(
            lambda array: array.transpose(*order, rank),
            tuple(self.shape[axis] for axis in order),
            tuple(range(len(self.batch_axes), rank)),
        ).collapse_axes()

    def compute_offset(
        self, shape: tuple[int, ...], axes: Sequence[int], position: Array
    ) -> Array | int:
        """The flat offset, in an array of `shape`, of element number `position` along `axes`."""
        offset: Array | int = 0
        stride, to_index = 1, position.dtype.type
        for axis in reversed(axes):
            if shape[axis] != 1:
                index = position if stride == 1 else lax.div(position, to_index(stride))
                if axis != axes[0]:
                    index = lax.rem(index, to_index(self.shape[axis]))
                offset += index * math.prod(shape[axis + 1 :])
            stride *= self.shape[axis]
        return offset

    def _transform_arrays(
        self,
        transform: Callable[[Array], Array],
        shape: tuple[int, ...],
        reduction_axes: tuple[int, ...],
    ) -> Self:
        return dataclasses.replace(
            self,
            shape=shape,
            reduction_axes=reduction_axes,
            columns=tuple(InputColumn(transform(array), index) for array, index in self.columns),
            tables=tuple(map(transform, self.tables)),
        )


def branch_on_fast_path[T](has_fast_path: Array | bool, function: Callable[[bool], T]) -> T:
    """`function(has_fast_path)`, with a conditional only if `has_fast_path` is traced."""
    if isinstance(has_fast_path, bool):
        return function(has_fast_path)
    return lax.cond(has_fast_path, lambda: function(True), lambda: function(False))
