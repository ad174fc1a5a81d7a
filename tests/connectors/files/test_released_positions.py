"""Positions that release 2c71e00 stored part of the way through a file. Never make them again: mend the reader."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamgpu.connectors import FileSpout
from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.prefix_digest import PrefixDigest
from tests.connectors.files.driver import read
from tests.connectors.files.follower import SCHEMA, append

LINES = "".join(f'{{"n":{n}}}\n' for n in range(6))
ROWS = "n,s\n" + "".join(f"{n},x\n" for n in range(6))
ARRAY = json.dumps([{"n": n} for n in range(6)], indent=1)
TITLED = ("Sales\n\n" + ROWS).replace(",", ";")
# Each has its content, the count of rows that had been read, and the release's "at" and "mark".
STORED = {
    "lines.json": (LINES.encode(), 2, {"offset": 16}, [16, 2102437852]),
    "marked.json": (LINES.replace("\n", "\r\n").encode("utf-8-sig"), 2, {"offset": 21}, [21, 235797292]),
    "wide.json": (LINES.encode("utf-16"), 2, {"offset": 16}, [98, 2279901896]),
    "mac.json": (LINES.replace("\n", "\r").encode(), 2, {"offset": 16}, [48, 1136049961]),
    "array.json": (ARRAY.encode(), 1, {"offset": 11, "reframed": True}, [98, 1197328918]),
    "packed.json.gz": (gzip.compress(LINES.encode(), 0, mtime=0), 2, {"offset": 16}, [71, 2783053900]),
    "plain.csv": (ROWS.encode(), 3, {"offset": 16, "line": 5}, [16, 4244320533]),
    "titled.csv": (TITLED.encode(), 3, {"offset": 23, "line": 7, "first_line": 4}, [23, 224854918]),
    "wide.csv": (ROWS.replace("\n", "\r\n").encode("utf-16"), 2, {"offset": 15, "line": 4}, [72, 2162712104]),
    "mac.csv": (ROWS.replace("\n", "\r").encode(), 3, {"offset": 16, "line": 5}, [28, 3873188261]),
}
FOLLOWED = {
    "log.json": ('{"n":0}\n{"n":1}\n{"n"', ":2}\n", {"offset": 16, "line": 3}, [16, 2102437852], [8, 2222750628]),
    "log.csv": (
        "s;n\nx;0\nx;1\nx",
        ";2\n",
        {"offset": 12, "line": 4, "header": ["s", "n"], "delimiter": ";"},
        [12, 1114435393],
        [8, 754029526],
    ),
}


def rest_of(path, at, mark):
    status = path.stat()
    entry = {"at": at, "mark": mark, "done": False, "inode": status.st_ino, "device": status.st_dev}
    spout, name = FileSpout(path, schema=SCHEMA), str(path.resolve())
    restored = spout.restore_positions({name: ({name: entry | {"modified_ns": status.st_mtime_ns}}, False)})
    return read(spout, position=restored[name][0]).table["n"].to_pylist()


@pytest.mark.parametrize("name", STORED)
def test_a_text_file_is_read_on_from_the_next_row(tmp_path, name):
    content, rows_read, at, mark = STORED[name]
    (tmp_path / name).write_bytes(content)
    assert rest_of(tmp_path / name, at, mark) == list(range(rows_read, 6))


def test_a_parquet_file_is_read_on_from_the_next_row(tmp_path):
    pq.write_table(pa.table({"n": range(6)}), path := tmp_path / "a.parquet", row_group_size=4)
    mark = PrefixDigest.of(File(str(path)), path.stat().st_size)  # Its bytes change with pyarrow's version.
    assert rest_of(path, {"row": 3}, list(mark)) == [3, 4, 5]


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_followed_file_is_read_on_from_its_half_written_line(tmp_path, follow, name):
    start, rest, at, mark, lead = FOLLOWED[name]
    (path := tmp_path.resolve() / name).write_text(start)
    status, follower = path.stat(), follow(path)
    file = {"path": str(path), "inode": status.st_ino, "device": status.st_dev, "size": len(start), "gzipped": False}
    file |= {"mark": mark, "lead": lead, "at": at, "ended": False}
    position = {"files": [file], "modified": status.st_mtime_ns, "searching": False}
    follower.crash()
    follower._saved = json.dumps({str(path): [position, False]}), 0, 0
    append(path, rest)
    assert follower.start().run() == [2]
