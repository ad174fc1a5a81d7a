"""ShellBolt and ShellSpout, with components that are written on pystorm."""

import random
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import ShellSpout
from streamgpu.formats.multilang.process import Subprocess
from streamgpu.operators import ShellBolt, TupleBolt
from streamgpu.testing import Harness
from tests.harness import Pushed, bag, collect, rows, source, wait_until

pytest.importorskip("pystorm")
pytestmark = pytest.mark.slow

LINE, WORD, N = pa.schema({"line": pa.string()}), pa.schema({"word": pa.string()}), pa.schema({"n": pa.int64()})
COUNT = pa.schema({"word": pa.string(), "count": pa.int64()})


def component(name):
    return [sys.executable, Path(__file__).with_name("components.py"), name]


def sentences(folder, lines, **conf):
    (folder / "text").write_text("\n".join(lines))
    (folder / "acked").touch()
    conf |= {"text": str(folder / "text"), "acked": str(folder / "acked")}
    return ShellSpout(component("Sentences"), schema=LINE, conf=conf)


def acked(folder):
    return sorted(map(int, (folder / "acked").read_text().split()))


def is_running(pid):
    """A zombie has ended, though nobody may be there to reap it."""
    if Path("/proc/self").exists():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_a_word_count_of_pystorm_components(tmp_path):
    rng = random.Random(1)
    lines = [" ".join(rng.choices(["the", "cow", "end", "żółć", '"', "😀"], k=rng.randrange(1, 9))) for _ in range(500)]
    topology = sg.Topology("words")
    read = topology.spout("lines", sentences(tmp_path, lines, **{"topology.max.spout.pending": 100}))
    words = topology.bolt("split", ShellBolt(component("Split"), schema=WORD), read.shuffle_grouping(), parallelism=2)
    counts = topology.bolt(
        "count", ShellBolt(component("Count"), schema=COUNT), words.fields_grouping("word"), parallelism=2
    )
    out, job = collect(counts), topology.start(device="cpu")
    try:
        wait_until(lambda: len(acked(tmp_path)) == len(lines))
    finally:
        job.stop(drain=True)
    expected = Counter(" ".join(lines).split())
    assert bag(out) == Counter((word, n + 1) for word, count in expected.items() for n in range(count))


def test_a_spouts_tuples_are_acked_only_when_a_checkpoint_covers_them(tmp_path):
    def start(lines):
        topology = sg.Topology("acks")
        out = collect(topology.spout("lines", sentences(tmp_path, lines)))
        return out, topology.start(device="cpu", checkpoint=tmp_path / "store", checkpoint_interval="1h")

    for lines, before, new in (["a", "b"], [], [("a",), ("b",)]), (["a", "b", "c"], [0, 1], [("c",)]):
        out, job = start(lines)
        try:
            wait_until(lambda: job.metrics()["rows_read"] == len(new))  # noqa: B023
            assert acked(tmp_path) == before
        finally:
            job.stop()
        assert rows(out) == new and acked(tmp_path) == list(range(len(lines)))


def test_a_spouts_bad_tuples_are_rejected():
    topology = sg.Topology("untidy")
    read = topology.spout("in", ShellSpout(component("Untidy"), schema=N, tasks=2))
    good, bad, job = collect(read), collect(read.rejected, "bad"), topology.start(device="cpu")
    try:
        wait_until(lambda: job.metrics()["rows_read"] == 8)
    finally:
        job.stop()
    assert bag(good) == {(1,): 1, (2,): 1, (None,): 2}
    first = [row for row in rows(bad) if row[1].startswith("task 0")]
    assert [row[:2] for row in first] == [(b'{"n": "x"}', "task 0, tuple 2"), (b"[1, 2]", "task 0, tuple 3")]
    assert "one value for each of n" in first[1][2]


@pytest.mark.parametrize(
    ("name", "message"),
    [("DyingSpout", "exited with code 1.*no such queue"), ("StallingSpout", 'answer "next".*for the queue')],
)
def test_a_spout_that_dies_or_stalls_ends_the_run(monkeypatch, name, message):
    impatient(monkeypatch)
    topology = sg.Topology("broken")
    spout = ShellSpout(component(name), schema=N)
    collect(topology.spout("in", spout))
    with pytest.raises(sg.BoltError, match=f'(?s)spout "in".*{message}'):
        topology.run(device="cpu")


