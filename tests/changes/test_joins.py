"""Joins whose inputs or results are updating."""

import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.connectors import KafkaSpout, MemorySink, MemorySpout
from streamgpu.operators.join import updating_join
from streamgpu.testing import Harness
from tests.changes.tables import FEEDS, TIMED_FEEDS, ChangingTable, check
from tests.harness import Pushed, collect, rows
from tests.operators import suite

HOWS = "inner", "left", "right", "full", "semi", "anti"
KEYS = {"left_on": "customer", "right_on": "id"}
ANY_FEED = {"orders": FEEDS, "customers": FEEDS}
RICH = sg.col("amount") > sg.col("credit")


def cases(values, emulated):
    return [pytest.param(each, marks=() if each in emulated else pytest.mark.not_emulated) for each in values]


@pytest.fixture
def small_limits(monkeypatch):
    """So that small tables are swept often, and a batch's pairs come in several pieces."""
    monkeypatch.setattr(updating_join, "SLACK_ROWS", 4)
    monkeypatch.setattr(updating_join._JoinOutput, "most_rows", 25)


def shown(how, *columns):
    """A semi or an anti join has no right columns."""
    return columns[:-1] if how in ("semi", "anti") else columns


@pytest.mark.parametrize("how", cases(HOWS, ["full"]))
@pytest.mark.parametrize("where", [None, RICH], ids=["keys", "condition"])
@pytest.mark.usefixtures("small_limits")
def test_each_kind_equals_duckdbs(how, where, device_name, duck):
    columns = shown(how, "id", "note", "price", "tier")

    def query(t):
        return t.orders.join(t.customers, how=how, where=where, unbounded=True, **KEYS).select(*columns)

    on = "customer = c.id" + " AND amount > credit" * (where is not None)
    sql = f"SELECT o.{', '.join(columns)} FROM orders o {how} JOIN customers c ON {on}"
    seed, rounds = 2 * HOWS.index(how) + (where is None), 4 if device_name == "emulated" else 8
    check(query, sql, seed=seed, device=device_name, duck=duck, feeds=ANY_FEED, rounds=rounds)


@pytest.mark.parametrize("how", ["full", "semi", "anti"])
@pytest.mark.parametrize("where", [None, sg.col("note") < sg.col("tier")], ids=["keys", "condition"])
def test_many_equal_rows_on_both_sides(how, where, duck):
    def query(t):
        left = t.orders.select("note", k=sg.col("id") % 3)
        return left.join(t.customers.select("tier", k=sg.col("credit") % 4), "k", how, where=where).select(*columns)

    columns, on = shown(how, "note", "tier"), "o.id % 3 = credit % 4" + " AND note < tier" * (where is not None)
    sql = f"SELECT {', '.join(columns)} FROM orders o {how} JOIN customers ON {on}"
    check(query, sql, seed=HOWS.index(how), device="cpu", duck=duck, rounds=5)


def test_a_stream_joins_itself_and_then_a_join(duck):
    def query(t):
        later = t.orders.join(t.orders, "customer", "left", where=sg.col("id") < sg.col("id_right"))
        return later.join(t.customers, suffix="_c", **KEYS).select("id", "id_right", "tier")

    sql = """SELECT a.id, b.id, tier FROM orders a LEFT JOIN orders b ON a.customer = b.customer AND a.id < b.id
             JOIN customers c ON a.customer = c.id"""
    check(query, sql, seed=1, device="cpu", duck=duck)


