"""`--shard`: distributes the cases of each parameterised test over the supported JAX versions.

Every test method runs on each version, and every case on at least one. A case that names Triton
always runs on JAX 0.11, since later versions may skip it.
"""

import collections
import itertools
import random

import jax
import pytest

MINOR_VERSIONS = (11, 12)
_TRITON_MINOR_VERSION = 11


def select_shard(items, minor_version):
    if minor_version not in MINOR_VERSIONS:
        raise pytest.UsageError(f"--shard has no shard for JAX 0.{minor_version}. Omit it.")
    cases_by_method, rng, selected = collections.defaultdict(list), random.Random(0), set()
    for item in items:
        cases_by_method[item.cls, item.location[:2]].append(item)
    for cases in cases_by_method.values():
        cycles = [itertools.cycle(rng.sample(x, len(x))) for x in (cases, MINOR_VERSIONS)]
        pairs = itertools.islice(zip(*cycles, strict=True), max(len(cases), len(MINOR_VERSIONS)))
        selected.update(case for case, version in pairs if version == minor_version)
    if minor_version == _TRITON_MINOR_VERSION:
        selected.update(item for item in items if "triton" in item.nodeid.lower())
    return selected


def pytest_addoption(parser):
    parser.addoption("--shard", action="store_true", help="run this JAX version's shard of cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--shard"):
        return
    selected = select_shard(items, jax.__version_info__[1])
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]
