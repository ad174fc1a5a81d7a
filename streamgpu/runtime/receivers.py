"""The tasks that are fed by channels."""

from abc import abstractmethod
from contextlib import closing

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.core.bolt import Context
from streamgpu.core.time import SECOND_US
from streamgpu.planner.graph import Operate
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Barrier, Data, Inbox, Watermark
from streamgpu.runtime.ledger import Share
from streamgpu.runtime.pipeline import Work
from streamgpu.runtime.task import AGAIN, WHEN_WOKEN, Steps, Surroundings, Task


class Receiver(Task):
    def __init__(self, stage: Stage, index: int, around: Surroundings, tick_us: int | None = None) -> None:
        super().__init__(stage, index, around)
        self.inbox = Inbox(self.wake)
        self._tick_seconds = WHEN_WOKEN if tick_us is None else tick_us / SECOND_US

    def run(self) -> Steps:
        return self._receive()

    def _receive(self) -> Steps:
        """Take messages up to the last barrier."""
        with closing(self.pipeline):
            yield from self._take_messages()

    def _take_messages(self) -> Steps:
        self._restore_operators()
        self.around.ledger.arrive("opened")
        clock = self.around.clocks.monotonic
        tick_at = clock() + self._tick_seconds
        while True:
            self._between_messages()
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
            elif isinstance(message, Watermark):
                yield from self._drive(self._on_watermark(message))
            else:
                yield from self._drive(self.pipeline.signal(message))
                self.around.ledger.add(self._share(message))
                if message.last:
                    return

    @abstractmethod
    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work: ...

    def _on_watermark(self, watermark: Watermark) -> Work:
        return self.pipeline.signal(watermark)

    def _on_tick(self) -> Work:
        return iter(())

    def _between_messages(self) -> None:
        pass

    def _share(self, barrier: Barrier) -> Share:
        return Share(self.stage.name, self.index, self._snapshot_operators())

    def _context(self) -> Context:
        head = self.stage.head
        return Context(head.name, head.inputs[0].source.schema, self.index, self.stage.tasks, self.around.job_id)


class MergeTask(Receiver):
    """Passes what it receives to its stage's built-in bolts."""

    def __init__(self, stage: Stage, index: int, around: Surroundings) -> None:
        step = stage.head.step
        super().__init__(stage, index, around, step.spec.tick_us if isinstance(step, Operate) else None)

    def _on_tick(self) -> Work:
        return self.pipeline.tick()

    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work:
        try:
            yield from self.pipeline.receive(batch if isinstance(batch, Batch) else Batch.from_arrow(batch), input)
        finally:
            self.lane.hold(batch)
