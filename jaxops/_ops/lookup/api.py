"""Looking values up among keys."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import tracing, validation
from jaxops._ops.comparison.exact import check_comparable
from jaxops._ops.lookup import search
from jaxops._ops.lookup.matching import MatchSpec, match_queries

_KEY_INDEX_DTYPE = np.dtype(np.int32)


def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", *, name: str | None = None
) -> Array:
    """For each element of `v`, the index at which inserting it keeps `a` sorted.

    Values compare exactly, in the order of `sort`. If `a` is a constant of a jitted function, so is
    its lookup table.

    Args:
      a: A vector or list that ascends, with any NaNs last. That is not checked.
      v: Bools, integers or floats, of any shape. Two arrays need dtypes that `less_than` accepts;
        a number or a list compares with any dtype.
      side: "left" counts the elements of `a` that are smaller, and "right" also the equal ones.
      name: A `jax.named_scope` for profiles and HLO.

    Examples:
      >>> jaxops.searchsorted(jnp.array([1, 3, 3, 8]), jnp.array([3, 9]), "right").tolist()
      [3, 4]
    """
    op = "searchsorted"
    keys = _validate_keys(op, "a", a, validation.REAL_KINDS)
    queries = validation.validate_array_like(op, "v", v, validation.REAL_KINDS)
    if keys.dtype != queries.dtype and _is_typed(a) and _is_typed(v):
        check_comparable(op, "`a` and `v`", keys, queries)
    side = validation.validate_choice(f"{op}: `side`", side, ("left", "right"))
    spec = search.SearchSpec(side == "right", tracing.get_default_int())
    spec, table = search.precompute_table(spec, keys, queries)
    with tracing.name_scope(name), tracing.allow_parameter_transfers(v):
        return search.search_keys(spec, keys, queries, table)


def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    *,
    invert: bool = False,
    upper_range: int | None = None,
    name: str | None = None,
) -> Array:
    """Whether each element of `element` equals any of `test_elements`. NaN equals nothing.

    Args:
      element: Bools, integers or floats, of any shape.
      test_elements: An array or list of any shape and real dtype. It is gathered if it is sharded.
      invert: Whether to negate the result.
      upper_range: Declares integer or boolean ids in `[0, upper_range)`; others are in no set.
        Static. A table then replaces a sort and a search, unless it would be much larger than both
        arrays.
      name: A `jax.named_scope` for profiles and HLO.

    Examples:
      >>> jaxops.isin(jnp.array([5, 0, 9, 5]), [9, 5]).tolist()
      [True, False, True, True]
    """
    op, kinds = "isin", _get_kinds(upper_range)
    queries = validation.validate_array_like(op, "element", element, kinds)
    keys = _convert_keys(op, "test_elements", test_elements, kinds)
    validation.check_count_fits_dtype(op, "test_elements", keys.size, _KEY_INDEX_DTYPE)
    spec = _create_spec(op, queries, upper_range, np.dtype(bool))
    spec = spec._replace(is_inverted=validation.validate_static_bool(op, "invert", invert))
    with tracing.name_scope(name), tracing.allow_parameter_transfers(element):
        return match_queries(spec, keys, queries, None)


def index_of(
    keys: ArrayLike,
    queries: ArrayLike,
    *,
    where: ArrayLike | None = None,
    upper_range: int | None = None,
    name: str | None = None,
) -> Array:
    """Each query's first index in `keys`, or -1 if no key equals it. NaN equals nothing.

    Args:
      keys: A vector or list in any order. It is gathered if it is sharded.
      queries: Bools, integers or floats, of any shape and real dtype.
      where: A boolean mask that broadcasts to `keys`. A masked key matches no query.
      upper_range, name: As for `isin`.

    Examples:
      Looks ids up in a padded `unique_all`:

      >>> u = jaxops.unique_all(jnp.array([70, 20, 70]))
      >>> jaxops.index_of(u.values, jnp.array([70, 0, 20]), where=u.counts > 0).tolist()
      [1, -1, 0]
    """
    op, kinds = "index_of", _get_kinds(upper_range)
    key_array = _validate_keys(op, "keys", keys, kinds)
    query_array = validation.validate_array_like(op, "queries", queries, kinds)
    where = validation.validate_broadcastable(op, "where", where, ("bool",), key_array.shape)
    spec = _create_spec(op, query_array, upper_range, tracing.get_default_int())
    with tracing.name_scope(name), tracing.allow_parameter_transfers(queries):
        return match_queries(spec, key_array, query_array, where)


def _convert_keys(op: str, name: str, keys: Any, kinds: tuple[validation.Kind, ...]) -> Array:
    if isinstance(keys, list | tuple) and not keys:
        keys = np.zeros(0, np.int32)  # NumPy would make it float64, which is not a dtype of ids
    return validation.validate_array_like(op, name, keys, kinds)


def _validate_keys(op: str, name: str, keys: Any, kinds: tuple[validation.Kind, ...]) -> Array:
    keys = _convert_keys(op, name, keys, kinds)
    if keys.ndim != 1:
        raise ValueError(
            f"{op}: `{name}` must be a vector, got shape {keys.shape}. "
            "Map over its other axes with `jax.vmap`."
        )
    validation.check_count_fits_dtype(op, name, keys.size, _KEY_INDEX_DTYPE)
    return keys


def _is_typed(x: object) -> bool:
    """False for Python numbers and lists, also after `jit` has converted them."""
    if isinstance(x, Array):
        return not jax.typeof(x).weak_type
    return isinstance(x, np.ndarray | np.generic)


def _get_kinds(upper_range: int | None) -> tuple[validation.Kind, ...]:
    return validation.REAL_KINDS if upper_range is None else validation.ID_KINDS


def _create_spec(op: str, queries: Array, upper_range: int | None, dtype: np.dtype) -> MatchSpec:
    if upper_range is not None:
        upper_range = validation.validate_upper_range(op, upper_range, queries.dtype)
    return MatchSpec(op, upper_range, dtype)
