"""Decimals in the kernel, against Python's exact fractions."""

import math
import random
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from streamgpu.expr.api import coalesce, col
from tests.expr.harness import check, fit, or_null, pairs, sees_nulls

pytestmark = pytest.mark.slow

D = pa.decimal128


def column(type, *more):
    most, some = 10**type.precision - 1, random.Random(type.precision)
    numbers = [0, 1, -5, 15, -25, 250, most, -most, *more, *(some.randint(-most, most) // 7**n for n in (0, 4, 9))]
    return pa.array([Decimal(f"{n}e-{type.scale}") for n in numbers], type)


def exact(value, type):
    most = 10**type.precision - 1
    return Decimal(f"{fit(int(value * 10**type.scale), -most, most)}e-{type.scale}")


def away(value, places):
    return Fraction(math.floor(abs(value) * 10**places + Fraction(1, 2)), 10**places) * (-1 if value < 0 else 1)


def test_arithmetic_comparison_rounding_and_casts_are_exact_and_overflow_is_an_error(stream):
    data = pairs(
        p=column(D(10, 2)), w=column(D(38, 4), 2**64, -(2**64), 2**53 + 1, 10**19 * 5), n=pa.array([3, -(2**63)])
    )
    p, w, n, F = col("p"), col("w"), col("n"), Fraction
    cases = [
        (p * n, D(29, 2), lambda p, n: exact(F(p) * n, D(29, 2))),
        (p * w, D(38, 6), lambda p, w: exact(F(p) * F(w), D(38, 6))),
        (w * w, D(38, 8), lambda w: exact(F(w) ** 2, D(38, 8))),
        (w + w, D(38, 4), lambda w: exact(2 * F(w), D(38, 4))),
        (p - w, D(38, 4), lambda p, w: exact(F(p) - F(w), D(38, 4))),
        (-p + Decimal("0.005"), D(12, 3), lambda p: exact(F("0.005") - F(p), D(12, 3))),
        (w < n, pa.bool_(), lambda w, n: w < n),
        (w * 1 >= Decimal("0.00255"), pa.bool_(), lambda w: w >= Decimal("0.00255")),
        (abs(w), D(38, 4), lambda w: w.copy_abs()),
        (w.round(3), D(38, 4), lambda w: exact(round(F(w), 3), D(38, 4))),
        (w.floor(), D(38, 4), lambda w: exact(math.floor(F(w)), D(38, 4))),
        (p.ceil(), D(11, 2), lambda p: exact(math.ceil(F(p)), D(11, 2))),
        (w.cast(D(18, 3)), D(18, 3), lambda w: exact(away(F(w), 3), D(18, 3))),
        (n.cast(D(38, 20), strict=False), D(38, 20), lambda n: or_null(exact, n, D(38, 20))),
        (w.cast(int), pa.int64(), lambda w: fit(int(w))),
        (w.cast(float), pa.float64(), lambda w: float(F(w))),
        (p.cast(float), pa.float64(), lambda p: float(F(p))),
        (coalesce(w, p), D(38, 4), sees_nulls(lambda w, p: p if w is None else w)),
    ]
    assert check(stream, data, cases).on_host == []
