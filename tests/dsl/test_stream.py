"""The fluent calls, end to end."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from tests.harness import bag, collect, rows, source

EVENTS = {"ts": [0, 1_000, 10_000, 11_000], "price": [5, None, 7, 9], "who": ["a", "b", "a", None]}
TEN = sg.tumbling("10s")


def test_filter_select_and_with_columns(device_name):
    topology, stream = source(EVENTS)
    changed = stream.with_columns(price=sg.col("price") * 2, was=sg.col("price")).filter(sg.col("price") > 10)
    out = collect(changed.select("who", "price", "was", one=1))
    topology.run(device=device_name)
    assert out.table().to_pylist() == [
        {"who": "a", "price": 14, "was": 7, "one": 1},
        {"who": None, "price": 18, "was": 9, "one": 1},
    ]


def test_event_time_is_hidden_and_immutable(device_name):
    topology, stream = source(EVENTS, event_time="ts")
    out = collect(stream.with_columns(ts=0).select("who").window(TEN).aggregate(n=sg.count()))
    topology.run(device=device_name)
    assert bag(out) == {(0, 10_000, 2): 1, (10_000, 20_000, 2): 1}
    assert out.table().schema.field("window_start").type == pa.timestamp("ms", "UTC")


@pytest.mark.parametrize("threads", [1, 3])
def test_a_window_feeds_a_window_and_aggregates_combine(device_name, threads):
    topology, stream = source(EVENTS, 1, event_time="ts", max_delay="0s")
    first = stream.window(sg.tumbling("1s")).aggregate(n=sg.count())
    out = collect(first.window(TEN).aggregate(ratio=sg.col("n").sum() / sg.count()))
    topology.run(device=device_name, threads=threads)
    assert rows(out) == [(0, 10_000, 1.0), (10_000, 20_000, 1.0)]


def test_a_key_may_be_an_expression_or_a_nested_field():
    table = {"ts": [0, 1, 2], "at": [{"city": "Oslo", "n": 1}, {"city": "Oslo", "n": 3}, None]}
    topology, stream = source(table, event_time="ts")
    out = collect(stream.key_by("at.city", (sg.col("at.n") % 2).alias("odd")).window(TEN).aggregate(n=sg.count()))
    topology.run()
    assert out.table().schema.names == ["window_start", "window_end", "city", "odd", "n"]
    assert bag(out) == {(0, 10_000, "Oslo", 1, 2): 1, (0, 10_000, None, None, 1): 1}


def test_union_takes_columns_by_name_and_waits_for_both_sides(device_name):
    topology, left = source(EVENTS, 1, event_time="ts", max_delay="0s")
    flipped = pa.table({"who": ["z"], "price": [100], "ts": [500]})
    both = left.union(topology.spout("right", MemorySpout(flipped), event_time="ts", max_delay="0s"))
    everything, counted = collect(both, "all"), collect(both.window(TEN).aggregate(n=sg.count()))
    topology.run(device=device_name)
    assert bag(everything) == bag(pa.table(EVENTS)) + bag(flipped.select(list(EVENTS)))
    assert rows(counted) == [(0, 10_000, 3), (10_000, 20_000, 2)]


def test_map_batches_keeps_each_rows_time(device_name):
    topology, stream = source(EVENTS, event_time="ts")
    upper = stream.filter(sg.col("price") > 0).map_batches(
        lambda batch: {"who": pc.utf8_upper(batch["who"])}, schema=pa.schema({"who": pa.string()})
    )
    out = collect(upper.key_by("who").window(TEN).aggregate(n=sg.count()))
    topology.run(device=device_name)
    assert bag(out) == {(0, 10_000, "A", 1): 1, (10_000, 20_000, "A", 1): 1, (10_000, 20_000, None, 1): 1}


def test_map_batches_must_be_told_when_it_changes_the_rows():
    def build(**options):
        topology, stream = source(EVENTS)
        return topology, collect(stream.map_batches(lambda batch: batch.drop_null(), **options).named("clean"))

    with pytest.raises(sg.BoltError, match=r'bolt "clean": returned 2 rows for 4.*one_to_one=False'):
        build()[0].run()
    topology, out = build(one_to_one=False)
    topology.run()
    assert rows(out) == [(0, 5, "a"), (10_000, 7, "a")]


def test_an_overflow_names_the_bolt_and_the_column(device_name):
    topology, stream = source({"ts": [0, 1], "n": [2**63 - 1, 1]}, 1, event_time="ts")
    collect(stream.window(TEN).aggregate(total=sg.col("n").sum()).named("totals"))
    with pytest.raises(sg.DataError, match=r'bolt "totals".*"total" overflows'):
        topology.run(device=device_name, threads=2)


def test_an_empty_input_gives_an_empty_table_of_the_right_schema(device_name):
    topology, stream = source(pa.table(EVENTS).slice(0, 0), event_time="ts")
    counted = stream.window(TEN).aggregate(n=sg.count())
    out = collect(counted)
    assert topology.run(device=device_name).rows_read == 0
    assert out.table().equals(counted.schema.empty_table())


def test_a_topology_can_be_run_again():
    topology, stream = source(EVENTS)
    out = collect(stream)
    for _ in range(2):
        assert topology.run().rows_written == 4
        assert out.table().equals(pa.table(EVENTS))


@pytest.mark.parametrize("threads", [1, 4])
def test_dictionary_keys_may_have_more_values_than_their_index_type(threads):
    small = pa.dictionary(pa.int8(), pa.string())
    keys = pa.chunked_array([pa.array([f"{chunk}-{n}" for n in range(100)], small) for chunk in range(3)])
    topology, stream = source({"ts": [0] * 300, "key": keys}, 100, event_time="ts")
    out = collect(stream.key_by("key").window(TEN).aggregate(n=sg.count()))
    topology.run(threads=threads)
    assert sorted(out.table()["key"].to_pylist()) == sorted(keys.to_pylist())


def test_a_function_after_a_union_sees_the_columns_in_the_unions_order():
    topology, left = source({"x": [1], "y": [10]})
    both = left.union(topology.spout("right", MemorySpout(pa.table({"y": [20], "x": [2]}))))
    out = collect(both.map_batches(lambda batch: pa.record_batch(batch.columns, schema=both.schema)))
    topology.run()
    assert sorted(rows(out)) == [(1, 10), (2, 20)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([["a"], ["b"], []], pa.list_(pa.string_view())),
        pa.array([{"s": "a"}, None, {"s": "c"}], pa.struct({"s": pa.string_view()})),
        pc.run_end_encode(pa.array(["a", "a", "b"])),
        pa.array([b"0" * 16, b"1" * 16, None], pa.uuid()),
        pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
    ],
    ids=lambda column: str(column.type),
)
def test_any_type_passes_through_a_filter_and_into_a_rejected_payload(column):
    topology, stream = source({"ts": [1, None, 3], "v": column}, event_time="ts")
    out, bad = collect(stream.filter(sg.col("ts") > 1)), collect(stream.rejected, "bad")
    topology.run()
    assert out.table()["v"].to_pylist() == column.to_pylist()[2:]
    assert rows(bad)[0][0].startswith(b'{"ts":null,"v":')


def test_a_decimal_may_round_up_a_digit_and_cast_text_is_on_the_zones_clock():
    topology, stream = source({"d": pa.array([Decimal("9.9")], pa.decimal128(2, 1)), "t": ["1970-01-01T00:00:01"]})
    out = collect(stream.select(sg.col("d").ceil(), sg.col("t").cast(pa.timestamp("ms", "America/New_York"))))
    topology.run()
    assert rows(out) == [(Decimal(10), 5 * 3_600_000 + 1000)]
