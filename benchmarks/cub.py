"""The CUB baselines of `cub.cu`, as functions of CuPy arrays.

A `size` argument is the output's length, and must be at least the true number of outputs.
"""

import ctypes
import functools
import os
import pathlib

import numpy as np
from libraries import cupy

LIBRARY_PATH_VARIABLE = "JAXOPS_BENCHMARK_CUB"


def get_build_command(output_path):
    source_path = pathlib.Path(__file__).with_suffix(".cu")
    options = ["-O2", "-shared", "-Xcompiler=-fPIC", "-arch=native"]
    return ["nvcc", *options, source_path, "-o", output_path]


@functools.cache
def _load_library():
    return ctypes.CDLL(os.environ[LIBRARY_PATH_VARIABLE])


def _convert_argument(argument):
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return argument if isinstance(argument, int) else ctypes.c_void_p(argument.data.ptr)


def _call_entry_point(name, x, *arguments):
    entry_point = getattr(_load_library(), f"{name}_{x.dtype.name}")
    if error := entry_point(*map(_convert_argument, (x, *arguments)), x.size):
        raise RuntimeError(f"CUB's {name} returned CUDA error {error}")


def compute_even_histogram(x, bin_count, low, high):
    """`x` is uint8, int32 or float32."""
    counts = cupy.empty(bin_count, np.int32)
    _call_entry_point("histogram_even", x, counts, bin_count, float(low), float(high))
    return counts


def compute_range_histogram(x, edges):
    """`x` and `edges` are float32."""
    counts = cupy.empty(edges.size - 1, np.int32)
    _call_entry_point("histogram_range", x, counts, counts.size, edges)
    return counts


def encode_runs(x, size):
    """Returns the values and lengths of the runs of int32 `x`."""
    values, counts = cupy.empty(size, x.dtype), cupy.empty(size, np.int32)
    _call_entry_point("run_length_encode", x, values, counts, cupy.empty(1, np.int32))
    return values, counts


def select_indices(mask, size):
    indices = cupy.empty(size, np.int32)
    _call_entry_point("select_indices", mask, indices, cupy.empty(1, np.int32))
    return indices


def select_values(x, mask, size):
    """`x` is float32."""
    values = cupy.empty(size, x.dtype)
    _call_entry_point("select_values", x, mask, values, cupy.empty(1, np.int32))
    return values
