"""`quantile` and `median`: values, gradients and the compiled programs."""

import functools
import itertools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import properties_test
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads

import jaxops
from jaxops._numerics import decimals
from jaxops._ops.quantiles.fractions import encode_q
from jaxops._ops.quantiles.position import QuantileRanks

METHODS = ("linear", "lower", "higher", "nearest", "midpoint")
Q = [0, 0.1, 0.5, 1 / 3, 0.999, 1]
# On the CPU, rows of these lengths are sorted and counted, respectively.
SORTED_LENGTH, COUNTED_LENGTH = 24, 4100
parameterize_lengths = parameterized.named_parameters(
    ("sorted", SORTED_LENGTH), ("counted", COUNTED_LENGTH)
)
SORT_PATTERN = r" sort\(|DeviceRadixSort|cub_sort"


def compute_numpy_quantile(x, q, axis=None, where=True, **kwargs):
    """NumPy's result in float64, rounded to float32."""
    masked = np.where(where, np.asarray(x, np.float64), np.nan)
    return np.nanquantile(masked, q, axis, **kwargs).astype(np.float32)


def get_half_ulp(value, dtype):
    info = jnp.finfo(dtype)
    exponent = max(math.frexp(value)[1] - 1, info.minexp) if value else info.minexp
    return Fraction(2) ** (exponent - info.nmant - 1)


class PropertyTest(support.TestCase):
    is_sampled = True

    def assert_matches_oracle(self, actual, x, q, method, where):
        expected = oracles.compute_quantiles(x, q, method, where)
        if method not in ("linear", "midpoint"):
            self.assert_arrays_equal(actual, expected.astype(x.dtype), dtype=x.dtype)
            return
        default_float = jax.dtypes.canonicalize_dtype(np.float64)
        self.assertEqual(actual.dtype, default_float if x.dtype.kind in "iu" else x.dtype)
        neighbours = [oracles.compute_quantiles(x, q, m, where) for m in ("lower", "higher")]
        for index, value in np.ndenumerate(np.asarray(actual).astype(np.float64)):
            if isinstance(expected[index], float):
                self.assertEqual(repr(float(value)), repr(expected[index]))
                continue
            # One rounding to the dtype, after a few in float64.
            float64_error = max(abs(Fraction(n[index])) for n in neighbours) / 2**51
            tolerance = get_half_ulp(value, actual.dtype) + float64_error
            self.assertLessEqual(abs(Fraction(value) - expected[index]), tolerance)

    @support.parameterize_dtypes(properties_test.REAL_DTYPES)
    @properties_test.draw_examples()
    def test_sorting_and_counting_match_oracle_and_each_other(self, dtype, data):
        x = properties_test.draw_array(data, dtype, (2, SORTED_LENGTH))
        where = properties_test.draw_array(data, np.dtype(bool), x.shape, st.booleans())
        where[:, 0] |= dtype.kind in "iu"  # an empty row of integers raises
        fractions = st.floats(0, 1, allow_subnormal=False) | st.sampled_from(Q)
        q = data.draw(st.lists(fractions, min_size=2, max_size=2))
        padding = [(0, 0), (0, COUNTED_LENGTH - SORTED_LENGTH)]
        long_x, long_where = np.resize(x.T, (COUNTED_LENGTH, 2)).T, np.pad(where, padding)
        with support.enable_x64_for(dtype):
            for method in METHODS:
                actual = jaxops.quantile(x, q, 1, method=method, where=where)
                self.assert_matches_oracle(actual, x, q, method, where)
                if method == ("nearest" if dtype.kind == "u" else "linear") or dtype == np.float32:
                    counted = jaxops.quantile(long_x, q, 1, method=method, where=long_where)
                    self.assert_arrays_equal(counted, actual)


