"""`histogram`, its bin edges and bin indices, `histogramdd` and `StreamingHistogram.add`."""

import dataclasses
import functools

import cub
import jax
import jax.numpy as jnp
import numpy as np
from inputs import VALUE_RANGE, generate_values
from libraries import boost_histogram, cupy, fast_histogram, paddle, torch
from workload import Case, Workload

import jaxops
from pallas_kernels.histogram import MosaicKernel


def _fill_boost_histogram(axes, *columns, weight=None):
    storage = boost_histogram.storage.Int64 if weight is None else boost_histogram.storage.Double
    thread_count = torch.get_num_threads() if columns[0].size > 100_000 else None
    histogram = boost_histogram.Histogram(*axes, storage=storage())
    return histogram.fill(*columns, weight=weight, threads=thread_count).view()


def _compute_jnp_histogram(x, weights=None, *, bins, value_range):
    # `jnp.histogram` counts in the dtype of `x`.
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    return jnp.histogram(x, bins, value_range, weights)[0]


def build_histogram(rng, n, bins=256, data="uniform", dtype="float32", variant=None):
    x = generate_values(rng, n, bins, data, jnp.dtype(dtype))
    value_range = (0, 256) if x.dtype.kind in "iu" else VALUE_RANGE
    value_range = None if variant == "automatic" else value_range
    bounds = value_range or (0, 0)

    def get_range(x):
        return value_range or (float(x.min()), float(x.max()))

    baselines = {
        "jnp": functools.partial(_compute_jnp_histogram, bins=bins, value_range=value_range)
    }
    if dtype != "bfloat16":
        baselines |= {
            "numpy": lambda x, w=None: np.histogram(x, bins, get_range(x), weights=w)[0],
            "cupy": lambda x, w=None: cupy.histogram(x, bins, value_range, weights=w)[0],
            "fast": lambda x, w=None: fast_histogram.histogram1d(x, bins, get_range(x), w),
            "boost": lambda x, w=None: _fill_boost_histogram(
                [boost_histogram.axis.Regular(bins, *get_range(x))], x, weight=w
            ),
        }
    if dtype in ("float32", "float64"):
        baselines["paddle"] = lambda x, w=None: paddle.histogram(x, bins, *bounds, weight=w)
        baselines["torch"] = lambda x, w=None: (
            torch.histc(x, bins, *bounds)
            if w is None
            else torch.histogram(x, bins, range=value_range, weight=w)[0]
        )
    if dtype == "float32" and variant is None:
        baselines["cub"] = lambda x: cub.compute_even_histogram(x, bins, *bounds)
    return Workload(
        (x, rng.random(n, np.float32)) if variant == "weights" else (x,),
        lambda x, w=None, **kwargs: jaxops.histogram(x, bins, *bounds, w, **kwargs),
        baselines,
        tolerance=max(1e-3, bins * 2e-7, 4 / n),
    )


def build_histogram_uneven(rng, n, bins=256, variant=None):
    x = generate_values(rng, n)
    edges = np.sort(rng.uniform(*VALUE_RANGE, bins + 1)).astype(x.dtype)
    baselines = {
        "jnp": lambda x, edges: jnp.histogram(x, edges)[0],
        "numpy": lambda x, edges: np.histogram(x, edges)[0],
        "torch cpu": lambda x, edges: torch.histogram(x, edges)[0],
        "torch gpu": lambda x, edges: torch.bincount(
            torch.bucketize(x, edges, right=True), minlength=bins + 2
        )[1:-1],
        "boost": lambda x, edges: _fill_boost_histogram([boost_histogram.axis.Variable(edges)], x),
        "cupy": lambda x, edges: cupy.histogram(x, edges)[0],
        "cub": cub.compute_range_histogram,
    }

    def count_values(x, traced_edges, **kwargs):
        return jaxops.histogram(x, edges if variant == "constant" else traced_edges, **kwargs)

    return Workload((x, edges), count_values, baselines, tolerance=1e-3)


def _build_histogram_over_axis(x, axis):
    compute_row = functools.partial(_compute_jnp_histogram, bins=256, value_range=VALUE_RANGE)
    return Workload(
        (x,),
        lambda x, **kwargs: jaxops.histogram(x, 256, *VALUE_RANGE, axis=axis, **kwargs),
        {"jnp": jax.vmap(compute_row, in_axes=1 - axis)},
        tolerance=1e-3,
    )


