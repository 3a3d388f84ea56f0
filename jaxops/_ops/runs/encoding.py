"""The jitted implementations of the run-length ops."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxops._algorithms.compaction import xla
from jaxops._algorithms.compaction.operation import CompactionOutputs, compact_rows
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._core import tracing
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics.indexing import shift_right
from jaxops._ops.slices import SliceArrays, SliceSpec


@tracing.jit_implementation(0, 1)
def encode_rows(
    request: ImplementationRequest, size: int, x: Array, where: Array | None, fill_value: Array
) -> CompactionOutputs:
    outputs = compact_rows(
        request, Predicate.IS_RUN_START, size, jnp.atleast_1d(x), where, fill_value
    )
    return outputs._replace(inverse=outputs.inverse.reshape(x.shape))


@tracing.jit_implementation(0)
def find_runs(spec: SliceSpec, arrays: SliceArrays) -> dict[str, Array]:
    """The runs of equal slices."""
    (x, mask, fill_value), compact = arrays, functools.partial(compact_rows, spec.request)
    rows, mask = spec.move_slices_last(x), spec.flatten_mask(mask, x)
    if spec.axis is None:
        return spec.select_outputs(
            compact(Predicate.IS_RUN_START, spec.size, rows, mask, fill_value)
        )
    keys = xla.widen_packed(lax.stop_gradient(rows))
    differs = Predicate.IS_RUN_START.compute_flags(keys, shift_right(keys, -1))
    flags = differs.any(tuple(range(x.ndim - 1))) | (jnp.arange(rows.shape[-1]) == 0)
    if mask is None:
        outputs = compact(Predicate.IS_NONZERO, spec.size, flags)
    else:  # only the predicate of runs takes a mask, so it compares a run id for each slice
        run_ids = jnp.cumsum(flags, dtype=tracing.get_default_int())
        outputs = compact(Predicate.IS_RUN_START, spec.size, run_ids, mask)
    values = spec.gather_slices(x, outputs.indices, fill_value)
    return spec.select_outputs(outputs._replace(values=values))
