"""What one thread does alone: its indices, bit counts and loops."""

from collections.abc import Callable

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.mosaic.inline import call_intrinsic, convert_scalar

_IS_ZERO_POISON = np.array(False)


def get_thread_index() -> Array:
    """Returns the int32 index of this thread in its block."""
    return call_intrinsic("nvvm.read.ptx.sreg.tid.x", np.int32)


def get_block_index() -> Array:
    """Returns the int32 index of this thread's block in the grid."""
    return call_intrinsic("nvvm.read.ptx.sreg.ctaid.x", np.int32)


def divide_index(index: Array, divisor: int) -> tuple[Array, Array]:
    """Returns `divmod(index, divisor)` for `index >= 0`. Unsigned division needs no sign fix-up."""
    if divisor == 1:
        return index, lax.full_like(index, 0)
    unsigned = np.dtype(f"u{index.dtype.itemsize}")
    quotient = lax.div(index.astype(unsigned), unsigned.type(divisor)).astype(index.dtype)
    return quotient, index - quotient * divisor


def count_bits(word: Array) -> Array:
    """Returns the population count of the 32-bit `word`, as int32."""
    return call_intrinsic("ctpop", np.int32, word)


def find_highest_bit(word: Array) -> Array:
    """Returns the index of the most significant set bit of the 32-bit `word`, or -1 for 0."""
    return lax.sub(np.int32(31), call_intrinsic("ctlz", np.int32, word, _IS_ZERO_POISON))


def find_lowest_bit(word: Array) -> Array:
    """Returns the index of the least significant set bit of the 32-bit `word`, or 32 for 0."""
    return call_intrinsic("cttz", np.int32, word, _IS_ZERO_POISON)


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
