"""Batching, gradients, control flow, export and JAX's strict modes."""

import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify
from jax.test_util import check_grads

import jaxops

EDGES = np.array([-2, -0.5, 0, 3], np.float32)

# Each takes float values and integer ids of one shape.
OPS = {
    "number_count": lambda x, i: jaxops.number_count(i, 5, weights=x, where=x > -1),
    "integer_weights": lambda x, i: jaxops.bincount(i, i.astype(np.int8), length=5),
    "joint_count": lambda x, i: jaxops.joint_count((i, x > 0), (5, 2)),
    "histogram": lambda x, i: jaxops.histogram(x, 6, density=True),
    "traced_bounds": lambda x, i: jaxops.histogram(i, 3, x.min(), x.max()),
    "explicit_edges": lambda x, i: jaxops.histogram(x.astype(jnp.bfloat16), EDGES),
    "histogramdd": lambda x, i: jaxops.histogramdd(jnp.stack([x, -x], -1), (2, 3)),
    "unique_consecutive": lambda x, i: jaxops.unique_consecutive(i, True, True, size=9),
    "run_length_encode": lambda x, i: jaxops.run_length_encode(jnp.maximum(x, 0), where=i > 0),
    "unique_by_sorting": lambda x, i: jaxops.unique_all(x, where=i > 2),
    "unique_by_counting": lambda x, i: jaxops.unique(i, True, True, size=4, upper_range=5),
    "unique_slices": lambda x, i: jaxops.unique(jnp.stack([i, i * i]), True, axis=-1, size=4),
    "masks": lambda x, i: (jaxops.nonzero(i, size=9), jaxops.masked_select(x, i > 2)),
    "segment_std": lambda x, i: jaxops.segment_reduce(
        x, i % 3, 4, "std", where=i != 1, fill_value=0
    ),
    "segment_rows": lambda x, i: [
        jaxops.segment_reduce(jnp.stack([x, -x], -1), i % 3, 2, name) for name in ("sum", "max")
    ],
    "bin_index": lambda x, i: jaxops.histogram_bin_index(x, 6, where=i > 0),
    "group_by": lambda x, i: jaxops.group_by(i, 4, capacity=i.max()),
    "run_length_decode": lambda x, i: jaxops.run_length_decode(x, abs(i), size=40),
    "align_groups": lambda x, i: jaxops.align_groups(jaxops.group_by(i, 4), 3),
    "quantile": lambda x, i: jaxops.quantile(x, [0.3, 1], where=i > 0),
    "median": lambda x, i: jaxops.median(i),
    "weighted_quantile": lambda x, i: jaxops.quantile(x, 0.4, method="inverted_cdf", weights=i + 2),
    "segment_quantile": lambda x, i: jaxops.segment_quantile(x, i * i % 2, 2, [0.3, 1]),
    "top_k": lambda x, i: jaxops.top_k(x, 2, where=i != 0),
    "kth_value": lambda x, i: jaxops.kth_value(x, jnp.clip(i[..., 0], 1, 2)),
    "top_p": lambda x, i: jaxops.top_p_threshold(x, 0.6),
    "sort": lambda x, i: (
        jaxops.sort(x * x + i.astype(x.dtype), descending=True),
        jaxops.sort(i),
        jaxops.argsort(x),
    ),
    "argsort_bools": lambda x, i: jaxops.argsort(i > 2),
    "searchsorted": lambda x, i: (
        jaxops.searchsorted(EDGES, x),
        jaxops.searchsorted(jnp.sort(i.ravel()), i, "right"),
    ),
    "matching": lambda x, i: (jaxops.isin(i, [1, 4]), jaxops.index_of(i.ravel(), i + 1)),
    "segment_logsumexp": lambda x, i: jaxops.segment_reduce(
        x, i % 3, 4, "logsumexp", where=i != 1, fill_value=0
    ),
    "segment_argmax": lambda x, i: jaxops.segment_reduce(x, i, 4, "argmax"),
    "tree_histogram": lambda x, i: jaxops.tree.histogram([x, -2 * x, x.astype(jnp.bfloat16)], 3)[
        :2
    ],
    "tree_quantile": lambda x, i: jaxops.tree.quantile([x, -2 * x, i + 9], [0.3, 0.5]),
    "shaped_streaming": lambda x, i: (
        jaxops.StreamingHistogram.empty(4, -1, 1, shape=2)
        .add(jnp.stack([x, -x]), axis=range(1, x.ndim + 1))
        .quantile(0.5)
    ),
    "one_hot": lambda x, i: jaxops.one_hot(abs(i), 6),
    "compare": lambda x, i: (jaxops.less_than(x, x.astype(np.float16)), jaxops.equal(i, 2.0)),
    "tally": lambda x, i: jaxops.Tally.zeros(i.shape).add(abs(i)),
    "streaming": lambda x, i: (
        jaxops.StreamingHistogram.empty(4, -1, 1).add(x).quantile([0.4, 0.6]).astype(np.float32)
    ),
}
parameterize_ops = parameterized.named_parameters(OPS.items())


