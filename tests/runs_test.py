"""`unique_consecutive`, `run_length_encode` and `run_length_decode`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized

import jaxops


@support.parameterize_xla_and_mosaic
class RunsTest(support.KernelRunTestCase):
    def unique_consecutive(self, *arguments, **keywords):
        return jaxops.unique_consecutive(*arguments, **self.implementation_kwargs | keywords)

    def run_length_encode(self, *arguments, **keywords):
        return jaxops.run_length_encode(*arguments, **self.implementation_kwargs | keywords)

    @parameterized.parameters(None, 1)
    def test_a_masked_element_or_slice_ends_a_run_and_joins_none(self, axis):
        row, where = np.int32([4, 4, 4, 4, 7, 7]), np.array([1, 0, 1, 1, 1, 0], bool)
        x = row if axis is None else np.stack([row * 0, row])
        values = np.take(x, [0, 2, 4], -1)
        expected = values, [0, -1, 1, 1, 2, -1], [1, 2, 1]
        find = lambda x, where, size=3: self.unique_consecutive(
            x, True, True, axis, size=size, where=where
        )
        self.assert_eager_and_jit_equal(find, x, where, expected=expected)
        if self.checks_eager:
            self.assert_arrays_equal(find(x, where, None), expected)

    @parameterized.parameters(
        (False, False, np.float32),
        (False, True, np.float64),
        (True, False, np.float64),
        (True, True, np.float32),
    )
    def test_flags_select_the_outputs(self, inverse, counts, dtype):
        x = self.rng.integers(0, 20, 100).astype(dtype)
        starts, lengths, runs = oracles.find_runs(x)
        with support.enable_x64_for(dtype):
            eager = self.unique_consecutive(x, inverse, counts, dtype="int32")
            jitted = jax.jit(
                lambda x: self.unique_consecutive(x, inverse, counts, size=len(starts))
            )(x)
        default_int = np.int64 if dtype == np.float64 else np.int32
        for actual, index_dtype in ((eager, np.int32), (jitted, default_int)):
            indices = [*[runs] * inverse, *[lengths] * counts]
            expected = (x[starts], *(array.astype(index_dtype) for array in indices))
            with jax.enable_x64(True):
                self.assert_arrays_equal(actual, expected if indices else expected[0])

    @parameterized.parameters(
        (0, [], []), (2, [4, 7], [2, 1]), (5, [4, 7, 4, -1, -1], [2, 1, 3, 0, 0])
    )
    def test_size_truncates_or_pads(self, size, values, counts):
        find_unique = lambda x: self.unique_consecutive(x, True, True, size=size, fill_value=-1)
        self.assert_eager_and_jit_equal(
            find_unique,
            np.array([[4, 4, 7], [4, 4, 4]]),
            expected=(values, [0, 0, 1, 2, 2, 2], counts),
        )

    @parameterized.parameters(0, 1, -1)
    def test_an_axis_compares_whole_slices(self, axis):
        slices = self.rng.integers(0, 2, (40, 1, 2)).astype(np.float32)
        slices[5:7, 0, 0] = np.nan
        starts, counts, inverse = oracles.find_runs(slices)
        actual = self.unique_consecutive(np.moveaxis(slices, 0, axis), True, True, axis)
        self.assert_arrays_equal(actual, (np.moveaxis(slices[starts], 0, axis), inverse, counts))

    def test_fill_value_may_be_a_slice(self):
        find_unique = lambda x, fill: self.unique_consecutive(x, axis=0, size=2, fill_value=fill)
        self.assert_eager_and_jit_equal(
            find_unique, np.ones((3, 2), int), np.array([8, 9]), expected=[[1, 1], [8, 9]]
        )

    @parameterized.parameters(
        (np.zeros(0), None, (np.zeros(0), [], [])),
        (np.array(3), None, ([3], [0], [1])),
        (np.zeros((0, 2)), 0, (np.zeros((0, 2)), [], [])),
        (np.zeros((3, 0)), 0, (np.zeros((1, 0)), [0, 0, 0], [3])),
    )
    def test_empty_and_zero_dimensional_input_is_accepted(self, x, axis, expected):
        self.expects_kernel = x.size > 0
        self.assert_arrays_equal(self.unique_consecutive(x, True, True, axis), expected)

    @support.parameterize_dtypes([*support.FLOAT_DTYPES, np.dtype(np.complex64)])
    def test_nan_zeros_and_subnormals_follow_ieee_equality(self, dtype):
        tiny = jnp.finfo(dtype).smallest_subnormal
        x = np.array([np.nan, np.nan, -0.0, 0.0, tiny, tiny, -tiny, np.inf, np.inf], dtype)
        self.expects_kernel = dtype.kind != "c"
        keywords = {} if self.expects_kernel else {"implementation": "xla"}
        with jax.enable_x64(dtype == np.float64):
            values, counts = self.unique_consecutive(x, return_counts=True, size=6, **keywords)
        self.assert_arrays_equal(counts, [1, 1, 2, 2, 1, 2])
        self.assertEqual(np.asarray(values)[2:].tobytes(), x[[2, 4, 6, 7]].tobytes())

    def test_booleans_form_runs(self):
        self.assert_arrays_equal(
            self.unique_consecutive(np.array([False, False, True])), [False, True]
        )

    def test_size_is_inferred_from_concrete_input_inside_jit(self):
        x = jnp.array([1, 1, 2])
        self.assert_arrays_equal(jax.jit(lambda: self.unique_consecutive(x))(), [1, 2])

    @parameterized.product(
        (
            dict(shape=(31,), size=None),
            dict(shape=(33,), size=40),
            dict(shape=(2, 3, 64), size=5),
            dict(shape=(701, 50), size=None),
            dict(shape=(3, 12_289), size=3000),
            dict(shape=(2, 20_000), size=0),
            dict(shape=(20_000,), size=100_000),
            dict(shape=(3, 0), size=2),
        ),
        masked=[False, True],
    )
    def test_rows_match_oracle(self, shape, size, masked):
        x = self.rng.integers(0, 2, shape, np.int8)
        x[..., shape[-1] // 3 : shape[-1] // 2] = 1  # a run that spans many bitset words
        where = self.rng.random(shape[-1]) < 0.8 if masked else None
        self.expects_kernel = x.size > 0
        width = shape[-1] if size is None else size
        rows = [oracles.encode_runs(x[i], width, where, 9) for i in np.ndindex(shape[:-1])]
        expected = tuple(
            np.reshape(f, shape[:-1] + np.shape(f[0])) for f in zip(*rows, strict=True)
        )
        encode = lambda x, m: self.run_length_encode(x, size=size, where=m, fill_value=9)
        self.assert_eager_and_jit_equal(encode, x, where, expected=expected)

    @parameterized.parameters(1.0, 0.3, 0.001)
    def test_input_of_many_blocks_matches_numpy(self, density):
        x = np.cumsum(self.rng.random(300_001) < density, dtype=np.int32)
        values, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
        self.assert_arrays_equal(self.unique_consecutive(x, True, True), (values, inverse, counts))

    def test_last_run_within_size_stops_far_from_its_start(self):
        x = np.repeat(np.int32([4, 5, 6]), [3, 3000, 9])
        self.assert_arrays_equal(self.run_length_encode(x, size=2).counts, [3, 3000])

    def test_scalar_empty_and_fully_masked_rows_are_accepted(self):
        encode = self.run_length_encode
        self.assert_eager_and_jit_equal(encode, np.array(5), expected=([5], [1], [0], 0, 1))
        self.assertEqual(encode(np.zeros((0, 4))).values.shape, (0, 4))
        self.assert_arrays_equal(
            encode(np.array([5, 5]), where=False), ([0, 0], [0, 0], [2, 2], [-1, -1], 0)
        )


class RunLengthDecodeTest(support.TestCase):
    @parameterized.parameters(0, 70, 400)
    def test_rows_are_repeated_then_truncated_or_padded(self, size):
        values = self.rng.standard_normal((2, 3, 40), np.float32)
        counts = self.rng.integers(0, 4, (3, 40), np.int32)
        counts[0, :5], counts[1, 7], counts[2] = 0, 99, 0
        expected = [
            [
                np.append(np.repeat(v, c), np.full(size, 9, np.float32))[:size]
                for v, c in zip(rows, counts, strict=True)
            ]
            for rows in values
        ]
        decode = lambda v, c: jaxops.run_length_decode(v, c, size=size, fill_value=9)
        self.assert_eager_and_jit_equal(decode, values, counts, expected=np.array(expected))

    @parameterized.parameters(
        ([7, 8], [[1, 2], [0, 1]], [[7, 8, 8], [8, 0, 0]]),
        ([[7], [8]], [1, 2], [[7, 7, 7], [8, 8, 8]]),
        (7, [1, 2], [7, 7, 7]),
    )
    def test_values_and_counts_broadcast_against_each_other(self, values, counts, expected):
        values, counts = np.int32(values), np.int32(counts)
        decode = lambda v, c: jaxops.run_length_decode(v, c, size=3)
        self.assert_eager_and_jit_equal(decode, values, counts, expected=expected)
        self.assert_arrays_equal(jaxops.run_length_decode(values, counts), expected)

    def test_decoding_inverts_encoding_and_infers_the_size(self):
        x = self.rng.integers(0, 2, (3, 100), np.int8)
        self.assert_arrays_equal(jaxops.run_length_decode(*jaxops.run_length_encode(x)[:2]), x)

    @parameterized.parameters(np.int8, np.int32, np.uint32, np.uint64)
    def test_sum_of_counts_does_not_wrap(self, dtype):
        counts = np.array([1, *[np.iinfo(dtype).max] * 2, 3], dtype)
        with support.enable_x64_for(dtype):
            actual = jaxops.run_length_decode(np.arange(4, dtype=np.int8), counts, size=300)
        lengths = np.minimum(counts.astype(np.uint64), 300).astype(int)
        expected = np.append(np.repeat(np.arange(4), lengths), [0] * 300)[:300]
        self.assert_arrays_equal(actual, expected.astype(np.int8))

    def test_concrete_64_bit_arguments_keep_their_width(self):
        values, counts = np.array([2**40 + 1, 3]), np.array([1, 2**32])
        decoded = jaxops.run_length_decode(values, counts, size=3, fill_value=2**41)
        self.assertEqual(decoded.tolist(), [2**40 + 1, 3, 3])
        self.assertEqual(jaxops.run_length_decode(np.array([0.1]), 2).tolist(), [0.1, 0.1])

    def test_no_runs_decode_to_padding(self):
        empty = np.zeros((2, 0), np.int32)
        self.assert_arrays_equal(jaxops.run_length_decode(empty, empty), empty)
        self.assert_arrays_equal(
            jaxops.run_length_decode(empty, 1, size=1, fill_value=7), [[7], [7]]
        )

    def test_traced_negative_count_fills_only_its_row(self):
        decode = jax.jit(lambda c: jaxops.run_length_decode(np.float32([[1, 2]] * 2), c, size=2))
        expected = np.float32([[1, 2], [np.nan, np.nan]])
        self.assert_arrays_equal(decode(np.array([[1, 1], [3, -1]])), expected)


if __name__ == "__main__":
    absltest.main()
