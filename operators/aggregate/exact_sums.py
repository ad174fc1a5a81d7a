"""Sums, means and variances that are exact, so that a row can be taken back and its order cannot matter.

Every finite float is an integer times a power of two. A bin takes 11 neighbouring powers, so that its floats are all
int64 multiples of its unit, `2 ** (11 * bin - 1074)`. A group has a member for each bin that it uses, which is seldom
more than three, with a count and a 128-bit sum. NaN and each infinity have a bin too, where only the count matters.
Checkpoints hold bins, which must keep their meaning.

A result is worked out from the bins in long arithmetic, on digits of 32 bits, and only then rounded.
"""

import math

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, kind_of
from streamgpu.columns.packing import NAN_BITS
from streamgpu.columns.types import decoded
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    float_bits,
    float_from_bits,
    inline,
    leading_zeros,
    longs_at,
    multiply_high,
    shift_right,
    thread_count,
    thread_index,
)
from streamgpu.operators.aggregate.members import GroupMembers
from streamgpu.state.records import KEYS, record_at
from streamgpu.state.words import allocated

MULTIPLE, SQUARE_LOW, SQUARE_HIGH = " #multiple", " #square low", " #square high"
SUMS = ((MULTIPLE, pa.int64()), (SQUARE_LOW, pa.uint64()), (SQUARE_HIGH, pa.int64()))
"""What a bin sums: its values as multiples of its unit, and for a variance the two words of their squares."""
FUNCTIONS = "sum", "mean", "var"

