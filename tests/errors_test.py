"""Every error: its type, and that it names the op, the argument, its value and a remedy."""

import ast
import pathlib
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax._src import config
from jax.experimental import checkify

import jaxops as ops
from jaxops import RangeError, StreamingHistogram, Tally

IDS, X, POINTS = np.array([0, 1, 1]), np.array([0.5, 1.5]), np.zeros((4, 2))


def make_traced_call(function, *values):
    return lambda: jax.jit(function)(*values)


def make_abstract_call(function, *shape, dtype=np.int8):
    """Returns a call of `function` on an abstract array, which is never allocated."""
    return lambda: jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype))


def make_histogram(*spec):
    return StreamingHistogram.empty(*(spec or (2, 0, 1)))


# (the call, the error, then in order: the op, the argument, its value, the remedy)
ERROR_CASES = [
    (lambda: ops.number_count([0], 2), TypeError, "number_count", "numbers", "list", "`np.asarray"),
    (lambda: ops.number_count(X, 2), TypeError, "number_count", "numbers", "float64", "astype"),
    (lambda: ops.histogram(1, 5, 1, 5), TypeError, "histogram", "input", "int", "asarray"),
    (lambda: ops.histogram(X > 1, 5, 1, 5), TypeError, "histogram", "input", "bool", "astype"),
    (lambda: ops.histogram(X * 1j), TypeError, "histogram", "input", "complex", "astype"),
    (lambda: ops.histogram(IDS.astype("m8[s]")), TypeError, "histogram", "input", "timedelta", "astype"),
    (lambda: ops.histogram(np.array(["a"])), TypeError, "histogram", "input", "U1", "astype"),
    (lambda: ops.histogram(np.ma.array(X)), TypeError, "histogram", "input", "masked", "where="),
    (lambda: ops.bincount(IDS, np.ones((3, 4))), ValueError, "bincount", "weights", r"\(3, 4\)", "segment_reduce"),
    (lambda: ops.histogram(X, 4, min=-1), RangeError, "histogram", "min", "-1 and None", "Pass `max`"),
    (lambda: jax.jit(lambda low: ops.histogram(X, 4, low))(0.0), RangeError, "histogram", "min", "None", "Pass `max`"),
    (lambda: ops.histogramdd(POINTS, 2, [(0, None), None]), RangeError, "histogramdd", "ranges", "0 and None", "Pass `max`"),
    (lambda: ops.histogram(X, range(2**26 + 2)), ValueError, "histogram", "bins", str(2**26 + 2), "Pass fewer"),
    (lambda: ops.bincount(np.broadcast_to(IDS[0], 2**31)), ValueError, "bincount", "`x`", str(2**31), "JAX_ENABLE_X64"),
    (lambda: ops.histogram(np.broadcast_to(IDS[0], 2**31)), ValueError, "histogram", "input", str(2**31), "JAX_ENABLE_X64"),
    (lambda: ops.histogram(IDS, [0, 2**60 + 1, np.inf]), ValueError, "histogram", "bins", str(2**60 + 1), "Pass only integers"),
    (lambda: ops.one_hot(IDS, 2, squeeze=True), ValueError, "one_hot", "squeeze", r"\(3,\)", "Omit"),
    (lambda: ops.run_length_encode(IDS.astype("u1"), fill_value=np.array(300)), ValueError, "run_length_encode", "fill_value", "300", "Pass"),
    (lambda: ops.bincount(IDS, X), ValueError, "bincount", "weights", r"\(2,\)", "Reshape"),
    (lambda: ops.bincount(IDS, where=IDS), TypeError, "bincount", "where", "int64", "astype"),
    (make_traced_call(ops.number_count, IDS, 2), TypeError, "number_count", "upper_range", "traced", "static_argnames"),
    (make_traced_call(ops.histogram, X, 2), TypeError, "histogram", "bins", "traced", "static_argnames"),
    (make_traced_call(ops.one_hot, IDS, 2), TypeError, "one_hot", "depth", "traced", "static_argnames"),
    (make_traced_call(ops.group_by, IDS, 2), TypeError, "group_by", "num_groups", "traced", "static_argnames"),
    (make_traced_call(ops.unique_consecutive, X, True), TypeError, "unique_consecutive", "return_inverse", "traced", "static_argnames"),
    (lambda: ops.number_count(IDS, 2.0), TypeError, "number_count", "upper_range", "2.0", "Pass"),
    (lambda: ops.number_count(IDS, True), TypeError, "number_count", "upper_range", "True", "Pass"),
    (lambda: ops.histogram(X, "auto"), TypeError, "histogram", "bins", "auto", "Pass"),
    (lambda: ops.histogram(X, -1, 1, 5), ValueError, "histogram", "bins", "-1", "Pass"),
    (make_traced_call(lambda x: ops.histogram(x, 0), X), ValueError, "histogram", "bins", "got 0", "Pass"),
    (lambda: ops.number_count(IDS, 2, axis=1), ValueError, "number_count", "axis", "got 1", "Pass"),
    (lambda: ops.histogram(POINTS, axis=(0, -2)), ValueError, "histogram", "axis", r"\(0, -2\)", "once"),
    (lambda: ops.unique_consecutive(X, dtype=float), TypeError, "unique_consecutive", "dtype", "float32", "Pass"),
    (lambda: ops.one_hot(IDS, dtype="no such"), TypeError, "one_hot", "dtype", "no such", "Pass"),
    (make_traced_call(ops.bincount, IDS), TypeError, "bincount", "length", "None", "static_argnames"),
    (make_traced_call(ops.one_hot, IDS), TypeError, "one_hot", "depth", "None", "static_argnames"),
    (make_traced_call(ops.unique_consecutive, X), TypeError, "unique_consecutive", "size", "None", "static_argnames"),
    (lambda: ops.bincount(-IDS), ValueError, "bincount", "`x`", "-1", "length="),
    (lambda: ops.bincount(IDS, minlength=3, length=2), ValueError, "bincount", "minlength", "3 and 2", "Pass"),
    (lambda: ops.bincount(IDS, 2**30), ValueError, "bincount", "weights", "integer dtype", "JAX_ENABLE_X64"),
    (lambda: ops.bincount(IDS, implementation="cub"), ValueError, "bincount", "implementation", "cub", "auto, xla, triton"),
    (lambda: ops.joint_count(IDS, (2,)), TypeError, "joint_count", "ids", "ndarray", "Pass"),
    (lambda: ops.joint_count((IDS,), (2, 2)), ValueError, "joint_count", "sizes", "1 and 2", "Pass"),
    (lambda: ops.joint_count((IDS, IDS[:, None]), (2, 2)), ValueError, "joint_count", "ids", r"\(3, 1\)", "Broadcast"),
    (lambda: ops.histogram(X, 1, 5, 1), RangeError, "histogram", "min", "5 and 1", "Swap"),
    (lambda: ops.histogram(X, 1, -np.inf, 5), RangeError, "histogram", "min", "-inf", "Pass edges"),
    (make_traced_call(lambda m: ops.histogram(X, 1, m, np.nan), 0), RangeError, "histogram", "max", "nan", "Pass edges"),
    (lambda: ops.histogram(X, 1, 0, 3**99), RangeError, "histogram", "max", str(3**99), "Pass a float"),
    (lambda: ops.histogram(X, 1, X, 9), TypeError, "histogram", "min", r"got an array of shape \(2,\)\. ", "vmap"),
    (lambda: ops.histogram(np.float32([-3, -1, 1]), 2, max=0), RangeError, "histogram", "max", "None and 0", "Pass `min`"),
    (make_traced_call(lambda x: ops.histogram_bin_index(x, 2, max=-0.0), X), RangeError, "histogram_bin_index", "max", "None and 0", "Pass `min`"),
    (lambda: ops.histogram_bin_edges(X, 2, max=-1), RangeError, "histogram_bin_edges", "max", "None and -1", "Pass `min`"),
    (lambda: ops.histogramdd(POINTS, 2, [(None, 0), None]), RangeError, "histogramdd", "ranges", "None and 0", "Pass `min`"),
    (lambda: ops.histogramdd(POINTS, 2, [POINTS]), ValueError, "histogramdd", "ranges", r"got \[an array of shape \(4, 2\)\]", "Pass"),
    (lambda: ops.number_count(IDS, IDS), TypeError, "number_count", "upper_range", r"got an array of shape \(3,\)", "Pass"),
    (lambda: ops.histogram(X, [[0], *range(999)]), TypeError, "histogram", "bins", r"4, \.\.\.\]", "Pass"),
    (lambda: ops.masked_select(X, True, fill_value=10**400), ValueError, "masked_select", "fill_value", r"1000+\.\.\.0", "Pass"),
    (lambda: ops.masked_select(POINTS, X > 1, axis=0), ValueError, "masked_select", "mask", r"got shape \(2,\)", "per slice"),
    (lambda: ops.unique(POINTS, axis=0, where=POINTS > 1), ValueError, "unique", "where", r"got shape \(4, 2\)", "per slice"),
    (make_traced_call(lambda m: ops.unique(X, where=m), X > 1), TypeError, "unique", "size", "None", "static_argnames"),
    (make_traced_call(lambda m: ops.unique_consecutive(X, where=m), X > 1), TypeError, "unique_consecutive", "size", "None", "static_argnames"),
    (lambda: ops.run_length_decode(X, IDS), ValueError, "run_length_decode", "counts", r"\(2,\) and \(3,\)", "Reshape"),
    (lambda: ops.histogram(X, X, 0, 1), ValueError, "histogram", "max", "0 and 1", "Pass either"),
    (lambda: ops.histogram(X, [1]), ValueError, "histogram", "bins", r"\(1,\)", "Pass"),
    (lambda: ops.histogram(X, [[0, 1], [2]]), TypeError, "histogram", "bins", r"\[2\]", "Pass"),
    (make_traced_call(lambda x: ops.histogram(x, [0, 2, 1]), X), ValueError, "histogram", "bins", "2 then 1", "Sort"),
    (lambda: ops.histogram_bin_edges(X, [0, np.nan]), ValueError, "histogram_bin_edges", "bins", "nan", "Sort"),
    (lambda: ops.histogramdd(np.zeros((2, 40))), ValueError, "histogramdd", "`x`", r"\(2, 40\)", "Stack"),
    (lambda: ops.histogramdd(POINTS, [2]), ValueError, "histogramdd", "bins", "got 1", "Pass"),
    (lambda: ops.histogramdd(POINTS, 2, (0, 1)), ValueError, "histogramdd", "ranges", r"\(0, 1\)", "Pass"),
    (lambda: ops.run_length_encode(IDS, fill_value=0.5), ValueError, "run_length_encode", "fill_value", "0.5", "Pass"),
    (lambda: ops.unique_consecutive(IDS, fill_value=2**70), ValueError, "unique_consecutive", "fill_value", str(2**70), "Pass"),
    (make_traced_call(ops.unique, X), TypeError, "unique", "size", "None", "static_argnames"),
    (lambda: ops.unique(X, upper_range=2), TypeError, "unique", "`x`", "float64", "astype"),
    (lambda: ops.unique(IDS[None], axis=0, upper_range=2), ValueError, "unique", "upper_range", "2", "Omit"),
    (lambda: ops.unique_all(IDS, upper_range=2**31), ValueError, "unique_all", "upper_range", str(2**31), "Pass"),
    (make_abstract_call(ops.unique_all, 2**31), ValueError, "unique_all", "`x`", str(2**31), "JAX_ENABLE_X64"),
    (make_traced_call(ops.nonzero, X), TypeError, "nonzero", "size", "None", "static_argnames"),
    (lambda: ops.nonzero(X[0]), ValueError, "nonzero", "`x`", r"\(\)", "Pass"),
    (lambda: ops.nonzero(POINTS, fill_value=(0,)), ValueError, "nonzero", "fill_value", "got 1", "Pass"),
    (lambda: ops.masked_select(X, X), TypeError, "masked_select", "mask", "float64", "astype"),
    (lambda: ops.masked_select(X, None), TypeError, "masked_select", "mask", "None", "Pass"),
    (lambda: ops.segment_reduce(POINTS, IDS, 2), ValueError, "segment_reduce", "values", r"\(4, 2\)", "Move"),
    (lambda: ops.segment_reduce(IDS, IDS, 2, "mode"), ValueError, "segment_reduce", "reduction", "mode", "Use"),
    (lambda: ops.segment_reduce(IDS * 2**62, IDS, 2), ValueError, "segment_reduce", "values", "does not fit", "float values"),
    (lambda: ops.group_by(IDS, 2, capacity=[1]), ValueError, "group_by", "capacity", r"\(1,\)", "Pass"),
    (lambda: ops.group_by(IDS, 2, capacity=-1), ValueError, "group_by", "capacity", "-1", "Clip"),
    (lambda: ops.run_length_decode(np.array(1), 1), ValueError, "run_length_decode", "values", r"\(\)", "Pass"),
    (lambda: ops.run_length_decode(IDS, -2), ValueError, "run_length_decode", "counts", "-2", "Clip"),
    (make_traced_call(ops.run_length_decode, IDS, IDS), TypeError, "run_length_decode", "size", "None", "static_argnames"),
    (lambda: ops.align_groups(IDS, 2), TypeError, "align_groups", "groups", "rray", "group_by"),
    (lambda: ops.align_groups(jax.vmap(lambda i: ops.group_by(i, 2))(IDS[None]), 2), ValueError, "align_groups", "groups", r"\(1, 2\)", "vmap"),
    (lambda: ops.align_groups(ops.group_by(IDS, 2), 0), ValueError, "align_groups", "block_size", "0", "Pass"),
    (lambda: ops.align_groups(ops.group_by(np.arange(9), 9), 2**28), ValueError, "align_groups", "block_size", str(9 * 2**28), "smaller"),
    (lambda: ops.group_by(IDS, 2, capacity=1.5), TypeError, "group_by", "capacity", "float", "astype"),
    (lambda: ops.one_hot(IDS, 1), ValueError, "one_hot", "`x`", "got 1", "allow_out_of_range"),
    (lambda: ops.equal(IDS, X), ValueError, "equal", "`y`", r"\(3,\) and \(2,\)", "Reshape"),
    (lambda: ops.equal(IDS, IDS.astype("i2")), TypeError, "equal", "`y`", "int32 and int16", "astype"),
    (lambda: ops.less_than(X * 1j, X), TypeError, "less_than", "`x`", "complex", "astype"),
    (lambda: Tally.zeros(2).add(IDS), ValueError, "Tally.add", "counts", r"\(3,\)", "Sum"),
    (lambda: Tally.zeros(3).add(-IDS), ValueError, "Tally.add", "counts", "got -1", "Mask"),
    (lambda: Tally.zeros().add(2**63), ValueError, "Tally.add", "counts", str(2**63), "Use a float"),
    (lambda: Tally.zeros(2) + IDS, ValueError, "Tally.__add__", "other", r"\(2,\) and \(3,\)", "Reshape"),
    (lambda: Tally.zeros(3) + -IDS, ValueError, "Tally.add", "counts", "got -1", "Mask"),
    (lambda: jnp.array(1) + Tally.zeros(), TypeError, "Tally", "self", "conversion", "tally first"),
    (lambda: int(Tally.zeros(2)), TypeError, "Tally", "self", r"\(2,\)", "Index"),
    (lambda: list(Tally.zeros()), TypeError, "Tally", "self", r"\(\)", "`int`"),
    (lambda: Tally.zeros().to_array(int), TypeError, "Tally.to_array", "dtype", "int32", "Pass"),
    (lambda: jnp.asarray(Tally.zeros()), TypeError, "Tally", "self", "conversion", "to_array"),
    (lambda: Tally(np.zeros(5)).add(1), TypeError, "Tally.add", "leaves", "float64", "psum"),
    (lambda: jax.tree.map(jnp.sum, Tally.zeros(2)).to_numpy(), ValueError, "Tally.to_numpy", "words", r"\(\)", "leading axes"),
    (lambda: Tally.from_state_dict({"low": 1}), ValueError, "Tally.from_state_dict", "state", r"got \['low'\]", "to_state_dict"),
    (lambda: Tally.from_state_dict({"low": 2**32, "high": 0}), ValueError, "Tally.from_state_dict", "low", str(2**32), "Pass"),
    (lambda: Tally.from_state_dict({"low": 1.0, "high": 0}), TypeError, "Tally.from_state_dict", "low", "float64", "astype"),
    (lambda: Tally.from_state_dict({"low": IDS, "high": 0}), ValueError, "Tally.from_state_dict", "high", r"got \(\)", "Pass"),
    (lambda: Tally.zeros(3).merge(IDS), TypeError, "Tally.merge", "other", "ndarray", "Use `add`"),
    (make_traced_call(Tally.to_numpy, Tally(np.zeros(5, int))), TypeError, "Tally.to_numpy", "self", "traced", "Return"),
    (lambda: jax.jit(Tally.add)(Tally.zeros(3), -IDS).to_numpy(), ValueError, "Tally.to_numpy", "self", "negative", "checkify"),
    (lambda: make_histogram(4), RangeError, "StreamingHistogram.empty", "min", "None and None", "Pass both"),
    (lambda: StreamingHistogram.empty(4, max=0), RangeError, "StreamingHistogram.empty", "max", "None and 0", "Pass `min`"),
    (lambda: jax.jvp(lambda high: make_histogram(4, 0, high), (1.0,), (1.0,)), TypeError, "StreamingHistogram.empty", "max", "differentiated", "stop_gradient"),
    (lambda: make_histogram(4, 1, 1), RangeError, "StreamingHistogram.empty", "min", "1 and 1", "Pass both"),
    (lambda: make_histogram().merge(make_histogram(2, 0, 2)), ValueError, "StreamingHistogram.merge", "other", "different", "Make both"),
    (lambda: make_histogram().merge(make_histogram(3, 0, 1)), ValueError, "StreamingHistogram.merge", "other", r"\(3,\) by bounds", "Make both"),
    (lambda: np.asarray(make_histogram()), TypeError, "StreamingHistogram", "self", "conversion", "to_numpy"),
    (lambda: jax.tree.map(lambda x: x[0], make_histogram()).counts, ValueError, "StreamingHistogram.counts", "words", r"\(\)", "stacking axes"),
    (lambda: StreamingHistogram.logarithmic(0), ValueError, "StreamingHistogram.logarithmic", "relative_error", "got 0", "Pass"),
    (lambda: StreamingHistogram.logarithmic(1e-6, 1e-99), ValueError, "StreamingHistogram.logarithmic", "relative_error", "1e-06", "larger"),
    (lambda: StreamingHistogram.logarithmic(0.1, 2, 1), RangeError, "StreamingHistogram.logarithmic", "min_magnitude", "2.0 and 1.0", "Pass"),
    (make_traced_call(StreamingHistogram.logarithmic, 0.1), TypeError, "StreamingHistogram.logarithmic", "relative_error", "Tracer", "Python number"),
    (lambda: make_histogram().quantile(50), ValueError, "StreamingHistogram.quantile", "`q`", "50", "Divide"),
    (lambda: jax.vmap(lambda _: make_histogram())(X).add(X), ValueError, "StreamingHistogram.add", "self", r"\(2, 2\)", "vmap"),
    # Size limits, checked before anything is allocated.
    (lambda: ops.bincount(IDS << 30), ValueError, "bincount", "length", str(2**30 + 1), "Pass"),
    (lambda: ops.histogram(X, 2**26 + 1), ValueError, "histogram", "bins", str(2**26 + 1), "Pass"),
    (lambda: ops.histogramdd(POINTS, 2**15), ValueError, "histogramdd", "bins", "32768, 32768", "smaller"),
    (make_abstract_call(lambda x: ops.one_hot(x, 2**20), 2**23), ValueError, "one_hot", "depth", "8388608", "smaller"),
    (make_abstract_call(lambda x: ops.number_count(x, 2), 2**16, 2**15), ValueError, "number_count", "numbers", str(2**31), "JAX_ENABLE_X64"),
    (make_abstract_call(jax.vmap(lambda x: ops.histogram(x, axis_name="i"), axis_name="i"), 4, 2**29), ValueError, "histogram", "input", str(2**31), "JAX_ENABLE_X64"),
    (make_abstract_call(lambda x: ops.bincount(x, x, length=2), 2**31), ValueError, "bincount", "weights", str(2**31), "Split"),
    (make_abstract_call(lambda x: ops.group_by(x, 2), 2**31), ValueError, "group_by", "ids", str(2**31), "JAX_ENABLE_X64"),
    (lambda: ops.unique_consecutive(np.zeros(200), dtype="int8"), ValueError, "unique_consecutive", "`x`", "200", "wider"),
    (lambda: jax.export.export(jax.jit(lambda x: ops.bincount(x, length=2, implementation="mosaic")), platforms=["tpu"])(IDS), ValueError, "bincount", "implementation", "mosaic", "Use 'auto'"),
    (lambda: ops.median(X > 1), TypeError, "median", "x", "bool", "astype"),
    (lambda: ops.quantile(X, [0.5, 99]), ValueError, "quantile", "q", "99", "Divide"),
    (lambda: ops.quantile(X, np.nan), ValueError, "quantile", "q", "nan", "Divide"),
    (lambda: ops.quantile(X, POINTS), ValueError, "quantile", "q", r"\(4, 2\)", "vmap"),
    (lambda: ops.quantile(X, np.zeros(2**20 + 1)), ValueError, "quantile", "q", "1048577", "smaller"),
    (lambda: ops.quantile(X, 0.5, method="cubic"), ValueError, "quantile", "method", "cubic", "linear"),
    (lambda: ops.quantile(X, 0.5, weights=X), ValueError, "quantile", "method", "linear", "Pass"),
    (lambda: ops.quantile(X, 0.5, method="inverted_cdf", weights=X - 1), ValueError, "quantile", "weights", "a row", "Mask"),
    (lambda: ops.segment_quantile(X, IDS, 2, 0.5), ValueError, "segment_quantile", "values", r"\(2,\)", "vmap"),
    (lambda: ops.segment_quantile(IDS, IDS, 3, 0.5, method="lower"), ValueError, "segment_quantile", "values", "empty segment", "float"),
    (lambda: ops.kth_value(X, 3), ValueError, "kth_value", "`k`", "3", "Clip"),
    (lambda: ops.kth_value(X, 2, where=X > 1), ValueError, "kth_value", "`k`", "outside", "Clip"),
    (lambda: ops.top_p_threshold(X, 90), ValueError, "top_p_threshold", "`p`", "90", "Divide"),
    (lambda: ops.sort(X * 1j), TypeError, "sort", "`x`", "complex", "astype"),
    (lambda: ops.argsort(X, implementation="triton-interpret"), ValueError, "argsort", "`implementation`", "no such kernel", "'auto'"),
    (lambda: ops.searchsorted(POINTS, X), ValueError, "searchsorted", "`a`", r"\(4, 2\)", "vmap"),
    (lambda: ops.searchsorted(X, IDS), TypeError, "searchsorted", "`a` and `v`", "int64", "astype"),
    (lambda: ops.searchsorted(X, X, "l"), ValueError, "searchsorted", "`side`", "'l'", "left"),
    (lambda: ops.isin(X, X, upper_range=2), TypeError, "isin", "`element`", "float64", "astype"),
    (lambda: ops.tree.histogram({"w": [X > 0]}), TypeError, "tree.histogram", r"`tree\['w'\]\[0\]`", "bool", "astype"),
    (lambda: ops.tree.quantile([IDS[:0]], 0.5, method="lower"), ValueError, "tree.quantile", "`tree`", "empty", "float dtype"),
    (lambda: StreamingHistogram.empty(2, 0, 1, shape=2).add(POINTS, axis=1), ValueError, "StreamingHistogram.add", "`axis`", r"\(4,\)", "`shape`"),
    (make_traced_call(ops.top_k, X, 2), TypeError, "top_k", "`k`", "traced", "static_argnames"),
    (lambda: ops.quantile(IDS, 0.5, method="lower", where=IDS > 1), ValueError, "quantile", "x", "empty row", "float"),
    (lambda: ops.quantile(IDS[:0], 0.5, method="lower"), ValueError, "quantile", "x", "empty row", "float"),
]  # fmt: skip

