"""The jitted implementation of `sort` and `argsort`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.sort import cpu
from jaxops._algorithms.sort.columns import sort_columns
from jaxops._algorithms.sort.counting import CountingSort, CountingSortOperands
from jaxops._algorithms.sort.integers import sort_integers
from jaxops._core import dispatch, sharding, tracing
from jaxops._core.dispatch import Algorithm
from jaxops._core.operation import AxisSpec, LoweringContext, Operation
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import gather_values

_MAX_COUNTING_SORT_BITS = 8


class SortSpec(NamedTuple):
    request: dispatch.ImplementationRequest
    axis: int | None
    is_descending: bool
    index_dtype: np.dtype | None = None  # None if the result is the values


@dataclasses.dataclass(frozen=True)
class _Sort(Operation[Array, Array]):
    """The operand is `floats.to_words` of rows of `dtype`, whose bits survive a collective."""

    spec: SortSpec
    dtype: np.dtype

    is_piecewise_constant = True

    def get_output_types(self, operands: Array) -> Any:
        return jax.ShapeDtypeStruct(operands.shape, self.spec.index_dtype or operands.dtype)

    def compute_outputs(self, context: LoweringContext, operands: Array) -> Array:
        dtype = context.output_types.dtype
        if 0 in operands.shape:
            return jnp.zeros(operands.shape, dtype)
        sort = self._sort_values if self.spec.index_dtype is None else self._sort_indices
        return sort(context, operands).astype(dtype)

    def _compute_keys(self, words: Array) -> Array:
        """In the narrowest dtype, since XLA's radix sorts make a pass per byte."""
        keys = sort_keys.to_key(floats.from_words(words, self.dtype), sort_keys.COMPACT_NUMPY_KEYS)
        bits = sort_keys.get_key_bits(self.dtype)
        keys = keys.astype(f"u{-(-bits // 8)}")
        return keys ^ keys.dtype.type(2**bits - 1) if self.spec.is_descending else keys

    def _sort_indices(self, context: LoweringContext, words: Array) -> Array:
        keys, request = self._compute_keys(words), self.spec.request
        bits = sort_keys.get_key_bits(self.dtype)
        if bits > _MAX_COUNTING_SORT_BITS:
            dispatch.select_kernel((), None, context.target, request, id)  # refuses a named kernel
        elif request.name != "xla" and (request.name != "auto" or context.target.gpu):
            return apply_operation(
                CountingSort(2**bits, context.output_types.dtype, request),
                CountingSortOperands(keys, None),
                context.axes,
                target=context.target,
                unused_outputs=("inverse", "sizes", "rank"),
            ).order
        return sort_columns(request.op, keys[..., None, :], context.target).order

    def _sort_values(self, context: LoweringContext, words: Array) -> Array:
        op, target, bits = self.spec.request.op, context.target, sort_keys.get_key_bits(self.dtype)
        length, has_whole_bytes = words.shape[-1], jax.dtypes.itemsize_bits(self.dtype) >= 8
        if not floats.is_float(self.dtype):
            integers = words if has_whole_bytes else words.astype(np.int8)
            if self.spec.is_descending:
                return ~sort_integers(op, ~integers, target)
            return sort_integers(op, integers, target)

        def sort_pairs() -> Array:
            """A key does not hold the sign of a zero, or the bits of a NaN."""
            keys = self._compute_keys(words)
            return lax.sort((keys, words.astype(keys.dtype)), num_keys=1, is_stable=True)[1]

        def gather_in_order() -> Array:
            keys = self._compute_keys(words)[..., None, :]
            order = sort_columns(op, keys, target).order
            return jnp.take_along_axis(words, order, -1, mode="clip", wrap_negative_indices=False)

        return dispatch.run_first_applicable(
            op,
            f"sorts rows of {length}",
            Algorithm(
                "xla/cpu-radix-sort",
                lambda: cpu.sort_records(words, self._compute_keys, bits),
                has_whole_bytes and cpu.is_radix_sort_faster(length, target),
            ),
            Algorithm(
                "xla/sort-pairs",
                sort_pairs,
                has_whole_bytes and (bits > 32 or not target.uses_cpu_implementation),
            ),
            Algorithm("gathering", gather_in_order),
        )


@tracing.jit_implementation(0)
def sort_along_axis(spec: SortSpec, x: Array) -> Array:
    sort = _sort_differentiably if floats.is_float(x.dtype) and not spec.index_dtype else _sort_rows
    if spec.axis is None:
        return sort(spec, sharding.replicate_axes(x).ravel())
    rows = jnp.moveaxis(sharding.replicate_axes(x, [spec.axis]), spec.axis, -1)
    return sharding.reshape_like(jnp.moveaxis(sort(spec, rows), -1, spec.axis), x)


def _sort_rows(spec: SortSpec, rows: Array) -> Array:
    words = floats.to_words(lax.stop_gradient(rows))
    result = apply_operation(_Sort(spec, rows.dtype), words, AxisSpec(rows.ndim - 1))
    return result if spec.index_dtype else floats.from_words(result, rows.dtype)


_sort_differentiably = jax.custom_jvp(_sort_rows, nondiff_argnums=(0,))


@_sort_differentiably.defjvp
@tracing.use_standard_promotion()
def _compute_sort_jvp(
    spec: SortSpec, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (rows,), (tangent,) = primals, tangents
    order = _sort_rows(spec._replace(index_dtype=tracing.get_default_int()), rows)
    gather = functools.partial(gather_values, indices=order, fill_value=jnp.zeros((), rows.dtype))
    return gather(rows), gather(tangent, is_tangent=True)