_SUM, _MEAN, _VARIANCE = range(3)
_BIN_POWERS, _LEAST_POWER = 11, -1074
_BINS = 186
_NAN, _INFINITY, _MINUS_INFINITY = range(_BINS, _BINS + 3)
_COUNT, _MULTIPLES, _LOW_SQUARES, _HIGH_SQUARES = KEYS + 1, KEYS + 2, KEYS + 5, KEYS + 8
"""The words of a bin's record. Each sum comes after a count of its own."""
_FRACTION, _DIGIT = (1 << 52) - 1, (1 << 32) - 1
_MOST_DIGITS = 2 * (_BIN_POWERS * _BINS // 32 + 7) + 6
_GPU_LANES = 512
_PLUS_INFINITE, _MINUS_INFINITE = math.inf, -math.inf


@kernel
def find_bins(
    rows: int, floats: int, flip: int, values: Longs, bins: Longs, multiples: Longs, lows: Longs, highs: Longs
) -> None:
    """Integers all go in bin 0, whose unit is then 1. With no `lows`, nothing is squared."""
    for row in range(thread_index(), rows, thread_count()):
        bin, multiple = 0, values[row] ^ flip
        if floats:
            exponent, fraction, sign = multiple >> 52 & 0x7FF, multiple & _FRACTION, multiple >> 63
            if exponent == 0x7FF:
                bin, multiple = _NAN if fraction != 0 else _INFINITY - sign, 0
            else:
                power = max(exponent - 1, 0)
                size = (fraction | min(exponent, 1) << 52) << power % _BIN_POWERS
                bin, multiple = power // _BIN_POWERS, (size ^ sign) - sign
        bins[row], multiples[row] = bin, multiple
        if address_of(lows) != 0:
            size = -multiple if multiple < 0 else multiple
            lows[row], highs[row] = size * size, multiply_high(size, size)


def _add(digits: Longs, bit: int, low: int, high: int) -> None:
    """Add a signed number of 128 bits, times `2 ** bit`. Digits are left to overflow until `_magnitude`."""
    for at in range(4):
        word = low if at < 2 else high
        digit = word >> 32 if at == 3 else word >> 32 * (at & 1) & _DIGIT
        digits[(bit >> 5) + at] += digit << (bit & 31) & _DIGIT
        digits[(bit >> 5) + at + 1] += digit << (bit & 31) >> 32


def _magnitude(digits: Longs, count: int) -> int:
    """Leave the digits of a number's absolute value, and return its sign as 1 or -1."""
    carry = 0
    for at in range(count):
        carry = (digits[at] + carry) >> 32
    sign, carry = -1 if carry < 0 else 1, 0
    for at in range(count):
        carry += sign * digits[at]
        digits[at], carry = carry & _DIGIT, carry >> 32
    return sign


def _rounded(digits: Longs, count: int, divisor: float, power: int) -> float:
    """Return a magnitude as the nearest float, divided and then times `2 ** power`."""
    top = count - 1
    while top > 0 and digits[top] == 0:
        top -= 1
    if digits[top] == 0:
        return 0.0
    spare, third = leading_zeros(digits[top]) - 32, digits[top - 2] if top > 1 else 0
    word = (digits[top] << 32 | (digits[top - 1] if top > 0 else 0)) << spare | third >> 32 - spare
    rest = word & 1 | third << 32 + spare
    for at in range(top - 2):
        rest |= digits[at]
    value = float(shift_right(word, 1) | (rest != 0)) / divisor
    power += 32 * (top - 1) - spare + 1
    while power != 0:
        step = max(min(power, 800), -800)
        value, power = value * float_from_bits(step + 1023 << 52), power - step
    return value


@inline
def _spread(rows: int, sums: Longs, length: int, squares: Longs, out: Longs) -> None:
    """Give `out` the rows times the sum of the squares, less the square of the sum."""
    for at in range(2 * length):
        _add(out, 32 * at, squares[at] * rows, multiply_high(squares[at], rows))
    for left in range(length):
        for right in range(length):
            product = sums[left] * sums[right]
            out[left + right] -= product & _DIGIT
            out[left + right + 1] -= shift_right(product, 32)


@inline
def _is_used(record: Longs, function: int) -> bool:
    """Zeros are in the least bin, and leaving that out keeps the numbers short."""
    used = record[_MULTIPLES] | record[_MULTIPLES + 1]
    if function == _VARIANCE:
        used |= record[_LOW_SQUARES] | record[_LOW_SQUARES + 1] | record[_HIGH_SQUARES] | record[_HIGH_SQUARES + 1]
    return used != 0 and record[KEYS] < _BINS


@kernel
def total_bins(
    groups: int,
    lanes: int,
    function: int,
    ddof: int,
    least_power: int,
    starts: Longs,
    listed: Longs,
    records: Longs,
    width: int,
    work: Longs,
    out: Longs,
    valid: Bytes,
) -> None:
    """Each of the `lanes` has room in `work` for three long numbers, and takes one group after another."""
    for lane in range(thread_index(), lanes, thread_count()):
        sums = longs_at(address_of(work) + 3 * WORD_BYTES * _MOST_DIGITS * lane)
        for group in range(lane, groups, lanes):
            rows, specials, least, most = 0, 0, _BINS, 0
            for at in range(starts[group], starts[group + 1]):
                record = record_at(records, listed[at], width)
                rows += record[_COUNT]
                if _is_used(record, function):
                    least, most = min(least, record[KEYS]), max(most, record[KEYS])
                elif record[KEYS] >= _BINS and record[_COUNT] != 0:
                    specials |= 1 << record[KEYS] - _BINS
            length = _BIN_POWERS * max(most - least, 0) // 32 + 7
            wide = 2 * length + 6
            squares = longs_at(address_of(sums) + WORD_BYTES * length)
            spread = longs_at(address_of(squares) + WORD_BYTES * wide)
            for at in range(length + 2 * wide * (function == _VARIANCE)):
                sums[at] = 0
            for at in range(starts[group], starts[group + 1]):
                record = record_at(records, listed[at], width)
                if _is_used(record, function):
                    bit = _BIN_POWERS * (record[KEYS] - least)
                    _add(sums, bit, record[_MULTIPLES], record[_MULTIPLES + 1])
                    if function == _VARIANCE:
                        _add(squares, 2 * bit, record[_LOW_SQUARES], record[_LOW_SQUARES + 1])
                        _add(squares, 2 * bit + 64, record[_HIGH_SQUARES], record[_HIGH_SQUARES + 1])
            sign, power = _magnitude(sums, length), _BIN_POWERS * least + least_power
            if function == _VARIANCE:
                _magnitude(squares, wide)
                _spread(rows, sums, length, squares, spread)
                _magnitude(spread, wide)
                value = _rounded(spread, wide, float(max(rows, 1)) * float(max(rows - ddof, 1)), 2 * power)
            else:
                value = sign * _rounded(sums, length, float(max(rows, 1)) if function == _MEAN else 1.0, power)
            if specials == 0:
                out[group] = float_bits(value)
            elif function != _VARIANCE and specials == 1 << _INFINITY - _BINS:
                out[group] = float_bits(_PLUS_INFINITE)
            elif function != _VARIANCE and specials == 1 << _MINUS_INFINITY - _BINS:
                out[group] = float_bits(_MINUS_INFINITE)
            else:
                out[group] = NAN_BITS
            valid[group] = rows > (ddof if function == _VARIANCE else 0)


def binned(values: WordColumn, squared: bool, rows: int, stream: DeviceStream) -> list[WordColumn]:
    """Return each row's bin, and then what it adds to the bin's `SUMS`.

    Integers come only for a variance, which stays the same when unsigned ones are moved into the range of int64.
    """
    types = [pa.int64(), *(type for _, type in SUMS[: 3 if squared else 1])]
    buffers = [allocated(rows, stream).buffer for _ in types]
    form = int(kind_of(values.type) is Kind.FLOAT), INT_MIN * (decoded(values.type) == pa.uint64())
    stream.launch(find_bins, rows, rows, *form, values.values, *buffers, *[None] * (4 - len(buffers)))
    return [WordColumn(type, buffer, values.valid) for type, buffer in zip(types, buffers, strict=True)]


def result(function: str, ddof: int, floats: bool, members: GroupMembers, stream: DeviceStream) -> WordColumn:
    """Return one of the `FUNCTIONS` of each group."""
    groups, table, listed = members.count, members.table, members.listed
    lanes = min(groups, _GPU_LANES if stream.device.is_gpu else 1)
    work, out, valid = allocated(3 * _MOST_DIGITS * lanes, stream), allocated(groups, stream), stream.allocate(groups)
    what = FUNCTIONS.index(function), ddof, _LEAST_POWER * floats
    bins = listed.starts.buffer, listed.records.buffer, table.records, table.layout.width
    stream.launch(total_bins, lanes, groups, lanes, *what, *bins, work.buffer, out.buffer, valid)
    return WordColumn(pa.float64(), out.buffer, valid)
