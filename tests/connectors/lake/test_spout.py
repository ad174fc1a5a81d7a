import json
import shutil
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from typer.testing import CliRunner

import streamgpu as sg
from streamgpu.cli.main import app
from streamgpu.connectors import DeltaSink, DeltaSpout, MemorySink
from streamgpu.devices.cpu import HOST
from tests.connectors.lake.readers import Delta, numbers
from tests.harness import wait_until


def append(path, rows, **options):
    write_deltalake(path, pa.table(rows), mode="append", **options)


def drain(spout, position=None, polls=1000):
    """Return the rows that are there now, and the position after them."""
    partition, decoder, rows = spout.open("log", position), spout.make_decoder(spout.schema), []
    while polls and (chunk := partition.poll(1)) is not None:
        rows += [row for part in decoder.decode(chunk, HOST).parts() for row in part.batch.to_arrow(HOST).to_pylist()]
        polls -= 1
    return rows, json.loads(json.dumps(partition.position()))


def ns(rows):
    return sorted(row["n"] for row in rows)


def collected(path, **options):
    return sg.Topology("read").spout("table", DeltaSpout(path)).collect(device="cpu", **options)


def test_a_snapshot_and_its_commits_have_the_same_rows(tmp_path):
    path = tmp_path / "a table #1"
    parts = {"p": ["a/b c%20", None], "day": [date(2024, 1, 2), None], "flag": [True, False]}
    parts |= {"at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC)] * 2, "price": [Decimal("1.50")] * 2}
    first, second = pa.table({"n": [1, 2], "s": [{"a": 1}] * 2, **parts}), {"n": [3, 4], "s": [{"a": 1, "b": [2]}] * 2}
    second = pa.table({**second, **parts, "added": ["x", "y"]})
    DeltaTable.create(path.as_uri(), first.schema, partition_by=list(parts))
    start = drain(DeltaSpout(path, follow=True))[1]
    assert collected(path).num_rows == 0
    append(path.as_uri(), first)
    append(path.as_uri(), second, schema_mode="merge")
    expected = [row | {"s": {"a": 1, "b": None}, "added": None} for row in first.to_pylist()] + second.to_pylist()
    assert sorted(drain(DeltaSpout(path, follow=True), start)[0], key=lambda row: row["n"]) == expected
    DeltaTable(path.as_uri()).delete("n = 2")
    assert collected(path).sort_by("n").to_pylist() == [row for row in expected if row["n"] != 2]


def test_it_resumes_from_any_position_and_compaction_adds_nothing(tmp_path):
    append(tmp_path, numbers(0, 1))
    append(tmp_path, numbers(2))
    seen, position = drain(DeltaSpout(tmp_path, follow=True), polls=1)
    append(tmp_path, numbers(3, 4))
    DeltaTable(tmp_path).optimize.compact()
    append(tmp_path, numbers(5))
    for _ in range(7):
        rows, position = drain(DeltaSpout(tmp_path, follow=True), position, polls=1)
        seen += rows
    assert ns(seen) == list(range(6))


def test_a_bounded_job_takes_up_new_commits_when_it_is_run_again(tmp_path):
    def copy():
        topology = sg.Topology("copy")
        topology.spout("in", DeltaSpout(tmp_path / "in")).sink("out", DeltaSink(tmp_path / "out"))
        topology.run(device="cpu", checkpoint=tmp_path / "store", at_end="suspend")
        return Delta(tmp_path / "out").numbers()

    append(tmp_path / "in", numbers(1))
    append(tmp_path / "in", numbers(2))
    assert copy() == copy() == [1, 2]
    append(tmp_path / "in", numbers(3))
    assert copy() == [1, 2, 3]


@pytest.mark.parametrize("has_feed", ["true", "false"])
def test_updates_stop_it_unless_it_reads_changes(tmp_path, has_feed):
    rows = {"n": [1, 2, 3], "p": ["a", "a", "b"]}
    append(tmp_path, rows, partition_by="p", configuration={"delta.enableChangeDataFeed": has_feed})
    plain, changing = DeltaSpout(tmp_path, follow=True), DeltaSpout(tmp_path, follow=True, changes=True)
    start, (changes, position) = drain(plain)[1], drain(changing)
    table = DeltaTable(tmp_path)
    table.update({"n": "n + 10"}, predicate="n = 1")
    table.delete("p = 'b'")
    append(tmp_path, {"n": [2], "p": ["a"]})
    with pytest.raises(sg.ConnectorError, match=r"Version 1 .* updates or deletes"):
        drain(plain, start)
    with pytest.raises(sg.ConnectorError, match="changes=False"):
        drain(changing, start)
    left = Counter()
    for row in changes + drain(changing, position)[0]:
        left[row["n"], row["p"]] += {"insert": 1, "retract": -1}[row["_op"]]
    assert left == Counter(Delta(tmp_path).read().rows())


@pytest.mark.slow
def test_a_job_keeps_up_with_a_changing_table(tmp_path):
    append(tmp_path, numbers(1, 2, 3), configuration={"delta.enableChangeDataFeed": "true"})
    topology = sg.Topology("mirror")
    topology.spout("in", DeltaSpout(tmp_path, follow=True, changes=True)).sink("out", sink := MemorySink())
    job = topology.start(device="cpu")
    try:
        wait_until(lambda: ns(sink.current().to_pylist()) == [1, 2, 3])
        DeltaTable(tmp_path).update({"n": "7"}, predicate="n = 2")
        wait_until(lambda: ns(sink.current().to_pylist()) == [1, 3, 7])
    finally:
        job.stop()
        job.wait()


def test_what_is_gone_is_an_error(tmp_path):
    append(tmp_path, numbers(1))
    spout = DeltaSpout(tmp_path, follow=True)
    position = drain(spout)[1]
    append(tmp_path, numbers(2))
    table = DeltaTable(tmp_path)
    table.optimize.compact()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(sg.ConnectorError, match="VACUUM"):
        drain(spout, position)
    Delta(tmp_path).maintain()
    with pytest.raises(sg.ConnectorError, match="lost version 1"):
        drain(spout, position)
    waiting = spout.open("log", drain(spout)[1])
    assert waiting.poll(1) is None
    shutil.rmtree(tmp_path)
    append(tmp_path, numbers(1))
    for attempt in lambda: waiting.poll(1), lambda: drain(DeltaSpout(tmp_path), position):
        with pytest.raises(sg.ConnectorError, match="replaced by another"):
            attempt()


def test_what_it_would_misread_is_refused(tmp_path):
    with pytest.raises(sg.ConnectorError, match="no Delta table"):
        DeltaSpout(tmp_path)
    with pytest.raises(sg.TopologyError, match="for an escape"):
        DeltaSpout(tmp_path / "a%20b")
    append(tmp_path / "mapped", numbers(1), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(sg.ConnectorError, match="column mapping"):
        DeltaSpout(tmp_path / "mapped")
    append(path := tmp_path / "vectors", numbers(*range(40)), configuration={"delta.enableDeletionVectors": "true"})
    rows, position = drain(changing := DeltaSpout(path, follow=True, changes=True))
    assert len(rows) == 40
    # deltalake writes no deletion vector, so this commit is made by hand.
    add = json.loads((path / f"_delta_log/{0:020}.json").read_text().splitlines()[-1])["add"]
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 40, "cardinality": 6}
    actions = {"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}
    (path / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    for attempt in lambda: collected(path), lambda: drain(changing, position):
        with pytest.raises(sg.ConnectorError, match="deletion vectors"):
            attempt()


def test_the_command_line_reads_a_table(tmp_path):
    append(tmp_path, numbers(1, 2))
    DeltaTable(tmp_path).delete("n = 1")
    assert CliRunner().invoke(app, ["peek", str(tmp_path)]).output == '{"n":2}\n'
    assert '"n": pa.int64()' in CliRunner().invoke(app, ["schema", str(tmp_path)]).output
