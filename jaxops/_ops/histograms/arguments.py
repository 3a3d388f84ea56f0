"""Validates the `bins`, `min` and `max` of a histogram."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinArrays, BinSpec
from jaxops._algorithms.binning.edges import MAX_INTERVAL_COUNT
from jaxops._core import tracing, validation
from jaxops._core.validation import RangeError
from jaxops._numerics import double_double


def validate_bins(
    op: str, bins: Any, low: Any, high: Any, range_name: str = "`min` and `max`"
) -> tuple[BinSpec, BinArrays]:
    """Validates a bin count with bounds, or edges. Two Nones or two zeros mean automatic bounds."""
    lacks_min, lacks_max = low is None and high is not None, high is None and low is not None
    low, high = _validate_bound(op, range_name, low), _validate_bound(op, range_name, high)
    is_traced = not (tracing.is_concrete(low) and tracing.is_concrete(high))
    if isinstance(bins, list | tuple | range) or getattr(bins, "ndim", 0) > 0:
        if is_traced or low or high:
            raise ValueError(
                f"{op}: {range_name} cannot go with edges in `bins`, got {low} and {high}. "
                "Pass either edges, or a count and a range."
            )
        return _validate_edges(op, bins)
    bins = validation.validate_static_int(op, "bins", bins)
    bins = validation.validate_size(op, "bins", bins, minimum=1, maximum=MAX_INTERVAL_COUNT)
    if lacks_max:
        raise RangeError(
            f"{op}: {range_name} must include an upper bound, got {low} and None. Pass `max` too."
        )
    if lacks_min and not is_traced and high <= 0:
        raise RangeError(
            f"{op}: {range_name} must include a lower bound unless `max` is positive, got None "
            f"and {high}. Pass `min` too: it defaults to 0."
        )
    may_be_automatic = not (lacks_min or any(tracing.is_concrete(x) and x for x in (low, high)))
    if is_traced:
        disorder = "`max <= 0` without `min`" if lacks_min else "`min > max`"
        message = (
            f"{op}: {range_name} must be finite and in order, got an infinity, a NaN or "
            f"{disorder}. Check how the bounds are computed."
        )
        bounds = (
            _encode_bound(op, range_name, x) if tracing.is_concrete(x) else x for x in (low, high)
        )
        return BinSpec(bins, False, may_be_automatic, message), BinArrays(None, *bounds)
    if may_be_automatic:
        return BinSpec(bins, uses_data_range=True), BinArrays()
    return BinSpec(bins), BinArrays(None, *_encode_range(op, range_name, low, high))


def _validate_bound(op: str, name: str, x: Any) -> Any:
    """A Python number, or a traced scalar. None is 0."""
    if x is None or type(x) in (int, float):
        return x or 0
    if isinstance(x, int | float) and not isinstance(x, bool):  # JAX and NumPy subclass these
        return int(x) if isinstance(x, int) else float(x)
    if jax.export.is_symbolic_dim(x):
        return jnp.asarray(x)
    is_array = isinstance(x, Array | np.ndarray | np.generic)
    if not is_array or x.ndim or validation.get_kind(x.dtype) not in validation.NUMBER_KINDS:
        raise TypeError(
            f"{op}: {name} must be real scalars, got {validation.describe_value(x)}. "
            "Pass numbers, and use `jax.vmap` for a range per row."
        )
    return jax.device_get(x).item() if tracing.is_concrete(x) else x


def _encode_bound(op: str, name: str, x: int | float) -> Any:
    if abs(x) > sys.float_info.max or math.isnan(x):
        raise RangeError(f"{op}: {name} must be finite, got {x}. Pass edges for an open-ended bin.")
    words = double_double.encode_number(x)
    if words is None:
        raise RangeError(f"{op}: {name} must fit in 106 bits, got {x}. Pass a float.")
    return words


@functools.lru_cache(maxsize=256)
def _encode_range(op: str, name: str, low: int | float, high: int | float) -> Any:
    words = _encode_bound(op, name, low), _encode_bound(op, name, high)
    if low > high:
        raise RangeError(f"{op}: {name} must be in order, got {low} and {high}. Swap them.")
    return words


def _validate_edges(op: str, edges: Any) -> tuple[BinSpec, BinArrays]:
    edges = validation.validate_array_like(op, "bins", edges, validation.NUMBER_KINDS)
    validation.validate_static_int(op, "len(bins)", edges.size)
    if edges.ndim != 1 or not 2 <= edges.size <= MAX_INTERVAL_COUNT + 1:
        raise ValueError(
            f"{op}: edges in `bins` must be 1-d, from 2 to {MAX_INTERVAL_COUNT + 1} of them, "
            f"got shape {edges.shape}. Pass one more edge than there are bins."
        )
    message = f"{op}: edges in `bins` must not decrease or be NaN, got {{}}. Sort them."
    if not tracing.is_concrete(edges):
        message = message.format("a decreasing pair or a NaN")
        return BinSpec(edges.size - 1, True, False, message), BinArrays(edges)
    values = jax.device_get(edges)
    in_order = values[1:] >= values[:-1]
    if not in_order.all():
        first = in_order.argmin()
        raise ValueError(message.format(f"{values[first]} then {values[first + 1]}"))
    return BinSpec(edges.size - 1, True), BinArrays(edges)
