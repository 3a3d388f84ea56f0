"""Histograms and quantiles of a pytree."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.binning.constants import precompute_bins
from jaxops._core import tracing, validation
from jaxops._core.operation import AxisName
from jaxops._numerics import floats
from jaxops._ops.counting.arguments import validate_row_options
from jaxops._ops.histograms.arguments import validate_bins
from jaxops._ops.quantiles.api import validate_q_and_method
from jaxops._ops.quantiles.position import INTERPOLATING_METHODS, Method
from jaxops._ops.quantiles.rows import QuantileSpec
from jaxops._ops.tree.histograms import count_leaves
from jaxops._ops.tree.quantiles import compute_quantiles, get_common_dtype


class Histogram(NamedTuple):
    """One leaf's result of `tree.histogram`."""

    counts: Array  # [bins]
    edges: Array  # [bins + 1]


def histogram(
    tree: Any,
    bins: int | ArrayLike | Sequence[float] = 100,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Any:
    """The `histogram` and the edges of each leaf. An automatic range is that leaf's own.

    Leaves of one size and dtype share a compiled program, so more layers add little compile time.
    On a mesh they must also have one shape, and are not gathered.

    Args:
      tree: A pytree of integer or float arrays.
      bins, min, max, axis_name, implementation, name: As for `histogram`.

    Returns:
      `tree` with a `Histogram(counts, edges)` in place of each leaf.

    Examples:
      >>> result = jaxops.tree.histogram({"w": jnp.array([1.0, 2.0, 5.0]), "b": jnp.zeros(2)}, 2)
      >>> result["w"].counts.tolist(), result["w"].edges.tolist()
      ([2, 1], [1.0, 3.0, 5.0])
    """
    op = "tree.histogram"
    leaves = list(map(tracing.narrow_integers, _validate_leaves(op, tree)))
    options = validate_row_options(op, 1, None, axis_name, implementation)
    for leaf in leaves:
        length = options.get_row_length((leaf.size,))
        validation.check_count_fits_dtype(op, "tree", length, tracing.get_default_int())
    spec, arrays = validate_bins(op, bins, min, max)
    dtypes, specs, bin_arrays = dict.fromkeys(x.dtype for x in leaves), {}, {}
    for dtype in dtypes:
        specs[dtype.name], bin_arrays[dtype.name] = precompute_bins(spec, arrays, dtype, None, True)
    count: Any = functools.partial(count_leaves, options, tuple(specs.items()))
    if not all(map(floats.is_float, dtypes)):  # the edges of integers are float64
        count = functools.partial(tracing.call_with_x64, count)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(*leaves):
        return jax.tree.structure(tree).unflatten(Histogram(*x) for x in count(leaves, bin_arrays))


def quantile(
    tree: Any,
    q: ArrayLike | Sequence[float],
    *,
    method: Method = "linear",
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """The exact `quantile` of all elements of all leaves, which are not concatenated or gathered.

    Args:
      tree: A pytree of integer or float arrays. Mixed integer dtypes promote as in NumPy. Other
        mixtures are compared in float32, or in float64 if a leaf has 64 bits.
      q, method, axis_name, implementation, name: As for `quantile`.

    Returns:
      The quantiles, with the shape of `q`.

    Examples:
      >>> jaxops.tree.quantile({"w": jnp.array([[1.0, 9.0]]), "b": jnp.array([4.0])}, 0.5)
      Array(4., dtype=float32)
    """
    op = "tree.quantile"
    leaves = _validate_leaves(op, tree) or [jax.numpy.zeros(0, np.float32)]
    encoded_q, dtype = validate_q_and_method(op, q, method), get_common_dtype(leaves)
    is_float, interpolates = floats.is_float(dtype), method in INTERPOLATING_METHODS
    if not (is_float or interpolates) and all(0 in x.shape for x in leaves):
        raise ValueError(
            f"{op}: `tree` needs an element for an integer result, got only empty leaves. "
            "Convert them to a float dtype to get NaN."
        )
    options = validate_row_options(op, 1, None, axis_name, implementation)
    float_dtype = dtype if is_float else tracing.get_float_for_integers(dtype)
    compute = functools.partial(compute_quantiles, QuantileSpec(options, method, (), float_dtype))
    with tracing.name_scope(name), tracing.allow_parameter_transfers(*leaves):
        if dtype.itemsize == 8:
            call = tracing.call_with_x64 if is_float else tracing.call_with_wide_results
            return call(compute, leaves, encoded_q)
        return compute(leaves, encoded_q)


def _validate_leaves(op: str, tree: Any) -> list[Array]:
    def validate_leaf(path: Any, leaf: Any) -> Array:
        if type(leaf) in (int, float):  # such as a step count; `jit` would convert it likewise
            leaf = np.asarray(leaf, jax.dtypes.canonicalize_dtype(type(leaf)))
        name = f"tree{jax.tree_util.keystr(path)}"
        return validation.validate_array(op, name, leaf, validation.NUMBER_KINDS)

    return [validate_leaf(*pair) for pair in jax.tree.leaves_with_path(tree)]
