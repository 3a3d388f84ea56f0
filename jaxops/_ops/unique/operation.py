"""The operation that finds distinct slices by sorting them and encoding the runs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.compaction.operation import Compaction, CompactionOperands, gather_values
from jaxops._algorithms.compaction.predicates import IsNonzero, IsRunStart, Predicate
from jaxops._algorithms.sort import columns
from jaxops._core.dispatch import ImplementationRequest
from jaxops._core.operation import LoweringContext, Operation, OutputTypes
from jaxops._numerics.indexing import scatter_permutation
from jaxops._ops.unique.words import compute_words, decode_keys


class UniqueOperands(NamedTuple):
    x: Array  # [..., slice_size, length]
    mask: Array | None  # [..., length]


class UniqueOutputs(NamedTuple):
    # [..., size], with arbitrary padding. None unless the keys determine the values: those of
    # floats lack the sign of a zero, and a gather from `x` has a gradient.
    values: Array | None
    indices: Array  # [..., size]
    inverse: Array  # [..., length]
    counts: Array  # [..., size]
    unique_count: Array  # [...]


@dataclasses.dataclass(frozen=True)
class UniqueBySorting(Operation[UniqueOperands, UniqueOutputs]):
    size: int
    upper_range: int | None
    index_dtype: np.dtype
    request: ImplementationRequest

    output_class = UniqueOutputs
    is_piecewise_constant = True

    def get_output_types(self, operands: UniqueOperands) -> OutputTypes:
        x, per_value = operands.x, jax.ShapeDtypeStruct((self.size,), self.index_dtype)
        types = {
            "values": jax.ShapeDtypeStruct((self.size,), x.dtype),
            "indices": per_value,
            "inverse": jax.ShapeDtypeStruct(x.shape[-1:], self.index_dtype),
            "counts": per_value,
            "unique_count": jax.ShapeDtypeStruct((), self.index_dtype),
        }
        if x.shape[-2] != 1 or jnp.issubdtype(x.dtype, jnp.inexact):
            del types["values"]
        return types

    def compute_outputs(self, context: LoweringContext, operands: UniqueOperands) -> UniqueOutputs:
        types, length = self.get_output_types(operands), operands.x.shape[-1]
        batch_shape = context.axes.get_shape(operands)
        if 0 in (*batch_shape, length):
            empty = {
                name: jnp.full(batch_shape + x.shape, -(name == "indices"), x.dtype)
                for name, x in types.items()
            }
            return UniqueOutputs._make(map(empty.get, UniqueOutputs._fields))
        words, is_kept = compute_words(*operands, self.upper_range)
        order, words = columns.sort_columns(words, context.target)

        predicate: Predicate = IsRunStart()
        values = words[..., -1, :] if "values" in types else None
        if words.shape[-2] == 1:
            run_keys, values = words[..., 0, :], None
        else:
            predicate, run_keys = IsNonzero(), columns.find_run_starts(words)
        fill_value = jnp.zeros(batch_shape, (run_keys if values is None else values).dtype)
        requested_outputs = {*context.requested_outputs, "flag_count"} - {"unique_count"}
        runs = Compaction(predicate, self.size, -1, self.index_dtype, self.request).compute_outputs(
            context._replace(requested_outputs=tuple(sorted(requested_outputs))),
            CompactionOperands(run_keys, None, fill_value, values),
        )

        # The columns that are not kept form the last run.
        unique_count = runs.flag_count if is_kept is None else runs.flag_count - ~is_kept.all(-1)
        is_value = is_kept is None or jnp.arange(self.size) < unique_count[..., None]
        indices = inverse = counts = values = None
        if "values" in requested_outputs:
            values = decode_keys(runs.values, operands.x.dtype, self.upper_range)
        if "indices" in requested_outputs:
            indices = gather_values(order, jnp.where(is_value, runs.indices, -1), jnp.int32(-1))
            indices = indices.astype(self.index_dtype)
        if "inverse" in requested_outputs:
            inverse = context.axes.map_rows(
                lambda row: scatter_permutation(*row), (runs.inverse, order)
            )
            inverse = inverse if is_kept is None else jnp.where(is_kept, inverse, -1)
        if "counts" in requested_outputs:
            counts = jnp.where(is_value, runs.counts, 0)
        return UniqueOutputs._make((values, indices, inverse, counts, unique_count))
