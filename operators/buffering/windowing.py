"""Assigns rows to windows, for operators that buffer the rows themselves.

A row is kept once, however many windows it is in. A window is known by its last microsecond, so it has closed when
that is before the watermark. Where windows overlap, a row has a range of them, from `FIRST` to `LAST`.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.columns.column import Column, WordColumn
from streamgpu.columns.sizes import row_sizes
from streamgpu.core.time import BEFORE_ALL_US, MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Bytes, Longs, thread_count, thread_index
from streamgpu.operators.windows import CalendarWindows, Window
from streamgpu.state.layout import BOUND
from streamgpu.state.rows.spans import Spans
from streamgpu.state.words import Words, allocated, joined, picked, words_of

START, END, LAST = ONE_WINDOW = "window start", "window end", "window last"
"""A window's bounds in milliseconds, and the last microsecond that is inside."""
FIRST = "first window last"
BOUNDS = {"window_start": START, "window_end": END}


@kernel
def bound_rows(
    rows: int, times: Longs, size: int, every: int, offset: int, starts: Longs, ends: Longs, lasts: Longs, keep: Bytes
) -> None:
    """Give each row the last window that has started, and keep the row if it is inside."""
    for row in range(thread_index(), rows, thread_count()):
        start = (times[row] - offset) // every * every + offset
        starts[row], ends[row], lasts[row] = start // MILLISECOND_US, (start + size) // MILLISECOND_US, start + size - 1
        keep[row] = times[row] < start + size


