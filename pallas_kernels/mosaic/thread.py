"""What one thread does alone: its indices, bit counts and loops."""

from collections.abc import Callable

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxlib.mlir import ir

from pallas_kernels.mosaic.inline import (
    call_inline,
    convert_scalar,
    emit_constant,
    emit_intrinsic,
    get_ir_type,
)


def get_thread_index() -> Array:
    """Returns the int32 index of this thread in its block."""
    return _read_special_register("tid.x")


def get_block_index() -> Array:
    """Returns the int32 index of this thread's block in the grid."""
    return _read_special_register("ctaid.x")


def _read_special_register(name: str) -> Array:
    def emit() -> list[ir.Value]:
        return [emit_intrinsic(f"nvvm.read.ptx.sreg.{name}", get_ir_type(np.int32))]

    return call_inline(emit, (), [np.int32])[0]


def count_bits(word: Array) -> Array:
    """Returns the population count of the 32-bit `word`, as int32."""
    return call_inline(lambda x: [emit_intrinsic("ctpop", x.type, x)], [word], [np.int32])[0]


def find_highest_bit(word: Array) -> Array:
    """Returns the index of the most significant set bit of the 32-bit `word`, or -1 for 0."""
    return lax.sub(np.int32(31), _count_zeros("ctlz", word))


def find_lowest_bit(word: Array) -> Array:
    """Returns the index of the least significant set bit of the 32-bit `word`, or 32 for 0."""
    return _count_zeros("cttz", word)


def _count_zeros(intrinsic: str, word: Array) -> Array:
    def emit(x: ir.Value) -> list[ir.Value]:
        is_zero_poison = emit_constant(0, bool)
        return [emit_intrinsic(intrinsic, x.type, x, is_zero_poison)]

    return call_inline(emit, [word], [np.int32])[0]


def fold_range[Carry](
    start: ArrayLike,
    stop: ArrayLike,
    step: int,
    body: Callable[[Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `carry = body(index, carry)` for each index in `range(start, stop, step)`.

    The bounds may differ between threads. The index has the dtype of `start`, or int32 for a Python
    integer, and `stop + step` must fit that dtype.
    """
    dtype = getattr(start, "dtype", np.dtype(np.int32))
    start, stop, increment = (convert_scalar(x, dtype) for x in (start, stop, step))
    return lax.while_loop(
        lambda state: lax.lt(state[0], stop),
        lambda state: (lax.add(state[0], increment), body(*state)),
        (start, carry),
    )[1]


def for_range_in_block(thread_count: int, stop: ArrayLike, body: Callable[[Array], None]) -> None:
    """Distributes `range(stop)` over the block's threads."""
    for_range(get_thread_index(), stop, thread_count, body)


def for_range(start: ArrayLike, stop: ArrayLike, step: int, body: Callable[[Array], None]) -> None:
    """As `fold_range`, for a `body(index)` without a carry."""
    fold_range(start, stop, step, lambda index, _: body(index), None)
