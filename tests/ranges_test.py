"""Which range `min` and `max` select, and what an invalid range leaves in the result."""

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxops
from jaxops._core import invalid_values

VALUES = np.array([-50, 1, 2, 3, 1000])


class RangeTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.product(
        (
            dict(low=2.0, high=2.0, expected=[0, 0, 1, 0], ends=(1.5, 2.5)),
            dict(low=2.5, high=2.5, expected=[1, 0, 0, 1], ends=(2, 3)),
            dict(low=0.0, high=-0.0, expected=[4, 0, 0, 1], ends=(-50, 1000)),
            dict(low=None, high=4.0, expected=[0, 1, 1, 1], ends=(0, 4)),
            dict(low=None, high=None, expected=[4, 0, 0, 1], ends=(-50, 1000)),
        ),
        dtype=[np.float32, np.int32],
    )
    def test_bounds_select_the_range(self, low, high, expected, ends, dtype):
        def compute_histograms(x, low, high):
            counts, (edges,) = jaxops.histogramdd(x[:, None], 4, [(low, high)])
            return jaxops.histogram(x, 4, low, high), counts, edges

        self.assert_eager_and_jit_equal(
            compute_histograms,
            VALUES.astype(dtype),
            low,
            high,
            expected=(expected, expected, np.linspace(*ends, 5).tolist()),
        )

    def test_max_alone_starts_a_streaming_histogram_at_zero(self):
        self.assert_arrays_equal(jaxops.StreamingHistogram.empty(2, max=8).edges, [0, 4, 8])

    @parameterized.parameters(jax.custom_jvp, jax.custom_vjp)
    def test_python_bounds_pass_through_custom_derivatives(self, decorate):
        count = decorate(lambda x, low, high: jaxops.histogram(x, 2, low, high))
        if decorate is jax.custom_jvp:
            count.defjvp(lambda primals, _: (count(*primals), np.zeros(2, jax.dtypes.float0)))
        else:
            count.defvjp(lambda *primals: (count(*primals), None), lambda *_: (None,) * 3)
        call = lambda x: count(x, 0.5, 4)
        self.assert_eager_and_jit_equal(call, VALUES.astype(np.float32), expected=[2, 1])

    def test_python_sizes_pass_through_custom_derivatives(self):
        def apply_ops(x, two):
            return (
                jaxops.number_count(x, two, weights=two),
                jaxops.unique_consecutive(x, size=two, fill_value=two),
                jaxops.group_by(x, two, capacity=two).sizes,
                jaxops.less_than(x, two),
            )

        wrapped = jax.custom_jvp(apply_ops)
        wrapped.defjvp(lambda primals, tangents: jax.jvp(apply_ops, primals, tangents))
        expected = [0, 6], [1, 2], [0, 2], [True] * 3
        self.assert_arrays_equal(wrapped(jnp.ones(3, np.int32), 2), expected)


class FillTest(support.TestCase):
    uses_llvm_optimizer = False

    def test_two_invalid_steps_of_a_scan_stay_visible(self):
        highs = np.where(np.arange(10) % 5, 4, np.nan).astype(np.float32)
        step = lambda total, high: (total + jaxops.histogram(VALUES, 2, 0, high), None)
        total, _ = lax.scan(step, jnp.zeros(2, np.int32), highs)
        self.assertLess(total.max(), -(2**30))

    @parameterized.parameters(np.int32, np.int64)
    def test_no_sum_of_up_to_1000_fills_is_near_zero(self, dtype):
        fill = invalid_values.get_fill_value(dtype)
        self.assertEqual(fill, support.get_expected_fill(dtype))
        self.assertGreaterEqual(abs(np.full(1000, fill).cumsum(dtype=dtype)).min(), 2**20)

    @parameterized.parameters("bounds", "edges")
    def test_an_invalid_value_on_one_device_fills_every_device(self, argument):
        def count(x, high):
            spec = (2, 0, high) if argument == "bounds" else ([0, 2, high],)
            return (
                jaxops.histogram(x, *spec, axis_name="devices"),
                jaxops.histogram_bin_edges(x, *spec, axis_name="devices"),
            )

        x, highs = np.ones((2, 3), np.float32), np.array([4, np.nan], np.float32)
        expected = [[support.get_expected_fill(np.int32)] * 2] * 2, [[np.nan] * 3] * 2
        mesh = jax.make_mesh(
            (2,), ("devices",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        )
        spec = jax.P("devices")
        per_shard = lambda x, high: jax.tree.map(lambda y: y[None], count(x, high[0]))
        for mapped in (
            jax.vmap(count, axis_name="devices"),
            jax.jit(jax.shard_map(per_shard, mesh=mesh, in_specs=spec, out_specs=spec)),
        ):
            self.assert_arrays_equal(mapped(x, highs), expected)


if __name__ == "__main__":
    absltest.main()
