import math

import pyarrow as pa
import pytest

import streamgpu as sg
from tests import cpu_oracle
from tests.harness import collect, rows, source
from tests.operators import suite
from tests.operators.buffering.support import answer, check, check_row_by_row, events, variants

EVENTS = events(150)
X = sg.col("x")


@pytest.mark.parametrize(("size", "every", "ties"), [(500, 500, False), (500, 200, True)])
@variants
def test_the_top_rows_of_each_window_equal_duckdbs(variant, device_name, duck, size, every, ties):
    def build(stream, tasks):
        windowed = stream.key_by("key").window(sg.hopping(f"{size}ms", every=f"{every}ms"), parallelism=tasks)
        return windowed.top_k(2, by="x", ties=ties, rank="place")

    query = f"""
        SELECT w AS window_start, w + {size} AS window_end, e.*,
               rank() OVER (PARTITION BY w, key ORDER BY x DESC NULLS LAST {"" if ties else ", ts, id"}) AS place
        FROM e, range(-3000, 9000, {every}) starts(w) WHERE ts >= w AND ts < w + {size} QUALIFY place <= 2"""
    check(build, answer(duck, query, e=EVENTS), variant, device_name, events=EVENTS)


@pytest.mark.parametrize("rank", [None, "place"])
@variants
def test_the_running_top_rows_come_to_duckdbs(variant, device_name, duck, rank):
    def build(stream, tasks):
        return stream.key_by("x", parallelism=tasks).top_k(3, by="key", reverse=True, rank=rank)

    place = "row_number() OVER (PARTITION BY x ORDER BY key NULLS LAST, ts, id)"
    expected = answer(duck, f"SELECT *{f', {place} AS place' if rank else ''} FROM e QUALIFY {place} <= 3", e=EVENTS)
    check(build, expected, variant, device_name, forgets=False, events=EVENTS)


@variants
def test_the_last_row_of_each_key_comes_to_duckdbs(variant, device_name, duck):
    def build(stream, tasks):
        return stream.unique(["key", "x"], keep="last", unbounded=True, parallelism=tasks)

    query = "SELECT * FROM e QUALIFY row_number() OVER (PARTITION BY key, x ORDER BY ts DESC, id DESC) = 1"
    check(build, answer(duck, query, e=EVENTS), variant, device_name, forgets=False, events=EVENTS)


@pytest.mark.parametrize("within", [100, None])
@variants
def test_deduplication_equals_duckdbs(variant, device_name, duck, within):
    def build(stream, tasks):
        return stream.unique("key", parallelism=tasks, **({"within": f"{within}ms"} if within else {"unbounded": True}))

    query = f"""
        WITH RECURSIVE kept(id, key, ts) AS (
            SELECT first(id ORDER BY ts, id), key, min(ts) FROM e GROUP BY key
            UNION ALL
            SELECT first(e.id ORDER BY e.ts, e.id), e.key, min(e.ts)
            FROM kept JOIN e ON e.key IS NOT DISTINCT FROM kept.key AND e.ts >= kept.ts + {within or 10**9}
            GROUP BY e.key
        ) SELECT * FROM e WHERE id IN (SELECT id FROM kept)"""
    check(build, answer(duck, query, e=EVENTS), variant, device_name, forgets=bool(within), events=EVENTS)


