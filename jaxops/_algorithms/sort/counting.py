"""The counting-sort operation: a stable sort of ids, with an optional capacity per group."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.sort import counting_xla, cpu
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, LoweringContext, Operation
from pallas_kernels.counting_sort import KERNELS
from pallas_kernels.counting_sort.problem import CountingSortProblem


class CountingSortOperands(NamedTuple):
    ids: Array  # [..., length]
    capacity: Array | None  # [..., group_count or 1]


class CountingSortOutputs(NamedTuple):
    order: Array
    inverse: Array
    sizes: Array
    rank: Array


@dataclasses.dataclass(frozen=True)
class CountingSort(Operation[CountingSortOperands, CountingSortOutputs]):
    group_count: int
    index_dtype: np.dtype
    request: dispatch.ImplementationRequest

    def get_output_types(self, operands: CountingSortOperands) -> tuple[Any, ...]:
        per_id: Any = jax.ShapeDtypeStruct(operands.ids.shape, self.index_dtype)
        return CountingSortOutputs(per_id, per_id, per_id.update(shape=(self.group_count,)), per_id)

    def compute_outputs(
        self, context: LoweringContext, operands: CountingSortOperands
    ) -> CountingSortOutputs:
        (ids, capacity), target = operands, context.target
        problem = CountingSortProblem(
            context.flatten_rows(ids),
            None if capacity is None else context.flatten_rows(capacity, allows_one_row=True),
            self.group_count,
            context.get_row_output_types(),
        )
        kernel = dispatch.select_kernel(
            KERNELS, problem, target, self.request, context.unflatten_rows
        )
        compute = functools.partial(self._compute_with_xla, context.axes, *operands)
        return dispatch.run_first_applicable(
            self.request.op,
            f"sorts {problem.row_count} rows of {ids.shape[-1]} into {self.group_count} groups",
            Algorithm("xla/empty", lambda: context.unflatten_rows({}), ids.size == 0),
            kernel._replace(is_applicable=kernel.is_applicable and self.group_count != 0),
            Algorithm(
                "xla/cpu-counting-sort", lambda: compute(True), target.uses_cpu_implementation
            ),
            Algorithm("xla/sort", lambda: compute(False)),
        )

    def _compute_with_xla(
        self, axes: AxisSpec, ids: Array, capacity: Array | None, uses_loop: bool
    ) -> CountingSortOutputs:
        if capacity is not None:
            capacity = jnp.broadcast_to(capacity, (*capacity.shape[:-1], self.group_count))
        # Ids that are out of range form one more group, after the others.
        keys, order = IdentityMapper(self.group_count).clamp_ids(ids), None
        if uses_loop:
            ranks, sizes = cpu.rank_keys(keys, self.group_count + 1)
        else:
            ranks, sizes, order = axes.map_rows(
                lambda x: counting_xla.rank_keys(x, self.group_count + 1), keys
            )
        rows = keys, ranks, sizes, capacity
        outputs = list(axes.map_rows(lambda row: counting_xla.assign_destinations(*row), rows))
        if order is not None and capacity is None:
            outputs[0] = order  # the sort's own, which saves a scatter
        return CountingSortOutputs(*(x.astype(self.index_dtype) for x in outputs))
