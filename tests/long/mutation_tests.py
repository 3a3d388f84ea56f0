"""Applies one mutation at a time to a copy of the source, and checks that a test fails.

Run it on JAX 0.11, which has both kernels.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
BINNING, HISTOGRAM = "jaxops/_algorithms/binning", "jaxops/_algorithms/histogram"
MAPPERS = f"{HISTOGRAM}/bin_mappers.py"
TEST_FILES = [
    f"tests/{name}_test.py"
    for name in ("counting", "histogram", "bin_tables", "runs", "grouping", "quantile")
] + [f"tests/{name}_test.py" for name in ("unique", "nonzero", "segments", "top_k")]
TEST_FILES += [
    f"tests/{name}_test.py"
    for name in ("quantile_variants", "sorting", "lookup", "kernels/row_program_kernels")
]

# (the file, the original text, its replacement, the tests that must fail)
MUTATIONS = [
    (MAPPERS, "key >= table.take(nearest)", "key > table.take(nearest)", "HistogramTestXla and near_uniform"),
    (MAPPERS, "floats.from_bits(header.max_position_error)", "0.2", "ManyBinsTest"),
    (MAPPERS, "max(step, remaining - step)", "min(step, remaining - step)", "HistogramTestXlaForAcc"),
    (MAPPERS, "to_unsigned(flat_index) < total_bin_count", "flat_index < total_bin_count", "CountingTestXla"),
    (MAPPERS, "ids = jnp.minimum(to_unsigned(ids), self.bin_count)", "pass", "CountingTestXla and int64"),
    (MAPPERS, "jnp.where(x != x, np.int32(self.spec.bin_count + 2), rank)", "rank", "HistogramTestXla"),
    (MAPPERS, "jnp.minimum(rank, header.reachable_count.astype(np.int32))", "rank", "HistogramTestXla and integers"),
    (MAPPERS, "is_kept &= mask", "pass", "CountingTestXla and masks"),
    (MAPPERS, "is_in_entry = probe < end", "is_in_entry = probe < end - 1", "LookupTestXla"),
    (MAPPERS, "jnp.minimum(probe, self.spec.bin_count)", "probe", "LookupTestXla"),
    (f"{BINNING}/lookup.py", "2**spec.step_count - 1", "2**spec.step_count", "LookupTestXla"),
    (f"{BINNING}/thresholds.py", "xp.maximum(underestimate, overestimate)", "underestimate", "HistogramTestXla and skewed_edges"),
    (f"{BINNING}/thresholds.py", "xp.maximum(underestimate, overestimate)", "overestimate", "HistogramTestXla and skewed_edges"),
    (f"{BINNING}/thresholds.py", "(0, bin_count - 1)", "(0, 0)", "HistogramTestXla and integer"),
    (f"{BINNING}/thresholds.py", "increment = mask & self.is_exact", "increment = mask", "HistogramTestXla"),
    (f"{BINNING}/edges.py", "index * step_high + index * (step - step_high)", "index * step", "BinsTest and bitwise"),
    (f"{BINNING}/edges.py", "if in_float32 is False:", "if True:", "BinsTest and bitwise"),
    (f"{BINNING}/min_max.py", "is_kept &= operands.mask", "pass", "HistogramTestXla and masked"),
    (f"{HISTOGRAM}/blocks.py", "axis) >= overlap", "axis) >= overlap - 1", "CpuBlocksTest"),
    (f"{HISTOGRAM}/cpu_few_bins.py", "_NIBBLE_TERMS, _BYTE_TERMS = 15, 16", "_NIBBLE_TERMS, _BYTE_TERMS = 16, 16", "packed_counters"),
    ("jaxops/_algorithms/compaction/xla.py", "mask & ~flags, False", "mask, False", "RunsTestXla"),
    ("jaxops/_algorithms/sort/counting_xla.py", "ranks < take(sizes, keys)", "ranks <= take(sizes, keys)", "GroupByTestXla"),
    ("pallas_kernels/histogram/triton.py", "unclamped_positions < problem.row_length", "unclamped_positions <= problem.row_length", "CountingTestTriton"),
    ("pallas_kernels/histogram/mosaic.py", "index < region.head_size", "index <= region.head_size", "CountingTestMosaic and lengths"),
    ("pallas_kernels/compaction/tile.py", "flags |= ~self._shift_mask(unmasked)", "pass", "RunsTestMosaic and rows_match"),
    ("pallas_kernels/compaction/mosaic.py", "prefix.flag_count <= self._problem.size", "prefix.flag_count < self._problem.size", "RunsTestMosaic and last_run_within"),
    ("pallas_kernels/counting_sort/mosaic.py", "rank < memory.load(smem.sizes, key)", "rank <= memory.load(smem.sizes, key)", "GroupByTestMosaic and capacity_drops"),
    ("pallas_kernels/counting_sort/mosaic.py", "lax.select(index < stop, key, np.int32(discard_key))", "key", "GroupByTestMosaic and each_group_count"),
    ("jaxops/_numerics/indexing.py", 'keys, "right", method', 'keys, "left", method', "quantile_variants_test"),
    ("jaxops/_algorithms/radix_select/passes.py", "inclusive_sum.take(i) <= rank", "inclusive_sum.take(i) < rank", "QuantileBackendTestXla"),
    ("jaxops/_algorithms/radix_select/bin_mappers.py", "floats.is_nan(x), _convert_index", "False, _convert_index", "QuantileBackendTestXla"),
    ("jaxops/_numerics/floats.py", "jnp.where(product == product, product, x)", "product", "QuantileValueTest and bit_for_bit"),
    ("jaxops/_numerics/sort_keys.py", "KeyPolicy(nan_order=", "KeyPolicy(merges_zeros=False, nan_order=", "zeros_and_nans_merge"),
    ("jaxops/_ops/unique/operation.py", "runs.flag_count - ~is_kept.all(-1)", "runs.flag_count", "complex_values_order"),
    ("jaxops/_algorithms/sort/columns.py", "digits, reverse=True", "digits", "complex_values_order"),
    ("jaxops/_algorithms/compaction/cpu.py", "jnp.minimum(word_count, size)", "jnp.minimum(word_count, size // 32)", "long_masks"),
    ("jaxops/_algorithms/histogram/feature_rows.py", "(word << 1) - 1", "word - 1", "SegmentReduceTestXla and subnormals"),
    ("jaxops/_ops/segments/deviations.py", "else result - residual", "else result", "moments_of_64_bit_values and TestXla"),
    ("jaxops/_ops/top_k/ranking.py", "lax.sort(_select_by_chunks(lambda keys: keys, maxima, k), is_stable=False)", "_select_by_chunks(lambda keys: keys, maxima, k)", "earlier_tie"),
    ("jaxops/_algorithms/radix_select/masses.py", "scale *= floats.make_power_of_two(spare_bits, fractions.dtype)", "pass", "long_tail"),
    ("jaxops/_algorithms/sort/cpu.py", "counts.max(1) < length", "2 * counts.max(1) < length", "SortPropertyTest"),
    ("jaxops/_ops/lookup/search.py", "jnp.minimum(ranks, non_nan_count)", "ranks", "with_a_lookup_table"),
    ("jaxops/_ops/lookup/matching.py", " & is_kept.any(-1)", "", "masked_keys"),
    ("jaxops/_ops/segments/logsumexp.py", "jnp.where(is_kept, exponents, 0)", "exponents", "is_the_softmax"),
    ("pallas_kernels/row_program/mosaic.py", "inclusive_sum - total", "inclusive_sum", "each_pass_matches"),
]  # fmt: skip


def run_tests(tests, file=None, text=None, replacement=None):
    with tempfile.TemporaryDirectory() as directory:
        copy = pathlib.Path(directory, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        if file:
            source = (copy / file).read_text()
            assert source.count(text) == 1, f"{file} no longer has {text!r} once"
            (copy / file).write_text(source.replace(text, replacement))
        command = [sys.executable, "-m", "pytest", "-xq", "-k", tests, *TEST_FILES]
        environment = os.environ | {"PYTHONPATH": str(copy)}
        return subprocess.run(command, cwd=copy, env=environment, capture_output=True).returncode


def main():
    all_tests = " or ".join(f"({tests})" for *_, tests in MUTATIONS)
    assert run_tests(all_tests) == 0, "the tests fail without a mutation"
    survivor_count = 0
    for file, text, replacement, tests in MUTATIONS:
        is_killed = run_tests(tests, file, text, replacement) == 1
        print(
            f"{'killed' if is_killed else 'SURVIVED'}: {file}: {text} -> {replacement}", flush=True
        )
        survivor_count += not is_killed
    return int(survivor_count > 0)


if __name__ == "__main__":
    sys.exit(main())
