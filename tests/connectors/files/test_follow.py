import gzip
import io
import os
import random
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamgpu.connectors import FileSpout
from streamgpu.connectors.files.follow.tracked_file import MAX_DESCRIPTORS
from streamgpu.core.errors import ConnectorError
from tests.connectors.files.follower import Log, append

ROTATIONS = ["rename", "copy", "rename and gzip", "copy and gzip"]
NAMED = pa.schema({"n": pa.int64(), "s": pa.string()})
both_formats = pytest.mark.parametrize("name", ["app.jsonl", "app.csv"])
file_or_folder = pytest.mark.parametrize("whole_folder", [False, True], ids=["file", "folder"])


def parquet(*numbers):
    pq.write_table(pa.table({"n": numbers}), data := io.BytesIO())
    return data.getvalue()


def packed(*numbers):
    return gzip.compress(b"".join(b'{"n":%d}\n' % n for n in numbers))


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"n":1,"s":"é"}\r\n\nbad\n{"n":2,"s":"a\\n\\"b\\",\\n"}\n{"n":3,"s":""}\n'),
        ("a.csv", '\ufeff"n",s\n1,é\r\nbad\n2,"a\n""b"",\n"\n3,""\n'),
    ],
    ids=["json", "csv"],
)
def test_a_file_that_is_written_a_byte_at_a_time(tmp_path, follow, name, text, restores):
    follower = follow(tmp_path / name, schema=NAMED)
    for byte in text.encode():
        append(tmp_path / name, bytes([byte]))
        follower.run(1)
        assert all(partition.caught_up() for partition in follower.open.values())
        if restores:
            follower.suspend()
            follower.start()
    assert (follower.seen, follower.rejected) == ([(1, "é"), (2, 'a\n"b",\n'), (3, "")], [b"bad"])
    assert follower.origins == [f"{name}:{line}" for line in ([1, 4, 5] if name == "a.jsonl" else [2, 4, 7])]


def test_a_quote_that_is_never_closed_holds_back_no_more_than_a_record_may_take(tmp_path, follow):
    append(tmp_path / "a.csv", 'n,s\n1,"stray\n2,x\n')
    follower = follow(tmp_path, schema=NAMED, max_record_bytes=50)
    assert follower.run() == []
    append(tmp_path / "a.csv", "3,x\n" * 20)
    assert (follower.run(), follower.rejected) == ([(2, "x")] + [(3, "x")] * 20, [b'1,"stray'])


@both_formats
@file_or_folder
@pytest.mark.parametrize("how", ROTATIONS)
@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
def test_rotation_loses_and_repeats_nothing(tmp_path, follow, caplog, name, whole_folder, how, down):
    log = Log(tmp_path / name)
    follower = follow(tmp_path if whole_folder else log.path)
    for unread, rotations in [(2, 1), (0, 1), (3, 3), (1, 2)]:
        follower.run()
        if down:
            follower.suspend()
        for _ in range(rotations):
            log.write(unread)
            log.rotate(how)
        log.write(5)
        if down:
            follower.start()
        assert follower.run() == log.written
        assert list(follower.open) == [str(log.path)]
    assert follower.run(15) == log.written
    assert (follower.rejected, caplog.messages) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(16), 69])  # In the last, an inode is used again.
