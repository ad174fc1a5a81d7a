"""Random queries over random changes. STREAMGPU_SEEDS says how many, for a longer search.

Every step takes and gives rows of (k, v, t, m), so any may follow any other, and all share their kernels.
"""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pytest

import streamgpu as sg
from tests.changes.tables import FEEDS, TIMED_FEEDS, check

k, v, t, m = map(sg.col, "kvtm")
MONEY = pa.decimal128(38, 2)


@dataclass(frozen=True)
class Query:
    build: Callable
    sql: str

    def then(self, step, sql):
        """`sql` reads this query as `{}`."""
        return Query(lambda tables: step(self.build(tables)).select(*"kvtm"), sql.format(f"({self.sql})"))


ORDERS = Query(
    lambda tables: tables.orders.select(k="customer", v="amount", t="note", m=sg.col("price").cast(MONEY)),
    "SELECT customer k, amount v, note t, price::DECIMAL(38, 2) m FROM orders",
)
CUSTOMERS = Query(
    lambda tables: tables.customers.select(k="id", v="credit", t="tier", m=sg.col("credit").cast(MONEY)),
    "SELECT id k, credit v, tier t, credit::DECIMAL(38, 2) m FROM customers",
)
WINDOWS = Query(
    lambda tables: (
        ORDERS.build(tables)
        .key_by("k")
        .window(sg.hopping("30s", every="15s"))
        .aggregate(v=v.max(), t=t.min(), m=m.sum())
        .select(*"kvtm")
    ),
    "SELECT customer k, max(amount) v, min(note) t, sum(price) m FROM orders, (VALUES (0), (1)) back(n) "
    "GROUP BY customer, epoch_ms(ts) // 15000 - n",
)

STEPS = [
    (lambda s: s.filter(v > 1), "FROM {} WHERE v > 1"),
    (lambda s: s.select("t", "m", k="v", v="k"), "SELECT v k, k v, t, m FROM {}"),
    (lambda s: s.unique(), "SELECT DISTINCT * FROM {}"),
    (
        lambda s: s.key_by("k").aggregate(v=v.sum(), t=t.max(), m=m.sum()),
        "SELECT k, sum(v)::BIGINT v, max(t) t, sum(m) m FROM {} GROUP BY k",
    ),
    (
        lambda s: s.key_by("t").aggregate(k=k.n_unique(), v=sg.count(), m=m.min()),
        "SELECT count(DISTINCT k) k, count(*) v, t, min(m) m FROM {} GROUP BY t",
    ),
    (
        lambda s: s.key_by("k").top_k(2, by=["v", "t", "m"]),
        "FROM {} QUALIFY row_number() OVER (PARTITION BY k ORDER BY v DESC, t DESC, m DESC) <= 2",
    ),
    (lambda s: s.top_k(6, by="v", ties=True), "FROM {} QUALIFY rank() OVER (ORDER BY v DESC) <= 6"),
]


def joined(rng, left, right):
    how, is_residual = rng.choice(["inner", "left", "right", "full", "semi", "anti"]), rng.random() < 0.5
    filters = how in ("semi", "anti")

    def build(tables):
        where = v <= sg.col("v_right") if is_residual else None
        rows = left.build(tables).join(right.build(tables), on="k", how=how, where=where)
        return rows if filters else rows.select("k", "v", t="t_right", m="m")

    columns = "l.*" if filters else f"{'r' if how == 'right' else 'l'}.k, l.v, r.t, l.m"
    condition = "l.k = r.k" + " AND l.v <= r.v" * is_residual
    return Query(build, f"SELECT {columns} FROM ({left.sql}) l {how} JOIN ({right.sql}) r ON {condition}")


def random_query(rng, depth, tables):
    if depth == 0:
        return rng.choice(tables)
    first, choice = random_query(rng, depth - 1, tables), rng.random()
    if choice < 0.5:
        return first.then(*rng.choice(STEPS))
    second = random_query(rng, rng.randrange(min(depth, 2)), tables)
    if choice < 0.85:
        return joined(rng, first, second)
    return Query(lambda each: first.build(each).union(second.build(each)), f"({first.sql}) UNION ALL ({second.sql})")


@pytest.mark.parametrize(
    "seed",
    [0, *(pytest.param(n, marks=pytest.mark.not_emulated) for n in range(1, int(os.getenv("STREAMGPU_SEEDS", "24"))))],
)
@pytest.mark.slow
def test_what_is_left_at_each_checkpoint_is_the_batch_query(seed, device_name, duck):
    rng, is_timed = random.Random(seed), seed % 2 == 0
    query = random_query(rng, rng.randint(2, 4), [ORDERS, CUSTOMERS, *[WINDOWS] * is_timed])
    feeds = {"orders": TIMED_FEEDS if is_timed else FEEDS[:-1], "customers": FEEDS[:-1]}
    check(query.build, query.sql, seed=seed, device=device_name, duck=duck, feeds=feeds, may_be_empty=seed > 0)
