"""Counts the sorted keys that precede each query.

A histogram's threshold table ranks a query among evenly spaced samples of the keys. A binary search
between two samples then completes the count.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.binning import constants, thresholds
from jaxops._algorithms.binning.bins import BinArrays, BinSpec, create_table_spec
from jaxops._algorithms.binning.operation import BinOperands, compute_table
from jaxops._algorithms.histogram import xla
from jaxops._algorithms.histogram.bin_mappers import ThresholdMapper
from jaxops._algorithms.histogram.problem import HistogramOperands, build_problem
from jaxops._core import dispatch, sharding, tracing
from jaxops._core.deferred import call_deferred
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, Target
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import count_leading, take
from jaxops._numerics.namespace import get_namespace
from jaxops._numerics.sizes import is_static

_MAX_SAMPLE_COUNT = 2**14
_MIN_QUERIES_PER_TABLE = 2**13  # measured on the CPU: fewer do not repay building it


class SearchSpec(NamedTuple):
    counts_ties: bool
    index_dtype: np.dtype
    op: str = "searchsorted"
    constant_bins: BinSpec | None = None


class SearchOperands(NamedTuple):
    keys: Array  # [..., key_count]
    queries: Array
    table: Array | None = None  # [..., table_size], for `constant_bins`


def precompute_table(spec: SearchSpec, keys: Array, queries: Array) -> tuple[SearchSpec, Any]:
    """Builds the table on the host, if `keys` is a constant of the program that is being traced."""
    if not tracing.is_concrete(keys) or tracing.is_concrete(queries) or keys.size < 2:
        return spec, None
    bin_spec, edges = _sample_keys(spec, jax.device_get(keys))
    bin_spec, arrays = constants.precompute_bins(bin_spec, BinArrays(edges), queries.dtype)
    assert arrays.constants is not None
    return spec._replace(constant_bins=bin_spec), arrays.constants.table


@tracing.jit_implementation(0)
def search_keys(spec: SearchSpec, keys: Array, queries: Array, table: Array | None) -> Array:
    if table is not None:  # `jit_implementation` narrows a table whose entries all fit 32 bits
        table = table.astype(sort_keys.get_key_dtype(queries.dtype))
    keys, table = jax.tree.map(
        lambda x: lax.broadcast_to_rank(x, queries.ndim + 1), (sharding.replicate_axes(keys), table)
    )
    operands = SearchOperands(keys, queries, table)
    return map_queries(count_preceding_keys, spec, operands, spec.index_dtype)


def map_queries(
    function: Callable[..., Array], spec: object, operands: Any, dtype: np.dtype
) -> Array:
    """Calls `function(spec, operands, target)` on each shard of `operands.queries`."""
    traits = dict(takes_target=True, is_elementwise=True, runs_per_shard=True, scalar_dtype=dtype)
    return call_deferred(
        function, spec, lax.stop_gradient(operands), operands.queries.ndim, **traits
    )


def count_preceding_keys(spec: SearchSpec, operands: SearchOperands, target: Target) -> Array:
    keys, queries, table = operands
    key_count, shape = keys.shape[-1], AxisSpec(queries.ndim).get_shape(operands)
    builds_table = (
        target.uses_cpu_implementation
        and keys.size == key_count >= 2
        and queries.size >= _MIN_QUERIES_PER_TABLE
    )

    def search_all_keys() -> Array:
        return _search_window(spec, operands, target, jnp.zeros((), np.int32), key_count)

    def search_after_table() -> Array:
        stride = _get_stride(key_count)
        starts = stride * _count_preceding_samples(spec, operands, target)
        return starts if stride == 1 else _search_window(spec, operands, target, starts, stride - 1)

    is_empty = 0 in (key_count, *shape)
    algorithms = [
        Algorithm("xla/empty", lambda: jnp.zeros(shape, np.int32), is_empty),
        Algorithm("xla/constant-thresholds", search_after_table, table is not None),
        Algorithm("xla/thresholds", search_after_table, builds_table),
        Algorithm("xla/search", search_all_keys),
    ]
    counts = dispatch.run_first_applicable(spec.op, f"searches {key_count} keys", *algorithms)
    return jnp.broadcast_to(counts, shape).astype(spec.index_dtype)


def _get_stride(key_count: int) -> int:
    return math.ceil(key_count / _MAX_SAMPLE_COUNT)


def _select_samples(keys: Array) -> Array:
    stride = _get_stride(keys.shape[-1])
    return keys[..., stride - 1 :: stride]


def _sample_keys(spec: SearchSpec, keys: Array) -> tuple[BinSpec, Array]:
    """Edges cannot be NaN, so an infinity stands for one."""
    edges = _select_samples(keys)
    if floats.is_float(edges.dtype):
        edges = floats.widen_to_float32(edges)
        edges = get_namespace(edges).where(edges != edges, np.inf, edges)
    exclusive_edges: Any = "none" if spec.counts_ties else "all"
    return BinSpec(edges.size - 1, has_edges=True, exclusive_edges=exclusive_edges), edges


def _count_preceding_samples(spec: SearchSpec, operands: SearchOperands, target: Target) -> Array:
    (keys, queries, table), bin_spec = operands, spec.constant_bins
    if table is None or bin_spec is None:
        bin_spec, edges = _sample_keys(spec, keys.ravel())
        bin_spec, bin_operands = bin_spec.add_lookup(queries.size), BinOperands(edges)
        table_spec = create_table_spec(bin_spec, bin_operands, queries.dtype, None)
        table = compute_table(table_spec, bin_operands).table
    points = queries[..., None]
    problem = build_problem(
        [ThresholdMapper(bin_spec, counts_outliers=True)],
        AxisSpec(queries.ndim),
        HistogramOperands((points,), (lax.broadcast_to_rank(table, points.ndim),), ()),
    )
    samples = _select_samples(keys)
    non_nan_count = (samples == samples).sum(-1, np.int32)
    nan_rank = samples.shape[-1] if spec.counts_ties else non_nan_count
    return xla.map_bin_indices(
        problem,
        target,
        lambda ranks: jnp.where(
            ranks > samples.shape[-1], nan_rank, jnp.minimum(ranks, non_nan_count)
        ),
    )


def _search_window(
    spec: SearchSpec, operands: SearchOperands, target: Target, starts: Array, length: int
) -> Array:
    """Searches the `length` keys from `starts`. Those before them precede the query."""
    (keys, queries, _), key_count = operands, operands.keys.shape[-1]
    query_keys = sort_keys.to_key(queries, sort_keys.NUMPY_KEYS)
    # Unrolled, the steps are one launch on a GPU. The CPU would not vectorise them.
    is_unrolled = is_static(length) and not target.is_single_cpu

    def compute_thresholds(keys: Array) -> thresholds.Thresholds:
        return convert_keys(keys, queries.dtype).make_exclusive(not spec.counts_ties)

    def is_preceding(indices: Array) -> Array:
        limits = compute_thresholds(take(keys, indices))
        return ~limits.overflows & (limits.key <= query_keys)

    if is_unrolled or not is_static(key_count, queries.size) or keys.size > 8 * queries.size:
        return count_leading(is_preceding, key_count, starts, length, is_unrolled)
    limits = compute_thresholds(keys)  # there are enough queries to repay converting every key
    reachable_count = (~limits.overflows).sum(-1, np.int32)
    return count_leading(
        lambda i: take(limits.key, i) <= query_keys, reachable_count, starts, length
    )


def convert_keys(keys: Array, dtype: np.dtype) -> thresholds.Thresholds:
    """The thresholds of `keys` among the `NUMPY_KEYS` of `dtype`. No integer reaches a NaN."""
    if not floats.is_float(keys.dtype):
        return thresholds.convert_edges(keys, dtype)
    keys = floats.widen_to_float32(keys)
    is_nan = keys != keys
    if not floats.is_float(dtype):
        return thresholds.convert_edges(jnp.where(is_nan, np.inf, keys), dtype)
    key, is_exact, overflows = thresholds.convert_edges(keys, dtype)
    nan_key = sort_keys.to_key(jnp.full((), np.nan, f"f{key.dtype.itemsize}"), sort_keys.NUMPY_KEYS)
    return thresholds.Thresholds(jnp.where(is_nan, nan_key, key), is_exact | is_nan, overflows)
