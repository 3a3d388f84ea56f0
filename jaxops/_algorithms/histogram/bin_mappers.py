"""Bin mappers map a tile of values to bin indices. XLA and every kernel trace these functions.

They use only the elementwise operations that both Pallas backends can lower.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.binning import table as table_format
from jaxops._algorithms.binning.bins import BinSpec
from jaxops._algorithms.binning.table import TableHeader
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import count_leading
from jaxops._numerics.sizes import is_static
from jaxops._numerics.sort_keys import to_unsigned
from pallas_kernels.histogram.problem import TableView

# Where gathers are slow, this many thresholds are compared with every value.
_MAX_LINEAR_SEARCH_LENGTH, _FIRST_LEVEL_FANOUT = 33, 17


class ColumnMapper(NamedTuple):
    """A `BinMapper` that is bound to one row's table."""

    # (values, use_fast_path) -> int32 bin indices. One outside [0, bin_count) drops its element.
    map_values: Callable[[Array, bool], Array]
    has_fast_path: Array | bool = True


class BinMapper(abc.ABC):
    """Maps one input column. It is part of an `Operation`, so it is a frozen dataclass."""

    bin_count: int
    expects_fast_path = True
    gather_depth = 1  # of the fast path: 2 if one table entry gives the index of another

    @abc.abstractmethod
    def bind_table(self, table: TableView | None) -> ColumnMapper: ...


@dataclasses.dataclass(frozen=True)
class IdentityMapper(BinMapper):
    """An id is its own bin index."""

    bin_count: int

    def bind_table(self, table: TableView | None) -> ColumnMapper:
        return ColumnMapper(lambda ids, _: self.map_ids(ids))

    def map_ids(self, ids: Array) -> Array:
        if ids.dtype.itemsize == 8:  # the conversion below discards the high 32 bits
            ids = jnp.minimum(to_unsigned(ids), self.bin_count)
        return ids.astype(np.int32)

    def clamp_ids(self, ids: Array) -> Array:
        """The bin indices, with `bin_count` for every id that is out of range."""
        return flatten_bin_indices([self.map_ids(ids)], [self.bin_count], [])


@dataclasses.dataclass(frozen=True)
class ThresholdMapper(BinMapper):
    """A value's rank is the number of the `spec.bin_count + 1` thresholds that its key reaches.

    Rank 0 is below the first bin, and rank `spec.bin_count + 1` above the last. If
    `counts_outliers`, these two ranks and one more for NaN are bins too.
    """

    spec: BinSpec
    counts_outliers: bool = False

    @property
    def bin_count(self) -> int:  # type: ignore[override]
        return self.spec.bin_count + 3 * self.counts_outliers

    @property
    def expects_fast_path(self) -> bool:  # type: ignore[override]
        if self.spec.has_fast_path is None:
            return not self.spec.has_edges or self.spec.lookup is not None
        return self.spec.has_fast_path

    @property
    def gather_depth(self) -> int:  # type: ignore[override]
        return 1 if self.spec.lookup is None else 2

    def bind_table(self, table: TableView | None) -> ColumnMapper:
        assert table is not None
        header = TableHeader.read(table.read_entry)
        map_values = functools.partial(self._map_values, table, header)
        known = self.spec.has_fast_path
        return ColumnMapper(map_values, header.has_fast_path != 0 if known is None else known)

    def _map_values(
        self, table: TableView, header: TableHeader, x: Array, use_fast_path: bool
    ) -> Array:
        key, is_float = sort_keys.to_key(x), floats.is_float(x.dtype)
        x = floats.widen_to_float32(x) if is_float else key
        if not use_fast_path:
            rank = search_table(table, key, self.spec.bin_count + 1)
        else:
            rank_values = (
                self._rank_by_estimate if self.spec.lookup is None else self._rank_by_lookup
            )
            rank = rank_values(table, header, table_format.to_coordinate(x, header.origin), key)
        if is_float:
            rank = jnp.where(x != x, np.int32(self.spec.bin_count + 2), rank)
        else:
            rank = jnp.minimum(rank, header.reachable_count.astype(np.int32))
        return rank if self.counts_outliers else rank - 1

    def _rank_by_estimate(
        self, table: TableView, header: TableHeader, coordinate: Array, key: Array
    ) -> Array:
        """Computes the nearest edge arithmetically, then compares `key` with its threshold."""
        position = table_format.compute_position(coordinate, header)
        position = table_format.clamp_position(position, self.spec.bin_count)
        nearest = table_format.round_position(position)
        if not table.is_in_global_memory:
            return nearest + (key >= table.take(nearest)).astype(np.int32)
        # Only a value near its edge needs the threshold. The others all read index 0.
        distance = position - nearest.astype(position.dtype)
        is_near = abs(distance) <= floats.from_bits(header.max_position_error)
        threshold = table.take(jnp.where(is_near, nearest, 0))
        reaches_threshold = (is_near & (key >= threshold)) | (~is_near & (distance > 0))
        return nearest + reaches_threshold.astype(np.int32)

    def _rank_by_lookup(
        self, table: TableView, header: TableHeader, coordinate: Array, key: Array
    ) -> Array:
        """Reads the value's entry, then searches only the thresholds in that entry."""
        assert self.spec.lookup is not None
        lookup_index = table_format.compute_lookup_index(
            coordinate, header, self.spec.lookup, table.is_gather_slow
        )
        entry = table.take(lookup_index + table_format.get_lookup_offset(self.spec.bin_count))
        rank, threshold_count = table_format.unpack_lookup_entries(entry)
        end = rank + threshold_count
        for step in (1 << power for power in reversed(range(self.spec.lookup.step_count))):
            probe = rank + (step - 1)
            if table.is_gather_slow:  # a select would become a branch; later thresholds are larger
                is_reached = key >= table.take(jnp.minimum(probe, self.spec.bin_count))
            else:  # most entries are empty, and their values all read index 0 with no bank conflict
                is_in_entry = probe < end
                is_reached = is_in_entry & (key >= table.take(jnp.where(is_in_entry, probe, 0)))
            rank += is_reached.astype(np.int32) * step
        return jnp.minimum(rank, end) if table.is_gather_slow else rank