def test_any_mix_of_writes_rotations_and_crashes(tmp_path, follow, seed):
    rng = random.Random(seed)
    log = Log(tmp_path / rng.choice(["app.jsonl", "app.csv"]))
    if whole_folder := seed % 2:
        log.write()
        log.rotate("rename")
    follower = follow(tmp_path if whole_folder else log.path, max_bytes=rng.choice([20, 1000]))
    follower.checkpoint()
    for _ in range(120):
        step = rng.choice(["write"] * 4 + ["poll"] * 3 + ["rotate", "discover", "checkpoint", "crash"])
        if step == "write":
            log.write(rng.randrange(5))
        elif step == "rotate":
            time.sleep(0.005)  # Past the file system's tick, so that rotated files are told apart by their times.
            log.rotate(rng.choice(ROTATIONS))
        else:
            getattr(follower, step)()
            if step == "crash":
                follower.start()
    seen = follower.run()
    assert (sorted(seen) if whole_folder else seen, follower.rejected) == (log.written, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_rotations_that_land_while_it_is_looking(tmp_path, follow, monkeypatch, caplog, seed):
    rng, log, busy = random.Random(seed), Log(tmp_path / ["app.jsonl", "app.csv"][seed % 2]), []

    def disturbed(call):
        def disturb(*arguments, **options):
            if not busy and rng.random() < 0.015 and log.count < 40:
                busy.append(True)
                log.write(rng.randrange(1, 4))
                time.sleep(0.005)
                log.rotate(rng.choice(ROTATIONS))
                log.write(rng.randrange(3))
                busy.clear()
            return call(*arguments, **options)

        return disturb

    follower = follow(tmp_path if seed % 4 < 2 else log.path)
    follower.checkpoint()
    with monkeypatch.context() as patch:
        for name in ("stat", "fstat", "listdir", "preadv"):
            patch.setattr(os, name, disturbed(getattr(os, name)))
        while log.count < 40:
            follower.run(1)
    assert (follower.run(), follower.rejected, caplog.messages) == (log.written, [], [])


@file_or_folder
def test_a_writer_that_keeps_the_renamed_file_is_still_followed(tmp_path, follow, whole_folder):
    log = Log(tmp_path / "app.jsonl")
    follower = follow(tmp_path if whole_folder else log.path)
    follower.run()
    log.rotate("rename")
    for path in [log.rotated(1), log.rotated(1), log.path, log.rotated(1)]:
        log.write(1, path)
        assert follower.run() == log.written
    assert follower.origins == ["app.jsonl.1:1", "app.jsonl.1:2", "app.jsonl:1", "app.jsonl.1:3"]


@pytest.mark.parametrize(("last", "seen", "rejected"), [('{"n":1}', [0, 1, 2], []), ('{"n', [0, 2], [b'{"n'])])
def test_the_last_line_of_a_rotated_file_needs_no_line_end(tmp_path, follow, last, seen, rejected):
    log = Log(tmp_path / "app.jsonl")
    append(log.path, '{"n":0}\n' + last)
    follower = follow(log.path)
    follower.run()
    log.rotate("rename")
    assert follower.run() == seen[:-1]
    append(log.path, '{"n":2}\n')
    assert (follower.run(), follower.rejected) == (seen, rejected)


def test_it_is_not_caught_up_while_a_newer_file_waits(tmp_path, follow):
    log = Log(tmp_path / "app.jsonl")
    append(log.path, '{"n":')
    follower = follow(log.path)
    follower.checkpoint()
    log.rotate("rename")
    append(log.path, '{"n":2}\n')
    assert follower.run(0) == []
    assert not follower.open[str(log.path)].caught_up()
    append(log.rotated(1), "1}\n")
    assert follower.run(0) == [1, 2]
    assert follower.open[str(log.path)].caught_up()


@both_formats
def test_a_copy_waits_for_the_truncation_and_may_lack_the_last_lines(tmp_path, follow, caplog, name):
    log = Log(tmp_path / name)
    log.write()
    follower = follow(tmp_path)
    follower.run()
    shutil.copyfile(log.path, log.rotated(1))
    log.write()
    assert follower.run() == log.written
    os.truncate(log.path, 0)
    for _ in range(2):
        log.write(1)  # With no header.
        assert follower.run() == log.written
        follower.suspend()
        follower.start()
        log.rotate("copy")
        os.truncate(log.path, 0)
    assert (follower.run(), follower.rejected, caplog.messages) == (log.written, [], [])


@pytest.mark.parametrize("rotated", ["app.1.jsonl", "app-2024-02-29.jsonl", "app.jsonl.old", "other.jsonl", "sub/x"])
@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
def test_a_renamed_file_is_known_under_any_name(tmp_path, follow, rotated, down):
    (tmp_path / "sub").mkdir()
    log = Log(tmp_path / "app.jsonl")
    log.write()
    follower = follow(tmp_path, format="json")
    follower.run()
    if down:
        follower.suspend()
    log.write()
    log.path.rename(tmp_path / rotated)
    log.write()
    assert (follower.start() if down else follower).run() == log.written


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
def test_a_truncation_with_no_copy_is_warned_of(tmp_path, follow, caplog, down):
    log = Log(tmp_path / "app.jsonl")
    log.write()
    follower = follow(log.path)
    follower.run()
    if down:
        follower.suspend()
    os.truncate(log.path, 0)
    log.write(10)
    assert (follower.start() if down else follower).run() == log.written
    (message,) = caplog.messages
    assert "truncated or replaced" in message
    assert "first 24 bytes are lost" in message


def test_a_folder_that_was_copied_back_is_read_on(tmp_path, follow, caplog):
    (tmp_path / "in").mkdir()
    log = Log(tmp_path / "in" / "app.jsonl")
    follower = follow(tmp_path / "in")
    log.write()
    follower.run()
    log.rotate("rename")
    log.write()
    follower.run()
    follower.suspend()
    shutil.copytree((tmp_path / "in").rename(tmp_path / "backup"), tmp_path / "in")
    log.write()
    assert (follower.start().run(), caplog.messages) == (log.written, [])


@pytest.mark.parametrize("leave", [os.remove, lambda path: path.rename(path.parent.parent / "done")])
def test_a_file_that_goes_is_read_to_its_end_and_its_name_can_come_back(tmp_path, follow, caplog, leave):
    (tmp_path / "in").mkdir()
    log = Log(tmp_path / "in" / "app.jsonl")
    follower = follow(tmp_path / "in")
    for _ in range(2):
        log.write()
        follower.run()
        log.write()
        leave(log.path)
        assert (follower.run(15), follower.open, follower.finished) == (log.written, {}, {})
    assert caplog.messages == []


def test_a_name_that_comes_back_just_after_it_finished_is_read(tmp_path, follow):
    log = Log(tmp_path / "app.jsonl")
    follower = follow(tmp_path)
    follower.run()
    log.path.unlink()
    follower.run(1)
    while follower.open:
        follower.run(1)
    log.write()
    assert follower.run() == log.written


def test_lines_that_were_deleted_unread_while_it_was_down_are_warned_of(tmp_path, follow, caplog):
    log = Log(tmp_path / "app.jsonl")
    log.write()
    follower = follow(tmp_path, max_bytes=8)
    follower.poll()
    follower.suspend()
    log.path.unlink()
    assert (follower.start().run(), follower.open) == ([0], {})
    assert caplog.messages == [f'"{log.path}" was removed or truncated with 16 bytes or more unread. They are lost.']


@both_formats
def test_files_are_found_in_a_folder_that_does_not_exist_yet(tmp_path, follow, caplog, name):
    follower = follow(tmp_path / "in")
    assert follower.run() == []
    (tmp_path / "in").mkdir()
    for prefix in "abc":  # Alike, but not named as copies are.
        Log(tmp_path / "in" / (prefix + name)).write()
    (tmp_path / "in" / "notes.txt").write_text("x")
    assert sorted(follower.run()) == sorted([0, 1, 2] * 3)
    (message,) = caplog.messages
    assert 'notes.txt" is not read' in message
    with pytest.raises(ConnectorError, match="give schema="):
        FileSpout(tmp_path / "absent", follow=True)


def test_what_is_passed_over_as_a_copy_or_an_archive_is_warned_of(tmp_path, follow, caplog):
    log = Log(tmp_path / "app.jsonl")
    log.write()
    shutil.copyfile(log.path, tmp_path / "app-2.jsonl")
    log.rotated("7.gz").write_bytes(packed(9))
    assert follow(tmp_path).run(15) == log.written
    assert [message.partition("since ")[2][:16] for message in caplog.messages] == [
        "it was rotated a",
        "it is a copy of ",
    ]


@pytest.mark.parametrize(("extension", "content"), [("parquet", parquet), ("jsonl.gz", packed)])
def test_whole_files_are_read_once_they_are_whole(tmp_path, follow, caplog, extension, content):
    first, second = tmp_path / f"a.{extension}", tmp_path / f"b.{extension}"
    first.write_bytes(content(0, 1))
    follower = follow(tmp_path)
    data = content(2, 3)
    append(second, data[:-3])
    assert (follower.run(15), list(follower.open)) == ([0, 1], [str(second)])
    append(second, data[-3:])
    os.utime(first)
    assert (follower.run(), follower.open) == ([0, 1, 2, 3], {})
    first.write_bytes(content(4))
    follower.run()
    follower.suspend()
    second.write_bytes(content(5))
    assert follower.start().run() == [0, 1, 2, 3, 4, 5]
    assert ["half written" in message for message in caplog.messages] == [True, False, False]
    assert all("was replaced" in message for message in caplog.messages[1:])


def test_a_gzip_file_that_grows_is_an_error_and_the_next_run_reads_on(tmp_path, follow):
    append(tmp_path / "a.jsonl.gz", packed(0))
    follower = follow(tmp_path)
    follower.run()
    follower.checkpoint()
    append(tmp_path / "a.jsonl.gz", packed(1))
    with pytest.raises(ConnectorError, match="has grown"):
        follower.run()
    assert follower.start().run() == [0, 1]


def test_descriptors_are_bounded_and_an_idle_follower_reads_nothing(tmp_path, follow, monkeypatch):
    logs = [Log(tmp_path / f"f{number}.jsonl") for number in range(2 * MAX_DESCRIPTORS)]
    before = len(os.listdir("/dev/fd"))
    follower = follow(tmp_path)
    for _ in range(2):
        for log in logs:
            log.write(1)
        follower.run(1)
    assert sorted(follower.seen) == [0] * len(logs) + [1] * len(logs)
    assert len(os.listdir("/dev/fd")) <= before + MAX_DESCRIPTORS
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda *_: pytest.fail("it read a file that has not changed"))
        follower.run(2)
    follower.crash()
    assert len(os.listdir("/dev/fd")) <= before


