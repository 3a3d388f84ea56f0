"""What the counting-sort kernel is asked to compute."""

import dataclasses

import jax
from jax import Array


@dataclasses.dataclass(frozen=True)
class CountingSortProblem:
    """Sorts each row of `ids` stably. It drops ids that are out of range or beyond a capacity.

    The outputs, of which `output_types` names the requested ones, are:

    - `order`, as `ids`: the indices of the kept ids by group, then those of the dropped ids.
    - `inverse`, as `ids`: the inverse permutation of `order`.
    - `sizes`, `[row_count, group_count]`: the number of kept ids.
    - `rank`, as `ids`: each id's index in its group, or -1 if it is dropped.
    """

    ids: Array  # [row_count, row_length]
    capacity: Array | None  # [row_count or 1, group_count or 1]; a negative one sets no limit
    group_count: int
    output_types: dict[str, jax.ShapeDtypeStruct]

    @property
    def row_count(self) -> int:
        return self.ids.shape[0]

    @property
    def row_length(self) -> int:
        return self.ids.shape[1]
