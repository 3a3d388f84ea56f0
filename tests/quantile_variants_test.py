"""NumPy's other quantile methods, weighted quantiles, and quantiles per segment."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import sharding_test
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from jax import NamedSharding
from properties_test import EXAMPLE_COUNT, REAL_DTYPES, draw_examples
from top_k_test import draw_rows

import jaxops
from jaxops._ops.quantiles.position import CONTINUOUS_METHODS, Method

Q = np.array([0, 0.01, 0.1, 0.125, 0.25, 1 / 3, 0.375, 0.5, 0.7, 0.75, 0.99, 1])
compute_weighted = functools.partial(jaxops.quantile, method="inverted_cdf")


class MethodsTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(*get_args(Method))
    def test_method_matches_numpy_for_each_length(self, method):
        x, lengths = self.rng.standard_normal(24), np.arange(1, 25)
        mask = np.arange(24) < lengths[:, None]
        actual = jaxops.quantile(np.tile(x, (24, 1)), Q, 1, method=method, where=mask)
        expected = np.stack([np.quantile(x[:n], Q, method=method) for n in lengths], 1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-16)  # halfway it is the mean

    @parameterized.parameters("hazen", "weibull", "averaged_inverted_cdf")
    def test_derivative_in_q_matches_finite_differences(self, method):
        x, q = np.float32([1, 2, 4, 8, 16]), np.array([0.03, 0.33, 0.62, 0.98])
        gradient = jax.grad(lambda q: jaxops.quantile(x, q, method=method).sum())(np.float32(q))
        low, high = (np.quantile(np.float64(x), q + step, method=method) for step in (0, 1e-6))
        self.assert_arrays_equal(gradient, (high - low) / 1e-6, rtol=1e-5)
        self.assertEqual(gradient.any(), method in CONTINUOUS_METHODS)

    @parameterized.parameters(5, 5000)
    def test_weights_of_any_magnitude_count(self, length):
        x = np.arange(length, dtype=np.float32)
        for first_weights, expected in (
            ([5e-324, 0, 1e-323], [0, 2, 2]),
            ([1e308, 1e308, 1e308], [0, 1, 2]),
            ([0, 1e-300, 1e300], [1, 2, 2]),
        ):
            weights = np.pad(first_weights, (0, length - 3))
            self.assert_arrays_equal(compute_weighted(x, [0, 0.5, 1], weights=weights), expected)

    def test_gradients_are_shared_among_ties(self):
        x, ids = jnp.array([2.0, 1, 2, 9, 2, 4]), jnp.array([0, 0, 0, 0, 1, 1])
        gradient = jax.grad(lambda x: compute_weighted(x, 0.9, weights=ids + 0.0))(x)
        self.assert_arrays_equal(gradient, [0, 0, 0, 0, 0, 1])
        gradient = jax.grad(lambda x: jaxops.segment_quantile(x, ids, 2, 0.5).sum())(x)
        self.assert_arrays_equal(gradient, [0.5, 0, 0.5, 0, 0.5, 0.5])

    def test_empty_input_has_empty_segments(self):
        empty = np.zeros(0, np.int32)
        self.assert_arrays_equal(jaxops.segment_quantile(empty, empty, 2, 0.5), [np.nan] * 2)


class PropertyTest(support.TestCase):
    is_sampled, uses_llvm_optimizer = True, False

    @parameterized.product(dtype=REAL_DTYPES, length=[9, 2500])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_weights_equal_repeated_elements(self, dtype, length, data):
        x, mask = draw_rows(data, dtype, (2, length))
        counts = np.random.default_rng(data.draw(st.integers(0, 99))).integers(0, 4, length)
        mask[:, 0] = counts[0] = 1
        q = Q[[0, 4, 7, 11]]
        with support.enable_x64_for(dtype):
            actual = compute_weighted(x, q, 1, weights=np.float32(counts / 8), where=mask)
        for column, row, row_mask in zip(np.asarray(actual).T, x, mask, strict=True):
            row = row if dtype.kind in "iu" else np.float64(row)
            repeated = np.repeat(row, np.maximum(counts, row != row) * row_mask)
            np.testing.assert_array_equal(
                column.tolist(), np.quantile(repeated, q, method="inverted_cdf")
            )

    @parameterized.product(dtype=REAL_DTYPES, length=[30, 9000])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_segments_equal_masked_rows(self, dtype, length, data):
        x, mask = draw_rows(data, dtype, length)
        ids = np.random.default_rng(data.draw(st.integers(0, 99))).integers(-1, 5, length, np.int32)
        rows, row_masks = np.tile(x, (4, 1)), mask & (ids == np.arange(4)[:, None])
        with support.enable_x64_for(dtype):
            actual = jaxops.segment_quantile(x, ids, 4, [0, 0.3], where=mask)
            self.assert_arrays_equal(actual, jaxops.quantile(rows, [0, 0.3], 1, where=row_masks))


class ShardedInputTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def test_median_of_64_bit_integers(self):
        with jax.enable_x64(True):
            sharding = NamedSharding(sharding_test.make_mesh("automatic"), jax.P("a"))
            x = jax.device_put(np.int64([-(2**60), 2**60 + 7]), sharding)
            self.assertEqual(jaxops.median(x), 3.5)

    @parameterized.parameters(*sharding_test.MODES)
    def test_results_and_gradients_match_one_device(self, mode):
        def compute(x, ids, mask, axis_name=None):
            keywords = dict(where=mask, axis_name=axis_name)
            weighted = compute_weighted(x, [0.2, 0.7], weights=ids, **keywords)
            return weighted, jaxops.segment_quantile(x, ids, 3, 0.3, **keywords)

        def evaluate(function, *arrays):
            loss = lambda x: sum(y.sum() for y in function(x, *arrays[1:]))
            return *function(*arrays), jax.grad(loss)(arrays[0])

        ids = self.rng.integers(0, 4, (4, 64), np.int32)
        arrays = self.rng.standard_normal(ids.shape, np.float32), ids, np.arange(4)[:, None] != 1
        mesh = sharding_test.make_mesh(mode)
        sharded = jax.device_put(arrays, tuple(NamedSharding(mesh, x) for x in sharding_test.SPECS))
        function = sharding_test.jit_for_mode(compute, mode, mesh)
        with jax.set_mesh(mesh):
            actual = jax.jit(functools.partial(evaluate, function))(*sharded)
        expected = jax.device_get(jax.jit(functools.partial(evaluate, compute))(*arrays))
        self.assert_arrays_equal(actual, expected, rtol=1e-6)


if __name__ == "__main__":
    absltest.main()
