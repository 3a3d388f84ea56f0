"""The jitted implementation of `isin` and `index_of`: each query's first equal key."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.sort.columns import sort_columns
from jaxops._algorithms.sort.integers import sort_integers
from jaxops._core import dispatch, sharding, tracing, validation
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, Target
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import take
from jaxops._numerics.sizes import is_static
from jaxops._ops.lookup.search import (
    SearchOperands,
    SearchSpec,
    convert_keys,
    count_preceding_keys,
    map_queries,
)

# Measured on two x86-64 cores.
_MAX_UNROLLED_KEY_COUNT = 32
_MAX_SCANNED_QUERY_COUNT = 32  # each takes one bit of a word
_MAX_TABLE_ENTRIES_PER_ELEMENT = 16


class MatchSpec(NamedTuple):
    op: str
    upper_range: int | None
    dtype: np.dtype  # of the indices, or bool if only membership is required
    is_inverted: bool = False


class _Operands(NamedTuple):
    keys: Array  # [..., key_count]
    is_kept: Array  # broadcasts to `keys`
    queries: Array


@tracing.jit_implementation(0)
def match_queries(spec: MatchSpec, keys: Array, queries: Array, where: Array | None) -> Array:
    mask = jnp.ones((), bool) if where is None else where
    keys, mask = (
        lax.broadcast_to_rank(sharding.replicate_axes(x).ravel(), queries.ndim + 1)
        for x in (keys, mask)
    )
    return map_queries(_match_values, spec, _Operands(keys, mask, queries), spec.dtype)


def _match_values(spec: MatchSpec, operands: _Operands, target: Target) -> Array:
    """Converts both sides to unsigned sort keys. A key that no query can equal is masked."""
    values, is_kept, queries = operands
    key_count, shape = values.shape[-1], AxisSpec(queries.ndim).get_shape(operands)
    keys, is_exact, _ = convert_keys(values, queries.dtype)
    is_kept &= is_exact & ~floats.is_nan(values) if floats.is_float(values.dtype) else is_exact

    low, table_size = 0, spec.upper_range
    if table_size is None and not floats.is_float(queries.dtype):
        low, high = validation.get_integer_range(queries.dtype)
        table_size = high - low + 1
    origin = sort_keys.to_key(jnp.array(low, queries.dtype))
    keys = sort_keys.to_unsigned(keys - origin)
    queries = sort_keys.to_unsigned(sort_keys.to_key(queries, sort_keys.NUMPY_KEYS) - origin)
    if table_size is not None and table_size < 2**32:
        is_kept &= keys < table_size
    operands = _Operands(jnp.broadcast_to(keys, is_kept.shape), is_kept, queries)

    has_static_shapes = is_static(key_count, *shape)
    queries_per_row = has_static_shapes and math.prod(shape) // max(
        math.prod(is_kept.shape[:-1]), 1
    )
    result = dispatch.run_first_applicable(
        spec.op,
        f"matches {key_count} keys",
        Algorithm(
            "xla/empty",
            lambda: jnp.full(shape, spec.dtype != bool and -1, spec.dtype),
            0 in (key_count, *shape),
        ),
        Algorithm(
            "xla/compare",
            lambda: _compare_each_key(spec, operands),
            is_static(key_count) and key_count <= _MAX_UNROLLED_KEY_COUNT,
        ),
        Algorithm(
            "xla/table",
            lambda: _look_up_in_table(spec, operands, table_size or 0),
            has_static_shapes
            and table_size is not None
            and table_size
            < min(_MAX_TABLE_ENTRIES_PER_ELEMENT * (key_count + queries_per_row), 2**31),
        ),
        Algorithm(
            "xla/scan",
            lambda: _scan_keys(spec, operands, target),
            has_static_shapes and queries_per_row <= _MAX_SCANNED_QUERY_COUNT,
        ),
        Algorithm("sorting", lambda: _search_sorted_keys(spec, operands, target)),
    )
    return jnp.broadcast_to(~result if spec.is_inverted else result, shape).astype(spec.dtype)


def _compare_each_key(spec: MatchSpec, operands: _Operands) -> Array:
    keys, is_kept, queries = operands
    result = jnp.array(False) if spec.dtype == bool else jnp.int32(-1)
    for index in reversed(range(keys.shape[-1])):
        is_equal = (queries == keys[..., index]) & is_kept[..., index]
        result = result | is_equal if spec.dtype == bool else jnp.where(is_equal, index, result)
    return result


def _enumerate_keys(keys: Array) -> Array:
    """Unsigned, so that -1, which stands for no key, is the largest."""
    return jnp.arange(keys.shape[-1], dtype=np.uint32)


def _scan_keys(spec: MatchSpec, operands: _Operands, target: Target) -> Array:
    keys, is_kept, queries = operands

    def match_block(block: Array) -> Array:
        is_equal = (block[..., None] == keys) & is_kept
        if spec.dtype == bool:
            return is_equal.any(-1)
        return jnp.where(is_equal, _enumerate_keys(keys), ~np.uint32(0)).min(-1).astype(np.int32)

    if not target.is_single_cpu or keys.size != keys.shape[-1]:
        return match_block(queries)
    # XLA on the CPU would store every comparison.
    if spec.dtype != bool:
        return lax.map(match_block, queries.ravel()).reshape(queries.shape)
    bits = np.uint32(1) << np.arange(queries.size, dtype=np.uint32)  # one per query
    matches = ((keys == query) * bit for query, bit in zip(queries.ravel(), bits, strict=True))
    word = lax.reduce_or((functools.reduce(jnp.bitwise_or, matches) * is_kept).ravel(), [0])
    return (word & bits != 0).reshape(queries.shape)


def _look_up_in_table(spec: MatchSpec, operands: _Operands, size: int) -> Array:
    keys, is_kept, queries = operands

    def build_table(indices: Array) -> Array:
        """Its last entry is for the queries that are out of range."""
        options: dict[str, Any] = dict(mode="drop", wrap_negative_indices=False)
        if spec.dtype == bool:
            return jnp.zeros(size + 1, bool).at[indices].set(True, **options)
        table = jnp.full(size + 1, ~np.uint32(0))
        return table.at[indices].min(_enumerate_keys(keys), **options).astype(np.int32)

    indices = jnp.where(is_kept, keys.astype(np.int32), -1)
    tables = AxisSpec(queries.ndim).map_rows(build_table, indices)
    return take(tables, jnp.minimum(queries, size).astype(np.int32))


def _search_sorted_keys(spec: MatchSpec, operands: _Operands, target: Target) -> Array:
    keys, is_kept, queries = operands
    # Masked keys become copies of the first unmasked one, since every key may be a value.
    first_index = jnp.argmax(is_kept, -1, keepdims=True).astype(np.int32)
    keys = jnp.where(is_kept, keys, take(keys[..., None, :], first_index))
    rows = keys.reshape(keys.shape[-1:] if math.prod(keys.shape[:-1]) == 1 else keys.shape)
    if spec.dtype != bool:
        order, words = sort_columns(spec.op, rows[..., None, :], target)
        order, rows = order.reshape(keys.shape), words[..., 0, :]
    else:
        rows = sort_integers(spec.op, rows, target)
    keys, search_spec = rows.reshape(keys.shape), SearchSpec(False, np.dtype(np.int32), spec.op)
    ranks = count_preceding_keys(search_spec, SearchOperands(keys, queries), target)
    ranks = jnp.minimum(ranks, keys.shape[-1] - 1)
    is_found = (take(keys, ranks) == queries) & is_kept.any(-1)
    if spec.dtype == bool:
        return is_found
    return jnp.where(is_found, jnp.maximum(take(order, ranks), first_index[..., 0]), -1)
