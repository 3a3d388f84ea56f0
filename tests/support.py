"""Shared test utilities. Import this module before any JAX backend is initialised."""

import contextlib
import functools
import gc
import os
import pathlib
import subprocess
import sys
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from harness import gpu_compiler, mosaic_simulation

import jaxops
from jaxops._core import dispatch
from jaxops._core.operation import Target
from pallas_kernels import histogram
from pallas_kernels.gpu_spec import H100, GpuSpec

# The CUDA plugin is only for compilation unless JAX_PLATFORMS=cuda,cpu selects a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(100_000, 50, 100)  # tracing makes many objects and little garbage

ROOT = pathlib.Path(__file__).resolve().parent.parent
# Most of the suite's time is compilation. Subprocesses inherit the cache through the environment.
for _name, _value in {
    "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", f"{ROOT}/.jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(_name, _value)
    os.environ[_name.upper()] = str(_value)

ON_GPU = os.environ["JAX_PLATFORMS"].startswith("cuda")
INTEGER_DTYPES = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOAT_DTYPES = [np.dtype(t) for t in (np.float16, jnp.bfloat16, np.float32, np.float64)]


# Every public class and function, by its name under `jaxops`.
PUBLIC_OBJECTS = {name: getattr(jaxops, name) for name in jaxops.__all__ if name != "tree"} | {
    f"tree.{name}": getattr(jaxops.tree, name) for name in jaxops.tree.__all__
}
PUBLIC_FUNCTIONS = {name: x for name, x in PUBLIC_OBJECTS.items() if name.islower()}


def parameterize_dtypes(dtypes):
    return parameterized.named_parameters((dtype.name, dtype) for dtype in dtypes)


def enable_x64_for(*dtypes):
    return jax.enable_x64(any(np.dtype(d).itemsize == 8 for d in dtypes))


def run_python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def skip_if(reason):
    if reason:
        raise unittest.SkipTest(reason)


def get_unavailable_reason(name, target):
    (kernel,) = (kernel for kernel in histogram.KERNELS if kernel.name == name)
    return dispatch.get_unavailable_reason(kernel, target)


def get_compile_skip_reason(kernel):
    return gpu_compiler.get_skip_reason() or get_unavailable_reason(kernel, Target("cuda", H100))


def get_expected_fill(dtype):
    """Returns the value that docs/semantics.md gives for an invalid output of `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "i":
        return {1: -99, 2: -9_877, 4: -987_654_321, 8: -987_654_321_987_654_321}[dtype.itemsize]
    return np.iinfo(dtype).max if dtype.kind == "u" else dtype.kind == "b" or np.nan


def _get_allowed_dtypes(actual, expected):
    """Returns the dtypes that `actual` may have, given the value `expected`.

    Python numbers and lists carry no dtype, and arrays require theirs. NumPy computes in 64 bits
    though, so with x64 off a JAX result has int32 for integers that fit it, and has float64 only
    if its input was concrete. A result converted to NumPy may have either width. Compare 64-bit
    results inside the `enable_x64` block.
    """
    if not hasattr(expected, "dtype"):
        return [np.asarray(actual).dtype]
    narrow_dtype = jax.dtypes.canonicalize_dtype(expected.dtype)
    if isinstance(expected, jax.Array):
        return [expected.dtype]
    if expected.dtype.kind not in "iu" or not isinstance(actual, jax.Array):
        return [expected.dtype, narrow_dtype]
    return [narrow_dtype if (expected.astype(narrow_dtype) == expected).all() else expected.dtype]


def _is_negative_zero(x):
    components = np.stack([x.real, x.imag])
    return (components == 0) & np.signbit(components)


class TestCase(parameterized.TestCase):
    checks_eager = True
    # Compiling is most of the suite's time. Tests of structure, and of code that users never run on
    # a CPU, skip LLVM's optimiser. XLA's own passes still run, and Mosaic's PTX is the same.
    uses_llvm_optimizer = True
    is_sampled = False  # for sweeps: see conftest.py

    @classmethod
    def tearDownClass(cls):
        if not cls.uses_llvm_optimizer:
            jax.clear_caches()  # or a later test could reuse unoptimised code
        super().tearDownClass()

    def setUp(self):
        super().setUp()
        jax.config.update(
            "jax_disable_most_optimizations", not (self.uses_llvm_optimizer or ON_GPU)
        )
        self.rng = np.random.default_rng(0)

    def assert_arrays_equal(self, actual, expected, rtol=0.0, dtype=None):
        """Compares shape, dtype and values of arrays, or of tuples of them.

        NaN equals NaN. Unless `rtol` is given, zeros must have the same sign. The expected dtype
        is `dtype`, or else follows from `expected`: see `_get_allowed_dtypes`.
        """
        if isinstance(expected, tuple):
            for pair in zip(actual, expected, strict=True):
                self.assert_arrays_equal(*pair, rtol, dtype)
            return
        allowed_dtypes = _get_allowed_dtypes(actual, expected) if dtype is None else [dtype]
        actual, expected = np.asarray(actual), np.asarray(expected)
        self.assertEqual(actual.shape, expected.shape)
        self.assertIn(actual.dtype, allowed_dtypes)
        actual, expected = (
            x.astype(np.float64) if x.dtype.kind == "V" else x for x in (actual, expected)
        )
        if rtol:
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * 1e-3)
            return
        np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(
            _is_negative_zero(actual), _is_negative_zero(expected), "zeros differ in sign"
        )

    def assert_eager_and_jit_equal(self, function, *arrays, expected, rtol=0.0, dtype=None):
        """Checks `function` eagerly and under `jit`, and returns its result."""
        if self.checks_eager:
            self.assert_arrays_equal(function(*arrays), expected, rtol, dtype)
        result = jax.jit(function)(*arrays)
        self.assert_arrays_equal(result, expected, rtol, dtype)
        return result

    def assert_succeeds(self, process):
        self.assertEqual(process.returncode, 0, process.stdout + process.stderr)


class KernelRunTestCase(TestCase):
    """On the simulated backend, a test fails unless a kernel ran or it clears `expects_kernel`."""

    simulation = None
    expects_kernel = True

    def setUp(self):
        super().setUp()
        if self.simulation:
            self.simulation.launches.clear()

    def tearDown(self):
        if self.simulation and self.expects_kernel:
            self.assertNotEmpty(self.simulation.launches, "no kernel ran")
        super().tearDown()


@contextlib.contextmanager
def use_accelerator_algorithms():
    """Runs, on the CPU, the XLA compositions that are selected for GPUs and TPUs."""
    jax.clear_caches()
    with mock.patch.object(Target, "is_single_cpu", False):
        try:
            yield
        finally:
            jax.clear_caches()


def _require_kernel(name):
    target = Target("cuda", GpuSpec.from_device(jax.devices()[0])) if ON_GPU else Target("cpu")
    skip_if(get_unavailable_reason(name, target))
    return contextlib.nullcontext()


def _simulate_mosaic():
    skip_if(get_compile_skip_reason("mosaic"))
    return mosaic_simulation.simulate_kernels()


_XLA = {"Xla": ("xla", contextlib.nullcontext)}
if ON_GPU:
    BACKENDS = _XLA | {
        n.title(): (n, functools.partial(_require_kernel, n)) for n in ("triton", "mosaic")
    }
else:
    BACKENDS = _XLA | {
        "XlaForAccelerators": ("xla", use_accelerator_algorithms),
        "TritonInterpreted": (
            "triton-interpret",
            functools.partial(_require_kernel, "triton-interpret"),
        ),
        "MosaicSimulated": ("mosaic", _simulate_mosaic),
    }


def parameterize_backends(test_class, name_prefix="", eager_name_prefix="Xla"):
    """Replaces `test_class` with one subclass per backend whose name starts with `name_prefix`.

    The tests pass `self.implementation_kwargs` to the ops. A kernel requested by keyword runs or
    raises, so a passing test has run it. To avoid compiling twice, `assert_eager_and_jit_equal`
    makes its eager call only on backends whose name starts with `eager_name_prefix`.
    """
    for label, (implementation, context) in BACKENDS.items():

        def set_up_class(cls, context=context):
            cls.simulation = cls.enterClassContext(context())  # None unless kernels are simulated

        if label.startswith(name_prefix):
            members = {
                "implementation_kwargs": {"implementation": implementation},
                "checks_eager": label.startswith(eager_name_prefix),
                "uses_llvm_optimizer": label == "Xla",
                "is_sampled": label != "Xla",
                "setUpClass": classmethod(set_up_class),
                "__module__": test_class.__module__,
            }
            name = test_class.__name__ + label
            setattr(sys.modules[test_class.__module__], name, type(name, (test_class,), members))


parameterize_xla_backends = functools.partial(parameterize_backends, name_prefix="Xla")
parameterize_xla_and_mosaic = functools.partial(
    parameterize_backends, name_prefix=("Xla", "Mosaic")
)
