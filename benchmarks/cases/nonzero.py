"""`nonzero` and `masked_select`."""

import functools

import cub
import jax.numpy as jnp
import numpy as np
from libraries import cupy, torch
from workload import Case, Workload

import jaxops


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


HEADLINE_CASES = [Case(build_nonzero, 10**7)]
CPU_CASES = [Case(build_nonzero, 10**7, density=0.01), Case(build_masked_select, 10**7)]
GPU_HEADLINE_CASES = [Case(build_nonzero, 2**26, density=0.3)]
GPU_CASES = [Case(build_nonzero, 2**26, density=0.01), Case(build_masked_select, 2**26)]
SANITIZER_CASES = [Case(build_nonzero, 70_001), Case(build_masked_select, 70_001)]
