"""However a job is disturbed, it commits what an undisturbed one does."""

import functools
import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.compute as pc
import pytest

from streamgpu.checkpoints.store import CheckpointStore
from streamgpu.runtime.exchange.channel import InputGate, Room
from streamgpu.runtime.tasks.migration import MigrationPlan
from streamgpu.runtime.tasks.sink_task import SinkTask
from tests.harness import bag
from tests.simulation.scenarios import INPUTS, SCENARIOS, Restless, RestlessStragglers
from tests.simulation.simulation import ENDING, MOVING, RECOVERING, RUNNING, SINK_POINTS, Simulation

# For each scenario. Set it higher for a longer search.
SCHEDULES = int(os.environ.get("STREAMGPU_SCHEDULES", 100))

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulation")]


def bags(outputs):
    return {name: bag(table) for name, table in outputs.items()}


@functools.cache
def undisturbed(name, input):
    return bags(Simulation(SCENARIOS[name], input, disturbed=False).run())


def simulate(name, seed, kill_at=None, device="cpu"):
    simulation = Simulation(SCENARIOS[name], seed, kill_at=kill_at, device=device)
    try:
        outputs = simulation.run()
        assert bags(outputs) == undisturbed(name, seed % INPUTS), "the output differs"
        if "copy" in outputs:
            assert_each_partition_is_in_order(outputs["copy"], SCENARIOS[name].input(seed))
            for key in set(outputs["keyed"]["key"].to_pylist()):
                of_key = outputs["keyed"].filter(pc.field("key").isin([key]))
                assert_each_partition_is_in_order(of_key, SCENARIOS[name].input(seed))
    except Exception as error:
        error.add_note(f"In Simulation(SCENARIOS[{name!r}], {seed}, kill_at={kill_at})")
        if simulation._run is not None:
            simulation.crash()
        raise
    return simulation


def assert_each_partition_is_in_order(table, nights):
    """Ids rise within a partition."""
    partition_of = {row["id"]: partition for pushes in nights for _, partition, rows in pushes for row in rows}
    for partition in set(partition_of.values()):
        ids = [id for id in table["id"].to_pylist() if partition_of[id] == partition]
        assert ids == sorted(ids), "rows are out of order"


@functools.cache
def search(name):
    """Run a scenario's schedules, and return a seed that passes each point, those killed at, and what else befell."""
    passed, killed, events = {}, set(), set()
    for seed in range(SCHEDULES):
        simulation = simulate(name, seed)
        passed |= dict.fromkeys(simulation.points_passed, seed)
        killed |= simulation.points_killed
        events |= simulation.events
    return passed, killed, events


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_undisturbed_run_gives_what_the_oracle_does(name):
    nonempty = set()
    for input in range(INPUTS):
        output = undisturbed(name, input)
        origins = Counter((origin,) for _, origin, _ in output["bad"].elements())
        assert output | {"bad": origins} == SCENARIOS[name].expected(input)
        nonempty |= {sink for sink, rows in output.items() if rows}
    assert nonempty == set(output)


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_schedule_gives_the_undisturbed_output(name):
    wanted = {"kill", "fail", "stop", "a sink moves"}
    if name == "copy":
        wanted.add("a gone task's output is aborted")
    else:
        wanted |= {"barrier behind a full channel", "OperatorTask inherits", "a task leaves by steps"}
        wanted |= {"a spill", "a compaction"}
    wanted |= set() if name == "nights" else {"partitions are traded"}
    wanted |= {"a sink is resized"} if SCENARIOS[name].parallel_output else set()
    wanted |= {"BoltTask inherits"} if name == "bolts" else set()
    missing = wanted - search(name)[2]
    # Any change to the tasks' steps redraws every schedule, and chance may then miss a rare event.
    for seed in range(SCHEDULES, 3 * SCHEDULES):
        if missing:
            missing -= simulate(name, seed).events
    assert not missing


@pytest.mark.parametrize("seed", range(INPUTS))
def test_late_and_leaping_rows_give_the_same_output_on_each_device(seed, device_name):
    assert simulate("stragglers", SCHEDULES + seed, device=device_name).trace[-1] == "finished"