@pytest.mark.parametrize("how", cases(["full", "anti"], ["full"]))
@pytest.mark.parametrize("bound", cases(["interval", "hopping"], ["hopping"]))
@pytest.mark.usefixtures("small_limits")
def test_a_bound_in_time_equals_duckdbs(how, bound, device_name, duck):
    options = {"between": ("-10s", "20s")} if bound == "interval" else {"window": sg.hopping("30s", every="20s")}
    columns = shown(how, *["window_start"] * (bound == "hopping"), "id", "tier")

    def query(t):
        return t.orders.join(t.customers, how=how, **KEYS, **options).select(*columns)

    each = "(SELECT w, t.* FROM {} t, range(-20000, 60000, 20000) s(w) WHERE epoch_ms(ts) - w BETWEEN 0 AND 29999)"
    start = "coalesce(o.w, c.w)" if how == "full" else "o.w"
    sql = {
        "interval": f"""SELECT o.{", ".join(columns)} FROM orders o {how} JOIN customers c
                        ON customer = c.id AND epoch_ms(c.ts) - epoch_ms(o.ts) BETWEEN -10000 AND 20000""",
        "hopping": f"""SELECT {start}, o.{", ".join(columns[1:])} FROM {each.format("orders")} o
                       {how} JOIN {each.format("customers")} c ON customer = c.id AND o.w = c.w""",
    }[bound]
    check(query, sql, seed=len(how), device=device_name, duck=duck, feeds=dict.fromkeys(ANY_FEED, TIMED_FEEDS))


@pytest.mark.parametrize(
    ("how", "customers", "time"), [("full", TIMED_FEEDS, "greatest(o.ts, c.ts)"), ("left", ["upserts"], "o.ts")]
)
def test_a_result_has_the_later_time_of_the_sides_that_have_one(how, customers, time, duck):
    def query(t):
        joined = t.orders.join(t.customers, how=how, **KEYS).select("id", "tier")
        return joined.window(sg.tumbling("10s")).top_k(1000, by="id").select("window_start", "id", "tier")

    sql = (
        f"SELECT epoch_ms({time}) // 10000 * 10000, o.id, tier FROM orders o {how} JOIN customers c ON customer = c.id"
    )
    check(query, sql, seed=3, device="cpu", duck=duck, feeds={"orders": TIMED_FEEDS, "customers": customers})


TIERS = pa.table({"who": [1, 1, 2, 3, 3, 3, None], "credit": [2, 8, 5, 0, 0, None, 1]})


@pytest.mark.parametrize(
    ("how", "where"),
    [("inner", None), ("left", RICH), ("semi", RICH), ("anti", None)],
    ids=["inner", "left", "semi", "anti"],
)
def test_a_lookup_in_a_table_with_repeated_keys(how, where, duck):
    columns = shown(how, "id", "amount", "credit")

    def query(t):
        table = TIERS if how == "anti" else MemorySpout(TIERS)
        return t.orders.join(table, how=how, left_on="customer", right_on="who", where=where).select(*columns)

    duck.register("tiers", TIERS)
    on = "customer = who" + " AND amount > credit" * (where is not None)
    sql = f"SELECT {', '.join(columns)} FROM orders {how} JOIN tiers ON {on}"
    check(query, sql, seed=HOWS.index(how), device="cpu", duck=duck, feeds={"orders": FEEDS[:-1]})


def test_a_lookup_refuses_to_retract_through_a_table_that_has_changed_since_the_checkpoint():
    def build(table):
        topology, orders, _ = tables()
        collect(orders.join(table, left_on="customer", right_on="who").select("id", "credit"))
        return topology

    harness = Harness(build(TIERS))
    harness.push("orders", inserts(id=[1], customer=[1]))
    harness.restore(build(TIERS[::-1]))
    harness.push("orders", inserts(id=[1], customer=[2]))
    assert suite.settled(harness.output("out")) == [(1, 5)]
    harness.restore(build(TIERS[1:]))
    with pytest.raises(sg.DataError, match="has changed since the checkpoint"):
        harness.push("orders", inserts(id=[1], customer=[3]))


def tables():
    """Return a topology, and its orders and customers as updating spouts."""
    topology = sg.Topology("test")
    return topology, *(ChangingTable(name, "spout", None).stream(topology) for name in ANY_FEED)


def inserts(**columns):
    return [row | {"ts": 0, "_op": "insert"} for row in pa.table(columns).to_pylist()]


