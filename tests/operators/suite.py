"""The checks that every stateful operator must pass.

A test makes a `Case`, and checks each variant of it:

    @pytest.mark.parametrize("variant", suite.VARIANTS)
    def test_x(variant, device_name):
        suite.check(CASE, variant, device_name)

The first two run on threads, from bounded tables. The others are stepped in a `Harness`, and "small batches" ends by
letting time pass, after which no state may be left. "spilling" spills all along, through a rebalance and a crash.
"""

import contextlib
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.operators.event_time import ROWS_TO_BELIEVE
from streamgpu.runtime import memory
from streamgpu.state.store import store
from streamgpu.testing import Harness
from tests.cpu_oracle import NO_ANSWER
from tests.harness import Pushed, collect, rows

NAME = "subject"
_MARKS = {
    "one batch": [pytest.mark.not_emulated],
    "threads": [],
    "small batches": [pytest.mark.slow],
    "crash": [],
    "rebalance": [pytest.mark.slow],
    "spilling": [pytest.mark.slow, pytest.mark.not_emulated],
}
_FAR_MS = 4 * 10**12


def variants(not_emulated=()):
    """Return pytest's parameters. `not_emulated` names further variants that the emulated device leaves out."""
    return [
        pytest.param(name, marks=[*marks, pytest.mark.not_emulated] if name in not_emulated else marks)
        for name, marks in _MARKS.items()
    ]


VARIANTS = variants()


@dataclass
class Case:
    tables: dict[str, pa.Table]
    """Each spout's rows as they arrive, in one partition. Column "ts" is event time in ms."""
    build: Callable[..., sg.Stream]
    """`build(*streams, parallelism=)` returns the stream of the bolt under test, which reads the tables in order.

    If that bolt is further upstream, name it `NAME`.
    """
    expected: Callable[[], pa.Table | list[tuple]]
    """The oracle's rows, in any order, with times as epoch ms. For an updating stream: the final ones, less `_op`."""
    max_delay: str = "1s"
    keyed: bool = True
    """Whether it can have several tasks."""
    forgets: bool = True
    """Whether the watermark alone empties its state."""
    spills: bool = True
    """Whether it has state by key, which can go to disk."""
    timeless: set[str] = field(default_factory=set)
    """The tables that have no event time. They are pushed whole, before the others."""
    left_out: list[int] | None = None
    """The "id" of each row that the bolt's `.late` stream must have. With None, no row is late."""


