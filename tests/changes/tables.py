"""Drives a query over tables that keep changing, and checks it against DuckDB at every checkpoint.

    check(lambda t: t.orders.key_by("customer").aggregate(n=sg.count()), "SELECT customer, count(*) FROM ...", ...)

One seed chooses the changes, how each table is fed, the batch sizes, and when the job crashes, spills or is resized.
"""

import contextlib
import itertools
import random
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa

import streamgpu as sg
from streamgpu.planner.plan import Exchange
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators import suite

FEEDS = "spout", "partial", "ops", "upserts", "append"
"""An updating spout; one with partial rows and truncations; `as_changelog()`; the same with a key; plain rows."""
TIMED_FEEDS = "spout", "partial", "ops"
"""The updating feeds whose rows have "ts" as their event time."""
EVENTS = "events"
"""A feed of plain rows whose time moves on. Many are late, by up to 8 s."""
MONEY = pa.decimal128(12, 2)
_TIME = pa.timestamp("ms", "UTC")
_WORDS = "", "a", "b", "é", "a longer note, of over sixteen bytes"


def _or_null(rng, value):
    return None if rng.random() < 0.1 else value


def _order(rng):
    return {
        "customer": _or_null(rng, rng.randrange(8)),
        "amount": _or_null(rng, rng.randrange(-3, 12)),
        "weight": _or_null(rng, rng.randrange(-8, 40) / 4),
        "price": _or_null(rng, Decimal(rng.randrange(-50, 900)) / 100),
        "note": _or_null(rng, rng.choice(_WORDS)),
        "ts": rng.randrange(60) * 1000,
    }


def _customer(rng):
    tier = _or_null(rng, rng.choice(["gold", "silver", "tin"]))
    return {"tier": tier, "credit": _or_null(rng, rng.randrange(10)), "ts": rng.randrange(60) * 1000}


TABLES = {
    "orders": (
        {"customer": pa.int64(), "amount": pa.int64(), "weight": pa.float64(), "price": MONEY, "note": pa.string()},
        _order,
        40,
    ),
    "customers": ({"tier": pa.string(), "credit": pa.int64()}, _customer, 10),
}
"""By name: the columns between "id" and "ts", what makes their values, and how many ids there are."""


class ChangingTable:
    """A table in plain Python, and the rows by which one of the `FEEDS` tells of its changes."""

    def __init__(self, name, feed, rng, without=()):
        columns, self._values, self._ids = TABLES[name]
        columns = {column: type for column, type in columns.items() if column not in without}
        self.name, self.feed, self._rng, self.rows = name, feed, rng, {}
        self.is_plain = feed in ("append", EVENTS)
        self.schema = pa.schema({"id": pa.int64(), **columns, "ts": _TIME})

    def stream(self, topology):
        more = {
            "append": {},
            EVENTS: {},
            "upserts": {"gone": pa.bool_()},
            "partial": {"_op": pa.string(), "_unchanged": pa.binary(), "_old_key": pa.struct({"id": pa.int64()})},
        }
        spout = Pushed([*self.schema, *pa.schema(more.get(self.feed, {"_op": pa.string()}))])
        if self.feed in ("spout", "partial"):
            spout.changelog = sg.Changelog(("id",), truncates=self.feed == "partial", partial=self.feed == "partial")
            spout.partitioned_by_key = True
        time = (
            {} if self.feed == "upserts" else {"event_time": "ts", "max_delay": "1h" if self.feed == "append" else "1s"}
        )
        stream = topology.spout(self.name, spout, **time)
        if self.feed == "upserts":
            return stream.as_changelog("id", "gone").select(*self.schema.names)
        return stream.as_changelog() if self.feed == "ops" else stream

    def table(self):
        return pa.Table.from_pylist(list(self.rows.values()), self.schema)

    def change(self):
        """Insert, update, move or delete one row, or now and then truncate. Return the rows that say so."""
        rng = self._rng
        id = len(self.rows) if self.is_plain else rng.randrange(self._ids)
        old, values = self.rows.get(id), self._values(rng)
        new = {"id": id} | {name: values[name] for name in self.schema.names[1:]}
        if self.feed == EVENTS:
            new |= {"id": id % self._ids, "ts": 1000 * (id + rng.randrange(10))}
        if self.feed == "partial" and rng.random() < 0.01:
            self.rows.clear()
            return [{"_op": "truncate", "ts": new["ts"]}]
        if not self.is_plain and rng.random() < 0.25:
            self.rows.pop(id, None)
            if self.feed == "ops":
                return [old | {"_op": "retract"}] if old else []
            return [{"id": id, "ts": new["ts"]} | ({"gone": True} if self.feed == "upserts" else {"_op": "retract"})]
        kept = [name for name in self.schema.names[1:-1] if old and rng.random() < 0.5]
        new |= {name: old[name] for name in kept} | ({"ts": old["ts"]} if old and rng.random() < 0.5 else {})
        self.rows[id] = new
        if self.is_plain or self.feed == "upserts":
            return [new]
        if self.feed != "partial":
            return [*([old | {"_op": "retract"}] if old and self.feed == "ops" else ()), new | {"_op": "insert"}]
        marks = {"_op": "insert"}
        if kept:
            bits = sum(1 << self.schema.names.index(name) for name in kept)
            marks |= dict.fromkeys(kept) | {"_unchanged": bits.to_bytes(1, "little")}
        if old and (moved := rng.randrange(self._ids)) not in self.rows and rng.random() < 0.5:
            self.rows[moved] = new = self.rows.pop(id) | {"id": moved}
            marks |= {"_old_key": {"id": id}}
        return [new | marks]


