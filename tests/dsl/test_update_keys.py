"""The key that a sink applies an updating stream by, and a column named `_op` in a stream that is not updating."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, PostgresSink
from tests.harness import collect, rows, source

k, x, total, op = map(sg.col, ["k", "x", "total", "_op"])
EVENTS = {"k": [1, 2, 3], "x": [5, 5, 6], "ts": [0, 0, 0]}
ONLY_TOTALS = pa.schema({"total": pa.int64(), "_op": pa.string()})
HOUR = sg.tumbling("1h")


class Passes(sg.Bolt):
    accepts_updates = True

    def process(self, batch, out):
        out.emit(batch)


class Keyed(MemorySink):
    changelog_mode = "upsert"

    def check_update_key(self, key):
        self.key = key
        return key


def totals(stream):
    return stream.key_by("k").aggregate(total=x.sum())


def early(stream):
    return stream.key_by("k").window(HOUR, emit="1s").aggregate(total=x.sum())


def through_a_bolt(topology, stream):
    return topology.bolt("passes", Passes(), totals(stream).global_grouping())


def to_postgres(build, **options):
    """It is never run, so no server is needed."""
    pytest.importorskip("psycopg")
    sink = PostgresSink("totals", dsn="postgresql://localhost/shop", **options)
    build(*source(EVENTS, event_time="ts")).sink("out", sink)
    return sink._key


@pytest.mark.parametrize("options", [{}, {"key": "total"}])
@pytest.mark.parametrize(
    "build",
    [
        lambda t, s: totals(s).select("total"),
        lambda t, s: totals(s).select("total").filter(total > 0).with_columns(k=total),
        lambda t, s: totals(s).with_columns(k=k % 2),
        lambda t, s: totals(s).select("total", k=total),
        lambda t, s: totals(s).map_batches(print, schema=ONLY_TOTALS),
        lambda t, s: early(s).select("k", "total"),
        lambda t, s: through_a_bolt(t, s).select("total"),
        lambda t, s: s.key_by("k").top_k(2, by="x", rank="place").select("k", total=x),
    ],
)
def test_a_keyed_sink_is_refused_once_the_key_is_gone(build, options):
    with pytest.raises(sg.TopologyError, match=r"(?s)drops or replaces .*test_update_keys\.py"):
        to_postgres(build, **options)


@pytest.mark.parametrize(
    "build",
    [
        through_a_bolt,
        lambda t, s: totals(s).map_batches(print, one_to_one=False),
        lambda t, s: s.key_by().top_k(3, by="x"),
        lambda t, s: s.key_by().top_k(1, by="x", ties=True),
    ],
)
def test_a_key_that_may_repeat_must_be_given_by_the_user(build):
    with pytest.raises(sg.TopologyError, match="Give the sink key="):
        to_postgres(build)
    assert to_postgres(build, key="k") == ["k"]


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda t, s: totals(s).select("total", id=k), ["id"]),
        (lambda t, s: totals(s).with_columns(id=k, k=k % 2), ["id"]),
        (lambda t, s: totals(s).join(pa.table({"k": [1], "name": ["a"]}), on="k"), ["k"]),
        (lambda t, s: early(s).select("window_start", "k", "total"), ["window_start", "k", "total"]),
        (lambda t, s: s.key_by("k").top_k(2, by="x", rank="place"), ["k", "place"]),
    ],
)
def test_a_key_that_still_tells_rows_apart_is_passed_on(build, key):
    assert to_postgres(build) == key


def test_a_function_may_change_values_but_not_the_key():
    def run(column):
        topology, stream = source(EVENTS)
        halved = totals(stream).map_batches(lambda batch: batch.to_pydict() | {column: pc.divide(batch[column], 2)})
        halved.sink("out", sink := Keyed())
        topology.run(device="cpu")
        return sorted(rows(sink))

    assert run("total") == [(1, 2, "insert"), (2, 2, "insert"), (3, 3, "insert")]
    with pytest.raises(sg.BoltError, match='changed or reordered "k"'):
        run("k")


CHANGES = {"k": [1, 1], "x": [5, 5], "ts": [0, 0], "_op": ["insert", "retract"]}


@pytest.mark.parametrize(
    "build",
    [
        lambda t, s: s.aggregate(n=sg.count()),
        lambda t, s: s.window(HOUR).aggregate(n=sg.count()),
        lambda t, s: s.filter(x > 0).with_columns(y=x).union(s.with_columns(y=x)).window(HOUR).aggregate(n=x.sum()),
        lambda t, s: s.filter(op == "insert").union(s).aggregate(n=sg.count()),
        lambda t, s: s.window(HOUR).top_k(2, by="x"),
        lambda t, s: s.select("k").join(s, on="k", within="1s"),
        lambda t, s: t.bolt("passes", Passes(), s).aggregate(n=sg.count()),
    ],
)
def test_a_spouts_retractions_are_not_counted_as_rows(build):
    with pytest.raises(sg.TopologyError, match=r"(?s)not declared a changelog.*drop or rename"):
        build(*source(CHANGES, event_time="ts"))


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda s: s.filter(x > 0), [(1, 5, 0, "insert"), (1, 5, 0, "retract")]),
        (lambda s: s.select(op=op).window(HOUR).aggregate(n=sg.count()).select("n"), [(2,)]),
        (lambda s: s.filter(op == "insert").window(HOUR).aggregate(n=sg.count()).select("n"), [(1,)]),
        (lambda s: s.key_by("_op").window(HOUR).aggregate(n=sg.count()).select("n"), [(1,), (1,)]),
    ],
)
def test_they_may_be_copied_or_counted_on_purpose(build, wanted):
    topology, stream = source(CHANGES, event_time="ts")
    sink = collect(build(stream))
    topology.run(device="cpu")
    assert rows(sink) == wanted
