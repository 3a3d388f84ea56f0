"""`group_by`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from inputs import generate_ids
from libraries import cupy, paddle, torch
from workload import Case, Workload

import jaxops
from pallas_kernels.counting_sort import MosaicKernel


def build_group_by(rng, n, bins=64, data="uniform"):
    """The baselines only sort. `group_by` also returns the inverse, sizes and ranks."""
    return Workload(
        (generate_ids(rng, n, bins, data),),
        functools.partial(jaxops.group_by, num_groups=bins),
        {
            "jnp": jnp.argsort,
            "numpy": lambda x: np.argsort(x.astype(np.min_scalar_type(bins - 1)), kind="stable"),
            "torch": lambda x: torch.argsort(x, stable=True),
            "paddle": lambda x: paddle.argsort(x, stable=True),
            "cupy": lambda x: cupy.argsort(x),
        },
    )


def _group_with_jnp(ids, bins):
    order = jnp.argsort(ids)
    indices = jnp.arange(ids.size, dtype=order.dtype)
    inverse = jnp.zeros_like(order).at[order].set(indices, unique_indices=True)
    return order, inverse, jnp.bincount(ids, length=bins)


def build_group_by_routing(rng, n, bins=256):
    """The order, inverse and sizes that expert routing needs, against `argsort` and `bincount`."""
    return Workload(
        (generate_ids(rng, n, bins, "uniform"),),
        lambda x, **keywords: jaxops.group_by(x, bins, **keywords)[:3],
        {"jnp": functools.partial(_group_with_jnp, bins=bins)},
    )


def build_group_by_rows(rng, n, bins=64, row_length=4096):
    """`vmap` over rows, with a capacity that about half of the groups exceed."""

    def group_rows(ids, **keywords):
        capacity = row_length // bins
        return jax.vmap(lambda x: jaxops.group_by(x, bins, capacity=capacity, **keywords))(ids)

    ids = generate_ids(rng, n // row_length * row_length, bins, "uniform")
    return Workload((ids.reshape(-1, row_length),), group_rows, {})


def build_align_groups(rng, n, bins=256, block_size=128):
    def align_ids(ids, **kwargs):
        return jaxops.align_groups(jaxops.group_by(ids, bins, **kwargs), block_size, **kwargs)

    return Workload((generate_ids(rng, n, bins),), align_ids, {})


HEADLINE_CASES = [Case(build_group_by, 1_000_003)]
CPU_CASES = [
    *(Case(build_group_by, n) for n in (1000, 10_000_019)),
    *(Case(build_group_by, 2**20, bins=bins) for bins in (2, 64, 4096, 65_536)),
    *(Case(build_group_by, 1_000_003, data=data) for data in ("skewed", "constant")),
]
GPU_HEADLINE_CASES = [Case(build_group_by_routing, 2**power) for power in (15, 24)]
GPU_CASES = [
    *(Case(build_group_by_routing, 2**power) for power in (13, 20)),
    *(Case(build_group_by, 2**24, bins=bins) for bins in (256, 1024)),
    Case(build_group_by_rows, 2**22),
    Case(build_align_groups, 2**15),
]
_KERNEL = MosaicKernel()
TUNING_CASES = [
    *(
        Case(build_group_by_routing, n, bins=bins).vary_config(
            _KERNEL,
            max_warp_count=(8, 16),
            blocks_per_sm=[2],
            max_items_per_thread=(8, 32),
            loads_per_thread=(4, 16),
            min_staged_items_per_thread=(1, 64),
            uses_match_instruction=[True],
        )
        for n, bins in ((2**18, 256), (2**20, 256), (2**24, 8), (2**24, 256), (2**24, 1024))
    ),
    *(
        Case(build_group_by_routing, 2**power).vary_config(
            _KERNEL, max_single_pass_length=(0, 2**18), max_warp_count=(4, 8, 16)
        )
        for power in (13, 15, 16, 17)
    ),
    # XLA is also timed, which gives the crossovers.
    *(
        Case(build_group_by_routing, n, bins=bins).vary_config(_KERNEL, max_warp_count=[8])
        for n in (2**14, 2**22)
        for bins in (2048, 4096, 7000)
    ),
    *(
        Case(build_group_by_rows, n, bins=8, row_length=length).vary_config(
            _KERNEL, max_warp_count=[8]
        )
        for n, length in ((2**14, 16), (2**17, 16), (2**22, 16), (2**22, 64), (2**22, 256))
    ),
]
SANITIZER_CASES = [
    Case(build_align_groups, 9001, block_size=24),
    *(Case(build_group_by, n, bins=256) for n in (3001, 600_011)),
    Case(build_group_by_rows, 30_011, bins=8, row_length=131),
]
