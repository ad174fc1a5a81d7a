"""The tasks that are fed by channels: merges of built-in bolts, users' bolts, and sinks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.blame import Blame
from streamgpu.core.bolt import Bolt, Context
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US, to_datetime
from streamgpu.operators.collector import MAIN, BoltCollector
from streamgpu.planner.graph import Process, Write
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Barrier, Data, Inbox, Watermark
from streamgpu.runtime.pipeline import Work
from streamgpu.runtime.task import AGAIN, WHEN_WOKEN, Steps, Surroundings, Task

_UTC_MICROSECONDS = pa.timestamp("us", "UTC")


class Receiver(Task):
    def __init__(self, stage: Stage, index: int, around: Surroundings, tick_us: int | None = None) -> None:
        super().__init__(stage, index, around)
        self.inbox = Inbox(self.wake)
        self._tick_seconds = WHEN_WOKEN if tick_us is None else tick_us / SECOND_US

    def run(self) -> Steps:
        return self._receive()

    def _receive(self) -> Steps:
        self.around.opened()
        clock = self.around.clock
        tick_at = clock() + self._tick_seconds
        while True:
            if clock() >= tick_at:
                yield from self._drive(self._on_tick())
                # Ticks keep their beat, but those that were missed are not made up for.
                tick_at = max(tick_at + self._tick_seconds, clock() + self._tick_seconds / 2)
            taken = self.inbox.take()
            if taken is None:
                yield tick_at
                continue
            message, input = taken
            if isinstance(message, Data):
                yield from self._drive(self._on_batch(message.batch, input))
                del taken, message  # Or an idle task would keep its last batch alive.
                yield AGAIN
            else:
                yield from self._drive(self._on_signal(message))
                if message == Watermark(AFTER_ALL_US):
                    return

    @abstractmethod
    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work: ...

    def _on_signal(self, message: Watermark | Barrier) -> Work:
        return self.pipeline.signal(message)

    def _on_tick(self) -> Work:
        return iter(())

    def _context(self) -> Context:
        head = self.stage.head
        return Context(head.name, head.inputs[0].source.schema, self.index, self.stage.tasks)


class MergeTask(Receiver):
    """Passes what it receives to its stage's built-in bolts."""

    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work:
        try:
            yield from self.pipeline.push(MAIN, batch if isinstance(batch, Batch) else Batch.from_arrow(batch))
        finally:
            self.lane.hold(batch)


class BoltTask(Receiver):
    own_thread = True

    def __init__(self, stage: Stage, index: int, around: Surroundings, bolt: Bolt) -> None:
        assert isinstance(stage.head.step, Process)
        super().__init__(stage, index, around, stage.head.step.tick_us)
        self._bolt = bolt
        self._ctx = self._context()
        self._out = BoltCollector(stage.outputs)
        self._blame = Blame(str(stage.head))
        self._input_watermark_us = BEFORE_ALL_US

    def run(self) -> Steps:
        with self._blame:
            self._bolt.open(self._ctx)
        try:
            yield from self._receive()
        finally:
            with self._blame:
                self._bolt.close()

    def _on_batch(self, batch: pa.RecordBatch, input: int) -> Work:
        source, times = self.stage.head.inputs[input].source, None
        if TIME in batch.schema.names:
            batch, times = batch.drop_columns(TIME), batch[TIME]
        self._ctx.input, self._ctx.schema = source.label, source.schema
        self._ctx.times = None if times is None else times.view(_UTC_MICROSECONDS)
        self._out.begin(batch, times)
        with self._blame:
            self._bolt.process(batch, self._out)
        self._ctx.times = None
        return self._pass_on()

    def _on_tick(self) -> Work:
        with self._blame:
            self._bolt.on_tick(self._out)
        return self._pass_on()

    def _on_signal(self, message: Watermark | Barrier) -> Work:
        if isinstance(message, Barrier):
            return self.pipeline.signal(message)
        self._input_watermark_us = message.time_us
        if message.time_us == AFTER_ALL_US:
            with self._blame:
                self._bolt.finish(self._out)
            self._out.hold(None)
        else:
            self._ctx.watermark = to_datetime(message.time_us)
        return self._pass_on()

    def _pass_on(self) -> Work:
        for port, batch in self._out.drain():
            yield from self.pipeline.push(port, Batch.from_arrow(batch))
        watermark_us = min(self._input_watermark_us, self._out.held_us)
        if watermark_us > self._out.passed_us:
            self._out.passed_us = watermark_us
            yield from self.pipeline.signal(Watermark(watermark_us))


class SinkTask(Receiver):
    def __init__(self, stage: Stage, index: int, around: Surroundings) -> None:
        assert isinstance(stage.head.step, Write)
        super().__init__(stage, index, around, stage.head.step.tick_us)
        self._sink = stage.head.step.sink
        self._blame = Blame(str(stage.head))
        self.own_thread = self._sink._own_thread
        self.rows_written = 0

    def run(self) -> Steps:
        with self._blame:
            self._sink.open(replace(self._context(), input=self.stage.head.inputs[0].source.label))
        try:
            yield from self._write_all()
        finally:
            with self._blame:
                self._sink.close()

    def _write_all(self) -> Iterator[float]:
        try:
            yield from self._receive()
            with self._blame:
                self._sink.commit(self._sink.prepare(0))
        except BaseException:
            with self._blame:
                self._sink.abort()
            raise

    def _on_batch(self, batch: pa.RecordBatch, input: int) -> Work:
        with self._blame:
            self._sink.write(batch)
        self.rows_written += batch.num_rows
        return iter(())

    def _on_tick(self) -> Work:
        with self._blame:
            self._sink.on_tick()
        return iter(())
