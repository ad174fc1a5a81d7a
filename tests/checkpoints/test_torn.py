"""A store whose writes are not atomic, as on Azure, where Arrow makes a blob empty and fills it later."""

import io
import itertools
import re

import pyarrow.fs
import pytest

from streamgpu.checkpoints.finder import CheckpointFinder
from streamgpu.checkpoints.savepoints import SavepointWriter
from streamgpu.checkpoints.storage import MemoryStorage, RemoteStorage
from streamgpu.checkpoints.store import open_store
from streamgpu.checkpoints.survey import survey
from streamgpu.core.errors import CheckpointError, TransientError
from tests.checkpoints.support import Crash, bag, commit, fill, held, restore, state, write

PARTS = pytest.mark.parametrize("kept", [0, 40, -1], ids=["empty", "start", "all but a byte"])


class TearingFileSystem:
    """Arrow's file system in memory, whose `step`th write keeps only `kept` bytes, and then raises `error`."""

    def __init__(self, step, kept, error):
        self.system, self.steps, self.torn = pyarrow.fs._MockFileSystem(), itertools.count(), None
        self.step, self.kept, self.error = step, kept, error

    def __getattr__(self, name):
        return getattr(self.system, name)

    def open_output_stream(self, path, compression):
        stream, outer = self.system.open_output_stream(path, compression), self
        if next(self.steps) != self.step:
            return stream

        class Torn(io.BytesIO):
            def __exit__(self, *_):
                with stream:
                    stream.write(self.getvalue()[: outer.kept])
                outer.torn = path
                raise outer.error

        return Torn()


def tearing(step, kept, error):
    storage = RemoteStorage("mock:///job")
    storage._store._system = system = TearingFileSystem(step, kept, error)
    return storage, system


@PARTS
@pytest.mark.parametrize("prepared", [b"pending", b""])
def test_a_crash_in_any_write_loses_nothing_that_sinks_were_told_of(kept, prepared):
    kinds = set()
    for step in itertools.count():
        (storage, system), told = tearing(step, kept, Crash()), 0
        try:
            for _ in range(2):
                store = open_store(storage)
                store.latest()
                told = write(store, prepared=prepared)
                store.mark_committed(told)
            break
        except Crash:
            kinds.add(re.sub(r"-.*\.", ".", system.torn.rpartition("/")[2]))
        # A reader sees the same while the write is under way.
        assert all(each["condition"] != "damaged" for each in survey(storage))
        if told:
            assert CheckpointFinder.of(storage).numbered(None).header.number in (told, told + 1)
        assert (restore(storage) or 0) in (told, told + 1)
        fill(storage, 3)
        assert [each["condition"] for each in survey(storage)] == ["whole"] * 3
    assert kinds >= {"run.fence", "run.json", "checkpoint.arrows", "checkpoint.json", "checkpoint.committed"}


@PARTS
@pytest.mark.parametrize("step", range(2, 8))
def test_the_same_run_goes_on_after_a_torn_write_of_its_first_checkpoint(kept, step):
    storage, system = tearing(step, kept, OSError("connection reset"))
    store = open_store(storage)
    with pytest.raises(TransientError):
        commit(store)
    was_whole = not system.torn.endswith(".arrows") and not system.torn.endswith(f"{store._run}.json")
    assert (store.latest() is not None) == was_whole
    assert commit(store) == 2
    assert restore(storage) == 2


def test_a_torn_manifest_that_a_record_names_is_damage():
    fill(storage := MemoryStorage(), 1)
    storage.files = {
        name: b"" if name.startswith("checkpoint") and name.endswith(".json") else data
        for name, data in storage.files.items()
        if ".commit" not in name
    }
    with pytest.raises(CheckpointError, match=r"Checkpoint 1 .* is damaged"):
        restore(storage)


def test_a_savepoints_second_try_writes_a_torn_file_again():
    fill(source := MemoryStorage(), 1)
    checkpoint, (target, _) = CheckpointFinder.of(source).numbered(None), tearing(1, 40, OSError("connection reset"))
    with SavepointWriter(target) as writer:
        with pytest.raises(TransientError):
            writer.copy(checkpoint)
        writer.copy(checkpoint)
    assert held(CheckpointFinder.of(target).numbered(None)) == bag(state(1))
