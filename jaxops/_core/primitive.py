"""The one primitive. It gives every operation batching, gradients and a lowering per platform.

Transformations see only the primitive, never an operation's body. So a kernel is traced only for
the device that will run it, and an operation may compute in 64 bits while the caller has x64 off.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.tree_util import PyTreeDef, keystr

from jaxops._core import compat, sharding
from jaxops._core.fingerprint import compute_fingerprint
from jaxops._core.operation import (
    AxisName,
    AxisSpec,
    CollectiveOperation,
    LoweringContext,
    Operation,
    Target,
)
from jaxops._numerics.sizes import is_static
from pallas_kernels.gpu_spec import GpuSpec

_operation_p = Primitive("jaxops")
_operation_p.multiple_results = True
_SINGLE_ROW = AxisSpec()


def apply_operation[Operands, Outputs](
    operation: Operation[Operands, Outputs],
    operands: Operands,
    axes: AxisSpec = _SINGLE_ROW,
    *,
    axis_name: AxisName = None,
    target: Target | None = None,
    unused_outputs: Collection[str] = (),
) -> Outputs:
    """Runs `operation` on each row, and also reduces across the mapped `axis_name`.

    An operation that is part of another, which is being lowered, needs that one's `target`. JAX
    removes no dead code there, so it also needs the field names of its `unused_outputs`.
    """
    if axis_name is not None:
        if isinstance(operation, CollectiveOperation):
            return operation.compute_across_shards(axes, operands, axis_name, target)
        outputs = apply_operation(operation, operands, axes, target=target)
        return operation.reduce_shards(outputs, axis_name)
    leaves, operand_tree = jax.tree.flatten(operands)
    paths, output_tree = jax.tree.flatten_with_path(_get_output_types(operation, axes, operands))
    indices = [i for i, (path, _) in enumerate(paths) if keystr(path)[1:] not in unused_outputs]
    call = _Call(operation, axes, operand_tree, output_tree, tuple(indices), target)
    return call.unflatten_outputs(call.bind(*leaves))


def _get_output_types(operation: Operation[Any, Any], axes: AxisSpec, operands: object) -> Any:
    return operation.get_output_types(
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes.rank :], x.dtype), operands)
    )


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. It converts between JAX's flat lists and pytrees."""

    operation: Operation[Any, Any]
    axes: AxisSpec
    operand_tree: PyTreeDef
    output_tree: PyTreeDef
    output_indices: tuple[int, ...]  # the leaves of `output_tree` that the program uses
    target: Target | None = None  # set for one shard of a call that is already being lowered

    def bind(self, *leaves: Array) -> list[Array]:
        aligned = sharding.align_operands(self.axes, compat.match_varying_axes(*leaves))
        return _operation_p.bind(*aligned, call=self)

    def unflatten_outputs(self, outputs: Sequence[object]) -> Any:
        leaves = dict(zip(self.output_indices, outputs, strict=True))
        return self.output_tree.unflatten(map(leaves.get, range(self.output_tree.num_leaves)))

    def flatten_outputs(self, outputs: object) -> list[Array]:
        return list(map(self.output_tree.flatten_up_to(outputs).__getitem__, self.output_indices))

    def get_output_types(self, leaves: Sequence[object]) -> list[Array]:
        operands = self.operand_tree.unflatten(leaves)
        return self.flatten_outputs(_get_output_types(self.operation, self.axes, operands))

    def compute_outputs(self, target: Target, *leaves: Array) -> list[Array]:
        types = self.unflatten_outputs(self.get_output_types(leaves))
        context = LoweringContext(target, self.axes, self.axes.get_batch_shape(leaves), types)
        operands = self.operand_tree.unflatten(leaves)
        return self.flatten_outputs(self.operation.compute_outputs(context, operands))

    def compute_across_shards(self, leaves: Sequence[Array], axis_name: AxisName) -> list[Array]:
        operands = self.operand_tree.unflatten(leaves)
        return self.flatten_outputs(
            apply_operation(
                self.operation, operands, self.axes, axis_name=axis_name, target=self.target
            )
        )

    @property
    def linear_index(self) -> int | None:
        """The index of the linear operand among the flattened operands."""
        name, tree = self.operation.linear_operand, self.operand_tree
        return None if name is None else getattr(tree.unflatten(range(tree.num_leaves)), name)


