"""The operation that finds distinct slices by sorting them and encoding the runs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.compaction import operation as compaction
from jaxops._algorithms.compaction.operation import CompactionOperands, CompactionOutputs
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._algorithms.sort import columns
from jaxops._core.dispatch import ImplementationRequest
from jaxops._core.operation import LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics.indexing import gather_values, scatter_permutation
from jaxops._ops.unique.words import compute_words, decode_keys


class UniqueOperands(NamedTuple):
    x: Array  # [..., slice_size, length]
    mask: Array | None  # [..., length]


@dataclasses.dataclass(frozen=True)
class UniqueBySorting(Operation[UniqueOperands, CompactionOutputs]):
    """It has no `values` unless the keys determine them: those of floats lack the sign of 0."""

    size: int
    upper_range: int | None
    index_dtype: np.dtype
    request: ImplementationRequest

    is_piecewise_constant = True

    def get_output_types(self, operands: UniqueOperands) -> tuple[Any, ...]:
        x = operands.x
        types = compaction.get_compaction_types(self.size, x, x.dtype, self.index_dtype)
        has_values = x.shape[-2] == 1 and not jnp.issubdtype(x.dtype, jnp.inexact)
        return types if has_values else types._replace(values=None)

    def compute_outputs(
        self, context: LoweringContext, operands: UniqueOperands
    ) -> CompactionOutputs:
        types, batch_shape = context.output_types, context.batch_shape
        if 0 in (*batch_shape, operands.x.shape[-1]):
            zeros = context.unflatten_rows({})
            return zeros._replace(indices=jax.tree.map(jnp.invert, zeros.indices))
        words, is_kept = compute_words(*operands, self.upper_range)
        order, words = columns.sort_columns(self.request.op, words, context.target)

        predicate = Predicate.IS_RUN_START
        values = words[..., -1, :] if types.values is not None else None
        if words.shape[-2] == 1:
            run_keys, values = words[..., 0, :], None
        else:
            predicate, run_keys = Predicate.IS_NONZERO, columns.find_run_starts(words)
        fill_value = jnp.zeros(batch_shape, (run_keys if values is None else values).dtype)
        runs = apply_operation(
            compaction.Compaction(predicate, self.size, -1, self.index_dtype, self.request),
            CompactionOperands(run_keys, None, fill_value, values),
            context.axes,
            target=context.target,
            unused_outputs=[
                name for name, x in types._asdict().items() if x is None and name != "flag_count"
            ],
        )

        # The columns that are not kept form the last run.
        unique_count = runs.flag_count if is_kept is None else runs.flag_count - ~is_kept.all(-1)
        is_value = is_kept is None or jnp.arange(self.size) < unique_count[..., None]
        indices = inverse = counts = values = None
        if types.values is not None:
            values = decode_keys(runs.values, operands.x.dtype, self.upper_range)
        if types.indices is not None:
            indices = gather_values(order, jnp.where(is_value, runs.indices, -1), jnp.int32(-1))
            indices = indices.astype(self.index_dtype)
        if types.inverse is not None:
            inverse = context.axes.map_rows(
                lambda row: scatter_permutation(*row), (runs.inverse, order)
            )
            inverse = inverse if is_kept is None else jnp.where(is_kept, inverse, -1)
        if types.counts is not None:
            counts = jnp.where(is_value, runs.counts, 0)
        return CompactionOutputs._make((values, indices, counts, inverse, unique_count))
