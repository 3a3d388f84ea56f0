"""Counts a long row into few bins on the CPU with vector instructions, and no scatter.

An element becomes a word with a 1 in its bin's 4-bit field. The fields hold the sum of 15 words.
They are then widened to 8 bits, which hold 16 such sums, and finally to the counts' dtype.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram import blocks, xla
from jaxops._numerics.sort_keys import to_unsigned
from pallas_kernels.histogram.problem import HistogramProblem
from pallas_kernels.sizes import select_index_dtype

_MAX_PACKED_BIN_COUNT = 16
_NIBBLE_TERMS, _BYTE_TERMS = 15, 16
_MAX_VECTOR_LENGTH = 2048  # so a block has about 500,000 elements, and its words stay in cache
_MIN_ROW_LENGTH = 1 << 18


def is_faster(problem: HistogramProblem) -> bool:
    """Whether this beats the scatter for `problem`."""
    return (
        problem.bin_count <= _MAX_PACKED_BIN_COUNT
        and not (problem.is_weighted or problem.tables)
        and problem.collapse_axes().shape == (problem.row_length,)
        and problem.row_length >= _MIN_ROW_LENGTH
    )


def compute_histogram(problem: HistogramProblem) -> Array:
    problem = problem.collapse_axes()
    length, terms = problem.row_length, _NIBBLE_TERMS * _BYTE_TERMS
    vector_length = min(_MAX_VECTOR_LENGTH, length // terms // 64 * 64)
    word_count, index_dtype = _BYTE_TERMS * vector_length, select_index_dtype(2 * length)
    word_dtype = np.dtype(np.uint32 if problem.bin_count <= 8 else np.uint64)
    arrays = blocks.squeeze_inputs(problem)

    def encode_slice(start: Array) -> Array:
        tiles = [blocks.slice_input(x, {0: start}, [word_count]) for x in arrays]
        indices, _ = xla.map_block(problem, tiles, True)
        # XLA clamps the start of a slice that is out of bounds, so it overlaps the previous one.
        overlap = jnp.clip(start - (length - word_count), 0, word_count).astype(np.int32)
        indices = jnp.where(
            lax.iota(np.int32, word_count) >= overlap, indices, _MAX_PACKED_BIN_COUNT
        )
        return lax.shift_left(word_dtype.type(1), to_unsigned(4 * indices).astype(word_dtype))

    def add_block(step: Array, counts: Array) -> Array:
        starts = ((step * _NIBBLE_TERMS + i) * word_count for i in range(_NIBBLE_TERMS))
        nibbles = lax.optimization_barrier(functools.reduce(jnp.add, map(encode_slice, starts)))
        parity = lax.broadcasted_iota(word_dtype, (2, vector_length), 0)
        mask = word_dtype.type(int("0F" * word_dtype.itemsize, 16))
        rows = nibbles.reshape(_BYTE_TERMS, 1, vector_length)
        bytes_ = lax.optimization_barrier(
            functools.reduce(jnp.add, (row >> 4 * parity & mask for row in rows))
        )
        byte_index = lax.broadcasted_iota(word_dtype, counts.shape, 0)
        return counts + (bytes_ >> 8 * byte_index & 0xFF).astype(counts.dtype)

    step_count = np.array(math.ceil(length / (terms * vector_length)), index_dtype)
    zeros = jnp.zeros((word_dtype.itemsize, 2, vector_length), problem.dtype)
    counts = lax.fori_loop(0 * step_count, step_count, add_block, zeros)
    return counts.sum(-1, problem.dtype).ravel()[: problem.bin_count]
