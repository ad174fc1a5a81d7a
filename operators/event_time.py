"""Gives a spout's rows their event time, and finds the late ones.

A row is late by the largest time before it in its partition, which is a serial matter. So a chunk is first reduced,
in parallel with others, to a `Spread`. That is all the serial step needs, and it shows whether any row can be late.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import TIME, Batch, Path
from streamgpu.columns.column import WORD_BYTES, WordColumn, is_set
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import Buffer, Lane
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MIN, Bytes, Longs, address_of, thread_count, thread_index

UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

# What stands in the time column of a row that has none.
DROPPED, MISSING, OUT_OF_RANGE, AHEAD = INT_MIN, INT_MIN + 1, INT_MIN + 2, INT_MIN + 3
# The words that sum up a tile of rows.
LARGEST, SMALLEST, DISORDER, UNTIMED, SPREAD_WORDS = 0, 1, 2, 3, 4
_SPREAD_BYTES = SPREAD_WORDS * WORD_BYTES
_GPU_TILE = 32
_GPU_RUN = 64
"""A GPU's thread waits for each load in turn, so none is given more tiles than this to join."""
_INT64 = pa.int64()


@kernel
def stamp(
    rows: int,
    tile: int,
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
    for first in range(thread_index() * tile, rows, thread_count() * tile):
        largest, smallest, disorder, untimed = BEFORE_ALL_US, AFTER_ALL_US, 0, 0
        for row in range(first, min(first + tile, rows)):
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
        at = first // tile * SPREAD_WORDS
        spreads[at + LARGEST] = largest
        spreads[at + SMALLEST] = smallest
        spreads[at + DISORDER] = disorder
        spreads[at + UNTIMED] = untimed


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
    rows: int, tile: int, times: Longs, largest_before: Longs, carried: int, delay: int, keep: Bytes, late: Bytes
) -> None:
    """`carried` is the largest time in earlier chunks. A negative `delay` makes nothing late."""
    for first in range(thread_index() * tile, rows, thread_count() * tile):
        largest = max(carried, largest_before[first // tile]) if address_of(largest_before) != 0 else carried
        for row in range(first, min(first + tile, rows)):
            time = times[row]
            is_late = time > BEFORE_ALL_US and delay >= 0 and time < largest - delay
            late[row] = is_late
            keep[row] = time > BEFORE_ALL_US and not is_late
            largest = max(largest, time)


@dataclass(slots=True)
class Spread:
    """The times of one chunk's rows."""

    times: Buffer
    tile_spreads: Buffer
    largest_us: int
    smallest_us: int
    disorder_us: int
    """How far any row is behind the largest time before it in the chunk."""
    untimed: int
    """Rows whose time is null, out of range or too far ahead."""

    def delay_needed_us(self, carried_us: int) -> int:
        return max(self.disorder_us, carried_us - self.smallest_us)


@dataclass(frozen=True)
class EventTime:
    path: Path
    type: pa.DataType
    unit: str
    max_delay_us: int | None
    max_ahead_us: int | None = None
    idle_timeout_us: int | None = None

    def kernels(self, on_gpu: bool) -> list[Kernel]:
        return [stamp, judge, join_spreads] if on_gpu else [stamp, judge]

    def measure(self, batch: Batch, now_us: int, lane: Lane) -> Spread:
        """The batch must have a row. Waits for the lane."""
        column, rows = batch.words(self.path, lane), batch.rows
        factor = 10**6 // UNITS_PER_SECOND[self.unit]
        high = (AFTER_ALL_US - 1) // factor if factor else -INT_MIN - 1
        low = 0 if pa.types.is_unsigned_integer(self.type) else -high
        latest = AFTER_ALL_US if self.max_ahead_us is None else now_us + self.max_ahead_us
        tile = _tile(rows, lane)
        tiles = -(-rows // tile)
        times, spreads = lane.allocate(rows * WORD_BYTES), lane.allocate(tiles * _SPREAD_BYTES)
        lane.launch(
            stamp, tiles, rows, tile, column.values, column.valid, batch.keep, low, high, factor, latest, times, spreads
        )
        whole = spreads
        while whole.size > _SPREAD_BYTES:
            _, whole = _join(whole, None, lane)
        return Spread(times, spreads, *lane.read(whole))

    def split(self, batch: Batch, spread: Spread, carried_us: int, lane: Lane) -> tuple[Batch, Batch | None]:
        """Return the rows that are on time, with their `TIME`, and the late ones if there are any."""
        columns = {**batch.columns, TIME: WordColumn(_INT64, spread.times)}
        any_late = self.max_delay_us is not None and spread.delay_needed_us(carried_us) > self.max_delay_us
        if not any_late and not spread.untimed:
            return Batch(batch.rows, columns, batch.keep), None
        rows, tile = batch.rows, _tile(batch.rows, lane)
        keep, late = lane.allocate(rows), lane.allocate(rows)
        delay = -1 if self.max_delay_us is None else self.max_delay_us
        tiles, before = -(-rows // tile), _largest_before(spread.tile_spreads, lane)
        lane.launch(judge, tiles, rows, tile, spread.times, before, carried_us, delay, keep, late)
        return Batch(rows, columns, keep), Batch(rows, batch.columns, late) if any_late else None

    def untimed_rows(self, spread: Spread, lane: Lane) -> tuple[NDArray[np.int64], pa.Array]:
        """Return the rows that have no usable time, and the reason for each."""
        times = lane.download_array(spread.times)
        rows = np.flatnonzero((times >= MISSING) & (times <= AHEAD))
        column = ".".join(self.path)
        reasons = [
            f'no event time: column "{column}" is null or missing',
            f'the event time in column "{column}" is out of range for the unit "{self.unit}"',
            f'the event time in column "{column}" is more than max_ahead after the moment of reading',
        ]
        return rows, pa.array(reasons).take(times[rows] - MISSING)

    def sample(self, batch: Batch, spread: Spread, lane: Lane) -> int | None:
        """Return one of the chunk's integer times as it was written, even if all are out of range."""
        if not pa.types.is_integer(self.type):
            return None
        if spread.largest_us > BEFORE_ALL_US:
            return spread.largest_us * UNITS_PER_SECOND[self.unit] // 10**6
        if not spread.untimed or not len(rows := np.flatnonzero(lane.download_array(spread.times) == OUT_OF_RANGE)):
            return None
        return lane.read(batch.words(self.path, lane).values.slice(int(rows[0]) * WORD_BYTES, WORD_BYTES))[0]

    def likelier_unit(self, value: int) -> str | None:
        """Return the other unit in which the value would fall between 2001 and 2100, if there is one."""
        likely = (unit for unit, scale in UNITS_PER_SECOND.items() if 10**9 <= value // scale < 41 * 10**8)
        return next((unit for unit in likely if unit != self.unit), None)


def _tile(rows: int, lane: Lane) -> int:
    return _GPU_TILE if lane.device.is_gpu else rows


def _join(spreads: Buffer, earlier: Buffer | None, lane: Lane) -> tuple[Buffer, Buffer]:
    """Return the largest time ahead of each spread, and a spread for each run of them."""
    tiles = spreads.size // _SPREAD_BYTES
    runs = -(-tiles // _GPU_RUN)
    largest_before, joined = lane.allocate(tiles * WORD_BYTES), lane.allocate(runs * _SPREAD_BYTES)
    lane.launch(join_spreads, runs, tiles, _GPU_RUN, spreads, earlier, largest_before, joined)
    return largest_before, joined


def _largest_before(spreads: Buffer, lane: Lane) -> Buffer | None:
    if spreads.size == _SPREAD_BYTES:
        return None
    within_runs, joined = _join(spreads, None, lane)
    earlier = _largest_before(joined, lane)
    return within_runs if earlier is None else _join(spreads, earlier, lane)[0]
