"""`rename_state` and `drop_state`, and columns that are new to an updating step's readers."""

import ast
import re

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from tests.harness import rows

k, x, total = map(sg.col, ["k", "x", "total"])
TABLE = pa.table({"k": [1, 2, 1, 3, 2, 1], "x": [1, 10, 100, 1000, 10_000, 100_000], "ts": [0] * 6})


class Upserts(sg.Sink):
    """A table whose key is `k`."""

    changelog_mode = "upsert"

    def __init__(self, table):
        self.table = table

    def check_update_key(self, key):
        assert list(key) == ["k"]
        return key

    def write(self, batch):
        for row in batch.to_pylist():
            key = row.pop("k")
            self.table.__setitem__(key, row) if row.pop("_op") == "insert" else self.table.pop(key, None)


class Runs:
    """Runs edited jobs on more and more of the table, with one store. Each sink's rows add up over the runs."""

    def __init__(self, folder):
        self.folder, self.written = folder, {}

    def run(self, upto, build, spout="in", name="job", **options):
        topology = sg.Topology(name)
        stream = topology.spout(spout, MemorySpout(TABLE[:upto]), event_time="ts", max_delay="0s")
        sinks = {name: (MemorySink(), each) for name, each in (build(stream) or {}).items()}
        for name, (sink, each) in sinks.items():
            each.sink(name, sink)
        at_end = "suspend" if upto < len(TABLE) else "finish"
        report = topology.run(checkpoint=self.folder, at_end=at_end, threads=1, device="cpu", **options)
        for name, (sink, _) in sinks.items():
            self.written.setdefault(name, []).extend(rows(sink))
        return report

    def advised(self, upto, build, option, **more):
        """Return what the refusal of this job says to give the option, first of all."""
        with pytest.raises(sg.TopologyError) as raised:
            self.run(upto, build, **more)
        assert "afresh" not in str(raised.value)
        return {option: ast.literal_eval(re.search(rf"{option}=(\[.*?\]|{{.*?}})", str(raised.value))[1])}

    def left(self, sink):
        """The rows that have not been retracted. Each retraction must find its row, less any new columns."""
        live, width = [], max(map(len, self.written[sink])) - 1
        for *row, op in self.written[sink]:
            row = (*row, *[None] * (width - len(row)))
            live.append(row) if op == "insert" else live.remove(row)
        return sorted(live)


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def sums(window="1h", **names):
    """For each sink, a named sum of the rows whose key is as many as the sink's name has letters."""

    def one(stream, sink, name):
        summed = stream.filter(k == len(sink)).window(sg.tumbling(window)).aggregate(total=x.sum())
        return (summed.named(name) if name else summed).select("total")

    return lambda stream: {sink: one(stream, sink, name) for sink, name in names.items()}


WHOLE = {"o": [(100_101,)], "oo": [(10_010,)]}


@pytest.mark.parametrize(
    ("after", "renamed"),
    [
        pytest.param({"o": "c", "oo": "b"}, {"a": "c"}, id="one"),
        pytest.param({"o": "b", "oo": "a"}, {"a": "b", "b": "a"}, id="a swap"),
        pytest.param({"o": "b", "oo": "c"}, {"a": "b", "b": "c"}, id="a chain"),
    ],
)
def test_a_rename_is_carried_out_once(runs, after, renamed):
    runs.run(2, sums(o="a", oo="b"))
    for upto in (3, 6):
        runs.run(upto, sums(**after), rename_state=renamed)
    assert runs.written == WHOLE


def test_renames_may_pile_up_over_the_runs(runs):
    runs.run(2, sums(o="a", oo="z"))
    runs.run(3, sums(o="b", oo="z"), rename_state={"a": "b"})
    with pytest.raises(sg.TopologyError, match='an earlier run has renamed "a" to "b"'):
        runs.run(6, sums(o="c", oo="z"), rename_state={"a": "c"})
    runs.run(6, sums(o="c", oo="z"), rename_state={"a": "b", "b": "c"})
    assert runs.written == WHOLE


