"""The aggregates that are composed from others, at the edges of their types."""

import math
from decimal import Context, Decimal

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from tests.harness import collect, rows, source
from tests.operators import suite

x, by = sg.col("x"), sg.col("by")


def totals(columns, device="cpu", batch_rows=None, threads=1, **aggregates):
    """Return the aggregates of one window for each key."""
    table = pa.table(columns)
    for name in {"k", "ts"} - set(table.schema.names):
        table = table.append_column(name, pa.repeat(0, len(table)))
    topology, stream = source(table, batch_rows, event_time="ts")
    out = collect(stream.key_by("k").window(sg.tumbling("1d")).aggregate(**aggregates).select("k", *aggregates))
    topology.run(threads=threads, device=device)
    return {key: values for key, *values in rows(out)}


@pytest.mark.parametrize(
    "values",
    [
        pa.array([None, -128, 127, None], pa.int8()),
        pa.array([None, 2**64 - 1, 1, None], pa.uint64()),
        pa.array([None, 1.5, -math.inf, None], pa.float32()),
        pa.array([None, True, False, None]),
        pa.array([None, "", "longer than a word", None]).dictionary_encode(),
        pa.array([None, b"\0", b"\xff\0", None]),
        pa.array([None, Decimal("-1e35"), Decimal("0.01"), None], pa.decimal128(38, 2)),
    ],
    ids=lambda values: str(values.type),
)
def test_first_and_last_skip_nulls_and_keep_the_type(values):
    columns = {"x": pa.concat_arrays([values, values[:1]]), "k": [0, 0, 0, 0, 1]}
    found = totals(columns, batch_rows=1, first=x.first(), last=x.last())
    assert found == {0: values[1:3].to_pylist(), 1: [None, None]}


@pytest.mark.parametrize(
    "ascending",
    [
        pa.array([-(2**63), -1, 2**63 - 1]),
        pa.array([0, 2**63, 2**64 - 1], pa.uint64()),
        pa.array([-math.inf, math.inf, math.nan]),
        pa.array([Decimal(-(2**70)), Decimal(2**63), Decimal(2**64)], pa.decimal128(30, 0)),
    ],
    ids=lambda values: str(values.type),
)
def test_min_by_and_max_by_take_the_earliest_of_equals(ascending, device_name):
    columns = {"by": ascending.take([1, 2, 0, None, 2, 0, 2, 0]), "x": list("abcdefgh"), "ts": [0, 5, 5, 0, 1, 1, 1, 1]}
    assert totals(columns, device_name, least=x.min_by(by), most=x.max_by("by")) == {0: ["f", "e"]}


def test_decimal_sums_are_exact_whatever_they_pass_through(device_name):
    huge = Decimal("9" * 36 + ".99")
    minus = huge.copy_negate()
    values = [huge] * 5 + [Decimal("0.01"), None] + [minus] * 5 + [Decimal("-0.10")] * 3 + [None]
    columns = {"x": pa.array(values, pa.decimal128(38, 2)), "k": [0] * 12 + [1] * 3 + [2]}
    found = totals(columns, device_name, 4, total=x.sum(), mean=x.mean())
    assert found == {
        0: [Decimal("0.01"), pytest.approx(0.01 / 11)],
        1: [Decimal("-0.3"), pytest.approx(-0.1)],
        2: [None] * 2,
    }
    assert totals(columns, least=x.min(), most=x.max(), kinds=x.n_unique())[0] == [minus, huge, 3]
    with pytest.raises(sg.DataError, match=r'"aggregate-1": the sum for "total" overflows decimal128\(38, 2\)'):
        totals({"x": columns["x"][:2]}, total=x.sum(), mean=x.mean())


def test_decimal_sums_agree_with_pythons():
    rng, exact = np.random.default_rng(1), Context(prec=60)
    values = [Decimal(int(a) * int(b)).scaleb(-4, exact) for a, b in rng.integers(-(2**55), 2**55, (300, 2))]
    expected = Decimal(0)
    for value in values:
        expected = exact.add(expected, value)
    assert totals({"x": pa.array(values, pa.decimal128(35, 4))}, total=x.sum(), mean=x.mean())[0][0] == expected