def test_only_net_changes_are_emitted_and_retractions_come_first():
    topology, orders, customers = tables()
    collect(orders.select("id", "customer").join(customers.select("id", "tier"), how="left", **KEYS))
    harness, seen = Harness(topology), 0

    def changes(table, **columns):
        nonlocal seen
        harness.push(table, inserts(**columns))
        found = rows(harness.output("out"))[seen:]
        seen += len(found)
        return found

    assert changes("orders", id=[1], customer=[7]) == [(1, 7, None, "insert")]
    assert changes("customers", id=[7], tier=[None]) == []
    assert changes("customers", id=[7], tier=["tin"]) == [(1, 7, None, "retract"), (1, 7, "tin", "insert")]
    assert changes("customers", id=[7], tier=["gold"]) == [(1, 7, "tin", "retract"), (1, 7, "gold", "insert")]
    assert changes("orders", id=[1], customer=[7], amount=[5]) == []


@pytest.mark.parametrize("how", ["left", "semi"])
def test_a_hot_key_costs_only_its_matches_and_comes_out_in_bounded_batches(how, monkeypatch):
    """Work is counted as the rows that are paired."""
    paired, sizes, count = [], [], 20_000
    pairs, batch = updating_join._ChangelogJoiner._pairs, updating_join._JoinOutput._batch

    def counted(*arguments):
        for each in pairs(*arguments):
            paired.append(each[1].count)
            yield each

    def measured(self, *arguments):
        sizes.append((made := batch(self, *arguments)).nbytes / ceiling_bytes(self._stream))
        return made

    monkeypatch.setattr(updating_join._ChangelogJoiner, "_pairs", counted)
    monkeypatch.setattr(updating_join._JoinOutput, "_batch", measured)
    topology, orders, customers = tables()
    joined = orders.join(customers, how=how, where=RICH, **KEYS)
    collect(joined.filter(sg.col("tier" if how == "left" else "note") == "none").select("id"))
    harness = Harness(topology)
    harness.push("orders", inserts(id=list(range(count)), customer=[7] * count, amount=[5] * count))
    harness.push("customers", inserts(id=[7], tier=["x" * 4000], credit=[1]))
    assert sum(paired) == count
    assert 0 < max(sizes) <= 1
    harness.push("orders", inserts(id=[3], customer=[7], amount=[6]))
    assert sum(paired) <= count + 2


def stored_rows(harness, bolt="join-1"):
    harness.checkpoint()
    return sum(part.rows for part in harness._store.latest().bolts[bolt].parts.values())


def test_the_retracted_rows_of_a_hot_key_are_freed(monkeypatch):
    held, sweep = [], updating_join._ChangelogJoiner._sweep_if_due
    monkeypatch.setattr(
        updating_join._ChangelogJoiner, "_sweep_if_due", lambda self: (sweep(self), held.append(self.state_bytes))
    )
    topology, orders, customers = tables()
    sink = orders.join(customers, **KEYS).select("id", "amount", "tier")
    collect(sink.filter(sg.col("id") == 0))
    harness = Harness(topology)
    for amount in range(30):
        harness.push("orders", inserts(id=list(range(2000)), customer=[7] * 2000, amount=[amount] * 2000))
    harness.push("customers", inserts(id=[7], tier=["tin"]))
    assert rows(harness.output("out")) == [(0, 29, "tin", "insert")]
    assert max(held[15:]) <= max(held[:15])
    assert stored_rows(harness) == 2001


class Upserted(MemorySink):
    """An upsert sink with no key of its own."""

    changelog_mode = "upsert"

    def check_update_key(self, key):
        if not key:
            raise sg.TopologyError("it needs a key")
        self.key = tuple(key)
        return key


def by_customer(orders):
    return orders.key_by("customer").aggregate(n=sg.count())


