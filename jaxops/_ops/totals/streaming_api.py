"""A histogram that accumulates over many steps."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.binning.bins import BinSpec
from jaxops._core import invalid_values, tracing, validation
from jaxops._core.operation import AxisName
from jaxops._core.validation import RangeError
from jaxops._ops.counting.arguments import validate_count_arguments
from jaxops._ops.histograms.arguments import validate_bins
from jaxops._ops.quantiles import fractions
from jaxops._ops.totals import bins_encoding, streaming, streaming_state, total_leaves
from jaxops._ops.totals.bins_encoding import BinsKind
from jaxops._ops.totals.flax_registration import FlaxSerializable
from jaxops._ops.totals.logarithmic_edges import compute_logarithmic_edges
from jaxops._ops.totals.streaming import OUTLIER_COUNT, HistogramLeaves, encode_values
from jaxops._ops.totals.tally_api import Tally
from jaxops._ops.totals.total_leaves import StateDict

_RANGE_MESSAGE = (
    "StreamingHistogram.empty: a count in `bins` needs finite `min` < `max`, got {}. "
    "Pass both, or pass edges."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StreamingHistogram(FlaxSerializable):
    """An immutable histogram with fixed bins and exact totals. It is a pytree.

    Its leaves are additive, so `lax.psum` and `jax.tree.map(jnp.add, a, b)` merge histograms that
    have the same bins. To empty one use `reset`: `zeros_like` erases the bins, which flags it.

    Examples:
      >>> histogram = jaxops.StreamingHistogram.empty(4, min=0, max=8)
      >>> histogram = histogram.add(jnp.array([1.0, 3.0, 3.5])).add(jnp.array([9.0, jnp.nan]))
      >>> counts, edges = histogram.to_numpy()
      >>> counts.tolist(), int(histogram.above.to_numpy()), int(histogram.nans.to_numpy())
      ([1, 2, 0, 0], 1, 1)
      >>> histogram.quantile([0.5, 1.0]).tolist()
      [3.0, inf]
    """

    # The bins are leaves, not static data, so that a restored checkpoint has the bins that were
    # saved whatever its template had.
    words: Array
    encoded_bounds: Array | None
    encoded_edges: Array | None

    @classmethod
    def empty(
        cls,
        bins: int | ArrayLike | Sequence[float],
        min: ArrayLike | None = None,
        max: ArrayLike | None = None,
        *,
        shape: int | Sequence[int] = (),
    ) -> "StreamingHistogram":
        """No data yet, in `bins` equal bins with `min < max`, or between the edges `bins`.

        `min` defaults to 0. The bins may be traced, but are stored as integers, which carry no
        derivative: differentiating through them raises `TypeError`. `shape` gives one histogram per
        index, and they all share one copy of the bins.

        Examples:
          >>> channels = jaxops.StreamingHistogram.empty(2, min=0, max=4, shape=2)
          >>> channels.add(jnp.array([[1.0, 3.0], [1.5, 0.0]]), axis=0).counts.to_numpy().tolist()
          [[2, 0], [1, 1]]
        """
        create = functools.partial(
            cls._create, validation.validate_shape("StreamingHistogram.empty", shape)
        )
        spec, arrays = validate_bins("StreamingHistogram.empty", bins, min, max)
        arrays = jax.tree.map(lambda x: x if tracing.is_concrete(x) else _forbid_jvp(x), arrays)
        if arrays.edges is not None:
            kind = BinsKind.from_dtype(arrays.edges.dtype)
            return create(spec, kind, encode_values(arrays.edges))
        if arrays.min is None or arrays.max is None:
            raise RangeError(_RANGE_MESSAGE.format(f"{min} and {max}"))
        if spec.error_message is not None:
            message = _RANGE_MESSAGE.format("equal, reversed or non-finite traced bounds")
            words = streaming.stack_bounds(arrays.min, arrays.max)
            return create(spec._replace(error_message=message), BinsKind.FLOAT64, words)
        if np.array_equal(arrays.min, arrays.max):
            raise RangeError(_RANGE_MESSAGE.format(f"{min} and {max}"))
        return create(spec, BinsKind.FLOAT64, cast(Array, np.stack([arrays.min, arrays.max])))

    @classmethod
    def logarithmic(
        cls,
        relative_error: float = 0.01,
        min_magnitude: float = 1e-12,
        max_magnitude: float = 1e12,
        *,
        shape: int | Sequence[int] = (),
    ) -> "StreamingHistogram":
        """No data yet, in geometric bins of both signs and one bin around zero.

        `quantile` is within `relative_error` for magnitudes from `min_magnitude` to
        `max_magnitude`, and is 0 for smaller ones. Larger ones count as `below` or `above`. The
        reference is the element of rank `ceil(q * n)`, with that product computed exactly. `shape`
        is as for `empty`.

        Examples:
          >>> histogram = jaxops.StreamingHistogram.logarithmic().add(jnp.array([-1e-9, 0.0, 3e7]))
          >>> [f"{value:.0e}" for value in histogram.quantile([0, 0.5, 1]).tolist()]
          ['-1e-09', '0e+00', '3e+07']
        """
        edges = compute_logarithmic_edges(relative_error, min_magnitude, max_magnitude)
        return cls._create(
            validation.validate_shape("StreamingHistogram.logarithmic", shape),
            BinSpec(edges.size - 1, True),
            BinsKind.LOGARITHMIC,
            encode_values(edges),
        )

    def add(
        self,
        x: ArrayLike,
        where: ArrayLike | None = None,
        axis_name: AxisName = None,
        *,
        axis: validation.Axes = None,
        implementation: str | None = None,
        name: str | None = None,
    ) -> "StreamingHistogram":
        """Adds the unmasked elements of `x`, binned as by `histogram`, whose keywords these are.

        `axis` names the axes to count over, by default all. The others must equal `self.shape`.
        """
        op = "StreamingHistogram.add"
        leaves = self._get_unstacked_leaves(op)
        x = validation.validate_array(op, "x", x, validation.NUMBER_KINDS)
        axes = validation.validate_axes(op, axis, x.ndim)
        if (kept := tuple(n for a, n in enumerate(x.shape) if a not in axes)) != leaves.shape:
            raise ValueError(
                f"{op}: the axes of `x` outside `axis` must have the histogram's shape "
                f"{leaves.shape}, got {kept}. Pass `axis`, and the same `shape` to `empty`."
            )
        sizes, keywords = (leaves.spec.bin_count,), (None, where, axes, axis_name, implementation)
        x, arguments = validate_count_arguments(op, ("x", "bins"), x, x.shape, sizes, *keywords)
        with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
            return StreamingHistogram(
                *streaming.add_values(arguments.options, leaves, x, arguments.where)
            )

    def merge(
        self, other: "StreamingHistogram", *, name: str | None = None
    ) -> "StreamingHistogram":
        """The histogram of both streams. Different bins are invalid."""
        op, message = "StreamingHistogram.merge", streaming.DIFFERENT_BINS_MESSAGE
        total_leaves.check_same_class(op, self, other)
        a, b = self._get_leaves(op), other._get_leaves(op)
        if (a.words.shape, a.shape, a.spec) != (b.words.shape, b.shape, b.spec):
            raise ValueError(message.format(f"{_describe_bins(b)}, not {_describe_bins(a)}"))
        with tracing.name_scope(name):
            with tracing.eager_if_concrete(a.encoded_bins, b.encoded_bins):
                are_different = streaming.compare_bins(a.spec, a.encoded_bins, b.encoded_bins)
            invalid_values.raise_if_concrete(are_different, message.format("different edges"))
            return StreamingHistogram(*streaming.merge_histograms(a, b, are_different))

    def reset(self) -> "StreamingHistogram":
        """No data, in the same bins."""
        leaves = self._get_leaves("StreamingHistogram.reset")
        words, bins = Tally(leaves.words).reset().words, streaming.decode_bins(leaves.encoded_bins)
        return StreamingHistogram(*HistogramLeaves.from_encodings(leaves.spec, words, bins.digits))

    def quantile(self, q: ArrayLike | Sequence[float], *, name: str | None = None) -> Array:
        """The value below which a fraction `q` of the data lies, NaNs aside.

        The result is `[*q.shape, *self.shape]`, interpolated within its bin. It is -inf or inf if
        it falls in `below` or `above`, and NaN if the histogram is empty or flagged. It is
        differentiable in `q`. It has the default float dtype, or float64 if the bins are concrete
        and float32 cannot resolve them.
        """
        op = "StreamingHistogram.quantile"
        leaves = self._get_unstacked_leaves(op)
        q = fractions.validate_q(op, q)
        q_epsilon = float(jnp.finfo(q.dtype).eps) if validation.get_kind(q.dtype) == "float" else 0
        dtype, q = _select_quantile_dtype(leaves), fractions.encode_q(op, q)
        with tracing.name_scope(name), tracing.allow_parameter_transfers(leaves.words):
            return streaming.estimate_quantiles(q_epsilon, dtype, leaves, q)

    @property
    def shape(self) -> tuple[int, ...]:
        """The `shape` that it was made with."""
        return self._get_leaves("StreamingHistogram.shape").shape

    @property
    def counts(self) -> Tally:
        """The number of values in each bin, `[*shape, bins]`."""
        return self._select_totals("counts", 1, -2)

    @property
    def below(self) -> Tally:
        """The number of values below the first edge."""
        return self._select_totals("below", 0)

    @property
    def above(self) -> Tally:
        """The number of values above the last edge."""
        return self._select_totals("above", -2)

    @property
    def nans(self) -> Tally:
        """The number of NaNs."""
        return self._select_totals("nans", -1)

    @property
    def edges(self) -> Array:
        """The edges as given, or float64 for equal bins. If traced, the default float dtype."""
        leaves = self._get_leaves("StreamingHistogram.edges")
        with _use_float64_if_concrete(leaves):
            if not (leaves.spec.has_edges and tracing.is_concrete(leaves.encoded_bins)):
                return streaming.compute_edges(leaves)
            bins = jax.device_get(streaming.decode_bins(leaves.encoded_bins))
        edges = bins_encoding.convert_to_given_dtype(bins, leaves.spec, tracing.get_default_int())
        with _use_float64_if_concrete(), tracing.allow_parameter_transfers():
            return jnp.asarray(edges)

    def to_numpy(self) -> tuple[np.ndarray, np.ndarray]:
        """The int64 counts and the edges. Raises `ValueError` if the totals are flagged."""
        with tracing.eager_if_concrete(*jax.tree.leaves(self)):
            return self.counts.to_numpy(), np.asarray(jax.device_get(self.edges))

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(
            "StreamingHistogram: `self` is not one array, got a conversion to NumPy. "
            "Convert its `counts`, or call `to_numpy`."
        )

    def to_state_dict(self) -> dict[str, Array]:
        """The leaves as a dict of arrays, for any checkpoint library."""
        return {key: leaf for key, leaf in vars(self).items() if leaf is not None}

    @classmethod
    def from_state_dict(cls, state: StateDict) -> "StreamingHistogram":
        """Reads the result of `to_state_dict`, or checkpoint format 1, in any integer dtype."""
        with tracing.allow_parameter_transfers():
            return cls(*streaming_state.read_leaves(state))

    @classmethod
    def _create(
        cls, shape: tuple[int, ...], spec: BinSpec, kind: BinsKind, value_words: Array
    ) -> "StreamingHistogram":
        if spec.error_message is None:
            with tracing.allow_parameter_transfers():
                encoded_bins = jnp.asarray(
                    bins_encoding.encode_concrete_bins(spec, kind, value_words)
                )
        else:
            encoded_bins = streaming.encode_unvalidated_bins(spec, kind, value_words)
        words = Tally.zeros((*shape, spec.bin_count + OUTLIER_COUNT)).words
        return cls(*HistogramLeaves.from_encodings(spec, words, encoded_bins))

    def _get_leaves(self, op: str) -> HistogramLeaves:
        leaves = HistogramLeaves(self.words, self.encoded_bounds, self.encoded_edges)
        streaming_state.check_leaves(op, leaves)
        return leaves

    def _get_unstacked_leaves(self, op: str) -> HistogramLeaves:
        leaves = self._get_leaves(op)
        if leaves.encoded_bins.ndim != 1:
            raise ValueError(
                f"{op}: `self` must be one histogram, got a stack of shape {self.counts.shape}. "
                "Call it under `jax.vmap`."
            )
        return leaves

    def _select_totals(self, name: str, start: int, stop: int | None = None) -> Tally:
        leaves = self._get_leaves(f"StreamingHistogram.{name}")
        return Tally(streaming.select_words(start, stop, leaves))


@jax.custom_jvp
def _forbid_jvp(x: Array) -> Array:
    """The identity. It raises where the derivative of `x` would otherwise be lost."""
    return x


@_forbid_jvp.defjvp
def _raise_derivative_error(primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "StreamingHistogram.empty: `bins`, `min` and `max` are stored as integers, which carry no "
        "derivative, got a value that is being differentiated. Apply `lax.stop_gradient` to it, "
        "or use `histogram` and `histogram_bin_edges`."
    )


def _select_quantile_dtype(leaves: HistogramLeaves) -> np.dtype:
    dtype = tracing.get_default_float()
    if dtype == np.float64 or not tracing.is_concrete(leaves.encoded_bins):
        return dtype
    bins = bins_encoding.DecodedBins.from_sum(jax.device_get(leaves.encoded_bins))
    return np.dtype(np.float64) if bins_encoding.needs_float64(bins, leaves.spec) else dtype


def _describe_bins(leaves: HistogramLeaves) -> str:
    shape = (*leaves.words.shape[:-2], leaves.spec.bin_count)
    sharing = "shared " * bool(leaves.shape)
    return f"shape {shape} by {sharing}{'edges' if leaves.spec.has_edges else 'bounds'}"


@contextlib.contextmanager
def _use_float64_if_concrete(*trees: object) -> Iterator[None]:
    """Evaluates immediately and with x64 on, unless one of `trees` holds a tracer."""
    leaves = jax.tree.leaves(trees)
    is_concrete = all(map(tracing.is_concrete, leaves))
    with tracing.eager_if_concrete(*leaves), jax.enable_x64(is_concrete or jax.enable_x64.value):
        yield
