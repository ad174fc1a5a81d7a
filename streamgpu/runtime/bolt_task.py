"""A task of a user's bolt."""

import pyarrow as pa

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.blame import Blame
from streamgpu.core.bolt import Bolt
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, to_datetime
from streamgpu.operators.collector import BoltCollector
from streamgpu.planner.graph import Process
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Watermark
from streamgpu.runtime.pipeline import Work
from streamgpu.runtime.receivers import Receiver
from streamgpu.runtime.task import Steps, Surroundings

_UTC_MICROSECONDS = pa.timestamp("us", "UTC")


class BoltTask(Receiver):
    own_thread = True

    def __init__(self, stage: Stage, index: int, around: Surroundings, bolt: Bolt) -> None:
        assert isinstance(stage.head.step, Process)
        super().__init__(stage, index, around, stage.head.step.tick_us)
        self._bolt = bolt
        self._ctx = self._context()
        self._out = BoltCollector(stage.outputs)
        self._blame = Blame(self.name)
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
        if self._input_watermark_us < AFTER_ALL_US:
            with self._blame:
                self._bolt.on_tick(self._out)
        return self._pass_on()

    def _on_watermark(self, watermark: Watermark) -> Work:
        self._input_watermark_us = watermark.time_us
        if watermark.time_us == AFTER_ALL_US:
            with self._blame:
                self._bolt.finish(self._out)
            self._out.hold(None)
        else:
            self._ctx.watermark = to_datetime(watermark.time_us)
        return self._pass_on()

    def _pass_on(self) -> Work:
        for port, batch in self._out.drain():
            yield from self.pipeline.push(port, Batch.from_arrow(batch))
        watermark_us = min(self._input_watermark_us, self._out.held_us)
        if watermark_us > self._out.passed_us:
            self._out.passed_us = watermark_us
            yield from self.pipeline.signal(Watermark(watermark_us))
