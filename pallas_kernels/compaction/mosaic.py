"""Compaction in Mosaic GPU. Each warp owns consecutive tiles of one row, and no block waits.

If there are many rows, or short ones, a warp takes a whole row in one launch. Otherwise a first
launch packs the flags into words and counts them, and a second sums the counts of the earlier warps
and writes the outputs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels.compaction.config import MosaicConfig
from pallas_kernels.compaction.mosaic_plan import TILE_SIZE, LaunchPlan
from pallas_kernels.compaction.problem import CompactionProblem
from pallas_kernels.compaction.tile import (
    LIST_SIZE,
    BitRanks,
    InputRefs,
    Tile,
    TileWords,
    get_flat_index,
    rank_bits,
)
from pallas_kernels.gpu_spec import GpuSpec
from pallas_kernels.mosaic import block, launch, memory, thread, warp
from pallas_kernels.mosaic.inline import ZERO, convert_scalar
from pallas_kernels.mosaic.support import WARP_SIZE

_PER_FLAG_OUTPUTS = ("values", "indices", "counts")


class _Prefix(NamedTuple):
    """A summary of the flags in a range of a row."""

    flag_count: Array
    last_index: Array  # of a flagged element, or 0


_PREFIX_REDUCTIONS: tuple[warp.Reduction, ...] = ("add", "max")  # one per field


class _FirstPass[T](NamedTuple):
    """What the first launch leaves for the second."""

    words: TileWords[T] | None
    # The values of each sparsely flagged tile, so that its keys are read from memory only once.
    cached_values: T | None
    warp_prefixes: T  # a `_Prefix` per warp, of the earlier warps of its block
    block_totals: T  # a `_Prefix` per block


class _Scratch[T](NamedTuple):
    starts: T
    stops: T | None  # without a mask, each run stops where the next starts
    partials: list[T]  # one array per block collective


def compact(
    problem: CompactionProblem, config: MosaicConfig, plan: LaunchPlan, gpu: GpuSpec
) -> dict[str, Array]:
    """Returns the requested outputs by name."""
    warp_count, has_mask = config.warps_per_block, problem.mask is not None
    launch_kernel = functools.partial(
        launch.launch_kernel,
        block_count=plan.block_count,
        thread_count=warp_count * WARP_SIZE,
        gpu=gpu,
    )
    inputs = InputRefs(problem.keys, problem.mask, problem.values, problem.fill_value)  # type: ignore[arg-type]
    list_type = ShapeDtypeStruct((warp_count, LIST_SIZE), np.int16)
    scratch = _Scratch(
        starts=list_type,
        stops=list_type
        if has_mask and problem.uses_previous and problem.requests("counts")
        else None,
        partials=[ShapeDtypeStruct((warp_count,), np.int32)] * 3,
    )
    create_warp = functools.partial(_Warp, problem, config, plan)
    if plan.is_single_pass:
        return launch_kernel(
            lambda *refs: create_warp(*refs).compact_row(),
            name="compact_rows",
            inputs=inputs,
            outputs=problem.output_types,
            scratch=scratch,
        )

    tiles_shape = (problem.row_count, -(-problem.row_length // TILE_SIZE))
    word_type = ShapeDtypeStruct((*tiles_shape, WARP_SIZE), np.int32)
    words = TileWords(
        word_type, word_type if has_mask and problem.requests("counts", "inverse") else None
    )
    cache_type = ShapeDtypeStruct((*tiles_shape, plan.cached_values_per_tile), problem.keys.dtype)
    first_pass = launch_kernel(
        lambda inputs, outputs, scratch: create_warp(inputs, {}, scratch).count_flags(outputs),
        name="count_flags",
        inputs=inputs._replace(values=None),
        outputs=_FirstPass(
            words=words if problem.requests(*_PER_FLAG_OUTPUTS, "inverse") else None,
            cached_values=cache_type if cache_type.size else None,
            warp_prefixes=ShapeDtypeStruct((plan.block_count, warp_count, 2), np.int32),
            block_totals=ShapeDtypeStruct((plan.block_count, 2), np.int32),
        ),
        scratch=scratch._replace(stops=None),
    )
    return launch_kernel(
        lambda inputs, *refs: create_warp(inputs[0], *refs).write_flagged(inputs[1]),
        name="write_flagged",
        inputs=(inputs, first_pass),
        outputs=problem.output_types,
        scratch=scratch,
    )


class _Warp:
    """The code of one warp. Each public method is the body of a kernel."""

    def __init__(
        self,
        problem: CompactionProblem,
        config: MosaicConfig,
        plan: LaunchPlan,
        inputs: InputRefs,
        outputs: dict[str, jax.Ref],
        scratch: _Scratch[jax.Ref],
    ) -> None:
        self._problem, self._config, self._plan = problem, config, plan
        self._inputs, self._outputs, self._scratch = inputs, outputs, scratch
        self._lane, self._block = warp.get_lane_index(), thread.get_block_index()
        self._grid_warp = self._block * config.warps_per_block + warp.get_warp_index()
        self._warps_per_row = (
            1 if plan.is_single_pass else plan.blocks_per_row * config.warps_per_block
        )
        self._row = lax.div(self._grid_warp, np.int32(self._warps_per_row))
        self._row_warp = self._grid_warp - self._row * self._warps_per_row
        self._tile_count = -(-problem.row_length // TILE_SIZE)
        self._first_tile = self._row_warp * plan.tiles_per_warp
        self._stop_tile = lax.min(
            self._first_tile + plan.tiles_per_warp, np.int32(self._tile_count)
        )

    def compact_row(self) -> None:
        def compact_tile(index: Array, prefix: _Prefix) -> _Prefix:
            tile = self._get_tile(index)
            return self._write_tile(tile, tile.compute_words(), prefix)

        @pl.when(self._row < self._problem.row_count)
        def _() -> None:
            prefix = self._fold_tiles(compact_tile, _Prefix(ZERO, ZERO))
            self._write_last_count(prefix)
            self._write_padding(prefix.flag_count)

    def count_flags(self, outputs: _FirstPass[jax.Ref]) -> None:
        def count_tile(index: Array, lane_prefix: _Prefix) -> _Prefix:
            tile = self._get_tile(index)
            words = tile.compute_words()
            for ref, word in zip(outputs.words or (), words, strict=False):
                if ref is not None:
                    memory.store(ref, self._get_word_index(index), word)
            if outputs.cached_values is not None:
                self._cache_values(tile, rank_bits(words.flags), outputs.cached_values)
            return _Prefix(
                lane_prefix.flag_count + thread.count_bits(words.flags),
                self._update_last_index(tile, words.flags, lane_prefix.last_index),
            )

        lane_prefix = self._fold_tiles(count_tile, _Prefix(ZERO, ZERO))
        for i, reduction in enumerate(_PREFIX_REDUCTIONS):
            # With the warp's total in its last lane, the first lane gets the exclusive scan.
            total = warp.reduce_warp(reduction, lane_prefix[i])
            total = lax.select(self._lane == WARP_SIZE - 1, total, ZERO)
            scan, block_total = block.scan_block(reduction, total, self._scratch.partials[i])
            memory.store(outputs.warp_prefixes, 2 * self._grid_warp + i, scan, self._lane == 0)
            is_first_thread = thread.get_thread_index() == 0
            memory.store(outputs.block_totals, 2 * self._block + i, block_total, is_first_thread)

    def write_flagged(self, first_pass: _FirstPass[jax.Ref]) -> None:
        def load_words(index: Array) -> TileWords[Array]:
            word_index = self._get_word_index(lax.min(index, np.int32(self._tile_count - 1)))
            return jax.tree.map(lambda ref: memory.load(ref, word_index), first_pass.words)

        def write_tile(
            index: Array, carry: tuple[_Prefix, TileWords[Array]]
        ) -> tuple[_Prefix, TileWords[Array]]:
            (prefix, words), next_words = carry, load_words(index + 1)  # hides the load's latency
            prefix = self._write_tile(
                self._get_tile(index), words, prefix, first_pass.cached_values
            )
            return prefix, next_words

        first_words = load_words(self._first_tile)
        prefix, row_flag_count = self._sum_earlier_warps(first_pass)
        if first_pass.words is not None:
            prefix, _ = self._fold_tiles(write_tile, (prefix, first_words))
            self._write_last_count(prefix)
        self._write_padding(row_flag_count)

    def _get_tile(self, index: Array) -> Tile:
        return Tile(self._problem, self._config, self._inputs, self._row, index)

    def _fold_tiles[Carry](self, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return thread.fold_range(self._first_tile, self._stop_tile, 1, body, carry)

    def _get_word_index(self, tile_index: Array) -> Array:
        word_index = tile_index * WARP_SIZE + self._lane
        return get_flat_index(self._row, self._tile_count * WARP_SIZE, word_index)

    def _get_output_index(self, rank: ArrayLike) -> Array:
        return get_flat_index(self._row, self._problem.size, rank)

    def _get_cache_start(self, tile: Tile) -> Array:
        flat_tile = get_flat_index(self._row, self._tile_count, tile.index)
        return flat_tile * self._plan.cached_values_per_tile

    def _update_last_index(self, tile: Tile, flags: Array, last_index: Array) -> Array:
        """Returns the index of this lane's last flagged element, or `last_index` if it has none."""
        index = tile.start + self._lane * 32 + thread.find_highest_bit(flags)
        return lax.select(flags != 0, index, last_index)

    def _cache_values(self, tile: Tile, flags: BitRanks, cache_ref: jax.Ref) -> None:
        @pl.when((flags.total > 0) & (flags.total <= self._plan.cached_values_per_tile))
        def _() -> None:
            get_offset = tile.list_offsets(flags, self._scratch.starts)
            tile.gather_values(get_offset, flags.total, cache_ref, self._get_cache_start(tile))

    def _sum_earlier_warps(self, first_pass: _FirstPass[jax.Ref]) -> tuple[_Prefix, Array]:
        """Returns the summary of the row before this warp, and the row's flag count."""
        first_block = self._row * self._plan.blocks_per_row

        def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, last_index = memory.load_vector(first_pass.block_totals, 2 * index, 2)
            is_earlier = index < self._block
            return (
                sums[0] + lax.select(is_earlier, count, ZERO),
                lax.max(sums[1], lax.select(is_earlier, last_index, ZERO)),
                sums[2] + count,
            )

        in_block = _Prefix(*memory.load_vector(first_pass.warp_prefixes, 2 * self._grid_warp, 2))
        sums = thread.fold_range(
            first_block + thread.get_thread_index(),
            first_block + self._plan.blocks_per_row,
            self._config.warps_per_block * WARP_SIZE,
            add_block,
            (ZERO, ZERO, ZERO),
        )
        partials = self._scratch.partials
        count = block.reduce_block("add", sums[0], partials[0])
        last_index = block.reduce_block("max", sums[1], partials[1])
        total = block.reduce_block("add", sums[2], partials[2])
        return _Prefix(count + in_block.flag_count, lax.max(last_index, in_block.last_index)), total

    def _write_tile(
        self, tile: Tile, words: TileWords[Array], prefix: _Prefix, cache_ref: jax.Ref | None = None
    ) -> _Prefix:
        """Writes the outputs of `tile`, and returns `prefix` extended over it."""
        flags, last_index = rank_bits(words.flags), prefix.last_index
        if "inverse" in self._outputs:
            tile.write_inverse(flags, words.mask, prefix.flag_count, self._outputs["inverse"])
        if self._problem.requests(*_PER_FLAG_OUTPUTS):
            # At equality, the last run within `size` may still stop in this tile.
            pl.when(prefix.flag_count <= self._problem.size)(
                lambda: self._write_per_flag_outputs(tile, flags, words.mask, prefix, cache_ref)
            )
        if "counts" in self._outputs:
            last_index = warp.reduce_warp(
                "max", self._update_last_index(tile, words.flags, last_index)
            )
        return _Prefix(prefix.flag_count + flags.total, last_index)

    def _write_per_flag_outputs(
        self,
        tile: Tile,
        flags: BitRanks,
        mask: Array | None,
        prefix: _Prefix,
        cache_ref: jax.Ref | None,
    ) -> None:
        get_offset = tile.list_offsets(flags, self._scratch.starts)
        count = lax.min(flags.total, self._problem.size - prefix.flag_count)
        output_start = self._get_output_index(prefix.flag_count)

        def write_index(rank: Array) -> None:
            index = output_start + rank.astype(np.int64)
            memory.store(self._outputs["indices"], index, tile.start + get_offset(rank))

        def gather_values() -> None:
            tile.gather_values(get_offset, count, self._outputs["values"], output_start)

        def copy_cached_values() -> None:
            start = self._get_cache_start(tile)
            read_value = lambda rank: memory.load(cache_ref, start + rank.astype(np.int64))  # noqa: E731
            tile.copy_values(read_value, count, self._outputs["values"], output_start)

        if "indices" in self._outputs:
            thread.for_range(self._lane, count, WARP_SIZE, write_index)
        if "counts" in self._outputs:
            self._write_counts(tile, flags, mask, get_offset, prefix)
        if cache_ref is not None:
            is_cached = flags.total <= self._plan.cached_values_per_tile
            lax.cond(is_cached, copy_cached_values, gather_values)
        elif "values" in self._outputs:
            gather_values()

    def _write_counts(
        self,
        tile: Tile,
        flags: BitRanks,
        mask: Array | None,
        get_start_offset: Callable[[Array], Array],
        prefix: _Prefix,
    ) -> None:
        """Writes the length of each run that stops in `tile`. The first may start before it."""
        if mask is None or self._scratch.stops is None:
            stops, get_stop_offset = flags, get_start_offset
            open_run_count = convert_scalar(1, np.int32)
        else:
            stops = rank_bits(tile.find_run_stops(flags.word, mask))
            get_stop_offset = tile.list_offsets(stops, self._scratch.stops)
            open_run_count = tile.follows_unmasked().astype(np.int32)
        first_run = prefix.flag_count - open_run_count  # -1 at the row's first flag, without a mask

        def write_count(rank: Array) -> None:
            start_rank, run = rank - open_run_count, first_run + rank
            start_offset = get_start_offset(lax.max(start_rank, ZERO))
            start_offset = lax.select(start_rank < 0, prefix.last_index - tile.start, start_offset)
            count = get_stop_offset(rank) - start_offset
            memory.store(self._outputs["counts"], self._get_output_index(run), count, run >= 0)

        stop_count = lax.min(stops.total, self._problem.size - first_run)
        thread.for_range(self._lane, stop_count, WARP_SIZE, write_count)

    def _write_last_count(self, prefix: _Prefix) -> None:
        """The warp with the row's last tile writes the length of a run that reaches its end."""
        if "counts" not in self._outputs:
            return
        length, run = self._problem.row_length, prefix.flag_count - 1
        is_owner = self._row_warp == (self._tile_count - 1) // self._plan.tiles_per_warp
        is_required = is_owner & (self._lane == 0) & (run >= 0) & (run < self._problem.size)
        if self._scratch.stops is not None:
            is_required &= memory.load(
                self._inputs.mask, get_flat_index(self._row, length, length - 1)
            )
        count = length - prefix.last_index
        memory.store(self._outputs["counts"], self._get_output_index(run), count, is_required)

    def _write_padding(self, flag_count: Array) -> None:
        """The warps of a row share its padding, and the first writes `flag_count`."""
        problem, row_thread = self._problem, self._row_warp * WARP_SIZE + self._lane
        if "flag_count" in self._outputs:
            memory.store(self._outputs["flag_count"], self._row, flag_count, row_thread == 0)
        fill_value = memory.load(
            self._inputs.fill_value, self._row if problem.fill_value.size > 1 else 0
        )
        fills = {"values": fill_value, "indices": problem.fill_index, "counts": 0}

        def write_fills(rank: Array) -> None:
            for name, fill in fills.items():
                if name in self._outputs:
                    memory.store(
                        self._outputs[name], self._get_output_index(rank), fill, rank >= flag_count
                    )

        # Starting at a multiple of the warp size keeps the stores of the first row aligned.
        start = (flag_count & -WARP_SIZE) + row_thread
        thread.for_range(start, problem.size, self._warps_per_row * WARP_SIZE, write_fills)
