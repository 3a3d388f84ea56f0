"""Runs an operation on each shard, then reduces the shards' outputs along the reduction axes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core import compat, tracing
from jaxops._core.operation import AxisName, AxisSpec

type _Function = Callable[..., Sequence[Array]]
type _ArrayType = ShapedArray | jax.ShapeDtypeStruct


class ShardProgram(NamedTuple):
    """An operation as functions of flat lists."""

    axes: AxisSpec
    compute_shard: _Function
    # Replaces `compute_shard` if the named mesh axes partition a reduction axis.
    compute_across_shards: Callable[[Sequence[Array], AxisName], Sequence[Array]]


class _Partitioning:
    """Maps each outer axis to the mesh axes that partition it.

    If `operands` conflict, the lowest operand index takes precedence.
    """

    def __init__(self, axes: AxisSpec, operands: Sequence[_ArrayType]) -> None:
        self.axes = axes
        self.mesh_axes: list[tuple[Hashable, ...]] = [()] * axes.rank
        for x in operands:
            for axis, entry in enumerate(x.sharding.spec.partitions[: axes.rank]):
                names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
                # XLA pads uneven shards with arbitrary values, which would be counted.
                is_even = x.shape[axis] % math.prod(x.sharding.mesh.shape[n] for n in names) == 0
                is_unassigned = set(names).isdisjoint(sum(self.mesh_axes, ()))
                if x.shape[axis] != 1 and is_even and is_unassigned and not self.mesh_axes[axis]:
                    self.mesh_axes[axis] = names

    def get_operand_spec(self, x: _ArrayType) -> P:
        outer = zip(self.mesh_axes, x.shape, strict=False)
        core = [None] * (len(x.shape) - self.axes.rank)
        return P(*(names if names and size != 1 else None for names, size in outer), *core)

    @property
    def output_spec(self) -> P:
        return P(*(self.mesh_axes[axis] or None for axis in self.axes.batch_axes))

    def build_shard_function(self, program: ShardProgram) -> _Function:
        axis_name = sum((self.mesh_axes[axis] for axis in self.axes.reduction_axes), ())

        def compute_and_reduce(*operands: Array) -> list[Array]:
            # XLA may call this on its own thread, which has none of the caller's contexts.
            with jax.enable_x64(True), tracing.use_standard_promotion():
                if axis_name:
                    return list(program.compute_across_shards(operands, axis_name))
                return list(program.compute_shard(*operands))

        return compute_and_reduce


def has_explicit_axes(types: Sequence[ShapedArray]) -> bool:
    return bool(_get_mesh(types).explicit_axes)


def _get_mesh(types: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = [x.sharding.mesh for x in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def align_operands(axes: AxisSpec, operands: Sequence[Array]) -> Sequence[Array]:
    """Under explicit mesh axes, gives `operands` the shardings that the operation requires."""
    types = [jax.typeof(x) for x in operands]
    if not has_explicit_axes(types):
        return operands
    partitioning, mesh = _Partitioning(axes, types), _get_mesh(types)
    return [jax.reshard(x, NamedSharding(mesh, partitioning.get_operand_spec(x))) for x in operands]


def get_output_sharding(axes: AxisSpec, types: Sequence[ShapedArray]) -> NamedSharding:
    return NamedSharding(_get_mesh(types), _Partitioning(axes, types).output_spec)


def broadcast_like(x: Array, array_type: ShapedArray) -> Array:
    """`x` with the shape, dtype and sharding of `array_type`."""
    sharding = array_type.sharding if has_explicit_axes([array_type]) else None
    return jnp.broadcast_to(x.astype(array_type.dtype), array_type.shape, out_sharding=sharding)


def reshape_like(x: Array, like: Array) -> Array:
    """`x` with the shape and sharding of `like`."""
    return broadcast_like(x.reshape(like.shape), jax.typeof(like).update(dtype=x.dtype))


def replicate_axes(x: Array, axes: Sequence[int] | None = None) -> Array:
    """`x` with no explicit mesh axis along `axes`; by default, along any axis."""
    axes = range(x.ndim) if axes is None else axes
    x_type = jax.typeof(x)
    if not has_explicit_axes([x_type]):
        return x
    entries = enumerate(x_type.sharding.spec.partitions)
    spec = P(*(None if axis in axes else names for axis, names in entries))
    return jax.reshard(x, x_type.sharding.update(spec=spec))


def gather_shards(x: Array, axis_name: AxisName) -> Array:
    """Concatenates the devices' `x` along its last axis. The result is equal on all of them."""
    # Without a mesh nothing varies, and JAX 0.11 cannot type an invariant result.
    variance = "varying" if jax.sharding.get_abstract_mesh().empty else "invarying"
    return jax.lax.all_gather(x, axis_name, axis=x.ndim - 1, tiled=True, to=variance)


def map_explicit_axes(program: ShardProgram, input_types: Sequence[ShapedArray]) -> _Function:
    partitioning, mesh = _Partitioning(program.axes, input_types), _get_mesh(input_types)
    return jax.shard_map(
        partitioning.build_shard_function(program),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(map(partitioning.get_operand_spec, input_types)),
        out_specs=partitioning.output_spec,
        check_vma=False,
    )


def map_automatic_axes(
    program: ShardProgram, input_types: Sequence[ShapedArray], output_types: Sequence[ShapedArray]
) -> _Function:
    def partition_call(
        mesh: Mesh, operands: Sequence[_ArrayType], outputs: Sequence[_ArrayType]
    ) -> tuple[Mesh, _Function, list[NamedSharding], tuple[NamedSharding, ...]]:
        partitioning = _Partitioning(program.axes, operands)
        return (
            mesh,
            compat.use_lowering_settings()(partitioning.build_shard_function(program)),
            [NamedSharding(mesh, partitioning.output_spec)] * len(outputs),
            tuple(NamedSharding(mesh, partitioning.get_operand_spec(x)) for x in operands),
        )

    # XLA replaces the call with `partition_call`'s function, so this body only provides types.
    @custom_partitioning
    def call_placeholder(*operands: Array) -> list[Array]:
        with jax.enable_x64(True):  # an output may have 64 bits although x64 is off
            return [jnp.zeros(x.shape, x.dtype) for x in output_types]

    rule = _build_sharding_rule(program.axes, input_types, output_types)
    call_placeholder.def_partition(partition=partition_call, **rule)
    return call_placeholder


def _build_sharding_rule(
    axes: AxisSpec, input_types: Sequence[ShapedArray], output_types: Sequence[ShapedArray]
) -> dict[str, str | tuple[str, ...]]:
    """Tells XLA's sharding propagation which axes of the operands and outputs are the same."""
    shape = axes.get_shape(input_types)

    def name_factors(label: str, x: ShapedArray, outer_axes: Sequence[int]) -> list[str]:
        shared = {i: f"outer{a}" for i, a in enumerate(outer_axes) if x.shape[i] == shape[a]}
        return [shared.get(i, f"{label}axis{i}") for i in range(x.ndim)]

    inputs = [name_factors(f"in{i}", x, range(axes.rank)) for i, x in enumerate(input_types)]
    outputs = [name_factors(f"out{i}", x, axes.batch_axes) for i, x in enumerate(output_types)]
    factors = dict.fromkeys(factor for array in inputs + outputs for factor in array)
    reduction_factors = {f"outer{axis}" for axis in axes.reduction_axes}
    return dict(
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in (inputs, outputs)),
        reduction_factors=tuple(f for f in factors if f in reduction_factors),
        need_replication_factors=tuple(f for f in factors if not f.startswith("outer")),
    )
