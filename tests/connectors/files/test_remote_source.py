"""A FileSpout on an S3 server on loopback."""

import gzip
import pickle
import socket

import pyarrow as pa
import pyarrow.fs
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, MemorySink
from tests.checkpoints.test_remote import assert_no_secret, only_loopback, port, uri, uri_of  # noqa: F401
from tests.connectors.files.driver import assert_resumes_anywhere, read
from tests.connectors.files.test_drift import FORMATS, save

# ruff: noqa: F811

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


def put(uri, name, data):
    system, root = pyarrow.fs.FileSystem.from_uri(uri)
    with system.open_output_stream(f"{root}/{name}", compression=None) as out:
        out.write(data)


def within(uri, path):
    return uri.replace("?", f"/{path}?")


@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_reads_as_it_does_on_disk(tmp_path, uri, format):
    for name, rows in {"k=a b/1": [{"n": 1}], "k=c/2": [{"n": 2.5, "s": "x"}], "_tmp/3": [{"n": 3}]}.items():
        save(tmp_path / f"{name}.{format}", rows)
        put(uri, f"{name}.{format}", (tmp_path / f"{name}.{format}").read_bytes())
    spout = pickle.loads(pickle.dumps(FileSpout(uri)))
    found = read(spout)
    assert found.rows == [{"n": 1, "s": None, "k": "a b"}, {"n": 2.5, "s": "x", "k": "c"}]
    assert found.rows == read(FileSpout(tmp_path.as_uri())).rows
    assert found.nbytes == spout.total_input_bytes()
    assert "hunter2" not in repr((spout, spout.partitions(), found.origins, found.marks))
    for path in (f"k=a b/1.{format}", "k=a*", f"**/1.{format}"):
        assert read(FileSpout(within(uri, path))).rows == [{"n": 1, "k": "a b"}]


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_large_object_is_read_in_pieces_and_resumes(uri, pack):
    lines = [f"line {n}" for n in range(40_000)]
    put(uri, "a.log", pack("\n".join(lines).encode()))
    spout = FileSpout(uri, format="text")
    assert read(spout, 50_000).table["line"].to_pylist() == lines
    assert_resumes_anywhere(spout, 150_000)


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(uri):
    put(uri, "a.log", b"line\n" * 100_000)
    spout = FileSpout(uri, format="text")
    partition = spout.open(*spout.partitions(), None)
    partition.poll(1000)
    put(uri, "a.log", b"other\n" * 100_000)
    with pytest.raises(sg.ConnectorError, match="was replaced"):
        list(iter(lambda: partition.poll(100_000), None))


def test_a_nightly_job_reads_only_new_objects_and_refuses_a_changed_one(tmp_path, uri):
    def run():
        topology, sink = sg.Topology("nightly"), MemorySink()
        topology.spout("in", FileSpout(uri, format="text")).sink("out", sink)
        topology.run(checkpoint=tmp_path, at_end="suspend", device="cpu")
        return sink.table()["line"].to_pylist()

    put(uri, "1.log", b"a\n")
    assert run() == ["a"]
    put(uri, "1.log", b"a\n")
    put(uri, "2.log", b"b\n")
    assert run() == ["b"]
    put(uri, "2.log", b"changed\n")
    with pytest.raises(sg.ConnectorError, match="replaced since the checkpoint"):
        run()


def test_a_follower_reads_each_object_as_it_appears(uri):
    spout = FileSpout(uri, schema=pa.schema({"n": pa.int64()}), follow=True)
    put(uri, "0.jsonl", b'{"n":0}')
    batches = sg.Topology("follow").spout("in", spout).batches(device="cpu")
    assert next(batches).to_pylist() == [{"n": 0}]
    put(uri, "1.tmp", b"half")
    put(uri, "1.jsonl", b'{"n":1}')
    assert next(batches).to_pylist() == [{"n": 1}]
    batches.close()


def test_what_cannot_be_read_is_an_error_with_no_secret(uri, port):
    put(uri, "table/_delta_log/0.json", b"{}")
    put(uri, "table/day=1/a.parquet", b"")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for path, message in [
            (within(uri, "table"), "DeltaSpout"),
            (within(uri, "absent"), "No such file"),
            (uri_of(port, "no-such-bucket/a"), "Cannot read"),
            (uri_of(closed.getsockname()[1], "bucket/a"), "retry_for="),
        ]:
            with pytest.raises(sg.ConnectorError, match=message) as caught:
                FileSpout(path, retry_for="1ms")
            assert_no_secret(caught.value)
