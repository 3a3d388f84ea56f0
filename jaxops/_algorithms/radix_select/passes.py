"""Radix select: each pass counts one digit of the keys that match a rank's digits so far.

Every rank has a slot of bins, so all ranks share each pass. Shards exchange only the counts.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxops._algorithms.histogram.operation import Histogram
from jaxops._algorithms.histogram.problem import HistogramOperands
from jaxops._algorithms.radix_select import bin_mappers
from jaxops._algorithms.radix_select.bin_mappers import DigitMapper
from jaxops._algorithms.radix_select.masses import IntegerMasses
from jaxops._algorithms.radix_select.problem import (
    RankedElements,
    RankMapper,
    RankOperands,
    RankSpec,
)
from jaxops._algorithms.row_programs import Executor, Piece, apply_program
from jaxops._core import invalid_values
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import AxisName, AxisSpec, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram.config import TritonConfig

# Fits the CPU's per-partition histogram, and the shared memory of every supported GPU.
_MAX_PASS_BIN_COUNT = 20_000
_MAX_DIGIT_BITS = 14
_MAX_UNROLLED_PASS_COUNT = 5
_BIN_COST = 4  # of zeroing, summing and searching one bin, in elements counted
_PASS_COST = 20_000  # of one pass's fixed latency, in elements counted
# Assumed for symbolic sizes. The rows of a batch may be short, and then must not have many bins.
_SYMBOLIC_ROW_COUNT, _SYMBOLIC_ROW_LENGTH, _SYMBOLIC_BATCH_ROW_LENGTH = 1 << 10, 1 << 16, 1 << 11
_MAX_SLOT_DIGIT_BITS = 4  # with very many slots, or a symbolic number


class _Plan(NamedTuple):
    mapper: DigitMapper
    pass_count: int


def _select_plan(
    key_bits: int, slot_count: int, row_count: int, row_length: int, max_bin_count: int
) -> _Plan:
    if not is_static(slot_count):
        mapper = DigitMapper(slot_count, _MAX_SLOT_DIGIT_BITS)
        return _Plan(mapper, -(-key_bits // mapper.digit_bits))
    # The first pass has one prefix for all ranks, so it uses the slots as more bits of its digit.
    remaining_bits = max(1, key_bits - (slot_count.bit_length() - 1))
    plans = [
        _Plan(DigitMapper(slot_count, bits), -(-remaining_bits // bits))
        for bits in range(1, _MAX_DIGIT_BITS + 1)
    ]
    # With very many slots, exceeding `max_bin_count` costs less than more passes would.
    plans = [
        p
        for p in plans
        if p.mapper.bin_count <= max_bin_count or p.mapper.digit_bits <= _MAX_SLOT_DIGIT_BITS
    ]

    def estimate_cost(plan: _Plan) -> int:
        row_cost = row_length + _BIN_COST * plan.mapper.bin_count
        return plan.pass_count * (row_count * row_cost + _PASS_COST)

    return min(plans, key=estimate_cost)


class _State(NamedTuple):
    table: Array  # of `DigitMapper`, for the next pass
    prefixes: Array  # the digits that are known of each rank's key
    skipped_counts: Array  # for each rank, the elements whose prefix is smaller
    element_count: Array
    has_nan: Array


def _create_state(plan: _Plan, dtype: np.dtype, count_dtype: np.dtype, rank: int) -> _State:
    """The first slots partition all keys in order, so a rank may extend past slot 0."""
    (mapper, pass_count), key_dtype = plan, np.dtype(f"u{max(4, dtype.itemsize)}")
    prefix_count = 1 << max(0, sort_keys.get_key_bits(dtype) - pass_count * mapper.digit_bits)
    xp = np if is_static(mapper.slot_count) else jnp
    prefixes = xp.minimum(xp.arange(mapper.slot_count), prefix_count - 1)
    table = xp.append(prefixes, (pass_count - 1) * mapper.digit_bits).astype(key_dtype)
    outer_shape = (1,) * rank
    return _State(
        jnp.asarray(table.reshape(*outer_shape, -1)),
        jnp.zeros((*outer_shape, mapper.slot_count), key_dtype),
        jnp.zeros((*outer_shape, mapper.slot_count), count_dtype),
        jnp.zeros(outer_shape, count_dtype),
        jnp.zeros(outer_shape, bool),
    )


def _append_digit(mapper: DigitMapper, executor: Executor, tables: Any) -> list[list[Piece]]:
    """Finds the bin that holds each rank, and appends its digit to the rank's prefix."""
    counts, ranks, table, progress = tables
    slot_count, digit_bits = mapper.slot_count, mapper.digit_bits
    inclusive_sum = executor.scan_terms(mapper.bin_count, counts.take)
    find_slot = bin_mappers.bind_slots(table, slot_count, 1 << digit_bits)

    def count_before(bin_index: Array) -> Array:
        return inclusive_sum.take(bin_index) - counts.take(bin_index)

    def get_flat_rank(slot: Array) -> Array:
        if progress is None:
            return ranks.take(slot)
        prefixes, skipped_counts = progress
        remainder = ranks.take(slot) - skipped_counts.take(slot)
        return count_before(find_slot(prefixes.take(slot))) + remainder

    def find_bin(slot: Array) -> Array:
        rank = get_flat_rank(slot)
        return executor.search(lambda i: inclusive_sum.take(i) <= rank, 0, mapper.bin_count - 2)

    bins = executor.tabulate(slot_count, find_bin)

    def extend_prefix(slot: Array) -> Array:
        prefix = table.take(bins.take(slot) >> digit_bits)
        return prefix << digit_bits | (bins.take(slot) & (1 << digit_bits) - 1).astype(prefix.dtype)

    def count_skipped(slot: Array) -> Array:
        return ranks.take(slot) - (get_flat_rank(slot) - count_before(bins.take(slot)))

    new_prefixes = Piece((slot_count,), extend_prefix)
    shift = Piece((1,), lambda _: table.read_entry(-1) - digit_bits)
    return [[new_prefixes, shift], [new_prefixes], [Piece((slot_count,), count_skipped)]]


