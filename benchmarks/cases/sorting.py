"""`sort`, `argsort`, `searchsorted`, `isin` and `index_of`."""

import functools

import jax.numpy as jnp
import numpy as np
from inputs import generate_ids
from libraries import cupy, torch
from workload import Case, Workload

import jaxops


def generate_rows(rng, n, row_length=None, data="normal", dtype="float32"):
    """`data` is normal, sorted, reversed, constant or skewed."""
    x = rng.standard_normal(n, np.float32) * 1e8
    if data in ("constant", "skewed"):
        x = generate_ids(rng, n, n, data)
    x = x.astype(dtype).reshape((-1, row_length) if row_length else n)
    return {"sorted": np.sort, "reversed": lambda x: -np.sort(x)}.get(data, np.asarray)(x)


def build_sort(rng, n, **options):
    baselines = {"jnp": jnp.sort, "numpy": np.sort, "torch": lambda x: x.sort().values}
    baselines["cupy"] = lambda x: cupy.sort(x)
    return Workload((generate_rows(rng, n, **options),), jaxops.sort, baselines)


def build_argsort(rng, n, **options):
    """NumPy's default sort is faster than its stable one, and may order ties differently."""
    baselines = {"jnp": jnp.argsort, "torch": lambda x: x.argsort(stable=True)}
    baselines["numpy"] = np.argsort if not options else functools.partial(np.argsort, stable=True)
    baselines["cupy"] = lambda x: cupy.argsort(x)
    x = generate_rows(rng, n, **options)
    return Workload((x,), lambda x: jaxops.argsort(x), baselines, 0 if options else 0.02)


def build_searchsorted(rng, n, key_count, data="normal"):
    arrays = np.sort(generate_rows(rng, key_count, data=data)), generate_rows(rng, n, data=data)
    baselines = {"jnp": jnp.searchsorted, "numpy": np.searchsorted}
    baselines["torch"] = lambda a, v: torch.searchsorted(a, v)
    return Workload(arrays, jaxops.searchsorted, baselines)


def build_isin(rng, n, key_count=10**4, upper_range=None):
    """By default `jnp.isin` compares all pairs, which only suits few keys."""
    bounds = (0, upper_range) if upper_range else (-(2**31), 2**31)
    queries = rng.integers(*bounds, n, np.int32)
    baselines = {
        "jnp": functools.partial(jnp.isin, method="auto" if key_count < 50 else "binary_search"),
        "numpy": np.isin,
        "torch": lambda x, keys: torch.isin(x, keys),
    }
    isin = functools.partial(jaxops.isin, upper_range=upper_range)
    return Workload((queries, rng.choice(queries, key_count)), isin, baselines)


def build_index_of(rng, n, key_count=10**4):
    def sort_and_search(xp):
        def find_indices(keys, queries):
            order = xp.argsort(keys, stable=True)
            indices = order[xp.minimum(xp.searchsorted(keys[order], queries), key_count - 1)]
            return xp.where(keys[indices] == queries, indices, -1)

        return find_indices

    keys = rng.integers(-(2**31), 2**31, key_count, np.int32)
    baselines = {"jnp": sort_and_search(jnp), "numpy": sort_and_search(np)}
    return Workload((keys, rng.choice(keys, n)), jaxops.index_of, baselines)


HEADLINE_CASES = [
    *(Case(build, 10**6) for build in (build_sort, build_argsort)),
    Case(build_searchsorted, 10**6, key_count=1000),
    Case(build_isin, 10**6),
]
CPU_CASES = [
    *(
        Case(build, n, **options)
        for build in (build_sort, build_argsort)
        for n, options in (
            (1000, {"dtype": "float32"}),
            (10**6, {"dtype": "int32"}),
            (10**6, {"dtype": "float64"}),
            (10**6, {"dtype": "int32", "data": "reversed"}),
            (10**6, {"data": "skewed"}),
            (2**20, {"row_length": 4}),
            (2**20, {"row_length": 256}),
        )
    ),
    *(Case(build_searchsorted, n, key_count=10**6) for n in (1000, 10**6)),
    Case(build_searchsorted, 10**6, key_count=1000, data="skewed"),
    Case(build_isin, 10**6, upper_range=10**6),
    Case(build_isin, 10**6, key_count=8),
    Case(build_index_of, 10**6),
]
GPU_CASES = [
    *(Case(build, 2**24) for build in (build_sort, build_argsort)),
    Case(build_argsort, 2**24, dtype="int8"),
    Case(build_searchsorted, 2**24, key_count=1000),
    Case(build_isin, 2**24, upper_range=10**6),
]
