"""Checkpoints of `Tally` and `StreamingHistogram`, by the methods in docs/totals.md.

jaxops 0.1.0 (commit 0b98be4) wrote the files in fixtures/format_1, once with x64 off and once with
it on, through `np.savez` and Orbax. Their histograms hold 2^33 + 1 copies of `VALUES`.
"""

import collections
import json
import pathlib
import re
import tempfile

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import support
from absl.testing import absltest, parameterized

import jaxops
from jaxops import StreamingHistogram, Tally

FIXTURES = support.ROOT / "tests" / "fixtures" / "format_1"
VALUES = np.float32([-5, 0.25, 0.5, 1.5, 2.5, 2.75, 99, np.nan])
EDGES = [0, 10**9, 3 * 10**9, 5 * 10**9 + 1]


def make_state():
    return {
        "tally": Tally.zeros(2).add(np.array([2**62 + 1, 3])),
        "bounds": StreamingHistogram.empty(3, 0.1, 3.1).add(VALUES),
        "edges": StreamingHistogram.empty(EDGES).add(VALUES),
    }


def make_template():
    """Returns totals with the structure of `make_state`, but other bins."""
    return {
        "tally": Tally.zeros(2),
        "bounds": StreamingHistogram.empty(3, 0, 1),
        "edges": StreamingHistogram.empty(np.float32([0, 1, 2, 3])),
    }


def save_with_orbax(path, state):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def restore_with_orbax(path, template=None):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, template)


def save_with_numpy(path, state):
    for name, total in state.items():
        np.savez(f"{path}.{name}.npz", **total.to_state_dict())


def restore_with_numpy(path, template):
    return {k: type(v).from_state_dict(np.load(f"{path}.{k}.npz")) for k, v in template.items()}


def save_as_json(path, state):
    state_dicts = {name: total.to_state_dict() for name, total in state.items()}
    path.write_text(json.dumps(state_dicts, default=lambda x: x.tolist()))


def restore_from_json(path, template):
    state_dicts = json.loads(path.read_text())
    return {name: type(x).from_state_dict(state_dicts[name]) for name, x in template.items()}


LIBRARIES = {
    "orbax": (save_with_orbax, restore_with_orbax),
    "equinox": (eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves),
    "flax": (
        lambda path, state: path.write_bytes(flax.serialization.to_bytes(state)),
        lambda path, template: flax.serialization.from_bytes(template, path.read_bytes()),
    ),
    "numpy": (save_with_numpy, restore_with_numpy),
    "json": (save_as_json, restore_from_json),
}


def load_npz_fixture(x64):
    """Returns the leaves as nested dicts, in the order of the format-1 pytrees."""
    state = collections.OrderedDict()
    for key, leaf in np.load(FIXTURES / f"x64_{'on' if x64 else 'off'}.npz").items():
        *parents, name = key.split("/")
        node = state
        for parent in parents:
            node = node.setdefault(parent, collections.OrderedDict())
        node[name] = leaf
    return state


def load_orbax_fixture(x64):
    with jax.enable_x64(True):
        return restore_with_orbax(FIXTURES / f"orbax_x64_{'on' if x64 else 'off'}")


class _CheckpointTestCase(support.TestCase):
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "state.bin")


class Format2Test(_CheckpointTestCase):
    @parameterized.product(
        library=list(LIBRARIES), saves_with_x64=[False, True], flips_x64=[False, True]
    )
    def test_round_trip_keeps_totals_and_bins(self, library, saves_with_x64, flips_x64):
        save, restore = LIBRARIES[library]
        with jax.enable_x64(saves_with_x64):
            save(self.path, make_state())
        with jax.enable_x64(saves_with_x64 != flips_x64):
            state = restore(self.path, make_template())
            add = jax.jit(StreamingHistogram.add)
            self.assert_arrays_equal(
                state["tally"].add(np.int32([1, 1])).to_numpy(), [2**62 + 2, 4]
            )
            self.assert_arrays_equal(
                add(state["bounds"], VALUES).to_numpy(), ([4, 2, 4], np.linspace(0.1, 3.1, 4))
            )
            self.assert_arrays_equal(add(state["edges"], VALUES).to_numpy(), ([12, 0, 0], EDGES))

    def test_stored_words_do_not_change(self):
        """Users' checkpoints hold these names and values."""
        tally = Tally.zeros().add(0x0004_0003_0002_0001)
        self.assert_arrays_equal(tally.to_state_dict()["words"], [1, 2, 3, 4, 2440742419])
        bounds = StreamingHistogram.empty(1, -1, 3).to_state_dict()["encoded_bounds"]
        values = np.array([-1, 0, 3, 0], "<f8").view("<u2")
        float32_edges = np.array([-1, 3], "<f4").view("<u2")
        self.assert_arrays_equal(bounds, [1, 0, 54965, 7913, *values, *float32_edges])
        edges = StreamingHistogram.empty([0, 2**62 + 1]).to_state_dict()["encoded_edges"]
        values = np.array([0, 0, 2**62, 1], "<f8").view("<u2")
        self.assert_arrays_equal(edges, [1, 2, 25039, 46618, *values])


