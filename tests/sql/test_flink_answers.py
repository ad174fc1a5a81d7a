"""Scalar expressions give the types and values that real Flink gave, but for the differences that the manual lists.

flink_answers.jsonl has each expression with Flink's answer. To add one, append `["TEXT"]` and run
`python -m tests.sql.test_flink_answers`, which asks the benchmarks' Flink again.
"""

import json
import math
import re
import subprocess
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.sql.types import sql_name
from tests.sql.scalars import evaluate, typed

RECORDED = Path(__file__).with_name("flink_answers.jsonl")
REFUSED, FAILS = ("REFUSED", None), ("FAILS", None)
DIFFERENCES = {
    # Flink refuses these.
    "9223372036854775808": ("DECIMAL(19, 0)", "9223372036854775808"),
    "MOD(-7.5e0, 2)": ("DOUBLE", "-1.5"),
    "1 != 1": ("BOOLEAN", "false"),
    "DATE '2024-01-02' < TIMESTAMP '2024-01-02 00:00:01'": ("BOOLEAN", "true"),
    "'a' || 1": ("STRING", "a1"),
    # It refuses this only once it generates code, and fails on these only as it folds constants.
    "'1' = 1": REFUSED,
    "7e0 / 0": ("DOUBLE", "Infinity"),
    "LPAD('hi', -1, 'x')": REFUSED,
    "LPAD('hi', 5, '')": REFUSED,
    # The parser puts a 0 before the point.
    ".5": ("DECIMAL(2, 1)", "0.5"),
    # It wraps round.
    "2147483647 + 1": ("BIGINT", "2147483648"),
    "CAST(9223372036854775807 AS BIGINT) + 1": FAILS,
    "CAST(300 AS TINYINT)": FAILS,
    # It gives -1 for a null of a type that it has taken to be NOT NULL.
    "ARRAY[1, 2, 3][4]": ("INT", None),
    "ARRAY[1, 2, 3][1 - 1]": ("INT", None),
    "ARRAY[1, 2, 3][1 - 2]": ("INT", None),
    "MAP['a', 1]['z']": ("INT", None),
    # It is a second out before 1970, takes a byte for a character, and cuts a text to its first length.
    "YEAR(TIMESTAMP '1969-12-31 23:59:59')": ("BIGINT", "1969"),
    "HOUR(TIMESTAMP '1969-12-31 23:59:59')": ("BIGINT", "23"),
    "ASCII('é')": ("INT", "233"),
    "UPPER('straße')": ("STRING", "STRAẞE"),
    "TO_TIMESTAMP_LTZ(1700000000.5, 0)": ("TIMESTAMP_LTZ(3)", "2023-11-14T22:13:20.5Z"),
    # Its JSON may have more after it, and its times have no trailing zeros.
    "'null x' IS JSON": ("BOOLEAN", "false"),
    "JSON_STRING(TIMESTAMP '2024-02-29 12:00:00.500')": ("STRING", '"2024-02-29T12:00:00.500"'),
    """JSON_VALUE('{"a": "7"}', '$.a' RETURNING INTEGER)""": ("INT", "7"),
}
CASES = {text: tuple(answer) for text, *answer in map(json.loads, RECORDED.read_text().splitlines())} | DIFFERENCES
ANSWERED = [text for text, answer in CASES.items() if answer not in (REFUSED, FAILS)]
_GROUP = 40


def _family(type):
    """Text has no length here, integer results may be wider, and a time has 0, 3, 6 or 9 places."""
    type = re.sub(r"(VAR)?CHAR\(\d+\)", "STRING", re.sub(r"BINARY\(\d+\)", "BYTES", type)).replace("`", "")
    return re.sub(r"\b(TINY|BIG)?INT\b", "INTEGER", type).replace("TIMESTAMP(1)", "TIMESTAMP(3)")


def _agrees(ours, theirs):
    match ours:
        case _ if ours is None or theirs is None:
            return ours is theirs
        case list() | dict():
            items = list(ours.values()) if isinstance(ours, dict) else ours
            return len(items) == len(theirs) and all(map(_agrees, items, theirs))
        case float():
            return ours == pytest.approx(float(theirs), rel=1e-15, abs=0) or (math.isnan(ours) and theirs == "NaN")
        case datetime() | date() | time():
            return ours == type(ours).fromisoformat(theirs)
        case Decimal():
            return f"{ours:f}" == theirs
        case bool():
            return str(ours).lower() == theirs
    return (ours.decode() if isinstance(ours, bytes) else str(ours)) == theirs


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, len(ANSWERED), _GROUP))
def test_types_and_values_are_flinks(first):
    row, wrong = evaluate(ANSWERED[first : first + _GROUP]), []
    for text, column in zip(row.schema.names, row.columns, strict=True):
        type, value = CASES[text]
        ours = float(column.cast(pa.string())[0].as_py()) if column.type == pa.float32() else column[0].as_py()
        if _family(sql_name(column.type)) != _family(type) or not _agrees(ours, value):
            wrong.append(f"{text} is {sql_name(column.type)} {ours!r}, and not {type} {value!r}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("text", [text for text, answer in CASES.items() if answer == REFUSED])
def test_what_flink_refuses_is_refused(text):
    with pytest.raises(sg.TopologyError, match=r"\^"):
        typed(text)


@pytest.mark.slow
@pytest.mark.parametrize("text", [text for text, answer in CASES.items() if answer == FAILS])
def test_what_fails_in_flink_is_an_error_in_data(text):
    with pytest.raises(sg.DataError):
        evaluate([text])


def _record():
    from benchmarks.jobs.flink.scripts import SETTINGS
    from benchmarks.suite.environments import class_path

    texts = [json.loads(line)[0] for line in RECORDED.read_text().splitlines()]
    command = ["java", "-Duser.timezone=UTC", "-cp", class_path("flink"), Path(__file__).with_name("Answers.java")]
    settings = [f"{name}={value}" for name, value in SETTINGS.items()]
    done = subprocess.run([*command, *settings], input="\n".join(texts), stdout=subprocess.PIPE, text=True, check=True)
    lines = {answer[0]: answer for answer in map(json.loads, done.stdout.splitlines())}
    RECORDED.write_text("".join(json.dumps(lines[text], ensure_ascii=False) + "\n" for text in texts))


if __name__ == "__main__":
    _record()
