"""The passes over segmented data, of which the statistics are composed."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.operation import (
    GatherFromBins,
    Histogram,
    HistogramOperands,
    HistogramOutputs,
)
from jaxops._core.operation import AxisSpec, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._ops.counting.counts import (
    CountArguments,
    CountOptions,
    Counts,
    compute_counts,
    get_sum_dtype,
)
from jaxops._ops.segments.deviations import Center, Term, TermOperands, TermSum
from jaxops._ops.segments.extrema import SegmentExtremum
from jaxops._ops.segments.sums import SegmentSum

_ORIGIN = Center()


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
        operation = self._create_sum(values, get_sum_dtype(values.dtype))
        return Counts(self._reduce(operation, self._create_operands(values)).sums, None, [])

    def sum_integers(self, values: Array) -> HistogramOutputs:
        """The exact sums, as two int64 words. Needs x64."""
        mappers, request = (IdentityMapper(self.segment_count),), self._get_options(values).request
        operation = Histogram(mappers, np.dtype(np.int64), request)
        return self._reduce(operation, self._create_operands(values))

    def sum_terms(self, term: Term, values: Array, center: Center = _ORIGIN) -> Array:
        """The sums are float64. Needs x64."""
        operation = TermSum(self.segment_count, term, self._get_options(values).request)
        center = jax.tree.map(self._expand_results, center)
        return self._reduce(operation, TermOperands(self._create_operands(values), center)).sums

    def average_tangents(self, tangents: Array, counts: Array) -> Array:
        # The reduction across `axis_name` that preserves subnormals has no transpose.
        axis_name, shard_options = self.options.axis_name, self.options._replace(axis_name=None)
        sums = self._replace(options=shard_options).sum_values(tangents).values
        return (sums if axis_name is None else lax.psum(sums, axis_name)) / counts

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
