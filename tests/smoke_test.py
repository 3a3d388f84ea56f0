"""A short test of a JAX version: each kernel family on each backend, and the core's rules."""

import jax
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler

import jaxops

IDS = np.random.default_rng(0).integers(-1, 9, 20_011, np.int32)


@support.parameterize_backends
class KernelSmokeTest(support.TestCase):
    def test_each_kernel_family_matches_its_oracle(self):
        kwargs = self.implementation_kwargs
        self.assert_arrays_equal(
            jaxops.histogram(IDS / 4, 5, **kwargs), oracles.compute_histogram(IDS / 4, 5)
        )
        if kwargs["implementation"].startswith("triton"):
            return  # it has only the histogram kernel
        self.assert_arrays_equal(
            tuple(jaxops.run_length_encode(IDS, size=99, **kwargs)), oracles.encode_runs(IDS, 99)
        )
        self.assert_arrays_equal(
            tuple(jaxops.group_by(IDS, 8, **kwargs)), oracles.group_ids(IDS, 8)
        )
        self.assert_arrays_equal(jaxops.run_length_decode(IDS, 2, **kwargs), IDS.repeat(2))


class CoreSmokeTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def test_auto_compiles_mosaic_kernels_for_an_h100(self):
        support.skip_if(gpu_compiler.get_skip_reason())
        for op in (jaxops.histogram, jaxops.run_length_encode, lambda x: jaxops.group_by(x, 8)):
            self.assertIn("mosaic_gpu", gpu_compiler.compile(op, IDS).hlo)

    def test_triton_compiles_on_every_jax_that_has_it(self):
        support.skip_if(gpu_compiler.get_skip_reason())
        count = lambda x: jaxops.number_count(x, 8, implementation="triton")
        if jax.__version_info__ < (0, 12, 2):
            self.assertIn("triton", gpu_compiler.compile(count, IDS).hlo)
        else:
            self.assertRaisesRegex(ValueError, "removed", gpu_compiler.compile, count, IDS)

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    def test_gradients_of_sharded_weights(self, axis_type):
        mesh = jax.make_mesh((2,), ("a",), (axis_type,), devices=jax.devices("cpu")[:2])
        weights = jax.device_put(np.ones(64, np.float32), jax.NamedSharding(mesh, jax.P("a")))
        count = lambda w: jaxops.number_count(IDS[:64], 8, weights=w).sum()
        is_counted = (IDS[:64] >= 0) & (IDS[:64] < 8)
        with jax.set_mesh(mesh):
            actual = jax.jit(jax.value_and_grad(count))(weights)
        self.assert_arrays_equal(actual, (int(is_counted.sum()), is_counted.tolist()))

    def test_totals_and_quantiles(self):
        histogram = jaxops.StreamingHistogram.empty(10, -1, 9).add(IDS)
        self.assert_arrays_equal(histogram.to_numpy()[0], np.bincount(IDS + 1))
        self.assert_arrays_equal(jaxops.median(IDS), float(np.median(IDS)))


if __name__ == "__main__":
    absltest.main()
