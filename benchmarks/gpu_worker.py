"""The steps of `gpu.py` that use the device. Each runs in a child process.

`compile_case` serialises a case's JAX executables, so that many processes can compile at once.
`time_case` and `check_case` load them. As a program, this file runs `check_case`.
"""

import argparse
import contextlib
import fcntl
import functools
import hashlib
import importlib
import pathlib
import pickle

import cases
import jax
import jax.experimental.pallas.mosaic_gpu  # registers the custom call that executables contain
import jax.numpy as jnp
import numpy as np
import timing
from jax.experimental import serialize_executable
from libraries import (
    LIBRARIES,
    convert_to_numpy,
    cupy,
    get_available_baselines,
    get_library_name,
    torch,
)
from workload import are_outputs_close

IMPLEMENTATIONS = ("auto", "mosaic", "triton", "xla")
_MAX_PROFILED_BYTES = 64 << 20
_FLOAT_SUM_TOLERANCE = 1e-6  # the order of float additions differs between implementations
_VIEW_OFFSET_BYTES = 16  # XLA's minimum alignment for a parameter
_SYNCHRONIZERS = {
    "torch": lambda _: torch.cuda.synchronize(),
    "cupy": lambda _: cupy.cuda.runtime.deviceSynchronize(),
    "cub": lambda _: cupy.cuda.runtime.deviceSynchronize(),
}


def get_device_kind():
    return jax.devices()[0].device_kind


def _get_executables_path(directory, case):
    return (
        directory
        / f"{hashlib.sha256(repr((case.label, case.variants)).encode()).hexdigest()}.pickle"
    )


def _get_device_shape(case, array):
    if array.size < case.n // case.repeat_count:
        return array.shape
    return (array.shape[0] * case.repeat_count, *array.shape[1:])


def _copy_to_device(case, array):
    repeat_count = _get_device_shape(case, array)[0] // array.shape[0]
    return jax.block_until_ready(jnp.tile(array, (repeat_count, *[1] * (array.ndim - 1))))


def _count_bytes(arrays):
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _read_arrays(*arrays):
    return functools.reduce(jnp.add, (x.max().astype(np.float32) for x in arrays))


def _get_jax_functions(case, workload, input_types):
    """Returns jaxops per implementation, the `jnp` baselines, and the memory-bandwidth bounds."""
    functions = {"jaxops auto": workload.jaxops_function}
    if workload.accepts_implementation:
        names = ("xla", "mosaic") if case.variants else IMPLEMENTATIONS
        functions = {
            f"jaxops {name}": functools.partial(workload.jaxops_function, implementation=value)
            for name, value in ({name: name for name in names} | case.variants).items()
        }
    if case.variants:
        return functions
    functions["read"] = _read_arrays
    output_types = jax.tree.leaves(jax.eval_shape(workload.jaxops_function, *input_types))
    if 16 * _count_bytes(output_types) > _count_bytes(input_types):
        functions["read+write"] = lambda *arrays: [
            jnp.full(x.shape, _read_arrays(*arrays) + i, x.dtype)
            for i, x in enumerate(output_types)
        ]
    baselines = workload.baselines.items()
    return functions | {name: f for name, f in baselines if get_library_name(name) == "jnp"}


def compile_case(case, directory):
    """Omits an implementation that the op rejects for this case or this JAX version."""
    # An executable that comes from the compilation cache cannot be serialised again.
    jax.config.update("jax_enable_compilation_cache", False)
    executables = {}
    with case.enable_x64():
        workload = case.build_workload()
        types = [jax.ShapeDtypeStruct(_get_device_shape(case, x), x.dtype) for x in workload.arrays]
        for name, function in _get_jax_functions(case, workload, types).items():
            try:
                lowered = jax.jit(lambda *x, f=function: jax.tree.leaves(f(*x))).lower(*types)
            except ValueError as error:
                if name in ("jaxops mosaic", "jaxops triton") and "`implementation`" in str(error):
                    continue
                raise
            executables[name] = serialize_executable.serialize(lowered.compile())
    _get_executables_path(directory, case).write_bytes(pickle.dumps(executables))


def _load_executables(case, directory):
    serialized = pickle.loads(_get_executables_path(directory, case).read_bytes())
    return {
        name: serialize_executable.deserialize_and_load(*parts, execution_devices=jax.devices()[:1])
        for name, parts in serialized.items()
    }


def _bind_baseline(case, workload, arrays, name):
    library_name = get_library_name(name)
    if library_name in workload.baseline_arrays:
        with jax.enable_x64():
            arrays = [_copy_to_device(case, x) for x in workload.baseline_arrays[library_name]]
    convert = LIBRARIES[library_name].converters["gpu"]
    call = functools.partial(workload.baselines[name], *map(convert, arrays))
    return call, _SYNCHRONIZERS[library_name]


