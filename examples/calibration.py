"""Calibration and per-class statistics of a classifier, against scikit-learn and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, stats
from sklearn.calibration import calibration_curve
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxops

BIN_COUNT, CLASS_COUNT = 10, 10


@jax.jit
def evaluate_classifier(probabilities, labels, images):
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == labels
    bins = jaxops.histogram_bin_index(confidence, BIN_COUNT, 0, 1)
    accuracy = jaxops.segment_reduce(is_correct, bins, BIN_COUNT, "mean")
    mean_confidence = jaxops.segment_reduce(confidence, bins, BIN_COUNT, "mean")
    weights = jaxops.number_count(bins, BIN_COUNT) / labels.size
    per_class = jaxops.StreamingHistogram.empty(BIN_COUNT, 0, 1, shape=CLASS_COUNT)
    return {
        "accuracy": accuracy,  # NaN in an empty bin
        "mean_confidence": mean_confidence,
        "calibration_error": jnp.nansum(weights * abs(accuracy - mean_confidence)),
        "class_images": jaxops.segment_reduce(images, labels, CLASS_COUNT, "mean"),
        "class_variance": jaxops.segment_reduce(confidence, labels, CLASS_COUNT, "var"),
        "hardest_images": jaxops.segment_reduce(confidence, labels, CLASS_COUNT, "argmin"),
        "class_probabilities": per_class.add(probabilities, axis=0),
        "errors": jaxops.masked_select(labels, ~is_correct),
    }


def main():
    digits = load_digits()
    model = LogisticRegression(max_iter=500).fit(digits.data[:600] / 16, digits.target[:600])
    probabilities = model.predict_proba(digits.data[600:] / 16).astype(np.float32)
    labels, images = digits.target[600:], digits.images[600:]
    result = jax.device_get(evaluate_classifier(probabilities, labels, images))

    confidence, is_correct = np.float64(probabilities.max(1)), probabilities.argmax(1) == labels
    has_samples = ~np.isnan(result["accuracy"])
    curve = result["accuracy"][has_samples], result["mean_confidence"][has_samples]
    expected_curve = calibration_curve(is_correct, confidence, n_bins=BIN_COUNT, strategy="uniform")
    np.testing.assert_allclose(curve, expected_curve, rtol=1e-6)
    gaps = stats.binned_statistic(confidence, is_correct - confidence, "sum", BIN_COUNT, (0, 1))
    expected_error = abs(gaps.statistic).sum() / labels.size
    np.testing.assert_allclose(result["calibration_error"], expected_error, rtol=1e-5)
    classes = np.arange(CLASS_COUNT)
    expected_images = [images[labels == label].mean(0) for label in classes]
    np.testing.assert_allclose(result["class_images"], expected_images, rtol=1e-6)
    expected_variance = ndimage.variance(confidence, labels, classes)
    np.testing.assert_allclose(result["class_variance"], expected_variance, rtol=1e-6)
    hardest = [np.where(labels == label, confidence, np.inf).argmin() for label in classes]
    np.testing.assert_array_equal(result["hardest_images"], hardest)
    expected_counts = [np.histogram(x, BIN_COUNT, (0, 1))[0] for x in probabilities.T]
    np.testing.assert_array_equal(result["class_probabilities"].counts, expected_counts)
    wrong_labels = result["errors"].values[: result["errors"].num_selected]
    np.testing.assert_array_equal(wrong_labels, labels[~is_correct])

    print(f"Calibration error {result['calibration_error']:.5f} (SciPy: {expected_error:.5f})")
    for accuracy, mean_confidence in zip(*curve, strict=True):
        print(f"confidence {mean_confidence:.3f}: accuracy {accuracy:.3f}")
    print("The least confident image of each class:", result["hardest_images"])
    print("Errors per class:", jaxops.number_count(wrong_labels, CLASS_COUNT))


if __name__ == "__main__":
    main()
