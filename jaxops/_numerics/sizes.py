"""Array sizes, which may be symbolic dimensions of `jax.export`."""

from jax import export


def is_static(*sizes: int) -> bool:
    return not any(map(export.is_symbolic_dim, sizes))
