"""The per-thread Mosaic primitives and `launch_kernel`, in the simulator or on a GPU."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import kernel_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler, mosaic_simulation
from jax import ShapeDtypeStruct

import jaxops
from pallas_kernels.gpu_spec import H100, GpuSpec
from pallas_kernels.histogram import MosaicKernel
from pallas_kernels.mosaic import block, launch, memory, thread, warp
from pallas_kernels.mosaic import support as mosaic_support

BLOCK_COUNT, THREAD_COUNT = 2, 128
SIZE = BLOCK_COUNT * THREAD_COUNT
LANES = np.arange(SIZE, dtype=np.int32) % 32
UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def get_grid_index():
    return thread.get_block_index() * THREAD_COUNT + thread.get_thread_index()


def launch_test_kernel(body, inputs, outputs, scratch=None, gpu=None):
    return launch.launch_kernel(
        body,
        name="test",
        inputs=inputs,
        outputs=outputs,
        scratch=scratch,
        block_count=BLOCK_COUNT,
        thread_count=THREAD_COUNT,
        gpu=gpu or GpuSpec.from_device(jax.devices()[0]) or H100,
    )


def copy_elements(input_ref, output_ref, _):
    memory.store(output_ref, get_grid_index(), memory.load(input_ref, get_grid_index()))


def compile_copy(capability):
    x = ShapeDtypeStruct((SIZE,), np.int32)
    gpu = GpuSpec.from_device(gpu_compiler.get_devices(capability)[0])
    copy = functools.partial(launch_test_kernel, copy_elements, outputs=x, gpu=gpu)
    return gpu_compiler.compile(copy, x, capability=capability)


class KernelTestCase(support.TestCase):
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        support.skip_if(not support.ON_GPU and gpu_compiler.get_skip_reason())
        self.enterContext(jax.enable_x64(True))

    def run_kernel(self, body, inputs, outputs, scratch=None):
        def run(inputs):
            initialised = jax.tree.map(
                lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, outputs
            )
            return launch_test_kernel(body, inputs, initialised, scratch)

        with contextlib.nullcontext() if support.ON_GPU else mosaic_simulation.simulate_kernels():
            return jax.device_get(jax.jit(run)(inputs))

    def assert_per_thread(self, function, inputs, expected, scratch=None):
        """Checks a pytree of results of `function(this thread's inputs, scratch_refs)`."""

        def body(input_refs, output_refs, scratch_refs):
            index = get_grid_index()
            values = jax.tree.map(lambda ref: memory.load(ref, index), input_refs)
            results = function(values, scratch_refs)
            jax.tree.map(lambda ref, x: memory.store(ref, index, x), output_refs, results)

        outputs = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), expected)
        actual = self.run_kernel(body, inputs, outputs, scratch)
        jax.tree.map(self.assert_arrays_equal, actual, expected)

    def create_values(self, dtype, size=SIZE):
        """Returns values whose sums are exact in any order. Integers use every bit."""
        dtype = np.dtype(dtype)
        if dtype.kind in "iu":
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype)
        values = self.rng.integers(-99, 99, size)
        return values > 0 if dtype.kind == "b" else values.astype(dtype)


class MemoryTest(KernelTestCase):
    def test_masked_vector_loads_and_stores_of_each_dtype(self):
        dtypes = [np.dtype(bool), *support.INTEGER_DTYPES[:4], *support.FLOAT_DTYPES]
        inputs = [self.create_values(dtype, SIZE * 16 // dtype.itemsize) for dtype in dtypes]

        def body(input_refs, output_refs, _):
            index = get_grid_index()
            for input_ref, output_ref in zip(input_refs, output_refs, strict=True):
                vector_size = 16 // input_ref.dtype.itemsize
                start = index * vector_size
                values = memory.load_vector(input_ref, start, vector_size, index >= 2)
                for i, value in enumerate(reversed(values)):
                    memory.store(output_ref, start + i, value, index >= 1)

        outputs = self.run_kernel(body, inputs, list(map(np.ones_like, inputs)))
        for x, actual in zip(inputs, outputs, strict=True):
            expected = x.reshape(SIZE, -1)[:, ::-1].copy()
            expected[0], expected[1] = 1, 0
            self.assert_arrays_equal(actual, expected.ravel())

    def test_masked_accesses_may_be_out_of_bounds(self):
        def copy_prefix(get_mask, input_ref, output_ref, _):
            index = get_grid_index()
            value = memory.load(input_ref, index, get_mask(index))
            memory.store(output_ref, index, value, get_mask(index))

        x = self.create_values(np.int32, 200)
        arguments = x, ShapeDtypeStruct(x.shape, x.dtype)
        actual = self.run_kernel(functools.partial(copy_prefix, lambda i: i < 200), *arguments)
        self.assert_arrays_equal(actual, x)
        if not support.ON_GPU:
            with self.assertRaisesRegex(Exception, "out of bounds"):
                self.run_kernel(functools.partial(copy_prefix, lambda _: None), *arguments)

    @parameterized.parameters("int32", "uint32", "int64", "uint64")
    def test_masked_atomics_in_shared_and_global_memory(self, dtype):
        x = self.create_values(dtype)

        def body(input_ref, output_refs, scratch_refs):
            index, is_first = get_grid_index(), thread.get_thread_index() == 0
            for name in UFUNCS:
                memory.store(scratch_refs[name], 0, identities[name], is_first)
                block.sync_block()
                value = memory.load(input_ref, index)
                memory.update_atomically(name, scratch_refs[name], 0, value, index >= 9)
                block.sync_block()
                value = memory.load(scratch_refs[name], 0)
                memory.update_atomically(name, output_refs[name], 0, value, is_first)

        identities = {"add": 0, "min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min}
        outputs = {name: np.array([value], dtype) for name, value in identities.items()}
        actual = self.run_kernel(
            body, x, outputs, dict.fromkeys(UFUNCS, ShapeDtypeStruct((1,), dtype))
        )
        for name, ufunc in UFUNCS.items():
            self.assertEqual(actual[name][0], ufunc.reduce(x[9:], dtype=dtype), name)


class ThreadTest(KernelTestCase):
    def test_bit_counts(self):
        words = self.create_values(np.uint32) >> LANES.astype(np.uint32)
        words[:3] = 0, 2**31, 2**32 - 1
        expected = [
            [x.bit_count() for x in words.tolist()],
            [x.bit_length() - 1 for x in words.tolist()],
            [(x & -x).bit_length() - 1 if x else 32 for x in words.tolist()],
        ]
        functions = thread.count_bits, thread.find_highest_bit, thread.find_lowest_bit
        self.assert_per_thread(
            lambda x, _: [function(x) for function in functions], words, list(np.int32(expected))
        )

    def test_lanes_reconverge_after_a_divergent_loop(self):
        def sum_range(stop, _):
            total = thread.fold_range(2, stop, 3, lambda i, total: total ^ i * i, np.int32(0))
            return warp.shuffle_xor(total, 1)

        stops = self.rng.integers(-5, 50, SIZE, np.int32)
        totals = np.int32([np.bitwise_xor.reduce(np.arange(2, stop, 3) ** 2) for stop in stops])
        self.assert_per_thread(sum_range, stops, totals[np.arange(SIZE) ^ 1])


class WarpTest(KernelTestCase):
    def test_indices_ballot_and_match(self):
        def compute(x, _):
            indices = warp.get_lane_index(), warp.get_warp_index(), warp.get_lower_lanes_mask()
            return [*indices, warp.ballot(x > 2), warp.match_any(x)]

        x = self.rng.integers(0, 6, SIZE, np.int32)
        same_warp = x.reshape(-1, 32).repeat(32, axis=0)
        expected = [
            LANES,
            np.arange(SIZE) % THREAD_COUNT // 32,
            2 ** LANES.astype(np.int64) - 1,
            (same_warp > 2) @ 2 ** np.arange(32),
            (same_warp == x[:, None]) @ 2 ** np.arange(32),
        ]
        self.assert_per_thread(compute, x, [x.astype(np.int32) for x in expected])

    def test_shuffles_of_each_width(self):
        def shuffle_each(values, _):
            source = warp.get_lane_index() * 7
            return [
                [
                    warp.shuffle(x, source),
                    warp.shuffle_up(x, 3),
                    warp.shuffle_xor(x, 9),
                ]
                for x in values
            ]

        inputs = list(map(self.create_values, (bool, "i1", jnp.bfloat16, "f4", "u8", "f8")))
        offsets = LANES * 7 % 32 - LANES, -3 * (LANES >= 3), (LANES ^ 9) - LANES
        expected = [[x[np.arange(SIZE) + offset] for offset in offsets] for x in inputs]
        self.assert_per_thread(shuffle_each, inputs, expected)

    @parameterized.parameters(*UFUNCS)
    def test_reduction_and_scan(self, name):
        inputs = list(map(self.create_values, ("i4", "u4", "i8", "f8")))
        scans = [UFUNCS[name].accumulate(x.reshape(-1, 32), 1, x.dtype) for x in inputs]
        self.assert_per_thread(
            lambda values, _: [
                (warp.scan_warp(name, x), warp.reduce_warp(name, x)) for x in values
            ],
            inputs,
            [(scan.ravel(), scan[:, -1].repeat(32)) for scan in scans],
        )

    def test_warp_barrier_orders_shared_memory(self):
        def exchange(x, buffer_smem):
            memory.store(buffer_smem, thread.get_thread_index(), x)
            warp.sync_warp()
            return memory.load(buffer_smem, thread.get_thread_index() ^ 31)

        x, scratch = self.create_values("i4"), ShapeDtypeStruct((THREAD_COUNT,), "i4")
        arguments = exchange, x, x[np.arange(SIZE) ^ 31], scratch
        self.assert_per_thread(*arguments)
        if not support.ON_GPU:
            with mock.patch.object(warp, "sync_warp"):
                self.assertRaisesRegex(
                    Exception, "warp barrier", self.assert_per_thread, *arguments
                )


class BlockTest(KernelTestCase):
    def check_reduction_and_scan(self, name, dtypes):
        def compute(values, scratch_refs):
            return [
                (*block.scan_block(name, x, scan_smem), block.reduce_block(name, x, reduce_smem))
                for x, (scan_smem, reduce_smem) in zip(values, scratch_refs, strict=True)
            ]

        inputs = list(map(self.create_values, dtypes))
        scans = [UFUNCS[name].accumulate(x.reshape(BLOCK_COUNT, -1), 1, x.dtype) for x in inputs]
        expected = [(x.ravel(), *[x[:, -1].repeat(THREAD_COUNT)] * 2) for x in scans]
        scratch = [[ShapeDtypeStruct((THREAD_COUNT // 32,), dtype)] * 2 for dtype in dtypes]
        self.assert_per_thread(compute, inputs, expected, scratch)

    @parameterized.parameters(*UFUNCS)
    def test_reduction_and_scan(self, name):
        self.check_reduction_and_scan(name, ["i4", "f8"])

    def test_missing_block_barrier_is_detected(self):
        support.skip_if(support.ON_GPU and "only the simulator detects races")
        with mock.patch.object(block, "sync_block"):
            self.assertRaisesRegex(
                Exception, "block barrier", self.check_reduction_and_scan, "add", ["i4"]
            )


class LaunchTest(kernel_support.CompilerTestCase):
    def test_supported_architectures(self):
        for capability in gpu_compiler.GPU_MODELS:
            gpu = GpuSpec.from_device(gpu_compiler.get_devices(capability)[0])
            with mock.patch.object(mosaic_support, "_process_capability", None):
                reason = MosaicKernel().get_unavailable_reason(gpu)
            if capability == "7.5":
                self.assertIn("8.0 or later, not 7.5", reason)
            else:
                self.assertIsNone(reason)

    @parameterized.parameters("8.6", "9.0", "12.1")
    def test_kernel_is_compiled_for_the_target_and_not_the_default_device(self, capability):
        ptx = gpu_compiler.call_for_capability(capability, compile_copy).ptx
        self.assertRegex(ptx, rf"\.target sm_{capability.replace('.', '')}a?\n")

    def test_second_architecture_in_a_process_falls_back_or_raises(self):
        count = functools.partial(jaxops.number_count, upper_range=4096)
        ids = ShapeDtypeStruct((2**20,), np.int32)
        self.assertLen(gpu_compiler.compile(count, ids).kernels, 1)
        self.assertEmpty(gpu_compiler.compile(count, ids, capability="12.0").kernels)
        with self.assertRaisesRegex(ValueError, "has used 9.0, not 12.0"):
            forced = functools.partial(count, implementation="mosaic")
            gpu_compiler.lower(forced, ids, capability="12.0")

    def test_program_lists_its_kernels_in_order_and_counts_launches(self):
        def convert_twice(x):
            for dtype in (np.int16, np.int8):
                x = launch_test_kernel(copy_elements, x, ShapeDtypeStruct(x.shape, dtype), gpu=H100)
            return x + 1

        for _ in range(2):  # the second time, Mosaic takes the kernels from its cache
            program = gpu_compiler.compile(convert_twice, ShapeDtypeStruct((2, SIZE // 2), "i4"))
            self.assertEqual(program.launch_count, 3)
            self.assertEqual([kernel.name for kernel in program.kernels], ["test", "test"])
            self.assertEqual(["st.global.b8" in x.ptx for x in program.kernels], [False, True])

    def test_importing_jaxops_does_not_import_pallas(self):
        program = """if True:
            import sys, jaxops, pallas_kernels.mosaic.support
            assert "jax.experimental.pallas" not in sys.modules
        """
        self.assert_succeeds(support.run_python("-c", program))


if __name__ == "__main__":
    absltest.main()
