"""Validates and restores the leaves of `Tally` and `StreamingHistogram`."""

from collections.abc import Mapping, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import tracing, validation
from jaxops._ops.totals.count_encoding import WORD_COUNT, Totals

type StateDict = Mapping[str, Any]  # of arrays, nested lists, or further state dicts


def _holds_words(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


def are_readable_words(words: object) -> bool:
    """Whether `words` is a leaf of totals that this process can copy to the host."""
    if not (isinstance(words, Array | np.ndarray) and tracing.is_concrete(words)):
        return False
    if isinstance(words, Array) and (
        words.is_deleted() or not (words.is_fully_addressable or words.is_fully_replicated)
    ):
        return False
    return _holds_words(words.dtype) and words.shape[-1:] == (WORD_COUNT,)


def check_leaves(op: str, words: Array, *other_leaves: Array | None) -> None:
    """Refuses leaves that `jax.tree.map` or a collective gave a lossy dtype or another shape."""
    for leaf in (words, *other_leaves):
        if leaf is not None and not _holds_words(leaf.dtype):
            raise TypeError(
                f"{op}: the total's leaves must be 32-bit or 64-bit integers, got {leaf.dtype}. "
                "Use `psum`, not `pmean`, and exclude totals from casts."
            )
    if words.shape[-1:] != (WORD_COUNT,):
        raise ValueError(
            f"{op}: the last axis of `words` must have length {WORD_COUNT}, got shape "
            f"{words.shape}. Index, map and reduce only the leading axes of a total's leaves."
        )


def check_same_class(op: str, total: object, other: object) -> None:
    if not isinstance(other, type(total)):
        raise TypeError(
            f"{op}: `other` must be a {type(total).__name__}, got {type(other).__name__}. "
            "Use `add` for arrays."
        )


def select_keys(op: str, state: StateDict, *key_sets: Set[str]) -> Set[str]:
    """Returns the one of `key_sets` that `state` has. Entries that are None are ignored."""
    is_mapping = isinstance(state, Mapping)
    keys = {key for key in state if state[key] is not None} if is_mapping else set()
    if keys not in key_sets:
        raise ValueError(
            f"{op}: `state` must be a dict with the keys "
            f"{' or '.join(str(sorted(key_set)) for key_set in key_sets)}, got "
            f"{sorted(keys) if is_mapping else type(state).__name__}. "
            "Pass the result of `to_state_dict`."
        )
    return keys


def read_words(op: str, state: StateDict, key: str) -> Array:
    """Returns `state[key]` as uint32. Signed 32-bit values are read as their bit patterns."""
    words = state[key]
    if not isinstance(words, Array) or words.dtype.itemsize == 8:
        words = np.asarray(words)
    words = validation.validate_array(op, key, words, ("integer",))
    if words.dtype.itemsize == 8 and words.size:
        for value in (words.min(), words.max()):
            if not -(2**31) <= value < 2**32:
                raise ValueError(
                    f"{op}: `{key}` must hold 32-bit words, got {value}. "
                    "Pass the leaves as they were saved."
                )
    return jnp.asarray(words.astype(np.uint32))


def read_format_1_totals(op: str, state: StateDict) -> Totals:
    select_keys(op, state, {"low", "high"})
    totals = Totals(read_words(op, state, "low"), read_words(op, state, "high"))
    check_leaf_shape(op, "high", totals.high, totals.low.shape)
    return totals


def check_leaf_shape(op: str, key: str, leaf: Array, shape: tuple[int, ...]) -> None:
    if leaf.shape != shape:
        raise ValueError(
            f"{op}: `{key}` must have shape {shape} to match the other leaves, got {leaf.shape}. "
            "Pass the leaves of one total."
        )
