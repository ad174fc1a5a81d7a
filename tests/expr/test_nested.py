"""The functions of lists, maps and structs, against Polars."""

import random
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.batch import Batch
from streamgpu.core.errors import DataError
from streamgpu.devices.cpu import HOST
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.resolve import resolve
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import numbered
from tests import cpu_oracle
from tests.expr.harness import program_of, run


def rows():
    some = random.Random(2)

    def lists(values, type):
        made = [some.choices([*values, None], k=some.randint(0, 5)) for _ in range(40)]
        return pa.array([None, [], *made], pa.list_(type))

    maps = [{key: some.choice([1, 2, None]) for key in some.sample("abc", some.randint(0, 3))} for _ in range(41)]
    return pa.record_batch(
        {
            "ints": lists([1, -2, 3], pa.int64()),
            "texts": lists(["", "a", "é", "ab"], pa.string()),
            "floats": lists([0.5, -1.25], pa.float64()),
            "flags": lists([True, False], pa.bool_()),
            "money": lists([Decimal("1.05"), Decimal(-(10**20))], pa.decimal128(38, 2)),
            "items": lists([{"n": 1, "s": "x"}, {"n": None, "s": "y"}], pa.struct({"n": pa.int64(), "s": pa.string()})),
            "tags": pa.array([*maps, None], pa.map_(pa.string(), pa.int64())),
            "n": [some.randint(-3, 3) for _ in range(42)],
            "key": some.choices(["a", "b", "z"], k=42),
        }
    )


def expressions(m):
    ints, texts, money, items, tags, n = map(m.col, ["ints", "texts", "money", "items", "tags", "n"])
    each = [ints.list.len(), ints.list.get(n, null_on_oob=True), texts.list.first(), items.list.last()]
    each += [items.list.get(1, null_on_oob=True).struct.field("s"), ints.list.slice(-3, 2), items.list.slice(n)]
    each += [texts.list.head(2), texts.list.tail(2), ints.list.contains(n), ints.list.contains(None)]
    each += [texts.list.contains("é"), ints.list.sum(), money.list.sum(), m.col("floats").list.mean(), ints.list.mean()]
    each += [texts.list.min(), money.list.max(), m.col("floats").list.min(), ints.list.n_unique()]
    each += [m.col("flags").list.any(), m.col("flags").list.all(), texts.list.sort(), texts.list.reverse()]
    each += [money.list.sort(descending=True, nulls_last=True), items.list.unique(maintain_order=True)]
    each += [ints.list.drop_nulls(), texts.list.join("-"), texts.list.join("", ignore_nulls=False)]
    each += [tags.map.get("a"), tags.map.get(m.col("key")), tags.map.keys(), tags.map.values(), tags.map.len()]
    each += [tags.map.contains_key("b"), m.struct("n", "ints", one=1), items.is_null(), ints == ints.list.reverse()]
    return {f"out{at}": expr for at, expr in enumerate(each)}


def expected_values(request):
    if pl := cpu_oracle.library("polars", request):
        return pl.from_arrow(rows()).select(**expressions(pl)).to_dict(as_series=False)
    return run(HOST, rows(), expressions(sg)).to_pydict()


@pytest.mark.slow
@pytest.mark.parametrize("on_device", [False, True])
def test_functions_agree_with_polars(stream, on_device, request):
    data = rows()
    batch, ours = Batch.from_arrow(data), expressions(sg)
    if on_device:
        store = RowStore(data.schema, stream)
        store.append(batch)
        batch = store.take(numbered(0, batch.rows, stream))
    result = program_of(data.schema, sg.col("n") != 2, ours).run(batch, stream).to_arrow(stream)
    result.validate(full=True)
    for name, expected in expected_values(request).items():
        assert result[name].type == resolve(ours[name], data.schema).type, ours[name]
        kept = [value for value, n in zip(expected, data["n"].to_pylist(), strict=True) if n != 2]
        assert result[name].to_pylist() == kept, ours[name]


def test_a_sum_may_pass_its_limit_on_the_way_but_not_end_there(stream):
    most = Decimal(10**38 - 1)
    data = pa.record_batch(
        {"x": pa.array([[most] * 4 + [most.copy_negate()] * 3, [most] * 4], pa.list_(pa.decimal128(38)))}
    )
    assert run(stream, data.slice(0, 1), {"sum": sg.col("x").list.sum()})["sum"].to_pylist() == [most]
    with pytest.raises(DataError, match="does not fit decimal128"):
        run(stream, data, {"sum": sg.col("x").list.sum()})


def test_a_field_is_all_that_is_read_of_its_struct():
    schema = pa.schema({"a": pa.struct({"b": pa.struct({"c": pa.int8(), "d": pa.int8()}), "e": pa.int8()})})
    typed = resolve(sg.col("a").struct.field("b").struct["c"] + sg.col("a.e"), schema)
    assert (typed.name, typed.paths) == ("c", {("a", "b", "c"), ("a", "e")})


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (sg.col("tags").struct.field("a"), r"use \.map\.get"),
        (sg.col("items").list.first().struct.field("m"), "Its fields are n, s"),
        (sg.col("items").list.max(), "have no order"),
        (sg.col("texts").list.sum(), "expected a list of"),
        (sg.col("ints").list.contains("a"), "cannot be compared"),
        (sg.struct("n", "n"), 'two fields are named "n"'),
        (sg.col("key").str.extract_groups("a"), "has no group"),
        (sg.col("n").cast(pa.timestamp("ms")).str.to_datetime("%Y-%d-%m"), "month before the day"),
    ],
)
def test_mistakes_are_found_before_any_row(expr, message):
    with pytest.raises(ExpressionError, match=message):
        resolve(expr, rows().schema)


def test_json_in_a_column_is_decoded_and_bad_text_is_an_error_or_null(stream):
    type = pa.struct({"price": pa.decimal128(38, 2), "tags": pa.list_(pa.string())})
    texts = {"t": ['{"price": 19.99, "tags": ["a"], "more": 1}', None, " null", "{}", '{"price": "x"}', "{"]}
    good = [{"price": Decimal("19.99"), "tags": ["a"]}, None, None, {"price": None, "tags": None}]
    strict, lenient = sg.col("t").str.json_decode(type), sg.col("t").str.json_decode(pa.schema(type), strict=False)
    assert run(stream, texts, {"x": lenient})["x"].to_pylist() == [*good, None, None]
    assert run(stream, {"t": texts["t"][:4]}, {"x": strict})["x"].to_pylist() == good
    with pytest.raises(DataError, match=r"is not JSON of .*price"):
        run(stream, texts, {"x": strict.struct.field("tags").list.len()})
