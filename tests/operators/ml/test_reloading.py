"""A model or a reference set is replaced as the job runs. Versions' names come from hashlib, and answers by hand."""

import hashlib
import io
import logging
import os
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.core.errors import TransientError
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows, source, wait_until


def name(data):
    return hashlib.sha256(data).hexdigest()[:12]


def npy(points):
    np.save(file := io.BytesIO(), np.array(points))
    return file.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def model(factor, operator="Mul", input="x", output_width=1):
    """`y = x * factor`. As a Gather it loads, and fails on any row."""
    onnx = pytest.importorskip("onnx")
    make, floats = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    constant = np.full(output_width, factor, np.float32 if operator == "Mul" else np.int64)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, [input, "c"], ["y"])],
        "test",
        [make(input, floats, [None, 1])],
        [make("y", floats, [None, output_width])],
        [onnx.numpy_helper.from_array(constant, "c")],
    )
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


def publish(path, data):
    """As a file that was finished long ago."""
    path.with_suffix(".partial").write_bytes(data)
    os.utime(path.with_suffix(".partial"), (1e9, 1e9))
    path.with_suffix(".partial").replace(path)


def searching(stream, path, **options):
    return stream.nearest("x", path, reload_every="1s", **options).select("neighbor", "reference_version")


def scoring(stream, path):
    return stream.score(path, "x", batch_rows=1, reload_every="1s").select("y", "model_version")


def job(build, path):
    topology = sg.Topology("test")
    collect(build(topology.spout("in", Pushed({"x": pa.float64()})), path))
    return topology


def answer(harness, after="1s"):
    """For a row whose x is 10."""
    harness.advance(after)
    harness.push("in", {"x": [10.0]})
    return rows(harness.output("out"))[-1]


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


BOLTS = {
    "npy": lambda: (searching, {npy([[0], [9]]): 1, npy([[20], [0], [30], [10]]): 3}),
    "parquet": lambda: (
        lambda stream, path: searching(stream, path, ids="sku"),
        {
            parquet(sku=["a", "b"], v=[[0.0], [9.0]], note=[1, 2]): "b",
            parquet(v=[[10.0], [9.0]], sku=pa.array(["c", "b"], pa.large_string())): "c",
        },
    ),
    "onnx": lambda: (scoring, {model(2): 20, model(3): 30}),
}


@pytest.fixture(params=BOLTS)
def versions(request, tmp_path):
    """How to build the job, its file, which has the old version, and each version's bytes with its answer."""
    build, answers = BOLTS[request.param]()
    old, new = ((data, (value, name(data))) for data, value in answers.items())
    publish(tmp_path / "file", old[0])
    return build, tmp_path / "file", old, new


def test_a_new_version_is_used_from_the_next_check(versions, device_name, caplog):
    build, path, old, new = versions
    harness = Harness(job(build, path), device=device_name)
    assert answer(harness) == old[1]
    publish(path, new[0])
    assert [answer(harness, "500ms"), answer(harness, "500ms")] == [old[1], new[1]]
    publish(path, old[0])
    assert (answer(harness), errors(caplog)) == (old[1], [])


def test_a_file_that_is_still_being_written_is_left_alone(versions, caplog):
    build, path, old, new = versions
    harness = Harness(job(build, path), device="cpu")
    for data in new[0][:20], new[0][:-1], new[0]:
        path.write_bytes(data)
        os.utime(path, (4e9, 4e9))  # By a clock that is ahead, so that only the job's clock decides.
        assert answer(harness) == old[1]
    assert (answer(harness, "2s"), errors(caplog)) == (new[1], [])


def test_a_file_cut_short_or_removed_is_refused_once_and_loses_no_row(versions, caplog):
    build, path, old, new = versions
    harness, cuts = Harness(job(build, path), device="cpu"), [0, 5, len(new[0]) // 2, len(new[0]) - 1]
    for cut in cuts:
        publish(path, new[0][:cut])
        assert [answer(harness), answer(harness)] == [old[1]] * 2
    path.unlink()
    assert [answer(harness), answer(harness)] == [old[1]] * 2
    assert [f'refuses "{path}", and keeps version {old[1][1]}: ' in each for each in errors(caplog)] == [True] * 5
    publish(path, new[0])
    assert answer(harness) == new[1]
    assert len(harness.output("out")) == 11


@pytest.mark.parametrize(
    ("build", "good", "bad", "reason"),
    [
        (searching, lambda: npy([[1]]), lambda: npy([[1, 2]]), "its vectors have 2 elements, not 1"),
        (searching, lambda: npy([[1]]), lambda: npy([[np.nan]]), "has a null, a NaN or an infinity"),
        (searching, lambda: npy([[1]]), lambda: npy([[{}]]), "cannot be read"),
        (
            lambda stream, path: stream.nearest("x", path, k=2, reload_every="1s"),
            lambda: npy([[1], [2]]),
            lambda: npy([[1]]),
            "it has 1 vectors, which is fewer than k=2",
        ),
        (
            lambda stream, path: searching(stream, path, ids="id"),
            lambda: parquet(id=[1], v=[[1]]),
            lambda: parquet(id=["1"], v=[[1]]),
            "its ids are string, not int64",
        ),
        (scoring, lambda: model(2), lambda: model(2, input="z"), "its inputs are z: tensor(float) [?, 1], not x"),
        (scoring, lambda: model(2), lambda: model(2, output_width=2), "gives tensor(float) [?, 2]"),
        (scoring, lambda: model(2), lambda: model(99, "Gather"), "out of data bounds"),
    ],
)
def test_a_version_that_does_not_fit_is_refused_with_the_reason(build, good, bad, reason, tmp_path, caplog):
    publish(tmp_path / "file", good())
    harness = Harness(job(build, tmp_path / "file"), device="cpu")
    before = answer(harness)
    publish(tmp_path / "file", bad())
    assert answer(harness) == before
    assert [reason in each for each in errors(caplog)] == [True], errors(caplog)


def test_a_model_is_not_taken_until_it_has_scored_a_row(tmp_path, caplog):
    publish(tmp_path / "file", model(2))
    harness = Harness(job(scoring, tmp_path / "file"), device="cpu")
    for data, expected in (model(99, "Gather"), model(2)), (model(3), model(3)):
        publish(tmp_path / "file", data)
        harness.advance("1s")
        harness.push("in", {"x": [None]})
        assert rows(harness.output("out"))[-1] == (None, name(model(2)))
        assert answer(harness)[1] == name(expected)
    assert ["out of data bounds" in each for each in errors(caplog)] == [True]


def test_a_column_chosen_by_name_never_gets_another_output(tmp_path, caplog):
    def chosen(stream, path):
        return stream.score(path, "x", schema=pa.schema({"z": pa.float32()}), batch_rows=1, reload_every="1s")

    onnx = pytest.importorskip("onnx")
    both = onnx.load_from_string(model(2))
    both.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["z"]))
    both.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [None, 1]))
    publish(tmp_path / "file", both.SerializeToString())
    harness = Harness(job(chosen, tmp_path / "file"), device="cpu")
    publish(tmp_path / "file", model(2))
    assert answer(harness)[1] == -10
    assert ['"z", which is no tensor among the outputs' in each for each in errors(caplog)] == [True]


