"""The counting-sort kernels' launch config and crossovers. Every value is reasoned, none measured.

`auto` selects the kernel for all other input because it makes fewer launches than XLA, and moves no
more bytes: it reads the ids twice, while XLA's sort reads and writes keys and indices in each pass.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MosaicConfig:
    # Reasoned: each block sums the counts of all blocks of its row, so few large blocks do least.
    max_warp_count: int = 32
    blocks_per_sm: int = 1
    # Reasoned: with 1,024 groups, a tile then holds 16 ids of each: two sectors of `order`.
    max_items_per_thread: int = 16
    # Reasoned: 32 KiB of ids in flight per SM.
    loads_per_thread: int = 8
    # Reasoned: counting 32 ids per thread from the L2 cache takes about as long as a launch.
    max_single_pass_length: int = 1 << 15
    # Reasoned: a smaller tile has too few ids per group for its stores to coalesce.
    min_staged_items_per_thread: int = 4
    # Reasoned: `match.any` takes a step per distinct id in the warp, and ballots take one per bit.
    uses_match_instruction: bool = False
    # Reasoned: with more groups, clearing and scanning the counters outweighs ranking the ids.
    max_fast_group_count: int = 2048
