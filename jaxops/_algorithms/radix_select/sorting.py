"""Selection by sorting the keys, for short rows that lie on one device."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.radix_select.problem import Selected, SelectionOperands, SelectionSpec
from jaxops._core import invalid_values
from jaxops._core.operation import AxisSpec
from jaxops._numerics import floats, radix_keys
from jaxops._numerics.indexing import take
from jaxops._ops.quantiles.position import Position
from pallas_kernels.sizes import is_static

# Measured on the CPU: XLA's fixed cost per sorted row dominates below this.
_MAX_NETWORK_LENGTH = 4


def _sort_rows(rows: Array) -> Array:
    length = rows.shape[-1]
    if not is_static(length) or length > _MAX_NETWORK_LENGTH:
        return lax.sort(rows, is_stable=False)
    columns = jnp.split(rows, length, axis=-1)
    for step in range(length):  # an odd-even transposition network
        for i in range(step % 2, length - 1, 2):
            pair = columns[i : i + 2]
            columns[i : i + 2] = lax.min(*pair), lax.max(*pair)
    return jnp.concatenate(columns, axis=-1)


def select_by_sorting(spec: SelectionSpec, axes: AxisSpec, operands: SelectionOperands) -> Selected:
    x, mask, q = operands
    key, is_float = radix_keys.to_key(x), floats.is_float(x.dtype)
    if is_float:  # NaNs sort first, and masked elements last
        key = jnp.where(radix_keys.is_nan(x), 0, key)
    if mask is not None:
        key = jnp.where(mask, key, ~np.zeros((), key.dtype))
    row_length = math.prod(key.shape[axis] for axis in axes.reduction_axes)
    rows = key.transpose(*axes.batch_axes, *axes.reduction_axes)
    rows = rows.reshape(*rows.shape[: len(axes.batch_axes)], row_length)
    rows = _sort_rows(rows)
    if mask is None:
        element_count = jnp.full((), row_length, spec.count_dtype)
    else:
        element_count = jnp.broadcast_to(mask, key.shape).sum(axes.reduction_axes, spec.count_dtype)
    ranks = Position(q.squeeze(axes.reduction_axes), element_count).compute_ranks(spec.method)
    values = radix_keys.from_key(take(rows[..., None, :], ranks), x.dtype)
    if is_float:
        values = invalid_values.fill_invalid(rows[..., :1] == 0, values)
    return Selected(values, jnp.broadcast_to(element_count, values.shape[:-1]))
