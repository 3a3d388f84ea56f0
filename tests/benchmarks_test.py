"""The benchmark programs, run on the CPU with small cases."""

import collections
import contextlib
import json
import os
import pathlib
import re
import sys
import tempfile
import time
from unittest import mock

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

BENCHMARKS_DIRECTORY = support.ROOT / "benchmarks"
sys.path.insert(0, str(BENCHMARKS_DIRECTORY))

import cases  # noqa: E402
import gpu  # noqa: E402
import gpu_report  # noqa: E402
import gpu_worker  # noqa: E402
import timing  # noqa: E402
import worker_pool  # noqa: E402
import workload  # noqa: E402

SUITES = """
import unittest
class PassingTest(unittest.TestCase):
    def test_passes(self): pass
class SkippedTest(unittest.TestCase):
    def test_is_skipped(self): self.skipTest("no reason")
class CpuOnlyTest(unittest.TestCase):
    runs_on_gpu = False
    def test_fails(self): self.fail()
"""


class GpuBenchmarkTest(parameterized.TestCase):
    runs_on_gpu = False

    def setUp(self):
        super().setUp()
        self.output_directory = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_benchmark(self, *arguments):
        """Returns the exit status, and the failure or None of each step's subject."""
        options = ("--platforms", "cpu", "--processes", 1, "--out", self.output_directory)
        process = support.run_python(BENCHMARKS_DIRECTORY / "gpu.py", *options, *arguments)
        lines = (self.output_directory / "gpu.jsonl").read_text().splitlines()
        return process.returncode, {r["subject"]: r["failure"] for r in map(json.loads, lines)}

    def test_selected_case_is_timed_and_tabulated(self):
        label = "number_count, n=4,096, bins=256"
        status, failures = self.run_benchmark("--phases", "timings", "--only", label)
        self.assertEqual((status, failures), (0, {label: None}))
        report = (self.output_directory / "gpu.md").read_text(encoding="utf-8")
        self.assertRegex(report, rf"\| {label} \| [\d.]+ \|  \|  \| [\d.]+ \|")

    def test_exit_status_is_1_after_the_deadline(self):
        status, failures = self.run_benchmark("--phases", "timings", "--minutes", 0)
        self.assertEqual(status, 1)
        self.assertIn("not run before the deadline", failures.values())

    def test_exit_status_is_1_if_a_discovered_suite_is_skipped(self):
        (self.output_directory / "example_test.py").write_text(SUITES)
        status, failures = self.run_benchmark(
            "--phases", "suites", "--suites", self.output_directory
        )
        failures = {suite.rpartition("::")[2]: failure for suite, failure in failures.items()}
        self.assertEqual(status, 1)
        self.assertEqual(failures["SkippedTest"], "every test was skipped")
        self.assertIsNone(failures["PassingTest"])
        self.assertNotIn("CpuOnlyTest", failures)

    def test_worker_restarts_after_a_crash(self):
        deadline = time.time() + 600
        with contextlib.closing(worker_pool.Worker()) as worker:
            crash = worker.call(deadline, os._exit, 9)
            self.assertEqual(crash, (None, "the worker exited with status 9"))
            self.assertEqual(worker.call(deadline, abs, -1), (1, None))

    def test_worker_restarts_after_an_exception(self):
        """A CUDA error is an exception, after which the process cannot use the GPU."""
        deadline = time.time() + 600
        with contextlib.closing(worker_pool.Worker()) as worker:
            first_id, _ = worker.call(deadline, os.getpid)
            self.assertEqual(worker.call(deadline, os.getpid), (first_id, None))
            self.assertIn("ValueError", worker.call(deadline, int, "x")[1])
            self.assertNotIn(worker.call(deadline, os.getpid)[0], (first_id, None))

    def test_empty_profile_is_an_error_that_keeps_the_timings(self):
        """The CPU's profile has no launch."""
        (case,) = cases.select_cases("GPU_CASES", pattern="tally_add")
        with contextlib.closing(worker_pool.Worker()) as worker:
            worker.call(time.time() + 600, gpu_worker.compile_case, case, self.output_directory)
        with (
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            mock.patch.object(timing, "time_queued", lambda *_: 1.0),
        ):
            results = gpu_worker.time_case(case, self.output_directory)
        self.assertEqual(results["jaxops auto"], {"ms": 1000, "is_correct": True})
        self.assertRegex(gpu.get_timing_failure(results), "profiler: .* recorded no launch")

    def test_sweep_is_reported_relative_to_the_default_config(self):
        results = {"jaxops mosaic": {"ms": 2.0}, "jaxops blocks_per_sm=2": {"ms": 3.0}}
        report = gpu_report.format_report("GPU", {}, {"case": results})
        self.assertIn("| case | 2000.0 | blocks_per_sm=2 1.50 |", report)

    @parameterized.parameters(
        (True, True, None),
        (False, True, "jaxops auto differs from jaxops xla"),
        (True, False, "no baseline agrees with jaxops"),
    )
    def test_wrong_output_is_a_failure(self, is_jaxops_correct, is_baseline_correct, expected):
        results = {
            "jaxops auto": {"is_correct": is_jaxops_correct},
            "jnp": {"is_correct": is_baseline_correct},
        }
        self.assertEqual(gpu.get_timing_failure(results), expected)


class CasesTest(parameterized.TestCase):
    runs_on_gpu = False

    @parameterized.parameters(
        ["HEADLINE_CASES", "CPU_CASES"],
        ["GPU_HEADLINE_CASES", "GPU_CASES", "SANITIZER_CASES"],
        ["TUNING_CASES"],
    )
    def test_labels_are_unique(self, *list_names):
        labels = [case.label for name in list_names for case in cases.select_cases(name)]
        self.assertEmpty([label for label, n in collections.Counter(labels).items() if n > 1])

    def test_every_public_function_is_in_a_case(self):
        source = "".join(map(pathlib.Path.read_text, BENCHMARKS_DIRECTORY.glob("cases/*.py")))
        names = support.PUBLIC_FUNCTIONS
        self.assertEmpty([x for x in names if not re.search(rf'jaxops\.{x}\b|"{x}"', source)])

    def test_output_comparison_applies_the_tolerance(self):
        expected = [np.array([500, 500])]
        self.assertTrue(workload.are_outputs_close(expected, [np.array([499, 501])], 0.002))
        for actual in ([498, 502], [500, np.nan], [1000]):
            self.assertFalse(workload.are_outputs_close(expected, [np.array(actual)], 0.002))


if __name__ == "__main__":
    absltest.main()
