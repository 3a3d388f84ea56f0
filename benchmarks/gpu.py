"""Times and tests every op on a GPU, within `--minutes`. It installs nothing.

headline    compares each kernel with XLA, and times the headline cases
timings     times the other cases
sanitizers  runs each kernel under compute-sanitizer, and on DLPack views at an offset
tuning      times each kernel with other values of its config
suites      runs the test suites

Results are appended to `gpu.jsonl`, and `gpu.md` tabulates the timings. The exit status is 1 after
a failure, a wrong result, a timeout or a skipped suite.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata

ROOT = pathlib.Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import cases  # noqa: E402
import cub  # noqa: E402
import gpu_report  # noqa: E402
import gpu_suites  # noqa: E402
import gpu_worker  # noqa: E402
from libraries import LIBRARIES  # noqa: E402
from worker_pool import WorkerPool  # noqa: E402

DEFAULT_PHASES = ("headline", "timings", "sanitizers")
PHASES = (*DEFAULT_PHASES, "tuning", "suites")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# While one process has the GPU, the others build their input and compare their results.
TIMER_PROCESS_COUNT = 4


class ResultLog:
    """Appends each result to a JSON Lines file, and collects the failures."""

    def __init__(self, path):
        self.path, self.failures, self.start_time = path, [], time.time()
        path.write_text("")

    def record(self, step, subject, failure=None, **details):
        elapsed = round(time.time() - self.start_time, 1)
        row = dict(step=step, subject=subject, failure=failure, elapsed_seconds=elapsed, **details)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        message = f"{step}: {subject}: {failure or 'ok'}"
        print(f"{elapsed:6.1f} s  {message}", flush=True)
        self.failures += [message] if failure else []


def get_timing_failure(results):
    """A baseline may be inexact, but if the case has any, one must confirm the output of jaxops."""
    for name, result in results.items():
        if "error" in result:
            return f"{name}: {result['error']}"
        if name.startswith("jaxops") and not result["is_correct"]:
            return f"{name} differs from jaxops xla"
    baseline_names = [name for name in results if not name.startswith(("jaxops", "read"))]
    if baseline_names and not any(results[name]["is_correct"] for name in baseline_names):
        return "no baseline agrees with jaxops"
    return None


def run_command(command, output_path, deadline, **environment):
    """Returns None if `command` succeeds before `deadline`, else a description of the failure."""
    with output_path.open("a") as output:
        try:
            process = subprocess.Popen(
                command, env=os.environ | environment, stdout=output, stderr=output, process_group=0
            )
        except FileNotFoundError:
            return f"{command[0]} is not installed"
    try:
        status = process.wait(deadline - time.time())
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return "timeout"
    return f"exit status {status}" if status else None


def get_suite_failure(suite, outcome_counts):
    if outcome_counts["failed"]:
        return f"{outcome_counts['failed']} tests failed"
    lacks_triton = "Triton" in suite and not metadata.version("jax").startswith("0.11.")
    return None if outcome_counts["passed"] or lacks_triton else "every test was skipped"


def run_suites(pytest_arguments, process_count, log, deadline):
    outcomes_path = log.path.with_name("suites.jsonl")
    outcomes_path.write_text("")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "gpu_suites", "-n", str(process_count)]
    failure = run_command(
        [*command, "--dist", "worksteal", *pytest_arguments],
        log.path.with_name("suites.log"),
        deadline,
        **{gpu_suites.OUTCOMES_PATH_VARIABLE: str(outcomes_path.resolve())},
    )
    outcome_counts = collections.defaultdict(collections.Counter)
    for row in map(json.loads, outcomes_path.read_text().splitlines()):
        outcome_counts[row["suite"]][row["outcome"]] += 1
    for suite, counts in sorted(outcome_counts.items()):
        log.record("suites", suite, get_suite_failure(suite, counts), counts=counts)
    log.record("suites", "pytest", failure)


class Benchmark(contextlib.ExitStack):
    """The phases. They share the worker processes and the compiled cases."""

    def __init__(self, arguments, log):
        super().__init__()
        self.arguments, self.log = arguments, log
        self.deadline = time.time() + 60 * arguments.minutes
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        os.environ[cub.LIBRARY_PATH_VARIABLE] = str(self.directory / "cub.so")
        # XLA's autotuner allocates each operand, and the default allocator would never free it.
        self.compilers = WorkerPool(arguments.processes, XLA_PYTHON_CLIENT_ALLOCATOR="platform")
        self.timers = WorkerPool(min(arguments.processes, TIMER_PROCESS_COUNT))
        self.callback(self.compilers.close)
        self.callback(self.timers.close)
        self.is_compiled, self.timings, self.sweeps = {}, {}, {}

    def select_cases(self, list_name):
        return cases.select_cases(list_name, self.arguments.family, self.arguments.only)

    def compile_cases(self, selected_cases):
        """Returns the cases that compiled."""

        def compile_case(worker, case):
            _, failure = worker.call(self.deadline, gpu_worker.compile_case, case, self.directory)
            self.is_compiled[case] = not failure
            if failure:
                self.log.record("compile", case.label, failure)

        new_cases = [case for case in selected_cases if case not in self.is_compiled]
        self.compilers.map_items(compile_case, new_cases)
        return list(filter(self.is_compiled.get, selected_cases))

    def build_cub(self):
        is_required = "cuda" in self.arguments.platforms and LIBRARIES["cub"].is_available("gpu")
        if is_required and not (self.directory / "cub.so").exists():
            command = cub.get_build_command(self.directory / "cub.so")
            failure = run_command(command, self.log.path.with_name("cub.log"), self.deadline)
            self.log.record("compile", "cub.cu", failure)

    def time_cases(self, selected_cases, timings):
        """Adds each case's results to `timings`, and rewrites the report."""

        def time_case(worker, case):
            results, failure = worker.call(
                self.deadline, gpu_worker.time_case, case, self.directory
            )
            failure = failure or get_timing_failure(results)
            if failure:  # a function may have caused a CUDA error
                worker.close()
            self.log.record("timings", case.label, failure, results=results)
            timings[case.label] = results or {}

        timings |= {case.label: {} for case in selected_cases}  # fixes the order of the rows
        device_kind, _ = self.compilers.workers[0].call(self.deadline, gpu_worker.get_device_kind)
        self.timers.map_items(time_case, selected_cases)
        title = f"{device_kind}, JAX {metadata.version('jax')}"
        report = gpu_report.format_report(title, self.timings, self.sweeps)
        self.log.path.with_suffix(".md").write_text(report, encoding="utf-8")

    def prepare_timings(self, selected_cases):
        with concurrent.futures.ThreadPoolExecutor() as executor:
            cub_build = executor.submit(self.build_cub)
            compiled_cases = self.compile_cases(selected_cases)
            cub_build.result()
        return compiled_cases

    def run_headline(self):
        def check_case(worker, case):
            _, failure = worker.call(self.deadline, gpu_worker.check_case, case, self.directory)
            self.log.record("check", case.label, failure)

        checked, timed = map(self.select_cases, ("SANITIZER_CASES", "GPU_HEADLINE_CASES"))
        self.prepare_timings(timed + checked)
        self.compilers.map_items(check_case, self.compile_cases(checked))
        self.time_cases(self.compile_cases(timed), self.timings)

    def run_timings(self):
        self.time_cases(self.prepare_timings(self.select_cases("GPU_CASES")), self.timings)

    def run_tuning(self):
        self.time_cases(self.compile_cases(self.select_cases("TUNING_CASES")), self.sweeps)

    def run_sanitizers(self):
        self.compile_cases(self.select_cases("SANITIZER_CASES"))
        with concurrent.futures.ThreadPoolExecutor(self.arguments.processes) as executor:
            checks = [
                executor.submit(self.run_check, tool, family)
                for tool in (*SANITIZER_TOOLS, "dlpack")
                for family in self.arguments.family
                if cases.select_cases("SANITIZER_CASES", [family], self.arguments.only)
            ]
        for check in checks:
            check.result()

    def run_check(self, tool, family):
        command = [sys.executable, gpu_worker.__file__, "--executables", self.directory]
        command += ["--family", family, "--only", self.arguments.only]
        if tool == "dlpack":
            command.append("--dlpack")
        else:
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            command = ["compute-sanitizer", *options, *command]
        output_path = self.directory / f"{tool}-{family}.log"
        # One allocation per buffer: memcheck cannot see an overrun inside XLA's memory pool.
        failure = run_command(
            command, output_path, self.deadline, XLA_PYTHON_CLIENT_ALLOCATOR="platform"
        )
        output = output_path.read_text()
        if "Device not supported" in output:
            failure = "compute-sanitizer does not support this GPU, which may be virtualised"
        self.log.record("sanitizers", f"{tool}, {family}", failure, output=output[-4000:])

    def run_suites(self):
        self.compilers.close()  # the suites need the memory
        self.timers.close()
        run_suites(self.arguments.suites, self.arguments.processes, self.log, self.deadline)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases.add_selection_arguments(parser)
    parser.add_argument("--phases", nargs="+", default=DEFAULT_PHASES, choices=PHASES)
    parser.add_argument("--suites", nargs="+", default=[ROOT / "tests"], help="pytest's paths")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--processes", type=int, default=min(16, os.cpu_count()))
    parser.add_argument("--platforms", default="cuda,cpu", help="JAX_PLATFORMS of the workers")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    arguments = parser.parse_args()
    list_names = ("GPU_HEADLINE_CASES", "GPU_CASES", "SANITIZER_CASES", "TUNING_CASES")
    if not any(cases.select_cases(x, arguments.family, arguments.only) for x in list_names):
        parser.error(f"no case matches --only {arguments.only!r}")
    return arguments


def main():
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in ("cub.log", "suites.log"):
        (arguments.out / name).unlink(missing_ok=True)
    os.environ |= {
        "JAX_PLATFORMS": arguments.platforms,
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
        ),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "CUPY_ACCELERATORS": "cub",
    }
    log = ResultLog(arguments.out / "gpu.jsonl")
    with Benchmark(arguments, log) as benchmark:
        for phase in arguments.phases:
            getattr(benchmark, f"run_{phase}")()
    print(f"{len(log.failures)} failures; results are in {log.path}", *log.failures, sep="\n")
    return int(bool(log.failures))


if __name__ == "__main__":
    sys.exit(main())
