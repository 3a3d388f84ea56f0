"""`group_by` and `align_groups`."""

import jax
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized

import jaxops


@support.parameterize_xla_and_mosaic
class GroupByTest(support.KernelRunTestCase):
    def group_by(self, *arguments, **keywords):
        return jaxops.group_by(*arguments, **self.implementation_kwargs | keywords)

    def assert_groups_match_oracle(self, ids, groups, capacity=None, **keywords):
        self.expects_kernel = ids.size > 0 and groups > 0 and not keywords
        group_ids = lambda ids, limit: self.group_by(ids, groups, capacity=limit, **keywords)
        return self.assert_eager_and_jit_equal(
            group_ids, ids, capacity, expected=oracles.group_ids(ids, groups, capacity)
        )

    @parameterized.parameters(bool, np.uint8, np.int64)
    def test_masked_ids_are_dropped_and_take_no_capacity(self, dtype):
        ids, where = self.rng.integers(0, 3, (40, 2)).astype(dtype), self.rng.random((40, 1)) < 0.7
        expected = oracles.group_ids(np.where(where, ids.astype(int), -1), 2, 9)
        group_ids = lambda ids, where: self.group_by(ids, 2, capacity=9, where=where)
        self.assert_eager_and_jit_equal(group_ids, ids, where, expected=expected)

    def test_bools_are_the_ids_0_and_1(self):
        self.assert_groups_match_oracle(self.rng.random(80) < 0.3, 2)

    @parameterized.parameters(0, 1, 2, 255, 256, 1024, 65_536)
    def test_each_group_count_matches_oracle(self, groups):
        ids = self.rng.integers(-1, groups + 2, (1501, 2))
        ids[7] = groups - 1
        keywords = {"implementation": "xla"} if groups > 1024 else {}
        self.assert_groups_match_oracle(ids, groups, **keywords)

    @parameterized.parameters((0,), (30,), (10**6,), ([0, 5, 1000, 40],))
    def test_capacity_drops_the_last_members(self, capacity):
        self.assert_groups_match_oracle(self.rng.integers(-1, 5, 333), 4, capacity)

    @support.parameterize_dtypes(support.INTEGER_DTYPES)
    def test_extreme_ids_and_capacities_do_not_wrap(self, dtype):
        info = np.iinfo(dtype)
        ids = np.array([info.max, 1, info.min, 1, info.max // 2 + 2, 0], dtype)
        with support.enable_x64_for(dtype):
            groups = self.assert_groups_match_oracle(ids, 300, np.array(info.max, dtype))
        self.assertEqual({x.dtype.itemsize for x in groups}, {max(4, dtype.itemsize)})

    @parameterized.parameters(((0,),), ((),), ((2, 0),))
    def test_empty_and_zero_dimensional_ids_match_oracle(self, shape):
        self.assert_groups_match_oracle(np.ones(shape, np.int32), 2, 1)

    @parameterized.parameters((0, 0), (0, None), (None, 0))
    def test_vmap_groups_each_row(self, *in_axes):
        ids, capacity = self.rng.integers(-1, 5, (3, 70)), self.rng.integers(0, 20, (3, 4))
        select_row = lambda i: [
            a[0 if x is None else i] for a, x in zip((ids, capacity), in_axes, strict=True)
        ]
        rows = [oracles.group_ids(select_row(i)[0], 4, select_row(i)[1]) for i in range(3)]
        group_ids = jax.vmap(
            lambda ids, capacity: self.group_by(ids, 4, capacity=capacity), in_axes
        )
        self.assert_eager_and_jit_equal(
            group_ids,
            *select_row(slice(None)),
            expected=tuple(map(np.stack, zip(*rows, strict=True))),
        )

    def test_python_int_capacity_may_exceed_64_bits(self):
        self.assert_arrays_equal(self.group_by(np.array([0, 0]), 1, capacity=2**80).sizes, [2])


@support.parameterize_xla_and_mosaic
class AlignGroupsTest(support.KernelRunTestCase):
    @parameterized.parameters(
        ((50, 2), 7, 1), ((50, 2), 7, 16), ((5,), 40, 3), ((0,), 3, 4), ((), 2, 2), ((5,), 0, 2)
    )
    def test_each_group_is_padded_to_whole_blocks(self, shape, group_count, block_size):
        ids = self.rng.integers(-1, group_count + 1, shape, np.int32)
        ids = np.where(ids == 3, 4, ids)  # an empty group between others
        members = [np.flatnonzero(ids == group)[:17].tolist() for group in range(group_count)]
        padded = [x + [-1] * (-len(x) % block_size) for x in members]
        block_count = (ids.size + min(ids.size, group_count) * (block_size - 1)) // block_size
        order = [index for x in padded for index in x]
        block_groups = [group for group, x in enumerate(padded) for _ in x[::block_size]]
        expected = (
            order + [-1] * (block_count * block_size - len(order)),
            np.reshape([order.index(i) if i in order else -1 for i in range(ids.size)], shape),
            np.cumsum([0, *map(len, padded)]),
            block_groups + [-1] * (block_count - len(block_groups)),
        )
        self.assert_eager_and_jit_equal(
            lambda groups: jaxops.align_groups(groups, block_size, **self.implementation_kwargs),
            jaxops.group_by(ids, group_count, capacity=17),
            expected=tuple(np.asarray(x, np.int32) for x in expected),
        )

    def test_worst_case_fills_the_static_length(self):
        aligned = jaxops.align_groups(
            jaxops.group_by(np.array([0, 1, 2, 2, 2, 2, 2]), 3), 4, **self.implementation_kwargs
        )
        self.assert_arrays_equal(aligned.block_groups, [0, 1, 2, 2])

    def test_invalid_groups_stay_invalid(self):
        @jax.jit
        def align(capacity):
            groups = jaxops.group_by(np.array([0, 1]), 2, capacity=capacity)
            return groups.sizes[0], jaxops.align_groups(groups, 2, **self.implementation_kwargs)

        fill_value, aligned = align(-1)
        self.assertEqual(set(np.concatenate(aligned).tolist()), {int(fill_value)})


if __name__ == "__main__":
    absltest.main()
