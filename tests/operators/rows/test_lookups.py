import pyarrow as pa
import pyarrow.csv
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout
from tests.harness import collect, rows, source
from tests.operators.rows.support import answer, applied, assert_same, events, run, sizes

EVENTS = events(120)
ONCE = pa.table({"name": ["a", "", "unused", None], "x": [10, None, 30, 40]})
REPEATED = pa.concat_tables([ONCE, pa.table({"name": ["a", "a2", "a"], "x": [11, 20, 12]})])
QUERY = "SELECT e.*, t.x AS x_right FROM e {} JOIN t ON e.key = t.name"


@pytest.mark.parametrize("how", ["inner", "left"])
@pytest.mark.parametrize("table", [ONCE, REPEATED], ids=["once", "repeated"])
def test_a_lookup_in_a_table_equals_duckdbs(device_name, duck, table, how):
    def build(stream, tasks):
        return stream.join(table, left_on="key", right_on="name", how=how)

    for batch_rows in sizes(device_name):
        expected = answer(duck, QUERY.format(how), e=EVENTS, t=table)
        assert_same(run(build, device_name, batch_rows, events=EVENTS), expected)


def test_an_empty_table_matches_nothing():
    topology, stream = source({"name": ["a"]})
    sink = collect(stream.join(ONCE.slice(0, 0), "name", "left"))
    topology.run()
    assert rows(sink) == [("a", None)]


def test_a_lookup_in_files_keeps_event_time_and_each_run_reads_them_afresh(duck, tmp_path):
    for number, part in enumerate([REPEATED[:3], REPEATED[3:]]):
        pyarrow.csv.write_csv(part, tmp_path / f"{number}.csv")
    topology, stream = source(EVENTS, 7, event_time="ts", max_delay="1s")
    joined = stream.join(FileSpout(tmp_path, schema=REPEATED.schema), left_on="key", right_on="name", parallelism=3)
    sink = collect(joined.window(sg.tumbling("1s")).aggregate(n=sg.count()).select("window_start", "n"))
    query = (
        f"SELECT (floor(ts / 1000) * 1000)::BIGINT AS window_start, count(*) AS n FROM ({QUERY.format('')}) GROUP BY 1"
    )
    topology.run(threads=2)
    assert_same(sink.table(), answer(duck, query, e=EVENTS, t=REPEATED))
    (tmp_path / "1.csv").unlink()
    topology.run(threads=2)
    assert_same(sink.table(), answer(duck, query, e=EVENTS, t=REPEATED[:3]))


def test_keys_may_be_expressions_and_integers_of_other_widths():
    topology, stream = source({"auction": [7, 10_002, 12]})
    table = pa.table({"key": pa.array([2, 7], pa.int8()), "value": ["two", "seven"]})
    sink = collect(stream.join(table, left_on=sg.col("auction") % 10_000, right_on="key"))
    topology.run()
    assert rows(sink) == [(7, 7, "seven"), (10_002, 2, "two")]


def test_an_updating_stream_can_be_looked_up(duck):
    def build(stream, tasks):
        return stream.key_by("key").top_k(1, by="id", parallelism=tasks).join(ONCE, left_on="key", right_on="name")

    expected = answer(duck, QUERY.format("") + " QUALIFY id = max(id) OVER (PARTITION BY key)", e=EVENTS, t=ONCE)
    assert_same(applied(run(build, "cpu", 5, events=EVENTS)), expected)


def test_a_bad_record_in_a_table_stops_the_run_and_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("name,x\na,1\nb,oops\n")
    topology, stream = source({"name": ["a"]})
    collect(stream.join(FileSpout(tmp_path / "t.csv", schema=ONCE.schema), "name"))
    with pytest.raises(sg.DataError, match=r'table of bolt "join-1": a bad record at .*t\.csv:3'):
        topology.run()
