"""Aggregates and windows of updating input, against DuckDB and against exact arithmetic."""

import math
import random
import shutil
import statistics
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.operators.aggregate import members
from streamgpu.testing import Harness
from tests.changes import signed_sums
from tests.changes.tables import FEEDS, TIMED_FEEDS, check
from tests.harness import Pushed, collect, rows, source
from tests.operators import suite

amount, weight, price, note, x = map(sg.col, ["amount", "weight", "price", "note", "x"])

SUMS = {
    "count(*)": sg.count(),
    "count(*) FILTER (amount > 3)": sg.count().filter(amount > 3),
    "count(note)": note.count(),
    "sum(amount)::BIGINT": amount.sum(),
    "avg(amount)": amount.mean(),
    "sum(price)": price.sum(),
    "sum(weight)": weight.sum(),
    "avg(weight)": weight.mean(),
    "var_samp(weight)": weight.var(),
    "stddev_pop(amount)": amount.std(ddof=0),
    "coalesce(bool_or(amount > 9), false)": (amount > 9).any(),
    "coalesce(bool_and(amount > 0) FILTER (weight > 2), true)": (amount > 0).filter(weight > 2).all(),
}
RANKS = {
    "min(amount)": amount.min(),
    "max(amount)": amount.max(),
    "count(DISTINCT amount)": amount.n_unique(),
    "max(price)": price.max(),
    "min(weight)": weight.min(),
    "max(note)": note.max(),
    "count(DISTINCT note)": note.n_unique(),
    "median(weight)": weight.median(),
    "quantile_cont(weight, 0.9)": weight.quantile(0.9, "linear"),
    "quantile_disc(amount, 0.5)::DOUBLE": amount.approx_quantile(0.5),
    "first(note ORDER BY amount, note) FILTER (note IS NOT NULL AND amount IS NOT NULL)": note.min_by(amount),
    "last(price ORDER BY weight, price) FILTER (price IS NOT NULL AND weight IS NOT NULL)": price.max_by(weight),
}
IN_TIME = {
    "first(note ORDER BY ts, note) FILTER (note IS NOT NULL)": note.first(),
    "last(amount ORDER BY ts, amount) FILTER (amount IS NOT NULL)": amount.last(),
    "list(note ORDER BY ts, note NULLS LAST)": note.implode(),
}
FEW = {"count(*)": sg.count(), "sum(amount)::BIGINT": amount.sum(), "max(amount)": amount.max()}


def named(aggregates):
    return {f"a{place}": each for place, each in enumerate(aggregates.values())}


@pytest.fixture(autouse=True)
def sweeps_small_tables(monkeypatch):
    monkeypatch.setattr(members, "_FEW_RECORDS", 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.not_emulated)])
@pytest.mark.parametrize(
    ("aggregates", "feeds"),
    [(SUMS, FEEDS), (RANKS, FEEDS[:-1]), pytest.param(IN_TIME, TIMED_FEEDS, marks=pytest.mark.not_emulated)],
    ids=["sums", "ranks", "in time"],
)
def test_running_aggregates_equal_the_query(aggregates, feeds, seed, device_name, duck):
    def query(t):
        return t.orders.key_by("customer").aggregate(**named(aggregates))

    sql = f"SELECT customer, {', '.join(aggregates)} FROM orders GROUP BY 1"
    check(
        query,
        sql,
        seed=seed,
        device=device_name,
        duck=duck,
        feeds={"orders": feeds},
        rounds=8 if device_name == "cpu" else 3,
    )


@pytest.mark.not_emulated
@pytest.mark.parametrize(("hops", "seed"), [(False, 0), (True, 1), (False, 2)])
def test_windows_of_a_table_equal_the_query(hops, seed, device_name, duck):
    def query(t):
        window = sg.hopping("25s", every="10s") if hops else sg.tumbling("10s")
        options = {"allowed_lateness": "1s"} if seed == 1 else {"emit": "1s"} if seed == 2 else {}
        return t.orders.key_by("customer").window(window, **options).aggregate(**named(FEW))

    size = 25_000 if hops else 10_000
    sql = f"""SELECT start, start + {size}, customer, {", ".join(FEW)} FROM orders, range(-20000, 60000, 10000) w(start)
        WHERE start <= epoch_ms(ts) AND epoch_ms(ts) < start + {size} GROUP BY ALL"""
    check(query, sql, seed=seed, device=device_name, duck=duck, feeds={"orders": TIMED_FEEDS})