@variants
def test_rolling_features_equal_duckdbs(variant, device_name, duck):
    def build(stream, tasks):
        return (
            stream.key_by("key", parallelism=tasks)
            .in_order(forget_after="400ms")
            .with_columns(
                before=sg.col("key").shift(2),
                total=X.rolling_sum(3),
                mean=X.rolling_mean(5, min_samples=2),
                deviation=X.rolling_std(4, min_samples=1),
                least=X.rolling_min(4, min_samples=1),
                most=X.rolling_max("150ms"),
                last_most=X.rolling_max("150ms").shift(),
                seen=X.rolling_count(4),
                kinds=(X // 10).rolling_n_unique(5),
                money=(X.cast(pa.decimal128(38, 18)) * 1000).rolling_sum(3, min_samples=1),
                least_money=X.cast(pa.decimal128(30, 2)).rolling_min(3, min_samples=1),
            )
        )

    query = """
        WITH gaps AS (SELECT *, ts - lag(ts) OVER (PARTITION BY key ORDER BY ts, id) >= 400 AS fresh FROM e),
        spells AS (SELECT *, count(*) FILTER (fresh) OVER (PARTITION BY key ORDER BY ts, id) AS spell FROM gaps),
        mosts AS (SELECT *, (SELECT max(o.x) FROM e o WHERE o.key IS NOT DISTINCT FROM s.key AND o.ts > s.ts - 150
                                                        AND (o.ts, o.id) <= (s.ts, s.id)) AS most FROM spells s)
        SELECT id, key, x, ts, lag(key, 2) OVER w AS before,
               CASE WHEN count(x) OVER (w ROWS 2 PRECEDING) = 3 THEN sum(x) OVER (w ROWS 2 PRECEDING) END AS total,
               CASE WHEN count(x) OVER (w ROWS 4 PRECEDING) > 1 THEN avg(x) OVER (w ROWS 4 PRECEDING) END AS mean,
               stddev(x) OVER (w ROWS 3 PRECEDING) AS deviation, min(x) OVER (w ROWS 3 PRECEDING) AS least,
               most, lag(most) OVER w AS last_most, count(x) OVER (w ROWS 3 PRECEDING) AS seen,
               count(DISTINCT floor(x / 10)) OVER (w ROWS 4 PRECEDING) AS kinds,
               sum(x::DECIMAL(38, 18) * 1000) OVER (w ROWS 2 PRECEDING) AS money,
               min(x::DECIMAL(30, 2)) OVER (w ROWS 2 PRECEDING) AS least_money
        FROM mosts WINDOW w AS (PARTITION BY key, spell ORDER BY ts, id)"""
    check(build, answer(duck, query, e=EVENTS), variant, device_name, events=EVENTS)


@variants
def test_exponential_means_equal_polars(variant, device_name, request):
    pl, expected = cpu_oracle.library("polars", request), cpu_oracle.NO_ANSWER

    def means(x):
        return {"a": x.ewm_mean(span=4), "b": x.ewm_mean(half_life=2, adjust=False), "c": x.ewm_mean(com=0.5)}

    def build(stream, tasks):
        return stream.key_by("key", parallelism=tasks).in_order(unbounded=True).with_columns(**means(X))

    if pl:
        by_key = {name: each.over("key") for name, each in means(pl.col("x")).items()}
        expected = pl.from_arrow(EVENTS).sort("ts", "id").with_columns(**by_key).to_arrow()
    check(build, expected, variant, device_name, forgets=False, events=EVENTS)


def features(values, device, **exprs):
    topology, stream = source({"x": values})
    sink = collect(stream.key_by().in_order().with_columns(**exprs).select(*exprs))
    topology.run(device=device, threads=1)
    return rows(sink)


def test_a_huge_value_or_a_nan_leaves_no_trace_once_it_has_left_the_window(device_name):
    values = [1e300, math.nan, math.inf, 1e9 + 1, 1e9 + 2, 1e9 + 4]
    found = features(values, device_name, mean=X.rolling_mean(2), var=X.rolling_var(2), most=X.rolling_max(2))
    assert repr(found[1:4]) == "[(nan, nan, nan), (nan, nan, nan), (inf, nan, inf)]"
    assert found[4:] == [(1e9 + 1.5, 0.5, 1e9 + 2), (1e9 + 3, 2.0, 1e9 + 4)]


def test_a_rolling_sum_of_integers_is_exact_or_an_error(device_name):
    most = 2**63 - 1
    assert features([most, 1, -1, -most], device_name, sum=X.rolling_sum(3))[2:] == [(most,), (-most,)]
    with pytest.raises(sg.DataError, match=r"`x\.rolling_sum\(2.*overflows int64"):
        features([most, 1], device_name, sum=X.rolling_sum(2))


def test_rows_with_no_time_are_taken_in_the_order_of_their_input():
    topology, stream = source({"key": [1, 2, 1, 2, 1], "n": [5, 4, 3, 2, 1]}, batch_rows=2)
    first, last = collect(stream.unique("key"), "first"), collect(stream.unique("key", keep="last"), "last")
    topology.run(threads=3)
    assert sorted(rows(first)) == [(1, 5), (2, 4)]
    assert sorted(suite.settled(last.table())) == [(1, 1), (2, 2)]


def test_the_top_of_a_windows_results_keeps_their_bounds(duck):
    def build(stream, tasks):
        counts = (
            stream.key_by("key").window(sg.hopping("600ms", every="200ms"), parallelism=tasks).aggregate(n=sg.count())
        )
        return counts.window(sg.tumbling("200ms")).top_k(1, by="n", ties=True)

    query = """SELECT w AS window_start, w + 600 AS window_end, key, count(*) AS n FROM e, range(-3000, 9000, 200) s(w)
               WHERE ts >= w AND ts < w + 600 GROUP BY ALL QUALIFY n = max(n) OVER (PARTITION BY w)"""
    check_row_by_row(build, answer(duck, query.replace("ALL", "w, key"), e=EVENTS), events=EVENTS)
