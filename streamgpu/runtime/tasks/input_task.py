"""The tasks that are fed by channels, and how their state moves between tasks at a rescale."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from streamgpu.checkpoints.model import TaskState
from streamgpu.columns.batch import Batch
from streamgpu.columns.sizes import bounded
from streamgpu.core.bolt import Context
from streamgpu.core.time import BEFORE_ALL_US, SECOND_US
from streamgpu.kernels.lang import INT_MAX
from streamgpu.planner.logical import Operate
from streamgpu.planner.plan import Stage
from streamgpu.queries.operators import VIEWS, OperatorView
from streamgpu.queries.reader import StateReader
from streamgpu.queries.steps import view_of
from streamgpu.queries.view import VIEW, StepState
from streamgpu.runtime.assignment import Assignment, Subtask
from streamgpu.runtime.exchange.channel import INPUT_GATE_BYTES, Barrier, Data, InputGate, Watermark
from streamgpu.runtime.exchange.wiring import TaskChannels
from streamgpu.runtime.messages import CancelRead, ReadState, StateTransfer, TaskMigrated, TaskOpened
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steps
from streamgpu.runtime.tasks.migration import MigrationPlan
from streamgpu.runtime.tasks.operator_chain import Work
from streamgpu.runtime.tasks.state_reads import StateReads
from streamgpu.runtime.tasks.state_writer import PendingState, StateWriter, WriteBehind
from streamgpu.runtime.tasks.task import Task, TaskContext

_QUEUED_SECONDS = 0.5
"""About how much work may wait for a task."""
_TRICKLE_SHARE = 4
"""A lone batch so much smaller than its channel says nothing of how large that should be."""
_QUEUED_BATCHES, _WORKING_BATCHES = 4, 2
_MOST_DIRTY_KEYS = 1 << 16
_WRITTEN_KEYS_PER_SECOND = 1_000_000
"""Keys that change faster are left for the checkpoint, which copies each once however often it has changed."""
_EXPECTING_SECONDS = 5.0
"""For so long after a lookup, a task keeps its pieces of work short, since the next lookup waits for one."""
_SLICE_SECONDS, _LEAST_SLICE_ROWS, _SLICES_WHEN_BEHIND = 0.002, 1 << 12, 4
_MOST_DIRTY_KEYS_FOR_LOOKUPS = 1 << 14


class InputTask(Task):
    """A task that takes batches, watermarks and barriers from an `InputGate`. Subclasses fill in the `_on_` methods.

    At a barrier that ends an epoch, it sends the key groups that it loses straight to their new tasks. A task that
    receives no key groups resumes at once. The other tasks wait until their new state has arrived.
    """

    drains = True
    input_gate: InputGate
    migration: MigrationPlan
    """The plan for the next rescale, or for the rescale that adds this task. The executor sets it."""

    def __init__(
        self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext, tick_us: int | None = None
    ) -> None:
        super().__init__(stage, subtask, assignment, context)
        self._tick_seconds = WHEN_WOKEN if tick_us is None else tick_us / SECOND_US
        self._watermark = Watermark(BEFORE_ALL_US)
        self._transfers: dict[int, StateTransfer] = {}
        self._bytes_per_second = 0.0
        self._looked_up_at = -math.inf
        self._reads = StateReads(self._reader_if_owner, context.tell, self.wake, self.name)
        self.batches_in_flight += _QUEUED_BATCHES + _WORKING_BATCHES
        self._saved_at = self._may_write_behind_at = context.clocks.monotonic()

    def run(self) -> Steps:
        with closing(self.chain):
            if not self.added_by_rescale:
                self._restore_state()
            self.context.tell(TaskOpened(self.subtask.id))
            if self.added_by_rescale:
                yield from self._finish_rescale()
            yield from self._take_messages()

    def backlog(self) -> tuple[int, float | None]:
        return self.input_gate.nbytes, None

    def receive_state(self, transfer: StateTransfer) -> None:
        self._transfers[transfer.sender] = transfer
        self.wake()

    def receive_read(self, message: ReadState | CancelRead) -> None:
        if isinstance(message, CancelRead):
            self._reads.cancel(message.read)
        else:
            self._looked_up_at = self._looked_up_at if message.keys is None else self.context.clocks.monotonic()
            self._reads.add(message, self.input_gate.mark() if message.after_queued else lambda: True)

    def _enter(self, channels: TaskChannels) -> None:
        super()._enter(channels)
        self.input_gate = channels.input_gate
        self.input_gate.stream = self.stream
        self.input_gate.limit(self._bytes_per_second * _QUEUED_SECONDS)

    def _fit_input_gate(self, nbytes: int, seconds: float) -> None:
        """Size the queue by the task's rate. `seconds` includes backpressure, so that queues do not add up."""
        most_bytes = min(INPUT_GATE_BYTES, _QUEUED_BATCHES * self.stream.batch_bytes)
        rate = min(nbytes / seconds if seconds else math.inf, most_bytes / _QUEUED_SECONDS)
        self._bytes_per_second = (self._bytes_per_second + rate) / 2
        self.input_gate.limit(self._bytes_per_second * _QUEUED_SECONDS)

    def _take_messages(self) -> Iterator[float]:
        """Process messages until the job's last barrier, or until a rescale removes this task."""
        clock, wall = self.context.clocks.monotonic, self.context.clocks.wall
        tick_at = clock() + self._tick_seconds
        while True:
            yield from self._serve_reads()
            self._between_messages()
            if clock() >= tick_at:
                self.counters.read_at = wall()
                yield from self._drive(self._on_tick())
                # Ticks keep their beat, but missed ticks are not made up for.
                tick_at = max(tick_at + self._tick_seconds, clock() + self._tick_seconds / 2)
            if self._is_asked_to_spill:
                self._is_asked_to_spill = False
                yield from self._drive(self._spill_if_over())
            self.input_gate.due_us = self._due_us()
            taken = self.input_gate.take()
            if taken is None:
                yield tick_at
                continue
            message, input = taken
            self.counters.read_at = getattr(message, "read_at", 0.0) or wall()
            if isinstance(message, Data):
                started = clock()
                if message.is_merged:
                    yield from self._take_merged(message, input)
                else:
                    yield from self._take_batch(message, input)
                gate = self.input_gate
                if gate.nbytes or _TRICKLE_SHARE * message.nbytes > gate.channel_bytes:
                    self._fit_input_gate(message.nbytes, clock() - started)
                self.counters.totals["rows_in"] += message.rows
                self.counters.totals["bytes_in"] += message.nbytes
                del taken, message  # Or an idle task would keep its last batch alive.
                if self.context.uploader and self._has_much_to_save():
                    yield from self._write_behind()
                if gate.nbytes:  # Otherwise it is about to find nothing, which is not worth a step of its own.
                    yield AGAIN
            elif isinstance(message, Watermark):
                self._watermark = message
                yield from self._drive(self._on_watermark(message))
            else:
                yield from self._drive(self._before_barrier(message))
                yield from self._drive(self.chain.signal(message))
                self._save_state(message)
                if message.last:
                    return
                if message.moves and (yield from self._rescale()):
                    return

    def _take_batch(self, data: Data, input: int) -> Iterator[float]:
        return self._drive(self._on_batch(data.batch, input))

    def _take_merged(self, data: Data, input: int) -> Iterator[float]:
        """Rows on a device may share their strings, so a merged batch may stand for far more than it holds."""
        for piece in bounded(data.batch, self.stream):
            yield from self._take_batch(Data(piece, data.nbytes), input)

    def _due_us(self) -> int:
        """Return the least watermark that is worth waking for."""
        return BEFORE_ALL_US

    def _expects_lookups(self) -> bool:
        return self.context.clocks.monotonic() < self._looked_up_at + _EXPECTING_SECONDS

    def _is_being_read(self) -> bool:
        return bool(self._reads.waiting) or super()._is_being_read()

    def _answer_reads(self, is_blocked: bool) -> Iterator[float]:
        return self._reads.answer(is_blocked)

    def _reader_if_owner(self, request: ReadState) -> StateReader | None:
        return self._reader(request.state) if tuple(self.stage_assignment.owner_ids()) == request.owners else None

    def _reader(self, state: str | None) -> StateReader:
        managed = self.chain.managed
        assert managed is not None and self._view is not None
        return StateReader(self._view, StepState(managed.store, managed.operator, [managed.operator.facts()]))

    @functools.cached_property
    def _view(self) -> OperatorView | None:
        return view_of(self.stage)

    @functools.cached_property
    def _view_facts(self) -> dict[str, object]:
        return {VIEW: self._view and self._view.description()}

    def _rescale(self) -> Generator[float, None, bool]:
        """Move state at the end of an epoch, and return whether this task has been removed.

        By now all the stage's tasks have had the same watermarks, and no row of the next epoch.
        """
        migration = self.migration
        shares = self._export_state() if migration.targets else {}
        for target, worker in migration.targets.items():
            self.context.send(worker, StateTransfer(self.subtask.id, target, self._watermark, shares.get(target)))
        if migration.retires:
            self.context.tell(TaskMigrated(self.subtask.id))
            return True
        assert self.next_channels is not None
        self._enter(self.next_channels)
        yield from self._finish_rescale()
        return False

    def _finish_rescale(self) -> Iterator[float]:
        transfers = yield from self._await_transfers()
        self._import_state([transfer.state for transfer in transfers if transfer.state is not None])
        self.added_by_rescale = False
        self.input_gate.start_from(self._watermark)
        yield from self._drive(self._resume())
        self.context.tell(TaskMigrated(self.subtask.id))

    def _await_transfers(self) -> Generator[float, None, list[StateTransfer]]:
        while len(self._transfers) < len(self.migration.senders):
            yield WHEN_WOKEN
        transfers = [self._transfers.pop(sender) for sender in self.migration.senders]
        self._watermark = transfers[0].watermark if self.added_by_rescale else self._watermark
        return transfers

    def _restore_state(self) -> None:
        restored, managed = self.context.restored, self.chain.managed
        if restored is not None and managed is not None and managed.bolt in restored.bolts:
            managed.restore(restored, self.index, self.stage_assignment.tasks)

    def _save_state(self, barrier: Barrier) -> None:
        """Copy what has changed, and leave the writing and the acknowledgement to the background."""
        context, ack = self.context, self._acknowledge(barrier)
        uploader = barrier.uploader or context.uploader
        if barrier.saves and uploader is not None and (pending := self._checkpoint()) is not None:
            self._saved_at = context.clocks.monotonic()
            context.host.add(StateWriter(pending, ack, self.index, context.key_groups, uploader, context.tell))
        else:
            context.tell(ack)

    def _has_much_to_save(self) -> bool:
        keys = self._dirty_keys()
        most = _MOST_DIRTY_KEYS_FOR_LOOKUPS if self._expects_lookups() else _MOST_DIRTY_KEYS
        now = self.context.clocks.monotonic()
        return most <= keys <= _WRITTEN_KEYS_PER_SECOND * (now - self._saved_at) and now >= self._may_write_behind_at

    def _write_behind(self) -> Iterator[float]:
        """Copy the dirty keys now, since rows would wait too long if they were all left for the next barrier."""
        yield from self._drive(self.chain.flush())
        clock, write = self.context.clocks.monotonic, self._copy_dirty_keys()
        self._saved_at, self._may_write_behind_at = clock(), math.inf

        def write_and_rest() -> None:
            """One runs at a time, and then rests for half as long. So they cannot pile up, or keep a core busy."""
            started = clock()
            write()
            self._may_write_behind_at = clock() + (clock() - started) / 2

        self.context.host.add(WriteBehind(self.stage.name, write_and_rest))

    def _dirty_keys(self) -> int:
        return self.chain.managed.store.dirty_keys if self.chain.managed else 0

    def _copy_dirty_keys(self) -> Callable[[], None]:
        managed = self.chain.managed
        assert managed is not None
        return managed.store.write_behind(managed.operator, managed.operator.facts()["watermark_us"])

    def _checkpoint(self) -> PendingState | None:
        pending = self.chain.managed.checkpoint() if self.chain.managed else None
        if pending is None or self.index or pending.facts["kind"] not in VIEWS:
            return pending
        return replace(pending, facts={**pending.facts, **self._view_facts})

    def _export_state(self) -> Mapping[int, TaskState]:
        """Return the state that leaves, by the subtask that gets it."""
        migration, managed = self.migration, self.chain.managed
        return migration.split(managed.export(migration.leaving, migration.retires)) if managed else {}

    def _import_state(self, states: Sequence[TaskState]) -> None:
        if self.chain.managed is not None and states:
            self.chain.managed.ingest(states, self.added_by_rescale)

    def _spill_if_over(self) -> Work:
        return self.chain.spill_if_over()

    def _resume(self) -> Work:
        """Send the watermark again, since the new channels have had none."""
        return self.chain.signal(self._watermark)

    @abstractmethod
    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work: ...

    def _on_watermark(self, watermark: Watermark) -> Work:
        return self.chain.signal(watermark)

    def _on_tick(self) -> Work:
        return iter(())

    def _before_barrier(self, barrier: Barrier) -> Work:
        return iter(())

    def _between_messages(self) -> None:
        pass

    def _context(self) -> Context:
        head = self.stage.head
        return Context(
            head.name,
            head.inputs[0].source.schema,
            self.index,
            self.stage_assignment.tasks,
            self.context.job_id,
            buffer_bytes=self.context.buffer_bytes,
        )


