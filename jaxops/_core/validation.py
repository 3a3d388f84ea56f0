"""Validates arguments. Each message names the op, the argument, its value and the remedy."""

import contextlib
import functools
import math
import reprlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.tracing import (
    canonicalise_tracers,
    get_default_int,
    is_concrete,
    use_standard_promotion,
)
from jaxops._numerics.sizes import is_static

MAX_TOTAL_BIN_COUNT = 2**28
MAX_OUTPUT_SIZE = 2**42
_MAX_UPPER_RANGE = 2**31 - 1
_MAX_SEQUENCE_LENGTH = 2**26 + 1

Kind = Literal["bool", "integer", "float", "complex"]
ANY_KIND: tuple[Kind, ...] = get_args(Kind)
_CATEGORIES = dict(
    zip(ANY_KIND, (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating), strict=True)
)
ID_KINDS: tuple[Kind, ...] = ("integer", "bool")
REAL_KINDS: tuple[Kind, ...] = ("bool", "integer", "float")
NUMBER_KINDS: tuple[Kind, ...] = ("integer", "float")

type Axes = int | Sequence[int] | None


class RangeError(ValueError, TypeError):
    """A histogram's `min` is above its `max`, or a bound is missing or not finite."""


@functools.cache
def get_kind(dtype: Any) -> Kind | None:
    # NumPy counts these among the numbers, but JAX has no such types.
    if isinstance(dtype, np.dtype) and dtype.char in "mgG":
        return None
    return next((k for k, group in _CATEGORIES.items() if jnp.issubdtype(dtype, group)), None)


@functools.cache
def get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    """The minimum and maximum value of an integer or bool dtype."""
    return (0, 1) if dtype == np.bool_ else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


class _ValueFormatter(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if len(shape := getattr(x, "shape", ())):
            return f"an array of shape {shape}"
        return super().repr1(x, level)


def describe_value(value: object) -> str:
    """A short `repr` for an error message. An array is described by its shape."""
    return _ValueFormatter(maxlevel=2, maxother=60).repr(value)


def validate_array(op: str, name: str, x: Any, kinds: Sequence[Kind] = ANY_KIND) -> Array:
    """Checks that `x` is an array of one of `kinds`. Returns it in native byte order."""
    if not isinstance(x, Array):
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(
                f"{op}: `{name}` must be a plain array, got a masked array. "
                "Pass its `.data`, and `where=~mask` if the op takes it."
            )
        if not isinstance(x, np.ndarray | np.generic):
            raise TypeError(
                f"{op}: `{name}` must be a JAX or NumPy array, got {type(x).__name__}. "
                "Convert it with `np.asarray`, which keeps 64-bit values."
            )
    if get_kind(x.dtype) not in kinds:
        raise TypeError(
            f"{op}: `{name}` must have {' or '.join(kinds)} dtype, got {x.dtype}. "
            "Convert it with `.astype`."
        )
    return x if isinstance(x, Array) else cast(Array, np.asarray(x, x.dtype.newbyteorder("=")))


def validate_array_like(op: str, name: str, x: Any, kinds: Sequence[Kind]) -> Array:
    """As `validate_array`, for the small arguments that may also be Python numbers or lists."""
    if isinstance(x, Sequence) and len(x) > _MAX_SEQUENCE_LENGTH:
        raise ValueError(
            f"{op}: `{name}` must have at most {_MAX_SEQUENCE_LENGTH} entries, got {len(x)}. "
            "Pass fewer."
        )
    if isinstance(x, range):
        x = np.arange(x.start, x.stop, x.step)
    elif isinstance(x, int | float | list | tuple):
        integers = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, int | np.integer)]
        try:
            x = _convert_sequence(x)
        except ValueError:
            raise TypeError(
                f"{op}: `{name}` must not be ragged, got {describe_value(x)}. Pass a flat list."
            ) from None
        if get_kind(x.dtype) == "float" and (
            rounded := [i for i in integers if float(i) != int(i)]
        ):
            raise ValueError(
                f"{op}: `{name}` needs a float dtype, got the integer {rounded[0]}, which that "
                "would round. Pass only integers of one 64-bit dtype, or only floats."
            )
    return validate_array(op, name, x, kinds)


