"""`searchsorted`, `isin` and `index_of`."""

import bisect
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import sharding_test
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from jax import NamedSharding, P
from properties_test import EXAMPLE_COUNT, draw_examples
from top_k_test import DTYPES, draw_rows

import jaxops

TABLE_QUERY_COUNT = 8192
MIXED_FLOATS = [("f4", "f8"), ("f8", "f4"), (jnp.bfloat16, "f2")]
MIXED_KINDS = [("u8", "i8"), ("i1", "u4"), ("i8", "i2"), ("f4", "i4"), ("u4", "f4"), ("f8", "u8")]


def to_order_keys(x):
    """Python compares its integers and floats exactly."""
    return [(1, 0) if value != value else (0, value) for value in x.tolist()]


def search_exactly(a, v, side):
    keys, search = to_order_keys(a), getattr(bisect, f"bisect_{side}")
    return [search(keys, query) for query in to_order_keys(v)]


def find_first_indices(keys, queries, where=True):
    pairs = enumerate(zip(keys.tolist(), np.broadcast_to(where, keys.shape), strict=True))
    indices = {key: i for i, (key, is_kept) in reversed(list(pairs)) if is_kept and key == key}
    return [indices.get(query, -1) for query in queries.tolist()]


def draw_keys_and_queries(data, dtypes, key_count, query_count):
    """Half of the queries are conversions of keys."""
    (keys, mask), (queries, _) = (
        draw_rows(data, np.dtype(dtype), count)
        for dtype, count in zip(dtypes, (key_count, query_count), strict=True)
    )
    with np.errstate(all="ignore"):
        converted = np.resize(keys, query_count // 2).astype(
            np.float64 if keys.dtype.kind == "V" else keys.dtype
        )
        queries[: query_count // 2] = converted.astype(queries.dtype)
    return keys, mask, queries


class LookupPropertyTest(support.TestCase):
    is_sampled, uses_llvm_optimizer = True, False

    @parameterized.parameters(
        (dtypes, *sizes, ("left", "right")[(i + j) % 2])
        for i, dtypes in enumerate([(d, d) for d in DTYPES] + MIXED_FLOATS)
        for j, sizes in enumerate([(300, 20), (40, TABLE_QUERY_COUNT)])
    )
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_searchsorted_matches_oracle(self, dtypes, key_count, query_count, side, data):
        a, _, v = draw_keys_and_queries(data, dtypes, key_count, query_count)
        a = a[oracles.rank_elements(a)]
        with support.enable_x64_for(*dtypes):
            self.assert_arrays_equal(jaxops.searchsorted(a, v, side), search_exactly(a, v, side))

    @parameterized.parameters(
        (dtypes, *[(5, 40), (40, 9), (300, 300)][i % 3])
        for i, dtypes in enumerate([(d, d) for d in DTYPES] + MIXED_FLOATS + MIXED_KINDS)
    )
    @draw_examples(EXAMPLE_COUNT // 2)
    def test_isin_and_index_of_match_oracle(self, dtypes, key_count, query_count, data):
        keys, mask, queries = draw_keys_and_queries(data, dtypes, key_count, query_count)
        invert = key_count == 40
        with support.enable_x64_for(*dtypes):
            indices = jaxops.index_of(keys, queries, where=mask)
            is_member = jaxops.isin(queries, keys, invert=invert)
        self.assert_arrays_equal(indices, find_first_indices(keys, queries, mask))
        self.assert_arrays_equal(
            is_member, (np.int32(find_first_indices(keys, queries)) < 0) == invert
        )

    @parameterized.product(dtype=[np.float32, np.int32], side=["left", "right"])
    @draw_examples(EXAMPLE_COUNT // 8)
    def test_constant_keys_match_oracle(self, dtype, side, data):
        a, _, v = draw_keys_and_queries(data, (dtype, dtype), data.draw(st.integers(2, 40)), 30)
        a = a[oracles.rank_elements(a)]
        actual = jax.jit(lambda v: jaxops.searchsorted(a, v, side))(v)
        self.assert_arrays_equal(actual, search_exactly(a, v, side))


@support.parameterize_xla_backends
class LookupTest(support.TestCase):
    @parameterized.parameters((1000, "left"), (40_001, "right"))
    def test_searchsorted_with_a_lookup_table_matches_numpy(self, key_count, side):
        a = np.sort(self.rng.standard_normal(key_count, np.float32))
        v = np.concatenate([a, np.nextafter(a, 9), self.rng.standard_normal(70_000, np.float32)])
        v[-3:] = -np.inf, np.inf, np.nan
        search = functools.partial(jaxops.searchsorted, side=side)
        for keys in (a, a.round(1), np.append(a[:-4], np.float32([np.inf] + [np.nan] * 3))):
            self.assert_arrays_equal(search(keys, v), np.searchsorted(keys, v, side))
        self.assert_arrays_equal(
            jax.jit(functools.partial(search, a))(v), np.searchsorted(a, v, side)
        )

    @parameterized.parameters((20, 50), (500, 50), (9000, 10**9))
    def test_ids_outside_upper_range_match_nothing(self, key_count, upper_range):
        keys, queries = (self.rng.integers(-9, 60, n, np.int32) for n in (key_count, 9000))
        keys[0] = queries[0] = 2**31 - 1
        expected = find_first_indices(keys, queries, (keys >= 0) & (keys < upper_range))
        self.assert_arrays_equal(jaxops.index_of(keys, queries, upper_range=upper_range), expected)
        actual = jaxops.isin(queries, keys, upper_range=upper_range)
        self.assert_arrays_equal(actual, np.int32(expected) >= 0)

    @parameterized.parameters((9, None), (99, None), (99, 200))
    def test_vmap_over_keys_matches_oracle(self, query_count, upper_range):
        def look_up(keys, queries):
            indices = jaxops.index_of(keys, queries, where=keys != 7, upper_range=upper_range)
            return indices, jaxops.searchsorted(jnp.sort(keys), queries)

        keys, queries = (self.rng.integers(0, 90, s, np.int32) for s in ((3, 50), query_count))
        expected = (
            [find_first_indices(row, queries, row != 7) for row in keys],
            [search_exactly(np.sort(row), queries, "left") for row in keys],
        )
        self.assert_arrays_equal(jax.vmap(look_up, (0, None))(keys, queries), expected)


class LookupArgumentsTest(support.TestCase):
    uses_llvm_optimizer = False

    def test_numbers_and_lists_compare_exactly_with_any_dtype(self):
        a = np.uint8([0, 2, 255])
        for v, expected in ((-1, 0), (2.5, 2), (256, 3), (2**63, 3), (np.nan, 3), ([2, 3], [1, 2])):
            self.assert_arrays_equal(jaxops.searchsorted(a, v), expected)
        self.assert_arrays_equal(jax.jit(jaxops.searchsorted)(a, 2.5), 2)
        search = lambda v: jaxops.searchsorted([0.5, 2, 1e9, np.nan], v, "right")
        self.assert_eager_and_jit_equal(search, jnp.asarray(a), expected=[0, 2, 2])
        self.assert_arrays_equal(jaxops.isin(a, [2.0, 0.5, -1, 511]), [False, True, False])

    def test_masked_keys_do_not_hide_the_largest_value(self):
        keys, queries = np.full(40, 2**31 - 1, np.int32), np.full(40, 2**31 - 1, np.int32)
        self.assert_arrays_equal(jaxops.index_of(keys, queries, where=np.arange(40) > 6), [7] * 40)
        self.assert_arrays_equal(jaxops.index_of(keys, queries, where=False), [-1] * 40)

    def test_empty_input(self):
        x, empty = np.int32([[1, 2]]), np.zeros(0, np.int32)
        self.assert_arrays_equal(jaxops.searchsorted(empty, x), [[0, 0]])
        self.assert_arrays_equal(jaxops.index_of([], x, upper_range=3), [[-1, -1]])
        self.assert_arrays_equal(jaxops.isin(x, [], invert=True, upper_range=3), [[True, True]])
        for op in (jaxops.searchsorted, jaxops.index_of):
            self.assert_arrays_equal(op(x[0], empty), empty)


class ShardedLookupTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    @parameterized.parameters(*sharding_test.MODES)
    def test_queries_are_not_gathered(self, mode):
        def look_up(keys, queries):
            is_member = jaxops.isin(queries, keys, upper_range=99)
            return jaxops.searchsorted(keys, queries), jaxops.index_of(keys, queries), is_member

        keys, queries = (self.rng.integers(0, 99, s, np.int32) for s in (48, (2, 4 * 77)))
        keys, mesh, spec = np.sort(keys), sharding_test.make_mesh(mode), P("a", "b")
        expected, key_spec = jax.device_get(look_up(keys, queries)), P("b")
        if mode == "shard_map":
            look_up, key_spec = (
                jax.shard_map(look_up, mesh=mesh, in_specs=(P(), spec), out_specs=spec),
                P(),
            )
        arrays = jax.device_put(
            (keys, queries), tuple(NamedSharding(mesh, s) for s in (key_spec, spec))
        )
        with jax.set_mesh(mesh):
            program = jax.jit(look_up).lower(*arrays).compile()
        self.assert_arrays_equal(program(*arrays), expected)
        self.assertNotRegex(program.as_text(), r"308\]")


if __name__ == "__main__":
    absltest.main()
