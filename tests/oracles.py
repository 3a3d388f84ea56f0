"""Slow reference implementations of the ops. They share no code with jaxops."""

import bisect
import itertools
import math
import warnings
from fractions import Fraction

import jax.numpy as jnp
import numpy as np


def _to_python_numbers(x):
    """Returns Python numbers, which compare exactly across types."""
    x = np.asarray(x)
    return (x if x.dtype.kind in "biu" else x.astype(np.float64)).ravel().tolist()


def accumulate_bins(bin_indices, size, weights=None, where=None, axis=None):
    """Sums `weights` by `bin_indices`, discarding elements whose index is -1."""
    axes = range(bin_indices.ndim) if axis is None else np.atleast_1d(axis) % bin_indices.ndim
    batch_axes = [a for a in range(bin_indices.ndim) if a not in axes]
    batch_shape = [bin_indices.shape[a] for a in batch_axes]
    weights = np.asarray(1 if weights is None else weights)
    is_float = weights.dtype.kind not in "biu"
    float_dtype = np.float64 if weights.dtype == np.float64 else np.float32
    weights = weights.astype(np.float64 if is_float else object) * 1
    bin_indices = np.where(True if where is None else where, bin_indices, -1)
    row = np.zeros((), int)
    for a in batch_axes:
        row = row * bin_indices.shape[a] + np.indices(bin_indices.shape, sparse=True)[a]
    row, bin_indices, weights = np.broadcast_arrays(row, bin_indices, weights)
    sums = np.zeros((math.prod(batch_shape), size), weights.dtype)
    np.add.at(
        sums, (row[bin_indices >= 0], bin_indices[bin_indices >= 0]), weights[bin_indices >= 0]
    )
    return sums.astype(float_dtype if is_float else np.int64).reshape(*batch_shape, size)


def map_ids_to_bins(ids, size):
    return np.reshape(
        [int(i) if 0 <= i < size else -1 for i in _to_python_numbers(ids)], ids.shape
    ).astype(int)


def count_ids(ids, size, **kwargs):
    return accumulate_bins(map_ids_to_bins(np.asarray(ids), size), size, **kwargs)


def count_joint_bins(columns, sizes, **kwargs):
    """Counts combinations of per-dimension bin indices."""
    is_valid = np.all([c >= 0 for c in columns], axis=0)
    bin_indices = np.where(is_valid, np.ravel_multi_index(columns, sizes, mode="clip"), -1)
    sums = accumulate_bins(bin_indices, math.prod(sizes), **kwargs)
    return sums.reshape(*sums.shape[:-1], *sizes)


def bin_by_edges(x, edges):
    edges = _to_python_numbers(edges)
    bin_indices = [
        min(bisect.bisect_right(edges, v), len(edges) - 1) - 1 if edges[0] <= v <= edges[-1] else -1
        for v in _to_python_numbers(x)
    ]
    return np.reshape(bin_indices, np.shape(x)).astype(int)


