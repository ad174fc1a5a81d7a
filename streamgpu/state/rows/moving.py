"""The kernels of rolling features. Each key's rows are a doubly linked list in a store, and one thread walks it.

A window is two stacks. Its newer rows are summed up in one running total. When its oldest row must leave and is among
those, each of them gets the total from itself to the newest, once. So a row costs the same in a window of any size,
and nothing is ever subtracted: a huge value or a NaN leaves no trace once it has left.

A total is a count and two words, whose meaning depends on the function. Those that pick a row have its number and its
word. A cumulative window lets no row go, so it has only the running total, and needs only the rows that `flag_history`
names.
"""

import math

from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.packing import unpacked_decimal
from streamgpu.expr.rows.decimals import compare_wide, reaches, wide_sum, wide_sum_overflows
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    atomic_min,
    bytes_at,
    float_bits,
    float_from_bits,
    inline,
    longs_at,
    signed,
    thread_count,
    thread_index,
)
from streamgpu.state.arithmetic import float_rank
from streamgpu.state.hashing import one_nan
from streamgpu.state.strings import compare_strings

SHIFT, EWM, DISTINCT, EARLIEST, LATEST, MIN_TEXT, MAX_TEXT, SUM_WIDE, SUM_INTS, SUM, MEAN, VAR, STD, MIN, MAX = range(
    15
)
SIGNED, UNSIGNED, FLOAT, WIDE = range(4)

# A table has these words for each feature. `ROWS` and `SPAN` both limit its window.
FUNCTION, FORM, VALUE, ROWS, SPAN, LEAST, OPTION, TOTAL, OUT, VALID, FEATURE_WORDS = range(11)
"""`VALUE` and `TOTAL` are places in a row's record. `OPTION` is ddof; for `EWM` it is alpha, and `FORM` is adjust.

For `DISTINCT`, a row's `TOTAL` is the id of its key and value. `OPTION` points to the latest row of each id, plus
one, and `FORM` is the stride there.
"""

TOTAL_WORDS = 3
PREVIOUS, NEXT, LINK_WORDS = range(3)
"""A row's first spare words."""
LAST, KEY_WORDS = range(2)
"""A key's state is its last row plus one, and then a window for each feature."""
_OLDEST, _SIZE, _SUMMED, _NEWER = range(4)
WINDOW_WORDS = _NEWER + TOTAL_WORDS

_LOW_HALF = 0xFFFFFFFF
_WRAPPED = 1 << 61
"""The count of a wide sum that has passed 128 bits."""
_LIMIT_LOW, _LIMIT_HIGH = signed(10**38 % 2**64), 10**38 >> 64
Total = tuple[int, int, int]


@inline
def _at(words: Longs, first: int) -> Longs:
    return longs_at(address_of(words) + WORD_BYTES * first)


@inline
def _has_value(feature: Longs, record: Longs) -> bool:
    return record[feature[VALUE] >> 6] >> (feature[VALUE] & 63) & 1 == 0


@inline
def _picks(function: int) -> bool:
    return EARLIEST <= function <= MAX_TEXT


@inline
def _is_cumulative(feature: Longs) -> bool:
    return feature[ROWS] == INT_MAX and feature[SPAN] == INT_MAX


@inline
def _ordered(feature: Longs, word: int) -> int:
    """Map a value to an int in the same order, or back."""
    if feature[FORM] == FLOAT:
        return float_rank(word)
    return word ^ INT_MIN if feature[FORM] == UNSIGNED else word


def _single(feature: Longs, record: Longs, row: int) -> Total:
    word, count = record[feature[VALUE]], 1 if _has_value(feature, record) else 0
    if _picks(feature[FUNCTION]):
        return count, row, word
    if feature[FORM] == WIDE:  # The high word comes first, so that any other value is compared as a high word alone.
        low, high = unpacked_decimal(longs_at(word)[0]) if count else (0, 0)
        return count, high, low
    if feature[FUNCTION] == SUM_INTS:
        return count, word & _LOW_HALF, word >> 32
    if feature[FUNCTION] >= MIN:
        return count, _ordered(feature, one_nan(word) if feature[FORM] == FLOAT else word), 0
    value = float_from_bits(word)
    return count, word, float_bits(value - value)  # The spread of an infinity is NaN.


def _combined(function: int, older: Total, newer: Total) -> Total:
    if older[0] == 0 or newer[0] == 0:
        return newer if older[0] == 0 else older
    count = older[0] + newer[0]
    if function == SUM_INTS:
        low = older[1] + newer[1]
        return count, low & _LOW_HALF, older[2] + newer[2] + (low >> 32)
    if _picks(function):
        is_newer = function == LATEST
        if function >= MIN_TEXT:
            is_newer = (compare_strings(longs_at(newer[2]), longs_at(older[2])) < 0) == (function == MIN_TEXT)
        return count, newer[1] if is_newer else older[1], newer[2] if is_newer else older[2]
    ours, theirs = (older[2], older[1]), (newer[2], newer[1])
    if function == SUM_WIDE:
        low, high = wide_sum(ours, theirs)
        return _WRAPPED if wide_sum_overflows(ours, theirs) else min(count, _WRAPPED), high, low
    if function >= MIN:
        low, high = ours if (compare_wide(ours, theirs) < 0) == (function == MIN) else theirs
        return count, high, low
    left, right = float_from_bits(older[1]), float_from_bits(newer[1])
    if function <= MEAN:
        return count, float_bits(left + right), 0
    # Chan's formula, on the mean and the sum of squared deviations from it.
    step = (right - left) * (newer[0] / count)
    spread = float_from_bits(older[2]) + float_from_bits(newer[2]) + (right - left) * step * older[0]
    return count, float_bits(left + step), float_bits(spread)


