import collections
import gzip
import json
import os
import random
import tracemalloc

import pyarrow as pa
import pytest

from streamgpu.connectors.files import FileSpout
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.cpu import HOST
from tests.connectors.files.driver import assert_resumes_anywhere, read

SCHEMA = pa.schema({"n": pa.int64(), "s": pa.string()})


def save(path, data):
    if path.suffix == ".gz":  # In members that split lines, one of them empty, and then padding.
        data = b"".join(map(gzip.compress, [data[:2], b"", data[2:50], data[50:]])) + bytes(9)
    path.write_bytes(data)
    return path


def untidy(seed, count):
    """Return the text, its good rows by line, and its bad lines."""
    rng = random.Random(seed)
    data, good, bad = b"\xef\xbb\xbf", {}, []
    for line in range(1, count + 1):
        row = {"n": line, "s": "é\n" * rng.randrange(20)}
        text = rng.choice([json.dumps(row, ensure_ascii=False).encode()] * 4 + [b"", b"  ", b'{"n":2zz}'])
        if b"zz" in text:
            bad.append((line, text))
        elif text.strip():
            good[line] = row
        data += text + (b"" if line == count and seed % 2 else rng.choice([b"\r\n", b"\n" if text else b"\r", b"\r"]))
    return data, good, bad


@pytest.mark.parametrize("max_bytes", [1, 64, 500, 1 << 20])
@pytest.mark.parametrize(("seed", "name"), [(0, "a.jsonl"), (1, "a.ndjson"), (2, "a.json.gz"), (3, "a.jsonl.gz")])
def test_rows_and_line_numbers_at_any_chunk_size(tmp_path, seed, name, max_bytes):
    data, good, bad = untidy(seed, 60)
    spout = FileSpout(save(tmp_path / name, data), schema=SCHEMA)
    found = read(spout, max_bytes)
    assert (found.rows, found.lines, found.bad) == (list(good.values()), list(good), bad)
    assert found.nbytes == spout.total_input_bytes()


def test_ordered_files_keep_their_own_line_numbers_and_resume_anywhere(tmp_path, stream):
    origins = []
    for seed, name in enumerate(["1.jsonl", "2.jsonl.gz", "3.jsonl", "4.jsonl", "5.jsonl"]):
        data, good, _ = untidy(seed, 0 if name[0] in "35" else 12)
        origins += [f"{tmp_path / name}:{line}" for line in good]
        save(tmp_path / name, data)
    spout = FileSpout(tmp_path, schema=SCHEMA, ordered=True)
    assert len(spout.partitions()) == 1
    assert read(spout, 300, stream=stream).origins == origins
    assert_resumes_anywhere(spout, 100)


def test_a_poll_reads_only_a_probe_and_the_decoder_reads_the_rest_once(tmp_path, monkeypatch):
    path = save(tmp_path / "a.jsonl", b'{"n":1}\n' * 500_000)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    spout = FileSpout(path, schema=SCHEMA)
    partition = spout.open(str(path), None)
    chunks = list(iter(lambda: partition.poll(1 << 20), None))
    assert sum(counts) < 120_000  # With the samples by which it knows the file, and how its keys are spelt.
    counts.clear()
    assert sum(spout.make_decoder(SCHEMA).decode(chunk, HOST).records for chunk in chunks) == 500_000
    assert sum(counts) == path.stat().st_size


@pytest.mark.parametrize("max_bytes", [30, 1 << 20])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_the_limit_on_a_record_is_exact(tmp_path, name, max_bytes):
    fits = b'{"s":"' + b"x" * 92 + b'"}'
    data = b"\r\n".join([fits, fits + b" ", fits + b" " * 9000, b'{"n":4}', fits * 50])
    found = read(FileSpout(save(tmp_path / name, data), schema=SCHEMA, max_record_bytes=100), max_bytes)
    assert (found.lines, found.bad) == ([1, 4], [(2, fits), (3, fits), (5, fits)])
    assert all("100 bytes" in reason for reason in found.reasons)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.slow
def test_a_huge_line_is_not_held(tmp_path, name):
    path = tmp_path / name
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(b"x" * (32 << 20), 1) * 2 + gzip.compress(b'\n{"n":2}\n'))
    else:
        with path.open("wb") as file:
            file.write(b"x")
            file.seek(64 << 20)
            file.write(b'\n{"n":2}\n')
    spout = FileSpout(path, schema=SCHEMA, max_record_bytes=1 << 16)
    read(FileSpout(save(tmp_path / "compile.jsonl", b"{}\nx"), schema=SCHEMA))
    tracemalloc.start()
    found = read(spout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.lines, [(line, len(payload)) for line, payload in found.bad]) == ([2], [(1, 1024)])
    assert peak < 16 << 20


