"""Validates the arguments of `StreamingHistogram.logarithmic`, and computes its edges."""

import math

import jax
import numpy as np

from jaxops._algorithms.binning.edges import MAX_INTERVAL_COUNT
from jaxops._core import tracing, validation

_OP = "StreamingHistogram.logarithmic"
_MIN_RELATIVE_ERROR = 1e-6
_ROUNDING_MARGIN = 2.0**-22  # for the rounding of a quantile to float32
_MAGNITUDE_RANGE = (1e-300, 1e300)  # inside which no edge or estimate is subnormal or overflows


def compute_logarithmic_edges(
    relative_error: float, min_magnitude: float, max_magnitude: float
) -> np.ndarray:
    """Ascending float64 edges. The middle bin holds the magnitudes below `min_magnitude`."""
    error = _validate_number("relative_error", relative_error, _MIN_RELATIVE_ERROR, 0.99)
    low = _validate_number("min_magnitude", min_magnitude, *_MAGNITUDE_RANGE)
    high = _validate_number("max_magnitude", max_magnitude, *_MAGNITUDE_RANGE)
    if low >= high:
        raise validation.RangeError(
            f"{_OP}: `min_magnitude` must be below `max_magnitude`, got {low} and {high}. "
            "Pass them in order."
        )
    ratio = (1 + (error - _ROUNDING_MARGIN)) / (1 - (error - _ROUNDING_MARGIN))
    max_edge_count = math.ceil((math.log(high) - math.log(low)) / math.log(ratio)) + 1
    if 2 * max_edge_count + 1 > MAX_INTERVAL_COUNT:
        raise ValueError(
            f"{_OP}: `relative_error` must need at most {MAX_INTERVAL_COUNT} bins, got {error}, "
            f"which needs {2 * max_edge_count - 1}. Pass a larger one, or closer magnitudes."
        )
    # Unlike `np.geomspace`, multiplication gives the same bits on every host, so histograms merge.
    edges = np.cumprod(np.append(low, np.full(max_edge_count, ratio)))
    edges = np.append(edges[edges < high], high)
    # A bin includes its lower edge, so the middle bin starts just above `-low`.
    return np.concatenate([-edges[:0:-1], [np.nextafter(-low, 0)], edges])


def _validate_number(name: str, value: object, minimum: float, maximum: float) -> float:
    if tracing.is_concrete(value) and np.ndim(value) == 0:  # type: ignore[arg-type]
        value = np.asarray(jax.device_get(value)).item()
    if not isinstance(value, int | float):
        raise TypeError(
            f"{_OP}: `{name}` must be a static real number, got {type(value).__name__}. "
            "Pass a Python number: it determines the number of bins."
        )
    if not minimum <= value <= maximum:
        raise ValueError(
            f"{_OP}: `{name}` must be from {minimum} to {maximum}, got {value}. "
            "Pass a number in that range."
        )
    return float(value)
