"""How operators that need event time judge late rows.

A late row carries its `ARRIVAL`: the watermark of its own partition when the row was read. No operator's watermark can
be later than that when the row gets there. So an operator judges the row by its arrival, never by the operator's
current watermark, and the verdict depends on the data alone.

A batch with no late row has no `ARRIVAL` column, and costs nothing here.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, LATENESS, ORDER, SERIAL, TIME, Batch
from streamgpu.columns.column import ArrowColumn, Column, WordColumn, is_set
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, thread_count, thread_index
from streamgpu.operators.windows import CalendarWindows, Window
from streamgpu.state.panes import Panes, pane_end, pane_of
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.words import Words, allocated, between, scaled, words_of, zeros

FOR_LATE = " late:"
"""Starts the name of an input's column that a step receives only because its `.late` stream is read."""
ON_TIME = Window(1, 1)
"""A window that every late row has missed, so `admit` with it takes only the rows that are on time."""
REMEMBERS_FROM = "remembers_from_us"
"""A checkpoint fact of operators that keep state longer for late rows: the time from which they have kept it."""


@dataclass(slots=True)
class LateBatch(Batch):
    """A batch of late rows that an operator cannot take. The runtime sends it to the bolt's `.late` stream."""

    input: int = 0


@kernel
def split_flags(rows: int, kept: Bytes, flags: Bytes, unflagged: Bytes, flagged: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        unflagged[row] = is_set(kept, row) & (flags[row] == 0)
        flagged[row] = is_set(kept, row) & (flags[row] != 0)


@kernel
def flag_closed_windows(rows: int, times: Longs, arrivals: Longs, size: int, every: int, flags: Bytes) -> None:
    """Flag the rows whose last window had ended by their arrival. A row between two windows has none to miss."""
    for row in range(thread_index(), rows, thread_count()):
        end = times[row] // every * every + size
        flags[row] = (times[row] < end) & (end <= arrivals[row])


@kernel
def flag_closed_panes(rows: int, times: Longs, arrivals: Longs, every: int, inverse: int, cut: int, out: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        out[row] = pane_end(pane_of(times[row], every, inverse, cut), every, cut) <= arrivals[row]


@kernel
def list_open_windows(
    count: int,
    first: int,
    copies: int,
    times: Longs,
    arrivals: Longs,
    size: int,
    every: int,
    rows: Longs,
    starts: Longs,
    keep: Bytes,
) -> None:
    """List `count` of the pairs of a row and one of the `copies` windows that may hold it."""
    for at in range(thread_index(), count, thread_count()):
        row = (first + at) // copies
        rows[at], starts[at] = row, (times[row] // every - (first + at) % copies) * every
        keep[at] = starts[at] + size > arrivals[row]


@kernel
def flag_overtaken(
    keys: int,
    starts: Longs,
    order: Longs,
    times: Longs,
    sources: Longs,
    offsets: Longs,
    arrivals: Longs,
    has_prior: Bytes,
    prior_times: Longs,
    prior_sources: Longs,
    prior_offsets: Longs,
    memory: int,
    ties_lose: int,
    flags: Bytes,
) -> None:
    for key in range(thread_index(), keys, thread_count()):
        row = order[starts[key]]
        known, time, source, offset = is_set(has_prior, row), prior_times[row], prior_sources[row], prior_offsets[row]
        for at in range(starts[key], starts[key + 1]):
            row = order[at]
            if times[row] == arrivals[row]:
                flags[row] = 0
            elif not known or arrivals[row] - time >= memory:
                flags[row] = memory != INT_MAX
            elif times[row] != time or ties_lose:
                flags[row] = times[row] <= time
            else:
                flags[row] = sources[row] < source if sources[row] != source else offsets[row] < offset
            if flags[row] == 0:
                known, time, source, offset = True, times[row], sources[row], offsets[row]


def split(batch: Batch, flags: Buffer, stream: DeviceStream) -> tuple[Batch, Batch]:
    """Return the kept rows whose flag is 0, and then the others."""
    unflagged, flagged = stream.allocate(batch.rows), stream.allocate(batch.rows)
    stream.launch(split_flags, batch.rows, batch.rows, batch.keep, flags, unflagged, flagged)
    return Batch(batch.rows, batch.columns, unflagged), Batch(batch.rows, batch.columns, flagged)


def leave_out(batch: Batch, flags: Buffer, stream: DeviceStream, input: int = 0) -> tuple[Batch, list[LateBatch]]:
    """Return the rows that an operator takes, and the `LateBatch` that it must yield for the flagged rows."""
    taken, missed = split(batch, flags, stream)
    return taken, [LateBatch(missed.rows, missed.columns, missed.keep, input)]


def admit(batch: Batch, window: Window, stream: DeviceStream, input: int = 0) -> tuple[Batch, list[LateBatch]]:
    """Leave out the late rows that have missed all their windows."""
    if ARRIVAL not in batch.columns:
        return batch, []
    if window._timezone is None:
        flags, shape = stream.allocate(batch.rows), (window._size_us, window._every_us)
        stream.launch(
            flag_closed_windows, batch.rows, batch.rows, *_times(batch, stream, window._offset_us), *shape, flags
        )
        return leave_out(batch, flags, stream, input)
    if not (batch := batch.compact(stream)).rows:
        return batch, []
    days = CalendarWindows(window)
    times, arrivals = (stream.download_array(each)[: batch.rows] for each in _times(batch, stream))
    return leave_out(batch, stream.upload(days.starts_us(days.windows_at(times) + 1) <= arrivals), stream, input)


def split_by_pane(batch: Batch, panes: Panes, offset_us: int, stream: DeviceStream) -> tuple[Batch, Batch | None]:
    """Return the rows whose pane was open at their arrival, and any others, with no `keep`."""
    if ARRIVAL not in batch.columns:
        return batch, None
    flags = stream.allocate(batch.rows)
    stream.launch(flag_closed_panes, batch.rows, batch.rows, *_times(batch, stream, offset_us), *panes.arguments, flags)
    in_time, behind = split(batch, flags, stream)
    behind = behind.compact(stream)
    return in_time, behind if behind.rows else None


def in_open_windows(batch: Batch, panes: Panes, offset_us: int, stream: DeviceStream) -> Iterator[tuple[Batch, Column]]:
    """Yield each row once for each of its windows that was open at its arrival, with those windows' starts.

    The panes, and so those starts, are in a time that is `offset_us` behind the rows'.
    """
    times, arrivals = _times(batch, stream, offset_us)
    source = times, arrivals, panes.size_us, panes.every_us
    batch = batch.select(name for name in batch.columns if name not in LATENESS and not name.startswith(FOR_LATE))
    copies, most = -(-panes.size_us // panes.every_us), max(stream.batch_bytes * batch.rows // batch.nbytes, 1)
    for first in range(0, batch.rows * copies, most):
        count = min(most, batch.rows * copies - first)
        rows, starts, keep = allocated(count, stream), allocated(count, stream), stream.allocate(count)
        stream.launch(list_open_windows, count, count, first, copies, *source, rows.buffer, starts.buffer, keep)
        pairs = Batch(count, {"row": rows.column, "start": starts.column}, keep).compact(stream)
        if pairs.rows:
            yield batch.take(words_of(pairs, "row", stream).buffer, pairs.rows, stream), pairs.columns["start"]


def overtaken(
    batch: Batch, ids: Words, prior: Batch, memory_us: int | None, stream: DeviceStream, *, ties_lose: bool = False
) -> Buffer:
    """Flag the late rows that would come before an earlier arrival of their key, in event order.

    The batch is in order of arrival, and `ids` tell its keys apart. `prior` has the `TIME` and `ORDER` of each key's
    latest row before the batch, or nulls. A key that has been silent for `memory_us` may have had such a row.
    If `ties_lose`, so is a late row flagged that has the same time as an earlier arrival.
    """
    keys, flags = segments_of(ids, stream), stream.allocate(batch.rows)
    ours = [words_of(batch, name, stream).buffer for name in (TIME, *ORDER, ARRIVAL)]
    theirs = [prior.words((TIME,), stream).valid, *(words_of(prior, name, stream).buffer for name in (TIME, *ORDER))]
    by_key = keys.count, keys.starts.buffer, keys.order.buffer
    stream.launch(flag_overtaken, keys.count, *by_key, *ours, *theirs, memory_us or INT_MAX, int(ties_lose), flags)
    return flags


def remembers_from(facts: Iterable[Mapping[str, Any]]) -> int:
    """Return `REMEMBERS_FROM`. State without that fact knows nothing from before its watermark."""
    return int(max(min(each.get(REMEMBERS_FROM, INT_MAX), each["watermark_us"]) for each in facts))


def lateness_of(batch: Batch) -> dict[str, Column]:
    """Return the columns that go on with a row that stays late."""
    return {name: batch.columns[name] for name in LATENESS if name in batch.columns}


def late_schema(schema: pa.Schema, for_late: pa.Schema) -> pa.Schema:
    """Return the columns of a late row that waits in a step whose other rows have `schema`."""
    return pa.schema([*schema, *LATENESS.items(), *for_late])


def with_columns_of(schema: pa.Schema, batch: Batch, stream: DeviceStream) -> Batch:
    """Return the columns of `schema`, with stand-ins for those that only late rows have."""
    columns = {}
    for field in schema:
        if field.name in batch.columns:
            columns[field.name] = batch.columns[field.name]
        elif field.name == ARRIVAL:
            columns[ARRIVAL] = batch.columns[TIME]
        elif field.name == SERIAL:
            columns[SERIAL] = WordColumn(field.type, zeros(batch.rows, stream).buffer)
        else:
            columns[field.name] = ArrowColumn(pa.nulls(batch.rows, field.type))
    return Batch(batch.rows, columns, batch.keep)


class LateRowBuffer(WaitingRows):
    """A buffer of late rows, which wait until the watermark passes their arrival.

    By then the operator has seen every row that arrived before them, so it can judge them against its state.
    """

    def __init__(
        self, schema: pa.Schema, stream: DeviceStream, ties: Sequence[str] = (), descending: Collection[str] = ()
    ) -> None:
        """`schema` is from `late_schema`. The columns `ties` order rows of equal arrival, ahead of event order."""
        order = [ARRIVAL, *ties, *(name for name in ORDER if name in schema.names)]
        super().__init__(schema, order, stream, descending)

    def take_from(self, batch: Batch) -> Batch:
        """Keep the batch's late rows, and return the others."""
        if ARRIVAL not in batch.columns:
            return batch
        stream = self._stream
        on_time, late = split(batch, between(words_of(batch, SERIAL, stream), 1, INT_MAX, stream), stream)
        self.add(late)
        return Batch(batch.rows, {n: c for n, c in batch.columns.items() if n not in LATENESS}, on_time.keep)

    def add(self, batch: Batch) -> None:
        super().add(with_columns_of(self.store.schema, batch, self._stream))

    def release_with(self, on_time: WaitingRows, before: int, least_rows: Callable[[], int] = int) -> Iterator[Batch]:
        """Release these rows and `on_time` together, in order of arrival."""
        if self.count == 0:
            return on_time.release(before, least_rows)
        for batch in on_time.release(before):
            self.add(batch)
        return self.release(before, least_rows)


def _times(batch: Batch, stream: DeviceStream, offset_us: int = 0) -> tuple[Buffer, Buffer]:
    """Return the rows' times and arrivals, less a window's offset."""
    times, arrivals = (words_of(batch, name, stream) for name in (TIME, ARRIVAL))
    if offset_us:
        times, arrivals = (scaled(each, stream, plus=-offset_us) for each in (times, arrivals))
    return times.buffer, arrivals.buffer
