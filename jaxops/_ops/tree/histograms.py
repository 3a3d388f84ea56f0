"""The jitted implementation of `tree.histogram`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._algorithms.binning.bins import BinArrays, BinSpec
from jaxops._core import tracing
from jaxops._ops.counting.counts import CountArguments, CountOptions
from jaxops._ops.histograms.counts import HistogramSpec, count_values
from jaxops._ops.tree.leaves import map_leaves


@tracing.jit_implementation(0, 1)
def count_leaves(
    options: CountOptions,
    specs: tuple[tuple[str, BinSpec], ...],
    leaves: list[Array],
    bins: dict[str, BinArrays],
) -> list[tuple[Array, Array]]:
    """Each leaf's counts and edges. `specs` and `bins` are by the name of a dtype."""

    def count_leaf(x: Array) -> tuple[Array, Array]:
        spec = HistogramSpec((dict(specs)[x.dtype.name],), None, is_multidimensional=True)
        arguments = CountArguments(
            options._replace(reduction_axes=tuple(range(x.ndim))), None, None
        )
        counts, _, (edges,) = count_values(spec, arguments, x[..., None], [bins[x.dtype.name]])
        return counts, edges

    results: dict[int, Any] = {}
    for indices, stacked in map_leaves(count_leaf, leaves):
        results.update(
            zip(indices, zip(*jax.tree.map(jnp.unstack, stacked), strict=True), strict=True)
        )
    return [results[index] for index in range(len(leaves))]