@support.parameterize_backends
class QuantileBackendTest(support.KernelRunTestCase):
    @support.parameterize_dtypes([np.dtype(t) for t in ("i1", jnp.bfloat16, "f4", "f8")])
    def test_masked_rows_match_oracle(self, dtype):
        x = (self.rng.standard_normal((2, COUNTED_LENGTH)) * 30).astype(dtype)
        where = self.rng.random(COUNTED_LENGTH) < 0.8
        if dtype.kind != "i":
            x[:, :4], where[:4] = [[-np.inf, np.inf, np.nan, 1], [0, 0, 0, -np.nan]], [1, 1, 0, 1]
        with support.enable_x64_for(dtype):
            actual = jaxops.quantile(
                x, [0, 0.3, 1], 1, method="lower", where=where, **self.implementation_kwargs
            )
            expected = oracles.compute_quantiles(x, [0, 0.3, 1], "lower", where)
            self.assert_arrays_equal(actual, expected.astype(dtype))

    def test_many_unordered_quantiles_match_numpy(self):
        x = self.rng.standard_normal(COUNTED_LENGTH, np.float32).round(2)
        q = self.rng.permutation(np.linspace(0, 1, 21))
        actual = jaxops.quantile(x, q, **self.implementation_kwargs)
        self.assert_arrays_equal(actual + 0, compute_numpy_quantile(x, q) + 0)

    def test_ties_share_the_gradient(self):
        x = np.resize(np.float32([-1, 0.0, -0.0, 2]), COUNTED_LENGTH)
        gradient = jax.grad(functools.partial(jaxops.median, **self.implementation_kwargs))(x)
        self.assert_arrays_equal(gradient, np.float32((x == 0) / (x == 0).sum()), rtol=1e-6)


