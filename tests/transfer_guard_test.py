"""Eager calls on device arrays make no implicit transfer of their Python parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops import StreamingHistogram, Tally

VALUES, IDS = np.float32([0.5, 2.5, 2.5, 1.5]), np.int32([0, 2, 2, 1])


def accumulate_tally(x, ids):
    total = Tally.zeros(4).add(ids) + 2**40
    total = total.merge(total.reset())
    total = Tally.from_state_dict(jax.device_get(total.to_state_dict()))
    return int(total[1].add(1)), total[1:].to_array(), total[[0, 1]].to_numpy(), repr(total)


def accumulate_histogram(x, *bins):
    histogram = StreamingHistogram.empty(*bins).add(x, where=True)
    histogram = histogram.merge(histogram.reset())
    histogram = StreamingHistogram.from_state_dict(jax.device_get(histogram.to_state_dict()))
    return histogram.to_numpy(), histogram.quantile([0.5, 1])


# Each takes float values and integer ids.
OPS = {
    "number_count": lambda x, i: jaxops.number_count(i, 3, weights=2, where=True),
    "bincount": lambda x, i: jaxops.bincount(i, 0.5),
    "joint_count": lambda x, i: jaxops.joint_count((i, i), (3, 3), where=True),
    "histogram": lambda x, i: jaxops.histogram(x, 3, 0, 3, density=True),
    "histogram_bin_edges": lambda x, i: jaxops.histogram_bin_edges(i, 2, 0, 3),
    "histogram_bin_index": lambda x, i: jaxops.histogram_bin_index(x, [0, 1, 3]),
    "histogramdd": lambda x, i: jaxops.histogramdd(x.reshape(2, 2), 2, [(0, 3), None]),
    "run_length_encode": lambda x, i: jaxops.run_length_encode(x),
    "run_length_decode": lambda x, i: (
        jaxops.run_length_decode(x, i),
        jaxops.run_length_decode(x, 2),
    ),
    "unique_consecutive": lambda x, i: jaxops.unique_consecutive(x, where=True),
    "unique": lambda x, i: jaxops.unique(x),
    "unique_all": lambda x, i: jaxops.unique_all(x),
    "nonzero": lambda x, i: (jaxops.nonzero(i), jaxops.nonzero(i, size=4, fill_value=9)),
    "masked_select": lambda x, i: jaxops.masked_select(x, True),
    "groups": lambda x, i: jaxops.align_groups(jaxops.group_by(i, 3, capacity=1), 2),
    "lookup": lambda x, i: (
        jaxops.searchsorted([1, 2], x),
        jaxops.searchsorted(jaxops.sort(x), 2),
        jaxops.isin(i, [2]),
        jaxops.index_of(i, 2, where=True),
    ),
    "tree": lambda x, i: (
        jaxops.tree.histogram([x, i], 2, 0, 3),
        jaxops.tree.quantile([x, i], 0.5),
    ),
    "one_hot": lambda x, i: jaxops.one_hot(i),
    "comparisons": lambda x, i: [
        jaxops.less_than(*pair) for pair in ((x, 1.0), (1.5, i), (x, 10**400), (x, x), (1, 2))
    ],
    "tally": accumulate_tally,
    "streaming_bounds": lambda x, i: accumulate_histogram(x, 3, 0, 3),
    "streaming_edges": lambda x, i: accumulate_histogram(x, [0, 1, 3]),
}


class TransferGuardTest(support.TestCase):
    uses_llvm_optimizer = False

    @parameterized.named_parameters(OPS.items())
    def test_the_guard_changes_no_result(self, op):
        x, ids = jnp.asarray(VALUES), jnp.asarray(IDS)
        with jax.transfer_guard("disallow"):
            actual = op(x, ids)
        np.testing.assert_equal(*jax.device_get((actual, op(x, ids))))

    @parameterized.parameters("histogram", "unique_all", "masked_select", "streaming_bounds")
    def test_numpy_data_is_still_refused(self, name):
        with jax.transfer_guard("disallow"):
            self.assertRaisesRegex(Exception, "Disallowed host-to-device", OPS[name], VALUES, IDS)


if __name__ == "__main__":
    absltest.main()
