"""`unique_consecutive`, `run_length_encode` and `run_length_decode`."""

import functools

import cub
import jax
import jax.numpy as jnp
import numpy as np
from libraries import paddle, torch
from workload import Case, Workload

import jaxops
from pallas_kernels.compaction import MosaicKernel


def _generate_runs(rng, n, mean_length):
    return np.cumsum(rng.random(n, np.float32) * mean_length < 1, dtype=np.int32)


def _encode_with_jnp(x, size):
    starts = jnp.nonzero(jnp.append(True, x[1:] != x[:-1]), size=size, fill_value=x.size)[0]
    return x.at[starts].get(mode="fill", fill_value=0), jnp.diff(starts, append=x.size)


def _encode_with_numpy(x):
    starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
    return x[starts], np.diff(starts, append=x.size)


def build_unique_consecutive(rng, n, length=4):
    x = _generate_runs(rng, n, length)
    size = int(x[-1] - x[0]) + 1
    return Workload(
        (x,),
        functools.partial(jaxops.unique_consecutive, return_counts=True, size=size),
        {
            "jnp": functools.partial(_encode_with_jnp, size=size),
            "numpy": _encode_with_numpy,
            "torch": lambda x: torch.unique_consecutive(x, return_counts=True),
            "paddle": lambda x: paddle.unique_consecutive(x, return_counts=True),
            "cub": functools.partial(cub.encode_runs, size=size),
        },
    )


def build_run_length_encode(rng, n, row_length=1001):
    return Workload(
        (_generate_runs(rng, n // row_length * row_length, 4).reshape(-1, row_length),),
        lambda x, **keywords: jaxops.run_length_encode(x, **keywords)[:2],
        {"jnp": jax.vmap(functools.partial(_encode_with_jnp, size=row_length))},
    )


def build_run_length_decode(rng, n, length=4):
    values, counts = _encode_with_numpy(_generate_runs(rng, n, length))
    return Workload(
        (values, counts.astype(np.int32)),
        functools.partial(jaxops.run_length_decode, size=n),
        {
            "jnp": functools.partial(jnp.repeat, total_repeat_length=n),
            "numpy": np.repeat,
            "torch": lambda values, counts: torch.repeat_interleave(values, counts, output_size=n),
        },
    )


N = 10_000_019
HEADLINE_CASES = [Case(build_unique_consecutive, N)]
CPU_CASES = [
    *(Case(build_unique_consecutive, n) for n in (1000, 100_003)),
    *(Case(build_unique_consecutive, N, length=length) for length in (1, 1000)),
    *(Case(build_run_length_encode, n) for n in (1001, N)),
    Case(build_run_length_encode, 1_000_003, row_length=10),
    *(Case(build_run_length_decode, N, length=length) for length in (4, 1000)),
]
GPU_HEADLINE_CASES = [Case(build_unique_consecutive, 2**26, length=16)]
GPU_CASES = [
    *(Case(build_unique_consecutive, 2**26, length=length) for length in (1, 3, 1000)),
    Case(build_run_length_decode, 2**24),
    Case(build_unique_consecutive, 2**16),
    Case(build_run_length_encode, 2**24),
]
_KERNEL = MosaicKernel()
TUNING_CASES = [
    *(
        Case(build_unique_consecutive, 2**26, length=length).vary_config(
            _KERNEL,
            warps_per_block=(4, 16),
            blocks_per_sm=(8, 16),
            key_loads_per_lane=(8, 32),
            value_loads_per_lane=(2, 8),
            cached_values_per_tile=(0, 128),
        )
        for length in (3, 16)
    ),
    *(
        Case(build_unique_consecutive, 2**power, length=16).vary_config(
            _KERNEL, min_cached_bytes=(0, 2**40)
        )
        for power in (20, 22, 24)
    ),
    *(
        Case(build_run_length_encode, 2**24, row_length=2**power).vary_config(
            _KERNEL, min_single_pass_rows_per_sm=(0, 2**20)
        )
        for power in (12, 13, 14, 15)
    ),
    # XLA is also timed, which gives the crossovers.
    *(
        Case(build_run_length_encode, n, row_length=length).vary_config(
            _KERNEL, warps_per_block=[4]
        )
        for n, length in ((2**13, 8), (2**16, 8), (2**22, 8), (2**22, 16), (2**22, 32), (2**22, 64))
    ),
]
SANITIZER_CASES = [
    Case(build_run_length_decode, 70_001),
    Case(build_unique_consecutive, 300_007),
    Case(build_run_length_encode, 30_011, row_length=131),
]
