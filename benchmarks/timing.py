"""The timers: wall time on the CPU, wall time of queued GPU calls, and profiled kernel time."""

import collections
import math
import pathlib
import tempfile
import time
import timeit

import jax

_PROFILED_CALL_COUNT = 5


def time_interleaved(calls, round_count):
    """Returns the minimum seconds of each blocking call. Rounds alternate between `calls`."""
    call_counts = {
        name: max(1, int(0.01 / timeit.timeit(call, number=1))) for name, call in calls.items()
    }
    seconds = dict.fromkeys(calls, math.inf)
    for round_index in range(round_count):
        for name, call in calls.items():
            if round_index >= 2 and seconds[name] > 0.2:
                continue
            time.sleep(0.02)  # the previous library's threads may still be spinning
            repeat = 1 if seconds[name] > 0.05 else 4
            samples = timeit.repeat(call, number=call_counts[name], repeat=repeat)
            seconds[name] = min(seconds[name], min(samples) / call_counts[name])
    return seconds


def time_queued(call, synchronize):
    """Returns the seconds per asynchronous `call`: the minimum over batches of up to 10 ms.

    That is device time for large input, and dispatch time for small input.
    """

    def time_batch(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            outputs = call()
        synchronize(outputs)
        return (time.perf_counter() - start) / call_count

    seconds = time_batch(1)
    if seconds > 0.02:
        return seconds
    return min(time_batch(int(0.01 / seconds) + 1) for _ in range(3))


def profile_kernels(calls):
    """Maps each name in `calls` to the device time and launches of one call.

    `calls` holds (call, synchronize) pairs. JAX's profiler records the kernels, memsets and
    copies of every library in the process, and each counts as a launch.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            for name, (call, synchronize) in calls.items():
                with jax.profiler.TraceAnnotation(f"timed {name}"):
                    time.sleep(0.002)  # exceeds the skew between the host and device clocks
                    for _ in range(_PROFILED_CALL_COUNT):
                        synchronize(call())
                    time.sleep(0.002)
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    intervals, launches = {}, []
    for plane in profile.planes:
        for line in plane.lines:
            if not plane.name.startswith("/device:GPU"):
                intervals |= {event.name: (event.start_ns, event.end_ns) for event in line.events}
            elif line.name.startswith("Stream"):
                launches += [(x.start_ns, x.duration_ns, x.name) for x in line.events]
    results = {}
    for name in calls:
        start, end = intervals[f"timed {name}"]
        events = [event for event in launches if start <= event[0] < end]
        if not events:
            raise RuntimeError(f"the profiler recorded no launch of {name}")
        kernel_us = collections.Counter()
        for _, duration_ns, kernel_name in events:
            kernel_us[kernel_name[:60]] += duration_ns / (1000 * _PROFILED_CALL_COUNT)
        results[name] = {
            "device_us": kernel_us.total(),
            "launch_count": round(len(events) / _PROFILED_CALL_COUNT),
            "kernel_us": {k: round(us, 1) for k, us in kernel_us.most_common(6)},
        }
    return results
