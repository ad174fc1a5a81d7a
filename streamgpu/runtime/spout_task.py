"""A task of a spout's stage: it decodes a chunk, waits for its turn in the sequence, then runs the stage's bolts."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.core.errors import DataError
from streamgpu.core.time import SECOND_US
from streamgpu.formats.arrow import decode_arrow
from streamgpu.formats.base import Chunk, DecodingSpout
from streamgpu.operators.collector import MAIN
from streamgpu.operators.order import numbered
from streamgpu.planner.graph import LATE, REJECTED, REJECTED_SCHEMA
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Barrier, Watermark
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.layout import Layout, Seat
from streamgpu.runtime.partitions import Reader
from streamgpu.runtime.pipeline import Work
from streamgpu.runtime.sequencer import Ticket
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steps
from streamgpu.runtime.task import Surroundings, Task

_SHOWN_BYTES = 200
_log = logging.getLogger("streamgpu")


class SpoutTask(Task):
    def __init__(self, stage: Stage, seat: Seat, layout: Layout, around: Surroundings, feed: Feed) -> None:
        super().__init__(stage, seat, layout, around)
        self.feed = feed
        self._time = feed.read.time
        spout = feed.read.spout
        self._decoder = spout._make_decoder(stage.decoded) if isinstance(spout, DecodingSpout) else None
        self._turn = 0
        """Its place among the spout's tasks on this worker."""
        self._held_before = feed.held.seconds

    def backlog(self) -> tuple[int, float | None]:
        return self.feed.poller.backlog_bytes if self.feed.epoch else 0, None

    def run(self) -> Steps:
        with closing(self.pipeline):
            self.around.arrive("opened")
            while True:
                while not self.feed.enter(self.layout):
                    yield WHEN_WOKEN
                if self.layout.epoch:
                    self.around.arrive("moved")
                if (yield from self._read()).last:
                    return
                if self.next_wires is None:
                    self.around.arrive("moved")
                    return
                self._enter(self.next_wires)

    def _read(self) -> Generator[float, None, Barrier]:
        """Return the barrier that ends the epoch."""
        self._turn = [seat for seat in self.seating.seats if seat.slot.worker == self.around.worker].index(self.seat)
        queue = self.feed.sequencer.queues[self._turn]
        while True:
            next_step = self._decode_next()
            while queue:
                entry = queue.popleft()
                self.meter.read_at = getattr(entry, "read_at", 0.0)
                if isinstance(entry, Ticket):
                    yield from self._drive(self._process(entry))
                elif isinstance(entry, Reader):
                    self.feed.close(entry)
                elif isinstance(entry, Barrier):
                    yield from self._drive(self.pipeline.signal(entry))
                    self.around.tell(replace(self._share(entry), spout=self.feed.passed(entry)))
                    if entry.last or entry.moves:
                        return entry
                elif not (queue and isinstance(queue[0], Watermark)):
                    yield from self._drive(self.pipeline.signal(entry))
                del entry  # Or an idle task would keep its last chunk alive.
                next_step = AGAIN  # A pause for a full channel may have used up a wake that was meant for the poll.
            yield next_step

    def _decode_next(self) -> float:
        clock, feed = self.around.clocks.monotonic, self.feed
        polled = feed.poll()
        if isinstance(polled, float):
            return polled if self._turn == 0 else WHEN_WOKEN  # One task watches the clock, and a chunk wakes all.
        number, reader, chunk = polled
        started, read_at = clock(), self.around.clocks.wall()
        with feed.blame:
            if isinstance(chunk, Chunk):
                assert self._decoder is not None
                decoded = self._decoder.decode(chunk, self.lane)
            else:
                decoded = decode_arrow(chunk, self.stage.decoded, reader.name)
        now_us = round(self.around.clocks.wall() * SECOND_US)
        spread = self._time.measure(decoded.batch, now_us, self.lane) if self._time and decoded.batch.rows else None
        any_bad = len(decoded.bad_rows) > 0 or (spread is not None and spread.untimed > 0)
        fatal = any_bad and not self.pipeline.is_read(REJECTED)
        ticket = Ticket(number, self._turn, reader, decoded, spread, chunk.nbytes, clock() - started, fatal, read_at)
        feed.sequencer.arrive(number, ticket)
        return AGAIN

    def _process(self, ticket: Ticket) -> Work:
        clock, meter, batch = self.around.clocks.monotonic, self.meter, ticket.decoded.batch
        started = clock() - self.held.seconds
        meter.totals["rows_read"] += ticket.decoded.records
        meter.totals["rows_in"] += ticket.decoded.records
        meter.totals["rows_skipped"] += ticket.decoded.skipped
        meter.totals["bytes_read"] += ticket.nbytes
        self._check_unit(ticket)
        yield from self._reject(ticket)
        if self.stage.order_rank is not None:
            batch = numbered(batch, self.stage.order_rank, *ticket.place, self.lane)
        if self._time is not None and ticket.spread is not None:
            batch, late = self._time.split(batch, ticket.spread, ticket.carried_us, self.lane)
            if late is not None:
                late = (late if self.pipeline.is_read(LATE) else late.select(())).compact(self.lane)
                meter.totals["rows_late"] += late.rows
                meter.delay_needed_us = max(meter.delay_needed_us, ticket.spread.delay_needed_us(ticket.carried_us))
                yield from self.pipeline.push(LATE, late)
        if batch.rows:
            yield from self.pipeline.push(MAIN, batch)
        self.feed.sequencer.release(ticket, self.pipeline.take_held())
        seconds = ticket.seconds + clock() - self.held.seconds - started
        held = self.held.seconds + self.feed.held.seconds  # Each of the spout's tasks sees the same wait.
        self.feed.poller.throttle.observe(ticket.nbytes, (held - self._held_before) / len(self.feed.sequencer.queues))
        self._held_before = held
        self.feed.poller.observe(seconds, ticket.decoded.batch.rows, ticket.nbytes)

    def _reject(self, ticket: Ticket) -> Work:
        decoded, rows, reasons = ticket.decoded, ticket.decoded.bad_rows, ticket.decoded.reasons
        if self._time is not None and ticket.spread is not None and ticket.spread.untimed:
            untimed, why = self._time.untimed_rows(ticket.spread, self.lane)
            rows, reasons = np.concatenate([rows, untimed]), why if not len(rows) else pa.concat_arrays([reasons, why])
            order = np.argsort(rows)
            rows, reasons = rows[order], reasons.take(order)
        if reasons is None or not len(rows):
            return
        if ticket.fatal:
            rows, reasons = rows[:1], reasons[:1]
        with self.feed.blame:
            columns = [decoded.payloads(rows), decoded.origins(rows, ticket.first), reasons]
        rejected = pa.record_batch(columns, schema=REJECTED_SCHEMA)
        if ticket.fatal:
            raise DataError(self._describe(**rejected.to_pylist()[0]))
        self.meter.totals["rows_rejected"] += len(rows)
        self.meter.samples.offer(rejected, ticket.read_at)
        yield from self.pipeline.push(REJECTED, Batch.from_arrow(rejected))

    def _describe(self, payload: bytes | None, origin: str, reason: str) -> str:
        payload = payload or b""
        text = payload[:_SHOWN_BYTES].decode(errors="backslashreplace") + ("..." if len(payload) > _SHOWN_BYTES else "")
        shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
        return (
            f"{self.stage.head} read a bad record at {origin}: {reason}\n  {shown}\n"
            "To set bad records aside and carry on, send the spout's .rejected stream to a sink, as in\n"
            '  stream.rejected.sink("bad", FileSink("bad/", format="json"))'
        )

    def _check_unit(self, ticket: Ticket) -> None:
        time = self._time
        if self.feed.checked_unit or time is None or ticket.spread is None:
            return
        value = time.sample(ticket.decoded.batch, ticket.spread, self.lane)
        self.feed.checked_unit = value is not None
        if value is not None and (unit := time.likelier_unit(value)):
            message = '%s reads "%s" in the unit "%s", but it has values such as %d. Did you mean time_unit="%s"?'
            _log.warning(message, self.stage.head, ".".join(time.path), time.unit, value, unit)