def test_distinct_floats_are_as_keys_are():
    assert totals({"x": [0.0, -0.0, math.nan, -math.nan, None, 1.0]}, n=x.n_unique()) == {0: [3]}


def test_filters_stack_and_use_the_ordinary_aggregate():
    table = pa.table({"x": [1, 5, None, 9, 7], "by": [1, None, 1, 1, 0], "ts": [0] * 5})
    both = x.filter(x > 2).filter(by == 1)
    assert totals(table, total=both.sum(), n=both.count(), none=x.filter(x < 0).max()) == {0: [9, 1, None]}
    topology, stream = source(table, event_time="ts")
    collect(stream.window(sg.tumbling("1s")).aggregate(total=both.sum(), spread=x.std()))
    assert "partial aggregate" in topology.explain(threads=2, device="cpu")


def test_distinct_estimates_are_close_and_the_same_in_any_order(device_name):
    sizes = [1, 10, 1000, 40_000] + [400_000] * (device_name == "cpu")
    table = pa.table({"k": np.repeat(sizes, sizes), "x": np.concatenate([np.arange(size) * 7919 for size in sizes])})
    table = pa.concat_tables([table, table.slice(0, 2000), pa.table({"k": [0], "x": pa.nulls(1, pa.int64())})])
    found = totals(table, device_name, n=x.approx_n_unique())
    assert found == {size: [pytest.approx(size, rel=0.025)] for size in [0, *sizes]}  # Three standard errors.
    shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
    assert totals(shuffled, "cpu", 9000, 3, n=x.approx_n_unique()) == found


@pytest.mark.parametrize("variant", ["crash", "rebalance"])
def test_sketches_merge_across_panes_and_restores_as_if_they_had_not(variant):
    table = pa.table(
        {"k": np.arange(9000) % 3, "x": np.random.default_rng(2).integers(0, 5000, 9000), "ts": range(9000)}
    )
    whole = totals(table, n=x.approx_n_unique())

    def build(stream, parallelism):
        return stream.key_by("k").window(sg.session("50ms"), parallelism=parallelism).aggregate(n=x.approx_n_unique())

    suite.check(suite.Case({"in": table}, build, lambda: [(k, 9047 + k, k, *whole[k]) for k in whole]), variant, "cpu")


def test_quantiles_are_within_their_bound(device_name):
    rng, shares = np.random.default_rng(3), [0, 0.01, 0.1, 0.5, 0.99, 1]
    groups = [rng.lognormal(0, 30, 3000), rng.normal(0, 1, 3000), np.arange(30.0), np.array([-math.inf, 0, math.inf])]
    columns = {"k": np.repeat(range(4), list(map(len, groups))), "x": np.concatenate(groups)}
    found = totals(columns, device_name, 1000, **{f"q{q}": x.approx_quantile(q) for q in shares})
    for key, values in enumerate(groups[:2]):
        assert found[key] == pytest.approx(np.quantile(values, shares, method="inverted_cdf"), rel=1 / 128, abs=0)
    assert found[2] == [0, 0, 2, 14, 29, 29]
    assert found[3] == [-math.inf] * 3 + [0, math.inf, math.inf]


@pytest.mark.parametrize(
    "values",
    [pa.array([7, 0, -1]), pa.array(["longer than a word", "", "é"]), pa.array(map(Decimal, ["1e20", "0", "-0.5"]))],
    ids=lambda values: str(values.type),
)
def test_distinct_counts_of_one_column_each_keep_to_their_own_filter(values, device_name):
    columns = {"x": values.take([0, 0, 1, 2, None, 1, 2]), "by": [1, 2, 1, 3, 2, None, 3], "k": [0] * 6 + [1]}
    filtered = {"ones": x.filter(by == 1).n_unique(), "twos": x.filter(by == 2).n_unique()}
    assert totals(columns, device_name, 3, **filtered) == {0: [2, 1], 1: [0, 0]}
    assert totals(columns, "cpu", 3, **filtered, every=x.n_unique()) == {0: [2, 1, 3], 1: [0, 0, 1]}


def test_a_row_that_every_distinct_count_filters_out_never_raises():
    square = x * x
    filtered = {"few": square.filter(x < 3).n_unique(), "more": square.filter(x < 9).n_unique()}
    assert totals({"x": [2, -2, 5, 2**62]}, **filtered) == {0: [1, 2]}
