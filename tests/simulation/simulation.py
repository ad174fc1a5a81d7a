"""One seeded life story of a job: the real runtime, store and operators, disturbed at random until the job is done.

To look into a failure, run `Simulation(SCENARIOS[name], seed).run()` and read its `trace`.
"""

import math
import re
from collections import defaultdict, deque
from contextlib import ExitStack
from unittest.mock import patch

import streamgpu as sg
from streamgpu.checkpoints.storage import MemoryStorage
from streamgpu.formats.base import DecodingSpout
from streamgpu.runtime import memory
from streamgpu.runtime.control.rescaling import checked_request
from streamgpu.runtime.exchange.channel import Watermark
from streamgpu.runtime.source.spout_task import SpoutTask
from streamgpu.runtime.stage_traits import why_fixed
from streamgpu.runtime.tasks import input_task
from streamgpu.runtime.tasks.input_task import InputTask
from streamgpu.state.store import store, table
from streamgpu.state.store.spill import SpillArea
from streamgpu.testing import Harness
from streamgpu.testing.connectors import DecodingLogSpout, Log, LogSpout, TransactionalSink

SINK_POINTS = [f"{when} {call}" for call in ("prepare", "commit", "abort") for when in ("before", "after")]
RECOVERING, RUNNING, MOVING, ENDING = "recovering", "running", "moving", "ending"
_MOST_STEPS = 50_000
_STEP_SECONDS = 0.002


class Killed(BaseException):
    """Unwinds the step in which the process died."""


