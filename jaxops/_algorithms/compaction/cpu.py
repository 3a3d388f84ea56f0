"""Compaction on the CPU: long rows one at a time, in a scalar loop; short rows in blocks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._algorithms.compaction import xla
from jaxops._core.operation import AxisSpec
from jaxops._numerics.bitset import Bitset
from jaxops._numerics.indexing import read_element, write_element
from jaxops._numerics.sizes import is_static

_BLOCK_SIZE = 3 << 13  # elements of short rows per iteration, so that they stay in cache
_MIN_LONG_ROW_LENGTH = _BLOCK_SIZE // 4
# Row `byte` starts with the indices of that byte's set bits.
_SET_BIT_INDICES = np.int32(np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, stable=True))


def locate_flags(
    axes: AxisSpec, flags: Array, mask: Array | None, size: int, dtype: np.dtype
) -> list[Array]:
    """As `xla.locate_flags`."""
    batch_shape, length = axes.get_shape((flags, mask)), flags.shape[-1]
    row_count = math.prod(batch_shape)
    rows_per_step = min_dim(row_count, max_dim(1, _BLOCK_SIZE // max_dim(length, size)))
    rows = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (*batch_shape, length)).reshape(row_count, length),
        (flags, mask),
    )
    locate = functools.partial(_locate_in_blocks, rows, size, dtype)
    if is_static(rows_per_step, length):
        outputs = locate(rows_per_step, rows_per_step == 1 and length > _MIN_LONG_ROW_LENGTH)
    else:  # the condition is a constant once the shapes are known
        is_long = (jnp.asarray(rows_per_step) == 1) & (jnp.asarray(length) > _MIN_LONG_ROW_LENGTH)
        outputs = lax.cond(is_long, lambda: locate(1, True), lambda: locate(rows_per_step, False))
    return [x.reshape(batch_shape + x.shape[1:]) for x in outputs]


def _locate_in_blocks(
    rows: tuple[Array, Array | None], size: int, dtype: np.dtype, rows_per_step: int, is_long: bool
) -> list[Array]:
    row_count, length = rows[0].shape
    select = _select_by_table if is_long else xla.select_by_scatter
    locate = functools.partial(xla.locate_in_row, select, size, dtype)

    def write_rows(step: Array, outputs: list[Array]) -> list[Array]:
        first_row = step * rows_per_step
        block = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first_row, rows_per_step), rows)
        if is_long:
            results = [x[None] for x in locate(*jax.tree.map(lambda x: x[0], block))]
        else:
            results = jax.vmap(locate)(*block)
        return [
            lax.dynamic_update_slice_in_dim(output, result, first_row, 0)
            for output, result in zip(outputs, results, strict=True)
        ]

    empty = [jnp.zeros((row_count, *shape), dtype) for shape in ((size,), (size,), (length,), ())]
    return lax.fori_loop(0, -(-row_count // rows_per_step), write_rows, empty)


def _select_by_table(flags: Array, bits: Bitset, size: int, fill_index: int) -> Array:
    """Lists the non-zero words first, so that sparse flags skip the others."""
    words, dtype = bits.words, bits.dtype
    summary = Bitset.from_mask(words != 0, dtype).words
    all_indices = jnp.arange(summary.size, dtype=dtype)
    word_indices, word_count = _list_set_bits(summary, all_indices, summary.size, words.size)
    # Each of these words has a set bit, so `size` of them fill the output.
    indices, count = _list_set_bits(words, word_indices, jnp.minimum(word_count, size), size)
    return jnp.where(jnp.arange(size, dtype=dtype) < count, indices[:size], fill_index)


def _list_set_bits(
    words: Array, word_indices: Array, word_count: Array | int, size: int
) -> tuple[Array, Array]:
    """The indices of the set bits in the words at `word_indices[:word_count]`, and their number.

    The loop has no branch: each byte writes eight indices, and advances past those of its set bits.
    XLA clamps the writes beyond `size` to the output's eight extra entries.
    """
    dtype, table = word_indices.dtype, jnp.asarray(_SET_BIT_INDICES)

    def write_byte(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, count = state
        word_index, shift = read_element(word_indices, step >> 2)[0], 8 * (step & 3)
        byte = read_element(words, word_index)[0].astype(dtype) >> shift & 255
        offsets = lax.dynamic_index_in_dim(table, byte, 0, False, allow_negative_indices=False)
        indices = write_element(indices, count, offsets + (32 * word_index + shift))
        return indices, count + lax.population_count(byte)

    zero = jnp.zeros((), dtype)
    state = jnp.zeros(size + 8, dtype), zero
    return lax.fori_loop(zero, zero + 4 * word_count, write_byte, state)
