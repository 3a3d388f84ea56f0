"""The two types that a module in `cases/` uses: `Case` names a benchmark, `Workload` defines it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass
class Workload:
    """Input arrays, and the functions of them that are timed.

    Attributes:
      jaxops_function: If it accepts `implementation=`, the GPU benchmark times each one.
      baselines: The first word of a key is a name in `libraries.LIBRARIES`, and the function gets
        `arrays` in that library's type. Of "torch" and "torch sort", the faster is reported.
        A key that ends in " cpu" or " gpu" runs only on that platform.
        A baseline may return only a prefix of the outputs of `jaxops_function`.
      tolerance: The fraction of an output's L1 norm by which a baseline may differ.
      baseline_arrays: Replaces `arrays` for a library that needs another dtype.
      decode: Converts the outputs of `jaxops_function` for comparison. It is not timed.
    """

    arrays: tuple[np.ndarray, ...]
    jaxops_function: Callable[..., Any]
    baselines: dict[str, Callable[..., Any]]
    tolerance: float = 0.0
    baseline_arrays: dict[str, tuple[np.ndarray, ...]] = dataclasses.field(default_factory=dict)
    decode: Callable[[Any], Any] = lambda outputs: outputs

    @property
    def accepts_implementation(self):
        parameters = inspect.signature(self.jaxops_function).parameters.values()
        return any(p.name == "implementation" or p.kind == p.VAR_KEYWORD for p in parameters)


class Case:
    """The workload `builder(rng, n, **options)`.

    With a `repeat_count`, the builder gets `n // repeat_count`, and the GPU repeats each array
    of at least that size along axis 0: generating a GiB on the host would dominate the run time.
    """

    def __init__(self, builder, n, *, repeat_count=1, **options):
        self.builder, self.n, self.repeat_count, self.options = builder, n, repeat_count, options
        self.variants = {}

    def vary_config(self, kernel, **values_by_field):
        """Adds a variant of `kernel` for each value of each field of its config. Returns self."""
        for field, values in values_by_field.items():
            for value in values:
                config = dataclasses.replace(kernel.config, **{field: value})
                self.variants[f"{field}={value}"] = dataclasses.replace(kernel, config=config)
        return self

    @property
    def label(self):
        options = (f"{key}={value}".removeprefix("variant=") for key, value in self.options.items())
        return ", ".join([self.builder.__name__.removeprefix("build_"), f"n={self.n:,}", *options])

    def build_workload(self):
        return self.builder(np.random.default_rng(0), self.n // self.repeat_count, **self.options)

    def enable_x64(self):
        """Returns a context in which x64 is on if the `dtype` option has 64 bits."""
        return jax.enable_x64("64" in self.options.get("dtype", ""))


def are_outputs_close(expected, actual, tolerance):
    """Compares the flattened NumPy arrays that both lists have, by their L1 distance."""
    for a, b in zip(expected, actual, strict=False):
        if a.size != b.size:
            return False
        if not np.array_equal(a.ravel(), b.ravel()):
            a, b = (x.ravel().astype(np.float64) for x in (a, b))
            if not abs(a - b).sum() <= tolerance * max(abs(a).sum(), a.size):
                return False
    return True
