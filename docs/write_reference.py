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
