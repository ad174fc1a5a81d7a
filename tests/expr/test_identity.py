"""Checkpoints know an expression by its stable name."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.expr.identity import identity, stable_name

X = sg.col("x")


def name_of(expr):
    return stable_name(expr._node)


@pytest.mark.parametrize(
    ("expr", "pinned"),
    [
        (sg.col("bid.price"), "bid.price"),
        (sg.col("unit price\0"), '"unit price\\u0000"'),
        (X * 2, "#99d2808bcd116610"),
        (X.is_in({"b", "a"}), "#351c829e2bd5b273"),
        (X.cast(pa.timestamp("ms", "UTC"), strict=False), "#b9dfda35eb8c96d7"),
        (X.str.contains("a"), "#4a11fdaa678173a0"),
        (sg.when(X > 1.5).then("y").otherwise(None), "#cd31afe8233a552a"),
        (X.dt.truncate("1h"), "#29aab77d4afc29e9"),
        (dt.datetime(2024, 1, 1) < X, "#b0b65e4e685bb255"),
        (X + Decimal("1.5"), "#2b5c4a6a025e8879"),
        (X.round(2), "#e3cbfceabf9ecac8"),
        (dt.timedelta(1) < X, "#55a5a067e13db543"),
        (X.str.to_datetime(), "#35d74474805d6a8d"),
    ],
)
def test_an_identity_never_changes(expr, pinned):
    """If one did, users' checkpoints would be refused after an upgrade."""
    assert identity(name_of(expr)) == pinned


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (X, X.alias("y")),
        (X + 1, (X.alias("y") + 1).alias("z")),
        (X.is_in(["a", "b", None]), X.is_in([None, "b", "a"])),
        (sg.when(X > 0).then("y"), sg.when(X > 0).then(sg.col("y"))),
    ],
)
def test_spellings_of_the_same_values_share_a_name(one, other):
    assert name_of(one) == name_of(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (X.is_in(range(7)), X.is_in([*range(6), 7])),
        (X == "a" * 500 + "b" + "a" * 500, X == "a" * 1001),
        (X + float("inf"), X + sg.col("inf")),
        (sg.lit(True), sg.col("True")),
        (X * 2, sg.col(name_of(X * 2))),
        (X * 2, X * 2.0),
        (X - sg.col("y"), sg.col("y") - X),
    ],
)
def test_expressions_that_differ_do_not_even_if_they_read_alike(one, other):
    assert identity(name_of(one)) != identity(name_of(other))