def build_histogram_rows(rng, n, row_length=1001):
    x = generate_values(rng, n // row_length * row_length)
    return _build_histogram_over_axis(x.reshape(-1, row_length), axis=1)


def build_histogram_channels(rng, n, channels=3):
    x = generate_values(rng, n // channels * channels)
    return _build_histogram_over_axis(x.reshape(-1, channels), axis=0)


def build_histogram_bin_edges(rng, n):
    return Workload(
        (generate_values(rng, n),),
        lambda x: jaxops.histogram_bin_edges(x, 256),
        {
            "jnp": lambda x: jnp.histogram_bin_edges(x, 256),
            "numpy": lambda x: np.histogram_bin_edges(x, 256),
        },
        tolerance=1e-5,
    )


def build_histogram_bin_index(rng, n):
    edges = np.linspace(*VALUE_RANGE, 257, dtype=np.float32)
    return Workload(
        (generate_values(rng, n),),
        lambda x: jaxops.histogram_bin_index(x, 256, *VALUE_RANGE),
        {"jnp": lambda x: jnp.digitize(x, edges) - 1},
    )


def build_histogramdd(rng, n, bins=32):
    ranges = [VALUE_RANGE] * 2
    baselines = {
        "jnp": lambda x: jnp.histogramdd(x, bins, ranges)[0],
        "numpy": lambda x: np.histogramdd(x, bins, ranges)[0],
        "torch cpu": lambda x: torch.histogramdd(x, [bins] * 2, range=[*VALUE_RANGE] * 2)[0],
        "fast": lambda x: fast_histogram.histogram2d(*x.T, bins, ranges),
        "boost": lambda x: _fill_boost_histogram(
            [boost_histogram.axis.Regular(bins, *bounds) for bounds in ranges], *x.T
        ),
        "cupy": lambda x: cupy.histogramdd(x, bins, ranges)[0],
    }
    return Workload(
        (generate_values(rng, 2 * n).reshape(n, 2),),
        lambda x, **kwargs: jaxops.histogramdd(x, bins, ranges, **kwargs)[0],
        baselines,
        tolerance=1e-3,
    )


def build_streaming_add(rng, n):
    empty = jaxops.StreamingHistogram.empty(256, *VALUE_RANGE)
    return dataclasses.replace(
        build_histogram(rng, n), jaxops_function=lambda x: empty.add(x).counts.low
    )


def build_channel_histograms(rng, n, variant="histogram", bins=100, channel_count=512):
    """`variant` is histogram or streaming. The bins are a count, or "logarithmic"."""
    x = generate_values(rng, n).reshape(-1, channel_count)
    if bins == "logarithmic":
        empty = jaxops.StreamingHistogram.logarithmic(shape=channel_count)
        arguments = (np.asarray(empty.edges),)
    else:
        arguments = (bins, *VALUE_RANGE)
        empty = jaxops.StreamingHistogram.empty(*arguments, shape=channel_count)
    if variant == "histogram":
        return Workload((x,), lambda x: jaxops.histogram(x, *arguments, axis=0), {})
    leaves, tree = jax.tree.flatten(jax.device_get(empty))
    return Workload((x, *leaves), lambda x, *state: tree.unflatten(state).add(x, axis=0).words, {})


def build_many_histograms(rng, n, variant="histogram", count=16):
    """What a training step logs: histograms of arrays of different shapes, `n` on average."""
    arrays = [
        generate_values(rng, 48 * (n * (i + 1) // (24 * count))).reshape(48, -1)
        for i in range(count)
    ]
    baselines = {"jnp": lambda *xs: [jnp.histogram(x, 30, VALUE_RANGE)[0] for x in xs[:count]]}
    if variant == "histogram":
        compute = lambda *xs: [jaxops.histogram(x, 30, *VALUE_RANGE) for x in xs]
        return Workload(tuple(arrays), compute, baselines, tolerance=1e-2)
    leaves, tree = jax.tree.flatten([jaxops.StreamingHistogram.empty(30, *VALUE_RANGE)] * count)

    def add_arrays(*xs):
        return [state.add(x) for state, x in zip(tree.unflatten(xs[count:]), xs, strict=False)]

    def get_counts(outputs):
        return [state.counts.to_numpy() for state in outputs]

    arrays += map(np.asarray, leaves)
    return Workload(tuple(arrays), add_arrays, baselines, tolerance=1e-2, decode=get_counts)


def build_histogramdd_columns(rng, n, columns=32):
    """`jnp.histogramdd` allocates 3 or more bins per column, which is too many to compare."""
    bins = [2] * 12 + [1] * (columns - 12)
    x = generate_values(rng, n // columns * columns).reshape(-1, columns)
    return Workload((x,), lambda x, **kwargs: jaxops.histogramdd(x, bins, **kwargs)[0], {})


N = 10_000_019
HEADLINE_CASES = [
    Case(build_histogram, N),
    Case(build_histogram, N, variant="automatic"),
    Case(build_histogram_uneven, N),
    Case(build_histogramdd, N // 2),
]
CPU_CASES = [
    *(Case(build_histogram, n) for n in (1000, 30_011, 700_001, 2**24, 100_000_007)),
    *(Case(build_histogram, N, bins=bins) for bins in (2, 8, 5000, 50_000, 1_000_000)),
    *(Case(build_histogram, N, data=data) for data in ("skewed", "sorted", "constant")),
    *(Case(build_histogram, N, dtype=t) for t in ("uint8", "int32", "bfloat16", "float64")),
    Case(build_histogram, N, variant="weights"),
    Case(build_histogram, 1000, bins=100_000),
    Case(build_histogram, 1000, variant="automatic"),
    Case(build_histogram_rows, N),
    Case(build_histogram_uneven, 1000),
    *(Case(build_histogram_uneven, N, bins=bins) for bins in (8, 5000)),
    *(Case(build_histogram_bin_edges, n) for n in (1001, N)),
    *(Case(build_streaming_add, n) for n in (1001, N)),
    *(
        Case(build_channel_histograms, 2**21, variant=name, bins=bins)
        for bins in (100, "logarithmic")
        for name in ("histogram", "streaming")
    ),
    Case(build_histogramdd, 1000),
    Case(build_histogramdd_columns, N),
    *(Case(build_many_histograms, 3000, variant=name) for name in ("histogram", "streaming")),
]

_make_gib_case = functools.partial(Case, build_histogram, repeat_count=64)
GPU_HEADLINE_CASES = [_make_gib_case(2**28, bins=256), _make_gib_case(2**28, variant="automatic")]
GPU_CASES = [
    *(_make_gib_case(2**28, bins=bins) for bins in (8192, 32_768)),
    *(_make_gib_case(2**28, bins=256, data=data) for data in ("constant", "skewed")),
    _make_gib_case(2**29, dtype="bfloat16"),
    _make_gib_case(2**27, dtype="float64"),
    *(Case(build_histogram_uneven, 2**28, repeat_count=64, bins=bins) for bins in (256, 3000)),
    Case(build_histogram_uneven, 2**28, repeat_count=64, bins=256, variant="constant"),
    *(Case(build_histogram_channels, 48 << 20, repeat_count=16, channels=c) for c in (3, 64, 1024)),
    *(Case(build_histogram, 2**power) for power in (12, 16, 20, 23)),
    Case(build_histogram_bin_edges, 2**26, repeat_count=16),
    Case(build_histogram_bin_index, 2**26, repeat_count=16),
    Case(build_histogramdd, 2**25, repeat_count=16),
    Case(build_streaming_add, 2**26, repeat_count=16),
    Case(build_streaming_add, 2**16),
]
TUNING_CASES = [
    *(
        _make_gib_case(n, dtype=dtype).vary_config(
            MosaicKernel(), min_reads_per_pattern=(0, 2**30), narrow_replica_count=[1]
        )
        for dtype in ("uint8", "bfloat16")
        for n in (2**23, 2**25, 2**29)
    ),
    *(
        Case(build_histogram_channels, 48 << 20, repeat_count=16, channels=channels).vary_config(
            MosaicKernel(), segment_bytes=(32, 64, 128, 512)
        )
        for channels in (64, 1024)
    ),
]
SANITIZER_CASES = [
    Case(build_histogram, 300_007, variant="automatic"),
    Case(build_histogram_uneven, 300_007),
    Case(build_histogram, 300_007, dtype="uint8"),
    *(Case(build_histogram_channels, 300_007, channels=channels) for channels in (3, 70)),
]