def _evaluate_abstractly(*types: ShapedArray, call: _Call) -> list[ShapedArray]:
    batch_shape = call.axes.get_batch_shape(types)
    output_sharding = sharding.get_output_sharding(call.axes, types)
    return [
        types[0].update(
            shape=batch_shape + x.shape, dtype=x.dtype, weak_type=False, sharding=output_sharding
        )
        for x in call.get_output_types(types)
    ]


def _batch_call(
    leaves: Sequence[Array], batch_axes: Sequence[int | None], *, call: _Call
) -> tuple[list[Array], list[int]]:
    moved = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, batch_axes, strict=True)
    ]
    outputs = dataclasses.replace(call, axes=call.axes.prepend_batch_axis()).bind(*moved)
    return outputs, [0] * len(outputs)


def _compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, call: _Call
) -> tuple[list[Array], Sequence[Array | ad.Zero]]:
    outputs, index = call.bind(*primals), call.linear_index
    has_other_tangent = any(
        i != index and not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0
        for i, x in enumerate(tangents)
    )
    if has_other_tangent and not call.operation.is_piecewise_constant:
        raise NotImplementedError(
            f"jaxops: {call.operation} has no derivative rule. "
            "Apply `jax.lax.stop_gradient` to its input."
        )
    if index is None or isinstance(tangent := tangents[index], ad.Zero):
        return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, call.bind(*primals[:index], tangent, *primals[index + 1 :])


def _transpose_call(cotangents: Sequence[Array], *leaves: Any, call: _Call) -> list[Array | None]:
    index = call.linear_index
    assert index is not None
    linear_type = leaves[index].aval
    operands = call.operand_tree.unflatten([*leaves[:index], linear_type, *leaves[index + 1 :]])
    result = call.operation.transpose(call.axes, ad.instantiate_zeros(cotangents[0]), operands)
    result = sharding.broadcast_like(result, linear_type)
    return [result if i == index else None for i in range(len(leaves))]


def _remove_unused_outputs(
    is_used: list[bool], *arguments: Any
) -> tuple[list[bool], JaxprEqn | None]:
    """The dead-code rule. XLA removes an unused output of its own ops, but not of a kernel."""
    equation: JaxprEqn = arguments[-1]  # JAX versions differ in the arguments before it
    call, input_count = equation.params["call"], len(equation.invars)
    if not any(is_used):
        return [False] * input_count, None
    if not call.axes.reduction_axes:  # `reduce_shards` may need every output
        indices = tuple(itertools.compress(call.output_indices, is_used))
        equation = equation.replace(
            outvars=list(itertools.compress(equation.outvars, is_used)),
            params={"call": dataclasses.replace(call, output_indices=indices)},
        )
    return [True] * input_count, equation


def _lower_call(
    platform: str, ctx: mlir.LoweringRuleContext, *values: ir.Value, call: _Call
) -> Sequence[ir.Value]:
    placement = compat.get_placement(ctx)
    input_types, output_types = cast(Any, (ctx.avals_in, ctx.avals_out))
    target = call.target or Target(
        platform,
        GpuSpec.from_device(placement.device) if platform == "cuda" else None,
        has_static_shapes=all(is_static(*x.shape) for x in (*input_types, *output_types)),
    )
    shard_call = dataclasses.replace(call, target=target)
    program = sharding.ShardProgram(call.axes, shard_call.bind, shard_call.compute_across_shards)
    if sharding.has_explicit_axes(input_types):
        return mlir.lower_fun(sharding.map_explicit_axes(program, input_types))(ctx, *values)
    if call.operation.runs_per_shard and placement.supports_custom_partitioning:
        partitioned = sharding.map_automatic_axes(program, input_types, output_types)
        fingerprint = compute_fingerprint(shard_call)
        return compat.lower_custom_partitioning(partitioned, fingerprint, ctx, *values)
    target = target._replace(is_unpartitioned=placement.is_unpartitioned)
    return compat.lower_with_x64(functools.partial(call.compute_outputs, target), ctx, *values)


_operation_p.def_impl(functools.partial(compat.apply_eagerly, _operation_p))
_operation_p.def_abstract_eval(_evaluate_abstractly)
batching.primitive_batchers[_operation_p] = _batch_call
ad.primitive_jvps[_operation_p] = _compute_jvp
ad.primitive_transposes[_operation_p] = _transpose_call
partial_eval.dce_rules[_operation_p] = _remove_unused_outputs
mlir.register_lowering(_operation_p, functools.partial(_lower_call, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_operation_p, functools.partial(_lower_call, _platform), _platform)
compat.require_devices_when_lowering(_operation_p)
