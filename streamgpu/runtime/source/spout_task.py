"""The task of a spout's stage."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace

from streamgpu.core.time import BEFORE_ALL_US, SECOND_US
from streamgpu.formats.base import Decoded
from streamgpu.operators.order import numbered
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.graph import LATE, REJECTED
from streamgpu.planner.plan import Stage
from streamgpu.runtime.assignment import Assignment, Subtask
from streamgpu.runtime.exchange.channel import Barrier
from streamgpu.runtime.exchange.partitioner import PendingOutput
from streamgpu.runtime.messages import TaskMigrated, TaskOpened
from streamgpu.runtime.metrics import losses
from streamgpu.runtime.source.decoder import ChunkDecoder, DecodedChunk
from streamgpu.runtime.source.reader import SourceReader
from streamgpu.runtime.source.reorder_buffer import LeapCheck
from streamgpu.runtime.source.watermarks import PartitionEvent
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steps
from streamgpu.runtime.tasks.operator_chain import Work
from streamgpu.runtime.tasks.task import Task, TaskContext

_BATCHES_IN_FLIGHT = 8
"""Two chunks with their columns and their output, and the scratch memory to decode another."""
_HELD_GROWTH = 2
"""Output of up to so many times a chunk's size may wait for its turn while the task goes on to another chunk."""
_MOST_DEFERRED_CHUNKS = 16


