"""Builds the lookup table for uneven edges. A value's entry gives the thresholds to compare with.

The entry's index is a monotonic function of the value. So the thresholds of earlier entries are
below the value, those of later entries are above it, and only those of its own need a comparison.
"""

import numpy as np
from jax import Array

from jaxops._algorithms.binning.table import (
    LookupSpec,
    TableHeader,
    compute_lookup_index,
    is_scale_safe,
    pack_lookup_entries,
    pack_table,
    to_coordinate,
)
from jaxops._algorithms.binning.thresholds import Thresholds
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
    thresholds: Thresholds, bin_count: int, dtype: np.dtype, spec: LookupSpec
) -> Array:
    """Uses linear entries if `spec.step_count` comparisons suffice, and else logarithmic ones."""
    xp, key = get_namespace(thresholds.key), thresholds.key[: bin_count + 1]
    if floats.is_float(dtype):  # an exclusive threshold at infinity is the key of a NaN
        infinity = np.array(np.inf, f"f{key.dtype.itemsize}").view(key.dtype)
        coordinates = sort_keys.from_key(xp.minimum(key, infinity), dtype)
    else:
        coordinates = to_coordinate(key, key[0])

    # The outer edges may be infinite, so the inner ones span all entries but those at the ends.
    low, high = coordinates[1], coordinates[-2]
    scale = (spec.entry_count - 4) / (high - low)
    # XLA computes the shift once for the entries and once for the header, and may fuse only one
    # multiply-add. The two agree because a product with a power of two is exact.
    shift = (high - low) * (2 / floor_power_of_two(spec.entry_count)) - low
    key_shifts = xp.arange(1, 8 * key.dtype.itemsize, dtype=key.dtype)
    index_spans = (sort_keys.to_key(high) >> key_shifts) - (sort_keys.to_key(low) >> key_shifts)
    key_shift = 1 + (index_spans > spec.entry_count - 3).sum(dtype=key.dtype)
    header = TableHeader.create_empty(key)._replace(
        reachable_count=(~thresholds.overflows).sum(dtype=key.dtype),
        origin=key[0],
        shift=floats.to_bits(shift),
        scale=floats.to_bits(scale),
        key_shift=key_shift,
        key_offset=(sort_keys.to_key(low) >> key_shift) - 1,
    )

    linear, logarithmic = (
        compute_lookup_index(coordinates, header, spec._replace(is_logarithmic=flag))
        for flag in (False, True)
    )
    capacity = 2**spec.step_count - 1
    is_linear = (linear[capacity:] > linear[:-capacity]).all() & is_scale_safe(scale)
    is_linear &= xp.isfinite(floats.from_bits(header.shift))
    has_fast_path = is_linear | (logarithmic[capacity:] > logarithmic[:-capacity]).all()
    lookup_indices = xp.where(is_linear, linear, logarithmic)
    if xp is np:
        counts = xp.bincount(lookup_indices, minlength=spec.entry_count).astype(key.dtype)
    else:
        counts = xp.zeros(spec.entry_count, key.dtype).at[lookup_indices].add(1)
    entries = pack_lookup_entries(counts.cumsum(dtype=key.dtype) - counts, counts)
    header = header._replace(has_fast_path=has_fast_path, is_logarithmic=~is_linear)
    return pack_table(xp.concatenate([thresholds.key, entries]), header)
