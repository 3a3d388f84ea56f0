"""Times and tests every op on a GPU, within `--minutes`. It installs nothing.

The `timings` phase compiles on every host core, then times one case at a time. The `checks` phase
runs each kernel under compute-sanitizer, and on DLPack views at an offset. The `suites` phase runs
the test suites. Results are appended to `gpu.jsonl`, and `gpu.md` tabulates the timings. The exit
status is 1 after a failure, a wrong result, a timeout or a skipped suite.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import pathlib
import queue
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

PHASES = ("timings", "checks", "suites")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
CASE_TIMEOUT_SECONDS = 60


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


def _serve_calls(connection, environment):
    os.environ |= environment
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            connection.send((None, repr(error)[:1000]))


class Worker:
    """A child process that runs functions. It is restarted after a crash or a timeout."""

    def __init__(self, **environment):
        self.process, self.environment = None, environment

    def call(self, deadline, function, *arguments):
        """Returns (result, None), or (None, a description of the failure)."""
        if time.time() >= deadline:
            return None, "not run before the deadline"
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, child_connection = context.Pipe()
            self.process = context.Process(
                target=_serve_calls, args=[child_connection, self.environment], daemon=True
            )
            self.process.start()
            child_connection.close()
        self.connection.send((function, arguments))
        failure = "timeout"
        if self.connection.poll(min(CASE_TIMEOUT_SECONDS, deadline - time.time())):
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                failure = f"the worker exited with status {self.process.exitcode}"
        self.close()
        return None, failure

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def compile_cases(selected_cases, directory, process_count, log, deadline):
    """Compiles in `process_count` processes, and returns the cases that compiled."""
    idle_workers = queue.SimpleQueue()
    for _ in range(process_count):
        # XLA's autotuner allocates each operand, and the default allocator would never free it.
        idle_workers.put(Worker(XLA_PYTHON_CLIENT_ALLOCATOR="platform"))

    def compile_case(case):
        worker = idle_workers.get()
        _, failure = worker.call(deadline, gpu_worker.compile_case, case, directory)
        idle_workers.put(worker)
        if failure:
            log.record("compile", case.label, failure)
        return not failure

    with concurrent.futures.ThreadPoolExecutor(process_count) as executor:
        is_compiled = list(executor.map(compile_case, selected_cases))
    for _ in range(process_count):
        idle_workers.get().close()
    log.record("compile", f"{sum(is_compiled)} cases")
    return [case for case, compiled in zip(selected_cases, is_compiled, strict=True) if compiled]


def get_timing_failure(results):
    """A baseline may be inexact, but if the case has any, one must confirm the output of jaxops."""
    for name, result in results.items():
        if "error" in result:
            return f"{name} raised {result['error']}"
        if name.startswith("jaxops") and not result["is_correct"]:
            return f"{name} differs from jaxops xla"
    baseline_names = [name for name in results if not name.startswith(("jaxops", "read"))]
    if baseline_names and not any(results[name]["is_correct"] for name in baseline_names):
        return "no baseline agrees with jaxops"
    return None


def time_cases(selected_cases, directory, log, deadline):
    with contextlib.closing(Worker()) as worker:
        device_kind, _ = worker.call(deadline, gpu_worker.get_device_kind)
        title, timings = f"{device_kind}, JAX {metadata.version('jax')}", {}
        for case in selected_cases:
            results, failure = worker.call(deadline, gpu_worker.time_case, case, directory)
            log.record(
                "timings", case.label, failure or get_timing_failure(results), results=results
            )
            timings[case.label] = results or {}
            report = gpu_report.format_report(title, timings)
            log.path.with_suffix(".md").write_text(report, encoding="utf-8")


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
    return f"exit status {status}; see {output_path.name}" if status else None


def run_check(tool, family, pattern, directory, log, deadline):
    command = [sys.executable, gpu_worker.__file__, "--executables", directory]
    command += ["--family", family, "--only", pattern]
    if tool == "dlpack":
        command.append("--dlpack")
    else:
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = ["compute-sanitizer", *options, *command]
    # One allocation per buffer: memcheck cannot see an overrun inside XLA's memory pool.
    failure = run_command(
        command, log.path.with_name("checks.log"), deadline, XLA_PYTHON_CLIENT_ALLOCATOR="platform"
    )
    log.record("checks", f"{tool}, {family}", failure)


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


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_selection_arguments(parser)
    parser.add_argument("--phases", nargs="+", default=PHASES, choices=PHASES)
    parser.add_argument("--suites", nargs="+", default=[ROOT / "tests"], help="pytest's paths")
    parser.add_argument("--minutes", type=float, default=7.8)
    parser.add_argument("--processes", type=int, default=min(16, os.cpu_count()))
    parser.add_argument("--platforms", default="cuda,cpu", help="JAX_PLATFORMS of the workers")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    arguments = parser.parse_args()
    arguments.timed_cases, arguments.checked_cases = (
        cases.select_cases(name, arguments.family, arguments.only) * (phase in arguments.phases)
        for phase, name in (("timings", "GPU_CASES"), ("checks", "SANITIZER_CASES"))
    )
    if not (arguments.timed_cases or arguments.checked_cases or "suites" in arguments.phases):
        parser.error(f"no case matches --only {arguments.only!r}")
    return arguments


def run_phases(arguments, directory, log):
    deadline = time.time() + 60 * arguments.minutes
    timed_cases, checked_cases = arguments.timed_cases, arguments.checked_cases
    with concurrent.futures.ThreadPoolExecutor() as executor:
        cub_build = None
        if timed_cases and "cuda" in arguments.platforms and LIBRARIES["cub"].is_available("gpu"):
            os.environ[cub.LIBRARY_PATH_VARIABLE] = str(directory / "cub.so")
            cub_build = executor.submit(cub.build_library, directory / "cub.so")
        compiled_cases = compile_cases(
            timed_cases + checked_cases, directory, arguments.processes, log, deadline
        )
        if cub_build:
            log.record("compile", "cub.cu", cub_build.exception() and str(cub_build.exception()))
        if timed_cases:
            time_cases([c for c in timed_cases if c in compiled_cases], directory, log, deadline)
        # Nothing is timed from here on, so the checks and the suites share the GPU.
        checks = [
            executor.submit(run_check, tool, family, arguments.only, directory, log, deadline)
            for family in arguments.family
            if checked_cases and cases.select_cases("SANITIZER_CASES", [family], arguments.only)
            for tool in ("dlpack", *SANITIZER_TOOLS)
        ]
        if "suites" in arguments.phases:
            run_suites(arguments.suites, arguments.processes, log, deadline)
        for check in checks:
            check.result()


def main():
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in ("checks.log", "suites.log"):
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
    with tempfile.TemporaryDirectory() as directory:
        run_phases(arguments, pathlib.Path(directory), log)
    print(f"{len(log.failures)} failures; results are in {log.path}", *log.failures, sep="\n")
    return int(bool(log.failures))


if __name__ == "__main__":
    sys.exit(main())
