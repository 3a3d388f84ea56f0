"""The elements at given ranks of each segment, from one sort by id and value."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxops._algorithms.histogram.bin_mappers import IdentityMapper
from jaxops._algorithms.radix_select.problem import RankedElements, RankSpec
from jaxops._algorithms.sort import cpu
from jaxops._core import dispatch, invalid_values, sharding, tracing
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import gather_values
from jaxops._ops.segments.reductions import Segments

_KEYS = sort_keys.RADIX_KEYS._replace(nan_order="first")


class _Operands(NamedTuple):
    values: Array  # [length]
    ids: Array  # [length], in [0, segment_count], of which the last is dropped
    sizes: Array  # [segment_count]
    parameters: Array  # of the rank mapper


@dataclasses.dataclass(frozen=True)
class _SelectInSegments(Operation[_Operands, Array]):
    spec: RankSpec

    def get_output_types(self, operands: _Operands) -> Any:
        rank_count = self.spec.rank_mapper.get_rank_count(operands.parameters)
        return jax.ShapeDtypeStruct((operands.sizes.size, rank_count), operands.values.dtype)

    def compute_outputs(self, context: LoweringContext, operands: _Operands) -> Array:
        values, ids, sizes, _ = operands
        keys, ids = jnp.broadcast_arrays(sort_keys.to_key(values, _KEYS), ids)
        length, segment_count = keys.shape[-1], sizes.shape[-1]
        key_bits = sort_keys.get_key_bits(values.dtype)
        words = ids.astype(np.uint64) << key_bits | keys if key_bits <= 32 else None

        def sort_by_radix() -> Array:
            assert words is not None
            return cpu.sort_records(words, lambda x: x, key_bits + segment_count.bit_length())

        sorted_words = dispatch.run_first_applicable(
            self.spec.request.op,
            f"sorts {length} values into {segment_count} segments",
            Algorithm(
                "xla/sort-pairs", lambda: lax.sort((ids, keys), num_keys=2)[1], words is None
            ),
            Algorithm(
                "xla/cpu-radix-sort",
                sort_by_radix,
                cpu.is_radix_sort_faster(length, context.target),
            ),
            Algorithm("xla/sort", lambda: lax.sort(words, is_stable=False)),
        )

        def select_row(row: tuple[Array, Array, Array]) -> Array:
            words, sizes, parameters = row
            ranks = self.spec.rank_mapper.compute_ranks(parameters, sizes)
            # The first of a segment shows whether it has a NaN.
            indices = (jnp.cumsum(sizes) - sizes)[:, None] + jnp.pad(ranks, [(0, 0), (1, 0)])
            words = gather_values(words, indices.ravel(), jnp.zeros((), words.dtype))
            selected = (
                (words & np.uint64(2**key_bits - 1)).astype(keys.dtype).reshape(indices.shape)
            )
            results = sort_keys.from_key(selected[:, 1:], values.dtype, _KEYS)
            if not floats.is_float(values.dtype):
                return results
            return invalid_values.fill_invalid(selected[:, :1] == sort_keys.FIRST_NAN_KEY, results)

        return context.axes.map_rows(select_row, (sorted_words, sizes, operands.parameters))


def select_in_segments(
    spec: RankSpec, segments: Segments, values: Array, parameters: Array
) -> RankedElements:
    """The results are `[segment_count, rank_count]`."""
    sizes = segments.count_elements().astype(spec.count_dtype)
    return RankedElements(_select(spec, segments, values, sizes, parameters), sizes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _select(
    spec: RankSpec, segments: Segments, values: Array, sizes: Array, parameters: Array
) -> Array:
    ids = IdentityMapper(segments.segment_count).clamp_ids(segments.ids)
    if segments.where is not None:
        ids = jnp.where(segments.where, ids, segments.segment_count)
    # As integers, the values keep their bits in a collective.
    words, ids = (sharding.replicate_axes(x).ravel() for x in (floats.to_words(values), ids))
    if (axis_name := segments.options.axis_name) is not None:
        words, ids = (sharding.gather_shards(x, axis_name) for x in (words, ids))
    operands = _Operands(floats.from_words(words, values.dtype), ids, sizes, parameters)
    return apply_operation(_SelectInSegments(spec), operands)


@_select.defjvp
@tracing.use_standard_promotion()
def _compute_selection_jvp(
    spec: RankSpec, primals: tuple[Segments, Array, Array, Array], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    """The tangent is a mean over the elements of the segment that equal the result."""
    (segments, values, *_), results = primals, _select(spec, *primals)
    if not floats.is_float(values.dtype):
        return results, zero_from_primal(results)
    segments, values, tangent = jax.tree.map(
        lambda x: x[..., None], (segments, values, tangents[1])
    )
    targets = segments.gather_results(floats.widen_to_float32(lax.stop_gradient(results)).T)
    is_tied = sort_keys.compare_floats(operator.eq, lax.stop_gradient(values), targets)
    return results, segments.average_over_ties(tangent.astype(targets.dtype), is_tied).T.astype(
        results.dtype
    )
