"""Gathers and scatters without `jax.numpy`'s index normalisation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static


def take(table: Array, index: Array) -> Array:
    """`table[..., index]` elementwise: the table's leading axes broadcast against `index`.

    XLA clamps an index that is out of bounds. Along trailing axes on which only the table varies,
    it copies whole rows.
    """
    rank = max(index.ndim, table.ndim - 1)
    table, index = lax.broadcast_to_rank(table, rank + 1), lax.broadcast_to_rank(index, rank)
    outer_rank = rank
    while outer_rank and index.shape[outer_rank - 1] == 1 and table.shape[outer_rank - 1] != 1:
        outer_rank -= 1
    rows = jnp.moveaxis(table, -1, outer_rank)
    index = index.reshape(index.shape[:outer_rank])
    batch_axes = [axis for axis in range(outer_rank) if rows.shape[axis] != 1]
    index = jnp.broadcast_to(index, jnp.broadcast_shapes(index.shape, rows.shape[:outer_rank]))
    rows = rows.squeeze([axis for axis in range(outer_rank) if axis not in batch_axes])
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(outer_rank, rank)),
        collapsed_slice_dims=(len(batch_axes),),
        start_index_map=(len(batch_axes),),
        operand_batching_dims=tuple(range(len(batch_axes))),
        start_indices_batching_dims=tuple(batch_axes),
    )
    sizes = (1,) * (len(batch_axes) + 1) + table.shape[outer_rank:rank]
    return lax.gather(rows, index[..., None], numbers, sizes, mode="promise_in_bounds")


def gather_values(
    values: Array, indices: Array, fill_value: Array, is_tangent: bool = False
) -> Array:
    """`values[..., indices]`, row by row, with `fill_value` where an index is out of bounds.

    A JVP rule must set `is_tangent`, since JAX cannot transpose a gather of bit patterns.
    """
    length = values.shape[-1]
    if length == 0:
        return jnp.broadcast_to(fill_value, (*values.shape[:-1], indices.shape[-1]))
    # `checkify` would report an index that only the gather clamps.
    clamped = jnp.clip(lax.broadcast_to_rank(indices, values.ndim), 0, length - 1)
    has_bit_patterns = jnp.issubdtype(values.dtype, jnp.inexact) and not is_tangent
    gathered = (_take_bit_patterns if has_bit_patterns else _take_in_bounds)(values, clamped)
    return jnp.where((indices >= 0) & (indices < length), gathered, fill_value)


def _take_in_bounds(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, -1, mode="clip", wrap_negative_indices=False)


@jax.custom_jvp
def _take_bit_patterns(x: Array, index: Array) -> Array:
    """Gathers floats as integers.

    XLA partitions a gather into a sum over the shards, which as floats would change subnormals,
    -0.0 and NaN payloads.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(*(_take_bit_patterns(part, index) for part in (x.real, x.imag)))
    return floats.from_words(_take_in_bounds(floats.to_words(x), index), x.dtype)


@_take_bit_patterns.defjvp
def _compute_take_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _take_bit_patterns(*primals), _take_in_bounds(tangents[0], primals[1])


def count_leading(
    is_true: Callable[[Array], Array],
    length: int | Array,
    lower_bounds: Array,
    max_distance: int,
    is_unrolled: bool = False,
) -> Array:
    """A binary search for how many indices below `length` satisfy `is_true`. Those come first.

    Each result is at most `max_distance`, which may be symbolic, above its int32 `lower_bounds`.
    """
    step_count: Any = max_distance.bit_length() if is_static(max_distance) else None
    if step_count is None:
        step_count = 32 - lax.clz(jnp.int32(max_distance))
    limit = jnp.asarray(length).astype(np.uint32)

    def advance_counts(step: Array, counts: Array) -> Array:
        stride = np.int32(1) << step_count - 1 - step
        probe = jnp.minimum((counts + stride).astype(np.uint32), limit).astype(np.int32)
        return jnp.where(is_true(probe - 1), probe, counts)

    # The loop's state must start with the shape and sharding that it ends with.
    counts = lower_bounds + jnp.zeros_like(advance_counts(jnp.int32(0), lower_bounds))
    bounds = np.int32(0), np.int32(step_count) if is_static(max_distance) else step_count
    return lax.fori_loop(*bounds, advance_counts, counts, unroll=is_unrolled or None)


def search_sorted(entries: Array, keys: Array) -> Array:
    """`jnp.searchsorted(entries, keys, "right")`, also for a symbolic number of entries."""
    if is_static(entries.size):
        return jnp.searchsorted(entries, keys, "right", method="scan_unrolled")
    zeros = jnp.zeros_like(keys, np.int32)
    return count_leading(lambda i: take(entries, i) <= keys, entries.size, zeros, entries.size)


def unravel_index(index: Array, shape: Sequence[int | Array]) -> list[Array]:
    """The row-major coordinates of `index >= 0`. The first may be out of bounds."""
    coordinates = []
    for size in shape[:0:-1]:
        divisor = jnp.maximum(jnp.asarray(size, index.dtype), 1)
        coordinates.append(lax.rem(index, divisor))
        index = lax.div(index, divisor)
    return [index, *reversed(coordinates)] if len(shape) else []


def slice_block(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
    """A dynamic slice of the leading axes of `x`, of which those of size 1 broadcast."""
    indices: list[ArrayLike] = [np.zeros((), jnp.result_type(np.int32, *starts))] * x.ndim
    shape = list(x.shape)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if shape[axis] != 1:
            indices[axis], shape[axis] = start, size
    return lax.dynamic_slice(x, indices, shape, allow_negative_indices=False)


def scatter_permutation(values: Array, destination_indices: Array) -> Array:
    """The vector with `values[i]` at `destination_indices[i]`, which must be a permutation."""
    destinations = jnp.zeros_like(values).at[destination_indices]
    return destinations.set(
        values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def shift_right(x: Array, axis: int) -> Array:
    """`x` shifted by one along `axis`, with a zero in front."""
    padding = [(1, -1, 0) if a == axis % x.ndim else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def read_element(x: Array, index: Array) -> Array:
    """`x[index : index + 1]`, for scalar loops."""
    return lax.dynamic_slice(x, [index], [1], allow_negative_indices=False)


def write_element(x: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_slice(x, value, [index], allow_negative_indices=False)