# (an op of traced arguments, valid arguments, invalid arguments, the message prefix)
INVALID_VALUE_CASES = {
    "range": (lambda *b: ops.histogram(X, 2, *b), (0.0, 1.0), (1.0, 0.0), "histogram: `min`"),
    "max_alone": (lambda b: ops.histogram(X, 2, max=b), (1.0,), (0.0,), "histogram: `min`"),
    "infinite": (lambda b: ops.histogram(IDS, 2, 0, b, density=True), (1.0,), (np.inf,), "histogram: `min`"),
    "range_edges": (lambda b: ops.histogram_bin_edges(X, 2, b, 1), (0.0,), (np.nan,), "histogram_bin_edges"),
    "edges": (lambda e: ops.histogram(X, e), (X,), (X[::-1],), "histogram: edges"),
    "subnormal_edges": (lambda e: ops.histogram(X, e), (X * 1e-40,), (X[::-1] * 1e-40,), "histogram: edges"),
    "nan_edges": (lambda e: ops.histogramdd(POINTS, [2, e])[0], (X,), (np.array([0, np.nan]),), "histogramdd"),
    "overflow": (lambda w: ops.bincount(IDS * 0, w, length=1), (1,), (2**30,), "bincount: `weights`"),
    "overflow_density": (lambda w: ops.histogram(X, 1, weights=w, density=True), (1,), (2**30,), "histogram: `weights`"),
    "counts": (lambda c: ops.run_length_decode(IDS, c, size=3), (1,), (-1,), "run_length_decode"),
    "bin_index": (lambda b: ops.histogram_bin_index(X, 2, b, 1), (0.0,), (2.0,), "histogram_bin_index: `min`"),
    "segment_overflow": (lambda v: ops.segment_reduce(jnp.full((3, 2), v), IDS * 0, 1), (1,), (2**30,), "segment_reduce: `values`"),
    "capacity": (lambda c: ops.group_by(IDS, 2, capacity=c).order, (1,), (-1,), "group_by"),
    "q": (lambda q: ops.quantile(np.float32(X), q), (0.5,), (-1e-40,), "quantile: `q`"),
    "k": (lambda k: ops.kth_value(IDS, k), (3,), (4,), "kth_value: `k`"),
    "p": (lambda p: ops.top_p_threshold(np.float32(X), p), (0.5,), (1.5,), "top_p_threshold: `p`"),
    "quantile_weights": (lambda w: ops.quantile(IDS, 0.5, method="inverted_cdf", weights=w), (1.0,), (np.inf,), "quantile: `weights`"),
    "empty_row": (lambda low: ops.quantile(IDS, 1, method="lower", where=low < IDS), (0,), (1,), "quantile: `x`"),
    "one_hot": (lambda x: ops.one_hot(jnp.asarray(x), 2), (1,), (2,), "one_hot"),
    "quantile": (lambda q: make_histogram(2, 0, 2).add(X).quantile(q).astype(np.float32), (0.5,), (2.0,), "StreamingHistogram.quantile"),
}  # fmt: skip


class ErrorsTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(ERROR_CASES)
    def test_message_names_op_argument_value_and_remedy(self, call, error, op, *message_parts):
        with self.assertRaisesRegex(
            error, re.compile(".*".join([f"^{op}: ", *message_parts]), re.S)
        ):
            call()

    def test_range_error_is_a_value_error_and_a_type_error(self):
        self.assertTrue(issubclass(RangeError, ValueError) and issubclass(RangeError, TypeError))

    def test_every_raise_has_an_error_case(self):
        reached = set()
        with config.traceback_filtering("off"):
            for call, error, *_ in ERROR_CASES:
                try:
                    call()
                except error as raised:
                    frames = traceback.extract_tb(raised.__traceback__)
                    reached |= {(frame.filename, frame.lineno) for frame in frames}
        package = pathlib.Path(ops.__file__).parent
        raises = {
            (str(path), node.lineno)
            for path in package.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Raise) and "NotImplementedError" not in ast.unparse(node)
        }
        self.assertEmpty(raises - reached)

    @parameterized.named_parameters((name, *case) for name, case in INVALID_VALUE_CASES.items())
    def test_traced_invalid_values_are_filled_and_reported(
        self, op, valid_arguments, invalid_arguments, message_prefix
    ):
        checked = jax.jit(checkify.checkify(op, checkify.user_checks | checkify.index_checks))
        error, result = checked(*valid_arguments)
        self.assertIsNone(error.get())
        self.assert_arrays_equal(result, op(*valid_arguments))
        self.assertStartsWith(checked(*invalid_arguments)[0].get(), message_prefix)
        filled = np.full_like(result, support.get_expected_fill(result.dtype))
        batched = jax.vmap(op)(*map(np.array, zip(valid_arguments, invalid_arguments, strict=True)))
        self.assert_arrays_equal(batched, np.stack([result, filled]))

    def test_checkify_reports_invalid_totals_through_scan_and_vmap(self):
        def accumulate(steps):
            return jax.lax.scan(lambda t, c: (t.add(c), None), Tally.zeros(()), steps)[0]

        self.assertStartsWith(
            checkify.checkify(jax.vmap(accumulate))(-IDS[None])[0].get(), "Tally.add"
        )
        error, _ = jax.jit(checkify.checkify(StreamingHistogram.merge))(
            make_histogram(), make_histogram(2, 0, 2)
        )
        self.assertStartsWith(error.get(), "StreamingHistogram.merge")
        zeroed = jax.tree.map(jnp.zeros_like, make_histogram())
        error, _ = checkify.checkify(StreamingHistogram.add)(zeroed, X)
        self.assertStartsWith(error.get(), "StreamingHistogram.add")


if __name__ == "__main__":
    absltest.main()
