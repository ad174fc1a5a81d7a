"""Groups that a kernel finds, against RE2."""

import random

import pyarrow as pa
import pytest

from streamgpu.expr import regex
from streamgpu.expr.api import col
from streamgpu.expr.host import strings
from streamgpu.expr.rows.regex import find_groups
from tests.expr.harness import program_of, run, with_garbage

ATOMS = ["a", "b", " ", ".", r"\d", r"\S", r"\W", "[ab]", "[^a]", r"[^\s\]]", "[]a-]", "[0-9b]", r"\.", "(?i:k)", "é"]
REPEATS = ["", "", "", "?", "*", "+", "*?", "+?", "{2}", "{1,2}", "{2,}"]


def pattern(some, depth=0):
    def piece():
        if depth < 2 and some.random() < 0.4:
            inner = "|".join(pattern(some, depth + 1) for _ in range(some.randint(1, 2)))
            return f"({some.choice(['', '', '?:'])}{inner}){some.choice(['', '?'])}"
        return some.choice(["^", "$"]) if some.random() < 0.08 else some.choice(ATOMS) + some.choice(REPEATS)

    return "".join(piece() for _ in range(some.randint(0 if depth else 1, 3)))


def by_re2(texts, pattern):
    names = [str(number) for number in range(1, 1 + len(strings.group_names(pattern)))]
    type = pa.struct(dict.fromkeys(names, pa.string()))
    return strings.extractor(pattern, range(1, 1 + len(names)), type)(texts).to_pylist()


def test_random_patterns_find_what_re2_does(stream):
    some = random.Random(1)
    texts = pa.array([None, *("".join(some.choices("aaab1 .]\nKé\u212a", k=some.randint(0, 9))) for _ in range(60))])
    data, in_kernel = pa.record_batch({"t": texts}), 0
    for _ in range(30 if stream.device.is_gpu else 500):
        each = f"({pattern(some)})"
        in_kernel += regex.compiled(each) is not None
        program = program_of(data.schema, {"g": col("t").str.extract_groups(each)})
        found = program.run(with_garbage(data, stream), stream).to_arrow(stream)["g"]
        assert found.to_pylist() == by_re2(texts, each), each
    assert in_kernel > (15 if stream.device.is_gpu else 300)


def test_a_row_that_would_backtrack_for_ever_is_left_to_re2(stream):
    hard, texts = "(a*)" * 12 + "(b)?c", pa.array(["a" * 3000, "aac", "a" * 3000 + " abc"])
    found = run(stream, {"t": texts}, {"g": col("t").str.extract_groups(hard)})["g"].to_pylist()
    assert [(each["1"], each["13"]) for each in found] == [(None, None), ("aa", None), ("a", "b")]


@pytest.mark.parametrize("words", [r"\w+", r"(?:\w)+"], ids=["kernel", "host"])
def test_a_pattern_runs_once_however_many_groups_are_read(stream, words, monkeypatch):
    def part(name):
        return col("t").str.extract_groups(rf"(?P<verb>{words}) (\d+)").struct.field(name)

    runs, launch, extract = [], type(stream).launch, strings.pc.extract_regex
    data = pa.record_batch({"t": ["GET 200", "-", None]})
    program = program_of(data.schema, part("2").is_not_null(), {"verb": part("verb"), "code": part("2")})
    monkeypatch.setattr(type(stream), "launch", lambda s, k, *a: (runs.append(k is find_groups), launch(s, k, *a)))
    monkeypatch.setattr(strings.pc, "extract_regex", lambda *a: (runs.append(True), extract(*a))[1])
    assert program.run(with_garbage(data, stream), stream).to_arrow(stream).to_pylist() == [
        {"verb": "GET", "code": "200"}
    ]
    assert sum(runs) == 1


def test_the_time_of_a_web_log_is_read_in_the_kernel():
    time = col("t").str.to_datetime("%d/%b/%Y:%H:%M:%S %z")
    assert program_of(pa.schema({"t": pa.string()}), {"time": time}).on_host == []
