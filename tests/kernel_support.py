"""Base classes for the tests of one kernel family."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import support
from harness import gpu_compiler, mosaic_simulation


class MosaicTestCase(support.TestCase):
    """Runs kernels on the GPU if there is one, or else in the simulator."""

    uses_llvm_optimizer = False

    def assert_equals_xla(
        self, function, arrays, kernel_names, implementation="mosaic", output_count=None
    ):
        """Compares bit for bit. The simulator also checks which kernels ran and what they write."""
        support.skip_if(not support.ON_GPU and support.get_compile_skip_reason("mosaic"))

        def run(implementation):
            jitted = jax.jit(functools.partial(function, implementation=implementation))
            return jax.tree.leaves(jax.device_get(jitted(*arrays)))

        context = contextlib.nullcontext if support.ON_GPU else mosaic_simulation.simulate_kernels
        with context() as simulation:
            outputs = zip(run(implementation), run("xla"), strict=True)
        for actual, expected in outputs:
            self.assertEqual((actual.shape, actual.dtype), (expected.shape, expected.dtype))
            np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (actual, expected)))
        if simulation:
            self.assertEqual(simulation.launches, kernel_names)
        if simulation and output_count:
            self.assertLen(simulation.kernels[-1].output_types, output_count)

    def assert_barrier_is_required(self, module, name, function, *arrays):
        support.skip_if(support.ON_GPU and "only the simulator detects races")
        support.skip_if(support.get_compile_skip_reason("mosaic"))
        with (
            mock.patch.object(module, name, lambda: None),
            self.assertRaisesRegex(Exception, f"without a {name.removeprefix('sync_')} barrier"),
        ):
            self.assert_equals_xla(function, arrays, [])


class CompilerTestCase(support.TestCase):
    """Inspects programs that are compiled for a GPU, without running them."""

    runs_on_gpu = False
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        support.skip_if(gpu_compiler.get_skip_reason())

    def assert_auto_does_less_than_xla(self, function, *arrays):
        """`auto` makes fewer launches, and keeps no more bytes of intermediate results."""
        auto, xla = (
            gpu_compiler.compile(functools.partial(function, implementation=name), *arrays)
            for name in ("auto", "xla")
        )
        self.assertNotEmpty(auto.kernels)
        self.assertLess(auto.launch_count, xla.launch_count)
        # An HLO sort rewrites its keys in an output buffer, which is not counted as a temporary.
        sorted_bytes = arrays[0].size * arrays[0].dtype.itemsize if " sort(" in xla.hlo else 0
        self.assertLessEqual(auto.temporary_bytes, xla.temporary_bytes + sorted_bytes)

    def assert_only_kernels(self, program, kernel_names):
        """The program launches these kernels and nothing else, and they do not spill."""
        self.assertEqual([kernel.name for kernel in program.kernels], kernel_names)
        self.assertEqual(program.launch_count, len(kernel_names))
        self.assertNotRegex(program.hlo, r" (sort|scatter)\(|RadixSort")
        for kernel in program.kernels:
            self.assertEqual(gpu_compiler.assemble(kernel.ptx).spill_bytes, 0)
