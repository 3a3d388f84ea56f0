"""Quantiles of a streaming histogram, in float64 so that a tail of one in 2^50 is resolved."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.edges import compute_even_edges
from jaxops._algorithms.totals.count_encoding import Totals
from jaxops._core.operation import LoweringContext, Operation, OutputTypes
from jaxops._numerics import floats
from jaxops._numerics.double_double import DoubleDouble

_FLOAT64 = np.dtype(np.float64)


class QuantileOperands(NamedTuple):
    totals: Totals  # [below, *counts, above]
    value_words: Array  # the edges or the two bounds
    is_logarithmic: Array
    q_words: Array


class Quantiles(NamedTuple):
    values: Array
    is_invalid: Array  # `q` is outside [0, 1]


@dataclasses.dataclass(frozen=True)
class InterpolateQuantiles(Operation[QuantileOperands, Quantiles]):
    has_edges: bool
    q_epsilon: float  # of the dtype that `q` was given in
    dtype: np.dtype

    output_class = Quantiles
    runs_per_shard = False

    def get_output_types(self, operands: QuantileOperands) -> OutputTypes:
        shape = operands.q_words.shape[-2:-1]
        return {
            "values": jax.ShapeDtypeStruct(shape, self.dtype),
            "is_invalid": jax.ShapeDtypeStruct(shape, bool),
        }

    def compute_outputs(self, context: LoweringContext, operands: QuantileOperands) -> Quantiles:
        return context.axes.map_rows(self._interpolate_row, operands)

    def _interpolate_row(self, operands: QuantileOperands) -> Quantiles:
        counts, q = (
            operands.totals.to_float(_FLOAT64),
            DoubleDouble.from_words(operands.q_words).high,
        )
        inclusive_sum = jnp.cumsum(counts)
        rank = q * inclusive_sum[-1]
        # Rounding error must not move an integer rank, such as 0.07 * 100, to the next bin.
        rank = jnp.where(abs(rank - rank.round()) <= self.q_epsilon * rank, rank.round(), rank)
        # Rank 0 belongs to the first non-empty bin.
        index = jnp.searchsorted(inclusive_sum, jnp.maximum(rank, 0.5))
        fraction = 1 - (inclusive_sum[index] - rank) / counts[index]
        edges = self._decode_edges(operands.value_words, counts.size - 2)
        edges = jnp.pad(edges, 1, constant_values=(-np.inf, np.inf))
        left, right = edges[index], edges[index + 1]
        linear = jnp.clip(left * (1 - fraction) + right * fraction, left, right)
        # The harmonic mean has the same relative error at both edges of a geometric bin.
        harmonic = jnp.where((left < 0) & (right > 0), 0, left * (2 / (1 + left / right)))
        inside = jnp.where(operands.is_logarithmic, harmonic, linear)
        value = jnp.where(jnp.isinf(left), left, jnp.where(jnp.isinf(right), right, inside))
        value = jnp.where(inclusive_sum[-1] > 0, value, np.nan)
        return Quantiles(floats.from_float64(value, self.dtype), ~((q >= 0) & (q <= 1)))

    def _decode_edges(self, value_words: Array, bin_count: int) -> Array:
        values = DoubleDouble.from_words(value_words).high
        if self.has_edges:
            return values
        return compute_even_edges(values[0], values[1], bin_count, _FLOAT64, False)[: bin_count + 1]
