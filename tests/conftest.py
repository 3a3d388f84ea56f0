"""Selects among the cases of parameterised tests.

By default every method runs, but one of a class that sets `is_sampled` runs a third of its cases.
`--all-cases` runs them all. `--shard` distributes all cases over the supported JAX versions; a
method with one case goes to the latest. A case that names Triton always runs on JAX 0.11, since
later versions may skip it.
"""

import collections
import itertools
import math
import random

import jax
import pytest

MINOR_VERSIONS = (11, 12)
_TRITON_MINOR_VERSION = 11


def _group_by_method(items):
    cases_by_method = collections.defaultdict(list)
    for item in items:
        cases_by_method[item.cls, item.location[:2]].append(item)
    return cases_by_method.values()


def select_sample(items):
    rng, selected = random.Random(0), set()
    for cases in _group_by_method(items):
        is_sampled = getattr(cases[0].cls, "is_sampled", False)
        selected.update(rng.sample(cases, math.ceil(len(cases) / 3)) if is_sampled else cases)
    return selected


def select_shard(items, minor_version):
    if minor_version not in MINOR_VERSIONS:
        raise pytest.UsageError(f"--shard has no shard for JAX 0.{minor_version}. Omit it.")
    rng, selected = random.Random(0), set()
    for cases in _group_by_method(items):
        shuffled, versions = (rng.sample(x, len(x)) for x in (cases, MINOR_VERSIONS))
        pairs = zip(shuffled, itertools.cycle(versions if len(cases) > 1 else MINOR_VERSIONS[-1:]))
        selected.update(case for case, version in pairs if version == minor_version)
    if minor_version == _TRITON_MINOR_VERSION:
        selected.update(item for item in items if "triton" in item.nodeid.lower())
    return selected


def pytest_addoption(parser):
    parser.addoption("--shard", action="store_true", help="run this JAX version's shard of cases")
    parser.addoption("--all-cases", action="store_true", help="run every case of sampled classes")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all-cases"):
        return
    is_sharded = config.getoption("--shard")
    selected = select_shard(items, jax.__version_info__[1]) if is_sharded else select_sample(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in selected])
    items[:] = [item for item in items if item in selected]
