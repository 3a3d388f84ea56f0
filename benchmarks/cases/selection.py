"""`unique`, `nonzero` and `masked_select`."""

import functools

import cub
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


def build_nonzero(rng, n, density=0.3):
    mask = rng.random(n, np.float32) < density
    size = int(mask.sum())
    return Workload(
        (mask,),
        functools.partial(jaxops.nonzero, size=size),
        {
            "jnp": functools.partial(jnp.nonzero, size=size),
            "numpy": np.nonzero,
            "torch": lambda mask: torch.nonzero(mask),
            "cupy": lambda mask: cupy.nonzero(mask),
            "cub": functools.partial(cub.select_indices, size=size),
        },
    )


def build_masked_select(rng, n, density=0.3):
    x = rng.random(n, np.float32)
    size = int((x < density).sum())
    return Workload(
        (x, x < density),
        lambda x, mask, **kwargs: jaxops.masked_select(x, mask, size=size, **kwargs).values,
        {
            "jnp": lambda x, mask: jnp.extract(mask, x, size=size),
            "numpy": lambda x, mask: x[mask],
            "torch": lambda x, mask: torch.masked_select(x, mask),
            "cub": functools.partial(cub.select_values, size=size),
        },
    )


HEADLINE_CASES = [Case(build_unique, 10**6, upper_range=50_000), Case(build_nonzero, 10**7)]
CPU_CASES = [
    *(Case(build_unique, n) for n in (1000, 10**6)),
    Case(build_unique, 10**6, data="uniform"),
    *(Case(build_unique_rows, n, row_length=length) for n, length in ((2000, 2), (2000, 1000))),
    Case(build_nonzero, 10**7, density=0.01),
    Case(build_masked_select, 10**7),
]
GPU_HEADLINE_CASES = [Case(build_nonzero, 2**26, density=0.3)]
GPU_CASES = [
    *(Case(build_unique, 2**power, upper_range=r) for power in (20, 24) for r in (None, 50_000)),
    Case(build_nonzero, 2**26, density=0.01),
    Case(build_masked_select, 2**26),
    Case(build_unique_all, 2**20),
]
SANITIZER_CASES = [
    Case(build_unique, 70_001, upper_range=999),
    Case(build_nonzero, 70_001),
    Case(build_masked_select, 70_001),
]
