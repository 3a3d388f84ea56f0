"""Maps a function over many arrays, with one program for all those of one size and dtype."""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._numerics.sizes import is_static

# Reasoned: copying more elements takes longer than the launches that a batch saves.
_MAX_BATCH_SIZE = 1 << 24


def map_leaves[T](
    function: Callable[[Array], T], leaves: Sequence[Array]
) -> list[tuple[list[int], T]]:
    """For each group, its indices in `leaves` and its stacked results.

    `function` must not depend on the shape of a leaf.
    """
    leaves, groups = list(map(_flatten_unless_sharded, leaves)), collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[jax.typeof(leaf).update(weak_type=False)].append(index)
    return [(x, _map_group(function, [leaves[i] for i in x])) for x in groups.values()]


def _flatten_unless_sharded(leaf: Array) -> Array:
    mesh = jax.typeof(leaf).sharding.mesh
    may_be_sharded = any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))
    return leaf if may_be_sharded else leaf.ravel()


def _map_group[T](function: Callable[[Array], T], group: list[Array]) -> T:
    if len(group) == 1:
        return jax.tree.map(lambda x: x[None], function(group[0]))
    cpu, default = (functools.partial(f, function) for f in (_map_in_loop, _map_in_batches))
    return lax.platform_dependent(group, cpu=cpu, default=default)


def _map_in_loop[T](function: Callable[[Array], T], group: list[Array]) -> T:
    """Copies one leaf at a time. On a GPU, the host would wait for each `switch`."""
    branches = [lambda leaf=leaf: leaf for leaf in group]
    indices = np.arange(len(group), dtype=np.int32)
    return lax.map(lambda index: function(lax.switch(index, branches)), indices)


def _map_in_batches[T](function: Callable[[Array], T], group: list[Array]) -> T:
    size = group[0].size
    count = max(1, _MAX_BATCH_SIZE // max(size, 1)) if is_static(size) else 1
    batches = (jnp.stack(group[i : i + count]) for i in range(0, len(group), count))
    return jax.tree.map(lambda *x: jnp.concatenate(x), *map(jax.vmap(function), batches))
