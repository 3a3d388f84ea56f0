"""Block collectives. Every thread of the block must call them together.

`partials_smem` is a scratch array with one element per warp, in the dtype of `value`. A
`sync_block` must separate two collectives that use the same one.
"""

import jax
import numpy as np
from jax import Array, lax
from jaxlib.mlir.dialects import gpu

from pallas_kernels.mosaic import memory, warp
from pallas_kernels.mosaic.inline import call_inline
from pallas_kernels.mosaic.support import WARP_SIZE


def sync_block() -> None:
    """Makes each thread's earlier memory accesses precede every thread's later ones."""

    def emit() -> None:
        gpu.barrier()

    call_inline(emit)


def reduce_block(reduction: warp.Reduction, value: Array, partials_smem: jax.Ref) -> Array:
    """Returns the reduction of `value` over the block, in every thread."""
    partials = _exchange_partials(reduction, warp.reduce_warp(reduction, value), partials_smem)
    return warp.reduce_warp(reduction, partials)


def scan_block(
    reduction: warp.Reduction, value: Array, partials_smem: jax.Ref
) -> tuple[Array, Array]:
    """Returns the inclusive scan of `value` in thread order, and its reduction over the block."""
    warp_scan = warp.scan_warp(reduction, value)
    partials = _exchange_partials(reduction, warp_scan, partials_smem)
    is_earlier_warp = warp.get_lane_index() < warp.get_warp_index()
    earlier = lax.select(is_earlier_warp, partials, warp.get_identity(reduction, value.dtype))
    block_scan = warp.COMBINERS[reduction](warp.reduce_warp(reduction, earlier), warp_scan)
    return block_scan, warp.reduce_warp(reduction, partials)


def _exchange_partials(reduction: warp.Reduction, partial: Array, partials_smem: jax.Ref) -> Array:
    """Returns, in lane `i`, the `partial` of the last lane of warp `i`, or else the identity."""
    lane_index, warp_count = warp.get_lane_index(), partials_smem.size
    memory.store(partials_smem, warp.get_warp_index(), partial, lane_index == WARP_SIZE - 1)
    sync_block()
    partials = memory.load(partials_smem, lax.min(lane_index, np.int32(warp_count - 1)))
    identity = warp.get_identity(reduction, partial.dtype)
    return lax.select(lane_index < warp_count, partials, identity)
