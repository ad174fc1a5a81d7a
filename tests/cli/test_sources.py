import pyarrow as pa
import pytest
import typer
from typer.testing import CliRunner

from streamgpu.cli.schema import as_python
from streamgpu.cli.sources import peek, schema
from streamgpu.connectors import KafkaSink, MemorySpout
from streamgpu.topology import Topology

app = typer.Typer()
app.command()(schema)


def pasted(text):
    exec(text, names := {})
    return names["SCHEMA"]


def test_what_is_printed_makes_the_same_schema():
    types = [pa.null(), pa.bool_(), pa.uint8(), pa.float16(), pa.float32(), pa.float64(), pa.large_string()]
    types += [pa.binary(), pa.binary(3), pa.date32(), pa.time64("ns"), pa.duration("s"), pa.decimal256(40, 2)]
    types += [pa.timestamp("us"), pa.timestamp("ms", "UTC"), pa.uuid(), pa.list_(pa.float32(), 4), pa.struct([])]
    types += [pa.map_(pa.string(), pa.large_list(pa.struct({"a": pa.list_(pa.int64())})))]
    types += [pa.dictionary(pa.int32(), pa.string(), True)]
    wanted = pa.schema([(f'{n} "é\\' + "\n\x1b" * (n % 2), type) for n, type in enumerate(types)])
    assert pasted(as_python(wanted)) == wanted
    assert "\x1b" not in as_python(wanted)


def test_a_file_that_is_ambiguous_is_settled_by_a_flag(tmp_path):
    (path := tmp_path / "a.csv").write_text("zip;day;price\n02134;01/02/2024;1,5\n")
    result = CliRunner().invoke(app, [str(path)])
    assert (result.exit_code, result.stdout) == (1, "")
    assert 'column "day" has "01/02/2024"' in result.stderr and "date_order" in result.stderr
    result = CliRunner().invoke(app, [str(path), "--date-order", "dmy"])
    assert pasted(result.stdout) == pa.schema({"zip": pa.string(), "day": pa.date32(), "price": pa.float64()})
    assert CliRunner().invoke(app, [str(path), "--quoted-numbers"]).exit_code == 2


def test_peek_prints_the_first_rows_as_they_are_read(tmp_path):
    (path := tmp_path / "a.csv").write_text("n;text\n1;a\x1b\n2;b\n3;c\n")
    (peeking := typer.Typer()).command()(peek)
    result = CliRunner().invoke(peeking, [str(path), "-n", "2"])
    assert (result.stdout, result.stderr) == ('{"n":1,"text":"a\\u001b"}\n{"n":2,"text":"b"}\n', "")
    assert CliRunner().invoke(peeking, [str(tmp_path / "none.csv")]).exit_code == 1


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.xdist_group("kafka")
def test_a_topic_is_sampled(kafka):
    topic, topology, table = kafka.create_topic(), Topology("fill"), pa.table({"n": [1], "s": ["a"]})
    topology.spout("in", MemorySpout(table)).sink("out", KafkaSink(topic, servers=kafka.servers))
    topology.run(device="cpu")
    assert pasted(CliRunner().invoke(app, [f"kafka://{kafka.servers}/{topic}"]).stdout) == table.schema
