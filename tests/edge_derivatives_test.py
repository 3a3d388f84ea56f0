"""Derivatives in bounds, edges, `q`, fill values and selected data, to second order."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops import StreamingHistogram

# No value is near another, or near an edge of the cases below.
X = np.array([0.13, 2.9, 0.71, 1.57, 2.21, 0.37, 1.93, 1.19])
IDS = np.int32([0, 2, 1, 1, 2, 0, 1, 2])
MASK = np.arange(8) != 1  # it hides the maximum
WEIGHTS = np.linspace(1, 2, 8)
EDGES = np.array([0.05, 0.9, 2.05, 3.3])
POINTS = np.stack([np.roll(X, shift) for shift in range(5)], -1)


def compute_edges_and_density(x, *bins, weights=None, **kwargs):
    edges = jaxops.histogram_bin_edges(x, *bins, **kwargs)
    return edges, jaxops.histogram(x, *bins, weights=weights, density=True, **kwargs)


def select_values(x, fill):
    rows, padding = x.reshape(4, 2), dict(size=9, fill_value=fill)
    return (
        jaxops.masked_select(x, MASK, **padding).values,
        jaxops.masked_select(rows, MASK[:4], axis=0, **padding).values,
        jaxops.unique(x, where=MASK, **padding),
        jaxops.unique_all(rows, axis=0, where=MASK[:4], **padding).values,
        jaxops.unique_consecutive(x, where=MASK, **padding),
        jaxops.unique_consecutive(rows, axis=0, where=MASK[:4], **padding),
        jaxops.run_length_encode(x, where=MASK, **padding).values,
        jaxops.run_length_decode(rows[:, :1], IDS[:4], **padding),
    )


# A function, and a value for each of its float arguments.
CASES = {
    "bounds": (
        lambda x, low, high, w: compute_edges_and_density(x, 3, low, high, weights=w),
        (X, 0.05, 3.3, WEIGHTS),
    ),
    "edges": (lambda x, e, w: compute_edges_and_density(x, e, weights=w), (X, EDGES, WEIGHTS)),
    "automatic_range": (lambda x: compute_edges_and_density(x, 3, where=MASK), (X,)),
    "integer_data": (lambda *ends: compute_edges_and_density(IDS, 3, *ends), (-0.3, 2.9)),
    "histogramdd": (
        lambda x, edges, high, w: jaxops.histogramdd(
            x, [2, edges, 3], [None, None, (0, high)], True, w
        ),
        (POINTS[:, :3], EDGES, 3.25, WEIGHTS),
    ),
    "histogramdd_of_grouped_columns": (lambda x: jaxops.histogramdd(x, 2, None, True), (POINTS,)),
    "weights": (
        lambda w: (jaxops.bincount(IDS, w, length=3), jaxops.joint_count([IDS], [3], weights=w)),
        (WEIGHTS,),
    ),
    "streaming_quantile": (
        lambda x, q: StreamingHistogram.empty(EDGES).add(x).quantile(q),
        (X, np.array([0.2, 0.55, 0.9])),
    ),
    "selected_values": (select_values, (X, 0.5)),
}


class FiniteDifferenceTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_first_and_second_derivatives_match(self, function, arguments):
        def compute_loss(vector):
            outputs = jax.tree.leaves(function(*unflatten(vector)))
            flat = jnp.concatenate([y.ravel() for y in outputs])
            return ((flat - jnp.arange(flat.size) % 7 / 3) ** 3).sum()

        @jax.jit
        def differentiate(vector, direction):
            return jax.jvp(jax.value_and_grad(compute_loss), (vector,), (direction,))

        step = 1e-6
        with jax.enable_x64(True):
            vector, unflatten = jax.flatten_util.ravel_pytree(arguments)
            for index, direction in enumerate(np.eye(vector.size)):
                (_, gradient), (slope, hessian_row) = differentiate(vector, direction)
                above, below = (
                    differentiate(vector + offset * direction, direction)[0]
                    for offset in (step, -step)
                )
                first, second = ((a - b) / (2 * step) for a, b in zip(above, below, strict=True))
                np.testing.assert_allclose([slope, gradient[index]], first, 1e-5, 1e-6)
                np.testing.assert_allclose(hessian_row, second, 1e-5, 1e-6)


class ExpectedValueTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(np.float32, np.float64, np.int32)
    def test_edges_are_linear_in_max_with_x64_off(self, dtype):
        def sum_edges(high):
            edges = jaxops.histogram_bin_edges(X.astype(dtype), 4, 0.0, high)
            return edges.astype(np.float32).sum()

        self.assert_eager_and_jit_equal(jax.grad(sum_edges), 3.0, expected=2.5)

    def test_density_gradient_is_that_of_jax_numpy(self):
        def differentiate(compute_density):
            return jax.grad(lambda ends: compute_density(*ends) @ jnp.arange(3.0))

        x, ends = np.float32(X), np.float32([0.05, 3.3])
        expected = differentiate(lambda *ends: jnp.histogram(x, 3, ends, density=True)[0])(ends)
        gradient = differentiate(lambda *ends: jaxops.histogram(x, 3, *ends, density=True))
        self.assert_eager_and_jit_equal(gradient, ends, expected=expected, rtol=1e-5)

    def test_traced_zero_bounds_pass_the_derivative_to_the_extremes_of_the_data(self):
        x = np.float32([1, np.nan, 5, 1, np.inf, 2])
        sum_edges = lambda x, low, high: jaxops.histogram_bin_edges(x, 3, low, high).sum()
        gradient = jax.jit(jax.grad(sum_edges, (0, 1, 2)))
        self.assert_arrays_equal(gradient(x, 0.0, 0.0), ([1, 0, 2, 1, 0, 0], 0, 0), rtol=1e-6)
        self.assert_arrays_equal(gradient(x, 0.0, 1.0), ([0] * 6, 2, 2), rtol=1e-6)

    @parameterized.parameters("vmap", "shard_map", "Explicit", "Auto")
    def test_ties_of_an_automatic_range_share_its_derivative_across_devices(self, mode):
        axis_type = getattr(jax.sharding.AxisType, mode, jax.sharding.AxisType.Auto)
        mesh = jax.make_mesh((2,), ("i",), (axis_type,), devices=jax.devices("cpu")[:2])
        x = jax.device_put(np.float32([[1, 2, 1], [5, 1, 3]]), jax.NamedSharding(mesh, jax.P("i")))
        compute = lambda x, name="i": jaxops.histogram_bin_edges(x, 5, axis_name=name)
        mapped = {
            "vmap": jax.vmap(compute, out_axes=None, axis_name="i"),
            "shard_map": jax.shard_map(compute, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()),
        }.get(mode, lambda x: compute(x, None))
        with jax.set_mesh(mesh):
            gradient = jax.grad(jax.jit(lambda x: mapped(x).sum()))(x)
        self.assert_arrays_equal(gradient, [[1, 0, 1], [3, 1, 0]], rtol=1e-6)

    def test_gradients_inside_shard_map_are_those_of_each_shard(self):
        histogram = jax.device_get(StreamingHistogram.empty(EDGES).add(X))

        @jax.grad
        def differentiate(x):
            density = jaxops.histogram(x, 3, density=True)
            selected = jaxops.masked_select(x, x > 1).values
            return density[0] + selected[0] + histogram.quantile(x[0] / 4)

        mesh = jax.make_mesh(
            (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        )
        mapped = jax.shard_map(differentiate, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        x = np.float32(X)
        expected = np.concatenate([jax.jit(differentiate)(shard) for shard in np.split(x, 2)])
        self.assert_arrays_equal(jax.jit(mapped)(x), expected, rtol=1e-5)

    @parameterized.parameters(0.0, 1.7e9)
    def test_streaming_quantile_has_the_slope_of_the_bin_above_an_integer_rank(self, start):
        histogram = StreamingHistogram.empty(start + np.array([0, 1, 3, 9]))
        histogram = histogram.add(start + np.array([0.5, 0.5, 2, 2]))
        gradient = jax.grad(lambda q: histogram.quantile(q).astype(np.float32).sum())
        q = np.float32([0, 0.25, 0.5, 1])
        self.assert_eager_and_jit_equal(gradient, q, expected=[2, 2, 4, 4])

    @parameterized.parameters(lambda high: (4, 0, high), lambda high: ([0, high],))
    def test_differentiating_streaming_bins_raises_unless_the_gradient_is_stopped(self, get_bins):
        get_last_edge = lambda high: StreamingHistogram.empty(*get_bins(high)).edges[-1]
        for function in (get_last_edge, jax.jit(get_last_edge)):
            self.assertRaisesRegex(TypeError, "stop_gradient", jax.grad(function), 3.0)
        stopped = jax.grad(lambda high: high * get_last_edge(jax.lax.stop_gradient(high)))
        self.assert_arrays_equal(jax.jit(stopped)(3.0), 3.0)


if __name__ == "__main__":
    absltest.main()
