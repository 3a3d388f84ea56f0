"""The compaction kernels' launch config and crossovers. Every value is reasoned, none measured.

`auto` selects the kernel for all other input because it makes fewer launches than XLA, and moves no
more bytes: XLA also writes the flags' prefix sum and the flagged indices, and reads them back.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MosaicConfig:
    # Reasoned: 1,024 threads of up to 64 registers are resident on an SM, so there is one wave.
    warps_per_block: int = 8
    blocks_per_sm: int = 4
    # Reasoned: 64 KiB of 4-byte keys in flight per SM cover the latency of device memory.
    key_loads_per_lane: int = 16
    value_loads_per_lane: int = 4
    # Reasoned: writing and reading this many values moves fewer bytes than reading the tile again.
    cached_values_per_tile: int = 384
    # Reasoned: smaller input is read again from the L2 cache.
    min_cached_bytes: int = 1 << 25
    # Reasoned: with a warp per row, this many rows give each SM half of the warps above.
    min_single_pass_rows_per_sm: int = 16
