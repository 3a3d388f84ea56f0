"""Which implementation runs: the choice of `auto`, the keyword and the environment variable."""

import logging
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler

import jaxops
from pallas_kernels._compat import HAS_TRITON


def get_type(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def bind_count(bin_count, **kwargs):
    return lambda ids: jaxops.number_count(ids, bin_count, **kwargs)


def get_implementation(function, *types, capability="9.0"):
    text = gpu_compiler.lower(function, *types, capability=capability).as_text()
    return next(iter(re.findall(r"custom_call @\S*(mosaic|triton)", text)), "xla")


class GpuProgramTest(support.TestCase):
    """Programs that are compiled for an H100, unless a test names another GPU."""

    runs_on_gpu = False
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        support.skip_if(gpu_compiler.get_skip_reason())

    @parameterized.parameters(
        ("7.5", 256, "xla"),
        ("8.0", 256, "triton" if HAS_TRITON else "xla"),
        ("8.0", 1024, "xla"),
    )
    def test_selection_without_mosaic(self, capability, bin_count, expected):
        """This process's Mosaic serves 9.0, so it is unavailable for a second architecture."""
        ids = get_type("i4", 2**26)
        actual = get_implementation(bind_count(bin_count), ids, capability=capability)
        self.assertEqual(actual, expected)

    @parameterized.parameters(
        (256, (1000,), "mosaic"),
        (262_144, (2**26,), "mosaic"),
        (32_768, (2**18,), "xla"),
        (4, (10**6, 8), "mosaic"),
        (5000, (10**6, 8), "xla"),
        (2**27, (2**31,), "xla"),
    )
    def test_selection_by_size(self, bin_count, shape, expected):
        with jax.enable_x64(True):
            actual = get_implementation(bind_count(bin_count, axis=-1), get_type("i4", *shape))
        self.assertEqual(actual, expected)

    def test_float8_input_selects_xla(self):
        x = get_type(jnp.float8_e5m2, 2**26)
        self.assertEqual(get_implementation(jaxops.histogram, x), "xla")

    @parameterized.parameters(1, 1001, 65_536)
    def test_small_number_count_is_one_launch(self, size):
        self.assertEqual(
            gpu_compiler.compile(bind_count(256), get_type("i4", size)).launch_count, 1
        )

    @parameterized.parameters(1001, 65_536, 2**26)
    def test_histogram_with_constant_bounds_is_at_most_two_launches(self, size):
        program = gpu_compiler.compile(
            lambda x: jaxops.histogram(x, 256, -4, 4), get_type("f4", size)
        )
        self.assertLessEqual(program.launch_count, 2)
        self.assertNotIn(" conditional(", program.hlo)

    def test_xla_scatters_into_replicas(self):
        count_ids = bind_count(100_000, implementation="xla")
        self.assertIn("s32[3200000]", gpu_compiler.compile(count_ids, get_type("i4", 2**26)).hlo)

    def test_automatic_range_is_one_more_pass(self):
        program = gpu_compiler.compile(jaxops.histogram, get_type("f4", 2**26))
        self.assertLen(program.kernels, 1)
        entry = program.hlo.split("ENTRY")[1]
        (name,) = re.findall(r"(%\S+) = \S+ parameter\(0\)", entry)
        self.assertLen(re.findall(rf"[( ]{re.escape(name)}[,)]", entry), 2)

    def test_runs_and_groups_have_no_while_loop(self):
        ids = get_type("i4", 2**20)
        for op in (jaxops.run_length_encode, lambda x: jaxops.group_by(x, 64, capacity=9)):
            self.assertNotIn("stablehlo.while", gpu_compiler.lower(op, ids).as_text())
        self.assertNotIn(" while(", gpu_compiler.compile(jaxops.run_length_encode, ids).hlo)

    @parameterized.parameters(
        (np.float16, "f16"), (jnp.bfloat16, "bf16"), (jnp.float8_e4m3fn, "f8e4m3fn")
    )
    def test_rounding_to_a_narrow_float_is_not_optimized_away(self, dtype, hlo_name):
        for op in (
            lambda x: jaxops.histogram(x, 2, 0, 2),
            lambda x: jaxops.less_than(x, 1),
            lambda x: jaxops.number_count(np.arange(9), 9, weights=x),
        ):
            program = gpu_compiler.compile(lambda x, op=op: op(x.astype(dtype)), get_type("f4", 9))
            self.assertRegex(program.hlo, rf"= {hlo_name}\[9\S* convert\(")

    @parameterized.parameters([(jnp.float4_e2m1fn,), (jnp.int4,), (jnp.uint2,)])
    def test_runs_of_packed_dtypes_compile_without_a_kernel(self, dtype):
        self.assertEmpty(gpu_compiler.compile(jaxops.run_length_encode, get_type(dtype, 9)).kernels)


class RequestTest(support.TestCase):
    runs_on_gpu = False

    @parameterized.parameters("rocm", "tpu")
    def test_other_accelerators_select_xla(self, platform):
        traced = jax.jit(bind_count(256)).trace(get_type("i4", 2**26))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        self.assertIn("stablehlo.scatter", text)
        self.assertNotRegex(text, "custom_call|stablehlo.while")

    def test_selection_is_logged(self):
        with self.assertLogs("jaxops", logging.DEBUG) as logs:
            jaxops.number_count(np.arange(13), 11, implementation="xla")
        self.assertIn(
            "number_count: xla/cpu-blocks counts 1 rows of 13 into 11 bins", logs.output[0]
        )

    @parameterized.parameters(
        ("triton-interpret", 5000, "at most 4096 bins"), ("triton", 3, "needs an NVIDIA GPU")
    )
    def test_keyword_raises_if_its_kernel_cannot_run(self, implementation, bin_count, reason):
        with self.assertRaisesRegex(ValueError, reason if HAS_TRITON else "removed Pallas Triton"):
            jaxops.number_count(np.arange(3), bin_count, implementation=implementation)

    def test_environment_variable_sets_the_default(self):
        program = """if True:
            import logging, numpy, jaxops
            logging.basicConfig()
            logging.getLogger("jaxops").setLevel("DEBUG")
            for bins, implementation in ((3, "xla"), (4, None), (5000, None)):
                jaxops.number_count(numpy.arange(3), bins, implementation=implementation)
        """
        log = support.run_python("-c", program, JAXOPS_IMPLEMENTATION="triton-interpret").stderr
        expected = ["xla", "triton-interpret", "xla"] if HAS_TRITON else ["xla"]
        self.assertEqual(re.findall(r"number_count: ([\w-]+)\S* counts", log), expected)
        self.assertEqual("removed Pallas Triton" in log, not HAS_TRITON)

    def test_unknown_environment_variable_lists_the_names(self):
        log = support.run_python("-c", "import jaxops", JAXOPS_IMPLEMENTATION="fast").stderr
        self.assertRegex(
            log, "JAXOPS_IMPLEMENTATION.*'fast'.*auto, xla, triton, triton-interpret, mosaic"
        )


class SelfCheckTest(support.TestCase):
    def test_exit_status_reports_a_wrong_result(self):
        from jaxops import __main__

        process = support.run_python("-m", "jaxops")
        self.assert_succeeds(process)
        self.assertIn("xla: ok", process.stdout)
        with mock.patch.object(jaxops, "histogram", lambda x, bins, **_: np.zeros(bins)):
            self.assertEqual(__main__.main(), 1)


if __name__ == "__main__":
    absltest.main()
