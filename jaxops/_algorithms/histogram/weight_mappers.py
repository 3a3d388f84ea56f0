"""Weight mappers map a tile of weights to the terms that a histogram accumulates."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from pallas_kernels.histogram.problem import Reduction


class WeightMapper(abc.ABC):
    """It may be part of an `Operation`, so it is a frozen dataclass."""

    reduction: Reduction = "sum"
    sums_per_bin = 1  # if 2, `select_second_sum` splits the terms

    @abc.abstractmethod
    def map_weights(self, weights: Array, bin_parameters: Any) -> Array:
        """`bin_parameters` has each element's entries of `HistogramOperands.bin_parameters`."""

    def select_second_sum(self, weights: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has one sum per bin")


@dataclasses.dataclass(frozen=True)
class ConvertWeights(WeightMapper):
    convert: Callable[[Array], Array]

    def map_weights(self, weights: Array, bin_parameters: Any) -> Array:
        return self.convert(weights)
