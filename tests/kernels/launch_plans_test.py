"""Seeded property tests: no launch plan exceeds a limit of the hardware, or of its kernel."""

import math

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler

from pallas_kernels import compaction, counting_sort, histogram
from pallas_kernels.compaction.mosaic_plan import TILE_SIZE
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.histogram import mosaic_plan as histogram_plan
from pallas_kernels.histogram.problem import InputColumn

EXAMPLE_COUNT = 1500
MAX_ELEMENT_COUNT = 2**37  # more than any GPU's memory holds
# Mosaic aligns each array, and adds static shared memory of its own.
SCRATCH_ALIGNMENT, STATIC_BYTES = 1024, 1
GPUS = {
    capability: GpuSpec(
        tuple(map(int, capability.split("."))), x.sm_count, x.shared_memory_kib_per_block << 10
    )
    for capability, x in gpu_compiler.GPU_MODELS.items()
    if capability != "7.5"
}
parameterize_gpus = parameterized.parameters(*GPUS)
get_type = jax.ShapeDtypeStruct


class LaunchPlanTest(support.TestCase):
    runs_on_gpu = False

    def draw_size(self, maximum):
        """Log-uniform. Half are next to a power of two, where plans change."""
        exponent = self.rng.uniform(0, math.log2(maximum))
        if self.rng.random() < 0.5:
            return int(2**exponent)
        return min(max(2 ** round(exponent) + int(self.rng.integers(-1, 2)), 1), maximum)

    def draw_shape(self, rank):
        shape = []
        for _ in range(rank):
            shape.append(self.draw_size(MAX_ELEMENT_COUNT // math.prod(shape)))
        return tuple(map(int, self.rng.permutation(shape)))

    def assert_launchable(self, gpu, plan, block_count, thread_count, scratch):
        sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(scratch)]
        shared_bytes = sum(math.ceil(x / SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT for x in sizes)
        self.assertLessEqual(shared_bytes + STATIC_BYTES, gpu.max_shared_memory_bytes, plan)
        self.assertNotIn(0, sizes, plan)
        self.assertBetween(block_count, 1, 2**31 - 1, plan)
        self.assertIn(thread_count, range(128, 1025, 128), plan)

    def create_histogram_problem(self, shape, axes, bin_count, dtypes, table_shapes, is_weighted):
        return histogram.HistogramProblem(
            shape,
            axes,
            columns=tuple(InputColumn(get_type((*shape, 1), dtype)) for dtype in dtypes),
            tables=tuple(get_type(x, np.int32) for x in table_shapes),
            bind_tables=None,
            expects_fast_path=True,
            bin_count=bin_count,
            is_weighted=is_weighted,
            dtype=np.dtype(np.float64 if is_weighted else np.int64),
        )

    @parameterize_gpus
    def test_histogram(self, capability):
        gpu, kernel, rng, plan_count = GPUS[capability], histogram.MosaicKernel(), self.rng, 0
        for _ in range(EXAMPLE_COUNT):
            shape = self.draw_shape(rank := rng.integers(1, 5))
            axes = tuple(axis for axis in range(rank) if rng.random() < 0.6)
            has_row_tables = rng.random() < 0.2
            table_shape = [
                n if has_row_tables and i not in axes else 1 for i, n in enumerate(shape)
            ]
            problem = self.create_histogram_problem(
                shape,
                axes,
                self.draw_size(rng.choice([2**8, 2**18, 2**27])),
                rng.choice(["u1", "i2", "f4", "i8"], rng.choice([1, 1, 2, 9])),
                [(*table_shape, self.draw_size(2**17)) for _ in range(rng.choice([0, 1, 1, 9]))],
                rng.random() < 0.5,
            )
            if (
                problem.row_count * problem.bin_count > MAX_ELEMENT_COUNT
                or kernel.get_unsupported_reason(problem, gpu)
                or histogram_plan.needs_transpose(problem, gpu, kernel.config)
            ):
                continue
            plan = histogram_plan.create_launch_plan(problem, gpu, kernel.config)
            self.assert_launchable(gpu, plan, plan.block_count, plan.thread_count, plan.scratch)
            self.assertTrue(plan.slice_count == 1 or plan.group_size == 1, plan)
            self.assertLess(problem.row_length / plan.chunk_count, 2**31, "int32 counts overflow")
            plan_count += 1
        self.assertGreater(plan_count, EXAMPLE_COUNT // 3)

    @parameterize_gpus
    def test_counting_sort(self, capability):
        gpu, kernel = GPUS[capability], counting_sort.MosaicKernel()
        examples = [(self.draw_shape(2), self.draw_size(2**14)) for _ in range(EXAMPLE_COUNT)]
        examples += [((1, 2**24), group_count) for group_count in range(1, 2049)]
        plan_count = 0
        for shape, group_count in examples:
            outputs = {"order": None} if shape == (1, 2**24) or self.rng.random() < 0.5 else {}
            ids = get_type(shape, np.int32)
            problem = counting_sort.CountingSortProblem(ids, None, group_count, outputs)
            if kernel.get_unsupported_reason(problem, gpu):
                continue
            plan = counting_sort.plan_launch(problem, kernel.config, gpu)
            block_count, scratch = (
                shape[0] * plan.blocks_per_row,
                plan.get_scratch_types(group_count),
            )
            self.assert_launchable(gpu, plan, block_count, plan.thread_count, scratch)
            chunk_length = plan.tiles_per_block * plan.tile_size
            self.assertEqual(plan.blocks_per_row, math.ceil(shape[1] / chunk_length), plan)
            self.assertLess(plan.blocks_per_row * chunk_length, 2**31, "int32 indices overflow")
            self.assertLessEqual(plan.tile_size, 2**16, "a staged offset has 16 bits")
            self.assertLess(group_count, 2**15, "a key is an int16")
            plan_count += 1
        self.assertGreater(plan_count, len(examples) // 2)

    @parameterize_gpus
    def test_compaction(self, capability):
        gpu, kernel, plan_count = GPUS[capability], compaction.MosaicKernel(), 0
        warp_count = kernel.config.warps_per_block
        for _ in range(EXAMPLE_COUNT):
            keys = get_type(self.draw_shape(2), np.int32)
            size = self.draw_size(MAX_ELEMENT_COUNT // keys.shape[0])
            problem = compaction.CompactionProblem(
                keys, None, None, keys, None, True, size, -1, {"values": None}
            )
            if kernel.get_unsupported_reason(problem, gpu):
                continue
            plan = compaction.plan_launch(problem, kernel.config, gpu)
            self.assert_launchable(gpu, plan, plan.block_count, 32 * warp_count, None)
            warps_per_row = 1 if plan.is_single_pass else plan.blocks_per_row * warp_count
            covered_length = warps_per_row * plan.tiles_per_warp * TILE_SIZE
            self.assertGreaterEqual(covered_length, keys.shape[1], plan)
            self.assertBetween(plan.block_count * warp_count, keys.shape[0] * warps_per_row, 2**31)
            plan_count += 1
        self.assertGreater(plan_count, EXAMPLE_COUNT // 2)


if __name__ == "__main__":
    absltest.main()
