"""Warp collectives. All 32 lanes must call them together, so never under a divergent condition.

A lane mask is an int32 whose bit `i` stands for lane `i`. Only `sync_warp` orders memory accesses.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.mosaic.inline import (
    call_inline,
    call_intrinsic,
    convert_scalar,
    emit_constant,
    emit_intrinsic,
    get_ir_type,
)
from pallas_kernels.mosaic.support import WARP_SIZE
from pallas_kernels.mosaic.thread import get_thread_index

type Reduction = Literal["add", "min", "max"]

_ALL_LANES = -1
_LANE_DISTANCES = (1, 2, 4, 8, 16)
COMBINERS = {"add": lax.add, "min": lax.min, "max": lax.max}


def get_lane_index() -> Array:
    """Returns the int32 index of this thread in its warp. It is not a collective."""
    return lax.bitwise_and(get_thread_index(), np.int32(WARP_SIZE - 1))


def get_warp_index() -> Array:
    """Returns the int32 index of this warp in its block.

    The shuffle shows the assembler that the index is warp-uniform, so that it emits no divergence
    handling around the collectives in a loop whose bounds depend on it.
    """
    return shuffle(lax.shift_right_logical(get_thread_index(), np.int32(5)), 0)


def get_lower_lanes_mask() -> Array:
    """Returns the mask of the lanes below this one. It is not a collective."""
    return lax.sub(lax.shift_left(np.int32(1), get_lane_index()), np.int32(1))


def sync_warp() -> None:
    """Makes each lane's earlier memory accesses precede every lane's later ones."""

    def emit() -> None:
        emit_intrinsic("nvvm.bar.warp.sync", None, emit_constant(_ALL_LANES))

    call_inline(emit)


def shuffle(value: Array, source_lane: ArrayLike) -> Array:
    """Returns the `value` of lane `source_lane % 32`."""
    return _shuffle("idx", value, source_lane)


def shuffle_up(value: Array, distance: ArrayLike) -> Array:
    """Returns the `value` of the lane `distance` below, or this lane's if there is none."""
    return _shuffle("up", value, distance)


def shuffle_xor(value: Array, lane_bits: ArrayLike) -> Array:
    """Returns the `value` of lane `lane_index ^ lane_bits`."""
    return _shuffle("bfly", value, lane_bits)


def _shuffle(mode: str, value: Array, selector: ArrayLike) -> Array:
    bit_count = 1 if value.dtype == bool else 8 * value.dtype.itemsize

    def emit(value: ir.Value, selector: ir.Value) -> list[ir.Value]:
        int32, bits_type = get_ir_type(np.int32), ir.IntegerType.get_signless(bit_count)
        lanes, last_lane = emit_constant(_ALL_LANES), emit_constant(0 if mode == "up" else 31)

        def shuffle_word(word: ir.Value) -> ir.Value:
            name = f"nvvm.shfl.sync.{mode}.i32"
            return emit_intrinsic(name, int32, lanes, word, selector, last_lane)

        bits = llvm.bitcast(bits_type, value)
        if bit_count < 32:
            bits = arith.trunci(bits_type, shuffle_word(arith.extui(int32, bits)))
        elif bit_count == 32:
            bits = shuffle_word(bits)
        else:
            bits = llvm.bitcast(ir.VectorType.get((2,), int32), bits)
            for index in map(emit_constant, range(2)):
                word = shuffle_word(llvm.extractelement(bits, index))
                bits = llvm.insertelement(bits, word, index)
        return [llvm.bitcast(value.type, bits)]

    return call_inline(emit, [value, convert_scalar(selector, np.int32)], [value.dtype])[0]


def ballot(flag: Array) -> Array:
    """Returns the mask of the lanes whose `flag` is true."""
    return call_intrinsic("nvvm.vote.ballot.sync", np.int32, np.int32(_ALL_LANES), flag)


def match_any(value: Array) -> Array:
    """Returns the mask of the lanes whose 32-bit integer `value` equals this lane's."""
    return call_intrinsic("nvvm.match.any.sync.i32", np.int32, np.int32(_ALL_LANES), value)


def reduce_warp(reduction: Reduction, value: Array) -> Array:
    """Returns the reduction of `value` over the warp, in every lane."""
    if value.dtype in (np.int32, np.uint32):
        prefix = "u" if value.dtype == np.uint32 and reduction != "add" else ""
        intrinsic = f"nvvm.redux.sync.{prefix}{reduction}"
        return call_intrinsic(intrinsic, value.dtype, value, np.int32(_ALL_LANES))
    for distance in _LANE_DISTANCES:
        value = COMBINERS[reduction](value, shuffle_xor(value, distance))
    return value


def scan_warp(reduction: Reduction, value: Array) -> Array:
    """Returns the inclusive scan of `value`: its reduction over this lane and those below."""
    lane_index = get_lane_index()
    for distance in _LANE_DISTANCES:
        combined = COMBINERS[reduction](shuffle_up(value, distance), value)
        value = lax.select(lax.ge(lane_index, np.int32(distance)), combined, value)
    return value


def get_identity(reduction: Reduction, dtype: DTypeLike) -> Array:
    """Returns the constant of `dtype` that leaves a value unchanged under `reduction`."""
    if reduction == "add":
        return convert_scalar(0, dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return convert_scalar(np.inf if reduction == "min" else -np.inf, dtype)
    limits = jnp.iinfo(dtype)
    return convert_scalar(limits.max if reduction == "min" else limits.min, dtype)
