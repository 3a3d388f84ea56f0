"""Sharded input: automatic axes, explicit axes and `shard_map`; one process and two."""

import concurrent.futures
import functools
import socket
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler
from jax import NamedSharding, P
from jax.experimental import checkify, serialize_executable
from jax.sharding import AxisType, Mesh

import jaxops

AXES = ("a", "b")
MODES = ("automatic", "explicit", "shard_map")
_AXIS_TYPES = {"explicit": (AxisType.Explicit,) * 2, "mixed": (AxisType.Explicit, AxisType.Auto)}

# name: (the op, its oracle), each of values x, ids i and a mask m of one column
COUNTING_OPS = {
    "number_count": (
        lambda x, i, m, **k: jaxops.number_count(i, 9, where=m, **k),
        lambda x, i, m: oracles.count_ids(i, 9, where=m),
    ),
    "bincount": (
        lambda x, i, m, **k: jaxops.bincount(i, i - 3, length=9, **k),
        lambda x, i, m: oracles.count_ids(i, 9, weights=i - 3),
    ),
    "joint_count": (
        lambda x, i, m, **k: jaxops.joint_count((i, i // 2), (5, 3), weights=abs(x), **k),
        lambda x, i, m: oracles.count_joint_bins(
            [oracles.map_ids_to_bins(i, 5), oracles.map_ids_to_bins(i // 2, 3)],
            (5, 3),
            weights=abs(x),
        ),
    ),
    "histogram": (
        lambda x, i, m, **k: jaxops.histogram(x, 20, where=m, **k),
        lambda x, i, m: oracles.compute_histogram(x, 20, where=m),
    ),
    "histogramdd": (
        lambda x, i, m, **k: jaxops.histogramdd(jnp.stack([x, x * x], -1), 4, **k)[0],
        lambda x, i, m: oracles.count_joint_bins(
            [oracles.bin_values(c, 4) for c in (x, x * x)], (4, 4)
        ),
    ),
    "quantile": (
        lambda x, i, m, **k: jaxops.quantile(x, [0.01, 0.5], where=m, **k),
        lambda x, i, m: np.quantile(np.float64(x[m[:, 0]]), [0.01, 0.5]),
    ),
    "binned_variance": (
        lambda x, i, m, **k: jaxops.segment_reduce(
            i, jaxops.histogram_bin_index(x, 4, where=m, **k), 4, "var", **k
        ),
        lambda x, i, m: oracles.reduce_segments(i, oracles.bin_values(x, 4, where=m), 4, "var", m),
    ),
    "streaming": (
        lambda x, i, m, **k: (
            jaxops.StreamingHistogram.empty(7, -1, 1).add(x, m, **k).counts.to_array()
        ),
        lambda x, i, m: oracles.compute_histogram(x, 7, -1, 1, where=m).astype(np.float32),
    ),
}
SPECS = (P(*AXES), P(*AXES), P("a", None))


def make_mesh(mode, devices=None):
    devices = jax.devices("cpu") if devices is None else devices
    return Mesh(
        np.reshape(devices, (2, 4)), AXES, axis_types=_AXIS_TYPES.get(mode, (AxisType.Auto,) * 2)
    )


def jit_for_mode(op, mode, mesh):
    if mode != "shard_map":
        return jax.jit(op)
    local = functools.partial(op, axis_name=AXES)
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=SPECS, out_specs=P()))


class _ShardingTestCase(support.TestCase):
    runs_on_gpu = False
    uses_llvm_optimizer = False

    def make_inputs(self, shape=(8, 2400)):
        x = self.rng.standard_normal(shape, np.float32)
        ids = self.rng.integers(-1, 10, shape, np.int32)
        return x, ids, np.arange(shape[0])[:, None] % 3 > 0

    def shard_arrays(self, mesh, arrays, specs=SPECS):
        return [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=False)
        ]

    def run_without_gathering(self, jitted, *arrays):
        compiled = jitted.lower(*arrays).compile()
        self.assertNotRegex(compiled.as_text(), "all-gather|all-to-all|collective-permute")
        return compiled(*arrays)


class CountingTest(_ShardingTestCase):
    is_sampled = True

    @parameterized.product(name=list(COUNTING_OPS), mode=MODES)
    def test_counts_locally_then_reduces(self, name, mode):
        (op, oracle), arrays, mesh = COUNTING_OPS[name], self.make_inputs(), make_mesh(mode)
        actual = self.run_without_gathering(
            jit_for_mode(op, mode, mesh), *self.shard_arrays(mesh, arrays)
        )
        self.assert_arrays_equal(actual, oracle(*arrays), rtol=1e-6)

    @parameterized.parameters(*MODES)
    def test_shards_take_the_fast_path(self, mode):
        mesh, op = make_mesh(mode), COUNTING_OPS["number_count"][0]
        arrays = self.shard_arrays(mesh, self.make_inputs((8, 2**20)))
        compiled = jit_for_mode(op, mode, mesh).lower(*arrays).compile()
        self.assertIn(" while(", compiled.as_text())
        self.assertEqual(compiled.as_text().count(" all-reduce("), 1)

    @parameterized.parameters("bincount", "histogram")
    def test_x64_reaches_the_partitioners_thread(self, name):
        (op, oracle), (x, ids, mask), mesh = (
            COUNTING_OPS[name],
            self.make_inputs(),
            make_mesh("automatic"),
        )
        arrays = x.astype(np.float64), ids.astype(np.int64), mask
        with jax.enable_x64(True):
            actual = jax.jit(op)(*self.shard_arrays(mesh, arrays))
            self.assert_arrays_equal(actual, oracle(*arrays))

    @parameterized.parameters(*MODES)
    def test_density_and_its_gradient_work_in_strict_modes(self, mode):
        mesh, (x, ids, mask) = make_mesh(mode), self.make_inputs((8, 40))

        def get_max_density(weights, x, mask, **kwargs):
            points = jnp.stack([x, x * x], -1)
            return jaxops.histogramdd(points, 3, None, True, weights, **kwargs)[0].max()

        arrays = abs(ids).astype(np.float32), x, mask
        expected = jax.jit(jax.value_and_grad(get_max_density))(*arrays)
        with (
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.set_mesh(mesh),
        ):
            actual = jax.value_and_grad(jit_for_mode(get_max_density, mode, mesh))(
                *self.shard_arrays(mesh, arrays)
            )
        self.assert_arrays_equal(actual, expected, rtol=1e-5)

    @parameterized.product(mode=MODES, dtype=support.FLOAT_DTYPES[2:])
    def test_reduction_preserves_subnormal_sums(self, mode, dtype):
        smallest_subnormal, smallest_normal = (
            np.finfo(dtype).smallest_subnormal,
            np.finfo(dtype).tiny,
        )
        weights = np.array(
            [
                [smallest_subnormal, 3 * smallest_normal, 1, 0],
                [
                    smallest_subnormal,
                    -2.5 * smallest_normal,
                    smallest_subnormal,
                    -smallest_subnormal,
                ],
            ],
            dtype,
        )
        ids, mesh = np.int32([[0, 1, 2, 3], [0, 1, 2, 3]]), make_mesh(mode)
        count_values = lambda w, i, m, **k: jaxops.number_count(i, 4, weights=w, **k)
        with support.enable_x64_for(dtype):
            actual = jit_for_mode(count_values, mode, mesh)(
                *self.shard_arrays(mesh, (weights, ids, ids[:, :1]))
            )
        self.assert_arrays_equal(actual, weights.sum(0))

    @parameterized.parameters(*MODES)
    def test_the_triton_kernel_runs_per_shard(self, mode):
        support.skip_if(support.get_unavailable_reason("triton-interpret", support.Target("cpu")))
        (op, oracle), arrays, mesh = COUNTING_OPS["histogram"], self.make_inputs(), make_mesh(mode)
        op = functools.partial(op, implementation="triton-interpret")
        actual = self.run_without_gathering(
            jit_for_mode(op, mode, mesh), *self.shard_arrays(mesh, arrays)
        )
        self.assert_arrays_equal(actual, oracle(*arrays))

    @parameterized.parameters("automatic", "explicit", "mixed")
    def test_batch_axes_stay_sharded(self, mode):
        mesh, (x, ids, _) = make_mesh(mode), self.make_inputs()
        cases = [
            (lambda x, i: jaxops.number_count(i, 9, axis=1), oracles.count_ids(ids, 9, axis=1)),
            (jax.vmap(lambda x, i: jaxops.histogram(x, 5)), [np.histogram(r, 5)[0] for r in x]),
        ]
        for op, expected in cases:
            actual = self.run_without_gathering(jax.jit(op), *self.shard_arrays(mesh, (x, ids)))
            self.assert_arrays_equal(actual, expected)
            self.assertEqual(actual.sharding.spec[0], "a")

    @parameterized.parameters("automatic", "explicit")
    def test_eager_calls_and_traced_bounds_accept_sharded_input(self, mode):
        mesh, (x, ids, _) = make_mesh(mode), self.make_inputs()
        with jax.set_mesh(mesh):
            on_mesh, ids_on_mesh = self.shard_arrays(mesh, (x, abs(ids)))
            self.assert_arrays_equal(jaxops.bincount(ids_on_mesh), np.bincount(abs(ids).ravel()))
            count_values = lambda x, high: jaxops.histogram(x, 5, 0, high)
            self.assert_eager_and_jit_equal(
                count_values, on_mesh, 0.0, expected=oracles.compute_histogram(x, 5)
            )

    @parameterized.parameters(*MODES)
    def test_gradients_need_no_gather(self, mode):
        mesh, (x, ids, _), scale = make_mesh(mode), self.make_inputs(), jnp.arange(1.0, 10.0)

        def count_values(x, ids, column, **kwargs):
            by_row = jaxops.number_count(ids, 9, weights=column, **kwargs)
            return jaxops.number_count(ids, 9, weights=x, **kwargs) + by_row

        compute_loss = lambda *arrays: (
            jit_for_mode(count_values, mode, mesh)(*arrays) * scale
        ).sum()
        with jax.set_mesh(mesh):
            arrays = self.shard_arrays(mesh, (x, ids, x[:, :1]))
            actual = self.run_without_gathering(jax.jit(jax.grad(compute_loss, (0, 2))), *arrays)
        expected = np.where(ids < 9, ids + 1, 0).astype(np.float32)
        self.assert_arrays_equal(actual, (expected, expected.sum(1, keepdims=True)))

    @parameterized.parameters(*MODES)
    def test_integer_overflow_is_checked_on_the_global_sum(self, mode):
        mesh, ids = make_mesh(mode), np.tile(np.arange(8, dtype=np.int32) % 2, (2, 2))
        weights = np.where(ids, 2**28, [[2**31 - 1], [-(2**31) + 2]]).astype(np.int32)
        count_values = lambda w, i, _, **k: jaxops.number_count(i, 2, weights=w, **k)
        actual = jit_for_mode(count_values, mode, mesh)(
            *self.shard_arrays(mesh, (weights, ids, ids[:, :1]))
        )
        self.assert_arrays_equal(actual, [8, support.get_expected_fill(np.int32)])

    @parameterized.parameters(*MODES)
    def test_segment_rows_and_their_gradients_need_no_gather(self, mode):
        mesh, (x, ids, mask) = make_mesh(mode), self.make_inputs((8, 40))

        def compute_loss(x, ids, mask, **kwargs):
            rows = jnp.stack([x, x * x], -1)
            return sum(
                jaxops.segment_reduce(rows, ids, 9, reduction, where=mask, **kwargs).sum()
                for reduction in ("sum", "std", "max")
            )

        expected = jax.jit(jax.value_and_grad(compute_loss))(x, ids, mask)
        with jax.set_mesh(mesh):
            jitted = jax.jit(jax.value_and_grad(jit_for_mode(compute_loss, mode, mesh)))
            actual = self.run_without_gathering(jitted, *self.shard_arrays(mesh, (x, ids, mask)))
        self.assert_arrays_equal(actual[0], expected[0], rtol=1e-6)
        # The gradient is a float32 sum of terms near 1, which may cancel.
        np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6, atol=1e-6)

    @parameterized.parameters("automatic", "explicit")
    def test_64_bit_results_keep_their_width_with_x64_off(self, mode):
        values, ids = 2**59 + np.arange(8) * 2**7, np.zeros(8, np.int32)

        def compute_statistics(ids):
            sums, variances = (jaxops.segment_reduce(values, ids, 1, r) for r in ("sum", "var"))
            return sums, variances, jaxops.median(values % 2**20, where=ids == 0)

        actual = jax.jit(compute_statistics)(*self.shard_arrays(make_mesh(mode), [ids], [P(AXES)]))
        self.assertEqual([x.dtype for x in actual], [np.int64, np.float64, np.float64])
        self.assertEqual([x.item() for x in actual], [sum(values.tolist()), 86_016, 448])

    @parameterized.parameters("automatic", "explicit")
    def test_segment_features_stay_sharded(self, mode):
        mesh, (x, ids, _) = make_mesh(mode), self.make_inputs((8, 40))
        arrays = self.shard_arrays(mesh, (x, ids[:, 0]), (P(*AXES), P("a")))
        sum_rows = jax.jit(lambda x, i: jaxops.segment_reduce(x, i, 9))
        actual = self.run_without_gathering(sum_rows, *arrays)
        self.assert_arrays_equal(actual, oracles.reduce_segments(x, ids[:, 0], 9, "sum"), rtol=1e-5)

    @parameterized.parameters("automatic", "explicit")
    def test_unique_of_a_small_range_needs_no_gather(self, mode):
        mesh, (_, ids, mask) = make_mesh(mode), self.make_inputs((8, 40))
        find = jax.jit(lambda i, m: jaxops.unique_all(i, where=m, upper_range=10))
        actual = self.run_without_gathering(find, *self.shard_arrays(mesh, (ids, mask), SPECS[1:]))
        self.assert_arrays_equal(actual, oracles.find_unique(ids, 10, mask & (ids >= 0)))

    def test_uneven_shards_match_oracle(self):
        mesh, (_, ids, _) = make_mesh("automatic"), self.make_inputs()
        count_values = jax.jit(lambda ids: jaxops.number_count(ids[:7, :2399], 9))
        self.assert_arrays_equal(
            count_values(*self.shard_arrays(mesh, [ids])), oracles.count_ids(ids[:7, :2399], 9)
        )

    def test_shard_map_over_a_subset_of_axes_needs_no_gather(self):
        mesh, (x, _, _) = make_mesh("automatic"), self.make_inputs()
        local = lambda x: jaxops.histogram(x, 9, axis_name="a")
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"})
        actual = self.run_without_gathering(jax.jit(mapped), *self.shard_arrays(mesh, [x]))
        self.assert_arrays_equal(actual, oracles.compute_histogram(x, 9))

    @parameterized.parameters("automatic", "explicit")
    def test_exported_program_accepts_sharded_input(self, mode):
        mesh, (x, _, _) = make_mesh(mode), self.make_inputs()
        (on_mesh,) = self.shard_arrays(mesh, [x])
        exported = jax.export.export(jax.jit(lambda x: jaxops.histogram(x, 9)))(on_mesh)
        self.assert_arrays_equal(exported.call(on_mesh), oracles.compute_histogram(x, 9))

    def test_checkify_reports_errors_inside_shard_map(self):
        mesh = make_mesh("automatic")
        encode = jax.shard_map(
            lambda i: jaxops.one_hot(i, 7), mesh=mesh, in_specs=P(AXES), out_specs=P(AXES)
        )
        error, _ = jax.jit(checkify.checkify(encode))(jnp.arange(8))
        self.assertIn("one_hot", error.get())