def _convert_sequence(x: Any) -> Any:
    """Python numbers keep their 64 bits, also beside traced values."""
    leaves = jax.tree.leaves(x)
    if all(map(is_concrete, leaves)):
        is_unsigned = all(type(leaf) is int and 0 <= leaf < 2**64 for leaf in leaves)
        # NumPy converts integers on both sides of 2**63 to floats.
        return np.asarray(x, np.uint64 if is_unsigned and max(leaves, default=0) >= 2**63 else None)
    dtypes = [np.asarray(leaf).dtype if is_concrete(leaf) else leaf.dtype for leaf in leaves]
    has_float = any(get_kind(dtype) == "float" for dtype in dtypes)
    x = canonicalise_tracers(x)
    with jax.enable_x64(True), use_standard_promotion():
        is_mixed = has_float and len(set(dtypes)) > 1
        return jnp.asarray(x, np.float64 if is_mixed else jnp.result_type(*dtypes))


def validate_broadcastable(
    op: str, name: str, x: object, kinds: Sequence[Kind], shape: tuple[int, ...]
) -> Array | None:
    """Checks an optional array or number that broadcasts to `shape`."""
    if x is None:
        return None
    x = validate_array(op, name, np.asarray(x) if isinstance(x, int | float) else x, kinds)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, target) for size, target in pairs):
        remedy = "Reshape it so that its trailing axes line up."
        if x.ndim > len(shape) and x.shape[: len(shape)] == shape:
            remedy = "Map over its extra axes with `jax.vmap`, or sum rows with `segment_reduce`."
        raise ValueError(
            f"{op}: `{name}` must broadcast to shape {shape}, got shape {x.shape}. {remedy}"
        )
    return x


