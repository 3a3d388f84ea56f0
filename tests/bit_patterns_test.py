"""Eager, jitted and sharded calls give the same bits for subnormals, signed zeros and NaNs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import NamedSharding, P
from sharding_test import AXES, make_mesh

import jaxops

SHAPE = (4, 16)
EDGES = np.float32([-1e-39, -1e-45, 0, 1e-45, 1e-39, 1])


# Each takes float values and non-negative integer ids of one shape. Sums of floats are left out.
OPS = {
    "unique_all": lambda x, i: jaxops.unique_all(x),
    "unique_slices": lambda x, i: jaxops.unique(x, axis=1, size=16),
    "unique_consecutive": lambda x, i: jaxops.unique_consecutive(x, size=64),
    "consecutive_slices": lambda x, i: jaxops.unique_consecutive(x, axis=1, size=16),
    "run_length_encode": lambda x, i: jaxops.run_length_encode(x, fill_value=-0.0),
    "run_length_decode": lambda x, i: jaxops.run_length_decode(x, i, size=40),
    "masked_select": lambda x, i: jaxops.masked_select(x, i > 0),
    "quantile": lambda x, i: jaxops.quantile(x, [0.3, 0.6], where=i < 2),
    "median": lambda x, i: jaxops.median(x, 1),
    "segment_quantile": lambda x, i: jaxops.segment_quantile(x, i, 2, 0.3, method="lower"),
    "top_k": lambda x, i: jaxops.top_k(x, 9, largest=False),
    "sort": lambda x, i: (jaxops.sort(x), jaxops.argsort(x, 0)),
    "lookup": lambda x, i: (jaxops.searchsorted(EDGES, x), jaxops.isin(-x, x)),
    "tree": lambda x, i: (
        jaxops.tree.histogram([x, -x], EDGES),
        jaxops.tree.quantile([i, x[:2]], 0.2),
    ),
    "segment_argmin": lambda x, i: jaxops.segment_reduce(x, i, 4, "argmin"),
    "kth_value": lambda x, i: jaxops.kth_value(x, 7),
    "top_p_threshold": lambda x, i: jaxops.top_p_threshold(x, 0.5, where=abs(x) < 9),
    "segment_reduce": lambda x, i: jaxops.segment_reduce(x, i, 4, "max", fill_value=-0.0),
    "histogram_bin_edges": lambda x, i: jaxops.histogram_bin_edges(x, 3, where=i < 2),
    "histogram": lambda x, i: jaxops.histogram(x, EDGES),
    "histogram_bin_index": lambda x, i: jaxops.histogram_bin_index(x, EDGES),
    "histogramdd": lambda x, i: jaxops.histogramdd(x[..., None], 3),
    "streaming": lambda x, i: jaxops.StreamingHistogram.empty(EDGES).add(x),
    "nonzero": lambda x, i: jaxops.nonzero(x, size=64),
    "compare": lambda x, i: (jaxops.less_than(x, 1e-45), jaxops.not_equal(x, -x)),
}


def get_bytes(tree):
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


class BitPatternsTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def make_inputs(self, dtype):
        """Only the last row has NaNs, quiet and signalling, and only they have id 2."""
        if np.dtype(dtype).kind == "c":
            (real, ids), (imaginary, _) = (self.make_inputs(np.float32) for _ in range(2))
            return np.stack([real, imaginary], -1).view(dtype)[..., 0], ids
        word = np.dtype(f"u{np.dtype(dtype).itemsize}")
        words = self.rng.integers(0, 4, SHAPE, word)  # zero and the smallest subnormals
        ids = self.rng.integers(0, 2, SHAPE, np.int32)
        infinity = np.array(np.inf, dtype).view(word)
        quiet_nan = np.array(np.nan, dtype).view(word)
        words[-1, :4], ids[-1, :4] = [quiet_nan + 1, quiet_nan + 2, infinity + 1, infinity + 2], 2
        if dtype == jnp.bfloat16:  # the CPU's collectives carry it as float32, without the payload
            words[-1, :4] = quiet_nan
        words |= self.rng.integers(0, 2, SHAPE, word) << 8 * word.itemsize - 1
        return words.view(dtype), ids

    @parameterized.parameters(
        *((name, np.float32) for name in OPS),
        *(("run_length_decode", dtype) for dtype in (jnp.bfloat16, np.float16, np.complex64)),
        ("unique_all", jnp.bfloat16),
    )
    def test_eager_jitted_and_sharded_calls_agree(self, name, dtype):
        op, arrays = OPS[name], self.make_inputs(dtype)
        expected = get_bytes(op(*arrays))
        self.assertEqual(get_bytes(jax.jit(op)(*arrays)), expected)
        for mode in ("automatic", "explicit"):
            sharded = jax.device_put(arrays, NamedSharding(make_mesh(mode), P(*AXES)))
            self.assertEqual(get_bytes(jax.jit(op)(*sharded)), expected, mode)

    def test_sharded_values_are_the_elements_of_the_input(self):
        x = np.float32([-0.0, 1e-40, 2e-40, 1])
        sharded = jax.device_put(x, NamedSharding(make_mesh("automatic"), P("b")))
        for op in (jaxops.unique, lambda x, size: jaxops.run_length_decode(x, 1, size=size)):
            self.assert_eager_and_jit_equal(functools.partial(op, size=4), sharded, expected=x)


if __name__ == "__main__":
    absltest.main()
