"""Counting integer ids."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.binning.min_max import get_id_range
from jaxops._core import tracing, validation
from jaxops._core.operation import AxisName
from jaxops._ops.counting.arguments import validate_count_arguments
from jaxops._ops.counting.counts import count_ids


def number_count(
    numbers: ArrayLike,
    upper_range: int,
    *,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis: validation.Axes = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Counts how often each id in `[0, upper_range)` occurs. Other ids, such as -1, are ignored.

    Args:
      numbers: Integer or boolean ids, of any shape.
      upper_range: The number of bins. Static.
      weights: Summed in place of 1; broadcasts to the input. Float weights give at least float32
        and are differentiable. Integer and bool weights give the default integer dtype.
      where: A boolean mask that broadcasts to the input. A masked element touches nothing.
      axis: The axis or axes to count over; all by default. The others lead the result.
      axis_name: Inside `shard_map` or a named `vmap`, the axis or axes to count across.
      implementation: "auto", "xla", "triton", "triton-interpret" or "mosaic". The default is
        `JAXOPS_IMPLEMENTATION`, or "auto".
      name: A `jax.named_scope` for profiles and HLO.

    Returns:
      The counts, `[..., upper_range]`.

    Examples:
      >>> jaxops.number_count(jnp.array([2, 0, 2, -1]), 3)
      Array([1, 0, 2], dtype=int32)
      >>> jaxops.number_count(jnp.array([[0, 0], [1, 0]]), 2, axis=1).tolist()
      [[2, 0], [1, 1]]
    """
    op = "number_count"
    numbers = validation.validate_array(op, "numbers", numbers, validation.ID_KINDS)
    sizes = (validation.validate_size(op, "upper_range", upper_range),)
    keywords = (weights, where, axis, axis_name, implementation)
    names = ("numbers", "upper_range")
    ids, arguments = validate_count_arguments(op, names, numbers, numbers.shape, sizes, *keywords)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(ids):
        return count_ids(sizes, arguments, ids).values


def bincount(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    where: ArrayLike | None = None,
    axis: validation.Axes = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Counts ids as `np.bincount` does, or with `length`, as `number_count` does.

    Args:
      x: Integer or boolean ids, of any shape.
      minlength: The minimum number of bins to return. It may not exceed `length`.
      length: The number of bins; static. Ids outside it are ignored. Without it `x` must be
        concrete, the largest id sets the length, and a negative id is an error.
      weights, where, axis, axis_name, implementation, name: As for `number_count`.

    Returns:
      The counts, `[..., length]`.

    Examples:
      >>> jaxops.bincount(jnp.array([1, 3, 1]))
      Array([0, 2, 0, 1], dtype=int32)
      >>> jaxops.bincount(jnp.array([1, 3, 1]), jnp.array([0.5, 1.0, 2.0]), length=2)
      Array([0. , 2.5], dtype=float32)
    """
    op = "bincount"
    x = validation.validate_array(op, "x", x, validation.ID_KINDS)
    minlength = validation.validate_size(op, "minlength", minlength)
    names, keywords = ("x", "length"), (weights, where, axis, axis_name, implementation)
    if length is None:
        validate_count_arguments(op, names, None, x.shape, (), *keywords)  # before any pass
        length = max(minlength, _infer_length(x, where))
    length = validation.validate_size(op, "length", length)
    if minlength and minlength > length:
        raise ValueError(
            f"{op}: `minlength` must not exceed `length`, got {minlength} and {length}. "
            "Pass only `length`."
        )
    x, arguments = validate_count_arguments(op, names, x, x.shape, (length,), *keywords)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(x):
        return count_ids((length,), arguments, x).values


def _infer_length(x: Array, where: ArrayLike | None) -> int:
    where = validation.validate_broadcastable("bincount", "where", where, ("bool",), x.shape)
    validation.check_concrete("bincount", "length", x, where)
    low, high = get_id_range(x, where)
    if low < 0:
        raise ValueError(
            f"bincount: `x` must not be negative, got {low}. Pass `length=` to ignore such ids."
        )
    return high + 1


def joint_count(
    ids: Sequence[ArrayLike],
    sizes: Sequence[int],
    *,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis: validation.Axes = None,
    axis_name: AxisName = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """Counts combinations of ids. An element is ignored if any of its ids is out of range.

    Args:
      ids: A tuple of integer or boolean arrays of one shape.
      sizes: The number of bins for each array. Static.
      weights, where, axis, axis_name, implementation, name: As for `number_count`.

    Returns:
      The counts, `[..., *sizes]`.

    Examples:
      A confusion matrix, with a padded label:

      >>> labels, predictions = jnp.array([0, 1, 1, -1]), jnp.array([0, 0, 1, 1])
      >>> jaxops.joint_count((labels, predictions), (2, 2)).tolist()
      [[1, 0], [1, 1]]
    """
    op = "joint_count"
    for argument, value in (("ids", ids), ("sizes", sizes)):
        if not isinstance(value, tuple | list):
            raise TypeError(
                f"{op}: `{argument}` must be a tuple, got {type(value).__name__}. "
                "Pass one entry for each dimension."
            )
    if not ids or len(ids) != len(sizes):
        raise ValueError(
            f"{op}: `ids` and `sizes` must have the same, positive length, got {len(ids)} and "
            f"{len(sizes)}. Pass one size for each array."
        )
    arrays = [validation.validate_array(op, "ids", x, validation.ID_KINDS) for x in ids]
    shapes = [x.shape for x in arrays]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{op}: `ids` must all have one shape, got {shapes}. Broadcast them first."
        )
    sizes = tuple(validation.validate_size(op, "sizes", size) for size in sizes)
    names, keywords = ("ids", "sizes"), (weights, where, axis, axis_name, implementation)
    arrays, arguments = validate_count_arguments(op, names, arrays, shapes[0], sizes, *keywords)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(*arrays):
        return count_ids(sizes, arguments, *arrays).values
