"""Gives a spout's rows their event time, and finds the late ones.

A row is late by the largest time before it in its partition, which is a serial matter. So a chunk is first reduced,
in parallel with others, to its `ChunkTimes`. They are all that the serial step needs, and they show whether any row can
be late. Only a chunk that may hold a leap, a row more than `max_leap` ahead of its partition, is followed
row by row.
"""

import contextlib
import datetime
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import LeapRun
from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, StructColumn, WordColumn, is_set
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MAX_DURATION_US
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import Typed
from streamgpu.expr.types import NUMBERS, family_of
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    INT_MIN,
    ON_GPU,
    Bytes,
    Longs,
    address_after,
    address_of,
    barrier,
    block_count,
    block_index,
    block_thread,
    inline,
    longs_at,
    shared,
    thread_count,
    thread_index,
)

UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
ROWS_TO_BELIEVE = 100
"""How many leaps in a row must agree before they move a partition's time."""

# What stands in the time column of a row that has none.
DROPPED, MISSING, OUT_OF_RANGE, AHEAD = INT_MIN, INT_MIN + 1, INT_MIN + 2, INT_MIN + 3
# The words that sum up a tile of rows.
LARGEST, SMALLEST, DISORDER, UNTIMED, SPREAD_WORDS = 0, 1, 2, 3, 4
# The words that `follow_leaps` carries on.
_TIME, _RUN_ROWS, _RUN_LARGEST, _FIRST_LEAP, _DISORDER = range(5)
_SPREAD_BYTES = SPREAD_WORDS * WORD_BYTES
_COMPUTED = "event time"
_GPU_TILE = 32
_GPU_BLOCK_ROWS = _GPU_TILE * BLOCK_THREADS
_STAGE_BYTES = (_GPU_TILE + 1) * BLOCK_THREADS * WORD_BYTES
"""A spare word follows each tile, so that the lanes of a warp use different banks."""
_GPU_RUN = 64
"""A GPU's thread waits for each load in turn, so none is given more tiles than this to join."""


@inline
def _stamp_tile(
    first: int,
    stop: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    rules: tuple[int, int, int, int],
    times: Longs,
    spread: Longs,
) -> None:
    low, high, factor, latest = rules
    largest, smallest, disorder, untimed = BEFORE_ALL_US, AFTER_ALL_US, 0, 0
    for row in range(first, stop):
        if not is_set(keep, row):
            times[row] = DROPPED
        elif is_set(valid, row) and low <= values[row] <= high:
            time = values[row] * factor if factor != 0 else values[row] // 1000
            if time > latest:
                times[row] = AHEAD
                untimed += 1
                continue
            times[row] = time
            largest, smallest = max(largest, time), min(smallest, time)
            disorder = max(disorder, largest - time)
        else:
            times[row] = OUT_OF_RANGE if is_set(valid, row) else MISSING
            untimed += 1
    spread[LARGEST], spread[SMALLEST], spread[DISORDER], spread[UNTIMED] = largest, smallest, disorder, untimed


