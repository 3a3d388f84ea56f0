"""Computes the bins that a histogram's validated arguments describe."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._algorithms.binning import min_max
from jaxops._algorithms.binning.derivatives import attach_derivatives
from jaxops._algorithms.binning.lookup import plan_lookup
from jaxops._algorithms.binning.operation import BinOperands, TableSpec, compute_table
from jaxops._algorithms.binning.table import LookupSpec
from jaxops._core import invalid_values
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import AxisName
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.scaled_float import ScaledFloat
from jaxops._numerics.sizes import is_static


class BinSpec(NamedTuple):
    """The static part of a description of bins."""

    bin_count: int
    has_edges: bool = False
    uses_data_range: bool = False  # True also if that depends on traced bounds
    error_message: str | None = None  # set if the description is traced, and so not validated
    lookup: LookupSpec | None = None  # the fast path, if not the arithmetic estimate
    has_fast_path: bool | None = None  # None if only the table knows

    def add_lookup(self, element_count: int) -> Self:
        """Plans a lookup table for traced edges, if `element_count` repays building it."""
        lookup = plan_lookup(self.bin_count)
        if not self.has_edges or self.has_fast_path is not None or lookup is None:
            return self
        is_large = is_static(element_count) and element_count >= 4 * lookup.entry_count
        return self._replace(lookup=lookup) if is_large else self


class Bins(NamedTuple):
    table: Array
    edges: Array | None  # filled if `is_invalid`
    is_invalid: Array | None  # None if the description was validated
    widths: ScaledFloat | None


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
    return TableSpec(spec.bin_count, data_dtype, edge_dtype, width_dtype, spec.lookup)


def compute_bins(
    spec: BinSpec,
    arrays: BinArrays,
    points: Array,
    where: Array | None = None,
    axis_name: AxisName = None,
    width_dtype: np.dtype | None = None,
    min_max_keys: Array | None = None,
    column_index: int = 0,
) -> Bins:
    """The bins for one column of `points`. Traced in a jitted implementation."""
    data_dtype = points.dtype
    if arrays.constants is not None:
        # `jit_implementation` narrows a 64-bit table whose entries all fit 32 bits.
        table = arrays.constants.table.astype(sort_keys.get_key_dtype(data_dtype))
        return arrays.constants._replace(table=table)
    operands = BinOperands(arrays.edges, arrays.min, arrays.max)
    if spec.uses_data_range and min_max_keys is not None:
        operands = operands._replace(min_max_keys=min_max_keys)
    elif spec.uses_data_range:
        is_required = None
        if arrays.min is not None and arrays.max is not None:
            is_required = jnp.all(arrays.min == 0) & jnp.all(arrays.max == 0)
        keys = min_max.compute_min_max(points, column_index, where, axis_name, is_required)
        operands = operands._replace(min_max_keys=keys)
    table_spec = create_table_spec(spec, operands, data_dtype, width_dtype)
    outputs = call_deferred(compute_table, table_spec, jax.lax.stop_gradient(operands))
    table, is_invalid = outputs.table, outputs.is_invalid
    edges, widths = attach_derivatives(
        (outputs.edges, outputs.widths), operands, points, column_index, where, axis_name
    )
    if spec.error_message is None:
        return Bins(table, edges, None, widths)
    is_invalid = invalid_values.report_invalid(is_invalid, spec.error_message)
    is_invalid = invalid_values.reduce_invalid(is_invalid, axis_name)
    edges = invalid_values.fill_invalid(is_invalid, edges)
    return Bins(table, edges, is_invalid, widths)
