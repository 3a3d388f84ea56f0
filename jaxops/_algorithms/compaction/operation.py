"""The compaction operation: flags elements along the last axis, and lists the flagged ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import zero_from_primal

from jaxops._algorithms.compaction import cpu, xla
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._core import dispatch, sharding, tracing
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics.indexing import gather_values
from pallas_kernels.compaction import KERNELS
from pallas_kernels.compaction.problem import CompactionProblem


class CompactionOperands(NamedTuple):
    keys: Array  # [..., length]: the input of the predicate
    mask: Array | None  # [..., length]: a masked element is never flagged, and ends a run
    fill_value: Array  # [...]: the padding of `values`, in its dtype
    values: Array | None = None  # [..., length]: what is compacted; by default, `keys`


class CompactionOutputs(NamedTuple):
    values: Array  # [..., size]
    indices: Array  # [..., size]: of the flagged elements, padded with `fill_index`
    counts: Array  # [..., size]: the distance to the next flagged or masked element, padded with 0
    inverse: Array  # [..., length]: the number of flags up to each element, less 1; -1 if masked
    flag_count: Array  # [...]: it may exceed `size`


def get_compaction_types(size: int, keys: Array, dtype: np.dtype, index_dtype: np.dtype) -> Any:
    shapes = [(size,), (size,), keys.shape[-1:], ()]
    index_types = [jax.ShapeDtypeStruct(shape, index_dtype) for shape in shapes]
    return CompactionOutputs._make([jax.ShapeDtypeStruct((size,), dtype), *index_types])


@dataclasses.dataclass(frozen=True)
class Compaction(Operation[CompactionOperands, CompactionOutputs]):
    """With a mask, `counts` is defined only if the predicate `uses_previous`."""

    predicate: Predicate
    size: int
    fill_index: int  # -1, or the row length
    index_dtype: np.dtype
    request: dispatch.ImplementationRequest

    def get_output_types(self, operands: CompactionOperands) -> tuple[Any, ...]:
        return get_compaction_types(
            self.size, operands.keys, operands.fill_value.dtype, self.index_dtype
        )

    def compute_outputs(
        self, context: LoweringContext, operands: CompactionOperands
    ) -> CompactionOutputs:
        problem = CompactionProblem(
            context.flatten_rows(operands.keys),
            jax.tree.map(context.flatten_rows, operands.mask),
            jax.tree.map(context.flatten_rows, operands.values),
            context.flatten_rows(operands.fill_value, allows_one_row=True),
            self.predicate.compute_flags,
            self.predicate.uses_previous,
            self.size,
            self.fill_index,
            context.get_row_output_types(),
        )
        target = context.target
        compute = functools.partial(self._compute_with_xla, context, operands)
        is_empty = 0 in problem.keys.shape or not problem.output_types
        return dispatch.run_first_applicable(
            self.request.op,
            f"compacts {problem.row_count} rows of {problem.row_length}",
            Algorithm("xla/empty", lambda: compute(None), is_empty),
            dispatch.select_kernel(KERNELS, problem, target, self.request, context.unflatten_rows),
            Algorithm("xla/cpu-bitset", lambda: compute(cpu.locate_flags), target.is_single_cpu),
            Algorithm("xla/scatter", lambda: compute(xla.locate_flags)),
        )

    def _compute_with_xla(
        self,
        context: LoweringContext,
        operands: CompactionOperands,
        locate_flags: Callable[..., list[Array]] | None,
    ) -> CompactionOutputs:
        batch_shape, length = context.batch_shape, operands.keys.shape[-1]
        if locate_flags is None:
            types = self.get_output_types(operands)[1:]
            starts, *others = [jnp.zeros(batch_shape + x.shape, x.dtype) for x in types]
        else:
            flags = xla.compute_flags(self.predicate, operands.keys, operands.mask, context.target)
            starts, *others = locate_flags(
                context.axes, flags, operands.mask, self.size, self.index_dtype
            )
        values = operands.keys if operands.values is None else operands.values
        outputs = [
            gather_values(values, starts, operands.fill_value[..., None]),
            starts if self.fill_index == length else jnp.where(starts < length, starts, -1),
            *others,
        ]
        rank = context.axes.rank
        return CompactionOutputs(
            *(jnp.broadcast_to(x, batch_shape + x.shape[rank:]) for x in outputs)
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compact(operation: Compaction, operands: CompactionOperands) -> CompactionOutputs:
    return apply_operation(operation, operands, AxisSpec(operands.keys.ndim - 1))


@_compact.defjvp
@tracing.use_standard_promotion()
def _compute_compaction_jvp(
    operation: Compaction, primals: tuple[CompactionOperands], tangents: tuple[CompactionOperands]
) -> tuple[CompactionOutputs, CompactionOutputs]:
    """The tangent is a gather, which JAX can transpose."""
    outputs, (tangent,) = _compact(operation, *primals), tangents
    zeros = jax.tree.map(zero_from_primal, outputs)
    if not jnp.issubdtype(outputs.values.dtype, jnp.inexact):
        return outputs, zeros
    values = tangent.keys if tangent.values is None else tangent.values
    gathered = gather_values(
        values, outputs.indices, tangent.fill_value[..., None], is_tangent=True
    )
    return outputs, zeros._replace(values=gathered)


def compact_rows(
    request: dispatch.ImplementationRequest,
    predicate: Predicate,
    size: int,
    keys: Array,
    mask: Array | None = None,
    fill_value: Array | None = None,
    values: Array | None = None,
) -> CompactionOutputs:
    """Compacts along the last axis of `keys`. `mask` and `fill_value` broadcast.

    The indices of runs are padded with the row length, and others with -1.
    """
    keys = sharding.replicate_axes(keys, [keys.ndim - 1])
    if mask is not None:
        mask = sharding.replicate_axes(mask, [mask.ndim - 1])
        mask = sharding.broadcast_like(mask, jax.typeof(keys).update(dtype=mask.dtype))
    if values is not None:
        values = sharding.replicate_axes(values, [values.ndim - 1])
    dtype = (keys if values is None else values).dtype
    fill_value = jnp.zeros((), dtype) if fill_value is None else fill_value.astype(dtype)
    fill_value = jax.lax.broadcast_to_rank(fill_value, keys.ndim - 1)
    fill_index = keys.shape[-1] if predicate.uses_previous else -1
    operation = Compaction(predicate, size, fill_index, tracing.get_default_int(), request)
    return _compact(operation, CompactionOperands(keys, mask, fill_value, values))
