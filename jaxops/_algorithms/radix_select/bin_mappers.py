"""The bin mappers of radix select. Their tables hold one key, or prefix of a key, per slot."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import BinMapper, ColumnMapper, search_table
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram.problem import TableView

# With more slots, the table is sorted and searched.
MAX_LINEAR_SLOT_COUNT = 32


def _is_searched(slot_count: int) -> bool:
    return not is_static(slot_count) or slot_count > MAX_LINEAR_SLOT_COUNT


def _convert_index(index: int) -> Array | np.int32:
    return np.int32(index) if is_static(index) else jnp.asarray(index).astype(np.int32)


def order_slots(table: Array, slot_count: int) -> Array:
    """`table` with its first `slot_count` entries in an order that `bind_slots` accepts."""
    if not _is_searched(slot_count):
        return table
    entries, others = lax.split(table, (slot_count, table.shape[-1] - slot_count), table.ndim - 1)
    return jnp.concatenate([lax.sort(entries, is_stable=False), others], -1)


def bind_slots(table: TableView, slot_count: int, stride: int) -> Callable[[Array], Array]:
    """A function from keys to `stride * slot`, for the last slot whose entry equals the key.

    A key that has no slot gets an index past `stride * slot_count`.
    """
    no_slot = _convert_index(stride * slot_count + 1)

    def search_slots(key: Array) -> Array:
        slot = jnp.maximum(search_table(table, key, slot_count) - 1, 0)
        return jnp.where(table.take(slot) == key, slot * stride, no_slot)

    if _is_searched(slot_count):
        return search_slots
    entries = [table.read_entry(slot) for slot in range(slot_count)]

    def compare_slots(key: Array) -> Array:
        index = jnp.full(key.shape, no_slot)
        for slot, entry in enumerate(entries):
            index = jnp.where(key == entry, np.int32(slot * stride), index)
        return index

    return compare_slots


@dataclasses.dataclass(frozen=True)
class DigitMapper(BinMapper):
    """One pass of radix select. The table is `slot_count` prefixes, then a shift.

    `key >> shift` is a prefix followed by a digit. If a slot has that prefix, the element goes to
    the slot's bin for that digit. One more bin, the last, counts NaNs if they propagate.
    """

    slot_count: int
    digit_bits: int
    propagates_nan: bool = True
    dtype: np.dtype | None = None  # if set, the keys are those of the values converted to it

    @property
    def bin_count(self) -> int:  # type: ignore[override]
        return self.slot_count * 2**self.digit_bits + 1

    def bind_table(self, table: TableView | None) -> ColumnMapper:
        assert table is not None
        find_slot = bind_slots(table, self.slot_count, 1 << self.digit_bits)
        shift = table.read_entry(-1)
        policy = sort_keys.RADIX_KEYS._replace(nan_order="sign" if self.propagates_nan else "last")

        def map_values(x: Array, _: bool) -> Array:
            x = x if self.dtype is None else floats.promote(x, self.dtype)
            high_bits = sort_keys.to_key(x, policy) >> shift
            digit = high_bits.astype(np.int32) & (1 << self.digit_bits) - 1
            index = find_slot(high_bits >> self.digit_bits) + digit
            if floats.is_float(x.dtype) and self.propagates_nan:
                return jnp.where(floats.is_nan(x), _convert_index(self.bin_count - 1), index)
            return index

        return ColumnMapper(map_values)


@dataclasses.dataclass(frozen=True)
class TieMapper(BinMapper):
    """Maps an element to the slot that holds its sort key, in which -0.0 equals 0.0."""

    bin_count: int

    def bind_table(self, table: TableView | None) -> ColumnMapper:
        assert table is not None
        find_slot = bind_slots(table, self.bin_count, 1)
        return ColumnMapper(lambda x, _: find_slot(sort_keys.to_key(x)))
