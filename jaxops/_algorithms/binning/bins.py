"""Computes the bins that a histogram's validated arguments describe."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning.derivatives import attach_derivatives
from jaxops._algorithms.binning.lookup import plan_lookup
from jaxops._algorithms.binning.min_max import Column, compute_min_max
from jaxops._algorithms.binning.operation import (
    BinOperands,
    Bins,
    ExclusiveEdges,
    TableSpec,
    compute_table,
)
from jaxops._algorithms.binning.table import LookupSpec
from jaxops._core import invalid_values
from jaxops._core.deferred import call_deferred
from jaxops._core.dispatch import ImplementationRequest
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.sizes import is_static


class BinSpec(NamedTuple):
    """The static part of a description of bins."""

    bin_count: int
    has_edges: bool = False
    uses_data_range: bool = False  # True also if that depends on traced bounds
    error_message: str | None = None  # set if the description is traced, and so not validated
    lookup: LookupSpec | None = None  # the fast path, if not the arithmetic estimate
    has_fast_path: bool | None = None  # None if only the table knows
    exclusive_edges: ExclusiveEdges = "last"
    request: ImplementationRequest | None = None  # as in `TableSpec`

    def add_lookup(self, element_count: int, request: ImplementationRequest | None = None) -> Self:
        """Plans a lookup table for traced edges, if `element_count` repays building it."""
        lookup = plan_lookup(self.bin_count)
        if not self.has_edges or self.has_fast_path is not None or lookup is None:
            return self
        is_large = is_static(element_count) and element_count >= 4 * lookup.entry_count
        return self._replace(lookup=lookup, request=request) if is_large else self


class BinArrays(NamedTuple):
    """The dynamic part. A concrete bound is a `DoubleDouble`'s words, a traced one a scalar."""

    edges: Array | None = None
    min: Array | None = None
    max: Array | None = None
    constants: Bins | None = None  # replaces the other fields: see `precompute_bins`


def create_table_spec(
    spec: BinSpec, operands: BinOperands, data_dtype: np.dtype, width_dtype: np.dtype | None
) -> TableSpec:
    if operands.edges is not None:
        edge_dtype = operands.edges.dtype
    elif floats.is_float(data_dtype):
        edge_dtype = np.dtype(f"f{sort_keys.get_key_dtype(data_dtype).itemsize}")
    else:
        edge_dtype = np.dtype(np.float64)
    return TableSpec(
        spec.bin_count,
        data_dtype,
        edge_dtype,
        width_dtype,
        spec.lookup,
        spec.exclusive_edges,
        spec.request,
    )


def compute_bins(
    spec: BinSpec,
    arrays: BinArrays,
    data: Column,
    width_dtype: np.dtype | None = None,
    min_max_keys: Array | None = None,
) -> Bins:
    """The bins for `data`. Traced in a jitted implementation."""
    data_dtype = data.points.dtype
    if arrays.constants is not None:
        # `jit_implementation` narrows a 64-bit table whose entries all fit 32 bits.
        table = arrays.constants.table.astype(sort_keys.get_key_dtype(data_dtype))
        return arrays.constants._replace(table=table)
    if spec.uses_data_range and min_max_keys is None:
        is_required = None
        if arrays.min is not None and arrays.max is not None:
            is_required = jnp.all(arrays.min == 0) & jnp.all(arrays.max == 0)
        min_max_keys = compute_min_max(data, is_required)
    operands = BinOperands(*arrays[:3], min_max_keys if spec.uses_data_range else None)
    table_spec = create_table_spec(spec, operands, data_dtype, width_dtype)
    bins = call_deferred(compute_table, table_spec, jax.lax.stop_gradient(operands))
    edges, widths = attach_derivatives((bins.edges, bins.widths), operands, data)
    if spec.error_message is None or bins.is_invalid is None:
        return Bins(bins.table, edges, None, widths)
    is_invalid = invalid_values.report_invalid(bins.is_invalid, spec.error_message)
    is_invalid = invalid_values.reduce_invalid(is_invalid, data.axis_name)
    return Bins(bins.table, invalid_values.fill_invalid(is_invalid, edges), is_invalid, widths)
