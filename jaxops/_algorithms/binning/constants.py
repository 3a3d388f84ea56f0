"""Computes concrete bins on the host, with the same code in NumPy.

The program then holds a constant table: no 64-bit arithmetic, and no conditional on the fast path.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxops._algorithms.binning.bins import BinArrays, Bins, BinSpec, create_table_spec
from jaxops._algorithms.binning.lookup import plan_lookup
from jaxops._algorithms.binning.operation import BinOperands, compute_table
from jaxops._algorithms.binning.table import TableHeader

_MAX_CONSTANT_BIN_COUNT = 2**18  # a larger table would slow compilation down
_MAX_LOOKUP_STEP_COUNT = 4

type _Contents = tuple[bytes, np.dtype] | None


def precompute_bins(
    spec: BinSpec,
    arrays: BinArrays,
    data_dtype: np.dtype,
    width_dtype: np.dtype | None = None,
    with_edges: bool = False,
) -> tuple[BinSpec, BinArrays]:
    """Replaces `arrays` with the bins that they describe, if those are known while tracing."""
    if spec.uses_data_range or spec.error_message or spec.bin_count > _MAX_CONSTANT_BIN_COUNT:
        return spec, arrays
    contents = [
        None
        if x is None
        else ((x if isinstance(x, np.ndarray) else jax.device_get(x)).tobytes(), x.dtype)
        for x in (arrays.edges, arrays.min, arrays.max)
    ]
    spec, bins = _compute_on_host(spec, data_dtype, width_dtype, *contents)
    edges: Any = bins.edges if with_edges else None  # an unused argument would cost a transfer
    return spec, BinArrays(constants=bins._replace(edges=edges))


@functools.lru_cache(maxsize=64)
def _compute_on_host(
    spec: BinSpec, data_dtype: np.dtype, width_dtype: np.dtype | None, *contents: _Contents
) -> tuple[BinSpec, Bins]:
    operands = BinOperands(*(x and np.frombuffer(*x) for x in contents))  # type: ignore[arg-type]
    candidates = [spec]  # the estimate needs one gather, and a lookup at least two
    if spec.has_edges and (lookup := plan_lookup(spec.bin_count)):
        step_counts = range(1, _MAX_LOOKUP_STEP_COUNT + 1)
        candidates += [spec._replace(lookup=lookup._replace(step_count=n)) for n in step_counts]
    for candidate in (*candidates, spec):
        table_spec = create_table_spec(candidate, operands, data_dtype, width_dtype)
        with np.errstate(all="ignore"):
            outputs = compute_table(table_spec, operands)
        header = TableHeader.read(outputs.table.__getitem__)
        if header.has_fast_path or len(candidates) == 1:
            break
    lookup = candidate.lookup and candidate.lookup._replace(
        is_logarithmic=bool(header.is_logarithmic)
    )
    spec = spec._replace(lookup=lookup, has_fast_path=bool(header.has_fast_path))
    return spec, outputs._replace(is_invalid=None)
