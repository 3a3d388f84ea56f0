"""Integer totals that stay exact past 2^32, with x64 off."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._algorithms.binning.min_max import get_id_range
from jaxops._core import tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.totals import tally, total_leaves
from jaxops._ops.totals.count_encoding import MAX_TERM_COUNT, WORD_COUNT, Totals
from jaxops._ops.totals.flax_registration import FlaxSerializable
from jaxops._ops.totals.total_leaves import StateDict


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tally(FlaxSerializable):
    """An immutable array of running totals, exact below 2^63. It is a pytree.

    Its one leaf is additive, so `lax.psum` and `jax.tree.map(jnp.add, a, b)` merge tallies. A
    total that got a traced negative count or reached 2^63 is flagged until `reset`.

    `+` and indexing return tallies, also under `jit`. `+` takes a tally or non-negative integers,
    and broadcasts. `int`, `float` and `bool` read one concrete total.

    Examples:
      >>> tally = jaxops.Tally.zeros(2)
      >>> for _ in range(3):
      ...     tally = tally.add(jnp.array([2_000_000_000, 1]))
      >>> tally.to_numpy().tolist()
      [6000000000, 3]
      >>> tally + 1, int(tally[0] + tally[1])
      (Tally([6000000001, 4]), 6000000003)
    """

    words: Array

    @classmethod
    def zeros(cls, shape: int | Sequence[int] = ()) -> "Tally":
        """Totals of 0."""
        shape = validation.validate_shape("Tally.zeros", shape)
        with tracing.allow_parameter_transfers():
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
        words, array = self._get_words("Tally.add"), _validate_counts(counts)
        self._check_shape("Tally.add", "counts", array.shape)
        axis_name = validation.normalise_axis_name(axis_name)
        with tracing.name_scope(name), tracing.allow_parameter_transfers(words, counts):
            return Tally(tally.add_counts(axis_name, words, array))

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
        with tracing.allow_parameter_transfers():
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
        totals = _fetch_totals(words)
        if totals.is_flagged.any():
            raise ValueError(
                f"Tally.to_numpy: `self` must be valid, got {totals.is_flagged.sum()} flagged "
                "totals. Causes are a negative count, a total of 2**63, invalid, different or "
                f"zeroed bins, and leaves that were altered or summed over more than "
                f"{MAX_TERM_COUNT} terms. Use `reset` and `merge`, or run under `checkify`."
            )
        return _convert_to_int64(totals)

    def __add__(self, other: "Tally | ArrayLike") -> "Tally":
        op = "Tally.__add__"
        words = self._get_words(op)
        operand = other if isinstance(other, Tally) else _validate_counts(other)
        validation.broadcast_shapes(op, "`self` and `other`", self.shape, operand.shape)
        if isinstance(operand, Tally):
            return Tally(tally.merge_words(words, operand._get_words(op)))
        with tracing.allow_parameter_transfers(words, other):
            return Tally(tally.add_counts(None, words, operand))

    __radd__ = __add__

    def __getitem__(self, key: Any) -> "Tally":
        words = self._get_words("Tally.__getitem__")
        entries = key if isinstance(key, tuple) else (key,)
        key = tuple(np.asarray(x) if isinstance(x, list) else x for x in entries)
        if all(map(tracing.is_concrete, key)) and validation.is_static(*self.shape):
            # NumPy raises `IndexError` for an index that is out of bounds.
            np.broadcast_to(False, self.shape)[jax.device_get(key)]
        with tracing.allow_parameter_transfers(words):
            return Tally(tally.index_words(words, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                "Tally: `self` must have an axis to have a length, got shape (). Call `int` on it."
            )
        return self.shape[0]

    def __iter__(self) -> "Iterator[Tally]":
        return (self[index] for index in range(len(self)))

    def __int__(self) -> int:
        if self.shape:
            raise TypeError(
                f"Tally: `self` must be one total to convert to a number, got shape {self.shape}. "
                "Index it, or call `to_numpy`."
            )
        return int(self.to_numpy())

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(int(self))

    def __repr__(self) -> str:
        # `jax.tree.map` can make the leaf any object, and a `repr` must not raise.
        if not total_leaves.are_readable_words(self.words):
            return f"Tally(words={self.words!r})"
        # A flagged total has the sign bit set.
        text = np.array2string(
            _convert_to_int64(_fetch_totals(self.words)),
            separator=", ",
            prefix="Tally(",
            formatter={"int": lambda total: "flagged" if total < 0 else str(total)},
        )
        return f"Tally({text})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_numpy(), dtype)

    def __jax_array__(self) -> NoReturn:
        # Without this, `jnp.asarray` would wrap the result of `__array__` to int32.
        raise TypeError(
            "Tally: `self` is not a JAX array, got a conversion to one. "
            "Call `to_array` for floats, or `to_numpy` for exact totals. In a sum with a JAX "
            "array, put the tally first."
        )

    def to_state_dict(self) -> dict[str, Array]:
        """The leaves as a dict of arrays, for any checkpoint library."""
        return {"words": self.words}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> "Tally":
        """Reads the result of `to_state_dict`, or checkpoint format 1, in any integer dtype."""
        op = "Tally.from_state_dict"
        with tracing.allow_parameter_transfers():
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


def _fetch_totals(words: Array) -> Totals:
    with tracing.eager_if_concrete():
        return jax.device_get(tally.decode_totals(words))


def _convert_to_int64(totals: Totals) -> np.ndarray:
    return np.asarray(totals.high.astype(np.int64) << 32 | totals.low)


def _validate_counts(counts: ArrayLike) -> Array:
    if isinstance(counts, int):
        if abs(counts) >= 2**63:
            raise ValueError(
                "Tally.add: `counts` must be below 2**63 in magnitude, got "
                f"{validation.describe_value(counts)}. Use a float sum for larger totals."
            )
        counts = np.asarray(counts)
    counts = validation.validate_array("Tally.add", "counts", counts, ("integer",))
    if tracing.is_concrete(counts) and (minimum := get_id_range(counts)[0]) < 0:
        raise ValueError(tally.NEGATIVE_COUNT_MESSAGE.format(minimum))
    return counts