class MeshModesTest(_ShardingTestCase):
    @parameterized.parameters(*COUNTING_OPS)
    def test_auto_axes_inside_an_explicit_mesh(self, name):
        (op, oracle), arrays, mesh = COUNTING_OPS[name], self.make_inputs(), make_mesh("explicit")
        with jax.set_mesh(mesh):
            jitted = jax.jit(jax.sharding.auto_axes(op, out_sharding=P()))
            actual = self.run_without_gathering(jitted, *self.shard_arrays(mesh, arrays))
        self.assert_arrays_equal(actual, oracle(*arrays), rtol=1e-6)

    def test_sharded_weights_make_the_result_varying_without_auto_pcast(self):
        mesh, ids, weights = make_mesh("automatic"), np.int32([0, 1]), np.float32([1, 2, 4, 8])

        def count(axis_name):
            local = lambda i, w: jaxops.number_count(i, 2, weights=w, axis_name=axis_name)
            mapped = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("a")), out_specs=P())
            with jax.auto_pcast(False):
                return jax.jit(mapped)(ids, weights)

        self.assertRaisesRegex(ValueError, "require replication", count, None)
        self.assert_arrays_equal(count("a"), [5, 10])

    def test_reduced_weights_get_an_unreduced_gradient(self):
        mesh, ids = make_mesh("explicit"), np.int32([0, 1, 1, 5])
        with jax.set_mesh(mesh):
            weights = jax.device_put(np.float32([1, 2, 4, 8]), P("a", reduced={"b"}))
            count = lambda w: jaxops.number_count(ids, 2, weights=w)
            self.assert_eager_and_jit_equal(count, weights, expected=[1, 6])
            gradient = jax.jit(jax.grad(lambda w: count(w)[1]))(weights)
            self.assertEqual(gradient.sharding.spec.unreduced, {"b"})
            self.assert_arrays_equal(jax.reshard(gradient, P()), [0, 1, 1, 0])

    def test_an_executable_with_automatic_axes_can_be_serialised(self):
        mesh, (_, ids, _) = make_mesh("automatic"), self.make_inputs()
        (sharded,) = self.shard_arrays(mesh, [ids])
        compiled = jax.jit(lambda i: jaxops.number_count(i, 9)).lower(sharded).compile()
        loaded = serialize_executable.deserialize_and_load(
            *serialize_executable.serialize(compiled), backend="cpu"
        )
        self.assert_arrays_equal(loaded(sharded), oracles.count_ids(ids, 9))

    def test_the_persistent_cache_distinguishes_operations(self):
        program = """if True:
            import sys, jax, numpy as np, jaxops
            mesh = jax.make_mesh((2,), "a", (jax.sharding.AxisType.Auto,))
            ids = jax.device_put(np.ones(8, np.int32), jax.NamedSharding(mesh, jax.P("a")))
            with jax.disable_jit():
                counts = jaxops.joint_count((ids, ids), tuple(map(int, sys.argv[1:])))
            assert counts[1, 1] == 8, counts
        """
        with tempfile.TemporaryDirectory() as directory:
            environment = dict(
                JAX_COMPILATION_CACHE_DIR=directory,
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
                JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="true",
                JAX_NUM_CPU_DEVICES="2",
                JAX_PLATFORMS="cpu",
            )
            for sizes in ((2, 3), (3, 2)):
                self.assert_succeeds(support.run_python("-c", program, *sizes, **environment))