def _are_implementations_equal(expected, actual):
    return all(
        are_outputs_close([a], [b], _FLOAT_SUM_TOLERANCE if a.dtype.kind == "f" else 0)
        for a, b in zip(expected, actual, strict=True)
    )


@contextlib.contextmanager
def _lock_device(directory):
    """Excludes the other timing processes. The kernel releases the lock if this one is killed."""
    with (directory / "device.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _time_functions(case, workload, directory):
    """Returns the results of each function, and the outputs of each as NumPy arrays."""
    arrays = [_copy_to_device(case, x) for x in workload.arrays]
    calls = {
        name: (functools.partial(executable, *arrays), jax.block_until_ready)
        for name, executable in _load_executables(case, directory).items()
    }
    has_baselines = jax.default_backend() == "gpu" and not case.variants
    results, outputs = {}, {}
    for name in calls | (get_available_baselines(workload, "gpu") if has_baselines else {}):
        try:
            if name not in calls:
                calls[name] = _bind_baseline(case, workload, arrays, name)
            call, synchronize = calls[name]
            synchronize(output := call())
            results[name] = {"ms": 1e3 * timing.time_queued(call, synchronize)}
            outputs[name] = [] if name.startswith("read") else convert_to_numpy(output)
        except Exception as error:  # the earlier results remain valid
            results[name] = {"error": repr(error)[:300]}
            return results, outputs
    if jax.default_backend() == "gpu":
        is_small = _count_bytes(arrays) <= _MAX_PROFILED_BYTES
        profiled = {k: v for k, v in calls.items() if is_small or k == "jaxops auto"}
        try:
            for name, profile in timing.profile_kernels(profiled).items():
                results[name] |= profile
        except Exception as error:  # the timings remain valid
            results["profiler"] = {"error": repr(error)[:300]}
    return results, outputs


def time_case(case, directory):
    """Returns a dict of results for each implementation and baseline."""
    with case.enable_x64():
        workload = case.build_workload()
        for name in get_available_baselines(workload, "gpu") if not case.variants else ():
            importlib.import_module(LIBRARIES[get_library_name(name)].module_name)
        with _lock_device(directory):
            results, outputs = _time_functions(case, workload, directory)
        expected = outputs.get("jaxops xla", outputs.get("jaxops auto"))
        if expected is None:
            return results
        with jax.default_device(jax.devices("cpu")[0]):
            decoded = convert_to_numpy(workload.decode(expected))
    for name, actual in outputs.items():
        if name.startswith("jaxops"):
            results[name]["is_correct"] = _are_implementations_equal(expected, actual)
        elif not name.startswith("read"):
            results[name]["is_correct"] = are_outputs_close(decoded, actual, workload.tolerance)
    return results


def _import_view_at_offset(array, clones=False):
    """Returns `array` as a DLPack import of a view that starts inside a PyTorch allocation."""
    offset = _VIEW_OFFSET_BYTES // array.itemsize
    flat = torch.from_numpy(np.concatenate([np.zeros(offset, array.dtype), array.ravel()]))
    view = flat.cuda()[offset:].view(array.shape)
    return jnp.from_dlpack(view.clone() if clones else view)


def check_case(case, directory, transfer=jax.device_put):
    """Compares each implementation with XLA, on arrays that `transfer` puts on the device."""
    with case.enable_x64():
        arrays = [transfer(x) for x in case.build_workload().arrays]
        outputs = {
            name: convert_to_numpy(executable(*arrays))
            for name, executable in _load_executables(case, directory).items()
            if name.startswith("jaxops")
        }
    if jax.default_backend() == "gpu" and "jaxops mosaic" not in outputs:
        raise AssertionError(f"{case.label}: the Mosaic GPU kernel did not run")
    for name, actual in outputs.items():
        if not _are_implementations_equal(outputs["jaxops xla"], actual):
            raise AssertionError(f"{case.label}: {name} differs from jaxops xla")
    print(f"{case.label}: {', '.join(outputs)} agree", flush=True)


def check_dlpack_views(case, directory):
    """A view gives the right result, or the error of docs/mosaic.md, whose remedy must work."""
    try:
        check_case(case, directory, _import_view_at_offset)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "is not 256-byte aligned" not in str(error):
            raise
        print(f"{case.label}: Mosaic GPU rejects the view, so it is cloned", flush=True)
        check_case(case, directory, functools.partial(_import_view_at_offset, clones=True))


def main():
    parser = argparse.ArgumentParser(description="Checks the cases in SANITIZER_CASES.")
    cases.add_selection_arguments(parser)
    parser.add_argument("--executables", type=pathlib.Path, required=True)
    parser.add_argument("--dlpack", action="store_true", help="pass views at an offset")
    arguments = parser.parse_args()
    check = check_dlpack_views if arguments.dlpack else check_case
    for case in cases.select_cases("SANITIZER_CASES", arguments.family, arguments.only):
        check(case, arguments.executables)


if __name__ == "__main__":
    main()
