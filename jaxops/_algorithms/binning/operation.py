"""Computes a histogram's edges, their widths, and its threshold table."""

from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxops._algorithms.binning import edges as spacing
from jaxops._algorithms.binning import lookup, min_max, thresholds
from jaxops._algorithms.binning.table import LookupSpec
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.double_double import DoubleDouble
from jaxops._numerics.namespace import get_namespace, prevent_fusion, select_tree
from jaxops._numerics.scaled_float import ScaledFloat

# The explicit edges that an equal value does not reach. So a histogram's last bin is closed.
type ExclusiveEdges = Literal["last", "all", "none"]


class BinOperands(NamedTuple):
    """Either `edges`; or the bounds, `min_max_keys`, or both."""

    edges: Array | None = None
    min: Array | None = None  # a scalar, or the words of a `DoubleDouble`
    max: Array | None = None
    min_max_keys: Array | None = None  # the data's range, used unless a bound is non-zero


class Bins(NamedTuple):
    table: Array
    edges: Array
    is_invalid: Array | None  # None if the description was validated
    widths: ScaledFloat | None


class TableSpec(NamedTuple):
    bin_count: int
    data_dtype: np.dtype
    edge_dtype: np.dtype
    width_dtype: np.dtype | None  # None if the widths are not required
    lookup: LookupSpec | None = None  # only for explicit edges
    exclusive_edges: ExclusiveEdges = "last"
    request: ImplementationRequest | None = None  # for the kernel that builds the lookup table


def compute_table(spec: TableSpec, operands: BinOperands) -> Bins:
    """Needs x64, or runs in NumPy if `operands` are NumPy arrays."""
    if operands.edges is None:
        return _compute_equal_bins(spec, operands)
    # Duplicates of the caller's arithmetic may round unequally.
    return compute_explicit_bins(spec, prevent_fusion(operands.edges))


def compute_explicit_bins(spec: TableSpec, edges: Array, residuals: Array | None = None) -> Bins:
    xp, key = get_namespace(edges), sort_keys.to_key(edges)
    is_invalid = (key[1:] < key[:-1]).any() | (edges != edges).any()
    padding = (0, spacing.get_padded_edge_count(spec.bin_count) - edges.size)
    padded, residuals = jax.tree.map(lambda x: xp.pad(x, padding, "edge"), (edges, residuals))
    is_last = spacing.get_edge_indices(spec.bin_count, xp) == spec.bin_count
    is_exclusive = is_last if spec.exclusive_edges == "last" else spec.exclusive_edges == "all"
    keys = thresholds.convert_edges(padded, spec.data_dtype, residuals).make_exclusive(is_exclusive)
    first, last = DoubleDouble.from_array(edges[0]), DoubleDouble.from_array(edges[-1])
    if spec.lookup is None:
        table = thresholds.build_table(keys, spec.bin_count, first, last, spec.data_dtype)
    else:
        table = lookup.build_lookup_table(
            keys, spec.bin_count, spec.data_dtype, spec.lookup, spec.request
        )
    return Bins(table, edges, is_invalid, _compute_widths(spec, edges))


