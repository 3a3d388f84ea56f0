"""Radix select: each pass counts one digit of the keys that match a rank's digits so far.

Every rank has a slot of bins, so all ranks share each pass. Shards exchange only the counts.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxops._algorithms.histogram import xla
from jaxops._algorithms.histogram.operation import Histogram, HistogramOperands
from jaxops._algorithms.radix_select import bin_mappers
from jaxops._algorithms.radix_select.bin_mappers import DigitMapper
from jaxops._algorithms.radix_select.problem import Selected, SelectionOperands, SelectionSpec
from jaxops._core import invalid_values
from jaxops._core.operation import (
    AxisName,
    AxisSpec,
    LoweringContext,
    Operation,
    OutputTypes,
    Target,
)
from jaxops._core.primitive import apply_operation
from jaxops._numerics import floats, radix_keys
from jaxops._numerics.indexing import count_entries_at_most, take
from jaxops._ops.quantiles.position import Method, Position, get_rank_count
from pallas_kernels.histogram.config import TritonConfig
from pallas_kernels.sizes import is_static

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
    (mapper, pass_count), key_dtype = plan, radix_keys.get_key_dtype(dtype)
    prefix_count = 1 << max(0, radix_keys.get_key_bits(dtype) - pass_count * mapper.digit_bits)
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


class _AppendOperands(NamedTuple):
    counts: Array
    q: Array
    state: _State


@dataclasses.dataclass(frozen=True)
class _AppendDigit(Operation[_AppendOperands, _State]):
    """Finds the bin that holds each rank, and appends its digit to the rank's prefix."""

    mapper: DigitMapper
    method: Method

    output_class = _State
    runs_per_shard = False

    def get_output_types(self, operands: _AppendOperands) -> OutputTypes:
        fields, rank = operands.state._asdict().items(), operands.counts.ndim - 1
        return {name: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for name, x in fields}

    def compute_outputs(self, context: LoweringContext, operands: _AppendOperands) -> _State:
        # On a GPU a loop is many launches, and one comparison with every bin is one.
        comparison_count = operands.counts.size * self.mapper.slot_count
        uses_loop = context.target.uses_cpu_implementation or not (
            is_static(comparison_count) and comparison_count <= _MAX_COMPARISON_COUNT
        )
        method = "scan" if uses_loop else "compare_all"
        return context.axes.map_rows(functools.partial(self._compute_row, method), operands)

    def _compute_row(self, search_method: str, operands: _AppendOperands) -> _State:
        counts, q, (table, prefixes, skipped_counts, element_count, _) = operands
        slot_count, digit_bits = self.mapper.slot_count, self.mapper.digit_bits
        inclusive_sum = lax.cumsum(counts[:-1])
        element_count = jnp.maximum(element_count, inclusive_sum[-1])  # the first pass counts all
        ranks = Position(q, element_count).compute_ranks(self.method)

        def count_before(bin_index: Array) -> Array:
            return take(inclusive_sum, bin_index) - take(counts, bin_index)

        find_slot = bin_mappers.bind_slots(xla.view_table(table), slot_count, 1 << digit_bits)
        flat_ranks = count_before(find_slot(prefixes)) + (ranks - skipped_counts)
        bounds = inclusive_sum[:-1]
        if is_static(bounds.size):
            bin_index = jnp.searchsorted(bounds, flat_ranks, "right", method=search_method)
        else:
            bin_index = count_entries_at_most(
                functools.partial(take, bounds), bounds.size, flat_ranks
            )
        digits = (bin_index & (1 << digit_bits) - 1).astype(table.dtype)
        prefixes = take(table, bin_index >> digit_bits) << digit_bits | digits
        table = jnp.concatenate([bin_mappers.order_slots(prefixes), table[-1:] - digit_bits])
        skipped_counts = ranks - (flat_ranks - count_before(bin_index))
        return _State(table, prefixes, skipped_counts, element_count, counts[-1] > 0)


def select_by_radix(
    spec: SelectionSpec,
    axes: AxisSpec,
    operands: SelectionOperands,
    axis_name: AxisName = None,
    target: Target | None = None,
) -> Selected:
    """`operands.q` must be equal along `axis_name`. `target` is for use during lowering."""
    x, mask, q = operands
    shape = axes.get_shape(operands)
    row_count = math.prod(shape[axis] for axis in axes.batch_axes)
    row_length = math.prod(shape[axis] for axis in axes.reduction_axes)
    if not is_static(row_length):
        row_length = _SYMBOLIC_ROW_LENGTH if row_count == 1 else _SYMBOLIC_BATCH_ROW_LENGTH
    plan = _select_plan(
        radix_keys.get_key_bits(x.dtype),
        get_rank_count(spec.method, q),
        row_count if is_static(row_count) else _SYMBOLIC_ROW_COUNT,
        row_length,
        TritonConfig().max_bin_count
        if spec.request.name.startswith("triton")
        else _MAX_PASS_BIN_COUNT,
    )
    histogram = Histogram((plan.mapper,), spec.count_dtype, spec.request)
    masks, row_axes = () if mask is None else (mask,), AxisSpec(len(axes.batch_axes))

    def run_pass(state: _State) -> _State:
        table = jnp.expand_dims(state.table, axes.reduction_axes)
        inputs = HistogramOperands((x[..., None],), (table,), masks, None)
        counts = apply_operation(histogram, inputs, axes, target)
        if axis_name is not None:
            counts = histogram.reduce_shards(counts, axis_name)
        append_operands = _AppendOperands(counts.sums, q.squeeze(axes.reduction_axes), state)
        return apply_operation(
            _AppendDigit(plan.mapper, spec.method), append_operands, row_axes, target
        )

    # A loop compiles one pass only. Its state must start with the shape and sharding it ends with.
    state = _create_state(plan, x.dtype, spec.count_dtype, row_axes.rank)
    zeros = map(ad.zeros_like_aval, jax.make_jaxpr(run_pass)(state).out_avals)
    state = _State(*map(jnp.bitwise_or, zeros, state))
    # On a GPU, the loop's counter and the copies of its state would be a third of the launches.
    is_gpu = target is not None and target.platform == "cuda"
    unroll = is_gpu and plan.pass_count <= _MAX_UNROLLED_PASS_COUNT
    state = lax.fori_loop(0, plan.pass_count, lambda _, x: run_pass(x), state, unroll=unroll)
    values = radix_keys.from_key(state.prefixes, x.dtype)
    if floats.is_float(x.dtype):
        values = invalid_values.fill_invalid(state.has_nan[..., None], values)
    return Selected(values, state.element_count)
