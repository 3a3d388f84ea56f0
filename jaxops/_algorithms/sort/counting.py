"""The counting-sort operation: a stable sort of ids, with an optional capacity per group."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.rows import RowLayout
from jaxops._algorithms.sort import counting_cpu, counting_xla
from jaxops._core import dispatch
from jaxops._core.operation import LoweringContext, Operation, OutputTypes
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

    output_class = CountingSortOutputs

    def get_output_types(self, operands: CountingSortOperands) -> OutputTypes:
        per_id = jax.ShapeDtypeStruct(operands.ids.shape[-1:], self.index_dtype)
        sizes = jax.ShapeDtypeStruct((self.group_count,), self.index_dtype)
        return {"order": per_id, "inverse": per_id, "sizes": sizes, "rank": per_id}

    def compute_outputs(
        self, context: LoweringContext, operands: CountingSortOperands
    ) -> CountingSortOutputs:
        rows = RowLayout(context, operands, self.get_output_types(operands))
        problem = CountingSortProblem(
            rows.flatten(operands.ids),
            jax.tree.map(rows.flatten_shared, operands.capacity),
            self.group_count,
            rows.output_types,
        )
        description = (
            f"sorts {problem.row_count} rows of {problem.row_length} into {self.group_count} groups"
        )
        with dispatch.use_implementation(
            KERNELS, problem, context.target, self.request, description
        ) as run_kernel:
            if run_kernel is None or not (problem.ids.size and self.group_count):
                return self._compute_with_xla(context, operands)
            return rows.unflatten(run_kernel(), CountingSortOutputs)

    def _compute_with_xla(
        self, context: LoweringContext, operands: CountingSortOperands
    ) -> CountingSortOutputs:
        axes, (ids, capacity) = context.axes, operands
        if capacity is not None:
            capacity = jnp.broadcast_to(capacity, (*capacity.shape[:-1], self.group_count))
        if ids.size == 0:
            batch_shape, types = axes.get_shape(operands), self.get_output_types(operands).values()
            return CountingSortOutputs(*(jnp.zeros(batch_shape + x.shape, x.dtype) for x in types))
        # Ids that are out of range form one more group, after the others.
        keys, order = IdentityMapper(self.group_count).clamp_ids(ids), None
        if context.target.uses_cpu_implementation:
            ranks, sizes = counting_cpu.rank_keys(keys, self.group_count + 1)
        else:
            ranks, sizes, order = axes.map_rows(
                lambda x: counting_xla.rank_keys(x, self.group_count + 1), keys
            )
        outputs = CountingSortOutputs(
            *axes.map_rows(
                lambda row: counting_xla.assign_destinations(*row), (keys, ranks, sizes, capacity)
            )
        )
        if order is not None and capacity is None:
            outputs = outputs._replace(order=order)  # the sort's own, which saves a scatter
        return CountingSortOutputs(*(x.astype(self.index_dtype) for x in outputs))