class Simulation(Harness):
    """The harness, with a loop of its own in place of running until quiet. No timer is hurried."""

    def __init__(self, scenario, seed, *, disturbed=True, kill_at=None, device="cpu"):
        """`kill_at` is a phase and a point. The seed's story is the same up to there."""
        self.scenario = scenario
        self.trace = []
        self.points_passed, self.points_killed, self.events = set(), set(), set()
        self.cursors, self.released = {}, {}
        self.disturbed = disturbed
        self._kill_at = kill_at
        self._dead = self._overtaking = self._draining = False
        self._kept_store = None
        self._nights = deque(scenario.input(seed))
        self._arriving = deque()
        super().__init__(scenario.build(lambda: 1), seed=seed, device=device)

    def restore(self):
        """`run` does the starting."""

    def _settle(self):
        pass

    def run(self):
        """Return what each sink has committed."""
        with ExitStack() as stack:
            for owner, name, value in self._small_store():
                stack.enter_context(patch.object(owner, name, value))
            return self._run_to_the_end()

    def _small_store(self):
        """Makes a few rows do what millions would: spill, be tracked by key, be cut into pieces and be compacted."""
        keep, to_merge = SpillArea.keep, table.StateTable._to_merge

        def must_spill(budget, account):
            spills = self.chance(self._spill_chance)
            self.events |= {"a spill"} if spills and account.held_bytes else set()
            return spills

        def keep_at_a_point(area, owner, buffers):
            self.point("write run")
            return keep(area, owner, buffers)

        def noted_merge(state_table):
            layers = to_merge(state_table)
            self.events |= {"a compaction"} if layers else set()
            return layers

        return [
            (memory.StateBudget, "must_spill", must_spill),
            (memory.StateBudget, "has_room", lambda *_: not self.chance(4 * self._spill_chance)),
            (memory, "_PIECE_BYTES", (1500, 1500)),
            (SpillArea, "keep", keep_at_a_point),
            (table.StateTable, "_to_merge", noted_merge),
            (table, "_FAN_IN", 2),
            (store, "_FEW_KEYS", 1),
            (input_task, "_MOST_DIRTY_KEYS", 1),
        ]

    def _run_to_the_end(self):
        self._storage = _Storage(self)
        self._strikes_left = self._random.randint(2, 5)
        self._begin_night()
        while True:
            status = self._live()
            self.trace.append(status)
            if status == "night over":
                self._begin_night()
            # A finished job is sometimes run again, which must change nothing.
            elif status == "finished" and not (self.disturbed and self.chance(0.15)):
                outputs = (output for each in self._destinations.values() for output in each.tasks.values())
                assert not any(output.written or output.prepared for output in outputs), "output was never aborted"
                return {name: self.output(name, committed=True) for name in self._sinks}

    def chance(self, probability):
        return self.disturbed and self._random.random() < probability

    def point(self, name):
        """A place at which the process may die, meet a fault, or be overtaken by other threads."""
        if self._dead:
            raise Killed
        label = self._phase(), name
        self.points_passed.add(label)
        if label == self._kill_at and label not in self.points_killed:
            self._die(label)
        if self._strikes_left and self.chance(self._hazards[label[0]] * _weight(*label)):
            self._strike(label)
        if name not in ("step", "write run"):  # The second holds a lock, for which another member might wait.
            self._overtake()

    def _strike(self, label):
        # Only a call can fail, and only a job that has started can be asked to stop.
        weights = {"kill": 7, "fail": 2 * (label[1] != "step"), "stop": 2 * (self._run is not None)}
        [action] = self._random.choices(list(weights), list(weights.values()))
        self.trace.append((action, label))
        self.events.add(action)
        self._strikes_left -= 1
        if action == "kill":
            self._die(label)
        if action == "fail":
            raise sg.TransientError("a simulated fault")
        self._run.job_master.stop(drain=False)

    def _die(self, label):
        self.points_killed.add(label)
        self._dead = True
        raise Killed

    def _begin_night(self):
        """A bounded spout has all its input at once. An unbounded one's arrives while the job runs."""
        for spout, partition, rows in self._nights.popleft():
            if partition not in self.scenario.found_later:
                self._logs[spout].setdefault(partition, Log())
            self._arriving.append((spout, partition, rows))
        for spout, partition, rows in [each for each in self._arriving if each[0] in self.scenario.bounded]:
            self.push(spout, rows, partition=partition)
        self._arriving = deque(each for each in self._arriving if each[0] not in self.scenario.bounded)
        self._suspend_at_end = bool(self._nights)

    def _live(self):
        """Be one process, and return how it ended."""
        try:
            self._be_born()
            run = self._run
            while not run.over:
                self._take_turn()
            if isinstance(run.error, sg.TransientError) and self.chance(0.7):
                run.cancel()
                self._run, self._kept_store = None, self._store
                return "restarted"
            self._wind_up(run)
        except Killed:
            if self._run is not None:
                self._kill(self._run)
            self._storage.break_lock()  # It may have died as it was closing the store.
            return "killed"
        except sg.TransientError:
            return "failed"
        job_master = run.job_master
        if job_master.coordinator.last.status == "finished":
            return "finished"
        return "stopped" if job_master.stopped else "night over"

    def _be_born(self):
        random, vary = self._random, self.disturbed
        self._dead = self._draining = False
        self._hazards = {RECOVERING: random.choice([0, 0.03]), RUNNING: random.choice([0.01, 0.04]), ENDING: 0.03}
        self._hazards[MOVING] = random.choice([0, 0.05, 0.1])
        self._workers = random.choice([(), (), ("x", "y"), ("x", "y", "z")]) if vary else ()
        self._workers = self._workers if self._device == "cpu" else ()  # Simulated workers have no GPU.
        self._moves_left, self._request = random.choice([0, 1, 3]) if vary else 0, None
        self._spill_chance = random.choice([0, 0, 0.2])
        self.stall_chance = random.choice([0.2, 0.7])
        self._interval_seconds = random.choice([0.02, 0.06, 0.2]) if vary else math.inf
        self.cursors = {}
        topology = self.scenario.build(lambda: random.randint(1, 3) if vary else 1)
        self._start(topology, random.randint(1, 4) if vary else 1, self._device)
        self._run.autoscaler.step_bytes = random.choice([1, 1 << 30])
        self._speeds = defaultdict(lambda: random.choice([0.03, 0.3, 1, 1]))
        self._narrow = defaultdict(lambda: self.chance(0.5))

    @property
    def _receivers(self):
        return [member for member in self._run.due_at if isinstance(member, InputTask)]

    @property
    def _readers(self):
        return [member for member in self._run.due_at if isinstance(member, SpoutTask) and member.source.epoch]

    def _ask_for_a_move(self):
        run, random = self._run, self._random
        stages = random.sample(run.autoscaler.plan.stages, random.randint(1, 3))
        tasks = {s.name: s.tasks if why_fixed(run.autoscaler.plan, s) else random.randint(1, 4) for s in stages}
        worker = random.choice([None, *self._workers[:1], *self._workers[-1:]])
        self._request = checked_request(run.autoscaler.plan, tasks, None, worker)
        self._moves_left -= 1
        self.trace.append(("move", tasks, worker))
        run.job_master.rebalance(self._request)

    def _note_moves(self):
        if self._request is not None and self._request.done.is_set():
            assert self._request.error is None, self._request.error
            self._request = None
        for task in self._receivers:
            self.events |= {f"{type(task).__name__} inherits"} if task._transfers else set()
        if any(len(task.source._positions) > 1 for task in self._readers):
            self.events.add("partitions are traded")
        if any(
            len(stage_assignment.subtasks) > stage_assignment.tasks
            for stage_assignment in self._run.job_master.executors.assignment.stages.values()
        ):
            self.events.add("a task leaves by steps")

    def _phase(self):
        if self._run is None or not self._run.job_master.executors.progress.reading:
            return RECOVERING
        if self._request is not None and self._request not in self._run.job_master._requests:
            return MOVING
        return ENDING if self._draining or all(task.source.exhausted for task in self._readers) else RUNNING

    def _take_turn(self):
        run = self._run
        if self._arriving and self._random.random() < self.scenario.arrival_chance:
            self._deliver()
        if not self._draining and self._all_read():
            self._draining = True
            run.job_master.stop(drain=True)
        if self._moves_left and self._request is None and self._phase() == RUNNING and self.chance(0.03):
            self._ask_for_a_move()
        for task in self._receivers:
            if self._narrow[task.input_gate]:
                task.input_gate.channel_bytes = 1
        if run.ready():
            self.point("step")
            self._step_one()
            seconds = self._random.expovariate((1 + len(self._workers)) / _STEP_SECONDS)  # Workers step side by side.
            self._elapsed_us += round(1e6 * seconds * (50 if self.chance(0.01) else 1))
        else:
            self._check_nothing_is_forgotten()
            self._elapsed_us += math.ceil((min(run.due_at.values()) - self._monotonic()) * 1e6)
            self.trace.append("waited")
        assert len(self.trace) < _MOST_STEPS, "the job makes no progress"

    def _deliver(self):
        spout, partition, rows = self._arriving.popleft()
        self.push(spout, rows, partition=partition)

    def _all_read(self):
        """Whether the time has come to drain. A job of bounded spouts alone ends by itself."""
        if self._phase() in (RECOVERING, MOVING) or self._arriving or set(self._logs) == set(self.scenario.bounded):
            return False
        return all(
            (spout, name) in self.cursors and self.cursors[spout, name].position() == len(log)
            for spout in self._logs
            for name, log in self._logs[spout].items()
            if not all(task.source.ended for task in self._readers if task.stage.name == spout)
        )

    def _step_one(self):
        run = self._run
        ready = run.ready()
        if ready and not run.over:
            member = self._random.choices(ready, [self._speeds[each] for each in ready])[0]
            self.trace.append((member.name, member.subtask.id if isinstance(member, InputTask | SpoutTask) else 0))
            run.step(member)
            self._note_backpressure()
            self._note_moves()
        if self._dead:
            raise Killed

    def _note_backpressure(self):
        if "barrier behind a full channel" not in self.events and any(
            channel.at_barrier and channel.full for task in self._receivers for channel in task.input_gate._channels
        ):
            self.events.add("barrier behind a full channel")

    def _overtake(self):
        """Let other members run in the middle of this one's step, as they do on real threads."""
        if self._run is not None and not self._overtaking and self.chance(0.25):
            self._overtaking = True
            try:
                for _ in range(self._random.randint(1, 8)):
                    self._step_one()
            finally:
                self._overtaking = False

    def _wall(self):
        # A spout's task asks between taking a chunk and handing it in, so this makes chunks arrive out of order.
        self._overtake()
        return super()._wall()

    def _check_nothing_is_forgotten(self):
        """Nobody is ready. A later timer might cover up a lost wake-up, so look for one now."""
        run = self._run
        for task in self._receivers:
            waiting = (message for channel in task.input_gate._channels for message in channel.messages)
            assert all(isinstance(each, Watermark) and each.time_us < task._due_us() for each in waiting), (
                f"{task.name} sleeps on a message"
            )
        for task in self._readers:
            assert not any(task.source.reorder_buffer.queues), f"{task.name} sleeps on a chunk"
            assert not task.source.reorder_buffer.is_held_by(task._local_index), f"{task.name} sleeps on a watermark"
            if task._local_index == 0 and not task.source.exhausted:
                assert run.due_at[task] < math.inf, f"{task.name} will never poll again"
        job_master = run.job_master
        between_checkpoints = run.due_at[job_master] == job_master.coordinator.due_at and not self._draining
        between_steps = self._phase() == MOVING and run.due_at[job_master] < math.inf
        assert not job_master.coordinator.history.is_pending, "a checkpoint waits for what will never come"
        assert between_checkpoints or between_steps, "the job master waits for what will never come"

    def _open_store(self):
        """A job that restarts itself, after a transient fault, keeps its store."""
        kept, self._kept_store = self._kept_store, None
        return kept or super()._open_store()

    def _spout(self, name, original):
        kind = _DecodingSpout if isinstance(original, DecodingSpout) else _Spout
        spout = kind(original.schema, self._logs[name])
        spout.name, spout.simulation, spout.bounded = name, self, name in self.scenario.bounded
        return spout

    def _sink(self, name, schema, parallel):
        sink = (_FinishingSink if parallel else _Sink)(self._destinations[name], schema, parallel)
        sink.simulation = self
        return sink


