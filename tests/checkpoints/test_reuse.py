"""Only what has changed is written, and what is no longer needed goes."""

import json

import pyarrow as pa
import pytest

from streamgpu.checkpoints import store as stores
from streamgpu.checkpoints import writer
from streamgpu.checkpoints.storage import MemoryStorage
from streamgpu.checkpoints.store import open_store
from tests.checkpoints.support import bag, commit, documented_group, fill, held, restore, rows, state


def written_by(storage, number):
    files = [data for name, data in storage.files.items() if name.startswith(f"checkpoint-{number:08}-")]
    streams = [data for data in files if data.startswith(b"\xff")]
    return [row for data in streams for row in rows(pa.ipc.open_stream(data))]


def state_files(storage):
    return {name: data for name, data in storage.files.items() if name.endswith(".arrows")}


def mixed(changed):
    """With columns whose slices Arrow would pad with their neighbours' bytes, and one that gains its first null."""
    keys = range(500)
    return pa.table(
        {
            "key": keys,
            "text": ["longer than it was" if key in changed else f"t{key}" for key in keys],
            "flag": [key in changed or None if key % 3 else False for key in keys],
            "small": pa.array([-1 if key in changed else key % 100 for key in keys], pa.int8()),
            "word": [None if key in changed else key for key in keys],
        }
    )


@pytest.mark.parametrize("new_run", [False, True])
@pytest.mark.parametrize("changed", [set(), {7}, {0, 123, 499}])
def test_only_the_groups_that_changed_are_written_again(changed, new_run):
    storage = MemoryStorage()
    store = open_store(storage)
    commit(store, mixed(()), key_groups=32)
    if new_run:
        store.close()
        store = open_store(storage)
        store.latest()
    table, groups = mixed(changed), [documented_group([key], 32) for key in range(500)]
    halves = [table.filter([group // 16 == task for group in groups]) for task in range(2)]
    commit(store, *halves, key_groups=32)
    dirty = {groups[key] for key in changed}
    assert sorted(row[0] for row in written_by(storage, 2)) == [key for key in range(500) if groups[key] in dirty]
    assert len(state_files(storage)) == 1 + bool(changed)
    assert held(store.latest()) == bag(table)


def test_the_very_same_table_is_not_looked_at(monkeypatch):
    store, table = open_store(MemoryStorage()), state(1)
    commit(store, table)
    monkeypatch.setattr(writer, "cut", None)
    commit(store, table)
    commit(store, table)
    assert held(store.latest()) == bag(table)


def test_the_same_bytes_of_another_type_are_not_reused():
    storage = MemoryStorage()
    store = open_store(storage)
    commit(store, pa.table({"key": [1], "value": [0]}))
    commit(store, pa.table({"key": [1], "value": [0.0]}))
    assert [type(value) for _, value in written_by(storage, 2)] == [float]


def test_a_few_live_groups_do_not_pin_a_large_file():
    storage = MemoryStorage()
    store = open_store(storage)
    commit(store, state(0, 5000), key_groups=64)
    left = state(0, 5000).filter([documented_group([key], 64) < 2 for key in range(5000)])
    for _ in range(4):
        commit(store, left, key_groups=64)
    assert sum(map(len, state_files(storage).values())) < 2 * left.nbytes
    assert held(store.latest()) == bag(left)


def test_a_trickle_of_new_groups_does_not_leave_a_file_for_each():
    storage = MemoryStorage()
    store, most = open_store(storage), 0
    for count in range(1, 60):
        commit(store, state(0, count), key_groups=1024)
        most = max(most, len(state_files(storage)))
    assert 8 < most <= writer.MOST_SMALL_FILES + 2
    assert held(store.latest()) == bag(state(0, 59))


def test_the_newest_three_are_kept_with_what_they_refer_to_and_no_more():
    storage = MemoryStorage()
    for _ in range(3):
        fill(storage, 7)
    manifests = {name: json.loads(data) for name, data in storage.files.items() if name.count(".") == 1 and data}
    assert sorted(manifest["number"] for manifest in manifests.values()) == [19, 20, 21]
    assert {file["name"] for each in manifests.values() for file in each["files"]} == set(state_files(storage))
    assert len(storage.files) - len(state_files(storage)) == 3 * 3 + 2


def test_files_that_are_not_ours_are_left_alone(tmp_path):
    ours = "checkpoint-00000001-1-0123abcd"
    names = ["notes.txt", "a.tmp", "checkpoint-1.json", "run-1.json", f"{ours}.json.bak", f"x{ours}.0.arrows"]
    for name in names:
        (tmp_path / name).write_text(name)
    (tmp_path / f"{ours}.json").mkdir()
    fill(tmp_path, 5)
    assert restore(tmp_path) == 5
    assert [(tmp_path / name).read_text() for name in names] == names
    assert (tmp_path / f"{ours}.json").is_dir()


HARMS = {
    "removed": lambda data: None,
    "cut": lambda data: data[:-1],
    "flipped": lambda data: data[:-9] + b"?" + data[-8:],
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_file_that_is_damaged_during_the_run_is_not_used_again(harm, caplog):
    storage = MemoryStorage()
    store, table = open_store(storage), state(1)
    commit(store, table)
    (name,) = state_files(storage)
    if data := HARMS[harm](storage.files.pop(name)):
        storage.files[name] = data
    commit(store, table)
    assert name in caplog.text
    assert store.latest().header.number == 2
    assert held(store.latest()) == bag(table)


@pytest.mark.parametrize(("harm", "checkpoints"), [("removed", 1), ("cut", 1), ("flipped", 5)])
def test_a_large_file_is_measured_each_time_and_read_back_in_its_turn(harm, checkpoints, monkeypatch):
    storage = MemoryStorage()
    store, table = open_store(storage), state(1)
    commit(store, table)
    ((name, data),) = state_files(storage).items()
    monkeypatch.setattr(stores, "_RECHECKED_BYTES", len(data) // 4)
    if data := HARMS[harm](storage.files.pop(name)):
        storage.files[name] = data
    for _ in range(checkpoints):
        commit(store, table)
    assert held(store.latest()) == bag(table)
