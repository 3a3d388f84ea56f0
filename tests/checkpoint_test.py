"""Checkpoints of `Tally` and `StreamingHistogram`, by the methods in docs/totals.md.

jaxops 0.1.0 wrote the files in fixtures/format_1 through `np.savez` and Orbax.
jaxops 0.2.0 wrote those in fixtures/format_2, also through Equinox and Flax. Each
was written once with x64 off and once with it on. Their histograms hold 2^33 + 1 copies of
`VALUES`. Never regenerate them: they stand for the checkpoints that users have.
"""

import collections
import json
import pathlib
import pickle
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

FIXTURES = support.ROOT / "tests" / "fixtures"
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


def restore_with_orbax(path, template):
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


def get_fixture_path(format_version, x64, name_template):
    name = name_template.format(f"x64_{'on' if x64 else 'off'}")
    return FIXTURES / f"format_{format_version}" / name


def load_npz_fixture(x64, format_version=1):
    """Returns the leaves as nested dicts, in the order of the saved pytrees."""
    state = collections.OrderedDict()
    for key, leaf in np.load(get_fixture_path(format_version, x64, "{}.npz")).items():
        *parents, name = key.split("/")
        node = state
        for parent in parents:
            node = node.setdefault(parent, collections.OrderedDict())
        node[name] = leaf
    return state


def load_orbax_fixture(x64):
    """Returns the leaves of format 1 as NumPy arrays, which need none of the saving devices."""
    path = get_fixture_path(1, x64, "orbax_{}")
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(path).item_metadata.tree
    return restore_with_orbax(path, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), metadata))


def make_fixture_histograms(saved_with_x64):
    """Returns each histogram of the fixtures as an empty one, with the totals of `VALUES` in it."""
    empty = StreamingHistogram.empty
    float_edges = np.array([0.1, 1, 2.6, np.inf], "f8" if saved_with_x64 else "f4")
    integer_edges = [0, 1, 3, 5 * 10**9 if saved_with_x64 else 2**31 - 1]
    return {
        "equal_bins": (empty(3, 0.1, 3.1), [1, 2, 1, 2, 1, 1]),
        "wide_bounds": (empty(2, -1, 2**62 + 1), [1, 6, 0, 0, 1]),
        "float_edges": (empty(float_edges), [1, 2, 2, 2, 0, 1]),
        "integer_edges": (empty(integer_edges), [1, 2, 3, 1, 0, 1]),
        "bfloat16_edges": (empty(jnp.array([0, 1, 3], jnp.bfloat16)), [1, 2, 3, 1, 1]),
        "logarithmic": (StreamingHistogram.logarithmic(0.5, 1, 8), [0, 1, 0, 2, 3, 0, 1, 1]),
    }


def make_fixture_template():
    """Returns totals with the structure of the format-2 fixtures, but other bins."""
    empty = StreamingHistogram.empty
    return {
        "tally": Tally.zeros(3),
        "largest_tally": Tally.zeros(),
        "flagged_tally": Tally.zeros(3),
        "equal_bins": empty(3, 0, 1),
        "wide_bounds": empty(2, 0, 1),
        "float_edges": empty(range(4)),
        "integer_edges": empty(range(4)),
        "bfloat16_edges": empty(range(3)),
        "logarithmic": empty(range(6)),
    }


class _CheckpointTestCase(support.TestCase):
    uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()), "state.bin")

    def assert_histogram_equal(self, histogram, original, expected_totals):
        """Compares with `original`, which is empty, and the totals of one copy of `VALUES`."""
        histogram = histogram.merge(original.add(VALUES))
        self.assert_arrays_equal(histogram.edges, original.edges)
        totals = histogram.below, histogram.counts, histogram.above, histogram.nans
        actual = np.hstack([total.to_numpy() for total in totals])
        self.assert_arrays_equal(actual, (2**33 + 2) * np.array(expected_totals))

    def assert_fixture_is_whole(self, state, saved_with_x64, absent_names=()):
        self.assert_arrays_equal(state["tally"].to_numpy(), [5 * (2**31 - 1), 5, 0])
        self.assertEqual(state["largest_tally"].to_numpy(), 2**63 - 1)
        self.assert_arrays_equal(state["flagged_tally"].to_array(), [5 * 2**31, np.nan, 1])
        for name, case in make_fixture_histograms(saved_with_x64).items():
            if name not in absent_names:
                self.assert_histogram_equal(state[name], *case)


def convert_state_dicts(state):
    return {
        name: (Tally if name.endswith("tally") else StreamingHistogram).from_state_dict(state_dict)
        for name, state_dict in state.items()
    }


