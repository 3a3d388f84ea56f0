"""Defers a function to lowering, where x64 is on and the platform is known."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._core import compat
from jaxops._core.operation import AxisSpec, LoweringContext, Operation, Target
from jaxops._core.primitive import apply_operation


def call_deferred[Outputs](
    function: Callable[..., Outputs],
    spec: object,
    operands: object,
    rank: int = 0,
    **traits: Any,
) -> Outputs:
    """Calls `function(spec, row)` for each row of the first `rank` axes of the pytree `operands`.

    `function` is defined at module level, and `spec` is hashable.
    `traits` are the other fields of `_Deferred`.
    """
    return apply_operation(_Deferred(function, spec, **traits), operands, AxisSpec(rank))


@functools.cache
def _jit_function(function: Callable[..., Any], takes_target: bool) -> Any:
    """Through `jit`'s cache, the output types and the lowering share one trace."""
    return jax.jit(function, static_argnums=(0, 2) if takes_target else 0)


@dataclasses.dataclass(frozen=True, repr=False)
class _Deferred(Operation[Any, Any]):
    function: Callable[..., Any]
    spec: object
    takes_target: bool = False  # as a third argument, which must not affect the output types
    is_elementwise: bool = False  # then it gets all rows at once
    runs_per_shard: bool = False
    is_piecewise_constant: bool = False
    scalar_dtype: np.dtype | None = None  # of the only output, if known without a trace

    def __repr__(self) -> str:
        return f"{self.function.__qualname__}({self.spec})"

    def get_output_types(self, operands: Any) -> Any:
        if self.scalar_dtype is not None:
            return jax.ShapeDtypeStruct((), self.scalar_dtype)
        with compat.use_lowering_settings():
            return self._call(Target("other"), operands, is_abstract=True)

    def compute_outputs(self, context: LoweringContext, operands: Any) -> Any:
        call = functools.partial(self._call, context.target)
        return call(operands) if self.is_elementwise else context.axes.map_rows(call, operands)

    def _call(self, target: Target, operands: Any, is_abstract: bool = False) -> Any:
        jitted = _jit_function(self.function, self.takes_target)
        call = jitted.eval_shape if is_abstract else jitted
        return call(self.spec, operands, *[target] * self.takes_target)
