"""Whole programs in XLA's CUDA runtime, where a kernel meets fusions, buffers and launch limits.

Without a GPU they run on the mock driver, which shows what is launched and whether the host waits.
On a GPU their results are compared with the CPU's.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import support
import transformations_test
from absl.testing import absltest, parameterized
from harness import mock_cuda
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops

# Enough for `auto` to select each kernel. XLA fuses only a slice of a multiple of 256 bytes.
LENGTH = 2**18
OPS = transformations_test.OPS | {
    "bigrams": lambda x, i: jaxops.joint_count((i[:-64], i[1:-63]), (64, 64)),
    "integer_range": lambda x, i: (jaxops.histogram(i, 7), jaxops.histogram_bin_edges(i, 7)),
    "integer_streaming": lambda x, i: lax.optimization_barrier(
        jaxops.StreamingHistogram.empty(4, -1, 9)
    ).add(i),
    "traced_edges": lambda x, i: jaxops.histogram(x, jnp.arange(40.0) ** 2 - abs(x[0]), weights=x),
    "traced_edges_in_xla": lambda x, i: jaxops.histogram(
        x, jnp.arange(40.0) - abs(x[0]), implementation="xla"
    ),
    "global_accumulators": lambda x, i: jaxops.number_count(jnp.tile(i, 64), 10**6),
    "other_comparisons": lambda x, i: [
        op(x, i[0].astype(x.dtype))
        for op in (jaxops.less_equal, jaxops.greater_than, jaxops.greater_equal, jaxops.not_equal)
    ],
}
OPS_WITHOUT_KERNEL = {
    *("bin_index", "compare", "one_hot", "other_comparisons"),
    *("tally", "top_k", "traced_edges_in_xla"),
    *("matching", "searchsorted", "sort"),
}


def create_inputs(length):
    rng = np.random.default_rng(0)
    return rng.standard_normal(length, np.float32), rng.integers(-1, 6, length, np.int32)


def call_on_window(op, arrays, offset):
    return op(*(lax.dynamic_slice_in_dim(x, offset, LENGTH) for x in arrays))


def call_in_loop(op, buffers, *arrays):
    """Each step reads a window of `arrays`, and writes into `buffers`, both at odd offsets."""

    def write_outputs(step, buffers):
        outputs = jax.tree.leaves(call_on_window(op, arrays, step + 1))
        pairs = zip(buffers, outputs, strict=True)
        return [
            lax.dynamic_update_slice(x, y.astype(x.dtype).ravel(), [step + 1]) for x, y in pairs
        ]

    return lax.fori_loop(0, 2, write_outputs, buffers)


def create_buffers(op):
    outputs = jax.tree.leaves(jax.eval_shape(op, *create_inputs(LENGTH)))
    return [np.zeros(x.size + 2, jax.dtypes.canonicalize_dtype(x.dtype)) for x in outputs]


def build_alone(op):
    return jax.jit(op), *create_inputs(LENGTH)


def build_loop_with_donation(op):
    def run_program(buffers, *arrays):
        on_slices = op(*(x[1:-1] for x in arrays))
        return on_slices, call_in_loop(op, buffers, *arrays)

    return jax.jit(run_program, donate_argnums=0), create_buffers(op), *create_inputs(LENGTH + 2)


def build_gradient_in_shard_map(op):
    """Each device scans a batch of rows, and no device communicates."""

    def compute_loss(x, ids):
        def step(_, offset):
            return None, jax.vmap(lambda *row: call_on_window(op, row, offset))(x, ids)

        outputs = jax.tree.leaves(lax.scan(step, None, np.int32([1, 2]))[1])
        losses = (jnp.nansum(y, dtype=x.dtype) for y in outputs if y.dtype == x.dtype)
        return sum(losses, 0.0 * x[0, 0]), [y.reshape(1, -1) for y in outputs]

    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    gradient = jax.grad(compute_loss, has_aux=True)
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    arrays = [x.reshape(4, -1) for x in create_inputs(4 * (LENGTH + 2))]
    return jax.jit(mapped), *jax.device_put(arrays, jax.NamedSharding(mesh, P("rows")))


def build_data_dependent_control_flow(op):
    """The mock driver computes no predicate, so both branches call `op`."""

    def run_program(is_enabled, *arrays):
        branches = [functools.partial(call_on_window, op, arrays, offset) for offset in (1, 2)]
        first = lax.cond(is_enabled, *branches)

        def step(state):
            return state[0] + 1, call_on_window(op, arrays, state[0])

        initial = 1, jax.tree.map(jnp.zeros_like, first)
        return first, lax.while_loop(lambda state: is_enabled & (state[0] < 3), step, initial)[1]

    return jax.jit(run_program), np.True_, *create_inputs(LENGTH + 2)


def record_program(build_program, op_name):
    return mock_cuda.record_activity(*build_program(OPS[op_name]))


def record_grouping(group_count):
    group_ids = jax.jit(lambda ids: jaxops.group_by(ids, group_count))
    return mock_cuda.record_activity(group_ids, np.zeros(2**24, np.int32))


def record_count_on_devices(ordinals, implementation=None):
    mesh = jax.sharding.Mesh([jax.devices()[i] for i in ordinals], "rows")
    ids = jax.device_put(np.zeros((2, LENGTH), np.int32), jax.NamedSharding(mesh, P("rows")))
    count_ids = lambda x: jaxops.number_count(x, 256, axis=1, implementation=implementation)
    return mock_cuda.record_activity(jax.jit(count_ids), ids)


def record_with_leak_check(op_name):
    with jax.checking_leaks():
        return mock_cuda.record_activity(jax.jit(OPS[op_name]), *create_inputs(LENGTH + 1))


def record_without_isolation(op_name):
    from pallas_kernels.mosaic import launch

    with mock.patch.object(launch, "_isolate_buffer", lambda x: x):
        return mock_cuda.record_activity(jax.jit(OPS[op_name]), *create_inputs(LENGTH + 64))


def record_launch_case(name):
    return mock_cuda.record_activity(jax.jit(LAUNCH_CASES[name][1]), *LAUNCH_CASES[name][2]())


def create_zeros(*types):
    return lambda: [np.zeros(*array_type) for array_type in types]


# name: (the most launches on an H100, the function, a function that creates its arguments)
FLOATS, IDS = (2**22, "f4"), (2**22, "i4")
LAUNCH_CASES = {
    "median": (10, jaxops.median, create_zeros(FLOATS)),
    "median_per_channel": (14, lambda x: jaxops.median(x, 0), create_zeros(((2**13, 512), "f4"))),
    "traced_edges": (8, jaxops.histogram, create_zeros(FLOATS, (257, "f4"))),
    "logarithmic": (6, jaxops.StreamingHistogram.add, lambda: (jaxops.StreamingHistogram.logarithmic(), np.zeros(*FLOATS))),
    "segment_variance": (7, lambda *x: jaxops.segment_reduce(*x, 256, "var"), create_zeros(FLOATS, IDS)),
    "decode": (10, lambda *x: jaxops.run_length_decode(*x, size=2**22), create_zeros((2**20, "i4"), (2**20, "i4"))),
    "aligned_groups": (4, lambda x: jaxops.align_groups(jaxops.group_by(x, 256), 64), create_zeros((2**14, "i4"))),
}  # fmt: skip

# One op of each kernel family, and one whose kernel output has an initial value.
SAMPLE_OPS = ("number_count", "run_length_encode", "group_by", "global_accumulators")


parameterize_ops = parameterized.named_parameters([(name, name) for name in OPS])


class MockGpuTestCase(support.TestCase):
    runs_on_gpu = False
    capability = "9.0"

    def call_on_gpu(self, function, *arguments):
        support.skip_if(mock_cuda.get_skip_reason())
        return mock_cuda.call_on_gpu(self.capability, function, *arguments)

    def check_alone_and_in_a_loop(self, name):
        alone = self.call_on_gpu(record_program, build_alone, name)
        self.assertEqual(alone.host_wait_count, 0)
        self.assertEqual(bool(alone.mosaic_kernels), name not in OPS_WITHOUT_KERNEL, alone)
        in_loop = self.call_on_gpu(record_program, build_loop_with_donation, name)
        self.assertEqual(in_loop.host_wait_count, 0)
        self.assertEqual(sorted(in_loop.mosaic_kernels), sorted(3 * alone.mosaic_kernels))

    def check_gradient_in_shard_map(self, name):
        activity = self.call_on_gpu(record_program, build_gradient_in_shard_map, name)
        self.assertEqual(activity.host_wait_count, 0)
        self.assertEqual(bool(activity.mosaic_kernels), name not in OPS_WITHOUT_KERNEL)


class SharedMemoryTest(MockGpuTestCase):
    # With these group counts, the scratch arrays of 32 warps take all shared memory.
    @parameterized.parameters(("8.0", 456), ("8.6", 600), ("9.0", 904))
    def test_group_by_leaves_room_for_static_shared_memory(self, capability, group_count):
        self.capability = capability
        activity = self.call_on_gpu(record_grouping, group_count)
        self.assertEqual(activity.mosaic_kernels, ["count_ids", "rank_ids"])


class LaunchCountTest(MockGpuTestCase):
    @parameterized.named_parameters((name, name) for name in LAUNCH_CASES)
    def test_launch_count_is_within_its_limit(self, name):
        activity = self.call_on_gpu(record_launch_case, name)
        self.assertNotEmpty(activity.mosaic_kernels)
        self.assertLessEqual(len(activity.launches), LAUNCH_CASES[name][0], activity.launches)
        self.assertEqual(activity.host_wait_count, 0)


class H100Test(MockGpuTestCase):
    """`tests/long/runtime_sweep_test.py` runs every op in each program, and on other GPUs."""

    is_sampled = True

    @parameterize_ops
    def test_op_runs_without_a_host_wait(self, name):
        activity = self.call_on_gpu(record_program, build_alone, name)
        self.assertEqual(activity.host_wait_count, 0)
        self.assertEqual(bool(activity.mosaic_kernels), name not in OPS_WITHOUT_KERNEL)

    @parameterized.parameters(*SAMPLE_OPS)
    def test_op_runs_in_a_loop(self, name):
        self.check_alone_and_in_a_loop(name)

    @parameterized.parameters("traced_edges", "run_length_encode")
    def test_gradient_runs_in_shard_map(self, name):
        self.check_gradient_in_shard_map(name)

    @parameterized.parameters(*SAMPLE_OPS)
    def test_op_runs_in_cond_and_while(self, name):
        activity = self.call_on_gpu(record_program, build_data_dependent_control_flow, name)
        self.assertGreaterEqual(len(activity.mosaic_kernels), 2)
        self.assertGreater(activity.host_wait_count, 0, "the program's own predicates are logged")

    def test_kernel_leaks_no_tracer(self):
        activity = self.call_on_gpu(record_with_leak_check, "global_accumulators")
        self.assertNotEmpty(activity.mosaic_kernels)

    def test_fused_slice_would_be_rejected(self):
        with self.assertRaisesRegex(Exception, "not 256-byte aligned"):
            self.call_on_gpu(record_without_isolation, "bigrams")

    @parameterized.parameters(([7], True), ([8], False), ([0, 7], True), ([0, 8], False))
    def test_auto_avoids_mosaic_from_the_ninth_gpu(self, ordinals, expects_kernel):
        activity = self.call_on_gpu(record_count_on_devices, ordinals)
        self.assertEqual(bool(activity.mosaic_kernels), expects_kernel)
        self.assertNotEmpty(activity.launches)

    def test_mosaic_on_the_ninth_gpu_raises(self):
        with self.assertRaisesRegex(ValueError, "only on the first 8 GPUs"):
            self.call_on_gpu(record_count_on_devices, [8], "mosaic")


class CoverageTest(support.TestCase):
    runs_on_gpu = False

    def test_ops_call_every_public_function(self):
        names = support.PUBLIC_FUNCTIONS
        with contextlib.ExitStack() as stack:
            spies = [
                stack.enter_context(mock.patch(f"jaxops.{name}", wraps=names[name]))
                for name in names
            ]
            for op in OPS.values():
                jax.eval_shape(op, *create_inputs(99))
        self.assertEmpty([name for name, spy in zip(names, spies, strict=True) if not spy.called])


class RealGpuTest(support.TestCase):
    @parameterized.parameters(
        *((build_loop_with_donation, name) for name in OPS),
        *((build_data_dependent_control_flow, name) for name in SAMPLE_OPS),
    )
    def test_result_equals_the_cpu_result(self, build_program, name):
        support.skip_if(not support.ON_GPU and "needs a GPU")
        jitted, *arrays = build_program(OPS[name])
        actual = jax.tree.leaves(jitted(*arrays))
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.tree.leaves(jitted(*arrays))
        self.assert_arrays_equal(actual, tuple(expected), rtol=1e-5)


if __name__ == "__main__":
    absltest.main()