@pytest.mark.parametrize(
    ("query", "key", "is_in_order"),
    [
        (lambda o, c: o.join(c, **KEYS), ("id",), False),
        (lambda o, c: o.join(c, how="anti", left_on="amount", right_on="credit"), ("id",), False),
        (lambda o, c: c.join(o, left_on="id", right_on="customer"), ("id_right",), False),
        (lambda o, c: c.join(o, how="right", left_on="id", right_on="customer"), ("id",), False),
        (lambda o, c: c.join(o, how="left", left_on="id", right_on="customer"), ("id", "id_right"), True),
        (lambda o, c: o.join(c, left_on="amount", right_on="credit"), ("id", "id_right"), False),
        (lambda o, c: by_customer(o).join(c, how="left", where=sg.col("n") > 2, **KEYS), ("customer",), True),
        (lambda o, c: by_customer(o).join(c, how="right", **KEYS), ("id",), True),
        (lambda o, c: o.join(c, **KEYS).join(c, left_on="amount", right_on="id", suffix="2"), ("id",), False),
        (lambda o, c: o.join(TIERS[1:3], left_on="customer", right_on="who", parallelism=2), ("id",), False),
    ],
)
def test_an_upsert_sink_is_given_the_key_and_each_keys_changes_in_order(query, key, is_in_order):
    topology, sink, rng = sg.Topology("test"), Upserted(), random.Random(1)
    sources = [ChangingTable(name, "spout", rng) for name in ANY_FEED]
    joined = query(*(table.stream(topology) for table in sources))
    joined.sink("out", sink)
    collect(joined, "changes")
    assert sink.key == key
    assert ("out-by-key" not in topology.explain()) == is_in_order
    harness = Harness(topology, threads=4)
    for table in rng.choices(sources, k=16):
        harness.push(table.name, [row for _ in range(8) for row in table.change()])
    held = {}
    for row in harness.output("out").to_pylist():
        op, identity = row.pop("_op"), tuple(row[name] for name in key)
        assert held.pop(identity, None) == (row if op == "retract" else None)
        held |= {identity: row} if op == "insert" else {}
    suite.assert_same(suite.settled(harness.output("out")), suite.settled(harness.output("changes")))


def plain(topology, name="plain", **options):
    options = {"event_time": "ts", "max_delay": "0s"} | options
    return topology.spout(name, Pushed({"id": pa.int64(), "v": pa.int64(), "ts": pa.int64()}), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o, c, p: o.join(c, how="full", **KEYS).sink("out", Upserted()), "Give the sink key="),
        (lambda o, c, p: p.join(c, "id", unbounded=True).sink("out", Upserted()), "Give the sink key="),
        (lambda o, c, p: o.join(c, **KEYS).select("tier").sink("out", Upserted()), 'drops or replaces "id"'),
        (lambda o, c, p: p.join(c, "id"), "use join_asof"),
        (lambda o, c, p: o.join(p, "id", within="1s"), "pass unbounded=True"),
        (lambda o, c, p: o.join(c, "_op"), 'column "_op"'),
        (lambda o, c, p: o.join(c, where=sg.col("credit"), **KEYS), "needs a condition for where="),
        (lambda o, c, p: o.join(c, where=sg.col("tear") == "tin", **KEYS), 'column "tear"'),
        (lambda o, c, p: by_customer(o).join(c, within="1s", **KEYS), "needs event time"),
        (lambda o, c, p: by_customer(o).join(c, how="left", **KEYS).window(sg.tumbling("1s")), "needs event time"),
        (lambda o, c, p: o.join(TIERS, how="right", left_on="id", right_on="who"), "make the table a stream"),
        (
            lambda o, c, p: o.join(
                KafkaSpout("t", servers="127.0.0.1:1", schema=TIERS.schema), left_on="id", right_on="who"
            ),
            "as_changelog",
        ),
        (lambda o, c, p: o.join_asof(c, by="id"), "on its left, which is updating"),
        (lambda o, c, p: p.join_asof(c, by="id", strategy="forward"), "in force"),
        (lambda o, c, p: p.join_asof(c, by_left="id", by_right="credit"), 'needs "id", unchanged'),
        (lambda o, c, p: p.join_asof(c.with_columns(id=sg.col("id") + 1), by="id"), 'needs "id", unchanged'),
        (lambda o, c, p: p.join_asof(by_customer(o), by_left="id", by_right="customer"), "needs the times at which"),
        (
            lambda o, c, p: p.join_asof(p.map_batches(lambda b: b, one_to_one=False).as_changelog("id"), by="id"),
            "event time",
        ),
    ],
)
def test_mistakes(call, message):
    topology, orders, customers = tables()
    with pytest.raises(sg.TopologyError, match=message):
        call(orders, customers, plain(topology))


