import builtins
import json
import pickle
import subprocess
import sys
import textwrap
import threading
import traceback

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.cluster.codec import decode, encode
from streamgpu.cluster.shipping import pack, unpack
from streamgpu.connectors import ConsoleSink, FileSink, FileSpout, KafkaSink, KafkaSpout, MemorySink, MemorySpout
from streamgpu.core.errors import BoltError, TransientError

NUMBERS = pa.table({"n": [1, 2, 3]})
JOB = """
import functools, importlib, pickle, sys
import pyarrow as pa
import streamgpu as sg
from streamgpu.cluster.shipping import pack
from streamgpu.connectors import MemorySink, MemorySpout
import helper
from kit.tools import Tool

helper.SETTING["set"] = "by the job"
print("the job's file ran")

@functools.cache
def cached():
    return helper.NAME

class Probe(sg.Bolt):
    def __init__(self):
        self.tool = Tool()

    def process(self, batch, out):
        raise KeyError("from the bolt")

    def names(self):
        import late
        import kit.deep.leaf
        by_name = importlib.import_module("by_name")
        inner = [__import__("json") and late.name() for _ in [1]]
        return {helper.NAME, cached(), self.tool.name(), kit.deep.leaf.NAME, by_name.NAME, *inner}, helper.SETTING

topology = sg.Topology("probe")
topology.bolt("probe", Probe(), topology.spout("in", MemorySpout(pa.table({"n": [1]})))).sink("out", MemorySink())
with open(sys.argv[1], "wb") as file:
    pickle.dump(pack(topology._graph, attached=True, same_folder=False), file)
"""


def shipment_of(folder, name):
    """Made in another process, whose files are then gone."""
    files = {
        "job.py": JOB,
        "helper.py": f"import threading\nLOCK = threading.Lock()\nNAME = {name!r}\nSETTING = {{}}",
        "late.py": "def name():\n    from helper import NAME\n    return NAME",
        "by_name.py": "from helper import NAME",
        "unused.py": "PASSWORD = 'not for the cluster'",
        "kit/__init__.py": "",
        "kit/tools.py": "class Tool:\n    def name(self):\n        from .deep import leaf\n        return leaf.NAME",
        "kit/deep/leaf.py": "import helper\nNAME = helper.NAME",
    }
    for path, text in files.items():
        (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / name / path).write_text(text)
    subprocess.run([sys.executable, folder / name / "job.py", folder / "shipment"], check=True, capture_output=True)
    (folder / name).rename(folder / f"{name}-gone")
    return pickle.loads((folder / "shipment").read_bytes())


@pytest.fixture
def load():
    namespaces, before = [], (builtins.__import__, set(sys.modules))

    def load(shipment):
        graph, namespace = unpack(shipment, "a worker")
        namespaces.append(namespace)
        return {node.name: node.step for node in graph.nodes}

    yield load
    for namespace in namespaces:
        namespace.close()
    assert builtins.__import__ is before[0]
    assert not [name for name in set(sys.modules) - before[1] if name.startswith(("_job_", "helper", "kit"))]


@pytest.mark.slow
def test_two_jobs_keep_their_own_modules_and_their_tracebacks(tmp_path, load, capsys):
    shipments = {name: shipment_of(tmp_path, name) for name in ("one", "two")}
    bolts = {name: load(shipment)["probe"].bolt for name, shipment in shipments.items()}
    for name, bolt in bolts.items():
        assert bolt.names() == ({name}, {"set": "by the job"})
    assert capsys.readouterr().out == ""
    assert "not for the cluster" not in repr(shipments["one"])
    with pytest.raises(KeyError) as raised:
        bolts["one"].process(None, None)
    shown = "".join(traceback.format_exception(decode(encode(raised.value))))
    line = JOB.splitlines().index('        raise KeyError("from the bolt")') + 1
    assert f'"{tmp_path}/one/job.py", line {line}, in process\n    raise KeyError("from the bolt")' in shown


FACTOR = 1


class Scale(sg.Bolt):
    def process(self, batch, out):
        return FACTOR


def with_bolt(bolt, sink=None):
    topology = sg.Topology("shipped")
    topology.bolt("mine", bolt, topology.spout("in", MemorySpout(NUMBERS))).sink("out", sink or MemorySink())
    return topology._graph


def test_two_jobs_of_one_client_do_not_share_a_class(load, monkeypatch):
    """Nor is the client's own class touched."""
    module = type(sys)("streamgpu_job")
    monkeypatch.setitem(sys.modules, "streamgpu_job", module)
    exec("import streamgpu as sg\nclass Scale(sg.Bolt):\n  def process(self, *_): return FACTOR", vars(module))
    bolts = []
    for module.FACTOR in (2, 3):
        bolts.append(load(pack(with_bolt(module.Scale()), attached=True, same_folder=True))["mine"].bolt)
    module.FACTOR = 4
    assert [bolt.process() for bolt in (*bolts, module.Scale())] == [2, 3, 4]


