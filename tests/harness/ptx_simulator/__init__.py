"""Runs a PTX kernel with NumPy, following NVIDIA's PTX ISA.

Each register is an array with one element per thread, so an instruction executes once for many
threads. Memory and registers start poisoned. `SimulationError` reports an access that is out of
bounds or misaligned, a data race, a divergent barrier or collective, and an instruction that is not
modelled.
"""

from harness.ptx_simulator.errors import SimulationError
from harness.ptx_simulator.memory import create_poisoned_array
from harness.ptx_simulator.program import parse_ptx
from harness.ptx_simulator.scheduler import WARP_ORDERS, run_kernel

__all__ = ["WARP_ORDERS", "SimulationError", "create_poisoned_array", "parse_ptx", "run_kernel"]