def broadcast_shapes(
    op: str, names: str, shape: tuple[int, ...], other_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """The shape to which the two arguments in `names` broadcast."""
    try:
        return jax.lax.broadcast_shapes(shape, other_shape)
    except ValueError:
        raise ValueError(
            f"{op}: {names} must broadcast, got shapes {shape} and {other_shape}. "
            "Reshape them so that their trailing axes line up."
        ) from None


def validate_slice_mask(
    op: str, name: str, mask: object, shape: tuple[int, ...], axis: int | None
) -> Array | None:
    """Checks an optional mask of the elements of `shape`, or of its slices along `axis`."""
    if mask is None or axis is None:
        return validate_broadcastable(op, name, mask, ("bool",), shape)
    mask = validate_array(op, name, np.asarray(mask) if isinstance(mask, int) else mask, ("bool",))
    if mask.shape not in ((), (shape[axis],)):
        raise ValueError(
            f"{op}: with `axis`, `{name}` must have shape ({shape[axis]},), got shape "
            f"{mask.shape}. Pass one entry per slice."
        )
    return mask


def _check_static(op: str, name: str, value: object) -> None:
    if not is_concrete(value):
        raise TypeError(
            f"{op}: `{name}` must be static, got a traced value. "
            "Pass a Python value, or list the argument in `static_argnames` of `jax.jit`."
        )


def validate_static_bool(op: str, name: str, value: object) -> bool:
    _check_static(op, name, value)
    return bool(value)


def validate_choice(label: str, value: str, choices: Sequence[str]) -> str:
    """`label` names the op and the argument."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{label} is unknown, got {value!r}. Use one of {', '.join(choices)}.")
    return value


def validate_static_int(op: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    _check_static(op, name, value)
    is_array = isinstance(value, Array | np.ndarray | np.generic)
    if is_array and value.ndim == 0 and get_kind(value.dtype) == "integer":
        return int(jax.device_get(value))
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    raise TypeError(
        f"{op}: `{name}` must be an integer, got {describe_value(value)}. Pass a Python integer."
    )


def validate_size(
    op: str, name: str, value: object, minimum: int = 0, maximum: int = MAX_TOTAL_BIN_COUNT
) -> int:
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    value = validate_static_int(op, name, value)
    if not minimum <= value <= maximum:
        raise ValueError(
            f"{op}: `{name}` must be from {minimum} to {maximum}, got {value}. "
            "Pass a size in that range."
        )
    return value


def validate_shape(op: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    shape = tuple(validate_size(op, "shape", size) for size in sizes)
    check_output_size(op, "shape", shape)
    return shape


def validate_upper_range(op: str, value: object, dtype: np.dtype) -> int:
    """The declared range of ids, which is static, limited to what `dtype` holds."""
    value = validate_static_int(op, "upper_range", value)
    value = validate_size(op, "upper_range", value, 0, _MAX_UPPER_RANGE)
    return min(value, get_integer_range(dtype)[1] + 1)


def validate_axis(op: str, value: object, rank: int) -> int:
    value = validate_static_int(op, "axis", value)
    if not -rank <= value < rank:
        raise ValueError(
            f"{op}: `axis` must be one of {rank} axes, got {value}. "
            f"Pass an axis with {-rank} <= axis < {rank}."
        )
    return value % rank


def validate_axes(op: str, value: Axes, rank: int) -> tuple[int, ...]:
    if value is None:
        return tuple(range(rank))
    axes = [validate_axis(op, a, rank) for a in (value if isinstance(value, Sequence) else [value])]
    if len(set(axes)) != len(axes):
        raise ValueError(f"{op}: `axis` must not repeat, got {value}. Name each axis once.")
    return tuple(sorted(axes))


def normalise_axis_name(axis_name: Hashable | list[Hashable]) -> Hashable:
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def validate_dtype(op: str, value: Any, kinds: Sequence[Kind]) -> np.dtype:
    with contextlib.suppress(TypeError):
        value = jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    if not isinstance(value, np.dtype) or get_kind(value) not in kinds:
        raise TypeError(
            f"{op}: `dtype` must be {' or '.join(kinds)}, got {value}. Pass such a dtype."
        )
    return value


def check_count_fits_dtype(op: str, name: str, element_count: int, dtype: np.dtype) -> None:
    """Refuses inputs whose counts or indices could overflow `dtype`."""
    if is_static(element_count) and element_count > get_integer_range(dtype)[1]:
        remedy = "set JAX_ENABLE_X64=1" if dtype == get_default_int() else "pass a wider `dtype`"
        raise ValueError(
            f"{op}: `{name}` has {element_count} elements to count, more than {dtype} holds. "
            f"Split the input, or {remedy}."
        )


def check_output_size(
    op: str, name: str, shape: tuple[int, ...], limit: int = MAX_OUTPUT_SIZE
) -> None:
    if is_static(*shape) and math.prod(shape) > limit:
        raise ValueError(
            f"{op}: `{name}` asks for an output of shape {shape}, more than {limit} elements. "
            "Use a smaller size, or split the input."
        )


def validate_non_negative(op: str, name: str, x: Array) -> str | None:
    """Raises if a concrete `x` has a negative element. For a traced `x`, returns the message."""
    message = f"{op}: `{name}` must not be negative, got {{}}. Clip it at 0."
    if not is_concrete(x):
        return message.format("a negative one")
    if (minimum := np.min(jax.device_get(x), initial=0)) < 0:
        raise ValueError(message.format(minimum))
    return None


def check_concrete(op: str, name: str, *arrays: object) -> None:
    """Refuses traced `arrays` where `name`, the output's size, was left to depend on them."""
    if not all(map(is_concrete, arrays)):
        raise TypeError(
            f"{op}: `{name}` is needed for traced input, got None. "
            f"Pass `{name}=`, listed in `static_argnames` if it is an argument of `jax.jit`."
        )


def validate_output_length(op: str, size: object, other_sizes: tuple[int, ...]) -> int:
    """Validates `size`, the length of an output whose other axes have `other_sizes`."""
    size = validate_size(op, "size", size, maximum=np.iinfo(get_default_int()).max - 1)
    check_output_size(op, "size", (*other_sizes, size))
    return size


def validate_fill_value(op: str, value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
    """`value` as `dtype`, if concrete. An integer or bool dtype must hold it exactly."""
    if not isinstance(value, int | float | complex):
        value = validate_broadcastable(op, "fill_value", value, ANY_KIND, shape)
        if not is_concrete(value):
            return value
    numbers = np.asarray(jax.device_get(value) if isinstance(value, Array) else value)
    for number in set(numbers.ravel().tolist()):
        if not _can_convert(number, dtype):
            raise ValueError(
                f"{op}: `fill_value` must fit {dtype}, got {describe_value(number)}. "
                "Pass a value of that dtype."
            )
    return numbers.astype(dtype)


def _can_convert(number: complex, dtype: np.dtype) -> bool:
    if get_kind(dtype) not in ("bool", "integer"):
        return not exceeds_float64(number)
    low, high = get_integer_range(dtype)
    return not isinstance(number, complex) and low <= number <= high and not number % 1


def exceeds_float64(number: complex) -> bool:
    """Whether `number` is a Python integer beyond the largest float64."""
    return isinstance(number, int) and abs(number) > sys.float_info.max
