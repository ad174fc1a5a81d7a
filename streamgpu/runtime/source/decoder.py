"""Turns a polled chunk into rows: `ChunkDecoder` makes the columns, and `TimestampAssigner` adds their event time."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.checkpoints.model import LeapRun
from streamgpu.columns.batch import ARRIVAL, LATENESS, OP, ORIGIN, RETRACT, SERIAL, TIME, Batch
from streamgpu.columns.column import ArrowColumn, Column, WordColumn
from streamgpu.columns.sizes import shares_values
from streamgpu.core.blame import Blame
from streamgpu.core.errors import DataError
from streamgpu.core.masking import MASK, mask
from streamgpu.core.spout import TRUNCATE
from streamgpu.core.terminal import escape_line
from streamgpu.core.time import BEFORE_ALL_US, format_duration, format_time
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.replay.replayer import Replayer
from streamgpu.formats.arrow import decode_arrow, decode_arrow_in_parts
from streamgpu.formats.base import Chunk, Decoded, DecodingSpout
from streamgpu.formats.replay import RecordingRunner
from streamgpu.operators.event_time import DROPPED, MISSING, ROWS_TO_BELIEVE, ChunkTimes, EventTime, is_date_in_digits
from streamgpu.planner.graph import LATE, REJECTED, REJECTED_SCHEMA
from streamgpu.planner.logical import Read
from streamgpu.planner.plan import Stage
from streamgpu.runtime.exchange.channel import Watermark
from streamgpu.runtime.metrics.counters import TaskCounters
from streamgpu.runtime.metrics.losses import BEFORE_CAUSE
from streamgpu.runtime.source.watermarks import RESTORED, moved_by

_INT64 = pa.int64()
_SHOWN_CHARACTERS = 200
_WITHHELD = f"{MASK} (not shown, since a secret in it could not be told from its other values)".encode()
_log = logging.getLogger("streamgpu")


@dataclass(slots=True)
class DecodedChunk:
    """A chunk after decoding. It stays with the task that decoded it, in whose cache or on whose stream it lies."""

    number: int
    """Its place in the `ReorderBuffer`'s sequence. The parts of a chunk that is decoded in parts all have one."""
    task: int
    partition: str
    decoded: Decoded
    times: ChunkTimes | None
    nbytes: int
    decode_seconds: float
    fatal: bool
    """Whether it has a bad record with nowhere to go. The sequence stops here, so the first such record is reported."""
    read_at: float
    now_us: int
    """What a partition that has no time yet measures a leap from."""
    removals: NDArray[np.bool_] | None = None
    """Which rows are removals with no time of their own, if any are. See `ChunkDecoder.excuse_removals`."""

    # The `ReorderBuffer` sets the rest, which depend on the chunks before this one.
    prior_us: int = BEFORE_ALL_US
    """The largest time in the partition's earlier chunks."""
    cause: str = ""
    """What moved the partition's time to `prior_us`."""
    leaps: LeapRun | None = None
    """The partition's run of leaps before the chunk, and once they have been followed, after the chunk."""
    first_leap: int | None = None
    """The row of the first leap, once they have been followed."""
    rows_before: int = 0
    """How many rows the spout had read on this worker."""
    span_before: int = 0
    """The sum of the spans of the partition's earlier chunks."""
    place: tuple[int, int] = (0, 0)
    """The partition's rank, and the offset of the chunk's first row."""
    watermark: Watermark | None = None
    """The spout's new watermark, if the chunk has moved it."""