def _weight(phase, name):
    """Evens out the odds, between points that are passed all the time and those that few runs reach."""
    if name in ("step", "write run"):
        return 0.05 if name == "step" else 0.3
    if phase == MOVING and "abort" in name:  # Only a sink that has just reached another worker gets there.
        return 10
    rare = "checkpoint" in name or "commit" in name if phase == RECOVERING else "delete" in name
    return (3 if rare else 1) * (3 if name.endswith("arrows") else 1)


class _Storage(MemoryStorage):
    def __init__(self, simulation):
        super().__init__()
        self._simulation, self._point = simulation, simulation.point
        self.before = lambda operation, name: self._point(f"before {operation} {_pattern(name)}")

    def delete(self, name):
        """The store of a dead process is closed too, but tidies nothing."""
        if not self._simulation._dead:
            super().delete(name)

    def put(self, name, chunks):
        """A put that fails may have landed."""
        super().put(name, chunks)
        self._point(f"after put {_pattern(name)}")


def _pattern(name):
    """The kind of a stored file: its name less all that counts or is random."""
    return re.sub(r"\b[0-9a-f]{8}\b|\d+", "N", name)


class _Spout(LogSpout):
    def open(self, partition, position):
        simulation = self.simulation
        assert (position or 0) >= simulation.released.get((self.name, partition), 0), "released rows were read again"
        cursor = simulation.cursors[self.name, partition] = super().open(partition, position)
        return _Fitful(cursor, self.bounded, simulation)

    def committed(self, topology, positions):
        self.simulation.released |= {(self.name, name): position for name, position in positions.items()}
        self.simulation.point("released")


