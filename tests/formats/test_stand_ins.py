"""The file sinks write the types that their format has no name for."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

import streamgpu as sg
from streamgpu.connectors import FileSink, MemorySpout
from tests.columns.test_nested import ARRAYS

NOTHING = pa.struct({})


def written(table, folder, format):
    topology = sg.Topology("t")
    topology.spout("rows", MemorySpout(table)).sink("out", FileSink(folder, format=format))
    topology.run()
    (path,) = folder.glob("part*")
    return (
        pq.read_table(path).to_pylist() if format == "parquet" else list(map(json.loads, path.read_text().splitlines()))
    )


def test_parquet(tmp_path):
    table = pa.table(
        {
            "empty": pa.array([[{}], [{}, None], None], pa.list_(NOTHING)),
            "map": pa.array([{}, {"a": {}}, None], pa.map_(pa.string(), NOTHING)),
            "hundreds": pa.array([None, Decimal(1500), None], pa.decimal128(5, -2)),
            "interval": ARRAYS["interval"][2:5],
            "union": ARRAYS["union"][:3],
        }
    )
    assert written(table.slice(1), tmp_path, "parquet") == [
        {
            "empty": [{"_": None}, None],
            "map": [("a", {"_": None})],
            "hundreds": 1500,
            "interval": {"months": 1, "days": 2, "nanoseconds": 4},
            "union": {"0": None, "1": "a"},
        },
        {
            "empty": None,
            "map": None,
            "hundreds": None,
            "interval": {"months": -1, "days": 0, "nanoseconds": 0},
            "union": {"0": None, "1": None},
        },
    ]


def test_json(tmp_path):
    table = pa.table({name: ARRAYS[name] for name in ("uuid", "view", "union")}).slice(1, 2)
    assert written(table, tmp_path, "json") == [
        {"uuid": "02020202-0202-0202-0202-020202020202", "view": [False, True], "union": {"0": None, "1": "a"}},
        {"uuid": None, "view": None, "union": {"0": None, "1": None}},
    ]