class ChunkDecoder:
    """One task's decoder of chunks into columns. It also finds the records that must be rejected."""

    def __init__(self, stage: Stage, read: Read, stream: DeviceStream, counters: TaskCounters) -> None:
        self._stage = stage
        self._time = read.time
        self._stream = stream
        self._counters = counters
        self._blame = Blame(str(stage.head))
        self._format = read.spout.make_decoder(stage.decoded) if isinstance(read.spout, DecodingSpout) else None
        changelog = read.spout.changelog
        self._removing_ops = [RETRACT] * bool(changelog.key) + [TRUNCATE] * changelog.truncates if changelog else []
        self._runner = RecordingRunner(stream, counters.totals, functools.partial(_measure_decoded, read.time))
        self._may_share_values = any(shares_values(field.type) for field in stage.decoded or ())
        self._measurer = Replayer(stream, counters.totals)

    def timed(self, decode: Callable[[], Decoded], now_us: int) -> tuple[Decoded, ChunkTimes | None]:
        """Call `decode` or `decode_rest`, and measure the rows' times: in the decoder's own recording if it has one."""
        decoded, made = self._runner.around(decode, now_us)
        batch, time = decoded.batch, self._time
        if time is None or not batch.rows:
            return decoded, None
        column = time.values(batch, self._stream)
        if made is not None and made[0].keep is batch.keep and time.decoded_values(made[0]) is column:
            return decoded, made[1]
        return decoded, self._measurer.run(time.measure, batch.rows, batch.rows, column, batch.keep, now_us)

    def decode(self, chunk: Chunk | pa.RecordBatch, partition: str) -> Decoded:
        with self._blame:
            if not isinstance(chunk, Chunk):
                if not self._may_share_values:
                    return decode_arrow(chunk, self._stage.decoded, partition)
                return decode_arrow_in_parts(chunk, self._stage.decoded, partition, self._stream)
            assert self._format is not None
            return self._format.decode(chunk, self._stream)

    def decode_rest(self, decoded: Decoded) -> Decoded:
        assert decoded.rest is not None
        with self._blame:
            return decoded.rest()

    def excuse_removals(self, batch: Batch, times: ChunkTimes | None) -> NDArray[np.bool_] | None:
        """Return the rows of a changelog that need no time and have none, which then no longer count as untimed.

        A retraction may have only its key, and a truncation has nothing. Rejected, they would leave rows in the table.
        """
        if not self._removing_ops or times is None or not times.untimed or OP not in batch.columns:
            return None
        stream, values = self._stream, self._stream.download_array(times.times)[: batch.rows]
        missing = values == MISSING
        ops = Batch(batch.rows, {OP: batch.columns[OP]}, stream.upload(missing.view(np.uint8))).to_arrow(stream)[OP]
        removals: NDArray[np.bool_] = missing.copy()
        removals[missing] = np.asarray(pc.is_in(ops.cast(pa.string()), pa.array(self._removing_ops)))
        times.times = stream.upload(np.where(removals, DROPPED, values))
        times.untimed -= int(np.count_nonzero(removals))
        return removals

    def is_fatal(self, decoded: Decoded, times: ChunkTimes | None) -> bool:
        """Return whether a record must be rejected, though nothing reads the spout's `.rejected` stream."""
        any_bad = len(decoded.bad_rows) > 0 or (times is not None and times.untimed > 0)
        return any_bad and not self._stage.ports[REJECTED]

    def rejected(self, chunk: DecodedChunk) -> Batch | None:
        """Return the records that could not be decoded or have no usable time. A fatal chunk raises DataError."""
        decoded, rows, reasons = chunk.decoded, chunk.decoded.bad_rows, chunk.decoded.reasons
        if self._time is not None and chunk.times is not None and chunk.times.untimed:
            untimed, why = self._time.untimed_rows(chunk.times, self._stream)
            rows, reasons = np.concatenate([rows, untimed]), why if not len(rows) else pa.concat_arrays([reasons, why])
            order = np.argsort(rows)
            rows, reasons = rows[order], reasons.take(order)
        if reasons is None or not len(rows):
            return None
        if chunk.fatal:
            rows, reasons = rows[:1], reasons[:1]
        with self._blame:
            columns = [decoded.payloads(rows), decoded.origins(rows, chunk.span_before), reasons]
        # The stream is data, and stays whole. People see a payload only masked, and not at all if it cannot be masked.
        shown = rejected = pa.record_batch(columns, schema=REJECTED_SCHEMA)
        if not decoded.maskable:
            shown = rejected.set_column(0, REJECTED_SCHEMA.field(0), pa.repeat(_WITHHELD, len(rows)))
        if chunk.fatal:
            raise self._bad_record(**shown.to_pylist()[0])
        self._counters.totals["rows_rejected"] += len(rows)
        self._counters.samples.offer(shown, chunk.read_at)
        return Batch.from_arrow(rejected)

    def _bad_record(self, payload: bytes | None, origin: str, reason: str) -> DataError:
        # The text is masked before it is cut, since the cut could take away the sign by which a secret is known.
        text = mask(escape_line((payload or b"")[: 8 * _SHOWN_CHARACTERS].decode(errors="backslashreplace")))
        cut = len(text) > _SHOWN_CHARACTERS or len(payload or b"") > 8 * _SHOWN_CHARACTERS
        return DataError(
            f"{self._stage.head} read a bad record at {escape_line(origin)}: {mask(escape_line(reason))}\n"
            f"  {text[:_SHOWN_CHARACTERS]}{'...' if cut else ''}\n"
            "To set bad records aside and carry on, send the spout's .rejected stream to a sink, as in\n"
            '  stream.rejected.sink("bad", FileSink("bad/", format="json"))'
        )


