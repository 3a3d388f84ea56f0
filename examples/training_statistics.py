"""Histograms of activations, gradients and weights, and clipping by percentile, in a train step."""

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


def clip_by_quantile(gradients):
    """Returns `gradients` with the model's largest 1% of magnitudes clipped, and the limit."""
    limit = jaxops.tree.quantile(jax.tree.map(abs, gradients), CLIP_QUANTILE)
    return jax.tree.map(lambda x: jnp.clip(x, -limit, limit), gradients), limit


def train_step(state, batch):
    params, histograms, per_unit = state
    gradients, hidden = jax.grad(compute_loss, has_aux=True)(params, *batch)
    sizes = jnp.concatenate([abs(x).ravel() for x in gradients])
    tracked_values = {"activations": hidden, "gradient sizes": sizes}
    histograms = {name: histograms[name].add(x) for name, x in tracked_values.items()}
    gradients, limit = clip_by_quantile(gradients)
    params = [p - 0.5 * g for p, g in zip(params, gradients, strict=True)]
    # A real loop would not return `tracked_values`.
    return (params, histograms, per_unit.add(hidden, axis=0)), (tracked_values, limit)


def print_model_statistics(params, per_unit, activations):
    for layer, (counts, edges) in enumerate(jaxops.tree.histogram(params, 8)):
        np.testing.assert_array_equal(counts, np.histogram(params[layer], 8)[0])
        print(f"layer {layer}: weights from {edges[0]:.2f} to {edges[-1]:.2f} in bins of {counts}")
    medians = per_unit.quantile(0.5)
    np.testing.assert_allclose(medians, np.median(activations, (0, 1)), atol=0.02)
    print(f"median activation per unit: from {medians.min():.2f} to {medians.max():.2f}")


def main(output_directory="out"):
    digits, rng = load_digits(), np.random.default_rng(0)
    batch_indices = rng.integers(0, len(digits.target), (300, 64))
    params = [0.1 * rng.standard_normal(shape, np.float32) for shape in ((64, 32), (32, 10))]
    histograms = {
        "activations": jaxops.StreamingHistogram.empty(100, min=-1, max=1),
        "gradient sizes": jaxops.StreamingHistogram.logarithmic(0.05),  # needs no range
    }
    per_unit = jaxops.StreamingHistogram.empty(100, min=-1, max=1, shape=32)
    train = jax.jit(lambda state, batches: jax.lax.scan(train_step, state, batches))
    (params, histograms, per_unit), (tracked_values, limits) = train(
        (params, histograms, per_unit),
        (digits.data[batch_indices] / 16, digits.target[batch_indices]),
    )

    sizes = np.float64(tracked_values["gradient sizes"])
    np.testing.assert_array_equal(limits, np.float32(np.quantile(sizes, CLIP_QUANTILE, 1)))
    print(f"clipping limit: {limits[0]:.4f} at first, {limits[-1]:.4f} at last")
    print_model_statistics(params, per_unit, tracked_values["activations"])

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
