"""Values that Arrow's defaults would read wrongly, or not at all."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout
from tests.harness import collect, rows, source


def read(folder, column, type=None, **options):
    pq.write_table(pa.table({"v": column}), folder / "in.parquet", **options)
    topology = sg.Topology("read")
    stream = topology.spout("in", FileSpout(folder / "in.parquet", schema=type and pa.schema({"v": type})))
    good, bad = collect(stream), collect(stream.rejected, "bad")
    topology.run()
    return good.table()["v"].to_pylist(), rows(bad)


def test_a_far_int96_timestamp_does_not_wrap(tmp_path):
    times = [datetime(9999, 12, 31), datetime(1, 1, 2)]
    assert read(tmp_path, times, use_deprecated_int96_timestamps=True, store_schema=False) == (times, [])


def test_a_float_too_large_for_its_column_is_rejected(tmp_path):
    good, [(payload, _, reason)] = read(tmp_path, [1e300, 0.5], pa.float32())
    assert (good, json.loads(payload)) == ([0.5], {"v": 1e300})
    assert "does not convert" in reason


def test_text_that_is_not_utf8_is_rejected(tmp_path):
    good, [(_, origin, reason)] = read(tmp_path, pa.array([b"a", b"\xff"]).view(pa.string()))
    assert (good, origin[-2:], reason) == (["a"], ":2", 'column "v": its text is not UTF-8')


def test_row_groups_may_have_more_values_than_their_dictionarys_index_type(tmp_path):
    small = pa.dictionary(pa.int8(), pa.string())
    column = pa.chunked_array([pa.array([f"{group}-{n}" for n in range(100)], small) for group in range(3)])
    assert read(tmp_path, column, row_group_size=100) == (column.to_pylist(), [])


def test_a_misspelt_field_in_a_list_is_refused_and_a_subset_is_not(tmp_path):
    column = [[{"a": 1, "b": 2}]]
    assert read(tmp_path, column, pa.list_(pa.struct({"a": pa.int64()}))) == ([[{"a": 1}]], [])
    with pytest.raises(sg.ConnectorError, match=r'no column "v\.c"'):
        read(tmp_path, column, pa.list_(pa.struct({"c": pa.int64()})))


def test_csv_refuses_an_extension_type_at_once(tmp_path):
    _, stream = source({"id": pa.array([b"0" * 16], pa.uuid())})
    with pytest.raises(sg.TopologyError, match='CSV cannot hold column "id"'):
        stream.sink("out", FileSink(tmp_path, format="csv"))


def test_text_is_read_by_the_parser_of_every_format(tmp_path):
    texts = ["2024-07-01 23:30:00", "01/Jul/2024:21:30:00 +0000", None, "soon"]
    good, bad = read(tmp_path, texts, pa.timestamp("ms", "Europe/Paris"))
    assert ([time and time.isoformat() for time in good], len(bad)) == (["2024-07-01T23:30:00+02:00"] * 2 + [None], 1)
    assert read(tmp_path, pa.array(["t", "no"]).dictionary_encode(), pa.bool_()) == ([True, False], [])


def test_integers_that_are_all_in_another_unit_are_no_timestamps(tmp_path):
    with pytest.raises(sg.ConnectorError, match="looks like seconds"):
        read(tmp_path, [1709674442, 1709674443], pa.timestamp("ms"))
    assert read(tmp_path, [0, 864_000_000], pa.timestamp("ms")) == ([datetime(1970, 1, 1), datetime(1970, 1, 11)], [])