class TimestampAssigner:
    """The step that adds the event-time column to a spout's rows, and marks or sets aside the late rows.

    It also tells the user of times that look wrong. A spout's tasks on one worker share it, so it warns only once.
    """

    def __init__(self, stage: Stage, read: Read) -> None:
        assert read.time is not None
        self._stage = stage
        self._time = read.time
        self._stops_at_mass_loss = read.stops_at_mass_loss
        self._blame = Blame(str(stage.head))
        self._checked_unit = self._warned_of_leap = False
        self._rows_in_other_unit = 0

    def assign(
        self, batch: Batch, chunk: DecodedChunk, first_serial: int, stream: DeviceStream, counters: TaskCounters
    ) -> tuple[Batch, Batch | None]:
        """Return the rows that have a time, and apart from them the late rows if the spout's `.late` stream is read."""
        timed, late = self._assign(batch, chunk, first_serial, stream, counters)
        return timed if chunk.removals is None else _with_removals(timed, chunk, stream), late

    def _assign(
        self, batch: Batch, chunk: DecodedChunk, first_serial: int, stream: DeviceStream, counters: TaskCounters
    ) -> tuple[Batch, Batch | None]:
        time, times = self._time, chunk.times
        assert times is not None
        if chunk.first_leap is not None and not self._warned_of_leap:
            self._warn_of_leap(chunk)
        columns = batch.columns | {TIME: WordColumn(_INT64, times.times)}
        any_late = time.any_late(times, chunk.prior_us)
        if not any_late and not times.untimed:
            return Batch(batch.rows, columns, batch.keep), None
        masks = time.judge(batch.rows, times, chunk.prior_us, stream)
        if any_late:
            late = stream.download_array(masks.late, np.bool_)[: batch.rows]
            counters.totals["rows_late"] += int(np.count_nonzero(late))
            counters.delay_needed_us = max(counters.delay_needed_us, times.delay_needed_us(chunk.prior_us))
            if self._stage.ports[LATE]:
                late_rows = Batch(batch.rows, batch.columns, masks.late).compact(stream)
                return Batch(batch.rows, columns, masks.on_time), late_rows
            if self._stage.marks_late_rows:
                columns |= self._lateness(chunk, masks.arrivals, late, first_serial, stream)
        return Batch(batch.rows, columns, masks.timed), None

    def check_unit(self, chunk: DecodedChunk, stream: DeviceStream) -> None:
        """One row in another unit is a wrong clock. If the first rows all are, it is the spout's unit that is wrong."""
        time, times = self._time, chunk.times
        if self._checked_unit or times is None or (value := time.sample(chunk.decoded.batch, times, stream)) is None:
            return
        unit, is_first = time.likelier_unit(value), not self._rows_in_other_unit
        least, way = time.as_written(times.smallest_us), f'Did you mean time_unit="{unit}"?'
        all_agree = unit is not None and time.likelier_unit(least) == unit
        if are_dates := time.unit_is_assumed and is_date_in_digits(value) and is_date_in_digits(least):
            format = "%Y%m%d" + "%H%M%S" * (len(str(value)) > len("20240305"))
            all_agree, way = True, f'If they are dates, give event_time their .cast(str).str.to_datetime("{format}").'
        message = (
            f'{self._stage.head} reads "{time.source}" in the unit "{time.unit}", but it has values such as '
            f"{value}. {way}"
        )
        has_read_others = is_first and chunk.prior_us > BEFORE_ALL_US
        self._checked_unit = has_read_others or not (all_agree and time.unit_is_assumed and self._stage.time_is_read)
        self._rows_in_other_unit += chunk.decoded.records
        if not self._checked_unit and self._rows_in_other_unit > 1:
            raise DataError(f'{message} If that unit is right, say so with time_unit="{time.unit}".')
        if (unit is not None or are_dates) and is_first:
            _log.warning("%s", message)

    def _lateness(
        self, chunk: DecodedChunk, arrivals: Buffer, late: NDArray[np.bool_], first_serial: int, stream: DeviceStream
    ) -> dict[str, Column]:
        """Return the `LATENESS` columns of a chunk, by which later steps judge its late rows and account for them."""
        assert self._time.max_delay_us is not None
        rows = np.flatnonzero(late)
        with self._blame:
            origins = chunk.decoded.origins(rows, chunk.span_before).cast(pa.string())
        inherited = stream.download_array(arrivals)[rows] + self._time.max_delay_us == chunk.prior_us
        if chunk.cause == RESTORED and inherited.any():
            self._check_restored_time(chunk, origins[0].as_py())
        causes = pc.if_else(inherited, chunk.cause, moved_by(chunk.partition))
        traced = pc.binary_join_element_wise(origins, causes, BEFORE_CAUSE).cast(LATENESS[ORIGIN])
        return {
            ARRIVAL: WordColumn(_INT64, arrivals),
            SERIAL: ArrowColumn(pa.array((first_serial + chunk.rows_before + np.arange(len(late))) * late)),
            ORIGIN: ArrowColumn(traced.take(pa.array(np.cumsum(late) - 1, mask=~late))),
        }

    def _check_restored_time(self, chunk: DecodedChunk, origin: str) -> None:
        """A restored watermark that has leapt would drop every row from now on, so the first such row stops the run."""
        has_leapt = chunk.prior_us - chunk.now_us > self._time.max_leap_us
        if has_leapt and self._stage.time_is_read and self._stops_at_mass_loss:
            raise DataError(
                f"{self._stage.head} would drop its new rows, from {origin} on, because they are late: in the "
                f"checkpoint, a row stamped {format_time(chunk.prior_us)} has moved the watermark into the future.\n"
                'To go on with the job\'s state, give the spout max_ahead="1h". That rejects rows from the future, and '
                "takes back a watermark that such a row has moved."
            )

    def _warn_of_leap(self, chunk: DecodedChunk) -> None:
        self._warned_of_leap = True
        with self._blame:
            origin = chunk.decoded.origins(np.array([chunk.first_leap]), chunk.span_before)[0].as_py()
        message = (
            '%s read a row at %s that is more than max_leap="%s" ahead. It stays in the stream, and moves the '
            "watermark only if %d rows in a row agree."
        )
        _log.warning(message, self._stage.head, origin, format_duration(self._time.max_leap_us), ROWS_TO_BELIEVE)


def _measure_decoded(time: EventTime | None, batch: Batch, now_us: int, stream: DeviceStream) -> ChunkTimes | None:
    if time is None or (column := time.decoded_values(batch)) is None or not batch.rows:
        return None
    return time.measure(stream, batch.rows, column, batch.keep, now_us)


def _with_removals(batch: Batch, chunk: DecodedChunk, stream: DeviceStream) -> Batch:
    """Keep the removals that have no time, and give each the latest time that its partition has had before it."""
    assert chunk.times is not None and chunk.removals is not None
    times = stream.download_array(chunk.times.times)[: batch.rows]
    so_far = np.maximum(np.maximum.accumulate(times), max(chunk.prior_us, BEFORE_ALL_US + 1))
    column = WordColumn(_INT64, stream.upload(np.where(chunk.removals, so_far, times)))
    if (keep := batch.keep) is not None:
        keep = stream.upload(stream.download_array(keep, np.uint8)[: batch.rows] | chunk.removals)
    return Batch(batch.rows, batch.columns | {TIME: column}, keep)
