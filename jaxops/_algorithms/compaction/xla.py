"""Compaction as a prefix sum and a scatter, for accelerators and for XLA's partitioner."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._algorithms.elementwise import map_aligned
from jaxops._core.operation import AxisSpec, Target
from jaxops._numerics import floats
from jaxops._numerics.bitset import Bitset
from jaxops._numerics.indexing import shift_right
from jaxops._numerics.sizes import is_static
from pallas_kernels.sizes import select_index_dtype

# (flags, the same as a bitset, size, fill_index) -> the indices of the first `size` set flags
type SelectFlags = Callable[[Array, Bitset, int, int], Array]


def widen_packed(x: Array) -> Array:
    """XLA's GPU compiler aborts on a shifted array of elements narrower than a byte."""
    if jax.dtypes.itemsize_bits(x.dtype) >= 8:
        return x
    return floats.widen_to_float32(x) if floats.is_float(x.dtype) else x.astype(np.int8)


def compute_flags(predicate: Predicate, keys: Array, mask: Array | None, target: Target) -> Array:
    keys = widen_packed(keys)
    if not predicate.uses_previous:
        flags = map_aligned(lambda x: predicate.compute_flags(x, None), target, keys)
        return flags if mask is None else flags & mask
    flags = map_aligned(predicate.compute_flags, target, keys, shift_right(keys, -1))
    if mask is None:
        return flags | (jnp.arange(keys.shape[-1]) == 0)
    return mask & (flags | ~shift_right(mask, -1))


def locate_flags(
    axes: AxisSpec, flags: Array, mask: Array | None, size: int, dtype: np.dtype
) -> list[Array]:
    """The indices, padded with the row length; and the counts, the inverse and the flag count."""
    select = functools.partial(select_by_scatter, drops_unflagged=True)
    return axes.map_rows(lambda row: locate_in_row(select, size, dtype, *row), (flags, mask))


def locate_in_row(
    select: SelectFlags, size: int, dtype: np.dtype, flags: Array, mask: Array | None
) -> list[Array]:
    length = flags.size
    index_dtype = select_index_dtype(max(length, size)) if is_static(length, size) else dtype
    bits = Bitset.from_mask(flags, index_dtype)
    inverse = bits.compute_inclusive_sum(length) - 1
    if mask is None:
        boundaries = select(flags, bits, size + 1, length)
        starts, stops = boundaries[:-1], boundaries[1:]
    else:
        is_last = mask & ~lax.pad(mask & ~flags, False, [(-1, 1, 0)])
        starts = select(flags, bits, size, length)
        stops = select(is_last, Bitset.from_mask(is_last, index_dtype), size, length - 1) + 1
        inverse = jnp.where(mask, inverse, -1)
    return [x.astype(dtype) for x in (starts, stops - starts, inverse, bits.total)]


def select_by_scatter(
    flags: Array, bits: Bitset, size: int, fill_index: int, drops_unflagged: bool = False
) -> Array:
    """Each flagged element writes its index to its rank.

    The others write to an extra element, which saves the CPU a branch; or are dropped, which saves
    a GPU from serialising them on one address.
    """
    discard_index, mode = (size + 1, "drop") if drops_unflagged else (size, "promise_in_bounds")
    rank = jnp.minimum(bits.compute_inclusive_sum(flags.size) - 1, discard_index)
    destinations = jnp.full(size + 1, fill_index, bits.dtype).at[
        jnp.where(flags, rank, discard_index)
    ]
    indices = jnp.arange(flags.size, dtype=bits.dtype)
    return destinations.set(indices, mode=mode, wrap_negative_indices=False)[:size]
