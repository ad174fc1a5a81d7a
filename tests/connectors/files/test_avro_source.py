"""Avro container files, as fastavro writes them."""

import io
import os
import random
from unittest import mock

import pyarrow as pa
import pytest

from streamgpu.connectors import FileSpout
from streamgpu.core.errors import ConnectorError
from tests.connectors.files.driver import assert_resumes_anywhere, read
from tests.connectors.files.follower import append

FIELDS = {"n": "long", "s": ["null", "string"], "tags": {"type": "array", "items": "long"}}
ROWS = [{"n": n, "s": f"row {n:03}" if n % 4 else None, "tags": [n] * (n % 3)} for n in range(60)]
MARKER = b"sixteen bytes!!!"


def write_zstandard(encoder, block, level):
    """fastavro would need one more library. As Java's frames do, these do not state their size."""
    with pa.CompressedOutputStream(out := pa.BufferOutputStream(), "zstd") as stream:
        stream.write(block)
    encoder.write_bytes(out.getvalue().to_pybytes())


def container(rows=ROWS, fields=FIELDS, codec="null", block_bytes=100, **aliases):
    members = [{"name": name, "type": type, "aliases": aliases.get(name, [])} for name, type in fields.items()]
    out, schema = io.BytesIO(), {"type": "record", "name": "Row", "fields": members}
    writing = pytest.importorskip("fastavro._write_py")
    with mock.patch.dict(writing.BLOCK_WRITERS, zstandard=write_zstandard):
        writing.writer(out, schema, rows, codec, block_bytes, sync_marker=MARKER)
    return out.getvalue()


def spout_of(tmp_path, data, **options):
    (tmp_path / "a.avro").write_bytes(data)
    return FileSpout(tmp_path, **options)


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_every_codec_is_read_at_any_chunk_size_and_resumes_at_any_block(tmp_path, codec):
    spout = spout_of(tmp_path, container(codec=codec))
    for max_bytes in (1, 1 << 20):
        found = read(spout, max_bytes)
        assert (found.rows, found.nbytes) == (ROWS, spout.total_input_bytes())
        assert found.origins == [f"{tmp_path}/a.avro:record {n + 1}" for n in range(60)]
    assert_resumes_anywhere(spout, 250)


def test_a_bad_value_costs_its_record_alone(tmp_path, stream):

    data = container().replace(b"row 013", b"row \xff13")
    found = read(spout_of(tmp_path, data), stream=stream)
    assert found.rows == ROWS[:13] + ROWS[14:]
    assert [(origin[-9:], "UTF-8" in reason) for origin, _, reason in found.rejected] == [("record 14", True)]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard"])
def test_damage_is_an_error_or_stays_within_its_block(tmp_path, codec):
    whole, draw = container(codec=codec), random.Random(codec)
    first_block, schema = whole.index(MARKER) + len(MARKER), spout_of(tmp_path, whole).schema
    errors, tries = 0, 10 * int(os.environ.get("STREAMGPU_FUZZ", 8))
    for _ in range(tries):
        at = draw.randrange(len(whole))
        damage = draw.choice([b"", bytes([draw.randrange(256)]), b"\xff" * 9 + b"\x01", b"\xfe\xff\xff\xff\x0f"])
        try:
            found = read(spout_of(tmp_path, whole[:at] + damage + whole[at + 1 :], schema=schema), 300)
        except ConnectorError:
            errors += 1
        else:
            assert at < first_block or sum(row not in found.rows for row in ROWS) <= 12
    assert 0 < errors <= tries - (codec == "null")


def test_a_file_that_is_cut_anywhere_but_after_a_block_is_an_error(tmp_path):
    whole = container(ROWS[:12])
    schema = spout_of(tmp_path, whole).schema
    for size in range(1, len(whole), 3):
        if not whole[:size].endswith(MARKER):
            with pytest.raises(ConnectorError, match="ends in the middle"):
                read(spout_of(tmp_path, whole[:size], schema=schema))


def test_a_block_that_expands_far_comes_in_bounded_parts_and_one_past_the_limit_is_refused(tmp_path, monkeypatch):
    rows = [{"s": f"{n:05}" * 2000} for n in range(300)]
    spout = spout_of(tmp_path, container(rows, {"s": "string"}, "deflate", 1 << 20))
    monkeypatch.setattr("streamgpu.connectors.files.avro_format.ceiling_bytes", lambda stream: 200_000)
    found = read(spout)
    assert (found.rows, found.origins[-1][-10:]) == (rows, "record 300")
    assert max(batch.nbytes for batch in found.batches) <= 200_000
    monkeypatch.setattr("streamgpu.formats.avro.container.MAX_BLOCK_BYTES", 500_000)
    with pytest.raises(ConnectorError, match="once decompressed"):
        read(spout)
    monkeypatch.undo()
    with pytest.raises(ConnectorError, match="limit of 256 MiB"):
        read(spout_of(tmp_path, container([]) + b"\x02\xfe\xff\xff\xff\x0f"))


def test_a_field_is_found_by_the_alias_that_the_newest_writer_gives(tmp_path):
    (tmp_path / "b.avro").write_bytes(container([{"new": 2}], {"new": "long"}, new=["old"]))
    spout = spout_of(tmp_path, container([{"old": 1}], {"old": "int"}), schema=pa.schema({"new": pa.int64()}))
    assert read(spout).rows == [{"new": 1}, {"new": 2}]


def test_a_file_is_followed_block_by_block(tmp_path, follow):
    data, follower = container(codec="deflate"), follow(tmp_path)
    for start in range(0, len(data), 70):
        append(tmp_path / "a.avro", data[start : start + 70])
        follower.run(1)
        follower.suspend()
        follower.start()
    assert follower.run() == list(range(60))