@pytest.mark.parametrize(("first", "wanted"), [([], 100_100), (["a"], 100_101)])
def test_a_drop_is_carried_out_once_and_never_on_state_that_was_built_under_it(runs, first, wanted):
    runs.run(2, sums(o="a", oo="b"), drop_state=first)
    for upto in (3, 6):
        runs.run(upto, sums(o="a", oo="b"), drop_state=["a"])
    assert runs.written == WHOLE | {"o": [(wanted,)]}


def test_a_drop_that_was_left_in_place_is_repeated_only_when_it_is_named_again(runs):
    runs.run(2, sums(o="a"), drop_state=["a"])
    with pytest.raises(sg.TopologyError, match='name "a" once more in drop_state'):
        runs.run(6, sums("2h", o="a"), drop_state=["a"])
    for upto in (3, 6):
        runs.run(upto, sums("2h", o="a"), drop_state=["a", "a"])
    assert runs.written == {"o": [(100_100,)]}


def test_a_step_may_take_the_name_of_one_that_is_dropped(runs):
    runs.run(2, sums(o="a", oo="b"))
    for upto in (3, 6):
        runs.run(upto, sums(o="b"), rename_state={"a": "b"}, drop_state=["b"])
    assert runs.written == WHOLE | {"oo": []}


def test_a_spout_and_a_topology_are_renamed_as_their_refusals_say(runs):
    runs.run(2, build := sums(o="a", oo="b"))
    runs.run(3, build, spout="new", **runs.advised(3, build, "rename_state", spout="new"))
    runs.run(6, build, "new", "other", **runs.advised(6, build, "rename_state", spout="new", name="other"))
    assert runs.written == WHOLE


def test_a_spout_that_is_dropped_reads_its_input_again_once(runs):
    runs.run(2, build := sums(o="a"))
    assert [runs.run(upto, build, drop_state=["in"]).rows_read for upto in (3, 6)] == [3, 3]


def test_an_automatic_name_that_has_shifted_is_mended_as_its_refusal_says(runs):
    runs.run(2, sums(o=None))
    runs.run(6, edited := sums(oo=None, o=None), **runs.advised(6, edited, "rename_state"))
    assert runs.written == WHOLE | {"oo": [(10_000,)]}


def test_every_refusal_is_given_at_once(runs):
    runs.run(2, sums(o="a", oo="b", ooo="c"))
    with pytest.raises(sg.TopologyError, match=r'(?s)drop_state=\["a"\].*drop_state=\["b"\]'):
        runs.run(6, sums("2h", o="a"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_state": ["totls"]}, 'drop_state has "totls", but the checkpoint has no state .* mean "totals"'),
        ({"rename_state": {"totls": "b"}}, 'no state of that name. Did you mean "totals"'),
        ({"rename_state": {"totals": "totls"}}, 'has no bolt with state "totls". Did you mean "totals"'),
        ({"rename_state": {"totals": "in"}}, 'has no bolt with state "in"'),
        ({"rename_state": {"totals": "b"}}, 'the checkpoint has state for "b" too'),
        ({"rename_state": {"totals": "b", "b": "b"}}, "the state of one step only"),
        ({"rename_state": {"totals": "b"}, "drop_state": ["totals"]}, "Keep one of them"),
    ],
)
def test_a_mistake_in_a_name_is_refused_and_changes_nothing(runs, options, message):
    runs.run(2, build := sums(o="totals", oo="b"))
    with pytest.raises(sg.TopologyError, match=message):
        runs.run(3, build, **options)
    runs.run(6, build)
    assert runs.written == WHOLE


def running(name="totals", grand="grand", sink="out", more=None, then=lambda totals: totals, **grand_too):
    def build(stream):
        totals = stream.key_by("k").aggregate(total=x.sum(), **more or {}).named(name)
        return {sink: then(totals), "sum": totals.aggregate(grand=total.sum(), **grand_too).named(grand)}

    return build


def doubled(totals):
    return totals.map_batches(lambda batch: batch.set_column(1, "total", pc.multiply(batch["total"], 2)))


