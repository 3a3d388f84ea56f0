"""The input and output that the algorithms for elements at given ranks share."""

from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxops._core import dispatch


class RankMapper(Protocol):
    """Gives one row's ranks once its elements are counted. It is a frozen dataclass."""

    def get_rank_count(self, parameters: Array) -> int: ...

    def compute_ranks(self, parameters: Array, element_count: Array) -> Array:
        """`[..., rank_count]`, from 0, in the dtype of `element_count`. x64 is on."""


class RankSpec(NamedTuple):
    rank_mapper: RankMapper
    count_dtype: np.dtype  # holds the length of a row over all devices; with masses, int64
    request: dispatch.ImplementationRequest
    propagates_nan: bool = True  # if False, NaN is the largest value


class RankOperands(NamedTuple):
    x: Array
    mask: Array | None
    parameters: Array  # of the rank mapper, of size 1 along every reduction axis
    # From `convert_to_masses`. An element then stands for that many copies of itself.
    masses: Array | None = None


class RankedElements(NamedTuple):
    values: Array  # if NaN propagates, NaN for a row that has an unmasked one
    # Of unmasked elements. If it is 0, `values` is arbitrary; if `values` is NaN, it is arbitrary.
    element_count: Array
