"""A sink's task, and its side of the two-phase commit."""

import copy
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.core.blame import Blame
from streamgpu.core.connector import InputOrigin, RunStart
from streamgpu.core.errors import BoltError, DataError
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.terminal import escape_line
from streamgpu.planner.graph import REJECTED, Graph
from streamgpu.planner.logical import Read, Write
from streamgpu.planner.plan import Stage
from streamgpu.runtime import messages
from streamgpu.runtime.assignment import Assignment, Subtask
from streamgpu.runtime.exchange.channel import Barrier, Data
from streamgpu.runtime.messages import CheckpointAck
from streamgpu.runtime.steppable import WHEN_WOKEN, Steps
from streamgpu.runtime.tasks.input_task import InputTask
from streamgpu.runtime.tasks.operator_chain import Work
from streamgpu.runtime.tasks.task import TaskContext, on_failure


class _Writing(Blame):
    """The context of a call in which a sink may reject rows."""

    may_reject = False

    def __enter__(self) -> None:
        self.may_reject = True

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.may_reject = False
        if error is not None:
            super().__exit__(kind, error, trace)


class SinkTask(InputTask):
    """One task of a sink. It prepares as a barrier passes, and commits when the checkpoint coordinator says so.

    Each task number owns its uncommitted output. After a restore with fewer tasks, task `n % tasks` settles the output
    of a number `n` that is gone, through a copy of the sink that is opened with that number.

    A rescale replaces all of a sink's tasks. The new tasks open the sink only after every old task has committed its
    rows and closed, so a key that changes its task stays in order.
    """

    def __init__(
        self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext, graph: Graph
    ) -> None:
        assert isinstance(stage.head.step, Write)
        super().__init__(stage, subtask, assignment, context, stage.head.step.tick_us)
        self._original = stage.head.step.sink
        self._sink = self._copy_of_sink() if self._original.parallel else self._original
        self._blame = Blame(self.name)
        self._prepared: tuple[int, bytes] = -1, b""
        """The last checkpoint that the sink prepared, with what `prepare` returned."""
        self._orders = deque[messages.CommitSink | messages.FinishCommit]()
        self._resumption: messages.ResumeSink | None = None
        self._completed = -1
        """The last checkpoint that the store has recorded as committed."""
        self._graph = graph
        self._bounded = all(node.step.spout.bounded for node in graph.nodes if isinstance(node.step, Read))
        self._leaving = False
        self._writing = _Writing(self.name)
        self._rejected = deque[pa.RecordBatch]()
        self.own_thread = self._sink.scheduling_traits.blocking

    def receive_order(self, order: messages.ToSink) -> None:
        if isinstance(order, messages.ResumeSink):
            self._resumption = order
        else:
            self._orders.append(order)
        self.wake()

    def on_checkpoint_completed(self, checkpoint: int) -> None:
        self._completed = checkpoint
        self.wake()

    def run(self) -> Steps:
        restored, tell, moved = self.context.restored, self.context.tell, self.added_by_rescale
        checkpoint, prepared = None, None
        if moved:
            tell(messages.TaskOpened(self.subtask.id))
            while self._resumption is None:
                yield WHEN_WOKEN
            checkpoint, prepared = self._resumption.checkpoint, self._resumption.prepared
        elif restored is not None:
            checkpoint, prepared = restored.header.number, restored.header.sinks.get(self.stage.name)
        self._open(self._sink, self.index)
        with on_failure(lambda: self._close(self._sink)):
            if self.context.job_id is not None and not moved:
                yield from self._recover(checkpoint, prepared or ())
            self._begin(self._sink, self.index, checkpoint, prepared)
            tell((messages.TaskMigrated if moved else messages.TaskOpened)(self.subtask.id))
            self.added_by_rescale = False
            yield from self._write_all()
        self._close(self._sink)
        if self._leaving:
            tell(messages.TaskMigrated(self.subtask.id))

    def _recover(self, checkpoint: int | None, prepared: Sequence[bytes]) -> Iterator[float]:
        """Repeat the restored checkpoint's commits, and then abort the output of the tasks that are gone."""
        restored, index, tasks = self.context.restored, self.index, self.stage_assignment.tasks
        gone = range(index + tasks, len(prepared), tasks) if self._original.parallel else ()
        if restored is not None and not restored.committed:
            for number in (number for number in gone if prepared[number]):
                with self._acting_for(number) as sink, self._blame:
                    sink.commit(prepared[number])
            if index < len(prepared) and prepared[index]:
                with self._blame:
                    self._sink.commit(prepared[index])
        self.context.tell(messages.CommitReplayed(self.subtask.id))
        # Aborting may destroy the proof of a commit, so it waits until no later run could want to repeat it.
        while not self.context.progress.recovered:
            yield WHEN_WOKEN
            self._between_messages()
        for number in gone:
            with self._acting_for(number) as sink:
                self._begin(sink, number, checkpoint, prepared)

    @contextmanager
    def _acting_for(self, number: int) -> Iterator[Sink]:
        """Open a copy of the sink as a task that no longer exists."""
        self._open(sink := self._copy_of_sink(), number)
        with on_failure(lambda: self._close(sink)):
            yield sink
        self._close(sink)

    def _copy_of_sink(self) -> Sink:
        try:
            return copy.deepcopy(self._original)
        except Exception as error:
            raise mistake(
                f"{self.stage.head} says parallel = True, so each task needs a copy of it, but it cannot be copied "
                f"({error}). Make connections and locks in open().",
                self.stage.head.where,
            ) from error

    def _open(self, sink: Sink, number: int) -> None:
        source = self.stage.head.inputs[0].source
        context = replace(self._context(), rejects_are_read=bool(self.stage.ports.get(REJECTED)))
        with self._blame:
            sink.open(replace(context, task=number, input=source.label, _reject=self._reject))

    def _begin(self, sink: Sink, number: int, checkpoint: int | None, prepared: Sequence[bytes] | None) -> None:
        """Tell an open sink where it starts, and have it discard what its task's number has not committed."""
        others = dict(enumerate(prepared or ()))
        own = None if prepared is None else others.pop(number, b"")
        provenance = self.context.provenance
        start = RunStart(self._origins, self._bounded, checkpoint, own, self.added_by_rescale, others)
        start = replace(start, branch=provenance.branch or self.context.job_id, ancestors=provenance.ancestors)
        with self._blame:
            sink.before_first_write(start)
            if self.context.job_id is not None:
                sink.abort()

    def _origins(self) -> list[InputOrigin]:
        upstream = {self.stage.name}
        for node in reversed(self._graph.nodes):
            if node.name in upstream:
                upstream.update(edge.source.node.name for edge in node.inputs)
        steps = [node.step for node in self._graph.nodes if node.name in upstream]
        return [
            origin for step in steps if isinstance(step, Read) for origin in step.spout.input_origins(self._graph.name)
        ]

    def _write_all(self) -> Iterator[float]:
        with on_failure(self._abort):
            yield from self._take_messages()
            self._between_messages()
            # Closing may tidy away the proof of the last commit, so it too waits until that is recorded.
            while self._is_in_doubt():
                yield WHEN_WOKEN
                self._between_messages()

    def _abort(self) -> None:
        # A checkpoint that is not recorded as committed may still be restored, and its commit repeated. And a worker
        # that was given up for lost must not discard what the next attempt has written since.
        if self.context.job_id is None or not (self._is_in_doubt() or self.context.remote):
            with self._blame:
                self._sink.abort()

    def _close(self, sink: Sink) -> None:
        with self._blame:
            sink.close()

    def _rescale(self) -> Generator[float, None, bool]:
        self._leaving = self.migration.retires
        return self._leaving or (yield from super()._rescale())

    def _is_in_doubt(self) -> bool:
        """Whether a restore could still ask the sink to commit what it last prepared."""
        return self._prepared[0] > self._completed

    def _between_messages(self) -> None:
        while self._orders:
            order = self._orders.popleft()
            if isinstance(order, messages.FinishCommit):
                with self._blame:
                    self._sink.after_commit(order.prepared)
            else:
                checkpoint, prepared = self._prepared
                assert order.checkpoint == checkpoint, "a sink was told to commit what it had not prepared"
                with self._blame:
                    self._sink.commit(prepared)
            self.context.tell(messages.CommitAck(self.subtask.id, order.checkpoint))

    def _prepares_at(self, barrier: Barrier) -> bool:
        """With no store, a rescale commits only the sinks that hand over to new tasks."""
        return barrier.saves and not (barrier.moves and self.context.job_id is None and not self.migration.retires)

    def _before_barrier(self, barrier: Barrier) -> Work:
        """Prepare before the barrier is passed on, so that the rows which this rejects are in the same checkpoint."""
        if self._prepares_at(barrier):
            with self._writing:
                if barrier.last:
                    self._sink.before_last_prepare(barrier.complete or not self._bounded)
                prepared = self._sink.prepare(barrier.number)
                if not isinstance(prepared, bytes):
                    raise BoltError(f"prepare() must return bytes, not {type(prepared).__name__}.")
            self._prepared = barrier.number, prepared
        return self._send_rejected()

    def _acknowledge(self, barrier: Barrier) -> CheckpointAck:
        ack = super()._acknowledge(barrier)
        return replace(ack, prepared=self._prepared[1]) if self._prepares_at(barrier) else ack

    def _take_batch(self, data: Data, input: int) -> Iterator[float]:
        rejected = self._on_batch(data.batch, input)
        return self._drive(rejected) if self._rejected else iter(())

    def _on_batch(self, batch: pa.RecordBatch, input: int) -> Work:
        with self._writing:
            self._sink.write(batch)
        self.counters.wrote(batch, self.context.clocks.wall())
        return self._send_rejected()

    def _on_tick(self) -> Work:
        with self._writing:
            self._sink.on_tick()
        return self._send_rejected()

    def _reject(self, rows: pa.RecordBatch, reason: str | pa.Array) -> None:
        if not self._writing.may_reject:
            raise BoltError("ctx.reject() is for write(), on_tick() and prepare(). Later, no checkpoint has the rows.")
        if not rows.num_rows:
            return
        reasons = pa.repeat(reason, rows.num_rows) if isinstance(reason, str) else reason
        if not self.stage.ports[REJECTED]:
            raise DataError(
                f"a row can never be written: {escape_line(str(reasons[0]))}\nTo set such rows aside and go on, "
                'read the sink\'s .rejected, as in stream.sink(...).rejected.sink("bad", FileSink("bad/")).'
            )
        schema = self.stage.head.schemas[REJECTED]
        columns = [*rows.select(schema.names[:-1]).columns, reasons]
        self._rejected.append(pa.RecordBatch.from_arrays(columns, schema=schema))

    def _send_rejected(self) -> Work:
        while self._rejected:
            rows = self._rejected.popleft()
            self.counters.totals["rows_rejected"] += rows.num_rows
            yield from self.chain.push(REJECTED, Batch.from_arrow(rows))