class Format2Test(_CheckpointTestCase):
    is_sampled = True

    @parameterized.product(
        (
            dict(library="orbax", name_template="orbax_{}"),
            dict(library="equinox", name_template="{}.eqx"),
            dict(library="flax", name_template="{}.msgpack"),
            dict(library="numpy", name_template=None),
        ),
        saved_with_x64=[False, True],
        x64=[False, True],
    )
    def test_fixtures_load_whole(self, library, name_template, saved_with_x64, x64):
        with jax.enable_x64(x64):
            if library == "numpy":
                state = convert_state_dicts(load_npz_fixture(saved_with_x64, 2))
            else:
                path = get_fixture_path(2, saved_with_x64, name_template)
                state = LIBRARIES[library][1](path, make_fixture_template())
            self.assert_fixture_is_whole(state, saved_with_x64)
            # The harmonic mean of the edges 1 and 3, which only a logarithmic histogram returns.
            self.assert_arrays_equal(state["logarithmic"].quantile(0.5), 1.5, rtol=1e-6)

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

    @parameterized.parameters(*LIBRARIES)
    def test_shaped_histogram_round_trips(self, library):
        (save, restore), x = LIBRARIES[library], np.stack([VALUES, VALUES + 1], 1)
        save(self.path, {"channels": StreamingHistogram.empty(3, 0, 3, shape=2).add(x, axis=0)})
        state = restore(self.path, {"channels": StreamingHistogram.empty(3, 0, 1, shape=2)})
        expected = [[4, 2, 4], [0, 4, 2]], [0, 1, 2, 3]
        self.assert_arrays_equal(state["channels"].add(x, axis=0).to_numpy(), expected)

    def test_flax_may_be_imported_after_totals_were_made_or_unpickled(self):
        self.path.write_bytes(pickle.dumps(jax.device_get(make_state()["bounds"])))
        program = """if True:
            import pathlib, pickle, sys, jaxops
            state = [jaxops.Tally.zeros() + 7, pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())]
            assert "flax" not in sys.modules
            from flax import serialization
            tally, histogram = serialization.from_bytes(state, serialization.to_bytes(state))
            print(int(tally), histogram.counts, type(serialization.__loader__).__name__)
        """
        process = support.run_python("-c", program, self.path)
        self.assert_succeeds(process)
        self.assertEqual(process.stdout, "7 Tally([2, 1, 2]) SourceFileLoader\n")

    def test_pickle_of_version_0_2_loads_whole(self):
        ids = np.int32([1, 1, 0])
        groups = jaxops.group_by(ids, 2)
        expected = [
            make_state()["tally"],
            StreamingHistogram.empty(2, 0, 2).add(ids),
            groups,
            jaxops.align_groups(groups, 2),
            jaxops.run_length_encode(ids),
            jaxops.unique_all(ids),
            jaxops.masked_select(ids, ids > 0),
        ]
        path = FIXTURES / "format_2" / "results.pickle"
        actual = pickle.loads(path.read_bytes())
        self.assertEqual(jax.tree.structure(actual), jax.tree.structure(expected))
        self.assert_arrays_equal(jax.tree.leaves(actual), tuple(jax.tree.leaves(expected)))
        program = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"  # imports no jaxops
        self.assert_succeeds(support.run_python("-c", program, path))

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
    @parameterized.product(
        load=[load_npz_fixture, load_orbax_fixture], saved_with_x64=[False, True], x64=[False, True]
    )
    def test_fixtures_load_whole(self, load, saved_with_x64, x64):
        # Format 1 has no logarithmic bins, and NumPy has no bfloat16.
        absent_names = ["logarithmic"] + ["bfloat16_edges"] * (load is load_npz_fixture)
        with jax.enable_x64(x64):
            state = convert_state_dicts(load(saved_with_x64))
            self.assert_fixture_is_whole(state, saved_with_x64, absent_names)

    @parameterized.parameters(np.int32, np.int64, np.uint64, list)
    def test_words_may_have_any_integer_dtype(self, dtype):
        convert = lambda x: x.tolist() if dtype is list else x.astype(dtype)
        state = load_npz_fixture(False)
        state = jax.tree.map(convert, {k: state[k] for k in ("largest_tally", "wide_bounds")})
        tally = Tally.from_state_dict(state["largest_tally"])
        self.assertEqual(tally.to_numpy(), 2**63 - 1)
        original = StreamingHistogram.empty(2, -1, 2**62 + 1)
        histogram = StreamingHistogram.from_state_dict(state["wide_bounds"])
        self.assert_histogram_equal(histogram, original, [1, 6, 0, 0, 1])

    def test_flagged_histogram_with_invalid_edges_stays_flagged(self):
        state_dict = load_npz_fixture(False)["float_edges"] | {"given_edges": np.full(4, np.nan)}
        state_dict["counts"]["high"] |= np.uint32(2**31)
        histogram = StreamingHistogram.from_state_dict(state_dict)
        self.assertRaisesRegex(ValueError, "flagged", histogram.reset().to_numpy)

    def test_the_manual_upgrades_an_orbax_checkpoint(self):
        fixture, new_path = load_orbax_fixture(True), self.path.with_name("new")
        with jax.enable_x64(True):
            old_state = {"confusion": fixture["tally"], "scores": fixture["integer_edges"]}
            save_with_orbax(self.path, jax.device_put(old_state, jax.devices("cpu")[0]))
        # Orbax records the devices that saved each array. Name one that this process lacks.
        shardings = self.path / "_sharding"
        self.assertIn("cpu:0", shardings.read_text())
        shardings.write_text(shardings.read_text().replace("cpu:0", "cpu:99"))
        manual = (support.ROOT / "docs" / "totals.md").read_text()
        (program,) = re.findall(r"```python\n(.*?)```", manual, re.S)
        modules = dict(jax=jax, np=np, jaxops=jaxops, orbax=orbax)
        exec(program, dict(modules, old_path=self.path, new_path=new_path))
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
        self.assert_histogram_equal(StreamingHistogram.from_state_dict(restored), original, totals)


if __name__ == "__main__":
    absltest.main()
