"""Computes the bins of every column of a multidimensional histogram."""

import collections
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinArrays, Bins, BinSpec, compute_bins
from jaxops._algorithms.binning.min_max import Column, compute_min_max
from jaxops._core import sharding
from jaxops._core.dispatch import ImplementationRequest

# With more columns, compile time matters more: they share their passes and their programs.
_MAX_SEPARATE_COLUMNS = 4
_MAX_SEARCHED_BIN_COUNT = 4  # a search of so few bins is as fast as the estimate


def plan_columns(
    specs: Sequence[BinSpec], element_count: int, request: ImplementationRequest
) -> list[BinSpec]:
    """Selects the way in which each column's values are mapped to bins."""
    has_few_bins = max(spec.bin_count for spec in specs) <= _MAX_SEARCHED_BIN_COUNT
    if len(specs) > _MAX_SEPARATE_COLUMNS and has_few_bins:
        return [spec._replace(has_fast_path=False) for spec in specs]
    return [spec.add_lookup(element_count, request) for spec in specs]


def compute_column_bins(
    specs: Sequence[BinSpec],
    bin_arrays: Sequence[BinArrays],
    data: Column,
    width_dtype: np.dtype | None,
) -> list[Bins]:
    def compute_column(spec: BinSpec, arrays: BinArrays, keys: Array, points: Array) -> Bins:
        return compute_bins(spec, arrays, data._replace(points=points), width_dtype, keys)

    if len(specs) <= _MAX_SEPARATE_COLUMNS or all(x.constants for x in bin_arrays):
        columns = (data._replace(column_index=index) for index in range(len(specs)))
        return list(map(compute_bins, specs, bin_arrays, columns, [width_dtype] * len(specs)))
    points = sharding.replicate_axes(data.points, [data.points.ndim - 1])
    mask = None if data.where is None else data.where[..., None]
    min_max_keys = compute_min_max(Column(points[..., None], mask, data.axis_name), batch_rank=1)
    groups = collections.defaultdict(list)
    for index, arrays in enumerate(bin_arrays):
        groups[specs[index], jax.tree.map(jax.typeof, arrays)].append(index)
    bins = {}
    for indices in groups.values():
        operands = ((bin_arrays[i], min_max_keys[i]) for i in indices)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *operands)
        # Only the derivative of an automatic range reads this copy of the group's columns.
        copies = jnp.stack([jax.lax.index_in_dim(points, i, -1) for i in indices])
        with jax.enable_x64(True):  # the edges of integer data are float64
            compute_batch = jax.vmap(functools.partial(compute_column, specs[indices[0]]))
            batch = compute_batch(*stacked, copies)
            for position, index in enumerate(indices):
                bins[index] = jax.tree.map(operator.itemgetter(position), batch)
    return [bins[index] for index in range(len(specs))]
