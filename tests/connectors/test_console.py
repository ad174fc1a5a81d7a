import json

from streamgpu.connectors import ConsoleSink
from tests.harness import source


def test_rows_are_printed_as_json_lines(capsys):
    topology, stream = source({"n": [1, None, 3], "word": ["é", "a\nb", None]}, 2)
    stream.sink("out", ConsoleSink())
    topology.run()
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"n": 1, "word": "é"},
        {"n": None, "word": "a\nb"},
        {"n": 3, "word": None},
    ]
