"""One block's privatised histogram: replicated accumulators, and a cache of the hot ones.

An atomic add of a 64-bit weight in shared memory is a compare-and-swap loop, and global atomics
on one cache line are serial, so both are slow if the input is skewed. The block therefore samples
its region, and gives the most frequent accumulator of each hash slot its own replicas.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.histogram.mosaic_plan import SKETCH_SIZE, LaunchPlan, Scratch
from pallas_kernels.histogram.problem import HistogramProblem
from pallas_kernels.mosaic import block, memory, thread, warp

_HASH_MULTIPLIER = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio


class PendingRun(NamedTuple):
    """A thread's latest accumulator, and the reduction of its values that is not yet in memory."""

    accumulator_index: Array
    value: Array


class Accumulators:
    def __init__(
        self,
        problem: HistogramProblem,
        plan: LaunchPlan,
        scratch: Scratch[jax.Ref],
        output_gmem: jax.Ref,
        output_start: Array,
    ) -> None:
        self.plan, self.scratch = plan, scratch
        self.output_gmem, self.output_start = output_gmem, output_start
        self.operation: warp.Reduction = "add" if problem.reduction == "sum" else "min"
        self.identity = problem.partial_dtype.type(problem.identity)
        self.combines_runs = problem.is_weighted or plan.has_global_accumulators
        self.thread_index = thread.get_thread_index()
        self.hot_start = (plan.accumulator_count + 1) * plan.replica_count
        self.tag_index_bits = plan.accumulator_count.bit_length()

    def initialize(self) -> None:
        """A `sync_block` must follow."""
        self._fill(self.scratch.replicas, self.identity)
        if self.plan.hot_bins:
            self._fill(self.scratch.hot_tags, 0)
            self._fill(self.scratch.sketch, 0)

    def select_hot_accumulators(
        self, visit_samples: Callable[[Callable[[Array], None]], None]
    ) -> None:
        """Tags each slot with its most frequent accumulator.

        `visit_samples(f)` calls `f` with the accumulator index of each sample. A tag is
        `frequency << tag_index_bits | accumulator_index`, so the maximum tag is the most frequent.
        """
        sketch_smem, max_frequency = self.scratch.sketch, 2 ** (32 - self.tag_index_bits) - 1

        def count_sample(index: Array) -> None:
            is_kept = index < self.plan.accumulator_count
            memory.update_atomically("add", sketch_smem, index & SKETCH_SIZE - 1, 1, is_kept)

        def propose_sample(index: Array) -> None:
            frequency = memory.load(sketch_smem, index & SKETCH_SIZE - 1)
            tag = lax.min(frequency, np.uint32(max_frequency)) << self.tag_index_bits
            tag, is_kept = tag | index.astype(np.uint32), index < self.plan.accumulator_count
            memory.update_atomically("max", self.scratch.hot_tags, self._hash(index), tag, is_kept)

        for visit_sample in (count_sample, propose_sample):
            visit_samples(visit_sample)
            block.sync_block()

    def create_pending_run(self) -> PendingRun | None:
        if not self.combines_runs:
            return None
        return PendingRun(*map(jnp.asarray, (np.int32(self.plan.accumulator_count), self.identity)))

    def add(
        self, run: PendingRun | None, accumulator_index: Array, weight: Array | None
    ) -> PendingRun | None:
        """Adds `weight`, or 1. Consecutive updates of one accumulator combine in `run`."""
        if run is None:
            # The hardware merges a warp's increments of one address, so skew costs nothing here.
            index = self._get_replica_index(accumulator_index, self.plan.replica_count)
            memory.update_atomically("add", self.scratch.replicas, index, 1)
            return None
        value = np.int32(1) if weight is None else weight
        is_new_run = accumulator_index != run.accumulator_index
        self.flush_run(run, is_new_run)
        combined = warp.COMBINERS[self.operation](run.value, value)
        return PendingRun(accumulator_index, lax.select(is_new_run, value, combined))

    def flush_run(self, run: PendingRun | None, mask: Array | bool = True) -> None:
        if run is None:
            return
        plan, mask = self.plan, mask & (run.accumulator_index < self.plan.accumulator_count)
        index = self._get_replica_index(run.accumulator_index, plan.replica_count)
        if plan.hot_bins:
            slot = self._hash(run.accumulator_index)
            is_hot = self._load_hot_index(slot) == run.accumulator_index
            hot_index = self.hot_start + self._get_replica_index(slot, plan.hot_bins.replica_count)
            index = lax.select(is_hot, hot_index, index)
            if plan.has_global_accumulators:
                self._update_output(run.accumulator_index, run.value, mask & ~is_hot)
                index, mask = hot_index, mask & is_hot
        memory.update_atomically(self.operation, self.scratch.replicas, index, run.value, mask)

    def flush_hot_accumulators(self) -> None:
        """Adds each slot to its accumulator. It needs a `sync_block` before and after."""
        plan, hot_bins = self.plan, self.plan.hot_bins
        assert hot_bins is not None

        def flush_slot(slot: Array) -> None:
            accumulator_index = self._load_hot_index(slot)
            value = self._reduce_replicas(self.hot_start, slot, hot_bins.replica_count)
            is_used = ~(value == self.identity)  # true for NaN
            if plan.has_global_accumulators:
                self._update_output(accumulator_index, value, is_used)
            else:
                ref, index = self.scratch.replicas, accumulator_index * plan.replica_count
                memory.update_atomically(self.operation, ref, index, value, is_used)

        thread.for_range_in_block(plan.thread_count, hot_bins.slot_count, flush_slot)

    def load_accumulator(self, accumulator_index: Array) -> Array:
        return self._reduce_replicas(0, accumulator_index, self.plan.replica_count)

    def _fill(self, ref: jax.Ref, value: np.generic | int) -> None:
        thread.for_range_in_block(
            self.plan.thread_count, ref.size, lambda i: memory.store(ref, i, value)
        )

    def _hash(self, accumulator_index: Array) -> Array:
        assert self.plan.hot_bins is not None
        shift = 33 - self.plan.hot_bins.slot_count.bit_length()
        return (accumulator_index.astype(np.uint32) * _HASH_MULTIPLIER >> shift).astype(np.int32)

    def _load_hot_index(self, slot: Array) -> Array:
        tag = memory.load(self.scratch.hot_tags, slot).astype(np.int32)
        return tag & 2**self.tag_index_bits - 1

    def _update_output(self, accumulator_index: Array, value: Array, mask: Array) -> None:
        index = self.output_start + accumulator_index.astype(self.output_start.dtype)
        memory.update_atomically(self.operation, self.output_gmem, index, value, mask)

    def _get_replica_index(self, entry: Array, replica_count: int) -> Array:
        if replica_count <= 1:
            return entry
        return entry * replica_count + (self.thread_index & replica_count - 1)

    def _reduce_replicas(self, start: int, entry: Array, replica_count: int) -> Array:
        def load_replica(replica: Array | int) -> Array:
            # Each thread starts at a different replica, and so in a different bank.
            index = start + entry * replica_count + (entry + replica & replica_count - 1)
            return memory.load(self.scratch.replicas, index)

        if replica_count == 1:
            return memory.load(self.scratch.replicas, start + entry)
        combine = warp.COMBINERS[self.operation]
        return thread.fold_range(
            1, replica_count, 1, lambda i, total: combine(total, load_replica(i)), load_replica(0)
        )
