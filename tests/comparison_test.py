"""The six comparisons."""

import operator
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops

RELATIONS = {
    jaxops.less_than: operator.lt,
    jaxops.less_equal: operator.le,
    jaxops.greater_than: operator.gt,
    jaxops.greater_equal: operator.ge,
    jaxops.equal: operator.eq,
    jaxops.not_equal: operator.ne,
}


def compare_with_jaxops(x, y):
    return tuple(op(x, y) for op in RELATIONS)


def compare_with_numpy(x, y):
    with warnings.catch_warnings(action="ignore"):
        return tuple(np.asarray(relation(x, y)) for relation in RELATIONS.values())


def make_extreme_values(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        candidates = (low, low + 1, -3, -2, -1, 0, 1, 2, 3, 100, 2**24 + 1, high - 1, high)
        return np.array([v for v in candidates if low <= v <= high], dtype)
    info = jnp.finfo(dtype)
    magnitudes = np.array(
        [0, info.smallest_subnormal, 1e-40, info.tiny, 0.1, 2.5, 300, info.max, np.inf], dtype
    )
    return np.concatenate([magnitudes, -magnitudes, np.array([np.nan, -np.nan], dtype)])


class ComparisonTest(support.TestCase):
    @parameterized.parameters(np.float32, np.float64, np.int32, np.int64)
    def test_arrays_match_numpy(self, dtype):
        x, y = (self.rng.integers(0, 8, (2, 10, 7)) / 2).astype(dtype)
        with support.enable_x64_for(dtype):
            actual = self.assert_eager_and_jit_equal(
                compare_with_jaxops, x, y, expected=compare_with_numpy(x, y)
            )
        self.assertEqual({a.dtype for a in actual}, {np.dtype(bool)})

    @parameterized.product(dtype=[jnp.bfloat16, np.float64, np.int8], sign=[1, -1])
    def test_an_integer_beyond_float64_is_compared_exactly(self, dtype, sign):
        x, number = make_extreme_values(np.dtype(dtype)), sign * 10**400
        # Python compares a float with an integer exactly.
        values = x.astype(np.float64).tolist()
        expected = tuple([relation(v, number) for v in values] for relation in RELATIONS.values())
        mirrored = tuple([relation(number, v) for v in values] for relation in RELATIONS.values())
        compare = lambda x: (compare_with_jaxops(x, number), compare_with_jaxops(number, x))
        with support.enable_x64_for(dtype):
            self.assert_eager_and_jit_equal(compare, x, expected=(expected, mirrored))

    def test_numpy_int64_is_narrowed(self):
        x, y = np.array([1, 2, 3, 4], np.int64), np.array([1, 3, 2, 4], np.int32)
        self.assert_eager_and_jit_equal(
            compare_with_jaxops, x, y, expected=compare_with_numpy(x, y)
        )

    @parameterized.parameters(
        ((1, 2, 1, 3), (1, 2, 3)), ((1, 2, 3), (1, 2, 1, 3)), ((5,), (3, 1)), ((), (0,))
    )
    def test_operands_broadcast(self, *shapes):
        x, y = (np.asarray(self.rng.integers(0, 4, shape, np.int32)) for shape in shapes)
        self.assert_eager_and_jit_equal(
            compare_with_jaxops, x, y, expected=compare_with_numpy(x, y)
        )

    def test_length_that_is_not_a_tile_multiple_matches_numpy(self):
        x, y = self.rng.choice(make_extreme_values(np.dtype(np.float32)), (2, 40_003))
        self.assert_eager_and_jit_equal(
            compare_with_jaxops, x, y, expected=compare_with_numpy(x, y)
        )
        self.assert_eager_and_jit_equal(
            compare_with_jaxops, 2.5, y, expected=compare_with_numpy(2.5, y)
        )
        self.assert_eager_and_jit_equal(
            jax.vmap(compare_with_jaxops, (0, None)),
            x[:2],
            y,
            expected=compare_with_numpy(x[:2, None], y),
        )

    def test_name_appears_in_the_lowered_program(self):
        for op in RELATIONS:
            jitted = jax.jit(lambda a, op=op: op(x=a, y=a + 1, name=f"my_{op.__name__}"))
            self.assertIn(f"my_{op.__name__}", jitted.lower(np.arange(4)).as_text(debug_info=True))

    def test_invalid_arguments_raise_type_error(self):
        wide, narrow = np.zeros(2, np.int32), np.zeros(2, np.int16)
        for op in RELATIONS:
            for x, y in (
                (wide, narrow),
                (narrow, wide),
                (wide, wide > 0),
                (wide, wide * 0.5),
                (wide, [1]),
            ):
                self.assertRaises(TypeError, op, x, y)
            self.assertRaises(TypeError, op, wide, wide, cond=1)
            self.assertRaises(TypeError, op, wide, wide, force_cpu=1)

    def test_the_result_stays_on_the_inputs_device(self):
        device = jax.devices("cpu")[-1]
        x, y = jax.device_put((np.array([3, 3]), np.array([3, 2])), device)
        for actual, expected in ((jaxops.less_than(x, y), [0, 0]), (jaxops.equal(x, 0), [0, 0])):
            self.assertEqual(actual.devices(), {device})
            self.assert_arrays_equal(actual, expected)

    @parameterized.product(first=support.FLOAT_DTYPES, second=support.FLOAT_DTYPES)
    def test_floats_promote_and_keep_subnormals(self, first, second):
        x, y = make_extreme_values(first)[:, None], make_extreme_values(second)
        with support.enable_x64_for(first, second):
            self.assert_eager_and_jit_equal(
                compare_with_jaxops,
                x,
                y,
                expected=compare_with_numpy(x.astype(np.float64), y.astype(np.float64)),
            )

    @parameterized.product(
        dtype=[np.dtype(bool), *support.INTEGER_DTYPES, *support.FLOAT_DTYPES], x64=[False, True]
    )
    def test_python_scalars_compare_exactly(self, dtype, x64):
        x, jitted = (
            make_extreme_values(dtype),
            jax.jit(lambda x, s: (compare_with_jaxops(x, s), compare_with_jaxops(s, x))),
        )
        integers = [
            0,
            1,
            -1,
            2,
            300,
            -300,
            2**24 + 1,
            2**31 - 1,
            -(2**31),
            2**32,
            2**63 - 1,
            2**64 + 5,
        ]
        floats = [
            0.1,
            2.5,
            -2.5,
            2.0,
            1e-40,
            -1e-40,
            2.0**31,
            -(2.0**31),
            2.0**63,
            1e300,
            np.inf,
            np.nan,
        ]

        def get_expected(s):
            if dtype.kind == "V":  # NumPy has no promotion rule for bfloat16
                return compare_with_numpy(
                    x.astype(np.float64), np.array(float(s)).astype(dtype).astype(np.float64)
                )
            return compare_with_numpy(x.astype(np.int64) if dtype.kind == "b" else x, s)

        def swap_operands(results):
            return tuple(results[i] for i in (2, 3, 0, 1, 4, 5))

        with jax.enable_x64(x64 or dtype.itemsize == 8), np.errstate(over="ignore"):
            for s in integers + floats:
                self.assert_arrays_equal(
                    (compare_with_jaxops(x, s), compare_with_jaxops(s, x)),
                    (get_expected(s), swap_operands(get_expected(s))),
                )
                narrowed = jax.dtypes.canonicalize_dtype(type(s))
                if isinstance(s, float) or np.iinfo(narrowed).min <= s <= np.iinfo(narrowed).max:
                    received = np.array(s).astype(narrowed).item()
                    self.assert_arrays_equal(
                        jitted(x, s),
                        (get_expected(received), swap_operands(get_expected(received))),
                    )

    @parameterized.parameters((1, 2.5), (2.5, 2), (2**24 + 1, 2.0**24), (0.5, 0.5), (3, 3))
    def test_two_scalars_match_numpy(self, x, y):
        self.assert_eager_and_jit_equal(
            compare_with_jaxops, x, y, expected=compare_with_numpy(x, y)
        )

    def test_complex_equality_matches_numpy(self):
        x = np.array([1, 1 + 1e-40j, 1j, np.nan], np.complex64)
        for y in (x[::-1], x.real, 1, 1j):
            self.assert_eager_and_jit_equal(
                lambda x, y: (jaxops.equal(x, y), jaxops.not_equal(y, x)),
                x,
                y,
                expected=(x == y, x != y),
            )
        for y in (1 + 0j, 1 + 1j):
            self.assert_eager_and_jit_equal(
                jaxops.equal, np.arange(3), y, expected=np.arange(3) == y
            )


if __name__ == "__main__":
    absltest.main()
