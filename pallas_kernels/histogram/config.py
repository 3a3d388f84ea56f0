"""The launch configs of the histogram kernels. Each value is marked as measured or reasoned.

Measured means on a Hopper GPU with JAX 0.11.2.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class HotBinConfig:
    slot_count: int  # a power of two
    replica_count: int  # of each slot; a power of two
    sample_count: int


@dataclasses.dataclass(frozen=True)
class MosaicConfig:
    # Measured: 4-byte input is then counted at memory bandwidth.
    threads_per_sm: int = 1024
    # Measured: per loop iteration, of elements widened to 4 bytes. Half or twice is no faster.
    bytes_per_thread: int = 64
    # Reasoned: for a single input of 1 or 2 bytes per element, to keep enough bytes in flight.
    min_vectors_per_thread: int = 2
    # Measured: for long rows, two blocks per SM gain nothing, and flush twice as much.
    blocks_per_sm: int = 1
    # Reasoned: shorter regions take under two iterations of such a block, and get smaller blocks.
    min_long_region_size: int = 1 << 15
    # Reasoned: short rows are grouped into regions of this many elements.
    short_region_size: int = 1 << 13
    # Reasoned: a strided region reads at least this many contiguous bytes, if its bins fit.
    segment_bytes: int = 256
    # Reasoned: one block counts this many ids in less time than a second launch takes.
    max_single_block_size: int = 1 << 16
    # Reasoned: with a replica of the bins per lane, a warp's atomics have no bank conflicts.
    weighted_replica_count: int = 32
    narrow_replica_count: int = 32  # for counts of 1- and 2-byte input
    # Measured: counts of wider input gain nothing from replicas.
    replica_count: int = 1
    # Reasoned: initialising and flushing shared memory stays under an eighth of a block's work.
    min_elements_per_entry: int = 8
    # Reasoned: each slice reads the input from L2. With more, global atomics are faster.
    max_slice_count: int = 8
    max_weighted_slice_count: int = 4
    # Reasoned: weighted bins with fewer replicas get a cache of hot bins.
    min_uncached_replica_count: int = 16
    # Reasoned: a warp then reads its tags with at most one bank conflict. The samples find every
    # bin that has over 1% of the elements.
    shared_hot_bins: HotBinConfig = HotBinConfig(64, 32, 1024)
    # Reasoned: global atomics serialise per cache line, so bins down to 0.03% count as hot.
    global_hot_bins: HotBinConfig = HotBinConfig(4096, 1, 8192)
    global_weighted_hot_bins: HotBinConfig = HotBinConfig(512, 8, 8192)
    # Reasoned: reading a bit pattern's bin takes a third of the instructions of mapping it.
    min_reads_per_pattern: int = 2
    # Measured: the kernel initialises and writes every bin. XLA is faster at 8, but not at 32.
    min_elements_per_bin: int = 16
    # Reasoned: one block writes this many bins in less time than XLA's extra launch takes.
    max_free_bin_count: int = 4096


@dataclasses.dataclass(frozen=True)
class TritonConfig:
    # Measured: the fastest combination at 256 bins.
    warp_count: int = 1
    programs_per_sm: int = 32
    tile_size: int = 128
    # Measured: each weight is compared with every bin, this many pairs at once.
    weighted_pair_count: int = 1024
    # Reasoned: a 64 x 64 int32 accumulator takes half of a warp's registers.
    max_bin_count: int = 4096
    # Reasoned: one element's comparisons fill `weighted_pair_count`.
    max_weighted_bin_count: int = 1024
    # Measured: XLA's scatter is level or faster at twice as many bins.
    max_fast_bin_count: int = 256
    max_fast_weighted_bin_count: int = 16
    # Measured: XLA's scatter is faster on less.
    min_element_count: int = 1 << 20
    min_row_length: int = 1 << 14
