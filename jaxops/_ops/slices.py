"""What the ops that list some of the elements of `x`, or of its slices along an axis, share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._algorithms.compaction.operation import CompactionOutputs
from jaxops._core import dispatch, sharding, tracing, validation
from jaxops._numerics.indexing import gather_values


class SliceSpec(NamedTuple):
    request: dispatch.ImplementationRequest
    axis: int | None  # None if the slices are elements
    size: int
    index_dtype: np.dtype
    output_names: tuple[str, ...]  # the fields of `CompactionOutputs` that are returned

    def move_slices_last(self, x: Array) -> Array:
        """The last axis of the result is not sharded."""
        if self.axis is None:
            return sharding.replicate_axes(x).ravel()
        return jnp.moveaxis(sharding.replicate_axes(x, [self.axis]), self.axis, -1)

    def flatten_mask(self, mask: Array | None, x: Array) -> Array | None:
        """One entry per slice."""
        shape = x.shape if self.axis is None else (x.shape[self.axis],)
        return (
            None if mask is None else jnp.broadcast_to(sharding.replicate_axes(mask), shape).ravel()
        )

    def gather_slices(self, x: Array, indices: Array, fill_value: Array) -> Array:
        fill_value = fill_value.astype(x.dtype)[..., None]
        values = gather_values(self.move_slices_last(x), indices, fill_value)
        return jnp.moveaxis(values, -1, self.axis or 0)

    def select_outputs(self, outputs: CompactionOutputs) -> dict[str, Array]:
        fields = {name: getattr(outputs, name) for name in self.output_names}
        return {k: x if k == "values" else x.astype(self.index_dtype) for k, x in fields.items()}


class SliceArrays(NamedTuple):
    x: Array
    mask: Array | None
    fill_value: Array


def validate_slice_arguments(
    op: str,
    x: Array,
    size: int | None,
    mask: object,
    fill_value: object,
    axis: int | None,
    implementation: str | None,
    dtype: object = None,
    mask_name: str = "where",
) -> tuple[SliceSpec, SliceArrays]:
    """The spec has every output, and by default the size that holds every slice."""
    axis = None if axis is None else validation.validate_axis(op, axis, x.ndim)
    length = x.size if axis is None else x.shape[axis]
    slice_shape = () if axis is None else x.shape[:axis] + x.shape[axis + 1 :]
    index_dtype = tracing.get_default_int()
    if dtype is not None:
        index_dtype = validation.validate_dtype(op, dtype, ("integer",))
    validation.check_count_fits_dtype(op, "x", length, index_dtype)
    size = length if size is None else validation.validate_output_length(op, size, slice_shape)
    request = dispatch.create_request(op, implementation)
    spec = SliceSpec(
        request, axis if slice_shape else None, size, index_dtype, CompactionOutputs._fields
    )
    mask = validation.validate_slice_mask(op, mask_name, mask, x.shape, axis)
    fill_value = validation.validate_fill_value(op, fill_value, x.dtype, slice_shape)
    return spec, SliceArrays(x, mask, fill_value)  # type: ignore[arg-type]


def request_outputs(spec: SliceSpec, **flags: object) -> SliceSpec:
    """`flags` has the op's `return_` argument for each optional output."""
    names = ["values"]
    for name, flag in flags.items():
        argument = "return_index" if name == "indices" else f"return_{name}"
        names += [name] * validation.validate_static_bool(spec.request.op, argument, flag)
    return spec._replace(output_names=tuple(names))


def list_slices(
    find: Callable[..., dict[str, Array]],
    spec: SliceSpec,
    arrays: SliceArrays,
    has_size: bool,
    name: str | None,
    counts_first: bool = False,
) -> Any:
    """The values that `find(spec, arrays)` lists, or a tuple of them and the requested outputs."""
    with tracing.name_scope(name), tracing.allow_parameter_transfers(arrays.x):
        outputs = (
            find(spec, arrays)
            if has_size
            else _list_without_padding(find, spec, arrays, counts_first)
        )
    values, *others = map(outputs.get, spec.output_names)
    return (values, *others) if others else values


def _list_without_padding(
    find: Callable[..., dict[str, Array]], spec: SliceSpec, arrays: SliceArrays, counts_first: bool
) -> dict[str, Array]:
    """Cuts the outputs to their true size. If `counts_first`, a first call reduces `spec.size`."""
    validation.check_concrete(spec.request.op, "size", arrays.x, arrays.mask)
    # `fill_value` may be traced, and is not needed.
    arrays = arrays._replace(fill_value=np.zeros((), arrays.x.dtype))  # type: ignore[arg-type]
    with tracing.eager_if_concrete():
        if counts_first:
            (count,) = find(spec._replace(size=0, output_names=("flag_count",)), arrays).values()
            spec = spec._replace(
                size=min(spec.size, tracing.round_up_size(int(jax.device_get(count))))
            )
        outputs = find(spec._replace(output_names=(*spec.output_names, "flag_count")), arrays)
        size = int(jax.device_get(outputs.pop("flag_count")))
        padded = {name: x for name, x in outputs.items() if name != "inverse"}
        return outputs | truncate_arrays(size, spec.axis or 0, padded)


@tracing.jit_implementation(0, 1)
def truncate_arrays[T](size: int, axis: int, arrays: T) -> T:
    """Keeps `size` entries of each array: of a vector, or else along `axis`."""
    return jax.tree.map(
        lambda x: lax.slice_in_dim(x, 0, size, axis=axis if x.ndim > 1 else 0), arrays
    )
