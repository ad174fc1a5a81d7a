"""Appends, to either format."""

import time
import uuid
from datetime import UTC, date, datetime
from datetime import time as time_of_day

import cloudpickle
import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg import transforms
from pyiceberg.catalog.sql import SqlCatalog

import streamgpu as sg
from streamgpu.connectors import IcebergSink, MemorySink, MemorySpout
from streamgpu.connectors.lake import writers
from tests.connectors.lake.readers import MOMENT, TYPED, Delta, Iceberg, numbers, opened, run


@pytest.fixture(params=[Delta, Iceberg])
def lake(request, tmp_path):
    return request.param(tmp_path / "table")


def test_every_type_that_the_format_holds_is_written(lake):
    typed = TYPED | ({"clock": (pa.time32("s"), time_of_day(1, 2))} if isinstance(lake, Iceberg) else {})
    columns = {name: pa.array([value, None], type) for name, (type, value) in typed.items()}
    columns["id"] = pa.array([uuid.UUID(int=5).bytes, None], pa.uuid())
    run(lake.sink(), columns)
    expected = {name: value for name, (_, value) in typed.items()} | {"id": uuid.UUID(int=5).bytes}
    found = lake.read().to_dicts()
    if isinstance(tags := found[0]["tags"], list):
        found[0]["tags"] = {entry["key"]: entry["value"] for entry in tags}
    assert found == [expected, dict.fromkeys(expected)]


@pytest.mark.parametrize("type", [pa.duration("s"), pa.null(), pa.decimal256(39, 0), pa.list_(pa.struct([]))])
def test_any_other_type_is_refused_as_the_topology_is_built(lake, type):
    stream = sg.Topology("job").spout("in", MemorySpout(pa.table({"odd": pa.nulls(1, type)})))
    with pytest.raises(sg.TopologyError, match='no type for column "odd'):
        stream.sink("out", lake.sink())
    assert not lake.path.exists()