class _TransformationTestCase(support.TestCase):
    def make_inputs(self, *shape):
        ids = self.rng.integers(-1, 6, shape, np.int32)
        return jnp.asarray(self.rng.standard_normal(shape, np.float32)), jnp.asarray(ids)

    def assert_trees_close(self, actual, expected):
        self.assert_arrays_equal(
            jax.tree.leaves(actual), tuple(jax.tree.leaves(expected)), rtol=1e-5
        )


def _stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _get_float_leaves(tree):
    return [y for y in jax.tree.leaves(tree) if jnp.issubdtype(y.dtype, jnp.floating)]


def _contract(outputs, cotangents):
    pairs = zip(_get_float_leaves(outputs), cotangents, strict=True)
    return sum(((y * cotangent).sum() for y, cotangent in pairs), 0.0)


def _estimate_gradient(op, x, ids, cotangents, step=2**-11):
    """Returns finite differences of `_contract` over the outputs of `op` for each row of `x`."""
    jitted, gradient = jax.jit(op), np.zeros(x.shape)
    x, ids = jax.device_get((x, ids))
    for row, column in np.ndindex(x.shape):
        row_cotangents = [cotangent[row].astype(np.float64) for cotangent in cotangents]
        losses = []
        for offset in (-step, 0, step):
            perturbed = x[row].copy()
            perturbed[column] += offset
            losses.append(_contract(jax.device_get(jitted(perturbed, ids[row])), row_cotangents))
        # On one side, an element may cross a bin's edge.
        gradient[row, column] = min(np.diff(losses) / step, key=abs)
    return gradient


