"""The registers of a group of threads."""

import functools
import re

import jax.numpy as jnp
import numpy as np

from harness.ptx_simulator.errors import check_modelled

WARP_SIZE = 32
_POISON = 0xABABABABABABABAB
_REGISTER_TYPES = {"p": "pred", "rs": "b16", "r": "b32", "rd": "b64"}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@functools.cache
def get_dtype(type_name):
    if type_name in ("pred", "bf16"):
        return np.dtype(bool if type_name == "pred" else jnp.bfloat16)
    check_modelled(re.fullmatch(r"[busf](8|16|32|64)", type_name), f"type {type_name}")
    kind = {"b": "u", "s": "i"}.get(type_name[0], type_name[0])
    return np.dtype(f"{kind}{int(type_name[1:]) // 8}")


@functools.cache
def _get_register_dtype(name):
    match = re.fullmatch(r"%(p|r|rs|rd)\d+", name)
    check_modelled(match, name)
    return get_dtype(_REGISTER_TYPES[match[1]])


def _parse_literal(operand):
    """Returns the bits of a number, or None for a register."""
    if match := re.fullmatch(r"0[fd]([0-9A-F]+)|(-?\d+|0x[0-9A-F]+)U?", operand, re.I):
        return (int(match[1], 16) if match[1] else int(match[2], 0)) % 2**64
    return None


class Registers:
    """Each register is an array of bits, one element per thread, and is never changed in place."""

    def __init__(self, thread_count, special_registers):
        self.thread_count = thread_count
        self.active = None  # the mask of the threads that execute, or None for all
        self._bits = dict(special_registers)
        self._literals = {}

    def read(self, operand, type_name):
        dtype = get_dtype(type_name)
        bits = self._bits.get(operand)
        if bits is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], type_name)
            if (operand, dtype) not in self._literals:
                self._literals[operand, dtype] = self._create_constant(operand, dtype)
            return self._literals[operand, dtype]
        if bits.itemsize != dtype.itemsize:
            bits = bits.astype(_UNSIGNED[dtype.itemsize])
        return bits.view(dtype)

    def read_active(self, operand, type_name):
        return self.select_active(self.read(operand, type_name))

    def select_active(self, values):
        return values if self.active is None else values[self.active]

    def write(self, register, values):
        """Signed `values` are sign-extended if `register` is wider."""
        if register == "_":
            return
        dtype = _get_register_dtype(register)
        if values.dtype.kind in "fV":
            values = values.view(_UNSIGNED[values.itemsize])
        bits = values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)
        if self.active is not None:
            previous = self._bits.get(register)
            if previous is None:
                previous = self._create_constant(register, dtype)
            bits = np.where(self.active, bits, previous)
        self._bits[register] = bits

    def write_active(self, register, values):
        """As `write`, for `values` with one element per active thread."""
        if self.active is not None:
            active_values, values = values, np.zeros(self.thread_count, values.dtype)
            values[self.active] = active_values
        self.write(register, values)

    def _create_constant(self, operand, dtype):
        bits = _parse_literal(operand)
        if bits is None:
            _get_register_dtype(operand)  # raises unless it is a register that was never written
            bits = _POISON
        if dtype.kind == "b":
            return np.full(self.thread_count, bits & 1, bool)
        unsigned = _UNSIGNED[dtype.itemsize]
        return np.full(self.thread_count, bits % 256**dtype.itemsize, unsigned).view(dtype)
