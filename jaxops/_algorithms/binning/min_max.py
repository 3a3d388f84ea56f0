"""The smallest and largest finite, unmasked value, in one pass."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import padding, tracing
from jaxops._core.operation import AxisName, AxisSpec, LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys

_MAX_HOST_SIZE = 1 << 16  # copying this many ids to the host is faster than another dispatch


class Column(NamedTuple):
    """The data from which an automatic range is taken."""

    points: Array  # the last axis has the columns
    where: Array | None = None
    axis_name: AxisName = None
    column_index: int = 0


class _Operands(NamedTuple):
    data: Array
    mask: Array | None
    is_required: Array | None  # if False, the pass over the data may be skipped


@dataclasses.dataclass(frozen=True)
class _MinMax(Operation[_Operands, Array]):
    column_index: int

    is_piecewise_constant = True  # integer keys; the caller differentiates the bounds

    def get_output_types(self, operands: _Operands) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2,), sort_keys.get_key_dtype(operands.data.dtype))

    def compute_outputs(self, context: LoweringContext, operands: _Operands) -> Array:
        axes, dtype = context.axes, sort_keys.get_key_dtype(operands.data.dtype)
        shape, identity = axes.get_shape(operands), np.array(np.iinfo(dtype).max, dtype)

        def reduce_keys() -> Array:
            x = operands.data[..., self.column_index]
            key = sort_keys.to_key(x)
            is_kept = jnp.isfinite(floats.widen_to_float32(x)) if floats.is_float(x.dtype) else True
            if operands.mask is not None:
                is_kept &= operands.mask
            keys = [jnp.broadcast_to(jnp.where(is_kept, k, identity), shape) for k in (key, ~key)]
            if context.target.is_unpartitioned:  # one reduction reads the data once
                minima = lax.reduce(keys, [identity] * 2, _compute_minima, axes.reduction_axes)
            else:  # but XLA's partitioner would combine its shards with an all-gather
                minima = [k.min(axes.reduction_axes, initial=identity) for k in keys]
            return jnp.stack(minima, axis=-1)

        if operands.is_required is None or not context.target.has_cheap_conditionals:
            return reduce_keys()
        empty = jnp.full((*context.batch_shape, 2), identity)
        return lax.cond(operands.is_required.any(), reduce_keys, lambda: empty)

    def reduce_shards(self, outputs: Array, axis_name: AxisName) -> Array:
        return lax.pmin(outputs, axis_name)


def _compute_minima(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    return list(map(lax.min, a, b))


def compute_min_max(data: Column, is_required: Array | None = None, batch_rank: int = 0) -> Array:
    """`[min_key, ~max_key]` of one column. Both are minima, so one `pmin` combines shards.

    The last `batch_rank` axes before the column axis are not reduced.
    """
    rank = data.points.ndim - 1
    flags = jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank), (data.where, is_required))
    operands, axes = _Operands(data.points, *flags), AxisSpec(rank, tuple(range(rank - batch_rank)))
    return apply_operation(_MinMax(data.column_index), operands, axes, axis_name=data.axis_name)


def decode_min_max(keys: Array, dtype: DTypeLike) -> tuple[Array, Array, Array]:
    """The minimum and maximum in the result of `compute_min_max`, and whether there was none."""
    min_key, max_key = keys[0], ~keys[1]
    return sort_keys.from_key(min_key, dtype), sort_keys.from_key(max_key, dtype), min_key > max_key


def get_id_range(ids: Array, where: Array | None = None) -> tuple[int, int]:
    """The minimum and maximum of concrete, unmasked ids, or (0, -1) if there is none."""
    is_small = ids.size <= _MAX_HOST_SIZE and getattr(ids, "is_fully_addressable", True)
    if is_small or padding.is_in_host_memory(ids):
        with jax.transfer_guard_device_to_host("allow"):
            values = np.asarray(ids)
            if where is not None:
                values = values[np.broadcast_to(where, values.shape)]
        return (int(values.min()), int(values.max())) if values.size else (0, -1)
    with tracing.eager_if_concrete():
        low, high, is_empty = jax.device_get(_compute_id_range(ids, where))
    return (0, -1) if is_empty else (int(low), int(high))


@tracing.jit_implementation()
def _compute_id_range(ids: Array, where: Array | None) -> tuple[Array, Array, Array]:
    return decode_min_max(compute_min_max(Column(ids[..., None], where)), ids.dtype)
