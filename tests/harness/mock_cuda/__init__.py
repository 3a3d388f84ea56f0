"""Runs programs through XLA's and Mosaic's real CUDA runtime, on a driver that executes nothing.

The results are arbitrary. What counts is whether each launch is accepted, and what is logged.
"""

import concurrent.futures
import ctypes
import functools
import multiprocessing
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import hardware_utils

from harness import gpu_compiler

DEVICE_COUNT = 9  # one more than Mosaic's runtime supports
# Each function of `driver.c` that also serves other entry points.
_ALIASES = {
    "return_success": """
        cuInit cuCtxSynchronize cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxEnablePeerAccess
        cuDeviceCanAccessPeer cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxSetFlags_v2
        cuEventDestroy_v2 cuEventQuery cuEventRecord cuEventSynchronize cuStreamDestroy_v2
        cuStreamQuery cuStreamSynchronize cuStreamWaitEvent cuFuncSetCacheConfig cuModuleUnload
        cuMemAddressFree cuMemFree_v2 cuMemFreeHost cuMemMap cuMemRelease cuMemSetAccess cuMemUnmap
        cuPointerGetAttributes cudaPeekAtLastError cudnnDestroy nvmlInit_v2 nvmlShutdown""",
    "create_handle": """
        cuEventCreate cuMemCreate cuMemRetainAllocationHandle cuStreamCreate
        cuStreamCreateWithPriority cudnnCreate""",
    "allocate_memory": "cuMemAddressReserve cuMemAlloc_v2 cuMemHostAlloc",
    "copy_memory": "cuMemcpyHtoDAsync_v2",
    "log_memset": "cuMemsetD8Async cuMemsetD32Async",
    "cuModuleLoadData": "cuModuleLoadFatBinary",
    "cuDeviceGetCount": "cudaGetDeviceCount",
    "cuDriverGetVersion": "cudaDriverGetVersion",
}
_LIBRARY_NAMES = ("libcuda.so.1", "libcudart.so.13", "libcudnn.so.9", "libnvidia-ml.so.1")
# The driver has no CUDA graphs, no timer, and none of the kernels that XLA ships compiled.
_XLA_FLAGS = """--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0
    --xla_gpu_enable_cub_radix_sort=false --xla_disable_hlo_passes=topk-specializer"""


def get_skip_reason():
    """CI sets JAXOPS_REQUIRE_MOCK_CUDA, which turns a reason to skip into an error."""
    reason = gpu_compiler.get_skip_reason()
    reason = reason or (None if shutil.which("cc") else "the mock CUDA driver needs a C compiler")
    if reason and os.environ.get("JAXOPS_REQUIRE_MOCK_CUDA"):
        raise RuntimeError(reason)
    return reason


def _build_libraries(capability, directory):
    """Returns the paths of libraries that have the names of NVIDIA's."""
    major, minor = map(int, capability.split("."))
    model = gpu_compiler.GPU_MODELS[capability]
    properties = model._asdict() | dict(
        name=f'"{model.name}"', major=major, minor=minor, device_count=DEVICE_COUNT
    )
    include_path = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    options = [f"-D{name.upper()}={value}" for name, value in properties.items()]
    options += [f"-Wl,--defsym,{x}={name}" for name, text in _ALIASES.items() for x in text.split()]
    options += [f"-I{include_path}", pathlib.Path(__file__).with_name("driver.c")]
    paths = [os.path.join(directory, name) for name in _LIBRARY_NAMES]
    for name, path in zip(_LIBRARY_NAMES, paths, strict=True):
        command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}", "-o", path]
        subprocess.run([*command, *options], check=True)
        options = ["-Wl,--no-as-needed", paths[0]]  # the others only depend on the first
    return paths


def _initialize_subprocess():
    del os.environ["LD_PRELOAD"]
    hardware_utils.has_visible_nvidia_gpu = lambda: True
    jax.config.update("jax_disable_most_optimizations", True)


@functools.lru_cache(1)  # an evicted executor ends its process
def _get_subprocess(capability):
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ):
        os.environ |= {
            # Importing JAX loads the real CUDA runtime, unless one is already loaded.
            "LD_PRELOAD": " ".join(_build_libraries(capability, directory)),
            "JAX_PLATFORMS": "cuda,cpu",
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
            "TF_CPP_MIN_LOG_LEVEL": "3",  # XLA reports each property that the driver lacks
            "XLA_FLAGS": " ".join(_XLA_FLAGS.split()),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        context = multiprocessing.get_context("spawn")
        executor = concurrent.futures.ProcessPoolExecutor(1, context, _initialize_subprocess)
        executor.submit(int).result()  # starts the process
    return executor


def call_on_gpu(capability, function, *arguments):
    """Returns `function(*arguments)`, from a process whose devices are mock GPUs.

    Starting that process takes seconds, so order test cases by capability.
    """
    try:
        return _get_subprocess(capability).submit(function, *arguments).result()
    except concurrent.futures.BrokenExecutor:  # the runtime aborted, which must fail only this call
        _get_subprocess.cache_clear()
        raise


class Activity(NamedTuple):
    launches: list[str]  # the name of each kernel, or "copy" or "memset"
    host_wait_count: int

    @property
    def mosaic_kernels(self):
        matches = (re.fullmatch(r"jaxops_(\w+)_mosaic_gpu_kernel", x) for x in self.launches)
        return [match[1] for match in matches if match]


def record_activity(jitted, *arrays):
    """Runs a jitted function once. Call it inside `call_on_gpu`."""
    arrays = jax.block_until_ready(jax.device_put(arrays))
    compiled = jitted.lower(*arrays).compile()
    descriptor = ctypes.c_int.in_dll(ctypes.CDLL(_LIBRARY_NAMES[0]), "log_descriptor")
    with tempfile.TemporaryFile("w+") as log:
        descriptor.value = log.fileno()
        try:
            jax.block_until_ready(compiled(*arrays))
        finally:
            descriptor.value = -1
        log.seek(0)
        events = list(map(str.split, log))
    return Activity([x[1] for x in events if x[0] == "launch"], events.count(["wait"]))
