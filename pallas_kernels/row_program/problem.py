"""A row program: a few dependent passes over small tables, which one kernel launch can run.

It is a function `program(executor, tables)` that returns a tuple of outputs. It describes each pass
by a function of an int32 index, made of the elementwise operations that a bin mapper may use. An
executor calls that function with a scalar in each thread, or with a vector of all indices.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from pallas_kernels.histogram.problem import TableView

type IndexFunction = Callable[[Array], Array]


class Piece(NamedTuple):
    """Consecutive elements of an output. `compute` gets one index per axis of `shape`."""

    shape: tuple[int, ...]
    compute: Callable[..., Array]


class Executor(abc.ABC):
    """Runs the passes of one row. Lengths are positive, and sums are of 32 or 64 bits."""

    @abc.abstractmethod
    def sum_terms(self, length: int, compute_term: IndexFunction) -> Array: ...

    @abc.abstractmethod
    def scan_terms(self, length: int, compute_term: IndexFunction) -> TableView:
        """The inclusive prefix sums."""

    @abc.abstractmethod
    def count_cumulatively(self, length: int, compute_bin: IndexFunction, size: int) -> TableView:
        """For each bin below `size`, how many of `length` indices map to it or to a lower one."""

    @abc.abstractmethod
    def tabulate(self, length: int, compute_entry: IndexFunction) -> TableView: ...

    @abc.abstractmethod
    def search(self, is_true: IndexFunction, start: Array | int, stop: Array | int) -> Array:
        """The first index from `start` that fails `is_true`, or `stop`. Later ones fail too."""


# The tables are a pytree of `TableView`s. Each output is a sequence of pieces.
type RowProgram = Callable[[Executor, Any], Sequence[Sequence[Piece]]]


@dataclasses.dataclass(frozen=True)
class RowProgramProblem:
    program: RowProgram
    tables: Any  # a pytree of `[row_count or 1, entry_count]`
    row_count: int
    output_types: Sequence[jax.ShapeDtypeStruct | None]  # of one row; None if it is not used
    # In order, the result of each pass. That of `sum_terms` has shape ().
    pass_types: Sequence[jax.ShapeDtypeStruct]