ROW_OPS = {
    "runs": lambda x, i: jaxops.run_length_encode(jnp.sign(x), where=i > 0, size=50),
    "mapped_runs": jax.vmap(lambda x, i: jaxops.unique_consecutive(i, True, True, size=50)),
    "decoded_runs": lambda x, i: jaxops.run_length_decode(x, abs(i), size=50),
    "mapped_groups": jax.vmap(lambda x, i: jaxops.group_by(i, 9, capacity=5)),
    "median": lambda x, i: jaxops.median(x, 1, where=i > 0),
    "mapped_unique": jax.vmap(lambda x, i: jaxops.unique_all(x, where=i > 0)),
    "mapped_masks": jax.vmap(
        lambda x, i: (jaxops.nonzero(i, size=50), jaxops.masked_select(x, i > 0))
    ),
    "one_hot": lambda x, i: jaxops.one_hot(i, 9, axis=1),
    "compare": lambda x, i: (jaxops.less_than(x, 0.5), jaxops.equal(i, i * i)),
}
WHOLE_ARRAY_OPS = {
    "unique": lambda x, i: jaxops.unique_consecutive(i, True, True, size=50),
    "unique_slices": lambda x, i: jaxops.unique_consecutive(i > 8, True, True, 1, size=50),
    "aligned_groups": lambda x, i: jaxops.align_groups(jaxops.group_by(i, 9), 4),
    "distinct": lambda x, i: jaxops.unique_all(x, where=i.min(1, keepdims=True) < 0),
    "distinct_slices": lambda x, i: jaxops.unique(i > 8, True, True, True, 1, size=50),
    "masks": lambda x, i: (jaxops.nonzero(i, size=50), jaxops.masked_select(x, i.min(0) < 0)),
    "groups": lambda x, i: jaxops.group_by(i, 9, capacity=40),
    "quantile": lambda x, i: jaxops.StreamingHistogram.empty(9, -3, 3).add(x).quantile([0.5]),
}


