import itertools
import math
import os
import random
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.patterns import matcher, syntax
from streamgpu.testing import Harness
from tests.harness import collect, rows, source
from tests.late_oracle import by_key, in_event_order, is_late
from tests.operators import suite, test_late_rows
from tests.operators.buffering.support import DELAY_MS, events, topology_of
from tests.operators.patterns.oracle import Rules, Var, matches

SEEDS = int(os.environ.get("STREAMGPU_PATTERN_SEEDS", 0))
EVENTS = events(300)
X, col = sg.col("x"), sg.col
MATCH_MS = sg.match_time().dt.epoch("ms")


def values(taken, column="x"):
    return [row[column] for row in taken if row[column] is not None]


def nth(taken, at, column="x"):
    return taken[at][column] if -len(taken) <= at < len(taken) else None


def less(one, other):
    return one is not None and other is not None and one < other


def matched(rules, table_rows, measure, end=None):
    end = max(row["ts"] for row in table_rows) if end is None else end
    return [
        (key, *measure(taken), time)
        for key, own in by_key(in_event_order(table_rows)).items()
        for taken, time in matches(rules, own, end)
    ]


def pattern_of(stream, rules, parallelism=None):
    within, forget = (None if limit == math.inf else f"{limit}ms" for limit in (rules.within, rules.forget))
    ordered = stream.key_by("key", parallelism=parallelism).in_order(forget_after=forget, unbounded=True)
    return ordered.match(rules.text, within=within, skip=rules.skip)


def falls_then_rises(skip="to last up", **limits):
    def is_down(taken, row):
        return less(row["x"], nth(taken[None], -2)) and sum(values(taken["down"])) > -6

    variables = [Var("start"), Var("down", 1, math.inf, "greedy", is_down)]
    return Rules(
        [*variables, Var("up", test=lambda taken, row: less(nth(taken["down"], -1), row["x"]))], skip, **limits
    )


def with_dips(stream, rules, parallelism):
    return (
        pattern_of(stream, rules, parallelism)
        .define(down=(X.shift() > X) & (col("down.x").sum() > -6), up=col("down.x") < X)
        .measures(first=col("start.id"), steps=col("down.x").count(), total=X.sum(), name=col("up.key"), at=MATCH_MS)
    )


def dip(taken):
    return taken["start"][0]["id"], len(taken["down"]), sum(values(taken[None])), taken["up"][0]["key"]


@pytest.mark.parametrize("variant", suite.VARIANTS)
@pytest.mark.parametrize("within", [300, math.inf])
def test_a_pattern_over_earlier_rows_equals_brute_force(within, variant, device_name, monkeypatch):
    monkeypatch.setattr(matcher, "SLACK_ROWS", 30)
    rules = falls_then_rises(within=within)
    expected = matched(rules, EVENTS.to_pylist(), dip)
    build, forgets = lambda stream, parallelism: with_dips(stream, rules, parallelism), within != math.inf
    suite.check(
        suite.Case({"e": EVENTS}, build, lambda: expected, f"{DELAY_MS}ms", forgets=forgets), variant, device_name
    )


def unanswered(within):
    asks = Var("ask", test=lambda _, row: less(0, row["x"]))
    answer = Var("answer", 0, math.inf, "absent", lambda _, row: less(row["x"], 0))
    return Rules([asks, answer], within=within)


def with_asks(stream, rules, parallelism):
    return (
        pattern_of(stream, rules, parallelism).define(ask=X > 0, answer=X < 0).measures(id=col("ask.id"), at=MATCH_MS)
    )