def test_partitions_and_bounds_let_a_reader_skip_only_the_right_files(lake, monkeypatch):
    monkeypatch.setattr(writers, "MAX_OPEN_FILES", 2)
    places = ["a/b c%20", None, "null", "é" * 300]
    rows = pl.DataFrame({"n": range(40)}).with_columns(
        place=pl.Series(places * 10),
        day=pl.Series([date(1969, 12, 31), date(2024, 1, 1)]).gather([n // 20 for n in range(40)]),
        at=pl.from_epoch(pl.col("n") * 1_000_001, "us").dt.replace_time_zone("UTC"),
        text=pl.col("n").cast(pl.String),
    )
    with opened(lake.sink(partition_by=["place", "day"]), rows.to_arrow().schema, buffer_bytes=3000) as sink:
        sink.write(*rows.to_arrow().to_batches())
        sink.commit(sink.prepare(1))
    assert lake.read().sort("n").equals(rows)
    for name, value in rows.row(36, named=True).items():
        for condition in pl.col(name) == value, pl.col(name) >= value:
            assert lake.scan().filter(condition).collect().sort("n").equals(rows.filter(condition))
    assert not lake.orphans()


def test_a_commit_is_made_once_whoever_repeats_it_and_whatever_came_between(lake):
    with opened(lake.sink()) as first:
        first.write(numbers(1))
        first.commit(first.prepare(1))
        first.commit(idle := first.prepare(2))
        first.write(numbers(2))
        owed = first.prepare(3)
        first.write(numbers(3))
        first.prepare(4)  # No checkpoint comes to hold it.
    assert (idle, lake.commits(), lake.numbers()) == (b"", 1, [1])
    with opened(lake.sink()) as second:
        second.commit(owed)
        second.abort()
    assert (lake.numbers(), lake.orphans()) == ([1, 2], [])
    lake.maintain()
    with opened(lake.sink()) as third:
        third.commit(owed)
    assert lake.numbers() == [1, 2]


@pytest.mark.parametrize("rival", ["repeats the commit", "appends", "compacts"])
def test_a_rival_may_commit_after_the_marker_has_been_read(lake, monkeypatch, rival):
    with opened(lake.sink()) as stale, opened(lake.sink()) as other:
        for checkpoint in 1, 2:
            stale.write(numbers(checkpoint))
            stale.commit(stale.prepare(checkpoint))
        stale.write(numbers(3))
        owed, append = stale.prepare(3), stale._table.append

        def overtaken(*arguments):
            monkeypatch.undo()
            if rival == "compacts":
                lake.compact()
            elif rival == "appends":
                other.write(numbers(4))
                other.commit(other.prepare(1))
            else:
                other.commit(owed)
            append(*arguments)

        monkeypatch.setattr(stale._table, "append", overtaken)
        stale.commit(owed)
    assert lake.numbers() == [1, 2, 3, 4][: 3 + (rival == "appends")]


def test_a_lost_file_is_an_error(lake):
    with opened(lake.sink()) as sink:
        sink.write(numbers(1))
        owed = sink.prepare(1)
        next(lake.path.glob(".pending*/*")).unlink()
        with pytest.raises(sg.ConnectorError, match="is gone"):
            sink.commit(owed)


def test_a_second_run_does_not_double_the_table(lake):
    run(lake.sink(), numbers(1, 2))
    lake.maintain()
    with pytest.raises(sg.TopologyError, match="earlier run's output"):
        run(lake.sink(), numbers(1, 2))
    run(lake.sink(if_exists="append"), numbers(1, 2))
    assert lake.numbers() == [1, 1, 2, 2]
    run(lake.sink(if_exists="replace"), numbers(3))
    assert lake.numbers() == [3]
    run(lake.sink(if_exists="replace"), numbers())
    assert lake.numbers() == []


@pytest.mark.slow
def test_restores_and_several_tasks(lake, tmp_path):
    def upto(stop, tasks=1, if_exists="fail", **options):
        options |= {"checkpoint": tmp_path / "store", "at_end": "suspend", "keep_checkpoints": 9, "batch_rows": 1}
        return run(lake.sink(if_exists=if_exists), numbers(*range(stop)), tasks, **options).checkpoint

    early = upto(6, tasks=3)
    assert (lake.commits(), lake.numbers()) == (1, list(range(6)))
    upto(7, if_exists="replace")  # The job has begun, so it has nothing to replace.
    with pytest.raises(sg.TopologyError, match="after the checkpoint"):
        upto(8, restore_from=early)
    upto(8, if_exists="append", restore_from=early)
    upto(9, tasks=2)
    assert (lake.numbers(), lake.orphans()) == (sorted([*range(9), 6]), [])


def test_with_no_checkpoints_an_endless_input_is_committed_by_the_clock(lake):
    with opened(lake.sink(commit_every="1ms"), job_id=None) as sink:
        sink.write(numbers(1))
        time.sleep(0.002)
        sink.on_tick()
        sink.write(numbers(2))
        sink.abort()
    assert (lake.numbers(), lake.orphans()) == ([1], [])


def test_an_existing_table_gains_columns_or_refuses(lake):
    run(lake.sink(), {"n": [1], "old": ["x"], "s": [{"a": 1, "b": 2}]})
    run(lake.sink(if_exists="append"), {"new": [[0.5]], "s": [{"b": 3}], "n": pa.array([2], pa.int8())})
    assert lake.read().sort("n").rows() == [(1, "x", {"a": 1, "b": 2}, None), (2, None, {"a": None, "b": 3}, [0.5])]
    for rows, options, message in [
        ({"n": ["1"], "more": [1]}, {}, 'column "n" as int64'),
        ({"N": [1]}, {}, 'spells "N" as "n"'),
        ({"s": [{"c": 1}]}, {}, 'no field "s.c"'),
        ({"n": [1], "old": ["y"]}, {"partition_by": "old"}, "partitioned by nothing"),
    ]:
        with pytest.raises(sg.TopologyError, match=message):
            run(lake.sink(if_exists="append", **options), rows)
    assert lake.read().shape == (2, 4)


def test_a_folder_of_other_files_is_left_alone(lake):
    lake.path.mkdir()
    (lake.path / "mine.parquet").touch()
    with pytest.raises(sg.TopologyError, match="Choose an empty folder"):
        run(lake.sink(), numbers(1))
    assert [path.name for path in lake.path.iterdir()] == ["mine.parquet"]


def test_rows_that_a_table_cannot_hold_are_rejected(tmp_path):
    lake, topology = Delta(tmp_path), sg.Topology("job")
    DeltaTable.create(tmp_path, pa.schema([pa.field("n", pa.int8(), False), ("p", pa.string())]), partition_by=["p"])
    rows = topology.spout("in", MemorySpout(pa.table({"n": [1, 300, None, 2], "p": ["a", "a", "a", ""]})))
    rows.sink("out", lake.sink()).rejected.sink("bad", bad := MemorySink())
    topology.run(device="cpu")
    assert lake.read().rows() == [(1, "a")]
    assert [reason.split()[-1] for reason in bad.table()["reason"].to_pylist()] == ["hold", "forbids", "null"]


def test_a_delta_table_with_rules_that_would_be_broken_is_refused(tmp_path):
    write_deltalake(tmp_path / "mapped", numbers(1), configuration={"delta.columnMapping.mode": "name"})
    write_deltalake(tmp_path / "checked", numbers(1))
    DeltaTable(tmp_path / "checked").alter.add_constraint({"positive": "n > 0"})
    for name, message in ("mapped", "column mapping"), ("checked", "CHECK"):
        with pytest.raises(sg.TopologyError, match=message):
            run(Delta(tmp_path / name).sink(), numbers(-1))


def test_iceberg_refuses_an_updating_stream(tmp_path):
    stream = sg.Topology("job").spout("in", MemorySpout(pa.table(numbers(1)))).as_changelog(key="n")
    with pytest.raises(sg.TopologyError, match="updating"):
        stream.sink("out", IcebergSink(tmp_path))


@pytest.mark.slow
def test_iceberg_in_a_catalog(tmp_path):
    properties = {"name": "lake", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}"}
    times = [datetime(1969, 12, 31, 23, 59, tzinfo=UTC), MOMENT]
    units = {name: getattr(transforms, f"{name}Transform")() for name in ("Year", "Month", "Day", "Hour")}
    rows = pa.table({"n": [0, 1]} | dict.fromkeys(units, times))
    run(IcebergSink("sales.orders", catalog=properties), rows[:1], parallelism=3)
    catalog = SqlCatalog(**properties)
    with catalog.load_table("sales.orders").update_spec() as spec:
        for name, transform in units.items():
            spec.add_field(name, transform)
    run(cloudpickle.loads(cloudpickle.dumps(IcebergSink("sales.orders", catalog=catalog, if_exists="append"))), rows)
    table = catalog.load_table("sales.orders")
    assert sorted(pl.scan_iceberg(table).collect()["n"]) == [0, 0, 1]
    expected = {
        tuple(each.transform(table.schema().find_type(name))(at) for name, each in units.items()) for at in times
    }
    files = [task.file for task in table.scan().plan_files() if task.file.spec_id]
    assert {tuple(file.partition[n] for n in range(4)) for file in files} == expected
    assert "commit.retry.num-retries" not in table.properties


def test_an_iceberg_folder_keeps_few_snapshots_and_mends_its_hint(tmp_path):
    lake = Iceberg(tmp_path)
    with opened(lake.sink(keep_snapshots=2)) as sink:
        for n in range(1, 6):
            sink.write(numbers(n))
            sink.commit(owed := sink.prepare(n))
        (tmp_path / "metadata/version-hint.text").write_text("1")  # As a kill just after a commit leaves it.
        sink.commit(owed)
    assert (lake.numbers(), lake.commits(), len(list(tmp_path.glob("metadata/snap-*")))) == ([1, 2, 3, 4, 5], 2, 2)
