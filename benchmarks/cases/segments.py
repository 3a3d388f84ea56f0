"""`segment_reduce`."""

import jax
import numpy as np
from inputs import generate_ids
from libraries import torch
from workload import Case, Workload

import jaxops


def build_segment_reduce(rng, n, segments=1000, features=1, reduction="sum"):
    """`n` is the number of ids. The baselines accumulate in float32, and jaxops in float64."""
    feature_shape = () if features == 1 else (features,)
    values = rng.random((n, *feature_shape), np.float32)
    ids = generate_ids(rng, n, segments)
    reduce_with_jax = {"sum": jax.ops.segment_sum, "max": jax.ops.segment_max}[reduction]

    def reduce_with_torch(values, ids):
        output = torch.zeros((segments, *feature_shape), device=values.device)
        if reduction == "sum":
            return output.index_add_(0, ids, values)
        return output.index_reduce_(0, ids, values, "amax")

    return Workload(
        (values, ids),
        lambda values, ids, **kwargs: jaxops.segment_reduce(
            values, ids, segments, reduction, **kwargs
        ),
        {
            "jnp": lambda values, ids: reduce_with_jax(values, ids, segments),
            "torch": reduce_with_torch,
        },
        tolerance=1e-3,
    )


CPU_CASES = [
    *(Case(build_segment_reduce, 10**7, reduction=name) for name in ("sum", "max")),
    *(Case(build_segment_reduce, 10**6, segments=k, features=64) for k in (100, 1000, 50_000)),
]
GPU_CASES = [
    *(Case(build_segment_reduce, 2**24, reduction=name) for name in ("sum", "max")),
    *(Case(build_segment_reduce, 2**18, segments=k, features=64) for k in (100, 50_000)),
]
SANITIZER_CASES = [Case(build_segment_reduce, 70_001, reduction="max")]
