"""`--shard`: distributes the cases of each parameterised test over the supported JAX versions.

Every test method runs on each version that has its kernel, and every case on at least one.
"""

import collections
import itertools
import random

import jax


def pytest_addoption(parser):
    parser.addoption("--shard", action="store_true", help="run this JAX version's shard of cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--shard"):
        return
    cases_by_method, rng, selected = collections.defaultdict(list), random.Random(0), set()
    for item in items:
        cases_by_method[item.cls, item.location[:2]].append(item)
    for cases in cases_by_method.values():
        versions = (11,) if "triton" in cases[0].nodeid.lower() else (11, 12)
        cycles = [itertools.cycle(rng.sample(x, len(x))) for x in (cases, versions)]
        pairs = itertools.islice(zip(*cycles, strict=True), max(len(cases), len(versions)))
        selected.update(case for case, version in pairs if version == jax.__version_info__[1])
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]
