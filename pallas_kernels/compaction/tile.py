"""One warp's work on one tile of a row. Lane `i` holds the bits of elements `32 * i` onwards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.compaction.config import MosaicConfig
from pallas_kernels.compaction.mosaic_plan import TILE_SIZE
from pallas_kernels.compaction.problem import CompactionProblem
from pallas_kernels.mosaic import memory, thread, warp
from pallas_kernels.mosaic.inline import ZERO
from pallas_kernels.mosaic.support import WARP_SIZE

# A list holds int16 offsets in a tile. Two elements of padding after each 64 put the lanes of a
# fully flagged tile in different banks.
LIST_SIZE = TILE_SIZE + TILE_SIZE // 32


class InputRefs(NamedTuple):
    keys: jax.Ref
    mask: jax.Ref | None
    values: jax.Ref | None
    fill_value: jax.Ref


class TileWords[T](NamedTuple):
    flags: T
    mask: T | None


class BitRanks(NamedTuple):
    """A word in each lane, and the prefix sum of the words' population counts."""

    word: Array
    exclusive_sum: Array
    total: Array


def rank_bits(word: Array) -> BitRanks:
    bit_count = thread.count_bits(word)
    inclusive_sum = warp.scan_warp("add", bit_count)
    return BitRanks(word, inclusive_sum - bit_count, warp.shuffle(inclusive_sum, WARP_SIZE - 1))


def get_flat_index(row: ArrayLike, row_length: int, index: ArrayLike) -> Array:
    """In int64, which also lets LLVM fold a constant that is added later into the address."""
    row, index = (lax.convert_element_type(x, np.int64) for x in (row, index))
    return row * row_length + index


