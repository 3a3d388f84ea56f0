"""Runs of equal neighbours."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import dispatch, tracing, validation
from jaxops._ops import slices
from jaxops._ops.runs import encoding
from jaxops._ops.runs.decoding import decode_rows


class Runs(NamedTuple):
    """The result of `run_length_encode`. Padding has count 0 and start equal to the row length."""

    values: Array  # [..., size]
    counts: Array  # [..., size]
    starts: Array  # [..., size]
    inverse: Array  # each element's run, or -1 if it is masked
    num_runs: Array  # [...]: the true number, even if it exceeds `size`


def run_length_encode(
    x: ArrayLike,
    *,
    size: int | None = None,
    where: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    name: str | None = None,
) -> Runs:
    """Finds the runs along the last axis. Leading axes are independent rows.

    Each NaN is its own run. -0.0 joins 0.0, and a run keeps its first value.

    Args:
      x: An array of any dtype.
      size: How many runs to return per row; static. The default, the row length, keeps them all.
        With a smaller one, later runs are cut off, and `num_runs` has their true number.
      where: A boolean mask that broadcasts to `x`. A masked element ends a run and joins none.
      fill_value: The value of padding.
      implementation: "auto", "xla" or "mosaic". The default is `JAXOPS_IMPLEMENTATION`, or "auto".
      name: A `jax.named_scope` for profiles and HLO.

    Returns:
      `Runs(values, counts, starts, inverse, num_runs)`.

    Examples:
      Greedy CTC decoding, with 0 as the blank:

      >>> ids = jnp.array([7, 7, 0, 7, 2, 2])
      >>> runs = jaxops.run_length_encode(ids, where=ids != 0, size=4)
      >>> runs.values.tolist(), runs.counts.tolist(), int(runs.num_runs)
      ([7, 7, 2, 0], [2, 1, 2, 0], 3)
    """
    op = "run_length_encode"
    x = validation.validate_array(op, "x", x)
    length = x.shape[-1] if x.ndim else 1
    validation.check_count_fits_dtype(op, "x", length, tracing.get_default_int())
    size = length if size is None else validation.validate_output_length(op, size, x.shape[:-1])
    where = validation.validate_broadcastable(op, "where", where, ("bool",), x.shape)
    fill_value = validation.validate_fill_value(op, fill_value, x.dtype, ())
    request = dispatch.create_request(op, implementation)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        values, starts, counts, inverse, num_runs = encoding.encode_rows(
            request, size, x, where, fill_value
        )
    return Runs(values, counts, starts, inverse, num_runs)


def unique_consecutive(
    x: ArrayLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    size: int | None = None,
    where: ArrayLike | None = None,
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    name: str | None = None,
) -> Any:
    """Keeps the first element of each run of equal elements.

    Each NaN is its own run. -0.0 joins 0.0.

    Args:
      x: An array of any dtype.
      return_inverse: Whether to return the run that each element belongs to.
      return_counts: Whether to return the length of each run.
      axis: The axis along which whole slices are compared. None flattens `x`.
      dtype: The integer dtype of the inverse and the counts.
      size: How many runs to return; static, and needed for traced `x` or `where`. Later runs are
        cut off, and missing ones are padded with `fill_value` and count 0. `run_length_encode`
        reports the true number.
      where: A boolean mask that broadcasts to `x`; or with `axis`, has one entry per slice. A
        masked element ends a run and joins none, and its inverse is -1.
      fill_value: The value of padding; broadcasts to a slice.
      implementation: "auto", "xla" or "mosaic". The default is `JAXOPS_IMPLEMENTATION`, or "auto".
      name: A `jax.named_scope` for profiles and HLO.

    Returns:
      The values; or if more was asked for, a tuple in the order values, inverse, counts.

    Examples:
      >>> x = jnp.array([1, 1, 2, 2, 2, 1])
      >>> [a.tolist() for a in jaxops.unique_consecutive(x, True, True)]
      [[1, 2, 1], [0, 0, 1, 1, 1, 2], [2, 3, 1]]
      >>> jax.jit(lambda x: jaxops.unique_consecutive(x, size=4, fill_value=-1))(x)
      Array([ 1,  2,  1, -1], dtype=int32)
    """
    op = "unique_consecutive"
    x = validation.validate_array(op, "x", x)
    keywords = (where, fill_value, axis, implementation, dtype)
    spec, arrays = slices.validate_slice_arguments(op, x, size, *keywords)
    spec = slices.request_outputs(spec, inverse=return_inverse, counts=return_counts)
    has_size = size is not None
    return slices.list_slices(encoding.find_runs, spec, arrays, has_size, name, counts_first=True)


def run_length_decode(
    values: ArrayLike,
    counts: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Repeats each value along the last axis, which inverts `run_length_encode`.

    Args:
      values: An array of any dtype, `[..., runs]`. Leading axes are independent rows.
      counts: How often to repeat each value: integers, which may be 0. `values` and `counts`
        broadcast against each other.
      size: The length of each output row; static, and needed for traced `counts`. Longer rows are
        cut off. The default is the largest sum of a row of `counts`.
      fill_value: The value that pads shorter rows.
      implementation, name: As for `run_length_encode`.

    Returns:
      The decoded rows, `[..., size]`. They are differentiable in `values`.

    Examples:
      >>> values, counts = jnp.array([7, 3, 2]), jnp.array([2, 0, 1])
      >>> jaxops.run_length_decode(values, counts).tolist()
      [7, 7, 2]
      >>> jaxops.run_length_decode(values, counts, size=5, fill_value=-1).tolist()
      [7, 7, 2, -1, -1]
    """
    op = "run_length_decode"
    values = validation.validate_array(op, "values", values)
    counts = validation.validate_array_like(op, "counts", counts, ("integer",))
    shape = validation.broadcast_shapes(op, "`values` and `counts`", values.shape, counts.shape)
    if not shape:
        raise ValueError(
            f"{op}: `values` or `counts` must have an axis of runs, got shape (). "
            "Pass `values[None]`."
        )
    validation.check_count_fits_dtype(op, "values", shape[-1], tracing.get_default_int())
    fill_value = validation.validate_fill_value(op, fill_value, values.dtype, ())
    error_message = validation.validate_non_negative(op, "counts", counts)
    if size is None:
        validation.check_concrete(op, "size", counts)
        # Float64 is exact for every valid size, and does not wrap around for the others.
        row_sums = np.broadcast_to(jax.device_get(counts), shape).sum(-1, np.float64)
        size = int(row_sums.max(initial=0))
    size = validation.validate_output_length(op, size, shape[:-1])
    with tracing.name_scope(name), tracing.allow_parameter_transfers(values):
        return decode_rows(
            dispatch.create_request(op, implementation),
            size,
            error_message,
            values,
            counts,
            fill_value,
        )
