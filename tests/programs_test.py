"""The programs and pages that come with the library: examples, docstrings and manual."""

import doctest
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxops

NAMES = {"jax": jax, "jnp": jnp, "np": np, "jaxops": jaxops}
PAGES = [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))]


class ProgramsTest(support.TestCase):
    runs_on_gpu = uses_llvm_optimizer = False

    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    @parameterized.named_parameters((p.stem, p) for p in sorted(support.ROOT.glob("examples/*.py")))
    def test_example(self, path):
        """Each checks its own result against an independent one."""
        self.assert_succeeds(support.run_python(path, self.out))
        self.assertEqual((self.out / f"{path.stem}.png").exists(), "savefig" in path.read_text())

    def run_doctests(self, tests):
        runner, report = doctest.DocTestRunner(), []
        for test in tests:
            runner.run(test, out=report.append)
        self.assertEqual(runner.failures, 0, "".join(report))
        return runner.tries

    def test_docstring_examples(self):
        finder = doctest.DocTestFinder()
        public = support.PUBLIC_OBJECTS.values()
        tests = [test for item in public for test in finder.find(item, globs=NAMES)]
        self.assertGreater(self.run_doctests(tests), 25)

    def test_the_manuals_examples(self):
        parser = doctest.DocTestParser()
        texts = {page.name: page.read_text().replace("```", "") for page in PAGES}
        tests = [
            parser.get_doctest(text, dict(NAMES), name, name, 0) for name, text in texts.items()
        ]
        self.assertGreater(self.run_doctests(tests), 25)

    def test_the_reference_is_up_to_date(self):
        written = support.run_python(support.ROOT / "docs" / "write_reference.py")
        self.assertEqual(written.stdout, (support.ROOT / "docs" / "reference.md").read_text())


if __name__ == "__main__":
    absltest.main()
