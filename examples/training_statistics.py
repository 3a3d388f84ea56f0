"""Histograms of activations and gradients, and clipping by percentile, in a jitted train step."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import jaxops

QUANTILES = [0.05, 0.5, 0.95]
CLIP_QUANTILE = 0.99


def compute_loss(params, x, labels):
    hidden = jnp.tanh(x @ params[0])
    return -(jaxops.one_hot(labels, 10) * jax.nn.log_softmax(hidden @ params[1])).sum(
        1
    ).mean(), hidden


def clip_by_quantile(gradient):
    """Returns `gradient` with its largest 1% of magnitudes clipped, and the limit."""
    limit = jaxops.quantile(abs(gradient), CLIP_QUANTILE)  # in `shard_map`, add `axis_name=`
    return jnp.clip(gradient, -limit, limit), limit


def train_step(state, batch):
    params, histograms = state
    gradients, hidden = jax.grad(compute_loss, has_aux=True)(params, *batch)
    tracked_values = {"activations": hidden, "gradient sizes": abs(gradients[1])}
    histograms = {name: histograms[name].add(x) for name, x in tracked_values.items()}
    gradients, limits = zip(*map(clip_by_quantile, gradients), strict=True)
    params = [p - 0.5 * g for p, g in zip(params, gradients, strict=True)]
    # A real loop would not return `tracked_values`.
    return (params, histograms), (tracked_values, limits[1])


def main(output_directory="out"):
    digits, rng = load_digits(), np.random.default_rng(0)
    batch_indices = rng.integers(0, len(digits.target), (300, 64))
    params = [0.1 * rng.standard_normal(shape, np.float32) for shape in ((64, 32), (32, 10))]
    histograms = {
        "activations": jaxops.StreamingHistogram.empty(100, min=-1, max=1),
        "gradient sizes": jaxops.StreamingHistogram.logarithmic(0.05),  # needs no range
    }
    train = jax.jit(lambda state, batches: jax.lax.scan(train_step, state, batches))
    (_, histograms), (tracked_values, limits) = train(
        (params, histograms), (digits.data[batch_indices] / 16, digits.target[batch_indices])
    )

    sizes = np.float64(tracked_values["gradient sizes"])
    np.testing.assert_array_equal(limits, np.float32(np.quantile(sizes, CLIP_QUANTILE, (1, 2))))
    print(f"output layer's clipping limit: {limits[0]:.4f} at first, {limits[-1]:.4f} at last")

    figure, panels = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
    for panel, (name, histogram) in zip(panels, histograms.items(), strict=True):
        counts, edges = histogram.to_numpy()
        edges = edges.astype(np.float32)  # float32 values are compared with float32 edges
        quantiles = np.asarray(histogram.quantile(QUANTILES))
        np.testing.assert_array_equal(counts, np.histogram(tracked_values[name], edges)[0])
        expected = np.quantile(tracked_values[name], QUANTILES, method="inverted_cdf")
        np.testing.assert_array_equal(np.digitize(quantiles, edges), np.digitize(expected, edges))
        print(f"{name}: {counts.sum()} values, quantiles {QUANTILES} at {quantiles}")
        first, last = np.flatnonzero(counts)[[0, -1]]
        counts, edges = counts[first : last + 1], edges[first : last + 2]
        panel.stairs(counts, edges, fill=True)
        panel.vlines(quantiles, 0, counts.max(), color="black", linestyle=":")
        panel.set(title=name, xscale="log" if name == "gradient sizes" else "linear")
    pathlib.Path(output_directory).mkdir(parents=True, exist_ok=True)
    figure.savefig(f"{output_directory}/training_statistics.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
