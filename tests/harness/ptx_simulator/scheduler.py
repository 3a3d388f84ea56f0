"""Control flow: divergence, reconvergence and barriers."""

import numpy as np

from harness.ptx_simulator import arithmetic, collectives
from harness.ptx_simulator.errors import SimulationError, check_modelled
from harness.ptx_simulator.memory import SHARED_BASE, Memory
from harness.ptx_simulator.program import parse_ptx
from harness.ptx_simulator.registers import WARP_SIZE, Registers

_HANDLERS = arithmetic.HANDLERS | collectives.HANDLERS


def _order_in_lockstep(warps):
    return [warps]


def _order_descending(warps):
    return [half for half in np.array_split(warps[::-1], 2) if half.size]


# Each splits a block's warps into groups. A group runs to the next block barrier before the next
# group starts, and within one instruction its warps access memory in the order given.
WARP_ORDERS = (_order_in_lockstep, _order_descending)


def run_kernel(
    ptx,
    inputs,
    outputs,
    scratch_types,
    block_indices,
    thread_count,
    warp_order=_order_in_lockstep,
    detects_races=True,
):
    """Runs the blocks in `block_indices`, and updates `outputs` in place.

    The kernel's parameters are `inputs` and then `outputs`.
    """
    program, block_count = parse_ptx(ptx), len(block_indices)
    memory = Memory(inputs, outputs, scratch_types, block_count, thread_count, detects_races)
    groups = [
        _ThreadGroup(program, memory, np.asarray(block_indices), warps, thread_count)
        for warps in warp_order(np.arange(thread_count // WARP_SIZE))
    ]
    with np.errstate(all="ignore"):
        while any(group.runnable for group in groups):
            stops = np.hstack([group.run_to_barrier().reshape(block_count, -1) for group in groups])
            if (stops != stops[:, :1]).any():
                raise SimulationError("a block's threads wait at different barriers")
            for detector in memory.race_detectors:
                detector.check_block_barrier()
    for detector in memory.race_detectors:
        detector.check_kernel_exit()


def _add_threads(masks_by_pc, pc, mask):
    masks_by_pc[pc] = masks_by_pc[pc] | mask if pc in masks_by_pc else mask


class _ThreadGroup:
    """The given `warps` of every block. Threads with one program counter execute together."""

    def __init__(self, program, memory, block_indices, warps, thread_count):
        self._program, self._memory = program, memory
        self.uses_atomic_results = program.uses_atomic_results
        block_threads = (warps[:, None] * WARP_SIZE + np.arange(WARP_SIZE)).ravel()
        threads = np.tile(block_threads, block_indices.size)
        self.block_slots = np.arange(block_indices.size).repeat(block_threads.size)
        self.grid_threads = self.block_slots * thread_count + threads
        self.warp_epochs = np.zeros(threads.size, np.int32)
        special_registers = {
            "%tid.x": threads.astype(np.uint32),
            "%ctaid.x": block_indices[self.block_slots].astype(np.uint32),
            "__dynamic_shmem__0": np.full(threads.size, SHARED_BASE, np.uint64),
        }
        self.registers = Registers(threads.size, special_registers)
        # Each of these maps a program counter to a mask of threads.
        self.runnable = {0: np.ones(threads.size, bool)}
        self._at_collective, self._at_barrier = {}, {}

    def run_to_barrier(self):
        """Returns the program counter of each thread's next block barrier, or -1 if it exits."""
        while self.runnable:
            pc = min(self.runnable)  # the lowest first, so that branches reconverge
            self._run_basic_block(pc, self.runnable.pop(pc))
        if self._at_collective:
            raise SimulationError("only some lanes of a warp reach a collective")
        stops = np.full(self.registers.thread_count, -1)
        for pc, mask in self._at_barrier.items():
            stops[mask], self.runnable[pc + 1] = pc, mask
        self._at_barrier = {}
        return stops

    def _run_basic_block(self, pc, mask):
        registers, (instructions, labels) = self.registers, self._program
        active = None if mask.all() else mask
        while pc not in self.runnable:
            instruction = instructions[pc]
            guard, opcode, modifiers, operands, _ = instruction
            if opcode == "bra":
                is_taken = mask & registers.read(guard, "pred") if guard else mask
                for target, subset in ((labels[operands[0]], is_taken), (pc + 1, mask ^ is_taken)):
                    if subset.any():
                        _add_threads(self.runnable, target, subset)
                return
            check_modelled(not guard, f"a predicated {opcode}")
            if opcode == "ret":
                return
            if opcode == "bar" and modifiers == ("sync",):
                check_modelled(operands == ("0",), operands)
                _add_threads(self._at_barrier, pc, mask)
                return
            if opcode == "bar" or opcode in collectives.HANDLERS:
                members = registers.read(operands[-1], "s32")[mask.argmax()]
                check_modelled(members == -1, "a partial member mask")
                if active is not None:
                    mask = active = self._gather_complete_warps(pc, mask)
                    if not mask.any():
                        return
            registers.active = active
            if opcode in _HANDLERS:
                _HANDLERS[opcode](registers, modifiers, *operands)
            elif opcode in ("ld", "st", "atom", "red"):
                self._memory.execute(self, instruction)
            elif opcode == "bar" and modifiers == ("warp", "sync"):
                self.warp_epochs = self.warp_epochs + mask
            else:
                check_modelled(opcode == "fence", opcode)  # memory is sequentially consistent
            pc += 1
        _add_threads(self.runnable, pc, mask)

    def _gather_complete_warps(self, pc, mask):
        """Returns the warps whose lanes have all reached the collective at `pc`. The others wait.

        LLVM may place a divergent loop after the code that follows it, so lanes can arrive early.
        """
        arrived = mask | self._at_collective.pop(pc, False)
        is_complete = arrived.reshape(-1, WARP_SIZE).all(axis=1).repeat(WARP_SIZE)
        if (waiting := arrived ^ is_complete).any():
            self._at_collective[pc] = waiting
        return is_complete