def test_calendar_windows_of_a_table_equal_the_query(duck):
    def query(t):
        months = t.orders.window(sg.tumbling("1mo", offset="30s"))
        return months.aggregate(**named(FEW)).drop("window_end")

    start = "epoch_ms(date_trunc('month', make_timestamp(epoch_us(ts) - 30000000))) + 30000"
    sql = f"SELECT {start}, {', '.join(FEW)} FROM orders GROUP BY 1"
    check(query, sql, seed=4, device="cpu", duck=duck, feeds={"orders": TIMED_FEEDS})


def test_an_aggregate_of_an_aggregate_by_a_decimal_and_a_nested_key(duck):
    def query(t):
        totals = t.orders.key_by("customer").aggregate(total=price.sum(), amounts=amount.filter(amount > 8).implode())
        return totals.key_by("total", "amounts").aggregate(n=sg.count(), last=sg.col("customer").max())

    sql = """SELECT total, amounts, count(*), max(customer) FROM (SELECT customer, sum(price) total,
        coalesce(list(amount ORDER BY amount) FILTER (amount > 8), []) amounts FROM orders GROUP BY 1) GROUP BY ALL"""
    check(query, sql, seed=1, device="cpu", duck=duck, feeds={"orders": ["upserts"]})


class Changes:
    """A job that aggregates one column of changes by key."""

    def __init__(self, type, device="cpu", **aggregates):
        self.topology = sg.Topology("test")
        stream = self.topology.spout("in", Pushed({"k": pa.int64(), "x": type, "_op": pa.string()})).as_changelog()
        collect(stream.key_by("k").aggregate(**aggregates).named("totals"))
        self.harness = Harness(self.topology, device=device)

    def push(self, inserted, retracted):
        changes = [(pair, "insert") for pair in inserted] + [(pair, "retract") for pair in retracted]
        self.harness.push("in", [{"k": k, "x": value, "_op": op} for (k, value), op in changes])

    def apply(self, inserted=(), retracted=()):
        """Take pairs of a key and a value, and return each key's results."""
        self.push(inserted, retracted)
        return {k: tuple(results) for k, *results in suite.settled(self.harness.output("out"))}


def moments():
    return {"sum": x.sum(), "mean": x.mean(), "var": x.var()}


def test_floats_are_taken_back_exactly(device_name):
    job = Changes(pa.float64(), device_name, **moments())
    job.apply([(0, 1e20), (0, 1.0), (1, math.nan), (1, 2.0), (2, math.inf), (2, -math.inf), (2, 0.1), (3, None)])
    found = job.apply([(4, 1.5e308), (4, 1.5e308), (5, 5e-324), (5, 5e-324), (5, -0.0)], [(0, 1e20), (2, math.inf)])
    assert repr(sorted(found.items())) == repr(
        [
            (0, (1.0, 1.0, None)),
            (1, (math.nan, math.nan, math.nan)),
            (2, (-math.inf, -math.inf, math.nan)),
            (3, (None, None, None)),
            (4, (math.inf, 1.5e308, 0.0)),
            (5, (1e-323, 5e-324, 0.0)),
        ]
    )
    found = job.apply([(0, None)], [(0, 1.0), (1, math.nan), (2, -math.inf), (4, 1.5e308)])
    assert [found[k][0] for k in (0, 1, 2, 4)] == [None, 2.0, 0.1, 1.5e308]


def test_float_sums_are_correctly_rounded_and_variances_lose_nothing(device_name):
    rng, job = random.Random(1), Changes(pa.float64(), device_name, **moments())
    draws = [
        lambda: rng.uniform(-1, 1) * 2.0 ** rng.randrange(-1074, 500),
        lambda: rng.uniform(-1, 1) * 10.0 ** rng.randrange(-8, 8),
        lambda: 2.0**40 + rng.uniform(-1, 1) / 1024,
        lambda: rng.choice([2.0**53, 1.0, -1.0, 2.0**-60]),
    ]
    pairs = [(k, draws[k % 4]()) for k in range(40) for _ in range(30)]
    job.apply(pairs)
    rng.shuffle(pairs)
    for k, (total, mean, variance) in job.apply(retracted=pairs[600:]).items():
        left = [value for key, value in pairs[:600] if key == k]
        assert total == math.fsum(left)
        assert mean == pytest.approx(float(sum(map(Fraction, left)) / len(left)), rel=1e-15, abs=0)
        assert variance == pytest.approx(statistics.variance(left), rel=1e-15, abs=0)


