"""`number_count`, `bincount` and `joint_count`."""

import dataclasses
import functools

import cub
import jax
import jax.numpy as jnp
import numpy as np
from inputs import generate_ids
from libraries import cupy, paddle, torch
from workload import Case, Workload

import jaxops


def build_number_count(rng, n, bins=320, data="uniform", dtype="int32", variant=None):
    x = generate_ids(rng, n, bins, data, dtype)
    if variant == "mask":
        return Workload(
            (x, rng.random(n) < 0.5),
            lambda x, mask, **kwargs: jaxops.number_count(x, bins, where=mask, **kwargs),
            {
                "jnp": lambda x, mask: jnp.bincount(jnp.where(mask, x, bins), length=bins),
                "numpy": lambda x, mask: np.bincount(x, mask, bins),
            },
        )
    weights = (rng.random(n, np.float32),) if variant == "weights" else ()
    baselines = {
        "jnp": functools.partial(jnp.bincount, length=bins),
        "numpy": functools.partial(np.bincount, minlength=bins),
        "torch": lambda *arrays: torch.bincount(*arrays, minlength=bins),
        "paddle": lambda *arrays: paddle.bincount(*arrays, minlength=bins),
        "cupy": lambda x, w=None: cupy.histogram(x, bins, (0, bins), weights=w)[0],
    }
    if dtype in ("uint8", "int32") and not weights:
        baselines["cub"] = lambda x: cub.compute_even_histogram(x, bins, 0, bins)
    return Workload(
        (x, *weights),
        lambda x, w=None, **kwargs: jaxops.number_count(x, bins, weights=w, **kwargs),
        baselines,
        tolerance=1e-3 * len(weights),
        baseline_arrays=dict.fromkeys(("numpy", "paddle"), (x.astype(np.int64), *weights)),
    )


def build_number_count_rows(rng, n, bins=320, row_length=1001):
    return Workload(
        (generate_ids(rng, n // row_length * row_length, bins).reshape(-1, row_length),),
        functools.partial(jaxops.number_count, upper_range=bins, axis=1),
        {"jnp": jax.vmap(functools.partial(jnp.bincount, length=bins))},
    )


def build_bincount(rng, n):
    return dataclasses.replace(
        build_number_count(rng, n), jaxops_function=functools.partial(jaxops.bincount, length=320)
    )


def build_joint_count(rng, n, bins=19):
    return Workload(
        (generate_ids(rng, n, bins), generate_ids(rng, n, bins)),
        lambda a, b, **kwargs: jaxops.joint_count((a, b), (bins, bins), **kwargs),
        {
            "jnp": lambda a, b: jnp.bincount(a * bins + b, length=bins**2),
            "numpy": lambda a, b: np.bincount(a * bins + b, minlength=bins**2),
            "torch": lambda a, b: torch.bincount(a * bins + b, minlength=bins**2),
            "cupy": lambda a, b: cupy.bincount(a * bins + b, minlength=bins**2),
        },
    )


N = 10_000_019
HEADLINE_CASES = [Case(build_number_count, N)]
CPU_CASES = [
    *(Case(build_number_count, n) for n in (1000, 30_011, 700_001, 2**24, 100_000_007)),
    *(Case(build_number_count, N, bins=bins) for bins in (2, 8, 16, 5000, 50_000, 1_000_000)),
    *(Case(build_number_count, N, data=data) for data in ("skewed", "sorted", "constant")),
    *(Case(build_number_count, N, variant=variant) for variant in ("weights", "mask")),
    *(Case(build_number_count, N, dtype=dtype, bins=200) for dtype in ("uint8", "int64")),
    Case(build_number_count, 1000, bins=100_000),
    Case(build_number_count_rows, N),
    *(Case(builder, n) for builder in (build_bincount, build_joint_count) for n in (1001, N)),
]

_make_gib_case = functools.partial(Case, build_number_count, repeat_count=64)
GPU_CASES = [
    *(_make_gib_case(2**28, bins=bins) for bins in (16, 256, 1024, 8192)),
    *(_make_gib_case(2**28, bins=256, data=data) for data in ("constant", "skewed")),
    _make_gib_case(2**28, bins=32_768, data="constant"),
    *(
        _make_gib_case(2**28, bins=bins, data=data)
        for bins in (32_768, 50_000, 131_072, 262_144, 1_000_000)
        for data in ("uniform", "skewed")
    ),
    _make_gib_case(2**30, bins=256, dtype="uint8"),
    *(_make_gib_case(2**30 // size, bins=256, dtype=f"int{8 * size}") for size in (2, 8)),
    *(
        Case(build_number_count, 2**26, repeat_count=16, bins=bins, data=data, variant="weights")
        for bins in (64, 8192)
        for data in ("uniform", "constant", "skewed")
    ),
    *(
        Case(build_number_count_rows, 2**26, repeat_count=16, bins=64, row_length=row_length)
        for row_length in (2**18, 1024, 128)
    ),
    *(Case(build_number_count, 2**power, bins=256) for power in (12, 16, 20, 23)),
    *(Case(build_number_count, 2**power, bins=20_000) for power in (17, 19)),
    *(Case(builder, 2**26, repeat_count=16) for builder in (build_bincount, build_joint_count)),
]
SANITIZER_CASES = [
    *(Case(build_number_count, n) for n in (5003, 300_007)),
    Case(build_number_count, 300_007, bins=200, dtype="uint8"),
    Case(build_number_count, 300_007, data="skewed", variant="weights"),
    *(Case(build_number_count, 300_007, bins=bins, data="skewed") for bins in (10**5, 10**6)),
    Case(build_number_count, 300_007, bins=10**6, data="skewed", variant="weights"),
    Case(build_number_count_rows, 300_007, bins=64, row_length=131),
]
