"""Top-N and deduplication of rows that change."""

import itertools
import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.testing import Harness
from tests.changes.tables import FEEDS, TIMED_FEEDS, check
from tests.harness import Pushed, collect, rows, source
from tests.operators import suite

TIMED = {"orders": TIMED_FEEDS}
WINDOWED = "(SELECT *, unnest(range(epoch_ms(ts) // {1} * {1}, epoch_ms(ts) - {0}, -{1})) AS w FROM orders)"

QUERIES = {
    "ranked": (
        lambda t: t.orders.key_by("customer").top_k(2, by=["price", "id"], rank="r").select("id", "note", "r"),
        "SELECT id, note, row_number() OVER (PARTITION BY customer ORDER BY price DESC NULLS LAST, id DESC) r "
        "FROM orders QUALIFY r <= 2",
    ),
    "ties": (
        lambda t: t.orders.select("note", "weight").top_k(7, by="note", reverse=True, ties=True, rank="r"),
        "SELECT note, weight, rank() OVER (ORDER BY note NULLS LAST) r FROM orders QUALIFY r <= 7",
    ),
    "equal rows": (
        lambda t: t.orders.select("amount").top_k(5, by="amount"),
        "SELECT amount FROM orders ORDER BY amount DESC NULLS LAST LIMIT 5",
    ),
    "equal rows, ranked": (
        lambda t: t.orders.select("weight").top_k(9, by="weight", rank="r"),
        "SELECT weight, row_number() OVER (ORDER BY weight DESC NULLS LAST) r FROM orders QUALIFY r <= 9",
    ),
    "distinct": (lambda t: t.orders.select("customer", "note").unique(), "SELECT DISTINCT customer, note FROM orders"),
    "first": (
        lambda t: t.orders.unique("customer").select("customer", "id"),
        "SELECT customer, id FROM orders QUALIFY row_number() OVER (PARTITION BY customer ORDER BY ts, id) = 1",
    ),
    "last": (
        lambda t: t.orders.unique("note", keep="last").select("note", "id"),
        "SELECT note, id FROM orders QUALIFY row_number() OVER (PARTITION BY note ORDER BY ts DESC, id) = 1",
    ),
    "tumbling": (
        lambda t: t.orders.key_by("note").window(sg.tumbling("20s")).top_k(2, by="id").select("window_start", "id"),
        f"SELECT w, id FROM {WINDOWED.format(20000, 20000)} "
        "QUALIFY row_number() OVER (PARTITION BY w, note ORDER BY id DESC) <= 2",
    ),
    "hopping": (
        lambda t: t.orders.window(sg.hopping("25s", every="10s")).top_k(3, by="id").select("window_start", "id"),
        f"SELECT w, id FROM {WINDOWED.format(25000, 10000)} "
        "QUALIFY row_number() OVER (PARTITION BY w ORDER BY id DESC) <= 3",
    ),
}


@pytest.mark.parametrize("name", QUERIES)
def test_the_top_of_a_changing_table(name, duck):
    feeds = TIMED if name in ("first", "last", "tumbling", "hopping") else {"orders": FEEDS[:-1]}
    for seed in range(3):
        check(*QUERIES[name], seed=seed, device="cpu", duck=duck, feeds=feeds)


@pytest.mark.parametrize("name", ["ranked", "hopping"])
def test_on_each_device(name, device_name, duck):
    check(*QUERIES[name], seed=3, device=device_name, duck=duck, feeds=TIMED, rounds=4)


def test_a_window_after_a_running_top_finds_each_retraction_in_its_rows_window(duck):
    def query(t):
        latest = t.orders.key_by("customer").top_k(2, by="id")
        return latest.window(sg.tumbling("20s")).top_k(1, by="id").select("window_start", "id")

    sql = (
        "SELECT epoch_ms(ts) // 20000 * 20000 w, max(id) FROM (FROM orders "
        "QUALIFY row_number() OVER (PARTITION BY customer ORDER BY id DESC) <= 2) GROUP BY w"
    )
    check(query, sql, seed=0, device="cpu", duck=duck, feeds={"orders": ["append"]})


def test_a_large_key_stays_in_order_and_its_retracted_rows_are_freed():
    topology, rng, table = sg.Topology("test"), random.Random(0), {}
    changes = topology.spout("in", Pushed({"id": pa.int64(), "n": pa.int64()})).as_changelog("id")
    collect(changes.top_k(3, by=["n", "id"], rank="r").named(suite.NAME))
    harness = Harness(topology)
    for _ in range(12):
        updates = {rng.randrange(2000): rng.randrange(10**6) for _ in range(2000)}
        harness.push("in", {"id": list(updates), "n": list(updates.values())})
        best = sorted((table := table | updates).items(), key=lambda row: row[::-1], reverse=True)[:3]
        expected = [(*row, rank) for rank, row in enumerate(best, 1)]
        assert sorted(suite.settled(harness.output("out"))) == sorted(expected)
    assert rows(harness.table(suite.NAME)) == expected
    assert suite.stored_rows(harness) == len(table)


def test_windows_of_early_results_are_freed_as_they_close():
    topology = sg.Topology("test")
    spout = Pushed({"k": pa.int64(), "ts": pa.int64()})
    stream = topology.spout("in", spout, event_time="ts", max_delay="0s")
    counts = stream.key_by("k").window(sg.tumbling("1s"), emit="1ms").aggregate(n=sg.count())
    collect(counts.window(sg.tumbling("1s")).top_k(1, by="n").named(suite.NAME).select("k", "n"))
    harness = Harness(topology)
    for keys, time in ([1], 0), ([2, 2], 1), ([3], 5000):
        harness.push("in", {"k": keys, "ts": [time] * len(keys)})
        harness.advance("1ms")
    assert sorted(suite.settled(harness.output("out"))) == [(2, 2), (3, 1)]
    assert suite.stored_rows(harness) == 1


def test_a_retraction_of_an_unknown_row_is_an_error():
    calls = itertools.count()
    topology = sg.Topology("test")
    table = topology.spout("in", Pushed({"id": pa.int64(), "v": pa.int64()})).as_changelog("id")
    unsteady = table.map_batches(lambda batch: batch.set_column(1, "v", pa.array(next(calls) for _ in batch["v"])))
    collect(unsteady.top_k(1, by="v"))
    harness = Harness(topology)
    harness.push("in", [{"id": 1, "v": 1}])
    with pytest.raises(sg.DataError, match="retraction of a row that it does not have"):
        harness.push("in", [{"id": 1, "v": 2}])


def test_any_row_is_the_first():
    assert rows(source({"k": [1, 1], "v": [2, 1]})[1].unique("k", keep="any").collect()) == [(1, 2)]