def test_a_job_starts_though_its_file_is_replaced_as_it_is_read(tmp_path, monkeypatch):
    publish(tmp_path / "file", npy([[10], [0]]))
    read = Path.read_bytes

    def read_and_replace(path):
        monkeypatch.undo()
        data = read(path)
        publish(path, npy([[0], [10]]))
        return data

    monkeypatch.setattr(Path, "read_bytes", read_and_replace)
    assert answer(Harness(job(searching, tmp_path / "file"), device="cpu"))[0] == 1


def test_a_restore_takes_the_file_as_it_is_or_if_that_is_bad_the_last_good_version(versions, caplog):
    build, path, old, new = versions
    harness = Harness(job(build, path), device="cpu")
    answer(harness)
    for data in new[0], b"bad":
        harness.checkpoint()
        harness.crash()
        publish(path, data)
        harness.restore()
        answer(harness, "1ms")
    harness.checkpoint()
    harness.crash()
    publish(path, old[0])
    harness.restore(job(build, path))
    answer(harness, "1ms")
    harness.finish()
    assert rows(harness.output("out", committed=True)) == [old[1], new[1], new[1], old[1]]
    assert len(errors(caplog)) == 1


def test_another_worker_reads_the_file_itself_and_never_starts_from_a_replaced_version(versions):
    build, path, _, new = versions
    shipped = cloudpickle.dumps(job(build, path))
    publish(path, b"bad")
    with pytest.raises(TransientError, match=r"cannot load .* this worker has no earlier version"):
        answer(Harness(cloudpickle.loads(shipped), device="cpu"))
    publish(path, new[0])
    assert answer(Harness(cloudpickle.loads(shipped), device="cpu"), "1ms") == new[1]


def test_each_row_has_one_version_while_threads_search_and_the_file_changes(tmp_path):
    sets = [npy(np.roll(np.arange(100.0), shift)[:, None]) for shift in range(4)]
    publish(tmp_path / "file", sets[0])
    topology, spout, pushed = sg.Topology("test", latency="10ms"), Pushed({"x": pa.float64()}), []
    found = topology.spout("in", spout).nearest("x", tmp_path / "file", reload_every="1ms")
    out = collect(found.select("x", "neighbor", "reference_version"))

    def has_taken(data):
        spout.push(x=np.arange(50.0))
        pushed.append(50)
        return name(data) in out.table()["reference_version"].to_pylist()

    running = topology.start(threads=3, device="cpu")
    try:
        for data in sets:
            publish(tmp_path / "file", data)
            wait_until(lambda data=data: has_taken(data))
        wait_until(lambda: len(out.table()) == sum(pushed))
    finally:
        running.stop()
    shifts = {name(data): shift for shift, data in enumerate(sets)}
    assert all(neighbor == x + shifts[version] for x, neighbor, version in rows(out))


def test_a_uri_is_followed_too(tmp_path):
    publish(tmp_path / "file", npy([[10], [0]]))
    harness = Harness(job(searching, f"file://{tmp_path}/file"), device="cpu")
    assert answer(harness)[0] == 0
    publish(tmp_path / "file", npy([[0], [1], [10]]))
    assert answer(harness)[0] == 2


def test_mistakes_are_found_at_the_call(tmp_path):
    _, stream = source({"x": [1.0]})
    publish(tmp_path / "file", npy([[1]]))
    with pytest.raises(sg.TopologyError, match=r"has reload_every, so it needs the path of a \.npy"):
        stream.nearest("x", [[1]], reload_every="1s")
    with pytest.raises(sg.TopologyError, match="has reload_every, so it needs the path of an ONNX file"):
        stream.score(np.negative, "x", reload_every="1s")
    with pytest.raises(sg.TopologyError, match=r"the reference set cannot be read: .*No such file"):
        stream.nearest("x", tmp_path / "missing", reload_every="1s")
    with pytest.raises(sg.TopologyError, match="cannot reload on an updating stream"):
        stream.key_by("x").aggregate(n=sg.count()).nearest("n", tmp_path / "file", reload_every="1s")
