"""Eager reductions over ever new lengths reuse a bounded set of programs."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops._core import padding

make_empty_histogram = functools.cache(lambda: jaxops.StreamingHistogram.empty(4, 0, 9))

# Each takes float values, integer ids and a mask.
OPS = {
    "number_count": lambda x, i, m: jaxops.number_count(i, 5, weights=x, where=m),
    "bincount": lambda x, i, m: jaxops.bincount(i, 2, where=m),
    "joint_count": lambda x, i, m: jaxops.joint_count((i, m), (5, 2)),
    "histogram": lambda x, i, m: jaxops.histogram(x, 6),
    "histogram_bin_edges": lambda x, i, m: jaxops.histogram_bin_edges(x, 6, where=m),
    "histogramdd": lambda x, i, m: jaxops.histogramdd(x, 2, [0, 9] * 2, weights=True),
    "streaming": lambda x, i, m: make_empty_histogram().add(x, m),
    "median": lambda x, i, m: jaxops.median(x),
    "keepdims": lambda x, i, m: jaxops.quantile(x, [0.5, 1], (0, 1), keepdims=True),
    "segment_reduce": lambda x, i, m: jaxops.segment_reduce(x, i, 3, "min", where=m),
}


class PaddingTest(support.TestCase):
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(padding, "_UNPADDED_SHAPES_PER_OCTAVE", 0))
        padding._get_call_counter.cache_clear()
        self.addCleanup(padding._get_call_counter.cache_clear)

    def make_inputs(self, length):
        x = self.rng.integers(1, 9, (length, 2)).astype(np.float32)
        ids = np.resize(np.arange(5, dtype=np.int32), x.shape)
        return jax.device_put((x, ids, x > 2))

    @parameterized.named_parameters(OPS.items())
    def test_a_new_length_compiles_nothing_and_gives_the_same_result(self, op):
        op(*self.make_inputs(70))
        inputs = self.make_inputs(71)
        with jax.no_tracing(not support.ON_GPU):  # a GPU pads with a small program
            actual = op(*inputs)
        with mock.patch.object(padding, "pad_reduction", lambda *_: None):
            expected = op(*inputs)
        self.assert_arrays_equal(jax.tree.leaves(actual), tuple(jax.tree.leaves(expected)))

    def test_only_new_and_rare_shapes_are_padded(self):
        is_padded = lambda n: padding.pad_reduction("test", (n,), np.ones(n), None) is not None
        with mock.patch.object(padding, "_UNPADDED_SHAPES_PER_OCTAVE", 2):
            self.assertEqual(list(map(is_padded, (20, 21, 22, 20, 40))), [0, 0, 1, 0, 0])
            self.assertEqual(sum(is_padded(23) for _ in range(300)), 256)

    def test_the_result_stays_on_the_device_of_the_input(self):
        device = jax.devices("cpu")[3]
        counts = jaxops.number_count(jax.device_put(jnp.arange(3), device), 2)
        self.assert_arrays_equal(counts, [1, 1])
        self.assertEqual(counts.devices(), {device})

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    def test_input_on_a_mesh_of_one_device_is_padded(self, axis_type):
        mesh = jax.make_mesh((1,), ("data",), (axis_type,), devices=jax.devices()[-1:])
        x = np.arange(400, dtype=np.float32).reshape(100, 4)
        actual = jaxops.median(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data", None))))
        self.assert_arrays_equal(actual, np.median(x))
        self.assertEqual(actual.sharding.mesh, mesh)

    def test_64_bit_weights_have_64_bit_sums_beside_a_device_array(self):
        ids = jax.device_put(np.int32([0, 0]))
        actual = jaxops.number_count(ids, 1, weights=np.int64([2**30, 2**30]))
        self.assert_arrays_equal(actual, [2**31], dtype=np.int64)

    def test_padding_keeps_64_bit_input(self):
        self.assert_arrays_equal(jaxops.histogram(1.7e9 + np.arange(60), 2), [30, 30])


if __name__ == "__main__":
    absltest.main()
