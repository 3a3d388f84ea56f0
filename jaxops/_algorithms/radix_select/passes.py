"""Radix select: each pass counts one digit of the keys that match a rank's digits so far.

Every rank has a slot of bins, so all ranks share each pass. Shards exchange only the counts.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxops._algorithms.histogram import xla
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
from jaxops._core import invalid_values
from jaxops._core.deferred import call_deferred
from jaxops._core.operation import AxisName, AxisSpec, Target
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, sort_keys
from jaxops._numerics.indexing import search_sorted, take
from jaxops._numerics.sizes import is_static
from pallas_kernels.histogram.config import TritonConfig

# Fits the CPU's per-partition histogram, and the shared memory of every supported GPU.
_MAX_PASS_BIN_COUNT = 20_000
_MAX_DIGIT_BITS = 14
_MAX_UNROLLED_PASS_COUNT = 5
_MAX_COMPARISON_COUNT = 1 << 25  # XLA may store one byte for each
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


def _append_digit(
    spec: tuple[DigitMapper, RankMapper, bool, bool],
    operands: tuple[Array, Array, _State],
    target: Target,
) -> _State:
    """Finds the bin that holds each rank, and appends its digit to the rank's prefix."""
    counts, parameters, (table, prefixes, skipped_counts, element_count, _) = operands
    mapper, rank_mapper, has_few_comparisons, may_be_first = spec
    inclusive_sum = lax.cumsum(counts[:-1])
    if may_be_first:  # only the first pass counts all elements
        element_count = jnp.maximum(element_count, inclusive_sum[-1])
    ranks = rank_mapper.compute_ranks(parameters, element_count)

    def count_before(bin_index: Array) -> Array:
        return take(inclusive_sum, bin_index) - take(counts, bin_index)

    digit_bits = mapper.digit_bits
    find_slot = bin_mappers.bind_slots(xla.view_table(table), mapper.slot_count, 1 << digit_bits)
    flat_ranks = count_before(find_slot(prefixes)) + (ranks - skipped_counts)
    # On a GPU a loop is many launches, and one comparison with every bin is one.
    method = "compare_all" if has_few_comparisons and not target.uses_cpu_implementation else "scan"
    bin_index = search_sorted(inclusive_sum[:-1], flat_ranks, method)
    digits = (bin_index & (1 << digit_bits) - 1).astype(table.dtype)
    prefixes = take(table, bin_index >> digit_bits) << digit_bits | digits
    table = jnp.concatenate([bin_mappers.order_slots(prefixes), table[-1:] - digit_bits])
    skipped_counts = ranks - (flat_ranks - count_before(bin_index))
    return _State(table, prefixes, skipped_counts, element_count, counts[-1] > 0)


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
    return run_passes(spec, x.dtype, sizes, len(axes.batch_axes), parameters, count_digits, target)


def run_passes(
    spec: RankSpec,
    dtype: np.dtype,
    sizes: tuple[int, int],
    batch_rank: int,
    parameters: Array,
    count_digits: Callable[[DigitMapper, Array], Array],
    target: Target | None = None,
) -> RankedElements:
    """`count_digits(mapper, table)` counts values of `dtype`, in `sizes[0]` rows of `sizes[1]`."""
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
    comparison_count = row_count * plan.mapper.bin_count * plan.mapper.slot_count
    has_few_comparisons = is_static(comparison_count) and comparison_count <= _MAX_COMPARISON_COUNT

    def run_pass(state: _State, may_be_first: bool = True) -> _State:
        digit_spec = plan.mapper, spec.rank_mapper, has_few_comparisons, may_be_first
        row_operands = count_digits(mapper, state.table), parameters, state
        return call_deferred(_append_digit, digit_spec, row_operands, batch_rank, takes_target=True)

    # A loop compiles one pass only. Its state must start with the shape and sharding it ends with.
    state = _create_state(plan, dtype, spec.count_dtype, batch_rank)
    zeros = map(ad.zeros_like_aval, jax.make_jaxpr(run_pass)(state).out_avals)
    state = _State(*map(jnp.bitwise_or, zeros, state))
    # On a GPU, the loop's counter and the copies of its state would be a third of the launches.
    if target and target.platform == "cuda" and plan.pass_count <= _MAX_UNROLLED_PASS_COUNT:
        for index in range(plan.pass_count):
            state = run_pass(state, index == 0)
    else:
        state = lax.fori_loop(0, plan.pass_count, lambda _, x: run_pass(x), state)
    values = sort_keys.from_key(state.prefixes, dtype, sort_keys.RADIX_KEYS)
    if floats.is_float(dtype):
        values = invalid_values.fill_invalid(state.has_nan[..., None], values)
    return RankedElements(values, state.element_count)