def test_the_schedules_crash_at_every_point_of_the_protocol():
    assert len(SCENARIOS) * SCHEDULES >= 500
    passed, killed, _ = (set().union(*each) for each in zip(*map(search, SCENARIOS), strict=True))
    # Outside recovery, a sink is aborted only by a job that is already failing.
    failing = {(phase, point) for phase in (RUNNING, ENDING) for point in SINK_POINTS if "abort" in point}
    for name in SCENARIOS:  # Chance misses a few rare points, so a schedule that passes one is killed there.
        for point, seed in sorted(search(name)[0].items()):
            if point not in killed | failing:
                killed |= simulate(name, seed, kill_at=point).points_killed
    assert killed >= {(phase, point) for phase in (RECOVERING, RUNNING, ENDING) for point in SINK_POINTS} - failing
    assert killed >= {(MOVING, "step"), *((MOVING, point) for point in SINK_POINTS)}
    assert killed >= passed - failing
    for phase, operation in itertools.product(
        (RECOVERING, RUNNING, ENDING), ("before put", "after put", "before delete")
    ):
        assert any(each == phase and point.startswith(f"{operation} checkpoint") for each, point in killed)


@pytest.mark.parametrize("scenario", [Restless(), RestlessStragglers()], ids=lambda each: type(each).__name__)
def test_no_row_is_lost_or_repeated_when_partitions_go_idle_wake_and_appear(scenario, device_name):
    answers = set()
    for seed in range(SCHEDULES // 4 if device_name == "cpu" else 2 * INPUTS):
        output = bags(Simulation(scenario, seed, device=device_name).run())
        timed = [row for _, _, rows in scenario.input(seed)[0] for row in rows if row["ts"] is not None]
        kept = [row for row in timed if tuple(row.values()) not in output["late"]]
        assert len(kept) + output["late"].total() == len(timed), seed
        assert output["totals"] == scenario.results(kept, [])["totals"], seed
        assert scenario.keeps_late_rows or output["late"] >= scenario.expected(seed)["late"], seed
        answers.add((seed % INPUTS, len(kept)))
    assert len(answers) > INPUTS, "timing never made a row late"


def test_a_seed_replays_exactly_in_another_process():
    script = (
        "from tests.simulation.test_schedules import SCENARIOS, simulate\n"
        "print([simulate(name, 7).trace for name in SCENARIOS])"
    )
    root, environment = Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": "12345"}
    there = subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True)
    here = [simulate(name, 7).trace for name in SCENARIOS]
    assert there.stdout.strip() == str(here), there.stderr
    assert here != [simulate(name, 7 + INPUTS).trace for name in SCENARIOS]


def assert_caught(name, message):
    with pytest.raises(AssertionError, match=message):
        for seed in range(SCHEDULES):
            simulate(name, seed)


@pytest.fixture
def plant(monkeypatch):
    """The undisturbed runs are made first, so that the bug cannot reach them."""
    for name in ("copy", "joined"):
        for input in range(INPUTS):
            undisturbed(name, input)
    return monkeypatch.setattr


def test_it_catches_rows_that_overtake_a_barrier_being_aligned(plant):
    aligned = InputGate._next

    def unaligned(self):
        for channel in self._channels:
            if channel.at_barrier and channel.messages and isinstance(channel.messages[0], tuple):
                return channel.messages.popleft(), channel
        return aligned(self)

    plant(InputGate, "_next", unaligned)
    assert_caught("joined", "the output differs")


def test_it_catches_a_sink_that_commits_before_the_checkpoint_is_stored(plant):
    prepare = SinkTask._acknowledge

    def prepare_and_commit(self, barrier):
        share = prepare(self, barrier)
        self._sink.commit(share.prepared or b"")
        return share

    plant(SinkTask, "_acknowledge", prepare_and_commit)
    assert_caught("copy", "the output differs")


def test_it_catches_a_commit_that_is_recorded_before_it_is_made(plant):
    write = CheckpointStore.write

    def write_and_record(self, header, bolts):
        write(self, header, bolts)
        self.mark_committed(header.number)

    plant(CheckpointStore, "write", write_and_record)
    assert_caught("copy", "the output differs")


def test_it_catches_state_that_is_left_behind_in_a_move(plant):
    split = MigrationPlan.split

    def split_and_lose(self, state):
        shares = split(self, state)
        return dict.fromkeys(shares, shares[self._id])

    plant(MigrationPlan, "split", split_and_lose)
    assert_caught("joined", "the output differs|another's keys")


def test_it_catches_a_sender_that_is_not_woken_when_there_is_room(plant):
    plant(Room, "wake_senders", lambda self: None)
    assert_caught("joined", "sleeps on|will never")
