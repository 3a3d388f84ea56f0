"""The passes over segmented data, of which the statistics are composed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.histogram.operation import GatherFromBins, Histogram, HistogramOutputs
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._algorithms.histogram.weight_mappers import WeightMapper
from jaxops._core.operation import AxisSpec
from jaxops._core.primitive import apply_operation
from jaxops._numerics import sort_keys
from jaxops._ops.counting.counts import CountArguments, CountOptions, Counts, compute_counts
from jaxops._ops.segments.extrema import ExtremumKeys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """`ids` and `where` have the rank of the values. Results are `[*features, segment_count]`."""

    segment_count: int = dataclasses.field(metadata={"static": True})
    options: CountOptions = dataclasses.field(metadata={"static": True})
    ids: Array
    where: Array | None

    def count_elements(self, where: Array | None = None) -> Array:
        """The size of each segment, of the elements in `where` if that is given."""
        return self.sum_values(where).values

    def sum_values(self, values: Array | None) -> Counts:
        arguments = CountArguments(self.options, values, self.where)
        mappers = [IdentityMapper(self.segment_count)]
        return compute_counts(mappers, [self.ids[..., None]], [None], arguments)

    def reduce_values(
        self,
        values: Array,
        dtype: DTypeLike,
        mapper: WeightMapper | None = None,
        parameters: object = None,
    ) -> HistogramOutputs:
        """`parameters` is a pytree of earlier results, for `mapper`."""
        parameters = jax.tree.map(self._expand_results, parameters)
        operands = self._create_operands(values)._replace(bin_parameters=parameters)
        operation = self._create_histogram(dtype, mapper)
        axes = AxisSpec(self.ids.ndim, self.options.reduction_axes)
        return apply_operation(operation, operands, axes, axis_name=self.options.axis_name)

    def sum_terms(self, mapper: WeightMapper, values: Array, parameters: object = None) -> Array:
        return self.reduce_values(values, np.float64, mapper, parameters).sums

    def sum_differentiably(self, values: Array) -> Array:
        # The reduction across `axis_name` that preserves subnormals has no transpose.
        axis_name, shard_options = self.options.axis_name, self.options._replace(axis_name=None)
        sums = dataclasses.replace(self, options=shard_options).sum_values(values).values
        return sums if axis_name is None else lax.psum(sums, axis_name)

    def average_tangents(self, tangents: Array, counts: Array) -> Array:
        return self.sum_differentiably(tangents) / counts

    def average_over_ties(self, tangents: Array, is_tied: Array) -> Array:
        tangents = jnp.where(is_tied, tangents, 0)
        return self.average_tangents(tangents, jnp.maximum(self.count_elements(is_tied), 1))

    def find_extrema(self, values: Array, is_maximum: bool) -> Array:
        mapper, key_dtype = ExtremumKeys(is_maximum), sort_keys.get_key_dtype(values.dtype)
        return mapper.decode_keys(self.reduce_values(values, key_dtype, mapper).sums, values.dtype)

    def gather_results(self, results: Array) -> Array:
        """Each element's entry of `results`, or 0 if it belongs to no segment."""
        operation = GatherFromBins(self._create_histogram(results.dtype))
        operands = self._create_operands(self._expand_results(results))
        return apply_operation(operation, operands, AxisSpec(self.ids.ndim))

    def _create_histogram(self, dtype: DTypeLike, mapper: WeightMapper | None = None) -> Histogram:
        mappers = (IdentityMapper(self.segment_count),)
        return Histogram(mappers, np.dtype(dtype), self.options.request, mapper)

    def _create_operands(self, weights: Array) -> HistogramOperands:
        masks = () if self.where is None else (self.where,)
        return HistogramOperands((self.ids[..., None],), (None,), masks, weights)

    def _expand_results(self, results: Array) -> Array:
        return jnp.expand_dims(results, self.options.reduction_axes)