@file_or_folder
@pytest.mark.parametrize("rows", [1, 3, 9], ids=["shorter", "as long", "longer"])
@pytest.mark.parametrize("first_is_kept", [True, False])
def test_gzipped_generations_that_start_alike_are_all_read(tmp_path, follow, whole_folder, rows, first_is_kept):
    log = Log(tmp_path / "app.jsonl")
    append(log.path, '{"n":-1}\n')
    log.write()
    follower = follow(tmp_path if whole_folder else log.path)
    follower.run()
    follower.suspend()
    for count in (rows, 0):
        time.sleep(0.01)  # Past the file system's tick.
        log.rotate("rename and gzip")
        append(log.path, '{"n":-1}\n')
        log.write(count)
    if not first_is_kept:
        log.rotated("2.gz").unlink()
    assert sorted(follower.start().run()) == [-1] * 3 + log.written


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
def test_a_folder_that_is_away_for_a_while_is_read_on(tmp_path, follow, caplog, down):
    (folder := tmp_path / "in").mkdir()
    log = Log(folder / "app.jsonl")
    log.write()
    (folder / "x.jsonl.gz").write_bytes(packed(-1))
    follower = follow(folder)
    follower.run()
    folder.rename(tmp_path / "away")
    for _ in range(2):
        if down:
            follower.suspend()
            follower.start()
        follower.run(15)
        assert all(partition.caught_up() for partition in follower.open.values())
    assert "is missing, and is waited for" in caplog.text
    (tmp_path / "away").rename(folder)
    log.write()
    assert sorted(follower.run()) == [-1, *log.written]