class Tile:
    def __init__(
        self,
        problem: CompactionProblem,
        config: MosaicConfig,
        inputs: InputRefs,
        row: ArrayLike,
        index: Array,
    ) -> None:
        self._problem, self._config, self._inputs = problem, config, inputs
        self._lane = warp.get_lane_index()
        self.index, self.start = index, index * TILE_SIZE
        self._flat_start = get_flat_index(row, problem.row_length, self.start)

    def compute_words(self) -> TileWords[Array]:
        full_tile_count, tail_length = divmod(self._problem.row_length, TILE_SIZE)
        if full_tile_count and tail_length:
            flags, mask = lax.cond(
                self.start < full_tile_count * TILE_SIZE,
                lambda: self._evaluate_predicate(TILE_SIZE),
                lambda: self._evaluate_predicate(tail_length),
            )
        else:
            flags, mask = self._evaluate_predicate(tail_length or TILE_SIZE)
        unmasked = self._get_tail_mask() if mask is None else mask & self._get_tail_mask()
        if self._problem.uses_previous:
            flags |= ~self._shift_mask(unmasked)
        return TileWords(flags & unmasked, None if mask is None else unmasked)

    def _evaluate_predicate(self, length: int) -> TileWords[Array]:
        """Each step reads 32 consecutive elements, and a ballot makes them the word of one lane."""
        problem, inputs, lane = self._problem, self._inputs, self._lane
        step_count = -(-length // WARP_SIZE)
        unroll = min(step_count, self._config.key_loads_per_lane if length == TILE_SIZE else 4)

        def evaluate_steps(first_step: Array, words: TileWords[Array]) -> TileWords[Array]:
            first = first_step * WARP_SIZE
            if length == TILE_SIZE:
                base = self._get_flat_index(first + lane)
                indices = [base + i * WARP_SIZE for i in range(unroll)]
            else:
                offsets = (first + lane + i * WARP_SIZE for i in range(unroll))
                indices = [self._get_flat_index(lax.min(x, np.int32(length - 1))) for x in offsets]
            keys = [self._load_key(index) for index in indices]
            masks = [memory.load(inputs.mask, x) for x in indices if inputs.mask is not None]
            previous_keys: list[Array | None] = [None] * unroll
            if problem.uses_previous:
                before = self._load_key(self._get_flat_index(lax.max(first - 1, -self.start)))
                is_last_lane, lower_lane = lane == WARP_SIZE - 1, lane - 1
                previous_keys = [
                    warp.shuffle(lax.select(is_last_lane, earlier, key), lower_lane)
                    for earlier, key in zip([before, *keys], keys, strict=False)
                ]
            (flags, mask), owned_step = words, lane - first_step
            for i, pair in enumerate(zip(keys, previous_keys, strict=True)):
                is_owner = owned_step == i
                flags = lax.select(is_owner, warp.ballot(problem.compute_flags(*pair)), flags)
                if mask is not None:
                    mask = lax.select(is_owner, warp.ballot(masks[i]), mask)
            return TileWords(flags, mask)

        empty = TileWords(ZERO, None if inputs.mask is None else ZERO)
        return thread.fold_range(0, step_count, unroll, evaluate_steps, empty)

    def _load_key(self, flat_index: Array) -> Array:
        key = memory.load(self._inputs.keys, flat_index)
        # Mosaic has no arithmetic on 8-bit integers.
        return key.astype(np.int32) if key.dtype in (np.int8, np.uint8) else key

    def _get_flat_index(self, offset: Array) -> Array:
        return self._flat_start + offset.astype(np.int64)

    def _get_tail_mask(self) -> Array:
        """The bits of this lane's elements that lie within the row."""
        remaining = self._problem.row_length - self.start - self._lane * 32
        partial = (1 << lax.clamp(ZERO, remaining, np.int32(31))) - 1
        return lax.select(remaining >= 32, np.int32(-1), partial)

    def follows_unmasked(self) -> Array:
        """Whether an unmasked element directly precedes this tile."""
        if self._inputs.mask is None:
            return self.start > 0
        return memory.load(self._inputs.mask, self._flat_start - 1, self.start > 0)

    def _shift_mask(self, mask: Array) -> Array:
        """The bits of the elements whose predecessor is unmasked."""
        carry = lax.select(self._lane == 0, self.follows_unmasked(), warp.shuffle_up(mask, 1) < 0)
        return mask << 1 | carry.astype(np.int32)

    def find_run_stops(self, flags: Array, mask: Array) -> Array:
        """The bits of the elements that follow the last element of a run."""
        return self._shift_mask(mask) & (flags | ~mask) & self._get_tail_mask()

    def list_offsets(self, bits: BitRanks, list_smem: jax.Ref) -> Callable[[Array], Array]:
        """Returns a function from the rank of a set bit to its offset in the tile."""
        list_start, word_start = warp.get_warp_index() * LIST_SIZE, self._lane * 32

        def get_list_index(rank: Array) -> Array:
            return list_start + rank + (rank >> 6 << 1)

        def append_lowest_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
            rank, word = state
            memory.store(list_smem, get_list_index(rank), word_start + thread.find_lowest_bit(word))
            return rank + 1, word & word - 1

        warp.sync_warp()  # the previous tile's list may still be read
        lax.while_loop(lambda x: x[1] != 0, append_lowest_bit, (bits.exclusive_sum, bits.word))
        warp.sync_warp()
        return lambda rank: memory.load(list_smem, get_list_index(rank)).astype(np.int32)

    def gather_values(self, get_offset: Callable[[Array], Array], *destination: Any) -> None:
        """`copy_values` from the input, at each rank's offset in the tile."""
        ref = self._inputs.keys if self._inputs.values is None else self._inputs.values
        self.copy_values(
            lambda x: memory.load(ref, self._get_flat_index(get_offset(x))), *destination
        )

    def copy_values(
        self, read_value: Callable[[Array], Array], count: Array, ref: jax.Ref, flat_start: Array
    ) -> None:
        """Sets `ref[flat_start + rank] = read_value(rank)` for each rank below `count`."""
        unroll = min(self._config.value_loads_per_lane, -(-self._problem.row_length // WARP_SIZE))

        def copy_batch(first: Array) -> None:
            ranks = [first + i * WARP_SIZE for i in range(unroll)]
            values = [read_value(lax.min(rank, count - 1)) for rank in ranks]
            base = flat_start + first.astype(np.int64)
            for i, (rank, value) in enumerate(zip(ranks, values, strict=True)):
                memory.store(ref, base + i * WARP_SIZE, value, rank < count)

        thread.for_range(self._lane, count, unroll * WARP_SIZE, copy_batch)

    def write_inverse(
        self, flags: BitRanks, mask: Array | None, earlier_flag_count: Array, ref: jax.Ref
    ) -> None:
        lane, word_base = self._lane, earlier_flag_count + flags.exclusive_sum - 1
        length = lax.min(self._problem.row_length - self.start, np.int32(TILE_SIZE))

        def write_word(first: Array) -> None:
            step, offset = first >> 5, first + lane
            bit_count = thread.count_bits(warp.shuffle(flags.word, step) << 31 - lane)
            rank = warp.shuffle(word_base, step) + bit_count
            if mask is not None:
                rank = lax.select(warp.shuffle(mask, step) << 31 - lane < 0, rank, np.int32(-1))
            memory.store(ref, self._get_flat_index(offset), rank, offset < length)

        thread.for_range(0, length, WARP_SIZE, write_word)
