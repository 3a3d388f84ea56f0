"""The jitted implementation of `tree.quantile`: each pass of radix select counts every leaf."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxops._algorithms.histogram.operation import Histogram
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._algorithms.radix_select.bin_mappers import DigitMapper
from jaxops._algorithms.radix_select.passes import run_passes
from jaxops._algorithms.radix_select.problem import RankedElements, RankSpec
from jaxops._algorithms.radix_select.ties import TiedArrays, average_over_ties
from jaxops._core import dispatch, tracing
from jaxops._core.operation import AxisName, AxisSpec
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._ops.quantiles.interpolation import is_nonzero_tangent
from jaxops._ops.quantiles.rows import QuantileSpec, evaluate_quantiles
from jaxops._ops.tree.leaves import map_leaves


def get_common_dtype(leaves: list[Array]) -> np.dtype:
    """Mixed integers promote as in NumPy. Other mixtures are float32, unless a leaf has 64 bits."""
    dtypes = {x.dtype for x in leaves}
    if len(dtypes) == 1 or all(dtype.kind in "iu" for dtype in dtypes):
        return np.result_type(*dtypes)
    return np.dtype(np.float64 if any(dtype.itemsize == 8 for dtype in dtypes) else np.float32)


@tracing.jit_implementation(0)
def compute_quantiles(spec: QuantileSpec, leaves: list[Array], q: Array) -> Array:
    options = spec.options
    dispatch.log_algorithm(options.request.op, "radix-select", f"counts {len(leaves)} leaves")

    def select(rank_spec: RankSpec, q: Array) -> tuple[RankedElements, None]:
        return _select_ranks(rank_spec, options.axis_name, leaves, lax.stop_gradient(q)), None

    count_dtype = options.get_count_dtype((sum(x.size for x in leaves),))
    return evaluate_quantiles(spec, count_dtype, q, select).values


def _reduce_all_axes(x: Array) -> AxisSpec:
    return AxisSpec(x.ndim, tuple(range(x.ndim)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _select_ranks(
    spec: RankSpec, axis_name: AxisName, leaves: list[Array], parameters: Array
) -> RankedElements:
    dtype = get_common_dtype(leaves)

    def count_digits(mapper: DigitMapper, table: Array) -> Array:
        mappers = (dataclasses.replace(mapper, dtype=dtype),)
        histogram = Histogram(mappers, spec.count_dtype, spec.request)

        def count_leaf(x: Array) -> Array:
            tables = (lax.broadcast_to_rank(table, x.ndim + 1),)
            operands = HistogramOperands((x[..., None],), tables, ())
            return apply_operation(histogram, operands, _reduce_all_axes(x)).sums

        counts = sum(x.sum(0, spec.count_dtype) for _, x in map_leaves(count_leaf, leaves))
        return jnp.asarray(counts if axis_name is None else lax.psum(counts, axis_name))

    sizes = len(leaves), sum(x.size for x in leaves) // len(leaves)
    # A derivative rule calls this outside the context in which its operands were made.
    has_wide_arrays = 8 in (spec.count_dtype.itemsize, dtype.itemsize)
    with jax.enable_x64(jax.enable_x64.value or has_wide_arrays), tracing.use_standard_promotion():
        return run_passes(spec, dtype, sizes, 0, parameters, count_digits)


@functools.partial(_select_ranks.defjvp, symbolic_zeros=True)
@jax.enable_x64(True)  # the common dtype may be float64 although x64 is off
def _compute_selection_jvp(
    spec: RankSpec,
    axis_name: AxisName,
    primals: tuple[list[Array], Array],
    tangents: tuple[list[Array], Array],
) -> tuple[RankedElements, RankedElements]:
    selected = _select_ranks(spec, axis_name, *primals)
    tangent = RankedElements(*(zero_from_primal(y, symbolic_zeros=True) for y in selected))
    if not floats.is_float(dtype := selected.values.dtype):
        return selected, tangent
    parts = [
        TiedArrays(
            floats.promote(lax.stop_gradient(x), dtype),
            None,
            t if is_nonzero_tangent(t) else jnp.zeros((1,) * x.ndim, np.float32),
        )
        for x, t in zip(primals[0], tangents[0], strict=True)
    ]
    axes = tuple(map(_reduce_all_axes, primals[0]))
    means = average_over_ties(spec.request, axes, axis_name, parts, selected.values)
    return selected, tangent._replace(values=means)
