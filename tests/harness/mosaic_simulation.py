"""Makes `implementation="mosaic"` work on the CPU, by simulating the PTX that a GPU would run."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import lax

from harness import gpu_compiler, ptx_simulator
from jaxops._core import dispatch
from pallas_kernels.gpu_spec import H100

# So few SMs that small inputs take several iterations of a block's loops.
SMALL_GPU = H100._replace(sm_count=3)


class SimulatedKernel(NamedTuple):
    name: str
    ptx: str
    block_count: int
    thread_count: int
    output_types: list[jax.ShapeDtypeStruct]
    scratch_types: list[jax.ShapeDtypeStruct]

    def run(self, inputs, initial_values=None, block_indices=None, **options):
        """Returns the flat outputs. `initial_values` maps output indices to arrays."""
        outputs = [ptx_simulator.create_poisoned_array(x.size, x.dtype) for x in self.output_types]
        for index, value in (initial_values or {}).items():
            outputs[index][:] = value.ravel()
        block_indices = range(self.block_count) if block_indices is None else block_indices
        ptx_simulator.run_kernel(
            self.ptx,
            inputs,
            outputs,
            self.scratch_types,
            block_indices,
            self.thread_count,
            **options,
        )
        return outputs

    def run_in_each_warp_order(self, inputs, initial_values):
        first, second = (
            self.run(inputs, initial_values, warp_order=order, detects_races=i == 0)
            for i, order in enumerate(ptx_simulator.WARP_ORDERS)
        )
        if not ptx_simulator.parse_ptx(self.ptx).uses_atomic_results and not all(
            map(_are_equal_up_to_rounding, first, second)
        ):
            raise ptx_simulator.SimulationError("the result depends on the order of the warps")
        return second


def _are_equal_up_to_rounding(a, b):
    """Atomic float64 sums are rounded differently in another order."""
    if a.dtype == np.float64:
        return np.allclose(a, b, rtol=1e-9, equal_nan=True)
    return a.tobytes() == b.tobytes()


@dataclasses.dataclass
class Simulation:
    kernels: list[SimulatedKernel] = dataclasses.field(default_factory=list)  # as they are lowered
    # The name of each kernel that has run. Wait for the results before reading it.
    launches: list[str] = dataclasses.field(default_factory=list)


def _to_bytes(x):
    """A callback would narrow 64-bit arrays if x64 is off."""
    return (
        x.astype(np.uint8) if x.dtype == bool else lax.bitcast_convert_type(x, np.uint8)
    ).ravel()


def _from_bytes(raw, like):
    if like.dtype.itemsize > 1:
        raw = raw.reshape(-1, like.dtype.itemsize)
    values = raw != 0 if like.dtype == bool else lax.bitcast_convert_type(raw, like.dtype)
    return values.reshape(like.shape)


def _get_type(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _fix_parameter_order(body):
    """Mosaic orders a kernel's parameters by first use and omits unused ones, so use each first."""
    from jaxlib.mlir.dialects import llvm

    from pallas_kernels.mosaic.inline import call_inline

    def emit_comment(pointer):
        llvm.inline_asm(None, [pointer], "// parameter $0", "l", has_side_effects=True)

    def run_thread(input_refs, output_refs, scratch_refs):
        for ref in jax.tree.leaves((input_refs, output_refs)):
            call_inline(emit_comment, ref=ref, is_read_only=True)
        body(input_refs, output_refs, scratch_refs)

    return run_thread


def _simulate_launch(simulation, launch_kernel, body, *, inputs, outputs, **options):
    output_leaves, output_tree = jax.tree.flatten(outputs)
    initial_values = {i: x for i, x in enumerate(output_leaves) if isinstance(x, jax.Array)}

    def launch_on_gpu(inputs, initial_values):
        outputs = output_tree.unflatten(initial_values.get(*x) for x in enumerate(output_leaves))
        return launch_kernel(_fix_parameter_order(body), inputs=inputs, outputs=outputs, **options)

    capability = "{}.{}".format(*options["gpu"].compute_capability)
    argument_types = jax.tree.map(_get_type, (inputs, initial_values))
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        ptx = gpu_compiler.compile(launch_on_gpu, *argument_types, capability=capability).ptx
    kernel = SimulatedKernel(
        options["name"],
        ptx,
        options["block_count"],
        options["thread_count"],
        list(map(_get_type, output_leaves)),
        jax.tree.leaves(options.get("scratch")),
    )
    simulation.kernels.append(kernel)

    def run_on_host(*raw):
        inputs, initial_values = jax.tree.map(
            lambda x, like: np.asarray(x).view(like.dtype), raw, argument_types
        )
        outputs = kernel.run_in_each_warp_order(jax.tree.leaves(inputs), initial_values)
        simulation.launches.append(kernel.name)
        return [x.view(np.uint8) for x in outputs]

    raw_types = [
        jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in output_leaves
    ]
    raw = jax.pure_callback(
        run_on_host, raw_types, *jax.tree.map(_to_bytes, (inputs, initial_values))
    )
    return output_tree.unflatten(map(_from_bytes, raw, output_leaves))


@contextlib.contextmanager
def simulate_kernels(gpu=SMALL_GPU):
    """Yields a `Simulation`. Within it, Mosaic kernels are planned for `gpu` and simulated."""
    from pallas_kernels.mosaic import launch

    simulation = Simulation()
    simulate_launch = functools.partial(_simulate_launch, simulation, launch.launch_kernel)
    jax.clear_caches()
    with (
        mock.patch.object(launch, "launch_kernel", simulate_launch),
        mock.patch.object(dispatch, "get_unavailable_reason", lambda *_: None),
        mock.patch.object(dispatch, "H100", gpu),
    ):
        try:
            yield simulation
        finally:
            jax.clear_caches()
