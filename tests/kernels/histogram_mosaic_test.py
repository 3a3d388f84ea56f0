"""Each path of the Mosaic histogram kernel against NumPy: simulated, or run on the GPU."""

import dataclasses
import functools
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import mosaic_simulation

from jaxops._algorithms.histogram import xla
from jaxops._core.operation import Target
from pallas_kernels.gpu_spec import H100, GpuSpec
from pallas_kernels.histogram import MosaicKernel, mosaic_plan
from pallas_kernels.histogram.config import MosaicConfig
from pallas_kernels.histogram.problem import HistogramProblem, InputColumn, TileMapper

# Small blocks on a small GPU, so that small input reaches every path.
CONFIG = MosaicConfig(threads_per_sm=256, min_elements_per_entry=1)
SMALL_GPU = H100._replace(sm_count=3, max_shared_memory_bytes=96 << 10)


def create_problem(ids, weights=None, table=None, *, bin_count, axes, reduction="sum"):
    """An element's bin is its id, or `table[id % table_size]`."""

    def bind_tables(views):
        def map_tiles(tiles, use_fast_path):
            bin_index = tiles[0].astype(np.int32)
            if views:
                bin_index = views[0].take(bin_index & table.shape[-1] - 1)
            is_kept = (bin_index >= 0) & (bin_index < bin_count)
            bin_index = jnp.where(is_kept, bin_index, np.int32(bin_count))
            return bin_index, None if weights is None else tiles[1]

        return TileMapper(True, map_tiles)

    return HistogramProblem(
        shape=ids.shape,
        reduction_axes=axes,
        columns=tuple(InputColumn(x[..., None]) for x in (ids, weights) if x is not None),
        tables=() if table is None else (table,),
        bind_tables=bind_tables,
        expects_fast_path=True,
        bin_count=bin_count,
        is_weighted=weights is not None,
        dtype=np.dtype(np.int32) if weights is None else weights.dtype,
        reduction=reduction,
    )


def compute_expected(ids, weights=None, table=None, *, bin_count, axes, reduction="sum"):
    """Returns `[row_count, bin_count]`."""
    if table is not None:
        indices = ids.astype(np.int32)[..., None] % table.shape[-1]
        ids = np.take_along_axis(table, indices, -1)[..., 0]
    weights = np.ones((), np.int32) if weights is None else weights
    row_shape = [1 if axis in axes else size for axis, size in enumerate(ids.shape)]
    rows = np.arange(math.prod(row_shape)).reshape(row_shape)
    identity = 0 if reduction == "sum" else np.iinfo(weights.dtype).max
    expected = np.full((rows.size, bin_count), identity, weights.dtype)
    rows, ids, weights = np.broadcast_arrays(rows, ids, weights)
    is_kept = (ids >= 0) & (ids < bin_count)
    combine = np.add if reduction == "sum" else np.minimum
    combine.at(expected, (rows[is_kept], ids[is_kept]), weights[is_kept])
    return expected


class KernelTestCase(support.TestCase):
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        self.enterContext(jax.enable_x64(True))
        self.gpu = SMALL_GPU
        if support.ON_GPU:
            capability = GpuSpec.from_device(jax.devices()[0]).compute_capability
            self.gpu = SMALL_GPU._replace(compute_capability=capability)
        else:
            support.skip_if(support.get_compile_skip_reason("mosaic"))
            self.enterContext(mosaic_simulation.simulate_kernels())

    def generate_ids(self, shape, bin_count, dtype=np.int32):
        """Half are skewed towards 0 and half are uniform. A few are out of range on each side."""
        skewed = (bin_count + 3) ** self.rng.random(shape) - 2
        uniform = self.rng.integers(0, bin_count, shape)
        return np.where(self.rng.random(shape) < 0.5, np.floor(skewed).astype(int), uniform).astype(
            dtype
        )

    def generate_weights(self, shape, dtype):
        """Integer values, so that float sums are exact in any order."""
        return self.rng.integers(-(2**20), 2**20, shape).astype(dtype)

    def check_kernel(self, *arrays, config=CONFIG, **options):
        """Compares the kernel with NumPy, and returns its launch plan."""
        plans, create_plan = [], mosaic_plan.create_launch_plan

        def record_plan(*arguments):
            plans.append(create_plan(*arguments))
            return plans[-1]

        def run_kernel(*arrays):
            return MosaicKernel(config).run(create_problem(*arrays, **options), self.gpu)

        with mock.patch.object(mosaic_plan, "create_launch_plan", record_plan):
            actual = jax.jit(run_kernel)(*arrays)
        self.assert_arrays_equal(actual, compute_expected(*arrays, **options))
        return plans[0]


