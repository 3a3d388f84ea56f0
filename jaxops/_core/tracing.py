"""How the ops enter JAX: one jitted implementation each, under the caller's name scope."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

_NARROW_INTEGERS: dict[np.dtype, np.dtype] = {
    np.dtype("i8"): np.dtype("i4"),
    np.dtype("u8"): np.dtype("u4"),
}
_WIDE_DTYPES = frozenset(map(np.dtype, ("i8", "u8", "f8", "c16")))
_NO_SCOPE = contextlib.nullcontext()
_is_x64_forced = contextvars.ContextVar("is_x64_forced", default=False)


def is_concrete(x: object) -> bool:
    return not isinstance(x, jax.core.Tracer)


def get_default_int() -> np.dtype:
    """The dtype of counts and indices, which follows the caller's x64 setting."""
    return np.dtype(np.int64 if _is_caller_x64() else np.int32)


def get_default_float() -> np.dtype:
    return np.dtype(np.float64 if _is_caller_x64() else np.float32)


def get_float_for_integers(dtype: np.dtype) -> np.dtype:
    """The dtype of a mean or quantile of integers. That of 64-bit integers has 64 bits."""
    return np.dtype(np.float64) if dtype.itemsize == 8 else get_default_float()


def is_wide_integer(dtype: np.dtype) -> bool:
    return dtype in _NARROW_INTEGERS


def _is_caller_x64() -> bool:
    return jax.enable_x64.value and not _is_x64_forced.get()


@contextlib.contextmanager
def use_standard_promotion() -> Iterator[None]:
    """The caller's stricter promotion settings apply to the caller's code only."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.auto_pcast(True),
    ):
        yield


def narrow_integers[T](arrays: T) -> T:
    """With x64 off, narrows the 64-bit NumPy integers of a pytree, if all of them fit 32 bits."""
    leaves, tree = jax.tree.flatten(arrays)
    narrow_dtypes = {
        i: _NARROW_INTEGERS[x.dtype]
        for i, x in enumerate(leaves)
        if isinstance(x, np.ndarray | np.generic) and x.dtype in _NARROW_INTEGERS
    }
    if not narrow_dtypes or _is_caller_x64():
        return arrays
    for i, dtype in narrow_dtypes.items():
        x, limits = leaves[i], np.iinfo(dtype)
        if x.min(initial=0) < limits.min or x.max(initial=0) > limits.max:
            return arrays
    for i, dtype in narrow_dtypes.items():
        leaves[i] = leaves[i].astype(dtype)
    return tree.unflatten(leaves)


def canonicalise_tracers[T](arrays: T) -> T:
    """Must precede `enable_x64`: under `vmap`, a 32-bit tracer may wrap a 64-bit NumPy array."""
    return jax.tree.map(lambda x: x if is_concrete(x) or _has_wide_dtype(x) else x.copy(), arrays)


def _has_wide_dtype(arrays: object) -> bool:
    # This runs in every eager call, where `any` of a generator would take a microsecond longer.
    for x in jax.tree_util.tree_leaves(arrays):  # noqa: SIM110
        if getattr(x, "dtype", None) in _WIDE_DTYPES:
            return True
    return False


def call_with_x64[T](function: Callable[..., T], *arrays: object) -> T:
    """Calls `function` with x64 on. `get_default_int` still follows the caller's setting."""
    if jax.enable_x64.value:
        return function(*arrays)
    arrays = canonicalise_tracers(arrays)
    token = _is_x64_forced.set(True)
    try:
        with jax.enable_x64(True):
            return function(*arrays)
    finally:
        _is_x64_forced.reset(token)


def call_with_wide_results[T](function: Callable[..., T], *arrays: object) -> T:
    """Calls a jitted implementation whose results have 64 bits, whatever its arguments have.

    Integers that fit 32 bits are still narrowed, since they then take fewer passes.
    """
    return call_with_x64(function, *narrow_integers(arrays))


def allow_parameter_transfers(*data: object) -> AbstractContextManager[object]:
    """Exempts the small NumPy arrays that an op makes of its parameters from the transfer guard.

    If any of `data` is a NumPy array, the transfer is the caller's, and the guard still applies.
    """
    is_on_host = any(isinstance(x, np.ndarray | np.generic) for x in data)
    return _NO_SCOPE if is_on_host else jax.transfer_guard_host_to_device("allow")


def jit_implementation[F: Callable[..., Any]](*static_argnums: int) -> Callable[[F], F]:
    """`jax.jit` for an op's implementation, so that an eager call is one dispatch.

    `jit` would round 64-bit arguments if x64 is off. Then, unless they are integers that fit 32
    bits, the implementation runs with x64 on, and `get_default_int` still returns int32.
    """
    static_count = len(static_argnums)
    assert static_argnums == tuple(range(static_count)), "static arguments come first"

    def decorate(function: Any) -> Any:
        def create_jitted() -> Any:
            @functools.wraps(function)
            def trace_function(*args: Any) -> Any:
                with use_standard_promotion():
                    return function(*args)

            return jax.jit(trace_function, static_argnums=static_argnums)

        # JAX's caches do not know about `_is_x64_forced`, so each value has its own function.
        jitted, jitted_with_forced_x64 = create_jitted(), create_jitted()

        @functools.wraps(function)
        def call_jitted(*args: Any) -> Any:
            if _is_x64_forced.get():
                return jitted_with_forced_x64(*args)
            if not _has_wide_dtype(args[static_count:]) or jax.enable_x64.value:
                return jitted(*args)
            static_args, arrays = args[:static_count], narrow_integers(args[static_count:])
            if not _has_wide_dtype(arrays):
                return jitted(*static_args, *arrays)
            return call_with_x64(functools.partial(jitted_with_forced_x64, *static_args), *arrays)

        return call_jitted

    return decorate


def name_scope(name: str | None) -> AbstractContextManager[object]:
    return _NO_SCOPE if name is None else jax.named_scope(name)


def eager_if_concrete(*arrays: object, unless: bool = False) -> AbstractContextManager[object]:
    """Evaluates ops on concrete `arrays` immediately, even while an enclosing `jit` is traced."""
    is_eager = not unless and all(map(is_concrete, arrays))
    return jax.core.eval_context() if is_eager else contextlib.nullcontext()


def round_up_size(size: int) -> int:
    """Pads a data-dependent size by at most a quarter, or to 256, so that programs are reused."""
    return size + -size % (1 << max(size.bit_length() - 3, 8))
