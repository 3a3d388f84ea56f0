"""An operation is what the primitive runs: a function of rows, like a NumPy generalised ufunc.

Every operand starts with the same number of outer axes, which broadcast. Each is a batch axis or a
reduction axis. The trailing axes of an operand or output are its core axes, and are never sharded.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gpu_spec import GpuSpec

type AxisName = Hashable | tuple[Hashable, ...]
# The core shape and dtype of each output, by field name.
type OutputTypes = dict[str, jax.ShapeDtypeStruct]


class Target(NamedTuple):
    """What an operation is being lowered for."""

    platform: str
    gpu: GpuSpec | None = None  # None unless an NVIDIA GPU is known
    is_unpartitioned: bool = True  # if False, XLA will partition whatever the operation emits
    has_static_shapes: bool = True  # False for the symbolic dimensions of `jax.export`

    @property
    def uses_cpu_implementation(self) -> bool:
        return self.platform == "cpu" and self.is_unpartitioned and self.has_static_shapes

    @property
    def uses_symbolic_blocks(self) -> bool:
        """Whether only symbolic dimensions rule out the CPU implementation."""
        return self.platform == "cpu" and self.is_unpartitioned and not self.has_static_shapes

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
    target: Target
    axes: AxisSpec
    # The outputs that the program uses. `compute_outputs` may return None for the others.
    requested_outputs: tuple[str, ...]


class Operation[Operands, Outputs](abc.ABC):
    """`Operands` is a NamedTuple of pytrees, and `Outputs` a NamedTuple of optional arrays.

    Subclasses are frozen dataclasses. An operation is a parameter of the primitive, and its `repr`
    identifies it in compilation caches, so that must not contain a memory address.
    """

    output_class: ClassVar[type]
    # False for operations composed of XLA ops that the partitioner handles well.
    runs_per_shard: ClassVar[bool] = True
    # Whether the outputs are piecewise constant in every operand but `linear_operand`. If not, the
    # caller gives the derivative with `jax.custom_jvp`; a tangent that reaches it is an error.
    is_piecewise_constant: ClassVar[bool] = False

    @abc.abstractmethod
    def get_output_types(self, operands: Operands) -> OutputTypes:
        """Omits the outputs that are None. Only the shapes and dtypes of `operands` are valid."""

    @abc.abstractmethod
    def compute_outputs(self, context: LoweringContext, operands: Operands) -> Outputs:
        """Traced during lowering, with x64 on."""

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
        self, context: LoweringContext, operands: Operands, axis_name: AxisName
    ) -> Outputs:
        """Replaces `compute_outputs` and `reduce_shards` if a reduction axis is partitioned.

        Its collectives are outside any primitive, so it passes `context.target` to
        `apply_operation` for the work on its own shard.
        """