@inline
def _read(words: Longs, at: int) -> Total:
    return words[at], words[at + 1], words[at + 2]


@inline
def _write(words: Longs, at: int, total: Total) -> None:
    words[at], words[at + 1], words[at + 2] = total


def _slide(feature: Longs, window: Longs, row: int, records: Longs, width: int, links: int, time_word: int) -> Total:
    """Add the row to the window, let the rows go that no longer fit, and return the total of the rest."""
    function, record = feature[FUNCTION], _at(records, row * width)
    if window[_SIZE] == 0:
        window[_OLDEST], window[_SUMMED], window[_NEWER] = row, 0, 0
    window[_SIZE] += 1
    if function != SHIFT:
        _write(window, _NEWER, _combined(function, _read(window, _NEWER), _single(feature, record, row)))
    while (
        window[_SIZE] > feature[ROWS]
        or record[time_word] - records[window[_OLDEST] * width + time_word] >= feature[SPAN]
    ):
        if window[_SUMMED] == 0 and function != SHIFT:
            each, total = record, _single(feature, record, row)
            _write(each, feature[TOTAL], total)
            for _ in range(window[_SIZE] - 1):
                earlier = each[links + PREVIOUS]
                each = _at(records, earlier * width)
                total = _combined(function, _single(feature, each, earlier), total)
                _write(each, feature[TOTAL], total)
            window[_SUMMED], window[_NEWER] = window[_SIZE], 0
        window[_OLDEST] = records[window[_OLDEST] * width + links + NEXT]
        window[_SIZE] -= 1
        window[_SUMMED] = max(window[_SUMMED] - 1, 0)
    if window[_SUMMED] == 0:
        return _read(window, _NEWER)
    return _combined(function, _read(records, window[_OLDEST] * width + feature[TOTAL]), _read(window, _NEWER))


def _count_distinct(
    feature: Longs, window: Longs, row: int, records: Longs, width: int, links: int, time_word: int
) -> int:
    """Like `_slide`. Each value counts in its latest row alone, so it leaves the window with that row."""
    record, latest, stride = _at(records, row * width), longs_at(feature[OPTION]), feature[FORM]
    if window[_SIZE] == 0:
        window[_OLDEST], window[_NEWER] = row, 0
    window[_SIZE] += 1
    if _has_value(feature, record):
        window[_NEWER] += latest[record[feature[TOTAL]] * stride] <= window[_OLDEST]
        latest[record[feature[TOTAL]] * stride] = row + 1
    oldest = _at(records, window[_OLDEST] * width)
    while window[_SIZE] > feature[ROWS] or record[time_word] - oldest[time_word] >= feature[SPAN]:
        window[_NEWER] -= latest[oldest[feature[TOTAL]] * stride] == window[_OLDEST] + 1
        window[_OLDEST] = oldest[links + NEXT]
        window[_SIZE] -= 1
        oldest = _at(records, window[_OLDEST] * width)
    return window[_NEWER]


def _result(feature: Longs, total: Total) -> int:
    function = feature[FUNCTION]
    if function == SUM_INTS:
        return total[1] + (total[2] << 32)
    if function >= MIN:
        return _ordered(feature, total[1])
    if function <= MEAN:
        return one_nan(float_bits(float_from_bits(total[1]) / (max(total[0], 1) if function == MEAN else 1)))
    variance = float_from_bits(total[2]) / max(total[0] - feature[OPTION], 1)
    return one_nan(float_bits(math.sqrt(variance) if function == STD else variance))


def _decay(feature: Longs, record: Longs, mean: float, weight: float) -> None:
    """Write a row's mean and weight from those of the row before. A weight below 0 means that no value has come."""
    alpha, adjusts = float_from_bits(feature[OPTION]), feature[FORM] != 0
    if weight >= 0:
        weight *= 1 - alpha
    if _has_value(feature, record):
        value, fresh = float_from_bits(record[feature[VALUE]]), 1.0 if adjusts else alpha
        if weight <= 0:
            mean = value
        elif math.isinf(mean):
            mean += value
        else:
            mean += (value - mean) * (fresh / (weight + fresh))
        weight = max(weight, 0.0) + fresh if adjusts else 1.0
    record[feature[TOTAL]], record[feature[TOTAL] + 1] = one_nan(float_bits(mean)), float_bits(weight)


