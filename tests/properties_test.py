"""Seeded property tests. `JAXOPS_EXAMPLES` sets how many examples each one draws.

Shapes come from short lists, since each new one costs a compilation; values do not.
"""

import contextlib
import operator
import os
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import jaxops

EXAMPLE_COUNT = int(os.environ.get("JAXOPS_EXAMPLES", 40))
REAL_DTYPES = support.INTEGER_DTYPES + support.FLOAT_DTYPES
SEARCH_LENGTH, FAST_PATH_LENGTH = (
    24,
    2100,
)  # the XLA implementation tries the fast path only on the second


def draw_examples(examples=EXAMPLE_COUNT):
    apply_settings = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: apply_settings(given(data=st.data())(test))


def make_scalar_strategy(dtype):
    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        near = (st.integers(max(low, c - 4), min(high, c + 4)) for c in (low, 0, high))
        return st.one_of(st.integers(low, high), *near)
    info = jnp.finfo(dtype)
    special = [
        float(v) * s for v in (0, info.smallest_subnormal, info.tiny, info.max) for s in (1, -1)
    ]
    return st.floats(width=32 if dtype.kind == "V" else 8 * dtype.itemsize) | st.sampled_from(
        special
    )


def draw_array(data, dtype, shape=SEARCH_LENGTH, elements=None):
    values = data.draw(
        st.lists(
            make_scalar_strategy(dtype) if elements is None else elements, min_size=1, max_size=12
        )
    )
    with np.errstate(over="ignore"):
        return np.resize(np.array(values, dtype), shape)


def add_values_near_edges(x, edges, length):
    """Returns `x` and the values of its dtype that are equal or adjacent to each edge."""
    if x.dtype.kind in "iu":
        info = np.iinfo(x.dtype)
        integer_edges = [int(min(max(e, info.min), info.max)) for e in edges]
        near = np.array(
            [min(max(e + d, info.min), info.max) for e in integer_edges for d in (-1, 0, 1)],
            x.dtype,
        )
    else:
        with np.errstate(all="ignore"):
            rounded_edges, inf = np.asarray(edges).astype(x.dtype), np.array(np.inf, x.dtype)
            near = np.concatenate(
                [rounded_edges, np.nextafter(rounded_edges, inf), np.nextafter(rounded_edges, -inf)]
            )
    return np.resize(np.concatenate([near, x]), max(length, near.size + x.size))


@support.parameterize_backends
class CountingTest(support.TestCase):
    """Kernels run slowly here, so each backend draws few examples; `BinningTest` draws many."""

    @support.parameterize_dtypes([np.dtype(t) for t in ("i1", "u4", "i8")])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_weighted_ids_match_oracle(self, dtype, data):
        ids = draw_array(data, dtype, (2, 131), make_scalar_strategy(dtype) | st.integers(0, 5))
        weights = draw_array(data, np.dtype(np.int16), 131)
        where = draw_array(data, np.dtype(bool), (2, 131), st.booleans())
        with support.enable_x64_for(dtype):
            actual = jaxops.number_count(
                ids, 5, weights=weights, where=where, axis=1, **self.implementation_kwargs
            )
            self.assert_arrays_equal(
                actual, oracles.count_ids(ids, 5, weights=weights, where=where, axis=1)
            )

    @support.parameterize_dtypes([np.dtype(t) for t in (jnp.bfloat16, "f4", "f8", "i4", "u8")])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_automatic_range_matches_oracle(self, dtype, data):
        x = draw_array(data, dtype, FAST_PATH_LENGTH)
        with support.enable_x64_for(dtype):
            spec = 5 if dtype.kind in "iu" else jaxops.histogram_bin_edges(x, 5)
            self.assert_arrays_equal(
                jaxops.histogram(x, 5, **self.implementation_kwargs),
                oracles.compute_histogram(x, spec),
            )


