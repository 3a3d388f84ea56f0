"""Keeps an elementwise function of long vectors vectorised on the CPU, whatever their length.

XLA splits such a loop between cores, and vectorises it only if the chunks are equal.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import compat
from jaxops._core.operation import AxisSpec, LoweringContext, Operation, OutputTypes, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics import sort_keys
from pallas_kernels.sizes import is_static

CPU_ALIGNMENT = 192  # a multiple of the usual numbers of chunks
_MIN_SPLIT_LENGTH = 1 << 15  # XLA does not split shorter loops


def _needs_alignment(shape: tuple[int, ...]) -> bool:
    is_long_vector = len(shape) == 1 and is_static(*shape) and shape[0] >= _MIN_SPLIT_LENGTH
    return is_long_vector and shape[0] % CPU_ALIGNMENT > 0 and compat.HAS_FAST_CONCATENATE


def map_aligned(function: Callable[..., Array], target: Target, *arrays: Array) -> Array:
    """`function(*arrays)`, computed as an aligned part and a remainder where that is faster."""
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    if not (target.uses_cpu_implementation and _needs_alignment(shape)):
        return function(*arrays)
    aligned_length = math.prod(shape) // CPU_ALIGNMENT * CPU_ALIGNMENT
    return jnp.concatenate(
        [
            function(*(x if x.size == 1 else x[part] for x in arrays))
            for part in (slice(aligned_length), slice(aligned_length, None))
        ]
    )


class _Outputs(NamedTuple):
    result: Array


@dataclasses.dataclass(frozen=True)
class _CompareFloats(Operation[tuple[Array, Array], _Outputs]):
    relation: sort_keys.Relation

    output_class = _Outputs
    is_piecewise_constant = True
    runs_per_shard = False

    def get_output_types(self, operands: tuple[Array, Array]) -> OutputTypes:
        return {"result": jax.ShapeDtypeStruct((), bool)}

    def compute_outputs(self, context: LoweringContext, operands: tuple[Array, Array]) -> _Outputs:
        compare = functools.partial(sort_keys.compare_floats, self.relation)
        return _Outputs(map_aligned(compare, context.target, *operands))


def compare_floats(relation: sort_keys.Relation, x: Array, y: Array) -> Array:
    if not _needs_alignment(jnp.broadcast_shapes(x.shape, y.shape)):
        return sort_keys.compare_floats(relation, x, y)
    vectors = lax.broadcast_to_rank(x, 1), lax.broadcast_to_rank(y, 1)
    return apply_operation(_CompareFloats(relation), vectors, AxisSpec(1)).result
