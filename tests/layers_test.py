"""Imports run one way, as docs/architecture.md describes."""

import ast

import support
from absl.testing import absltest, parameterized


def list_imports(directory):
    """Yields each (file, imported module) under `directory`, imports inside functions included."""
    for path in (support.ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, prefix + alias.name) for alias in node.names)


class LayersTest(support.TestCase):
    runs_on_gpu = False

    @parameterized.parameters(
        ("jaxops/_ops", ("pallas_kernels",)),
        ("jaxops/_algorithms", ("jaxops._ops",)),
        ("jaxops/_core", ("jaxops._ops", "jaxops._algorithms", "pallas_kernels.histogram")),
        ("jaxops/_numerics", ("jaxops._ops", "jaxops._algorithms")),
        ("pallas_kernels", ("jaxops", "importlib")),
        *(
            (f"pallas_kernels/{x}", ("jaxlib",))
            for x in ("histogram", "compaction", "counting_sort")
        ),
    )
    def test_a_layer_imports_none_above_it(self, directory, forbidden_prefixes):
        imports = list(list_imports(directory))
        self.assertNotEmpty(imports)
        self.assertEmpty([pair for pair in imports if pair[1].startswith(forbidden_prefixes)])


if __name__ == "__main__":
    absltest.main()
