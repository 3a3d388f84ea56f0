"""Sums floats where arithmetic may read subnormals as 0, and no wider dtype can hold them.

Each sum becomes two: one of the normal weights, and one of the near-subnormal weights, scaled up.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core import tracing
from jaxops._core.operation import AxisName
from jaxops._numerics import floats
from jaxops._numerics.scaled_float import ScaledFloat

_SCALE_EXPONENT = 64  # makes every float32 and float64 subnormal normal


def _is_near_subnormal(x: Array, headroom_bits: int = 0) -> Array:
    """Larger weights cannot cancel to a subnormal."""
    return abs(x) < np.finfo(x.dtype).tiny / np.finfo(x.dtype).eps * 2.0**headroom_bits


@dataclasses.dataclass(frozen=True)
class SplitSubnormals(WeightMapper):
    """The second sum has the scaled near-subnormal float64 weights, and the first the others."""

    headroom_bits: int = 0  # the first sum is divided by this power of two, to prevent an overflow
    sums_per_bin = 2

    def select_second_sum(self, weights: Array) -> Array:
        return _is_near_subnormal(floats.widen_float(weights, np.float64), self.headroom_bits)

    def map_weights(self, weights: Array, bin_parameters: object) -> Array:
        normal = wide = floats.widen_float(weights, np.float64)
        if self.headroom_bits:
            normal = floats.multiply_unfused(wide, 2.0**-self.headroom_bits)
        scaled = floats.to_float64(wide, _SCALE_EXPONENT)
        return jnp.where(self.select_second_sum(wide), scaled, normal)


def merge_subnormal_sums(normal: Array, scaled: Array, headroom_bits: int = 0) -> ScaledFloat:
    is_small = abs(normal) < 1  # a larger sum absorbs `scaled`
    return ScaledFloat(
        jnp.where(is_small, normal * 2.0 ** (_SCALE_EXPONENT + headroom_bits) + scaled, normal),
        jnp.where(is_small, np.int32(-_SCALE_EXPONENT), np.int32(headroom_bits)),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def psum(sums: Array, axis_name: AxisName) -> Array:
    is_scaled = _is_near_subnormal(sums)
    scaled = jnp.where(is_scaled, ScaledFloat.from_array(sums, _SCALE_EXPONENT).to_array(), 0)
    partial_sums = jnp.stack([jnp.where(is_scaled, 0, sums), scaled])
    return merge_subnormal_sums(*lax.psum(partial_sums, axis_name)).to_array()


@psum.defjvp
@tracing.use_standard_promotion()
def _compute_psum_jvp(
    axis_name: AxisName, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return psum(primals[0], axis_name), lax.psum(tangents[0], axis_name)
