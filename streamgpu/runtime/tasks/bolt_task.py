"""The task of a user's `Bolt`."""

import functools
import io
import logging
import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.checkpoints.model import Part, TaskState
from streamgpu.columns.batch import ARRIVAL, LATENESS, TIME, Batch
from streamgpu.columns.sizes import bounded
from streamgpu.core.blame import Blame
from streamgpu.core.bolt import Bolt
from streamgpu.core.errors import BoltError
from streamgpu.core.groupings import GLOBAL
from streamgpu.core.location import mistake
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_time, to_datetime
from streamgpu.operators import late
from streamgpu.operators.python.collector import BoltCollector
from streamgpu.operators.storm.shell import ShellBolt
from streamgpu.operators.storm.tuples import TupleBolt
from streamgpu.planner.graph import Node
from streamgpu.planner.logical import Process
from streamgpu.planner.plan import Stage
from streamgpu.queries import user_state
from streamgpu.queries.reader import StateReader
from streamgpu.queries.view import VIEW
from streamgpu.runtime.assignment import Assignment, Subtask, even_owners
from streamgpu.runtime.exchange.channel import Barrier, Watermark
from streamgpu.runtime.memory import StateAccount
from streamgpu.runtime.recovery.restore import key_names
from streamgpu.runtime.steppable import Steps
from streamgpu.runtime.tasks import storm
from streamgpu.runtime.tasks.input_task import InputTask
from streamgpu.runtime.tasks.operator_chain import Work
from streamgpu.runtime.tasks.state_writer import PendingState
from streamgpu.runtime.tasks.stored_state import StoredState
from streamgpu.runtime.tasks.task import TaskContext, on_failure
from streamgpu.state.store.store import Upgrade
from streamgpu.state.user.bolt_state import NOTHING_RESTORED, BoltState, RestoredState
from streamgpu.state.user.call import BoltCall
from streamgpu.state.user.paging import KeyedPart
from streamgpu.state.user.parts import PartContext, StatePart
from streamgpu.state.words import joined, put, words_of

_UTC_MICROSECONDS = pa.timestamp("us", "UTC")
# A round fires the timers that are due as it starts. Those that they set wait for the next.
_ROUNDS_PAST_THE_END = 10
_ROUNDS_AT_ONE_TIME = 1000
_log = logging.getLogger("streamgpu")


