"""Exact quantiles, lists, and decimal and nested keys and values, on append-only input."""

import random
from collections import defaultdict
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from tests.harness import collect, rows, source
from tests.operators import suite

x, item, cost = map(sg.col, ["x", "item", "cost"])
ITEM = pa.struct({"sku": pa.string(), "sizes": pa.list_(pa.int64())})
WIDE = pa.decimal128(30, 2)


def _table():
    rng = random.Random(0)
    items = [None, {"sku": None, "sizes": None}, {"sku": "a", "sizes": []}, {"sku": "a long sku", "sizes": [1, None]}]
    return pa.table(
        {
            "place": pa.array([rng.choice(items[1:]) for _ in range(600)], ITEM),
            "tier": pa.array([rng.choice([None, Decimal(-(10**25)), Decimal("0.01")]) for _ in range(600)], WIDE),
            "x": [rng.choice([None, rng.randrange(50)]) for _ in range(600)],
            "item": pa.array([rng.choice(items) for _ in range(600)], ITEM),
            "cost": pa.array([Decimal(rng.randrange(-(10**24), 10**24)) for _ in range(600)], WIDE),
            "ts": [at // 2 + rng.randrange(9) for at in range(600)],
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["threads", "rebalance", "spilling"])
def test_nested_and_decimal_keys_and_values_in_overlapping_windows(variant):
    def build(stream, parallelism):
        windows = stream.key_by("place", "tier").window(sg.hopping("100ms", every="50ms"), parallelism=parallelism)
        return windows.aggregate(
            items=item.implode(),
            large=x.filter(x > 40).implode(),
            first=item.first(),
            known=item.count(),
            kinds=item.n_unique(),
            total=cost.sum(),
            least=cost.min(),
            highest=x.quantile(1),
        )

    def oracle():
        groups = defaultdict(list)
        for row in sorted(table.to_pylist(), key=lambda row: row["ts"]):
            for start in row["ts"] // 50 * 50, row["ts"] // 50 * 50 - 50:
                groups[start, repr(row["place"]), row["tier"]].append(row)
        for (start, _, tier), own in groups.items():
            items, costs, xs = ([row[name] for row in own] for name in ("item", "cost", "x"))
            known, xs = [each for each in items if each], [each for each in xs if each is not None]
            lists = items, [each for each in xs if each > 40]
            picks = next(iter(known), None), len(known), len(set(map(repr, known)))
            highest = float(max(xs)) if xs else None
            yield start, start + 100, own[0]["place"], tier, *lists, *picks, sum(costs), min(costs), highest

    table = _table()
    suite.check(suite.Case({"in": table}, build, lambda: list(oracle())), variant, "cpu")


def test_quantiles_any_and_all_mean_what_they_do_in_polars():
    import polars as pl

    def aggregates(x):
        ways = "nearest", "lower", "higher", "midpoint", "linear"
        quantiles = {f"{q} {way}": x.quantile(q, way) for q in (0, 0.25, 0.5, 0.95, 1) for way in ways}
        return {
            "median": x.median(),
            "default": x.quantile(0.5),
            "any": (x > 90).any(),
            "all": (x > 9).all(),
        } | quantiles

    rng = random.Random(0)
    keys = [k for k in range(12) for _ in range(k * k // 3 + 1)]
    table = pa.table({"k": keys, "x": [None if k == 0 or rng.random() < 0.1 else rng.randrange(99) for k in keys]})
    topology, stream = source(table, 50)
    sink = collect(stream.key_by("k").aggregate(**aggregates(x)))
    topology.run(threads=2)
    expected = pl.from_arrow(table).group_by("k").agg(**aggregates(pl.col("x")))
    suite.assert_same(rows(sink.current()), expected.rows())


def test_a_window_bolt_gets_nested_columns():
    class Copy(sg.Bolt):
        def process(self, batch, out):
            out.emit(batch)

    table = _table().slice(0, 20)
    topology, stream = source(table, event_time="ts")
    sink = collect(stream.window(sg.tumbling("1s")).bolt("copy", Copy()))
    topology.run(threads=1)
    assert sink.table().select(["item", "cost"]) == table.sort_by("ts").select(["item", "cost"])
