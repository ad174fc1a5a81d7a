import gzip
import os
import pickle
from pathlib import Path

import pyarrow as pa
import pytest

from streamgpu.connectors.files import FileSpout
from streamgpu.core.errors import ConnectorError, TopologyError
from tests.connectors.files.driver import read

SCHEMA = pa.schema({"n": pa.int64()})


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["b.csv", "a[1].csv", "sub/c.CSV", "sub/d.csv", "_SUCCESS", "_x.csv", ".x.csv", "_temporary/e.csv"]:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text("n\n1\n")


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("in", ["a[1].csv", "b.csv", "sub/c.CSV", "sub/d.csv"]),
        ("in/*", ["a[1].csv", "b.csv", "sub/c.CSV", "sub/d.csv"]),
        ("in/**/*.csv", ["a[1].csv", "b.csv", "sub/d.csv"]),
        ("in/a[1].csv", ["a[1].csv"]),
        ("in/_*.csv", ["_x.csv"]),
        ("in/_temporary/*", ["_temporary/e.csv"]),
        ([Path("in/sub"), "in/b.csv", "./in/b.csv"], ["b.csv", "sub/c.CSV", "sub/d.csv"]),
    ],
)
def test_each_file_is_a_partition(tree, path, files):
    spout = FileSpout(path)
    assert spout.partitions() == [os.path.realpath(f"in/{file}") for file in files]
    assert read(spout).origins == [f"in/{file}:2" for file in files]


def test_a_link_back_up_is_not_followed_for_ever(tree):
    os.symlink("..", "in/sub/up")
    assert len(FileSpout("in").partitions()) == 4


def test_each_run_lists_the_files_again_and_a_copy_works(tree):
    spout = FileSpout("in/sub", ordered=True)
    assert read(spout).records == 2
    Path("in/sub/z.csv.gz").write_bytes(gzip.compress(b"n\n2\n"))
    assert read(spout).records == read(pickle.loads(pickle.dumps(spout))).records == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.csv", 'Cannot read "absent.csv": No such file'),
        ("absent", 'Cannot read "absent": No such file'),
        ("in/*.jsonl", "no file matches"),
        ("empty", "the folder has no files"),
        ("pipe.csv", "a pipe or a device"),
        (["in/b.csv", "absent.csv"], "absent.csv"),
    ],
)
def test_a_missing_input_is_found_only_when_it_is_needed(tree, path, message):
    os.mkdir("empty")
    os.mkfifo("pipe.csv")
    spout = FileSpout(path, schema=SCHEMA)
    with pytest.raises(ConnectorError, match=message):
        read(spout)
    with pytest.raises(ConnectorError, match=message):
        FileSpout(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.csv.gz"])
def test_an_empty_file_has_no_rows_and_no_schema(tmp_path, name):
    (tmp_path / name).touch()
    assert read(FileSpout(tmp_path / name, schema=SCHEMA)).records == 0
    with pytest.raises(ConnectorError, match="Give schema="):
        FileSpout(tmp_path / name)


def test_an_unknown_or_mixed_format_points_at_the_users_line(tree):
    Path("in/sub/notes.txt").write_text("n\n5\n")
    spout = FileSpout("in/sub", schema=SCHEMA)
    with pytest.raises(TopologyError, match=r'(?s)format of "in/sub/notes.txt".*spout = FileSpout'):
        read(spout)
    assert read(FileSpout("in/sub/notes.txt", format="csv")).rows == [{"n": 5}]
    Path("in/sub/notes.txt").rename("in/sub/notes.json")
    with pytest.raises(TopologyError, match="one format"):
        FileSpout("in/sub")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": 3}, "must be a path"),
        ({"path": []}, "empty list"),
        ({"path": ["s3://bucket/a.csv", "a.csv"], "follow": True}, "but not both"),
        ({"path": ["a.csv", "b.parquet"]}, "one format"),
        ({"format": "jsonl"}, 'Did you mean "json"'),
        ({"schema": {"n": int}}, "pyarrow schema"),
        ({"schema": pa.schema([("n", pa.int8())] * 2)}, "two columns"),
        ({"follow": True, "ordered": True}, "cannot be ordered"),
        ({"max_record_bytes": 0}, "max_record_bytes"),
    ],
)
def test_mistakes_in_the_call(arguments, message):
    with pytest.raises(TopologyError, match=message):
        FileSpout(**{"path": "a.csv", "schema": SCHEMA} | arguments)
