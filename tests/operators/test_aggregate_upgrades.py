"""A new aggregate in an old step is null for the groups that had begun, and is never a partial value."""

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators import suite
from tests.operators.test_summaries import AGGREGATES, AUTUMN, EVENTS, EXPRS, KINDS, SQL

x = sg.col("x")
CUT = 170
SINCE_CUT = ", ".join(
    sql if name == "rows" else f"CASE WHEN min(n) >= {CUT} THEN {sql} END" for name, (_, sql) in AGGREGATES.items()
)
SMALL = {"k": pa.int64(), "x": pa.int64(), "ts": pa.int64()}


def topology(window, aggregates, schema=SMALL, max_delay="0s", emit=None):
    built = sg.Topology("upgraded")
    keyed = built.spout("in", Pushed(schema), event_time="ts", max_delay=max_delay).key_by("k", parallelism=2)
    collect((keyed if window is None else keyed.window(window, emit=emit)).aggregate(**aggregates).named(suite.NAME))
    return built


def push(harness, *given):
    harness.push("in", [dict(zip(SMALL, row, strict=True)) for row in given])


@pytest.fixture
def spilling():
    with suite.spilling(EVENTS.nbytes) as spilled_bytes:
        yield
    assert any(spilled_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_function_may_be_added_to_every_kind_of_window(kind, duck, spilling):
    """The output has nulls in the columns that an earlier row lacked, so a retraction must have them too."""
    window, emit, query = KINDS[kind]
    table, max_delay = (AUTUMN, "10h") if kind == "days" else (EVENTS, "1s")
    duck.register("t", table)
    before, after = (topology(window, each, table.schema, max_delay, emit) for each in ({"rows": sg.count()}, EXPRS))
    harness = Harness(before, threads=2, device="cpu")
    harness.push("in", table[:CUT])

    harness.restore(after)
    harness.push("in", table[CUT : CUT + 10])
    harness.restore()
    harness.rebalance({suite.NAME: 3})
    harness.push("in", table[CUT + 10 : 300])
    harness.checkpoint()
    harness.crash()
    harness.restore()
    harness.push("in", table[300:])
    harness.finish()

    suite.assert_same(suite.settled(harness.output("out")), duck.sql(query.replace(SQL, SINCE_CUT)).fetchall())


@pytest.mark.slow
def test_a_later_upgrade_does_not_build_on_a_partial_value_or_on_one_that_was_dropped():
    def version(**aggregates):
        return topology(sg.tumbling("1s"), {"n": sg.count(), **aggregates})

    harness = Harness(version(), device="cpu")
    later = {"total": x.sum(), "mean": x.mean(), "given": x.count(), "filled": x.sum().fill_null(0) + sg.count()}
    for key, upgraded in enumerate([version(total=x.sum()), version(**later)]):
        push(harness, (key, 10, 0))
        harness.restore(upgraded)
    push(harness, (0, 2, 0), (1, 2, 0), (2, 2, 0), (3, 1, 1000))
    harness.restore(version())
    push(harness, (3, 1, 1000))
    harness.restore(version(**later))
    push(harness, (3, 1, 1000), (4, 1, 1000))
    harness.finish()

    assert sorted(row[2:] for row in rows(harness.output("out"))) == [
        (0, 2, None, None, None, None),
        (1, 2, 12, 6.0, 2, 14),
        (2, 1, 2, 2.0, 1, 3),
        (3, 3, None, None, None, None),
        (4, 1, 1, 1.0, 1, 2),
    ]


@pytest.mark.slow
def test_a_retraction_is_null_in_a_new_column_even_if_the_state_could_give_it():
    harness = Harness(topology(None, {"total": x.sum()}), device="cpu")
    push(harness, (1, 5, 0))

    harness.restore(topology(None, {"total": x.sum(), "given": x.count()}))
    push(harness, (1, 1, 0), (2, 7, 0))

    assert sorted(suite.settled(harness.output("out"))) == [(1, 6, None), (2, 7, 1)]


@pytest.mark.slow
def test_a_late_row_that_waits_through_an_upgrade_makes_its_session_null():
    harness = Harness(topology(sg.session("1s"), {"n": sg.count()}), device="cpu")
    push(harness, (1, 1, 5000), (2, 1, 4900))

    harness.restore(topology(sg.session("1s"), {"n": sg.count(), "total": x.sum()}))
    push(harness, (2, 1, 5001), (3, 1, 5001))
    harness.finish()

    assert sorted(row[2:] for row in rows(harness.output("out"))) == [(1, 1, None), (2, 2, None), (3, 1, 1)]


def test_a_windows_rows_for_a_bolt_may_not_gain_a_column():
    class Quiet(sg.Bolt):
        def process(self, batch, out):
            pass

    def gathering(*columns):
        built = sg.Topology("upgraded")
        stream = built.spout("in", Pushed(SMALL), event_time="ts", max_delay="0s").select(*columns)
        collect(stream.key_by("k").window(sg.tumbling("1s")).bolt("quiet", Quiet()))
        return built

    harness = Harness(gathering("k"), device="cpu")
    push(harness, (1, 1, 0))
    with pytest.raises(sg.TopologyError, match="its open windows hold rows with other columns"):
        harness.restore(gathering("k", "x"))
