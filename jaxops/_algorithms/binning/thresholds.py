"""Converts edges to thresholds, the first sort key of each bin, and builds their table."""

from typing import NamedTuple, Self

import numpy as np
from jax import Array

from jaxops._algorithms.binning.edges import get_edge_indices
from jaxops._algorithms.binning.table import (
    TableHeader,
    compute_position,
    is_scale_safe,
    pack_table,
    to_coordinate,
)
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.double_double import DoubleDouble, wrap_to_int64
from jaxops._numerics.namespace import get_namespace

_MAX_FAST_PATH_BINS = 2**22  # beyond this, float32 cannot distinguish adjacent positions
_MAX_POSITION_ERROR = 0.4  # rounding to the nearest edge tolerates up to 0.5


class Thresholds(NamedTuple):
    """For each edge, the first key that is not below it."""

    key: Array
    is_exact: Array  # the key's value equals the edge
    overflows: Array  # the edge is above the largest key

    def make_exclusive(self, mask: Array | bool) -> Self:
        """Increments the thresholds in `mask` that a value equal to the edge would reach."""
        increment = mask & self.is_exact
        overflows = self.overflows | (increment & (self.key == np.iinfo(self.key.dtype).max))
        return type(self)(
            self.key + (increment & ~overflows), self.is_exact & ~increment, overflows
        )


def convert_edges(edges: Array, dtype: np.dtype, residuals: Array | None = None) -> Thresholds:
    """The thresholds, for data of `dtype`, of edges of any real dtype.

    `residuals` are the low parts of integer edges that are given as a `DoubleDouble`.
    """
    if residuals is None and _describe_keys(edges.dtype) == _describe_keys(dtype):
        overflows = get_namespace(edges).zeros(edges.shape, bool)
        return Thresholds(sort_keys.to_key(edges), ~overflows, overflows)
    if floats.is_float(dtype):
        return _convert_to_float_keys(
            edges, np.dtype(f"f{sort_keys.get_key_dtype(dtype).itemsize}")
        )
    exact = DoubleDouble.from_array(edges) if residuals is None else DoubleDouble(edges, residuals)
    is_integer = exact.is_integer()
    rounds_up = ~is_integer & (floats.to_bits(exact.high) > 0)
    ceiling = get_namespace(edges).trunc(exact.high) + rounds_up
    wrapped = wrap_to_int64(ceiling) + exact.low.astype(np.int64)
    thresholds = _convert_to_integer_keys(wrapped, ceiling, dtype)
    return thresholds._replace(is_exact=thresholds.is_exact & is_integer)


def _describe_keys(dtype: np.dtype) -> tuple[bool, np.dtype, int]:
    """Equal for two dtypes whose keys can be compared."""
    return floats.is_float(dtype), sort_keys.get_key_dtype(dtype), sort_keys.get_key_bias(dtype)


def _convert_to_float_keys(edges: Array, dtype: np.dtype) -> Thresholds:
    overflows = get_namespace(edges).zeros(edges.shape, bool)
    exact = DoubleDouble.from_array(edges).high
    nearest = floats.from_float64(exact, dtype)
    nearest_key, exact_key = sort_keys.to_key(floats.to_float64(nearest)), sort_keys.to_key(exact)
    key = sort_keys.to_key(nearest) + (nearest_key < exact_key)
    return Thresholds(key, nearest_key == exact_key, overflows)


def _convert_to_integer_keys(wrapped: Array, approximation: Array, dtype: np.dtype) -> Thresholds:
    """Thresholds of integers of any size, each given modulo 2^64 and as a nearby float."""
    xp = get_namespace(wrapped)
    bias, limits = sort_keys.get_key_bias(dtype), np.iinfo(sort_keys.get_key_dtype(dtype))
    key, approximation = wrapped + np.int64(-bias), approximation - float(bias)
    has_wrapped = abs(approximation - key.astype(np.float64)) > 2.0**63
    underflows = xp.where(has_wrapped, approximation < 0, key < limits.min)
    overflows = xp.where(has_wrapped, approximation > 0, key > limits.max)
    key = xp.where(underflows, limits.min, xp.where(overflows, limits.max, key))
    return Thresholds(key.astype(limits.dtype), ~underflows & ~overflows, overflows)


