"""The jitted implementation of `top_k`. Shards exchange only their own best `k` elements."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxops._core import sharding, tracing
from jaxops._core.operation import AxisName, AxisSpec, CollectiveOperation, LoweringContext, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.indexing import gather_values
from jaxops._ops.counting.counts import CountOptions
from jaxops._ops.segments.extrema import get_value_range
from jaxops._ops.top_k.ranking import Rows, find_best_indices


class TopKSpec(NamedTuple):
    k: int
    is_largest_best: bool
    index_dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _TopK(CollectiveOperation[Rows, tuple[Array, Array]]):
    """The last outer axis is reduced."""

    spec: TopKSpec

    def get_output_types(self, operands: Rows) -> Any:
        dtypes = operands.x.dtype, self.spec.index_dtype
        return tuple(jax.ShapeDtypeStruct((self.spec.k,), dtype) for dtype in dtypes)

    def compute_outputs(self, context: LoweringContext, operands: Rows) -> tuple[Array, Array]:
        k, is_largest_best, index_dtype = self.spec
        shape = context.axes.get_shape(operands)
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), operands)
        indices = find_best_indices(rows, k, is_largest_best, context.target).astype(index_dtype)
        worst = np.array(get_value_range(rows.x.dtype)[not is_largest_best], rows.x.dtype)
        return gather_values(rows.x, indices, jnp.asarray(worst)), indices

    def compute_across_shards(
        self, axes: AxisSpec, operands: Rows, axis_name: AxisName, target: Target | None
    ) -> tuple[Array, Array]:
        values, indices = apply_operation(self, operands, axes, target=target)
        start = _get_shard_start(axes.get_row_length(operands), axis_name, indices.dtype)
        indices = sharding.gather_shards(jnp.where(indices < 0, -1, start + indices), axis_name)
        # As integers, the values keep their bits in a collective.
        words = sharding.gather_shards(floats.to_words(values), axis_name)
        candidates = Rows(floats.from_words(words, values.dtype), indices >= 0)
        values, positions = apply_operation(self, candidates, axes, target=target)
        return values, gather_values(indices, positions, jnp.full((), -1, indices.dtype))


def _get_shard_start(length: int, axis_name: AxisName, dtype: np.dtype) -> Array:
    return lax.axis_index(axis_name).astype(dtype) * length


@tracing.jit_implementation(0, 1)
def select_top_k(
    spec: TopKSpec, options: CountOptions, x: Array, where: Array | None
) -> tuple[Array, ...]:
    (axis,) = options.reduction_axes
    rows = jax.tree.map(
        lambda y: jnp.moveaxis(lax.broadcast_to_rank(y, x.ndim), axis, -1), Rows(x, where)
    )
    return tuple(jnp.moveaxis(y, -1, axis) for y in _select_rows(spec, options.axis_name, rows))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _select_rows(spec: TopKSpec, axis_name: AxisName, rows: Rows) -> tuple[Array, Array]:
    axes = AxisSpec(rows.x.ndim, (rows.x.ndim - 1,))
    return apply_operation(_TopK(spec), rows, axes, axis_name=axis_name)


@_select_rows.defjvp
@tracing.use_standard_promotion()
def _compute_top_k_jvp(
    spec: TopKSpec, axis_name: AxisName, primals: tuple[Rows], tangents: tuple[Rows]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The tangent is a gather, in which each shard contributes the elements that it holds."""
    values, indices = outputs = _select_rows(spec, axis_name, *primals)
    if not floats.is_float(values.dtype):
        return outputs, jax.tree.map(zero_from_primal, outputs)

    def gather_tangent(tangent: Array, indices: Array) -> Array:
        if axis_name is not None:
            indices -= _get_shard_start(tangent.shape[-1], axis_name, indices.dtype)
        gathered = gather_values(tangent, indices, jnp.zeros((), tangent.dtype), is_tangent=True)
        return gathered if axis_name is None else lax.psum(gathered, axis_name)

    gather = gather_tangent
    if sharding.has_explicit_axes([jax.typeof(values)]):
        gather = jax.sharding.auto_axes(gather, out_sharding=jax.typeof(values).sharding)
    return outputs, (gather(tangents[0].x, indices), zero_from_primal(indices))
