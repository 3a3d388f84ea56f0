"""The passes of a mean or a variance. Each sums one float64 term per element."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import subnormal_sums
from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.operation import (
    HistogramOperands,
    HistogramOutputs,
    build_problem,
    run_histogram,
)
from jaxops._core import dispatch
from jaxops._core.operation import AxisName, LoweringContext, Operation, OutputTypes
from jaxops._numerics import floats
from pallas_kernels.histogram.problem import TableView, TileMapper

# "deviation" is from the center, and "square" is its square. The other two are for float64 values:
# "split_value" gives the two sums of `split_subnormal_bins`, and "root_magnitude" is within a
# factor of 2 of `sqrt(abs(x))`, whose sum cannot overflow.
type Term = Literal["deviation", "square", "split_value", "root_magnitude"]

HEADROOM_BITS = 64  # of "split_value", so that no sum overflows
_MAX_SCALE_EXPONENT = 1000


class Center(NamedTuple):
    """The deviation of `x` is `x * scale - mean - residual`. The fields are float64, or omitted."""

    mean: Array | None = None
    residual: Array | None = None
    scale: Array | None = None  # a power of two, so that no square overflows or underflows


def select_scale(root_magnitude_sums: Array) -> Array:
    exponent = -2 * floats.get_exponent(root_magnitude_sums)
    exponent = jnp.clip(exponent, -_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)
    return floats.make_power_of_two(exponent, np.float64)


def compute_deviations(x: Array, center: Center) -> Array:
    """Elementwise. 64-bit integers need an integer `center.mean`."""
    mean, residual, scale = center
    if x.dtype.itemsize == 8 and not floats.is_float(x.dtype):
        assert mean is not None
        # Float64 holds each half exactly, so only a difference of over 53 bits is rounded.
        result = (floats.to_float64(x >> 32 << 32) - mean) + floats.to_float64(x & 2**32 - 1)
    else:
        result = floats.to_float64(x) if scale is None else _apply_scale(x, scale)
        result = result if mean is None else result - mean
    return result if residual is None else result - residual


def _apply_scale(x: Array, scale: Array) -> Array:
    """`x * scale` for float64 `x`, which may be subnormal."""
    info = np.finfo(np.float64)
    is_subnormal, ulps = floats.to_subnormal_ulps(x, np.float64)
    ulp_scale_bits = floats.to_bits(scale) + (info.minexp - info.nmant << info.nmant)
    scale = jnp.where(is_subnormal, floats.from_bits(jnp.maximum(ulp_scale_bits, 0)), scale)
    return floats.multiply_unfused(jnp.where(is_subnormal, ulps, x), scale)


def _estimate_root_magnitude(x: Array) -> Array:
    """Halves the exponent."""
    magnitude_bits = floats.to_bits(x) & np.iinfo(np.int64).max
    return floats.from_bits((magnitude_bits >> 1) + (1023 << 51))


class TermOperands(NamedTuple):
    inputs: HistogramOperands
    center: Center  # `[..., segment_count]`, of size 1 along the reduction axes


@dataclasses.dataclass(frozen=True)
class TermSum(Operation[TermOperands, HistogramOutputs]):
    segment_count: int
    term: Term
    request: dispatch.ImplementationRequest

    output_class = HistogramOutputs

    def get_output_types(self, operands: TermOperands) -> OutputTypes:
        size = self.segment_count * (2 if self.term == "split_value" else 1)
        return {"sums": jax.ShapeDtypeStruct((size,), np.float64)}

    def compute_outputs(self, context: LoweringContext, operands: TermOperands) -> HistogramOutputs:
        mappers = [IdentityMapper(self.segment_count)]
        inputs = build_problem(mappers, context.axes, operands.inputs, lambda x: x)
        center_terms, center_tree = jax.tree.flatten(operands.center)

        def bind_center(tables: Sequence[TableView]) -> TileMapper:
            mapper = inputs.bind_tables([])

            def map_tiles(tiles: Sequence[Array], use_fast_path: bool) -> tuple[Array, Array]:
                indices, values = mapper.map_tiles(tiles, use_fast_path)
                assert values is not None
                valid_indices = jnp.minimum(indices, inputs.bin_count - 1)
                entries = [floats.from_bits(table.take(valid_indices)) for table in tables]
                return indices, self._compute_terms(values, center_tree.unflatten(entries))

            return mapper._replace(map_tiles=map_tiles)

        problem = dataclasses.replace(
            inputs,
            tables=tuple(map(floats.to_bits, center_terms)),  # the kernels' tables hold integers
            bind_tables=bind_center,
            dtype=np.dtype(np.float64),
        )
        if self.term == "split_value":
            problem = subnormal_sums.split_subnormal_bins(problem, HEADROOM_BITS)
        return HistogramOutputs(
            *run_histogram(problem, target=context.target, request=self.request)
        )

    def _compute_terms(self, values: Array, center: Center) -> Array:
        if self.term == "root_magnitude":
            return _estimate_root_magnitude(values)
        deviations = compute_deviations(values, center)
        return deviations * deviations if self.term == "square" else deviations

    def reduce_shards(self, outputs: HistogramOutputs, axis_name: AxisName) -> HistogramOutputs:
        return HistogramOutputs(lax.psum(outputs.sums, axis_name))
