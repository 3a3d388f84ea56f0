"""Builds the lookup table for uneven edges. A value's cell gives the thresholds to compare with.

The cell is a monotonic function of the value. So thresholds in earlier cells are below the value,
those in later cells are above it, and only those in its own cell need a comparison.
"""

import numpy as np
from jax import Array

from jaxops._algorithms.binning.table import (
    LookupSpec,
    TableHeader,
    compute_cell,
    is_scale_safe,
    pack_cells,
    pack_table,
    to_coordinate,
)
from jaxops._algorithms.binning.thresholds import Thresholds
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.namespace import get_namespace
from pallas_kernels.sizes import floor_power_of_two

# With fewer bins a search is as fast. With more, the table exceeds a GPU's shared memory.
_BIN_COUNTS = range(17, 2**14 + 1)
_CELLS_PER_BIN = 16  # random edges then seldom put more than 3 thresholds in a cell
_MAX_CELL_COUNT = 2**14


def plan_lookup(bin_count: int) -> LookupSpec | None:
    """The lookup table for edges whose values are not known, or None if it would not help."""
    if bin_count not in _BIN_COUNTS:
        return None
    cell_count = 2 * floor_power_of_two(_CELLS_PER_BIN * bin_count - 1)
    if cell_count <= _MAX_CELL_COUNT:
        return LookupSpec(cell_count, step_count=2)
    return LookupSpec(_MAX_CELL_COUNT, step_count=3)


def build_lookup_table(
    thresholds: Thresholds, bin_count: int, dtype: np.dtype, spec: LookupSpec
) -> Array:
    """Uses linear cells if `spec.step_count` comparisons suffice, and else logarithmic ones."""
    xp, key = get_namespace(thresholds.key), thresholds.key[: bin_count + 1]
    if floats.is_float(dtype):  # an exclusive threshold at infinity is the key of a NaN
        infinity = np.array(np.inf, f"f{key.dtype.itemsize}").view(key.dtype)
        coordinates = sort_keys.from_key(xp.minimum(key, infinity), dtype)
    else:
        coordinates = to_coordinate(key, key[0])

    # The outer edges may be infinite, so the inner ones span all cells but those at the ends.
    low, high = coordinates[1], coordinates[-2]
    scale = (spec.cell_count - 4) / (high - low)
    # XLA computes the shift once for the cells and once for the header, and may fuse only one
    # multiply-add. The two agree because a product with a power of two is exact.
    shift = (high - low) * (2 / floor_power_of_two(spec.cell_count)) - low
    key_shifts = xp.arange(1, 8 * key.dtype.itemsize, dtype=key.dtype)
    cell_spans = (sort_keys.to_key(high) >> key_shifts) - (sort_keys.to_key(low) >> key_shifts)
    key_shift = 1 + (cell_spans > spec.cell_count - 3).sum(dtype=key.dtype)
    header = TableHeader.create_empty(key)._replace(
        reachable_count=(~thresholds.overflows).sum(dtype=key.dtype),
        origin=key[0],
        shift=floats.to_bits(shift),
        scale=floats.to_bits(scale),
        key_shift=key_shift,
        key_offset=(sort_keys.to_key(low) >> key_shift) - 1,
    )

    linear, logarithmic = (
        compute_cell(coordinates, header, spec._replace(is_logarithmic=flag))
        for flag in (False, True)
    )
    capacity = 2**spec.step_count - 1
    is_linear = (linear[capacity:] > linear[:-capacity]).all() & is_scale_safe(scale)
    is_linear &= xp.isfinite(floats.from_bits(header.shift))
    has_fast_path = is_linear | (logarithmic[capacity:] > logarithmic[:-capacity]).all()
    cells = xp.where(is_linear, linear, logarithmic)
    if xp is np:
        counts = xp.bincount(cells, minlength=spec.cell_count).astype(key.dtype)
    else:
        counts = xp.zeros(spec.cell_count, key.dtype).at[cells].add(1)
    entries = pack_cells(counts.cumsum(dtype=key.dtype) - counts, counts)
    header = header._replace(has_fast_path=has_fast_path, is_logarithmic=~is_linear)
    return pack_table(xp.concatenate([thresholds.key, entries]), header)