class AxisLayoutTest(KernelTestCase):
    # shape, reduction axes, the expected layout, and the expected rows per block
    LAYOUTS = (
        ("one_ragged_row", (20_011,), (0,), (1, 1, 1, 20_011), 1),
        ("row_shorter_than_a_vector", (3,), (0,), (1, 1, 1, 3), 1),
        ("long_ragged_rows", (2, 40_001), (1,), (1, 1, 2, 40_001), 1),
        ("aligned_short_rows", (100, 128), (1,), (1, 1, 100, 128), 28),
        ("ragged_short_rows", (101, 37), (1,), (1, 1, 101, 37), 26),
        ("rows_of_one_element", (500, 1), (1,), (1, 1, 500, 1), 128),
        ("three_channels", (5001, 3), (0,), (1, 5001, 3, 1), 3),
        ("aligned_channel_groups", (90, 200), (0,), (1, 90, 200, 1), 56),
        ("ragged_channel_groups", (90, 131), (0,), (1, 90, 131, 1), 44),
        ("batches_of_channels", (5, 301, 3), (1,), (5, 301, 3, 1), 3),
        ("channels_of_images", (7, 5, 10, 30), (0, 2, 3), (1, 7, 5, 300), 1),
        ("channels_of_small_images", (2, 40, 50, 7), (1, 3), (2, 40, 50, 7), 14),
        ("five_alternating_axes", (2, 3, 4, 5, 6), (0, 2, 4), (1, 1, 15, 48), 4),
    )  # fmt: skip

    @parameterized.named_parameters(*LAYOUTS)
    def test_counts(self, shape, axes, expected_layout, expected_group_size):
        plan = self.check_kernel(self.generate_ids(shape, 19), bin_count=19, axes=axes)
        self.assertEqual((plan.layout, plan.group_size), (expected_layout, expected_group_size))

    @parameterized.parameters(
        ((101, 37), (1,), (101, 37)),
        ((100, 128), (1,), (100, 1)),
        ((5001, 3), (0,), (5001, 1)),
        ((90, 200), (0,), (1, 200)),
        ((2, 40, 50, 7), (1, 3), (2, 40, 1, 7)),
    )
    def test_broadcast_weights(self, shape, axes, weight_shape):
        ids, weights = self.generate_ids(shape, 19), self.generate_weights(weight_shape, np.float64)
        self.assertGreater(self.check_kernel(ids, weights, bin_count=19, axes=axes).group_size, 1)

    @parameterized.parameters((3, 901), (64, 1))
    def test_a_table_per_channel(self, channel_count, expected_segment_count):
        """With many channels, strided reads would cost more than a transposed copy."""
        ids = self.generate_ids((901, channel_count), 16)
        table = self.rng.integers(0, 9, (1, channel_count, 16), np.int32)
        plan = self.check_kernel(ids, None, table, bin_count=8, axes=(0,))
        self.assertEqual((plan.group_size, plan.layout.segment_count), (1, expected_segment_count))