def search_table(table: TableView, key: Array, entry_count: int) -> Array:
    """How many of the first `entry_count` entries, which ascend, `key` reaches."""
    if not is_static(entry_count):
        zeros = jnp.zeros_like(key, np.int32)
        return count_leading(lambda i: table.take(i) <= key, entry_count, zeros, entry_count)
    if table.truncate is not None:
        table = table.truncate(entry_count + entry_count % 2)  # as threshold tables are padded
    lower_bound, remaining = jnp.zeros(key.shape, np.int32), entry_count

    def advance_bound(lower_bound: Array, step: Array | np.int32) -> Array:
        probe = jnp.minimum(lower_bound + step, entry_count - 1)
        return jnp.where(key >= table.take(probe), probe, lower_bound)

    if table.is_gather_slow and remaining <= _MAX_LINEAR_SEARCH_LENGTH:
        for index in range(remaining):  # `lax` is faster to trace than `jax.numpy`
            is_reached = lax.ge(key, lax.broadcast_to_rank(table.read_entry(index), key.ndim))
            lower_bound = lax.add(lower_bound, is_reached.astype(np.int32))
        return lower_bound
    if table.is_gather_slow:
        stride = -(-remaining // _FIRST_LEVEL_FANOUT)
        for probe in range(stride, remaining, stride):
            lower_bound = jnp.where(key >= table.read_entry(probe), probe, lower_bound)
        # XLA on the CPU would give each unrolled step its own buffer and compilation.
        steps = np.int32(1) << np.arange((stride - 1).bit_length(), dtype=np.int32)[::-1]
        with jax.disable_jit(False):
            lower_bound, _ = lax.scan(
                lambda bound, step: (advance_bound(bound, step), None), lower_bound, steps
            )
    else:
        while remaining > 1:
            step = remaining // 2 | 1  # a power of two would cause shared-memory bank conflicts
            lower_bound = advance_bound(lower_bound, np.int32(step))
            remaining = max(step, remaining - step)
    return lower_bound + (key >= table.take(lower_bound)).astype(np.int32)


def flatten_bin_indices(
    bin_indices: Sequence[Array], bin_counts: Sequence[int], masks: Sequence[Array]
) -> Array:
    """The row-major index of each element's bin, or `prod(bin_counts)` if it is dropped."""
    flat_index, total_bin_count = bin_indices[0], bin_counts[0]
    is_kept = to_unsigned(flat_index) < total_bin_count
    for index, bin_count in zip(bin_indices[1:], bin_counts[1:], strict=True):
        flat_index, total_bin_count = flat_index * bin_count + index, total_bin_count * bin_count
        is_kept &= to_unsigned(index) < bin_count
    for mask in masks:
        is_kept &= mask
    return jnp.where(is_kept, flat_index, total_bin_count).astype(np.int32)
