"""The selection of cases, by default and with `--shard`."""

import collections

import pytest
from absl.testing import absltest
from conftest import MINOR_VERSIONS, select_sample, select_shard

Item = collections.namedtuple("Item", ["cls", "location", "nodeid"])


def make_cases(method, case_names):
    return [Item("Test", ("file", method), f"{method}_{name}") for name in case_names]


class ShardTest(absltest.TestCase):
    def test_every_method_runs_on_each_version_and_every_case_on_one(self):
        methods = [
            make_cases("test_triton_removal_is_detected", [""]),
            make_cases("test_triton_kernel", "abc"),
            make_cases("test_dtypes", "abcdef"),
        ]
        items = [case for cases in methods for case in cases]
        shards = [select_shard(items, version) for version in MINOR_VERSIONS]
        self.assertEqual(set.union(*shards), set(items))
        for shard in shards:
            self.assertTrue(all(shard.intersection(cases) for cases in methods))
            self.assertLen(shard.intersection(methods[-1]), 3)

    def test_a_method_with_one_case_runs_on_the_latest_version(self):
        cases = make_cases("test_single", [""])
        self.assertEqual([select_shard(cases, x) for x in MINOR_VERSIONS], [set(), set(cases)])

    def test_every_triton_case_runs_on_the_version_that_has_triton(self):
        cases = make_cases("test_kernel", ["xla", *(f"triton{i}" for i in range(5))])
        self.assertContainsSubset(cases[1:], select_shard(cases, 11))

    def test_sample_keeps_every_method_and_every_case_of_other_classes(self):
        sampled_class = type("Test", (), {"is_sampled": True})
        methods = [
            [case._replace(cls=sampled_class) for case in make_cases(f"test_{names}", names)]
            for names in ("a", "abcdef")
        ] + [make_cases("test_dtypes", "abcdef")]
        sample = select_sample([case for cases in methods for case in cases])
        self.assertEqual([len(sample.intersection(cases)) for cases in methods], [1, 2, 6])

    def test_a_version_without_a_shard_raises(self):
        self.assertRaisesRegex(pytest.UsageError, "0.13", select_shard, [], 13)


if __name__ == "__main__":
    absltest.main()
