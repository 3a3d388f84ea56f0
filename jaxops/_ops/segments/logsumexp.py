"""The logarithm of each segment's sum of exponentials. JAX derives its derivatives."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._numerics import floats, sort_keys
from jaxops._ops.segments.reductions import Segments


def compute_logsumexp(segments: Segments, values: Array, dtype: np.dtype) -> Array:
    """Each term is relative to its segment's maximum, so none overflows."""
    if floats.is_float(values.dtype):
        values = values.astype(dtype)
        shifts = segments.find_extrema(lax.stop_gradient(values), is_maximum=True)
        shifts = jnp.where(jnp.isfinite(shifts), shifts, 0)
        exponents = values - segments.gather_results(shifts)
    else:  # the difference is taken before it is rounded
        keys = sort_keys.to_key(values)
        max_keys = segments.find_extrema(keys, is_maximum=True)
        exponents = -sort_keys.to_unsigned(segments.gather_results(max_keys) - keys).astype(dtype)
        shifts = sort_keys.from_key(max_keys, values.dtype).astype(dtype)
    # The NaN or overflow of a dropped element must not reach the gradient.
    count = segments.segment_count
    is_kept = IdentityMapper(count).clamp_ids(segments.ids) < count
    is_kept = is_kept if segments.where is None else is_kept & segments.where
    sums = segments.sum_differentiably(jnp.exp(jnp.where(is_kept, exponents, 0)))
    return jnp.where(sums == 0, -np.inf, jnp.log(jnp.where(sums == 0, 1, sums)) + shifts)
