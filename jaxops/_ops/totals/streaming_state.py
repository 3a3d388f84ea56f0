"""Reads the leaves of a `StreamingHistogram` from a state dict of checkpoint format 1 or 2."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinSpec
from jaxops._core import validation
from jaxops._numerics import double_double
from jaxops._ops.totals import streaming, total_leaves
from jaxops._ops.totals.bins_encoding import BinsKind, get_encoding_size
from jaxops._ops.totals.streaming import HistogramLeaves, encode_values
from jaxops._ops.totals.total_leaves import StateDict

_OP = "StreamingHistogram.from_state_dict"
_FORMAT_1_TOTALS = ("below", "counts", "above", "nans")
_KEY_SETS = (
    {"words", "encoded_bounds"},
    {"words", "encoded_edges"},
    {*_FORMAT_1_TOTALS, "bounds"},
    {*_FORMAT_1_TOTALS, "given_edges"},
)


def check_leaves(op: str, leaves: HistogramLeaves) -> None:
    total_leaves.check_leaves(op, *leaves)
    words, has_edges = leaves.words, leaves.encoded_edges is not None
    _check_has_bin_axis(op, "words", words.shape[:-1], streaming.OUTLIER_COUNT + 1)
    stack_shape = words.shape[:-2][: max(leaves.encoded_bins.ndim - 1, 0)]
    shape = (*stack_shape, get_encoding_size(leaves.spec))
    key = "encoded_edges" if has_edges else "encoded_bounds"
    total_leaves.check_leaf_shape(op, key, leaves.encoded_bins, shape)


def read_leaves(state: StateDict) -> HistogramLeaves:
    keys = total_leaves.select_keys(_OP, state, *_KEY_SETS)
    if "words" not in keys:
        return _read_format_1(state, has_edges="given_edges" in keys)
    arrays = {key: total_leaves.read_words(_OP, state, key) for key in keys}
    leaves = HistogramLeaves(
        arrays["words"], arrays.get("encoded_bounds"), arrays.get("encoded_edges")
    )
    check_leaves(_OP, leaves)
    return leaves


def _read_format_1(state: StateDict, has_edges: bool) -> HistogramLeaves:
    totals = {key: total_leaves.read_format_1_totals(_OP, state[key]) for key in _FORMAT_1_TOTALS}
    shape = totals["counts"].low.shape
    _check_has_bin_axis(_OP, "counts", shape, 1)
    stack_shape, spec = shape[:-1], BinSpec(shape[-1], has_edges)
    words = {key: value.to_words() for key, value in totals.items()}
    for key in ("below", "above", "nans"):
        total_leaves.check_leaf_shape(_OP, key, totals[key].low, stack_shape)
        words[key] = words[key][..., np.newaxis, :]
    kind, value_words = _read_format_1_bins(state, spec, stack_shape)
    encoded_bins = streaming.encode_unvalidated_bins(spec, kind, value_words)
    return HistogramLeaves.from_encodings(
        spec, jnp.concatenate([*words.values()], -2), encoded_bins
    )


def _read_format_1_bins(
    state: StateDict, spec: BinSpec, stack_shape: tuple[int, ...]
) -> tuple[BinsKind, Array]:
    if not spec.has_edges:
        words = total_leaves.read_words(_OP, state, "bounds")
        shape = (*stack_shape, 2, double_double.WORD_COUNT)
        total_leaves.check_leaf_shape(_OP, "bounds", words, shape)
        return BinsKind.FLOAT64, words
    edges = validation.validate_array_like(
        _OP, "given_edges", state["given_edges"], ("integer", "float")
    )
    total_leaves.check_leaf_shape(_OP, "given_edges", edges, (*stack_shape, spec.bin_count + 1))
    return BinsKind.from_dtype(edges.dtype), encode_values(edges)


def _check_has_bin_axis(op: str, key: str, shape: tuple[int, ...], min_length: int) -> None:
    if not shape or shape[-1] < min_length:
        raise ValueError(
            f"{op}: `{key}` must hold at least {min_length} totals per histogram, got shape "
            f"{shape}. Index only the stacking axes of a histogram's leaves."
        )
