"""The DEBUG log names the algorithm that runs, for every op."""

import logging
import re

import jax
import numpy as np
import support
from absl.testing import absltest

import jaxops

SHORT, LONG = 50, 1 << 18
EMPTY_HISTOGRAM = jaxops.StreamingHistogram.empty(4, 0, 1)
COMPARISONS = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")

# (op, its call on int32 ids, their number, platform, the algorithms in order)
CASES = [
    ("number_count", lambda x: jaxops.number_count(x, 99), LONG, "cpu", ["xla/cpu-blocks"]),
    ("number_count", lambda x: jaxops.number_count(x, 9), LONG, "cpu", ["xla/cpu-packed-counters"]),
    ("number_count", lambda x: jaxops.number_count(x, 9), LONG, "tpu", ["xla/scatter"]),
    ("number_count", lambda x: jaxops.number_count(x, 9), 0, "cpu", ["xla/empty"]),
    ("bincount", lambda x: jaxops.bincount(x, length=9), SHORT, "cpu", ["xla/cpu-blocks"]),
    ("joint_count", lambda x: jaxops.joint_count((x, x), (2, 3)), SHORT, "tpu", ["xla/scatter"]),
    ("histogram", jaxops.histogram, SHORT, "cpu", ["xla/cpu-blocks"]),
    ("histogramdd", lambda x: jaxops.histogramdd(x[:, None]), SHORT, "tpu", ["xla/scatter"]),
    ("histogram_bin_edges", jaxops.histogram_bin_edges, SHORT, "cpu", ["xla/edges"]),
    ("histogram_bin_index", jaxops.histogram_bin_index, SHORT, "cpu", ["xla/thresholds"]),
    ("one_hot", lambda x: jaxops.one_hot(x, 3), SHORT, "cpu", ["xla/compare"]),
    ("run_length_encode", jaxops.run_length_encode, SHORT, "cpu", ["xla/cpu-bitset"]),
    ("unique_consecutive", lambda x: jaxops.unique_consecutive(x, size=3), SHORT, "tpu", ["xla/scatter"]),
    ("run_length_decode", lambda x: jaxops.run_length_decode(x, x, size=3), SHORT, "cpu", ["xla/bitset"]),
    ("nonzero", lambda x: jaxops.nonzero(x, size=3), SHORT, "cpu", ["xla/cpu-bitset"]),
    ("masked_select", lambda x: jaxops.masked_select(x, x > 0), SHORT, "tpu", ["xla/scatter"]),
    ("unique", lambda x: jaxops.unique(x, size=3), LONG, "cpu", ["sorting", "xla/cpu-radix-sort", "xla/cpu-bitset"]),
    ("unique_all", lambda x: jaxops.unique_all(x, upper_range=9).values, SHORT, "cpu", ["counting", "xla/cpu-blocks", "xla/cpu-bitset"]),
    ("group_by", lambda x: jaxops.group_by(x, 3), SHORT, "cpu", ["xla/cpu-counting-sort"]),
    ("group_by", lambda x: jaxops.group_by(x, 3), SHORT, "tpu", ["xla/sort"]),
    ("align_groups", lambda x: jaxops.align_groups(jaxops.group_by(x, 3), 2), SHORT, "cpu", ["xla/row-program"]),
    ("median", jaxops.median, SHORT, "cpu", ["xla/sort"]),
    ("quantile", lambda x: jaxops.quantile(x, 0.1), LONG, "cpu", ["radix-select", "xla/cpu-blocks", "xla/row-program"]),
    ("segment_reduce", lambda x: jaxops.segment_reduce(x.reshape(5, -1), x[:5], 3, "max"), SHORT, "cpu", ["xla/cpu-feature-blocks"]),
    ("segment_quantile", lambda x: jaxops.segment_quantile(x, x, 3, 0.5), LONG, "cpu", ["xla/cpu-packed-counters", "xla/cpu-radix-sort"]),
    ("top_k", lambda x: jaxops.top_k(x, 3), LONG, "cpu", ["xla/chunk-maxima"]),
    ("kth_value", lambda x: jaxops.kth_value(x, 3), SHORT, "cpu", ["xla/sort"]),
    ("top_p_threshold", lambda x: jaxops.top_p_threshold(x / 2, 0.5), LONG, "tpu", ["radix-select", "xla/scatter", "xla/row-program"]),
    ("sort", jaxops.sort, LONG, "cpu", ["xla/cpu-radix-sort"]),
    ("sort", lambda x: jaxops.sort(x / 2), LONG, "tpu", ["xla/sort-pairs"]),
    ("argsort", jaxops.argsort, SHORT, "cpu", ["xla/sort"]),
    ("searchsorted", lambda x: jaxops.searchsorted(x, x), SHORT, "cpu", ["xla/search"]),
    ("searchsorted", lambda x: jaxops.searchsorted(x, x), LONG, "cpu", ["xla/thresholds"]),
    ("searchsorted", lambda x: jaxops.searchsorted([1, 5], x), SHORT, "tpu", ["xla/constant-thresholds"]),
    ("isin", lambda x: jaxops.isin(x, [1, 5]), SHORT, "cpu", ["xla/compare"]),
    ("isin", lambda x: jaxops.isin(x[0], x), SHORT, "cpu", ["xla/scan"]),
    ("isin", lambda x: jaxops.isin(x, x, upper_range=99), SHORT, "cpu", ["xla/table"]),
    ("index_of", lambda x: jaxops.index_of(x, x), SHORT, "cpu", ["sorting", "xla/sort", "xla/search"]),
    ("tree.histogram", lambda x: jaxops.tree.histogram([x, x]), SHORT, "cpu", ["xla/cpu-blocks"]),
    ("tree.quantile", lambda x: jaxops.tree.quantile([x, x], 0.5), SHORT, "tpu", ["radix-select", "xla/scatter", "xla/row-program"]),
    ("segment_reduce", lambda x: jaxops.segment_reduce(x.reshape(4, -1), x[:4], 3), LONG, "cpu", ["xla/cpu-feature-rows"]),
    ("Tally.add", lambda x: jaxops.Tally.zeros(SHORT).add(x), SHORT, "cpu", ["xla/digits"]),
    ("StreamingHistogram.add", EMPTY_HISTOGRAM.add, SHORT, "cpu", ["xla/cpu-blocks"]),
    ("StreamingHistogram.quantile", EMPTY_HISTOGRAM.quantile, SHORT, "cpu", ["xla/search"]),
    *((op, lambda x, op=op: getattr(jaxops, op)(x, x), SHORT, "cpu", ["xla/integers"]) for op in COMPARISONS),
]  # fmt: skip


class LoggingTest(support.TestCase):
    runs_on_gpu = False

    def test_every_op_has_a_case(self):
        self.assertContainsSubset(support.PUBLIC_FUNCTIONS, {case[0] for case in CASES})

    def test_log_names_each_algorithm(self):
        jax.clear_caches()  # a cached trace logs nothing
        for op, function, length, platform, expected in CASES:
            with self.subTest(op=op), self.assertLogs("jaxops", logging.DEBUG) as logs:
                traced = jax.jit(function).trace(jax.ShapeDtypeStruct((length,), np.int32))
                traced.lower(lowering_platforms=(platform,))
                names = re.findall(rf"jaxops:{op}: (\S+)", "\n".join(logs.output))
                self.assertEqual(list(dict.fromkeys(names)), expected)


if __name__ == "__main__":
    absltest.main()
