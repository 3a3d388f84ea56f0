"""The tables behind histograms: constant ones, and lookup tables for uneven edges."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops._algorithms.binning import constants
from jaxops._algorithms.binning.bins import compute_bins
from jaxops._algorithms.binning.min_max import Column
from jaxops._algorithms.binning.table import TableHeader
from jaxops._ops.histograms.arguments import validate_bins

BIN_COUNT = 40
LENGTH = 8200  # enough for a lookup table of traced edges, on the CPU too
_RNG = np.random.default_rng(0)
_GEOMETRIC = np.geomspace(1e-9, 1e9, 20)

# name: (edges, the lookup that constant float32 edges get as (step_count, is_logarithmic))
EDGES = {
    "quantiles": (np.quantile(_RNG.standard_normal(9999), np.linspace(0, 1, 41)), (1, False)),
    "geometric": (np.geomspace(1e-3, 1e9, 41), (1, True)),
    "signed_geometric": (np.r_[-_GEOMETRIC[::-1], 0, _GEOMETRIC], (1, True)),
    "infinite_ends": (np.r_[-np.inf, np.arange(39) ** 1.5, np.inf], (1, False)),
    "repeated": (np.repeat(np.arange(14) ** 2, 3)[:41] - 50.0, (2, False)),
    "subnormal": (np.arange(41) ** 2 * 1e-44, (2, True)),
    "clustered": (np.r_[1 + np.arange(39) * 1e-6, 1e3, 1e6], None),
}


def make_values(edges, dtype):
    """Returns values at and beside each edge, between edges, and special values."""
    between = np.interp(
        _RNG.uniform(0, BIN_COUNT, 999),
        np.arange(edges.size),
        np.nan_to_num(edges, posinf=1e3, neginf=-1e3),
    )
    if np.dtype(dtype).kind == "i":
        limits = np.iinfo(dtype)
        near = np.add.outer(np.clip(np.r_[edges, between], -1e9, 1e9).astype(dtype), [-1, 0, 1])
        return np.resize(np.r_[limits.min, limits.max, near.ravel()].astype(dtype), LENGTH)
    at, inf = edges.astype(dtype), dtype(np.inf)
    special = [np.nan, -np.nan, inf, -inf, 0.0, -0.0, 1e-45, -1e-45]
    return np.resize(
        np.r_[special, at, np.nextafter(at, inf), np.nextafter(at, -inf), between].astype(dtype),
        LENGTH,
    )


@support.parameterize_backends
class LookupTest(support.TestCase):
    @parameterized.parameters(np.float32, np.int32, np.float64)
    def test_traced_edges_match_the_oracle(self, dtype):
        count = jax.jit(lambda x, e: jaxops.histogram(x, e, **self.implementation_kwargs))
        for edges, _ in EDGES.values():
            edges = edges.astype(np.float64 if dtype == np.float64 else np.float32)
            # An even number of edges has no padding between the thresholds and the cells.
            x, edges = make_values(edges, dtype), edges[1:]
            with support.enable_x64_for(dtype):
                self.assert_arrays_equal(count(x, edges), oracles.compute_histogram(x, edges))

    def test_constant_edges_match_the_oracle(self):
        for edges, _ in EDGES.values():
            edges = edges.astype(np.float32)
            x = make_values(edges, np.float32)
            actual = jaxops.histogram(x, edges, **self.implementation_kwargs)
            self.assert_arrays_equal(actual, oracles.compute_histogram(x, edges))


class ManyColumnsTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.parameters(np.float32, np.int32)
    def test_columns_that_share_a_program_keep_their_own_bins(self, dtype):
        x = (self.rng.standard_normal((500, 7)) * np.arange(9, 72, 9)).astype(dtype)
        where, bins = self.rng.random(500) < 0.9, [2, 3, 2, 3, 2, 2, 2]

        def compute(x, high):
            ranges = [None, None, None, (-9, 30), (0, high), (0, 2 * high), None]
            counts, edges = jaxops.histogramdd(x, bins, ranges, where=where)
            return counts, edges[2]

        bounds = [(), (), (), (-9, 30), (0, 20), (0, 40), ()]
        columns = [oracles.bin_values(x[:, i], bins[i], *bounds[i], where=where) for i in range(7)]
        expected_edges = jaxops.histogram_bin_edges(x[:, 2], 2, where=where)
        expected = oracles.count_joint_bins(columns, bins, where=where), expected_edges
        self.assert_eager_and_jit_equal(compute, x, 20, expected=expected)


class ConstantTableTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.named_parameters((name, *case) for name, case in EDGES.items())
    def test_constant_edges_get_the_fewest_steps(self, edges, expected):
        description = validate_bins("test", edges.astype(np.float32), None, None)
        spec, _ = constants.precompute_bins(*description, np.dtype(np.float32))
        self.assertEqual(spec.lookup and spec.lookup[1:], expected)
        self.assertEqual(spec.has_fast_path, expected is not None)

    @support.parameterize_dtypes([np.dtype(t) for t in ("f4", "f8", "i2", "u4", "i8")])
    def test_numpy_and_xla_compute_the_same_thresholds_and_edges(self, dtype):
        compute = jax.jit(
            lambda spec, arrays: compute_bins(spec, arrays, Column(jnp.zeros((0, 1), dtype))),
            static_argnums=0,
        )
        bounds = [(0, 255), (-1.5, 7.25), (3, 3), (-(2**62) - 1, 2**70 + 1), (1e-320, 3e-40)]
        for low, high in [*bounds, (-1.7e308, 1.7e308), *np.sort(_RNG.normal(0, 99, (9, 2)))]:
            spec, arrays = validate_bins("test", 7, low, high)
            actual = constants.precompute_bins(spec, arrays, dtype, with_edges=True)[1].constants
            with jax.enable_x64(True):
                expected = compute(spec, arrays)
                self.assert_arrays_equal(actual.edges, expected.edges)
                header_size = len(TableHeader._fields)
                self.assert_arrays_equal(actual.table[:-header_size], expected.table[:-header_size])

    @parameterized.parameters(np.float32, jnp.bfloat16, np.int32)
    def test_constant_bins_need_no_64_bit_type_or_conditional_on_a_tpu(self, dtype):
        def compute_histograms(x):
            return (
                jaxops.histogram(x, 30, -2, 2.5),
                jaxops.histogram(x, EDGES["geometric"][0].tolist(), density=True),
                jaxops.histogramdd(x, 3, [0, 1, 0, 1])[0],
            )

        traced = jax.jit(compute_histograms).trace(jax.ShapeDtypeStruct((LENGTH, 2), dtype))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        self.assertNotRegex(text, r"[x<]f64>|x(ui|i)64>(?!\})|stablehlo\.(case|if|while)")


if __name__ == "__main__":
    absltest.main()
