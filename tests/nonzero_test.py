"""`nonzero` and `masked_select`."""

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


@support.parameterize_xla_and_mosaic
class ImplementationsTest(support.KernelRunTestCase):
    @support.parameterize_dtypes([np.dtype(t) for t in ("i1", jnp.bfloat16, "f8")])
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_nonzero_matches_numpy(self, dtype, data):
        x = draw_array(data, dtype, (2, 5, 7), make_scalar_strategy(dtype) | st.just(0))
        actual = jaxops.nonzero(x, size=50, fill_value=(2, -1, 9), **self.implementation_kwargs)
        pairs = zip(np.nonzero(x), (2, -1, 9), strict=True)
        expected = tuple(oracles.resize_with_fill(index, 50, fill) for index, fill in pairs)
        self.assert_arrays_equal(actual, expected)

    @draw_examples(EXAMPLE_COUNT // 4)
    def test_masked_select_matches_numpy(self, data):
        x = draw_array(data, np.dtype(np.float32), (2, 35))
        mask = draw_array(data, np.dtype(bool), 35, st.booleans())
        actual = jaxops.masked_select(x, mask, size=50, fill_value=3, **self.implementation_kwargs)
        indices = np.flatnonzero(np.broadcast_to(mask, x.shape))
        expected = (
            oracles.resize_with_fill(x.ravel()[indices], 50, 3),
            oracles.resize_with_fill(indices, 50, -1),
            len(indices),
        )
        self.assert_arrays_equal(actual, expected)

    @parameterized.parameters(((7, 2), 0), ((2, 7, 3), -2), ((7,), 0))
    def test_a_mask_along_an_axis_selects_slices_as_compress_does(self, shape, axis):
        x, mask = self.rng.standard_normal(shape, np.float32), np.arange(7) % 3 != 1
        fill = np.float32(np.take(x, 0, axis) + 1)
        expected = np.concatenate([np.compress(mask, x, axis), np.expand_dims(fill, axis)], axis)
        select = functools.partial(
            jaxops.masked_select, axis=axis, size=6, fill_value=fill, **self.implementation_kwargs
        )
        self.assert_eager_and_jit_equal(
            select, x, mask, expected=(expected, [0, 2, 3, 5, 6, -1], 5)
        )

    def test_concrete_input_sets_the_size_of_nonzero(self):
        x = self.rng.random((30, 41)) < 0.3
        self.assert_eager_and_jit_equal(
            lambda: jaxops.nonzero(x, **self.implementation_kwargs), expected=np.nonzero(x)
        )


class MasksTest(support.TestCase):
    def test_padding_differs_from_a_match_at_index_zero(self):
        find = functools.partial(jaxops.nonzero, size=1)
        self.assert_eager_and_jit_equal(find, np.array([False, False]), expected=([-1],))
        self.assert_eager_and_jit_equal(find, np.zeros((2, 1), bool), expected=([-1], [-1]))

    def test_long_masks_of_any_density_match_numpy(self):
        find = jax.jit(functools.partial(jaxops.nonzero, size=300_000))
        for density in (0.0, 0.001, 0.3, 1.0):
            mask = self.rng.random(700_001) < density
            expected = oracles.resize_with_fill(np.flatnonzero(mask), 300_000, -1)
            self.assert_arrays_equal(find(mask), (expected,))

    def test_empty_and_scalar_input_is_accepted(self):
        self.assert_arrays_equal(jaxops.nonzero(np.zeros((2, 0))), ([], []))
        self.assert_arrays_equal(jaxops.nonzero(np.zeros((2, 0)), size=1), ([-1], [-1]))
        self.assert_arrays_equal(jaxops.masked_select(np.zeros(0), True, size=1), ([0], [-1], 0))
        self.assert_arrays_equal(jaxops.masked_select(np.int32(4), True), ([4], [0], 1))

    def test_a_vector_mask_applies_to_the_last_axis_unless_axis_is_given(self):
        x, mask = np.int32([[1, 2], [3, 4]]), np.array([False, True])
        self.assert_arrays_equal(jaxops.masked_select(x, mask).values, [2, 4, 0, 0])
        self.assert_arrays_equal(jaxops.masked_select(x, mask, axis=0).values, [[3, 4], [0, 0]])

    def test_concrete_64_bit_input_keeps_its_width(self):
        self.assert_arrays_equal(jaxops.nonzero(np.array([0, 1e-300, 0])), (np.int32([1]),))
        x = np.array([1, 2**40])
        self.assert_arrays_equal(jaxops.masked_select(x, x > 1, size=1).values, x[1:])

    def test_the_gradient_goes_to_the_selected_elements(self):
        def compute_loss(x):
            return jaxops.masked_select(x, x > 0, size=3).values @ jnp.array([1.0, 2.0, 4.0])

        x = jnp.array([[5.0, np.nan], [6.0, -1.0]])
        self.assert_eager_and_jit_equal(jax.grad(compute_loss), x, expected=[[1, 0], [2, 0]])


class ProgramTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    @parameterized.parameters(
        lambda x, mask: jaxops.nonzero(mask, size=2**18),
        lambda x, mask: jaxops.masked_select(x, mask, size=2**18).values,
    )
    def test_an_h100_runs_only_the_compaction_kernels(self, op):
        support.skip_if(gpu_compiler.get_skip_reason())
        program = gpu_compiler.compile(op, np.empty(2**20, np.float32), np.empty(2**20, bool))
        self.assertLen(program.kernels, 2)
        self.assertEqual(program.launch_count, 2)


if __name__ == "__main__":
    absltest.main()