@pytest.mark.parametrize(("type", "values"), [(pa.int64(), [-(2**63), 2**63 - 1]), (pa.uint64(), [0, 2**64 - 1])])
def test_integers_at_their_limits_are_taken_back(type, values):
    job = Changes(type, mean=x.mean(), var=x.var(), min=x.min(), max=x.max())
    [(mean, variance, *extremes)] = job.apply([(0, value) for value in [*values, *values, 3, 5]]).values()
    assert [mean, variance] == pytest.approx(
        [each([*values, *values, 3, 5]) for each in (statistics.mean, statistics.variance)]
    )
    assert extremes == values
    assert job.apply(retracted=[(0, value) for value in values * 2]) == {0: (4.0, 2.0, 3, 5)}


def test_a_decimal_sum_is_exact_at_38_digits_and_refuses_more():
    most, job = Decimal(10**38 - 1), Changes(pa.decimal128(38, 0), sum=x.sum(), min=x.min())
    least = most.copy_negate()
    assert job.apply([(0, most), (0, most), (0, least), (1, least)]) == {0: (most, least), 1: (least, least)}
    with pytest.raises(sg.DataError, match='"sum" overflows'):
        job.apply([(1, Decimal(-1))])


INTERPOLATIONS = {
    "nearest": lambda low, high, share: high if share >= 0.5 else low,
    "lower": lambda low, high, share: low,
    "higher": lambda low, high, share: high,
    "midpoint": lambda low, high, share: (low + high) / 2,
    "linear": lambda low, high, share: low + share * (high - low),
}


