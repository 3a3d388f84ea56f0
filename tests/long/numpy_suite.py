"""Runs the histogram and quantile tests that ship with NumPy, in place, against jaxops.

It fails if a test fails that is not a known difference.
"""

import sys

import hypothesis
import jax
import numpy as np
import pytest
from numpy.lib.tests import test_function_base, test_histograms

import jaxops

# docs/porting.md explains each.
KNOWN_DIFFERENCES = {
    "bins cannot be estimated from the data": """TestHistogramOptimBinNums
        TestHistogram.test_subclass_dropped TestHistogram.test_some_nan_values
        TestHistogram.test_histogram_bin_edges TestHistogram.test_gh_28400""",
    "the dtype is rejected": """TestHistogram.test_bool_conversion TestHistogram.test_datetime
        TestHistogram.test_exotic_weights TestHistogramdd.test_masked_mask_ignored
        TestQuantile.test_correct_quantile_value TestQuantile.test_fraction
        TestQuantile.test_weibull_fraction TestQuantile.test_quantile_gh_29003_Fraction
        TestQuantile.test_longdouble_q_precision TestQuantile.test_nan_err""",
    "the dtype of `q` does not change that of the result": "TestQuantile.test_q_strong_promotion",
    "weights whose sum overflows are valid": "TestQuantile.test_inf_zeroes_err",
    "the error has another message or another type, or a scalar weight broadcasts": """
        TestHistogram.test_arr_weights_mismatch TestHistogram.test_invalid_range
        TestHistogram.test_bin_array_dims TestHistogramdd.test_bins_errors
        TestHistogramdd.test_arr_weights_mismatch
        TestQuantile.test_quantile_weights_raises_negative_weights
        TestQuantile.test_quantile_weights_raises_unsupported_methods""",
    "integers are binned exactly, not by rounded edges": "TestHistogram.test_bin_edge_cases",
    "an automatic range excludes infinities": "TestHistogram.test_object_array_of_0d",
    "edges may coincide": "TestHistogram.test_small_value_range",
    "NumPy scalars as bounds are rounded as Python's are": "TestHistogram.test_precision",
}


def _to_optional_array(x):
    return x if x is None else np.asarray(x)


def histogram_bin_edges(a, bins=10, range=None, weights=None):
    return np.asarray(
        jaxops.histogram_bin_edges(_to_optional_array(a), bins, *(() if range is None else range))
    )


def histogram(a, bins=10, range=None, density=None, weights=None):
    low, high = (0, 0) if range is None else range
    counts = jaxops.histogram(
        _to_optional_array(a), bins, low, high, _to_optional_array(weights), bool(density)
    )
    return np.asarray(counts), histogram_bin_edges(a, bins, range)


def histogramdd(sample, bins=10, range=None, density=None, weights=None):
    points = sample if isinstance(sample, np.ndarray) else np.atleast_2d(sample).T
    points = points[:, None] if points.ndim == 1 else points
    counts, edges = jaxops.histogramdd(
        points, bins, range, bool(density), _to_optional_array(weights)
    )
    return np.asarray(counts), list(map(np.asarray, edges))


def quantile(a, q, axis=None, method="linear", keepdims=False, *, weights=None):
    a, q, weights = np.asarray(a), np.asarray(q), _to_optional_array(weights)
    if weights is not None and weights.shape != a.shape and axis is not None:
        # NumPy's weights may have only the reduced axes, in the order of `axis`.
        axes = np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)
        other_axes = [i for i in range(a.ndim) if i not in axes]
        weights = np.expand_dims(weights.transpose(np.argsort(axes)), other_axes)
    result = jaxops.quantile(a, q.ravel(), axis, keepdims, method=method, weights=weights)
    return np.array(result).reshape(q.shape + result.shape[1:])[()]


class Plugin:
    @pytest.fixture(autouse=True)
    def patch_numpy(self, monkeypatch):
        for function in (histogram, histogram_bin_edges, histogramdd):
            for module in (np, test_histograms):
                monkeypatch.setattr(module, function.__name__, function)
        monkeypatch.setattr(np, "quantile", quantile)

    def pytest_configure(self):
        # Each new shape compiles, which exceeds the deadline of an example.
        test = test_function_base.TestQuantile.test_quantile_monotonic_hypo
        test._hypothesis_internal_use_settings = hypothesis.settings(deadline=None)

    def pytest_collection_modifyitems(self, items):
        for item in items:
            for reason, names in KNOWN_DIFFERENCES.items():
                if {item.cls.__name__, f"{item.cls.__name__}.{item.originalname}"} & set(
                    names.split()
                ):
                    item.add_marker(pytest.mark.xfail(reason=reason))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    options = ["-q", "-rf", "--tb=line", "-p", "no:cacheprovider", *sys.argv[1:]]
    suites = [test_histograms.__file__, f"{test_function_base.__file__}::TestQuantile"]
    sys.exit(pytest.main([*suites, *options], plugins=[Plugin()]))
