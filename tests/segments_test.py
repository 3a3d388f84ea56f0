"""`segment_reduce` and `histogram_bin_index`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler
from hypothesis import strategies as st
from properties_test import (
    EXAMPLE_COUNT,
    FAST_PATH_LENGTH,
    add_values_near_edges,
    draw_array,
    draw_examples,
)
from scipy import special, stats

import jaxops

REDUCTIONS = ("sum", "mean", "var", "std", "min", "max")
TIMESTAMPS = np.int64([1_700_000_001, 1_700_000_003, 1_700_000_050])
SEGMENT_COUNT = 5


@functools.cache
def jit_reduction(reduction, implementation=None):
    return jax.jit(
        lambda values, ids, where=None: jaxops.segment_reduce(
            values, ids, SEGMENT_COUNT, reduction, where=where, implementation=implementation
        )
    )


class _SegmentTestCase(support.KernelRunTestCase):
    def make_inputs(self, shape, features=()):
        """The last segment is empty, and some ids are out of range."""
        ids = self.rng.choice(np.int32([-1, 0, 1, 2, 3, 5]), shape)
        return self.rng.standard_normal(shape + features, np.float32) + 3, ids

    def assert_matches_oracle(self, actual, values, ids, reduction, where=True):
        with np.errstate(all="ignore"):
            expected = oracles.reduce_segments(values, ids, SEGMENT_COUNT, reduction, where)
        if reduction in ("min", "max"):
            self.assertEqual(actual.dtype, values.dtype)
            np.testing.assert_array_equal(np.asarray(actual).astype(expected.dtype), expected)
        else:
            dtype = np.int32 if expected.dtype.kind == "i" else np.float32
            self.assert_arrays_equal(actual, expected, rtol=1e-6, dtype=dtype)


@support.parameterize_backends
class ImplementationsTest(_SegmentTestCase):
    def get_reduction(self, reduction):
        implementation = self.implementation_kwargs["implementation"]
        if implementation.startswith("triton") and reduction in ("min", "max"):
            self.skipTest("the Triton kernel computes only sums")
        return jit_reduction(reduction, implementation)

    @parameterized.parameters(*REDUCTIONS)
    @draw_examples(EXAMPLE_COUNT // 8)
    def test_scalars_match_numpy(self, reduction, data):
        elements = st.integers(-999, 999).map(lambda x: x / 8) | st.sampled_from([np.nan, np.inf])
        values = draw_array(data, np.dtype(np.float32), (2, 67), elements)
        ids = draw_array(data, np.dtype(np.int8), (2, 67), st.integers(-1, SEGMENT_COUNT))
        where = draw_array(data, np.dtype(bool), 67, st.booleans())
        actual = self.get_reduction(reduction)(values, ids, where)
        self.assert_matches_oracle(actual, values, ids, reduction, where)

    @parameterized.parameters("var", "max")
    def test_feature_axes_match_numpy(self, reduction):
        values, ids = self.make_inputs((2, 67), (1, 3))
        where = np.arange(67) % 5 > 0
        values[:, ~where] = np.nan
        actual = self.get_reduction(reduction)(values, ids, where)
        self.assert_matches_oracle(actual, values, ids, reduction, where)

    @parameterized.parameters(
        ("mean", np.float64([1.5e308, 1.5e308]), 1.5e308),
        ("std", np.float64([2**53, 2**53 + 2]) * 2.0**900, 2.0**900),
        ("var", 18 * 10**17 + np.array([0, 10, 30, 40]), 250),
    )
    def test_moments_of_64_bit_values_are_exact(self, reduction, values, expected):
        ids, kwargs = np.zeros(len(values), np.int32), self.implementation_kwargs
        reduce = lambda ids: jaxops.segment_reduce(values, ids, 1, reduction, **kwargs)
        self.assert_eager_and_jit_equal(reduce, ids, expected=[expected], dtype=np.float64)


@support.parameterize_xla_backends
class SegmentReduceTest(_SegmentTestCase):
    @support.parameterize_dtypes(
        [np.dtype(t) for t in ("?", "i1", "u4", "i8", "u8")] + support.FLOAT_DTYPES
    )
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_extrema_of_any_values_match_numpy(self, dtype, data):
        values = draw_array(data, dtype, (9, 2), st.booleans() if dtype.kind == "b" else None)
        ids = draw_array(data, np.dtype(np.int32), 9, st.integers(-1, SEGMENT_COUNT))
        with support.enable_x64_for(dtype):
            for reduction in ("min", "max"):
                actual = jit_reduction(reduction)(values, ids)
                self.assert_matches_oracle(actual, values, ids, reduction)

    @parameterized.product(reduction=["sum", "var"], dtype=[bool, np.int16])
    def test_integer_rows_match_numpy(self, reduction, dtype):
        values, ids = self.make_inputs((99,), (3,))
        values = (values.astype(int) // 3 * 9999).astype(dtype)
        actual = jit_reduction(reduction)(values, ids)
        self.assert_matches_oracle(actual, values, ids, reduction)

    @parameterized.product(reduction=["var", "min"], in_axes=[(0, 0), (0, None), (None, 0)])
    def test_vmap_of_rows_matches_numpy(self, reduction, in_axes):
        arrays = self.make_inputs((2, 40), (3,))
        arrays = [x if axis == 0 else x[0] for x, axis in zip(arrays, in_axes, strict=True)]
        for i, actual in enumerate(jax.vmap(jit_reduction(reduction), in_axes)(*arrays)):
            row = [x[i] if axis == 0 else x for x, axis in zip(arrays, in_axes, strict=True)]
            self.assert_matches_oracle(actual, *row, reduction)

    @parameterized.parameters(((),), ((2,),))
    def test_sums_do_not_saturate_or_drift(self, features):
        for count, value, expected in (
            (1024, jnp.bfloat16(1), 1024),
            (3 * 10**6, np.float32(0.1), 3e5),
        ):
            self.assert_eager_and_jit_equal(
                lambda values, ids: jaxops.segment_reduce(values, ids, 1),
                np.full((count, *features), value),
                np.zeros(count, np.int8),
                expected=np.full((1, *features), expected, np.float32),
            )

    @parameterized.product(reduction=["sum", "mean"], dtype=[jnp.bfloat16, np.float32, np.float64])
    def test_subnormals_are_values(self, reduction, dtype):
        smallest = np.float64(jnp.finfo(dtype).smallest_subnormal)
        values = (np.array([[-1, 0], [-3, -8]]) * smallest).astype(dtype)
        expected = np.array([[-4, -8]]) * smallest / (2 if reduction == "mean" else 1)
        with support.enable_x64_for(dtype):
            actual = jaxops.segment_reduce(values, np.int32([0, 0]), 1, reduction)
        self.assert_arrays_equal(actual, expected, dtype=np.promote_types(dtype, np.float32))


class AccuracyTest(support.TestCase):
    def reduce_one_segment(self, values, reduction):
        return jaxops.segment_reduce(values, np.zeros(len(values), np.int32), 1, reduction)

    @parameterized.parameters(
        (np.float32, 1000, 0.1), (np.int32, 1.7e9, 3), (np.float64, 1e9, 1e-3)
    )
    def test_variance_does_not_cancel(self, dtype, mean, deviation):
        values = self.rng.normal(mean, deviation, 1000).astype(dtype)
        self.assert_eager_and_jit_equal(
            lambda: self.reduce_one_segment(values, "var"),
            expected=values.astype(np.float64).var(keepdims=True),
            rtol=1e-6,
            dtype=np.float64 if dtype == np.float64 else np.float32,
        )

    def test_mean_and_variance_do_not_overflow_in_their_sums(self):
        for values, reduction in (
            (np.full(1000, 3e38, np.float32), "mean"),
            (np.full(1000, 2**31 - 1, np.int32), "mean"),
            (np.float32([1e20] + [0] * 999), "var"),
        ):
            expected = getattr(values.astype(np.float64), reduction)(keepdims=True)
            actual = self.reduce_one_segment(values, reduction)
            self.assert_arrays_equal(actual, expected.astype(np.float32), rtol=1e-6)

    @parameterized.parameters(
        ("sum", TIMESTAMPS, np.int64(5_100_000_054)),
        ("sum", np.uint64([1, 2]), np.int64(3)),
        ("mean", TIMESTAMPS, np.float64(1_700_000_018)),
        ("std", TIMESTAMPS, TIMESTAMPS.std()),
        ("max", TIMESTAMPS, np.int32(1_700_000_050)),
        ("mean", np.array([-(2**60), 2**60 + 7]), np.float64(3.5)),
        ("mean", np.full(3, 2**64 - 1025, np.uint64), np.float64(2**64 - 1025)),
        ("std", np.array([-(2**63), 2**63 - 1]), np.float64(2**63)),
        ("var", np.float64([-(2.0**511), 2.0**511] * 4), np.float64(2.0**1022)),
        ("var", np.float64([0, 2.0**-529]), np.float64(2.0**-1060)),
        ("var", np.float64([-1e308, 1e308]), np.float64(np.inf)),
        ("std", np.float64([-1e308, 1e308]), np.float64(1e308)),
        ("std", np.float64([0, 1e-323]), np.float64(5e-324)),
        ("std", np.full(1000, 0.1), np.float64(0)),
        ("std", np.float32([-3e38, 3e38]), np.float32(3e38)),
    )
    def test_results_have_the_width_and_range_of_the_values(self, reduction, values, expected):
        reduce = lambda ids: jaxops.segment_reduce(values, ids, 1, reduction)[0]
        ids = np.zeros(len(values), np.int32)
        self.assert_eager_and_jit_equal(reduce, ids, expected=expected, dtype=expected.dtype)

    @parameterized.parameters(
        ("sum", [0, 2**31 - 1]), ("mean", [0, 2**31]), ("std", [1, 0]), ("min", [-1, 2**31 - 1])
    )
    def test_only_empty_segments_get_the_fill_value(self, reduction, expected):
        # The results of the first two segments equal the identities of the sum and the minimum.
        values, ids = np.int32([-1, 1, 2**31 - 1, 5]), np.int32([0, 0, 1, 2])
        reduce = lambda fill_value: jaxops.segment_reduce(
            values, ids, 4, reduction, where=values != 5, fill_value=fill_value
        )
        self.assert_eager_and_jit_equal(reduce, np.array([0, 0, 7, 8]), expected=[*expected, 7, 8])

    def test_a_fill_value_must_fit_the_results(self):
        ids = np.int32([0])
        for fill_value, message in ((np.nan, "must fit int32"), (np.zeros(3), "must broadcast")):
            with self.assertRaisesRegex(ValueError, f"segment_reduce: `fill_value` {message}"):
                jaxops.segment_reduce(ids, ids, 2, fill_value=fill_value)
        actual = jaxops.segment_reduce(np.int64([1]), ids, 2, "min", fill_value=2**40)
        self.assert_arrays_equal(actual, [1, 2**40], dtype=np.int64)

    def test_bool_ids_are_0_and_1(self):
        values = np.float32([1, 2, 4])
        reduce = lambda ids: jaxops.segment_reduce(values, ids, 3, "mean")
        self.assert_eager_and_jit_equal(reduce, values > 1, expected=[1, 3, np.nan])

    def test_a_float_sum_over_too_many_ids_is_refused(self):
        values, ids = (np.broadcast_to(x, 2**31) for x in (np.float32(1), np.int8(0)))
        with self.assertRaisesRegex(ValueError, "`ids` has 2147483648 elements"):
            jaxops.segment_reduce(values, ids, 1)

    def test_device_arrays_need_no_implicit_transfer(self):
        values, ids = jax.device_put((np.int32([1, 2]), np.int32([0, 0])))
        with jax.transfer_guard("disallow"):
            actual = jaxops.segment_reduce(values, ids, 2, fill_value=-1)
        self.assert_arrays_equal(actual, [3, -1])

    def test_negative_zero_is_below_zero(self):
        zeros = np.float32([0.0, -0.0, 0.0])
        self.assert_arrays_equal(self.reduce_one_segment(zeros, "min"), zeros[1:2])
        self.assert_arrays_equal(self.reduce_one_segment(zeros, "max"), zeros[:1])

    def test_a_float_without_infinity_has_its_largest_value_as_identity(self):
        values = np.array([2, -3], jnp.float8_e4m3fn)
        actual = jaxops.segment_reduce(values, np.int32([0, 0]), 2, "min")
        self.assert_arrays_equal(actual, np.array([-3, 448], values.dtype))

    def test_concrete_64_bit_input_is_reduced_at_full_width(self):
        values, ids = np.array([2**40 + 1, 2**40 + 3, 9]), np.array([0, 0, 2**32])
        self.assert_arrays_equal(jaxops.segment_reduce(values, ids, 1, "max"), values[1:2])
        self.assert_arrays_equal(jaxops.segment_reduce(values, ids, 1, "var"), np.float64([1]))
        gradient = jax.grad(lambda x: jaxops.segment_reduce(x, ids, 1, "mean")[0])(jnp.ones(3))
        self.assert_arrays_equal(gradient, np.float32([0.5, 0.5, 0]))

    @parameterized.parameters(("sum", 0), ("var", np.nan), ("max", -np.inf))
    def test_empty_shapes_are_accepted(self, reduction, identity):
        for shape, segment_count in (((0, 2), 3), ((4, 0), 3), ((4, 2), 0)):
            values, ids = np.ones(shape, np.float32), np.zeros(shape[0], np.int32)
            self.assert_arrays_equal(
                jaxops.segment_reduce(values, ids, segment_count, reduction),
                np.full((segment_count, shape[1]), identity, np.float32),
            )

    def test_a_scalar_id_selects_one_segment(self):
        actual = jaxops.segment_reduce(np.float32([1, 2]), np.int32(1), 2)
        self.assert_arrays_equal(actual, np.float32([[0, 0], [1, 2]]))


class GradientTest(_SegmentTestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(
        ("mean", [0.25, 0.25, 0.25, 0.25]), ("var", [1, 1, -0.5, -1.5]), ("max", [0.5, 0.5, 0, 0])
    )
    def test_ties_share_the_gradient_and_dropped_nans_get_none(self, reduction, expected):
        values, ids = jnp.array([5, 5, 2, 0, np.nan], jnp.bfloat16), jnp.array([0, 0, 0, 0, -1])
        gradient = jax.jit(jax.grad(lambda x: jaxops.segment_reduce(x, ids, 2, reduction)[0]))
        self.assert_arrays_equal(gradient(values), np.array([*expected, 0], jnp.bfloat16))


class BinIndexTest(support.TestCase):
    @support.parameterize_dtypes([np.dtype(t) for t in (jnp.bfloat16, "f4", "f8", "i4", "u8")])
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_counting_the_indices_gives_the_histogram(self, dtype, data):
        x = draw_array(data, dtype, FAST_PATH_LENGTH)
        where = draw_array(data, np.dtype(bool), FAST_PATH_LENGTH, st.booleans())
        indices = np.asarray(jaxops.histogram_bin_index(x, 5, where=where))
        self.assert_arrays_equal(indices >= 0, where & np.isfinite(x.astype(np.float64)))
        expected = jaxops.histogram(x, 5, where=where)
        self.assert_arrays_equal(expected, np.bincount(indices[indices >= 0], minlength=5))

    @parameterized.parameters(False, True)
    def test_values_beside_uneven_edges_match_numpy(self, is_traced):
        edges = np.sort(self.rng.standard_normal(40, np.float32))
        x = add_values_near_edges(np.float32([np.nan, np.inf, -9]), edges, 50_000)
        expected = np.where(x == edges[-1], 38, np.digitize(x, edges) - 1)
        find = jax.jit(jaxops.histogram_bin_index) if is_traced else jaxops.histogram_bin_index
        self.assert_arrays_equal(find(x, edges), np.where(expected == 39, -1, expected))

    def test_scalar_and_empty_input_is_accepted(self):
        self.assert_arrays_equal(jaxops.histogram_bin_index(np.int32(7), 50, 0, 14), 25)
        self.assert_arrays_equal(
            jaxops.histogram_bin_index(np.zeros((0, 2))), np.zeros((0, 2), int)
        )

    def test_binned_statistics_match_scipy(self):
        x, y = self.rng.random((2, 500))
        ids = jaxops.histogram_bin_index(x, 7, 0.2, 0.9)
        for name, statistic in (("mean", "mean"), ("var", np.var), ("max", "max")):
            expected = stats.binned_statistic(x, y, statistic, 7, (0.2, 0.9)).statistic
            self.assert_arrays_equal(jaxops.segment_reduce(y, ids, 7, name), expected, rtol=1e-12)


class ProgramTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def test_rows_on_the_cpu_need_only_the_accumulators(self):
        types = jax.ShapeDtypeStruct((10**6, 64), np.float32), jax.ShapeDtypeStruct((10**6,), "i4")
        for reduction in ("sum", "var", "max"):
            compiled = jit_reduction(reduction).lower(*types).compile()
            self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 4 << 20)

    @parameterized.parameters("sum", "max")
    def test_an_h100_reduces_few_segments_by_kernel_and_many_by_one_index_per_row(self, reduction):
        support.skip_if(gpu_compiler.get_skip_reason())
        values, ids = np.empty((2**16, 64), np.float32), np.empty(2**16, np.int32)
        reduce = lambda count: jax.jit(lambda *x: jaxops.segment_reduce(*x, count, reduction))
        for x in (values[:, 0], values):
            program = gpu_compiler.compile(reduce(1024), x, ids)
            self.assertLen(program.kernels, 1)
            self.assertNotRegex(program.ptx, r"(atom|red)\S*\.global")
        rows = gpu_compiler.lower(reduce(50_000), values, ids).as_text()
        self.assertLen(re.findall(r"update_window_dims = \[1\]", rows), 1)


def reduce_each_segment(reduce, values, ids, where, empty):
    """`reduce` takes a segment's rows and their flat indices."""
    rows, masks = (
        values.reshape(ids.size, *values.shape[ids.ndim :]),
        [(ids == i) & where for i in range(SEGMENT_COUNT)],
    )
    empty = np.full(rows.shape[1:], empty)
    return np.stack(
        [reduce(rows[m.ravel()], np.flatnonzero(m)) if m.any() else empty for m in masks]
    )


