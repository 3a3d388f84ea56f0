"""Histograms in one and several dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.binning.constants import precompute_bins
from jaxops._core import padding, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.arguments import validate_count_arguments
from jaxops._ops.counting.counts import CountArguments, Counts
from jaxops._ops.histograms.arguments import validate_bins
from jaxops._ops.histograms.bins import compute_bin_indices, compute_edges
from jaxops._ops.histograms.counts import HistogramSpec, count_values

_MAX_DIMENSIONS = 32
type _Bins = int | ArrayLike | Sequence[float]


def histogram(
    input: ArrayLike,
    bins: _Bins = 100,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    density: bool = False,
    *,
    where: ArrayLike | None = None,
    axis: validation.Axes = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Counts the values in each bin. NaN and values outside the range are dropped.

    Bins are closed on the left, and the last on both sides. Floats are binned exactly as
    `histogram_bin_edges` says. With integer or automatic bounds, an integer goes to bin
    `(x - min) * bins // (max - min)` in exact arithmetic.

    Args:
      input: Integers or floats, of any shape.
      bins: A static number of equal bins, or a 1-d array of non-decreasing edges.
      min, max: The range; they may be traced. If both are omitted or both are 0, it is the range of
        the finite, unmasked data: one for the whole input, whatever `axis` is. Other equal bounds
        are widened by 0.5 each way. `max` alone means `(0, max)`, and must be positive.
      density: Whether to scale each histogram so that it integrates to 1. A density is
        differentiable through its edges: see `histogram_bin_edges`.
      weights, where, axis, axis_name, implementation, name: As for `number_count`.

    Returns:
      The counts, `[..., bins]`.

    Raises:
      RangeError: If `min > max`, one is not finite, `min` is given without `max`, or a `max` that
        is not positive is given without `min`.

    Examples:
      >>> jaxops.histogram(jnp.array([0.1, 0.5, 0.6, 1.0, jnp.nan]), bins=2, min=0, max=1)
      Array([1, 3], dtype=int32)
      >>> jaxops.histogram(jnp.array([1, 20, 300]), bins=[0, 10, 1000])
      Array([1, 2], dtype=int32)
    """
    op = "histogram"
    x = validation.validate_array(op, "input", input, ("integer", "float"))
    keywords = (weights, where, axis, axis_name, implementation)
    return _count(op, x, [validate_bins(op, bins, min, max)], density, keywords, name).values


def histogram_bin_edges(
    input: ArrayLike,
    bins: _Bins = 100,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    name: str | None = None,
) -> Array:
    """The edges that `histogram` uses for the same arguments.

    For float32 and float64 input they are NumPy's, bit for bit. Narrower floats get float32
    edges, and integers float64. Explicit edges are returned as given. The result is differentiable
    in `min`, `max` and explicit edges, and with an automatic range in the extremes of `input`.

    Examples:
      >>> jaxops.histogram_bin_edges(jnp.array([1.0, 3.0, jnp.inf]), bins=4)
      Array([1. , 1.5, 2. , 2.5, 3. ], dtype=float32)
    """
    op = "histogram_bin_edges"
    x = validation.validate_array(op, "input", input, ("integer", "float"))
    bin_spec, arrays = validate_bins(op, bins, min, max)
    where = validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)
    x, where = padding.pad_reduction(op, x.shape, x, where) or (x, where)
    x = tracing.narrow_integers(x)
    bin_spec, arrays = precompute_bins(bin_spec, arrays, x.dtype, with_edges=True)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return compute_edges(bin_spec, validation.normalise_axis_name(axis_name), x, arrays, where)


def histogram_bin_index(
    input: ArrayLike,
    bins: _Bins = 100,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    name: str | None = None,
) -> Array:
    """The bin in which `histogram`, with the same arguments, counts each element.

    The result has the shape of `input`, and is -1 for an element that `histogram` drops. The
    counting ops and `segment_reduce` ignore that id.

    Examples:
      The mean of `y` in each bin of `x`:

      >>> x, y = jnp.array([0.1, 0.4, 1.0, 7.0]), jnp.array([1.0, 2.0, 3.0, 4.0])
      >>> ids = jaxops.histogram_bin_index(x, bins=2, min=0, max=1)
      >>> ids.tolist(), jaxops.segment_reduce(y, ids, 2, "mean").tolist()
      ([0, 0, 1, -1], [1.5, 3.0])
    """
    op = "histogram_bin_index"
    x = validation.validate_array(op, "input", input, ("integer", "float"))
    bin_spec, arrays = validate_bins(op, bins, min, max)
    where = validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)
    x, axis_name = tracing.narrow_integers(x), validation.normalise_axis_name(axis_name)
    bin_spec, arrays = precompute_bins(bin_spec, arrays, x.dtype)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return compute_bin_indices(bin_spec, axis_name, x, arrays, where)


