"""Finds the elements at given ranks, by an algorithm chosen once sharding is known."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxops._algorithms.radix_select.passes import select_by_radix
from jaxops._algorithms.radix_select.problem import RankedElements, RankOperands, RankSpec
from jaxops._algorithms.radix_select.sorting import select_by_sorting
from jaxops._algorithms.radix_select.ties import TiedArrays, average_over_ties
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisName, AxisSpec, CollectiveOperation, LoweringContext, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static

# Input is sorted if its row length or its element count is below these.
# Measured on two x86-64 cores, for float32 medians.
_CPU_MIN_ROW_LENGTH, _CPU_MIN_ELEMENTS = 2048, 4096
# Reasoned: XLA sorts a shorter row in one block's shared memory, and a smaller input in fewer
# launches than three passes take.
_ACCELERATOR_MIN_ROW_LENGTH, _ACCELERATOR_MIN_ELEMENTS = 4096, 1 << 18
_MIN_ELEMENTS_PER_RANK = 64


@dataclasses.dataclass(frozen=True)
class _SelectRanks(CollectiveOperation[RankOperands, RankedElements]):
    spec: RankSpec

    def get_output_types(self, operands: RankOperands) -> tuple[Any, ...]:
        rank_count = self.spec.rank_mapper.get_rank_count(operands.parameters)
        values: Any = jax.ShapeDtypeStruct((rank_count,), operands.x.dtype)
        return RankedElements(values, values.update(shape=(), dtype=self.spec.count_dtype))

    def compute_outputs(self, context: LoweringContext, operands: RankOperands) -> RankedElements:
        request, (target, axes, *_) = self.spec.request, context
        is_kernel_required = request.is_keyword and request.name not in ("auto", "xla")
        # XLA's partitioner would gather the rows to sort them.
        can_sort = target.is_unpartitioned and not is_kernel_required
        should_sort = can_sort and _is_sorting_faster(self.spec, context, operands)
        sort = functools.partial(select_by_sorting, self.spec, axes, operands)
        count = functools.partial(select_by_radix, self.spec, axes, operands, None, target)
        return dispatch.run_first_applicable(
            request.op,
            f"selects from rows of {axes.get_row_length(operands)}",
            Algorithm("xla/sort", sort, should_sort is True),
            Algorithm("radix-select", count, should_sort is False),
            # The condition is a constant once the shapes are known, so XLA compiles one branch.
            Algorithm("sort-or-radix-select", lambda: lax.cond(should_sort, sort, count)),
        )

    def compute_across_shards(
        self, axes: AxisSpec, operands: RankOperands, axis_name: AxisName, target: Target | None
    ) -> RankedElements:
        dispatch.log_algorithm(self.spec.request.op, "radix-select", "selects across shards")
        return select_by_radix(self.spec, axes, operands, axis_name, target)


def _is_sorting_faster(
    spec: RankSpec, context: LoweringContext, operands: RankOperands
) -> bool | Array:
    """An array if the answer depends on a symbolic dimension."""
    shape, row_length = context.axes.get_shape(operands), context.axes.get_row_length(operands)
    if jax.core.max_dim(row_length, 1) != row_length:  # the rows may be empty
        return False
    min_row_length, min_elements = (
        (_CPU_MIN_ROW_LENGTH, _CPU_MIN_ELEMENTS)
        if context.target.platform == "cpu"
        else (_ACCELERATOR_MIN_ROW_LENGTH, _ACCELERATOR_MIN_ELEMENTS)
    )
    shortfalls = [
        min_row_length - row_length,
        _MIN_ELEMENTS_PER_RANK * spec.rank_mapper.get_rank_count(operands.parameters) - row_length,
        min_elements - math.prod(shape),
    ]
    if any(x > 0 for x in shortfalls if is_static(x)):
        return True
    return not is_static(*shortfalls) and jnp.stack([jnp.asarray(x) > 0 for x in shortfalls]).any()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def select_ranks(
    spec: RankSpec, axes: AxisSpec, axis_name: AxisName, operands: RankOperands
) -> RankedElements:
    # A derivative rule calls this outside the context in which its operands were made.
    with jax.enable_x64(jax.enable_x64.value or spec.count_dtype.itemsize == 8):
        return apply_operation(_SelectRanks(spec), operands, axes, axis_name=axis_name)


@functools.partial(select_ranks.defjvp, symbolic_zeros=True)
def _compute_selection_jvp(
    spec: RankSpec,
    axes: AxisSpec,
    axis_name: AxisName,
    primals: tuple[RankOperands],
    tangents: tuple[RankOperands],
) -> tuple[RankedElements, RankedElements]:
    (x, mask, *_), selected = primals[0], select_ranks(spec, axes, axis_name, *primals)
    tangent = RankedElements(*(zero_from_primal(y, symbolic_zeros=True) for y in selected))
    if floats.is_float(x.dtype) and not isinstance(tangents[0].x, SymbolicZero):
        parts = [TiedArrays(x, mask, tangents[0].x)]
        means = average_over_ties(spec.request, (axes,), axis_name, parts, selected.values)
        tangent = tangent._replace(values=means)
    return selected, tangent
