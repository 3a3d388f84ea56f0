"""Imports run one way, as docs/architecture.md describes."""

import ast
import collections
import graphlib

import support
from absl.testing import absltest, parameterized


def list_imports(directory):
    """Yields each (file, imported name) under `directory`, imports inside functions included."""
    for path in (support.ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                relative_path = path.relative_to(support.ROOT)
                yield from ((relative_path, prefix + alias.name) for alias in node.names)


def get_package(parts):
    """Returns the deepest package along `parts`, a dotted name or a path."""
    while not support.ROOT.joinpath(*parts).is_dir():
        parts = parts[:-1]
    return ".".join(parts)


class LayersTest(support.TestCase):
    runs_on_gpu = False

    @parameterized.parameters(
        ("jaxops/_ops", ("pallas_kernels",)),
        ("jaxops/_algorithms", ("jaxops._ops",)),
        ("jaxops/_core", ("jaxops._ops", "jaxops._algorithms", "pallas_kernels.histogram")),
        ("jaxops/_numerics", ("jaxops._ops", "jaxops._algorithms", "jaxops._core", "pallas_")),
        ("pallas_kernels", ("jaxops", "importlib")),
        *(
            (f"pallas_kernels/{x}", ("jaxlib",))
            for x in ("histogram", "compaction", "counting_sort", "row_program")
        ),
    )
    def test_a_layer_imports_none_above_it(self, directory, forbidden_prefixes):
        imports = list(list_imports(directory))
        self.assertNotEmpty(imports)
        self.assertEmpty([pair for pair in imports if pair[1].startswith(forbidden_prefixes)])

    def test_packages_form_no_cycle(self):
        dependencies = collections.defaultdict(set)
        for path, name in (*list_imports("jaxops"), *list_imports("pallas_kernels")):
            importer, imported = get_package(path.parts), get_package(name.split("."))
            if imported not in ("", importer):
                dependencies[importer].add(imported)
        self.assertIn("jaxops._algorithms.binning", dependencies["jaxops._algorithms.histogram"])
        graphlib.TopologicalSorter(dependencies).prepare()  # raises `CycleError`

    def test_only_compat_imports_private_modules_of_jax(self):
        imports = (*list_imports("jaxops"), *list_imports("pallas_kernels"))
        files = {path.as_posix() for path, name in imports if name.startswith("jax._src")}
        self.assertEqual(files, {"jaxops/_core/compat.py"})

    def test_each_test_that_guards_an_internal_of_jax_exists(self):
        page = (support.ROOT / "docs" / "architecture.md").read_text()
        section = page.partition("## JAX's internals")[2].partition("\n## ")[0]
        names = {word for word in section.split("`")[1::2] if word.startswith("test_")}
        source = "".join(path.read_text() for path in support.ROOT.glob("tests/**/*_test.py"))
        self.assertGreater(len(names), 8)
        self.assertEmpty([name for name in names if f"def {name}(" not in source])


if __name__ == "__main__":
    absltest.main()
