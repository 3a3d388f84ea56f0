"""The jitted implementation of `group_by`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.sort.counting import CountingSort, CountingSortOperands, CountingSortOutputs
from jaxops._core import invalid_values, sharding, tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._core.primitive import apply_operation


@tracing.jit_implementation(0, 1, 2)
def group_ids(
    request: ImplementationRequest,
    group_count: int,
    error_message: str | None,
    ids: Array,
    capacity: Array | None,
    where: Array | None,
) -> CountingSortOutputs:
    """`error_message` is set if `capacity` is traced, and so not validated."""
    if capacity is not None:
        capacity = jnp.atleast_1d(sharding.replicate_axes(capacity))
    operation = CountingSort(group_count, tracing.get_default_int(), request)
    keys = sharding.replicate_axes(ids)
    if where is not None or ids.dtype == bool:
        keys = IdentityMapper(group_count).map_ids(keys)  # int32, which holds -1
    if where is not None:
        keys = jnp.where(sharding.replicate_axes(where), keys, -1)
    operands = CountingSortOperands(keys.ravel(), capacity)
    outputs = apply_operation(operation, operands)
    per_id_type = jax.typeof(ids).update(dtype=operation.index_dtype)
    outputs = outputs._replace(
        inverse=sharding.broadcast_like(outputs.inverse.reshape(ids.shape), per_id_type),
        rank=sharding.broadcast_like(outputs.rank.reshape(ids.shape), per_id_type),
    )
    if error_message is None or capacity is None:
        return outputs
    is_invalid = invalid_values.report_invalid((capacity < 0).any(), error_message)
    return CountingSortOutputs(*(invalid_values.fill_invalid(is_invalid, x) for x in outputs))
