"""`sort` and `argsort`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import sharding_test
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from jax import NamedSharding, P
from properties_test import EXAMPLE_COUNT, draw_examples
from top_k_test import DTYPES, draw_rows

import jaxops

RADIX_SORT_LENGTH = 8192


class _SortTestCase(support.TestCase):
    def assert_sorts_match_oracle(self, x, descending=False, order=None):
        if order is None:
            order = np.int32([oracles.rank_elements(row, descending) for row in x])
        with support.enable_x64_for(x.dtype):
            values, indices = (op(x, descending=descending) for op in (jaxops.sort, jaxops.argsort))
        np.testing.assert_array_equal(indices, order)
        self.assertEqual(values.dtype, x.dtype)
        self.assertEqual(np.asarray(values).tobytes(), np.take_along_axis(x, order, -1).tobytes())


class SortPropertyTest(_SortTestCase):
    is_sampled, uses_llvm_optimizer = True, False

    @parameterized.parameters(
        (dtype, length, (i + j) % 2 == 0)
        for i, dtype in enumerate(DTYPES)
        for j, length in enumerate([4, 50, RADIX_SORT_LENGTH])
        if dtype.itemsize != 1 or length != 4
    )
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_values_and_indices_match_oracle(self, dtype, length, descending, data):
        x, _ = draw_rows(data, dtype, (2, length))
        if data.draw(st.booleans()):
            x[0] = x[0, oracles.rank_elements(x[0], data.draw(st.booleans()))]
        self.assert_sorts_match_oracle(x, descending)


class SortForAcceleratorsPropertyTest(SortPropertyTest):
    runs_on_gpu = False

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(support.use_accelerator_algorithms())


class SortTest(_SortTestCase):
    @parameterized.parameters(np.int32, np.int64)
    def test_radix_sort_skips_any_subset_of_digits(self, dtype):
        bits = self.rng.integers(0, 2**64, (1, 2**18), np.uint64)
        for mask in (0, 0x7FF, 0x3FF800, 0xFFC00000, 0xFFC007FF, 0x7FF << 44 | 1, 2**64 - 1):
            x = (bits & np.uint64(mask)).astype(dtype)
            for row in (x, np.sort(x), np.sort(x)[:, ::-1]):
                self.assert_sorts_match_oracle(row, order=np.argsort(row, stable=True))

    @parameterized.parameters(jnp.int4, jnp.uint4, jnp.float8_e4m3fn, jnp.float4_e2m1fn)
    def test_narrow_dtypes(self, dtype):
        x = self.rng.integers(0, 5, (2, 30)).astype(dtype)
        self.assert_sorts_match_oracle(x, True, np.argsort(-np.int32(x), stable=True))

    @parameterized.product(shape=[(3, 1, 5), (3, 0, 2)], axis=[None, 0, -2])
    def test_axes_and_empty_input_match_numpy(self, shape, axis):
        x = self.rng.integers(0, 4, shape).astype(np.float32)
        self.assert_arrays_equal(jaxops.sort(x, axis), np.sort(x, axis))
        self.assert_arrays_equal(jaxops.argsort(x, axis), np.argsort(x, axis, stable=True))

    def test_gradient_follows_the_stable_order(self):
        loss = lambda x: jaxops.sort(x, descending=True) ** 2 @ jnp.array([1.0, 2, 4])
        x = jnp.array([1.0, 3.0, 1.0])
        self.assert_eager_and_jit_equal(jax.grad(loss), x, expected=[4, 6, 8])
        self.assert_arrays_equal(jax.hessian(loss)(x), np.diag(np.float32([4, 2, 8])))

    def test_temporaries_are_linear_and_sort_carries_no_index(self):
        x = jax.ShapeDtypeStruct((10**8,), np.float32)
        for op, copy_count in ((jaxops.sort, 2), (jaxops.argsort, 6)):
            usage = jax.jit(op).lower(x).compile().memory_analysis()
            self.assertLess(usage.temp_size_in_bytes, (copy_count + 0.3) * 4 * x.size)


@support.parameterize_xla_and_mosaic
class NarrowKeyTest(support.KernelRunTestCase):
    @parameterized.parameters((bool, False), (np.int8, True))
    def test_argsort_matches_oracle(self, dtype, descending):
        x = self.rng.integers(*((0, 2) if dtype is bool else (-128, 128)), (2, 300), dtype)
        actual = jaxops.argsort(x, descending=descending, **self.implementation_kwargs)
        self.assert_arrays_equal(actual, [oracles.rank_elements(row, descending) for row in x])


class ShardedSortTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    @parameterized.parameters(*sharding_test.MODES)
    def test_results_and_gradients_match_numpy(self, mode):
        def sort_rows(x):
            gradient = jax.grad(lambda x: (jaxops.sort(x) * np.arange(40.0)).sum())(x)
            return jaxops.sort(x), jaxops.argsort(x), gradient

        x, mesh = self.rng.integers(0, 9, (8, 40)).astype(np.float32), sharding_test.make_mesh(mode)
        order = np.argsort(x, stable=True)
        expected = np.sort(x), order, np.float32(np.argsort(order))
        for spec in (P("a"), P("a", "b"))[: 1 + (mode != "shard_map")]:
            shard = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
            function = shard(sort_rows) if mode == "shard_map" else sort_rows
            sharded = jax.device_put(x, NamedSharding(mesh, spec))
            with jax.set_mesh(mesh):
                program = jax.jit(function).lower(sharded).compile()
            self.assert_arrays_equal(program(sharded), expected)
            if spec == P("a"):
                self.assertNotIn("all-gather", program.as_text())


if __name__ == "__main__":
    absltest.main()