def bin_integers(x, bins, low, high):
    low, high = Fraction(low), Fraction(high)
    if low == high:
        low, high = low - Fraction(1, 2), high + Fraction(1, 2)
    bin_by_value = {
        v: min((v - low) * bins // (high - low), bins - 1) if low <= v <= high else -1
        for v in set(_to_python_numbers(x))
    }
    return np.reshape([bin_by_value[v] for v in _to_python_numbers(x)], np.shape(x)).astype(int)


def bin_values(x, bins, low=0, high=0, where=None):
    """Returns bin indices from NumPy's edges for floats, and from exact rationals for integers."""
    x = np.asarray(x)
    if np.ndim(bins):
        return bin_by_edges(x, bins)
    unmasked = x[np.broadcast_to(True if where is None else where, x.shape)]
    if x.dtype.kind in "iu":
        if low == high == 0:
            low, high = (int(unmasked.min()), int(unmasked.max())) if unmasked.size else (0, 1)
        return bin_integers(x, bins, low, high)
    unmasked = unmasked.astype(np.float64 if x.dtype == np.float64 else np.float32)
    value_range = None if low == high == 0 else (low, high)
    return bin_by_edges(
        x, np.histogram_bin_edges(unmasked[np.isfinite(unmasked)], bins, value_range)
    )


def compute_histogram(x, bins, low=0, high=0, **kwargs):
    bin_indices = bin_values(x, bins, low, high, kwargs.get("where"))
    return accumulate_bins(bin_indices, len(bins) - 1 if np.ndim(bins) else bins, **kwargs)


def find_runs(row, where=None):
    """Returns the start and length of each run of equal items, and each item's run index."""
    runs, inverse = [], []
    for i, item in enumerate(row):
        if where is not None and not where[i]:
            inverse.append(-1)
            continue
        if i and inverse[-1] >= 0 and np.array_equal(item, row[i - 1]):
            runs[-1][1] += 1
        else:
            runs.append([i, 1])
        inverse.append(len(runs) - 1)
    starts, counts = np.array(runs, int).reshape(-1, 2).T
    return starts, counts, np.array(inverse, int)


def encode_runs(row, size, where=None, fill_value=0):
    starts, counts, inverse = find_runs(row, where)

    def pad_to_size(values, fill):
        return np.concatenate([values, np.full(size, fill, values.dtype)])[:size]

    return (
        pad_to_size(row[starts], fill_value),
        pad_to_size(counts, 0),
        pad_to_size(starts, len(row)),
        inverse,
        len(starts),
    )


def group_ids(ids, num_groups, capacity=None):
    limits = np.broadcast_to(ids.size if capacity is None else capacity, num_groups).tolist()
    members, dropped, rank = [[] for _ in range(num_groups)], [], []
    for i, group in enumerate(_to_python_numbers(ids)):
        is_kept = 0 <= group < num_groups and len(members[group]) < limits[group]
        rank.append(len(members[group]) if is_kept else -1)
        (members[group] if is_kept else dropped).append(i)
    order = np.array([*itertools.chain(*members), *dropped], int)
    sizes = np.array([len(m) for m in members], int)
    return (
        order,
        np.argsort(order).reshape(ids.shape),
        sizes,
        np.array(rank, int).reshape(ids.shape),
    )


def _compute_row_quantile(row, q, method):
    if not row or any(value != value for value in row):
        return math.nan
    row = sorted(row, key=lambda value: (value, math.copysign(1, value)))
    index = q * (len(row) - 1)
    lower, upper = row[math.floor(index)], row[math.ceil(index)]
    if method in ("lower", "higher", "nearest"):
        return {"lower": lower, "higher": upper, "nearest": row[round(index)]}[method]
    if repr(lower) == repr(upper):
        return lower
    if math.isinf(lower) or math.isinf(upper):
        return lower + upper
    fraction = Fraction(index % 1 if method == "linear" else 0.5)
    return Fraction(lower) + (Fraction(upper) - Fraction(lower)) * fraction


def compute_quantiles(x, q, method="linear", where=True):
    """Returns an object array, `[len(q), row_count]`, of the exact quantiles of the rows of `x`."""
    pairs = zip(x, np.broadcast_to(where, x.shape), strict=True)
    rows = [_to_python_numbers(row[mask]) for row, mask in pairs]
    return np.array([[_compute_row_quantile(row, p, method) for row in rows] for p in q], object)


def rank_elements(row, largest=False, where=True):
    """Returns the indices of the unmasked elements, best first, in NumPy's order of values."""
    values = _to_python_numbers(row)
    indices = np.flatnonzero(np.broadcast_to(where, row.shape)).tolist()
    get_key = lambda i: (1, 0) if values[i] != values[i] else (0, values[i])
    return sorted(indices, key=get_key, reverse=largest)  # stable, also if reversed


def find_top_p_threshold(row, p):
    """For float64 logits that have a finite maximum."""
    row = -np.sort(-row[row > -np.inf])
    sums = np.cumsum(np.exp(row - row[0]))
    return row[-1 if p >= 1 else np.searchsorted(sums, p * sums[-1])]


def find_unique(x, size, where=None, fill_value=0):
    """Returns the fields of `unique_all`."""
    flat_indices = np.flatnonzero(np.broadcast_to(True if where is None else where, x.shape))
    kept = x.ravel()[flat_indices]
    with np.errstate(invalid="ignore"):
        comparable = kept.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else kept
    comparable = comparable.astype(int) if comparable.dtype.kind == "V" else comparable
    inverse = np.unique(comparable, return_inverse=True)[1]
    _, indices, counts = np.unique(inverse, return_index=True, return_counts=True)
    full_inverse = np.full(x.size, -1)
    full_inverse[flat_indices] = inverse
    return (
        resize_with_fill(kept[indices], size, fill_value),
        resize_with_fill(flat_indices[indices], size, -1),
        full_inverse.reshape(x.shape),
        resize_with_fill(counts, size, 0),
        len(counts),
    )


def resize_with_fill(x, size, fill_value):
    return np.concatenate([x[:size], np.full(max(size - len(x), 0), fill_value, x.dtype)])


def reduce_segments(values, ids, segment_count, reduction, where=True):
    """Floats and all means, variances and standard deviations are float64."""
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    if is_float or reduction in ("mean", "var", "std"):
        values = values.astype(np.float64)
    options = {}
    if reduction in ("min", "max"):
        limits = (-np.inf, np.inf) if is_float else (False, True)
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
        options["initial"] = limits[reduction == "min"]
    with warnings.catch_warnings(action="ignore"):  # empty segments, and infinities
        segments = (values[(ids == i) & where] for i in range(segment_count))
        return np.stack([getattr(x, reduction)(0, **options) for x in segments])