def check(case, variant, device):
    assert variant in _MARKS
    if variant in ("one batch", "threads"):
        found = _run_bounded(
            case, device, *((None, 1, 1) if variant == "one batch" else (_longest(case) // 7 + 1, 3, 2))
        )
    elif variant == "spilling":
        with spilling(sum(table.nbytes for table in case.tables.values()) // 2) as spilled_bytes:
            found = _run_stepped(case, device, variant)
        assert any(spilled_bytes) == case.spills
    else:
        found = _run_stepped(case, device, variant)
    if (expected := case.expected()) is NO_ANSWER:
        expected = settled(_run_bounded(case, "cpu", None, 1, 1)["out"])
    assert_same(settled(found["out"]), rows(expected) if isinstance(expected, pa.Table) else expected)
    if case.left_out is not None:
        assert sorted(found["late"]["id"].to_pylist()) == sorted(case.left_out)


def settled(table):
    """Return an append-only stream's rows, or what is left of an updating one's, whose retractions must match."""
    if table.schema.names[-1:] != ["_op"]:
        return rows(table)
    held, values = Counter(), {}
    for *row, op in rows(table):
        text = repr(row)  # So that NaN equals itself.
        values[text] = tuple(row)
        held[text] += {"insert": 1, "retract": -1}[op]
        assert held[text] >= 0, f"{row} was retracted, and had not been inserted"
    return [values[text] for text in held.elements()]


def assert_same(found, expected):
    """In any order, and floats to within rounding."""
    assert expected, "the oracle has no rows, so this would prove nothing"
    found, expected = sorted(found, key=_order), sorted(map(tuple, expected), key=_order)
    for ours, theirs in zip(found, expected, strict=False):
        assert list(ours) == [
            pytest.approx(v, rel=1e-9, abs=1e-9, nan_ok=True) if type(v) is float else v for v in theirs
        ]
    assert len(found) == len(expected)


def _order(row):
    exact = [repr(value) for value in row if type(value) is not float]
    return exact, [
        (math.isnan(value), 0 if math.isnan(value) else round(value, 6)) for value in row if type(value) is float
    ]


def _longest(case):
    return max(map(len, case.tables.values()))


def _build(case, spout_of, parallelism):
    topology = sg.Topology("suite")
    streams = []
    for name, table in case.tables.items():
        if name in case.timeless:
            streams.append(topology.spout(name, spout_of(table)))
        else:
            stream = topology.spout(name, spout_of(table), event_time="ts", max_delay=case.max_delay)
            streams.append(stream.filter(sg.col("ts").cast(pa.int64()) < _FAR_MS))
    stream = case.build(*streams, parallelism=parallelism if case.keyed else 1)
    sinks = {"out": collect(stream if any(node.name == NAME for node in topology._graph.nodes) else stream.named(NAME))}
    return topology, sinks | ({} if case.left_out is None else {"late": collect(stream.late, "late")})


def _run_bounded(case, device, batch_rows, threads, parallelism):
    topology, sinks = _build(case, lambda table: MemorySpout(table, batch_rows=batch_rows), parallelism)
    report = topology.run(threads=threads, device=device)
    assert (report.rows_late > 0, report.rows_dropped) == (case.left_out is not None, 0)
    return {name: sink.table() for name, sink in sinks.items()}


@contextlib.contextmanager
def spilling(piece_bytes):
    """Spill after half of all calls, read back in small pieces, and track dirty keys however few there are.

    Under a real limit a task waits to spill again until it has doubled. Yields the spilled bytes after each call.
    """
    rng, spilled_bytes = random.Random(0), []

    def must_spill(budget, account):
        spilled_bytes.append(account.spilled_bytes * (account.bolt == NAME))
        return rng.random() < 1 / 2

    with (
        mock.patch.multiple(memory.StateBudget, must_spill=must_spill, has_room=lambda *_: False),
        mock.patch.object(memory, "_PIECE_BYTES", (piece_bytes, piece_bytes)),
        mock.patch.object(store, "_FEW_KEYS", 1),
    ):
        yield spilled_bytes


def _run_stepped(case, device, variant):
    def build(parallelism):
        return _build(case, lambda table: Pushed(table.schema), parallelism)[0]

    rng = random.Random(variant)
    harness = Harness(build(1 if variant == "small batches" else 2), seed=1, threads=2, device=device)
    pushes = _pushes(case, rng, {"small batches": 40, "spilling": 5}.get(variant, 9))
    for at, (name, piece) in enumerate(pushes):
        harness.push(name, piece)
        if variant == "crash" and at == len(pushes) // 3:
            harness.checkpoint()
        elif variant == "crash" and at == len(pushes) // 2:
            harness.crash()
            harness.restore(build(3), threads=1)
        elif variant == "crash" and at == 3 * len(pushes) // 4:
            harness.restore(build(1), device="cpu")
        elif variant == "rebalance" and case.keyed and at in (len(pushes) // 3, 2 * len(pushes) // 3):
            harness.rebalance({NAME: 3 if at == len(pushes) // 3 else 1})
        elif variant == "spilling" and case.keyed and at == 1:
            harness.rebalance({NAME: 1})
        elif variant == "spilling" and at in (len(pushes) // 2 - 1, len(pushes) // 2):
            harness.checkpoint()
        elif variant == "spilling" and at == len(pushes) // 2 + 1:
            harness.crash()
            harness.restore(build(2))
    if variant == "small batches" and case.forgets:
        _let_time_pass(case, harness)
    else:
        harness.finish()
    return {name: harness.output(name) for name in harness._sinks}


def _pushes(case, rng, count):
    """Cut each table at random, with some pieces of one row, and interleave the pieces."""
    waiting = {}
    for name, table in case.tables.items():
        cuts = rng.sample(range(len(table)), min(count, len(table)))
        cuts = sorted({0, len(table), *cuts, *(cut + 1 for cut in cuts[: count // 4])})
        waiting[name] = [table.slice(start, stop - start) for start, stop in itertools.pairwise(cuts)]
    turns = [name for name, pieces in waiting.items() for _ in pieces]
    rng.shuffle(turns)
    return [(name, waiting[name].pop(0)) for name in sorted(turns, key=lambda name: name not in case.timeless)]


def _let_time_pass(case, harness):
    """Move the watermark far on, by rows that are filtered out. All results must be out, and no state left."""
    for name, table in case.tables.items():
        if name not in case.timeless:
            far = pa.array([_FAR_MS]).cast(table["ts"].type)
            row = table.slice(0, 1).set_column(table.schema.names.index("ts"), "ts", far)
            harness.push(name, pa.concat_tables([row] * ROWS_TO_BELIEVE))
    assert stored_rows(harness) == 0


def stored_rows(harness, bolt=NAME):
    """Take a checkpoint, and count the rows that it has for a bolt."""
    harness.checkpoint()
    return sum(part.rows for part in harness._store.latest().bolts[bolt].parts.values())
