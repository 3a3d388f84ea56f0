"""The jitted implementation of the counting ops, which binds the `Histogram` operation once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import BinMapper, IdentityMapper
from jaxops._algorithms.histogram.operation import Histogram
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._core import dispatch, invalid_values, tracing
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.sizes import is_static


class CountOptions(NamedTuple):
    """The static keywords that the counting ops share."""

    request: dispatch.ImplementationRequest
    reduction_axes: tuple[int, ...]
    axis_name: AxisName
    weights_name: str = "weights"  # the op's parameter, for error messages
    has_python_weight: bool = False  # it is summed at full width, but does not set the dtype
    has_wide_sums: bool = False  # the weights were 64-bit integers, before any narrowing

    def get_row_length(self, shape: tuple[int, ...]) -> int:
        """Over all devices along `axis_name`."""
        length = math.prod(shape[axis] for axis in self.reduction_axes)
        return length if self.axis_name is None else length * lax.axis_size(self.axis_name)

    def get_count_dtype(self, shape: tuple[int, ...]) -> np.dtype:
        """It holds the row length."""
        if not is_static(length := self.get_row_length(shape)):
            return tracing.get_default_int()
        return np.dtype(np.int32 if length < 2**31 else np.int64)

    @property
    def overflow_message(self) -> str:
        return (
            f"{self.request.op}: `{self.weights_name}` has a sum that does not fit the result's "
            f"integer dtype. Use float {self.weights_name}, or for int32 set JAX_ENABLE_X64=1."
        )


class CountArguments(NamedTuple):
    options: CountOptions
    weights: Array | None
    where: Array | None


class Counts(NamedTuple):
    values: Array  # [*batch_shape, *bin_counts], filled where they overflowed
    overflows: Array | None  # only for integer weights
    edges: list[Array]  # only for `histogramdd`


def get_sum_dtype(weight_dtype: np.dtype) -> np.dtype:
    is_wide = weight_dtype.itemsize == 8
    if floats.is_float(weight_dtype):
        return np.dtype(np.float64 if is_wide else np.float32)
    return np.dtype(np.int64) if is_wide else tracing.get_default_int()


def compute_counts(
    mappers: Sequence[BinMapper],
    data: Sequence[Array],
    tables: Sequence[Array | None],
    arguments: CountArguments,
) -> Counts:
    """Counts `data`, whose arrays end with a column axis. Traced in a jitted implementation."""
    options, weights, where = arguments
    rank = data[0].ndim - 1
    masks: tuple[Array, ...] = () if where is None else (where,)
    if weights is not None and weights.dtype == bool:
        masks, weights = (*masks, weights), None
    dtype = tracing.get_default_int() if weights is None else get_sum_dtype(weights.dtype)
    if options.has_python_weight:
        dtype = tracing.get_default_float()
    elif options.has_wide_sums and weights is not None and not floats.is_float(dtype):
        dtype = np.dtype(np.int64)

    operation = Histogram(tuple(mappers), dtype, options.request)
    tables = jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank + 1), tuple(tables))
    masks, weights = jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank), (masks, weights))
    operands = HistogramOperands(tuple(data), tuple(tables), masks, weights)
    axes = AxisSpec(rank, options.reduction_axes)
    outputs = apply_operation(operation, operands, axes, axis_name=options.axis_name)
    shape = (*outputs.sums.shape[:-1], *(mapper.bin_count for mapper in mappers))
    sums = outputs.sums.reshape(shape)
    if outputs.carry is None:
        return Counts(sums, None, [])
    overflows = outputs.carry.reshape(shape) != 0
    overflows = invalid_values.report_invalid(overflows, options.overflow_message)
    return Counts(invalid_values.fill_invalid(overflows, sums), overflows, [])


def jit_counting[Spec, **P](
    function: Callable[Concatenate[Spec, CountArguments, P], Counts],
) -> Callable[Concatenate[Spec, CountArguments, P], Counts]:
    """Jits `function` with a static `Spec`, and raises if concrete integer weights overflow."""

    @tracing.jit_implementation(0, 1)
    @functools.wraps(function)
    def run_jitted(spec: Spec, options: CountOptions, *arrays: Array | None) -> Counts:
        return function(spec, CountArguments(options, *arrays[:2]), *arrays[2:])  # type: ignore

    def run_checked(spec: Spec, arguments: CountArguments, /, *arrays: object) -> Counts:
        options, weights, _ = arguments
        if weights is None or not jnp.issubdtype(weights.dtype, jnp.integer):
            return run_jitted(spec, *arguments, *arrays)  # type: ignore[arg-type]
        leaves = jax.tree.leaves((arguments[1:], arrays))
        with tracing.eager_if_concrete(*leaves, unless=options.axis_name is not None):
            if tracing.is_wide_integer(weights.dtype):
                run = functools.partial(run_jitted, spec, options._replace(has_wide_sums=True))
                counts = tracing.call_with_wide_results(run, *arguments[1:], *arrays)
            else:
                counts = run_jitted(spec, *arguments, *arrays)  # type: ignore[arg-type]
        invalid_values.raise_if_concrete(counts.overflows, options.overflow_message)
        return counts

    return run_checked  # type: ignore[return-value]


@jit_counting
def count_ids(sizes: tuple[int, ...], arguments: CountArguments, *ids: Array) -> Counts:
    data = [x[..., np.newaxis] for x in ids]
    return compute_counts([IdentityMapper(n) for n in sizes], data, [None] * len(ids), arguments)