def test_a_bolt_that_cannot_be_shipped_is_named():
    bolt = Scale()
    graph = with_bolt(bolt)
    bolt.lock = threading.Lock()
    with pytest.raises(sg.TopologyError, match=r'(?s)bolt "mine" cannot be shipped.*lock.*open\(\).*test_shipping.py'):
        pack(graph, attached=True, same_folder=True)


def test_a_package_that_a_node_lacks_is_named(monkeypatch):
    installed = type(sys)("only_in_the_client")
    installed.__file__ = pa.__file__
    monkeypatch.setitem(sys.modules, installed.__name__, installed)
    bolt = Scale()
    bolt.library = installed
    shipment = pack(with_bolt(bolt), attached=True, same_folder=True)
    monkeypatch.delitem(sys.modules, installed.__name__)
    with pytest.raises(sg.TopologyError, match=r"loaded on worker 3.*only_in_the_client.*Install it on every node"):
        unpack(shipment, "worker 3")


def test_what_a_memory_sink_holds_and_what_a_slice_was_cut_from_stay_behind():
    big, sink = pa.table({"n": range(1_000_000)}), MemorySink()
    topology = sg.Topology("small")
    topology.spout("in", MemorySpout(big.slice(0, 10))).sink("out", sink)
    sink.write(big.to_batches()[0])
    assert len(pack(topology._graph, attached=True, same_folder=True).graph) < 10_000


def test_built_in_steps_are_shipped_and_relative_paths_are_the_clients(tmp_path, monkeypatch, load):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text('{"n": 1, "ts": 1}\n')
    schema, timed = pa.schema({"n": pa.int64(), "ts": pa.int64()}), {"event_time": "ts", "max_delay": "1s"}
    topology = sg.Topology("all")
    streams = [
        topology.spout("file", FileSpout("in.jsonl"), **timed),
        topology.spout("followed", FileSpout("in.jsonl", schema=schema, follow=True), **timed),
        topology.spout("kafka", KafkaSpout("in", servers="127.0.0.1:1", schema=schema), **timed),
    ]
    rows = streams[0].union(*streams[1:]).filter(sg.col("n") > 0).with_columns(m=sg.col("n") * 2)
    sums = rows.map_batches(lambda batch: batch).key_by("n").window(sg.tumbling("1s")).aggregate(s=sg.col("m").sum())
    sums.sink("files", FileSink("out"))
    sums.sink("topic", KafkaSink("out", servers="127.0.0.1:1"))
    sums.sink("console", ConsoleSink())
    shipment = pack(topology._graph, attached=False, same_folder=False)
    monkeypatch.chdir("/")
    steps = load(shipment)
    assert list(steps) == [node.name for node in topology._graph.nodes]
    assert steps["file"].spout.partitions() == [str(tmp_path / "in.jsonl")]
    assert str(tmp_path / "out") in repr(steps["files"].sink)


class Picky(TransientError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def raised(error):
    try:
        raise error
    except Exception as caught:
        return caught


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        json.JSONDecodeError("bad", "{", 1),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ValueError(threading.Lock()),
        ExceptionGroup("both", [ValueError(1)]),
        Picky(code=7),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_class_text_and_cause(error, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or type(sys)(__name__))
    monkeypatch.setattr(sys.modules[__name__], "Picky", Picky, raising=False)
    outer = BoltError("outer")
    outer.__cause__ = raised(error)
    got = decode(encode(outer))
    assert type(got) is BoltError and type(got.__cause__) is type(error) and str(got.__cause__) == str(error)
    assert [frame.name for frame in traceback.extract_tb(got.__cause__.__traceback__)] == ["raised"]


def test_an_exception_passes_through_a_process_that_lacks_its_class(monkeypatch):
    module = type(sys)("users_file")
    source = """
        from streamgpu.core.errors import TransientError
        class Busy(TransientError):
            pass
    """
    exec(textwrap.dedent(source), vars(module))
    error = module.Busy("try later")
    error.code = 7
    between = decode(encode(error))
    assert isinstance(between, TransientError) and (type(between).__name__, str(between)) == ("Busy", "try later")
    monkeypatch.setitem(sys.modules, "users_file", module)
    got = decode(encode(between))
    assert type(got) is module.Busy and got.code == 7


def test_a_whole_path_is_shipped_as_it_is(tmp_path):
    topology = sg.Topology("whole")
    topology.spout("in", MemorySpout(pa.table({"n": [1]}))).sink("out", FileSink(tmp_path / "out"))
    shipment = pack(topology._graph, attached=True, same_folder=False)
    assert str(tmp_path / "out").encode() in shipment.graph
