"""Reads and writes the blocks into which the CPU's loops divide a histogram problem."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jaxops._numerics.indexing import slice_block, unravel_index
from pallas_kernels.histogram.problem import HistogramProblem

type Origin = dict[int, Array]  # the start of a block by axis, which may be out of bounds


def squeeze_inputs(problem: HistogramProblem) -> list[Array]:
    """Inside a loop, XLA would copy an input to give its unit column axis another layout."""
    return [x[..., 0] if x.shape[-1] == 1 else x for x in problem.arrays]


def get_block_origin(
    problem: HistogramProblem, block_shape: Sequence[int], axes: Sequence[int], index: Array
) -> Origin:
    counts = [-(-problem.shape[axis] // max_dim(block_shape[axis], 1)) for axis in axes]
    return {a: block_shape[a] * i for a, i in zip(axes, unravel_index(index, counts), strict=True)}


def slice_input(x: Array, origin: Origin, block_shape: Sequence[int]) -> Array:
    """A block of one of `squeeze_inputs`, with its column axis."""
    block = slice_block(x, [origin[axis] for axis in range(len(block_shape))], block_shape)
    return block if x.ndim > len(block_shape) else block[..., None]


def mask_overlap(problem: HistogramProblem, origin: Origin, block_shape: Sequence[int]) -> Array:
    """False for the elements that the previous block also has.

    XLA clamps the start of a slice that is out of bounds, so it overlaps the previous one. Rows may
    be computed twice, but elements must not be counted twice.
    """
    shape = [size if a in problem.reduction_axes else 1 for a, size in enumerate(block_shape)]
    is_new = jnp.ones(shape, bool)
    for axis in problem.reduction_axes:
        overlap = origin[axis] - (problem.shape[axis] - block_shape[axis])
        is_new &= lax.broadcasted_iota(overlap.dtype, shape, axis) >= overlap
    return is_new


def write_blocks(outputs: Sequence[Array], results: Sequence[Array], origin: Origin) -> list[Array]:
    """Writes the results of the rows at `origin`."""
    starts = [*origin.values(), jnp.zeros((), jnp.result_type(jnp.int32, *origin.values()))]
    return [
        lax.dynamic_update_slice(output, block, starts, allow_negative_indices=False)
        for output, block in zip(outputs, results, strict=True)
    ]
