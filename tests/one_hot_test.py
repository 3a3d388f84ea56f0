"""`one_hot`."""

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops


class OneHotTest(support.TestCase):
    def test_bools_are_the_ids_0_and_1(self):
        ids, expected = np.array([True, False]), np.float32([[0, 1], [1, 0]])
        self.assert_eager_and_jit_equal(lambda x: jaxops.one_hot(x, 2), ids, expected=expected)
        self.assert_arrays_equal(jaxops.one_hot(ids), expected)

    @parameterized.product(
        depth=[10, np.int32(10), np.array(10, np.int32)], kwargs=[{}, {"dtype": np.float32}]
    )
    def test_squeeze_turns_a_column_into_a_matrix(self, depth, kwargs):
        ids = self.rng.integers(0, 10, (11, 1), np.int32)
        actual = self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, depth, squeeze=True, **kwargs),
            ids,
            expected=np.eye(10)[ids[:, 0]],
        )
        self.assertEqual(actual.dtype, np.float32)

    def test_depth_may_be_a_concrete_jax_array(self):
        depth = jnp.array(2)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, depth), np.array([1]), expected=[[0, 1]]
        )

    def test_sequence_offsets_apply_to_the_output(self):
        ids, offsets = self.rng.integers(0, 10, (11, 1)), np.cumsum([4, 1, 3])
        sequences = np.split(np.asarray(jaxops.one_hot(ids, 10, squeeze=True)), offsets)
        self.assert_arrays_equal(
            sequences, tuple(np.eye(10)[s[:, 0]] for s in np.split(ids, offsets))
        )

    def test_out_of_range_may_be_allowed(self):
        ids = self.rng.choice([-1, 10], (11, 1))
        encode = lambda x: jaxops.one_hot(x, 10, allow_out_of_range=True, squeeze=True)
        self.assert_eager_and_jit_equal(encode, ids, expected=np.zeros((11, 10)))

    @parameterized.parameters(-1, 10, 19)
    def test_out_of_range_raises_when_concrete(self, invalid_id):
        ids = jnp.array([[0], [invalid_id]])
        encode = lambda: jaxops.one_hot(ids, 10, squeeze=True)
        for call in (encode, jax.jit(encode)):
            with self.assertRaisesRegex(ValueError, f"got {invalid_id}"):
                call()

    @parameterized.parameters(np.float32, jnp.bfloat16, np.int8, np.uint16, bool, np.complex64)
    def test_out_of_range_fills_its_row_when_traced(self, dtype):
        actual = jax.jit(lambda x: jaxops.one_hot(x, 2, dtype=dtype))(np.array([1, 2, -1]))
        fill = support.get_expected_fill(dtype)
        self.assert_arrays_equal(actual, np.array([[0, 1], [fill] * 2, [fill] * 2], dtype))

    @parameterized.parameters(((),), ((0,),), ((3,),), ((3, 1),), ((3, 2),), ((3, 1, 1),))
    def test_every_shape_gains_a_last_axis(self, shape):
        ids = np.asarray(self.rng.integers(0, 4, shape))
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, 4), ids, expected=np.eye(4)[ids]
        )

    @parameterized.parameters(0, 1, 2, -1, -3)
    def test_an_axis_is_always_inserted(self, axis):
        ids = self.rng.integers(0, 4, (3, 1))
        expected = np.moveaxis(np.eye(4)[ids], -1, axis)
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, 4, axis=axis), ids, expected=expected
        )

    def test_top_1_routing_keeps_its_choice_axis(self):
        self.assert_eager_and_jit_equal(
            lambda x: jaxops.one_hot(x, 3).sum(1),
            np.array([[0], [2]]),
            expected=[[1, 0, 0], [0, 0, 1]],
        )

    @parameterized.parameters(None, 0)
    def test_squeeze_removes_only_the_last_axis(self, axis):
        ids = self.rng.integers(0, 4, (3, 1, 1))
        expected = np.moveaxis(np.eye(4)[ids[..., 0]], -1, -1 if axis is None else axis)
        encode = lambda x: jaxops.one_hot(x, 4, axis=axis, squeeze=True)
        self.assert_eager_and_jit_equal(encode, ids, expected=expected)

    def test_a_depth_of_minus_one_is_inferred(self):
        encode = lambda: jaxops.one_hot(np.array([1, 0]), -1)
        self.assert_eager_and_jit_equal(encode, expected=[[0, 1], [1, 0]])

    def test_a_negative_id_gets_no_advice_about_depth(self):
        with self.assertRaisesRegex(ValueError, r"got -100\. Pass `allow_out_of_range"):
            jaxops.one_hot(np.array([-100]), 5)

    def test_depth_is_inferred_from_the_ids(self):
        self.assert_arrays_equal(
            jaxops.one_hot(np.array([2, 0], np.uint32)), [[0, 0, 1], [1, 0, 0]]
        )
        self.assertEqual(jaxops.one_hot(np.zeros(0, int)).shape, (0, 0))

    def test_wide_ids_do_not_wrap(self):
        with jax.enable_x64(True):
            encode = lambda x: jaxops.one_hot(x, 2, allow_out_of_range=True)
            self.assert_eager_and_jit_equal(
                encode, np.array([2**32 + 1, -(2**32)]), expected=np.zeros((2, 2), np.float32)
            )


if __name__ == "__main__":
    absltest.main()
