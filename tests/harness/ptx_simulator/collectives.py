"""The instructions that exchange registers in a warp. The scheduler supplies complete warps."""

import numpy as np

from harness.ptx_simulator.arithmetic import ELEMENTWISE
from harness.ptx_simulator.errors import check_modelled
from harness.ptx_simulator.registers import WARP_SIZE

_LANES = np.arange(WARP_SIZE)


def _read_by_warp(registers, operand, type_name):
    return registers.read(operand, type_name).reshape(-1, WARP_SIZE)


def _pack_lanes(flags):
    return np.packbits(flags, axis=-1, bitorder="little").view(np.uint32).ravel()


def _execute_shfl(registers, modifiers, result, value, selector, clamp, member_mask):
    _, mode, _ = modifiers
    check_modelled(int(clamp, 0) == (0 if mode == "up" else 31), "a shuffle within segments")
    selector = _read_by_warp(registers, selector, "s32") & 31
    if mode in ("idx", "bfly"):
        source = selector if mode == "idx" else _LANES ^ selector
    else:
        source = _LANES - selector if mode == "up" else _LANES + selector
        source = np.where((source >= 0) & (source < WARP_SIZE), source, _LANES)
    values = _read_by_warp(registers, value, "b32")
    registers.write(result, values[np.arange(len(values))[:, None], source].ravel())


def _execute_vote(registers, modifiers, result, flag, member_mask):
    check_modelled(modifiers == ("sync", "ballot", "b32"), modifiers)
    registers.write(result, _pack_lanes(_read_by_warp(registers, flag, "pred")).repeat(WARP_SIZE))


def _execute_match(registers, modifiers, result, value, member_mask):
    check_modelled(modifiers[:2] == ("any", "sync"), modifiers)
    values = _read_by_warp(registers, value, modifiers[-1])
    registers.write(result, _pack_lanes(values[:, :, None] == values[:, None, :]))


def _execute_redux(registers, modifiers, result, value, member_mask):
    _, operation, type_name = modifiers
    values = _read_by_warp(registers, value, type_name)
    reduced = ELEMENTWISE[operation].reduce(values, axis=1, dtype=values.dtype)
    registers.write(result, reduced.repeat(WARP_SIZE))


def _execute_elect(registers, modifiers, results, member_mask):
    registers.write(results.split("|")[1], np.arange(registers.thread_count) % WARP_SIZE == 0)


HANDLERS = {
    "elect": _execute_elect,
    "match": _execute_match,
    "redux": _execute_redux,
    "shfl": _execute_shfl,
    "vote": _execute_vote,
}
