"""What KafkaSpout and KafkaSink check before they touch the network."""

import pickle
import ssl
import subprocess
import sys

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import KafkaSink, KafkaSpout
from tests.harness import source

SCHEMA = pa.schema({"n": pa.int64(), "key": pa.string()})
SERVERS = "127.0.0.1:1"
SASL = {"security_protocol": "SASL_SSL", "sasl_plain_username": "me", "sasl_plain_password": "hunter2"}


def spout(topic="t", **arguments):
    return KafkaSpout(topic, **{"servers": SERVERS, "schema": SCHEMA} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topic": "a b"}, "not a Kafka topic's name"),
        ({"servers": ""}, 'must be "host:port"'),
        ({"servers": "127.0.0.1:99999"}, 'must be "host:port"'),
        ({"servers": "me:hunter2@127.0.0.1:1"}, "no scheme or user"),
        ({"schema": {"n": pa.int64()}}, "must be a pyarrow schema"),
        ({"format": "arvo"}, 'Did you mean "avro"'),
        ({"start": "soon"}, '"earliest", "latest" or a time'),
        ({"start": -1}, '"earliest", "latest" or a time'),
        ({"stop": "earliest"}, 'must be "latest"'),
        ({"group": ""}, "name of a consumer group"),
        ({"group": True}, "or False for none"),
        ({"retry_for": 5}, "not a duration"),
        ({"metadata": ["ofset"]}, 'Did you mean "offset"'),
        ({"metadata": ["key"]}, 'second column "key"'),
        ({"metadata": {"offset": "x", "partition": "x"}}, 'second column "x"'),
        ({"sasl_password": "hunter2"}, 'Did you mean "sasl_plain_password"'),
        ({"sasl_plain_password": "hunter2"}, 'no effect with security_protocol="PLAINTEXT"'),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, 'Set that to "SSL" or "SASL_SSL"'),
        ({"if_lost": "reset"}, "must be one of 'fail', 'skip'"),
        ({"client_rack": 1}, "the name of a rack"),
        ({"key": "n"}, "only to fill in tombstones"),
        ({"security_protocol": "TLS"}, "must be one of PLAINTEXT"),
        (SASL | {"sasl_plain_password": b"hunter2"}, "must be of type str, not bytes"),
        (SASL | {"sasl_plain_username": None}, "needs sasl_plain_username="),
        (SASL | {"sasl_mechanism": "MD5"}, "must be one of PLAIN"),
    ],
)
def test_a_mistake_is_named_at_the_users_line(arguments, message):
    with pytest.raises(sg.TopologyError, match=message) as caught:
        spout(**arguments)
    assert "test_arguments.py" in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"guarantee": "at_most_once"}, 'must be "exactly_once" or "at_least_once"'),
        ({"guarante": "exactly_once"}, 'Did you mean "guarantee"'),
        ({"transaction_timeout": "30d"}, "from 1 ms to 24 days"),
        ({"accept_loss": True}, "the number of the checkpoint"),
        ({"mode": "update"}, "must be one of 'append', 'upsert'"),
        ({"compression": "brotli"}, "must be one of 'gzip'"),
        ({"compresion": "gzip"}, 'Did you mean "compression"'),
        ({"key": ["n", "n"]}, "a list of different ones"),
        ({"key_format": "json"}, "needs key="),
        ({"key": "n", "key_format": "avro"}, "needs registry=, or .* key_schema="),
        ({"key": "n", "key_subject": "keys"}, "need key_format="),
        ({"headers": {"a": 1}}, "a list of columns"),
        ({"transactional_id_prefix": None}, "must be text"),
        ({"mode": "upsert"}, "needs key="),
        ({"headers": ["n", "text"]}, "leaves none"),
        ({"headers": ["nn"]}, 'Did you mean "n"'),
        ({"timestamp": "text"}, "needs times or epoch milliseconds"),
        ({"timestamp": "n", "format": "arrow"}, "has many rows"),
    ],
)
def test_a_mistake_in_a_sink_is_named(arguments, message):
    with pytest.raises(sg.TopologyError, match=message):
        KafkaSink("t", servers=SERVERS, **arguments).check(pa.schema({"n": pa.int64(), "text": pa.string()}))


def test_exactly_once_is_refused_without_checkpoints():
    pytest.importorskip("aiokafka")
    topology, rows = source({"n": [1]})
    rows.sink("out", KafkaSink("t", servers=SERVERS, guarantee="exactly_once"))
    with pytest.raises(sg.TopologyError, match='sink "out": guarantee="exactly_once" needs checkpoints'):
        topology.run(device="cpu")


@pytest.mark.parametrize("prepared", [b"\xff", b"[]", b'{"files": []}', b'{"kafka": 2}'])
def test_what_another_sink_prepared_is_refused(prepared):
    with pytest.raises(sg.ConnectorError, match="this KafkaSink cannot read"):
        KafkaSink("t", servers=SERVERS).commit(prepared)


def test_a_password_on_the_users_line_is_not_repeated():
    with pytest.raises(sg.TopologyError, match=r'sasl_plain_password="\*\*\*"') as caught:
        KafkaSink("t", servers=SERVERS, sasl_plain_password="hun'ter2", key="k")
    assert "ter2" not in str(caught.value)


def test_no_repr_holds_the_password():
    for connector in spout(**SASL), KafkaSink("t", servers=SERVERS, **SASL):
        assert repr(connector).endswith("('t', servers='127.0.0.1:1')")
        assert "hunter2" not in repr(vars(connector))


def test_metadata_columns_follow_the_schemas():
    copy = pickle.loads(pickle.dumps(spout(metadata={"timestamp": "at", "key": "id"})))
    assert copy.schema == pa.schema([*SCHEMA, ("at", pa.timestamp("ms", "UTC")), ("id", pa.binary())])


@pytest.mark.parametrize(("key", "message"), [("nn", 'Did you mean "n"'), ("tags", "cannot be a Kafka key")])
def test_a_sinks_key_must_be_a_plain_column(key, message):
    with pytest.raises(sg.TopologyError, match=message):
        KafkaSink("t", servers=SERVERS, key=key).check(pa.schema({"n": pa.int64(), "tags": pa.list_(pa.string())}))


def test_explaining_a_topology_neither_connects_nor_imports_the_client():
    script = f"""
import sys, pyarrow as pa, streamgpu as sg
from streamgpu.connectors import KafkaSink, KafkaSpout
topology = sg.Topology("copy")
rows = topology.spout("in", KafkaSpout("a", servers="{SERVERS}", schema=pa.schema({{"n": pa.int64()}})))
rows.sink("out", KafkaSink("b", servers="{SERVERS}", key="n"))
print(topology.explain(device="cpu"), "aiokafka" in sys.modules, "uvloop" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "decode Kafka record batches" in output
    assert output.split()[-2:] == ["False", "False"]
