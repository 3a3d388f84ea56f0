"""Compares jaxops with PyTorch and Paddle on random input. Needs Paddle: see BUILD_NOTES.md.

Where a baseline differs, the exact oracle decides. The run fails if jaxops is incorrect.
"""

import argparse
import collections
import pathlib
import sys

import jax
import numpy as np
import paddle
import torch

import jaxops

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))
import oracles

SIZES = (1, 37, 3001)  # few, since each costs a compilation


def draw_floats(rng, dtype, special=True):
    n, scale = rng.choice(SIZES), 10.0 ** int(rng.integers(-3, 6))
    x = rng.standard_normal(n) * scale
    x = (np.round(x / scale * 10) / 10 * scale if rng.random() < 0.5 else x).astype(dtype)
    if special and rng.random() < 0.2:
        x[rng.integers(0, n, 3)] = rng.choice([np.nan, np.inf, -0.0, 1e-40], 3)
    return x, scale


def draw_histogram_case(rng):
    dtype, bins = (
        rng.choice(["float32", "float64", "int32", "int64"]),
        int(rng.choice([1, 10, 77])),
    )
    if dtype.startswith("int"):
        base = int(rng.choice([0, 10**9]))
        x, value_range = (
            base + rng.integers(-50, 50, rng.choice(SIZES), dtype),
            (base - 20, base + 31),
        )
    else:
        x, scale = draw_floats(rng, dtype)
        value_range = (-scale, 2 * scale)
    value_range = (0, 0) if rng.random() < 0.4 else value_range
    baselines = {"paddle": lambda x: paddle.histogram(x, bins, *value_range)}
    if x.dtype.kind == "f":
        baselines["torch"] = lambda x: torch.histc(x, bins, *value_range)
    variant = f"{dtype.rstrip('2346')}, {'automatic' if value_range == (0, 0) else 'given'} range"
    variant += " past 2**24" * (value_range[1] > 2**24)
    return (
        variant,
        [x],
        jaxops.histogram(x, bins, *value_range),
        oracles.compute_histogram(x, bins, *value_range),
        baselines,
    )


def draw_histogramdd_case(rng):
    x = np.round(rng.standard_normal((rng.choice(SIZES), 2)), rng.choice([1, 9]))
    flat, bins = [-1.0, 1.0, -2.0, 0.5], [4, 5]
    bin_indices = [oracles.bin_values(x[:, i], bins[i], *flat[2 * i : 2 * i + 2]) for i in range(2)]
    baselines = {
        "torch": lambda x: torch.histogramdd(x, bins, range=flat)[0],
        "paddle": lambda x: paddle.histogramdd(x, bins, flat)[0],
    }
    return (
        "",
        [x],
        jaxops.histogramdd(x, bins, flat)[0],
        oracles.count_joint_bins(bin_indices, bins),
        baselines,
    )


def draw_bincount_case(rng):
    x = rng.integers(0, 12, rng.choice(SIZES))
    weights = rng.integers(-9, 9, x.size).astype(np.float64)
    baselines = {m.__name__: lambda x, w, m=m: m.bincount(x, w, 12) for m in (torch, paddle)}
    return (
        "",
        [x, weights],
        jaxops.bincount(x, weights, 12),
        oracles.count_ids(x, 12, weights=weights),
        baselines,
    )


def draw_unique_consecutive_case(rng):
    pool = np.array([0.0, -0.0, 1.0, 1e-40, np.nan][: rng.choice([3, 5])], np.float32)
    axis = None if rng.random() < 0.5 else 0
    x = rng.choice(pool, (37,) if axis is None else (37, 2))
    starts, counts, inverse = oracles.find_runs(x)
    baselines = {
        m.__name__: lambda x, m=m: m.unique_consecutive(x, True, True, axis)
        for m in (torch, paddle)
    }
    variant = f"axis={axis}{', NaN and subnormals' * (pool.size > 3)}"
    return (
        variant,
        [x],
        jaxops.unique_consecutive(x, True, True, axis),
        (x[starts], inverse, counts),
        baselines,
    )


def draw_group_by_case(rng):
    x = rng.integers(0, 9, rng.choice(SIZES))
    baselines = {m.__name__: lambda x, m=m: m.argsort(x, stable=True) for m in (torch, paddle)}
    return "", [x], jaxops.group_by(x, 9).order, oracles.group_ids(x, 9)[0], baselines


def draw_one_hot_case(rng):
    x = rng.integers(0, 9, (rng.choice(SIZES), rng.choice([1, 2])))
    baselines = {m.__name__: lambda x, m=m: m.nn.functional.one_hot(x, 9) for m in (torch, paddle)}
    return "", [x], jaxops.one_hot(x, 9, axis=-1), np.eye(9)[x], baselines


def draw_compare_case(rng):
    names = {
        "less_than": "lt",
        "less_equal": "le",
        "greater_than": "gt",
        "greater_equal": "ge",
        "equal": "eq",
        "not_equal": "ne",
    }
    name = rng.choice(list(names))
    x = draw_floats(rng, rng.choice(["float32", "float64"]))[0]
    y = np.roll(x, 1)
    baselines = {"torch": getattr(torch, names[name]), "paddle": getattr(paddle, name)}
    return name, [x, y], getattr(jaxops, name)(x, y), getattr(x, f"__{names[name]}__")(y), baselines


def are_equal(actual, expected):
    if isinstance(expected, tuple):
        return all(map(are_equal, actual, expected))
    return np.array_equal(np.asarray(actual), expected, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3000, help="per op")
    draw_count, rng = parser.parse_args().draws, np.random.default_rng(0)
    jax.config.update("jax_enable_x64", True)
    outcomes = collections.defaultdict(collections.Counter)
    for op in (
        draw_histogram_case,
        draw_histogramdd_case,
        draw_bincount_case,
        draw_unique_consecutive_case,
        draw_group_by_case,
        draw_one_hot_case,
        draw_compare_case,
    ):
        op_name = op.__name__.removeprefix("draw_").removesuffix("_case")
        for _ in range(draw_count):
            variant, arrays, jaxops_result, expected, baselines = op(rng)
            outcomes[op_name, variant, "jaxops"][
                "correct" if are_equal(jaxops_result, expected) else "incorrect"
            ] += 1
            for baseline, call in baselines.items():
                try:
                    actual = call(
                        *map(torch.tensor if baseline == "torch" else paddle.to_tensor, arrays)
                    )
                    outcome = "correct" if are_equal(actual, expected) else "incorrect"
                except (RuntimeError, ValueError, TypeError):
                    outcome = "raised"
                outcomes[op_name, variant, baseline][outcome] += 1
    for key, counts in sorted(outcomes.items()):
        print(*key, dict(counts), sep=" | ")
    return int(
        any(
            counts["incorrect"]
            for (*_, implementation), counts in outcomes.items()
            if implementation == "jaxops"
        )
    )


if __name__ == "__main__":
    sys.exit(main())
