"""`one_hot`, the comparisons and `Tally.add`."""

import jax
import jax.numpy as jnp
import numpy as np
from inputs import generate_ids, generate_values
from libraries import cupy, paddle, torch
from workload import Case, Workload

import jaxops

_NUMPY_NAMES = {
    "less_than": "less",
    "less_equal": "less_equal",
    "greater_than": "greater",
    "greater_equal": "greater_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}


def build_one_hot(rng, n, bins=64):
    x = generate_ids(rng, n, bins)
    return Workload(
        (x,),
        lambda x: jaxops.one_hot(x, bins),
        {
            "jnp": lambda x: jax.nn.one_hot(x, bins),
            "numpy": lambda x: np.eye(bins, dtype=np.float32).take(x, 0),
            "torch": lambda x: torch.zeros(n, bins, device=x.device).scatter_(1, x[:, None], 1),
            "paddle": lambda x: paddle.nn.functional.one_hot(x, bins),
        },
        baseline_arrays=dict.fromkeys(("numpy", "torch", "paddle"), (x.astype(np.int64),)),
    )


def build_comparison(rng, n, variant="less_than", dtype="float32"):
    numpy_name = _NUMPY_NAMES[variant]
    return Workload(
        tuple(generate_values(rng, n, dtype=dtype) for _ in range(2)),
        lambda x, y: getattr(jaxops, variant)(x, y),
        {
            "jnp": getattr(jnp, numpy_name),
            "numpy": getattr(np, numpy_name),
            "torch": lambda x, y: getattr(torch, "eq" if variant == "equal" else numpy_name)(x, y),
            "paddle": lambda x, y: getattr(paddle, variant)(x, y),
            "cupy": lambda x, y: getattr(cupy, numpy_name)(x, y),
        },
        tolerance=1e-5,
    )


def build_tally_add(rng, n):
    """The baseline is a two-word sum with a carry."""
    low, high, counts = (generate_ids(rng, n, 1000, dtype="uint32") for _ in range(3))
    words = np.asarray(jaxops.Tally.from_state_dict({"low": low, "high": high}).words)

    return Workload(
        (words, low, high, counts),
        lambda words, low, high, counts: [jaxops.Tally(words).add(counts).words],
        {"jnp": lambda words, low, high, counts: (low + counts, high + (low + counts < low))},
        decode=lambda words: (jaxops.Tally(*words).low, jaxops.Tally(*words).high),
    )


N = 10_000_019
HEADLINE_CASES = [Case(build_one_hot, 1_000_003), Case(build_comparison, N, variant="less_than")]
CPU_CASES = [
    Case(build_one_hot, 1000),
    *(Case(build_one_hot, n, bins=bins) for n, bins in ((1_000_003, 3), (10_007, 5000))),
    *(Case(build_comparison, N, variant=name) for name in _NUMPY_NAMES if name != "less_than"),
    *(Case(build_comparison, n, variant="less_than") for n in (1000, 100_003, 10**7)),
    Case(build_comparison, N, variant="less_than", dtype="int32"),
    *(Case(build_tally_add, n) for n in (1000, 1_000_003)),
]
GPU_CASES = [
    Case(build_one_hot, 2**20),
    *(Case(build_comparison, 2**25, repeat_count=32, variant=x) for x in ("less_than", "equal")),
    Case(build_tally_add, 1000),
]
