import csv
import errno
import glob
import json
import os
import subprocess
import sys
import time
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamgpu.connectors.files import FileSink, FileSpout
from streamgpu.core.errors import ConnectorError, TopologyError
from tests.connectors.files.driver import opened, read, write
from tests.harness import source

every_format = pytest.mark.parametrize("format", ["json", "csv", "parquet"])

MIXED = pa.table(
    {
        "n": [2**63 - 1, -(2**63), None, 0, 2**63 - 1],
        "small": pa.array([1, -128, 127, None, 0], pa.int8()),
        "x": [0.1, None, -1e300, 5.0, 1 / 3],
        'a "text", quoted': ['say "hi",\nthen', "", None, "NA", "é\r"],
        "flag": [True, False, None, True, True],
        "at": pa.array([datetime(2024, 1, 1, 7, 34, 0, 5, UTC)] * 4 + [None], pa.timestamp("us", "UTC")),
        "day": [date(1969, 12, 31), None] + [date(2024, 2, 29)] * 3,
    }
)
NUMBERS = pa.table({"n": np.random.default_rng(0).integers(1 << 62, size=20_000)})


def files(folder):
    return sorted(glob.glob(f"{folder}/*"))


@every_format
@pytest.mark.parametrize("table", [MIXED, MIXED.select([3]), MIXED.select([0])], ids=["mixed", "text", "number"])
def test_a_spout_reads_back_what_was_written(tmp_path, format, table):
    write(FileSink(tmp_path / "new" / "out", format=format), table, 2)
    assert len(os.listdir(tmp_path / "new" / "out")) == 1
    assert read(FileSpout(tmp_path, schema=table.schema)).table.equals(table)


@pytest.mark.parametrize(
    ("format", "reader"),
    [("json", "read_json(?)"), ("csv", "read_csv(?, allow_quoted_nulls = false)"), ("parquet", "read_parquet(?)")],
)
@pytest.mark.slow
def test_duckdb_reads_it_and_never_sees_an_unfinished_file(tmp_path, format, reader):
    duckdb = pytest.importorskip("duckdb")
    write(FileSink(tmp_path, format=format), MIXED)
    running = opened(FileSink(tmp_path, format=format), MIXED.schema)
    running.write(MIXED.to_batches()[0])
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("set timezone = 'UTC'")
    assert database.sql("select count(*) from glob(?)", params=[f"{tmp_path}/*"]).fetchall() == [(1,)]
    found = pa.table(database.sql(f"from {reader}", params=[f"{tmp_path}/*"]))
    assert found.cast(MIXED.schema).equals(MIXED)
    running.close()


@every_format
def test_files_roll_by_size_and_sort_in_writing_order_across_runs(tmp_path, format):
    sink = FileSink(tmp_path, format=format, max_file_bytes=10_000)
    write(sink, NUMBERS, 7000)
    first = files(tmp_path)
    assert len(first) > 10
    assert all(10_000 <= os.path.getsize(file) < 22_000 for file in first[:-1])
    write(sink, NUMBERS.slice(0, 3000))
    assert files(tmp_path)[: len(first)] == first
    found = read(FileSpout(tmp_path, ordered=True)).table
    assert found.equals(pa.concat_tables([NUMBERS, NUMBERS.slice(0, 3000)]))


@every_format
def test_files_roll_by_the_age_of_their_first_row(tmp_path, format, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    sink = opened(FileSink(tmp_path, format=format, max_file_age="10s"), NUMBERS.schema)
    counts = []
    for now[0], writes in [(50, False), (60, True), (69, True), (69.9, False), (70, False), (500, False)]:
        sink.write(NUMBERS.to_batches(5)[0]) if writes else sink.on_tick()
        counts.append(len(files(tmp_path)))
    assert counts == [0, 0, 0, 0, 1, 1]
    assert read(FileSpout(tmp_path)).records == 10
    sink.close()


@every_format
def test_a_prepared_file_is_published_once_even_by_another_sink(tmp_path, format):
    sink = opened(FileSink(tmp_path, format=format), MIXED.schema)
    sink.write(MIXED.to_batches()[0])
    prepared = sink.prepare(1)
    sink.write(MIXED.to_batches()[0])
    sink.abort()
    sink.close()
    assert files(tmp_path) == []
    for _ in range(2):
        FileSink(tmp_path, format=format).commit(prepared)
    assert read(FileSpout(tmp_path, schema=MIXED.schema)).table.equals(MIXED)


@every_format
def test_no_rows_or_an_abort_leave_nothing(tmp_path, format):
    sink = FileSink(tmp_path, format=format)
    write(sink, pa.Table.from_batches([], MIXED.schema))
    opened(sink, MIXED.schema).write(MIXED.to_batches()[0])
    sink.abort()
    sink.close()
    assert os.listdir(tmp_path) == []


def test_sinks_that_share_a_folder_overwrite_nothing(tmp_path):
    sinks = [opened(FileSink(tmp_path), MIXED.schema) for _ in range(2)]
    for sink in sinks:
        sink.write(MIXED.to_batches()[0])
        sink.commit(sink.prepare(0))
        sink.close()
    assert len(pq.read_table(tmp_path)) == 2 * len(MIXED)


def test_small_batches_make_large_row_groups_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("streamgpu.formats.parquet.writer.ROW_GROUP_BYTES", 64_000)
    write(FileSink(tmp_path), NUMBERS, 100)
    metadata = pq.read_metadata(*files(tmp_path))
    assert [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)] == [8000, 8000, 4000]