class BinStorageTest(KernelTestCase):
    @parameterized.product(
        (
            dict(weight_dtype=None, reduction="sum"),
            dict(weight_dtype="float64", reduction="sum"),
            dict(weight_dtype="int64", reduction="sum"),
            dict(weight_dtype="int32", reduction="min"),
            dict(weight_dtype="int64", reduction="min"),
        ),
        storage=["replicas", "one_slice", "slices", "global"],
    )
    def test_storage(self, weight_dtype, reduction, storage):
        bin_count = dict(replicas=50, one_slice=3001, slices=25_001, **{"global": 300_007})[storage]
        config = dataclasses.replace(CONFIG, max_weighted_slice_count=8, replica_count=4)
        ids = self.generate_ids((1 + (storage == "global"), 30_011), bin_count)
        weights = weight_dtype and self.generate_weights(ids.shape, weight_dtype)
        plan = self.check_kernel(
            ids, weights, config=config, bin_count=bin_count, axes=(1,), reduction=reduction
        )
        self.assertEqual(plan.slice_count > 1, storage == "slices")
        self.assertEqual(plan.has_global_accumulators, storage == "global")
        has_hot_bins = storage == "global" or (weights is not None and storage != "replicas")
        self.assertEqual(plan.hot_bins is not None, has_hot_bins)

    def test_hot_bins_keep_nan_and_infinity_in_their_own_bins(self):
        ids = self.generate_ids(30_011, 3001)
        weights = np.select([ids == 0, ids == 1, ids < 0], [np.nan, np.inf, np.nan], 1.0)
        self.assertIsNotNone(self.check_kernel(ids, weights, bin_count=3001, axes=(0,)).hot_bins)

    @parameterized.parameters("uint8", "int8", "int16", "float16", "bfloat16")
    def test_bin_lookup_for_narrow_input(self, dtype):
        self.gpu = self.gpu._replace(sm_count=1, max_shared_memory_bytes=160 << 10)
        size = 5003 if jnp.dtype(dtype).itemsize == 1 else 131_101
        ids = self.rng.integers(-128, 128, size).astype(jnp.dtype(dtype))
        table = self.rng.integers(-1, 20, (1, 256), np.int32)
        plan = self.check_kernel(ids, None, table, bin_count=19, axes=(0,))
        self.assertIsNotNone(plan.scratch.bin_lookup)
        self.assertGreater(plan.replica_count, 1)

    def test_table_in_global_memory(self):
        ids, table = self.generate_ids(9001, 2**15), self.generate_ids((1, 2**15), 100)
        plan = self.check_kernel(ids, None, table, bin_count=100, axes=(0,))
        self.assertEmpty(plan.scratch.tables)

    @parameterized.parameters(
        dict(blocks_per_sm=2),
        dict(bytes_per_thread=16, min_vectors_per_thread=1),
        dict(threads_per_sm=1024),
    )
    def test_other_configs(self, **changes):
        config = dataclasses.replace(CONFIG, **changes)
        self.check_kernel(self.generate_ids(100_001, 8), config=config, bin_count=8, axes=(0,))


class BarrierTest(KernelTestCase):
    runs_on_gpu = False

    @parameterized.parameters(range(5))
    def test_each_barrier_is_needed(self, removed_index):
        from pallas_kernels.mosaic import block

        sync_block, indices = block.sync_block, itertools.count()
        ids, weights = self.generate_ids(9001, 3001), self.generate_weights(9001, np.int64)
        self.gpu = self.gpu._replace(sm_count=1)
        with (
            mock.patch.object(
                block, "sync_block", lambda: next(indices) == removed_index or sync_block()
            ),
            self.assertRaisesRegex(Exception, "without a block barrier"),
        ):
            self.check_kernel(ids, weights, bin_count=3001, axes=(0,))


class LargeOffsetTest(support.TestCase):
    runs_on_gpu = False
    uses_llvm_optimizer = False

    @parameterized.parameters(((1, 2**32 + 2**20 + 5),), ((2**22 + 1, 1027),))
    def test_offsets_above_4_gib(self, shape):
        """On a GPU with so many SMs that one block's chunk is small enough to simulate."""
        support.skip_if(support.get_compile_skip_reason("mosaic"))
        gpu = H100._replace(sm_count=2**15)
        create = functools.partial(create_problem, bin_count=4, axes=(1,))
        with jax.enable_x64(True), mosaic_simulation.simulate_kernels() as simulation:
            jax.eval_shape(
                lambda x: MosaicKernel().run(create(x), gpu), jax.ShapeDtypeStruct(shape, np.uint8)
            )
        ids = np.zeros(shape, np.uint8)  # its pages are never touched, so it takes no memory
        ids[-1, -1000:-100] = 3
        plan = mosaic_plan.create_launch_plan(create(ids), gpu, MosaicConfig())
        tile_size = plan.thread_count * plan.vector_size * plan.vectors_per_thread
        chunk_index = (shape[1] - 1000) // tile_size % plan.chunk_count
        block_index = (chunk_index + 1) * plan.group_count - 1
        (partials,) = simulation.kernels[0].run([ids], block_indices=[block_index])
        self.assertEqual(partials.reshape(plan.chunk_count, -1)[chunk_index, -1], 900)


class AcceleratorXlaTest(support.TestCase):
    @parameterized.parameters("int32", "int64")
    def test_minimum_per_bin(self, dtype):
        ids, keys = self.rng.integers(-1, 12, (2, 999)), self.rng.integers(-99, 99, (2, 999), dtype)
        options = dict(bin_count=13, axes=(1,), reduction="min")
        with jax.enable_x64(True):
            actual = jax.jit(
                lambda *x: xla.compute_histogram(create_problem(*x, **options), Target("cpu"))
            )(ids, keys)
            self.assert_arrays_equal(actual, compute_expected(ids, keys, **options))


if __name__ == "__main__":
    absltest.main()
