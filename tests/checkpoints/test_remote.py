"""An object store: an S3 server on loopback."""

import importlib.util
import os
import re
import secrets
import socket
import subprocess
import sys
import traceback
import urllib.request

import pyarrow as pa
import pyarrow.fs
import pytest

from streamgpu import read_state
from streamgpu.checkpoints import storage as storages
from streamgpu.checkpoints.savepoints import savepoint_from_store
from streamgpu.checkpoints.storage import MemoryStorage, find_storage
from streamgpu.checkpoints.store import open_store
from streamgpu.checkpoints.survey import survey
from streamgpu.core.errors import CheckpointError, TransientError
from streamgpu.runtime.recovery.origin import find_origin
from streamgpu.testing import Harness
from tests.checkpoints import uploads
from tests.checkpoints.support import bag, commit, fill, held, named, restore, state, write
from tests.conftest import _unavailable
from tests.queries.test_steps import RUNNING, STEPS, make_events, oracle, same, topology

SECRET = "hunter2%2Fswordfish"
SERVER = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


@pytest.fixture(scope="module")
def port():
    if importlib.util.find_spec("moto") is None:
        _unavailable("moto is not installed")
    pipe, environment = subprocess.PIPE, os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def uri_of(port, path):
    return f"s3://someone:{SECRET}@{path}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"


@pytest.fixture
def uri(port):
    bucket = f"bucket-{secrets.token_hex(4)}"
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{bucket}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return uri_of(port, f"{bucket}/jobs/one")


def assert_no_secret(error):
    assert not re.search("hunter2|swordfish", "".join(traceback.format_exception(error, limit=0)))


def test_checkpoints_are_written_reused_pruned_and_restored(uri):
    assert survey(find_storage(uri)) is None
    assert fill(uri, 2) == fill(uri, 3)
    assert restore(uri) == 5
    found = survey(find_storage(uri))
    assert [(each["number"], each["condition"]) for each in found] == [(3, "whole"), (4, "whole"), (5, "whole")]
    assert all(0 < each["new_bytes"] < each["bytes"] for each in found[1:])


def test_a_run_outlives_an_expiry_rule_and_is_still_fenced(uri, monkeypatch):
    store, storage = open_store(uri), find_storage(uri)
    commit(store), commit(store)
    old = storage.list()
    assert not storage.aging()
    with monkeypatch.context() as later:
        later.setattr(storages, "_RENEW_AFTER_SECONDS", -60)
        commit(store)
    for name in old:
        storage.delete(name)
    assert held(find_origin(None, uri).checkpoint) == bag(state(3))
    store.uploader().check_reach("a worker")
    assert commit(store) == 4
    assert restore(uri) == 4
    with pytest.raises(CheckpointError, match="A newer run has taken over"):
        commit(store)


def test_a_takeover_in_mid_upload(uri):
    uploads.a_takeover_in_mid_upload(uri)


def test_a_dead_attempts_upload_that_lands_late(uri):
    uploads.a_dead_attempts_upload_that_lands_late(uri)


def test_a_savepoint_goes_there_and_overwrites_nothing(uri):
    fill(local := MemoryStorage(), 2)
    assert not re.search("hunter2|swordfish", str(savepoint_from_store(local, uri)))
    for place in uri, uri.replace("/jobs/one", "/jobs"):
        with pytest.raises(CheckpointError, match="is not empty") as raised:
            savepoint_from_store(local, place, 1)
        assert_no_secret(raised.value)
    assert held(find_origin(None, f"{uri}#2").checkpoint) == bag(state(2))
    assert not re.search("hunter2|swordfish", repr(find_origin(None, uri)))


def test_a_step_is_read_from_there(uri, duck):
    harness, events = Harness(topology(STEPS["running"][0]), device="cpu"), make_events()
    harness.push("in", events)
    harness.checkpoint()
    savepoint_from_store(harness._storage, uri)
    assert same(read_state(uri, "step"), oracle(duck, RUNNING, events))
    with pytest.raises(CheckpointError, match="has no checkpoint 99") as raised:
        read_state(uri, "step", checkpoint=99)
    assert_no_secret(raised.value)


def test_a_file_that_goes_up_in_parts_comes_back(uri):
    table = pa.table({"key": range(30), "value": [bytes([key]) * 600_000 for key in range(30)]})
    store = open_store(uri)
    commit(store, table)
    assert held(store.latest()) == bag(table)


def test_the_newer_run_wins_and_the_older_cannot_commit(uri):
    older = open_store(uri)
    commit(older)
    newer = open_store(uri)
    assert newer.latest().header.number == 1
    with pytest.raises(CheckpointError, match="A newer run has taken over") as raised:
        write(older, state(9))
    assert_no_secret(raised.value)
    assert restore(uri) == 1


def test_a_deleted_checkpoint_is_missed(uri):
    fill(uri, 2)
    storage = find_storage(uri)
    for name in storage.list():
        if name.startswith("checkpoint-00000002"):
            storage.delete(name)
    with pytest.raises(CheckpointError, match=r"Checkpoint 2 .* is missing"):
        restore(uri)


def test_damage_is_named(uri):
    fill(uri, 2)
    storage = find_storage(uri)
    name = named(storage, 2, "arrows")
    for harm, text in [(lambda: storage.put(name, []), "is shorter"), (lambda: storage.delete(name), "is missing")]:
        harm()
        with pytest.raises(CheckpointError, match=f"{name} {text}"):
            restore(uri)


def test_a_missing_bucket_and_a_file_are_lasting_errors(uri, port):
    with pytest.raises(CheckpointError, match=r'"s3://no-bucket/job".*NO_SUCH_BUCKET') as raised:
        open_store(uri_of(port, "no-bucket/job"))
    assert_no_secret(raised.value)
    find_storage(uri).put("file", [b"mine"])
    with pytest.raises(CheckpointError, match="need a folder"):
        open_store(uri.replace("/one?", "/one/file?"))


def test_an_outage_is_transient_and_the_store_goes_on_after_it(uri):
    storage = find_storage(uri)
    store, reachable = open_store(storage), storage._store._system
    commit(store)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        storage._store._system = pyarrow.fs.S3FileSystem(
            access_key="someone",
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=f"127.0.0.1:{refusing.getsockname()[1]}",
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        for attempt in (lambda: commit(store), store.latest):
            with pytest.raises(TransientError, match=storage.label) as raised:
                attempt()
            assert_no_secret(raised.value)
    storage._store._system = reachable
    assert store.latest().header.number == 1
    commit(store)
    assert restore(uri) == 3


@pytest.mark.parametrize(
    "mangle",
    [
        lambda uri: uri.replace("%2F", "/"),
        lambda uri: uri.replace("%2F", "?"),
        lambda uri: uri.replace("%2F", " "),
        lambda uri: uri.replace("s3://", "s4://"),
        lambda uri: uri + "&signature=swordfish",
    ],
)
def test_a_bad_uri_is_refused_without_its_secret(uri, mangle):
    with pytest.raises(CheckpointError) as raised:
        open_store(mangle(uri))
    assert_no_secret(raised.value)