def impatient(patch):
    """A short timeout, but for the handshake, which a loaded machine may be slow over."""
    start = Subprocess.__init__

    def started(self, command, *arguments):
        start(self, command, *arguments)
        object.__setattr__(command, "timeout_us", 2_000_000)

    patch.setattr(Subprocess, "__init__", started)


@pytest.mark.parametrize(
    ("name", "conf"), [("Split", {}), ("Unanchored", {}), ("NeverAcks", {"topology.acker.executors": 0})]
)
def test_emitted_tuples_keep_their_event_time(name, conf):
    columns = {"line": ["a b", "c", "", "d e f"], "ts": [1_000, 2_500, 3_000, 2_000]}
    topology, lines = source(columns, event_time="ts", max_delay="1s")
    words = topology.bolt("split", ShellBolt(component(name), schema=WORD, conf=conf), lines)
    out = collect(words.window(sg.tumbling("1s")).aggregate(n=sg.count()))
    topology.run(device="cpu")
    assert bag(out) == {(1_000, 2_000, 2): 1, (2_000, 3_000, 4): 1}


@pytest.mark.parametrize(("name", "tick_every"), [("Batching", "50ms"), ("Tickless", None)])
def test_held_tuples_hold_the_watermark_and_are_out_before_a_checkpoint_or_a_move(name, tick_every):
    topology = sg.Topology("held")
    schema = pa.schema({"word": pa.string(), "ts": pa.int64()})
    words = topology.spout("in", Pushed(schema), event_time="ts", max_delay="0s")
    counts = topology.bolt("count", ShellBolt(component(name), schema=COUNT, tick_every=tick_every), words)
    collect(counts.key_by("word").window(sg.tumbling("1s")).aggregate(n=sg.col("count").sum()))
    job = Harness(topology, device="cpu")
    job.push("in", {"word": ["a", "a"], "ts": [100, 200]})
    job.push("in", {"word": ["b"], "ts": [5_000]})
    job.checkpoint()
    job.crash()
    job.restore()
    job.push("in", {"word": ["c"], "ts": [6_000]})
    job.rebalance({"count": 2})
    job.push("in", {"word": ["c"], "ts": [6_500]})
    job.finish()
    assert sorted(rows(job.output("out"))) == [(0, 1_000, "a", 2), (5_000, 6_000, "b", 1), (6_000, 7_000, "c", 2)]


def test_a_last_tick_comes_at_the_end():
    topology, words = source({"word": ["a", "b", "a"]})
    bolt = ShellBolt(component("CountOnTicks"), schema=COUNT, conf={"topology.tick.tuple.freq.secs": 3600})
    out = collect(topology.bolt("count", bolt, words))
    topology.run(device="cpu")
    assert bag(out) == {("a", 2): 1, ("b", 1): 1}


def test_values_come_back_as_they_went_in_a_batch_larger_than_the_pipes():
    at = pa.array([datetime(2024, 3, 1, 1, 2, 3, 456789, UTC), None], pa.timestamp("us", "UTC"))
    columns = {"at": at, "big": [(1 << 63) - 1, None], "tags": [["end", "\nend\n"], []], "s": [{"x": 0.1}, None]}
    table = pa.concat_tables([pa.table(columns)] * 2000).combine_chunks()
    topology, given = source(table)
    out = collect(topology.bolt("echo", ShellBolt(component("Echo")), given))
    topology.run(device="cpu")
    assert out.table().to_pylist() == table.to_pylist()


class Stamp(TupleBolt):
    schema = pa.schema({"n": pa.int64(), "task": pa.int64()})

    def open(self, ctx):
        self.task = ctx.task

    def execute(self, row, out):
        out.emit([row["n"], self.task])


