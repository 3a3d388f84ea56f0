"""What the compaction kernel is asked to compute."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array


@dataclasses.dataclass(frozen=True)
class CompactionProblem:
    """Flags elements in each row of `keys`, and lists the first `size` flagged ones.

    The outputs, of which `output_types` names the requested ones, are:

    - `values`, `[row_count, size]`: the flagged elements, padded with `fill_value`.
    - `indices`, `[row_count, size]`: their indices, padded with `fill_index`.
    - `counts`, `[row_count, size]`: the distance to the next flagged or masked element, or to the
      end of the row; padded with 0. With a mask, it is defined only if `uses_previous`.
    - `inverse`, `[row_count, row_length]`: the number of flags up to each element, less 1; or -1 if
      the element is masked.
    - `flag_count`, `[row_count]`.
    """

    keys: Array  # [row_count, row_length]
    mask: Array | None  # as `keys`; a masked element is never flagged
    values: Array | None  # as `keys`; None to list the keys themselves
    fill_value: Array  # [row_count] or [1]
    compute_flags: Callable[[Array, Array | None], Array]  # of a key and the previous key
    uses_previous: bool  # if so, an element with no unmasked predecessor is always flagged
    size: int
    fill_index: int
    output_types: dict[str, jax.ShapeDtypeStruct]

    @property
    def row_count(self) -> int:
        return self.keys.shape[0]

    @property
    def row_length(self) -> int:
        return self.keys.shape[1]

    def requests(self, *output_names: str) -> bool:
        """Whether any of `output_names` is requested."""
        return not self.output_types.keys().isdisjoint(output_names)