class _DecodingSpout(_Spout, DecodingLogSpout):
    pass


class _Fitful(sg.Partition):
    """It stalls, and cuts its batches anywhere."""

    def __init__(self, cursor, bounded, simulation):
        self._cursor, self._bounded = cursor, bounded
        self._chance, self._stall_chance = simulation.chance, simulation.stall_chance

    def poll(self, max_bytes):
        if self._chance(self._stall_chance):
            return None
        return self._cursor.poll(100 if self._chance(0.2) else max_bytes)

    def position(self):
        return self._cursor.position()

    def finished(self):
        return self._bounded and not self.lag()

    def lag(self):
        return self._cursor.lag()


class _Sink(TransactionalSink):
    def open(self, ctx):
        super().open(ctx)
        self._is_gone = ctx.task >= ctx.tasks

    def before_first_write(self, start):
        if start.moved:
            self.simulation.events.add("a sink is resized" if start.other_tasks else "a sink moves")

    def prepare(self, checkpoint):
        return self._between_points("prepare", checkpoint)

    def commit(self, prepared):
        self._between_points("commit", prepared)

    def abort(self):
        if self._is_gone and (self._output.written or self._output.prepared):
            self.simulation.events.add("a gone task's output is aborted")
        self._between_points("abort")

    def _between_points(self, call, *arguments):
        self.simulation.point(f"before {call}")
        result = getattr(super(), call)(*arguments)
        self.simulation.point(f"after {call}")
        return result


class _FinishingSink(_Sink):
    def after_commit(self, prepared):
        waiting = {token for output in self._destination.tasks.values() for token in output.prepared}
        assert self._task == 0 and not waiting.intersection(prepared), "after_commit came before a task's commit"
        self._between_points("after_commit", prepared)
