"""ONNX models that are bound on the device.

The emulated device plays cuda:0. ONNX Runtime's own binding class and CPU kernels stand behind its CUDA provider:
`OnTheDevice` copies whatever is bound by its address, in the order of the CUDA stream that the session was given.
"""

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout
from streamgpu.devices import registry
from streamgpu.devices.cuda.device import CudaStream, DeviceBuffer
from streamgpu.operators.ml import onnx as onnx_models
from streamgpu.testing import Harness
from tests.harness import collect, rows, source
from tests.operators.ml import test_reloading as reloading
from tests.operators.ml.test_scoring import TABLE, WEIGHTS, X, onnx_model

pytestmark = pytest.mark.slow


class OnTheDevice:
    """A session of the CUDA provider."""

    def __init__(self, session, options, streams):
        self.session, self.options, self.fed = session, options, []
        self.stream = streams[int(options["user_compute_stream"])]

    def get_providers(self):
        return ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def io_binding(self):
        return Binding(self)

    def run_with_iobinding(self, binding, options):
        assert options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
        self.session.run_with_iobinding(binding.real, options)


class Binding:
    def __init__(self, owner):
        self.owner, self.real, self.kept = owner, owner.session.io_binding(), []

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        # Through another stream, as the runtime does for an input that only its CPU kernels read.
        other = self.owner.stream.device.stream()
        nbytes = int(np.prod(shape)) * np.dtype(element_type).itemsize
        host = other.download(DeviceBuffer(None, buffer_ptr, nbytes))
        self.kept.append(host)
        self.owner.fed.append(np.frombuffer(host, element_type).reshape(shape))
        self.real.bind_input(name, "cpu", 0, element_type, shape, host.address)

    def bind_output(self, name, device_type, device_id):
        assert (device_type, device_id) == ("cuda", 0)
        self.real.bind_output(name, "cpu", 0)

    def get_outputs(self):
        self.kept += (outputs := [Output(value, self.owner.stream) for value in self.real.get_outputs()])
        return outputs


class Output:
    def __init__(self, value, stream):
        self.shape, self.buffer = value.shape, stream.upload(value.numpy().copy())

    def data_ptr(self):
        return self.buffer.address


@pytest.fixture
def sessions(monkeypatch):
    """The sessions that are made for the GPU."""
    pytest.importorskip("onnxruntime")
    device, made, streams = registry.get_device("emulated"), [], {}
    make, start = onnx_models._session, CudaStream.__init__

    def session(runtime, model, providers):
        real = make(runtime, model, ["CPUExecutionProvider"])
        if providers == ["CPUExecutionProvider"]:
            return real
        made.append(OnTheDevice(real, providers[0][1], streams))
        return made[-1]

    def note(stream, *given):
        start(stream, *given)
        streams[int(stream.compute.handle)] = stream

    monkeypatch.setattr(CudaStream, "__init__", note)
    monkeypatch.setattr(onnx_models, "_session", session)
    monkeypatch.setattr(onnx_models.OnnxModel, "can_use_gpu", lambda self: True)
    monkeypatch.setattr(device, "name", "cuda:0")
    monkeypatch.setitem(registry._devices, "cuda:0", device)
    return made


@pytest.mark.parametrize(("fixed_rows", "tasks"), [(None, 1), (4, 2)])
def test_rows_are_gathered_and_scored_and_the_model_sees_no_null(sessions, fixed_rows, tasks):
    gaps = np.isin(np.arange(23), [0, 7, *range(10, 20)])
    topology, stream = source(TABLE.set_column(0, "a", pa.array(X[:, 0], mask=gaps)), 3)
    schema = pa.schema({"y": pa.list_(pa.float64(), 2), "twice": pa.int64()})
    model, inputs = onnx_model(fixed_rows).SerializeToString(), {"x": ["a", "v"], "id": sg.col("n") + 1}
    out = collect(stream.score(model, inputs, schema=schema, batch_rows=10, max_wait="1h", parallelism=tasks))
    assert "on the host" not in topology.explain(device="cuda").partition("score with")[2].split("\n")[1]
    topology.run(device="cuda")
    found = out.table().sort_by("n")
    assert found["twice"].to_pylist() == [None if gap else 2 * n + 2 for n, gap in enumerate(gaps)]
    assert found["y"].is_null().to_pylist() == gaps.tolist()
    np.testing.assert_allclose(found["y"].drop_null().to_pylist(), (X @ WEIGHTS)[~gaps], atol=1e-6)
    assert len({each.stream for each in sessions}) == len(sessions) == tasks
    seen = {tuple(row) for each in sessions for matrix in each.fed if matrix.ndim == 2 for row in matrix}
    assert seen == set(map(tuple, X[~gaps]))
    assert sessions[0].options["use_tf32"] == "0"


