"""With concrete arguments, x64 changes only the dtype of counts and indices."""

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxops

TIMESTAMPS = 1.7e9 + np.arange(600)
TIMESTAMP_EDGES = [1_700_000_000, 1_700_000_060, 1_700_000_120, np.inf]

# Each takes data, sorted edges of its dtype, and float64 weights.
OPS = {
    "histogram": lambda x, e, w: (jaxops.histogram(x, 4), jaxops.histogram_bin_edges(x, 4)),
    "bounds": lambda x, e, w: jaxops.histogram(x, 3, float(e[0]) - 0.25, e[-1].item()),
    "edges": lambda x, e, w: jaxops.histogramdd(x[:, None], [e.tolist()], weights=w),
    "quantile": lambda x, e, w: jaxops.quantile(x, w - 1, method="higher"),
    "median": lambda x, e, w: (jaxops.median(x), jaxops.quantile(x, 0.3)),
    "moments": lambda x, e, w: [jaxops.segment_reduce(x, w > 1, 2, r) for r in ("mean", "std")],
    "runs": lambda x, e, w: (jaxops.run_length_encode(x), jaxops.unique_consecutive(x, size=4)),
    "unique": lambda x, e, w: (jaxops.unique_all(x), jaxops.masked_select(x, x > e[0])),
    "segments": lambda x, e, w: jaxops.segment_reduce(w, jaxops.histogram_bin_index(x, e), 2),
    "streaming": lambda x, e, w: jaxops.StreamingHistogram.empty(e).add(x).to_numpy(),
    "compare": lambda x, e, w: (jaxops.equal(x, e[1]), jaxops.less_than(x, e[1].item())),
}


def make_neighbours():
    """Returns a strategy for 64-bit values that 32 bits cannot tell apart, and for small ones."""
    offsets = st.lists(st.integers(0, 5), min_size=12, max_size=12)
    return st.builds(lambda c, o: np.uint64([c + i for i in o]), st.integers(0, 2**62), offsets)


class FullWidthTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(*OPS)
    @settings(
        max_examples=20,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(data=st.data())
    def test_x64_changes_no_value_of_uint64(self, name, data):
        """`x64_test.py` has the other dtypes."""
        x = data.draw(make_neighbours())
        arguments = x, np.sort(x)[[0, 5, 11]], 1 + np.arange(12) * 2.0**-40
        if name == "bounds" and not float(arguments[1][0]) - 0.25 <= arguments[1][-1].item():
            arguments[1][0] = 0  # converting the bound to a float rounded it past the other
            arguments[1].sort()
        with jax.enable_x64(True):
            expected = jax.tree.leaves(OPS[name](*arguments))
        for actual, wide in zip(jax.tree.leaves(OPS[name](*arguments)), expected, strict=True):
            self.assertEqual(actual.tolist(), wide.tolist())

    def test_float64_timestamps_are_binned_exactly(self):
        self.assert_eager_and_jit_equal(
            lambda: jaxops.histogram(TIMESTAMPS, 10), expected=[60] * 10
        )
        edges = lambda: jaxops.histogram_bin_edges(TIMESTAMPS, 10)
        expected = np.histogram_bin_edges(TIMESTAMPS, 10)
        self.assert_eager_and_jit_equal(edges, expected=expected, dtype=np.float64)

    def test_float64_timestamps_are_compared_exactly(self):
        compare = lambda: jaxops.equal(TIMESTAMPS, TIMESTAMPS + 1).sum()
        self.assert_eager_and_jit_equal(compare, expected=0)
        encode = lambda: jaxops.run_length_encode(TIMESTAMPS)
        self.assert_eager_and_jit_equal(lambda: encode().num_runs, expected=600)
        self.assert_eager_and_jit_equal(lambda: encode().values, expected=TIMESTAMPS, dtype="f8")

    def test_a_list_of_edges_keeps_its_width_beside_traced_arguments(self):
        x, expected = TIMESTAMPS.astype(np.int32), [60, 60, 480]
        count = lambda x: jaxops.histogram(x, TIMESTAMP_EDGES)
        self.assert_eager_and_jit_equal(count, x, expected=expected)
        count = lambda x, first: jaxops.histogram(x, [first, *TIMESTAMP_EDGES[1:]])
        self.assert_eager_and_jit_equal(count, x, TIMESTAMP_EDGES[0], expected=expected)

    def test_integers_with_fractional_bounds_get_float64_edges(self):
        x, bounds = TIMESTAMPS.astype(np.int32), (1.7e9 - 0.5, 1.7e9 + 599.5)
        count = lambda x: jaxops.histogram(x, 10, *bounds)
        self.assert_eager_and_jit_equal(count, x, expected=[60] * 10)
        edges = lambda x: jaxops.histogram_bin_edges(x, 10, *bounds)
        self.assert_eager_and_jit_equal(edges, x, expected=np.linspace(*bounds, 11), dtype="f8")

    def test_int64_jax_arrays_keep_their_width(self):
        with jax.enable_x64(True):
            large, one = jnp.array([2**32 + 1]), jnp.array([1])
        for other in (one, np.array([1]), np.array([1], np.int32), 1):
            self.assert_eager_and_jit_equal(
                lambda y=other: jaxops.equal(large, y), expected=[False]
            )

    def test_int64_ids_that_exceed_32_bits_are_padding(self):
        ids = np.array([1, 2**32 + 1])
        for op, expected in (
            (lambda: jaxops.number_count(ids, 2), [0, 1]),
            (lambda: jaxops.group_by(ids, 2).sizes, [0, 1]),
            (lambda: jaxops.joint_count((ids, ids % 2), (2, 2)), [[0, 0], [0, 1]]),
            (lambda: jaxops.one_hot(ids, 2, dtype=int, allow_out_of_range=True), [[0, 1], [0, 0]]),
        ):
            self.assert_eager_and_jit_equal(op, expected=expected, dtype=np.int32)

    def test_a_list_of_unsigned_edges_is_not_rounded(self):
        count = lambda: jaxops.histogram(np.uint64([2**63 + 1]), [0, 2**63, 2**63 + 2])
        self.assert_eager_and_jit_equal(count, expected=[0, 1])

    def test_statistics_of_wide_integers_are_float64(self):
        x = 2**40 + np.arange(4)
        for op in (jaxops.median, lambda x: jaxops.segment_reduce(x, 0 * x, 1, "mean")):
            self.assertEqual(np.asarray(op(x)).item(), 2**40 + 1.5)

    def test_run_values_are_64_bit_integers_only_if_they_must_be(self):
        for x, dtype in ((np.array([7, 2**32 + 7]), np.int64), (np.array([7, 8]), np.int32)):
            self.assert_arrays_equal(jaxops.unique_consecutive(x), x, dtype=dtype)

    def test_wide_weights_are_summed_at_full_width_beside_traced_ids(self):
        for weights in (np.array([2.0**60, 2.0**10]), np.array([2**60, 1])):
            count = lambda ids, w=weights: jaxops.number_count(ids, 1, weights=w)
            expected = weights.sum(keepdims=True)
            ids = np.zeros(2, np.int32)
            self.assert_eager_and_jit_equal(count, ids, expected=expected, dtype=weights.dtype)

    def test_64_bit_weights_that_fit_32_bits_have_64_bit_sums(self):
        weights = np.int64([2**31 - 1] * 3)
        for count in (
            lambda ids: jaxops.bincount(ids, weights, length=1),
            lambda ids: jaxops.histogram(ids, 1, -1, 1, weights),
            lambda ids: jaxops.histogramdd(ids[:, None], 1, weights=weights)[0],
        ):
            self.assert_eager_and_jit_equal(
                count, np.zeros(3, np.int32), expected=[weights.sum()], dtype=np.int64
            )

    def test_a_python_integer_weight_gives_the_default_integer(self):
        count = lambda ids: jaxops.number_count(ids, 1, weights=2)
        self.assert_eager_and_jit_equal(count, np.zeros(3, np.int32), expected=[6], dtype=np.int32)

    def test_a_python_weight_gives_the_default_float(self):
        count = lambda ids: jaxops.number_count(ids, 1, weights=0.1)
        expected = np.float32([0.1 * 9])
        self.assert_eager_and_jit_equal(count, np.zeros(9, np.int32), expected=expected)

    def test_vmap_and_jvp_may_narrow_one_argument_but_not_the_constant(self):
        count = lambda w: jaxops.histogram(TIMESTAMPS, 10, weights=w)
        self.assert_arrays_equal(jax.vmap(count)(np.ones((2, 600))), np.full((2, 10), 60, "f4"))
        self.assert_arrays_equal(jax.jvp(count, [np.ones(600)], [np.ones(600)]), ([60] * 10,) * 2)
        compare = jax.vmap(lambda number: jaxops.less_than(TIMESTAMPS, number).sum())
        self.assert_arrays_equal(compare(np.array([0.0, 2e9])), [0, 600])

    def test_grad_and_vmap_keep_the_width_of_a_constant(self):
        count = jax.jit(lambda w: jaxops.histogram(TIMESTAMPS, 10, weights=w)[1])
        gradients = jax.vmap(jax.jit(jax.grad(count)))(jnp.ones((2, 600)))
        self.assert_arrays_equal(gradients, [(np.arange(600) // 60 == 1).tolist()] * 2)


if __name__ == "__main__":
    absltest.main()
