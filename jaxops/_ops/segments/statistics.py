"""The jitted implementation of `segment_reduce`."""

import functools
import operator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import invalid_values, tracing
from jaxops._numerics import floats, sort_keys
from jaxops._ops.counting.counts import CountArguments, Counts, jit_counting
from jaxops._ops.segments.extremum_indices import find_extremum_indices
from jaxops._ops.segments.logsumexp import compute_logsumexp
from jaxops._ops.segments.moments import MomentSpec, compute_moments
from jaxops._ops.segments.reductions import Segments

type Reduction = Literal["sum", "mean", "var", "std", "min", "max", "argmin", "argmax", "logsumexp"]


class SegmentSpec(NamedTuple):
    segment_count: int
    reduction: Reduction
    dtype: np.dtype  # of the results, except that a minimum or maximum narrows as its input does


@jit_counting
def reduce_segments(
    spec: SegmentSpec, arguments: CountArguments, ids: Array, fill_value: Array | None
) -> Counts:
    """Reduces `arguments.weights`, whose leading axes are those of `ids`."""
    options, values, where = arguments
    assert values is not None
    expand = functools.partial(lax.expand_dims, dimensions=range(ids.ndim, values.ndim))
    ids, where = jax.tree.map(lambda x: expand(lax.broadcast_to_rank(x, ids.ndim)), (ids, where))
    segments = Segments(spec.segment_count, options, ids, where)
    counts = overflows = None
    if spec.reduction == "sum":
        results, overflows, _ = segments.sum_values(values)
    elif spec.reduction in ("min", "max"):
        results = _find_extrema(spec.reduction == "max", segments, values)
    elif spec.reduction in ("argmin", "argmax"):
        results = find_extremum_indices(segments, values, spec.reduction == "argmax", spec.dtype)
    elif spec.reduction == "logsumexp":
        results = compute_logsumexp(segments, values, spec.dtype)
    else:
        counts = segments.count_elements()
        moment_spec = MomentSpec(spec.reduction, spec.dtype)
        results = compute_moments(moment_spec, segments, values, jnp.maximum(counts, 1)).values
        if fill_value is None:
            results = invalid_values.fill_invalid(counts == 0, results)
    results = jnp.moveaxis(results, -1, 0)
    if fill_value is not None:
        is_empty = (segments.count_elements() if counts is None else counts) == 0
        fill_value = fill_value.astype(results.dtype)
        results = jnp.where(jnp.moveaxis(is_empty, -1, 0), fill_value, results)
    return Counts(results, overflows, [])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _find_extrema(is_maximum: bool, segments: Segments, values: Array) -> Array:
    return segments.find_extrema(values, is_maximum)


@_find_extrema.defjvp
@tracing.use_standard_promotion()
def _compute_extrema_jvp(
    is_maximum: bool, primals: tuple[Segments, Array], tangents: tuple[Segments, Array]
) -> tuple[Array, Array]:
    """The tangent is a mean over the elements that tie for the extremum."""
    (segments, values), result = primals, _find_extrema(is_maximum, *primals)
    extrema = segments.gather_results(floats.widen_to_float32(lax.stop_gradient(result)))
    values = lax.stop_gradient(values)
    is_tied = sort_keys.compare_floats(operator.eq, values, extrema) | jnp.isnan(values)
    tangent = segments.average_over_ties(tangents[1].astype(extrema.dtype), is_tied)
    return result, tangent.astype(result.dtype)
