"""Distinct counts and quantiles, from the members of each group: distinct values, registers or buckets.

A member's weight is a count or a maximum, and what is summed over members is an integer. So the order in which rows
arrive or sketches merge cannot change a result. Checkpoints hold registers and buckets, which must keep their meaning.

HyperLogLog has 2**14 registers. A value's register is the top 14 bits of its stable hash, and the register keeps the
largest number of leading zeros in the rest, plus one. The estimator is Ertl's, which needs no table of biases.

A value's bucket is its float64 with all but the first 7 bits of the fraction cut off, shifted down, with its sign.
So the bucket stands for a number that is less than 1/128 of the value nearer to zero.
"""

import math
from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, is_set, word_kind
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    Bytes,
    Longs,
    atomic_add,
    leading_zeros,
    shift_right,
    thread_count,
    thread_index,
)
from streamgpu.operators.aggregate.members import GroupMembers
from streamgpu.primitives.scan import prefix_sums
from streamgpu.state.hashing import float_key
from streamgpu.state.partition import hash_values
from streamgpu.state.rows.sorting import SortKey, sort_rows
from streamgpu.state.words import Words, allocated, picked, zeros

_REGISTER_BITS = 14
_REGISTERS = 1 << _REGISTER_BITS
_MAX_RANK = 48
"""So that `2 ** (_MAX_RANK - rank)`, summed over the registers, fits a word."""
_SCALE = _REGISTERS**2 / (2 * math.log(2))
_RANK_UNIT = 2.0**-_MAX_RANK
_CUT_BITS = 52 - 7
_ONES, _FLAGS, _WEIGHTS, _POWERS = range(4)
_SLACK = 1 - 2.0**-50
"""Takes back the rounding that makes 0.1 * 30 a little more than 3."""


@kernel
def fill_members(rows: int, width: int, values: Longs, valid: Bytes, out: Longs, out_valid: Bytes) -> None:
    """A value is `width` words."""
    for row in range(thread_index(), rows, thread_count()):
        if is_set(valid, row):
            out_valid[row] = 1
            for at in range(row * width, row * width + width):
                out[at] = values[at]


@kernel
def find_registers(rows: int, hashes: Longs, ranks: Longs) -> None:
    """Replaces each hash by its register."""
    for row in range(thread_index(), rows, thread_count()):
        ranks[row] = min(leading_zeros(hashes[row] << _REGISTER_BITS) + 1, _MAX_RANK)
        hashes[row] = shift_right(hashes[row], 64 - _REGISTER_BITS)


@kernel
def find_buckets(rows: int, floats: Longs, buckets: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        bits = float_key(floats[row])
        buckets[row] = -((bits & INT_MAX) >> _CUT_BITS) if bits < 0 else bits >> _CUT_BITS


@kernel
def sum_members(count: int, form: int, bit: int, groups: Longs, weights: Longs, totals: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        weight = weights[at]
        term = weight >> bit & 1 if form == _FLAGS else weight if form == _WEIGHTS else 1
        term = 1 << _MAX_RANK - weight if form == _POWERS else term
        atomic_add(totals, groups[at], term)


@kernel
def estimate_distinct(rows: int, used: Longs, powers: Longs, out: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        empty = 1 - used[row] / _REGISTERS
        series, factor = empty, 1.0
        for _ in range(2 * _REGISTER_BITS):
            empty *= empty
            series += empty * factor
            factor += factor
        out[row] = int(_SCALE / (_REGISTERS * series + powers[row] * _RANK_UNIT) + 0.5) if used[row] else 0


@kernel
def pick_quantiles(
    count: int,
    quantile: float,
    order: Longs,
    groups: Longs,
    buckets: Longs,
    ahead: Longs,
    starts: Longs,
    out: Longs,
    valid: Bytes,
) -> None:
    """`ahead` has the weight before each member in `order`, and `starts` the weight before each group."""
    for at in range(thread_index(), count, thread_count()):
        group, bucket = groups[order[at]], buckets[order[at]]
        total = starts[group + 1] - starts[group]
        wanted = starts[group] + max(int(math.ceil(quantile * total * _SLACK)), 1)  # noqa: RUF046
        if ahead[at] < wanted <= ahead[at + 1]:
            out[group] = -bucket << _CUT_BITS | INT_MIN if bucket < 0 else bucket << _CUT_BITS
            valid[group] = 1


def any_of(columns: Sequence[WordColumn], rows: int, stream: DeviceStream) -> WordColumn:
    """The columns differ only in which rows are null. Return a row's value if any has it. It borrows their strings."""
    for column in columns:
        if column.valid is None or len(columns) == 1:
            return column
    width = 2 if word_kind(columns[0].type) is Kind.STRING else 1
    out, valid = stream.filled(rows * width * WORD_BYTES), stream.filled(rows)
    for column in columns:
        stream.launch(fill_members, rows, rows, width, column.values, column.valid, out, valid)
    return WordColumn(columns[0].type, out, valid)


def registers(columns: Sequence[WordColumn], rows: int, stream: DeviceStream) -> tuple[WordColumn, WordColumn]:
    """Return each row's register and rank. The columns are one value's words."""
    hashes, ranks = Words(hash_values(columns, rows, None, stream), rows), allocated(rows, stream)
    stream.launch(find_registers, rows, rows, hashes.buffer, ranks.buffer)
    valid = columns[0].valid
    return WordColumn(pa.int64(), hashes.buffer, valid), WordColumn(pa.int64(), ranks.buffer, valid)


def buckets(floats: WordColumn, rows: int, stream: DeviceStream) -> WordColumn:
    out = allocated(rows, stream)
    stream.launch(find_buckets, rows, rows, floats.values, out.buffer)
    return WordColumn(pa.int64(), out.buffer, floats.valid)


def count_members(members: GroupMembers, weight: str, stream: DeviceStream) -> WordColumn:
    """The flag that `weight` names is 0 for a member that is in the table only for another aggregate."""
    return _sums(members, weight, _FLAGS, stream).column


def estimate_members(members: GroupMembers, weight: str, stream: DeviceStream) -> WordColumn:
    rows = members.count
    used, powers = (_sums(members, weight, form, stream) for form in (_ONES, _POWERS))
    out = allocated(rows, stream)
    stream.launch(estimate_distinct, rows, rows, used.buffer, powers.buffer, out.buffer)
    return out.column


def quantile_of(members: GroupMembers, weight: str, quantile: float, stream: DeviceStream) -> WordColumn:
    rows, groups, values = members.count, members.listed.groups, members.values().values
    count = groups.count
    order = sort_rows([SortKey(groups.column), SortKey(WordColumn(pa.int64(), values))], count, stream)
    ahead = prefix_sums(picked(members.weights(weight)[0], order, stream).buffer, count, stream)
    starts = prefix_sums(_sums(members, weight, _WEIGHTS, stream).buffer, rows, stream)
    out, valid = zeros(rows, stream).buffer, stream.filled(rows)
    stream.launch(
        pick_quantiles, count, count, quantile, order.buffer, groups.buffer, values, ahead, starts, out, valid
    )
    return WordColumn(pa.float64(), out, valid)


def _sums(members: GroupMembers, weight: str, form: int, stream: DeviceStream) -> Words:
    totals, groups, (weights, bit) = zeros(members.count, stream), members.listed.groups, members.weights(weight)
    stream.launch(sum_members, groups.count, groups.count, form, bit, groups.buffer, weights.buffer, totals.buffer)
    return totals
