"""An operation is what the primitive runs: a function of rows, like a NumPy generalised ufunc.

Every operand starts with the same number of outer axes, which broadcast. Each is a batch axis or a
reduction axis. The trailing axes of an operand or output are its core axes, and are never sharded.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu_spec import GpuSpec

type AxisName = Hashable | tuple[Hashable, ...]


class Target(NamedTuple):
    """What an operation is being lowered for."""

    platform: str
    gpu: GpuSpec | None = None  # None unless an NVIDIA GPU is known
    is_unpartitioned: bool = True  # if False, XLA will partition whatever the operation emits
    has_static_shapes: bool = True  # False for the symbolic dimensions of `jax.export`

    @property
    def is_single_cpu(self) -> bool:
        """Whether loops over blocks or scalars suit the target."""
        return self.platform == "cpu" and self.is_unpartitioned

    @property
    def uses_cpu_implementation(self) -> bool:
        return self.is_single_cpu and self.has_static_shapes

    @property
    def has_cheap_conditionals(self) -> bool:
        """On a GPU, the host waits for the predicate of each `cond` and `while_loop` of XLA."""
        return self.platform != "cuda"

    @property
    def flushes_subnormals(self) -> bool:
        return self.platform == "cpu"


@dataclasses.dataclass(frozen=True)
class AxisSpec:
    """The outer axes of an operation's operands."""

    rank: int = 0
    reduction_axes: tuple[int, ...] = ()

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.rank) if axis not in self.reduction_axes)

    def get_shape(self, operands: object) -> tuple[int, ...]:
        """The broadcast shape of the outer axes of a pytree of arrays."""
        return jnp.broadcast_shapes(*(x.shape[: self.rank] for x in jax.tree.leaves(operands)))

    def get_batch_shape(self, operands: object) -> tuple[int, ...]:
        return tuple(map(self.get_shape(operands).__getitem__, self.batch_axes))

    def get_row_length(self, operands: object) -> int:
        return math.prod(map(self.get_shape(operands).__getitem__, self.reduction_axes))

    def prepend_batch_axis(self) -> Self:
        return type(self)(self.rank + 1, tuple(axis + 1 for axis in self.reduction_axes))

    def map_rows[Operands, T](self, function: Callable[[Operands], T], operands: Operands) -> T:
        """Maps a function of one row's operands over the outer axes."""
        if not self.rank:
            return function(operands)
        size, inner_axes = self.get_shape(operands)[0], AxisSpec(self.rank - 1)
        in_axes = jax.tree.map(lambda x: 0 if x.shape[0] == size else None, operands)
        squeezed = jax.tree.map(lambda x: x if x.shape[0] == size else x[0], operands)
        return jax.vmap(lambda row: inner_axes.map_rows(function, row), (in_axes,))(squeezed)


class LoweringContext(NamedTuple):
    """Its methods convert between the batch axes and the one axis of rows that a kernel takes."""

    target: Target
    axes: AxisSpec
    batch_shape: tuple[int, ...]
    # The result of `get_output_types`, with None for each output that the program does not use.
    output_types: Any

    def flatten_rows(self, x: Array, allows_one_row: bool = False) -> Array:
        """`[row_count, *core_shape]`. If allowed, one row where all are equal, to save a launch."""
        outer_shape, core_shape = x.shape[: self.axes.rank], x.shape[self.axes.rank :]
        if not (allows_one_row and math.prod(outer_shape) == 1):
            x, outer_shape = jnp.broadcast_to(x, self.batch_shape + core_shape), self.batch_shape
        return x.reshape(math.prod(outer_shape), *core_shape)

    def get_row_output_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The used outputs that have elements, as `[row_count, *core_shape]` by field name."""
        return {
            name: jax.ShapeDtypeStruct((math.prod(self.batch_shape), *x.shape), x.dtype)
            for name, x in self.output_types._asdict().items()
            if x is not None and 0 not in self.batch_shape + x.shape
        }

    def unflatten_rows(self, rows: dict[str, Array]) -> Any:
        """The outputs, from arrays of `get_row_output_types`. Those not in `rows` are zeros."""
        zeros = jax.tree.map(
            lambda x: jnp.zeros(self.batch_shape + x.shape, x.dtype), self.output_types
        )
        return zeros._replace(**{k: x.reshape(getattr(zeros, k).shape) for k, x in rows.items()})


class Operation[Operands, Outputs](abc.ABC):
    """`Operands` and `Outputs` are pytrees of arrays.

    Subclasses are frozen dataclasses. An operation is a parameter of the primitive, and its `repr`
    identifies it in compilation caches, so that must not contain a memory address.
    """

    # False for operations composed of XLA ops that the partitioner handles well.
    runs_per_shard = True
    # Whether the outputs are piecewise constant in every operand but `linear_operand`. If not, the
    # caller gives the derivative with `jax.custom_jvp`; a tangent that reaches it is an error.
    is_piecewise_constant = False

    @abc.abstractmethod
    def get_output_types(self, operands: Operands) -> Any:
        """Maps the core shapes and dtypes of `operands` to those of `Outputs`."""

    @abc.abstractmethod
    def compute_outputs(self, context: LoweringContext, operands: Operands) -> Outputs:
        """Traced during lowering, with x64 on. An output that is not used may be None."""

    def reduce_shards(self, outputs: Outputs, axis_name: AxisName) -> Outputs:
        """Combines the outputs of shards that partition a reduction axis."""
        raise NotImplementedError(f"{type(self).__name__} has no reduction axis")

    @property
    def linear_operand(self) -> str | None:
        """The operand in which the only output is linear."""
        return None

    def transpose(self, axes: AxisSpec, cotangent: Array, operands: Operands) -> Array:
        """The cotangent of `linear_operand`, of which `operands` holds only the type."""
        raise NotImplementedError(f"{type(self).__name__} is not linear")


class CollectiveOperation[Operands, Outputs](Operation[Operands, Outputs]):
    """An operation whose shards communicate while it runs, not once at its end."""

    @abc.abstractmethod
    def compute_across_shards(
        self, axes: AxisSpec, operands: Operands, axis_name: AxisName, target: Target | None
    ) -> Outputs:
        """Replaces `compute_outputs` and `reduce_shards` if a reduction axis is partitioned.

        Its collectives are outside any primitive, so it passes `target` to
        `apply_operation` for the work on its own shard.
        """
