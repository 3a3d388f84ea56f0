"""Scales a histogram so that it integrates to 1, however large or small its sums and widths."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import tracing
from jaxops._numerics.scaled_float import ScaledFloat

type _Arguments = tuple[Array, Sequence[ScaledFloat]]


@jax.custom_jvp
def normalise_counts(counts: Array, widths: Sequence[ScaledFloat]) -> Array:
    """`counts` is float, and ends with an axis for each of `widths`."""
    scaled = ScaledFloat.from_array(counts)
    scaled = scaled._replace(mantissa=scaled.mantissa.astype(widths[0].mantissa.dtype))
    total = scaled.sum(_get_bin_axes(widths))
    return scaled.divide(_compute_volumes(widths)).divide(total).to_array()


@normalise_counts.defjvp
@tracing.use_standard_promotion()
def _compute_density_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Array, Array]:
    (counts, widths), (tangent, width_tangents) = primals, tangents
    density, axes = normalise_counts(counts, widths), _get_bin_axes(widths)
    volumes = _compute_volumes(widths).to_array()
    numerator = tangent / volumes - density * tangent.sum(axes, keepdims=True)
    # The relative change of a volume is the sum of the relative changes of its widths.
    relative_changes = [
        jnp.expand_dims(width_tangent.mantissa / width.mantissa, axes[index + 1 :])
        for index, (width, width_tangent) in enumerate(zip(widths, width_tangents, strict=True))
    ]
    return density, numerator / counts.sum(axes, keepdims=True) - density * sum(relative_changes)


def _get_bin_axes(widths: Sequence[ScaledFloat]) -> tuple[int, ...]:
    return tuple(range(-len(widths), 0))


def _compute_volumes(widths: Sequence[ScaledFloat]) -> ScaledFloat:
    mantissa, exponent = widths[0]
    for width in widths[1:]:
        mantissa = jnp.expand_dims(mantissa, -1) * width.mantissa
        exponent = jnp.expand_dims(exponent, -1) + width.exponent
    return ScaledFloat(mantissa, exponent)
