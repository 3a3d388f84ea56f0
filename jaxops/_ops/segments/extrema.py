"""The minimum or maximum per segment, as the minimum of integer keys."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core import validation
from jaxops._numerics import floats, sort_keys


@dataclasses.dataclass(frozen=True)
class ExtremumKeys(WeightMapper):
    is_maximum: bool
    reduction = "min"

    def map_weights(self, weights: Array, bin_parameters: object) -> Array:
        """A NaN precedes every other key, so that it propagates."""
        policy = sort_keys.RADIX_KEYS._replace(nan_order="last" if self.is_maximum else "first")
        keys = sort_keys.to_key(weights, policy)
        return self._orient_keys(keys.astype(sort_keys.get_key_dtype(weights.dtype)))

    def _orient_keys(self, keys: Array) -> Array:
        """Converts unsigned order to signed order, reversed for a maximum; or converts back."""
        limits = np.iinfo(keys.dtype)
        return keys ^ (limits.max if self.is_maximum else limits.min)

    def decode_keys(self, keys: Array, dtype: np.dtype) -> Array:
        """The values of `dtype`. An empty segment gets the identity of the reduction."""
        values = sort_keys.from_key(self._orient_keys(keys), dtype, sort_keys.RADIX_KEYS)
        identity = np.array(get_value_range(dtype)[not self.is_maximum], dtype)
        return jnp.where(keys == np.iinfo(keys.dtype).max, identity, values)


def get_value_range(dtype: np.dtype) -> tuple[float, float]:
    if not floats.is_float(dtype):
        return validation.get_integer_range(dtype)
    has_infinity = np.isinf(np.array(np.inf).astype(dtype).astype(np.float64))
    return (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
