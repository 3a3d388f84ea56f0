"""`Tally` and `StreamingHistogram`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from jax import lax

from jaxops import StreamingHistogram, Tally

TIMESTAMPS = 1.7e9 + np.arange(600)
VALUES = np.array([-1, 1, 3, 3, 7, 9, 9, np.nan], np.float32)
# Both have the edges [0, 2, 4, 6, 8].
parameterize_bin_specs = parameterized.named_parameters(
    ("bounds", (4, 0, 8)), ("edges", ([0.0, 2, 4, 6, 8],))
)


def add_leaves(a, b):
    return jax.tree.map(jnp.add, a, b)


def sum_replicas(total, replica_count, collective=lax.psum):
    reduce = lambda _: collective(total, "replicas")
    return jax.vmap(reduce, out_axes=None, axis_name="replicas")(jnp.zeros(replica_count))


def cast_leaves(total, dtype):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), total)


def call_eagerly_and_jitted(function, *arguments):
    return function(*arguments), jax.jit(function)(*arguments)


class _TotalsTestCase(support.TestCase):
    def assert_flagged(self, total):
        self.assertRaisesRegex(ValueError, "flagged", total.to_numpy)

    def assert_histogram_has_values(self, histogram, copy_count):
        """Checks that `histogram` has the edges [0, 2, 4, 6, 8] and that many copies of VALUES."""
        self.assert_arrays_equal(histogram.to_numpy()[1], [0, 2, 4, 6, 8])
        totals = histogram.below, histogram.counts, histogram.above, histogram.nans
        actual = np.hstack([total.to_numpy() for total in totals])
        self.assert_arrays_equal(actual, copy_count * np.array([1, 1, 2, 0, 1, 2, 1]))


class TallyTest(_TotalsTestCase):
    def test_total_exceeds_2_to_the_32_inside_scan(self):
        steps = self.rng.integers(0, 2**31, (1000, 3), np.int32)
        total = lax.scan(lambda t, counts: (t.add(counts), None), Tally.zeros(3), steps)[0]
        self.assert_arrays_equal(total.to_numpy(), steps.sum(0, np.int64))
        self.assertEqual(total.to_numpy().dtype, np.int64)

    @support.parameterize_dtypes(support.INTEGER_DTYPES)
    def test_largest_count_of_each_dtype_is_exact(self, dtype):
        max_count = min(int(np.iinfo(dtype).max), 2**62 - 1)
        with support.enable_x64_for(dtype):
            total = Tally.zeros(()).add(np.array(max_count, dtype)).add(np.array(max_count, dtype))
        self.assertEqual(total.to_numpy(), 2 * max_count)

    def test_is_exact_up_to_2_to_the_63_and_flagged_after(self):
        power, total = Tally.zeros(()).add(1), Tally.zeros(())
        for _ in range(63):
            power, total = power.merge(power), total.merge(power)
        self.assertEqual(total.to_numpy(), 2**63 - 1)
        for overflowed in (total.add(1), power.merge(power)):
            self.assert_flagged(overflowed)

    def test_a_traced_negative_count_stays_flagged(self):
        flagged = jax.jit(Tally.add)(Tally.zeros(2), jnp.array([1, -1]))
        for later in (
            flagged.add(jnp.array([5, 5])),
            flagged.merge(flagged),
            Tally.zeros(2).merge(flagged),
        ):
            self.assert_flagged(later)

    def test_vmap_gives_a_stack_of_tallies(self):
        total = jax.vmap(lambda c: Tally.zeros(2).add(c).add(c))(jnp.full((3, 2), 2**31 - 1))
        self.assert_arrays_equal(total.to_numpy(), np.full((3, 2), 2**32 - 2))

    @parameterized.parameters(3_000_000_000, 2**63 - 1, np.uint64(2**40), (np.array(2**40),))
    def test_concrete_64_bit_counts_are_exact_with_x64_off(self, count):
        for total in call_eagerly_and_jitted(lambda total: total.add(count), Tally.zeros()):
            self.assertEqual(total.to_numpy(), count)

    def test_int64_jax_array_is_exact_outside_enable_x64(self):
        with jax.enable_x64(True):
            count = jnp.array(2**40 + 1)
        self.assertEqual(Tally.zeros().add(count).to_numpy(), 2**40 + 1)

    def test_axis_name_sums_without_overflow(self):
        add = jax.vmap(lambda c: Tally.zeros().add(5).add(c, axis_name="i"), axis_name="i")
        counts = jnp.full(8, 2**31 - 1)
        for total in call_eagerly_and_jitted(add, counts):
            self.assert_arrays_equal(total.to_numpy(), [8 * (2**31 - 1) + 5] * 8)
        self.assert_arrays_equal(add(counts.at[3].set(-1)).to_array(), [np.nan] * 8)

    def test_to_array_is_nan_only_where_flagged(self):
        total = jax.jit(Tally.add)(
            Tally.zeros(3).add(np.array([2**40, 1, 0])), np.int32([0, 2, -1])
        )
        expected = np.float32([2**40, 3, np.nan])
        self.assert_eager_and_jit_equal(Tally.to_array, total, expected=expected)
        self.assert_arrays_equal(total.to_array(jnp.bfloat16), expected.astype(jnp.bfloat16))

    def test_numpy_functions_see_the_totals(self):
        total = Tally.zeros(3).add(np.array([1, 2**40, 2]))
        self.assert_arrays_equal(np.asarray(total), [1, 2**40, 2], dtype=np.int64)
        self.assert_arrays_equal(np.asarray(total, float), [1, 2**40, 2], dtype=np.float64)
        self.assertEqual(np.argmax(total), 1)

    def test_plus_adds_tallies_and_counts_and_broadcasts(self):
        add = lambda total, counts: sum([total, total[0]]) + counts + 2**40
        start = Tally.zeros(2) + np.array([2**33, 1])
        for total in call_eagerly_and_jitted(add, start, np.int32([0, 1])):
            self.assert_arrays_equal(total.to_numpy(), 2**40 + np.array([2**34, 2**33 + 2]))

    @parameterized.parameters(
        (key,) for key in (1, (0, -1), (..., 1), np.s_[None, 1:], ([1, 0], 2), np.eye(2, 3) > 0)
    )
    def test_indexing_matches_numpy(self, key):
        counts = 2**40 + np.arange(6).reshape(2, 3)
        for total in call_eagerly_and_jitted(lambda t: t[key], Tally.zeros((2, 3)).add(counts)):
            self.assertEqual(total.shape, counts[key].shape)
            self.assert_arrays_equal(total.to_numpy(), counts[key])

    def test_an_index_out_of_bounds_raises_or_if_traced_is_flagged(self):
        total = Tally.zeros(2).add(np.int32([5, 6]))
        for key in (2, -3, (0, 0)):
            self.assertRaises(IndexError, total.__getitem__, key)
        selected = jax.jit(Tally.__getitem__)(total, np.int32([-1, 2]))
        self.assert_arrays_equal(selected.to_array(), [6, np.nan])

    def test_totals_convert_to_python_numbers(self):
        total = Tally.zeros(2).add(np.array([2**62 + 1, 0]))
        self.assertEqual([int(x) for x in total], [2**62 + 1, 0])
        self.assertEqual([bool(x) for x in total], [True, False])
        self.assertEqual((len(total), float(total[0])), (2, 2.0**62))

    def test_repr_shows_the_totals_or_else_the_leaf(self):
        total = jax.jit(Tally.add)(Tally.zeros(2) + 2**40, np.int32([1, -1]))
        self.assertEqual(repr(total), "Tally([1099511627777, flagged])")
        self.assertEqual(repr(total[0]), "Tally(1099511627777)")
        self.assertEqual(repr(jax.tree.map(jnp.shape, total)), "Tally(words=(2, 5))")
        jax.eval_shape(lambda traced: self.assertIn("uint32[2,5]", repr(traced)), total)

    def test_low_and_high_are_the_words_of_the_total(self):
        total = Tally.zeros().add(5 * 2**32 + 7)
        get_words = lambda total: (total.low, total.high)
        self.assert_eager_and_jit_equal(get_words, total, expected=(7, 5), dtype=np.uint32)

    def test_reset_clears_totals_and_flags(self):
        flagged = jax.jit(Tally.add)(Tally.zeros(2), jnp.array([1, -1]))
        for total in call_eagerly_and_jitted(Tally.reset, flagged):
            self.assert_arrays_equal(total.to_numpy(), [0, 0])


class StreamingHistogramTest(_TotalsTestCase):
    @parameterized.product(spec=[(50, 0, 14), ([0, 1, 2.5, 9],)], dtype=[np.float32, np.int8])
    def test_a_scan_bins_as_histogram_does(self, spec, dtype):
        x = (self.rng.integers(-8, 70, (6, 500)) / 4).astype(dtype)
        step = lambda state, row: (state.add(row, where=row != 3), None)
        state = lax.scan(step, StreamingHistogram.empty(*spec), x)[0]
        counts, edges = state.merge(state).to_numpy()
        self.assert_arrays_equal(counts, 2 * oracles.compute_histogram(x, *spec, where=x != 3))
        self.assert_arrays_equal(
            edges, np.histogram_bin_edges(np.zeros(0), spec[0], spec[1:] or None)
        )
        self.assert_arrays_equal(
            (state.below.to_numpy(), state.above.to_numpy()), ((x < 0).sum(), (x > edges[-1]).sum())
        )

    @parameterized.parameters(
        (0.25, 0.75, [2, 0, 1]), (2**40, 2**41, [3, 0, 0]), (-(2**41), -(2**40), [0, 0, 3])
    )
    def test_range_without_an_integer_of_the_dtype_counts_outliers(self, low, high, expected):
        state = StreamingHistogram.empty(1, low, high).add(np.array([-(2**31), 0, 2**31 - 1]))
        self.assert_arrays_equal(
            [t.to_numpy().sum() for t in (state.below, state.counts, state.above)], expected
        )

    def test_quantiles_interpolate_within_bins(self):
        state = StreamingHistogram.empty(4, 0, 8).add(np.array([2.5, 3, 3, 7, np.nan]))
        q = np.array([[0, 0.375, 0.75], [0.875, 1, 0.25]])
        self.assert_eager_and_jit_equal(
            StreamingHistogram.quantile, state, q, expected=[[2, 3, 4], [7, 8, 8 / 3]], rtol=1e-6
        )
        wider = state.add(np.array([-1, 9, 9, 9]))
        self.assert_arrays_equal(
            wider.quantile([0, 0.1, 0.625, 0.7]), [-np.inf, -np.inf, 8, np.inf]
        )
        self.assert_arrays_equal(StreamingHistogram.empty(4, 0, 8).quantile(0.5), np.nan)
        self.assert_arrays_equal(
            jax.jit(state.quantile)(jnp.array([-0.1, 1.0, 50])), [np.nan, 8, np.nan]
        )

    def test_float32_q_means_its_decimal(self):
        """float32(0.7) is 0.699999988, whose rank is 12 elements lower here."""
        state = StreamingHistogram.empty([0, 1, 2, 3])
        for value, count in ((0.5, 699_999_995), (1.5, 10), (2.5, 299_999_995)):
            unit = StreamingHistogram.empty([0, 1, 2, 3]).add(np.array([value]))
            totals = Tally.zeros(6).add(count * Tally(unit.words).to_numpy())
            state = state.merge(dataclasses.replace(unit, words=totals.words))
        quantile = StreamingHistogram.quantile
        self.assert_eager_and_jit_equal(quantile, state, jnp.float32(0.7), expected=1.5, rtol=1e-6)

    def test_quantiles_have_the_default_float_dtype_as_argument_or_closure(self):
        histogram, x = StreamingHistogram.empty(4, 0, 8).add(VALUES[1:5]), jnp.float32(1)
        clip = lambda h, x: lax.max(x, h.quantile(0.9))
        expected = np.float32(7.2)
        self.assert_eager_and_jit_equal(clip, histogram, x, expected=expected)
        self.assert_arrays_equal(jax.jit(lambda x: clip(histogram, x))(x), expected)
        self.assertEqual(StreamingHistogram.logarithmic(0.5).quantile(0.5).dtype, np.float32)
        with jax.enable_x64(True):
            self.assert_arrays_equal(histogram.quantile(0.5), 3.0, dtype=np.float64)

    @parameterized.parameters(
        ((2, 1.7e9, 1.7e9 + 2), 1.7e9 + 1, np.float64),
        (([1_700_000_000, 1_700_000_001, 1_700_000_002],), 1.7e9 + 1, np.float64),
        ((2, 0, 2e300), 1e300, np.float64),
        (([0, 1e-42, 1],), 1e-42, np.float64),
        (([-np.inf, 1, 1],), 1, np.float32),
    )
    def test_quantiles_are_float64_if_float32_cannot_resolve_concrete_bins(self, bins, edge, dtype):
        histogram = StreamingHistogram.empty(*bins).add(np.float64([edge]))
        self.assert_eager_and_jit_equal(histogram.quantile, 0.0, expected=edge, dtype=dtype)
        self.assertEqual(jax.eval_shape(lambda h: h.quantile(0), histogram).dtype, np.float32)

    def test_quantiles_are_within_one_bin_of_numpy(self):
        x, q = self.rng.standard_normal(100_000), np.linspace(0.01, 0.99, 21)
        actual = StreamingHistogram.empty(1000, -5, 5).add(x).quantile(q)
        np.testing.assert_allclose(actual, np.quantile(x, q), atol=0.01)

    def test_quantile_resolves_one_value_in_2_to_the_40(self):
        state = StreamingHistogram.empty([0, 1, np.inf]).add(np.array([0.5]))
        for _ in range(40):
            state = state.merge(state)
        self.assert_arrays_equal(
            state.add(np.array([5.0])).quantile([0.5, 1]), [0.5, np.inf], rtol=1e-6
        )

    def test_merging_other_edges_under_jit_is_flagged(self):
        a, b = (StreamingHistogram.empty(2, 0, high).add(np.ones(1)) for high in (1, 1 + 1e-12))
        merged = jax.jit(StreamingHistogram.merge)(a, b).add(np.ones(1))
        self.assert_flagged(merged)
        self.assert_arrays_equal(merged.quantile(0.5), np.nan)

    def test_equal_bins_merge_regardless_of_argument_types(self):
        empty = StreamingHistogram.empty
        for a, b in (
            (empty(2, 0, 2), jax.jit(lambda low: empty(2, low, 2.0))(-0.0)),
            (empty([0, 1, 2]), empty([0.0, 1, 2])),
        ):
            self.assert_arrays_equal(a.merge(b.add(np.ones(3))).to_numpy()[0], [0, 3])

    @parameterized.parameters((1.0, 1.0), (2.0, 1.0), (0.0, np.inf))
    def test_invalid_traced_bounds_are_flagged(self, low, high):
        state = jax.jit(lambda *ends: StreamingHistogram.empty(2, *ends))(low, high)
        self.assert_flagged(state)
        self.assert_flagged(state.reset())
        self.assert_arrays_equal(state.edges, [np.nan] * 3)

    def test_vmap_over_bounds_gives_a_stack_of_histograms(self):
        x, highs = np.array([0.5, 1.5, 3.5]), np.array([2.0, 4.0])
        stack = jax.vmap(lambda high: StreamingHistogram.empty(2, 0, high).add(x))(highs)
        self.assert_arrays_equal(stack.to_numpy(), ([[1, 1], [2, 1]], [[0, 1, 2], [0, 2, 4]]))

    def test_histograms_with_different_concrete_bounds_stack_and_share_a_program(self):
        histograms = [StreamingHistogram.empty(2, 0, high) for high in (2, 4.0)]
        x = jnp.array([0.5, 1.5, 3.5])
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *histograms)
        self.assert_arrays_equal(
            jax.vmap(lambda h: h.add(x))(stack).to_numpy()[0], [[1, 1], [2, 1]]
        )
        histograms[0].add(x)
        with jax.no_tracing():
            histograms[1].add(x)

    @parameterized.parameters(
        (0.1, 0.7), (-1e-40, 3e-41), (-1e300, 1e300), (-1e-310, 1e-309), (2**62, 2**62 + 1)
    )
    def test_traced_and_concrete_bounds_give_equal_leaves(self, low, high):
        with jax.enable_x64(True):
            traced = jax.jit(lambda *bounds: StreamingHistogram.empty(7, *bounds))(low, high)
        concrete = StreamingHistogram.empty(7, low, high)
        self.assert_arrays_equal(traced.encoded_bounds, concrete.encoded_bounds)

    def test_invalid_bounds_on_one_replica_flag_every_replica(self):
        count = lambda high: StreamingHistogram.empty(4, 0, high).add(VALUES, axis_name="i").counts
        totals = jax.vmap(count, axis_name="i")(jnp.array([8, np.nan]))
        self.assert_arrays_equal(totals.to_array(), np.full((2, 4), np.nan))

    def test_python_edges_beside_a_traced_edge_keep_their_full_width(self):
        create = jax.jit(lambda first: StreamingHistogram.empty([first, 1.7e9 + 1]))
        self.assert_arrays_equal(create(0.0).to_numpy()[1], [0, 1.7e9 + 1])

    def test_traced_edges_bin_as_concrete_edges(self):
        count = jax.jit(lambda edges: StreamingHistogram.empty(edges).add(VALUES))
        self.assert_histogram_has_values(count(jnp.arange(0, 9, 2)), 1)
        self.assert_flagged(count(jnp.arange(8, -1, -2)))

    @parameterized.parameters(
        (np.int32, [1_700_000_000, 1_700_000_060, 1_700_000_120, np.inf], [60, 60, 480]),
        (np.int32, [0, 1_700_000_001, 3 * 10**9, 5 * 10**9], [1, 599, 0]),
        (np.float32, [0, 1_700_000_001.0, 1_700_000_129.0], [65, 127]),
    )
    def test_edges_keep_their_full_width_with_x64_off(self, dtype, edges, expected):
        empty, x = StreamingHistogram.empty(edges), TIMESTAMPS.astype(dtype)
        for histogram in call_eagerly_and_jitted(StreamingHistogram.add, empty, x):
            self.assert_arrays_equal(histogram.to_numpy()[0], expected)
            self.assert_arrays_equal(histogram.edges, edges, dtype=np.array(edges).dtype)

    def test_concrete_64_bit_data_keeps_its_full_width_with_x64_off(self):
        by_bounds = StreamingHistogram.empty(10, 1.7e9, 1.7e9 + 600)
        for histogram in call_eagerly_and_jitted(lambda h: h.add(TIMESTAMPS), by_bounds):
            self.assert_arrays_equal(histogram.to_numpy(), ([60] * 10, 1.7e9 + 60 * np.arange(11)))
            self.assert_arrays_equal(histogram.quantile(0.5), 1.7e9 + 300, dtype=np.float64)
        edges = np.uint64([2**63, 2**63 + 1, 2**64 - 1])
        by_edges = StreamingHistogram.empty(edges)
        for histogram in call_eagerly_and_jitted(lambda h: h.add(edges - np.uint64(1)), by_edges):
            self.assert_arrays_equal(histogram.to_numpy(), ([1, 1], edges))

    @parameterized.parameters((0.99, 1), (0.07, 93), (0.3, 70))
    def test_rounding_of_q_does_not_select_the_next_bin(self, q, above_count):
        x = np.float32(np.arange(100) < above_count) * 5
        histogram = StreamingHistogram.empty(1, 0, 1).add(x)
        self.assert_eager_and_jit_equal(StreamingHistogram.quantile, histogram, q, expected=1)
        self.assert_eager_and_jit_equal(lambda h: h.quantile(q), histogram, expected=1)

    def test_concrete_q_keeps_its_full_width_with_x64_off(self):
        histogram = StreamingHistogram.empty(1, 0, 1).add(np.float32([0.5]))
        histogram = sum_replicas(sum_replicas(histogram, 2**16).add(np.zeros(0, "f4")), 2**16)
        histogram = histogram.add(np.float32([5]))
        get_tail = lambda h: h.quantile([1 - 2**-31, 1 - 2**-33])
        self.assert_eager_and_jit_equal(get_tail, histogram, expected=[1, np.inf], rtol=1e-6)

    def test_given_edges_keep_their_dtype(self):
        self.assertEqual(StreamingHistogram.empty([0, 1]).edges.dtype, np.int32)
        self.assertEqual(StreamingHistogram.empty(VALUES[:2]).edges.dtype, np.float32)

    @parameterize_bin_specs
    def test_reset_keeps_the_bins(self, spec):
        histogram = sum_replicas(StreamingHistogram.empty(*spec).add(VALUES), 3)
        for empty in call_eagerly_and_jitted(StreamingHistogram.reset, histogram):
            self.assert_histogram_has_values(empty.add(VALUES), 1)

    @parameterized.product(spec=[(4, 0.1, 8), ([0, 5 * 10**9],), ([0.1, 0.2],)])
    def test_leaves_do_not_depend_on_x64(self, spec):
        make_leaves = lambda: jax.tree.leaves(StreamingHistogram.empty(*spec).add(VALUES))
        with jax.enable_x64(True):
            expected = tuple(make_leaves())
        self.assert_arrays_equal(make_leaves(), expected, dtype=np.uint32)


class LogarithmicTest(_TotalsTestCase):
    @parameterized.parameters(0.5, 0.01, 0.001)
    def test_quantiles_are_within_relative_error(self, relative_error):
        x = 10 ** self.rng.uniform(-11.9, 11.9, 4096) * self.rng.choice([-1, 1], 4096)
        x, q = x.astype(np.float32), np.arange(1025) / 1024
        histogram = StreamingHistogram.logarithmic(relative_error).add(x)
        expected = np.quantile(x, q, method="inverted_cdf").astype(np.float64)
        for actual in call_eagerly_and_jitted(StreamingHistogram.quantile, histogram, q):
            errors = abs(np.asarray(actual) / expected - 1)
            self.assertBetween(errors.max(), 0.9 * relative_error, relative_error)

    def test_the_rank_is_exact_where_the_float_product_exceeds_an_integer(self):
        histogram = StreamingHistogram.logarithmic(0.1, 0.25, 64).add(2.0 ** np.arange(25))
        self.assertGreater(0.28 * 25, 7)
        get_quantile = lambda h: h.quantile(0.28)
        self.assert_eager_and_jit_equal(get_quantile, histogram, expected=64, rtol=0.1)

    def test_values_at_and_near_every_edge_are_within_relative_error(self):
        empty = StreamingHistogram.logarithmic(0.1, 0.25, 64)
        edges = empty.to_numpy()[1]
        x = np.concatenate([edges, np.nextafter(edges, 0), [-0.25]])
        x = np.sort(x[abs(x) >= 0.25])
        actual = empty.add(x).quantile((np.arange(x.size) + 0.5) / x.size)
        np.testing.assert_allclose(actual, x, rtol=0.1, atol=0)

    def test_magnitudes_outside_the_limits_give_zero_or_infinity(self):
        x = np.float32([-65, -0.24, -0.0, 0.24, 65, np.nan])
        histogram = StreamingHistogram.logarithmic(0.1, 0.25, 64).add(x)
        get_quantiles = lambda h: h.quantile([0.1, 0.3, 0.5, 0.7, 0.9])
        self.assert_eager_and_jit_equal(
            get_quantiles, histogram, expected=[-np.inf, 0, 0, 0, np.inf]
        )

    def test_psum_and_restoring_keep_the_logarithmic_estimate(self):
        histogram = StreamingHistogram.logarithmic(0.1, 0.25, 64).add(np.int32([0, 0, 7]))
        restored = StreamingHistogram.from_state_dict(sum_replicas(histogram, 3).to_state_dict())
        self.assert_arrays_equal(restored.quantile([0.1, 1]), [0, 7], rtol=0.1)


class LeafArithmeticTest(_TotalsTestCase):
    """What training loops do to the leaves of any metric pytree."""

    uses_llvm_optimizer = False

    def test_psum_in_shard_map_is_exact(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "devices")

        @jax.shard_map(mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P())
        def count(counts, x):
            empty = StreamingHistogram.empty(4, 0, 8)
            tally, histogram = lax.psum((Tally.zeros().add(counts[0]), empty.add(x)), "devices")
            return tally, Tally.zeros().add(counts[0], axis_name="devices"), histogram

        arrays = np.full(8, 10**9, np.int32), np.tile(VALUES, 8)
        for summed, named, histogram in call_eagerly_and_jitted(count, *arrays):
            self.assertEqual((summed.to_numpy(), named.to_numpy()), (8 * 10**9, 8 * 10**9))
            self.assert_histogram_has_values(histogram, 8)

    @parameterized.parameters(3, 65_536)
    def test_psum_of_full_digits_is_exact(self, replica_count):
        counts = np.array([2**47 - 1, 2**32 - 1, 0])
        reduce = lambda total: sum_replicas(total, replica_count)
        for total in call_eagerly_and_jitted(reduce, Tally.zeros(3).add(counts)):
            self.assert_arrays_equal(
                total.add(counts % 2).to_numpy(), replica_count * counts + counts % 2
            )

    @parameterize_bin_specs
    def test_psum_over_65536_replicas_keeps_the_bins_and_repeats(self, spec):
        def reduce_twice(histogram):
            return sum_replicas(sum_replicas(histogram, 65_536).add(VALUES), 65_535)

        for histogram in call_eagerly_and_jitted(
            reduce_twice, StreamingHistogram.empty(*spec).add(VALUES)
        ):
            self.assert_histogram_has_values(histogram, 65_537 * 65_535)

    @parameterized.parameters(65_537, 2**20)
    def test_too_many_terms_are_flagged(self, replica_count):
        self.assert_flagged(sum_replicas(Tally.zeros().add(2**16 - 1), replica_count))
        self.assert_flagged(
            sum_replicas(StreamingHistogram.empty(4, 0, 8).add(VALUES), replica_count)
        )

    @parameterized.parameters(2, 4, 65_536)
    def test_psum_keeps_a_flag_and_flags_an_overflow(self, replica_count):
        self.assert_flagged(sum_replicas(jax.jit(Tally.add)(Tally.zeros(), -1), replica_count))
        self.assert_flagged(sum_replicas(Tally.zeros().add(2**62), replica_count))

    @parameterize_bin_specs
    def test_adding_leaves_merges(self, spec):
        a = Tally.zeros().add(2**32 - 1), StreamingHistogram.empty(*spec).add(VALUES)
        b = tuple(total.merge(total) for total in a)
        for tally, histogram in call_eagerly_and_jitted(add_leaves, a, b):
            self.assertEqual(tally.to_numpy(), 3 * (2**32 - 1))
            self.assert_histogram_has_values(histogram, 3)
            self.assert_histogram_has_values(histogram.merge(a[1]), 4)

    def test_leaves_index_and_sum_along_the_tally_axes(self):
        counts = self.rng.integers(0, 2**60, (3, 2))
        total = Tally.zeros((3, 2)).add(counts)
        self.assert_arrays_equal(jax.tree.map(lambda x: x[1], total).to_numpy(), counts[1])
        self.assert_arrays_equal(jax.tree.map(lambda x: x.sum(0), total).to_numpy(), counts.sum(0))

    def test_adding_leaves_of_different_bins_is_flagged(self):
        # The mean of the bit patterns of 2.0 and 8.0 is that of 4.0.
        a, b = (StreamingHistogram.empty(4, 0, high) for high in (2, 8))
        for histogram in call_eagerly_and_jitted(add_leaves, a, b):
            self.assert_flagged(histogram)
            self.assert_flagged(histogram.reset().add(VALUES))

    def test_one_replica_in_65536_with_different_bins_is_flagged(self):
        majority = sum_replicas(StreamingHistogram.empty(4, 0, 8), 65_535)
        for high in range(9, 30):
            self.assert_flagged(add_leaves(majority, StreamingHistogram.empty(4, 0, high)))

    @parameterize_bin_specs
    def test_zeros_like_is_the_identity_but_has_no_bins(self, spec):
        totals = Tally.zeros().add(5), StreamingHistogram.empty(*spec).add(VALUES)
        zeros = jax.tree.map(jnp.zeros_like, totals)
        self.assert_histogram_has_values(add_leaves(zeros, totals)[1], 1)
        self.assertEqual(zeros[0].add(7).to_numpy(), 7)
        for histogram in call_eagerly_and_jitted(StreamingHistogram.add, zeros[1], VALUES):
            self.assert_flagged(histogram)
            self.assert_flagged(histogram.counts)
            self.assert_flagged(add_leaves(histogram, totals[1]))
            self.assert_arrays_equal(histogram.edges, [np.nan] * 5)
            self.assert_arrays_equal(histogram.quantile(0.5), np.nan)

    def test_pmean_raises_and_is_flagged_if_cast_back(self):
        for total in (Tally.zeros().add(10**9), StreamingHistogram.empty(4, 0, 8).add(VALUES)):
            mean = sum_replicas(total, 3, lax.pmean)
            self.assertRaisesRegex(TypeError, "pmean", mean.to_numpy)
            self.assertRaisesRegex(TypeError, "pmean", jax.jit(lambda t: t.merge(t)), mean)
            self.assert_flagged(cast_leaves(mean, np.uint32))

    @parameterized.product(dtype=[np.int32, np.int64, np.uint64], x64=[False, True])
    def test_leaves_of_a_wide_integer_dtype_keep_the_total(self, dtype, x64):
        totals = Tally.zeros().add(1_200_000_000), StreamingHistogram.empty(4, 0, 8).add(VALUES)
        add = lambda totals: (totals[0].add(1_200_000_000), totals[1].add(VALUES))
        with jax.enable_x64(x64):
            for tally, histogram in call_eagerly_and_jitted(add, cast_leaves(totals, dtype)):
                self.assertEqual(tally.to_numpy(), 2_400_000_000)
                self.assert_histogram_has_values(histogram, 2)

    @parameterized.parameters(np.uint16, jnp.bfloat16)
    def test_leaves_of_a_lossy_dtype_raise_and_are_flagged_if_cast_back(self, dtype):
        for total in (Tally.zeros().add(10**9), StreamingHistogram.empty(4, 0, 8).add(VALUES)):
            self.assertRaises(TypeError, cast_leaves(total, dtype).to_numpy)
            self.assert_flagged(cast_leaves(cast_leaves(total, dtype), np.uint32))

    def test_a_cast_can_turn_a_total_into_another_valid_one(self):
        """docs/totals.md gives this case. No decoder could flag it."""
        cast = cast_leaves(cast_leaves(Tally.zeros().add(256), np.uint8), np.uint32)
        self.assert_arrays_equal(cast.words, Tally.zeros().add(0).words)

    def test_subtracting_leaves_is_flagged(self):
        self.assert_flagged(
            jax.tree.map(jnp.subtract, Tally.zeros().add(2**16), Tally.zeros().add(1))
        )


@support.parameterize_xla_and_mosaic
class ShapedHistogramBackendTest(support.KernelRunTestCase):
    def test_each_index_counts_its_own_elements(self):
        x = self.rng.standard_normal((2, 300, 3), np.float32)
        empty = StreamingHistogram.empty(4, -1, 1, shape=(2, 3))
        histogram = empty.add(x, x != x[0, 0, 0], axis=1, **self.implementation_kwargs)
        x[0, 0, 0] = np.nan
        expected = np.apply_along_axis(
            lambda row: np.histogram(row, 4, (-1, 1))[0], -1, x.swapaxes(1, 2)
        )
        self.assert_arrays_equal(histogram.to_numpy(), (expected, np.linspace(-1, 1, 5)))
        self.assert_arrays_equal(histogram.above.to_numpy(), (x > 1).sum(1))


class ShapedHistogramTest(support.TestCase):
    uses_llvm_optimizer = False

    def test_bins_are_stored_once(self):
        single, shaped = (StreamingHistogram.logarithmic(shape=shape) for shape in ((), (8,)))
        self.assertEqual((single.shape, shaped.shape), ((), (8,)))
        self.assert_arrays_equal(shaped.encoded_edges, single.encoded_edges)

    def test_quantiles_and_gradients_equal_those_of_each_index(self):
        x, q = self.rng.standard_normal((3, 50), np.float32), jnp.array([[0.3, 0.55]])
        shaped = StreamingHistogram.empty(8, -3, 3, shape=3).add(x, axis=1)
        singles = [StreamingHistogram.empty(8, -3, 3).add(row) for row in x]
        evaluate = lambda h: jax.jvp(h.quantile, (q,), (jnp.ones_like(q),))
        expected = tuple(np.stack(y, -1) for y in zip(*map(evaluate, singles), strict=True))
        self.assert_arrays_equal(evaluate(shaped), expected)

    def test_psum_merge_and_reset_of_a_stack(self):
        def add_and_sum(x):
            return lax.psum(StreamingHistogram.empty(2, 0, 2, shape=2).add(x, axis=1), "replicas")

        stack = jax.vmap(add_and_sum, axis_name="replicas")(np.float32([[[0], [1]]] * 3))
        self.assertEqual(stack.shape, (2,))
        self.assert_arrays_equal(stack.merge(stack).counts.to_numpy(), [[[6, 0], [0, 6]]] * 3)
        self.assert_arrays_equal(stack.reset().counts.to_numpy(), np.zeros((3, 2, 2), int))

    def test_different_bins_flag_every_index(self):
        a, b = (StreamingHistogram.empty(2, 0, high, shape=3) for high in (1, 2))
        for total in (jax.tree.map(jnp.add, a, b), jax.jit(StreamingHistogram.merge)(a, b)):
            self.assertTrue(np.isnan(total.counts.to_array()).all())
        stack = jax.vmap(lambda high: StreamingHistogram.empty(2, 0, high))(jnp.ones(3))
        self.assertRaisesRegex(ValueError, "same bins", a.merge, stack)


if __name__ == "__main__":
    absltest.main()
