"""Numbers and times are read exactly, or not at all."""

import math
import random
import struct
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from tests.formats.json.support import BAD, EPOCH, column


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integers_are_checked_against_their_type(stream, name):
    low, high = np.iinfo(name).min, np.iinfo(name).max
    numbers = [high, high + 1, low, low - 1, 0, 2**64, 2**64 + 5, -(2**64), 10**400]
    numbers += [sign * (10**digits - less) for digits in range(22) for less in (0, 1) for sign in (1, -1)]
    wanted = [number if low <= number <= high else BAD for number in numbers]
    assert column([*numbers, *(f"{n}.0" for n in numbers)], pa.type_for_alias(name), stream) == wanted * 2


def test_an_integer_column_takes_any_spelling_of_a_whole_number_and_never_rounds(stream):
    cases = {
        "1.0": 1, "1e3": 1000, "-1.25E+2": -125, "1200e-2": 12, "-0": 0, "-0.0": 0, "0e999999999999999999999": 0,
        "9007199254740993.0": 9007199254740993, "0." + "0" * 500 + "7e501": 7, "1.5": BAD, "1e-1": BAD,
        "1." + "0" * 500 + "1": BAD, "1e19": BAD, "1e999999999999999999999": BAD, "1e-999999999999999999999": BAD,
        '"1"': BAD, "true": BAD,
    }  # fmt: skip
    assert dict(zip(cases, column(cases, pa.int64(), stream), strict=True)) == cases


def nearest(text, dtype):
    """Round once, from the exact value. NumPy would go through float64, and so round twice."""
    info, exact = np.finfo(dtype), abs(Fraction(text))
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= exact < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(exact / step) * step
    return BAD if rounded >= 2**info.maxexp else math.copysign(rounded, -text.startswith("-") or 1)


def around_halfway(dtype, count, rng):
    """Numbers at, just above and just below the midpoint of two floats, in full and cut short."""
    info, unsigned = np.finfo(dtype), f"uint{np.finfo(dtype).bits}"
    largest = int(np.array(info.max, dtype).view(unsigned))
    edges = [0, 1, 2**info.nmant - 1, 2**info.nmant, largest - 1, largest]
    with localcontext(prec=2000):
        for bits in edges + [rng.randrange(largest) for _ in range(count)]:
            low, high = np.array([bits, bits + 1], unsigned).view(dtype).tolist()
            middle = (Decimal(low) + (Decimal(high) if bits < largest else Decimal(2) ** info.maxexp)) / 2
            nudge = middle.scaleb(-rng.choice([17, 19, 25, 900]))
            yield from (f"{middle:e}", f"{middle:f}", f"-{middle + nudge:E}", f"{middle - nudge:f}", repr(low))
            yield from (f"{middle:.{digits}e}" for digits in (8, 16, 18, 19))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_floats_are_correctly_rounded(stream, dtype):
    rng = random.Random(1)
    count = 15 if stream.device.is_gpu else 150
    texts = list(around_halfway(dtype, count, rng))
    texts += [f"{rng.getrandbits(rng.randint(1, 70))}e{power}" for power in range(-365, 312)]
    texts += [f"{rng.uniform(-1, 1) * 10 ** rng.randint(-5, 9):.{rng.randint(0, 22)}f}" for _ in range(10 * count)]
    texts += ["1e23", "9." + "9" * 30 + "e22", "9007199254740993", "16777217", "2.2250738585072011e-308", "-0.0", "0"]
    wanted = [nearest(text, dtype) for text in texts]
    if dtype is np.float64:
        assert wanted == [float(text) if math.isfinite(float(text)) else BAD for text in texts]
    found = column(texts, pa.from_numpy_dtype(dtype), stream)
    for text, value, right in zip(texts, found, wanted, strict=True):
        assert value == right and (right == BAD or struct.pack("d", value) == struct.pack("d", right)), text