def divide_integer_range(
    low: DoubleDouble, high: DoubleDouble, bin_count: int, dtype: np.dtype, bound_bits: int
) -> Thresholds:
    """`ceil((low * (bin_count - k) + high * k) / bin_count)` for each edge k, for integer bounds.

    It is exact: long division in base 2^32, of bounds whose magnitude is at most 2^bound_bits. The
    steps are unrolled, because on a GPU the host would wait for each iteration of a `while` loop.
    """
    xp = get_namespace(*low, *high)
    k = get_edge_indices(bin_count, xp).astype(np.int64)
    digit_count = min(bound_bits // 32 + 1, 32)
    terms = xp.stack([*low, *high])[:, None]
    shifted = xp.trunc(terms * 2.0 ** (-32 * np.arange(digit_count)))
    digits = (shifted - xp.trunc(shifted * 2.0**-32) * 2.0**32).astype(np.int64)
    low_digits, high_digits = digits[0] + digits[1], digits[2] + digits[3]
    intercepts, slopes = low_digits * bin_count, high_digits - low_digits

    def append_digit(dividend: Array, digit_index: int) -> Array:
        return (dividend << 32) + intercepts[digit_index] + slopes[digit_index] * k

    # The digits from 2^64 up need no division. If their sum saturates, the edge is beyond any key.
    dividend = 0 * k
    for digit_index in reversed(range(2, digit_count)):
        dividend = append_digit(xp.clip(dividend, -(2**30), 2**30), digit_index)
    wrapped, remainder = xp.divmod(dividend, bin_count)
    approximation = wrapped.astype(np.float64)
    for digit_index, rounding in ((1, 0), (0, bin_count - 1)):
        quotient, remainder = xp.divmod(append_digit(remainder, digit_index) + rounding, bin_count)
        wrapped, approximation = (wrapped << 32) + quotient, approximation * 2.0**32 + quotient
    return _convert_to_integer_keys(wrapped, approximation, dtype)


def build_table(
    thresholds: Thresholds, bin_count: int, low: DoubleDouble, high: DoubleDouble, dtype: np.dtype
) -> Array:
    """Builds the table, and verifies the arithmetic estimate at every threshold."""
    key, is_float = thresholds.key, floats.is_float(dtype)
    xp, float_dtype = get_namespace(key), np.dtype(f"f{key.dtype.itemsize}")
    min_key = np.iinfo(key.dtype).min
    previous_key = xp.where(key == min_key, key, key - 1)
    origin = previous_key[0]
    if is_float:
        shift = -low.high
    else:
        shift = DoubleDouble.from_array(sort_keys.from_key(origin, dtype)).subtract(low)
    scale = (bin_count / high.subtract(low)).astype(float_dtype)
    header = TableHeader.create_empty(key)._replace(
        reachable_count=(~thresholds.overflows).sum(dtype=key.dtype),
        origin=origin,
        shift=floats.to_bits(shift.astype(float_dtype)),
        scale=floats.to_bits(scale),
    )

    def compute_error(probe: Array) -> Array:
        x = sort_keys.from_key(probe, dtype) if is_float else probe
        return compute_position(to_coordinate(x, origin), header) - get_edge_indices(
            bin_count, xp
        ).astype(float_dtype)

    # The position is monotonic, so a small error on both sides of each threshold is a proof.
    underestimate = xp.where(thresholds.overflows, 0, -compute_error(key))
    last_key_below = xp.where(thresholds.overflows, key, previous_key)
    overestimate = xp.where(key == min_key, 0, compute_error(last_key_below))
    errors = xp.maximum(underestimate, overestimate)
    max_error = xp.where(errors <= _MAX_POSITION_ERROR, errors, np.inf).max(initial=0)  # NaN too
    has_fast_path = (max_error < np.inf) & is_scale_safe(scale) & (bin_count <= _MAX_FAST_PATH_BINS)
    # `compute_error` may be compiled to a fused multiply-add, which skips one rounding.
    error_bound = floats.to_bits(max_error + bin_count * np.finfo(float_dtype).eps)
    return pack_table(
        key, header._replace(has_fast_path=has_fast_path, max_position_error=error_bound)
    )
