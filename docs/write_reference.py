"""Prints the API reference: `python docs/write_reference.py > docs/reference.md`."""

import ast
import inspect
import operator
import textwrap

import jaxops

SECTIONS = {
    "Counting": "number_count bincount joint_count",
    "Histograms": "histogram histogram_bin_edges histogramdd RangeError",
    "Quantiles": "quantile median segment_quantile",
    "Top-k and top-p": "top_k TopK kth_value top_p_threshold",
    "Sorting and lookup": "sort argsort searchsorted isin index_of",
    "Runs": "unique_consecutive run_length_encode Runs run_length_decode",
    "Grouping": "group_by Groups align_groups AlignedGroups",
    "Distinct values and selection": "unique unique_all Unique nonzero masked_select Selection",
    "Statistics per group": "segment_reduce histogram_bin_index",
    "Statistics of a pytree": "tree.histogram tree.Histogram tree.quantile",
    "One-hot": "one_hot",
    "Comparisons": "less_than less_equal greater_than greater_equal equal not_equal",
    "Totals over many steps": "Tally StreamingHistogram",
}
SIZE_SECTION = """
## When `size` is too small

An op keeps the first `size` results and raises no error. To detect that, compare the true count
with `size`. An `inverse` still holds each true index, which may then be `size` or more.

| Op | Keeps | True count |
|---|---|---|
| `unique_all` | The smallest values | `num_unique` |
| `unique` | The same | `unique_all(...).num_unique` |
| `run_length_encode` | The first runs of each row | `num_runs` |
| `unique_consecutive` | The first runs | `inverse.max() + 1` |
| `masked_select` | The first selected elements | `num_selected` |
| `nonzero` | The first indices, in row-major order | `jaxops.not_equal(x, 0).sum()` |
| `run_length_decode` | The start of each row | `counts.sum(-1)` |

```pycon
>>> u = jaxops.unique_all(jnp.array([9, 4, 7, 4]), size=2)
>>> u.values.tolist(), u.counts.tolist(), u.inverse.tolist(), int(u.num_unique)
([4, 7], [2, 1], [2, 0, 1, 0], 3)
```"""


def describe(node, prefix=""):
    if isinstance(node, ast.FunctionDef):
        node.args.args = [a for a in node.args.args if a.arg not in ("self", "cls")]
        for argument in node.args.args + node.args.kwonlyargs:
            argument.annotation = None
        is_property = any(ast.unparse(d) == "property" for d in node.decorator_list)
        heading = prefix + node.name + ("" if is_property else f"({ast.unparse(node.args)})")
    else:
        heading = prefix + node.name
    summary, _, details = ast.get_docstring(node).partition("\n\n")
    print(f"\n### `{heading}`\n\n{summary}")
    if details:
        print(f"\n```text\n{details}\n```")


def main():
    public_names = {*jaxops.__all__, *(f"tree.{x}" for x in jaxops.tree.__all__)} - {"tree"}
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(public_names)
    print("# API reference\n")
    print("Generated from the docstrings by `docs/write_reference.py`. Examples run as tests.")
    print("[Semantics](semantics.md) has the rules that every op shares.")
    print(SIZE_SECTION)
    for title, names in SECTIONS.items():
        print(f"\n## {title}")
        for name in names.split():
            item = operator.attrgetter(name)(jaxops)
            source = textwrap.dedent(inspect.getsource(item))
            (node,) = ast.parse(source).body
            describe(node, name.removesuffix(node.name))
            if hasattr(item, "_fields"):
                print(f"\n```python\n{textwrap.dedent(source.split(2 * chr(10), 1)[1])}```")
            for member in node.body if inspect.isclass(item) else ():
                is_public = isinstance(member, ast.FunctionDef) and member.name[0] != "_"
                if is_public and ast.get_docstring(member):
                    describe(member, f"{name}.")


if __name__ == "__main__":
    main()