class BoltTask(InputTask):
    """A task that calls a user's `Bolt` for each batch, tick and timer, and keeps the bolt's state and watermark."""

    own_thread = True

    def __init__(
        self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext, bolt: Bolt
    ) -> None:
        assert isinstance(stage.head.step, Process)
        super().__init__(stage, subtask, assignment, context, stage.head.step.tick_us)
        self._bolt = bolt
        self._call = BoltCall()
        self._out = BoltCollector(stage.outputs, self._call)
        self._blame = Blame(self.name)
        self._input = Watermark(BEFORE_ALL_US)
        self._is_open = False

    def run(self) -> Steps:
        inputs = [(edge.source.label, edge.grouping or GLOBAL) for edge in self.stage.head.inputs]
        budget, owners = self.context.host.budget, self.stage_assignment.owners
        context = PartContext(budget.area, self.context.key_groups, self._account_for_state)
        self._state, self._ctx = BoltState(inputs, self._call, self.index, owners, context), self._context()
        self._list_account = budget.open(self, StateAccount(self.stage.name, None))
        try:
            with on_failure(self._close):
                restored = NOTHING_RESTORED if self.added_by_rescale else self._restore_watermark()
                with self._blame:
                    self._state.begin(restored, overrides(self._bolt, "on_timer"))
                self._open()
                if not self.added_by_rescale:
                    self._restore_hold()
                yield from super().run()
            self._close()
        finally:
            budget.close(self._state)
            del self._bolt, self._ctx, self._state  # A job that is kept must not keep its state.

    def _open(self) -> None:
        self._ctx = replace(self._context(), watermark=to_datetime(self._reached_us()), _state=self._state)
        with self._blame:
            self._bolt.open(self._ctx)
            self._is_open = True
            self._state.seal()
        self._account_for_state()

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._blame:
                self._bolt.close()

    def _restore_watermark(self) -> RestoredState:
        checkpoint, name = self.context.restored, self.stage.name
        if checkpoint is None or name not in checkpoint.bolts:
            return NOTHING_RESTORED
        stored = checkpoint.bolts[name]
        facts = stored.facts[0]  # At a barrier, every task has had the same watermarks.
        self._input = Watermark(facts["watermark_us"], facts["latest_us"])
        self._out.has_held_late_rows = any(each.get("late_rows", False) for each in stored.facts)
        schemas = {name: part.schema for name, part in stored.parts.items() if part.rows}
        source = StoredState(checkpoint, name, self.index, self.stage_assignment.tasks, self._input.time_us)
        fill = functools.partial(self._fill, source)
        if all(edge.grouping == GLOBAL for edge in self.stage.head.inputs):  # No other task will get a row.
            fill = functools.partial(self._fill, replace(source, tasks=1) if self.index == 0 else None)
        return RestoredState(name, schemas, fill, self._input.time_us)

    def _fill(self, source: StoredState | None, part: StatePart, upgrade: Upgrade) -> None:
        """Restore a part as the bolt declares it. Its runs are loaded only if they all fit."""
        if source is not None:
            source.restore(part.name, part.store, part, upgrade)
        if isinstance(part, KeyedPart):
            held_bytes = self._state.keyed_bytes + part.restored_bytes
            if self.context.host.budget.has_room(self._keyed_account, held_bytes):
                part.store.load_all(part, [part.name])
        self._account_for_state()

    def _restore_hold(self) -> None:
        """Restore the time at which the bolt held the watermark back, by `out.hold()`."""
        checkpoint = self.context.restored
        if checkpoint is not None and self.stage.name in checkpoint.bolts:
            facts = checkpoint.bolts[self.stage.name].facts
            holds_us = [each["held_us"] for each in facts]
            if len(holds_us) == self.stage_assignment.tasks and not facts[0].get("keys_moved"):
                self._out.held_us = holds_us[self.index]
            elif self._state.was_dealt_rows:  # Any of them may be the row that a task held the watermark for.
                self._out.held_us = min(holds_us)

    def _restore_state(self) -> None:
        """Also send the restored watermark. The bolts downstream start with none, and an ended input sends no other."""
        for _ in self._pass_watermark():
            pass  # Nothing has been emitted, and the windows that this watermark closes were closed before.

    def _on_batch(self, batch: pa.RecordBatch, input: int) -> Work:
        source, times, lateness = self.stage.head.inputs[input].source, None, None
        if ARRIVAL in batch.schema.names or source.time.revised:
            admitted, lateness = yield from self._admit(Batch.from_arrow(batch), input)
            if not (batch := admitted.to_arrow(self.stream)).num_rows:
                return
        if TIME in batch.schema.names:
            batch, times = batch.drop_columns(TIME), batch[TIME]
        self._ctx.input, self._ctx.schema = source.label, source.schema
        self._begin(batch, times, input)
        self._call.lateness = lateness
        self._invoke(self._bolt.process, batch)
        yield from self._after_call()

    def _admit(self, batch: Batch, input: int) -> Generator[None, None, tuple[Batch, pa.RecordBatch | None]]:
        """Return the rows that the bolt is to get, and apart from them their `LATENESS`, if any is late.

        A change to an old row is not late, so it is given the time of the watermark.
        """
        if TIME in batch.columns and self.stage.head.inputs[input].source.time.revised:
            times = joined([words_of(batch, TIME, self.stream)], self.stream)
            put(times, None, self._reached_us(), self.stream, larger=True)
            batch = batch.with_columns({TIME: times.column})
        if ARRIVAL not in batch.columns:
            return batch, None
        stream, lateness, names = self.stream, None, [name for name in batch.columns if name not in LATENESS]
        if self._needs_time():
            assert self.stage.head.late is not None
            sources = self.stage.head.late.sources[input]
            columns = batch.columns | {late.FOR_LATE + ours: batch.columns[theirs] for ours, theirs in sources.items()}
            batch, [left_out] = late.admit(Batch(batch.rows, columns, batch.keep), late.ON_TIME, stream, input)
            yield from self.chain.emit_late(left_out)
        else:
            lateness = batch.select(LATENESS).to_arrow(stream)
        return batch.select(names), lateness

    def _needs_time(self) -> bool:
        """Whether what the bolt does with a late row would depend on when the row reached it.

        That is so with timers or a TTL, and for a bolt that may buffer rows whose time a later step needs.
        """
        time_matters = any(each.time_matters for each in self.stage.outputs.values())
        return self._state.needs_time or (time_matters and _may_buffer(self._bolt))

    def _invoke(self, method: Callable[..., object], *arguments: pa.RecordBatch) -> None:
        with self._blame:
            if isinstance(method(*arguments, self._out), pa.RecordBatch | pa.Table | Mapping):
                raise BoltError(f"{method.__name__}() returned rows, which would be lost. Pass them to out.emit().")

    def _on_tick(self) -> Work:
        if self._input.time_us == AFTER_ALL_US:
            return iter(())
        self._invoke(self._bolt.on_tick)
        return self._after_call()

    def _before_barrier(self, barrier: Barrier) -> Work:
        with self._blame:
            storm.before_barrier(self._bolt, self._out)
        return self._deliver()

    def _on_watermark(self, watermark: Watermark) -> Work:
        if watermark.time_us <= self._input.time_us:
            return  # It was seen before the restore.
        self._input = replace(watermark, latest_us=max(watermark.latest_us, self._input.time_us))
        self._ctx.watermark = to_datetime(self._reached_us())
        yield from self._fire_due()
        if watermark.time_us == AFTER_ALL_US:
            yield from self._fire_the_rest()
            self._state.advance(self._out.held_us)
            self._state.finishing = True
            self._invoke(self._bolt.finish)
            self._out.hold(None)
            yield from self._deliver()
        yield from self._pass_watermark()

    def _facts(self) -> dict[str, Any]:
        facts = {"watermark_us": self._input.time_us, "latest_us": self._input.latest_us, "held_us": self._out.held_us}
        facts |= {"late_rows": True} if self._out.has_held_late_rows else {}
        assigned = self.stage_assignment
        if key_names(self.stage.head) and assigned.owners != even_owners(len(assigned.owners), assigned.tasks):
            facts["keys_moved"] = True  # Even at this parallelism, a restore will give the task other keys.
        return {"kind": "bolt", "keys": key_names(self.stage.head), **facts}

    def _checkpoint(self) -> PendingState:
        view = {VIEW: user_state.described(self._state.keyed_states)} if self.index == 0 else {}
        return PendingState(self.stage.name, self._facts() | view, self._state.checkpoint())

    def _reader(self, state: str | None) -> StateReader:
        return user_state.keyed_state_reader(self.stage.name, state, self._state.keyed_states)

    def _dirty_keys(self) -> int:
        return self._state.dirty_keys

    def _copy_dirty_keys(self) -> Callable[[], None]:
        return self._state.write_behind()

    def _export_state(self) -> Mapping[int, TaskState]:
        state, migration = self._state, self.migration
        tables = state.export(migration.leaving, migration.retires)
        leaving = TaskState(self._facts(), {name: Part(tables[name], part.keys) for name, part in state.parts.items()})
        if _has_rows(leaving) and not state.has_rows:
            self._out.held_us = AFTER_ALL_US  # Whatever it held the watermark for has gone.
        return migration.split(leaving)

    def _import_state(self, states: Sequence[TaskState]) -> None:
        if self.added_by_rescale:
            self._input = Watermark(states[0].facts["watermark_us"], states[0].facts["latest_us"])
            self._ctx.watermark = to_datetime(self._reached_us())
        # Any of the rows may be the one that its task held the watermark for.
        self._out.held_us = min([self._out.held_us, *(each.facts["held_us"] for each in states if _has_rows(each))])
        self._out.has_held_late_rows |= any(each.facts.get("late_rows", False) for each in states)
        self._out.passed_us = BEFORE_ALL_US
        self._state.own(self.index, self.stage_assignment.owners)
        self._state.advance(min(self._input.time_us, self._out.held_us))
        with self._blame:
            for each in states:
                self._state.ingest({name: part.rows for name, part in each.parts.items()})
        if any(part.keys is None and part.rows.num_rows for each in states for part in each.parts.values()):
            self._reopen()
        if self.index < self.stage_assignment.tasks:
            self._ctx.task, self._ctx.tasks = self.index, self.stage_assignment.tasks

    def _reopen(self) -> None:
        """Restart the bolt as in a restore, since a bolt may read its per-task rows only in `open`."""
        self._close()
        [self._bolt] = copy_bolt(self.stage.head, 1)
        self._state.reopen()
        self._open()
        self._state.advance(min(self._input.time_us, self._out.held_us))

    def _resume(self) -> Work:
        return self._pass_watermark()

    def _reached_us(self) -> int:
        """Return how far event time has come. At the end, that is to the latest row that the spouts read.

        No watermark was later, so what fires does not depend on which of them this task happened to see.
        """
        return self._input.latest_us if self._input.time_us == AFTER_ALL_US else self._input.time_us

    def _begin(self, batch: pa.RecordBatch | None, times: pa.Array | None, input: int | None = None) -> None:
        self._call.begin(batch, times, input)
        self._ctx.times = None if times is None else times.view(_UTC_MICROSECONDS)

    def _after_call(self) -> Work:
        yield from self._deliver()
        yield from self._fire_due()
        yield from self._pass_watermark()

    def _fire_due(self) -> Work:
        timers, until_us = self._state.timers, self._reached_us()
        furthest_us, stalls = BEFORE_ALL_US, 0
        while timers is not None and (next_us := timers.queue.next_us) <= until_us:
            furthest_us, stalls = (next_us, 0) if next_us > furthest_us else (furthest_us, stalls + 1)
            if stalls == _ROUNDS_AT_ONE_TIME:
                raise BoltError(
                    f"{self.name} has set timers for {format_time(furthest_us)} or earlier {stalls} times over from "
                    "on_timer(), so time cannot move on. Set each for a time after ctx.times."
                )
            yield from self._fire_round(until_us)

    def _fire_the_rest(self) -> Work:
        """Fire the timers that are left at the end. A timer that always sets another must not keep the job running."""
        timers = self._state.timers
        if timers is None:
            return
        for _ in range(_ROUNDS_PAST_THE_END):
            yield from self._fire_round(AFTER_ALL_US)
        if dropped := timers.clear():
            _log.warning(
                "%s still had timers after %d rounds of them past the end of its input, and %d were dropped. To stop "
                "sooner, set none in on_timer() where ctx.times is after ctx.watermark.",
                *(self.name, _ROUNDS_PAST_THE_END, dropped),
            )

    def _fire_round(self, until_us: int) -> Work:
        assert self._state.timers is not None
        for keys, times in self._state.timers.take_due(until_us):
            # A timer that was set behind the watermark takes the watermark's time, so that it can still emit.
            self._begin(keys, pc.max_element_wise(times, self._out.passed_us))
            self._invoke(self._bolt.on_timer, keys)
            yield from self._deliver()

    def _deliver(self) -> Work:
        """End a call of the bolt, and send what it has emitted."""
        self._begin(None, None)
        self._account_for_state()
        for port, batch in self._out.drain():
            for piece in bounded(Batch.from_arrow(batch), self.stream):
                yield from self.chain.push(port, piece)

    def _pass_watermark(self) -> Work:
        watermark_us = min(self._input.time_us, self._out.held_us)
        if watermark_us > self._out.passed_us:
            self._out.passed_us = watermark_us
            self._state.advance(watermark_us)
            ended = watermark_us == AFTER_ALL_US
            yield from self.chain.signal(self._input if ended else Watermark(watermark_us))
        self._account_for_state()

    def _spill_if_over(self) -> Work:
        self._account_for_state()
        return iter(())

    def _account_for_state(self) -> None:
        """Count the state against the memory limit, and spill it if the job is over and it is this task's turn."""
        state, budget = self._state, self.context.host.budget
        state.check()
        budget.update(self._list_account, state.list_bytes)
        if state.can_spill:
            account = self._keyed_account
            budget.update(account, state.keyed_bytes, state.spilled_bytes)
            if budget.must_spill(account):
                state.spill()
                budget.update(account, state.keyed_bytes, state.spilled_bytes)
                account.least_bytes = None

    @functools.cached_property
    def _keyed_account(self) -> StateAccount:
        """It is opened only if needed, since every account that can spill makes the pieces smaller."""
        return self.context.host.budget.open(self._state, StateAccount(self.stage.name, self.ask_to_spill))


