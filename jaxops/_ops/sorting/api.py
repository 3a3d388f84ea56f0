"""Stable sorts in NumPy's order."""

from jax import Array
from jax.typing import ArrayLike

from jaxops._core import dispatch, tracing, validation
from jaxops._ops.sorting.rows import SortSpec, sort_along_axis


def sort(
    x: ArrayLike, axis: int | None = -1, *, descending: bool = False, name: str | None = None
) -> Array:
    """Sorts each row, stably. The result has the bit patterns of `x`, and is differentiable.

    NaN of either sign is the largest value, -0.0 ties with 0.0, and subnormals are values. Tied
    elements keep their order, also if `descending`. A sharded `axis` is gathered.

    Args:
      x: Bools, integers or floats.
      axis: The axis of the rows. None flattens `x`.
      descending: Whether the largest element comes first.
      name: A `jax.named_scope` for profiles and HLO.

    Examples:
      >>> jaxops.sort(jnp.array([2.0, jnp.nan, -1.0, 0.5])).tolist()
      [-1.0, 0.5, 2.0, nan]
    """
    x, spec = _validate_arguments("sort", x, axis, descending, "xla")
    with tracing.name_scope(name):
        return sort_along_axis(spec, x)


def argsort(
    x: ArrayLike,
    axis: int | None = -1,
    *,
    descending: bool = False,
    implementation: str | None = None,
    name: str | None = None,
) -> Array:
    """The indices along `axis` that sort each row, in the order of `sort`.

    Args:
      x, axis, descending, name: As for `sort`.
      implementation: As for `group_by`, whose kernel sorts bools and integers of up to 8 bits.

    Examples:
      >>> jaxops.argsort(jnp.array([1, 7, 3, 7]), descending=True).tolist()
      [1, 3, 2, 0]
    """
    x, spec = _validate_arguments("argsort", x, axis, descending, implementation)
    length = x.size if spec.axis is None else x.shape[spec.axis]
    validation.check_count_fits_dtype("argsort", "x", length, tracing.get_default_int())
    with tracing.name_scope(name):
        return sort_along_axis(spec._replace(index_dtype=tracing.get_default_int()), x)


def _validate_arguments(
    op: str, x: object, axis: int | None, descending: bool, implementation: str | None
) -> tuple[Array, SortSpec]:
    x = validation.validate_array(op, "x", x, validation.REAL_KINDS)
    return x, SortSpec(
        dispatch.create_request(op, implementation),
        None if axis is None else validation.validate_axis(op, axis, x.ndim),
        validation.validate_static_bool(op, "descending", descending),
    )
