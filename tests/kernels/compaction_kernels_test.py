"""The compaction kernels: agreement with XLA on each code path, and the compiled program."""

import functools
import re
from unittest import mock

import jax
import kernel_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler, mosaic_simulation
from jax import ShapeDtypeStruct

import jaxops
from jaxops._algorithms.compaction.operation import compact_rows
from jaxops._algorithms.compaction.predicates import Predicate
from jaxops._core import dispatch
from pallas_kernels.compaction import MosaicConfig, MosaicKernel, tile
from pallas_kernels.mosaic import block, warp

TWO_PASSES = ["count_flags", "write_flagged"]
# One block per SM gives each warp several tiles, and any size uses the cache of values.
LARGE_INPUT_KERNEL = MosaicKernel(MosaicConfig(blocks_per_sm=1, min_cached_bytes=0))


def compile_runs(capability):
    x = ShapeDtypeStruct((2**26 + 3,), np.int32)
    return gpu_compiler.compile(jaxops.run_length_encode, x, capability=capability)


class CompactionTest(kernel_support.MosaicTestCase):
    is_sampled = True

    def create_runs(self, *shape):
        """The share of flagged elements varies from none to all, every 1,500 elements."""
        size = np.prod(shape)
        density = self.rng.choice([0, 0.001, 0.3, 0.45, 1], size // 1500 + 1).repeat(1500)
        return np.cumsum(self.rng.random(size) < density[:size], dtype=np.int32).reshape(shape)

    @parameterized.product(size=[None, 9000], is_masked=[False, True])
    def test_long_rows_with_cached_values(self, size, is_masked):
        x, mask = self.create_runs(2, 40 * 1024 + 7 * is_masked), None
        if is_masked:
            mask = self.create_runs(*x.shape) % 5 > 0
            mask[:, -1], mask[:, 1023::2048] = [False, True], False

        def encode(x, mask, fill_value, **keywords):
            return jaxops.run_length_encode(
                x, size=size, where=mask, fill_value=fill_value, **keywords
            )

        self.assert_equals_xla(
            lambda *arrays, **keywords: jax.vmap(functools.partial(encode, **keywords))(*arrays),
            (x, mask, np.int32([-5, -6])),
            TWO_PASSES,
            LARGE_INPUT_KERNEL,
        )

    @support.parameterize_dtypes([np.dtype(bool), *support.INTEGER_DTYPES, *support.FLOAT_DTYPES])
    def test_each_dtype(self, dtype):
        """Each run has one bit set, or all of them, so floats include NaN, -0.0 and subnormals."""
        bits = np.uint64([0, 2**64 - 1, *(1 << i for i in range(8 * dtype.itemsize))])
        x = self.rng.choice(bits, (9, 50)).repeat(2, axis=1).astype(f"u{dtype.itemsize}")
        x = x > 4 if dtype.kind == "b" else x.view(dtype)
        with support.enable_x64_for(dtype):
            self.assert_equals_xla(jaxops.run_length_encode, (x,), ["compact_rows"])

    @parameterized.parameters(((4000,), TWO_PASSES), ((3, 1100), ["compact_rows"]))
    def test_separate_values_and_a_predicate_without_predecessor(self, shape, kernel_names):
        def select(keys, mask, values, implementation):
            request = dispatch.create_request("select", implementation)
            outputs = compact_rows(
                request, Predicate.IS_NONZERO, 700, keys, mask, np.array(3), values
            )
            return outputs._replace(counts=None)

        keys = self.rng.choice(np.float16([0, -0.0, 1e-7, np.nan]), shape)
        values = self.rng.integers(-128, 128, shape, np.int8)
        self.assert_equals_xla(select, (keys, values % 3 > 0, values), kernel_names)

    @parameterized.parameters(*jaxops.Runs._fields)
    def test_only_the_used_output_is_written(self, field):
        encode = lambda x, **keywords: getattr(jaxops.run_length_encode(x, **keywords), field)
        self.assert_equals_xla(encode, (self.create_runs(4096),), TWO_PASSES, output_count=1)

    @parameterized.parameters((block, "sync_block"), (warp, "sync_warp"))
    def test_barrier_is_required(self, module, name):
        self.assert_barrier_is_required(
            module, name, jaxops.run_length_encode, self.create_runs(4096)
        )

    def test_tail_mask_is_required(self):
        x = np.full(100, np.nan, np.float32)
        count = lambda x, **keywords: jaxops.run_length_encode(x, **keywords).num_runs
        with mock.patch.object(tile.Tile, "_get_tail_mask", lambda _: jax.numpy.int32(-1)):
            self.assertRaises(AssertionError, self.assert_equals_xla, count, (x,), ["compact_rows"])


class CompiledProgramTest(kernel_support.CompilerTestCase):
    is_sampled = True

    @parameterized.parameters("9.0", "8.0")
    def test_runs_are_two_launches_without_sort_scatter_or_spills(self, capability):
        program = gpu_compiler.call_for_capability(capability, compile_runs)
        self.assert_only_kernels(program, TWO_PASSES)

    @parameterized.parameters(
        ((2**20, 8), np.int32, []),
        ((2**20,), np.complex64, []),
        ((2**12, 2**12), np.int32, ["compact_rows"]),
    )
    def test_auto_selects_by_shape_and_dtype(self, shape, dtype, kernel_names):
        lowered = gpu_compiler.lower(jaxops.run_length_encode, ShapeDtypeStruct(shape, dtype))
        self.assertEqual(
            re.findall("compact_rows|count_flags", lowered.as_text())[:1], kernel_names
        )

    @parameterized.parameters(((2**24,),), ((2**14, 33),))
    def test_auto_does_less_than_xla(self, shape):
        encode = lambda x, **keywords: jaxops.run_length_encode(x, **keywords)[:2]
        self.assert_auto_does_less_than_xla(encode, ShapeDtypeStruct(shape, np.int32))

    def test_unsupported_dtype_is_refused_by_keyword(self):
        encode = functools.partial(jaxops.run_length_encode, implementation="mosaic")
        with self.assertRaisesRegex(ValueError, "does not read complex64"):
            gpu_compiler.lower(encode, ShapeDtypeStruct((9,), np.complex64))

    def test_offsets_past_4_gib(self):
        shape = (2**22 + 1, 1027)
        encode = lambda x: jaxops.run_length_encode(x, size=3, implementation="mosaic").counts
        with mosaic_simulation.simulate_kernels() as simulation:
            jax.jit(encode).lower(ShapeDtypeStruct(shape, np.uint8))
        x = np.zeros(shape, np.uint8)  # its pages are never touched, so it takes no memory
        x[-1, 1000:1025] = 3
        (kernel,) = simulation.kernels
        (counts,) = kernel.run([x, np.zeros(1, np.uint8)], block_indices=[kernel.block_count - 1])
        self.assertEqual(counts[-3:].tolist(), [1000, 25, 2])


if __name__ == "__main__":
    absltest.main()
