"""The jitted implementation of `segment_reduce`, and its gradients."""

import functools
import math
import operator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.counts import (
    CountArguments,
    CountOptions,
    Counts,
    compute_counts,
    jit_counting,
)
from jaxops._algorithms.histogram.operation import GatherFromBins, HistogramOperands
from jaxops._algorithms.segments.extrema import SegmentExtremum
from jaxops._algorithms.segments.sums import MomentOperands, SegmentMoment, SegmentSum
from jaxops._core import tracing
from jaxops._core.operation import AxisSpec, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys

type Reduction = Literal["sum", "mean", "var", "min", "max"]


class Segments(NamedTuple):
    """`ids` and `where` have the rank of the values. Results are `[*features, segment_count]`."""

    segment_count: int
    options: CountOptions
    ids: Array
    where: Array | None

    def count_elements(self, where: Array | None = None) -> Array:
        """The size of each segment, of the elements in `where` if that is given."""
        return self._compute_counts(where).values

    def sum_values(self, values: Array) -> Counts:
        if not floats.is_float(values.dtype):
            return self._compute_counts(values)
        operation = self._create_sum(values, _get_sum_dtype(values.dtype))
        return Counts(self._reduce(operation, self._create_operands(values)).sums, None, [])

    def compute_moment(
        self, values: Array, power: int, counts: Array, *center_terms: Array
    ) -> Array:
        dtype = _get_sum_dtype(values.dtype)
        if not floats.is_float(values.dtype):
            dtype = np.promote_types(dtype, tracing.get_default_float())
        operation = SegmentMoment(self._create_sum(values, dtype), power)
        per_segment = jax.tree.map(self._expand_results, (counts, center_terms))
        operands = MomentOperands(self._create_operands(values), *per_segment)
        return self._reduce(operation, operands).sums

    def find_extrema(self, values: Array, is_maximum: bool) -> Array:
        operation = SegmentExtremum(
            self.segment_count, is_maximum, self._get_options(values).request
        )
        keys = self._reduce(operation, self._create_operands(values)).keys
        return operation.decode_keys(keys, values.dtype)

    def gather_results(self, results: Array) -> Array:
        """Each element's entry of `results`, or 0 if it belongs to no segment."""
        operation = GatherFromBins(self._create_sum(results, results.dtype))
        operands = self._create_operands(self._expand_results(results))
        return apply_operation(operation, operands, AxisSpec(self.ids.ndim)).values

    def _get_options(self, values: Array | None) -> CountOptions:
        """A kernel would transpose the features and read the ids for each, so `auto` uses none."""
        options = self.options
        features = () if values is None else values.shape[len(options.reduction_axes) :]
        if options.request.name == "auto" and math.prod(features) != 1:
            return options._replace(request=options.request._replace(name="xla"))
        return options

    def _compute_counts(self, weights: Array | None) -> Counts:
        arguments = CountArguments(self._get_options(weights), weights, self.where)
        mappers = [IdentityMapper(self.segment_count)]
        return compute_counts(mappers, [self.ids[..., None]], [None], arguments)

    def _create_sum(self, values: Array, dtype: np.dtype) -> SegmentSum:
        request = self._get_options(values).request
        return SegmentSum((IdentityMapper(self.segment_count),), dtype, request)

    def _create_operands(self, weights: Array) -> HistogramOperands:
        masks = () if self.where is None else (self.where,)
        return HistogramOperands((self.ids[..., None],), (None,), masks, weights)

    def _expand_results(self, results: Array) -> Array:
        return jnp.expand_dims(results, self.options.reduction_axes)

    def _reduce[Operands, Outputs](
        self, operation: Operation[Operands, Outputs], operands: Operands
    ) -> Outputs:
        axes, axis_name = (
            AxisSpec(self.ids.ndim, self.options.reduction_axes),
            self.options.axis_name,
        )
        outputs = apply_operation(operation, operands, axes)
        return outputs if axis_name is None else operation.reduce_shards(outputs, axis_name)


def _get_sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


class SegmentSpec(NamedTuple):
    segment_count: int
    reduction: Reduction


def _compute_statistic(
    spec: SegmentSpec, options: CountOptions, values: Array, ids: Array, where: Array | None
) -> Array:
    segments = Segments(spec.segment_count, options, ids, where)
    if spec.reduction in ("min", "max"):
        return segments.find_extrema(values, spec.reduction == "max")
    counts = segments.count_elements()
    result = mean = segments.compute_moment(values, 1, counts)
    if spec.reduction == "var":
        # The second pass recovers the rounding error of `mean`, which would bias the variance.
        residual = segments.compute_moment(values, 1, counts, mean)
        result = segments.compute_moment(values, 2, counts, mean, residual)
    return result


_compute_float_statistic = jax.custom_jvp(_compute_statistic, nondiff_argnums=(0, 1))


@_compute_float_statistic.defjvp
@tracing.use_standard_promotion()
def _compute_statistic_jvp(
    spec: SegmentSpec,
    options: CountOptions,
    primals: tuple[Array, Array, Array | None],
    tangents: tuple[Array, ...],
) -> tuple[Array, Array]:
    """Each tangent is a mean over its segment, or over the elements that tie for its extremum."""
    (values, ids, where), tangent = primals, tangents[0].astype(_get_sum_dtype(primals[0].dtype))
    result = _compute_float_statistic(spec, options, *primals)
    segments = Segments(spec.segment_count, options, ids, where)
    is_tied = None
    if spec.reduction == "var":
        mean = _compute_float_statistic(spec._replace(reduction="mean"), options, *primals)
        deviations = values.astype(mean.dtype) - segments.gather_results(mean)
        is_kept = segments.gather_results(jnp.ones_like(mean)) != 0
        tangent *= 2 * jnp.where(is_kept, deviations, 0)  # a dropped NaN has no gradient
    elif spec.reduction != "mean":
        extrema = segments.gather_results(floats.widen_to_float32(lax.stop_gradient(result)))
        values = lax.stop_gradient(values)
        is_tied = sort_keys.compare_floats(operator.eq, values, extrema) | jnp.isnan(values)
        tangent = jnp.where(is_tied, tangent, 0)
    counts = jnp.maximum(segments.count_elements(is_tied), 1)
    # The reduction across `axis_name` that preserves subnormals has no transpose.
    sums = segments._replace(options=options._replace(axis_name=None)).sum_values(tangent).values
    sums = sums if options.axis_name is None else lax.psum(sums, options.axis_name)
    return result, (sums / counts).astype(result.dtype)


@jit_counting
def reduce_segments(spec: SegmentSpec, arguments: CountArguments, ids: Array) -> Counts:
    """Reduces `arguments.weights`, whose leading axes are those of `ids`."""
    options, values, where = arguments
    assert values is not None
    feature_axes = range(ids.ndim, values.ndim)
    expand = functools.partial(lax.expand_dims, dimensions=feature_axes)
    where = None if where is None else expand(lax.broadcast_to_rank(where, ids.ndim))
    if spec.reduction == "sum":
        counts = Segments(spec.segment_count, options, expand(ids), where).sum_values(values)
    else:
        compute = _compute_float_statistic if floats.is_float(values.dtype) else _compute_statistic
        counts = Counts(compute(spec, options, values, expand(ids), where), None, [])
    return counts._replace(values=jnp.moveaxis(counts.values, -1, 0))