class QuantileValueTest(support.TestCase):
    def test_median_of_more_than_2_24_elements_is_exact(self):
        x = np.repeat(np.float32([0, 100]), 2**23 + 2)
        self.assert_arrays_equal(jaxops.median(x), np.float32(50))

    def test_float16_median_does_not_overflow(self):
        x = np.full(3, 50_000, np.float16)
        self.assert_eager_and_jit_equal(jaxops.median, x, expected=np.float16(49_984))

    def test_equal_infinite_neighbours_give_that_infinity(self):
        x = np.float32([-np.inf, -np.inf, 1, np.inf])
        actual = jaxops.quantile(x, [0, 0.1, 0.5, 2 / 3, 0.9])
        self.assert_arrays_equal(actual, np.float32([-np.inf, -np.inf, -np.inf, 1, np.inf]))

    def test_lower_returns_an_integer_that_float32_lacks(self):
        x = np.full(3, 2**24 + 1, np.int32)
        self.assert_arrays_equal(jaxops.quantile(x, 0.5, method="lower"), x[0])

    @parameterized.parameters(*METHODS)
    def test_float64_equals_numpy_bit_for_bit_with_x64_off(self, method):
        x, q = self.rng.standard_normal((50, 7)), self.rng.random(40)
        # Halfway, `np.quantile` may be an ulp from the correctly rounded mean.
        rtol = 1e-13 if method == "midpoint" else 0
        expected = np.quantile(x, q, 1, method=method)
        actual = jaxops.quantile(x, q, 1, method=method)
        self.assert_arrays_equal(actual, expected, rtol, dtype=np.float64)
        self.assert_arrays_equal(jaxops.median(x, 0), np.median(x, 0), dtype=np.float64)

    @parameterize_lengths
    def test_concrete_int64_and_q_keep_their_width_with_x64_off(self, length):
        x = 2**62 + self.rng.permutation(length)
        actual = jaxops.quantile(x, 1 - 1e-12, method="lower")
        self.assert_arrays_equal(actual, np.int64(2**62 + length - 2), dtype=np.int64)
        select = lambda mask: jaxops.quantile(x, 1, method="lower", where=mask)
        self.assertEqual(jax.vmap(select)(x[None] < x.max()).tolist(), [x.max() - 1])

    @parameterized.parameters(
        (np.int64([1_700_000_001, 1_700_000_003, 1_700_000_050]), 1_700_000_003),
        (np.int64([-(2**60), 2**60 + 7]), 3.5),
        (np.int64([-(2**63), 2**63 - 1]), -0.5),
        (np.uint64([2**64 - 1, 2**64 - 1]), 2**64),
    )
    def test_the_median_of_64_bit_integers_is_float64(self, x, expected):
        compute = lambda where: jaxops.median(x, where=where)
        self.assert_eager_and_jit_equal(compute, True, expected=float(expected), dtype=np.float64)

    def test_a_step_between_large_integers_is_rounded_once(self):
        q = np.append(self.rng.random(20) ** 9, [0, 1])
        upper = self.rng.integers(2**60, 2**62, q.size)
        x = np.stack([-np.int64(q * upper), upper - np.int64(q * upper)], 1)  # the results cancel
        expected = oracles.compute_quantiles(x, q).astype(np.float64)
        self.assert_arrays_equal(jaxops.quantile(x, q, 1), expected, 2**-52, np.float64)

    def test_selected_64_bit_integers_narrow_if_they_fit(self):
        self.assert_arrays_equal(jaxops.quantile(np.arange(3), 1, method="lower"), 2, dtype="i4")

    def test_too_many_results_are_refused(self):
        x = np.broadcast_to(np.float32(0), (2**23, 1))
        with self.assertRaisesRegex(ValueError, r"`q` asks for an output of shape \(1048576, 8388"):
            jaxops.quantile(x, np.zeros(2**20), 1)

    def test_only_numpy_data_is_an_implicit_transfer(self):
        x = np.int32([1, 2, 3])
        on_device, where = jax.device_put((x, x > 1), jax.devices()[-1])
        with jax.transfer_guard("disallow"):
            actual = (
                jaxops.quantile(on_device, 0.5),
                jaxops.quantile(on_device, 0, method="lower", where=where),
            )
            self.assertRaisesRegex(RuntimeError, "Disallowed", jaxops.quantile, x, 0.5)
        self.assert_arrays_equal(actual, (2, 2))

    def test_float32_q_is_the_decimal_that_was_typed(self):
        x, q = np.arange(101, dtype=np.int32), np.arange(101) / 100
        for method in ("lower", "higher"):
            self.assert_eager_and_jit_equal(
                lambda q, method=method: jaxops.quantile(x, q, method=method),
                np.float32(q),
                expected=np.quantile(x, q, method=method),
            )

    def test_float32_q_in_a_mixed_list_is_the_decimal_and_has_a_derivative(self):
        x = np.arange(11, dtype=np.float32) * 100
        compute = lambda q: jaxops.quantile(x, [q, 0.5], method="lower")
        self.assert_eager_and_jit_equal(compute, np.float32(0.7), expected=[700, 500])
        derivative = jax.grad(lambda q: jaxops.quantile(x, [q, 0.5])[0])
        self.assert_eager_and_jit_equal(derivative, 0.75, expected=1000)

    def test_every_decimal_of_six_places_is_recovered_and_other_floats_are_kept(self):
        typed = np.arange(10**6 + 1) / 10**6
        others = np.append(np.nextafter(np.float32(typed), np.float32(2)), np.float32("nan"))
        with jax.enable_x64(True):
            self.assert_eager_and_jit_equal(
                decimals.widen_as_decimal,
                np.append(np.float32(typed), others),
                expected=np.append(typed, others),
            )

    def test_float16_is_rounded_once(self):
        # In float32 the value would be a tie, which rounds to even: 1.
        actual = jaxops.quantile(np.float16([1, 1 + 2**-10]), 0.5 + 2**-30)
        self.assert_arrays_equal(actual, np.float16(1 + 2**-10))

    @parameterized.parameters(jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int4, jnp.uint4)
    def test_narrow_dtypes_match_numpy(self, dtype):
        for length in (SORTED_LENGTH, COUNTED_LENGTH):
            x = self.rng.integers(-7, 8, length).astype(dtype)
            expected = compute_numpy_quantile(x, Q, method="lower").astype(dtype)
            self.assert_arrays_equal(jaxops.quantile(x, Q, method="lower"), expected)

    @parameterized.product(
        [dict(axis=None, q=0.3), dict(axis=0, q=Q), dict(axis=-1, q=[0.3]), dict(axis=(0, 2), q=Q)],
        shape=[(3, 4, 5), (2100, 2, 3)],
    )
    def test_axes_and_keepdims_have_numpy_shapes(self, axis, q, shape):
        x = self.rng.standard_normal(shape, np.float32)
        where = np.arange(shape[0])[:, None, None] != 1 if axis != -1 else True
        keepdims = axis != 0
        actual = jaxops.quantile(x, q, axis, keepdims, where=where)
        self.assert_arrays_equal(
            actual, compute_numpy_quantile(x, q, axis, where, keepdims=keepdims)
        )

    @parameterized.parameters(2, 3, 4)
    def test_every_permutation_of_a_very_short_row_is_sorted(self, length):
        x = np.array(list(itertools.permutations(range(length))), np.int32)
        actual = jaxops.quantile(x, np.linspace(0, 1, length), 1, method="nearest")
        self.assert_arrays_equal(actual, np.sort(x).T)

    def test_empty_and_scalar_arguments_have_numpy_shapes(self):
        x = np.zeros((0, 3), np.float32)
        self.assert_arrays_equal(jaxops.median(x, 0), np.full(3, np.nan, np.float32))
        self.assert_arrays_equal(jaxops.median(x, 1), np.zeros(0, np.float32))
        self.assert_arrays_equal(jaxops.median(x.astype(np.int32)), np.float32(np.nan))
        self.assert_arrays_equal(jaxops.quantile(np.ones((2, 3), np.float32), [], 0), x)
        self.assert_arrays_equal(jaxops.median(np.float32(2)), np.float32(2))
        self.assert_arrays_equal(jaxops.median(np.float32([1, 2]), ()), np.float32([1, 2]))

    def test_ranks_past_2_31_are_exact(self):
        with jax.enable_x64(True):
            arguments = jnp.asarray(encode_q("", np.array([0.75]))), jnp.asarray(2**40 + 2)
            expected = np.array([3 * 2**38, 3 * 2**38 + 1])
            self.assert_arrays_equal(QuantileRanks("linear").compute_ranks(*arguments), expected)

    def test_rows_past_2_31_elements_are_counted_in_64_bits_with_x64_off(self):
        x = jax.ShapeDtypeStruct((4, 2**30), np.int8)
        mapped = jax.vmap(lambda row: jaxops.median(row, axis_name="rows"), axis_name="rows")
        for function in (jaxops.median, mapped):
            lowered = jax.jit(function).lower(x)
            self.assertEqual(lowered.out_info.dtype, np.float32)
            self.assertRegex(lowered.compile().as_text(), r"s64\[[\d,]*257\]")


class TransformationTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterize_lengths
    def test_vmap_over_q_and_mask_matches_numpy(self, length):
        x, q = self.rng.standard_normal(length, np.float32), np.float32(Q)
        where = self.rng.random((2, length)) < 0.7
        compute = lambda q, where: jaxops.quantile(x, q, where=where)
        actual = jax.vmap(jax.vmap(compute, (None, 0)), (0, None))(q, where)
        self.assert_arrays_equal(
            actual, compute_numpy_quantile(x, [*Q[:3], float(q[3]), *Q[4:]], 1, where)
        )

    def test_the_gradient_of_many_quantiles_matches_finite_differences(self):
        with jax.enable_x64(True):
            x = jnp.asarray(self.rng.permutation(24).reshape(2, 12), np.float64)
            q, where = self.rng.uniform(0.05, 0.95, 40), x != 5
            compute = lambda x: jaxops.quantile(x, q, 1, method="nearest", where=where) ** 2
            check_grads(jax.jit(compute), (x,), order=1, eps=1e-6)

    def test_gradient_with_ties_matches_finite_differences_that_keep_them(self):
        with jax.enable_x64(True):
            compute = jax.jit(lambda v: jaxops.quantile(v[np.array([0, 1, 1, 1, 2, 2])], Q))
            check_grads(compute, (jnp.array([1.0, 2.0, 4.0]),), order=1)

    def test_masked_elements_and_nan_results_have_zero_gradient(self):
        x = jnp.array([[1, 1, 1, 3, jnp.nan], [1, 2, jnp.nan, 4, 5]], jnp.bfloat16)
        where = np.array([True, True, False, True, False]) | np.array([[False], [True]])
        gradient = jax.grad(lambda x: jaxops.quantile(x, 0.75, 1, where=where).sum())(x)
        self.assert_arrays_equal(gradient, np.array([[0.25, 0.25, 0, 0.5, 0], [0] * 5], x.dtype))

    def test_counting_passes_checkify_index_and_nan_checks(self):
        x = np.resize(np.float32([np.inf, 1, np.inf]), (2, COUNTED_LENGTH))
        compute = jax.vmap(lambda x, q: jaxops.quantile(x, q, axis_name="a"), axis_name="a")
        checked = jax.jit(checkify.checkify(compute, checkify.all_checks))
        error, actual = checked(x, np.float32([0.5, 0.5]))
        self.assertIsNone(error.get())
        self.assert_arrays_equal(actual, np.float32([np.inf, np.inf]))

    @parameterized.parameters("rows, 24", "2, length", "rows, length")
    def test_export_accepts_symbolic_dimensions(self, dimensions):
        *shape, q_count = jax.export.symbolic_shape(f"{dimensions}, q_count")
        compute = jax.jit(lambda x, q: jaxops.quantile(x, q, 1, where=x > -1))
        q_shape = (q_count if dimensions == "2, length" else 2,)
        types = [jax.ShapeDtypeStruct(s, np.float32) for s in (shape, q_shape)]
        exported = jax.export.export(compute, platforms=("cpu", "cuda"))(*types)
        x, q = self.rng.standard_normal((2, 24), np.float32), np.float32([0.25, 0.5])
        self.assert_arrays_equal(exported.call(x, q), compute_numpy_quantile(x, q, 1, x > -1))