def test_ranks_follow_large_groups_as_they_grow_and_shrink(device_name):
    def quantile(values, q, interpolation):
        at = q * (len(values) - 1)
        return INTERPOLATIONS[interpolation](values[math.floor(at)], values[math.ceil(at)], at % 1)

    wanted = [(q, interpolation) for q in (0.25, 0.9) for interpolation in INTERPOLATIONS]
    quantiles = {str(each): x.quantile(*each) for each in wanted}
    rng, held = random.Random(2), []
    job = Changes(pa.int64(), device_name, min=x.min(), max=x.max(), distinct=x.n_unique(), **quantiles)
    for step in range(12):
        new = [(rng.randrange(2), rng.randrange(-500, 500)) for _ in range(rng.choice([1, 400]) if step else 1500)]
        held.sort(key=lambda pair: [pair[1], -pair[1], rng.random()][step % 3])
        gone, held = held[: len(held) // 3], held[len(held) // 3 :] + new
        found = job.apply(new, gone)
        for k in 0, 1:
            values = sorted(value for key, value in held if key == k)
            assert found[k] == (values[0], values[-1], len(set(values)), *(quantile(values, *each) for each in wanted))


def test_a_change_to_an_extreme_never_lists_its_group(monkeypatch):
    listed, real = [], members.MemberStore.of

    def counting(store, serials):
        listed.append((found := real(store, serials)).records.count)
        return found

    job = Changes(pa.int64(), min=x.min(), max=x.max(), distinct=x.n_unique(), median=x.median())
    job.apply([(0, value) for value in range(5000)])
    monkeypatch.setattr(members.MemberStore, "of", counting)
    assert job.apply(retracted=[(0, 0), (0, 4999)]) == {0: (1, 4998, 4998, 2499.5)}
    assert max(listed) == 2


def test_changes_that_leave_a_result_as_it_was_are_not_emitted():
    job = Changes(pa.decimal128(9, 2), sum=x.sum(), top=x.filter(x > 5).implode())
    job.apply([(0, Decimal(value)) for value in (1, 3, 9)])
    job.apply([(0, Decimal(2)), (0, Decimal(2))], [(0, Decimal(1)), (0, Decimal(3))])
    assert rows(job.harness.output("out")) == [(0, Decimal(13), [Decimal(9)], "insert")]


def test_retracted_groups_and_values_are_freed(monkeypatch):
    tables, real = set(), members.MemberStore.sweep
    monkeypatch.setattr(members.MemberStore, "sweep", lambda store: (tables.add(store.table), real(store)))
    job, pairs = Changes(pa.int64(), max=x.max()), [(0, 0)]
    job.apply(pairs)
    for step in range(1, 40):
        old, pairs = pairs, [(k * step, 100 * step + value) for k in range(3) for value in range(20)]
        assert len(job.apply(pairs, old)) == 3
    assert [table.count() < 5 * len(pairs) for table in tables] == [True]
    assert job.apply(retracted=pairs) == {}
    assert [table.held_bytes for table in tables] == [0]


def test_a_new_aggregate_is_null_until_its_group_starts_afresh():
    job = Changes(pa.float64(), n=sg.count(), known=x.count())
    job.apply([(0, 1.0), (0, 2.0), *((k, 0.0) for k in range(2, 9))])
    job.harness.restore(Changes(pa.float64(), n=sg.count(), known=x.count(), max=x.max(), sum=x.sum()).topology)

    def latest(inserted=(), retracted=()):
        job.push(inserted, retracted)
        return {k: tuple(results) for k, *results in rows(job.harness.table("totals")) if k < 2}

    assert latest([(0, 5.0), (1, 5.0)], [(0, 2.0)]) == {0: (2, 2, None, None), 1: (1, 1, 5.0, 5.0)}
    assert latest(retracted=[(0, 1.0), (0, 5.0)]) == {1: (1, 1, 5.0, 5.0)}
    assert latest([(0, 2.0)])[0] == (1, 1, 2.0, 2.0)


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_checkpoints_that_hold_sums_of_signs_go_on(tmp_path, folder):
    """The rows before the checkpoint come from a fresh run, and the answer from plain Python."""
    store = shutil.copytree(Path(__file__).with_name("signed-sums") / folder, tmp_path / "copy")
    (first, *before), (resumed, *after) = map(signed_sums.build, (signed_sums.SAVED_ROWS, signed_sums.ROWS))
    first.run(threads=1, device="cpu")
    if folder == "format-2":
        assert sorted(rows(sg.read_state(store, "aggregate-2"))) == sorted(rows(before[0].current()))
    assert resumed.run(threads=2, device="cpu", checkpoint=store).rows_read == signed_sums.ROWS - signed_sums.SAVED_ROWS
    by_key, classes = {}, {}
    for k, value in rows(signed_sums.TABLE):
        by_key.setdefault(k, []).append(value)
    for values in by_key.values():
        known = [value for value in values if value is not None]
        classes.setdefault(len(values) % 3, []).append((len(values), sum(known) if known else None))
    expected = []
    for name, keys in classes.items():
        known, scaled = [t for _, t in keys if t is not None], sum(2 * n for n, t in keys if t and t > 0)
        expected.append((name, len(keys), len(known), sum(known), statistics.fmean(known), scaled - len(keys)))
    found = [suite.settled(pa.concat_tables([a.table(), b.table()])) for a, b in zip(before, after, strict=True)]
    suite.assert_same(found[0], expected)
    assert found[1] == [(sum(row[3] for row in expected), len(by_key))]


def test_state_is_read_from_a_checkpoint(tmp_path):
    columns = {"k": [1, 1, 1, 2, 2], "x": [1e20, 1.0, 1e20, 4.0, 4.0], "ts": [0, 5, 0, 9, 9]}
    ops = ["insert", "insert", "retract", "insert", "retract"]
    topology, stream = source(columns | {"_op": ops}, 1, event_time="ts")
    keyed, results = stream.as_changelog().key_by("k"), {"sum": x.sum(), "max": x.max(), "all": x.implode()}
    collect(keyed.aggregate(**results).named("running"), "a")
    collect(keyed.window(sg.tumbling("1s")).aggregate(**results).named("windows"), "b")
    topology.run(checkpoint=tmp_path, at_end="suspend")
    assert rows(sg.read_state(tmp_path, "running")) == [(1, 1.0, 1.0, [1.0])]
    assert rows(sg.read_state(tmp_path, "windows")) == [(1, 0, 1000, 1.0, 1.0, [1.0])]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s.aggregate(n=x.approx_n_unique()), r"cannot take a row back. n_unique\(\) can"),
        (lambda s: s.aggregate(n=sg.count().filter(sg.col("_op") == "insert")), 'reads "_op"'),
        (lambda s: s.aggregate(n=sg.count()).aggregate(n=sg.col("n").first()), "in no order for"),
        (lambda s: s.window(sg.session("1s")).bolt("whole", Listing()), "could split or shift"),
        (lambda s: s.window(sg.count_window(3)).aggregate(n=sg.count()), "could split or shift"),
        (lambda s: s.window(sg.tumbling("1s"), time="processing").aggregate(n=sg.count()), "another window"),
        (lambda s: s.window(sg.tumbling("1s")).bolt("whole", Listing()), "never close"),
        (lambda s: s.aggregate(n=x.any()), "needs booleans"),
        (lambda s: s.aggregate(n=x.sum().filter(x > 1)), "needs an aggregate straight after it"),
    ],
)
def test_what_cannot_be_exact_is_refused(build, message):
    _, stream = source({"x": [1], "ts": [0], "_op": ["insert"]}, event_time="ts")
    with pytest.raises(sg.TopologyError, match=message):
        build(stream.as_changelog())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.not_emulated) for seed in range(1, 5))])
