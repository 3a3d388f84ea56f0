"""`quantile`, `median` and `segment_quantile`."""

import functools

import jax.numpy as jnp
import numpy as np
from inputs import generate_values
from jax import lax
from libraries import cupy, torch
from workload import Case, Workload

import jaxops

_TOLERANCE = 1e-3  # the baselines compute ranks or interpolate in float32
_MAX_TORCH_QUANTILE_SIZE = 2**24


def build_median(rng, n, data="uniform", dtype="float32", row_length=None):
    """With an even length, PyTorch returns the lower of the middle two, which is less work."""
    shape = (n,) if row_length is None else (n // row_length, row_length)
    middle = (shape[-1] - 1) // 2
    baselines = {
        "jnp": lambda x: jnp.median(x, -1),
        "numpy": lambda x: np.median(x, -1),
        "torch": lambda x: x.median() if x.ndim == 1 else x.median(-1).values,
        "torch sort gpu": lambda x: x.sort().values[..., middle],
        "cupy": lambda x: cupy.median(x, -1),
    }
    return Workload(
        (generate_values(rng, np.prod(shape), data=data, dtype=dtype).reshape(shape),),
        functools.partial(jaxops.median, axis=-1),
        baselines,
        _TOLERANCE,
    )


def build_quantile(rng, n, q_count=1):
    q = np.array([0.99]) if q_count == 1 else np.arange(1, q_count + 1) / (q_count + 1)
    ranks = (q * (n - 1)).astype(int).tolist()
    baselines = {
        "jnp": lambda x: jnp.quantile(x, q.astype(np.float32)),
        "numpy": lambda x: np.quantile(x, q),
        "torch sort gpu": lambda x: x.sort().values[ranks],
        "cupy": lambda x: cupy.quantile(x, q.tolist()),
    }
    if n <= _MAX_TORCH_QUANTILE_SIZE:
        baselines["torch"] = lambda x: torch.quantile(x, x.new_tensor(q))
    if q_count == 1:
        baselines["torch topk gpu"] = lambda x: x.topk(n - ranks[0], sorted=False).values.min()
    return Workload(
        (generate_values(rng, n),), functools.partial(jaxops.quantile, q=q), baselines, _TOLERANCE
    )


def build_weighted_quantile(rng, n):
    keywords = dict(q=0.9, method="inverted_cdf")
    return Workload(
        (generate_values(rng, n), rng.random(n, np.float32)),
        lambda x, w, **options: jaxops.quantile(x, weights=w, **keywords, **options),
        {"numpy": lambda x, w: np.quantile(x, weights=w, **keywords)},
    )


def build_segment_quantile(rng, n, bins=1000, data="uniform"):
    def sort_pairs(x, ids):
        sizes, x = jnp.bincount(ids, length=bins), lax.sort((ids, x), num_keys=2)[1]
        starts = jnp.cumsum(sizes) - sizes
        return (x[starts + (sizes - 1) // 2] + x[starts + sizes // 2]) / 2

    return Workload(
        (generate_values(rng, n, data=data), rng.integers(0, bins, n, np.int32)),
        lambda x, ids: jaxops.segment_quantile(x, ids, bins, 0.5),
        {"jnp": sort_pairs, "pandas": lambda x, ids: x.groupby(ids).median().to_numpy()},
        _TOLERANCE,
    )


N = 10_000_019
HEADLINE_CASES = [Case(build_median, N)]
CPU_CASES = [
    *(Case(build_median, n) for n in (101, 4097, 100_003)),
    *(Case(build_median, N, data=data) for data in ("skewed", "constant")),
    *(Case(build_median, 1_000_003, row_length=length) for length in (5, 101, 10_001)),
    *(Case(build_quantile, N, q_count=count) for count in (1, 9)),
    Case(build_weighted_quantile, 1_000_003),
    *(Case(build_segment_quantile, 1_000_003, data=data) for data in ("uniform", "constant")),
]
GPU_HEADLINE_CASES = [Case(build_median, 2**26, repeat_count=16)]
GPU_CASES = [
    *(Case(build, 2**24) for build in (build_weighted_quantile, build_segment_quantile)),
    *(Case(build_quantile, 2**26, q_count=count) for count in (1, 9, 99)),
    Case(build_median, 2**26, repeat_count=16, data="constant"),
    # On either side of the crossovers between sorting and counting.
    *(Case(build_median, n) for n in (2**11 + 1, 2**14 + 1, 2**17 + 1, 2**18 + 1, 2**20 + 1)),
    *(Case(build_median, 2**24, row_length=length) for length in (255, 1023, 2047, 4097)),
]
SANITIZER_CASES = [
    Case(build_median, 300_009, row_length=100_003),
    Case(build_quantile, 300_007, q_count=17),
]
