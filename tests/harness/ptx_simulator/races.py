"""Detects data races, whichever order the threads happened to run in.

Two accesses to one element race if they come from different threads, no barrier lies between them,
and their effects differ. The effect of a store is its value. All loads have one effect, and all
atomics another.
"""

from typing import NamedTuple

import numpy as np

from harness.ptx_simulator.errors import SimulationError
from harness.ptx_simulator.registers import WARP_SIZE

LOAD, ATOMIC = 0x7A3C_59E1_0B64_D201, 0x7A3C_59E1_0B64_D202  # effects that no test stores


class Accesses(NamedTuple):
    elements: np.ndarray
    threads: np.ndarray  # indices in the grid
    warp_epochs: np.ndarray  # the number of warp barriers that each thread has passed
    effects: np.ndarray | int


class RaceDetector:
    """Logs the accesses to one array."""

    def __init__(self, name, threads_per_block, is_global):
        self._name, self._threads_per_block, self._is_global = name, threads_per_block, is_global
        self._since_barrier, self._since_launch = [], []

    def record(self, accesses):
        self._since_barrier.append(accesses)
        if self._is_global:
            self._since_launch.append(accesses)

    def check_block_barrier(self):
        """Checks the accesses since the previous block barrier."""
        log, self._since_barrier = self._since_barrier, []
        if accesses := _find_contended(log):
            elements, threads, epochs, effects = accesses
            if self._is_global:
                self._check(elements, threads // self._threads_per_block, effects, "blocks")
            self._check(elements, threads // WARP_SIZE, effects, "warps, without a block barrier")
            keys = elements * (epochs.max() + 1) + epochs
            self._check(keys, threads, effects, "lanes, without a warp barrier")

    def check_kernel_exit(self):
        if accesses := _find_contended(self._since_launch):
            blocks = accesses.threads // self._threads_per_block
            self._check(accesses.elements, blocks, accesses.effects, "blocks")

    def _check(self, keys, agents, effects, description):
        # Accesses with several agents and several effects include a pair that differs in both.
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        agents_differ, effects_differ = (
            np.minimum.reduceat(x, starts) != np.maximum.reduceat(x, starts)
            for x in (agents[order], effects[order])
        )
        if (agents_differ & effects_differ).any():
            raise SimulationError(f"data race on {self._name} between {description}")


def _find_contended(log):
    """Returns the accesses in `log` to elements with more than one, or None if none can race."""
    effects = {x.effects if isinstance(x.effects, int) else None for x in log}
    if len(effects) < 2 and None not in effects:
        return None
    elements = np.concatenate([x.elements for x in log])
    is_contended = np.bincount(elements - elements.min())[elements - elements.min()] > 1
    if not is_contended.any():
        return None
    columns = zip(*(np.broadcast_arrays(*accesses) for accesses in log), strict=True)
    return Accesses(*(np.concatenate(column)[is_contended] for column in columns))
