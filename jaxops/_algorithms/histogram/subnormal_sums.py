"""Sums floats where arithmetic may read subnormals as 0, and no wider dtype can hold them.

Each sum becomes two: one of the normal weights, and one of the near-subnormal weights, scaled up.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import tracing
from jaxops._core.operation import AxisName
from jaxops._numerics import floats
from jaxops._numerics.scaled_float import ScaledFloat
from pallas_kernels.histogram.problem import HistogramProblem, TableView, TileMapper

_SCALE_EXPONENT = 64  # makes every float32 and float64 subnormal normal


def _is_near_subnormal(x: Array, headroom_bits: int = 0) -> Array:
    """Larger weights cannot cancel to a subnormal."""
    return abs(x) < np.finfo(x.dtype).tiny / np.finfo(x.dtype).eps * 2.0**headroom_bits


def split_subnormal_bins(problem: HistogramProblem, headroom_bits: int = 0) -> HistogramProblem:
    """Doubles the bins. The second half sums the scaled near-subnormal weights.

    The first half sums the others divided by `2**headroom_bits`, which prevents an overflow.
    """

    def bind_tables(tables: Sequence[TableView]) -> TileMapper:
        mapper = problem.bind_tables(tables)

        def map_tiles(tiles: Sequence[Array], use_fast_path: bool) -> tuple[Array, Array]:
            indices, weights = mapper.map_tiles(tiles, use_fast_path)
            assert weights is not None
            is_scaled = _is_near_subnormal(weights, headroom_bits)
            normal = (
                floats.multiply_unfused(weights, 2.0**-headroom_bits) if headroom_bits else weights
            )
            is_offset = is_scaled | (indices == problem.bin_count)
            return (
                jnp.where(is_offset, indices + problem.bin_count, indices),
                jnp.where(is_scaled, floats.to_float64(weights, _SCALE_EXPONENT), normal),
            )

        return mapper._replace(map_tiles=map_tiles)

    return dataclasses.replace(problem, bind_tables=bind_tables, bin_count=2 * problem.bin_count)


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