def check(query, sql, *, seed, device, duck, feeds=None, rounds=8, without=(), may_be_empty=False, waits=False):
    """`query(tables)` gets the streams as attributes. `sql` is the same query, with the same columns in order.

    `feeds` has the choices for each table that the query reads: by default, every updating feed for both. `without`
    leaves out columns. A query that `waits` for its watermark is compared only at the end.
    """

    def oracle(tables):
        for name, table in tables.items():
            duck.register(name, table)
        return rows(duck.sql(sql).to_arrow_table())

    given, has_had_rows = (query, seed, feeds or dict.fromkeys(TABLES, FEEDS[:-1]), rounds, without), may_be_empty
    # One run at a time, since each patches the engine until it ends.
    on_cpu = iter(() if duck else list(checkpoints("cpu", *given))[rounds * waits :])
    for found, tables in list(checkpoints(device, *given))[rounds * waits :]:
        if expected := oracle(tables) if duck else next(on_cpu)[0]:
            suite.assert_same(found, expected)
            has_had_rows = True
        assert len(found) == len(expected), f"{found} is left, but the query has no rows"
    assert has_had_rows, "the query never had a row, so this proved nothing"


def checkpoints(device, query, seed, feeds, rounds, without=()):
    """At each checkpoint, and at the end, yield the rows that are left in the output, and the tables by name."""
    rng = random.Random(seed)
    tables = [ChangingTable(name, rng.choice(choices), rng, without) for name, choices in feeds.items()]

    def build():
        topology = sg.Topology("changes")
        collect(query(SimpleNamespace(**{table.name: table.stream(topology) for table in tables})))
        return topology

    def push(count):
        for table in rng.sample(tables, len(tables)):
            changes = [row for _ in range(rng.randrange(count + 1)) for row in table.change()]
            cuts = sorted({0, len(changes), *rng.choices(range(len(changes) + 1), k=rng.choice([0, 1, 3]))})
            for start, stop in itertools.pairwise(cuts):
                harness.push(table.name, changes[start:stop])

    def outcome():
        return suite.settled(harness.output("out", committed=True)), {table.name: table.table() for table in tables}

    spills = rng.random() < 0.4 and device != "emulated"
    with suite.spilling(piece_bytes=600) if spills else contextlib.nullcontext():
        harness = Harness(build(), seed=seed, threads=rng.choice([1, 2, 4]), device=device)
        for _ in range(rounds):
            push(rng.choice([2, 10, 60]))
            event, choice, tasks = rng.random(), rng.random(), rng.choice([1, 2, 3])
            if event < 0.25:
                harness.crash()
                harness.restore(build(), threads=2 * tasks - 1)
            elif event < 0.5:
                if keyed := _resizable(harness):
                    harness.rebalance({keyed[int(choice * len(keyed))]: tasks})
                push(10)
            harness.checkpoint()
            yield outcome()
        harness.finish()
        yield outcome()


def _resizable(harness):
    """The bolts whose rows are shared out by key."""
    targets = (target for stage in harness._run.autoscaler.plan.stages for target in stage.walk())
    return sorted({each.to.name for each in targets if isinstance(each, Exchange) and each.grouping.kind == "fields"})
