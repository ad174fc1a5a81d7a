"""Random queries over random changes. STREAMGPU_SEEDS says how many, for a longer search.

Every step takes and gives rows of (k, v, t, m), so any may follow any other, and all share their kernels. In SQL a row
also has its event time, as the microseconds `s`.
"""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pytest

import streamgpu as sg
from tests.changes.tables import EVENTS, FEEDS, TIMED_FEEDS, check

k, v, t, m = map(sg.col, "kvtm")
MONEY = pa.decimal128(38, 2)
NO_TIME = "NULL::BIGINT s"
HOPPING, LATENESS = sg.hopping("30s", every="15s"), {"allowed_lateness": "10s"}
IN_WINDOWS = "(SELECT k, v, t, m, (s // 15000000 - n + 2) * 15000000 - 1 s FROM {}, (VALUES (0), (1)) back(n))"
WORDS = pa.table({"k": [0, 1, 1, 3, None], "word": ["x", "y", "z", None, "w"]})


@dataclass(frozen=True)
class Query:
    build: Callable
    sql: str
    timed: bool

    def then(self, step, sql):
        """`sql` reads this query as `{}`."""
        timed = self.timed and NO_TIME not in sql
        return Query(lambda tables: step(self.build(tables)).select(*"kvtm"), sql.format(f"({self.sql})"), timed)


def table(name, feed):
    key, value, text, money = ("customer amount note price" if name == "orders" else "id credit tier credit").split()
    time = NO_TIME if feed == "upserts" else "epoch_us(ts) s"
    return Query(
        lambda tables: getattr(tables, name).select(k=key, v=value, t=text, m=sg.col(money).cast(MONEY)),
        f"SELECT {key} k, {value} v, {text} t, {money}::DECIMAL(38, 2) m, {time} FROM {name}",
        feed != "upserts",
    )


class Passing(sg.Bolt):
    accepts_updates = True

    def process(self, batch, out):
        out.emit(batch)


STEPS = [
    (lambda s: s.filter(v > 1), "FROM {} WHERE v > 1"),
    (lambda s: s.select("t", "m", k="v", v="k"), "SELECT v k, k v, t, m, s FROM {}"),
    (lambda s: s.unique(), "SELECT k, v, t, m, min(s) s FROM {} GROUP BY ALL"),
    (lambda s: s.unique(keep="last"), "SELECT k, v, t, m, max(s) s FROM {} GROUP BY ALL"),
    (
        lambda s: s.key_by("k").aggregate(v=v.sum(), t=t.max(), m=m.sum()),
        f"SELECT k, sum(v)::BIGINT v, max(t) t, sum(m) m, {NO_TIME} FROM {{}} GROUP BY k",
    ),
    (
        lambda s: s.key_by("t").aggregate(k=k.n_unique(), v=sg.count(), m=m.min()),
        f"SELECT count(DISTINCT k) k, count(*) v, t, min(m) m, {NO_TIME} FROM {{}} GROUP BY t",
    ),
    (
        lambda s: s.key_by("k").top_k(2, by=["v", "t", "m"]),
        "FROM {} QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC, t DESC, m DESC, s) <= 2",
    ),
    (lambda s: s.top_k(6, by="v", ties=True), "FROM {} QUALIFY rank() OVER (ORDER BY v DESC) <= 6"),
    (
        lambda s: s.key_by("t").top_k(3, by="v", ties=True, rank="r").with_columns(k="r"),
        "FROM (SELECT rank() OVER (PARTITION BY t ORDER BY v DESC) k, v, t, m, s FROM {}) WHERE k <= 3",
    ),
    (lambda s: s.map_batches(lambda batch: batch), "FROM {}"),
    (
        lambda s: s._topology.bolt(f"own-{len(s._graph.nodes)}", Passing(), s.fields_grouping("k"), parallelism=2),
        f"SELECT k, v, t, m, {NO_TIME} FROM {{}}",
    ),
    (
        lambda s: s.with_columns(t=t.str.split(",")).explode("t"),
        "SELECT k, v, unnest(coalesce(string_split(t, ','), [NULL])) t, m, s FROM {}",
    ),
    (
        lambda s: s.join(WORDS, "k", "left").with_columns(t="word"),
        "SELECT k, v, word t, m, s FROM {} LEFT JOIN (VALUES (0, 'x'), (1, 'y'), (1, 'z')) words(k, word) USING (k)",
    ),
]


def window_aggregate(**options):
    return (
        lambda s: s.key_by("k").window(HOPPING, **options).aggregate(v=v.max(), t=t.min(), m=m.sum()),
        f"SELECT k, max(v) v, min(t) t, sum(m) m, s FROM {IN_WINDOWS} GROUP BY ALL",
    )


def window_top(**options):
    return (
        lambda s: s.window(HOPPING, **options).top_k(2, by="v", ties=True),
        f"FROM {IN_WINDOWS} QUALIFY rank() OVER (PARTITION BY s ORDER BY v DESC) <= 2",
    )


