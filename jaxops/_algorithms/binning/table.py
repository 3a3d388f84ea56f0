"""The format of a threshold table: the first key of each bin, any lookup entries, then a header."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from jaxops._algorithms.binning.edges import get_padded_edge_count
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.namespace import get_namespace, prevent_fusion

_RANK_BITS = 16  # a lookup entry is `threshold_count << _RANK_BITS | first_rank`


class LookupSpec(NamedTuple):
    entry_count: int
    step_count: int  # comparisons per value; an entry holds fewer than 2**step_count thresholds
    is_logarithmic: bool | None = None  # None if only the header knows


class TableHeader(NamedTuple):
    """Scalars in the keys' dtype. Floats are stored as their bit patterns."""

    has_fast_path: Array  # non-zero if the estimate, or the lookup, is exact for every value
    max_position_error: Array  # a float: the estimate's largest error at any edge
    reachable_count: Array  # how many thresholds are no larger than the largest key
    origin: Array  # for integer data: the key that coordinates are measured from
    shift: Array  # a float: position = (coordinate + shift) * scale
    scale: Array  # a float
    is_logarithmic: Array  # if non-zero, index = (the coordinate's key >> key_shift) - key_offset
    key_shift: Array
    key_offset: Array

    @classmethod
    def read(cls, read_entry: Callable[[int], Array]) -> Self:
        return cls(*map(read_entry, range(-len(cls._fields), 0)))

    @classmethod
    def create_empty(cls, key: Array) -> Self:
        return cls(*[get_namespace(key).zeros((), key.dtype)] * len(cls._fields))


def get_lookup_offset(bin_count: int) -> int:
    """The index of the first lookup entry."""
    return get_padded_edge_count(bin_count)


def pack_table(entries: Array, header: TableHeader) -> Array:
    xp = get_namespace(entries, *header)
    words = xp.stack([xp.asarray(x).astype(entries.dtype) for x in header])
    return xp.concatenate([prevent_fusion(entries), words])  # or each consumer recomputes them


def pack_lookup_entries(first_ranks: Array, threshold_counts: Array) -> Array:
    return threshold_counts << _RANK_BITS | first_ranks


def unpack_lookup_entries(entries: Array) -> tuple[Array, Array]:
    """The number of thresholds in earlier entries, and in this one."""
    entries = entries.astype(np.int32)
    return entries & 2**_RANK_BITS - 1, entries >> _RANK_BITS


def to_coordinate(x: Array, origin: Array) -> Array:
    """A float that is monotonic in `x`: a float itself, or a key's distance to `origin`."""
    if floats.is_float(x.dtype):
        return x
    distance = get_namespace(x).maximum(x, origin) - origin
    return sort_keys.to_unsigned(distance).astype(f"f{x.dtype.itemsize}")


def compute_position(coordinate: Array, header: TableHeader) -> Array:
    """The approximate index of a bin, or of a linear entry.

    It is monotonic in `coordinate`, and has no multiply-add that a compiler could fuse.
    """
    return (coordinate + floats.from_bits(header.shift)) * floats.from_bits(header.scale)


def clamp_position(position: Array, maximum: int) -> Array:
    xp = get_namespace(position)
    position = xp.where(position > 0, position, 0)  # NaN too
    return xp.where(position < maximum, position, maximum)


def round_position(position: Array) -> Array:
    """The nearest int32 to a position below 2^23. Adding 2^nmant leaves it in the low bits."""
    rounded = position + 2.0 ** np.finfo(position.dtype).nmant
    return floats.to_bits(rounded).astype(np.int32) & (2**23 - 1)


def is_scale_safe(scale: Array) -> Array:
    """With a larger scale, a position would depend on whether subnormals are flushed."""
    info = np.finfo(scale.dtype)
    return (scale >= info.tiny) & (scale < 2.0 ** (info.maxexp - 28))


def compute_lookup_index(
    coordinate: Array, header: TableHeader, spec: LookupSpec, is_cpu: bool = False
) -> Array:
    xp, last_index = get_namespace(coordinate), spec.entry_count - 1

    def compute_linear_lookup_index() -> Array:
        position = clamp_position(compute_position(coordinate, header), last_index)
        # XLA's saturating conversion is slow on the CPU.
        return round_position(xp.floor(position)) if is_cpu else position.astype(np.int32)

    def compute_logarithmic_lookup_index() -> Array:
        lookup_index = (sort_keys.to_key(coordinate) >> header.key_shift) - header.key_offset
        return xp.minimum(xp.maximum(lookup_index, 0), last_index).astype(np.int32)

    if spec.is_logarithmic is None:
        return xp.where(
            header.is_logarithmic != 0,
            compute_logarithmic_lookup_index(),
            compute_linear_lookup_index(),
        )
    return (
        compute_logarithmic_lookup_index() if spec.is_logarithmic else compute_linear_lookup_index()
    )
