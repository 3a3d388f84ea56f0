"""Sorts integers that carry no index or value."""

import functools

from jax import Array

from jaxops._algorithms.sort import cpu
from jaxops._algorithms.sort.network import sort_short_rows
from jaxops._core import dispatch
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import Target
from jaxops._numerics import sort_keys

# Measured on the CPU: XLA sorts shorter rows faster, and several of them in parallel.
_MIN_RADIX_SORT_LENGTH, _MIN_BATCHED_RADIX_SORT_LENGTH = 1 << 18, 1 << 19


def sort_integers(op: str, rows: Array, target: Target) -> Array:
    length = rows.shape[-1]
    is_long = cpu.is_radix_sort_faster(length, target) and length >= (
        _MIN_BATCHED_RADIX_SORT_LENGTH if rows.size > length else _MIN_RADIX_SORT_LENGTH
    )
    compute_keys = functools.partial(sort_keys.to_key, policy=sort_keys.RADIX_KEYS)
    return dispatch.run_first_applicable(
        op,
        f"sorts rows of {length} integers",
        Algorithm(
            "xla/cpu-radix-sort",
            lambda: cpu.sort_records(rows, compute_keys, sort_keys.get_key_bits(rows.dtype)),
            is_long,
        ),
        Algorithm("xla/sort", lambda: sort_short_rows(rows)),
    )
