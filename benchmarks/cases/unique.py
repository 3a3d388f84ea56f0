"""`unique` and `unique_all`."""

import functools

import jax.numpy as jnp
import numpy as np
from inputs import generate_ids
from libraries import cupy, torch
from workload import Case, Workload

import jaxops


def build_unique(rng, n, upper_range=None, data="skewed"):
    """Returns the inverse and the counts. Without `upper_range`, ids span all of int32."""
    x = generate_ids(rng, n, upper_range or n, data)
    if upper_range is None:
        x = (x.astype(np.uint32) * np.uint32(2654435761)).view(np.int32)  # a bijection
    size = np.unique(x).size
    flags = dict(return_inverse=True, return_counts=True)
    return Workload(
        (x,),
        functools.partial(jaxops.unique, **flags, size=size, upper_range=upper_range),
        {
            "jnp": functools.partial(jnp.unique, **flags, size=size),
            "numpy": functools.partial(np.unique, **flags),
            "torch": lambda x: torch.unique(x, **flags),
            "cupy": lambda x: cupy.unique(x, **flags),
        },
    )


def build_unique_all(rng, n, size=50_000):
    """The baseline returns only the values."""
    return Workload(
        (rng.permutation(np.arange(n, dtype=np.int32) % size),),
        functools.partial(jaxops.unique_all, size=size),
        {"jnp": functools.partial(jnp.unique, size=size)},
    )


def build_unique_rows(rng, n, row_length):
    x = rng.integers(0, 2, (n // row_length, row_length), np.int32)
    size = len(np.unique(x, axis=0))
    return Workload(
        (x,),
        functools.partial(jaxops.unique, axis=0, size=size),
        {"numpy": functools.partial(np.unique, axis=0), "torch": lambda x: torch.unique(x, dim=0)},
    )


HEADLINE_CASES = [Case(build_unique, 10**6, upper_range=50_000)]
CPU_CASES = [
    *(Case(build_unique, n) for n in (1000, 10**6)),
    Case(build_unique, 10**6, data="uniform"),
    *(Case(build_unique_rows, n, row_length=length) for n, length in ((2000, 2), (2000, 1000))),
]
GPU_CASES = [
    *(Case(build_unique, 2**power, upper_range=r) for power in (20, 24) for r in (None, 50_000)),
    Case(build_unique_all, 2**20),
]
SANITIZER_CASES = [
    Case(build_unique, 70_001, upper_range=999),
]