@support.parameterize_xla_and_mosaic
class IndexAndLogsumexpTest(_SegmentTestCase):
    @parameterized.parameters(
        ("argmin", np.float32, ()),
        ("argmax", np.float16, (3,)),
        ("argmax", np.int32, ()),
        ("argmin", bool, (40,)),
    )
    def test_indices_match_numpy(self, reduction, dtype, features):
        values, ids = self.make_inputs((3, 70), features)
        values, where = (values - 3).round().astype(dtype), self.rng.random(70) < 0.9
        if values.dtype.kind == "f":
            values[ids == 0] *= 0  # of both signs
            values[(ids == 1) & (np.arange(70) > 50)] = -np.nan
        if dtype == np.int32:
            values[ids == 0], values[ids == 1] = -(2**31), 2**31 - 1
        find = lambda rows, indices: indices[getattr(np, reduction)(rows, 0)]
        actual = jit_reduction(reduction, **self.implementation_kwargs)(values, ids, where)
        self.assert_arrays_equal(actual, reduce_each_segment(find, values, ids, where, -1))

    @parameterized.parameters((np.float32, (), 1e4), (jnp.bfloat16, (3,), -99), (np.int32, (), 2e9))
    def test_logsumexp_matches_scipy(self, dtype, features, offset):
        values, ids = self.make_inputs((200,), features)
        values, where = (np.float64(values) + offset).astype(dtype), self.rng.random(200) < 0.9
        if dtype == np.float32:
            values[ids == 0], values[ids == 1], values[~where] = -np.inf, np.inf, np.nan
        reduce = lambda rows, _: special.logsumexp(np.float64(rows), 0)
        expected = reduce_each_segment(reduce, values, ids, where, -np.inf)
        actual = jit_reduction("logsumexp", **self.implementation_kwargs)(values, ids, where)
        self.assert_arrays_equal(actual, np.float32(expected), rtol=2e-7)