class EveryOpTest(_TransformationTestCase):
    is_sampled = True
    uses_llvm_optimizer = False

    @parameterize_ops
    def test_nested_vmap_is_one_batched_call(self, op):
        x, ids = self.make_inputs(2, 3, 40)
        batched = jax.vmap(jax.vmap(op, (0, None)), (0, 1))
        expected = _stack_trees(
            [_stack_trees([op(row, ids[i, 0]) for row in x[i]]) for i in range(2)]
        )
        self.assert_trees_close(batched(x, ids[:, 0].T), expected)
        # The tree ops loop over leaves and passes, and batching must add no loop.
        programs = jax.make_jaxpr(batched)(x, ids[:, 0].T), jax.make_jaxpr(op)(x[0, 0], ids[0, 0])
        self.assertEqual(*(len(re.findall(r"scan\[|while\[", str(p))) for p in programs))

    @parameterize_ops
    def test_outputs_and_gradients_are_correct_through_scan_cond_and_remat(self, op):
        x, ids = self.make_inputs(2, 40)
        expected_outputs = _stack_trees(list(map(op, x, ids)))
        cotangents = [
            self.rng.uniform(1, 2, y.shape).astype(y.dtype)
            for y in _get_float_leaves(expected_outputs)
        ]

        def compute_loss(x):
            def step(_, row):
                return None, lax.cond(row[0].max() > 0, jax.checkpoint(op), op, *row)

            outputs = lax.scan(step, None, (x, ids))[1]
            return _contract(outputs, cotangents), outputs

        gradient, outputs = jax.jit(jax.grad(compute_loss, has_aux=True))(x)
        self.assert_trees_close(outputs, expected_outputs)
        expected_gradient = _estimate_gradient(op, x, ids, cotangents)
        np.testing.assert_allclose(gradient, expected_gradient, atol=0.02)

    @parameterize_ops
    def test_eval_shape_and_disable_jit_match_eager(self, op):
        x, ids = self.make_inputs(40)
        expected = op(x, ids)
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), expected)
        self.assertEqual(str(jax.eval_shape(op, x, ids)), str(types))
        with jax.disable_jit():
            self.assert_trees_close(op(x, ids), expected)

    @parameterize_ops
    def test_strict_modes_do_not_change_results(self, op):
        x, ids = self.make_inputs(41)
        with (
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.checking_leaks(),
        ):
            with jax.transfer_guard("disallow"):
                actual = jax.jit(op)(x, ids)
            with jax.debug_nans(True):  # it fetches every result, which the guard forbids on a GPU
                expected = op(x, ids)
                self.assert_trees_close(jax.jit(op)(x, ids), expected)
        self.assert_trees_close(actual, expected)

    @parameterize_ops
    def test_one_export_serves_cpu_cuda_rocm_and_tpu(self, op):
        x, ids = self.make_inputs(40)
        flat = jax.jit(lambda x, ids: jax.tree.leaves(op(x, ids)))
        exported = jax.export.export(flat, platforms=("cpu", "cuda", "rocm", "tpu"))(x, ids)
        self.assert_trees_close(
            jax.export.deserialize(exported.serialize()).call(x, ids), op(x, ids)
        )

    def test_export_accepts_symbolic_sizes(self):
        def count(ids):
            size = ids.shape[0]
            return (
                jaxops.number_count(ids, size),
                jaxops.one_hot(abs(ids), size),
                jaxops.group_by(ids, size, capacity=2).sizes,
                jaxops.unique_consecutive(ids, size=size),
                jaxops.run_length_decode(ids, 2, size=size),
                jaxops.align_groups(jaxops.group_by(ids, size), 4),
                jaxops.unique(ids, size=size),
                jaxops.nonzero(ids, size=size),
                jaxops.segment_reduce(jnp.stack([ids, ids], -1), ids, size, "mean"),
                jaxops.histogram(ids, 3, 0, size),
            )

        _, ids = self.make_inputs(40)
        ids_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape("length"), ids.dtype)
        exported = jax.export.export(jax.jit(count))(ids_type)
        self.assert_trees_close(exported.call(ids), jax.jit(count)(ids))

    @parameterize_ops
    def test_checkify_reports_nothing_for_valid_input(self, op):
        checked = checkify.checkify(op, checkify.index_checks | checkify.user_checks)
        self.assertIsNone(jax.jit(checked)(*self.make_inputs(40))[0].get())

    @parameterize_ops
    def test_program_has_no_effects_or_callbacks(self, op):
        traced = jax.jit(op).trace(*self.make_inputs(40))
        self.assertEmpty(traced.jaxpr.effects)
        self.assertNotIn("callback", traced.lower().as_text())

    @parameterized.parameters(
        (jaxops.number_count, 3),
        (jaxops.bincount, None, 0),
        (lambda x, name: jaxops.joint_count((x,), (3,), name=name),),
        (jaxops.histogram,),
        (jaxops.histogram_bin_edges,),
        (lambda x, name: jaxops.histogramdd(x[:, None], name=name),),
        (lambda x, name: jaxops.unique_consecutive(x, size=2, name=name),),
        (jaxops.run_length_encode,),
        (jaxops.histogram_bin_index,),
        (jaxops.unique_all,),
        (lambda x, name: jaxops.unique(x, size=2, name=name),),
        (lambda x, name: jaxops.nonzero(x, size=2, name=name),),
        (jaxops.masked_select, True),
        (jaxops.segment_reduce, np.arange(4), 3),
        (jaxops.group_by, 3),
        (jaxops.quantile, 0.5),
        (jaxops.median,),
        (jaxops.tree.histogram,),
        (jaxops.tree.quantile, 0.5),
        (jaxops.sort,),
        (jaxops.argsort,),
        (jaxops.searchsorted, 1),
        (jaxops.isin, 1),
        (jaxops.index_of, 1),
        (jaxops.one_hot, 3),
    )
    def test_name_appears_in_the_lowered_program(self, op, *arguments):
        kwargs = {"length": 3} if op is jaxops.bincount else {}
        named = jax.jit(lambda x: op(x, *arguments, **kwargs, name="my_scope"))
        self.assertIn("my_scope", named.lower(jnp.arange(4)).as_text(debug_info=True))


