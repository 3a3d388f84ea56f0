"""Compiles for NVIDIA GPUs on a machine that has none. Needs the `gpu-compile` extra."""

import concurrent.futures
import functools
import hashlib
import multiprocessing
import os
import pathlib
import pickle
import re
import subprocess
import tempfile
from importlib import metadata
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import config
from jax.experimental import topologies

from pallas_kernels.mosaic.support import reserve_architecture


class GpuModel(NamedTuple):
    name: str
    sm_count: int
    threads_per_sm: int
    shared_memory_kib_per_sm: int
    shared_memory_kib_per_block: int


GPU_MODELS = {
    "7.5": GpuModel("Tesla T4", 40, 1024, 64, 64),
    "8.0": GpuModel("NVIDIA A100-SXM4-80GB", 108, 2048, 164, 163),
    "8.6": GpuModel("NVIDIA GeForce RTX 3090", 82, 1536, 100, 99),
    "8.9": GpuModel("NVIDIA L4", 58, 1536, 100, 99),
    "9.0": GpuModel("NVIDIA H100 80GB HBM3", 132, 2048, 228, 227),
    "10.0": GpuModel("NVIDIA B200", 148, 2048, 228, 227),
    "10.3": GpuModel("NVIDIA GB300", 160, 2048, 228, 227),
    "12.0": GpuModel("NVIDIA RTX PRO 6000", 188, 1536, 100, 99),
    "12.1": GpuModel("NVIDIA GB10", 48, 1536, 100, 99),
}
_SOURCE = pathlib.Path(__file__).read_text()
# The HLO opcodes that only name or reinterpret a buffer.
_FREE_OPCODES = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}


def get_skip_reason():
    try:
        plugin = metadata.version("jax-cuda13-plugin")
    except metadata.PackageNotFoundError:
        return "needs the gpu-compile extra, which exists only for Linux"
    assert plugin == jax.__version__, f"the CUDA plugin {plugin} does not match JAX"
    return None


@functools.cache
def get_devices(capability="9.0", count=1):
    reserve_architecture((9, 0))  # so that no result depends on the order of the tests
    model = GPU_MODELS[capability]
    major, minor = map(int, capability.split("."))
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{model.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {model.sm_count}
            fpus_per_core: 128
            clock_rate_ghz: 1.7
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {model.threads_per_sm}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {model.shared_memory_kib_per_block << 10}
            shared_memory_per_core: {model.shared_memory_kib_per_sm << 10}
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            l2_cache_size: {40 << 20}
            device_memory_size: {80 << 30}
            memory_bandwidth: {3 * 10**12}
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return topology.devices


def _initialize_subprocess(capability):
    jax.config.update("jax_disable_most_optimizations", True)
    reserve_architecture(tuple(map(int, capability.split("."))))


@functools.lru_cache(2)  # an evicted executor ends its process
def _get_subprocess(capability):
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _initialize_subprocess, (capability,))


def call_for_capability(capability, function, *arguments):
    """Returns `function(*arguments, capability)`, from a process whose Mosaic serves `capability`.

    Mosaic serves one architecture per process, and in the test process that is 9.0. Starting a
    subprocess takes seconds, so order test cases by capability.
    """
    if capability == "9.0":
        return function(*arguments, capability)
    return _get_subprocess(capability).submit(function, *arguments, capability).result()


def lower(function, *arguments, capability="9.0"):
    """Lowers `function` for one GPU. Only the shapes and dtypes of `arguments` matter."""
    sharding = jax.sharding.make_single_device_sharding(get_devices(capability)[0])
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    return jax.jit(function).lower(*types)


class CompiledKernel(NamedTuple):
    name: str  # without the prefix `jaxops_`
    ptx: str


class CompiledProgram(NamedTuple):
    hlo: str
    temporary_bytes: int
    kernels: list[CompiledKernel]  # the Pallas kernels of jaxops; Mosaic's are in program order

    @property
    def ptx(self):
        """The PTX of the program's only kernel."""
        (kernel,) = self.kernels
        return kernel.ptx

    @property
    def launch_count(self):
        """The number of operations in the entry computation that do work on the device."""
        entry = self.hlo[self.hlo.index("\nENTRY ") :].split("\n}")[0]
        opcodes = re.findall(r"^ .*? = .*? ([a-z][\w-]*)\(", entry, re.M)
        return sum(opcode not in _FREE_OPCODES for opcode in opcodes)


# By module hash. Mosaic compiles, and so dumps, each module only once in a process.
_MOSAIC_KERNELS = {}


def compile(function, *arguments, capability="9.0"):
    """JAX's compilation cache does not hold the PTX, so this function has its own."""
    lowered = lower(function, *arguments, capability=capability)
    versions = [metadata.version(name) for name in ("jax-cuda13-plugin", "nvidia-cuda-nvcc")]
    optimizes = not jax.config.read("jax_disable_most_optimizations")
    key = repr((lowered.as_text(), capability, optimizes, versions, _SOURCE))
    path = pathlib.Path(
        jax.config.jax_compilation_cache_dir, hashlib.sha256(key.encode()).hexdigest()
    )
    if not path.exists():
        partial_path = path.with_suffix(f".{os.getpid()}")  # another worker may read `path`
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        partial_path.write_bytes(pickle.dumps(_compile_and_dump(lowered)))
        partial_path.replace(path)
    return pickle.loads(path.read_bytes())


def _compile_and_dump(lowered):
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=directory),
        config.enable_compilation_cache(False),
    ):
        compiled = lowered.compile({"xla_dump_to": directory, "xla_dump_emitter_re": "ptx"})
        paths = sorted(pathlib.Path(directory).glob("*.ptx"), key=lambda x: x.stat().st_mtime_ns)
        dumped = [
            CompiledKernel(match[1], ptx)
            for ptx in map(pathlib.Path.read_text, paths)
            if (match := re.search(r"\.entry jaxops_(\w+?)(_mosaic_gpu_kernel)?\(", ptx))
        ]
    hlo, temporary_bytes = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
    hashes = re.findall(r'kernel_hash = "(.*?)", ', hlo)
    new_hashes = [x for x in dict.fromkeys(hashes) if x not in _MOSAIC_KERNELS]
    if hashes:
        _MOSAIC_KERNELS.update(zip(new_hashes, dumped, strict=True))
    return CompiledProgram(hlo, temporary_bytes, [_MOSAIC_KERNELS[x] for x in hashes] or dumped)


class Assembly(NamedTuple):
    register_count: int
    spill_bytes: int
    machine_code: str


def assemble(ptx):
    def run_tool(name, *arguments):
        path = metadata.distribution("nvidia-cuda-nvcc").locate_file(f"nvidia/cu13/bin/{name}")
        return subprocess.run([path, *arguments], capture_output=True, text=True, check=True)

    with tempfile.TemporaryDirectory() as directory:
        source, binary = (pathlib.Path(directory, name) for name in ("kernel.ptx", "kernel.cubin"))
        source.write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        report = run_tool("ptxas", "-v", "-arch", target, source, "-o", binary).stderr
        return Assembly(
            int(re.search(r"Used (\d+) registers", report)[1]),
            int(re.search(r"(\d+) bytes spill stores", report)[1]),
            run_tool("nvdisasm", "-c", binary).stdout,
        )
