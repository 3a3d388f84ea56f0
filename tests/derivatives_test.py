"""First and second derivatives in every float argument match finite differences away from ties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from properties_test import draw_examples

import jaxops
from jaxops._core.deferred import call_deferred

STEP = 2.0**-20
ROW_LENGTH = 9
WHERE = np.arange(ROW_LENGTH) != 4
IDS = np.int32([0, 1, 0, -1, 0, 1, 0, 2, 1])  # segment 2 has one element, and segment 3 none


def reduce_segments(reduction, x, fill_value):
    return jaxops.segment_reduce(x.T, IDS, 4, reduction, where=WHERE, fill_value=fill_value)


def compute_quantiles(method, x, q):
    return jaxops.quantile(x, q, 1, method=method, where=WHERE)


# Each takes values, `[2, ROW_LENGTH]`, and two fractions.
OPS = {
    "median": lambda x, _: jaxops.median(x, 1),
    **{m: functools.partial(compute_quantiles, m) for m in ("linear", "midpoint", "higher")},
    **{
        reduction: functools.partial(reduce_segments, reduction)
        for reduction in ("sum", "mean", "var", "std", "min", "max")
    },
}


@functools.cache
def jit_derivatives(name):
    """Returns a function of the arguments and a direction: the loss and its derivatives."""

    def compute_loss(arguments):
        outputs = OPS[name](*arguments).ravel()
        return jnp.sin(outputs + np.arange(outputs.size)).sum()

    def compute_derivatives(arguments, direction):
        return jax.jvp(jax.value_and_grad(compute_loss), (arguments,), (direction,))

    return jax.jit(compute_derivatives)


class FiniteDifferencesTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(*OPS)
    @draw_examples()
    def test_gradient_and_hessian_match_finite_differences(self, name, data):
        rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
        ranks = rng.permutation(2 * ROW_LENGTH).reshape(2, ROW_LENGTH)
        x = (ranks + rng.uniform(0.1, 0.9, ranks.shape)) / 8
        q = (rng.integers(0, WHERE.sum() - 1, 2) + rng.uniform(0.1, 0.9, 2)) / (WHERE.sum() - 1)
        differentiate = lambda *arguments: jax.device_get(jit_derivatives(name)(*arguments))
        for direction in ((rng.standard_normal(x.shape), 0 * q), (0 * x, rng.standard_normal(2))):
            with jax.enable_x64(True):
                (_, gradient), tangents = differentiate((x, q), direction)
                (above, _), (below, _) = (
                    differentiate((x + h * direction[0], q + h * direction[1]), direction)
                    for h in (STEP, -STEP)
                )
            expected = jax.tree.map(lambda a, b: (a - b) / (2 * STEP), above, below)
            assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-6)
            jax.tree.map(assert_close, tangents, expected)
            assert_close(sum(map(np.vdot, gradient, direction)), expected[0])


class QuantileDerivativeTest(support.TestCase):
    uses_llvm_optimizer = False

    def test_an_integer_rank_has_the_slope_above_it_and_the_last_rank_the_slope_below(self):
        for x, q, expected in (
            (np.arange(101), [0.5], [100]),
            ([1, 2, 4], [0, 0.5, 1], [2, 4, 4]),
            ([1, 2, np.inf], [0, 0.5, 1], [2, np.inf, 0]),
            ([-3e38, 3e38, 3e38], [0.25, 0.5, 1], [np.inf, 0, 0]),
            ([7], [0.5], [0]),
        ):
            gradient = jax.grad(lambda q, x: jaxops.quantile(x, q).sum())
            self.assert_eager_and_jit_equal(gradient, *map(np.float32, (q, x)), expected=expected)

    def test_the_slope_of_64_bit_integers_is_their_exact_difference(self):
        derivative = jax.jacfwd(lambda q: jaxops.quantile(2**62 + np.array([0, 3]), q))
        self.assert_eager_and_jit_equal(derivative, np.float32(0.5), expected=3)

    def test_the_mixed_derivative_is_the_same_in_either_order(self):
        for outer, inner in ((0, 1), (1, 0)):
            derivative = jax.jacrev(jax.grad(jaxops.quantile, inner), outer)
            x = np.float32([1, 2, 4])
            self.assert_eager_and_jit_equal(derivative, x, np.float32(0.7), expected=[0, -2, 2])

    def test_an_infinite_neighbour_of_weight_zero_leaves_the_gradient_finite(self):
        x = np.float32([1, 2, np.inf])
        self.assert_eager_and_jit_equal(jax.grad(jaxops.median), x, expected=[0, 1, 0])


class SegmentDerivativeTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(
        ("var", np.float32([2**24, 2**24 + 2]), [-1, 1]),
        ("var", np.float64([2**53, 2**53 + 2]), [-1, 1]),
        ("std", np.float32([2**24, 2**24 + 2]), [-0.5, 0.5]),
        ("std", np.float32([1e-40, 3e38]), [-0.5, 0.5]),
        ("std", np.float64([1e-320, 3e-320]), [-0.5, 0.5]),
        ("std", np.float32([0.1, 0.1]), [0, 0]),
        ("std", np.float32([5]), [0]),
    )
    def test_the_gradient_of_a_spread_does_not_round_the_mean(self, reduction, values, expected):
        ids = np.zeros(len(values), np.int32)
        gradient = jax.grad(lambda x: jaxops.segment_reduce(x, ids, 1, reduction)[0])
        with support.enable_x64_for(values.dtype):
            self.assert_eager_and_jit_equal(gradient, values, expected=expected, rtol=1e-15)


def square_value(_, x):
    return x**2


class OperationTest(support.TestCase):
    def test_an_operation_with_no_derivative_rule_refuses_a_tangent(self):
        square = lambda x: call_deferred(square_value, None, jnp.asarray(x))
        with self.assertRaisesRegex(
            NotImplementedError, r"square_value\(None\) has no derivative rule"
        ):
            jax.grad(square)(jnp.float32(3))
        self.assertEqual(jax.grad(lambda x: x * square(jax.lax.stop_gradient(x)))(3.0), 9)


if __name__ == "__main__":
    absltest.main()
