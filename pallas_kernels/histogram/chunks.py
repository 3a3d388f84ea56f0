"""Divides the elements of each row among several blocks."""

import math

_MAX_CHUNK_SIZE = 2**30  # so that a chunk's int32 counts cannot overflow
_MAX_WAVE_COUNT = 4


def select_chunk_count(
    row_count: int, row_length: int, resident_block_count: int, min_chunk_size: int
) -> int:
    """Returns the number of chunks per row that minimises the estimated run time.

    Each chunk is one block, whose fixed cost is that of `min_chunk_size` elements.
    """
    min_count = math.ceil(row_length / _MAX_CHUNK_SIZE)
    max_count = min(
        row_length // min_chunk_size, math.ceil(_MAX_WAVE_COUNT * resident_block_count / row_count)
    )

    def estimate_time(chunk_count: int) -> float:
        wave_count = math.ceil(row_count * chunk_count / resident_block_count)
        return wave_count * (row_length / chunk_count + min_chunk_size)

    return min(range(min_count, max(min_count, max_count) + 1), key=estimate_time)
