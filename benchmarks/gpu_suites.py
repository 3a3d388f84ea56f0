"""The pytest plugin of `gpu.py`: it records each test's outcome, also if the run is killed."""

import json
import os
import pathlib

OUTCOMES_PATH_VARIABLE = "JAXOPS_BENCHMARK_OUTCOMES"


def pytest_collection_modifyitems(items):
    """Deselects the classes that declare `runs_on_gpu = False`."""
    items[:] = [item for item in items if getattr(item.cls, "runs_on_gpu", True)]


def pytest_runtest_logreport(report):
    is_controller = hasattr(report, "node")  # pytest-xdist's workers also call this hook
    if is_controller and (report.when == "call" or not report.passed):
        suite, _, test = report.nodeid.rpartition("::")
        details = "" if report.passed else report.longreprtext[-2000:]
        outcome = dict(suite=suite, test=test, outcome=report.outcome, details=details)
        with pathlib.Path(os.environ[OUTCOMES_PATH_VARIABLE]).open("a") as file:
            print(json.dumps(outcome | {"seconds": round(report.duration, 1)}), file=file)
