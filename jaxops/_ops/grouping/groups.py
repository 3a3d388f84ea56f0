"""The jitted implementation of `group_by`."""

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
    inverse, rank = (sharding.reshape_like(x, ids) for x in (outputs.inverse, outputs.rank))
    outputs = outputs._replace(inverse=inverse, rank=rank)
    is_invalid = jnp.any(capacity is not None and capacity < 0)
    return invalid_values.report_and_fill(is_invalid, error_message, outputs)
