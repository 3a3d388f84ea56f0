"""The jitted implementations of `kth_value` and `top_p_threshold`: one radix select each."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.masses import convert_to_masses
from jaxops._algorithms.radix_select.operation import select_ranks
from jaxops._algorithms.radix_select.problem import RankOperands, RankSpec
from jaxops._core import invalid_values, tracing
from jaxops._core.operation import AxisSpec
from jaxops._numerics import floats
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.quantiles import fractions
from jaxops._ops.quantiles.position import CumulativeMassRanks

INVALID_K_MESSAGE = (
    "kth_value: `k` must be from 1 to the number of unmasked elements, and equal along "
    "`axis_name`, got {}. Clip it to that range."
)
_INVALID_P_MESSAGE = "top_p_threshold: `p` must lie in [0, 1], and be equal along `axis_name`"
_MASS_TOLERANCE = 2.0**-22


class RowSpec(NamedTuple):
    options: CountOptions
    keepdims: bool

    def expand_parameters(self, parameters: Array, x: Array, core_rank: int) -> Array:
        """Gives `parameters`, which broadcast to the rows of `x`, the outer axes of `x`."""
        axes = self.options.reduction_axes
        return jnp.expand_dims(
            lax.broadcast_to_rank(parameters, x.ndim - len(axes) + core_rank), axes
        )

    def restore_axes(self, values: Array) -> Array:
        return jnp.expand_dims(values, self.options.reduction_axes if self.keepdims else ())


@dataclasses.dataclass(frozen=True)
class _OrdinalRanks:
    is_descending: bool

    def get_rank_count(self, k: Array) -> int:
        return 1

    def compute_ranks(self, k: Array, element_count: Array) -> Array:
        count = element_count[..., None]
        ranks = jnp.clip(k.astype(np.int64), 1, jnp.maximum(count, 1)).astype(count.dtype) - 1
        return jnp.maximum(count - 1 - ranks, 0) if self.is_descending else ranks


@tracing.jit_implementation(0, 1)
def select_kth(
    spec: RowSpec, is_descending: bool, x: Array, k: Array, where: Array | None
) -> tuple[Array, Array]:
    """The values, and where `k` is invalid."""
    options, count_dtype = spec.options, spec.options.get_count_dtype(x.shape)
    with jax.enable_x64(jax.enable_x64.value or count_dtype == np.int64):
        k = k.astype(f"i{max(4, k.dtype.itemsize)}")  # an unsigned one that wraps was invalid
        if options.axis_name is not None:  # the devices' counts are summed, so they need one `k`
            k, inverted_min = lax.pmax(jnp.stack([k, ~k]), options.axis_name)
            k = jnp.where(k == ~inverted_min, k, 0)
        operands = RankOperands(
            x.astype(np.uint8) if x.dtype == bool else x,
            None if where is None else lax.broadcast_to_rank(where, x.ndim),
            spec.expand_parameters(k[..., None], x, 1),
        )
        rank_spec = RankSpec(_OrdinalRanks(is_descending), count_dtype, options.request, False)
        axes = AxisSpec(x.ndim, options.reduction_axes)
        values, count = select_ranks(rank_spec, axes, options.axis_name, operands)
        is_invalid = (k < 1) | (k > count)
        message = INVALID_K_MESSAGE.format("a traced one that is not")
        values = invalid_values.report_and_fill(is_invalid, message, values[..., 0].astype(x.dtype))
        return spec.restore_axes(values), is_invalid


@tracing.jit_implementation(0)
def select_top_p(spec: RowSpec, logits: Array, p: Array, where: Array | None) -> Array:
    """`p` is from `encode_q`."""
    options, is_invalid_p = spec.options, None
    axes, axis_name = AxisSpec(logits.ndim, options.reduction_axes), options.axis_name
    if fractions.is_traced(p):
        p, is_invalid_p = fractions.check_traced_q(lax.stop_gradient(p), axis_name)
    where = None if where is None else lax.broadcast_to_rank(where, logits.ndim)
    with jax.enable_x64(True):
        x = floats.widen_to_float32(lax.stop_gradient(logits))
        x = x if where is None else jnp.where(where, x, -np.inf)
        # A NaN counts as +inf, since not every `max` propagates it.
        maxima = jnp.where(x != x, np.inf, x).max(
            axes.reduction_axes, keepdims=True, initial=-np.inf
        )
        maxima = maxima if axis_name is None else lax.pmax(maxima, axis_name)
        has_mass = (x > -np.inf) & jnp.isfinite(maxima)
        masses = convert_to_masses(
            jnp.exp(x - maxima), has_mass, _MASS_TOLERANCE, axes, axis_name, options.request
        )
        parameters = spec.expand_parameters(p[..., None, :], logits, 2)
        operands = RankOperands(logits, where, parameters, masses)
        rank_spec = RankSpec(CumulativeMassRanks(True), np.dtype(np.int64), options.request)
        values, total = select_ranks(rank_spec, axes, axis_name, operands)
        values = invalid_values.fill_invalid(total == 0, values[..., 0])
    if is_invalid_p is not None:
        values = invalid_values.report_and_fill(is_invalid_p, _INVALID_P_MESSAGE, values)
    return spec.restore_axes(values)
