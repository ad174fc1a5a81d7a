"""Decimals of up to 38 digits as a high and a low word, which is how aggregates sum them and checkpoints hold them."""

import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS, WORD_BYTES, Column, WideColumn, WordColumn, is_set, is_wide
from streamgpu.columns.convert import on_device
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, atomic_max, below, signed, thread_count, thread_index
from streamgpu.state.words import Words, allocated, put

HALVES = pa.int64(), pa.uint64()
"""The types of the high and the low word."""
_LIMIT_HIGH, _LIMIT_LOW = 10**WIDE_DIGITS >> 64, signed(10**WIDE_DIGITS % 2**64)


@kernel
def split_decimals(rows: int, wide: int, words: Longs, highs: Longs, lows: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        lows[row] = words[row << wide]
        highs[row] = words[2 * row + 1] if wide else words[row] >> 63


@kernel
def total_decimals(
    rows: int, valid: Bytes, lows: Longs, carries: Longs, highs: Longs, tops: Longs, out: Longs, overflows: Longs
) -> None:
    """`lows` and `carries` are the sum of the low halves, and `highs` and `tops` that of the high halves."""
    for row in range(thread_index(), rows, thread_count()):
        low, high = lows[row], highs[row] + carries[row]
        top = tops[row] + (carries[row] >> 63) + below(high, carries[row])
        out[2 * row], out[2 * row + 1] = low, high
        fits = top == high >> 63
        if high < 0:
            low, high = -low, ~high + (low == 0)
        fits &= below(high, _LIMIT_HIGH) or (high == _LIMIT_HIGH and below(low, _LIMIT_LOW))
        if is_set(valid, row) and not fits:
            atomic_max(overflows, 0, 1)


def has_halves(type: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(type) and type.precision <= WIDE_DIGITS)


def widest(type: pa.DataType) -> pa.DataType:
    return pa.decimal128(WIDE_DIGITS, type.scale)


def split(column: Column, rows: int, keep: Buffer | None, stream: DeviceStream) -> list[WordColumn]:
    words, halves = on_device(column, rows, keep, stream), [allocated(rows, stream).buffer for _ in HALVES]
    assert isinstance(words, WordColumn | WideColumn)
    stream.launch(split_decimals, rows, rows, int(isinstance(words, WideColumn)), words.values, *halves)
    return [WordColumn(type, half, words.valid) for type, half in zip(HALVES, halves, strict=True)]


def join(type: pa.DataType, high: WordColumn, low: WordColumn, rows: int, stream: DeviceStream) -> Column:
    """Undo `split`."""
    if not is_wide(type):
        return WordColumn(type, low.values, low.valid)
    out = allocated(2 * rows, stream).buffer
    for start, half in ((0, low), (WORD_BYTES, high)) if rows else ():
        put(Words(out.slice(start, out.size - start), rows, 2), None, Words(half.values, rows), stream)
    return WideColumn(type, out, low.valid)


def total(type: pa.DataType, sums: list[WordColumn], rows: int, stream: DeviceStream) -> WideColumn | None:
    """From the low and high words of the low halves' sum, then of the high halves'. None if one does not fit."""
    out, overflows, valid = allocated(2 * rows, stream).buffer, stream.filled(WORD_BYTES), sums[0].valid
    stream.launch(total_decimals, rows, rows, valid, *(each.values for each in sums), out, overflows)
    return None if stream.read(overflows)[0] else WideColumn(type, out, valid)
