"""Encodes a histogram's bounds or edges so that a sum of equal encodings decodes to the same bins.

An encoding is a uint32 vector of 16-bit digits: a term count of 1, a `BinsKind`, two digits of a
hash, and a payload. Dividing a sum by its term count restores one term. The hash is not linear, so
it exposes a sum of different bins, as well as zeroed or rounded digits.

The payload is the edges or the two bounds, as `DoubleDouble` words. After bounds come their float32
edges, which would otherwise be most of the compile time and the launches of each `add`.
"""

import enum
import math
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from jaxops._algorithms.binning.bins import BinSpec
from jaxops._algorithms.binning.edges import compute_even_edges
from jaxops._numerics import double_double, floats
from jaxops._numerics.namespace import bitcast, get_namespace

_HEADER_SIZE = 4


class BinsKind(enum.IntEnum):
    """How the values were given. It is data, so that a checkpoint's template cannot change it."""

    FLOAT64 = 0
    FLOAT32 = 1
    INTEGER = 2
    LOGARITHMIC = 3

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> "BinsKind":
        if not floats.is_float(dtype):
            return cls.INTEGER
        return cls.FLOAT64 if dtype == np.float64 else cls.FLOAT32


class DecodedBins(NamedTuple):
    """One term of an encoding. Leading axes are those of a stack of histograms."""

    digits: Array

    @classmethod
    def from_sum(cls, encoding: Array) -> Self:
        xp, encoding = get_namespace(encoding), encoding.astype(np.uint32)
        term_count = xp.maximum(encoding[..., :1], 1)
        digits = encoding // term_count
        # A remainder means that the terms differed. No digit is 2^16, so the hash will not match.
        return cls(xp.where(digits * term_count == encoding, digits, 2**16))

    @property
    def is_zeroed(self) -> Array:
        return self.digits[..., 0] == 0

    @property
    def kind(self) -> Array:
        return self.digits[..., 1]

    def get_value_words(self, spec: BinSpec) -> Array:
        """The edges or the bounds, as uint32[..., value_count, 4]."""
        shape = (_get_value_count(spec), double_double.WORD_COUNT)
        words = self._get_payload()[..., : math.prod(shape)]
        return words.reshape(*words.shape[:-1], *shape)

    def get_float32_edges(self) -> Array:
        """Only for bins that were given by bounds."""
        return bitcast(self._get_payload()[..., 2 * double_double.WORD_COUNT :], np.float32)

    def _get_payload(self) -> Array:
        return self.digits[..., _HEADER_SIZE::2] | self.digits[..., _HEADER_SIZE + 1 :: 2] << 16

    @property
    def is_invalid(self) -> Array:
        stored_hash = self.digits[..., 2] | self.digits[..., 3] << 16
        return stored_hash != _compute_hash(self.digits)


def _get_value_count(spec: BinSpec) -> int:
    return spec.bin_count + 1 if spec.has_edges else 2


def get_encoding_size(spec: BinSpec) -> int:
    float32_edge_count = 0 if spec.has_edges else spec.bin_count + 1
    word_count = _get_value_count(spec) * double_double.WORD_COUNT + float32_edge_count
    return _HEADER_SIZE + 2 * word_count


def encode_concrete_bins(spec: BinSpec, kind: BinsKind, value_words: Array) -> Array:
    """Encodes valid bins in NumPy."""
    if spec.has_edges:
        return encode_bins(kind, value_words, None)
    low, high = double_double.DoubleDouble.from_words(value_words).high
    with np.errstate(all="ignore"):  # in values that `where` discards
        edges = compute_even_edges(low, high, spec.bin_count, np.dtype(np.float32), False)
    return encode_bins(kind, value_words, edges[: spec.bin_count + 1])


def encode_bins(kind: BinsKind, value_words: Array, float32_edges: Array | None) -> Array:
    xp, stack_shape = get_namespace(value_words), value_words.shape[:-2]
    payload = value_words.reshape(*stack_shape, -1)
    if float32_edges is not None:
        payload = xp.concatenate([payload, bitcast(float32_edges, np.uint32)], -1)
    values = xp.stack([payload & 0xFFFF, payload >> 16], -1).reshape(*stack_shape, -1)
    header = xp.broadcast_to(np.uint32([1, kind, 0, 0]), (*stack_shape, _HEADER_SIZE))
    digest = _compute_hash(xp.concatenate([header, values], -1))[..., np.newaxis]
    return xp.concatenate([header[..., :2], digest & 0xFFFF, digest >> 16, values], -1)


def convert_to_given_dtype(bins: DecodedBins, spec: BinSpec, default_int: np.dtype) -> np.ndarray:
    """The values of NumPy `bins`. Integers have `default_int` if they fit it, or else 64 bits."""
    high, low = double_double.DoubleDouble.from_words(bins.get_value_words(spec))
    if bins.is_invalid.any():
        return np.where(bins.is_invalid[..., np.newaxis], np.nan, high)
    if np.all(bins.kind == BinsKind.INTEGER):
        values = np.asarray(double_double.wrap_to_int64(high) + low.astype(np.int64))
        if ((values < 0) & (high > 0)).any():
            return values.astype(np.uint64)
        return (
            values.astype(default_int) if (values.astype(default_int) == values).all() else values
        )
    return np.asarray(high, np.float32 if np.all(bins.kind == BinsKind.FLOAT32) else np.float64)


def needs_float64(bins: DecodedBins, spec: BinSpec) -> bool:
    """Whether float32 cannot resolve valid NumPy `bins`.

    That is so if two distinct edges round to one float32, or a value is outside its normal range.
    """
    words = bins.get_value_words(spec)
    values = np.asarray(double_double.DoubleDouble.from_words(words).high)
    limits = np.finfo(np.float32)
    magnitudes = abs(values[np.isfinite(values) & (values != 0)])
    if ((magnitudes < limits.smallest_normal) | (magnitudes > limits.max)).any():
        return not bins.is_invalid
    edges = values.astype(np.float32) if spec.has_edges else bins.get_float32_edges()
    are_merged = edges[1:] == edges[:-1]
    if spec.has_edges and are_merged.any():
        are_merged &= (words[1:] != words[:-1]).any(-1)
    return bool(are_merged.any()) and not bins.is_invalid


def _compute_hash(digits: Array) -> Array:
    """Sums a multiply-xorshift mix of each digit and its index, omitting the hash's own digits."""
    xp = get_namespace(digits)
    index = xp.arange(digits.shape[-1], dtype=np.uint32)
    mixed = digits + (index + 1) * np.uint32(0x9E3779B1)
    for multiplier in (0x85EBCA77, 0xC2B2AE3D):
        mixed = (mixed ^ mixed >> 15) * np.uint32(multiplier)
    return xp.where(index >> 1 == 1, 0, mixed ^ mixed >> 16).sum(-1, dtype=np.uint32)
