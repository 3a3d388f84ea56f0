"""All five op families in one jitted pipeline, on a photograph that ships with scikit-learn."""

import logging
import pathlib
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import jaxops

TONE_COUNT = 4


@jax.jit
def posterise_photo(photo):
    """Splits the pixels into equally common tones, and measures how well those compress."""
    grey = (photo.astype(jnp.int32) @ jnp.array([77, 150, 29])) >> 8
    brightness = jaxops.histogram(grey, bins=256, min=0, max=256)
    thresholds = jnp.searchsorted(
        brightness.cumsum(), jnp.arange(1, TONE_COUNT) * grey.size // TONE_COUNT
    )
    tones = jaxops.greater_than(grey[..., None], thresholds).sum(-1)
    pixel_counts = jaxops.number_count(tones, TONE_COUNT)
    colours = (
        jnp.einsum("hwt,hwc->tc", jaxops.one_hot(tones, TONE_COUNT), photo / 255)
        / pixel_counts[:, None]
    )
    _, lengths = jaxops.unique_consecutive(tones, return_counts=True, size=tones.size)
    return brightness, tones, pixel_counts, colours, lengths


def main(output_directory="out"):
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("jaxops").setLevel(logging.DEBUG)  # logs which implementation runs
    photo = load_sample_image("china.jpg")
    brightness, tones, pixel_counts, colours, lengths = jax.device_get(posterise_photo(photo))
    run_count = np.count_nonzero(lengths)
    np.testing.assert_array_equal(pixel_counts, np.bincount(tones.ravel()))
    assert run_count == np.count_nonzero(np.diff(tones.ravel())) + 1
    print(f"pixels per tone: {pixel_counts.tolist()}")
    print(f"{tones.size} pixels make {run_count} runs; the longest has {lengths.max()}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
    left.imshow(photo)
    middle.stairs(brightness, fill=True)
    right.imshow(colours[tones].clip(0, 1))
    left.set(title="Photograph", xticks=[], yticks=[])
    middle.set(title="Brightness", ylabel="pixels")
    right.set(title=f"{TONE_COUNT} tones, {run_count:,} runs", xticks=[], yticks=[])
    pathlib.Path(output_directory).mkdir(parents=True, exist_ok=True)
    figure.savefig(f"{output_directory}/demo.png")
    print(f"saved {output_directory}/demo.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
