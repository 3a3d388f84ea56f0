"""Statistics of all arrays in a pytree, such as a model's parameters or gradients."""

from jaxops._ops.tree.api import Histogram, histogram, quantile

__all__ = ["Histogram", "histogram", "quantile"]
