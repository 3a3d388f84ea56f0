"""Global and shared memory, and the instructions that access them."""

import numpy as np

from harness.ptx_simulator import races
from harness.ptx_simulator.arithmetic import ELEMENTWISE, check_modifiers
from harness.ptx_simulator.errors import SimulationError, check_modelled
from harness.ptx_simulator.program import split_vector
from harness.ptx_simulator.registers import get_dtype
from pallas_kernels.mosaic.support import get_scratch_bytes

SHARED_BASE = 1 << 20
_BUFFER_SPACING = 1 << 40  # parameter `i` points to address `(i + 1) * _BUFFER_SPACING`
_SPACES = ("global", "shared")
_VECTORS = ("v2", "v4", "v8")


def create_poisoned_array(size, dtype):
    return np.full(size * np.dtype(dtype).itemsize, 0xAB, np.uint8).view(dtype)


class _Allocation:
    """One buffer in global memory, or one scratch array with a copy for each block."""

    def __init__(self, address, array, byte_count, block_stride, race_detector):
        self.address, self.byte_count, self.block_stride = address, byte_count, block_stride
        self.bytes, self.itemsize = array.reshape(-1).view(np.uint8), array.itemsize
        self.race_detector = race_detector

    def view_as(self, dtype):
        return self.bytes[: self.bytes.size - self.bytes.size % dtype.itemsize].view(dtype)


class Memory:
    def __init__(self, inputs, outputs, scratch_types, block_count, thread_count, detects_races):
        def create_detector(name, is_global):
            return races.RaceDetector(name, thread_count, is_global) if detects_races else None

        self._allocations = {space: [] for space in _SPACES}
        for i, array in enumerate([*inputs, *outputs]):
            is_output = i >= len(inputs)
            detector = create_detector(f"output {i - len(inputs)}", True) if is_output else None
            allocation = _Allocation((i + 1) * _BUFFER_SPACING, array, array.nbytes, 0, detector)
            allocation.bytes.flags.writeable = is_output
            self._allocations["global"].append(allocation)
        address = SHARED_BASE
        for i, scratch in enumerate(scratch_types):
            byte_count = scratch.size * scratch.dtype.itemsize
            stride = get_scratch_bytes(
                np.empty(byte_count, np.uint8)
            )  # the padding is out of bounds
            array = create_poisoned_array(block_count * stride, np.uint8).view(scratch.dtype)
            detector = create_detector(f"scratch array {i}", False)
            self._allocations["shared"].append(
                _Allocation(address, array, byte_count, stride, detector)
            )
            address += stride
        allocations = [x for space in self._allocations.values() for x in space]
        self.race_detectors = [x.race_detector for x in allocations if x.race_detector]

    def execute(self, group, instruction):
        """Runs a `ld`, `st`, `atom` or `red` for the active threads of `group`."""
        _, opcode, modifiers, operands, _ = instruction
        if modifiers[0].startswith("param"):
            address = (int(operands[1].strip("[]").rsplit("_", 1)[1]) + 1) * _BUFFER_SPACING
            group.registers.write(operands[0], np.full(group.registers.thread_count, address))
            return
        spaces = [space for space in _SPACES if space in modifiers]
        check_modelled(spaces, modifiers)
        base, _, offset = operands[opcode in ("ld", "atom")].strip("[]").partition("+")
        addresses = group.registers.read(base, "s64") + int(offset or 0)
        self._dispatch(group, instruction, spaces[0], addresses)

    def _dispatch(self, group, instruction, space, all_addresses):
        registers = group.registers
        addresses = registers.select_active(all_addresses)
        lowest, highest = addresses.min(), addresses.max()
        candidates = [x for x in self._allocations[space] if x.address <= highest]
        if not candidates:
            raise SimulationError(f"{space} access out of bounds")
        allocation = candidates[-1]
        if lowest < allocation.address:  # LLVM merged the accesses to several arrays
            active, is_inside = registers.active, all_addresses >= allocation.address
            for subset in (is_inside, ~is_inside):
                registers.active = subset if active is None else subset & active
                self._dispatch(group, instruction, space, all_addresses)
            registers.active = active
            return
        access = _Access(group, instruction, allocation, space, addresses, highest)
        {"ld": access.load, "st": access.store}.get(instruction.opcode, access.update)()