class OperatorTask(InputTask):
    """A task that passes what it receives to its stage's built-in operators."""

    def __init__(self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext) -> None:
        step = stage.head.step
        super().__init__(stage, subtask, assignment, context, step.spec.tick_us if isinstance(step, Operate) else None)
        self._slice_rows = INT_MAX

    def _take_batch(self, data: Data, input: int) -> Iterator[float]:
        """While lookups come, work a slice at a time and answer in between.

        Each slice has a fixed cost, so slices grow with the backlog, and settle at the least size that keeps up.
        """
        if not self._expects_lookups():
            yield from super()._take_batch(data, input)
            return
        clock, gate, first = self.context.clocks.monotonic, self.input_gate, 0
        while first < data.rows:
            slices = 1 + (_SLICES_WHEN_BEHIND - 1) * min(gate.nbytes / gate.channel_bytes, 1) ** 2
            rows, allowed = min(data.rows - first, int(slices * self._slice_rows)), slices * _SLICE_SECONDS
            started = clock() - self.backpressure.seconds
            yield from self._drive(self._on_batch(data.batch.slice(first, rows), input))
            if (seconds := clock() - self.backpressure.seconds - started) > allowed or first + rows < data.rows:
                self._slice_rows = max(int(rows * _SLICE_SECONDS / max(seconds, allowed / 2)), _LEAST_SLICE_ROWS)
            self._reads.answer_within_batch()
            first += rows

    def _due_us(self) -> int:
        return BEFORE_ALL_US if self.chain.passes_watermarks else self.chain.due_us

    def _on_tick(self) -> Work:
        return self.chain.tick()

    def _on_batch(self, batch: pa.RecordBatch | Batch, input: int) -> Work:
        try:
            yield from self.chain.receive(batch if isinstance(batch, Batch) else Batch.from_arrow(batch), input)
        finally:
            self.stream.hold(batch)
