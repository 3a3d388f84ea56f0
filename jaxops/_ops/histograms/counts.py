"""The jitted implementation of `histogram` and `histogramdd`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinArrays, BinSpec
from jaxops._algorithms.binning.min_max import Column
from jaxops._algorithms.histogram.bin_mappers import ThresholdMapper
from jaxops._core import invalid_values
from jaxops._numerics import floats
from jaxops._ops.counting.counts import CountArguments, Counts, compute_counts, jit_counting
from jaxops._ops.histograms import density
from jaxops._ops.histograms.columns import compute_column_bins, plan_columns


class HistogramSpec(NamedTuple):
    columns: tuple[BinSpec, ...]
    density_dtype: np.dtype | None  # None for counts
    is_multidimensional: bool  # whether the data has a column axis, and the edges are returned


@jit_counting
def count_values(
    spec: HistogramSpec, arguments: CountArguments, x: Array, bin_arrays: Sequence[BinArrays]
) -> Counts:
    points = x if spec.is_multidimensional else x[..., np.newaxis]
    data = Column(points, arguments.where, arguments.options.axis_name)
    specs = plan_columns(spec.columns, math.prod(points.shape[:-1]), arguments.options.request)
    columns = compute_column_bins(specs, bin_arrays, data, spec.density_dtype)
    mappers = [ThresholdMapper(bin_spec) for bin_spec in specs]
    counts, overflows, _ = compute_counts(mappers, [points], [c.table for c in columns], arguments)
    if spec.density_dtype is not None:
        if not floats.is_float(counts.dtype):
            counts = counts.astype(spec.density_dtype)
        if overflows is not None:
            counts = invalid_values.fill_invalid(overflows, counts)
        counts = density.normalise_counts(counts, [c.widths for c in columns if c.widths])
    for column in columns:
        if column.is_invalid is not None:
            counts = invalid_values.fill_invalid(column.is_invalid, counts)
    return Counts(counts, overflows, [c.edges for c in columns if spec.is_multidimensional])
