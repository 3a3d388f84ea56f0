"""The input and output that both selection algorithms share."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxops._core import dispatch
from jaxops._ops.quantiles.position import Method


class SelectionSpec(NamedTuple):
    method: Method
    count_dtype: np.dtype  # holds the length of a row, over all devices
    request: dispatch.ImplementationRequest


class SelectionOperands(NamedTuple):
    x: Array
    mask: Array | None
    q: Array  # as in `Position`, of size 1 along every reduction axis


class Selected(NamedTuple):
    # The elements of `Position.compute_ranks`; NaN if the row has an unmasked NaN.
    values: Array
    # Of unmasked elements. If it is 0, `values` is arbitrary; if `values` is NaN, it is arbitrary.
    element_count: Array
