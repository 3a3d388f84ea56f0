"""`tree.histogram` and `tree.quantile`, of a model whose layers have six arrays each."""

import jax.numpy as jnp
import numpy as np
from workload import Case, Workload

import jaxops


def generate_model(rng, n, layer_count):
    width = round((n / layer_count / 12) ** 0.5)
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    shapes += [(width,), (4 * width,)]
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes * layer_count)


def build_tree_histogram(rng, n, layer_count=24):
    return Workload(
        generate_model(rng, n, layer_count),
        lambda *leaves: [x.counts for x in jaxops.tree.histogram(leaves)],
        {
            "jnp": lambda *leaves: [jnp.histogram(x, 100)[0] for x in leaves],
            "numpy": lambda *leaves: [np.histogram(x, 100)[0] for x in leaves],
        },
        tolerance=1e-2,  # `jnp` rounds some edges differently
    )


def build_tree_quantile(rng, n, layer_count=24):
    def concatenate_and_select(xp):
        return lambda *leaves: xp.quantile(xp.concatenate([x.ravel() for x in leaves]), 0.9)

    return Workload(
        generate_model(rng, n, layer_count),
        lambda *leaves: jaxops.tree.quantile(leaves, 0.9),
        {"jnp": concatenate_and_select(jnp), "numpy": concatenate_and_select(np)},
        tolerance=1e-5,
    )


CPU_CASES = [Case(build, 10**7) for build in (build_tree_histogram, build_tree_quantile)]
GPU_CASES = [Case(build, 2**26) for build in (build_tree_histogram, build_tree_quantile)]
