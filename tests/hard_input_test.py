"""Small inputs that other libraries get wrong, and NumPy arrays with unusual memory layouts."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops


def make_float32(*values):
    return np.array(values, np.float32)


@functools.partial(support.parameterize_backends, eager_name_prefix="")
class CountingCasesTest(support.TestCase):
    @parameterized.named_parameters(
        ("bfloat16_counts_keep_growing", np.zeros(1000, jnp.bfloat16), (1, 0, 1), [1000]),
        ("integral_floats", np.arange(1, 21, dtype="f4"), (20, 1, 21), [1] * 20),
        ("tenths", np.arange(10, dtype="f4") / 10, (10, 0, 1), [1] * 10),
        ("timestamps", 1_700_000_000 + np.arange(100, dtype="i4"), (4,), [25] * 4),
        ("integer_on_an_edge", np.array([7]), (50, 0, 14), np.eye(50, dtype=int)[25]),
        ("fractional_bounds", np.arange(4), (2, 0.5, 2.5), [1, 1]),
        ("range_width_overflows", make_float32(-3e38, -1e38, 1e38, 3e38), (2,), [2, 2]),
        ("edges_coincide", make_float32(1e9, 1e9), (4,), [0, 0, 0, 2]),
        ("nan_in_the_data", make_float32(0, np.nan, 1), (2,), [1, 1]),
        ("subnormals", make_float32(-1e-40, 1e-40), (2, -1, 1), [1, 1]),
        ("subnormal_range", make_float32(0, 1e-45, 3e-45, 6e-45), (2,), [2, 2]),
    )
    def test_histogram_gives_exact_counts(self, x, spec, expected):
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, *spec, **self.implementation_kwargs), x, expected=expected
        )

    def test_counts_above_2_to_the_24_are_exact(self):
        count_values = lambda x: jaxops.histogram(x, 1, 0, 1, **self.implementation_kwargs)
        self.assert_eager_and_jit_equal(count_values, jnp.zeros(2**24 + 10), expected=[2**24 + 10])

    def test_negative_ids_are_ignored(self):
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.number_count(x, 2, **self.implementation_kwargs),
            np.array([-1, -1, 1]),
            expected=[0, 1],
        )

    def test_uint8_weights_do_not_wrap(self):
        count_values = lambda w: jaxops.bincount(
            np.array([0, 0]), w, length=1, **self.implementation_kwargs
        )
        self.assert_eager_and_jit_equal(
            count_values, np.array([200, 100], np.uint8), expected=[300]
        )

    def test_weights_accumulate_no_rounding_error(self):
        count_values = lambda x, w: jaxops.number_count(
            x, 1, weights=w, **self.implementation_kwargs
        )
        self.assert_eager_and_jit_equal(
            count_values,
            np.zeros(10**6, "i4"),
            np.full(10**6, 0.1, "f4"),
            expected=[1e5],
            rtol=1e-6,
        )

    def test_uint8_labels_do_not_wrap(self):
        count_pairs = lambda y: jaxops.joint_count((y, y), (19, 19), **self.implementation_kwargs)
        self.assert_eager_and_jit_equal(
            count_pairs, np.array([18], np.uint8), expected=np.diag(np.eye(19, dtype=int)[18])
        )


@support.parameterize_backends
class HugeInputTest(support.TestCase):
    @parameterized.parameters((np.int32, 2**28), (np.uint8, 2**30))
    def test_number_count_with_offsets_above_4_gib(self, dtype, elements_per_gib):
        support.skip_if(not support.ON_GPU and "needs a GPU; tests/kernels simulates part of it")
        with jax.enable_x64(True):
            x = jax.jit(
                lambda: (jnp.arange(5 * elements_per_gib + 3) // elements_per_gib).astype(dtype)
            )()
            self.assert_arrays_equal(
                jaxops.number_count(x, 6, **self.implementation_kwargs),
                [elements_per_gib] * 5 + [3],
            )


class OtherCasesTest(support.TestCase):
    def assert_raises_eager_and_jit(self, error, function, *arrays):
        self.assertRaises(error, function, *arrays)
        self.assertRaises(error, jax.jit(function), *arrays)

    def test_reversed_range_raises(self):
        self.assert_raises_eager_and_jit(
            jaxops.RangeError, lambda x: jaxops.histogram(x, 1, 5, 1), make_float32(3)
        )

    def test_one_hot_depth_may_exceed_the_id_dtype(self):
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, 300), np.uint8(3), expected=np.eye(300)[3]
        )

    def test_float_ids_raise(self):
        self.assert_raises_eager_and_jit(
            TypeError, lambda x: jaxops.one_hot(x, 400), jnp.array(300, jnp.bfloat16)
        )

    def test_a_scalar_does_not_wrap(self):
        self.assert_eager_and_jit_equal(
            jaxops.less_than, np.array([100], np.uint8), 300, expected=[True]
        )

    def test_mixed_integer_dtypes_raise(self):
        self.assert_raises_eager_and_jit(
            TypeError, jaxops.less_than, np.array([3e9], "u4"), np.array([5], "i4")
        )

    def test_equality_has_no_tolerance(self):
        self.assert_eager_and_jit_equal(
            jaxops.equal, make_float32(1e-20), make_float32(0), expected=[False]
        )

    def test_leading_nan_is_a_separate_run(self):
        x, expected = make_float32(np.nan, 1, 1), ([np.nan, 1], [1, 2])
        self.assert_arrays_equal(jaxops.unique_consecutive(x, return_counts=True), expected)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.unique_consecutive(x, False, True, size=2), x, expected=expected
        )

    def test_float64_range_width_may_overflow_or_be_subnormal(self):
        with jax.enable_x64(True):
            for x in ([-1.7e308, -1e308, 1e308, 1.7e308], [-2e-323, -5e-324, 5e-324, 2e-323]):
                self.assert_eager_and_jit_equal(
                    lambda x: jaxops.histogram(x, 2), np.array(x), expected=[2, 2]
                )

    @parameterized.parameters(
        (jnp.bfloat16, np.float32),
        (np.float16, np.float32),
        (jnp.float8_e4m3fn, np.float32),
        (jnp.float4_e2m1fn, np.float32),
        (np.float32, np.float64),
    )
    def test_rounding_to_a_narrow_float_is_preserved(self, narrow, wide):
        """XLA may skip the rounding in a conversion that is followed by a widening one."""

        def apply_ops(x):
            ones, exact = x.astype(narrow), jnp.ones(3, wide)
            return (
                jaxops.histogram(ones, 2, 0, 2),
                jaxops.histogram(x, 1, 0 * ones[0], ones[0]),
                jaxops.histogram(exact, jnp.append(0 * ones[0], ones[0])),
                jaxops.equal(ones, exact),
                jaxops.run_length_encode(ones)[1],
                jaxops.number_count(np.arange(3), 3, weights=ones),
            )

        with support.enable_x64_for(wide):
            x = 1 - np.finfo(wide).eps * np.arange(1, 4, dtype=wide)
            self.assert_eager_and_jit_equal(
                apply_ops, x, expected=([0, 3], [3], [3], [True] * 3, [3, 0, 0], [1] * 3)
            )


def _make_memory_map(x):
    with tempfile.TemporaryFile() as file:
        x.tofile(file)
        return np.memmap(file, x.dtype, "r", shape=x.shape)


class NumpyInputTest(support.TestCase):
    @parameterized.named_parameters(
        ("strided", lambda x: np.repeat(x, 2, 1)[:, ::2]),
        ("reversed", lambda x: x[::-1].copy()[::-1]),
        ("transposed", np.asfortranarray),
        ("read_only", lambda x: np.broadcast_to(x, x.shape)),
        ("big_endian", lambda x: x.astype(x.dtype.newbyteorder(">"))),
        (
            "unaligned",
            lambda x: np.frombuffer(b"0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        ),
        ("memory_mapped", _make_memory_map),
    )
    def test_memory_layout_does_not_change_results(self, rearrange):
        def apply_every_op(x, ids):
            return jax.tree.leaves(
                (
                    jaxops.number_count(ids, 5, weights=x, axis=0),
                    jaxops.histogram(x, 4),
                    jaxops.histogramdd(x, 2),
                    jaxops.unique_consecutive(ids),
                    jaxops.run_length_encode(ids),
                    jaxops.group_by(ids, 5),
                    jaxops.one_hot(ids),
                    jaxops.less_than(x, 0.5),
                )
            )

        for itemsize in (4, 8):
            x, ids = (
                self.rng.random((6, 3)).astype(f"f{itemsize}"),
                np.arange(18, dtype=f"i{itemsize}").reshape(6, 3) // 4,
            )
            self.assert_arrays_equal(
                apply_every_op(rearrange(x), rearrange(ids)), tuple(apply_every_op(x, ids))
            )

    @parameterized.parameters(np.uint8, np.int64, np.array, jnp.array)
    def test_array_scalars_are_valid_sizes_and_bounds(self, scalar):
        ids, two, six = np.array([0, 1, 1, 5]), scalar(2), scalar(6)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.number_count(x, two, axis=np.int64(0)), ids, expected=[1, 2]
        )
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.histogram(x, two, np.float16(0), six), ids, expected=[3, 1]
        )
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.unique_consecutive(x, size=two), ids, expected=[0, 1]
        )
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.group_by(x, two, capacity=two).sizes, ids, expected=[1, 2]
        )


if __name__ == "__main__":
    absltest.main()