def test_floats_with_extreme_spellings(stream):
    cases = {
        "1e-99999999999999999999": 0.0, "0e99999999999999999999": 0.0, "1e99999999999999999999": BAD,
        "1" + "0" * 5000 + "e-5000": 1.0, "0." + "0" * 5000 + "25e5001": 2.5, "1e+" + "0" * 50 + "2": 100.0,
        "NaN": BAD, "Infinity": BAD, "-Infinity": BAD, '"1.5"': BAD,
    }  # fmt: skip
    assert dict(zip(cases, column(cases, pa.float64(), stream), strict=True)) == cases


def quoted(texts):
    return [f'"{text}"' for text in texts]


def test_timestamps_agree_with_datetime(stream):
    rng = random.Random(2)
    texts = ["2024-01-01T12:34:00+05:00", "2024-01-01T07:34:00Z", "2000-02-29", "2024-01-01T00:00:00,5+0130"]
    texts += ["2024-01-01T00:00-08", "1969-12-31 23:59:59.999999000000"]
    for _ in range(500):
        zone = rng.choice([None, timezone(timedelta(minutes=rng.randint(-1439, 1439)))])
        moment = datetime(1, 1, 1, tzinfo=zone) + timedelta(rng.randrange(3_652_059), 0, rng.randrange(86_400 * 10**6))
        texts.append(moment.isoformat(rng.choice("T "), rng.choice(["minutes", "seconds", "milliseconds", "auto"])))
    moments = map(datetime.fromisoformat, texts)
    wanted = [(m.replace(tzinfo=m.tzinfo or EPOCH.tzinfo) - EPOCH) // timedelta(microseconds=1) for m in moments]
    assert column(quoted(texts), pa.timestamp("us", "UTC"), stream) == wanted
    assert wanted[0] == wanted[1]


def test_what_is_no_timestamp(stream):
    texts = [
        "",
        "2024",
        "2024-13-01",
        "2024-00-10",
        "2024-01-00",
        "2024-04-31",
        "2023-02-29",
        "1900-02-29",
    ]
    texts += ["01/02/2024", "2O24-01-01", "2024-01-01Z", "2024-01-01x00:00", "\\ud800"]
    times = ["", "00", "24:00", "00:60", "00:00:60", "00:00:", "00:00:0", "00:00:00.", "00:00.5"]
    times += [
        "00:00" + zone for zone in ("ZZ", "+", "+1", "+01:", "+01:0", "+24:00", "+01:60", "+01-00", "*01", "+01:00Z")
    ]
    texts += ["2024-01-01T" + time for time in times]
    assert column(quoted(texts), pa.timestamp("us"), stream) == [BAD] * len(texts)


@pytest.mark.parametrize(
    ("type", "cases"),
    [
        (pa.timestamp("s"), {'"1970-01-01t00:01:00.000z"': 60, '"1970-01-01T00:00:00.5"': 0, "-5": -5, "-5.5": -6}),
        (pa.timestamp("ms"), {'"1970-01-01T01:00:00.25\\u002B01:00"': 250, "1.7e12": 17 * 10**11, "true": BAD}),
        (
            pa.timestamp("ns", "Asia/Tokyo"),
            {
                '"2262-04-11T23:47:16.854775807Z"': 2**63 - 1,
                '"2262-04-11T23:47:16.854775808Z"': BAD,
                '"1677-09-21T00:12:43.145224192Z"': -(2**63),
                '"1677-09-21T00:12:43.145224191Z"': BAD,
                '"2600-01-01"': BAD,
                '"1969-12-31T23:59:59.999999999Z"': -1,
                '"1970-01-01T00:00:00.00000000015"': -9 * 3600 * 10**9,
                "1700000000123456789": 1700000000123456789,
            },
        ),
        (pa.date32(), {'"2024-02-29"': (date(2024, 2, 29) - EPOCH.date()).days, "-3": -3, '"2024-02-29T00:01"': BAD}),
        (pa.date64(), {'"1969-12-31"': -86_400_000, "0": BAD}),
        (pa.time32("ms"), {'"01:02:03.5"': 3_723_500, '"23:59"': 86_340_000, '"01:02Z"': BAD, '""': BAD}),
        (pa.duration("ms"), {"1500": 1500, '"1s"': BAD}),
    ],
    ids=str,
)
def test_times_are_in_their_column_s_unit(stream, type, cases):
    assert dict(zip(cases, column(cases, type, stream), strict=True)) == cases
