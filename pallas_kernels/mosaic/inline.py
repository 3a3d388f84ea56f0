"""Embeds MLIR in a Pallas kernel, with one scalar per thread as each operand and result."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels._compat import READ_ONLY_REF

# The splat layout means one register per thread. Mosaic never checks that the threads agree.
_SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())
_READ_ONLY, _WRITABLE = plgpu.RefType(**READ_ONLY_REF), plgpu.RefType()
ZERO = cast(Array, np.zeros((), np.int32))


def call_inline(
    emit: Callable[..., Sequence[ir.Value] | None],
    operands: Sequence[ArrayLike] = (),
    result_dtypes: Sequence[DTypeLike] = (),
    *,
    ref: jax.Ref | None = None,
    is_read_only: bool = False,
) -> tuple[Array, ...]:
    """Adds one equation that lowers to `emit([pointer to ref,] *operands)`.

    `emit` takes MLIR values, and returns one for each of `result_dtypes`.
    """
    refs = () if ref is None else (ref,)
    result_types = tuple(map(_get_scalar_type, result_dtypes))

    def lower(_: mgpu.LaunchContext, *values: mgpu.FragmentedArray) -> object:
        pointers = map(mgpu.utils.memref_ptr, values[: len(refs)])
        results = emit(*pointers, *(x.registers.item() for x in values[len(refs) :])) or ()
        return tuple(
            mgpu.FragmentedArray.splat(x, (), is_signed=mgpu.utils.is_signed(dtype))
            for x, dtype in zip(results, result_dtypes, strict=True)
        )

    ref_types = (_READ_ONLY if is_read_only else _WRITABLE,) * len(refs)
    arg_types = ref_types + (_SCALAR_LAYOUT,) * len(operands)
    return plgpu.inline_mgpu(arg_types=arg_types, return_type=result_types)(lower)(*refs, *operands)


def call_intrinsic(name: str, dtype: DTypeLike, *operands: ArrayLike) -> Array:
    """Adds one equation that returns `llvm.<name>(*operands)`, which has `dtype`."""

    def emit(*values: ir.Value) -> list[ir.Value]:
        return [emit_intrinsic(name, get_ir_type(dtype), *values)]

    return call_inline(emit, operands, [dtype])[0]


@functools.cache
def _get_scalar_type(dtype: DTypeLike) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct((), np.dtype(dtype), layout=_SCALAR_LAYOUT)


def convert_scalar(value: ArrayLike, dtype: DTypeLike) -> Array:
    """Returns `value` as `dtype`. A constant stays a literal, and adds no equation."""
    if isinstance(value, Array):
        return value if value.dtype == dtype else lax.convert_element_type(value, dtype)
    constant = np.asarray(value, dtype)
    if constant.dtype == np.uint64 and constant >> 63:  # Mosaic cannot lower such a literal
        bits = int(constant.view(np.int64))
        return call_inline(lambda: [emit_constant(bits, dtype)], (), [dtype])[0]
    return constant  # type: ignore[return-value]


def get_ir_type(dtype: DTypeLike) -> ir.Type:
    return mgpu.utils.dtype_to_ir_type(np.dtype(dtype))


def emit_constant(value: int, dtype: DTypeLike = np.int32) -> ir.Value:
    return arith.constant(get_ir_type(dtype), value)


def emit_intrinsic(name: str, result_type: ir.Type | None, *operands: ir.Value) -> ir.Value:
    """Calls `llvm.<name>`. Unlike inline PTX, an intrinsic tells LLVM if it is convergent."""
    return llvm.call_intrinsic(result_type, f"llvm.{name}", operands, [], [])
