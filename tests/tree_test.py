"""`tree.histogram` and `tree.quantile`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import sharding_test
import support
from absl.testing import absltest, parameterized
from jax import NamedSharding, P

import jaxops

Q = [0, 0.3, 0.5, 1]


def concatenate_leaves(tree):
    return np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(tree)])


class _TreeTestCase(support.KernelRunTestCase):
    def make_tree(self, *shapes):
        return [(i + 1) * self.rng.standard_normal(s, np.float32) for i, s in enumerate(shapes)]

    def make_mixed_tree(self):
        a, b, c, empty = self.make_tree((20, 30), (30, 20), (600,), (0, 3))
        return {
            "layers": [a, b],
            "c": c.astype(jnp.bfloat16),
            "empty": empty,
            "step": np.int32(7),
            "none": None,
        }


@support.parameterize_xla_and_mosaic
class TreeBackendTest(_TreeTestCase):
    def test_each_leaf_has_its_own_range(self):
        tree = self.make_mixed_tree()
        actual = jax.jit(lambda x: jaxops.tree.histogram(x, 5, **self.implementation_kwargs))(tree)
        for leaf, result in zip(
            jax.tree.leaves(tree), jax.tree.structure(tree).flatten_up_to(actual), strict=True
        ):
            self.assertIsInstance(result, jaxops.tree.Histogram)
            expected = np.histogram(np.float32(leaf) if leaf.ndim else leaf, 5)
            self.assert_arrays_equal(result, expected)

    def test_quantile_is_over_all_elements(self):
        tree = self.make_mixed_tree()
        actual = jaxops.tree.quantile(tree, Q, **self.implementation_kwargs)
        self.assert_arrays_equal(actual, np.float32(np.quantile(concatenate_leaves(tree), Q)))


class TreeTest(_TreeTestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters((4, -1, 2), ([-1, 0, 0.5, 9],))
    def test_given_bins_apply_to_every_leaf(self, *bins):
        tree = [*self.make_tree(50, 50), np.int64([0, 1, 2**40]), 0.25]
        for leaf, result in zip(tree, jaxops.tree.histogram(tree, *bins), strict=True):
            self.assert_arrays_equal(
                result.counts, oracles.compute_histogram(np.asarray(leaf), *bins)
            )

    @parameterized.parameters(
        ([np.int8([-3, 5]), np.uint8([200])], np.int16([-3, 5, 200])),
        ([np.int32([-1]), np.uint32([2**32 - 1, 9])], np.int64([-1, 9, 2**32 - 1])),
        ([np.int64([2**60 + 1, 2**60]), np.int64([3])], np.int64([3, 2**60, 2**60 + 1])),
        ([np.float32([1e-45, -1]), np.float64([1e-300])], np.float64([-1, 1e-300, 2**-149])),
        ([np.float16([1, np.nan]), np.float16([2])], np.float16([np.nan] * 3)),
    )
    def test_mixed_dtypes_keep_their_values(self, tree, expected):
        actual = jaxops.tree.quantile(tree, [0, 0.5, 1], method="lower")
        self.assert_arrays_equal(actual, expected)

    def test_tree_without_elements(self):
        self.assertEqual(jaxops.tree.histogram({"a": None}), {"a": None})
        for tree in ({}, [np.zeros(0, np.float32)] * 2):
            self.assert_arrays_equal(jaxops.tree.quantile(tree, 0.5), np.nan)

    def test_ties_in_different_leaves_share_the_gradient(self):
        tree = [jnp.array([1.0, 4.0]), jnp.array([4.0, 9.0, 4.0], jnp.float16), jnp.array([4.0])]
        gradient = jax.grad(jaxops.tree.quantile)(tree, 0.5)
        self.assert_arrays_equal(gradient, ([0, 0.25], [0.25, 0, 0.25], [0.25]))
        self.assert_arrays_equal(jax.grad(jaxops.tree.quantile, 1)(tree, 0.1), 15)

    def test_gradient_beside_a_float64_constant(self):
        select = lambda x: jaxops.tree.quantile([x, np.float64([9])], 0.5).astype(np.float32)
        self.assert_eager_and_jit_equal(
            jax.grad(select), jnp.array([3.0, 1, 2]), expected=[0.5, 0, 0.5]
        )

    def test_layers_share_a_program_and_are_not_copied(self):
        ops = jaxops.tree.histogram, functools.partial(jaxops.tree.quantile, q=0.9)
        layer = [jax.ShapeDtypeStruct(s, np.float32) for s in ((1024, 2048), (2048, 1024))]
        for op in ops:
            small, large = (jax.jit(op).lower([layer] * count) for count in (1, 8))
            self.assertEqual(*(x.as_text().count("stablehlo.scatter") for x in (small, large)))
            self.assertLess(
                large.compile().memory_analysis().temp_size_in_bytes, 3 * 4 * layer[0].size
            )

    def test_a_model_may_have_more_than_2_to_the_31_elements(self):
        tree = [jax.ShapeDtypeStruct((2**30,), jnp.bfloat16)] * 3
        program = jax.jit(lambda x: jaxops.tree.quantile(x, 0.5)).lower(tree)
        self.assertIn("xi64>", program.as_text())
        self.assertEqual(program.out_info.dtype, jnp.bfloat16)


class ShardedTreeTest(_TreeTestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    @parameterized.parameters(*sharding_test.MODES)
    def test_results_and_gradients_match_one_device_and_no_leaf_is_gathered(self, mode):
        def summarise(tree, axis_name=None):
            quantiles = jaxops.tree.quantile(tree, Q, axis_name=axis_name)
            return quantiles, jaxops.tree.histogram(tree, 5, axis_name=axis_name)

        def evaluate(function, tree):
            return jax.tree.leaves((function(tree), jax.grad(lambda x: function(x)[0].sum())(tree)))

        tree, specs = (
            self.make_tree((154, 308), (154, 308), (308, 154)),
            [P("a", "b")] * 2 + [P("b", "a")],
        )
        mesh, function = sharding_test.make_mesh(mode), summarise
        if mode == "shard_map":
            local = functools.partial(summarise, axis_name=sharding_test.AXES)
            function = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=P())
        sharded = jax.device_put(tree, [NamedSharding(mesh, spec) for spec in specs])
        with jax.set_mesh(mesh):
            program = jax.jit(functools.partial(evaluate, function)).lower(sharded).compile()
        expected = jax.device_get(jax.jit(functools.partial(evaluate, summarise))(tree))
        self.assert_arrays_equal(program(sharded), tuple(expected), rtol=1e-6)
        self.assertNotRegex(program.as_text(), r"all-gather\(|all-to-all\(")


if __name__ == "__main__":
    absltest.main()
