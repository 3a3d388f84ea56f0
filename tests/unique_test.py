"""`unique` and `unique_all`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized
from harness import gpu_compiler
from hypothesis import strategies as st
from properties_test import EXAMPLE_COUNT, draw_array, draw_examples, make_scalar_strategy

import jaxops

RADIX_SORT_LENGTH = 9000


@functools.cache
def jit_unique_all(**kwargs):
    return jax.jit(lambda x, where=None: jaxops.unique_all(x, where=where, **kwargs))


@support.parameterize_xla_and_mosaic
class ImplementationsTest(support.KernelRunTestCase):
    @parameterized.parameters(("i4", None), ("f4", None), ("u8", None), ("i4", 6), ("i2", 9999))
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_all_outputs_match_numpy(self, dtype, upper_range, data):
        dtype = np.dtype(dtype)
        x = draw_array(data, dtype, (2, 45), make_scalar_strategy(dtype) | st.integers(0, 6))
        where = draw_array(data, np.dtype(bool), 45, st.booleans())
        is_kept = where if upper_range is None else where & (x >= 0) & (x < upper_range)
        find = jit_unique_all(
            size=7, fill_value=3, upper_range=upper_range, **self.implementation_kwargs
        )
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(find(x, where), oracles.find_unique(x, 7, is_kept, 3))

    def test_slices_match_numpy(self):
        x = self.rng.integers(-1, 1, (2, 40, 2), np.int32)
        actual = jaxops.unique(x, True, True, True, 1, **self.implementation_kwargs)
        self.assert_arrays_equal(actual, np.unique(x, True, True, True, 1))

    @parameterized.parameters(None, 9)
    def test_vmap_over_the_mask_matches_numpy(self, upper_range):
        x, where = self.rng.integers(0, 9, 45, np.int32), self.rng.random((2, 45)) < 0.2
        find = jit_unique_all(size=9, upper_range=upper_range, **self.implementation_kwargs)
        rows = [oracles.find_unique(x, 9, row) for row in where]
        expected = tuple(map(np.stack, zip(*rows, strict=True)))
        self.assert_arrays_equal(jax.vmap(find, (None, 0))(x, where), expected)


class UniqueTest(support.TestCase):
    @support.parameterize_dtypes([np.dtype(t) for t in ("i1", "u4", "i8", "f2", "f8")])
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_any_values_match_numpy(self, dtype, data):
        x = draw_array(data, dtype)
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(jit_unique_all()(x), oracles.find_unique(x, x.size))

    @parameterized.parameters(
        (bool, 2), (jnp.int4, 16), (np.int8, 256), (jnp.float8_e5m2, 256), (jnp.bfloat16, 65_536)
    )
    def test_every_bit_pattern_of_a_narrow_dtype_is_found(self, dtype, size):
        patterns = self.rng.integers(0, size, 70_000).astype(f"u{np.dtype(dtype).itemsize}")
        x = patterns.view(dtype)
        self.assert_arrays_equal(jaxops.unique_all(x), oracles.find_unique(x, size))

    @parameterized.parameters(("i2", 2**15), ("i8", 2**63), ("f4", 2**31))
    def test_long_rows_match_numpy(self, dtype, limit):
        find = jax.jit(jax.vmap(lambda x: jaxops.unique_all(x)))
        pool = self.rng.integers(-limit, limit, RADIX_SORT_LENGTH // 2).astype(dtype)
        x = np.stack([self.rng.choice(pool, RADIX_SORT_LENGTH), np.arange(RADIX_SORT_LENGTH) // 3])
        x = x.astype(dtype)
        rows = [oracles.find_unique(row, RADIX_SORT_LENGTH) for row in x]
        with support.enable_x64_for(dtype):
            self.assert_arrays_equal(find(x), tuple(map(np.stack, zip(*rows, strict=True))))

    @parameterized.parameters(np.uint8, np.float32, np.uint64)
    def test_a_mask_along_an_axis_drops_slices(self, dtype):
        top = np.inf if dtype == np.float32 else np.iinfo(dtype).max
        x = np.array([[top, 1, 0, top, 1], [top, 2, 0, top, 2]], dtype)
        where = np.array([0, 1, 0, 1, 1], bool)
        expected = np.array([[1, top, 0], [2, top, 0]], dtype), [1, 3, -1], [-1, 0, -1, 1, 0]
        find = lambda x, where: jaxops.unique_all(x, axis=1, size=3, where=where)
        with support.enable_x64_for(dtype):
            self.assert_eager_and_jit_equal(find, x, where, expected=(*expected, [2, 1, 0], 2))

    def test_a_concrete_mask_sets_the_size(self):
        x, where = np.int32([[5, 3], [9, 3]]), np.array([[True], [False]])
        self.assert_eager_and_jit_equal(
            lambda: jaxops.unique(x, False, True, where=where),
            expected=([3, 5], [[1, 0], [-1, -1]]),
        )

    @parameterized.parameters((1, [False], [-1, 0, -1]), (5, [False, True], [1, 0, 1]))
    def test_bools_are_the_ids_0_and_1(self, upper_range, values, inverse):
        find = lambda x: jaxops.unique_all(x, upper_range=upper_range)[:3:2]
        x = np.array([True, False, True])
        self.assert_eager_and_jit_equal(find, x, expected=(np.array(values), inverse))

    def test_subnormals_are_distinct_and_zeros_and_nans_merge(self):
        x = np.float32([np.nan, 2e-40, -0.0, 0, -np.nan, 1e-40, np.inf])
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.unique(x, True, False, True, size=6, fill_value=9),
            x,
            expected=(
                np.float32([-0.0, 1e-40, 2e-40, np.inf, np.nan, 9]),
                [2, 5, 1, 6, 0, -1],
                [2, 1, 1, 1, 2, 0],
            ),
        )

    def test_complex_values_order_by_real_part_and_nans_merge(self):
        x = np.complex64([2, complex(0, np.nan), 1 + 1j, np.nan, 1 - 1j, 2, 1e-40j, 0])
        where = np.arange(8) > 0
        actual = jaxops.unique_all(x, where=where, size=7)
        self.assert_arrays_equal(actual, oracles.find_unique(x, 7, where))

    @parameterized.parameters((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 1))
    def test_flags_select_the_outputs(self, *flags):
        x = self.rng.integers(0, 5, (3, 4), np.int32)
        actual, expected = jaxops.unique(x, *flags, dtype="int16"), np.unique(x, *flags)
        if any(flags):
            expected = (expected[0], *(array.astype(np.int16) for array in expected[1:]))
        self.assert_arrays_equal(actual, expected)

    @parameterized.parameters(((2, 1000), 0), ((1000, 2), 0), ((300, 9), -1), ((9000, 3), 0))
    def test_slices_of_any_aspect_ratio_match_numpy(self, shape, axis):
        slices = np.zeros((shape[axis], shape[axis + 1]), np.float32)
        for column in (0, slices.shape[1] // 2, -1):
            slices[:, column] = self.rng.integers(-1, 1, len(slices))
        x = np.moveaxis(slices, 0, axis)
        actual = jaxops.unique(x, True, True, True, axis)
        self.assert_arrays_equal(actual, np.unique(x, True, True, True, axis))

    def test_slices_are_padded_with_a_slice_and_their_nans_merge(self):
        self.assert_eager_and_jit_equal(
            lambda x, fill: jaxops.unique(x, axis=0, size=3, fill_value=fill),
            np.float32([[np.nan, 1], [4, 2], [np.nan, 1]]),
            np.float32([8, 9]),
            expected=np.float32([[4, 2], [np.nan, 1], [8, 9]]),
        )

    @parameterized.parameters(
        (np.zeros(0, "i4"), {}, (np.zeros(0, "i4"), [], [], [])),
        (np.int32(3), {}, ([3], [0], 0, [1])),
        (np.int32([4]), dict(upper_range=0), ([], [], [-1], [])),
        (np.zeros(0, "f4"), dict(size=1), ([0], [-1], [], [0])),
        (np.zeros((0, 2), "f4"), dict(axis=0), (np.zeros((0, 2), "f4"), [], [], [])),
        (np.zeros((3, 0), "f4"), dict(axis=0), (np.zeros((1, 0), "f4"), [0], [0, 0, 0], [3])),
        (
            np.zeros((3, 0), "f4"),
            dict(axis=0, where=np.arange(3) > 0),
            (np.zeros((1, 0), "f4"), [1], [-1, 0, 0], [2]),
        ),
        (np.int32([[2, 1, 2]]), dict(axis=1), ([[1, 2]], [1, 0], [1, 0, 1], [1, 2])),
    )
    def test_degenerate_shapes_are_accepted(self, x, kwargs, expected):
        self.assert_arrays_equal(jaxops.unique(x, True, True, True, **kwargs), expected)

    def test_concrete_64_bit_input_is_compared_at_full_width_also_inside_jit(self):
        for x in (1.7e9 + np.array([2.0, 1, 2]), 2**40 + np.array([2**32, 0, 2**32])):
            self.assert_arrays_equal(jaxops.unique(x), x[[1, 0]], dtype=x.dtype)
            counts = jax.jit(lambda x=x: jaxops.unique(x, return_counts=True)[1])()
            self.assert_arrays_equal(counts, np.int32([1, 2]))

    def test_the_gradient_goes_to_the_first_occurrence(self):
        compute_loss = lambda x: jaxops.unique(x, size=3) @ jnp.array([1.0, 2.0, 4.0])
        self.assert_eager_and_jit_equal(
            jax.grad(compute_loss), jnp.array([7.0, 5.0, 7.0]), expected=[2, 1, 0]
        )


class ProgramTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def test_the_program_does_not_grow_with_the_slice_size(self):
        find = jax.jit(lambda x: jaxops.unique(x, axis=0, size=2))
        small, large = (find.lower(np.empty((2, n), "f4")).as_text() for n in (1000, 100_000))
        self.assertLess(len(large), 1.1 * len(small))

    @parameterized.parameters(
        ("i4", {}, True),
        ("f4", {}, True),
        ("i4", dict(upper_range=50_000), False),
    )
    def test_an_h100_counts_or_sorts_by_radix_and_compacts_by_kernel(self, dtype, kwargs, sorts):
        support.skip_if(gpu_compiler.get_skip_reason())
        program = gpu_compiler.compile(
            lambda x: jaxops.unique(x, False, True, True, size=2**16, **kwargs),
            np.empty(2**20, dtype),
        )
        self.assertIn("write_flagged", [kernel.name for kernel in program.kernels])
        # Without a GPU, older versions of XLA lack the scratch sizes that the rewrite needs.
        has_rewrite = jax.__version_info__ >= (0, 12, 2)
        self.assertEqual(("cub_sort" if has_rewrite else " sort(") in program.hlo, sorts)


if __name__ == "__main__":
    absltest.main()