class ProgramTest(support.TestCase):
    runs_on_gpu = False
    uses_llvm_optimizer = False

    def compile_for_cpu(self, function, *types):
        on_cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
        types = [jax.ShapeDtypeStruct(*t, sharding=on_cpu) for t in types]
        return jax.jit(function).lower(*types).compile()

    def test_cpu_sorts_short_rows_and_counts_long_ones(self):
        for length in (SORTED_LENGTH, COUNTED_LENGTH):
            hlo = self.compile_for_cpu(jaxops.median, ((length,), np.float32)).as_text()
            self.assertEqual(" sort(" in hlo, length == SORTED_LENGTH)

    def test_cpu_temp_memory_is_below_4_mib(self):
        compute = lambda x, where: jaxops.quantile(x, np.arange(1, 10) / 10, where=where)
        compiled = self.compile_for_cpu(compute, ((10**7,), np.float32), ((10**7,), bool))
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 4 << 20)

    @parameterized.parameters(
        (np.int8, 1, 1), (jnp.bfloat16, 1, 2), (np.float32, 1, 3), (np.float32, 9, 3)
    )
    def test_h100_runs_one_kernel_per_digit_and_no_sort(self, dtype, q_count, pass_count):
        support.skip_if(support.get_compile_skip_reason("mosaic"))
        compute = lambda x: jaxops.quantile(x, np.linspace(0.1, 0.9, q_count))
        program = gpu_compiler.compile(compute, jax.ShapeDtypeStruct((2**26,), dtype))
        self.assertNotRegex(program.hlo, SORT_PATTERN)
        self.assertEqual([x.name for x in program.kernels].count("histogram"), pass_count)
        self.assertLessEqual(program.launch_count, 3 * pass_count + 2)
        self.assertEqual(gpu_compiler.assemble(program.kernels[0].ptx).spill_bytes, 0)


if __name__ == "__main__":
    absltest.main()