@support.parameterize_backends
class CountingTest(_TransformationTestCase):
    @parameterized.parameters(range(4))
    def test_vmap_over_one_argument_matches_oracle(self, mapped):
        x, weights = self.rng.standard_normal((2, 3, 700), np.float32)
        arrays = [x, weights, x > weights, np.sort(weights[:, :5])]
        arrays = [a if i == mapped else a[0] for i, a in enumerate(arrays)]

        def compute_row(histogram, i):
            x, weights, where, edges = (a[i] if j == mapped else a for j, a in enumerate(arrays))
            return histogram(x, edges, weights=weights, where=where)

        def batched(x, weights, where, edges):
            return jaxops.histogram(
                x, edges, weights=weights, where=where, **self.implementation_kwargs
            )

        actual = jax.vmap(batched, [0 if i == mapped else None for i in range(4)])(*arrays)
        self.assert_arrays_equal(
            actual,
            np.stack([compute_row(oracles.compute_histogram, i) for i in range(3)]),
            rtol=1e-5,
        )

    def test_gradients_match_finite_differences_to_second_order(self):
        x, _ = self.make_inputs(3, 50)
        with jax.enable_x64(True):
            weights = jnp.asarray(self.rng.random((1, 50)) + 1)

            def counts(w):
                return (
                    jaxops.histogram(
                        x, 4, -1, 1, w**2, where=x < 0.7, axis=1, **self.implementation_kwargs
                    )
                    ** 2
                )

            check_grads(jax.jit(counts), (weights,), order=2)

    def test_a_named_vmap_makes_range_and_counts_global(self):
        x, ids = self.make_inputs(3, 50)

        def count_values(x, ids):
            return jaxops.histogram(
                x, 5, weights=ids, axis_name="rows", **self.implementation_kwargs
            )

        expected = oracles.compute_histogram(x, 5, weights=ids)
        self.assert_arrays_equal(
            jax.vmap(count_values, axis_name="rows")(x, ids), np.stack([expected] * 3)
        )


class GradientTest(_TransformationTestCase):
    def test_weight_gradient_is_the_cotangent_of_its_bin(self):
        ids, where = jnp.array([2, -1, 0, 2]), jnp.array([True, True, True, False])
        weights = jnp.array([1, 1, 1, np.nan], jnp.bfloat16)

        def compute_loss(w):
            return jaxops.number_count(ids, 3, weights=w, where=where) @ jnp.array([5.0, 6.0, 7.0])

        gradient = self.assert_eager_and_jit_equal(
            jax.grad(compute_loss), weights, expected=[7, 0, 5, 0]
        )
        self.assertEqual(gradient.dtype, jnp.bfloat16)

    def test_scalar_weight_gradient_is_the_in_range_count(self):
        gradient = jax.grad(lambda w: jaxops.number_count(jnp.array([0, 0, 5]), 2, weights=w).sum())
        self.assert_eager_and_jit_equal(gradient, 2.0, expected=2.0)

    def test_histogramdd_density_gradients_match_finite_differences(self):
        with jax.enable_x64(True):
            x, weights = self.rng.random((2, 3000, 2)), jnp.asarray(self.rng.random(3000) + 1)
            density = jax.jit(lambda w: jaxops.histogramdd(x, 3, None, True, w, axis=1)[0])
            check_grads(density, (weights,), order=2)

    def test_jacobians_and_hessians_are_exact(self):
        ids = jnp.array([0, 1, 1])
        count_values = lambda w: jaxops.number_count(ids, 2, weights=w)
        for jacobian in (jax.jacfwd, jax.jacrev):
            self.assert_eager_and_jit_equal(
                jacobian(count_values), jnp.ones(3), expected=[[1, 0, 0], [0, 1, 1]]
            )
        hessian = jax.hessian(lambda w: (count_values(w) ** 2).sum())
        self.assert_eager_and_jit_equal(
            hessian, jnp.ones(3), expected=[[2, 0, 0], [0, 2, 2], [0, 2, 2]]
        )

    def test_run_value_gradient_goes_to_the_first_element(self):
        x, scale = jnp.array([1.0, 1.0, 2.0, 3.0, 3.0]), jnp.arange(1.0, 5.0)
        for values in (
            lambda x: jaxops.unique_consecutive(x, size=4),
            lambda x: jaxops.run_length_encode(x, size=4).values,
        ):
            self.assert_eager_and_jit_equal(
                jax.grad(lambda x, f=values: f(x) @ scale), x, expected=[1, 0, 2, 3, 0]
            )