SESSIONS = (
    lambda s: s.key_by("k").window(sg.session("4s"), **LATENESS).aggregate(v=v.max(), t=t.min(), m=m.sum()),
    "SELECT k, max(v) v, min(t) t, sum(m) m, max(s) + 3999999 s FROM (SELECT *, sum(starts) OVER (PARTITION BY k "
    "ORDER BY s) n FROM (SELECT *, coalesce(s - lag(s) OVER (PARTITION BY k ORDER BY s) >= 4000000, true)::INT starts "
    "FROM {})) GROUP BY k, n",
)
TIMED_STEPS = [window_aggregate(emit="1s"), window_aggregate(**LATENESS), window_top()]
BOUNDS = [
    ({"between": ("-5s", "20s")}, " AND r.s - l.s BETWEEN -5000000 AND 20000000"),
    ({"window": sg.tumbling("20s")}, " AND l.s // 20000000 = r.s // 20000000"),
]


def joined(rng, left, right):
    how, is_residual = rng.choice(["inner", "left", "right", "full", "semi", "anti"]), rng.random() < 0.5
    bound, near = rng.choice(BOUNDS) if left.timed and right.timed and rng.random() < 0.7 else ({}, "")
    filters = how in ("semi", "anti")

    def build(tables):
        where = v <= sg.col("v_right") if is_residual else None
        rows = left.build(tables).join(right.build(tables), on="k", how=how, where=where, unbounded=True, **bound)
        return rows.select("k", "v", t="t" if filters else "t_right", m="m")

    timed = {"inner": left.timed or right.timed, "right": right.timed, "full": left.timed and right.timed}.get(
        how, left.timed
    )
    time = "greatest(l.s, r.s) s" if timed else NO_TIME
    columns = "l.*" if filters else f"{'r' if how == 'right' else 'l'}.k, l.v, r.t, l.m, {time}"
    condition = "l.k = r.k" + " AND l.v <= r.v" * is_residual + near
    return Query(build, f"SELECT {columns} FROM ({left.sql}) l {how} JOIN ({right.sql}) r ON {condition}", timed)


def united(first, second):
    timed = first.timed and second.timed
    sql = f"SELECT k, v, t, m, {'s' if timed else NO_TIME} FROM (({first.sql}) UNION ALL ({second.sql}))"
    return Query(lambda tables: first.build(tables).union(second.build(tables)), sql, timed)


def random_query(rng, depth, updating, plain, steps=STEPS):
    """The `plain` tables are append-only, and are only ever joined or united to changes."""
    if depth == 0:
        return rng.choice(updating)
    first, choice = random_query(rng, depth - 1, updating, plain, steps), rng.random()
    if choice < 0.1 and first.timed and steps is STEPS:
        return first.then(*SESSIONS).then(lambda s: s, f"SELECT k, v, t, m, {NO_TIME} FROM {{}}")
    if choice < 0.55:
        return first.then(*rng.choice(steps + TIMED_STEPS * 2 * first.timed))
    second = random_query(rng, rng.randrange(min(depth, 2)), updating, plain, steps)
    sides = rng.sample([first, rng.choice([second, *plain])], 2)
    return joined(rng, *sides) if choice < 0.87 else united(*sides)


@pytest.mark.parametrize(
    "seed",
    [0, *(pytest.param(n, marks=pytest.mark.not_emulated) for n in range(1, int(os.getenv("STREAMGPU_SEEDS", "24"))))],
)
@pytest.mark.slow
def test_what_is_left_at_each_checkpoint_is_the_batch_query(seed, device_name, duck):
    rng = random.Random(seed)
    feeds = {"orders": rng.choice([*TIMED_FEEDS, "upserts"]), "customers": rng.choice(FEEDS)}
    updating, plain = (
        [table(*each) for each in feeds.items() if (each[1] == "append") == is_plain] for is_plain in (0, 1)
    )
    query = random_query(rng, rng.randint(2, 4), updating, plain)
    sql, choices = f"SELECT k, v, t, m FROM ({query.sql})", {name: [feed] for name, feed in feeds.items()}
    check(query.build, sql, seed=seed, device=device_name, duck=duck, feeds=choices, may_be_empty=seed > 0)


@pytest.mark.parametrize("seed", range(int(os.getenv("STREAMGPU_SEEDS", "24")) // 4))
@pytest.mark.slow
def test_windows_that_late_rows_correct_can_be_read_by_any_step(seed, duck):
    """Such a stream holds its watermark back, so later steps close and forget by time."""
    rng, feeds = random.Random(seed), dict.fromkeys(["orders", "customers"], (EVENTS,))
    firsts = window_aggregate(**LATENESS), window_aggregate(emit="1s", **LATENESS), window_top(**LATENESS), SESSIONS
    corrected = [table(name, EVENTS).then(*rng.choice(firsts)) for name in feeds]
    query = random_query(rng, rng.randint(1, 3), corrected, [], STEPS[:2])
    query = query.then(*window_aggregate()) if seed % 2 else query
    sql = f"SELECT k, v, t, m FROM ({query.sql})"
    check(query.build, sql, seed=seed, device="cpu", duck=duck, feeds=feeds, may_be_empty=seed > 0, waits=True)