def histogramdd(
    x: ArrayLike,
    bins: int | Sequence[_Bins] = 10,
    ranges: Any = None,
    density: bool = False,
    weights: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    axis: validation.Axes = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> tuple[Array, list[Array]]:
    """Counts points in a grid of bins. Each column is binned as `histogram` would bin it.

    Args:
      x: Points, `[..., D]`.
      bins: One count, or a list or tuple with a count or an array of edges for each column.
      ranges: D pairs `(min, max)`, or a flat list of 2 * D bounds. None, or None in place of a
        pair, leaves the range to the data.
      density: Whether to scale each histogram so that it integrates to 1.
      weights, where, axis, axis_name, implementation, name: As for `number_count`, with
        `x.shape[:-1]` as the input's shape.

    Returns:
      The counts, `[..., *bins]`, and a list of D arrays of edges.

    Examples:
      >>> points = jnp.array([[0.0, 0.0], [0.2, 9.0], [0.9, 8.0]])
      >>> counts, edges = jaxops.histogramdd(points, bins=2, ranges=[(0, 1), (0, 10)])
      >>> counts.tolist(), edges[1].tolist()
      ([[1, 1], [0, 1]], [0.0, 5.0, 10.0])
    """
    op = "histogramdd"
    x = validation.validate_array(op, "x", x, ("integer", "float"))
    if not x.ndim or not 1 <= x.shape[-1] <= _MAX_DIMENSIONS:
        raise ValueError(
            f"{op}: `x` must be [..., D] with D from 1 to {_MAX_DIMENSIONS}, got shape {x.shape}. "
            "Stack the coordinates along the last axis."
        )
    column_count = x.shape[-1]
    if not isinstance(bins, list | tuple):
        bins = [validation.validate_static_int(op, "bins", bins)] * column_count
    if len(bins) != column_count:
        raise ValueError(
            f"{op}: `bins` must have {column_count} entries, got {len(bins)}. "
            "Pass a count or an array of edges for each column."
        )
    columns = [
        validate_bins(op, column_bins, low, high, "the bounds in `ranges`")
        for column_bins, (low, high) in zip(bins, _split_ranges(ranges, column_count), strict=True)
    ]
    keywords = (weights, where, axis, axis_name, implementation)
    counts = _count(op, x, columns, density, keywords, name)
    return counts.values, counts.edges


def _count(
    op: str, x: Array, columns: list[Any], density: bool, keywords: Any, name: str | None
) -> Counts:
    """`columns` has the results of `validate_bins`; `keywords`, those of `number_count`."""
    has_columns, sizes = op == "histogramdd", tuple(spec.bin_count for spec, _ in columns)
    x_name, shape = ("x", x.shape[:-1]) if has_columns else ("input", x.shape)
    x, arguments = validate_count_arguments(op, (x_name, "bins"), x, shape, sizes, *keywords)
    x, density_dtype = tracing.narrow_integers(x), _get_density_dtype(op, density, arguments)
    columns = [precompute_bins(s, a, x.dtype, density_dtype, has_columns) for s, a in columns]
    specs, arrays = zip(*columns, strict=True)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return count_values(HistogramSpec(specs, density_dtype, has_columns), arguments, x, arrays)


def _get_density_dtype(op: str, density: bool, arguments: CountArguments) -> np.dtype | None:
    if not validation.validate_static_bool(op, "density", density):
        return None
    weights = None if arguments.options.has_python_weight else arguments.weights
    is_wide = weights is not None and weights.dtype == np.float64
    return np.dtype(np.float64) if is_wide else tracing.get_default_float()


def _split_ranges(ranges: Any, column_count: int) -> list[Any]:
    def get_length(x: Any) -> int | None:
        return len(x) if isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0 else None

    if ranges is None:
        ranges = [None] * column_count
    if get_length(ranges) == 2 * column_count:
        return list(zip(ranges[::2], ranges[1::2], strict=True))
    if get_length(ranges) == column_count and all(
        pair is None or get_length(pair) == 2 for pair in ranges
    ):
        return [(None, None) if pair is None else pair for pair in ranges]
    raise ValueError(
        f"histogramdd: `ranges` must be {column_count} pairs or {2 * column_count} bounds, "
        f"got {validation.describe_value(ranges)}. Pass (min, max) or None for each column."
    )
