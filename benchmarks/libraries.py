"""The libraries that provide baselines. Each is optional, and is imported on first use."""

import importlib
import importlib.util
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class LazyModule:
    def __init__(self, module_name):
        self._module_name = module_name

    def __getattr__(self, name):
        value = getattr(importlib.import_module(self._module_name), name)
        setattr(self, name, value)  # keeps the import out of later, timed calls
        return value


boost_histogram = LazyModule("boost_histogram")
cupy = LazyModule("cupy")
fast_histogram = LazyModule("fast_histogram")
paddle = LazyModule("paddle")
pandas = LazyModule("pandas")
torch = LazyModule("torch")


class Library(NamedTuple):
    module_name: str
    # Per platform, converts a NumPy array (CPU) or a JAX array (GPU) to the library's type.
    converters: dict[str, Callable[[Any], Any]]
    program_name: str | None = None  # required on the PATH

    def is_available(self, platform):
        return (
            platform in self.converters
            and importlib.util.find_spec(self.module_name) is not None
            and (self.program_name is None or shutil.which(self.program_name) is not None)
        )


LIBRARIES = {
    "jnp": Library("jax", {"cpu": jax.device_put, "gpu": lambda x: x}),
    "numpy": Library("numpy", {"cpu": np.asarray}),
    "torch": Library(
        "torch", {"cpu": lambda x: torch.from_numpy(x), "gpu": lambda x: torch.from_dlpack(x)}
    ),
    "paddle": Library("paddle", {"cpu": lambda x: paddle.to_tensor(x)}),
    "pandas": Library("pandas", {"cpu": lambda x: pandas.Series(x)}),
    "fast": Library("fast_histogram", {"cpu": np.asarray}),
    "boost": Library("boost_histogram", {"cpu": np.asarray}),
    "cupy": Library("cupy", {"gpu": lambda x: cupy.from_dlpack(x)}),
    "cub": Library("cupy", {"gpu": lambda x: cupy.from_dlpack(x)}, "nvcc"),
}


def get_library_name(baseline_name):
    return baseline_name.partition(" ")[0]


def get_available_baselines(workload, platform):
    return {
        name: function
        for name, function in workload.baselines.items()
        if LIBRARIES[get_library_name(name)].is_available(platform)
        and not name.endswith(" gpu" if platform == "cpu" else " cpu")
    }


def convert_to_numpy(outputs):
    """Returns the leaves of any library's `outputs`, as a list of NumPy arrays."""

    def convert(x):
        if hasattr(x, "cpu"):
            return x.cpu().numpy()
        return x.get() if hasattr(x, "get") else np.asarray(x)

    parts = list(outputs) if isinstance(outputs, tuple) else outputs  # PyTorch's named tuples
    return [convert(x) for x in jax.tree.leaves(parts)]