class NarrowRowsTest(_SegmentTestCase):
    @parameterized.parameters("sum", "max")
    def test_the_last_block_counts_each_row_once(self, reduction):
        values, ids = self.make_inputs((2001,), (9,))
        values[ids == 0] *= 1e-42
        self.assert_matches_oracle(jit_reduction(reduction)(values, ids), values, ids, reduction)


class LogsumexpGradientTest(support.TestCase):
    def test_gradient_is_the_softmax_and_zero_for_dropped_elements(self):
        values, ids = (
            np.float32([900, 901, np.nan, 1e9, -np.inf, -np.inf]),
            np.int32([0, 0, -1, 7, 1, 0]),
        )
        reduce = lambda x: jaxops.segment_reduce(x, ids, 3, "logsumexp")
        expected = np.zeros((3, 6), np.float32)
        expected[0, :2] = special.softmax([0, 1])
        for jacobian in (jax.jacfwd, jax.jacrev):
            self.assert_arrays_equal(jacobian(reduce)(values), expected, rtol=1e-6)

    def test_indices_and_gradients_continue_across_a_named_vmap(self):
        def reduce(x, name):
            return jaxops.segment_reduce(x, x > 2, 2, name, axis_name="shards")

        mapped = lambda x, name: jax.vmap(lambda x: reduce(x, name), axis_name="shards")(x)[0]
        x = np.float32([[1, 3], [9, 0]])
        self.assert_arrays_equal(mapped(x, "argmax"), [0, 2])
        gradient = jax.grad(lambda x: mapped(x, "logsumexp")[0])(x)
        self.assert_arrays_equal(gradient[x < 2], np.float32(special.softmax([1, 0])), rtol=1e-6)

    def test_differences_of_64_bit_integers_are_exact(self):
        actual = jaxops.segment_reduce(np.int64([-(2**63), 7, 7]), np.zeros(3, int), 1, "logsumexp")
        self.assert_arrays_equal(actual, [7 + np.log(2)], rtol=1e-15, dtype=np.float64)


if __name__ == "__main__":
    absltest.main()