class ProcessTest(support.TestCase):
    def test_import_changes_no_config_and_initialises_no_backend(self):
        program = """if True:
            import sys, jax
            from jax._src import xla_bridge
            before = dict(jax.config.values)
            import jaxops
            assert {name: jax.config.values[name] for name in before} == before
            assert not xla_bridge.backends_are_initialized()
            assert "jax.experimental.pallas" not in sys.modules
        """
        self.assert_succeeds(support.run_python("-c", program))

    # Under automatic axes the cache key includes a callback address, unless a flag removes it.
    @parameterized.parameters(("Explicit", "false"), ("Auto", "true"))
    def test_the_persistent_cache_hits_in_a_second_process(self, axis_type, ignore_addresses):
        program = """if True:
            import sys, jax, numpy as np, jaxops
            jax.monitoring.register_event_listener(lambda event, **_: print(event))
            x = np.arange(8192, dtype=np.float32)
            work = jax.jit(lambda x: (jaxops.histogram(x, 9), jaxops.one_hot(x.astype(int), 3)))
            work(x)
            mesh = jax.make_mesh((2,), "a", (jax.sharding.AxisType[sys.argv[1]],))
            work(jax.device_put(x, jax.NamedSharding(mesh, jax.P("a"))))
        """
        with tempfile.TemporaryDirectory() as directory:
            environment = dict(
                JAX_COMPILATION_CACHE_DIR=directory,
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
                JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY=ignore_addresses,
                JAX_NUM_CPU_DEVICES="2",
                JAX_PLATFORMS="cpu",
            )
            first, second = (
                support.run_python("-c", program, axis_type, **environment) for _ in range(2)
            )
        self.assert_succeeds(second)
        self.assertIn("cache_misses", first.stdout)
        self.assertIn("cache_hits", second.stdout)
        self.assertNotIn("cache_misses", second.stdout)


class CpuMemoryTest(support.TestCase):
    is_sampled = True
    runs_on_gpu = False

    def compile_for_cpu(self, function, *types):
        on_cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
        return (
            jax.jit(function)
            .lower(*(jax.ShapeDtypeStruct(*t, sharding=on_cpu) for t in types))
            .compile()
        )

    def assert_temp_memory_below_limit(self, function, *types):
        self.assertLessEqual(
            self.compile_for_cpu(function, *types).memory_analysis().temp_size_in_bytes, 4 << 20
        )

    @parameterized.parameters(
        ((2**24,), None),
        ((4099, 4093), None),
        ((4099, 4093), 0),
        ((4099, 4093), 1),
        ((5_592_405, 3), 0),
        ((2**20, 16), 1),
        ((255, 257, 256), (0, 2)),
    )
    def test_temp_memory_is_bounded_for_any_shape(self, shape, axis):
        self.assert_temp_memory_below_limit(
            lambda x: jaxops.number_count(x, 256, axis=axis), (shape, np.int32)
        )
        self.assert_temp_memory_below_limit(
            lambda x: jaxops.histogram(x, 256, axis=axis), (shape, np.float32)
        )

    @support.parameterize_dtypes(
        [np.dtype(t) for t in (np.uint8, jnp.bfloat16, np.float16, np.float64)]
    )
    def test_temp_memory_is_bounded_for_any_dtype(self, dtype):
        with support.enable_x64_for(dtype):
            self.assert_temp_memory_below_limit(
                lambda x: jaxops.histogram(x, 256), ((2**26 // dtype.itemsize,), dtype)
            )

    @parameterized.parameters(((64, 512, 1),), ((512,),), ((64, 512, 512),))
    def test_masks_and_weights_are_not_expanded(self, shape):
        self.assert_temp_memory_below_limit(
            lambda x, where, weights: jaxops.histogram(x, 100, weights=weights, where=where),
            ((64, 512, 512), np.float32),
            (shape, bool),
            (shape, np.float32),
        )

    def test_temp_memory_is_bounded_for_other_bin_specs(self):
        x = ((2**23, 2), np.float32)
        self.assert_temp_memory_below_limit(lambda x: jaxops.histogramdd(x, 30), x)
        self.assert_temp_memory_below_limit(
            lambda x, edges: jaxops.histogram(x, edges), x, ((300,), np.float32)
        )
        self.assert_temp_memory_below_limit(
            lambda x, low: jaxops.histogram(x, 300, low, 9), x, ((), np.float32)
        )
        self.assert_temp_memory_below_limit(
            lambda x: jaxops.number_count(x, 20_000), (x[0], np.int32)
        )

    def test_group_by_is_linear_and_never_copies_its_counters(self):
        element_count, group_count = 2**20, 65_536
        compiled = self.compile_for_cpu(
            lambda ids: jaxops.group_by(ids, group_count), ((element_count,), np.int32)
        )
        self.assertLess(
            compiled.memory_analysis().temp_size_in_bytes, 16 * (element_count + group_count)
        )
        body = re.search(r"body=(%[\w.]+)", compiled.as_text())[1]
        loop = compiled.as_text().split(f"\n{body} ")[1].split("\n}")[0]
        self.assertNotRegex(loop, r"\[\d+\]\S* copy\(")


if __name__ == "__main__":
    absltest.main()
