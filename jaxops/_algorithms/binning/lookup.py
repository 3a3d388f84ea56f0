"""Builds the lookup table for uneven edges. A value's entry gives the thresholds to compare with.

The entry's index is a monotonic function of the value. So the thresholds of earlier entries are
below the value, those of later entries are above it, and only those of its own need a comparison.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxops._algorithms.binning.table import (
    LookupSpec,
    TableHeader,
    compute_lookup_index,
    get_lookup_offset,
    is_scale_safe,
    pack_lookup_entries,
    to_coordinate,
)
from jaxops._algorithms.binning.thresholds import Thresholds
from jaxops._algorithms.row_programs import Executor, Piece, TableView, apply_program, run_on_arrays
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.namespace import get_namespace
from pallas_kernels.sizes import floor_power_of_two

# With fewer bins a search is as fast. With more, the table exceeds a GPU's shared memory.
_BIN_COUNTS = range(17, 2**14 + 1)
_ENTRIES_PER_BIN = 16  # random edges then seldom put more than 3 thresholds in an entry
_MAX_ENTRY_COUNT = 2**14


def plan_lookup(bin_count: int) -> LookupSpec | None:
    """The lookup table for edges whose values are not known, or None if it would not help."""
    if bin_count not in _BIN_COUNTS:
        return None
    entry_count = 2 * floor_power_of_two(_ENTRIES_PER_BIN * bin_count - 1)
    if entry_count <= _MAX_ENTRY_COUNT:
        return LookupSpec(entry_count, step_count=2)
    return LookupSpec(_MAX_ENTRY_COUNT, step_count=3)


def build_lookup_table(
    thresholds: Thresholds,
    bin_count: int,
    dtype: np.dtype,
    spec: LookupSpec,
    request: ImplementationRequest | None,
) -> Array:
    """`request` is that of the op that reads the table. Without one, no kernel builds it."""
    program_spec = bin_count, floats.is_float(dtype), spec
    # No float is above the largest key.
    tables = thresholds.key, None if floats.is_float(dtype) else thresholds.overflows
    if request is None:
        return run_on_arrays(functools.partial(_build_table, program_spec), tables)[0][0]
    return apply_program(_build_table, program_spec, tables, request._replace(is_keyword=False))[0]


def _build_table(
    program_spec: tuple[int, bool, LookupSpec],
    executor: Executor,
    tables: tuple[TableView, TableView | None],
) -> list[list[Piece]]:
    """Uses linear entries if `spec.step_count` comparisons suffice, and else logarithmic ones."""
    (bin_count, is_float, spec), (keys, overflows) = program_spec, tables
    origin, threshold_count = keys.read_entry(0), get_lookup_offset(bin_count)
    xp, dtype = get_namespace(origin), origin.dtype

    def count_true(length: int, is_true: Callable[[Array], Array]) -> Array:
        return executor.sum_terms(length, lambda index: is_true(index).astype(dtype))

    def convert_key(key: Array) -> Array:
        if not is_float:
            return to_coordinate(key, origin)
        infinity = np.array(np.inf, f"f{dtype.itemsize}")  # its exclusive threshold is a NaN's key
        return sort_keys.from_key(xp.minimum(key, infinity.view(dtype)[()]), infinity.dtype)

    # The outer edges may be infinite, so the inner ones span all entries but those at the ends.
    low, high = convert_key(keys.read_entry(1)), convert_key(keys.read_entry(bin_count - 1))
    scale = (spec.entry_count - 4) / (high - low)
    # XLA computes the shift once for the entries and once for the header, and may fuse only one
    # multiply-add. The two agree because a product with a power of two is exact.
    shift = (high - low) * (2 / floor_power_of_two(spec.entry_count)) - low
    low_key, high_key = sort_keys.to_key(low), sort_keys.to_key(high)

    def needs_larger_shift(index: Array) -> Array:
        bits = index.astype(dtype) + 1
        return (high_key >> bits) - (low_key >> bits) > spec.entry_count - 3

    key_shift = 1 + count_true(8 * dtype.itemsize - 1, needs_larger_shift)
    reachable_count: Any = dtype.type(threshold_count)
    if overflows is not None:
        reachable_count -= count_true(threshold_count, overflows.take)
    header = TableHeader.create_empty(origin)._replace(
        reachable_count=reachable_count,
        origin=origin,
        shift=floats.to_bits(shift),
        scale=floats.to_bits(scale),
        key_shift=key_shift,
        key_offset=(low_key >> key_shift) - 1,
    )

    def find_entry(is_logarithmic: bool | None, index: Array) -> Array:
        lookup = spec._replace(is_logarithmic=is_logarithmic)
        return compute_lookup_index(convert_key(keys.take(index)), header, lookup)

    def fits_entries(is_logarithmic: bool) -> Array:
        find, capacity = functools.partial(find_entry, is_logarithmic), 2**spec.step_count - 1
        return count_true(bin_count + 1 - capacity, lambda i: find(i + capacity) <= find(i)) == 0

    is_linear = fits_entries(False) & is_scale_safe(scale) & (abs(shift) < np.inf)
    header = header._replace(
        has_fast_path=(is_linear | fits_entries(True)).astype(dtype),
        is_logarithmic=(~is_linear).astype(dtype),
    )
    stops = executor.count_cumulatively(
        bin_count + 1, functools.partial(find_entry, None), spec.entry_count
    )

    def pack_entry(index: Array) -> Array:
        start = xp.where(index > 0, stops.take(xp.maximum(index - 1, 0)), 0)
        return pack_lookup_entries(start, stops.take(index) - start).astype(dtype)

    def get_header_word(index: Array) -> Array:
        return sum(xp.where(index == i, word, 0) for i, word in enumerate(header))  # type: ignore[return-value]

    sizes = threshold_count, spec.entry_count, len(header)
    return [
        [
            Piece((n,), f)
            for n, f in zip(sizes, (keys.take, pack_entry, get_header_word), strict=True)
        ]
    ]