class OtherOpsTest(_ShardingTestCase):
    is_sampled = True

    def assert_matches_single_device(self, actual, op, arrays):
        self.assert_arrays_equal(
            jax.tree.leaves(actual), tuple(jax.tree.leaves(jax.jit(op)(*arrays)))
        )

    @parameterized.product(name=list(ROW_OPS), mode=MODES)
    def test_rows_stay_on_their_devices(self, name, mode):
        op, mesh, arrays = ROW_OPS[name], make_mesh(mode), self.make_inputs((8, 64))[:2]
        mapped = jax.shard_map(op, mesh=mesh, in_specs=P(AXES), out_specs=P(AXES))
        jitted = jax.jit(mapped if mode == "shard_map" else op)
        actual = self.run_without_gathering(jitted, *self.shard_arrays(mesh, arrays, [P(AXES)] * 2))
        self.assert_matches_single_device(actual, op, arrays)

    @parameterized.product(name=[*ROW_OPS, *WHOLE_ARRAY_OPS], mode=MODES[:2])
    def test_partitioned_rows_match_single_device(self, name, mode):
        op, arrays = (ROW_OPS | WHOLE_ARRAY_OPS)[name], self.make_inputs((8, 64))[:2]
        self.assert_matches_single_device(
            jax.jit(op)(*self.shard_arrays(make_mesh(mode), arrays)), op, arrays
        )