@kernel
def roll_rows(
    segments: int,
    starts: Longs,
    order: Longs,
    ids: Longs,
    state: Longs,
    key_width: int,
    first: int,
    records: Longs,
    width: int,
    links: int,
    time_word: int,
    forget: int,
    features: int,
    table: Longs,
    replaying: int,
    overflow: Longs,
) -> None:
    """The batch's rows are in the store from `first`. `SHIFT` and those that pick a row give its number, or -1.

    When `replaying`, rows already have their exponential means and cumulative totals. `overflow` gets the first feature
    whose sum is too big.
    """
    for segment in range(thread_index(), segments, thread_count()):
        key = _at(state, ids[order[starts[segment]]] * key_width)
        for at in range(starts[segment], starts[segment + 1]):
            place, previous = order[at], key[LAST] - 1
            row, record = first + place, _at(records, (first + place) * width)
            if previous >= 0 and record[time_word] - records[previous * width + time_word] >= forget:
                previous = -1
            if previous >= 0:
                records[previous * width + links + NEXT] = row
            record[links + PREVIOUS], key[LAST] = previous, row + 1
            for index in range(features):
                feature, window = _at(table, index * FEATURE_WORDS), _at(key, KEY_WORDS + index * WINDOW_WORDS)
                out, valid = longs_at(feature[OUT]), bytes_at(feature[VALID])
                if feature[FUNCTION] == EWM:
                    mean, weight = 0.0, -1.0
                    if previous >= 0:
                        mean = float_from_bits(records[previous * width + feature[TOTAL]])
                        weight = float_from_bits(records[previous * width + feature[TOTAL] + 1])
                    if not replaying:
                        _decay(feature, record, mean, weight)
                    out[place], valid[place] = record[feature[TOTAL]], _has_value(feature, record)
                    continue
                if previous < 0:
                    window[_SIZE] = 0
                if feature[FUNCTION] == DISTINCT:
                    out[place] = _count_distinct(feature, window, row, records, width, links, time_word)
                    valid[place] = window[_SIZE] >= feature[LEAST]
                    continue
                total = _slide(feature, window, row, records, width, links, time_word)
                if feature[FUNCTION] == SHIFT:
                    out[place] = window[_OLDEST] if window[_SIZE] == feature[ROWS] else -1
                    continue
                if _picks(feature[FUNCTION]):
                    out[place] = total[1] if total[0] >= feature[LEAST] else -1
                    continue
                if _is_cumulative(feature) and replaying:
                    _write(window, _NEWER, _read(record, feature[TOTAL]))
                elif _is_cumulative(feature):
                    _write(record, feature[TOTAL], total)
                if feature[FORM] == WIDE:
                    out[2 * place], out[2 * place + 1], valid[place] = total[2], total[1], total[0] >= feature[LEAST]
                    is_too_large = total[0] == _WRAPPED or reaches((total[2], total[1]), (_LIMIT_LOW, _LIMIT_HIGH))
                    if valid[place] and is_too_large:
                        atomic_min(overflow, 0, index)
                    continue
                out[place], valid[place] = _result(feature, total), total[0] >= feature[LEAST]
                if feature[FUNCTION] == SUM_INTS and valid[place] and total[2] != out[place] >> 32:
                    atomic_min(overflow, 0, index)


@kernel
def flag_history(
    keys: int,
    ids: Longs,
    state: Longs,
    key_width: int,
    features: int,
    table: Longs,
    records: Longs,
    width: int,
    links: int,
    time_word: int,
    least_time: int,
    flags: Bytes,
) -> None:
    """Flag the rows that some window of these keys needs, if the key's last row is from `least_time` on.

    A cumulative window needs the last row, which has its total; or the row that it picks; or each value's latest row.
    """
    for at in range(thread_index(), keys, thread_count()):
        key = _at(state, ids[at] * key_width)
        if records[(key[LAST] - 1) * width + time_word] < least_time:
            continue
        rows = 1
        for index in range(features):
            feature, window = _at(table, index * FEATURE_WORDS), _at(key, KEY_WORDS + index * WINDOW_WORDS)
            if not _is_cumulative(feature):
                rows = max(rows, window[_SIZE])
            elif _picks(feature[FUNCTION]) and window[_NEWER] != 0:
                flags[window[_NEWER + 1]] = 1
            elif feature[FUNCTION] == DISTINCT:
                row = key[LAST] - 1
                for _ in range(window[_SIZE]):
                    if longs_at(feature[OPTION])[records[row * width + feature[TOTAL]] * feature[FORM]] == row + 1:
                        flags[row] = 1
                    row = records[row * width + links + PREVIOUS]
        row = key[LAST] - 1
        for _ in range(rows):
            flags[row] = 1
            row = records[row * width + links + PREVIOUS]


@kernel
def last_rows(count: int, lasts: Longs) -> None:
    """Turn copies of keys' `LAST` words into row numbers. -1 stands for no key, and for no row."""
    for at in range(thread_index(), count, thread_count()):
        lasts[at] = max(lasts[at] - 1, -1)