class SpoutTask(Task):
    """A task that polls a chunk, decodes it, waits for the chunk's turn in the sequence, and runs the stage's bolts.

    Any task may take any partition's next chunk, so one partition can keep every core busy.
    """

    def __init__(
        self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext, source: SourceReader
    ) -> None:
        super().__init__(stage, subtask, assignment, context)
        self.source = source
        self._time = source.read.time
        self.batches_in_flight += _BATCHES_IN_FLIGHT
        self._decoder = ChunkDecoder(stage, source.read, self.stream, self.counters)
        self._local_index = 0
        """Its place among the spout's tasks on this worker."""
        self._watermark_us = BEFORE_ALL_US
        """The last that its operators were given."""
        self._deferred_chunks, self._deferred_until = 0, 0.0
        self._backpressure_seen = source.backpressure.seconds
        self._chunk: DecodedChunk | None = None
        """The chunk that it is processing."""

    def retire(self) -> None:
        super().retire()
        del self._decoder  # Its recordings hold memory.

    def backlog(self) -> tuple[int, float | None]:
        return self.source.backlog_bytes, None

    def run(self) -> Steps:
        with closing(self.chain):
            self.context.tell(TaskOpened(self.subtask.id))
            while True:
                while not self.source.enter(self.assignment):
                    yield WHEN_WOKEN
                if self.assignment.epoch:
                    self.context.tell(TaskMigrated(self.subtask.id))
                if (yield from self._read_epoch()).last:
                    return
                if self.next_channels is None:
                    self.context.tell(TaskMigrated(self.subtask.id))
                    return
                self._enter(self.next_channels)

    def _read_epoch(self) -> Generator[float, None, Barrier]:
        """Return the barrier that ends the epoch."""
        worker, assigned = self.context.worker, self.stage_assignment
        self._local_index = [each for each in assigned.subtasks if each.slot.worker == worker].index(self.subtask)
        first_serial = losses.first_serial(self.stage.spout_rank, assigned.workers.index(worker))
        queue = self.source.reorder_buffer.queues[self._local_index]
        buffer, self._watermark_us = self.source.reorder_buffer, BEFORE_ALL_US
        self._hold_watermark()
        while True:
            yield from self._serve_reads()
            defers = buffer.is_held_by(self._local_index) and self._defers_watermark()
            while not defers and buffer.is_held_by(self._local_index):
                watermark = buffer.watermark
                self.counters.read_at, self._watermark_us = watermark.read_at, watermark.time_us
                yield from self._drive(self.chain.signal(watermark))
                self._hold_watermark()
            next_step = self._decode_next()
            self._deferred_chunks = self._deferred_chunks + (next_step == AGAIN) if defers else 0
            if defers and next_step != AGAIN and buffer.has_room:  # No chunk is on its way, so the watermark is due.
                self._deferred_chunks, next_step = _MOST_DEFERRED_CHUNKS, AGAIN
            entry_was_chunk = False
            while queue:
                entry = queue.popleft()
                self.counters.read_at = getattr(entry, "read_at", 0.0)
                entry_was_chunk = isinstance(entry, DecodedChunk)
                if isinstance(entry, DecodedChunk):
                    yield from self._drive(self._process(entry, first_serial))
                    if entry.decoded.rest is not None:
                        yield from self._continue(entry)
                elif isinstance(entry, LeapCheck):
                    self._follow_leaps(entry.chunk)
                elif isinstance(entry, PartitionEvent):
                    self.source.close_partition(entry.name)
                else:
                    yield from self._drive(self.chain.signal(entry))
                    self.context.tell(replace(self._acknowledge(entry), spout=self.source.pass_barrier(entry)))
                    if entry.last or entry.moves:
                        return entry
                del entry  # Or an idle task would keep its last chunk alive.
                next_step = AGAIN  # A pause for a full channel may have used up a wake that was meant for the poll.
            if entry_was_chunk and not (buffer.is_held_by(self._local_index) or self._has_reads_to_serve()):
                next_step = self.source.next_poll_at(self._local_index)
            yield next_step

    def _defers_watermark(self) -> bool:
        """Return whether to read another chunk before acting on a watermark.

        On a GPU, to close a pane costs the host as much as several chunks do, and to close many costs no more. So
        under a backlog the task closes them together, at least once in each quarter of the latency target.
        """
        if not self.stream.device.is_gpu:
            return False
        now = self.context.clocks.monotonic()
        if not self._deferred_chunks:
            self._deferred_until = now + self.source.sizer.budget_seconds
        has_time = self._deferred_chunks < _MOST_DEFERRED_CHUNKS and now < self._deferred_until
        return has_time and self.source.backlog_bytes > 0

    def _hold_watermark(self) -> None:
        """Keep the watermark short of the time at which the operators have something to emit."""
        self.source.reorder_buffer.hold(self._local_index, max(self._watermark_us, self.chain.due_us - 1))

    def _decode_next(self) -> float:
        """Decode a chunk and hand it to the reorder buffer, if there is a chunk. Return when to try again."""
        polled = self.source.poll(self._local_index)
        if isinstance(polled, float):
            return polled
        number, partition, raw, nbytes = polled
        self._decode(number, partition, nbytes, lambda: self._decoder.decode(raw, partition))
        return AGAIN

    def _continue(self, part: DecodedChunk) -> Iterator[float]:
        """Send the output of one part of a chunk, and decode the next part."""
        output = self.chain.take_pending()
        while self.backpressure.run_if(not self.source.reorder_buffer.send_early(part, output, part.watermark)):
            yield WHEN_WOKEN
        del output
        yield AGAIN
        self._decode(part.number, part.partition, 0, lambda: self._decoder.decode_rest(part.decoded))

    def _decode(self, number: int, partition: str, nbytes: int, decode: Callable[[], Decoded]) -> None:
        clock, wall = self._work_seconds, self.context.clocks.wall
        started, read_at = clock(), wall()
        now_us = round(read_at * SECOND_US)
        decoded, times = self._decoder.timed(decode, now_us)
        removals, fatal = None, False
        if len(decoded.bad_rows) or (times is not None and times.untimed):
            removals = self._decoder.excuse_removals(decoded.batch, times)
            fatal = self._decoder.is_fatal(decoded, times)
        # A test's fake clock may stand in 1970, where every real time would be a leap.
        now_us = max(now_us, round(time.time() * SECOND_US))
        chunk = DecodedChunk(
            number, self._local_index, partition, decoded, times, nbytes, clock() - started, fatal, read_at, now_us
        )
        chunk.removals = removals
        self.source.reorder_buffer.put(number, chunk)

    def _must_pause(self) -> bool:
        """Also pause for the chunk's turn, if the bolts have made much more of the chunk than it was."""
        unsent, chunk = self.chain.pending, self._chunk
        if chunk is not None and len(unsent) > 1 and _comes_in_pieces(unsent):
            most_bytes = max(self.stream.batch_bytes, _HELD_GROWTH * chunk.decoded.batch.nbytes)
            if sum(data.nbytes for _, data, _ in unsent) > most_bytes:
                if not self.source.reorder_buffer.send_early(chunk, unsent):
                    return True
                unsent.clear()
        return super()._must_pause()

    def _follow_leaps(self, chunk: DecodedChunk) -> None:
        assert self._time is not None and chunk.times is not None
        chunk.leaps, chunk.first_leap = self._time.follow(
            chunk.times, chunk.prior_us, chunk.leaps, chunk.now_us, self.stream
        )
        self.source.reorder_buffer.resume()

    def _process(self, chunk: DecodedChunk, first_serial: int) -> Work:
        clock, source, totals = self._work_seconds, self.source, self.counters.totals
        batch, timestamps, self._chunk = chunk.decoded.batch, source.timestamps, chunk
        started, self.counters.partition_rank = clock(), chunk.place[0]
        totals["rows_read"] += chunk.decoded.records
        totals["rows_in"] += chunk.decoded.records
        totals["rows_skipped"] += chunk.decoded.skipped
        totals["bytes_read"] += chunk.nbytes
        if timestamps is not None:
            timestamps.check_unit(chunk, self.stream)
        if (rejected := self._decoder.rejected(chunk)) is not None:
            yield from self.chain.push(REJECTED, rejected)
        if self.stage.numbers_rows:
            batch = numbered(batch, self.stage.spout_rank, *chunk.place, self.stream)
        if timestamps is not None and chunk.times is not None:
            batch, late = timestamps.assign(batch, chunk, first_serial, self.stream, self.counters)
            if late is not None:
                yield from self.chain.push(LATE, late)
        if batch.rows:
            yield from self.chain.push(MAIN, batch)
        self._chunk = None
        self._hold_watermark()
        if chunk.decoded.rest is None:
            source.reorder_buffer.release(chunk, self.chain.take_pending())
        seconds = chunk.decode_seconds + clock() - started
        before, self._backpressure_seen = (
            self._backpressure_seen,
            self.backpressure.seconds + source.backpressure.seconds,
        )
        # Each of the spout's tasks sees the same wait, so each reports only its share.
        waited = (self._backpressure_seen - before) / len(source.reorder_buffer.queues)
        source.sizer.observe(seconds, chunk.decoded.batch.rows, chunk.nbytes, waited)


def _comes_in_pieces(output: PendingOutput) -> bool:
    """Return whether some task is to get more than one batch of it."""
    receivers = [(outlet, task) for outlet, _, ranges in output for task, _, _ in ranges]
    return len(set(receivers)) < len(receivers)