class QuantileTest(_ShardingTestCase):
    @parameterized.parameters(*MODES, "mixed")
    def test_short_sharded_rows_and_their_gradient_are_not_gathered(self, mode):
        mesh, x = make_mesh(mode), self.make_inputs((4, 16))[0].round(1)

        def compute(x, **kwargs):
            return jaxops.quantile(x, [0, 0.3, 1], 1, where=x > -1, **kwargs)

        def add_gradient(function):
            compute_loss = lambda x: ((y := function(x)).sum(), y)
            return jax.jit(jax.grad(compute_loss, has_aux=True))

        mapped = jax.shard_map(
            functools.partial(compute, axis_name="b"),
            mesh=mesh,
            in_specs=P("a", "b"),
            out_specs=P(None, "a"),
        )
        with jax.set_mesh(mesh):
            jitted = add_gradient(mapped if mode == "shard_map" else compute)
            gradient, values = self.run_without_gathering(jitted, *self.shard_arrays(mesh, [x]))
        expected_gradient, expected_values = add_gradient(compute)(x)
        self.assert_arrays_equal(values, expected_values)
        self.assert_arrays_equal(gradient, expected_gradient, rtol=1e-5)

    @parameterized.parameters("automatic", "explicit")
    def test_shard_map_over_a_subset_of_axes_needs_no_gather(self, mode):
        mesh, x = make_mesh(mode), self.make_inputs((4, 16))[0]
        local = lambda x: jaxops.median(x, 1, axis_name="b")
        mapped = jax.shard_map(
            local, mesh=mesh, in_specs=P(None, "b"), out_specs=P(), axis_names={"b"}
        )
        actual = self.run_without_gathering(jax.jit(mapped), *self.shard_arrays(mesh, [x]))
        self.assert_arrays_equal(actual, np.median(x, 1))

    def test_sharded_q_has_a_gradient(self):
        mesh, x = make_mesh("explicit"), np.arange(16, dtype=np.float32)
        with jax.set_mesh(mesh):
            arrays = self.shard_arrays(mesh, (x, np.float32([0.3, 0.7])), (P(AXES), P("a")))
            gradient = jax.grad(lambda x, q: jaxops.quantile(x, q).sum(), 1)(*arrays)
        self.assert_arrays_equal(gradient, np.float32([15, 15]))

    def test_invalid_or_different_q_on_one_device_fills_all(self):
        mesh, x = make_mesh("automatic"), np.arange(16, dtype=np.float32)
        local = lambda x, q: jaxops.quantile(x, q[0], axis_name=AXES)
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P(AXES), out_specs=P())
        q = np.full((8, 5), 0.5, np.float32)
        q[3, 1:] = [2, -1, np.nan, 0.25]
        self.assert_arrays_equal(jax.jit(mapped)(x, q), np.float32([7.5] + [np.nan] * 4))