def _compute_equal_bins(spec: TableSpec, operands: BinOperands) -> Bins:
    xp, bin_count, dtype = get_namespace(*operands), spec.bin_count, spec.data_dtype
    is_float = floats.is_float(dtype)
    low, high, is_data_range, is_invalid = _select_range(spec, operands)
    in_float32 = is_data_range if spec.edge_dtype == np.float32 and is_float else False
    margin = xp.where(high.is_greater_than(low), 0.0, 0.5)  # an empty range is widened
    start, stop = [
        xp.where(margin > 0, spacing.round_intermediate(bound + offset, in_float32), bound)
        for bound, offset in ((low.high, -0.5), (high.high, 0.5))
    ]
    padded = spacing.compute_even_edges(start, stop, bin_count, spec.edge_dtype, in_float32)
    # Without the barrier, XLA would fuse the slice into the loop that computes the edges. That
    # loop would then have an odd length, which the CPU does not vectorise.
    edges = prevent_fusion(padded)[: bin_count + 1]
    index = spacing.get_edge_indices(bin_count, xp)
    keys = thresholds.convert_edges(padded, dtype).make_exclusive(index == bin_count)
    if is_float:
        first, last = DoubleDouble.from_array(start), DoubleDouble.from_array(stop)
        widths = _compute_widths(spec, edges)
    else:
        first, last = low._replace(low=low.low - margin), high._replace(low=high.low + margin)
        # If `low == high`, all thresholds equal that value. Make those above index
        # `bin_count // 2` exclusive, so that the value maps to bin `bin_count // 2`.
        is_exclusive = (index == bin_count) | ((margin > 0) & (index > bin_count // 2))
        bound_bits = max(map(_get_magnitude_bits, (operands.min, operands.max)))
        exact = thresholds.divide_integer_range(low, high, bin_count, dtype, bound_bits)
        is_exact = True if operands.min is None else low.is_integer() & high.is_integer()
        keys = select_tree(is_exact, exact.make_exclusive(is_exclusive), keys)
        widths = _compute_widths(spec, edges, (is_exact, last.subtract(first) / bin_count))
    table = thresholds.build_table(keys, bin_count, first, last, dtype)
    return Bins(table, edges, is_invalid, widths)


def _select_range(
    spec: TableSpec, operands: BinOperands
) -> tuple[DoubleDouble, DoubleDouble, Array | bool, Array]:
    """The bounds to use, whether they are the data's, and whether `operands` is invalid."""
    xp = get_namespace(*operands)
    bounds = tuple(DoubleDouble.from_array(xp.asarray(x)) for x in (0.0, 1.0))
    is_given = is_invalid = xp.asarray(False)
    if operands.min is not None and operands.max is not None:
        low, high = given = _decode_bound(operands.min), _decode_bound(operands.max)
        is_invalid = low.is_greater_than(high) | ~(xp.isfinite(low.high) & xp.isfinite(high.high))
        is_zero = (sort_keys.to_key(low.high) == 0) & (sort_keys.to_key(high.high) == 0)
        if operands.min_max_keys is None:  # a `max` of 0 without `min` selects no range
            is_invalid |= is_zero
        is_given = ~is_zero & ~is_invalid
        bounds = select_tree(is_given, given, bounds)
    is_data_range: Array | bool = False
    if operands.min_max_keys is not None:
        *data_range, is_empty = min_max.decode_min_max(operands.min_max_keys, spec.data_dtype)
        is_data_range = ~is_given & ~is_empty
        data_bounds = tuple(map(DoubleDouble.from_array, data_range))
        bounds = select_tree(is_data_range, data_bounds, bounds)
    return bounds[0], bounds[1], is_data_range, is_invalid


def _compute_widths(
    spec: TableSpec, edges: Array, override: tuple[Array | bool, Array] | None = None
) -> ScaledFloat | None:
    """The distances between edges. `override` is a condition, and the width if it holds."""
    if spec.width_dtype is None:
        return None
    lower, upper = DoubleDouble.from_array(edges[:-1]), DoubleDouble.from_array(edges[1:])
    if floats.is_float(edges.dtype):  # the difference may overflow or be subnormal
        terms = get_namespace(edges).stack([upper.high, -lower.high])
        widths = ScaledFloat(*(x[0] for x in ScaledFloat.from_array(terms).sum([0])))
    else:
        widths = ScaledFloat.from_array(upper.subtract(lower))
    if override is not None:
        widths = select_tree(override[0], ScaledFloat.from_array(override[1]), widths)
    return ScaledFloat(widths.mantissa.astype(spec.width_dtype), widths.exponent)


def _get_magnitude_bits(bound: Array | None) -> int:
    """At least 64, which covers the data's range; and enough for any value of `bound`."""
    if bound is None or not (bound.ndim or floats.is_float(bound.dtype)):
        return 64
    return 128 if bound.ndim == 0 and bound.dtype.itemsize < 8 else 1024


def _decode_bound(bound: Array) -> DoubleDouble:
    return DoubleDouble.from_words(bound) if bound.ndim else DoubleDouble.from_array(bound)