def test_sessions_of_a_table_split_and_merge(seed, device_name, duck):
    def query(t):
        rows = t.orders.key_by((sg.col("customer") % 2).alias("odd"))
        return rows.window(sg.session("3s")).aggregate(n=sg.count(), total=sg.col("amount").sum())

    sql = """
        WITH rows AS (SELECT customer % 2 odd, amount, epoch_ms(ts) ms FROM orders),
        gaps AS (SELECT *, coalesce(ms - lag(ms) OVER (PARTITION BY odd ORDER BY ms) >= 3000, true) starts FROM rows),
        numbered AS (SELECT *, sum(starts::INT) OVER (PARTITION BY odd ORDER BY ms) n FROM gaps)
        SELECT min(ms), max(ms) + 3000, odd, count(*), sum(amount)::BIGINT FROM numbered GROUP BY odd, n
    """
    check(query, sql, seed=seed, device=device_name, duck=duck, feeds={"orders": TIMED_FEEDS})


class Listing(sg.Bolt):
    schema = pa.schema({"counts": pa.string()})

    def process(self, batch, out):
        out.emit({"counts": [str(batch["n"].to_pylist())]})


@pytest.mark.parametrize("threads", [1, 4])
def test_windows_of_early_results_close(threads):
    rng, topology = random.Random(threads), sg.Topology("test")
    stream = topology.spout("in", Pushed({"k": pa.int64(), "ts": pa.int64()}), event_time="ts", max_delay="0s")
    early = stream.key_by("k").window(sg.tumbling("10ms"), emit="1ms").aggregate(n=sg.count())
    by_count = early.key_by("n").window(sg.hopping("40ms", every="20ms"))
    collect(by_count.aggregate(keys=sg.count(), least=sg.col("k").min()))
    collect(early.select("k", "n").window(sg.tumbling("20ms")).bolt("whole", Listing()), "lists")
    harness, given = Harness(topology, threads=threads), [(rng.randrange(3), ts) for ts in range(0, 120, 2)]
    for first in range(0, len(given), 3):
        harness.push("in", [{"k": k, "ts": ts} for k, ts in given[first : first + 3]])
        harness.advance("1ms")
    counts, expected = Counter((k, ts // 10 * 10) for k, ts in given), {}
    for (k, start), count in sorted(counts.items()):
        for outer in start // 20 * 20 - 20, start // 20 * 20:
            expected.setdefault((outer, outer + 40, count), []).append(k)
    expected = sorted((*group, len(keys), keys[0]) for group, keys in expected.items())
    assert sorted(rows(harness.output("out"))) == [row for row in expected if row[1] <= 100]
    harness.finish()
    assert sorted(rows(harness.output("out"))) == expected
    lists = [[counts[k, at] for at in (t, t + 10) for k in range(3) if counts[k, at]] for t in range(0, 120, 20)]
    assert sorted(rows(harness.output("lists"))) == sorted((str(each),) for each in lists)
