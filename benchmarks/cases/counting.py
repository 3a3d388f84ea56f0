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
from pallas_kernels.histogram import MosaicKernel
from pallas_kernels.histogram.config import HotBinConfig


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
GPU_HEADLINE_CASES = [_make_gib_case(2**28, bins=bins) for bins in (256, 8192)]
GPU_CASES = [
    _make_gib_case(2**28, bins=16),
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
_KERNEL = MosaicKernel()
_make_weighted_case = functools.partial(
    Case, build_number_count, 2**26, repeat_count=16, variant="weights"
)
TUNING_CASES = [
    *(
        _make_gib_case(2**30 // size, bins=256, dtype=f"uint{8 * size}", data=data).vary_config(
            _KERNEL, min_vectors_per_thread=(1, 4), narrow_replica_count=(1, 8)
        )
        for size, data in ((1, "uniform"), (1, "skewed"), (2, "uniform"))
    ),
    *(
        _make_gib_case(2**28, bins=bins, data=data).vary_config(_KERNEL, max_slice_count=(1, 32))
        for bins in (131_072, 262_144, 450_000, 700_000)
        for data in ("uniform", "skewed")
    ),
    *(
        _make_gib_case(2**28, bins=10**6, data=data).vary_config(
            _KERNEL,
            global_hot_bins=[
                HotBinConfig(*x) for x in ((2, 1, 1), (1024, 1, 2048), (16384, 1, 32768))
            ],
        )
        for data in ("uniform", "skewed")
    ),
    *(
        _make_weighted_case(bins=64, data=data).vary_config(_KERNEL, weighted_replica_count=(8, 16))
        for data in ("uniform", "skewed")
    ),
    *(
        _make_weighted_case(bins=bins, data=data).vary_config(
            _KERNEL,
            min_uncached_replica_count=(0, 4, 32),
            shared_hot_bins=[HotBinConfig(32, 32, 1024), HotBinConfig(256, 16, 4096)],
        )
        for bins in (1500, 8192)
        for data in ("uniform", "skewed")
    ),
    *(
        _make_weighted_case(bins=bins, data=data).vary_config(
            _KERNEL, max_weighted_slice_count=(1, 16)
        )
        for bins in (40_000, 80_000, 160_000)
        for data in ("uniform", "skewed")
    ),
    *(
        _make_weighted_case(bins=10**6, data=data).vary_config(
            _KERNEL,
            global_weighted_hot_bins=[
                HotBinConfig(*x) for x in ((2, 1, 1), (2048, 8, 8192), (4096, 2, 8192))
            ],
        )
        for data in ("uniform", "skewed")
    ),
    *(
        Case(build_number_count, 2**20, bins=bins, variant="weights").vary_config(
            _KERNEL, min_elements_per_entry=(1, 2, 32)
        )
        for bins in (64, 1000)
    ),
    *(
        Case(build_number_count_rows, 2**26, repeat_count=16, bins=64, row_length=n).vary_config(
            _KERNEL, short_region_size=(2**11, 2**15), min_long_region_size=(2**13, 2**18)
        )
        for n in (128, 1024, 2**14, 2**16)
    ),
    *(
        Case(build_number_count, 2**power, bins=256).vary_config(
            _KERNEL, max_single_block_size=(0, 2**18)
        )
        for power in (15, 16, 17, 18)
    ),
    # XLA is also timed, which gives the crossover.
    *(
        Case(build_number_count, 1000, bins=bins).vary_config(_KERNEL, min_elements_per_entry=[2])
        for bins in (1024, 4096, 16_384)
    ),
]
SANITIZER_CASES = [
    *(Case(build_number_count, n) for n in (5003, 300_007)),
    Case(build_number_count, 300_007, bins=200, dtype="uint8"),
    Case(build_number_count, 300_007, data="skewed", variant="weights"),
    *(Case(build_number_count, 300_007, bins=bins, data="skewed") for bins in (10**5, 10**6)),
    Case(build_number_count, 300_007, bins=10**6, data="skewed", variant="weights"),
    Case(build_number_count_rows, 300_007, bins=64, row_length=131),
]
