"""The long division that gives integer data its thresholds, against Python's integers."""

import random

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops._algorithms.binning import thresholds
from jaxops._numerics import sort_keys
from jaxops._numerics.double_double import DoubleDouble, encode_number


class LongDivisionTest(support.TestCase):
    @parameterized.parameters("int32", "int64", "uint64")
    def test_huge_bounds_cancel_exactly_at_one_edge(self, dtype):
        rng, limits = random.Random(0), np.iinfo(dtype)
        for _ in range(300):
            bin_count = rng.choice([2, 3, 7, 255])
            width = (1 + rng.getrandbits(40)) << rng.choice([12, 30, 64, 100, 500, 900])
            low_count, offset = rng.randrange(bin_count + 1), rng.randrange(-999, 999)
            low, high = offset - width * low_count, 2 * offset + width * (bin_count - low_count)
            bounds = (DoubleDouble.from_words(encode_number(x)) for x in (low, high))
            with np.errstate(all="ignore"):
                actual = thresholds.divide_integer_range(*bounds, bin_count, np.dtype(dtype), 1024)
            for k in range(bin_count + 1):
                edge = -((low * (k - bin_count) - high * k) // bin_count)
                threshold = int(actual.key[k]) + sort_keys.get_key_bias(dtype)
                self.assertEqual(threshold, min(max(edge, limits.min), limits.max))
                self.assertEqual(actual.overflows[k], edge > limits.max)

    @parameterized.parameters(("float32", 2.0**126), ("float64", 2.0**1000))
    def test_every_digit_of_a_traced_bound_counts(self, dtype, width):
        x, bounds = np.int32([-1, 0, 0, 5]), np.array([-width, 2 * width], dtype)
        with support.enable_x64_for(dtype):
            counts = jax.jit(lambda bounds: jaxops.histogram(x, 3, *bounds))(bounds)
        self.assertEqual(counts.tolist(), [1, 3, 0])


if __name__ == "__main__":
    absltest.main()
