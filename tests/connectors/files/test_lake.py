"""Partitioned output, as DuckDB and Polars read it."""

import csv
import datetime as dt
import os
import time
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout, MemorySpout
from streamgpu.connectors.files import sink as sinks
from streamgpu.core.errors import ConnectorError, DataError, TopologyError
from tests.connectors.files.driver import opened, read, write


def folders(root):
    return sorted({str(path.parent.relative_to(root)) for path in root.rglob("part-*")})


def test_a_null_partition_is_written_and_counted(tmp_path, duck):
    topology = sg.Topology("lake")
    rows = topology.spout("in", MemorySpout(pa.table({"k": ["x", None], "n": [1, 2]})))
    rows.sink("out", FileSink(tmp_path, partition_by="k"))
    assert topology.run(device="cpu").rows_written == 2
    assert folders(tmp_path) == ["k=__HIVE_DEFAULT_PARTITION__", "k=x"]
    assert duck.sql(f"FROM '{tmp_path}/**/*.parquet' SELECT k, n ORDER BY n").fetchall() == [("x", 1), (None, 2)]


@pytest.mark.parametrize("type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_any_value_names_a_folder_and_reads_back(tmp_path, duck, type):
    polars = pytest.importorskip("polars")
    values = ["007", "", None, "NULL", "../..", "a/b=c", "50% é", "a\\b\n", ".", "007"]
    table = pa.table({"n": range(10), "k": pa.array(values, type), "m": [None, -1] * 5})
    write(FileSink(out := tmp_path / "out", partition_by=["k", "m"]), table, batch_rows=3)
    expected = list(zip(*table.to_pydict().values(), strict=True))
    assert os.listdir(tmp_path) == ["out"] and {name.count("/") for name in folders(out)} == {1}
    assert duck.sql(f"FROM '{out}/**/*.parquet' SELECT n, k, m ORDER BY n").fetchall() == expected
    assert polars.read_parquet(out).sort("n").rows() == expected
    assert sorted(tuple(row.values()) for row in read(FileSpout(out)).rows) == expected


@pytest.mark.parametrize("type", [pa.timestamp("ms", "Asia/Tokyo"), pa.int64()])
@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("year", ["t_year=1969", "t_year=2024"]),
        ("month", ["t_month=1969-12", "t_month=2024-02"]),
        ("day", ["t_date=1969-12-31", "t_date=2024-02-29"]),
        ("hour", ["t_date=1969-12-31/t_hour=23", "t_date=2024-02-29/t_hour=20"]),
    ],
)
def test_time_is_floored_in_utc(tmp_path, type, unit, expected):
    late = int(dt.datetime(2024, 2, 29, 20, 59, tzinfo=dt.UTC).timestamp() * 1000)
    table = pa.table({"t": pa.array([-1, late], pa.int64()).cast(type), "k": ["a", "a"]})
    write(FileSink(tmp_path, partition_time="t", partition_unit=unit, partition_by="k"), table)
    assert folders(tmp_path) == [name + "/k=a" for name in expected]


def test_the_folders_that_duckdb_writes_give_columns(tmp_path, duck):
    rows = """(VALUES (1, '007', -5, date '2024-02-29', true), (2, '7', NULL, NULL, false), (3, NULL, 0, NULL, true),
        (4, 'a/b é', 0, NULL, NULL)) rows(n, code, i, day, flag) SELECT n, code, i::BIGINT i, day, flag"""
    duck.sql(f"COPY (FROM {rows}) TO '{tmp_path}/out' (FORMAT parquet, PARTITION_BY (code, i, day, flag))")
    assert pq.read_schema(next(tmp_path.rglob("*.parquet"))).names == ["n"]
    expected = pa.table(duck.sql(f"FROM {rows}"))
    assert read(FileSpout(tmp_path / "out")).table.sort_by("n") == expected
    assert read(FileSpout(tmp_path / "out/code=007")).table["code"].to_pylist() == ["007"]
    narrow = pa.schema({"i": pa.int8(), "code": pa.dictionary(pa.int32(), pa.string())})
    assert read(FileSpout(tmp_path / "out/code=007", schema=narrow)).rows == [{"i": -5, "code": "007"}]
    with pytest.raises(ConnectorError, match=r'column "code" the value "a/b é", which does not convert to int64'):
        read(FileSpout(tmp_path / "out", schema=pa.schema({"code": pa.int64()})))


