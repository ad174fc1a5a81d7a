"""Our side of the rows that `test_suite.py` leaves out, at a tiny size. Each checks its own answers."""

import contextlib
import importlib
import math

import pytest

from benchmarks.suite.bench import Bench
from tests.kafka_broker import needs_broker


def run(module, row, folder):
    bench = Bench(folder, folder, peers=[], queries=[], scale=0.001, fixed_rounds=1)
    return list(getattr(importlib.import_module(f"benchmarks.suite.{module}"), row)(bench))


@pytest.mark.slow
@pytest.mark.parametrize(
    "module, row",
    [
        ("files", "strings"),
        ("growth", "growth"),
        ("long_runs", "restore"),
        ("vectors", "nearest"),
        ("small_batches", "small"),
        ("gpu_host", "host"),
    ],
)
def test_a_row_gives_figures(module, row, tmp_path):
    assert run(module, row, tmp_path)


@pytest.mark.parametrize(
    "module, row",
    [
        pytest.param(*each, marks=needs_broker)
        for each in [("kafka", "lz4"), ("kafka", "relay"), ("latency", "latency")]
    ],
)
def test_a_row_on_kafka_gives_figures(module, row, kafka, tmp_path, monkeypatch):
    if row != "lz4":  # Every row starts a broker in the same way, which takes longer than the row.
        monkeypatch.setattr("benchmarks.suite.topics.KafkaBroker", lambda settings: contextlib.nullcontext(kafka))
    monkeypatch.setattr("benchmarks.suite.latency._MOST_BEHIND_SECONDS", math.inf)
    assert run(module, row, tmp_path)