@kernel
def range_rows(
    rows: int, times: Longs, arrivals: Longs, size: int, every: int, offset: int, firsts: Longs, lasts: Longs
) -> None:
    """Give each row the first window that was open at its arrival, and the last that has started at its time."""
    for row in range(thread_index(), rows, thread_count()):
        firsts[row] = ((arrivals[row] - offset - size) // every + 1) * every + offset + size - 1
        lasts[row] = (times[row] - offset) // every * every + offset + size - 1


@kernel
def share_windows(count: int, firsts: Longs, lasts: Longs, their_firsts: Longs, their_lasts: Longs, every: int) -> None:
    """Turn `firsts` into the first window that each pair of rows shares, and `lasts` into how many they share."""
    for at in range(thread_index(), count, thread_count()):
        firsts[at] = max(firsts[at], their_firsts[at])
        lasts[at] = max((min(lasts[at], their_lasts[at]) - firsts[at]) // every + 1, 0)


@kernel
def step_windows(count: int, steps: Longs, size: int, every: int, starts: Longs, ends: Longs, lasts: Longs) -> None:
    """Move each of `lasts` on by so many windows, and give that window's bounds."""
    for at in range(thread_index(), count, thread_count()):
        end = lasts[at] + 1 + steps[at] * every
        starts[at], ends[at], lasts[at] = (end - size) // MILLISECOND_US, end // MILLISECOND_US, end - 1


def overlaps(window: Window | None) -> bool:
    return window is not None and window._size_us > window._every_us


def most_per_row(window: Window) -> int:
    """Return how many windows a row can be in."""
    return -(-window._size_us // window._every_us)


def columns(window: Window | None) -> Sequence[str]:
    """Return the columns that say which windows a row is in."""
    return () if window is None else (FIRST, LAST) if overlaps(window) else ONE_WINDOW


def kernels(window: Window | None) -> list[Kernel]:
    return [] if window is None else [range_rows, step_windows] if overlaps(window) else [bound_rows]


def in_windows(batch: Batch, window: Window, stream: DeviceStream) -> Batch:
    """Add `columns` to a batch with no `keep`, and drop the rows that lie between windows.

    Late rows must have been through `late.admit`.
    """
    rows, shape = batch.rows, (window._size_us, window._every_us, window._offset_us)
    if rows and window._timezone is not None:
        return _in_calendar(batch, CalendarWindows(window), stream)
    times, added = words_of(batch, TIME, stream), {name: allocated(rows, stream).column for name in columns(window)}
    outputs = [column.values for column in added.values()]
    if overlaps(window):
        arrivals = words_of(batch, ARRIVAL, stream) if ARRIVAL in batch.columns else times
        stream.launch(range_rows, rows, rows, times.buffer, arrivals.buffer, *shape, *outputs)
        return batch.with_columns(added)
    keep = stream.allocate(rows)
    stream.launch(bound_rows, rows, rows, times.buffer, *shape, *outputs, keep)
    return Batch(rows, batch.columns | added, keep if window._size_us < window._every_us else None).compact(stream)


def once_per_window(batch: Batch, window: Window | None, stream: DeviceStream) -> Iterator[Batch]:
    """Like `in_windows`, but yield a copy of a row for each of its windows, with the columns of `ONE_WINDOW`.

    No batch is empty. With no window the rows stay as they are.
    """
    if window and batch.rows:
        batch = in_windows(batch, window, stream)
    if not (window and overlaps(window) and batch.rows):
        yield from [batch] if batch.rows else ()
        return
    firsts, counts = (joined([words_of(batch, name, stream)], stream) for name in (FIRST, LAST))
    ranges = firsts.buffer, counts.buffer
    stream.launch(share_windows, batch.rows, batch.rows, *ranges, *ranges, window._every_us)
    batch = batch.select(name for name in batch.columns if name not in (FIRST, LAST))
    most = max(stream.batch_bytes // int(np.max(row_sizes(batch, stream))), 1)
    for rows, windows in each_window(firsts, counts, window, most, stream):
        yield batch.take(rows.buffer, rows.count, stream).with_columns(windows.columns)


def each_window(
    firsts: Words, counts: Words, window: Window, most: int, stream: DeviceStream
) -> Iterator[tuple[Words, Batch]]:
    """Expand ranges of windows, each given by its first and a count, `most` windows at a time.

    Yield the place of each window's range, and the window's `START`, `END` and `LAST`.
    """
    for places, steps in Spans(None, counts, stream).pairs(most):
        count, shape = places.count, (window._size_us, window._every_us)
        bounds = {START: allocated(count, stream), END: allocated(count, stream), LAST: picked(firsts, places, stream)}
        stream.launch(step_windows, count, count, steps.buffer, *shape, *(each.buffer for each in bounds.values()))
        yield places, Batch(count, {name: each.column for name, each in bounds.items()})


def _in_calendar(batch: Batch, days: CalendarWindows, stream: DeviceStream) -> Batch:
    numbers = days.windows_at(stream.download_array(words_of(batch, TIME, stream).buffer)[: batch.rows])
    starts_us, ends_us = days.starts_us(numbers), days.starts_us(numbers + 1)
    bounds = zip(ONE_WINDOW, (starts_us // MILLISECOND_US, ends_us // MILLISECOND_US, ends_us - 1), strict=True)
    return batch.with_columns({name: WordColumn(pa.int64(), stream.upload(values)) for name, values in bounds})


def host_work(window: Window | None) -> list[str]:
    return ["finding each row's calendar day"] if window and window._timezone else []


def first_open_us(window: Window, watermark_us: int) -> int:
    """Return where the first window starts that the watermark has not closed."""
    if window._timezone is not None and watermark_us > BEFORE_ALL_US:
        days = CalendarWindows(window)
        return int(days.starts_us(days.windows_at(np.array([watermark_us])))[0])
    closed = (watermark_us - window._offset_us - window._size_us) // window._every_us
    return (closed + 1) * window._every_us + window._offset_us


def first_open(window: Window, watermark_us: int) -> int:
    """Return the last microsecond of the first of these overlapping windows that the watermark has not closed."""
    return first_open_us(window, watermark_us) + window._size_us - 1


def bounds_of(batch: Batch, stream: DeviceStream) -> dict[str, Column]:
    return {name: WordColumn(BOUND, words_of(batch, kept, stream).buffer) for name, kept in BOUNDS.items()}
