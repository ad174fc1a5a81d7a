"""Text logs, and what JSON lines share with them: line ends, holes and compression."""

import bz2
import gzip
import lzma
import os
import random

import pyarrow as pa
import pytest

from streamgpu.connectors import FileSpout
from streamgpu.core.errors import ConnectorError, TopologyError
from tests.connectors.files.driver import assert_resumes_anywhere, read
from tests.connectors.files.follower import append

LINE = pa.schema({"line": pa.string()})
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def spout_of(tmp_path, data, name="a.log", **options):
    (tmp_path / name).write_bytes(data)
    return FileSpout(tmp_path / name, format="text", **options)


def expected(data, limit):
    """Return the good lines by their numbers, and the bad ones, as Python splits and decodes them."""
    good, bad = {}, []
    for number, line in enumerate((line.lstrip(b"\0") for line in data.splitlines()), 1):
        if len(line) > limit or line.decode(errors="ignore").encode() != line:
            bad.append((number, line[:limit]))
        elif line:
            good[number] = line.decode()
    return good, bad


@pytest.mark.parametrize("seed", range(int(os.environ.get("STREAMGPU_FUZZ", 8))))
def test_any_bytes_give_the_lines_that_python_finds_at_any_chunk_size(tmp_path, seed):
    draw = random.Random(seed)
    pieces = [b"\n", b"\n", b"\r", b"\r\n", b"a", b" ", b"\0", "é€😀".encode(), b"x" * 31, b"x" * 33]
    pieces += [b"\xff", b"\xe2\x82", b"\xed\xa0\x80", b"\x0b\x0c\xc2\x85"] * (seed % 2)
    data = b"first\n" + b"".join(draw.choices(pieces, k=400))
    good, bad = expected(data, 70)
    spout = spout_of(tmp_path, CODECS["gz"](data) if seed % 4 == 3 else data, max_record_bytes=70)
    for max_bytes in (1, draw.randrange(2, 200), 1 << 20):
        found = read(spout, max_bytes)
        assert (found.table["line"].to_pylist(), found.lines, found.bad) == (list(good.values()), list(good), bad)
    assert_resumes_anywhere(spout, 400)


def test_a_line_that_is_not_utf8_costs_that_line_alone_unless_bytes_or_an_encoding_are_asked_for(tmp_path, stream):
    data = b"a\ncaf\xe9\n\nb"
    found = read(spout_of(tmp_path, data), stream=stream)
    assert (found.rows, found.bad) == ([{"line": "a"}, {"line": "b"}], [(2, b"caf\xe9")])
    assert "encoding=" in found.reasons[0]
    assert read(spout_of(tmp_path, data, encoding="cp1252"), stream=stream).rows[1] == {"line": "café"}
    assert read(spout_of(tmp_path, data, schema=pa.schema({"line": pa.binary()}))).rows[1] == {"line": b"caf\xe9"}
    with pytest.raises(TopologyError, match='one column, "line"'):
        spout_of(tmp_path, data, schema=pa.schema({"text": pa.string()}))


def test_a_last_line_that_is_continued_after_it_was_read_is_an_error(tmp_path):
    spout = spout_of(tmp_path, b"a\nb")
    position = read(spout).marks[-1][0]
    assert read(spout_of(tmp_path, b"a\nb\r\nc\n"), position=position).origins == [f"{tmp_path}/a.log:3"]
    with pytest.raises(ConnectorError, match="has been continued"):
        read(spout_of(tmp_path, b"a\nbc\n"), position=position)


@pytest.mark.parametrize("codec", CODECS)
def test_every_compression_is_read_through_its_frames_and_is_an_error_if_cut_short(tmp_path, codec):
    text = b"".join(b'{"n":%d}\n' % n for n in range(60))
    data = CODECS[codec](text[:101]) + CODECS[codec](text[101:])
    path = tmp_path / f"a.jsonl.{codec}"
    path.write_bytes(data)
    assert read(FileSpout(tmp_path)).table["n"].to_pylist() == list(range(60))
    assert_resumes_anywhere(FileSpout(path, format="text"), 150)
    for size in (12, len(data) - 20, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ConnectorError, match=r"truncated|damaged"):
            read(FileSpout(path, format="text"))


@pytest.mark.parametrize("codec", ["gz", "zst"])
def test_a_log_is_followed_through_a_rotation_that_compresses_it(tmp_path, follow, codec):
    path = tmp_path / "app.log"
    follower = follow(tmp_path, schema=None, format="text")
    append(path, "a\r\nb\rhal")
    assert follower.run() == ["a", "b"]
    follower.suspend()
    (tmp_path / f"app.log.1.{codec}").write_bytes(CODECS[codec](path.read_bytes() + b"f\nc\n"))
    path.unlink()
    append(path, "d\n")
    assert follower.start().run() == ["a", "b", "half", "c", "d"]
    assert [origin.partition(":")[2] for origin in follower.origins] == ["1", "2", "3", "4", "1"]


@pytest.mark.parametrize(
    ("format", "header", "record"), [("text", "", "%d\n"), ("json", "", '{"n":%d}\n'), ("csv", "n\n", "%d\n")]
)
def test_the_hole_that_copytruncate_leaves_is_passed_over(tmp_path, follow, format, header, record):
    path = tmp_path / "app.log"
    with path.open("w") as writer:  # Not for appending, so it keeps its offset.
        print(header, *(record % n for n in range(50)), sep="", end="", file=writer, flush=True)
        follower = follow(path, schema=None, format=format, max_record_bytes=40)
        follower.run()
        os.truncate(path, 0)
        for n in (50, 51):
            print(record % n, end="", file=writer, flush=True)
            follower.run()
    assert (list(map(int, follower.seen)), follower.rejected) == (list(range(52)), [])


def test_a_closed_json_record_needs_no_line_end_and_is_read_once(tmp_path, follow):
    follower = follow(tmp_path)
    for text, seen in [('{"n":0}\n{"n":1,"s":{}', 1), ("}", 2), ("\n", 2), ('{"n":2}', 3), ('{"n":', 3), ("3}\r\n", 4)]:
        append(tmp_path / "a.jsonl", text)
        assert follower.run() == list(range(seen))
        follower.suspend()
        follower.start()
    assert (follower.rejected, follower.origins[-2]) == ([], "a.jsonl:3")


def test_a_last_line_of_text_is_waited_for_unless_its_file_was_finished_and_then_moved_in(tmp_path, follow, caplog):
    follower = follow(tmp_path, schema=LINE, format="text")
    append(tmp_path / "a.log", "a\nhalf")
    append(tmp_path / ".b.log", "b\nlast")
    os.utime(tmp_path / ".b.log", (1e9, 1e9))
    (tmp_path / ".b.log").rename(tmp_path / "b.log")
    assert sorted(follower.run(15)) == ["a", "b", "last"]
    [message] = caplog.messages
    assert 'a.log" has long ended in half a record' in message
