"""`histogram`, `histogram_bin_edges` and `histogramdd`, on every backend."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized

import jaxops

FAST_PATH_LENGTH = 2503  # long enough for the XLA implementation to use the fast path


def make_values_near_edges(edges, dtype):
    """Returns each edge as `dtype`, the values one ULP from it, and every special value."""
    edges, inf = np.asarray(edges).astype(dtype), np.array(np.inf, dtype)
    tiny = jnp.finfo(dtype).smallest_subnormal
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny], dtype)
    values = np.concatenate([edges, np.nextafter(edges, inf), np.nextafter(edges, -inf), special])
    return np.resize(values, max(FAST_PATH_LENGTH, values.size))


@support.parameterize_backends
class HistogramTest(support.TestCase):
    def assert_histogram_matches_oracle(
        self, x, bins, low=0, high=0, rtol=0.0, axis=None, **arrays
    ):
        def histogram(x, arrays):
            return jaxops.histogram(
                x, bins, low, high, axis=axis, **arrays, **self.implementation_kwargs
            )

        expected = oracles.compute_histogram(x, bins, low, high, axis=axis, **arrays)
        return self.assert_eager_and_jit_equal(histogram, x, arrays, expected=expected, rtol=rtol)

    @parameterized.parameters(False, True)
    def test_small_integers_give_counts_of_the_default_dtype(self, x64):
        with jax.enable_x64(x64):
            counts = self.assert_eager_and_jit_equal(
                lambda x: jaxops.histogram(
                    input=x, bins=5, min=1, max=5, **self.implementation_kwargs
                ),
                np.array([[2, 4, 2], [2, 5, 4]], np.int64),
                expected=[0, 3, 0, 2, 1],
            )
        self.assertEqual(counts.dtype, np.int64 if x64 else np.int32)

    @parameterized.parameters(((10, 12),), ((),), ((0, 3),))
    def test_floats_out_of_range_are_ignored(self, shape):
        x = np.asarray(self.rng.uniform(0, 20 if shape else 5, shape))
        with jax.enable_x64(True):
            self.assert_eager_and_jit_equal(
                lambda x: jaxops.histogram(x, 5, 1, 5, **self.implementation_kwargs),
                x,
                expected=np.histogram(x, 5, (1, 5))[0],
            )

    @support.parameterize_dtypes(support.FLOAT_DTYPES)
    def test_values_near_uniform_edges_match_oracle(self, dtype):
        with support.enable_x64_for(dtype):
            self.assert_histogram_matches_oracle(
                make_values_near_edges(np.linspace(-1, 2, 301), dtype), 300, -1, 2
            )

    @support.parameterize_dtypes(support.FLOAT_DTYPES)
    def test_values_near_nonuniform_edges_match_oracle(self, dtype):
        edges = np.array([-np.inf, -3, -1e-40, 0, 0, 0.1, 0.1, 1 / 3, 7, 1e4, np.inf])
        with support.enable_x64_for(dtype):
            edges = edges.astype(np.float64 if dtype == np.float64 else np.float32)
            self.assert_histogram_matches_oracle(make_values_near_edges(edges, dtype), edges)

    @parameterized.parameters(([0, 8, 9, 10],), ([0, 1, 2, 10],))
    def test_skewed_edges_are_not_treated_as_uniform(self, edges):
        x = np.linspace(-1, 11, FAST_PATH_LENGTH, dtype=np.float32)
        self.assert_histogram_matches_oracle(x, np.array(edges, np.float32))

    def test_float64_edges_bin_float32_values_exactly(self):
        edges = np.array([-1e300, -1e-300, 0.1, 0.7, 0.7 + 1e-12, 1.1])
        with jax.enable_x64(True):
            self.assert_histogram_matches_oracle(
                make_values_near_edges(edges[1:], np.float32), edges
            )

    @support.parameterize_dtypes(support.INTEGER_DTYPES)
    def test_integers_across_the_dtype_range_match_oracle(self, dtype):
        low, high, bins = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 7
        near = [low + (high - low) * k // bins + d for k in range(bins + 1) for d in (-1, 0, 1, 2)]
        x = np.resize(np.array([min(max(v, low), high) for v in near], dtype), FAST_PATH_LENGTH)
        with support.enable_x64_for(dtype):
            self.assert_histogram_matches_oracle(x, bins)

    @parameterized.parameters(
        (0, 255),
        (-1000, 1000),
        (3, 5),
        (300, 400),
        (-(2**40), 2**40 + 3),
        (-1e30, 1e30),
        (0.0, 250.0),
    )
    def test_integral_bounds_bin_integers_exactly(self, low, high):
        x = np.resize(np.arange(256, dtype=np.uint8), FAST_PATH_LENGTH)
        actual = jaxops.histogram(x, 10, low, high, **self.implementation_kwargs)
        self.assert_arrays_equal(actual, oracles.compute_histogram(x, 10, low, high))

    def test_explicit_edges_bin_integers_exactly(self):
        x = np.resize(
            np.array([-(2**31), -1, 0, 1, 2, 2**24 + 1, 2**31 - 1], np.int32), FAST_PATH_LENGTH
        )
        self.assert_histogram_matches_oracle(
            x, np.array([-1e20, -1e-40, 1e-40, 2, 2**24 + 2, 2**31, 1e20], "f4")
        )
        self.assert_histogram_matches_oracle(
            x, np.array([0, 2**24 + 1, 2**24 + 2, 2**31 - 1], np.int32)
        )

    def test_range_too_narrow_for_the_fast_path_matches_oracle(self):
        x = np.resize(np.float32(1e6) + np.arange(9, dtype=np.float32) / 16, FAST_PATH_LENGTH)
        expected = oracles.compute_histogram(x, jaxops.histogram_bin_edges(x, 50))
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, 50, **self.implementation_kwargs), x, expected=expected
        )
        self.assertEqual(expected.sum(), FAST_PATH_LENGTH)

    @parameterized.parameters((0,), (1,))
    def test_rows_share_one_range_that_ignores_masked_values(self, axis):
        x = self.rng.standard_normal((7, 1001), np.float32)
        weights = self.rng.random((7, 1), np.float32)
        self.assert_histogram_matches_oracle(
            x, 11, rtol=1e-6, axis=axis, where=abs(x) < 2, weights=weights
        )

    def test_vmap_gives_each_row_its_own_range(self):
        x = self.rng.standard_normal((5, 1003), np.float32) * np.arange(5, dtype="f4")[:, None]
        expected = np.stack([np.histogram(row, 33)[0] for row in x])
        self.assert_eager_and_jit_equal(
            jax.vmap(lambda x: jaxops.histogram(x, 33, **self.implementation_kwargs)),
            x,
            expected=expected,
        )

    def test_vmap_over_only_the_bounds_matches_oracle(self):
        x, highs = self.rng.standard_normal(1003, np.float32), np.array([1.0, -1.0, 2.5], "f4")
        expected = np.stack([oracles.compute_histogram(x, 8, -1, float(high)) for high in highs])
        count_values = jax.vmap(
            lambda high: jaxops.histogram(x, 8, -1, high, **self.implementation_kwargs)
        )
        self.assert_eager_and_jit_equal(count_values, highs, expected=expected)

    def test_histogramdd_with_mixed_bin_specs_matches_oracle(self):
        x = self.rng.standard_normal((3, 901, 3), np.float32)
        x[0, :4, 1] = np.nan, np.inf, -1, 1
        where, edges = self.rng.random((3, 901)) < 0.9, np.array([-2, 0, 0.5, 3], np.float32)
        specs = [(4,), (5, -1, 1), (edges,)]
        bin_indices = [oracles.bin_values(x[..., i], *s, where=where) for i, s in enumerate(specs)]

        def count_values(x):
            ranges = [None, (-1, 1), None]
            return jaxops.histogramdd(
                x, [4, 5, edges], ranges, where=where, axis=1, **self.implementation_kwargs
            )[0]

        self.assert_eager_and_jit_equal(
            count_values,
            x,
            expected=oracles.count_joint_bins(bin_indices, (4, 5, 3), where=where, axis=1),
        )

    def test_histogramdd_fast_path_matches_oracle(self):
        x = self.rng.integers(-5, 300, (FAST_PATH_LENGTH, 2), np.int16)
        bin_indices = [oracles.bin_values(x[:, i], 9, 0, 255) for i in range(2)]
        count_values = lambda x: jaxops.histogramdd(
            x, 9, [0, 255, 0, 255], **self.implementation_kwargs
        )[0]
        self.assert_eager_and_jit_equal(
            count_values, x, expected=oracles.count_joint_bins(bin_indices, (9, 9))
        )

    def test_streaming_histogram_matches_oracle(self):
        x = make_values_near_edges(np.linspace(-1, 2, 31), np.float32)
        state = jaxops.StreamingHistogram.empty(30, -1, 2).add(x, **self.implementation_kwargs)
        self.assert_arrays_equal(state.to_numpy()[0], oracles.compute_histogram(x, 30, -1, 2))
        outliers = tuple(t.to_numpy() for t in (state.below, state.above, state.nans))
        self.assert_arrays_equal(outliers, ((x < -1).sum(), (x > 2).sum(), np.isnan(x).sum()))


@functools.partial(support.parameterize_backends, name_prefix="Mosaic")
class ManyBinsTest(support.TestCase):
    """Too many thresholds for shared memory, so only values near an edge load a threshold."""

    @parameterized.product(dtype=[np.float32, np.float64, np.int32], edge_shift=[-0.3, 0, 0.3])
    def test_values_inside_bins_and_near_edges_match_oracle(self, dtype, edge_shift):
        edges = 1e6 + 77.7 * np.arange(40_001)
        edges[1:-1:3] += 77.7 * edge_shift
        edges = edges.astype(np.float64 if dtype == np.float64 else np.float32)
        inside = self.rng.uniform(edges[0] - 500, edges[-1] + 500, 30_000)
        near = (
            np.add.outer(edges[::7], [-1, 0, 1]).ravel()
            if dtype == np.int32
            else make_values_near_edges(edges[::7], dtype)
        )
        x = np.concatenate([inside.astype(dtype), near.astype(dtype)])
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(
                jaxops.histogram(x, edges, **self.implementation_kwargs),
                oracles.compute_histogram(x, edges),
            )


class BinsTest(support.TestCase):
    """Behaviour that is independent of the histogram implementation."""

    @parameterized.product(
        dtype=[np.float32, np.float64], bins=[1, 7, 1000], automatic=[False, True]
    )
    def test_edges_match_numpy_bitwise(self, dtype, bins, automatic):
        exponent = np.finfo(dtype).maxexp - 16
        with support.enable_x64_for(dtype):
            for _ in range(100):
                scale = 2.0 ** self.rng.integers(-exponent + 8, exponent)
                low, high = np.sort(self.rng.uniform(-1, 1, 2) * scale + [0, scale / 99]).tolist()
                x, value_range = np.array([low, high], dtype), () if automatic else (low, high)
                expected = np.histogram_bin_edges(x, bins, value_range or None)
                edges = jaxops.histogram_bin_edges(x, bins, *value_range)
                self.assertEqual(edges.dtype, dtype)
                self.assert_arrays_equal(edges, expected)
            self.assert_eager_and_jit_equal(
                lambda: jaxops.histogram_bin_edges(x, bins, *value_range), expected=expected
            )

    @parameterized.parameters(
        ([], [0, 0.5, 1]),
        ([np.nan, np.inf], [0, 0.5, 1]),
        ([3, 3], [2.5, 3, 3.5]),
        ([1e-45, 1], [1e-45, 0.5, 1]),
        ([-2e-38, 2.2e-38], np.histogram_bin_edges(np.array([-2e-38, 2.2e-38], "f4"), 2)),
    )
    def test_automatic_range_gives_expected_edges(self, x, expected):
        edges = lambda x: jaxops.histogram_bin_edges(x, 2)
        self.assert_eager_and_jit_equal(
            edges, np.array(x, np.float32), expected=np.array(expected, np.float32)
        )

    @parameterized.parameters(1, 4, 49)
    def test_constant_integers_go_to_the_middle_bin(self, bins):
        x = np.full(FAST_PATH_LENGTH, 2**31 - 1, np.int32)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, bins),
            x,
            expected=np.eye(bins, dtype=int)[bins // 2] * FAST_PATH_LENGTH,
        )

    @support.parameterize_dtypes([np.dtype(np.float32), np.dtype(np.int32)])
    def test_traced_bounds_compile_once(self, dtype):
        x, traces = self.rng.integers(-9, 99, FAST_PATH_LENGTH).astype(dtype), []

        @jax.jit
        def histogram(low, high):
            traces.append(low)
            return jaxops.histogram(x, 7, low, high), jaxops.histogram_bin_edges(x, 7, low, high)

        for low, high in ((0.0, 49.0), (3.0, 3.0), (0.0, -0.0), (-(2.0**100), 2.0**100)):
            self.assert_arrays_equal(
                histogram(low, high)[0], oracles.compute_histogram(x, 7, low, high)
            )
        counts, edges = histogram(0.5, 20.25)
        self.assert_arrays_equal(counts, oracles.compute_histogram(x, edges))
        self.assertLen(traces, 1)

    def test_new_concrete_bounds_do_not_recompile(self):
        x = jnp.arange(9)
        jaxops.histogram(x, 3, 0, 9)
        with jax.no_tracing():
            self.assert_arrays_equal(jaxops.histogram(x, 3, -0.5, 2.5), [1, 1, 1])

    def test_int64_bounds_that_round_to_one_float64_stay_distinct(self):
        x = 2**62 + np.arange(5)
        with jax.enable_x64(True):
            count_values = lambda low, high: jaxops.histogram(x, 2, low, high)
            self.assert_eager_and_jit_equal(count_values, 2**62 + 1, 2**62 + 4, expected=[2, 2])
            self.assertTrue((jax.jit(count_values)(2**62 + 1, 2**62) < 0).all())

    def test_bounds_may_exceed_the_input_dtype_range(self):
        x = np.array([-np.inf, -3e38, 1, np.inf], np.float32)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, 2, -1e300, 1e300), x, expected=[1, 1]
        )

    @parameterized.parameters(((5, -2, 2),), (([-3.0, -1.0, 0.0, 4.0],),))
    def test_density_is_normalised_per_row(self, spec):
        x = self.rng.standard_normal((3, 200), np.float32)
        weights = self.rng.random(200, np.float32)
        expected = [np.histogram(r, spec[0], spec[1:] or None, True, weights)[0] for r in x]
        compute_density = lambda x: jaxops.histogram(
            x, *spec, weights=weights, density=True, axis=1
        )
        self.assert_eager_and_jit_equal(compute_density, x, expected=np.stack(expected), rtol=1e-5)

    def test_integer_density_uses_the_true_width(self):
        x = 1_700_000_000 + np.arange(101, dtype=np.int32)
        expected = np.array([25, 25, 25, 26]) / 101 / 25
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, 4, density=True), x, expected=expected, rtol=1e-6
        )

    @support.parameterize_dtypes(support.FLOAT_DTYPES[2:])
    def test_density_of_extreme_weights_and_widths_is_within_3_ulps(self, dtype):
        smallest_subnormal, max_value = (
            float(np.finfo(dtype).smallest_subnormal),
            float(np.finfo(dtype).max),
        )
        cases = [  # the edges, and the weight in each bin
            ([0, 1e-3, 2e-3], [max_value / 4, max_value / 2]),
            ([0, 1, 3], [max_value, max_value]),
            ([0, 1, 3], [smallest_subnormal, 3 * smallest_subnormal]),
            ([0, 2**20 * smallest_subnormal, 1], [1, 2**30]),
            ([0, smallest_subnormal, 1], [0, 1]),
            ([0, smallest_subnormal, 1], [smallest_subnormal, 1]),
            ([-max_value, max_value / 2, max_value], [3, 1]),
        ]
        compute_density = lambda edges, w: jaxops.histogram(
            edges[:2], edges, weights=w, density=True
        )
        for case in cases:
            edges, weights = (np.array(x, dtype) for x in case)
            exact_edges, exact_weights = (
                np.array([Fraction(float(v)) for v in x]) for x in (edges, weights)
            )
            expected = np.array(
                [float(v) for v in exact_weights / exact_weights.sum() / np.diff(exact_edges)],
                dtype,
            )
            with support.enable_x64_for(dtype):
                for actual in (
                    compute_density(edges, weights),
                    jax.jit(compute_density)(edges, weights),
                ):
                    np.testing.assert_array_max_ulp(np.asarray(actual), expected, 3)

    def test_density_rounding_matches_numpy(self):
        x, edges = np.arange(10.0), np.array([0.0, 1, 3, 6, 10])
        with jax.enable_x64(True):
            self.assert_eager_and_jit_equal(
                lambda x: jaxops.histogram(x, edges, density=True), x, expected=[0.1] * 4
            )

    def test_density_does_not_overflow_in_the_bin_volume(self):
        ranges = [(0, 1e-25), (0, 1e-25), (0, 1e25), (0, 1e25)]
        compute_density = lambda x: jaxops.histogramdd(x, 1, ranges, density=True)[0].ravel()
        self.assert_eager_and_jit_equal(
            compute_density, np.zeros((1, 4), np.float32), expected=[1], rtol=1e-6
        )

    def test_histogramdd_matches_numpy(self):
        x, weights = self.rng.standard_normal((500, 2)), self.rng.random(500)
        expected, edges = np.histogramdd(x, (3, 4), density=True, weights=weights)
        with jax.enable_x64(True):
            actual, actual_edges = jaxops.histogramdd(x, (3, 4), density=True, weights=weights)
        self.assert_arrays_equal(actual, expected, rtol=1e-12)
        self.assertIsInstance(actual_edges, list)
        self.assert_arrays_equal(actual_edges, tuple(edges))

    def test_histogramdd_accepts_traced_ranges(self):
        x = self.rng.random((50, 2), np.float32)
        count_values = lambda ranges: jaxops.histogramdd(x, 2, ranges)[0]
        ranges = np.array([[0, 1], [0, 0.5]], np.float32)
        self.assert_eager_and_jit_equal(
            count_values, ranges, expected=np.histogramdd(x, 2, ranges)[0], dtype=np.int32
        )

    @parameterized.parameters(jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, jnp.uint4)
    def test_4_bit_and_8_bit_dtypes_match_numpy(self, dtype):
        x = np.resize([0, 1, 2, 3, 4, 6], FAST_PATH_LENGTH)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, 3), x.astype(dtype), expected=np.histogram(x, 3)[0]
        )

    @parameterized.parameters(
        ((100, -3, 3),), ((100_000,),), ((np.geomspace(0.01, 9, 40, dtype="f4"),),)
    )
    def test_input_of_many_blocks_matches_numpy(self, spec):
        x = self.rng.standard_normal(1_200_007, np.float32)
        self.assert_arrays_equal(
            jaxops.histogram(x, *spec), np.histogram(x, spec[0], spec[1:] or None)[0]
        )


if __name__ == "__main__":
    absltest.main()