@pytest.mark.parametrize("how", ["full", "semi"])
@pytest.mark.parametrize(
    "bound", [{"window": sg.tumbling("1s")}, {"between": ("-700ms", "300ms")}], ids=["window", "interval"]
)
@pytest.mark.usefixtures("small_limits")
def test_early_results_of_windows_are_joined_and_then_forgotten(how, bound, duck):
    """A window with emit= changes no row behind its watermark, so the join closes, and so does the window after it."""
    rng = random.Random(0)
    table = pa.table({"id": rng.choices(range(4), k=300), "v": rng.choices(range(9), k=300), "ts": range(0, 9000, 30)})
    marks = pa.table({"id": rng.choices(range(5), k=30), "v": rng.choices(range(60), k=30), "ts": range(0, 9000, 300)})

    def build():
        topology = sg.Topology("test")
        sums = plain(topology).key_by("id").window(sg.tumbling("1s"), emit="1s").aggregate(total=sg.col("v").sum())
        where = sg.col("total") > sg.col("v")
        joined = sums.select("id", "total").join(plain(topology, "marks"), "id", how, where=where, **bound)
        collect(joined.window(sg.tumbling("2s")).top_k(1000, by="total").select("id", "total"))
        return topology

    harness = Harness(build())
    for step in range(30):
        harness.push("plain", table.slice(10 * step, 10))
        harness.push("marks", marks.slice(step, 1))
        harness.advance("1s")
        if step % 10 == 5:
            assert 0 < stored_rows(harness) < 20
            harness.restore(build())
    harness.finish()
    duck.register("plain", table)
    duck.register("marks", marks)
    # A window's result has the time of its last microsecond.
    near = "s.ts // 1000 = m.ts // 1000" if "window" in bound else "m.ts - s.ts BETWEEN -699 AND 300"
    sums = "SELECT id, ts // 1000 * 1000 + 999 AS ts, sum(v)::BIGINT AS total FROM plain GROUP BY ALL"
    sql = f"SELECT s.id, total FROM ({sums}) s {how} JOIN marks m ON s.id = m.id AND total > v AND {near}"
    suite.assert_same(suite.settled(harness.output("out")), duck.sql(sql).fetchall())


@pytest.mark.parametrize("is_updating", [False, True])
def test_a_key_too_wide_for_the_other_side_costs_no_row_at_a_checkpoint(is_updating):
    def build():
        topology = sg.Topology("test")
        left, right = topology.spout("left", Pushed({"id": pa.int32()})), plain(topology)
        collect(left.join(right.as_changelog("v") if is_updating else right, "id", unbounded=True).select("v"))
        return topology

    harness = Harness(build())
    harness.push("plain", {"id": range(3000), "v": range(3000), "ts": [0] * 3000})
    harness.checkpoint()
    harness.push("plain", [{"id": 2**32 + 5, "v": -1, "ts": 0}])
    harness.restore(build())
    harness.push("left", [{"id": 5}])
    assert suite.settled(harness.output("out")) == [(5,)]


