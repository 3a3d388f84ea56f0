"""Loads, stores and atomics of one thread, on flat refs in global or shared memory.

An index is a signed integer scalar that counts elements, and must be in bounds unless `mask` is
false. Pallas adds no barrier around these operations.
"""

import contextlib
from collections.abc import Sequence
from typing import Literal

import jax
import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels.mosaic.inline import call_inline, convert_scalar, emit_constant, get_ir_type

type AtomicOperation = Literal["add", "min", "max"]

_SHARED_ADDRESS_SPACE = 3
# LLVM's name for each (operation, dtype kind). The hardware has no floating-point min or max.
_ATOMIC_OPCODES = {
    ("add", "i"): "add",
    ("add", "u"): "add",
    ("add", "f"): "fadd",
    ("min", "i"): "min",
    ("min", "u"): "umin",
    ("max", "i"): "max",
    ("max", "u"): "umax",
}


def load(ref: jax.Ref, index: ArrayLike, mask: Array | None = None) -> Array:
    """Returns `ref[index]`, or 0 where `mask` is false."""
    return load_vector(ref, index, 1, mask)[0]


def load_vector(
    ref: jax.Ref, index: ArrayLike, vector_size: int, mask: Array | None = None
) -> tuple[Array, ...]:
    """Returns `ref[index : index + vector_size]`, or zeros where `mask` is false, with one load.

    `vector_size` is a power of two that divides `index`, and spans at most 16 bytes.
    """
    dtype = np.dtype(ref.dtype)

    def emit(base: ir.Value, index: ir.Value, mask: ir.Value | None = None) -> list[ir.Value]:
        loaded_type = _get_storage_type(dtype, vector_size)

        def emit_load() -> ir.Value:
            pointer = _emit_pointer(base, index, dtype)
            return llvm.load(loaded_type, pointer, alignment=vector_size * dtype.itemsize)

        if mask is None:
            loaded = emit_load()
        else:
            branch = scf.IfOp(mask, [loaded_type], has_else=True)
            with ir.InsertionPoint(branch.then_block):
                scf.yield_([emit_load()])
            with ir.InsertionPoint(branch.else_block):
                scf.yield_([llvm.mlir_zero(loaded_type)])
            loaded = branch.result
        elements = [loaded]
        if vector_size > 1:
            elements = [llvm.extractelement(loaded, emit_constant(i)) for i in range(vector_size)]
        if dtype.kind == "b":
            zero = emit_constant(0, np.int8)
            return [arith.cmpi(arith.CmpIPredicate.ne, x, zero) for x in elements]
        return elements

    operands = _list_operands(index, mask)
    return call_inline(emit, operands, [dtype] * vector_size, ref=ref, is_read_only=True)


def store(ref: jax.Ref, index: ArrayLike, value: ArrayLike, mask: Array | None = None) -> None:
    """Sets `ref[index]` to `value`, converted to the dtype of `ref`, where `mask` is true."""
    dtype = np.dtype(ref.dtype)

    def emit(base: ir.Value, index: ir.Value, value: ir.Value, *masks: ir.Value) -> None:
        if dtype.kind == "b":
            value = arith.extui(get_ir_type(np.int8), value)
        with _emit_guard(masks):
            llvm.store(value, _emit_pointer(base, index, dtype), alignment=dtype.itemsize)

    call_inline(emit, _list_operands(index, mask, convert_scalar(value, dtype)), ref=ref)


def update_atomically(
    operation: AtomicOperation,
    ref: jax.Ref,
    index: ArrayLike,
    value: ArrayLike,
    mask: Array | None = None,
) -> None:
    """Sets `ref[index] = operation(ref[index], value)` atomically, where `mask` is true.

    `ref` has 32 or 64 bits. Only "add" takes floats. Atomics order no other memory access.
    """
    dtype = np.dtype(ref.dtype)

    def emit(base: ir.Value, index: ir.Value, value: ir.Value, *masks: ir.Value) -> None:
        is_shared = llvm.PointerType(base.type).address_space == _SHARED_ADDRESS_SPACE
        with _emit_guard(masks):
            llvm.atomicrmw(
                getattr(llvm.AtomicBinOp, _ATOMIC_OPCODES[operation, dtype.kind]),
                _emit_pointer(base, index, dtype),
                value,
                llvm.AtomicOrdering.monotonic,
                syncscope="block" if is_shared else "device",
            )

    call_inline(emit, _list_operands(index, mask, convert_scalar(value, dtype)), ref=ref)


def _list_operands(index: ArrayLike, mask: Array | None, *values: Array) -> list[Array]:
    index = index if isinstance(index, Array) else convert_scalar(index, np.int32)
    return [index, *values] if mask is None else [index, *values, mask]


def _get_storage_type(dtype: np.dtype, vector_size: int = 1) -> ir.Type:
    element_type = get_ir_type(np.int8 if dtype.kind == "b" else dtype)
    return element_type if vector_size == 1 else ir.VectorType.get((vector_size,), element_type)


def _emit_guard(masks: Sequence[ir.Value]) -> contextlib.AbstractContextManager[None]:
    return mgpu.when(*masks) if masks else contextlib.nullcontext()


def _emit_pointer(base: ir.Value, index: ir.Value, dtype: np.dtype) -> ir.Value:
    return mgpu.utils.getelementptr(base, [index], _get_storage_type(dtype))
