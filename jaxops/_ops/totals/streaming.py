"""The jitted implementations of `StreamingHistogram`."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinArrays, BinSpec, compute_bins
from jaxops._algorithms.binning.operation import BinOperands, BinOutputs, ComputeBins
from jaxops._core import invalid_values, tracing
from jaxops._core.operation import AxisName
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._ops.counting.counts import CountArguments, CountOptions, compute_counts
from jaxops._ops.totals.bins_encoding import BinsKind, DecodedBins, encode_bins
from jaxops._ops.totals.count_encoding import Totals
from jaxops._ops.totals.operations import ComputeBinsFromEdgeWords, encode_values
from jaxops._ops.totals.quantile import (
    InterpolateQuantiles,
    QuantileOperands,
    interpolate_quantiles,
)
from pallas_kernels.histogram.problem import InputColumn

_FLOAT32 = np.dtype(np.float32)
OUTLIER_COUNT = 3  # the totals are [below, *counts, above, nans]
DIFFERENT_BINS_MESSAGE = (
    "StreamingHistogram.merge: `other` must have the same bins as `self`, got {}. "
    "Make both with the same arguments to `empty`."
)
INVALID_Q_MESSAGE = (
    "StreamingHistogram.quantile: `q` must lie in [0, 1], got {}. Divide percentiles by 100."
)
_INVALID_BINS_MESSAGE = (
    "StreamingHistogram.add: `self` must have valid bins, got zeroed or mixed ones. "
    "Use `reset`, not `zeros_like`, and sum only histograms with the same bins."
)


class HistogramLeaves(NamedTuple):
    words: Array
    encoded_bounds: Array | None
    encoded_edges: Array | None

    @property
    def spec(self) -> BinSpec:
        return BinSpec(self.words.shape[-2] - OUTLIER_COUNT, self.encoded_edges is not None)

    @property
    def encoded_bins(self) -> Array:
        (encoding,) = (x for x in self[1:] if x is not None)
        return encoding

    @classmethod
    def from_encodings(cls, spec: BinSpec, words: Array, encoded_bins: Array) -> Self:
        return cls(words, None, encoded_bins) if spec.has_edges else cls(words, encoded_bins, None)


def _apply_bins_operation(
    spec: BinSpec, data_dtype: np.dtype, edge_dtype: np.dtype, value_words: Array
) -> BinOutputs:
    if value_words.ndim > 2:  # a stack of histograms
        compute_row = functools.partial(_apply_bins_operation, spec, data_dtype, edge_dtype)
        return jax.vmap(compute_row)(value_words)
    parameters = spec.bin_count, data_dtype, edge_dtype, None, spec.lookup
    if spec.has_edges:
        return apply_operation(ComputeBinsFromEdgeWords(*parameters), BinOperands(value_words))
    return apply_operation(ComputeBins(*parameters), BinOperands(None, *value_words))


@tracing.jit_implementation()
def stack_bounds(low: Array, high: Array) -> Array:
    """The words of bounds that are each a scalar, or words already."""
    return jnp.stack([bound if bound.ndim else encode_values(bound) for bound in (low, high)])


@tracing.jit_implementation(0, 1)
def encode_unvalidated_bins(spec: BinSpec, kind: BinsKind, value_words: Array) -> Array:
    """Invalid bins are encoded as zeros, which flags the histogram even after `reset`."""
    _, edges, is_invalid, *_ = _apply_bins_operation(spec, _FLOAT32, _FLOAT32, value_words)
    if not spec.has_edges:
        is_invalid |= (value_words[..., 0, :] == value_words[..., 1, :]).all(-1)
    if spec.error_message is not None:
        is_invalid = invalid_values.report_invalid(is_invalid, spec.error_message)
    encoding = encode_bins(kind, value_words, None if spec.has_edges else edges)
    return jnp.where(is_invalid[..., np.newaxis], 0, encoding)


@tracing.jit_implementation()
def decode_bins(encoded_bins: Array) -> DecodedBins:
    return DecodedBins.from_sum(encoded_bins)


@tracing.jit_implementation(0, 1)
def select_words(start: int, stop: int | None, leaves: HistogramLeaves) -> Array:
    """The totals from `start` to `stop`, or else at `start`. They are flagged with the bins."""
    is_invalid = decode_bins(leaves.encoded_bins).is_invalid[..., np.newaxis]
    words = Totals.from_words(leaves.words).flag(is_invalid).to_words()
    return words[..., start, :] if stop is None else words[..., start:stop, :]


@tracing.jit_implementation()
def compute_edges(leaves: HistogramLeaves) -> Array:
    bins, spec = decode_bins(leaves.encoded_bins), leaves.spec
    dtype = tracing.get_default_float()
    edges = _apply_bins_operation(spec, dtype, dtype, bins.get_value_words(spec)).edges
    return invalid_values.fill_invalid(bins.is_invalid[..., np.newaxis], edges)


@tracing.jit_implementation(0)
def add_values(
    options: CountOptions, leaves: HistogramLeaves, x: Array, where: Array | None
) -> HistogramLeaves:
    spec, data = leaves.spec.add_lookup(x.size), x[..., np.newaxis]
    digits, table = _compute_table(spec, x.dtype, leaves.encoded_bins)
    mapper = spec.create_mapper(counts_outliers=True)
    counts = compute_counts([mapper], [data], [table], CountArguments(options, None, where)).values
    words = _add_counts(options.axis_name, leaves.words, counts, digits)
    return HistogramLeaves.from_encodings(spec, words, digits)


# This and `_add_counts` are jitted separately, so that data of any shape shares their trace.
@tracing.jit_implementation(0, 1)
def _compute_table(spec: BinSpec, data_dtype: np.dtype, encoded_bins: Array) -> tuple[Array, Array]:
    bins = DecodedBins.from_sum(encoded_bins)
    if spec.has_edges:
        table = _apply_bins_operation(spec, data_dtype, _FLOAT32, bins.get_value_words(spec)).table
        return bins.digits, table
    if floats.is_float(data_dtype) and data_dtype != np.float64:
        spec, arrays = spec._replace(has_edges=True), BinArrays(bins.get_float32_edges())
    else:
        arrays = BinArrays(None, *bins.get_value_words(spec))
    return bins.digits, compute_bins(spec, arrays, InputColumn(jnp.zeros((0, 1), data_dtype))).table


@tracing.jit_implementation(0)
def _add_counts(axis_name: AxisName, words: Array, counts: Array, bin_digits: Array) -> Array:
    bins = DecodedBins(bin_digits)
    is_invalid = invalid_values.report_invalid(bins.is_invalid, _INVALID_BINS_MESSAGE)
    if axis_name is None:
        # Invalid bins flag the totals when those are read, so the hash is dead code here. Zeroed
        # bins are the exception: adding a valid histogram's leaves would make them valid.
        is_invalid = bins.is_zeroed
    is_invalid = invalid_values.reduce_invalid(is_invalid, axis_name)
    return Totals.from_words(words).add(Totals.from_counts(counts)).flag(is_invalid).to_words()


@tracing.jit_implementation(0)
def compare_bins(spec: BinSpec, encoded_bins: Array, other_encoded_bins: Array) -> Array:
    """Whether two valid encodings hold different values, for each histogram of a stack."""
    a, b = DecodedBins.from_sum(encoded_bins), DecodedBins.from_sum(other_encoded_bins)
    are_different = (a.get_value_words(spec) != b.get_value_words(spec)).any((-2, -1))
    return are_different & ~a.is_invalid & ~b.is_invalid


@tracing.jit_implementation()
def merge_histograms(
    a: HistogramLeaves, b: HistogramLeaves, are_different: Array
) -> HistogramLeaves:
    message = DIFFERENT_BINS_MESSAGE.format("different traced bounds or edges")
    is_invalid = invalid_values.report_invalid(are_different, message)
    is_invalid |= decode_bins(b.encoded_bins).is_invalid
    totals = Totals.from_words(a.words).add(Totals.from_words(b.words))
    words = totals.flag(is_invalid[..., np.newaxis]).to_words()
    return HistogramLeaves.from_encodings(a.spec, words, decode_bins(a.encoded_bins).digits)


@tracing.jit_implementation(0, 1)
def estimate_quantiles(
    q_epsilon: float,
    dtype: np.dtype,
    leaves: HistogramLeaves,
    q_words: Array,
    traced_q: Array | None,
) -> Array:
    """`traced_q` is the value that `q_words` encodes, if that may have a derivative."""
    bins, totals = decode_bins(leaves.encoded_bins), Totals.from_words(leaves.words[:-1])
    operands = QuantileOperands(
        totals,
        bins.get_value_words(leaves.spec),
        bins.kind == BinsKind.LOGARITHMIC,
        q_words.reshape(-1, q_words.shape[-1]),
    )
    operation = InterpolateQuantiles(leaves.spec.has_edges, q_epsilon, dtype)
    values, is_invalid_q = interpolate_quantiles(operation, operands, traced_q)
    message = INVALID_Q_MESSAGE.format("a traced value outside it")
    is_invalid = invalid_values.report_invalid(is_invalid_q, message)
    is_invalid |= bins.is_invalid | totals.is_flagged.any()
    return invalid_values.fill_invalid(is_invalid, values).reshape(q_words.shape[:-1])
