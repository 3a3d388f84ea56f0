"""`top_k`, `kth_value` and `top_p_threshold`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from libraries import torch
from workload import Case, Workload

import jaxops

VOCABULARY_SIZE = 2**17


def generate_logits(rng, n, row_length, data):
    x = rng.standard_normal((n // row_length, row_length), np.float32)
    match data:
        case "peaked":
            return 5 * x
        case "ascending":
            return np.sort(x)
        case "constant":
            return np.ones_like(x)
    return x


def build_top_k(rng, n, k=50, row_length=VOCABULARY_SIZE, data="flat", dtype="float32"):
    x = generate_logits(rng, n, row_length, data)
    if dtype == "float32":
        baselines = {"jnp": lambda x: jax.lax.top_k(x, k)[0], "torch": lambda x: x.topk(k).values}
        return Workload((x,), lambda x: jaxops.top_k(x, k), baselines, decode=lambda y: y[0])
    # PyTorch cannot take NumPy's bfloat16, so every library gets the bits.
    baselines = {
        "jnp": lambda x: jax.lax.top_k(x.view(jnp.bfloat16), k)[0].view(np.int16),
        "torch": lambda x: x.view(torch.bfloat16).topk(k).values.view(torch.int16),
    }
    return Workload(
        (x.astype(jnp.bfloat16).view(np.int16),),
        lambda x: jaxops.top_k(x.view(jnp.bfloat16), k),
        baselines,
        decode=lambda outputs: outputs[0].view(np.int16),
    )


def build_kth_value(rng, n, data="flat"):
    k = VOCABULARY_SIZE - 50
    baselines = {"jnp": lambda x: jnp.sort(x)[:, k - 1], "torch": lambda x: x.kthvalue(k).values}
    x = generate_logits(rng, n, VOCABULARY_SIZE, data)
    return Workload((x,), functools.partial(jaxops.kth_value, k=k), baselines)


def build_top_p(rng, n, data="flat"):
    def sort_and_sum(x):
        descending = -jnp.sort(-x)
        is_before = jnp.cumsum(jax.nn.softmax(descending), -1) < 0.9
        return jnp.take_along_axis(descending, is_before.sum(-1, keepdims=True), -1)[:, 0]

    x = generate_logits(rng, n, VOCABULARY_SIZE, data)
    # The baseline's float32 sums stop at a nearby element.
    return Workload(
        (x,), functools.partial(jaxops.top_p_threshold, p=0.9), {"jnp": sort_and_sum}, 1e-3
    )


N = 32 * VOCABULARY_SIZE
HEADLINE_CASES = [Case(build_top_k, N), Case(build_top_p, N, data="peaked")]
CPU_CASES = [
    Case(build_top_k, N, dtype="bfloat16"),
    *(Case(build_top_k, N, k=k) for k in (1024, VOCABULARY_SIZE // 2)),
    *(Case(build_top_k, N, k=k, row_length=256) for k in (8, 128)),
    *(Case(build_top_k, N, data=data) for data in ("ascending", "constant")),
    *(
        Case(build, N, data=data)
        for build in (build_kth_value, build_top_p)
        for data in ("flat", "ascending", "constant")
    ),
]
GPU_CASES = [
    *(Case(build, N) for build in (build_top_k, build_kth_value, build_top_p)),
    Case(build_top_k, N, k=8, row_length=256),
]
