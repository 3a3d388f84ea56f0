"""The input distributions of the benchmarks."""

import numpy as np

VALUE_RANGE = (-4, 4)


def generate_ids(rng, n, bins, data="uniform", dtype="int32"):
    """Returns ids in `[0, bins)`. `data` is uniform, sorted, skewed or constant."""
    if data == "constant":
        return np.full(n, bins // 2, dtype)
    if data == "skewed":  # Zipf's law with exponent 1
        ids = np.exp(rng.random(n, np.float32) * np.log(bins + 1)) - 1
        return ids.clip(0, bins - 1).astype(dtype)
    ids = rng.integers(0, bins, n, dtype)
    return np.sort(ids) if data == "sorted" else ids


def generate_values(rng, n, bins=256, data="uniform", dtype="float32"):
    """Returns values in `VALUE_RANGE`, or in `[0, 250]` if `dtype` is an integer type."""
    if np.dtype(dtype).kind in "iu":
        return generate_ids(rng, n, 251, data, dtype)
    position = rng.random(n, np.float32)
    if data != "uniform":
        position = (generate_ids(rng, n, bins, data) + position * (data != "constant")) / bins
    low, high = VALUE_RANGE
    return (low + position * (high - low)).astype(dtype)
