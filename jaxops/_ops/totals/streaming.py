"""The jitted implementations of `StreamingHistogram`."""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.binning import operation as binning
from jaxops._algorithms.binning.bins import BinArrays, BinSpec, compute_bins
from jaxops._algorithms.binning.min_max import Column
from jaxops._algorithms.binning.operation import BinOperands, Bins, TableSpec
from jaxops._algorithms.histogram.bin_mappers import ThresholdMapper
from jaxops._core import dispatch, invalid_values, sharding, tracing
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import AxisName
from jaxops._numerics import floats
from jaxops._numerics.double_double import DoubleDouble
from jaxops._ops.counting.counts import CountArguments, CountOptions, compute_counts
from jaxops._ops.quantiles import fractions
from jaxops._ops.totals import quantile
from jaxops._ops.totals.bins_encoding import BinsKind, DecodedBins, encode_bins
from jaxops._ops.totals.count_encoding import Totals

_FLOAT32 = np.dtype(np.float32)
OUTLIER_COUNT = 3  # the totals are [below, *counts, above, nans]
DIFFERENT_BINS_MESSAGE = (
    "StreamingHistogram.merge: `other` must have the same bins as `self`, got {}. "
    "Make both with the same arguments to `empty`."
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

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the histograms that share their bins. The axes of a stack precede these."""
        return self.words.shape[self.encoded_bins.ndim - 1 : -2]

    def broadcast_flags(self, flags: Array) -> Array:
        """Gives one flag per set of bins the rank of the totals."""
        return lax.expand_dims(flags, range(flags.ndim, self.words.ndim - 1))

    @classmethod
    def from_encodings(cls, spec: BinSpec, words: Array, encoded_bins: Array) -> Self:
        return cls(words, None, encoded_bins) if spec.has_edges else cls(words, encoded_bins, None)


def _compute_stored_bins(
    spec: BinSpec, data_dtype: np.dtype, edge_dtype: np.dtype, value_words: Array
) -> Bins:
    """Leading axes of `value_words` are those of a stack of histograms."""
    table_spec = TableSpec(
        spec.bin_count, data_dtype, edge_dtype, None, spec.lookup, request=spec.request
    )
    compute = _compute_from_edge_words if spec.has_edges else _compute_from_bound_words
    return call_deferred(compute, table_spec, value_words, value_words.ndim - 2)


def _compute_from_edge_words(spec: TableSpec, words: Array) -> Bins:
    outputs = binning.compute_explicit_bins(spec, *DoubleDouble.from_words(words))
    return outputs._replace(edges=floats.from_float64(outputs.edges, spec.edge_dtype))


def _compute_from_bound_words(spec: TableSpec, words: Array) -> Bins:
    return binning.compute_table(spec, BinOperands(None, *words))


def encode_values(values: Array | np.ndarray) -> Array:
    """The `DoubleDouble` words of real values. Concrete ones keep their full width."""
    if tracing.is_concrete(values):
        return _convert_to_words(None, jax.device_get(values))
    return _encode_traced_values(cast(Array, values))


@tracing.jit_implementation()
def _encode_traced_values(values: Array) -> Array:
    return call_deferred(_convert_to_words, None, values, is_piecewise_constant=True)


def _convert_to_words(_: None, values: Array) -> Array:
    return DoubleDouble.from_array(values).to_words()


@tracing.jit_implementation()
def stack_bounds(low: Array, high: Array) -> Array:
    """The words of bounds that are each a scalar, or words already."""
    return jnp.stack([bound if bound.ndim else encode_values(bound) for bound in (low, high)])


@tracing.jit_implementation(0, 1)
def encode_unvalidated_bins(spec: BinSpec, kind: BinsKind, value_words: Array) -> Array:
    """Invalid bins are encoded as zeros, which flags the histogram even after `reset`."""
    _, edges, is_invalid, *_ = _compute_stored_bins(spec, _FLOAT32, _FLOAT32, value_words)
    assert is_invalid is not None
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
    is_invalid = leaves.broadcast_flags(decode_bins(leaves.encoded_bins).is_invalid)
    words = Totals.from_words(leaves.words).flag(is_invalid).to_words()
    return words[..., start, :] if stop is None else words[..., start:stop, :]


@tracing.jit_implementation()
def compute_edges(leaves: HistogramLeaves) -> Array:
    bins, spec = decode_bins(leaves.encoded_bins), leaves.spec
    dtype = tracing.get_default_float()
    edges = _compute_stored_bins(spec, dtype, dtype, bins.get_value_words(spec)).edges
    return invalid_values.fill_invalid(bins.is_invalid[..., np.newaxis], edges)


@tracing.jit_implementation(0)
def add_values(
    options: CountOptions, leaves: HistogramLeaves, x: Array, where: Array | None
) -> HistogramLeaves:
    spec, data = leaves.spec.add_lookup(x.size, options.request), x[..., np.newaxis]
    digits, table = _compute_table(spec, x.dtype, leaves.encoded_bins)
    mapper = ThresholdMapper(spec, counts_outliers=True)
    counts = compute_counts([mapper], [data], [table], CountArguments(options, None, where)).values
    words = _add_counts(options.axis_name, leaves.words, counts, digits)
    return HistogramLeaves.from_encodings(spec, words, digits)


# This and `_add_counts` are jitted separately, so that data of any shape shares their trace.
@tracing.jit_implementation(0, 1)
def _compute_table(spec: BinSpec, data_dtype: np.dtype, encoded_bins: Array) -> tuple[Array, Array]:
    bins = DecodedBins.from_sum(encoded_bins)
    if spec.has_edges:
        table = _compute_stored_bins(spec, data_dtype, _FLOAT32, bins.get_value_words(spec)).table
        return bins.digits, table
    if floats.is_float(data_dtype) and data_dtype != np.float64:
        spec, arrays = spec._replace(has_edges=True), BinArrays(bins.get_float32_edges())
    else:
        arrays = BinArrays(None, *bins.get_value_words(spec))
    return bins.digits, compute_bins(spec, arrays, Column(jnp.zeros((0, 1), data_dtype))).table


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
    dispatch.log_algorithm("StreamingHistogram.merge", "xla/digits", "adds the totals")
    message = DIFFERENT_BINS_MESSAGE.format("different traced bounds or edges")
    is_invalid = invalid_values.report_invalid(are_different, message)
    is_invalid |= decode_bins(b.encoded_bins).is_invalid
    totals = Totals.from_words(a.words).add(Totals.from_words(b.words))
    words = totals.flag(a.broadcast_flags(is_invalid)).to_words()
    return HistogramLeaves.from_encodings(a.spec, words, decode_bins(a.encoded_bins).digits)


@tracing.jit_implementation(0, 1)
def estimate_quantiles(
    q_epsilon: float, dtype: np.dtype, leaves: HistogramLeaves, q: Array
) -> Array:
    """`q` is from `encode_q`."""
    op = "StreamingHistogram.quantile"
    dispatch.log_algorithm(op, "xla/search", f"interpolates in {leaves.spec.bin_count} bins")
    bins, totals = decode_bins(leaves.encoded_bins), Totals.from_words(leaves.words[..., :-1, :])
    shared = (
        bins.get_value_words(leaves.spec),
        bins.kind == BinsKind.LOGARITHMIC,
        sharding.replicate_axes(q).reshape(-1, q.shape[-1]),
    )
    rank = len(leaves.shape)
    operands = quantile.QuantileOperands(totals, *(lax.expand_dims(x, range(rank)) for x in shared))
    spec = quantile.EstimateSpec(leaves.spec.has_edges, q_epsilon, dtype)
    values, is_invalid_q = quantile.interpolate_quantiles(spec, operands)
    message = fractions.INVALID_Q_MESSAGE.format(op, "a traced value outside it")
    is_invalid = invalid_values.report_invalid(is_invalid_q, message)
    is_invalid |= bins.is_invalid | totals.is_flagged.any(-1, keepdims=True)
    values = jnp.moveaxis(invalid_values.fill_invalid(is_invalid, values), -1, 0)
    return values.reshape(q.shape[:-1] + leaves.shape)