def test_the_rejected_stream_is_writable_in_every_format(tmp_path):
    payloads = [b"caf\xe9", "é".encode(), b"", None]
    table = pa.table({"payload": payloads, "origin": ["a:1"] * 4})
    for format in ("json", "csv", "parquet"):
        write(FileSink(tmp_path / format, format=format), table)
    assert pq.read_table(tmp_path / "parquet").equals(table)
    with open(*files(tmp_path / "json"), encoding="utf-8") as file:
        assert [json.loads(line)["payload"] for line in file] == ["caf\uefe9", "é", "", None]
    with open(*files(tmp_path / "csv"), encoding="utf-8") as file:
        assert [row["payload"] for row in csv.DictReader(file)] == ["caf\\xe9", "é", "", ""]


@pytest.mark.parametrize(
    ("format", "type"),
    [
        ("csv", pa.list_(pa.int8())),
        ("csv", pa.struct({"a": pa.int8()})),
    ],
)
def test_a_type_that_the_format_cannot_hold_is_refused(format, type):
    with pytest.raises(TopologyError, match='column "odd"'):
        FileSink("unused", format=format).check(pa.schema({"n": pa.int8(), "odd": type}))


@pytest.mark.parametrize(
    "arguments", [{"format": "xml"}, {"max_file_bytes": "1MB"}, {"max_file_age": 5}, {"if_exists": "overwrite"}]
)
def test_mistakes_in_the_call(arguments):
    with pytest.raises(TopologyError, match=next(iter(arguments))):
        FileSink("unused", **arguments)


@pytest.mark.parametrize("folder", ["file", "file/out"])
def test_a_folder_that_cannot_be_made_is_an_error_at_the_start(tmp_path, folder):
    (tmp_path / "file").touch()
    with pytest.raises(ConnectorError, match=r"Cannot write to folder .*Not a directory"):
        opened(FileSink(tmp_path / folder), MIXED.schema)


FULL_DISK = """
import resource, sys, numpy as np, pyarrow as pa
from streamgpu.connectors.files import FileSink
from streamgpu.core.errors import ConnectorError
from tests.connectors.files.driver import write
table = pa.table({"n": np.random.default_rng(0).integers(1 << 62, size=20_000)})
write(FileSink(sys.argv[1] + "/compile", format="json"), table)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for format in ("json", "csv", "parquet"):
    sink = FileSink(sys.argv[1] + "/out", format=format)
    try:
        write(sink, table, 100)
    except ConnectorError as error:
        print(error)
    sink.abort()
    sink.close()
"""


@pytest.mark.slow
def test_a_disk_that_takes_no_more_is_one_error_and_leaves_nothing(tmp_path, pytestconfig):
    command = [sys.executable, "-c", FULL_DISK, tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    message = f'Cannot write to folder "{tmp_path}/out": {os.strerror(errno.EFBIG)}.\n'
    assert (done.stdout, done.stderr, os.listdir(tmp_path / "out")) == (3 * message, "", [])


def test_csv_spells_a_time_that_is_beyond_arrows_years(tmp_path):
    times = pa.array([1_700_000_000_000_000, None, 0], pa.timestamp("ms", "UTC"))
    topology, stream = source({"at": times, "day": pa.array([20_000_000, None, 0], pa.date32())})
    stream.sink("out", FileSink(tmp_path, format="csv"))
    topology.run()
    [file] = tmp_path.glob("*.csv")
    far, missing, epoch = list(csv.reader(file.read_text().splitlines()))[1:]
    assert far[0].lstrip("+").startswith(str(np.datetime64(1_700_000_000_000, "s")))
    assert far[1].lstrip("+") == str(np.datetime64(20_000_000, "D"))
    assert (missing, epoch[1]) == (["", ""], "1970-01-01")
