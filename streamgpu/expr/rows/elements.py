"""Kernels that go through each list's elements, which lie between its offsets. Nulls among them are passed over."""

from streamgpu.columns.column import is_set
from streamgpu.expr.rows.decimals import wide_sum, widen
from streamgpu.expr.rows.numbers import compare_floats, compare_ints, compare_unsigned
from streamgpu.expr.rows.text import compare_text
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    Bytes,
    Longs,
    below,
    float_bits,
    float_from_bits,
    inline,
    thread_count,
    thread_index,
)

SIGNED, UNSIGNED, FLOAT, STRING, WIDE = range(5)
"""The forms of elements."""
LEAST, EQUAL, MOST = -1, 0, 1


@inline
def _compare(form: int, left: Longs, at: int, right: Longs, other: int) -> int:
    if form == STRING:
        return compare_text((left[2 * at], left[2 * at + 1]), (right[2 * other], right[2 * other + 1]))
    if form == FLOAT:
        return compare_floats(float_from_bits(left[at]), float_from_bits(right[other]))
    return compare_unsigned(left[at], right[other]) if form == UNSIGNED else compare_ints(left[at], right[other])


@kernel
def search_lists(
    rows: int,
    offsets: Longs,
    form: int,
    values: Longs,
    valid: Bytes,
    goal: int,
    wanted: Longs,
    has_wanted: Bytes,
    out: Longs,
) -> None:
    """Write the place of each list's first element that is the least, the most or equal to its `wanted`, or else -1."""
    for row in range(thread_index(), rows, thread_count()):
        best = -1
        for at in range(offsets[row], offsets[row + 1]):
            if goal == EQUAL:
                there = is_set(valid, at)
                if there == is_set(has_wanted, row) and (not there or _compare(form, values, at, wanted, row) == 0):
                    best = at
                    break
            elif is_set(valid, at) and (best < 0 or goal * _compare(form, values, at, values, best) > 0):
                best = at
        out[row] = best


@kernel
def sum_lists(rows: int, offsets: Longs, form: int, values: Longs, valid: Bytes, sums: Longs, counts: Longs) -> None:
    """A sum of floats is one word. Any other is two, and is too large for any decimal if it does not fit in them."""
    for row in range(thread_index(), rows, thread_count()):
        total, top, floats, count = widen(0), 0, 0.0, 0
        for at in range(offsets[row], offsets[row + 1]):
            if not is_set(valid, at):
                continue
            count += 1
            if form == FLOAT:
                floats += float_from_bits(values[at])
                continue
            if form == WIDE:
                value = values[2 * at], values[2 * at + 1]
            else:
                value = values[at], values[at] >> 63 if form == SIGNED else 0
            total = wide_sum(total, value)
            carries = below(total[1], value[1]) | ((total[1] == value[1]) & below(total[0], value[0]))
            top += carries + (value[1] >> 63)
        counts[row] = count
        if form == FLOAT:
            sums[row] = float_bits(floats)
        else:
            sums[2 * row], sums[2 * row + 1] = total[0], total[1] if top == total[1] >> 63 else INT_MAX