def copy_bolt(node: Node, count: int) -> list[Bolt]:
    """Copy a user's bolt for each of its tasks here. Classes and code are shared, and the rest is cloudpickled.

    Left to itself cloudpickle would drop the file names that a traceback needs, and on loading would overwrite the
    methods of a script's own class with copies whose globals are frozen.
    """
    try:
        import cloudpickle
    except ModuleNotFoundError:  # A bare checkout on a GPU host. Numba has a copy, but is slow to import.
        from numba import cloudpickle

    shared: list[Any] = []

    class SharingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        """A pickler that writes a reference in place of each class and code object."""

        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, type | CodeType):
                return None
            shared.append(value)
            return len(shared) - 1

    class SharingUnpickler(pickle.Unpickler):
        """An unpickler that resolves those references."""

        def persistent_load(self, index: int) -> Any:
            return shared[index]

    assert isinstance(node.step, Process)
    file = io.BytesIO()
    try:
        SharingPickler(file).dump(node.step.bolt)
        return [SharingUnpickler(io.BytesIO(file.getvalue())).load() for _ in range(count)]
    except Exception as error:
        raise mistake(
            f"{node} cannot be copied for its tasks: {error}. Make connections, files and locks in its open().",
            node.where,
        ) from None


def overrides(bolt: Bolt, method: str, base: type = Bolt) -> bool:
    return getattr(getattr(bolt, method), "__func__", None) is not getattr(base, method)


def _may_buffer(bolt: Bolt) -> bool:
    """Return whether a bolt can emit at a tick or at the end. The `finish` of Storm's bolts is only a last tick."""
    if isinstance(bolt, ShellBolt):
        return bolt._tick_seconds is not None
    return bolt.tick_every is not None or overrides(bolt, "finish", TupleBolt if isinstance(bolt, TupleBolt) else Bolt)


def _has_rows(state: TaskState) -> bool:
    return any(part.rows.num_rows for part in state.parts.values())
