"""A sink's task, and its side of the two-phase commit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.planner.graph import Write
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Barrier
from streamgpu.runtime.ledger import Share
from streamgpu.runtime.pipeline import Work
from streamgpu.runtime.receivers import Receiver
from streamgpu.runtime.task import WHEN_WOKEN, Steps, Surroundings


class SinkTask(Receiver):
    def __init__(self, stage: Stage, index: int, around: Surroundings) -> None:
        assert isinstance(stage.head.step, Write)
        super().__init__(stage, index, around, stage.head.step.tick_us)
        self._sink = stage.head.step.sink
        self._blame = Blame(self.name)
        self._pending: tuple[int, bytes] | None = None
        """The checkpoint that it has prepared and not yet committed."""
        self.own_thread = self._sink._own_thread
        self.rows_written = 0

    def run(self) -> Steps:
        with self._blame:
            self._sink.open(replace(self._context(), input=self.stage.head.inputs[0].source.label))
        try:
            if self.around.job_id is not None:
                yield from self._recover()
            yield from self._write_all()
        finally:
            with self._blame:
                self._sink.close()

    def _recover(self) -> Iterator[float]:
        restored, ledger = self.around.restored, self.around.ledger
        if restored is not None and not restored.committed and restored.header.sinks.get(self.stage.name):
            with self._blame:
                self._sink.commit(restored.header.sinks[self.stage.name])
        ledger.arrive("replayed")
        # Aborting may destroy the proof of that commit, so it waits until no later run could want to repeat it.
        while not ledger.recovered:
            yield WHEN_WOKEN
        with self._blame:
            self._sink.abort()

    def _write_all(self) -> Iterator[float]:
        try:
            yield from self._receive()
            self._between_messages()
            # Closing may tidy away the proof of the last commit, so it too waits until that is recorded.
            while self._may_be_owed():
                yield WHEN_WOKEN
                self._between_messages()
        except BaseException:
            # A checkpoint that is not recorded as committed may still be restored, and its commit repeated.
            if self.around.job_id is None or not self._may_be_owed():
                with self._blame:
                    self._sink.abort()
            raise

    def _may_be_owed(self) -> bool:
        return self._pending is not None or self.around.ledger.durable > self.around.ledger.settled

    def _between_messages(self) -> None:
        if self._pending is not None and self.around.ledger.durable >= self._pending[0]:
            with self._blame:
                self._sink.commit(self._pending[1])
            self._pending = None
            self.around.ledger.arrive("committed")

    def _share(self, barrier: Barrier) -> Share:
        with self._blame:
            prepared = self._sink.prepare(barrier.number)
            if not isinstance(prepared, bytes):
                raise BoltError(f"prepare() must return bytes, not {type(prepared).__name__}.")
        self._pending = barrier.number, prepared
        return Share(self.stage.name, self.index, prepared=prepared, counts=Counter(rows_written=self.rows_written))

    def _on_batch(self, batch: pa.RecordBatch, input: int) -> Work:
        with self._blame:
            self._sink.write(batch)
        self.rows_written += batch.num_rows
        return iter(())

    def _on_tick(self) -> Work:
        with self._blame:
            self._sink.on_tick()
        return iter(())
