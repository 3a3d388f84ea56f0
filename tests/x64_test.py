"""For every op: with concrete arguments, x64 changes no value."""

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st
from properties_test import EXAMPLE_COUNT, draw_examples

import jaxops

LENGTH = 12
MASK = np.arange(LENGTH) % 5 != 4
IDS = np.arange(LENGTH) % 3
WEIGHTS = 1 + np.arange(LENGTH) * 2.0**-40
Q = [0.0, 0.3, 0.7]
COMPARISONS = ["less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal"]


def get_edges(x):
    return np.sort(x)[[0, 5, 11]]


def summarise_stream(x):
    low, _, high = get_edges(x).tolist()
    histograms = [
        jaxops.StreamingHistogram.empty(*bins).add(x, MASK)
        for bins in ((get_edges(x),), (3, low, high + 1))
    ]
    return [(h.merge(h).to_numpy(), h.quantile(Q)) for h in histograms]


# Each takes data of any real dtype.
VALUE_OPS = {
    "histogram": lambda x: (
        jaxops.histogram(x, 4, where=MASK, density=True),
        jaxops.histogram(x, 3, x.min().item() - 1, x.max().item(), WEIGHTS),
    ),
    "histogram_bin_edges": lambda x: jaxops.histogram_bin_edges(x, 4),
    "histogram_bin_index": lambda x: jaxops.histogram_bin_index(x, get_edges(x).tolist()),
    "histogramdd": lambda x: jaxops.histogramdd(x[:, None], [get_edges(x)]),
    "quantile": lambda x: jaxops.quantile(x, Q, method="higher"),
    "segment_quantile": lambda x: jaxops.segment_quantile(x, IDS, 3, Q, method="hazen"),
    "top_k": lambda x: jaxops.top_k(x, 11, where=MASK),
    "kth_value": lambda x: jaxops.kth_value(x, 3, where=MASK),
    "top_p_threshold": lambda x: jaxops.top_p_threshold(x if x.dtype.kind == "f" else 1.0 * x, 0.7),
    "median": jaxops.median,
    "tree.histogram": lambda x: jaxops.tree.histogram([x, x[::-1], IDS], 4),
    "tree.quantile": lambda x: jaxops.tree.quantile([x, x[::-1], x[:2]], Q),
    "sort": jaxops.sort,
    "argsort": jaxops.argsort,
    "searchsorted": lambda x: jaxops.searchsorted(get_edges(x), x),
    "isin": lambda x: jaxops.isin(x, x[:2].tolist()),
    "index_of": lambda x: jaxops.index_of(x, x, where=MASK),
    "segment_reduce": lambda x: [
        jaxops.segment_reduce(x, IDS, 3, r) for r in ("mean", "max", "argmin")
    ],
    "run_length_encode": lambda x: jaxops.run_length_encode(x, where=MASK),
    "run_length_decode": lambda x: jaxops.run_length_decode(x, IDS, size=14, fill_value=x[0]),
    "unique_consecutive": lambda x: jaxops.unique_consecutive(x, True, True, size=9),
    "unique": lambda x: jaxops.unique(x, size=4, fill_value=x[0].item()),
    "unique_all": lambda x: jaxops.unique_all(x.reshape(-1, 2), axis=0),
    "nonzero": lambda x: jaxops.nonzero(x, size=9),
    "masked_select": lambda x: jaxops.masked_select(x, MASK),
    "StreamingHistogram": summarise_stream,
} | {
    name: lambda x, name=name: [getattr(jaxops, name)(x, y) for y in (x[::-1], x[5].item())]
    for name in COMPARISONS
}
# Each takes int64 ids.
ID_OPS = {
    "number_count": lambda ids: jaxops.number_count(ids, 4, weights=WEIGHTS),
    "bincount": lambda ids: jaxops.bincount(ids, IDS, length=4),
    "joint_count": lambda ids: jaxops.joint_count((ids, MASK), (4, 2)),
    "one_hot": lambda ids: jaxops.one_hot(ids, 4, allow_out_of_range=True),
    "group_by": lambda ids: jaxops.group_by(ids, 4, capacity=abs(ids[:4])),
    "align_groups": lambda ids: jaxops.align_groups(jaxops.group_by(ids, 4, capacity=IDS[:4]), 2),
    "Tally": lambda ids: (jaxops.Tally.zeros(LENGTH).add(abs(ids)) + 2**40).to_numpy(),
}


def draw_values(data, dtype):
    """Returns near neighbours, which 32 bits cannot tell apart if `dtype` has 64."""
    if dtype == np.int64:
        centres, step = st.just(0) | st.integers(-(2**61), 2**61), 1
    else:
        limit = 2.0 ** (np.finfo(dtype).nmant - 4)
        centres, step = st.just(0) | st.floats(-limit, limit), 0.1
    offsets = st.lists(st.integers(0, 5), min_size=LENGTH, max_size=LENGTH)
    return (data.draw(centres) + step * np.array(data.draw(offsets))).astype(dtype)


class X64Test(support.TestCase):
    is_sampled = True
    uses_llvm_optimizer = False

    def assert_x64_changes_no_value(self, op, x):
        with jax.enable_x64(True):
            wide_outputs = jax.device_get(jax.tree.leaves(op(x)))
        outputs = jax.device_get(jax.tree.leaves(op(x)))
        for output, wide in zip(outputs, wide_outputs, strict=True):
            if output.dtype == np.float32 and wide.dtype == np.float64:
                # A result of the default float dtype is rounded, and a density more than once.
                np.testing.assert_allclose(output, wide, rtol=2**-22, atol=2**-149)
            else:
                np.testing.assert_equal(output.tolist(), wide.tolist())

    def test_every_op_has_a_case(self):
        exported = support.PUBLIC_OBJECTS
        is_result_or_error = lambda x: isinstance(x, type) and issubclass(x, tuple | Exception)
        names = [name for name, x in exported.items() if not is_result_or_error(x)]
        self.assertCountEqual([*VALUE_OPS, *ID_OPS], names)

    @parameterized.named_parameters(
        (f"{name}_{dtype}", name, np.dtype(dtype))
        for name in VALUE_OPS
        for dtype in ("float32", "float64", "int64")
    )
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_values(self, name, dtype, data):
        self.assert_x64_changes_no_value(VALUE_OPS[name], draw_values(data, dtype))

    @parameterized.named_parameters((name, name) for name in ID_OPS)
    @draw_examples(EXAMPLE_COUNT // 4)
    def test_ids(self, name, data):
        # The high words make ids that would be in range if they were wrapped to 32 bits.
        ids = st.builds(lambda a, b: a + (b << 32), st.integers(-1, 4), st.sampled_from([0, 0, 1]))
        x = np.int64(data.draw(st.lists(ids, min_size=LENGTH, max_size=LENGTH)))
        self.assert_x64_changes_no_value(ID_OPS[name], x)


if __name__ == "__main__":
    absltest.main()
