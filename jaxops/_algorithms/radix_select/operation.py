"""Selects the elements next to each quantile, by an algorithm chosen once sharding is known."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxops._algorithms.radix_select import ties
from jaxops._algorithms.radix_select.passes import select_by_radix
from jaxops._algorithms.radix_select.problem import Selected, SelectionOperands, SelectionSpec
from jaxops._algorithms.radix_select.sorting import select_by_sorting
from jaxops._core.operation import (
    AxisName,
    AxisSpec,
    CollectiveOperation,
    LoweringContext,
    OutputTypes,
)
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles.position import get_rank_count
from pallas_kernels.sizes import is_static

# Input is sorted if its row length or its element count is below these.
# Measured on two x86-64 cores, for float32 medians.
_CPU_MIN_ROW_LENGTH, _CPU_MIN_ELEMENTS = 2048, 4096
# Reasoned: XLA sorts a shorter row in one block's shared memory, and a smaller input in fewer
# launches than three passes take.
_ACCELERATOR_MIN_ROW_LENGTH, _ACCELERATOR_MIN_ELEMENTS = 4096, 1 << 18
_MIN_ELEMENTS_PER_RANK = 64


@dataclasses.dataclass(frozen=True)
class _SelectNeighbours(CollectiveOperation[SelectionOperands, Selected]):
    spec: SelectionSpec

    output_class = Selected

    def get_output_types(self, operands: SelectionOperands) -> OutputTypes:
        rank_count = get_rank_count(self.spec.method, operands.q)
        return {
            "values": jax.ShapeDtypeStruct((rank_count,), operands.x.dtype),
            "element_count": jax.ShapeDtypeStruct((), self.spec.count_dtype),
        }

    def compute_outputs(self, context: LoweringContext, operands: SelectionOperands) -> Selected:
        request = self.spec.request
        is_kernel_required = request.is_keyword and request.name not in ("auto", "xla")
        # XLA's partitioner would gather the rows to sort them.
        can_sort = context.target.is_unpartitioned and not is_kernel_required
        sort = functools.partial(select_by_sorting, self.spec, context.axes, operands)
        count = functools.partial(self.compute_across_shards, context, operands, None)
        should_sort = can_sort and is_sorting_faster(self.spec, context, operands)
        if isinstance(should_sort, bool):
            return sort() if should_sort else count()
        # The condition is a constant once the shapes are known, so XLA compiles only one branch.
        return lax.cond(should_sort, sort, count)

    def compute_across_shards(
        self, context: LoweringContext, operands: SelectionOperands, axis_name: AxisName
    ) -> Selected:
        return select_by_radix(self.spec, context.axes, operands, axis_name, context.target)


def is_sorting_faster(
    spec: SelectionSpec, context: LoweringContext, operands: SelectionOperands
) -> bool | Array:
    """An array if the answer depends on a symbolic dimension."""
    shape = context.axes.get_shape(operands)
    row_length = math.prod(shape[axis] for axis in context.axes.reduction_axes)
    if jax.core.max_dim(row_length, 1) != row_length:  # the rows may be empty
        return False
    min_row_length, min_elements = (
        (_CPU_MIN_ROW_LENGTH, _CPU_MIN_ELEMENTS)
        if context.target.platform == "cpu"
        else (_ACCELERATOR_MIN_ROW_LENGTH, _ACCELERATOR_MIN_ELEMENTS)
    )
    shortfalls = [
        min_row_length - row_length,
        _MIN_ELEMENTS_PER_RANK * get_rank_count(spec.method, operands.q) - row_length,
        min_elements - math.prod(shape),
    ]
    if any(x > 0 for x in shortfalls if is_static(x)):
        return True
    return not is_static(*shortfalls) and jnp.stack([jnp.asarray(x) > 0 for x in shortfalls]).any()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def select_neighbours(
    spec: SelectionSpec, options: CountOptions, operands: SelectionOperands
) -> Selected:
    axes = AxisSpec(operands.x.ndim, options.reduction_axes)
    if options.axis_name is not None:
        return select_by_radix(spec, axes, operands, options.axis_name)
    return apply_operation(_SelectNeighbours(spec), operands, axes)


@functools.partial(select_neighbours.defjvp, symbolic_zeros=True)
def _compute_selection_jvp(
    spec: SelectionSpec,
    options: CountOptions,
    primals: tuple[SelectionOperands],
    tangents: tuple[SelectionOperands],
) -> tuple[Selected, Selected]:
    (x, mask, _), selected = primals[0], select_neighbours(spec, options, *primals)
    tangent = Selected(*(zero_from_primal(y, symbolic_zeros=True) for y in selected))
    if floats.is_float(x.dtype) and not isinstance(tangents[0].x, SymbolicZero):
        means = ties.average_over_ties(options, x, mask, selected.values, tangents[0].x)
        tangent = tangent._replace(values=means)
    return selected, tangent