def test_vectors_go_from_the_decoder_through_a_model_to_a_search_with_no_trip_to_the_host(sessions, tmp_path):
    vectors, points = np.random.default_rng(0).integers(-9, 9, (500, 3)), np.array([[0, 0], [9, 9], [-9, 9.5]])
    (tmp_path / "in.json").write_text("".join(f'{{"v": {each.tolist()}, "n": 1}}\n' for each in vectors))
    topology, schema = sg.Topology("test"), pa.schema({"v": pa.list_(pa.float32()), "n": pa.int64()})
    stream = topology.spout("in", FileSpout(tmp_path / "in.json", schema=schema, format="json"))
    scored = stream.score(onnx_model().SerializeToString(), {"x": "v", "id": "n"})
    out, device = collect(scored.nearest("y", points).select("neighbor")), registry.get_device("emulated")
    before = device.transfers()
    topology.run(device="cuda", threads=1)
    stand_ins_own = sum(matrix.nbytes for matrix in sessions[0].fed)
    expected = (((vectors @ WEIGHTS)[:, None] - points) ** 2).sum(axis=2).argmin(axis=1)
    assert out.table()["neighbor"].to_pylist() == expected.tolist()
    assert (device.transfers() - before).download_bytes - stand_ins_own == 500 * (8 + 1)  # Neighbours, and validity.


def one_operator(operator, given, made, shape=(None, 1), **attributes):
    onnx = pytest.importorskip("onnx")
    make, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
    node = onnx.helper.make_node(operator, ["x"], ["y"], **attributes)
    graph = onnx.helper.make_graph(
        [node], "m", [make("x", getattr(types, given), [None, 1])], [make("y", getattr(types, made), shape)]
    )
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()


@pytest.mark.parametrize(
    ("model", "values", "expected"),
    [
        (("Neg", "INT32", "INT32"), [2**31 - 1, -5], [1 - 2**31, 5]),
        (("IsNaN", "DOUBLE", "BOOL"), [np.nan, 1.0], [True, False]),
        (("Neg", "FLOAT", "FLOAT"), pa.array([2**63, 1], pa.uint64()), [-(2.0**63), -1.0]),
        (("Neg", "INT32", "INT32"), [1, 2**31], sg.DataError),
        (("Neg", "INT64", "INT64"), pa.array([1, 2**63], pa.uint64()), sg.DataError),
        (("Transpose", "FLOAT", "FLOAT", None), [1.0, 2.0], sg.BoltError),
    ],
)
def test_types_and_faults_are_those_of_the_host(sessions, model, values, expected):
    for device in "cpu", "cuda":
        topology, stream = source({"x": values})
        schema = pa.schema({"y": pa.float32()}) if model[0] == "Transpose" else None
        out = collect(stream.score(one_operator(*model), "x", schema=schema))
        if isinstance(expected, list):
            topology.run(device=device)
            assert out.table()["y"].to_pylist() == expected
        else:
            with pytest.raises(expected, match=r"cannot give `x` to input|returned shape \(1, 2\)"):
                topology.run(device=device)
    assert len(sessions) == 1


def test_half_floats_go_through_the_host_and_explain_says_so(sessions):
    topology, stream = source({"x": [1.0]})
    collect(stream.score(one_operator("Identity", "FLOAT16", "FLOAT16"), "x"))
    assert "(on the host: its inputs and outputs)" in topology.explain(device="cuda")


def test_a_bound_model_is_reloaded(sessions, tmp_path):
    reloading.publish(tmp_path / "m", reloading.model(2))
    harness = Harness(reloading.job(reloading.scoring, tmp_path / "m"), device="cuda")
    for data in reloading.model(2), reloading.model(99, "Gather"), reloading.model(3):
        reloading.publish(tmp_path / "m", data)
        reloading.answer(harness)
    harness.finish()
    assert [row[0] for row in rows(harness.output("out"))] == [20, 20, 30]
