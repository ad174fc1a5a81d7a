"""Types, names and mistakes, all found with no data."""

import pickle
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.core.errors import TopologyError
from streamgpu.expr.api import as_expr, coalesce, col, count, lit, when
from streamgpu.expr.errors import ExpressionError, UnknownColumnError
from streamgpu.expr.resolve import resolve

SCHEMA = pa.schema(
    {
        "n": pa.int32(),
        "x": pa.float32(),
        "s": pa.string(),
        "kind": pa.dictionary(pa.int32(), pa.string()),
        "t": pa.timestamp("s"),
        "tags": pa.list_(pa.int64()),
        "p": pa.struct({"a": pa.int8(), "b": pa.bool_(), "c.d": pa.struct({"e": pa.binary()})}),
        "p.a": pa.float64(),
    }
)
n, s, t = col("n"), col("s"), col("t")


@pytest.mark.parametrize(
    ("expr", "name", "type", "text"),
    [
        (col("kind"), "kind", SCHEMA.field("kind").type, "kind"),
        ((n + 1).alias("m"), "m", pa.int64(), "n + 1"),
        (np.float64(2) * (n - 1), "literal", pa.float64(), "2.0 * (n - 1)"),
        (n.fill_null(0), "n", pa.int32(), "n.fill_null(0)"),
        (n.fill_null(2**40), "n", pa.int64(), f"n.fill_null({2**40})"),
        (n.fill_null(0.0), "n", pa.float64(), "n.fill_null(0.0)"),
        (coalesce("x", 1), "x", pa.float32(), "coalesce(x, 1)"),
        (when("p.b").then("s"), "s", pa.string(), "when(p.b).then(s).otherwise(None)"),
        (~col("p.b") & (s == "a"), "b", pa.bool_(), '(~p.b) & (s == "a")'),
        (n.is_in(range(9)), "n", pa.bool_(), "n.is_in([0, 1, 2, 3, 4, 5, ... 9 in all])"),
        (lit(1, pa.int8()), "literal", pa.int8(), "lit(1).cast(int8)"),
        (as_expr(datetime(2024, 1, 2)), "literal", pa.timestamp("us"), "2024-01-02T00:00:00"),
    ],
    ids=str,
)
def test_names_types_and_text(expr, name, type, text):
    typed = resolve(pickle.loads(pickle.dumps(expr)), SCHEMA)
    assert (typed.name, typed.type, str(typed)) == (name, type, text)


def test_paths_prefer_a_column_that_has_the_dotted_name():
    assert resolve(as_expr("p.a").alias("z"), SCHEMA).path == ("p.a",)
    assert resolve(col("p.c.d.e"), SCHEMA).path == ("p", "c.d", "e")
    typed = resolve(col("p.b") & (n.floor() > 1), SCHEMA)
    assert (typed.path, typed.paths) == (None, {("p", "b"), ("n",)})


@pytest.mark.parametrize(("name", "known"), [("kinds", SCHEMA.names), ("p.bb", ["p.a", "p.b", "p.c.d"])])
def test_an_unknown_column_lists_the_names_at_its_level(name, known):
    with pytest.raises(UnknownColumnError, match=f'Did you mean "{name[:-1]}"') as caught:
        resolve(col(name) + 1, SCHEMA)
    assert (caught.value.column, caught.value.known) == (name, known)


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (s + 1, "In `s + 1`: + is not defined for string and int64."),
        (t + 1, "A time is moved by a timedelta"),
        (s > 1, "string cannot be compared with int64"),
        (t > "2024-01-01", "Give a datetime"),
        (col("tags") < col("tags"), "cannot be compared"),
        (n.is_in(["a"]), "int32 cannot be compared with string"),
        (n & col("p.b"), "(a > 1) & (b < 2)"),
        (when(n).then(1), "A condition must be a boolean, but `n` is int32."),
        (when(n > 1).then("high"), 'for text, use sg.lit("high")'),
        (n.fill_null("a"), "int32 and string have no type in common"),
        (n.str.len_chars(), "expected string, but found int32"),
        (n.dt.year(), "For epoch milliseconds"),
        (col("tags").cast(int), "Unsupported cast"),
        (s.str.contains("("), "literal=True"),
        (s.str.extract("a"), "no group 1"),
        (s.str.replace("(a)", "$2"), "no group $2"),
        (s.str.to_datetime("%Y %Q"), "%Q cannot be read"),
        (t.dt.strftime("100%"), "use %%"),
        (t.dt.convert_time_zone("Mars/Olympus"), "is not a time zone"),
        (t.dt.truncate("1500ms"), "cannot hold the multiples"),
        (n.sum() + 1, "`n.sum()` is an aggregate"),
        (count(), "`count()` is an aggregate"),
    ],
    ids=str,
)
def test_a_type_mistake_is_explained(expr, message):
    with pytest.raises(ExpressionError) as caught:
        resolve(expr, SCHEMA)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: (n > 1) and (n < 5), "use &, | and ~"),
        (lambda: 1 < n < 5, "is_between"),
        (lambda: n == None, "is_null"),  # noqa: E711
        (lambda: n + [1], "A list cannot be used"),  # noqa: RUF005
        (lambda: n + 2**64, "does not fit in 64 bits"),
        (lambda: lit("\ud800"), "cannot be a literal"),
        (lambda: s.is_in("abc"), "a collection"),
        (lambda: n.cast("int"), "is not a type"),
        (lambda: n.round(1.5), "decimals must be a plain int"),
        (lambda: n.is_between(1, 2, closed="all"), "must be one of"),
        (lambda: t.dt.truncate("soon"), "is not a duration"),
        (lambda: as_expr(when(n > 1)), "needs a .then"),
        (lambda: col(0), "name must be a plain str"),
    ],
)
def test_a_bad_call_points_at_the_users_line(mistake, message):
    with pytest.raises(TopologyError) as caught:
        mistake()
    assert message in str(caught.value)
    assert f"test_resolve.py:{mistake.__code__.co_firstlineno} " in str(caught.value)