class Format1Test(_CheckpointTestCase):
    def assert_histogram_equal(self, state_dict, original, expected_totals):
        """Compares with `original`, which is empty, and the totals of one copy of `VALUES`."""
        histogram = StreamingHistogram.from_state_dict(state_dict).merge(original.add(VALUES))
        self.assert_arrays_equal(histogram.edges, original.edges)
        totals = histogram.below, histogram.counts, histogram.above, histogram.nans
        actual = np.hstack([total.to_numpy() for total in totals])
        self.assert_arrays_equal(actual, (2**33 + 2) * np.array(expected_totals))

    @parameterized.product(
        load=[load_npz_fixture, load_orbax_fixture], saved_with_x64=[False, True], x64=[False, True]
    )
    def test_fixtures_load_whole(self, load, saved_with_x64, x64):
        state, empty = load(saved_with_x64), StreamingHistogram.empty
        float_edges = np.array([0.1, 1, 2.6, np.inf], "f8" if saved_with_x64 else "f4")
        integer_edges = [0, 1, 3, 5 * 10**9 if saved_with_x64 else 2**31 - 1]
        with jax.enable_x64(x64):
            tally, largest, flagged = (
                Tally.from_state_dict(state.pop(name))
                for name in ("tally", "largest_tally", "flagged_tally")
            )
            self.assert_arrays_equal(tally.to_numpy(), [5 * (2**31 - 1), 5, 0])
            self.assertEqual(largest.to_numpy(), 2**63 - 1)
            self.assert_arrays_equal(flagged.to_array(), [5 * 2**31, np.nan, 1])
            cases = {
                "equal_bins": (empty(3, 0.1, 3.1), [1, 2, 1, 2, 1, 1]),
                "wide_bounds": (empty(2, -1, 2**62 + 1), [1, 6, 0, 0, 1]),
                "float_edges": (empty(float_edges), [1, 2, 2, 2, 0, 1]),
                "integer_edges": (empty(integer_edges), [1, 2, 3, 1, 0, 1]),
                "bfloat16_edges": (empty(jnp.array([0, 1, 3], jnp.bfloat16)), [1, 2, 3, 1, 1]),
            }
            self.assertLen(state, 4 if load is load_npz_fixture else 5)  # NumPy has no bfloat16
            for name, state_dict in state.items():
                self.assert_histogram_equal(state_dict, *cases[name])

    @parameterized.parameters(np.int32, np.int64, np.uint64, list)
    def test_words_may_have_any_integer_dtype(self, dtype):
        convert = lambda x: x.tolist() if dtype is list else x.astype(dtype)
        state = jax.tree.map(convert, load_npz_fixture(False))
        tally = Tally.from_state_dict(state["largest_tally"])
        self.assertEqual(tally.to_numpy(), 2**63 - 1)
        original = StreamingHistogram.empty(2, -1, 2**62 + 1)
        self.assert_histogram_equal(state["wide_bounds"], original, [1, 6, 0, 0, 1])

    def test_flagged_histogram_with_invalid_edges_stays_flagged(self):
        state_dict = load_npz_fixture(False)["float_edges"] | {"given_edges": np.full(4, np.nan)}
        state_dict["counts"]["high"] |= np.uint32(2**31)
        histogram = StreamingHistogram.from_state_dict(state_dict)
        self.assertRaisesRegex(ValueError, "flagged", histogram.reset().to_numpy)

    def test_the_manual_upgrades_an_orbax_checkpoint(self):
        fixture, new_path = load_orbax_fixture(True), self.path.with_name("new")
        save_with_orbax(
            self.path, {"confusion": fixture["tally"], "scores": fixture["integer_edges"]}
        )
        manual = (support.ROOT / "docs" / "totals.md").read_text()
        (program,) = re.findall(r"```python\n(.*?)```", manual, re.S)
        exec(
            program,
            dict(jax=jax, jaxops=jaxops, orbax=orbax, old_path=self.path, new_path=new_path),
        )
        template = {"confusion": Tally.zeros(3), "scores": StreamingHistogram.empty(EDGES)}
        state = restore_with_orbax(new_path, template)
        self.assert_arrays_equal(state["confusion"].to_numpy(), [5 * (2**31 - 1), 5, 0])
        expected = (2**33 + 1) * np.array([2, 3, 1]), [0, 1, 3, 5 * 10**9]
        self.assert_arrays_equal(state["scores"].to_numpy(), expected)

    def test_equinox_file_upgrades_through_ordered_dicts(self):
        leaves = load_npz_fixture(False)["equal_bins"]
        original, totals = StreamingHistogram.empty(3, 0.1, 3.1), [1, 2, 1, 2, 1, 1]
        eqx.tree_serialise_leaves(self.path, leaves)
        restored = eqx.tree_deserialise_leaves(self.path, jax.tree.map(np.zeros_like, leaves))
        self.assert_histogram_equal(restored, original, totals)


if __name__ == "__main__":
    absltest.main()
