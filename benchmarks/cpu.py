"""Times every op and its baselines on the CPU, and writes a table and a plot.

Rounds alternate between the implementations, so that all see the same machine load. A time is the
minimum over the rounds. Each baseline's output is first compared with that of jaxops.
"""

import argparse
import functools
import pathlib
import platform
import time
from importlib import metadata
from typing import NamedTuple

import cases
import jax
import numpy as np
import timing
from libraries import (
    LIBRARIES,
    LazyModule,
    convert_to_numpy,
    get_available_baselines,
    get_library_name,
    torch,
)
from workload import are_outputs_close

import jaxops

pyplot = LazyModule("matplotlib.pyplot")
BASELINES = [name for name, library in LIBRARIES.items() if "cpu" in library.converters]
COLUMNS = [
    "Case",
    "jit ms",
    "eager ms",
    "read ms",
    *BASELINES,
    "eager jnp",
    "compile s",
    "jnp compile s",
    "temp MiB",
]
_MAX_EAGER_JNP_SIZE = 100_000


class Measurement(NamedTuple):
    seconds: dict[str, float]
    mismatches: list[str]  # the implementations whose output differs from that of jitted jaxops
    compile_seconds: dict[str, float]
    temp_bytes: int

    def get_fastest(self, library_name):
        """Returns the name of the library's fastest baseline, or None if it has none."""
        names = (name for name in self.seconds if get_library_name(name) == library_name)
        return min(names, key=self.seconds.get, default=None)


def compile_function(function, arrays):
    """Returns `function` jitted, its temporary bytes, and the seconds to trace and compile it."""
    jax.clear_caches()
    jitted, start = jax.jit(function), time.perf_counter()
    temp_bytes = jitted.lower(*arrays).compile().memory_analysis().temp_size_in_bytes
    return jitted, temp_bytes, time.perf_counter() - start


def measure_case(case, round_count):
    workload = case.build_workload()
    arrays = jax.device_put(workload.arrays)

    def make_blocking(function):
        return lambda: jax.tree.map(lambda x: x.block_until_ready(), function(*arrays))

    jitted, temp_bytes, seconds = compile_function(workload.jaxops_function, arrays)
    compile_seconds = {"jit": seconds}
    calls = {"jit": make_blocking(jitted), "eager": make_blocking(workload.jaxops_function)}
    for name, function in get_available_baselines(workload, "cpu").items():
        if (library_name := get_library_name(name)) == "jnp":
            jitted, _, compile_seconds[name] = compile_function(function, arrays)
            calls[name] = make_blocking(jitted)
        else:
            host_arrays = workload.baseline_arrays.get(library_name, workload.arrays)
            convert = LIBRARIES[library_name].converters["cpu"]
            calls[name] = functools.partial(function, *map(convert, host_arrays))
    if case.n <= _MAX_EAGER_JNP_SIZE and "jnp" in workload.baselines:
        calls["eager jnp"] = make_blocking(workload.baselines["jnp"])
    expected = convert_to_numpy(workload.decode(calls["jit"]()))
    outputs = {name: call() for name, call in calls.items() if name != "jit"}
    outputs["eager"] = workload.decode(outputs["eager"])
    mismatches = [
        name
        for name, output in outputs.items()
        if not are_outputs_close(expected, convert_to_numpy(output), workload.tolerance)
    ]
    del outputs
    byte_views = [torch.from_numpy(x.view(np.uint8).copy()) for x in workload.arrays]
    calls["read"] = lambda: [x.amax() for x in byte_views]
    seconds = timing.time_interleaved(calls, round_count)
    return Measurement(seconds, mismatches, compile_seconds, temp_bytes)


def format_row(label, measurement):
    seconds = measurement.seconds

    def format_ratio(name, reference="jit"):
        if name not in seconds:
            return ""
        return f"{seconds[name] / seconds[reference]:.2f}{'*' * (name in measurement.mismatches)}"

    cells = [label, *(f"{seconds[name] * 1e3:.3g}" for name in ("jit", "eager", "read"))]
    cells += [format_ratio(measurement.get_fastest(name)) for name in BASELINES]
    cells += [format_ratio("eager jnp", "eager")]
    compile_seconds = map(measurement.compile_seconds.get, ("jit", measurement.get_fastest("jnp")))
    cells += [f"{seconds:.2f}" if seconds else "" for seconds in compile_seconds]
    return f"| {' | '.join(cells)} | {measurement.temp_bytes / 2**20:.1f} |"


def format_header():
    distributions = metadata.packages_distributions()
    libraries = (library for library in LIBRARIES.values() if library.is_available("cpu"))
    names = (distributions[library.module_name][0] for library in libraries)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    return [
        f"# CPU results, JAX {jax.__version__}\n",
        f"jaxops {jaxops.__version__}, Python {platform.python_version()}, {versions}.\n",
        "A baseline's column is its time over that of jitted jaxops; `eager jnp` is over eager",
        "jaxops. `read` is a plain pass over the input. `*` marks a wrong result.\n",
        f"| {' | '.join(COLUMNS)} |",
        "|---" * len(COLUMNS) + "|",
    ]


def plot_ratios(measurements, path):
    figure, axes = pyplot.subplots(figsize=(9, 1.5 + 0.4 * len(measurements)), layout="constrained")
    for name, marker in zip(BASELINES, "osD^v<>", strict=True):
        ratios = [
            m.seconds.get(m.get_fastest(name), np.nan) / m.seconds["jit"]
            for m in measurements.values()
        ]
        axes.scatter(ratios, range(len(ratios)), label=name, marker=marker, zorder=2)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="baseline time / jaxops time (above 1, jaxops is faster)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(measurements)), list(measurements))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    title = f"CPU, JAX {jax.__version__}"
    figure.legend(loc="outside upper right", ncols=len(BASELINES), title=title)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_selection_arguments(parser)
    parser.add_argument("--headline", action="store_true", help="run only the headline cases")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("out"))
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    headline_cases, other_cases = (
        cases.select_cases(name, arguments.family, arguments.only)
        for name in ("HEADLINE_CASES", "CPU_CASES")
    )
    selected_cases = headline_cases + ([] if arguments.headline else other_cases)
    if not selected_cases:
        parser.error(f"no case matches --only {arguments.only!r}")

    lines, headline_measurements = format_header(), {}
    print(lines[-2])
    arguments.out.mkdir(parents=True, exist_ok=True)
    stem = arguments.out / f"cpu-jax-{jax.__version__}"
    for number, case in enumerate(selected_cases, 1):
        with case.enable_x64():
            measurement = measure_case(case, arguments.rounds)
        lines.append(format_row(case.label, measurement))
        print(f"{number}/{len(selected_cases)} {lines[-1]}", flush=True)
        pathlib.Path(f"{stem}.md").write_text("\n".join(lines) + "\n")
        if case in headline_cases:
            headline_measurements[case.label] = measurement
    if headline_measurements:
        plot_ratios(headline_measurements, f"{stem}.png")


if __name__ == "__main__":
    main()
