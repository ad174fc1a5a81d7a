from datetime import timedelta

import pytest

from streamgpu import TopologyError
from streamgpu.core.time import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("500ms", timedelta(milliseconds=500)),
        ("10s", timedelta(seconds=10)),
        ("1.5s", timedelta(seconds=1.5)),
        ("5m", timedelta(minutes=5)),
        ("1h 30m", timedelta(minutes=90)),
        ("1d", timedelta(days=1)),
        ("7us", timedelta(microseconds=7)),
    ],
)
def test_text_and_timedelta_agree_and_formatting_reads_back(text, expected):
    micros = parse_duration(text, "size")
    assert timedelta(microseconds=micros) == expected
    assert parse_duration(expected, "size") == micros == parse_duration(format_duration(micros), "size")


@pytest.mark.parametrize(
    "bad", ["", "10", "ten seconds", "10 sec", "-1s", "0s", "1mo", "0.1us", 10, None, "9" * 30 + "d"]
)
def test_a_bad_duration_names_its_argument(bad):
    with pytest.raises(TopologyError, match="size="):
        parse_duration(bad, "size")