@kernel
def stamp(
    rows: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    low: int,
    high: int,
    factor: int,
    latest: int,
    times: Longs,
    spreads: Longs,
) -> None:
    """Values from `low` to `high` become microseconds: times `factor`, or nanoseconds if that is 0."""
    rules = low, high, factor, latest
    if not ON_GPU:
        _stamp_tile(0, rows, values, valid, keep, rules, times, spreads)
        return
    # A thread's tile passes through shared memory, so that neighbouring threads read and write neighbouring words.
    staged = longs_at(shared(_STAGE_BYTES))
    for first in range(block_index() * _GPU_BLOCK_ROWS, rows, block_count() * _GPU_BLOCK_ROWS):
        count, own = min(_GPU_BLOCK_ROWS, rows - first), first + _GPU_TILE * block_thread()
        for at in range(block_thread(), count, BLOCK_THREADS):
            staged[at + at // _GPU_TILE] = values[first + at]
        barrier()
        if own < rows:
            tile = longs_at(address_after(staged, WORD_BYTES * (block_thread() - first)))
            spread = longs_at(address_after(spreads, own // _GPU_TILE * _SPREAD_BYTES))
            _stamp_tile(own, min(own + _GPU_TILE, rows), tile, valid, keep, rules, tile, spread)
        barrier()
        for at in range(block_thread(), count, BLOCK_THREADS):
            times[first + at] = staged[at + at // _GPU_TILE]


@kernel
def join_spreads(tiles: int, run: int, spreads: Longs, earlier: Longs, largest_before: Longs, joined: Longs) -> None:
    """Join each `run` of spreads into one. `earlier` has the largest time ahead of each run, or is None."""
    for first in range(thread_index() * run, tiles, thread_count() * run):
        largest = earlier[first // run] if address_of(earlier) != 0 else BEFORE_ALL_US
        smallest, disorder, untimed = AFTER_ALL_US, 0, 0
        for tile in range(first, min(first + run, tiles)):
            at = tile * SPREAD_WORDS
            largest_before[tile] = largest
            disorder = max(disorder, max(spreads[at + DISORDER], largest - spreads[at + SMALLEST]))
            largest, smallest = max(largest, spreads[at + LARGEST]), min(smallest, spreads[at + SMALLEST])
            untimed += spreads[at + UNTIMED]
        at = first // run * SPREAD_WORDS
        joined[at + LARGEST] = largest
        joined[at + SMALLEST] = smallest
        joined[at + DISORDER] = disorder
        joined[at + UNTIMED] = untimed


@kernel
def judge(
    rows: int,
    tile: int,
    times: Longs,
    largest_before: Longs,
    carried: int,
    delay: int,
    timed: Bytes,
    on_time: Bytes,
    late: Bytes,
    arrivals: Longs,
) -> None:
    """`carried` is the largest time in earlier chunks. A negative `delay` makes nothing late."""
    for first in range(thread_index() * tile, rows, thread_count() * tile):
        largest = max(carried, largest_before[first // tile]) if address_of(largest_before) != 0 else carried
        for row in range(first, min(first + tile, rows)):
            time = times[row]
            is_late = time > BEFORE_ALL_US and delay >= 0 and time < largest - delay
            timed[row], on_time[row], late[row] = time > BEFORE_ALL_US, time > BEFORE_ALL_US and not is_late, is_late
            arrivals[row] = largest - delay if is_late else time
            largest = max(largest, time)


@kernel
def follow_leaps(rows: int, times: Longs, max_leap: int, now: int, clock: Longs, largest_before: Longs) -> None:
    """Give each row its partition's time. A partition that has none measures a leap from `now`."""
    if thread_index() != 0:
        return
    for row in range(rows):
        time, largest = times[row], clock[_TIME]
        largest_before[row] = largest
        if time <= BEFORE_ALL_US:
            continue
        if time - (now if largest == BEFORE_ALL_US else largest) <= max_leap:
            clock[_TIME], clock[_RUN_ROWS] = max(largest, time), 0
            clock[_DISORDER] = max(clock[_DISORDER], largest - time)
            continue
        clock[_FIRST_LEAP] = min(clock[_FIRST_LEAP], row)
        if clock[_RUN_ROWS] > 0 and abs(time - clock[_RUN_LARGEST]) <= max_leap:
            clock[_RUN_ROWS], clock[_RUN_LARGEST] = clock[_RUN_ROWS] + 1, max(clock[_RUN_LARGEST], time)
        else:
            clock[_RUN_ROWS], clock[_RUN_LARGEST] = 1, time
        if clock[_RUN_ROWS] == ROWS_TO_BELIEVE:
            clock[_TIME], clock[_RUN_ROWS] = clock[_RUN_LARGEST], 0


@dataclass(slots=True)
class ChunkTimes:
    """The event times of one chunk's rows, and their spread: the largest, the smallest and the worst disorder."""

    times: Buffer
    tile_spreads: Buffer
    largest_us: int
    smallest_us: int
    disorder_us: int
    """How far any row is behind the largest time before it in the chunk."""
    untimed: int
    """Rows whose time is null, out of range or too far ahead."""
    largest_before: Buffer | None = None
    """Once its leaps have been followed: each row's partition's time. `largest_us` and `disorder_us` then heed them."""

    def delay_needed_us(self, prior_us: int) -> int:
        return max(self.disorder_us, prior_us - self.smallest_us)


class LateMasks(NamedTuple):
    """Masks, a byte for each row, of a chunk's timed, on-time and late rows; and each row's arrival time."""

    timed: Buffer
    on_time: Buffer
    late: Buffer
    arrivals: Buffer


@dataclass(frozen=True)
class EventTime:
    """A spout's event-time settings, and the kernels that apply them to a chunk."""

    source: Typed
    """The column or expression that the user gave."""
    unit: str
    max_delay_us: int | None
    max_ahead_us: int | None = None
    idle_timeout_us: int | None = None
    max_leap_us: int = MAX_DURATION_US
    unit_is_assumed: bool = False
    """Whether it is a number for which no unit was given."""
    converted: Typed | None = None
    """The source in microseconds, unless it is an integer or a timestamp."""

    @functools.cached_property
    def _program(self) -> Program | None:
        typed = self.converted or self.source
        return None if typed.path else Program([Project("event_time", {_COMPUTED: typed})])

    def kernels(self, on_gpu: bool) -> list[Kernel]:
        return [stamp, judge, *[join_spreads] * on_gpu, *(self._program.kernels() if self._program else ())]

    def values(self, batch: Batch, stream: DeviceStream) -> WordColumn:
        if self._program is None:
            return batch.words(self.source.path or (), stream)
        return self._program.run(batch, stream).words((_COMPUTED,), stream)

    def decoded_values(self, batch: Batch) -> WordColumn | None:
        """Return what `values` would if that is just a column of words. The batch may have any columns."""
        columns, column = batch.columns, None
        for name in () if self._program else self.source.path or ():
            column = columns.get(name)
            columns = column.fields if isinstance(column, StructColumn) else {}
        return column if isinstance(column, WordColumn) and column.type == self.source.type else None

    def measure(
        self, stream: DeviceStream, rows: int, column: WordColumn, keep: Buffer | None, now_us: int
    ) -> ChunkTimes:
        """Convert the `values` of one row or more to microseconds, and sum them up. This waits for the stream."""
        factor = 1 if self.converted else 10**6 // UNITS_PER_SECOND[self.unit]
        high = (AFTER_ALL_US - 1) // factor if factor else -INT_MIN - 1
        low = 0 if pa.types.is_unsigned_integer(column.type) else -high
        latest = AFTER_ALL_US if self.max_ahead_us is None else now_us + self.max_ahead_us
        tile = _tile(rows, stream)
        tiles = -(-rows // tile)
        times, spreads = stream.allocate(rows * WORD_BYTES), stream.allocate(tiles * _SPREAD_BYTES)
        stream.launch(stamp, tiles, rows, column.values, column.valid, keep, low, high, factor, latest, times, spreads)
        whole = spreads
        while whole.size > _SPREAD_BYTES:
            _, whole = _join(whole, None, stream)
        largest_us, smallest_us, disorder_us, untimed = stream.read(whole)
        return ChunkTimes(times, spreads, largest_us, smallest_us, disorder_us, untimed)

    def may_leap(self, spread: ChunkTimes, prior_us: int, now_us: int) -> bool:
        """Whether the chunk must go through `follow`. `prior_us` is its partition's time before it."""
        base_us = min(spread.smallest_us, now_us) if prior_us == BEFORE_ALL_US else prior_us
        return self.max_delay_us is not None and spread.largest_us - base_us > self.max_leap_us

    def follow(
        self, spread: ChunkTimes, prior_us: int, run: LeapRun | None, now_us: int, stream: DeviceStream
    ) -> tuple[LeapRun | None, int | None]:
        """Correct the spread for its leaps. Return the run of leaps at its end, and its first leap's row."""
        times = stream.download(spread.times)
        rows = spread.times.size // WORD_BYTES
        clock, before = np.array([prior_us, *(run or (0, 0)), rows, 0]), np.empty(rows, np.int64)
        HOST.launch(follow_leaps, 1, rows, times, self.max_leap_us, now_us, pa.py_buffer(clock), pa.py_buffer(before))
        spread.largest_us, run_rows, run_us, first, spread.disorder_us = clock.tolist()
        spread.largest_before = stream.upload(before)
        return LeapRun(run_rows, run_us) if run_rows else None, first if first < rows else None

    def any_late(self, spread: ChunkTimes, prior_us: int) -> bool:
        return self.max_delay_us is not None and spread.delay_needed_us(prior_us) > self.max_delay_us

    def judge(self, rows: int, spread: ChunkTimes, prior_us: int, stream: DeviceStream) -> LateMasks:
        tile, before = 1, spread.largest_before
        if before is None:
            tile, before = _tile(rows, stream), _largest_before(spread.tile_spreads, stream)
        masks = LateMasks(
            stream.allocate(rows), stream.allocate(rows), stream.allocate(rows), stream.allocate(rows * WORD_BYTES)
        )
        delay = -1 if self.max_delay_us is None else self.max_delay_us
        stream.launch(judge, -(-rows // tile), rows, tile, spread.times, before, prior_us, delay, *masks)
        return masks

    def untimed_rows(self, spread: ChunkTimes, stream: DeviceStream) -> tuple[NDArray[np.int64], pa.Array]:
        """Return the rows that have no usable time, and the reason for each."""
        times = stream.download_array(spread.times)
        rows = np.flatnonzero((times >= MISSING) & (times <= AHEAD))
        what = f'column "{".".join(path)}"' if (path := self.source.path) else f"`{self.source}`"
        reasons = [
            f"no event time: {what} is null{', or cannot be read as a time' if self._program else ' or missing'}",
            f'the event time in {what} is out of range for the unit "{self.unit}"',
            f"the event time in {what} is more than max_ahead after the moment of reading",
        ]
        return rows, pa.array(reasons).take(times[rows] - MISSING)

    def sample(self, batch: Batch, spread: ChunkTimes, stream: DeviceStream) -> int | None:
        """Return one of the chunk's numeric times in whole units, even if all are out of range."""
        if family_of(self.source.type) not in NUMBERS:
            return None
        if spread.largest_us > BEFORE_ALL_US:
            return self.as_written(spread.largest_us)
        if not spread.untimed or not len(rows := np.flatnonzero(stream.download_array(spread.times) == OUT_OF_RANGE)):
            return None
        value = stream.read(self.values(batch, stream).values.slice(int(rows[0]) * WORD_BYTES, WORD_BYTES))[0]
        return self.as_written(value) if self.converted else value

    def as_written(self, time_us: int) -> int:
        return time_us * UNITS_PER_SECOND[self.unit] // 10**6

    def likelier_unit(self, value: int) -> str | None:
        """Return the other unit in which the value would fall between 2001 and 2100, if there is one."""
        likely = (unit for unit, scale in UNITS_PER_SECOND.items() if 10**9 <= value // scale < 41 * 10**8)
        return next((unit for unit in likely if unit != self.unit), None)


def is_date_in_digits(value: int) -> bool:
    """Whether a number is a recent date such as 20240305, alone or with a time of day after it."""
    day = value // 10**6 if value >= 10**13 else value
    with contextlib.suppress(ValueError, OverflowError):
        return 1990 <= datetime.date(day // 10_000, day // 100 % 100, day % 100).year < 2100
    return False


def _tile(rows: int, stream: DeviceStream) -> int:
    return _GPU_TILE if stream.device.is_gpu else rows


def _join(spreads: Buffer, earlier: Buffer | None, stream: DeviceStream) -> tuple[Buffer, Buffer]:
    """Return the largest time ahead of each spread, and a spread for each run of them."""
    tiles = spreads.size // _SPREAD_BYTES
    runs = -(-tiles // _GPU_RUN)
    largest_before, joined = stream.allocate(tiles * WORD_BYTES), stream.allocate(runs * _SPREAD_BYTES)
    stream.launch(join_spreads, runs, tiles, _GPU_RUN, spreads, earlier, largest_before, joined)
    return largest_before, joined


def _largest_before(spreads: Buffer, stream: DeviceStream) -> Buffer | None:
    if spreads.size == _SPREAD_BYTES:
        return None
    within_runs, joined = _join(spreads, None, stream)
    earlier = _largest_before(joined, stream)
    return within_runs if earlier is None else _join(spreads, earlier, stream)[0]