def test_a_missing_folder_is_given_up_once_it_is_made_again(tmp_path, follow):
    (folder := tmp_path / "in").mkdir()
    Log(folder / "app.jsonl").write()
    follower = follow(folder)
    follower.run()
    follower.suspend()
    shutil.rmtree(folder)
    follower.start().run(15)
    assert len(follower.open) == 1
    folder.mkdir()
    assert (follower.run(), follower.open, follower.finished) == ([0, 1, 2], {}, {})


@pytest.mark.parametrize(("extension", "content"), [("parquet", parquet), ("jsonl.gz", packed)])
@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
def test_a_whole_file_that_is_moved_is_not_read_again(tmp_path, follow, caplog, extension, content, down):
    (path := tmp_path / f"x.{extension}").write_bytes(content(0))
    follower = follow(tmp_path)
    follower.run()
    if down:
        follower.suspend()
    (tmp_path / "done").mkdir()
    path.rename(tmp_path / "done" / path.name)
    (follower.start() if down else follower).run()
    follower.suspend()
    assert (follower.start().run(), caplog.messages) == ([0], [])


def test_a_followed_file_that_was_copied_to_another_folder_is_warned_of(tmp_path, follow, caplog):
    (tmp_path / "a").mkdir()
    Log(tmp_path / "a" / "app.jsonl").write()
    follower = follow(tmp_path)
    follower.run()
    follower.suspend()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    assert follower.start().run() == [0, 1, 2] * 2
    assert "its rows are repeated" in caplog.text


def test_a_log_that_began_and_was_gzipped_while_it_was_down_is_read(tmp_path, follow, caplog):
    append(tmp_path / "a.jsonl", '{"n":-1}\n')
    follower = follow(tmp_path)
    follower.run()
    follower.suspend()
    log = Log(tmp_path / "b.jsonl")
    for how in ("rename and gzip", "rename and gzip", "rename"):
        time.sleep(0.01)  # Past the file system's tick.
        log.write()
        log.rotate(how)
    log.write()
    for _ in range(2):
        assert (sorted(follower.start().run(15)), caplog.messages) == ([-1, *log.written], [])
        follower.suspend()


def test_an_archive_that_may_be_old_is_warned_of_at_once(tmp_path, follow, caplog):
    (tmp_path / "b.jsonl.1.gz").write_bytes(packed(0))
    follow(tmp_path)
    assert "rotated and compressed before it was followed" in caplog.text


def test_a_log_does_not_wait_for_the_deleted_folder_of_its_old_files(tmp_path, follow):
    log = Log(tmp_path / "app.jsonl")
    log.write()
    follower = follow(tmp_path)
    follower.run()
    (tmp_path / "old").mkdir()
    log.path.rename(tmp_path / "old" / "app.jsonl")
    log.write()
    follower.run()
    follower.suspend()
    shutil.rmtree(tmp_path / "old")
    log.write()
    assert follower.start().run() == log.written
