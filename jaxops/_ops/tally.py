"""Integer totals that stay exact past 2^32, with x64 off."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._algorithms.binning.min_max import get_id_range
from jaxops._algorithms.totals import tally
from jaxops._algorithms.totals.count_encoding import MAX_TERM_COUNT, WORD_COUNT
from jaxops._core import tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops import total_leaves
from jaxops._ops.total_leaves import StateDict


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tally:
    """An immutable array of running totals, exact below 2^63. It is a pytree.

    Its one leaf is additive, so `lax.psum` and `jax.tree.map(jnp.add, a, b)` merge tallies. A
    total that got a traced negative count or reached 2^63 is flagged until `reset`.

    Examples:
      >>> tally = jaxops.Tally.zeros(2)
      >>> for _ in range(3):
      ...     tally = tally.add(jnp.array([2_000_000_000, 1]))
      >>> tally.to_numpy().tolist()
      [6000000000, 3]
    """

    words: Array

    def __post_init__(self) -> None:
        total_leaves.register_with_flax(Tally)

    @classmethod
    def zeros(cls, shape: int | Sequence[int] = ()) -> "Tally":
        """Totals of 0."""
        sizes = shape if isinstance(shape, Sequence) else [shape]
        shape = tuple(validation.validate_size("Tally.zeros", "shape", size) for size in sizes)
        validation.check_output_size("Tally.zeros", "shape", shape)
        return cls(jnp.zeros((*shape, WORD_COUNT), np.uint32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]

    @property
    def low(self) -> Array:
        """The lower 32 bits of each total, as uint32."""
        return tally.decode_totals(self._get_words("Tally.low")).low

    @property
    def high(self) -> Array:
        """The upper 31 bits of each total, as uint32. The top bit is set if it is flagged."""
        return tally.decode_totals(self._get_words("Tally.high")).high

    def add(
        self, counts: ArrayLike, axis_name: AxisName = None, *, name: str | None = None
    ) -> "Tally":
        """Adds non-negative integers of the tally's shape, summed over `axis_name`."""
        words, counts = self._get_words("Tally.add"), _validate_counts(counts)
        self._check_shape("Tally.add", "counts", counts.shape)
        axis_name = validation.normalise_axis_name(axis_name)
        with tracing.name_scope(name):
            return Tally(tally.add_counts(axis_name, words, counts))

    def merge(self, other: "Tally", *, name: str | None = None) -> "Tally":
        """The sum of two tallies of one shape."""
        op = "Tally.merge"
        total_leaves.check_same_class(op, self, other)
        words, other_words = self._get_words(op), other._get_words(op)
        self._check_shape(op, "other", other.shape)
        with tracing.name_scope(name):
            return Tally(tally.merge_words(words, other_words))

    def reset(self) -> "Tally":
        """Totals of 0, with the same shape and sharding."""
        return Tally(jnp.zeros_like(self.words, np.uint32))

    def to_array(self, dtype: DTypeLike = jnp.float32) -> Array:
        """The totals rounded to a float dtype, and NaN where flagged. It works under `jit`."""
        dtype = validation.validate_dtype("Tally.to_array", dtype, ("float",))
        return tally.convert_to_float(dtype, self._get_words("Tally.to_array"))

    def to_numpy(self) -> np.ndarray:
        """The totals as int64, like `np.asarray`. Raises `ValueError` if one is flagged."""
        words = self._get_words("Tally.to_numpy")
        if not tracing.is_concrete(words):
            raise TypeError(
                "Tally.to_numpy: `self` must be concrete, got a traced value. "
                "Return the total from the jitted function first, or use `to_array`."
            )
        with tracing.eager_if_concrete():
            totals = jax.device_get(tally.decode_totals(words))
        if totals.is_flagged.any():
            raise ValueError(
                f"Tally.to_numpy: `self` must be valid, got {totals.is_flagged.sum()} flagged "
                "totals. Causes are a negative count, a total of 2**63, invalid, different or "
                f"zeroed bins, and leaves that were altered or summed over more than "
                f"{MAX_TERM_COUNT} terms. Use `reset` and `merge`, or run under `checkify`."
            )
        return np.asarray(totals.high.astype(np.int64) << 32 | totals.low)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_numpy(), dtype)

    def __jax_array__(self) -> NoReturn:
        # Without this, `jnp.asarray` would wrap the result of `__array__` to int32.
        raise TypeError(
            "Tally: `self` is not a JAX array, got a conversion to one. "
            "Call `to_array` for floats, or `to_numpy` for exact totals."
        )

    def to_state_dict(self) -> dict[str, Array]:
        """The leaves as a dict of arrays, for any checkpoint library."""
        return {"words": self.words}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> "Tally":
        """Reads the result of `to_state_dict`, or checkpoint format 1, in any integer dtype."""
        op = "Tally.from_state_dict"
        if "low" in total_leaves.select_keys(op, state, {"words"}, {"low", "high"}):
            return cls(total_leaves.read_format_1_totals(op, state).to_words())
        words = total_leaves.read_words(op, state, "words")
        total_leaves.check_leaves(op, words)
        return cls(words)

    def _get_words(self, op: str) -> Array:
        total_leaves.check_leaves(op, self.words)
        return self.words

    def _check_shape(self, op: str, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise ValueError(
                f"{op}: `{name}` must have shape {self.shape}, got {shape}. "
                "Sum over any extra axes first."
            )


def _validate_counts(counts: ArrayLike) -> Array:
    if isinstance(counts, int):
        if abs(counts) >= 2**63:
            raise ValueError(
                f"Tally.add: `counts` must be below 2**63 in magnitude, got {counts}. "
                "Use a float sum for larger totals."
            )
        counts = np.asarray(counts)
    counts = validation.validate_array("Tally.add", "counts", counts, ("integer",))
    if tracing.is_concrete(counts) and (minimum := get_id_range(counts)[0]) < 0:
        raise ValueError(tally.NEGATIVE_COUNT_MESSAGE.format(minimum))
    return counts
