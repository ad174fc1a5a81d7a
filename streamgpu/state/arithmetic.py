"""Kernel functions that add to a record's accumulators from any number of threads, and that read them out.

Each takes the record and the index of the accumulator's first word. Floats come and go as their bits.
"""

import math

from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    ON_GPU,
    Floats,
    Longs,
    address_of,
    atomic_add,
    atomic_add_float,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_swap_if,
    below,
    float_bits,
    float_from_bits,
    floats_at,
    inline,
    multiply_high,
)
from streamgpu.state.hashing import one_nan

NO_PIVOT = INT_MIN

# Moments are a pivot, then the sums of the distances from it and of their squares, each with its rounding error.
_DISTANCES, _SQUARES = 1, 3

_LOW_HALF = 0xFFFFFFFF
_TWO_TO_32 = 2.0**32
_TWO_TO_64 = 2.0**64


@inline
def add_wide(record: Longs, at: int, low: int, high: int) -> None:
    """Add to 128 bits, low word first. Whoever wraps the low word carries, so the order does not matter."""
    before = atomic_add(record, at, low)
    high += below(before + low, before)
    if high != 0:
        atomic_add(record, at + 1, high)


@inline
def add_wide_times(record: Longs, at: int, low: int, high: int, times: int) -> None:
    """Add a number of 128 bits this many `times`, which may be below 0."""
    add_wide(record, at, low * times, multiply_high(low, times) + high * times + low * (times >> 63))


@inline
def overflows(record: Longs, at: int) -> bool:
    return record[at + 1] != record[at] >> 63


@inline
def wide_mean(record: Longs, at: int, count: int) -> int:
    low = record[at]
    return float_bits((float(record[at + 1] - (low >> 63)) * _TWO_TO_64 + float(low)) / max(count, 1))


@inline
def add_float(record: Longs, at: int, bits: int) -> None:
    atomic_add_float(floats_at(address_of(record)), at, float_from_bits(bits))


@inline
def quotient(bits: int, count: int) -> int:
    return one_nan(float_bits(float_from_bits(bits) / max(count, 1)))


@inline
def float_rank(bits: int) -> int:
    """Map a float's bits to an int in the same order, with -0.0 below 0.0, or map that int back."""
    return bits ^ (bits >> 63 & INT_MAX)


@inline
def keep_min(record: Longs, at: int, rank: int) -> None:
    # Few rows are a new extreme, and on a GPU loads do not queue as atomics do.
    if not ON_GPU or rank < atomic_load(record, at):
        atomic_min(record, at, rank)


@inline
def keep_max(record: Longs, at: int, rank: int) -> None:
    if not ON_GPU or rank > atomic_load(record, at):
        atomic_max(record, at, rank)


@inline
def set_bits(record: Longs, at: int, bits: int) -> None:
    held = atomic_load(record, at)
    while held & bits != bits:
        seen = atomic_swap_if(record, at, held, held | bits)
        held = held | bits if seen == held else seen


@inline
def _pivot(record: Longs, at: int, word: int) -> int:
    """The first value to arrive becomes the pivot: any will do that is near the rest."""
    pivot = atomic_load(record, at)
    if pivot != NO_PIVOT:
        return pivot
    offered = max(word, NO_PIVOT + 1)
    pivot = atomic_swap_if(record, at, NO_PIVOT, offered)
    return offered if pivot == NO_PIVOT else pivot


@inline
def int_distance(record: Longs, at: int, value: int) -> float:
    """Subtracts before it rounds, and by halves, since the difference may need 65 bits."""
    pivot = _pivot(record, at, value)
    return float((value >> 32) - (pivot >> 32)) * _TWO_TO_32 + float((value & _LOW_HALF) - (pivot & _LOW_HALF))


@inline
def float_distance(record: Longs, at: int, bits: int) -> float:
    """NaN for an infinity, whether or not that is the pivot."""
    value = float_from_bits(bits)
    return value - float_from_bits(_pivot(record, at, bits)) + (value - value)


@inline
def _add_compensated(sums: Floats, at: int, value: float) -> None:
    """Knuth's two-sum: the old value that the atomic returns is enough to find what the addition lost."""
    before = atomic_add_float(sums, at, value)
    after = before + value
    taken = after - before
    atomic_add_float(sums, at + 1, (before - (after - taken)) + (value - taken))


@inline
def add_moments(record: Longs, at: int, count: int, distance: float, spread: float) -> None:
    """Add `count` values whose mean is `distance` from the pivot, and whose squared deviations sum to `spread`."""
    sums = floats_at(address_of(record))
    _add_compensated(sums, at + _DISTANCES, count * distance)
    _add_compensated(sums, at + _SQUARES, count * distance * distance + spread)


@inline
def add_sums(record: Longs, at: int, count: int, shift: float, distances: int, squares: int) -> None:
    """Add the sums of `count` values' distances from another pivot, which is `shift` from this one."""
    sums, total = floats_at(address_of(record)), float_from_bits(distances)
    moved = shift * (2 * total + count * shift) if shift != 0 else 0.0
    _add_compensated(sums, at + _DISTANCES, total + count * shift)
    _add_compensated(sums, at + _SQUARES, float_from_bits(squares) + moved)


@inline
def _compensated(record: Longs, at: int) -> float:
    total = float_from_bits(record[at])
    return total if math.isinf(total) else total + float_from_bits(record[at + 1])


@inline
def mean_distance(record: Longs, at: int, count: int) -> float:
    return _compensated(record, at + _DISTANCES) / max(count, 1)


@inline
def distances_of(record: Longs, at: int) -> int:
    return float_bits(_compensated(record, at + _DISTANCES))


@inline
def squares_of(record: Longs, at: int) -> int:
    return float_bits(_compensated(record, at + _SQUARES))


def spread_of(record: Longs, at: int, count: int) -> int:
    """The sum of squared deviations from the mean."""
    spread = _compensated(record, at + _SQUARES)
    if not math.isinf(spread):
        spread -= _compensated(record, at + _DISTANCES) * mean_distance(record, at, count)
    return 0 if spread < 0 else float_bits(spread)