class _Access:
    """One instruction's checked access to one allocation."""

    def __init__(self, group, instruction, allocation, space, addresses, highest_address):
        self._group, self._registers, self._allocation = group, group.registers, allocation
        _, self._opcode, self._modifiers, self._operands, used_bytes_mask = instruction
        dtype = get_dtype(self._modifiers[-1])
        vector_size = next((int(x[1]) for x in self._modifiers if x in _VECTORS), 1)
        alignment = dtype.itemsize * vector_size
        byte_count = (used_bytes_mask % 2**alignment).bit_length()
        if highest_address - allocation.address + byte_count > allocation.byte_count:
            raise SimulationError(f"{space} access out of bounds")
        offsets = addresses - allocation.address
        if np.bitwise_or.reduce(offsets) % alignment:
            raise SimulationError(f"{space} access of {alignment} bytes is misaligned")
        if self._opcode != "ld" and not allocation.bytes.flags.writeable:
            raise SimulationError("write to an input")
        if allocation.block_stride:
            offsets += self._registers.select_active(group.block_slots) * allocation.block_stride
        self._view = allocation.view_as(dtype)
        if byte_count % dtype.itemsize:  # a widened load's last element may pass the allocation
            self._view = np.pad(allocation.bytes, (0, -allocation.bytes.size % 16)).view(dtype)
        element_count = -(-byte_count // dtype.itemsize)
        first = offsets >> dtype.itemsize.bit_length() - 1
        self._indices = [first + i if i else first for i in range(element_count)]

    def load(self):
        check_modifiers(self._modifiers[:-1], *_SPACES, *_VECTORS, "nc")
        for result, indices in zip(split_vector(self._operands[0]), self._indices, strict=False):
            self._registers.write_active(result, self._view[indices])
            self._record(indices, races.LOAD)

    def store(self):
        check_modifiers(self._modifiers[:-1], *_SPACES, *_VECTORS)
        for operand, indices in zip(split_vector(self._operands[1]), self._indices, strict=True):
            values = self._registers.read_active(operand, self._modifiers[-1])
            self._view[indices] = values
            self._record(indices, values)

    def update(self):
        """An atomic. Threads with one address take effect in their order in the group."""
        *options, operation, type_name = self._modifiers
        check_modifiers(options, *_SPACES, "relaxed", "cta", "gpu")
        check_modelled(operation in ("add", "min", "max", "or", "and"), operation)
        if "global" in options and "cta" in options:
            raise SimulationError("a global atomic with block scope races between blocks")
        (indices,), function = self._indices, ELEMENTWISE[operation]
        values = self._registers.read_active(self._operands[-1], type_name)
        self._record(indices, races.ATOMIC)
        if self._opcode == "red" or not self._group.uses_atomic_results:
            function.at(self._view, indices, values)
            return
        order = np.argsort(indices, kind="stable")
        ranks = np.arange(order.size) - np.searchsorted(indices[order], indices[order])
        by_rank = np.split(order[np.argsort(ranks)], np.cumsum(np.bincount(ranks))[:-1])
        previous = np.empty_like(values)
        for threads in by_rank:  # each step has distinct addresses
            previous[threads] = self._view[indices[threads]]
            self._view[indices[threads]] = function(previous[threads], values[threads])
        self._registers.write_active(self._operands[0], previous)

    def _record(self, indices, effects):
        """Logs the access in units of the allocation's elements, which may have another width."""
        detector, itemsize = self._allocation.race_detector, self._allocation.itemsize
        if detector is None:
            return
        threads = self._registers.select_active(self._group.grid_threads)
        epochs = self._registers.select_active(self._group.warp_epochs)
        width = self._view.itemsize
        first = indices if width == itemsize else indices * width // itemsize
        element_count = max(width // itemsize, 1)
        for i in range(element_count):
            effect = effects
            if not isinstance(effects, int):
                elements = np.ascontiguousarray(effects).view(f"i{min(width, itemsize)}")
                effect = elements[i::element_count].astype(np.int64)
            detector.record(races.Accesses(first + i if i else first, threads, epochs, effect))
