"""A FileSink on an S3 server on loopback."""

import io
import subprocess
import sys

import cloudpickle
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, MemorySpout
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError, TopologyError, TransientError
from tests.checkpoints.test_remote import assert_no_secret, only_loopback, port, uri, uri_of  # noqa: F401
from tests.connectors.files.driver import write
from tests.connectors.kills import KillTest

# ruff: noqa: F811

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]

TABLE = pa.table({"k": ["x", None, "a/b é", "x"], "n": [1, 2, 3, 4]})


def objects(uri):
    system, root = pyarrow.fs.FileSystem.from_uri(uri)
    found = system.get_file_info(pyarrow.fs.FileSelector(root, recursive=True, allow_not_found=True))
    return {info.path[len(root) + 1 :]: system.open_input_file(info.path).read() for info in found if info.is_file}


def published(uri):
    return pa.concat_tables(pq.read_table(io.BytesIO(data)) for name, data in objects(uri).items() if name[0] != ".")


def started(uri):
    sink = FileSink(uri, partition_by="k")
    sink.open(Context("out", TABLE.schema, job_id="job"))
    return sink


def prepared_by(sink):
    sink.write(TABLE.to_batches()[0])
    return sink.prepare(1)


def test_polars_reads_the_bucket_as_it_is(uri, port):
    polars = pytest.importorskip("polars")
    sink = cloudpickle.loads(cloudpickle.dumps(FileSink(uri, partition_by="k")))
    write(sink, TABLE)
    assert all(name.startswith("k=") and name.endswith(".parquet") for name in objects(uri))
    options = {"aws_endpoint_url": f"http://127.0.0.1:{port}", "aws_allow_http": "true", "aws_region": "us-east-1"}
    options |= {"aws_access_key_id": "someone", "aws_secret_access_key": "anything"}
    frame = polars.read_parquet(sink._label + "/", storage_options=options, credential_provider=None)
    assert frame.sort("n").to_dict(as_series=False) == TABLE.to_pydict()
    assert "hunter2" not in repr(cloudpickle.loads(cloudpickle.dumps(sink)))


def test_a_later_run_commits_once_and_fences_the_earlier(uri):
    first = started(uri)
    owed, never = prepared_by(first), prepared_by(first)
    assert all(name.startswith(".pending-") and name.endswith(".pending") for name in objects(uri))
    second = started(uri)
    second.commit(owed), second.commit(owed), second.abort(), first.commit(owed)
    for step in (lambda: first.commit(never), lambda: prepared_by(first)):
        with pytest.raises(ConnectorError, match="later run of this job has taken over"):
            step()
    first.close(), second.close()
    assert published(uri).sort_by("n") == TABLE and len(objects(uri)) == 3


def test_a_run_outlives_the_expiry_of_its_older_objects(uri):
    started(uri)  # An earlier run's folder is no sign of a takeover.
    sink, (system, root) = started(uri), pyarrow.fs.FileSystem.from_uri(uri)

    def expire():
        for name in objects(uri):
            if name.startswith(sink._pending) and not name.endswith(".parquet.pending"):
                system.delete_file(f"{root}/{name}")

    for _ in range(2):
        expire()
        prepared = prepared_by(sink)
        expire()
        sink.commit(prepared)
    assert sorted(published(uri)["n"].to_pylist()) == sorted(2 * TABLE["n"].to_pylist())


UPLOAD = """
import sys, tempfile, pyarrow as pa
from streamgpu.connectors.files.output.bucket import BucketFolder
from streamgpu.core import object_store
object_store._UNSENT_BYTES = 8 << 20
with tempfile.TemporaryFile() as file:
    file.truncate(60 << 20)
    BucketFolder(object_store.StoreAddress(sys.argv[1]), ".pending-x", True, 0).keep("large", file)
print(pa.default_memory_pool().max_memory())
"""


def test_an_upload_waits_for_the_store(uri):
    """In a process of its own, since Arrow's peak cannot be reset."""
    assert int(subprocess.check_output([sys.executable, "-c", UPLOAD, uri])) < 40 << 20
    system, root = pyarrow.fs.FileSystem.from_uri(uri)
    assert system.get_file_info(f"{root}/.pending-x/large.pending").size == 60 << 20


def test_a_rerun_is_refused_or_replaces(uri):
    def run(table, **options):
        topology = sg.Topology("copy")
        topology.spout("in", MemorySpout(table)).sink("out", FileSink(uri, partition_by="k", **options))
        topology.run(device="cpu")

    run(TABLE)
    with pytest.raises(TopologyError, match="earlier run's output: 3 files") as caught:
        run(TABLE)
    assert_no_secret(caught.value)
    system, root = pyarrow.fs.FileSystem.from_uri(uri)
    system.open_output_stream(f"{root}/.notes").close()
    run(TABLE[:1], if_exists="replace")
    assert published(uri) == TABLE[:1] and len(objects(uri)) == 2


def test_a_prepared_file_that_is_deleted_is_an_error_and_one_that_was_published_is_not(uri):
    sink, (system, root) = started(uri), pyarrow.fs.FileSystem.from_uri(uri)
    sink.commit(taken := prepared_by(sink))
    lost = prepared_by(sink)
    for mark in ("k=x/", ".parquet.pending"):
        system.delete_file(f"{root}/{min(name for name in objects(uri) if mark in name)}")
    later = started(uri)
    later.commit(taken)
    with pytest.raises(ConnectorError, match="it was deleted"):
        later.commit(lost)


def test_a_store_that_falters_is_tried_again(uri):
    sink, failed = started(uri), set()
    system = sink._folder._store._system

    class Faltering:
        def __getattr__(self, name):
            def call(*arguments, **options):
                result = getattr(system, name)(*arguments, **options)
                if name not in failed:
                    failed.add(name)
                    raise OSError("AWS Error NETWORK_CONNECTION")
                return result

            return call

    sink._folder._store._system = Faltering()
    sink.commit(prepared_by(sink))
    assert failed == {"open_output_stream", "get_file_info", "move"}
    assert published(uri).sort_by("n") == TABLE


def test_a_mistake_is_not_retried_and_shows_no_secret(port):
    with pytest.raises(ConnectorError, match=r's3://absent/out".*NO_SUCH_BUCKET') as caught:
        write(FileSink(uri_of(port, "absent/out")), TABLE)
    assert not isinstance(caught.value, TransientError)
    assert_no_secret(caught.value)
    with pytest.raises(TopologyError, match="write / as %2F") as caught:
        FileSink("s3://someone:hunter2/swordfish@bucket/out")
    assert_no_secret(caught.value)


def test_twenty_kills_lose_and_repeat_nothing(uri, tmp_path, duck):
    sink = f'FileSink({uri!r}, partition_time="window_start")'
    test = KillTest(tmp_path, f'totals.sink("out", {sink}, parallelism=1 + tasks // 3)')
    test.kill_and_finish(lambda: sum(name[0] != "." for name in objects(uri)))
    assert all(name.startswith("window_start_date=") for name in objects(uri))
    duck.register("written", published(uri))
    found = duck.sql("SELECT epoch_ms(window_start), auction, bids, total FROM written ORDER BY ALL").fetchall()
    assert found == test.expected(duck)
