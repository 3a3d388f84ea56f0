"""Sorting elements into groups, for mixture-of-experts dispatch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._algorithms.sort.counting import CountingSortOutputs
from jaxops._core import dispatch, tracing, validation
from jaxops._ops.grouping.alignment import AlignmentSpec, align_to_blocks, get_max_block_count
from jaxops._ops.grouping.groups import group_ids


class Groups(NamedTuple):
    """The result of `group_by`."""

    order: Array  # flat indices: kept elements by group, then dropped ones, each in input order
    inverse: Array  # each element's index in `order`
    sizes: Array  # [num_groups]: kept elements
    rank: Array  # each element's index in its group, or -1 if it was dropped


class AlignedGroups(NamedTuple):
    """The result of `align_groups`."""

    order: Array  # flat indices of the kept elements by group, with -1 as padding
    inverse: Array  # each element's index in `order`, or -1 if it was dropped
    offsets: Array  # [num_groups + 1]: where each group starts in `order`, and where the last ends
    block_groups: Array  # the group of each block of `order`, or -1


def group_by(
    ids: ArrayLike,
    num_groups: int,
    *,
    capacity: ArrayLike | Sequence[int] | None = None,
    where: ArrayLike | None = None,
    implementation: str | None = None,
    name: str | None = None,
) -> Groups:
    """Sorts the flattened ids stably, dropping those out of range or beyond a group's capacity.

    Args:
      ids: Integer or boolean ids, of any shape.
      num_groups: The number of groups. Static.
      capacity: The maximum size of a group: one integer, or one per group. It may be traced.
        Earlier elements win, so for `[tokens, k]` ids, pass `ids.T` to make every first choice win
        over every second choice.
      where: A boolean mask that broadcasts to `ids`. A masked element is dropped, and takes none of
        its group's capacity.
      implementation: "auto", "xla" or "mosaic". The default is `JAXOPS_IMPLEMENTATION`, or "auto".
      name: A `jax.named_scope` for profiles and HLO.

    Returns:
      `Groups(order, inverse, sizes, rank)`. `inverse` and `rank` have the shape of `ids`, and
      `sizes` is what `jax.lax.ragged_dot` takes.

    Examples:
      >>> groups = jaxops.group_by(jnp.array([1, 0, 1, -1, 1]), 2, capacity=2)
      >>> groups.order.tolist(), groups.sizes.tolist(), groups.rank.tolist()
      ([1, 0, 2, 3, 4], [1, 2], [0, 0, 1, -1, -1])
    """
    op = "group_by"
    ids = validation.validate_array(op, "ids", ids, validation.ID_KINDS)
    num_groups = validation.validate_size(op, "num_groups", num_groups)
    validation.check_count_fits_dtype(op, "ids", ids.size, tracing.get_default_int())
    where = validation.validate_broadcastable(op, "where", where, ("bool",), ids.shape)
    error_message = None
    if capacity is not None:
        capacity = _validate_capacity(capacity, num_groups)
        error_message = validation.validate_non_negative(op, "capacity", capacity)
    request = dispatch.create_request(op, implementation)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(ids):
        return Groups(*group_ids(request, num_groups, error_message, ids, capacity, where))


def _validate_capacity(capacity: Any, num_groups: int) -> Array:
    if isinstance(capacity, int):
        capacity = min(capacity, validation.get_integer_range(tracing.get_default_int())[1])
    capacity = validation.validate_array_like("group_by", "capacity", capacity, ("integer",))
    if capacity.shape not in ((), (num_groups,)):
        raise ValueError(
            f"group_by: `capacity` must have shape () or ({num_groups},), got {capacity.shape}. "
            "Pass one integer, or one per group."
        )
    return capacity


def align_groups(
    groups: Groups, block_size: int, *, implementation: str | None = None, name: str | None = None
) -> AlignedGroups:
    """Starts each group at a multiple of `block_size`, as grouped matmul kernels require.

    Args:
      groups: The result of `group_by`. Use `jax.vmap` for a batch of them.
      block_size: The number of elements in a block. Static.
      implementation, name: As for `group_by`.

    Returns:
      `AlignedGroups(order, inverse, offsets, block_groups)`. The length of `order` is the largest
      multiple of `block_size` that any ids of this shape can need. An empty group has no block.

    Examples:
      >>> groups = jaxops.group_by(jnp.array([2, 0, 2, -1, 2]), 3)
      >>> aligned = jaxops.align_groups(groups, 2)
      >>> aligned.order.tolist(), aligned.inverse.tolist()
      ([1, -1, 0, 2, 4, -1, -1, -1], [2, 0, 3, -1, 4])
      >>> aligned.offsets.tolist(), aligned.block_groups.tolist()
      ([0, 2, 2, 6], [0, 2, 2, -1])
    """
    op = "align_groups"
    if not isinstance(groups, Groups):
        raise TypeError(
            f"{op}: `groups` must be a `Groups`, got {type(groups).__name__}. "
            "Pass the result of `group_by`."
        )
    order, inverse, sizes, rank = fields = CountingSortOutputs(
        *(validation.validate_array(op, "groups", x, ("integer",)) for x in groups)
    )
    if sizes.ndim != 1 or order.shape != (inverse.size,) or rank.shape != inverse.shape:
        raise ValueError(
            f"{op}: `groups` must come from one call of `group_by`, got shapes "
            f"{tuple(x.shape for x in fields)}. Map over a batch with `jax.vmap`."
        )
    block_size = validation.validate_size(op, "block_size", block_size, minimum=1)
    length = block_size * get_max_block_count(order.size, sizes.size, block_size)
    validation.check_output_size(
        op, "block_size", (length,), np.iinfo(tracing.get_default_int()).max - block_size
    )
    error_message = validation.validate_non_negative(op, "groups.sizes", sizes)
    spec = AlignmentSpec(block_size, error_message, dispatch.create_request(op, implementation))
    with tracing.name_scope(name):
        return AlignedGroups(*align_to_blocks(spec, fields))
