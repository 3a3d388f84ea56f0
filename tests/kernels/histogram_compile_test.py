"""The machine code of the histogram kernels, compiled without a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler

import jaxops
from pallas_kernels.histogram import TritonKernel
from pallas_kernels.histogram.config import TritonConfig

N = 2**26 + 3


def get_type(dtype, *shape):
    return jax.ShapeDtypeStruct(shape or (N,), dtype)


def bind_count(bin_count, axis=None):
    def count_ids(ids, weights=None, where=None, **kwargs):
        return jaxops.number_count(
            ids, bin_count, weights=weights, where=where, axis=axis, **kwargs
        )

    return count_ids


def bind_histogram(*bin_spec, axis=None):
    return lambda x, w=None, **kwargs: jaxops.histogram(
        x, *bin_spec, weights=w, axis=axis, **kwargs
    )


# name: (the op, the types of its operands...)
VARIANTS = {
    **{f"ids_{t.name}": (bind_count(1024), get_type(t)) for t in support.INTEGER_DTYPES},
    **{f"values_{t.name}": (bind_histogram(1024, 0, 99), get_type(t)) for t in support.INTEGER_DTYPES + support.FLOAT_DTYPES},
    "edges": (jaxops.histogram, get_type("f4"), get_type("f4", 4097)),
    "rows": (bind_count(64, axis=1), get_type("i4", 50_000, 1001)),
    "range_per_row": (lambda x, **kwargs: jax.vmap(functools.partial(jaxops.histogram, **kwargs))(x), get_type("f4", 300, 70_001)),
    "mask": (lambda x, mask, **kwargs: bind_count(256)(x, where=mask, **kwargs), get_type("u1"), get_type(bool)),
    "joint": (lambda *ids, **kwargs: jaxops.joint_count(ids, (15, 17), **kwargs), get_type("u1"), get_type("i4")),
    "points": (lambda x, **kwargs: jaxops.histogramdd(x, 6, [0, 1] * 3, **kwargs), get_type("f4", N, 3)),
    "above_4_gib": (bind_count(256, axis=1), get_type("i2", 5, 2**29 + 1)),
    "weights_float32": (bind_count(64), get_type("i4"), get_type("f4")),
    "weights_bfloat16": (bind_histogram(64, 0, 1), get_type(jnp.bfloat16), get_type(jnp.bfloat16)),
    "weights_float64": (bind_histogram(1024, 0, 1), get_type("f8"), get_type("f8")),
    "weights_int64": (bind_count(64), get_type("i1"), get_type("i8")),
    "weights_broadcast": (bind_count(64), get_type("i4", 2**22, 2), get_type("i4", 2**22, 1), get_type(bool, 2)),
}  # fmt: skip
MOSAIC_VARIANTS = VARIANTS | {
    "tables_in_global_memory": (bind_histogram(50_000, 0, 1), get_type("f4")),
    "slices": (bind_count(150_000), get_type("i4")),
    "global_accumulators": (bind_count(10**6), get_type("i4")),
    "short_rows": (bind_count(64, axis=1), get_type("i4", 2**19, 128)),
    "three_channels": (bind_histogram(256, 0, 1, axis=0), get_type("f4", N, 3)),
    "channel_groups": (bind_histogram(256, 0, 1, axis=0), get_type("f4", 2**16, 1000)),
    "weights_hot_bins": (bind_count(4096), get_type("i4"), get_type("f4")),
    "weights_global_accumulators": (bind_count(10**6), get_type("i4"), get_type("f4")),
}


def compile_variant(name, implementation, capability):
    op, *types = MOSAIC_VARIANTS[name]
    with support.enable_x64_for(*(x.dtype for x in types)):
        function = functools.partial(op, implementation=implementation)
        return gpu_compiler.compile(function, *types, capability=capability)


def find_main_loop(machine_code):
    """Returns the instructions of the shortest loop among those with the most 16-byte loads."""
    instructions, label_indices, loops = [], {}, []
    for label, instruction in re.findall(
        r"^(\.L_x_\d+):|^\s+/\*\w{4,}\*/(.*);", machine_code, re.M
    ):
        if label:
            label_indices[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"BRA.*\((.*)\)", instruction)) and branch[1] in label_indices:
            loops.append(instructions[label_indices[branch[1]] :])
    return max(loops, key=lambda loop: (sum("LDG.E.128" in x for x in loop), -len(loop)))


class MosaicTestCase(support.TestCase):
    runs_on_gpu = False
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        support.skip_if(support.get_compile_skip_reason("mosaic"))

    def check_variant(self, name, capability):
        """`auto` selects a kernel with vector loads, shared atomics and no spills."""
        program = gpu_compiler.call_for_capability(capability, compile_variant, name, None)
        self.assertEqual({kernel.name for kernel in program.kernels}, {"histogram"})
        self.assertNotIn(" transpose(", program.hlo)
        ptx = program.kernels[0].ptx
        assembly = gpu_compiler.assemble(ptx)
        self.assertRegex(ptx, rf"\.target sm_{capability.replace('.', '')}a?\n")
        self.assertEqual(assembly.spill_bytes, 0)
        self.assertNotRegex(ptx, r"\b(atom|red)\S*\.f32")
        self.assertEqual(
            bool(re.search(r"\b(atom|red)\S*\.global", ptx)), "global_accumulators" in name
        )
        if name.startswith("weights"):
            self.assertRegex(ptx, r"atom\S*\.shared\.add\.[uf]64")
        elif name != "global_accumulators":  # the instruction that merges a warp's equal increments
            self.assertIn("ATOMS.POPC.INC", assembly.machine_code)
        if name != "points":  # its columns are interleaved
            self.assertRegex(ptx, r"ld\.global\S*\.(v4\.b32|v2\.b64)")


class MosaicTest(MosaicTestCase):
    is_sampled = True

    # A sample. `tests/long/kernel_variants_test.py` has every variant and architecture.
    @parameterized.parameters(
        ("weights_hot_bins", "8.6"),
        ("values_float32", "12.1"),
        *((name, "9.0") for name in ("slices", "global_accumulators", "channel_groups", "points")),
    )
    def test_variant(self, name, capability):
        self.check_variant(name, capability)

    # The limits are those of version 0.1.0, whose speed was measured on an H100.
    @parameterized.parameters(
        ("ids_int32", 92 / 16),
        ("ids_uint8", 74 / 16),
        ("values_float32", 362 / 16),
        ("values_bfloat16", 393 / 16),
        ("tables_in_global_memory", 485 / 16),
        ("weights_float32", 174 / 8),
    )
    def test_main_loop_instructions_per_element(self, name, limit):
        ptx = compile_variant(name, "mosaic", "9.0").ptx
        loop = find_main_loop(gpu_compiler.assemble(ptx).machine_code)
        self.assertGreaterEqual(sum("LDG.E.128" in x for x in loop), 2)
        self.assertLessEqual(len(loop) / sum("ATOMS" in x for x in loop), limit)

    def test_export(self):
        count_ids = jax.jit(functools.partial(bind_count(9), implementation="mosaic"))
        exported = jax.export.export(count_ids, platforms=["cuda"])(get_type("i4"))
        self.assertIn("mosaic_gpu", jax.export.deserialize(exported.serialize()).mlir_module())


class TritonTestCase(support.TestCase):
    runs_on_gpu = False

    def setUp(self):
        super().setUp()
        support.skip_if(support.get_compile_skip_reason("triton"))

    def check_variant(self, name, capability):
        """Sums are wide and never atomic."""
        ptx = compile_variant(name, "triton", capability).kernels[0].ptx
        self.assertIn(f".target sm_{capability.replace('.', '')}", ptx)
        self.assertNotRegex(ptx, r"\b(atom|red)\.")
        products = set(re.findall(r"\b(?:wg)?mma\S*\.m\d+n\d+k\d+\S*?((?:\.[sufb]f?\d+)+)\b", ptx))
        if name.startswith("weights"):
            self.assertEmpty(products)
            self.assertRegex(ptx, r"add(\.rn)?\.f64" if "float" in name else r"add\.s64")
        else:
            self.assertNotEmpty(products)
            self.assertContainsSubset(products, {".s32.s8.s8.s32", ".s32.s8.s8"})


class TritonTest(TritonTestCase):
    @parameterized.parameters(
        ("ids_uint8", "8.0"), ("values_float32", "9.0"), ("weights_float32", "9.0")
    )
    def test_variant(self, name, capability):
        self.check_variant(name, capability)

    def test_export(self):
        count_ids = jax.jit(functools.partial(bind_count(9), implementation="triton"))
        # JAX promises no compatibility for this call, so exporting it must be allowed by name.
        allowed = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
        export = jax.export.export(count_ids, platforms=["cuda"], disabled_checks=allowed)
        self.assertIn("gpu.triton", export(get_type("i4")).mlir_module())

    def test_offsets_that_overflow_in_pallas_are_rejected(self):
        count_ids = functools.partial(bind_count(9, axis=1), implementation="triton")
        with self.assertRaisesRegex(ValueError, "cannot index"):
            gpu_compiler.lower(count_ids, get_type("u1", 3, 2**30))

    def test_chunk_counts_fit_int32_and_the_total_is_int64(self):
        kernel = TritonKernel(TritonConfig(programs_per_sm=0.001))
        with jax.enable_x64(True):
            count_ids = functools.partial(bind_count(9), implementation=kernel)
            lowered = gpu_compiler.lower(count_ids, get_type("i1", 2**33))
        self.assertIn("tensor<8x16x16xi32>", lowered.as_text())
        self.assertEqual(lowered.out_info.dtype, np.int64)


if __name__ == "__main__":
    absltest.main()