class BinningTest(support.TestCase):
    is_sampled = True

    @parameterized.product(
        dtype=support.FLOAT_DTYPES, sizes=[(3, SEARCH_LENGTH), (40, FAST_PATH_LENGTH)]
    )
    @draw_examples()
    def test_floats_agree_with_their_edges_and_with_numpy(self, dtype, sizes, data):
        bins, length = sizes
        finite = (make_scalar_strategy(dtype) | st.floats()).filter(np.isfinite)
        low, high = sorted(data.draw(st.tuples(finite, finite)))
        assume(low < high)
        x = draw_array(data, dtype)
        with support.enable_x64_for(dtype):
            edges = np.asarray(jaxops.histogram_bin_edges(x, bins, low, high))
            x = add_values_near_edges(x, edges, length)
            self.assert_arrays_equal(
                jaxops.histogram(x, bins, low, high), oracles.compute_histogram(x, edges)
            )
        self.assertTrue(np.isfinite(edges).all() and (edges[1:] >= edges[:-1]).all())
        self.assert_edges_match_numpy(edges, np.zeros(0, edges.dtype), (low, high))

    @parameterized.product(dtype=support.FLOAT_DTYPES[2:], bins=[1, 3, 40])
    @draw_examples()
    def test_automatic_range_contains_every_finite_value(self, dtype, bins, data):
        x = draw_array(data, dtype)
        with support.enable_x64_for(dtype):
            edges = np.asarray(jaxops.histogram_bin_edges(x, bins))
            self.assertEqual(jaxops.histogram(x, bins).sum(), np.isfinite(x).sum())
        self.assert_edges_match_numpy(edges, x[np.isfinite(x)], None)

    def assert_edges_match_numpy(self, edges, x, value_range):
        """Compares with exact edges up to rounding, and bitwise with NumPy's where it has any."""
        info, bin_count = np.finfo(x.dtype), edges.size - 1
        bounds = value_range or ((x.min(), x.max()) if x.size else (0, 1))
        low, high = (Fraction(float(bound)) for bound in bounds)
        if low == high:
            low, high = low - Fraction(1, 2), high + Fraction(1, 2)
        exact_edges = [float(low + (high - low) * i / bin_count) for i in range(bin_count + 1)]
        exact_edges = np.clip(exact_edges, -float(info.max), float(info.max))
        tolerance = 4 * float(info.eps) * float(max(-low, high))
        tolerance += bin_count * float(info.smallest_subnormal)
        np.testing.assert_allclose(edges.astype(np.float64), exact_edges, rtol=0, atol=tolerance)
        # NumPy raises for edges that coincide, overflows, and rounds subnormal widths differently.
        with np.errstate(all="ignore"), contextlib.suppress(ValueError):
            expected = np.histogram_bin_edges(x, bin_count, value_range)
            if np.isfinite(expected).all() and np.diff(expected).min() >= 2 * info.tiny:
                self.assert_arrays_equal(edges + 0.0, expected + 0.0)  # -0.0 bins as 0.0 does

    @parameterized.product(
        dtype=support.INTEGER_DTYPES, sizes=[(3, SEARCH_LENGTH), (40, FAST_PATH_LENGTH)]
    )
    @draw_examples()
    def test_integers_agree_with_exact_rationals(self, dtype, sizes, data):
        bins, length = sizes
        integral_floats = st.floats(allow_nan=False, allow_infinity=False).map(np.floor).map(float)
        bound = make_scalar_strategy(dtype) | st.integers(-(2**100), 2**100) | integral_floats
        low, high = sorted(data.draw(st.tuples(bound, bound)))
        edges = [int(low) + (int(high) - int(low)) * k // bins for k in range(bins + 1)]
        x = add_values_near_edges(draw_array(data, dtype), edges, length)
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(
                jaxops.histogram(x, bins, low, high), oracles.compute_histogram(x, bins, low, high)
            )

    @parameterized.product(
        dtype=REAL_DTYPES, edge_dtype=[np.dtype(t) for t in ("f4", "f8", "i8", "u8")]
    )
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_explicit_edges_compare_exactly(self, dtype, edge_dtype, data):
        edges = np.sort(
            draw_array(
                data, edge_dtype, 21, make_scalar_strategy(edge_dtype).filter(lambda v: v == v)
            )
        )
        x = add_values_near_edges(draw_array(data, dtype), edges.tolist(), SEARCH_LENGTH)
        # As in NumPy, floats are compared with integer edges in float64.
        compared = edges if dtype.kind in "iu" else edges.astype(np.float64)
        with support.enable_x64_for(dtype, edge_dtype):
            self.assert_arrays_equal(
                jaxops.histogram(x, edges), oracles.compute_histogram(x, compared)
            )

    @support.parameterize_dtypes([np.dtype("f4"), np.dtype("i4")])
    @draw_examples()
    def test_histogramdd_and_streaming_bin_as_histogram_does(self, dtype, data):
        x = draw_array(data, dtype, (FAST_PATH_LENGTH, 2))
        bound = st.floats(-1e12, 1e12) | st.integers(-9, 9)
        low, high = sorted(data.draw(st.lists(bound, min_size=2, max_size=2, unique=True)))
        expected = jaxops.histogram(x[:, 1], 6, low, high)
        joint = jaxops.histogramdd(
            x, [[-np.inf, np.inf], 6], [None, (low, high)], where=x[:, 0] == x[:, 0]
        )[0]
        self.assert_arrays_equal(
            joint[0], jaxops.histogram(x[:, 1], 6, low, high, where=x[:, 0] == x[:, 0])
        )
        state = jaxops.StreamingHistogram.empty(6, low, high).add(x[:, 1])
        self.assert_arrays_equal(state.to_numpy()[0], expected, dtype=np.int64)
        self.assertEqual(
            sum(t.to_numpy().sum() for t in (state.counts, state.below, state.above, state.nans)),
            FAST_PATH_LENGTH,
        )


class OtherOpsTest(support.TestCase):
    @support.parameterize_dtypes(REAL_DTYPES)
    @draw_examples()
    def test_runs_match_oracle(self, dtype, data):
        pool = draw_array(data, dtype, 3)
        x = pool[data.draw(st.lists(st.integers(0, 2), min_size=70, max_size=70))]
        where = draw_array(data, np.dtype(bool), 70, st.sampled_from([True, True, False]))
        with support.enable_x64_for(dtype):
            actual = jaxops.run_length_encode(x, size=30, where=where)
            unique = jaxops.unique_consecutive(x, True, True, size=30)
            self.assert_arrays_equal(actual, oracles.encode_runs(x, 30, where))
            self.assert_arrays_equal(
                unique, operator.itemgetter(0, 3, 1)(oracles.encode_runs(x, 30))
            )

    @support.parameterize_dtypes(support.INTEGER_DTYPES)
    @draw_examples()
    def test_id_ops_match_oracles(self, dtype, data):
        ids = draw_array(data, dtype, 33, make_scalar_strategy(dtype) | st.integers(0, 4))
        capacity = data.draw(st.lists(st.integers(0, 12), min_size=4, max_size=4))
        bin_indices = oracles.map_ids_to_bins(ids, 4)
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(
                jaxops.group_by(ids, 4, capacity=capacity), oracles.group_ids(ids, 4, capacity)
            )
            self.assert_arrays_equal(
                jaxops.one_hot(ids, 4, allow_out_of_range=True),
                np.eye(5, 4, dtype=np.float32)[bin_indices],
            )
            self.assert_arrays_equal(
                jaxops.bincount(ids, length=4), oracles.accumulate_bins(bin_indices, 4)
            )
            self.assert_arrays_equal(
                jaxops.joint_count((ids, ids[::-1]), (4, 4)),
                oracles.count_joint_bins([bin_indices, bin_indices[::-1]], (4, 4)),
            )

    @support.parameterize_dtypes(REAL_DTYPES)
    @draw_examples()
    def test_comparisons_match_numpy(self, dtype, data):
        x, y = draw_array(data, dtype, (12, 1)), draw_array(data, dtype, 12)
        number = data.draw(make_scalar_strategy(dtype))
        with support.enable_x64_for(dtype), np.errstate(all="ignore"):
            for op, relation in ((jaxops.less_than, operator.lt), (jaxops.not_equal, operator.ne)):
                self.assert_arrays_equal(op(x, y), relation(x, y))
                self.assert_arrays_equal(op(number, y), relation(np.array(number, dtype), y))

    @draw_examples()
    def test_tally_matches_int64_sum(self, data):
        steps, total = draw_array(data, np.dtype(np.uint32), (9, 2)), jaxops.Tally.zeros(2)
        for step in steps:
            total = total.add(step)
        self.assert_arrays_equal(total.merge(total).to_numpy(), 2 * steps.sum(0, np.int64))


if __name__ == "__main__":
    absltest.main()