class SeveralGpusTest(_ShardingTestCase):
    is_sampled = True

    @parameterized.product(name=list(COUNTING_OPS), mode=MODES)
    def test_each_h100_runs_the_kernel(self, name, mode):
        support.skip_if(gpu_compiler.get_skip_reason())
        self.assert_each_runs_the_kernel(name, mode, "9.0")

    @parameterized.parameters(*MODES)
    def test_each_a100_runs_the_triton_kernel(self, mode):
        support.skip_if(support.get_compile_skip_reason("triton"))
        self.assert_each_runs_the_kernel("histogram", mode, "8.0")

    def assert_each_runs_the_kernel(self, name, mode, capability):
        mesh = make_mesh(mode, gpu_compiler.get_devices(capability, 8))
        types = [
            jax.ShapeDtypeStruct(
                (512, x.shape[1] ** 2), x.dtype, sharding=NamedSharding(mesh, spec)
            )
            for x, spec in zip(self.make_inputs((1, 256)), SPECS, strict=True)
        ]
        hlo = jit_for_mode(COUNTING_OPS[name][0], mode, mesh).lower(*types).compile().as_text()
        self.assertRegex(hlo, r'custom_call_target="[^"]*(mosaic_gpu|triton)')
        self.assertIn("all-reduce", hlo)
        self.assertNotIn("all-gather", hlo)


class TwoProcessesTest(support.TestCase):
    runs_on_gpu = False

    def test_histogram_counts_the_shards_of_both_processes(self):
        worker = """if True:
            import sys, jax, numpy as np, jaxops
            address, rank = sys.argv[1], int(sys.argv[2])
            jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
            x = np.random.default_rng(0).standard_normal((4, 5000), np.float32)
            for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
                mesh = jax.make_mesh((4,), "a", axis_types=(axis_type,))
                sharding = jax.NamedSharding(mesh, jax.P("a"))
                shared = jax.make_array_from_process_local_data(sharding, np.split(x, 2)[rank])
                counts = jax.jit(lambda x: jaxops.histogram(x, 16))(shared)
                np.testing.assert_array_equal(counts, np.histogram(x, 16)[0])
        """
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        environment = dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for process in pool.map(
                lambda process_index: support.run_python(
                    "-c", worker, address, process_index, **environment
                ),
                (0, 1),
            ):
                self.assert_succeeds(process)


if __name__ == "__main__":
    absltest.main()
