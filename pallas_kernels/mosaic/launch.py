"""Launches a Mosaic GPU kernel. Call it as `launch.launch_kernel`, which the simulator replaces."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _compat
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic.support import WARPGROUP_SIZE, reserve_architecture


def launch_kernel[Outputs](
    body: Callable[..., None],
    *,
    name: str,
    inputs: object,
    outputs: Outputs,
    scratch: object = None,
    block_count: int,
    thread_count: int,
    gpu: GpuSpec,
) -> Outputs:
    """Runs `body(input_refs, output_refs, scratch_refs)` in each thread of a one-dimensional grid.

    Each argument of `body` is a pytree of flat refs, with the structure of the argument here. None
    is an empty pytree, so it marks an absent array. No array may be empty.

    Args:
        body: The code of one thread.
        name: The kernel's name in profiles, after the prefix `jaxops_`.
        inputs: A pytree of arrays, which `body` only reads.
        outputs: A pytree of `jax.ShapeDtypeStruct`s for uninitialised outputs, and of arrays for
            outputs with an initial value.
        scratch: A pytree of `jax.ShapeDtypeStruct`s: each block's uninitialised shared memory.
        block_count: The number of blocks.
        thread_count: The number of threads per block: a multiple of 128, up to 1,024.
        gpu: The GPU to compile for. It need not be the default device.

    Returns:
        The output arrays, with the structure and shapes of `outputs`.
    """
    input_arrays, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)
    scratch_types, scratch_tree = jax.tree.flatten(scratch)
    flat_inputs = [_isolate_buffer(x.ravel()) for x in input_arrays]
    initialised = {
        i: jax.new_ref(_isolate_buffer(x.ravel()))
        for i, x in enumerate(output_leaves)
        if isinstance(x, Array)
    }

    def merge_outputs[T](with_value: dict[int, T], without_value: list[T]) -> list[T]:
        remaining = iter(without_value)
        indices = range(len(output_leaves))
        return [with_value[i] if i in with_value else next(remaining) for i in indices]

    def run_thread(input_refs: list[jax.Ref], *refs: jax.Ref) -> None:
        output_count = len(output_leaves) - len(initialised)
        body(
            input_tree.unflatten(input_refs),
            output_tree.unflatten(merge_outputs(initialised, list(refs[:output_count]))),
            scratch_tree.unflatten(refs[output_count:]),
        )

    reserve_architecture(gpu.compute_capability)
    with _compat.use_mosaic_target(gpu.compute_capability):
        results = plgpu.kernel(
            run_thread,
            out_type=[
                jax.ShapeDtypeStruct((x.size,), x.dtype)
                for i, x in enumerate(output_leaves)
                if i not in initialised
            ],
            scratch_types=[plgpu.SMEM((x.size,), x.dtype) for x in scratch_types],
            grid=(block_count,),
            grid_names=("block",),
            num_threads=thread_count // WARPGROUP_SIZE,
            thread_name="warpgroup",
            kernel_name=f"jaxops_{name}",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )(flat_inputs)
    results = merge_outputs({i: jax.freeze(ref) for i, ref in initialised.items()}, results)
    return output_tree.unflatten(
        _isolate_buffer(x).reshape(y.shape) for x, y in zip(results, output_leaves, strict=True)
    )


def _isolate_buffer(x: Array) -> Array:
    """Keeps XLA from passing a view into a larger buffer as a kernel's input or output.

    XLA fuses a slice, or an update of one, into a custom call whatever the slice's offset, and
    Mosaic's runtime rejects an address that is not a multiple of 256.
    """
    return lax.optimization_barrier(x)
