"""The 64-bit steps between a streaming histogram's uint32 words and its bins."""

import dataclasses
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jaxops._algorithms.binning.operation import BinOperands, BinOutputs, ComputeBins
from jaxops._core import sharding, tracing
from jaxops._core.operation import LoweringContext, Operation, OutputTypes
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats
from jaxops._numerics.double_double import WORD_COUNT, DoubleDouble


def encode_values(values: Array | np.ndarray) -> Array:
    """The `DoubleDouble` words of real values. Concrete ones keep their full width."""
    if tracing.is_concrete(values):
        return DoubleDouble.from_array(jax.device_get(values)).to_words()
    return _encode_traced_values(cast(Array, values))


@tracing.jit_implementation()
def _encode_traced_values(values: Array) -> Array:
    flat_values = sharding.replicate_axes(values).ravel()
    words = apply_operation(_EncodeValues(), (flat_values,)).words
    return words.reshape(*values.shape, WORD_COUNT)


class _EncodedValues(NamedTuple):
    words: Array


@dataclasses.dataclass(frozen=True)
class _EncodeValues(Operation[tuple[Array], _EncodedValues]):
    output_class = _EncodedValues
    is_piecewise_constant = True  # integer words; the caller differentiates their values
    runs_per_shard = False

    def get_output_types(self, operands: tuple[Array]) -> OutputTypes:
        return {"words": jax.ShapeDtypeStruct((operands[0].shape[-1], WORD_COUNT), np.uint32)}

    def compute_outputs(self, context: LoweringContext, operands: tuple[Array]) -> _EncodedValues:
        return _EncodedValues(DoubleDouble.from_array(*operands).to_words())


@dataclasses.dataclass(frozen=True)
class ComputeBinsFromEdgeWords(ComputeBins):
    """`operands.edges` holds the words of the edges. The output edges are rounded to a float."""

    def compute_row(self, operands: BinOperands) -> BinOutputs:
        assert operands.edges is not None
        outputs = self._compute_explicit_bins(*DoubleDouble.from_words(operands.edges))
        return outputs._replace(edges=floats.from_float64(outputs.edges, self.edge_dtype))
