"""`number_count`, `bincount` and `joint_count`, on every backend."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized

import jaxops


@support.parameterize_backends
class CountingTest(support.TestCase):
    def assert_count_matches_oracle(self, ids, size, rtol=0.0, axis=None, **arrays):
        def count_ids(ids, arrays):
            return jaxops.number_count(ids, size, axis=axis, **arrays, **self.implementation_kwargs)

        expected = oracles.count_ids(ids, size, axis=axis, **arrays)
        return self.assert_eager_and_jit_equal(count_ids, ids, arrays, expected=expected, rtol=rtol)

    def make_ids(self, shape, size):
        """Returns skewed ids, so that adjacent ones often collide. Some are outside [0, size)."""
        return (self.rng.zipf(1.4, shape) % (size + 3) - 2).astype(np.int32)

    @parameterized.parameters(False, True)
    def test_padding_ids_are_ignored(self, x64):
        with jax.enable_x64(x64):
            counts = self.assert_count_matches_oracle(self.rng.integers(-1, 16, (1000, 2)), 16)
        self.assertEqual(counts.dtype, np.int64 if x64 else np.int32)

    def test_large_batch_matches_oracle(self):
        self.assert_count_matches_oracle(self.rng.integers(-1, 320, (6000, 200)), 320)

    @support.parameterize_dtypes(support.INTEGER_DTYPES)
    def test_extreme_ids_do_not_wrap(self, dtype):
        info = np.iinfo(dtype)
        extremes = [info.min, info.max, info.min + 1, info.max - 1, info.max // 2 + 2]
        wrapping = [
            v for v in (2**8 + 1, 2**16 + 1, 2**32 + 1, 1 - 2**32) if info.min < v < info.max
        ]
        ids = np.array(extremes + wrapping + [0, 1, 1, 127] * 3, dtype)
        with support.enable_x64_for(dtype):
            self.assert_count_matches_oracle(self.rng.choice(ids, 3001), 300)

    @parameterized.parameters(0, 1, 3, 255, 257, 8191, 8193, 40_001)
    def test_lengths_near_tile_multiples_match_oracle(self, length):
        self.assert_count_matches_oracle(self.make_ids(length, 7) + 1, 7)

    @parameterized.parameters(0, 1, 256, 257, 1024, 4096)
    def test_each_bin_count_matches_oracle(self, size):
        self.assert_count_matches_oracle(
            np.append(self.rng.integers(-1, size + 2, 5003), size - 1), size
        )

    def test_identical_ids_are_all_counted(self):
        self.assert_count_matches_oracle(np.full(70_001, 5, np.uint8), 6)

    def test_zero_dimensional_input_is_one_id(self):
        self.assert_count_matches_oracle(np.array(2, np.int32), 4)

    @parameterized.parameters((0,), (1,), (-1,), ((0, 2),), ((),))
    def test_axis_selects_the_reduction_axes(self, axis):
        self.assert_count_matches_oracle(
            self.make_ids((3, 5, 7 if axis == () else 37), 6), 6, axis=axis
        )

    def test_more_rows_than_blocks_match_oracle(self):
        self.assert_count_matches_oracle(self.make_ids((61, 301), 9).astype(np.int8), 9, axis=1)

    @parameterized.parameters(((0, 5), 0), ((0, 5), 1))
    def test_empty_input_gives_zero_counts(self, shape, axis):
        self.assert_count_matches_oracle(np.zeros(shape, np.int32), 3, axis=axis)

    @parameterized.parameters(((6, 11, 41),), ((6, 11, 1),), ((11, 1),), ((41,),), ((),))
    def test_masks_and_weights_broadcast(self, shape):
        weights = self.rng.integers(-50, 50, shape, np.int32)
        where = np.asarray(self.rng.random(shape) < 0.7)
        self.assert_count_matches_oracle(
            self.make_ids((6, 11, 41), 5), 5, axis=(1, 2), weights=weights, where=where
        )

    @support.parameterize_dtypes(support.FLOAT_DTYPES)
    def test_float_weights_sum_in_at_least_float32(self, dtype):
        weights = self.rng.random(3003).astype(dtype)
        with support.enable_x64_for(dtype):
            sums = self.assert_count_matches_oracle(
                self.make_ids(3003, 20), 20, rtol=1e-6, weights=weights
            )
        self.assertEqual(sums.dtype, np.float64 if dtype == np.float64 else np.float32)

    @support.parameterize_dtypes([np.dtype(t) for t in (bool, "i1", "u2", "u4", "i8", "u8")])
    def test_integer_weights_sum_exactly(self, dtype):
        scale = 2**40 + 1 if dtype.itemsize == 8 else 1
        weights = (self.rng.integers(-100 * (dtype.kind == "i"), 100, 2001) * scale).astype(dtype)
        with support.enable_x64_for(dtype):
            sums = self.assert_count_matches_oracle(self.make_ids(2001, 20), 20, weights=weights)
        self.assertEqual(sums.dtype, np.int64 if dtype.itemsize == 8 else np.int32)

    @support.parameterize_dtypes(support.FLOAT_DTYPES[2:])
    def test_subnormal_weights_and_sums_are_preserved(self, dtype):
        smallest_subnormal, smallest_normal = (
            np.finfo(dtype).smallest_subnormal,
            np.finfo(dtype).tiny,
        )
        sums = [
            [smallest_subnormal, 2 * smallest_subnormal],
            [-smallest_subnormal],
            [3 * smallest_normal, -2.5 * smallest_normal],
            [smallest_normal, smallest_subnormal],
            [1, smallest_subnormal],
        ]
        ids = np.repeat(np.arange(5, dtype=np.int32), list(map(len, sums)))
        count_ids = lambda w: jaxops.number_count(ids, 5, weights=w, **self.implementation_kwargs)
        expected = np.array(list(map(sum, sums)), dtype)
        with support.enable_x64_for(dtype):
            self.assert_eager_and_jit_equal(
                count_ids, np.concatenate(sums).astype(dtype), expected=expected
            )

    def test_nan_weight_affects_only_its_bin(self):
        ids, weights = (
            np.array([0, 1, 2, 9, 3]),
            np.array([1, np.nan, np.nan, np.inf, -np.inf], "f4"),
        )
        self.assert_count_matches_oracle(
            ids, 5, weights=weights, where=np.array([1, 0, 1, 1, 1], bool)
        )

    @support.parameterize_dtypes([np.dtype(np.int32), np.dtype(np.int64)])
    def test_integer_sum_overflow_is_reported(self, dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        # Bins: the largest sum, one more, the minimum plus one, the minimum minus one, a full
        # wrap, and a sum that overflows only in an intermediate result.
        sums = [[high], [high, 1], [low, 1], [low, -1], [high, high, 2], [high, high, low, low]]
        ids = np.repeat(np.arange(6, dtype=np.int32), list(map(len, sums)))
        weights = np.concatenate(sums).astype(dtype)

        def count_ids(ids, weights):
            return jaxops.number_count(ids, 6, weights=weights, **self.implementation_kwargs)

        fill = support.get_expected_fill(dtype)
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(
                jax.jit(count_ids)(ids, weights), [high, fill, low + 1, fill, fill, -2]
            )
            with self.assertRaisesRegex(ValueError, "does not fit"):
                count_ids(ids, weights)

    def test_bincount_matches_numpy(self):
        ids = self.rng.integers(0, 40, 500)
        weights = self.rng.integers(0, 9, 500).astype(np.float32)
        self.assert_arrays_equal(
            jaxops.bincount(ids, **self.implementation_kwargs), np.bincount(ids)
        )
        self.assert_arrays_equal(
            jaxops.bincount(ids, weights, 50, **self.implementation_kwargs),
            np.bincount(ids, weights, 50),
        )

    def test_joint_count_matches_oracle(self):
        ids = [
            self.make_ids((4, 501), size).astype(t) for size, t in ((3, "i1"), (5, "i4"), (2, "i2"))
        ]
        where = self.rng.random(501) < 0.8
        bin_indices = list(map(oracles.map_ids_to_bins, ids, (3, 5, 2)))
        self.assert_eager_and_jit_equal(
            lambda *ids: jaxops.joint_count(
                ids, (3, 5, 2), where=where, axis=1, **self.implementation_kwargs
            ),
            *ids,
            expected=oracles.count_joint_bins(bin_indices, (3, 5, 2), where=where, axis=1),
        )


class BincountTest(support.TestCase):
    def test_length_is_inferred_from_unmasked_ids(self):
        ids = np.array([-7, 2, 900, 0])
        self.assert_arrays_equal(jaxops.bincount(ids, where=abs(ids) < 5), [1, 0, 1])

    def test_empty_input_gives_minlength_zeros(self):
        self.assert_arrays_equal(jaxops.bincount(np.zeros(0, int)), np.zeros(0, int))
        self.assert_arrays_equal(jaxops.bincount(np.zeros(0, int), minlength=2), [0, 0])

    def test_length_ignores_ids_out_of_range(self):
        count_ids = lambda ids: jaxops.bincount(ids, minlength=1, length=2)
        self.assert_eager_and_jit_equal(count_ids, np.array([-1, 1, 2]), expected=[0, 1])

    def test_number_count_takes_booleans(self):
        count = lambda ids: jaxops.number_count(ids, 3)
        self.assert_eager_and_jit_equal(count, np.array([True, False, True]), expected=[1, 2, 0])

    def test_booleans_count_as_ids(self):
        flags = np.array([True, False, True])
        self.assert_arrays_equal(jaxops.bincount(flags), [1, 2])
        self.assert_arrays_equal(jaxops.joint_count((flags, ~flags), (2, 2)), [[0, 1], [2, 0]])

    def test_length_is_inferred_from_concrete_input_inside_jit(self):
        ids = jnp.array([1, 1, 3])
        self.assert_arrays_equal(jax.jit(lambda: jaxops.bincount(ids))(), [0, 2, 0, 1])


class CpuBlocksTest(support.TestCase):
    """Shapes that cover each tiling and partitioning of the CPU implementation."""

    runs_on_gpu = False

    @parameterized.parameters(
        *(((n,), None, 19) for n in (8192, 8193, 16_385, 131_071, 524_289, 1_100_003)),
        *(
            ((n,), None, bins)
            for n, bins in ((2**18, 1), (491_521, 8), (1_100_003, 9), (983_040, 16))
        ),
        *(((700_001,), None, bins) for bins in (131_072, 131_073)),
        ((1003, 1001), 1, 300),
        ((1003, 1001), 0, 300),
        ((17, 70_001), 1, 5),
        ((3, 600_001), 1, 5),
        ((400_001, 3), 0, 5),
        ((400_001, 3), 1, 2),
        ((5, 9001), 1, 30_000),
        ((33, 65, 513), (0, 2), 4),
        ((300_001,), (), 2),
    )
    def test_counts_match_oracle(self, shape, axis, bins):
        ids = self.rng.integers(-1, bins + 1, shape, np.int32)
        where = self.rng.random((shape[0],) + (1,) * (len(shape) - 1)) < 0.9
        expected = oracles.accumulate_bins(
            np.where(ids < bins, ids, -1), bins, 1.0, where, axis
        ).astype(int)
        self.assert_arrays_equal(jaxops.number_count(ids, bins, where=where, axis=axis), expected)

    @parameterized.parameters(7, 15)
    def test_packed_counters_do_not_overflow(self, last_id):
        counts = jaxops.number_count(np.full(1_000_003, last_id, np.int8), last_id + 1, where=True)
        self.assert_arrays_equal(counts, [0] * last_id + [1_000_003])

    def test_float_weights_accumulate_no_rounding_error(self):
        sums = jaxops.number_count(jnp.zeros(2**25, np.int8), 1, weights=jnp.full(2**25, 0.1, "f4"))
        self.assert_arrays_equal(sums, [2**25 * 0.1], rtol=1e-6)


if __name__ == "__main__":
    absltest.main()