def test_a_gzip_file_that_is_cut_anywhere_or_damaged_is_an_error(tmp_path):
    whole = gzip.compress(b"".join(b'{"n":%d}\n' % n for n in range(20)))
    damaged = [whole[:size] for size in range(2, len(whole))]
    damaged += [whole + whole[:-1], whole + b"junk", whole[:-8] + bytes(4) + whole[-4:]]
    for data in damaged:
        (tmp_path / "a.jsonl.gz").write_bytes(data)
        with pytest.raises(ConnectorError, match=r'a\.jsonl\.gz" is a (truncated|damaged) gzip file'):
            read(FileSpout(tmp_path, schema=SCHEMA))


@pytest.mark.parametrize("change", ["cut short", "replaced"])
def test_a_file_that_changes_under_the_reader_is_an_error(tmp_path, change):
    path = save(tmp_path / "a.jsonl", b'{"n":1}\n' * 10)
    spout = FileSpout(path, schema=SCHEMA)
    chunk = spout.open(str(path), None).poll(1000)
    if change == "replaced":
        save(tmp_path / "b", b'{"n":2}\n' * 10).replace(path)
    else:
        os.truncate(path, 8)
    with pytest.raises(ConnectorError, match=change):
        spout.make_decoder(SCHEMA).decode(chunk, HOST)


def test_resuming_beyond_the_end_is_an_error(tmp_path):
    spout = FileSpout(save(tmp_path / "a.jsonl", b"{}\n{}\n"), schema=SCHEMA)
    position = read(spout).marks[-1][0]
    save(tmp_path / "a.jsonl", b"{}\n")
    with pytest.raises(ConnectorError, match="shorter than the 6 bytes"):
        read(spout, position=position)


def test_a_value_that_contradicts_the_sample_is_rejected_and_says_why(tmp_path):
    found = read(FileSpout(save(tmp_path / "a.jsonl", b'{"n":1}\n' * 30_000 + b'{"n":"x"}\n{"n"\n')))
    assert len(found.lines) == 30_000
    assert ["the schema was inferred" in reason for reason in found.reasons] == [True, False]


def test_earthquakes(shared_data):
    path = shared_data / "earthquakes" / "earthquakes.jsonl"
    rows = read(FileSpout(path), 200_000).rows
    assert rows == [json.loads(line) for line in path.read_text().splitlines()]
    days = collections.Counter(row["properties"]["time"] // 86_400_000 for row in rows)
    assert [days[day] for day in sorted(days)] == [198, 231, 242, 259, 301, 249, 213, 14]


WIDE = pa.schema({f"c{column}": pa.int64() for column in range(30)})


def test_blank_lines_among_wide_rows_take_no_cells(tmp_path, stream):
    row = json.dumps(dict.fromkeys(WIDE.names, 7)).encode() + b"\r\n"
    data = row * 10 + b"\n" * 70_000 + b" \t\r\n" * 9 + b"bad\r\n" + b" " * 999 + b"\n" + row + b"\n"
    spout = FileSpout(save(tmp_path / "a.jsonl", data), schema=WIDE, max_record_bytes=500)
    found = read(spout, stream=stream)
    assert (found.lines, found.rows[-1]) == ([*range(1, 11), 70_022], json.loads(row))
    assert found.bad == [(70_020, b"bad"), (70_021, b" " * 500)]
    assert found.bad == read(spout, 5000).bad
    chunk = spout.open(*spout.partitions(), None).poll(1 << 20)
    assert (chunk.nbytes, spout.make_decoder(WIDE).decode(chunk, stream).batch.rows) == (len(data), 13)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_very_short_lines_come_in_small_chunks(tmp_path, name):
    spout = FileSpout(save(tmp_path / name, b"{}\n" * 100_000), schema=WIDE)
    sizes = [len(batch) for batch in read(spout, 100_000).batches]
    assert sum(sizes) == 100_000
    assert max(sizes) * len(WIDE) < 3 * 100_000


@pytest.mark.parametrize("room", [1, 500])
def test_lines_whose_lists_are_large_together_are_decoded_in_parts(tmp_path, monkeypatch, room):
    lines = [json.dumps({"a": [{"x": n}] + [{}] * n}) if n % 7 else "bad" for n in range(30)]
    (path := tmp_path / "a.json").write_text("\r\n".join(lines))
    spout = FileSpout(path, schema=pa.schema({"a": pa.list_(pa.struct({"x": pa.int64()}))}))
    whole = read(spout)
    monkeypatch.setattr("streamgpu.connectors.files.json_format.list_room", lambda stream: room)
    parts = read(spout)
    assert len(parts.batches) > 7 * len(whole.batches)
    assert (parts.rows, parts.origins, parts.rejected) == (whole.rows, whole.origins, whole.rejected)
