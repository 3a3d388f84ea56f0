"""The minimum or maximum per segment, as the minimum of integer keys."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.operation import HistogramOperands, build_problem, run_histogram
from jaxops._core import dispatch, validation
from jaxops._core.operation import AxisName, LoweringContext, Operation, OutputTypes
from jaxops._numerics import floats, radix_keys, sort_keys


class ExtremumKeys(NamedTuple):
    keys: Array


@dataclasses.dataclass(frozen=True)
class SegmentExtremum(Operation[HistogramOperands, ExtremumKeys]):
    """Reduces `weights`. A NaN gets the smallest key, so that it propagates."""

    segment_count: int
    is_maximum: bool
    request: dispatch.ImplementationRequest

    output_class = ExtremumKeys

    def get_output_types(self, operands: HistogramOperands) -> OutputTypes:
        assert operands.weights is not None
        dtype = sort_keys.get_key_dtype(operands.weights.dtype)
        return {"keys": jax.ShapeDtypeStruct((self.segment_count,), dtype)}

    def compute_outputs(
        self, context: LoweringContext, operands: HistogramOperands
    ) -> ExtremumKeys:
        mappers = [IdentityMapper(self.segment_count)]
        problem = build_problem(mappers, context.axes, operands, self._encode_values)
        problem = dataclasses.replace(problem, reduction="min")
        return ExtremumKeys(*run_histogram(problem, target=context.target, request=self.request))

    def reduce_shards(self, outputs: ExtremumKeys, axis_name: AxisName) -> ExtremumKeys:
        return ExtremumKeys(lax.pmin(outputs.keys, axis_name))

    def _encode_values(self, x: Array) -> Array:
        dtype = sort_keys.get_key_dtype(x.dtype)
        keys = self._orient_keys(radix_keys.to_key(x).astype(dtype))
        if floats.is_float(x.dtype):
            return jnp.where(radix_keys.is_nan(x), np.iinfo(dtype).min, keys)
        return keys

    def _orient_keys(self, keys: Array) -> Array:
        """Converts unsigned order to signed order, reversed for a maximum; or converts back."""
        limits = np.iinfo(keys.dtype)
        return keys ^ (limits.max if self.is_maximum else limits.min)

    def decode_keys(self, keys: Array, dtype: np.dtype) -> Array:
        """The values of `dtype`. An empty segment gets the identity of the reduction."""
        values = radix_keys.from_key(sort_keys.to_unsigned(self._orient_keys(keys)), dtype)
        identity = np.array(_get_value_range(dtype)[not self.is_maximum], dtype)
        return jnp.where(keys == np.iinfo(keys.dtype).max, identity, values)


def _get_value_range(dtype: np.dtype) -> tuple[float, float]:
    if not floats.is_float(dtype):
        return validation.get_integer_range(dtype)
    has_infinity = np.isinf(np.array(np.inf).astype(dtype).astype(np.float64))
    return (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
