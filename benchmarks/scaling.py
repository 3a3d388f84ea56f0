"""Checks that counts stay exact, and shows how time and memory grow, at ten times the usual size.

It also times eager calls with ever new lengths, and rows against the flat call on the same
elements. It needs about 8 GiB.
"""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import timing

import jaxops

PERIOD, SMALL_REPEAT_COUNT, LARGE_REPEAT_COUNT = 1000, 2**24 // 1000, 2**24 // 100

# name: (the op on a repeating 0..999, the value of every count after `k` repeats)
OPS = {
    "number_count": (lambda x: jaxops.number_count(x, PERIOD), lambda k: k),
    "number_count, one bin": (lambda x: jaxops.number_count(x, 1, weights=x < 1), lambda k: k),
    "histogram, one bin": (lambda x: jaxops.histogram(x, 1), lambda k: k * PERIOD),
    "histogram, given range": (lambda x: jaxops.histogram(x, 250, 0, PERIOD), lambda k: 4 * k),
    "unique_consecutive": (
        lambda x: jaxops.unique_consecutive(x // 4, False, True, size=x.size // 4)[1],
        lambda k: 4,
    ),
    "unique, counted": (
        lambda x: jaxops.unique(x, return_counts=True, size=PERIOD, upper_range=PERIOD)[1],
        lambda k: k,
    ),
    "unique, sorted": (lambda x: jaxops.unique(x, return_counts=True, size=PERIOD)[1], lambda k: k),
    "sort": (lambda x: jaxops.sort(x) - jnp.arange(x.size) // (x.size // PERIOD), lambda k: 0),
    "isin": (lambda x: jaxops.isin(x, x[:PERIOD]), lambda k: True),
    "nonzero": (lambda x: jaxops.nonzero(x % 4 == 0, size=x.size // 4)[0] % 4, lambda k: 0),
    "segment_reduce": (
        lambda x: jaxops.segment_reduce(jnp.ones(x.shape, jnp.bfloat16), x, PERIOD),
        lambda k: k,
    ),
    "group_by": (
        lambda x: (
            jaxops.group_by(x, PERIOD).order % PERIOD - jnp.arange(x.size) // (x.size // PERIOD)
        ),
        lambda k: 0,
    ),
}


def time_functions(functions, x):
    """Returns the milliseconds of each of `functions` on `x`."""
    calls = {i: lambda f=f: f(x).block_until_ready() for i, f in enumerate(functions)}
    return [1e3 * seconds for seconds in timing.time_interleaved(calls, round_count=5).values()]


def print_growth_table():
    sizes = f"{SMALL_REPEAT_COUNT * PERIOD:,} to {LARGE_REPEAT_COUNT * PERIOD:,}"
    print(f"| From {sizes} elements | ms | temp MiB |\n|---|---|---|")
    for name, (op, get_expected) in OPS.items():
        times, memory = [], []
        for repeat_count in (SMALL_REPEAT_COUNT, LARGE_REPEAT_COUNT):
            x = jnp.tile(
                jnp.arange(PERIOD, dtype="f4" if name.startswith("histogram") else "i4"),
                repeat_count,
            )
            compiled = jax.jit(op).lower(x).compile()
            assert (compiled(x) == get_expected(repeat_count)).all(), name
            times.append(f"{time_functions([compiled], x)[0]:.3g}")
            memory.append(f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.1f}")
        print(f"| {name} | {' to '.join(times)} | {' to '.join(memory)} |", flush=True)


def print_rows_table():
    print("\n| Time over the flat call's | row length | `axis=1` | `vmap` |\n|---|---|---|---|")
    ops = {
        "number_count, 64 bins": lambda x, **axis: jaxops.number_count(x, 64, **axis),
        "number_count, 320 bins": lambda x, **axis: jaxops.number_count(x, 320, **axis),
        "histogram, 100 bins": lambda x, **axis: jaxops.histogram(x, 100, 0, 320, **axis),
        "histogram, automatic range": lambda x, **axis: jaxops.histogram(x, 100, **axis),
    }
    for name, op in ops.items():
        for length in (1000, 10_007, 1_000_003):
            x = np.random.default_rng(0).random((10**7 // length, length), np.float32)
            x = jnp.asarray(
                x * (64 if "64" in name else 320), "f4" if name.startswith("histogram") else "i4"
            )
            variants = [jax.jit(f) for f in (op, lambda x, op=op: op(x, axis=1), jax.vmap(op))]
            flat, *others = time_functions(variants, x)
            print(
                f"| {name} | {length:,} | {' | '.join(f'{t / flat:.2f}' for t in others)} |",
                flush=True,
            )


def print_new_lengths_cost(call_count=2000):
    """Times eager calls that each have a new length, and measures the growth of the peak RSS.

    The input is NumPy's: `device_put` of these lengths alone grows the RSS by gigabytes.
    """
    x = np.random.default_rng(0).standard_normal(10**6 + call_count, np.float32)
    get_peak_megabytes = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    jax.device_put(x)  # initialises the backend
    start_megabytes, start = get_peak_megabytes(), time.perf_counter()
    for length in range(10**6, x.size):
        assert np.asarray(jaxops.histogram(x[:length])).sum() == length
    seconds, megabytes = time.perf_counter() - start, get_peak_megabytes() - start_megabytes
    print(f"{call_count:,} eager histograms of new lengths: {seconds:.0f} s, {megabytes:.0f} MB\n")


if __name__ == "__main__":
    print_new_lengths_cost()
    print_growth_table()
    print_rows_table()