def _compute_ranks(mapper: RankMapper, operands: tuple[Array, Array]) -> Array:
    return mapper.compute_ranks(*operands)


def select_by_radix(
    spec: RankSpec,
    axes: AxisSpec,
    operands: RankOperands,
    axis_name: AxisName,
    target: Target | None,
) -> RankedElements:
    """The ranks' parameters must be equal along `axis_name`. `target` is set during lowering."""
    x, mask, parameters, masses = operands
    weight_mapper, masks = (
        None if masses is None else IntegerMasses(),
        () if mask is None else (mask,),
    )

    def count_digits(mapper: DigitMapper, table: Array) -> Array:
        histogram = Histogram((mapper,), spec.count_dtype, spec.request, weight_mapper)
        tables = (jnp.expand_dims(table, axes.reduction_axes),)
        inputs = HistogramOperands((x[..., None],), tables, masks, masses)
        return apply_operation(histogram, inputs, axes, axis_name=axis_name, target=target).sums

    sizes = math.prod(axes.get_batch_shape(operands)), axes.get_row_length(operands)
    parameters = parameters.squeeze(axes.reduction_axes)
    is_counted = mask is not None or masses is not None or axis_name is not None
    known_count = sizes[1] if is_static(sizes[1]) and not is_counted else None
    return run_passes(
        spec, x.dtype, sizes, len(axes.batch_axes), parameters, count_digits, target, known_count
    )


def run_passes(
    spec: RankSpec,
    dtype: np.dtype,
    sizes: tuple[int, int],
    batch_rank: int,
    parameters: Array,
    count_digits: Callable[[DigitMapper, Array], Array],
    target: Target | None = None,
    known_count: int | None = None,
) -> RankedElements:
    """`count_digits(mapper, table)` counts values of `dtype`, in `sizes[0]` rows of `sizes[1]`.

    `known_count` is the number of elements in every row, if that is static.
    """
    row_count, row_length = sizes
    if not is_static(row_length):
        row_length = _SYMBOLIC_ROW_LENGTH if row_count == 1 else _SYMBOLIC_BATCH_ROW_LENGTH
    plan = _select_plan(
        sort_keys.get_key_bits(dtype),
        spec.rank_mapper.get_rank_count(parameters),
        row_count if is_static(row_count) else _SYMBOLIC_ROW_COUNT,
        row_length,
        TritonConfig().max_bin_count
        if spec.request.name.startswith("triton")
        else _MAX_PASS_BIN_COUNT,
    )
    mapper = dataclasses.replace(plan.mapper, propagates_nan=spec.propagates_nan)
    request = spec.request._replace(is_keyword=False)  # the keyword names the histogram's kernel

    def run_pass(state: _State, index: int | None = None) -> _State:
        """In a loop, the pass's `index` is not known."""
        counts, element_count = count_digits(mapper, state.table), state.element_count
        if known_count is not None:  # it includes NaNs, whose row has no other result
            element_count = jnp.full((1,) * batch_rank, known_count, spec.count_dtype)
        elif not index:  # only the first pass counts all elements
            element_count = jnp.maximum(element_count, counts[..., :-1].sum(-1, counts.dtype))
        operands = parameters, element_count
        ranks = call_deferred(_compute_ranks, spec.rank_mapper, operands, batch_rank)
        # Each array of zeros would cost a launch.
        progress = None if index == 0 else (state.prefixes, state.skipped_counts)
        tables = counts, ranks, state.table, progress
        table, prefixes, skipped_counts = apply_program(
            _append_digit, plan.mapper, tables, request, target
        )
        table = bin_mappers.order_slots(table, plan.mapper.slot_count)
        zeros = jnp.zeros_like(skipped_counts[..., 0])  # of the whole batch's shape and sharding
        return _State(
            table, prefixes, skipped_counts, element_count + zeros, counts[..., -1] > zeros
        )

    state = _create_state(plan, dtype, spec.count_dtype, batch_rank)
    # On a GPU, the loop's counter and the copies of its state would be a third of the launches.
    if target and target.platform == "cuda" and plan.pass_count <= _MAX_UNROLLED_PASS_COUNT:
        for index in range(plan.pass_count):
            state = run_pass(state, index)
    else:
        # A loop compiles one pass only. Its state must start with its final shape and sharding.
        zeros = map(ad.zeros_like_aval, jax.make_jaxpr(run_pass)(state).out_avals)
        state = _State(*map(jnp.bitwise_or, zeros, state))
        state = lax.fori_loop(0, plan.pass_count, lambda _, x: run_pass(x), state)
    values = sort_keys.from_key(state.prefixes, dtype, sort_keys.RADIX_KEYS)
    if floats.is_float(dtype):
        values = invalid_values.fill_invalid(state.has_nan[..., None], values)
    return RankedElements(values, state.element_count)
