"""`top_k`, `kth_value` and `top_p_threshold`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import sharding_test
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from jax import NamedSharding, P
from properties_test import EXAMPLE_COUNT, REAL_DTYPES, draw_array, draw_examples

import jaxops

DTYPES = [np.dtype(bool), *REAL_DTYPES]
SPECIAL_VALUES = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]


def draw_rows(data, dtype, shape):
    """Returns rows with many ties, and a mask."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    pool = np.array([False, True]) if dtype.kind == "b" else draw_array(data, dtype, 12)
    if jnp.issubdtype(dtype, jnp.floating):
        pool = np.append(pool, np.array(SPECIAL_VALUES).astype(dtype)[rng.random(8) < 0.3])
    rare = rng.random(shape) < data.draw(st.sampled_from([0.005, 1]))
    x = np.where(rare, rng.choice(pool, shape), rng.choice(pool))
    return x, rng.random(shape) < data.draw(st.sampled_from([0.002, 0.7]))


def compute_top_k(x, k, largest=True, where=True):
    pairs = zip(x, np.broadcast_to(where, x.shape), strict=True)
    ranked = [np.int32(oracles.rank_elements(row, largest, mask)) for row, mask in pairs]
    indices = np.stack([oracles.resize_with_fill(row, k, -1) for row in ranked])
    if x.dtype.kind in "biu":
        bounds = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    else:
        bounds = -np.inf, np.inf
    worst = np.array(bounds[not largest], x.dtype)
    return np.where(indices < 0, worst, np.take_along_axis(x, indices, -1)), indices.tolist()


class TopKPropertyTest(support.TestCase):
    is_sampled, uses_llvm_optimizer = True, False

    @parameterized.product(
        dtype=DTYPES, length_and_k=[(7, 9), (5003, 3)], largest_and_masked=[(1, 0), (0, 1)]
    )
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_top_k_matches_oracle(self, dtype, length_and_k, largest_and_masked, data):
        (length, k), (largest, is_masked) = length_and_k, map(bool, largest_and_masked)
        x, mask = draw_rows(data, dtype, (2, length))
        with support.enable_x64_for(dtype):
            actual = jaxops.top_k(x, k, largest=largest, where=mask if is_masked else None)
            self.assert_arrays_equal(actual, compute_top_k(x, k, largest, mask | (not is_masked)))

    @parameterized.product(dtype=DTYPES, length_and_largest=[(9, False), (2500, True)])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_kth_value_matches_oracle(self, dtype, length_and_largest, data):
        length, largest = length_and_largest
        x, mask = draw_rows(data, dtype, (2, length))
        mask[:, 0] = True
        k = np.int32([data.draw(st.integers(1, count)) for count in mask.sum(1).tolist()])
        with support.enable_x64_for(dtype):
            actual = jaxops.kth_value(x, k, largest=largest, where=mask)
        expected = compute_top_k(x, length, largest, mask)[0][[0, 1], k - 1]
        self.assertEqual(actual.dtype, dtype)
        np.testing.assert_array_equal(actual.tolist(), expected.tolist())  # -0.0 equals 0.0

    @parameterized.product(dtype=support.FLOAT_DTYPES, length=[9, 2500])
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_top_p_matches_oracle(self, dtype, length, data):
        rng = np.random.default_rng(data.draw(st.integers(0, 999)))
        scale, offset = data.draw(st.sampled_from([(0, 3), (0.1, 0), (3, -900), (300, 0)]))
        x = (rng.standard_normal((2, length)) * scale + offset).astype(dtype)
        x[0, 1::3], mask = -np.inf, (rng.random((2, length)) < 0.8) | (np.arange(length) == 0)
        p = np.array([data.draw(st.floats(0, 1)), data.draw(st.sampled_from([0, 0.5, 0.9, 1]))])
        with support.enable_x64_for(dtype):
            actual = jaxops.top_p_threshold(x, p, where=mask).tolist()
        for threshold, row, fraction in zip(actual, np.where(mask, x, -np.inf), p, strict=True):
            find = functools.partial(oracles.find_top_p_threshold, np.float64(row))
            error = 0 if fraction in (0, 1) else 1e-6
            self.assertBetween(threshold, find(fraction + error), find(fraction - error))
            self.assertIn(threshold, np.float64(row))


class TopKTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters((9001, 4500), (9001, 40), (3001, 1500), (300, 4), (300, 0), (0, 2))
    def test_top_k_of_each_algorithm_keeps_ties_in_input_order(self, length, k):
        x = self.rng.integers(-40, 40, (3, length)).astype(np.float32)
        x[1], x[2, -1:] = np.sort(x[1]), np.nan
        expected = compute_top_k(x, k) if length else ([[-np.inf] * k] * 3, [[-1] * k] * 3)
        actual = jax.jit(lambda x: [y.T for y in jaxops.top_k(x.T, k, axis=0)])(x)
        self.assert_arrays_equal(actual, expected)

    def test_top_k_prefers_an_earlier_tie_to_one_in_a_better_chunk(self):
        x = np.zeros(1000, np.float32)
        x[[5, 900, 901]] = 1, 1, 2
        self.assertEqual(jaxops.top_k(x, 2).indices.tolist(), [901, 5])

    def test_top_k_of_short_rows_that_do_not_fill_their_last_block(self):
        x = self.rng.integers(-40, 40, (350, 99), np.int8)
        self.assert_arrays_equal(
            jaxops.top_k(x, 50, where=x != 39), compute_top_k(x, 50, True, x != 39)
        )

    def test_concrete_64_bit_integers_keep_their_width_and_padding(self):
        actual = jaxops.top_k(np.int64([2**40, 2**40 + 1, 5]), 3, where=np.arange(3) < 2)
        self.assertEqual(actual.values.tolist(), [2**40 + 1, 2**40, -(2**63)])
        self.assertEqual(jaxops.top_k(np.int64([5]), 2).values.tolist(), [5, -(2**63)])
        self.assertEqual(jaxops.kth_value(np.int64([2**40, 2**40 + 1]), 2).item(), 2**40 + 1)

    def test_gradients_go_to_the_selected_elements(self):
        x = jnp.array([1.0, 7.0, 3.0, 7.0])
        for function, expected in (
            (lambda x: jaxops.top_k(x, 3).values @ jnp.array([1.0, 2, 4]), [0, 1, 4, 2]),
            (lambda x: jaxops.top_k(x, 2, where=x < 2).values.sum(), [1, 0, 0, 0]),
            (lambda x: jaxops.kth_value(x, 3), [0, 0.5, 0, 0.5]),
            (lambda x: jaxops.top_p_threshold(x, 0.995), [0, 0, 1, 0]),
        ):
            self.assert_arrays_equal(jax.grad(function)(x), expected)

    def test_rows_continue_across_a_named_vmap(self):
        def select(x):
            median = jaxops.segment_quantile(x, x > 3, 2, 0.5, axis_name="shards")
            return *jaxops.top_k(x, 3, axis_name="shards"), median

        actual = jax.vmap(select, axis_name="shards")(np.float32([[1, 9], [7, 2]]))
        self.assert_arrays_equal([x[1] for x in actual], ([9, 7, 2], [1, 2, 3], [1.5, 8]))

    def test_axes_and_keepdims(self):
        x = self.rng.standard_normal((3, 4, 5), np.float32)
        self.assert_arrays_equal(jaxops.kth_value(x, 7, None), np.sort(x, None)[6])
        self.assert_arrays_equal(jaxops.kth_value(x, 2, 1, True), np.sort(x, 1)[:, 1:2])
        self.assert_arrays_equal(jaxops.top_p_threshold(x, 0, 0, True), x.max(0, keepdims=True))

    @parameterized.parameters(4, 3000)
    def test_top_p_of_rows_without_a_distribution_is_nan(self, length):
        x = np.zeros((5, length), np.float32)
        x[0, 1], x[1, 2], x[2], x[3, 0], x[4, 1:] = np.nan, np.inf, -np.inf, -1e30, -np.inf
        self.assert_arrays_equal(
            jaxops.top_p_threshold(x, 1), np.float32([np.nan] * 3 + [-1e30, 0])
        )

    def test_top_p_counts_a_long_tail_of_tiny_probabilities(self):
        """Rounding each of the tail's masses up to 2^-39 would add 1e-5 of the total."""
        x = np.full(6_000_000, -80, np.float32)
        x[0] = 0
        self.assertEqual(jaxops.top_p_threshold(x, 1 - 2e-6), 0)

    @parameterized.parameters(1 << 17, 10 << 17)
    def test_temporaries_are_below_twice_the_input(self, length):
        x = jax.ShapeDtypeStruct((16, length), np.float32)
        for op, parameter in (
            (jaxops.top_k, 50),
            (jaxops.kth_value, 9),
            (jaxops.top_p_threshold, 0.9),
        ):
            program = jax.jit(lambda x, op=op, y=parameter: op(x, y)).lower(x).compile()
            self.assertLess(program.memory_analysis().temp_size_in_bytes, 2 * 4 * x.size)


@support.parameterize_xla_and_mosaic
class ThresholdBackendTest(support.TestCase):
    def test_kth_value_and_top_p_match_oracles(self):
        x = self.rng.standard_normal((2, 5001), np.float32) * 3
        actual = jaxops.top_p_threshold(x, 0.9, **self.implementation_kwargs)
        expected = [oracles.find_top_p_threshold(np.float64(row), 0.9) for row in x]
        self.assert_arrays_equal(actual, expected)
        x[:, :2] = np.nan
        actual = jaxops.kth_value(x, [2, 3], largest=True, **self.implementation_kwargs)
        self.assert_arrays_equal(actual, [np.nan, np.nanmax(x[1])])


class ShardedRowsTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    @parameterized.parameters(*sharding_test.MODES)
    def test_results_and_gradients_match_one_device_and_no_row_is_gathered(self, mode):
        def select(x, axis_name=None):
            keywords = dict(where=x != 0, axis_name=axis_name)
            values, indices = jaxops.top_k(x, 5, **keywords)
            kth = jaxops.kth_value(x, 9, keepdims=True, **keywords)
            return values, kth, jaxops.top_p_threshold(x, 0.6, keepdims=True, **keywords), indices

        def evaluate(function, x):
            loss = lambda x: sum((y * y).sum() for y in function(x)[:3])
            return *function(x), jax.grad(loss)(x)

        x = self.rng.integers(-90, 90, (2, 4 * 777)).astype(np.float32) / 16
        mesh, function = sharding_test.make_mesh(mode), select
        if mode == "shard_map":
            local = functools.partial(select, axis_name="b")
            function = jax.shard_map(local, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a"))
        sharded = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
        with jax.set_mesh(mesh):
            program = jax.jit(functools.partial(evaluate, function)).lower(sharded).compile()
        expected = jax.device_get(jax.jit(functools.partial(evaluate, select))(x))
        self.assert_arrays_equal(program(sharded), expected, rtol=1e-6)
        gathers = re.findall(r"= (.*) all-gather\(", program.as_text())
        self.assertEmpty([shape for shape in gathers if "3108" in shape or "777" in shape])


if __name__ == "__main__":
    absltest.main()
