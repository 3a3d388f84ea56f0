"""`python -m jaxops`: reports the device, and checks each usable implementation against NumPy."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import jax
import numpy as np

import jaxops
from jaxops._core import dispatch
from jaxops._core.operation import Target
from pallas_kernels import histogram
from pallas_kernels.gpu_spec import GpuSpec


def _find_mismatches(implementation: str) -> Iterator[str]:
    rng = np.random.default_rng(0)
    length, bins = 100_003, 300
    ids = np.minimum(rng.zipf(1.3, length), bins + 9).astype(np.int32) - 2
    weights = rng.integers(-9, 9, length, np.int32)
    values = rng.standard_normal(length, np.float32)
    valid = (ids >= 0) & (ids < bins)
    cases: dict[str, tuple[jax.Array, np.ndarray]] = {
        "number_count": (
            jaxops.number_count(ids, bins, implementation=implementation),
            np.bincount(ids[valid], minlength=bins),
        ),
        "weights": (
            jaxops.number_count(ids, bins, weights=weights, implementation=implementation),
            np.bincount(ids[valid], weights[valid], minlength=bins),
        ),
        "histogram": (
            jaxops.histogram(values, bins, implementation=implementation),
            np.histogram(values, bins)[0],
        ),
    }
    if implementation in ("xla", "mosaic"):  # Triton has only the histogram kernel
        starts = np.flatnonzero(np.diff(ids, prepend=ids[0] - 1))
        counts = np.diff(starts, append=length)
        cases["run_length_encode"] = (
            jaxops.run_length_encode(ids, size=starts.size, implementation=implementation).counts,
            counts,
        )
        cases["run_length_decode"] = (
            jaxops.run_length_decode(ids[starts], counts, implementation=implementation),
            ids,
        )
        cases["group_by"] = (
            jaxops.group_by(ids, bins, implementation=implementation).order,
            np.argsort(np.where(valid, ids, bins), kind="stable"),
        )
    return (
        name for name, (actual, expected) in cases.items() if not np.array_equal(actual, expected)
    )


def main() -> int:
    versions = (f"{name} {metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    print(
        f"jaxops {jaxops.__version__}", *versions, f"Python {platform.python_version()}", sep=", "
    )
    device = jax.local_devices()[0]
    print(f"device: {device.device_kind} ({jax.device_count()} in all)")
    print(f"default implementation: {dispatch.DEFAULT_IMPLEMENTATION}")
    is_cuda = "cuda" in device.client.platform_version.lower()
    target = Target("cuda", GpuSpec.from_device(device)) if is_cuda else Target(device.platform)
    failed = False
    reasons = {k.name: dispatch.get_unavailable_reason(k, target) for k in histogram.KERNELS}
    for name, reason in {"xla": None, **reasons}.items():
        if reason:
            print(f"{name}: unavailable: {reason}")
        elif mismatches := list(_find_mismatches(name)):
            print(f"{name}: MISMATCH with NumPy in {', '.join(mismatches)}")
            failed = True
        else:
            print(f"{name}: ok")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
