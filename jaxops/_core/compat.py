"""Every use of JAX's private names, and every difference between its versions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax._src import checkify, config, core, dispatch, sharding_impls
from jax.experimental.xla_metadata import set_xla_metadata, xla_metadata_call
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxops._core import tracing
from pallas_kernels.gpu_spec import get_device_ordinal

# Before JAX 0.12, a fused concatenation on the CPU can be a hundred times slower than its parts.
HAS_FAST_CONCATENATE = jax.__version_info__ >= (0, 12)
# Whether XLA on the CPU fuses a gather into one that takes its result as indices.
FUSES_CHAINED_GATHERS = jax.__version_info__ >= (0, 12)


class Placement(NamedTuple):
    """Where the operation being lowered will run."""

    device: jax.Device | None  # the one with the highest ordinal; None when exporting
    is_unpartitioned: bool  # no automatic mesh axis can partition it
    supports_custom_partitioning: bool


def get_placement(ctx: mlir.LoweringRuleContext) -> Placement:
    module = ctx.module_context
    axes: Any = module.axis_context
    is_exporting = module.lowering_parameters.for_export
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        mesh = axes.mesh
        devices = list(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else None
        is_unpartitioned = all(mesh.shape[name] == 1 for name in set(mesh.shape) - axes.manual_axes)
        is_supported = False
    else:
        devices = axes.device_assignment
        is_unpartitioned = axes.num_devices == 1
        has_mesh = bool(devices) and axes.abstract_mesh is not None
        is_supported = has_mesh and not is_unpartitioned and not is_exporting
    if not devices and module.backend is not None:
        devices = module.backend.local_devices()
    device = max(devices, key=get_device_ordinal) if devices and not is_exporting else None
    return Placement(device, is_unpartitioned, is_supported)


def require_devices_when_lowering(primitive: Primitive) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def apply_eagerly(primitive: Primitive, *operands: Array, **params: object) -> list[Array]:
    """Compiles and runs one primitive, also under `jax.disable_jit`."""
    return dispatch.apply_primitive(primitive, *operands, **params)


def is_outside_transformations() -> bool:
    """Whether a jitted function that is called now is compiled and run by itself."""
    return core.trace_state_clean()


def call_row_loop[T](run_loop: Callable[[T], T], state: T) -> T:
    """Runs a CPU loop over short rows as one compiled function.

    Before JAX 0.12, XLA would dispatch each operation of each iteration, four times slower.
    """
    if jax.__version_info__ < (0, 12):
        run_loop = xla_metadata_call(run_loop, xla_cpu_small_call="true", inlineable="false")
    return run_loop(state)


def increment_at(counts: Array, indices: Array) -> Array:
    """Adds 1 to the vector `counts` at each of `indices`, `[n, 1]`, that is in bounds.

    On the CPU, `scatter_add` would fill an array with ones and load each, and takes half as long
    again. This scatter ignores its updates, so it is given `indices`, which have the same dtype.
    """

    def apply_increment(counts: Array, indices: Array) -> Array:
        numbers, shape = lax.ScatterDimensionNumbers((), (0,), (0,)), indices.shape[:1]
        return lax.scatter_apply(
            counts, indices, _add_one, numbers, update_shape=shape, mode="drop"
        )

    scatter = jax.make_jaxpr(apply_increment)(counts, indices).eqns[-1]
    return scatter.primitive.bind(counts, indices, indices[:, 0], **scatter.params)


def _add_one(count: Array) -> Array:
    return count + 1


def multiply_high(x: Array, y: Array) -> Array:
    """`lax.mulhi` of uint64, which JAX 0.11 cannot compile in a sharded program."""
    (x_high, x_low), (y_high, y_low) = ((z >> 32, z & 2**32 - 1) for z in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    return x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 2**32 - 1) >> 32)


def match_varying_axes(*arrays: Array) -> list[Array]:
    """Inside `shard_map`, marks the arrays as varying over the same mesh axes."""
    return list(core.auto_insert_reshard(*arrays))


@contextlib.contextmanager
def use_lowering_settings() -> Iterator[None]:
    """The settings under which an operation's body is traced, whatever the caller's are."""
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),  # it sees one shard
        config._check_vma(False),
        jax.enable_x64(True),
        tracing.use_standard_promotion(),
        # Pallas keeps a kernel's refs and closure in its jaxpr, which JAX would report as a leak.
        jax.check_tracer_leaks(False),
    ):
        yield


class _KeepAlive(list):
    """Holds partitioning callbacks. They are needed only to compile, so pickling drops them."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()


def lower_custom_partitioning(
    function: Callable[..., Sequence[Array]],
    fingerprint: str,
    ctx: mlir.LoweringRuleContext,
    *values: ir.Value,
) -> Sequence[ir.Value]:
    """Lowers a `custom_partitioning` call, whose text would not otherwise say what it computes."""
    keepalives = ctx.module_context.keepalives
    previous_count = len(keepalives)

    def call_with_fingerprint(*operands: Array) -> Sequence[Array]:
        with set_xla_metadata(jaxops_operation=fingerprint):
            return function(*operands)

    outputs = mlir.lower_fun(call_with_fingerprint)(ctx, *values)
    keepalives[previous_count:] = [_KeepAlive(keepalives[previous_count:])]
    return outputs


def lower_with_x64(
    function: Callable[..., Sequence[Array]], ctx: mlir.LoweringRuleContext, *values: ir.Value
) -> Sequence[ir.Value]:
    """Lowers `function` with 64-bit types on, on arrays whose types name no mesh."""
    ctx = ctx.replace(avals_in=[core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in])
    if ctx.dim_var_values:
        # A multi-platform export passes its platform index, a default integer, to every function.
        # Those emitted here take a 64-bit one, so they must not be shared with the caller's.
        index_type = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        ctx = ctx.replace(
            dim_var_values=[stablehlo.convert(index_type, x) for x in ctx.dim_var_values],
            module_context=ctx.module_context.replace(
                lowering_cache={}, cached_primitive_lowerings={}
            ),
        )
    with use_lowering_settings():
        return mlir.lower_fun(function)(ctx, *values)


def register_checkify_rule(primitive: Primitive, check: Callable[..., None]) -> None:
    """Under `checkify`, runs `check` on the operand of a unary identity primitive."""

    def discharge_check(
        ctx: Any, error: Any, enabled: Any, operand: Array, **params: Any
    ) -> tuple[Any, Array]:
        check_error, _ = checkify.checkify(lambda: check(operand, **params))()
        leaves, tree = jax.tree.flatten(check_error)
        error, _ = checkify.check_discharge_rule(
            ctx, error, enabled, *leaves, err_tree=tree, debug=True
        )
        return error, operand

    checkify.error_checks[primitive] = discharge_check
