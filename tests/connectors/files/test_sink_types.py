"""A FileSink writes whatever a stream can carry, and a FileSpout reads the same rows back."""

import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout, MemorySink, MemorySpout
from tests.columns.test_nested import ARRAYS
from tests.connectors.files.driver import read, write

WITH_NULL_ENTRY = pa.array(["a", None, "b"]).dictionary_encode("encode")
UUIDS = pa.array([b"0" * 16, None, b"1" * 16], pa.uuid())
AWKWARD = {
    "null entry": WITH_NULL_ENTRY,
    "null entry in a list": pa.ListArray.from_arrays([0, 1, 1, 3], WITH_NULL_ENTRY),
    "null entry in a struct": pa.StructArray.from_arrays([WITH_NULL_ENTRY], ["a"]),
    "null entry in a map": pa.MapArray.from_arrays([0, 1, 1, 3], ["x", "y", "z"], WITH_NULL_ENTRY),
    "dictionary of lists": pa.DictionaryArray.from_arrays([0, None, 1], pa.array([[1], []])),
    "dictionary of uuids": pa.DictionaryArray.from_arrays([0, 1, 2], UUIDS),
    "extension of a view": pa.ExtensionArray.from_storage(
        pa.json_(pa.string_view()), pa.array(["1", None, "2"], pa.string_view())
    ),
    "list of size 0": pa.array([[], None, []], pa.list_(pa.int64(), 0)),
    "nothing": pa.nulls(3),
    "half": pa.array(np.array([1, 2, 1], np.float16)),
    "bytes": pa.array([b"\xff", None, b""]),
}


def run(table, sink):
    topology = sg.Topology("copy")
    topology.spout("in", MemorySpout(table, batch_rows=2)).sink("out", sink)
    topology.run(device="cpu")


def values(folder, format):
    paths = list(folder.rglob("part-*"))
    if format == "parquet":
        rows = [row for path in paths for row in pq.ParquetFile(path).read().to_pylist()]
    else:
        rows = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    return [row["v"] for row in sorted(rows, key=lambda row: row["n"])]


@pytest.mark.parametrize("name", [*AWKWARD, *ARRAYS])
def test_any_type_is_written_alone_beside_a_partition_and_as_one(tmp_path, name):
    column = (ARRAYS | AWKWARD)[name]
    table = pa.table({"v": column, "n": range(len(column)), "k": np.arange(len(column)) % 2})
    for format in ("parquet", "json"):
        found = []
        for by in ([], ["k"], ["v"]):
            run(table, FileSink(folder := tmp_path / f"{format}{by}", format=format, partition_by=by))
            found.append(values(folder, format))
        assert len(found[0]) == len(column) and len(set(map(repr, found))) == 1
        if format == "parquet" and name in AWKWARD:
            assert found[0] == column.to_pylist()


def test_csv_refuses_a_dictionary_of_what_it_cannot_hold(tmp_path):
    with pytest.raises(sg.TopologyError, match='CSV cannot hold column "v"'):
        run(pa.table({"v": AWKWARD["dictionary of uuids"]}), FileSink(tmp_path, format="csv"))


@pytest.mark.parametrize(
    ("column", "folder"),
    [
        (pa.array([0.5, None]), "0.5"),
        (pa.array([Decimal("-1.50"), None]), "-1.50"),
        (pa.array([dt.datetime(2024, 2, 29, 20), None], pa.timestamp("s", "Asia/Tokyo")), "2024-02-29%2020%3A00%3A00Z"),
        (UUIDS[:2], "30303030-3030-3030-3030-303030303030"),
        (pa.array([b"../\xff", None]), "..%2F%FF"),
        (pa.array([["a/"], None]), "%5B%22a%2F%22%5D"),
    ],
)
def test_a_partitions_folder_spells_its_value(tmp_path, column, folder):
    run(table := pa.table({"v": column}), FileSink(tmp_path, partition_by="v"))
    assert {path.name for path in tmp_path.iterdir()} == {f"v={folder}", "v=__HIVE_DEFAULT_PARTITION__"}
    assert sorted(read(FileSpout(tmp_path)).rows, key=lambda row: row["v"] is None) == table.to_pylist()


def test_parquet_has_only_the_encodings_that_every_reader_knows(tmp_path):
    numbers = np.arange(5000)
    table = pa.table({"id": numbers, "at": numbers.astype("M8[ms]"), "few": numbers % 7, "text": numbers.astype(str)})
    write(FileSink(tmp_path), table := table.append_column("ratio", [numbers / 3]))
    file = pq.ParquetFile(*tmp_path.iterdir())
    found = [set(file.metadata.row_group(0).column(at).encodings) - {"RLE", "PLAIN"} for at in range(5)]
    assert found == [set(), set(), {"RLE_DICTIONARY"}, {"RLE_DICTIONARY"}, set()]
    assert file.read() == table


@pytest.mark.parametrize("inferred", [False, True])
def test_a_csv_row_of_nulls_is_kept_in_a_sinks_file_and_not_in_a_spreadsheets(tmp_path, inferred):
    table = pa.table({"text": [None, "a", None, "", None], "n": [None, 1, None, None, None]})
    schema = None if inferred else table.schema
    write(FileSink(tmp_path, format="csv"), table)
    assert read(FileSpout(tmp_path, schema=schema)).table == table
    assert len(read(FileSpout(tmp_path, schema=schema, skip_empty_rows=True)).rows) == 2
    next(tmp_path.iterdir()).rename(tmp_path / "sheet.csv")
    assert len(read(FileSpout(tmp_path, schema=schema)).rows) == 2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "json", "csv"])
def test_an_updating_stream_is_read_back_as_the_same_rows(tmp_path, format):
    floats = [0.1, 1 / 3, float("nan"), 0.0, None, 1e300, 5e-324, float("-inf"), 2.0]
    money = [Decimal("1.10"), None, Decimal("-0.01"), Decimal("1234567890123456789012.34")]
    texts = ["", None, "NA", "null", " a ", "x\r\ny", '"', "007", "é", "-5", "a,b"]
    log = [{"id": n % 13, "x": floats[n % 9], "money": money[n % 4], "text": texts[n % 11]} for n in range(60)]
    topology = sg.Topology("write")
    changes = topology.spout("log", MemorySpout(pa.Table.from_pylist(log), batch_rows=5)).as_changelog(key="id")
    changes.sink("out", FileSink(tmp_path, format=format, max_file_bytes=1000))
    topology.run(device="cpu")
    assert "retract" in read(FileSpout(tmp_path)).table["_op"].to_pylist()
    for schema in (changes.schema, None):
        topology = sg.Topology("read")
        topology.spout("files", FileSpout(tmp_path, schema=schema)).as_changelog().sink("out", sink := MemorySink())
        topology.run(device="cpu")
        assert repr(sink.current().sort_by("id").to_pylist()) == repr(sorted(log[-13:], key=lambda row: row["id"]))
