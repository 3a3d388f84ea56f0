"""The first index of each segment's minimum or maximum."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics import sort_keys
from jaxops._ops.segments.reductions import Segments


def find_extremum_indices(
    segments: Segments, values: Array, is_maximum: bool, dtype: np.dtype
) -> Array:
    """As in NumPy, a NaN is the extremum and -0.0 ties with 0.0. An empty segment gets -1."""
    policy = sort_keys.KeyPolicy(nan_order="last" if is_maximum else "first")
    keys = sort_keys.to_key(lax.stop_gradient(values), policy)
    is_tied = keys == segments.gather_results(segments.find_extrema(keys, is_maximum))
    count, no_index = math.prod(segments.ids.shape), dtype.type(np.iinfo(dtype).max)
    indices = jnp.arange(count, dtype=dtype).reshape(segments.ids.shape)
    if (axis_name := segments.options.axis_name) is not None:
        indices += lax.axis_index(axis_name).astype(dtype) * count
    first = segments.find_extrema(jnp.where(is_tied, indices, no_index), is_maximum=False)
    return jnp.where(first == no_index, -1, first)
