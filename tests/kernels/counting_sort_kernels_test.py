"""The counting-sort kernels: agreement with XLA on each code path, and the compiled program."""

import functools

import jax
import kernel_support
import numpy as np
from absl.testing import absltest, parameterized
from harness import gpu_compiler
from jax import ShapeDtypeStruct

import jaxops
from pallas_kernels.counting_sort import MosaicConfig, MosaicKernel
from pallas_kernels.mosaic import block, warp

ONE_PASS, TWO_PASSES = ["rank_ids"], ["count_ids", "rank_ids"]
# With these, a few thousand ids take two launches and several staged tiles per block.
LARGE_INPUT_KERNEL = MosaicKernel(
    MosaicConfig(
        max_warp_count=4,
        max_items_per_thread=3,
        max_single_pass_length=0,
        min_staged_items_per_thread=1,
    )
)


def compile_group_by(length, group_count, capability):
    group = functools.partial(jaxops.group_by, num_groups=group_count, capacity=length // 300)
    return gpu_compiler.compile(group, ShapeDtypeStruct((length,), np.int32), capability=capability)


class CountingSortTest(kernel_support.MosaicTestCase):
    def create_ids(self, group_count, *shape):
        """Uniform ids and padding, with a stretch of one id."""
        ids = self.rng.integers(-1, group_count + 1, shape, np.int32)
        ids[..., 500:900] = group_count - 1
        return ids

    @parameterized.parameters((2, None), (37, 60), (300, 9), (1024, None))
    def test_two_launches_with_staged_tiles(self, group_count, capacity):
        group = functools.partial(jaxops.group_by, num_groups=group_count, capacity=capacity)
        ids = self.create_ids(group_count, 3001)
        self.assert_equals_xla(group, (ids,), TWO_PASSES, LARGE_INPUT_KERNEL)

    @parameterized.parameters((2**15, 256, ONE_PASS), (2**17 + 1, 1024, TWO_PASSES))
    def test_default_config(self, length, group_count, kernel_names):
        capacity = self.rng.integers(0, 2 * length // group_count, group_count, np.int32)
        group = functools.partial(jaxops.group_by, num_groups=group_count, capacity=capacity)
        self.assert_equals_xla(group, (self.create_ids(group_count, length),), kernel_names)

    def test_match_instruction_finds_the_same_peers(self):
        kernel = MosaicKernel(MosaicConfig(uses_match_instruction=True))
        group = functools.partial(jaxops.group_by, num_groups=5)
        self.assert_equals_xla(group, (self.create_ids(5, 200),), ONE_PASS, kernel)

    def test_rows_of_several_blocks_with_a_capacity_per_row(self):
        def group_rows(ids, capacity, **keywords):
            return jax.vmap(lambda x, c: jaxops.group_by(x, 5, capacity=c, **keywords))(
                ids, capacity
            )

        arrays = self.create_ids(5, 2, 2000), np.uint8([255, 3])
        kernel = MosaicKernel(
            MosaicConfig(max_warp_count=4, blocks_per_sm=3, max_single_pass_length=0)
        )
        self.assert_equals_xla(group_rows, arrays, TWO_PASSES, kernel)

    @parameterized.parameters(*jaxops.Groups._fields)
    def test_only_the_used_output_is_written(self, field):
        group = lambda ids, **keywords: getattr(
            jaxops.group_by(ids, 5, capacity=9, **keywords), field
        )
        self.assert_equals_xla(group, (self.create_ids(5, 200),), ONE_PASS, output_count=1)

    def test_each_shard_runs_the_kernel_inside_shard_map(self):
        devices = jax.devices()[:2]
        mesh = jax.make_mesh((len(devices),), ("i",), devices=devices)

        def group_shards(ids, **keywords):
            group = lambda ids: jaxops.group_by(
                ids, 5, capacity=9 + jax.lax.axis_index("i"), **keywords
            )
            return jax.shard_map(group, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(ids)

        ids = jax.device_put(self.create_ids(5, 400), jax.NamedSharding(mesh, jax.P("i")))
        self.assert_equals_xla(group_shards, (ids,), ONE_PASS * len(devices))

    @parameterized.parameters((block, "sync_block"), (warp, "sync_warp"))
    def test_barrier_is_required(self, module, name):
        group = functools.partial(jaxops.group_by, num_groups=5)
        self.assert_barrier_is_required(module, name, group, self.create_ids(5, 200))


class CompiledProgramTest(kernel_support.CompilerTestCase):
    is_sampled = True

    @parameterized.parameters(
        (capability, *case)
        for capability in ("9.0", "8.0")
        for case in (
            (2**15, 256, ONE_PASS),
            (2**15 + 1, 256, TWO_PASSES),
            (2**24, 1024, TWO_PASSES),
        )
    )
    def test_launches_without_sort_scatter_or_spills(self, capability, length, groups, names):
        program = gpu_compiler.call_for_capability(capability, compile_group_by, length, groups)
        self.assert_only_kernels(program, names)

    def test_1024_groups_fit_the_smallest_shared_memory(self):
        program = gpu_compiler.call_for_capability("8.6", compile_group_by, 2**24, 1024)
        self.assert_only_kernels(program, TWO_PASSES)

    @parameterized.parameters((100, 2), (2**18, 2048))
    def test_auto_does_less_than_xla(self, length, group_count):
        group = functools.partial(jaxops.group_by, num_groups=group_count)
        self.assert_auto_does_less_than_xla(group, ShapeDtypeStruct((length,), np.int32))

    def test_too_many_groups_go_to_xla_or_raise(self):
        ids = ShapeDtypeStruct((2**20,), np.int32)
        group = functools.partial(jaxops.group_by, num_groups=50_000)
        self.assertNotIn("mosaic_gpu", gpu_compiler.lower(group, ids).as_text())
        with self.assertRaisesRegex(ValueError, "too small for 50000 groups"):
            gpu_compiler.lower(functools.partial(group, implementation="mosaic"), ids)


if __name__ == "__main__":
    absltest.main()
