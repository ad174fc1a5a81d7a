"""`explode` and `unnest`, and nested and decimal values as keys, in whole jobs."""

import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.columns.batch import Batch
from streamgpu.columns.sizes import ceiling_bytes, plain_bytes
from streamgpu.connectors import FileSpout, MemorySink, MemorySpout
from streamgpu.core.errors import DataError, TopologyError
from streamgpu.operators.explode import Explode
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.planner.rules.operators import choose_operators
from streamgpu.planner.rules.pruning import decoded_schema, prune_columns
from tests.changes import tables

MONEY = pa.decimal128(10, 2)
ITEM = pa.struct({"sku": pa.string(), "category": pa.string(), "price": MONEY, "qty": pa.int64()})
LISTS = pa.table(
    {"id": [1, 2, 3, 4, 5], "x": [[1, None, 3], [], None, [4], [5]], "y": [["a", "b", "c"], [], None, ["d"], ["e"]]}
)


def spout(table, **options):
    return sg.Topology("t").spout("rows", MemorySpout(table), **options)


def orders():
    some = random.Random(3)

    def item():
        price = Decimal(some.randrange(10_000)) / 100
        return {
            "sku": f"s{some.randrange(9)}",
            "category": some.choice("abc"),
            "price": price,
            "qty": some.randrange(4),
        }

    items = [[item() for _ in range(some.randrange(4))] for _ in range(200)]
    return pa.table({"id": range(200), "ts": range(0, 200_000, 1000), "items": pa.array(items, pa.list_(ITEM))})


@pytest.mark.parametrize("options", [{}, {"empty_as_null": True}, {"keep_nulls": False}], ids=str)
def test_empty_and_null_lists_are_as_in_polars(options):
    import polars as pl

    found = spout(LISTS).filter(sg.col("id") != 4).explode("x", "y", **options).collect()
    assert found.to_pylist() == pl.from_arrow(LISTS).filter(pl.col("id") != 4).explode("x", "y", **options).to_dicts()


@pytest.mark.parametrize("kept", [(0, 1, 2), (1, 2), (0, 2), (2,)], ids=str)
def test_decoded_elements_follow_their_rows_past_a_filter(tmp_path, kept):
    lists = [[1, None], [3], [4, 5, 6]]
    (tmp_path / "rows.json").write_text("".join(json.dumps({"id": id, "x": x}) + "\n" for id, x in enumerate(lists)))
    rows = sg.Topology("t").spout("rows", FileSpout(tmp_path / "rows.json")).filter(sg.col("id").is_in(kept))
    assert rows.explode("x").collect().to_pylist() == [{"id": id, "x": x} for id in kept for x in lists[id]]


def test_a_map_gives_its_entries():
    maps = pa.table({"m": pa.array([{"a": 1, "b": 2}, {}], pa.map_(pa.string(), pa.int8()))})
    assert spout(maps).explode("m").unnest("m").collect().to_pydict() == {"key": ["a", "b"], "value": [1, 2]}


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_revenue_by_category_and_window_reads_only_the_fields_in_use(tmp_path, format, device_name):
    table, path = orders(), tmp_path / f"orders.{format}"
    if format == "json":
        path.write_text("".join(json.dumps(row, default=float) + "\n" for row in table.to_pylist()))
    else:
        pq.write_table(table, path)
    topology = sg.Topology("t")
    items = topology.spout("orders", FileSpout(path, schema=table.schema), event_time="ts").explode("items")
    by_category = items.key_by("items.category").window(sg.tumbling("100s"))
    totals = by_category.aggregate(revenue=(sg.col("items.price") * sg.col("items.qty")).sum())
    totals.select("category", "revenue", half=sg.col("window_start").dt.epoch("s") // 100).sink(
        "out", sink := MemorySink()
    )
    (read,) = (node for node in prune_columns(choose_operators(topology._graph)).nodes if node.name == "orders")
    assert decoded_schema(read, read.step).field("items").type.value_type.names == ["category", "price", "qty"]
    topology.run(device=device_name)
    expected = {}
    for order in table.to_pylist():
        for item in order["items"]:
            key = item["category"], order["id"] // 100
            expected[key] = expected.get(key, 0) + item["price"] * item["qty"]
    assert {(row["category"], row["half"]): row["revenue"] for row in sink.table().to_pylist()} == expected


def test_rows_are_repeated_even_if_no_element_is_read():
    expected = [order["id"] for order in orders().to_pylist() for _ in order["items"]]
    assert spout(orders()).explode("items").select("id").collect()["id"].to_pylist() == expected


def test_a_long_value_that_is_repeated_comes_in_bounded_batches(stream):
    most = ceiling_bytes(stream)
    given = pa.record_batch({"note": ["a", "n" * (most // 4), "b"], "x": [[0], list(range(1, 11)), [11]]})
    exploder = Explode(("x",), False, True).operator(Use("b", ("note", "x")), OperatorContext(stream, int))
    numbers = []
    for batch in exploder.process(Batch.from_arrow(given)):
        piece = batch.to_arrow(stream)
        assert plain_bytes(piece) <= most
        numbers += piece["x"].to_pylist()
    assert numbers == list(range(12))


@pytest.mark.slow
def test_changes_are_exploded_and_grouped_by_a_struct_through_crashes_and_rescales(duck):
    def query(t):
        words = t.orders.with_columns(words=sg.col("note").str.split(" ")).explode("words")
        key = sg.struct("words", cost=(sg.col("price") * sg.col("amount")).round(0))
        counts = words.key_by(key.alias("key")).aggregate(n=sg.count())
        return counts.select("key.words", "key.cost", "n")

    exploded = "select unnest(if(note is null, [null], string_split(note, ' '))) w, price * amount c from orders"
    to_even = "if(abs(c) % 2 = 0.5, trunc(c), round(c))"
    sql = f"select w, {to_even}::decimal(32, 2), count(*) from ({exploded}) group by all"
    for seed in range(4):
        tables.check(query, sql, seed=seed, device="cpu", duck=duck, feeds={"orders": tables.FEEDS[:-1]})


@pytest.mark.parametrize("key", [sg.col("items.price"), sg.col("items.price") * sg.col("items.qty"), sg.col("items")])
def test_decimals_and_structs_are_keys_of_unique_and_of_a_join(key):
    values = spout(orders()).explode("items").select(k=key).collect()
    values = pa.concat_tables([values] * 2)
    topology = sg.Topology("t")
    left, right = (topology.spout(name, MemorySpout(values)) for name in "ab")
    left.unique("k", parallelism=2).join(right, "k", parallelism=3).sink("out", sink := MemorySink())
    topology.run()
    assert sorted(map(str, sink.table()["k"].to_pylist())) == sorted(map(str, values["k"].to_pylist()))


def test_mistakes():
    with pytest.raises(TopologyError, match='needs a list or a map, but "id" is int64'):
        spout(LISTS).explode("id")
    with pytest.raises(TopologyError, match="explode\\(\\) it first"):
        spout(LISTS).unnest("x")
    with pytest.raises(DataError, match="different lengths"):
        spout(LISTS).with_columns(sg.col("y").list.head(1)).explode("x", "y").collect()