@pytest.mark.parametrize("variant", suite.VARIANTS)
def test_an_absence_is_a_match_at_its_deadline_and_windows_can_follow(variant, device_name):
    def build(stream, parallelism):
        found = with_asks(stream, rules, parallelism).named(suite.NAME)
        return found.window(sg.tumbling("100ms")).aggregate(n=sg.count(), x=col("id").sum())

    rules = unanswered(150)
    found = sorted(matched(rules, EVENTS.to_pylist(), lambda taken: [taken["ask"][0]["id"]]), key=lambda row: row[2])
    windows = {start: list(own) for start, own in itertools.groupby(found, lambda row: row[2] // 100 * 100)}
    expected = [(start, start + 100, len(own), sum(row[1] for row in own)) for start, own in windows.items()]
    suite.check(suite.Case({"e": EVENTS}, build, lambda: expected, f"{DELAY_MS}ms"), variant, device_name)


@pytest.mark.parametrize("variant", suite.variants(not_emulated=["crash", "rebalance", "small batches"]))
def test_a_late_row_is_taken_if_its_key_has_had_no_later_row_or_timeout(variant, device_name, monkeypatch):
    monkeypatch.setattr(matcher, "SLACK_ROWS", 0)
    rules, arrived = falls_then_rises(within=150), sorted(test_late_rows.ROWS, key=lambda r: (r["arrival"], r["id"]))
    taken, left_out = [], []
    for row in arrived:
        own, so_far = [each for each in taken if each["key"] == row["key"]], falls_then_rises(within=150)
        matches(so_far, own, math.inf)
        passed = [time for time in so_far.timeouts if row["ts"] < time <= row["arrival"]]
        overtaken = own and (own[-1]["ts"], own[-1]["id"]) > (row["ts"], row["id"])
        is_out = is_late(row) and (passed or overtaken or row["arrival"] - row["ts"] >= rules.within)
        (left_out if is_out else taken).append(row)
    assert sum(map(is_late, taken)) > 10

    def build(stream, parallelism):
        return with_dips(stream, rules, parallelism)

    test_late_rows.check(build, matched(rules, taken, dip), left_out, variant, device_name)


def test_a_match_that_a_late_row_decides_is_late_for_the_next_window():
    table = pa.table({"key": ["a", "b", "a"], "x": [1, 0, 2], "ts": [10, 150, 20]})
    topology = sg.Topology("late")
    stream = topology.spout("e", MemorySpout(table), event_time="ts", max_delay="0s")
    found = stream.key_by("key").in_order().match("a b", within="1s").define(a=X == 1, b=X == 2).measures(x=X)
    windows = found.window(sg.tumbling("100ms")).aggregate(n=sg.count())
    out, late = collect(windows), collect(windows.late, "late")
    topology.run()
    assert (rows(out), rows(late)) == ([], [("a", 2)])


# Each condition in the DSL and in Python. `own` is its variable, and `other` any variable.
def _of_the_row(rng, own, other):
    bound = rng.randint(-3, 3)
    return rng.choice(
        [
            (bound < X, lambda _, row: less(bound, row["x"])),
            (bound + 1 > X, lambda _, row: less(row["x"], bound + 1)),
            ((bound != X) | X.is_null(), lambda _, row: row["x"] != bound),
        ]
    )


def _of_earlier_rows(rng, own, other):
    mine, theirs = col(f"{own}.x"), col(f"{other}.x")
    return rng.choice(
        [
            ((mine >= theirs).fill_null(True), lambda t, row: not less(row["x"], nth(t[other], -1))),
            ((theirs.first() != X).fill_null(True), lambda t, row: row["x"] is None or row["x"] != nth(t[other], 0)),
            (
                (mine.shift() < X).fill_null(True),
                lambda t, r: None in (nth(t[own], -2), r["x"]) or t[own][-2]["x"] < r["x"],
            ),
            ((X.shift(2) > 1).fill_null(False) | (X < 2), lambda t, r: less(1, nth(t[None], -3)) or less(r["x"], 2)),
            (theirs.sum().fill_null(0) < 4, lambda t, _: sum(values(t[other])) < 4),
            (mine.count() + theirs.count() < 4, lambda t, _: len(values(t[own])) + len(values(t[other])) < 4),
            (X.max() - X.min() < 7, lambda t, _: values(t[None]) and max(values(t[None])) - min(values(t[None])) < 7),
            (mine.mean() > -1, lambda t, _: values(t[own]) and sum(values(t[own])) / len(values(t[own])) > -1),
        ]
    )


def random_pattern(seed, looks_back):
    rng = random.Random(seed)
    names, variables, define = "abcd"[: rng.randint(1, 4)], [], {}
    for name in names:
        least, most = rng.choice(
            [(1, 1), (1, 1), (0, 1), (2, 2), (0, math.inf), (1, math.inf), (2, math.inf), (1, 3), (0, 2)]
        )
        kind = "plain" if least == most else rng.choice(["plain" if most == 1 else "greedy", "reluctant"])
        variables.append(Var(name, least, most, kind))
        if kind == "greedy" or rng.random() < 0.8:
            choose = _of_earlier_rows if looks_back and rng.random() < 0.7 else _of_the_row
            define[name], variables[-1].test = choose(rng, name, rng.choice(names))
    within, forget = rng.choice([math.inf, 200, 500]), rng.choice([math.inf, math.inf, 150])
    if rng.random() < 0.25:
        within, forget, variables = 200, math.inf, [*variables, Var("z", 0, math.inf, "absent")]
        define["z"], variables[-1].test = (
            col("a.x") == X,
            lambda t, row: row["x"] is not None and row["x"] == nth(t["a"], -1),
        )
        if not looks_back:
            define["z"], variables[-1].test = X == 3, lambda _, row: row["x"] == 3
    skip = rng.choice(["past last row", "to next row", f"to first {names[-1]}", f"to last {rng.choice(names)}"])
    return Rules(variables, skip, within, forget), define


def check_random_pattern(seed, looks_back, device="cpu"):
    """Return how many matches there are."""
    (rules, define), table = random_pattern(seed, looks_back), events(90, seed % 7, keys=("a", None, "b"))
    names = [var.name for var in rules.variables if var.kind != "absent"]
    ends = {f"{name} {end}": getattr(col(f"{name}.id"), end)() for name in names for end in ("first", "last")}
    topology = sg.Topology("random")
    max_delay = f"{DELAY_MS}ms" if seed % 5 else None
    stream = topology.spout("e", MemorySpout(table, batch_rows=11), event_time="ts", max_delay=max_delay)
    try:
        sink = collect(pattern_of(stream, rules).define(**define).measures(**ends, at=sg.match_time()))
    except sg.TopologyError as error:
        assert any(why in str(error) for why in ("no rows at all", "Only optional", "for ever"))
        return 0
    try:
        expected = matched(rules, table.to_pylist(), lambda t: [nth(t[n], at, "id") for n in names for at in (0, -1)])
    except LookupError:
        with pytest.raises(sg.DataError, match="cannot skip"):
            topology.run(threads=1, device=device)
        return 0
    topology.run(threads=1, device=device)
    assert sorted(rows(sink), key=repr) == sorted(expected, key=repr), (seed, rules)
    return len(expected)


@pytest.mark.slow
def test_random_patterns_equal_brute_force(monkeypatch):
    monkeypatch.setattr(matcher, "SLACK_ROWS", 5)
    assert sum(check_random_pattern(seed, False) > 0 for seed in range(10 * SEEDS or 150)) > 50


@pytest.mark.slow
def test_so_do_those_whose_conditions_read_earlier_rows():
    """Each is a kernel of its own, so a longer search is left to STREAMGPU_PATTERN_SEEDS."""
    assert sum(check_random_pattern(seed, True) for seed in range(SEEDS or 5)) > 20


def found(columns, pattern, define, measures, device="cpu", **options):
    topology, stream = source(columns, 3)
    sink = collect(stream.key_by().in_order().match(pattern, **options).define(**define).measures(**measures))
    topology.run(threads=1, device=device)
    return rows(sink)


def test_conditions_and_measures_take_strings_decimals_floats_and_lists(device_name):
    columns = {
        "name": ["Bo", "al", "cy", "BO", "zed", "x"],
        "paid": pa.array([Decimal(n) / 4 for n in (1, 2, 3, 4, 5, 6)], pa.decimal128(30, 2)),
        "f": [0.5, 1.5, None, 2.0, 0.0, 9.0],
        "tags": [[1], [], None, [2, 3], [4], [5]],
    }
    name = col("name")
    define = {
        "a": name.str.len_chars() == 2,
        "b": (col("b.paid").sum() < Decimal("1.5")) & (col("b.name").max() < "d") & (col("f").sum() < 9.5),
        "c": (name.str.to_lowercase() == col("a.name").str.to_lowercase()) & (col("paid") > col("b.paid")),
    }
    measures = {
        "names": name.implode(),
        "paid": col("b.paid").sum(),
        "tags": col("c.tags"),
        "before": col("b.name").shift(5).fill_null("none"),
        "kinds": name.str.to_lowercase().n_unique(),
        "dearest": col("b.name").max_by("b.paid"),
        "gaps": sg.count().filter(col("b.f").is_null()),
    }
    expected = (["Bo", "al", "cy", "BO"], Decimal("1.25"), [2, 3], "none", 3, "cy", 1)
    assert found(columns, "a b+ c", define, measures, device_name) == [expected]


def test_what_can_fail_is_computed_only_in_the_rows_that_reach_it():
    columns = {"x": [0, 1, 4, 0, 1, 2]}
    define = {"a": X == 1, "b": 8 // X + 2**62 * (X == 0).cast(int) * 4 > 0}
    assert found(columns, "a b", define, {"y": (2**62 * (col("b.x") == 0).cast(int) * 4).sum()}) == [(0,), (0,)]
    with pytest.raises(sg.DataError, match=r'cannot test a row for "b": .* overflows 64 bits'):
        found({"x": [1, 0]}, "a b", define, {"x": X})


def test_too_long_a_partial_match_is_an_error(monkeypatch):
    monkeypatch.setattr(syntax, "MOST_ROWS", 5)
    run = "a+ b", {"a": X > 0, "b": X == 0}, {"x": X.first()}
    assert found({"x": [1, 2, 3, 4, 0]}, *run) == [(1,)]
    with pytest.raises(sg.DataError, match="a partial match of over 5 rows"):
        found({"x": [1, 2, 3, 4, 5, 0]}, *run)


@pytest.mark.parametrize(
    ("pattern", "define", "within", "expected"),
    [
        ("a+ b", {"a": X > 0, "b": X < 0}, None, []),
        ("a b+ c+ d", {"b": (X.shift() < X) & (X < 150_000), "c": X > 0, "d": col("c.x") < X}, None, []),
        ("a b*? c", {"c": X == 0}, "150s", [(first, 0) for first in range(150_002, 300_001)]),
        ("a NOT b", {"b": X == 0}, "150s", [(first, first) for first in (*range(1, 150_002), 0)]),
    ],
    ids=["fails", "two runs", "times out", "absence"],
)
def test_the_attempts_that_start_in_a_long_run_do_not_each_go_over_it(pattern, define, within, expected):
    """If they did, each of these would take over 10,000,000,000 tests."""
    table = pa.table({"x": [*range(1, 300_001), 0], "ts": range(300_001)})
    stream = sg.Topology("long").spout("e", MemorySpout(table), event_time="ts", max_delay="0s")
    match = stream.key_by().in_order().match(pattern, within=within, skip="to next row").define(**define)
    found = match.measures(first=X.first(), last=X).collect(threads=1)
    assert sorted(rows(found)) == sorted(expected)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        (col("a.x") == 2, 2),
        (col("b.x").first() == 3, 2),
        (col("b.x").shift(2).is_null(), 3),
        (col("b.x").sum() == 12, 2),
    ],
    ids=["an earlier variable", "a first row", "an offset", "a total"],
)
def test_an_attempt_may_match_in_a_run_where_earlier_ones_failed(ends, expected):
    define = {"c": ends & (X == 6)}
    assert found({"x": [*range(1, 9)]}, "a b+? c", define, {"x": col("a.x")}) == [(expected,)]


def test_ways_with_the_same_future_count_once_and_too_many_others_are_an_error():
    columns = {"x": [*range(1500), -1]}
    assert found(columns, "a b*? c*? d", {"d": X < 0}, {"b": col("b.x"), "c": col("c.x").first()}) == [(None, 1)]
    with pytest.raises(sg.DataError, match="in over 1,023 ways"):
        found(columns, "a b*? c*? d", {"d": col("c.x").first() > X}, {"x": X})


def test_an_upgrade_may_change_measures_but_not_the_pattern_or_what_is_aggregated():
    def topology(pattern="a b", limit=1, **measures):
        def build(stream):
            match = stream.key_by("key").in_order().match(pattern, within="1s")
            return match.define(a=limit == X, b=X == 2).measures(**measures)

        return topology_of(build, {"e": EVENTS})

    def row(id, x, ts, key="k"):
        return pa.table({"id": [id], "key": [key], "x": [x], "ts": [ts]}, schema=EVENTS.schema)

    job = Harness(topology(one=sg.lit(1)), device="cpu")
    job.push("e", pa.concat_tables([row(7, 1, 0), row(8, 0, 100, "other")]))
    job.checkpoint()
    for changed, message in [
        (topology("a b c", one=sg.lit(1)), "its pattern changed"),
        (topology(limit=3, one=sg.lit(1)), "its conditions changed"),
        (topology(total=col("id").sum()), 'have not kept "id"'),
    ]:
        with pytest.raises(sg.StreamError, match=message):
            job.restore(changed)
    job.restore(topology(first=col("a.id"), second=col("b.id")))
    job.push("e", row(9, 2, 200))
    job.finish()
    assert rows(job.output("out").select(["key", "first", "second"])) == [("k", None, 9)]


def test_an_upgrade_may_not_change_what_a_condition_needs_of_the_rows_that_were_kept():
    """A sum of floats cannot fail, so only its comparison is kept. One of integers can, so the integer is kept."""

    def topology(type):
        def build(stream):
            match = stream.key_by("key").in_order().match("a b", within="1s")
            return match.define(a=X + 1 > 0).measures(id=col("a.id"))

        return topology_of(build, {"e": EVENTS.set_column(2, "x", EVENTS["x"].cast(type))})

    job = Harness(topology(pa.int64()), device="cpu")
    job.push("e", pa.table({"id": [7], "key": ["k"], "x": [1], "ts": [0]}, schema=EVENTS.schema))
    job.checkpoint()
    with pytest.raises(sg.StreamError, match="which a condition now reads"):
        job.restore(topology(pa.float64()))


@pytest.mark.parametrize(
    ("pattern", "options", "define", "measure", "message"),
    [
        ("a (b c)+", {}, {}, X, r"quantifier on a group is not supported.*\n    a \(b c\)\+\n          \^"),
        ("a | b", {}, {}, X, "Alternatives"),
        ("a b a", {}, {}, X, 'has "a" twice'),
        ("a{3,2}", {}, {}, X, "must be like"),
        ("a? b*", {}, {}, X, "no rows at all"),
        ("a+ b?", {}, {"a": X > 0}, X, "Only optional variables follow"),
        ("a NOT b c", {}, {}, X, "NOT can only end"),
        ("a NOT b", {}, {}, X, "for how long NOT b"),
        ("a b* c", {}, {}, X, "could never get past b"),
        ("a b", {"skip": "to first a"}, {}, X, "the same match for ever"),
        ("up down", {"skip": "to last dwon"}, {}, X, 'Did you mean "down"'),
        ("up down", {}, {"dwon": X > 0}, X, 'has no variable "dwon"'),
        ("a b", {}, {"a": X + 1}, X, "must be a boolean"),
        ("a b", {}, {"b": X.median() > 0}, X, "cannot be in a condition"),
        ("a b", {}, {"b": col("a.key") + col("key") == "xy"}, X, "cannot be computed from earlier rows"),
        ("a b", {}, {}, (col("a.x") * col("b.x")).sum(), "must name the same variable"),
        ("a b", {}, {}, X.sum().first(), "one choice of rows inside another"),
        ("a b", {}, {}, col("b.y"), 'reads column "y"'),
        ("a NOT b", {"within": "1s"}, {}, col("b.x"), "no rows of NOT b"),
    ],
)
def test_mistakes_are_refused_at_the_call(pattern, options, define, measure, message):
    ordered = source(EVENTS, event_time="ts")[1].key_by("key").in_order()
    with pytest.raises(sg.TopologyError, match=message):
        ordered.match(pattern, **options).define(**define).measures(it=measure)


def test_keys_on_an_unbounded_stream_need_a_limit():
    with pytest.raises(sg.TopologyError, match="partial match for ever"):
        topology_of(lambda stream: stream.key_by("key").in_order().match("a b").measures(), {"e": EVENTS})


def test_a_batch_may_decide_more_matches_than_a_launch_or_a_batch_can_hold(device_name, monkeypatch):
    monkeypatch.setattr(DeviceStream, "batch_bytes", 2000)
    columns, define = {"x": [*range(1, 200), 0]}, {"a": X > 0, "b": X == 0}
    expected = [(first, sum(range(first, 200))) for first in range(1, 200)]
    assert found(columns, "a+ b", define, {"x": X.first(), "sum": X.sum()}, device_name, skip="to next row") == expected


def test_explain_shows_the_pattern_and_whether_its_state_lasts():
    def explained(**options):
        def build(stream):
            return stream.key_by("key").in_order(unbounded=True).match("a b{2,}? c", **options).measures(x=X)

        return topology_of(build, {"e": EVENTS}).explain()

    assert "match (a b{2,}? c) within 1m, skipping past last row, by key" in explained(within="60s")
    assert ["partial match of every key" in each for each in (explained(), explained(within="1m"))] == [True, False]