def test_a_restore_is_refused_if_a_lookup_would_now_choose_other_rows_to_retract():
    def build(**options):
        topology, orders, _ = tables()
        collect(orders.join(TIERS, left_on="customer", right_on="who", **options).select("id", "amount"))
        return topology

    for before, after in [({"how": "semi"}, {"how": "anti"}), ({"where": RICH}, {"where": ~RICH})]:
        harness = Harness(build(**before))
        harness.push("orders", inserts(id=[1], customer=[1]))
        harness.restore(build(**before))
        with pytest.raises(sg.TopologyError, match="another filter, lookup table"):
            harness.restore(build(**after))


def test_an_upgrade_may_drop_a_column_but_not_add_one_to_rows_that_can_be_retracted():
    def build(*columns):
        topology, orders, customers = tables()
        collect(orders.select("customer", *columns), "all")
        collect(orders, "orders as they are")
        collect(orders.join(customers, **KEYS).select("tier", *columns))
        return topology

    harness = Harness(build("amount"))
    harness.push("orders", inserts(id=[1, 2], customer=[7, 7], amount=[1, 2]))
    with pytest.raises(sg.TopologyError, match='left rows without column "note"'):
        harness.restore(build("amount", "note"))
    harness = Harness(build("amount"))
    harness.push("orders", inserts(id=[1, 2], customer=[7, 7], amount=[1, 2]))
    harness.restore(build())
    harness.push("orders", inserts(id=[2], customer=[8]))
    harness.push("customers", inserts(id=[7], tier=["tin"]))
    assert rows(harness.output("out")) == [("tin", "insert")]


@pytest.mark.parametrize("variant", cases(["spout", "partial", "as_changelog", "unique"], ["spout"]))
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.not_emulated)])
def test_each_row_gets_the_version_in_force_at_its_time(variant, seed, device_name):
    """The oracle is a copy of the table at each time. The filter guards a division, and "tier" is a further key."""
    rng, how = random.Random(seed), ["left", "inner"][seed]
    table = ChangingTable("customers", {"as_changelog": "upserts", "unique": "upserts"}.get(variant, variant), rng)

    def build():
        topology = sg.Topology("test")
        if table.feed == "upserts":
            raw = topology.spout(
                "customers", Pushed([*table.schema, ("gone", pa.bool_())]), event_time="ts", max_delay="0s"
            )
            if variant == "unique":
                right = raw.unique("id", keep="last", unbounded=True).filter(sg.col("gone").is_null())
            else:
                right = raw.as_changelog("id", "gone")
        else:
            right = table.stream(topology)
        right = right.filter(sg.col("credit") != 0).select("tier", who="id", share=90 // sg.col("credit"))
        schema = {"who": pa.int64(), "tier": pa.string(), "ts": pa.int64()}
        left = topology.spout("left", Pushed(schema), event_time="ts", max_delay="0s")
        collect(left.join_asof(right, by=["who", "tier"][: 1 + seed], how=how).select("ts", "share"))
        assert "left out" not in topology.explain()
        return topology

    waiting, expected = {"left": [], "customers": []}, []
    harness = Harness(build(), seed=seed, threads=4, device=device_name)
    for time in range(300):
        for _ in range(rng.randrange(3)):
            waiting["customers"] += [row | {"ts": time} for row in table.change()]
        waiting["left"].append(probe := {"who": rng.randrange(10), "tier": rng.choice(["gold", "tin"]), "ts": time})
        row = table.rows.get(probe["who"])
        matches = row and row["credit"] and (how == "left" or row["tier"] == probe["tier"])
        expected += [(time, 90 // row["credit"])] if matches else [(time, None)] * (how == "left")
        for name, changes in waiting.items():
            if changes and (rng.random() < 0.04 or time == 299):
                harness.push(name, changes.copy())
                changes.clear()
        if time % 100 == 50:
            harness.checkpoint()
        elif time == 170:
            harness.crash()
            harness.restore(build(), threads=1)
    harness.finish()
    suite.assert_same(rows(harness.output("out")), expected)
