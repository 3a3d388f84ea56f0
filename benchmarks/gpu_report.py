"""Formats the timings of `gpu.py` as Markdown."""

from libraries import LIBRARIES, get_library_name

_COLUMNS = [
    *("jaxops auto", "jaxops mosaic", "jaxops triton", "jaxops xla", "read", "read+write"),
    *(name for name, library in LIBRARIES.items() if "gpu" in library.converters),
]


def _format_table(timings, key, format_result):
    """Returns a row per case that has `key`. A cell is a library's fastest correct baseline."""
    rows = [["Case", *_COLUMNS], ["---"] * (1 + len(_COLUMNS))]
    for label, results in timings.items():
        cells = []
        for column in _COLUMNS:
            candidates = [
                (not result.get("is_correct", True), result[key], format_result(result))
                for name, result in results.items()
                if column in (name, get_library_name(name)) and key in result
            ]
            is_wrong, _, text = min(candidates, default=(False, 0, ""))
            cells.append(text + " ≠" * is_wrong)
        rows += [[label, *cells]] if any(cells) else []
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _format_sweeps(sweeps):
    """Returns a row per case: the default config's time, and each variant's time over that."""
    lines = ["| Case | Default, µs | Variants, over the default |\n", "| --- | --- | --- |\n"]
    for label, results in sweeps.items():
        microseconds = {
            name.removeprefix("jaxops "): result.get("device_us", 1e3 * result["ms"])
            for name, result in results.items()
            if "ms" in result
        }
        if default := microseconds.pop("mosaic", None):
            ratios = "; ".join(f"{name} {us / default:.2f}" for name, us in microseconds.items())
            lines.append(f"| {label} | {default:.1f} | {ratios} |\n")
    return "".join(lines)


def format_report(title, timings, sweeps):
    """`timings` and `sweeps` map each case's label to the result of `gpu_worker.time_case`."""
    return "\n".join(
        [
            f"# {title}\n",
            "From `python benchmarks/gpu.py`. `read` is a plain pass over the input, and",
            "`read+write` also fills arrays of the outputs' size. ≠ marks a result that differs",
            "from that of `jaxops xla`; a blank did not run.\n",
            "## Milliseconds per call\n",
            _format_table(timings, "ms", lambda result: f"{result['ms']:.3g}"),
            "## Microseconds on the device (launches)\n",
            _format_table(
                timings, "device_us", lambda r: f"{r['device_us']:.1f} ({r['launch_count']})"
            ),
            *(["## Tuning\n", _format_sweeps(sweeps)] if sweeps else []),
        ]
    )
