"""Evenly spaced edges that equal `np.linspace`'s bit for bit, on every platform."""

from types import ModuleType

import numpy as np
from jax import Array, lax

from jaxops._numerics import floats
from jaxops._numerics.namespace import get_namespace

MAX_INTERVAL_COUNT = 2**26  # see `_multiply_exactly`
_SCALE_EXPONENT = 600  # scales tiny bounds out of the subnormal range


def round_intermediate(x: Array, in_float32: Array | bool) -> Array:
    """If `in_float32`, rounds the mantissa of float64 `x` as float32 would, without overflow."""
    if in_float32 is False:
        return x
    rounded = lax.reduce_precision(x, exponent_bits=11, mantissa_bits=23)
    return get_namespace(rounded).where(in_float32, rounded, x)


def _multiply_exactly(index: Array, step: Array) -> Array:
    """`index * step` as a sum of two exact products, which a fused multiply-add cannot change."""
    step_high = floats.from_bits(floats.to_bits(step) & -(2**27))
    return index * step_high + index * (step - step_high)


def get_padded_edge_count(bin_count: int) -> int:
    """Even: XLA on the CPU halves a long loop, and vectorises it only if the halves are equal."""
    return bin_count + 2 - bin_count % 2


def get_edge_indices(bin_count: int, xp: ModuleType) -> Array:
    """Each edge's index. The last is repeated as padding."""
    return xp.minimum(xp.arange(get_padded_edge_count(bin_count), dtype=np.int32), bin_count)


def compute_even_edges(
    low: Array, high: Array, bin_count: int, dtype: np.dtype, in_float32: Array | bool
) -> Array:
    """A finite edge of `dtype` for each of `get_edge_indices`, from float64 bounds."""
    xp = get_namespace(low, high)
    max_magnitude = xp.maximum(abs(low), abs(high))
    is_tiny = max_magnitude < 2.0**-500
    scale = xp.where(max_magnitude > 2.0**1021, 0.25, 1.0)  # or the span could overflow
    start, stop = (
        xp.where(is_tiny, floats.to_float64(x, _SCALE_EXPONENT), x * scale) for x in (low, high)
    )

    def round_result(x: Array) -> Array:
        return round_intermediate(x, in_float32)

    span, index = round_result(stop - start), get_edge_indices(bin_count, xp)
    # The select changes no value. XLA would multiply by the reciprocal of a constant divisor.
    step = round_result(span / round_result(xp.where(span == span, float(bin_count), span)))
    distance = round_result(_multiply_exactly(round_result(index.astype(np.float64)), step))
    edges = xp.minimum(round_result(distance + start), stop)

    if dtype == np.float64:
        tiny_edges = floats.from_float64(edges, dtype, _SCALE_EXPONENT)
        edges = xp.where(is_tiny, tiny_edges, edges * (1 / scale))
    else:
        edges = edges * xp.where(is_tiny, 0.0, 1 / scale)
    edges = xp.where(index == 0, low, xp.where(index == bin_count, high, edges))
    limit = float(np.finfo(dtype).max)
    return floats.from_float64(xp.where(abs(edges) > limit, xp.sign(edges) * limit, edges), dtype)
