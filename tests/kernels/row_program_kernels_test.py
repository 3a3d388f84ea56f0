"""The row-program kernel: each kind of pass, and each program against the array executor."""

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops._algorithms.binning.lookup import plan_lookup
from jaxops._algorithms.binning.operation import BinOperands, TableSpec, compute_table
from jaxops._algorithms.binning.table import TableHeader
from jaxops._algorithms.row_programs import Piece, apply_program
from jaxops._core.dispatch import create_request


def run_every_pass(length, executor, tables):
    terms, bins = tables
    total = executor.sum_terms(length, terms.take)
    sums = executor.scan_terms(length, terms.take)
    stops = executor.count_cumulatively(length, bins.take, 7)
    ranks = executor.tabulate(5, lambda i: executor.search(lambda j: stops.take(j) <= 9 * i, 0, 7))
    outer_sum = Piece((5, 2000), lambda i, j: ranks.take(i) + j)
    return [[Piece((length,), sums.take), Piece((1,), lambda _: total)], [outer_sum]]


@support.parameterize_xla_and_mosaic
class RowProgramTest(support.TestCase):
    def assert_launch_count(self, result, count):
        jax.block_until_ready(result)
        if self.simulation:
            self.assertEqual(self.simulation.launches.count("row_program"), count)
            self.simulation.launches.clear()

    def setUp(self):
        super().setUp()
        self.request = create_request("test", self.implementation_kwargs["implementation"])
        if self.simulation:
            self.simulation.launches.clear()

    @parameterized.parameters((1, 3001, np.int32), (2, 40, np.int64))
    def test_each_pass_matches_numpy(self, row_count, length, dtype):
        terms = self.rng.integers(0, np.iinfo(dtype).max // length, (row_count, length), dtype)
        bins = self.rng.integers(0, 7, (1, length), np.int32)
        with support.enable_x64_for(dtype):
            sums, grid = apply_program(
                run_every_pass, length, jax.device_put((terms, bins)), self.request
            )
            self.assert_arrays_equal(sums, np.c_[terms.cumsum(1), terms.sum(1)].astype(dtype))
        ranks = np.searchsorted(np.bincount(bins[0]).cumsum(), 9 * np.arange(5), "right")
        self.assert_arrays_equal(grid, [np.add.outer(ranks, range(2000)).ravel()] * row_count)
        self.assert_launch_count(grid, 1)

    @parameterized.parameters(("f4", "f4", False), ("f8", "f8", True), ("i4", "f8", False))
    def test_lookup_table_equals_that_of_numpy(self, data_dtype, edge_dtype, is_logarithmic):
        edges = np.geomspace(1e-9, 1e9, 41) if is_logarithmic else np.linspace(4e4, 4.66e4, 41) ** 2
        spec = TableSpec(40, np.dtype(data_dtype), np.dtype(edge_dtype), None, plan_lookup(40))
        operands = BinOperands(edges.astype(edge_dtype))
        expected = compute_table(spec, operands).table
        header = TableHeader.read(expected.__getitem__)
        self.assertEqual((header.has_fast_path, header.is_logarithmic), (1, is_logarithmic))
        with jax.enable_x64(True):
            actual = jax.jit(compute_table, static_argnums=0)(
                spec._replace(request=self.request), operands
            )
        self.assert_arrays_equal(np.asarray(actual.table)[:42], expected[:42])
        actual_header = TableHeader.read(np.asarray(actual.table).__getitem__)
        self.assertEqual(actual_header._replace(scale=header.scale), header)
        if not support.ON_GPU:  # there the scale, and so the entries, may be rounded differently
            self.assert_arrays_equal(np.asarray(actual.table), expected)
        self.assert_launch_count(actual, 1)

    @parameterized.parameters((20_001, 9000), (50, 17_001), (3, 1))
    def test_decoding_spans_tiles_of_runs_and_of_positions(self, run_count, size):
        counts = self.rng.integers(0, 2 * size // run_count + 2, (2, run_count), np.int32)
        counts[0, : run_count // 2], counts[1, -2:] = 0, 2**31 - 1
        values = np.arange(run_count, dtype=np.int32)
        actual = jaxops.run_length_decode(
            values, counts, size=size, fill_value=-1, **self.implementation_kwargs
        )
        expected = [
            np.r_[np.repeat(values, np.minimum(row, size)), [-1] * size][:size] for row in counts
        ]
        self.assert_arrays_equal(actual, expected)
        self.assert_launch_count(actual, 2)

    def test_each_pass_of_radix_select_takes_one_launch(self):
        x = self.rng.integers(-9000, 9000, (2, 700)).astype(jnp.int16)
        actual = jaxops.kth_value(x, [1, 300], **self.implementation_kwargs)
        self.assert_arrays_equal(actual, np.sort(x)[[0, 1], [0, 299]])
        if self.simulation:
            self.assertGreater(pass_count := self.simulation.launches.count("histogram"), 1)
            self.assert_launch_count(actual, pass_count)


class KeywordTest(support.TestCase):
    runs_on_gpu = False

    def test_a_kernel_named_by_keyword_runs_or_raises(self):
        ids = np.int32([0, 1, 1])
        groups = jaxops.group_by(ids, 2)
        for call in (
            lambda: jaxops.align_groups(groups, 2, implementation="triton"),
            lambda: jaxops.run_length_decode(ids, 2, implementation="triton"),
            lambda: jaxops.run_length_decode(ids, 2, size=2**30, implementation="mosaic"),
        ):
            self.assertRaisesRegex(ValueError, "cannot run", jax.jit(call).lower)


if __name__ == "__main__":
    absltest.main()
