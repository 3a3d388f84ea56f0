"""The implementations of `Tally`. Each decodes its words, and encodes one term."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import dispatch, invalid_values, tracing
from jaxops._core.operation import AxisName
from jaxops._ops.totals.count_encoding import FLAG, Totals

NEGATIVE_COUNT_MESSAGE = "Tally.add: `counts` must not be negative, got {}. Mask it out first."


@tracing.jit_implementation()
def decode_totals(words: Array) -> Totals:
    return Totals.from_words(words)


@tracing.jit_implementation(0)
def add_counts(axis_name: AxisName, words: Array, counts: Array) -> Array:
    dispatch.log_algorithm("Tally.add", "xla/digits", f"adds {counts.size} counts")
    message = NEGATIVE_COUNT_MESSAGE.format("a traced value below 0")
    totals = Totals.from_counts(counts).flag(invalid_values.report_invalid(counts < 0, message))
    if axis_name is not None:
        totals = Totals.from_words(lax.psum(totals.to_words(), axis_name))
    return Totals.from_words(words).add(totals).to_words()


@tracing.jit_implementation()
def merge_words(words: Array, other_words: Array) -> Array:
    dispatch.log_algorithm("Tally.merge", "xla/digits", "adds the totals")
    return Totals.from_words(words).add(Totals.from_words(other_words)).to_words()


def index_words(words: Array, key: tuple[Any, ...]) -> Array:
    """Indexes the totals. A traced index that is out of bounds gives a flagged total."""
    has_ellipsis = any(entry is Ellipsis for entry in key)
    key = (*key, slice(None)) if has_ellipsis else (*key, ..., slice(None))
    # No valid total has a top digit as large as `FLAG`.
    return jnp.asarray(words, np.uint32).at[key].get(mode="fill", fill_value=int(FLAG))


@tracing.jit_implementation(0)
def convert_to_float(dtype: np.dtype, words: Array) -> Array:
    totals = Totals.from_words(words)
    values = totals.to_float(dtype if dtype == np.float64 else np.dtype(np.float32))
    return invalid_values.fill_invalid(totals.is_flagged, values).astype(dtype)