def test_many_partitions_take_few_files_and_little_memory(tmp_path, monkeypatch, duck):
    monkeypatch.setattr(sinks, "HELD_BYTES", 200_000)
    monkeypatch.setattr(sinks, "MAX_OPEN_FILES", 4)
    sink = opened(FileSink(tmp_path, partition_by="k"), pa.schema({"k": pa.int64(), "n": pa.int64()}))
    before = len(os.listdir("/dev/fd")), pa.total_allocated_bytes()
    for start in range(0, 60_000, 1000):
        sink.write(pa.record_batch({"k": [n % 20 for n in range(1000)], "n": range(start, start + 1000)}))
        assert len(os.listdir("/dev/fd")) <= before[0] + 4 and pa.total_allocated_bytes() < before[1] + 400_000
    sink.commit(sink.prepare(0))
    sink.close()
    assert len(list(tmp_path.rglob("*.parquet"))) == 5 * 20
    assert duck.sql(f"FROM '{tmp_path}/*/*.parquet' SELECT count(*), count(DISTINCT n)").fetchall() == [
        (60_000, 60_000)
    ]
    assert pq.read_table(tmp_path / "k=7")["n"].to_pylist() == list(range(7, 60_000, 20))


def test_rows_that_wait_for_their_partition_appear_by_their_age(tmp_path, monkeypatch, duck):
    polars, now = pytest.importorskip("polars"), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(sinks, "HELD_BYTES", 20)
    batch = pa.record_batch({"k": [1, 2]})
    sink = opened(FileSink(tmp_path, partition_by="k", max_file_age="10s"), batch.schema)
    sink.write(batch)
    now[0] = 9.0
    sink.on_tick()
    assert folders(tmp_path) == []
    now[0] = 10.0
    sink.on_tick()
    sink.write(batch), sink.write(batch)
    assert list(tmp_path.glob(".pending-*/*"))
    assert duck.sql(f"FROM '{tmp_path}/**/*.parquet' ORDER BY k").fetchall() == [(1,), (2,)]
    assert polars.read_parquet(f"{tmp_path}/**/*.parquet").rows() == [(1,), (2,)]
    sink.close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"partition_by": "kk"}, TopologyError, 'Did you mean "k"'),
        ({"partition_by": "a/b"}, TopologyError, "cannot name a folder"),
        ({"partition_time": "k"}, TopologyError, "not a timestamp"),
        ({"partition_time": "t"}, TopologyError, "also a column"),
        ({"partition_time": "t", "partition_unit": "1d"}, TopologyError, '"day" or "hour"'),
        ({"partition_by": "k"}, DataError, "too long to name a folder"),
    ],
)
def test_what_cannot_be_partitioned_says_why(tmp_path, options, error, message):
    table = pa.table({"k": ["é" * 50], "t": [dt.datetime(2024, 1, 1)], "t_date": [1], "a/b": [1]})
    with pytest.raises(error, match=message):
        write(FileSink(tmp_path, **options), table)


@pytest.mark.parametrize("escape", [True, False])
def test_csv_text_is_no_formula_unless_asked(tmp_path, escape):
    formulas, others = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["a=b", "-5.5", "+1415", "-", "", " a"]
    table = pa.table({"=name": ["first", *formulas, *others], "n": [-1] * 13})
    write(FileSink(tmp_path, format="csv", **({} if escape else {"escape_formulas": False})), table[1:])
    with next(tmp_path.iterdir()).open(newline="") as file:
        texts, numbers = zip(*csv.reader(file), strict=True)
    assert list(texts) == [*("'" * escape + text for text in ["=name", *formulas]), *others]
    assert set(numbers) == {"n", "-1"}


def test_nothing_unseen_hides_a_formula(tmp_path):
    unseen = [chr(code) for code in range(1, 0x10000) if unicodedata.category(chr(code)) in ("Zs", "Zl", "Zp", "Cc")]
    unseen += [*"\u00ad\u034f\u200b\u200e\u202e\u2060\u2800\u3164\ufe0f\ufeff\U000e0020", "\n \u00a0"]
    formulas = [start + sign + "A1" for start in unseen for sign in "=+-@"] + ["\uff1dA1"]
    others = ["\nA1", "\u00a0A1=1", "é=1", "中=1"]
    for number, text in enumerate([formulas, *([each] for each in (formulas[36], formulas[-2], *others))]):
        table = pa.table({"\n=name": text, "again": pa.array(text).dictionary_encode()})
        write(FileSink(tmp_path / str(number), format="csv"), table)
        with open(*(tmp_path / str(number)).iterdir(), newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        assert (header[0], rows) == ("'\n=name", [2 * ["'" * (each not in others) + each] for each in text])