def test_streams_direct_emits_task_ids_and_logs(caplog):
    caplog.set_level("INFO", "streamgpu.shell")
    topology, numbers = source({"n": range(6)})
    routed = topology.bolt("router", ShellBolt(component("Router"), outputs={"picked": N, "notes": LINE}), numbers)
    direct = collect(topology.bolt("direct", Stamp(), routed.output("picked").direct_grouping(), parallelism=3))
    plain, notes = collect(routed, "plain"), collect(routed.output("notes"), "notes")
    topology.run(device="cpu")
    assert sorted(rows(direct)) == [(n, n % 3) for n in range(6)] and rows(plain) == [(n,) for n in range(6)]
    assert bag(notes) == {("test router in/default ['plain']",): 6}
    assert ("streamgpu.shell", 30, "router[0]: routed 5") in caplog.record_tuples
    assert ("streamgpu.shell", 20, "router[0]: got 5") in caplog.record_tuples


def test_a_failed_tuple_is_sent_again_and_then_ends_the_run():
    def run(numbers):
        topology, given = source({"n": numbers})
        out = collect(topology.bolt("flaky", ShellBolt(component("Flaky")), given))
        topology.run(device="cpu")
        return sorted(rows(out))

    assert run(range(50)) == [(n,) for n in range(50)]
    with pytest.raises(sg.BoltError, match=r"(?s)failed the tuple \[-1\] on each of 3 tries.*cannot take -1"):
        run([0, -1])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "exited with code 1.*no such key"),
        ("is killed", "killed by signal 9.*last words"),
        ("stalls", "nor answered a heartbeat within 2s.*last words"),
        ("babbles", "other than a message.*hello"),
        ("emits text", 'emitted {"n": "one"}'),
        ("emits two", "one value for each of n"),
        ("emits elsewhere", '"other", which is not among its outputs='),
        ("emits directly", "task 7, which does not read"),
    ],
)
def test_a_bolt_that_goes_wrong_ends_the_run_and_leaves_no_process(tmp_path, monkeypatch, fault, message):
    if fault == "stalls":
        impatient(monkeypatch)
    topology, given = source({"n": [1]})
    topology.bolt(
        "faulty", ShellBolt(component("Faulty"), conf={"fault": fault, "pids": str(tmp_path / "pids")}), given
    )
    with pytest.raises(sg.BoltError, match=f'(?s)bolt "faulty": its subprocess.*{message}'):
        topology.run(device="cpu")
    wait_until(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize(
    ("command", "timeout", "message"),
    [
        (["no-such-program"], "30s", "cannot be started"),
        ("sh -c 'echo no module >&2; exit 3'", "30s", "exited with code 3.*no module"),
        ("sleep 600", "100ms", "did not answer the handshake"),
        (component("NeverAcks"), "30s", "acked none of 1 tuples.*topology.acker.executors"),
    ],
)
def test_a_command_that_is_no_component_is_named(monkeypatch, command, timeout, message):
    impatient(monkeypatch)
    topology, given = source({"line": ["a"]})
    topology.bolt("shell", ShellBolt(command, timeout=timeout), given)
    with pytest.raises(sg.BoltError, match=f"(?s){message}"):
        topology.run(device="cpu")


def test_a_stalled_subprocess_does_not_outlive_a_killed_job(tmp_path):
    pids = tmp_path / "pids"
    script = f"""
from streamgpu.operators import ShellBolt
from tests.harness import source
topology, given = source({{"n": [1]}})
conf = {{"fault": "stalls", "pids": {str(pids)!r}}}
topology.bolt("faulty", ShellBolt({list(map(str, component("Faulty")))}, conf=conf, timeout="1h"), given)
topology.run(device="cpu")
"""
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        try:
            wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
            assert all(map(is_running, pids.read_text().split()))
        finally:
            job.kill()
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": []}, "a program and its arguments"),
        ({"conf": {"a": object()}}, "JSON can hold"),
        ({"conf": {"topology.tick.tuple.freq.secs": "1"}}, "whole number"),
        ({"outputs": {"default": N}}, "go in schema="),
        ({"env": {"A": 1}}, "names to strings"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(sg.TopologyError, match=message):
        ShellBolt(**{"command": "true"} | arguments)