def test_an_updating_step_and_its_readers_are_renamed_together(runs):
    runs.run(2, running(then=doubled))
    for upto in (3, 6):
        renamed = {"totals": "grand", "grand": "totals", "out": "new"}
        runs.run(upto, running("grand", "totals", "new", then=doubled), rename_state=renamed)
    runs.written["out"] += runs.written["new"]
    assert (runs.left("out"), runs.left("sum")) == ([(1, 200_202), (2, 20_020), (3, 2000)], [(111_111,)])


def test_an_updating_step_that_is_renamed_has_one_refusal_which_keeps_its_state(runs):
    runs.run(2, running())
    with pytest.raises(sg.TopologyError, match=r'^the checkpoint .* rename_state={"totals": "sums"}[^\n]*$'):
        runs.run(6, running("sums"))


def test_an_updating_step_is_dropped_alone_if_only_sinks_read_it(runs, caplog):
    runs.run(
        2, build := lambda stream: {name: stream.key_by("k").aggregate(total=x.sum()).named(name * 2) for name in "ab"}
    )
    for upto in (3, 6):
        runs.run(upto, build, drop_state=["aa"])
    assert runs.left("a") == [(1, 1), (1, 100_100), (2, 10), (2, 10_000), (3, 1000)]
    assert runs.left("b") == [(1, 100_101), (2, 10_010), (3, 1000)]
    assert caplog.text.count('Sink "a": The rows that "aa" sent before the drop are never retracted. A key') == 1


def test_the_bolts_that_read_an_updating_step_must_be_dropped_with_it(runs):
    runs.run(2, running())
    with pytest.raises(sg.TopologyError, match='Add "grand" to drop_state'):
        runs.run(6, running(), drop_state=["totals"])
    with pytest.raises(sg.TopologyError, match="did not read it"):
        runs.run(6, running(), drop_state=["grand", "sum"])
    edited = running(then=doubled)
    options = runs.advised(3, edited, "drop_state")
    assert sorted(options["drop_state"]) == ["grand", "totals"]
    runs.written.clear()
    for upto in (3, 6):
        runs.run(upto, edited, **options)
    assert (runs.left("out"), runs.left("sum")) == ([(1, 200_200), (2, 20_000), (3, 2000)], [(111_100,)])


def test_a_new_aggregate_reaches_the_readers_of_an_old_step(runs, caplog):
    runs.run(2, running())
    with pytest.raises(sg.TopologyError, match='got no column "filled"'):
        runs.run(6, running(more={"top": x.max()}, then=lambda t: t.with_columns(filled=sg.col("top").fill_null(0))))
    for upto in (4, 6):
        runs.run(upto, running(more={"top": x.max()}, tops=sg.col("top").sum()))
    assert runs.left("out") == [(1, 100_101, None), (2, 10_010, None), (3, 1000, 1000)]
    assert runs.left("sum") == [(111_111, None)]
    assert caplog.text.count('"totals": Its new columns are null for the groups or rows that it already has: top.') == 1


def test_a_new_column_reaches_the_readers_of_a_running_top(runs):
    def best(*columns):
        return lambda stream: {"out": stream.key_by("k").top_k(1, by="x").named("best").select(*columns, "_op")}

    runs.run(2, best("k", "x"))
    runs.run(6, best("k", "x", "ts"))
    assert runs.left("out") == [(1, 100_000, 0), (2, 10_000, 0), (3, 1000, 0)]


def test_an_upsert_sink_takes_new_columns_and_outlasts_a_drop(runs, caplog):
    def into(**outputs):
        def build(stream):
            totals = stream.key_by("k").aggregate(**outputs).named("totals")
            totals = totals.with_columns(filled=sg.col("top").fill_null(0)) if "top" in outputs else totals
            totals.sink("out", Upserts(table))

        return build

    table = {}
    runs.run(2, into(total=x.sum()))
    runs.run(4, into(total=x.sum(), top=x.max()))
    wanted = {1: {"total": 101, "top": None, "filled": 0}, 3: {"total": 1000, "top": 1000, "filled": 1000}}
    assert table == wanted | {2: {"total": 10}}
    runs.run(5, into(total=x.sum()), drop_state=["totals"])
    assert table == wanted | {2: {"total": 10_000}} and "Each stays until its key comes again" in caplog.text
