"""`segment_reduce`."""

import jax
import jax.numpy as jnp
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


def build_segment_logsumexp(rng, n, segments=1000):
    def reduce_with_jax(values, ids):
        maxima = jax.ops.segment_max(values, ids, segments)
        return jnp.log(jax.ops.segment_sum(jnp.exp(values - maxima[ids]), ids, segments)) + maxima

    return Workload(
        (rng.standard_normal(n, np.float32), generate_ids(rng, n, segments)),
        lambda values, ids: jaxops.segment_reduce(values, ids, segments, "logsumexp"),
        {"jnp": reduce_with_jax},
        tolerance=1e-4,
    )


def build_segment_argmax(rng, n, segments=1000):
    def reduce_with_jax(values, ids):
        is_maximum = values == jax.ops.segment_max(values, ids, segments)[ids]
        return jax.ops.segment_min(jnp.where(is_maximum, jnp.arange(n), n), ids, segments)

    return Workload(
        (rng.standard_normal(n, np.float32), generate_ids(rng, n, segments)),
        lambda values, ids: jaxops.segment_reduce(values, ids, segments, "argmax"),
        {"jnp": reduce_with_jax},
    )


CPU_CASES = [
    *(Case(build, 10**6) for build in (build_segment_logsumexp, build_segment_argmax)),
    Case(build_segment_reduce, 10**6, features=16),
    *(Case(build_segment_reduce, 10**7, reduction=name) for name in ("sum", "max")),
    *(Case(build_segment_reduce, 10**6, segments=k, features=64) for k in (100, 1000, 50_000)),
]
GPU_CASES = [
    *(Case(build_segment_reduce, 2**24, reduction=name) for name in ("sum", "max")),
    *(Case(build_segment_reduce, 2**18, segments=k, features=64) for k in (100, 50_000)),
]
SANITIZER_CASES = [
    Case(build_segment_reduce, 70_001, reduction="max"),
    Case(build_segment_reduce, 7001, segments=99, features=20),
]
