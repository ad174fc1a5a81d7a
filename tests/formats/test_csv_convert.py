import math
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu.formats.csv.convert import convert
from streamgpu.formats.csv.dialect import infer_type

NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("type", "good", "bad"),
    [
        (
            pa.int64(),
            {" 7 ": 7, "+7": 7, "007": 7, "7.0": 7, "7.": 7, "1e3": 1000, str(-(2**63)): -(2**63), "NA": None},
            ["7.5", "-", "0x7", "1_000", "1 2", "1e", ".", str(2**63), str(2**64 + 1), "nan"],
        ),
        (pa.int8(), {"127": 127, "-128": -128}, ["128", "-129"]),
        (pa.uint16(), {"65535": 65535, "-0": 0}, ["65536", "-1"]),
        (pa.uint64(), {str(2**64 - 1): 2**64 - 1}, [str(2**64), "-1"]),
        (
            pa.float64(),
            {".5": 0.5, "5.": 5.0, " +1E-2": 0.01, "-inf": -math.inf, "Infinity": math.inf, "": None, "1e-999": 0},
            ["1e999", "1,5", "1.2.3", "e5", "0x1p3", "$1"],
        ),
        (pa.float32(), {"0.25": 0.25}, ["1e39"]),
        (pa.decimal128(5, 2), {"1.5": Decimal("1.50"), " NA": None}, ["1.234", "12345", "nan"]),
        (pa.bool_(), {"TRUE": True, "false": False, "1": True, "0": False, "": None}, ["yep", "2"]),
        (
            pa.timestamp("ms", "UTC"),
            dict.fromkeys(
                ["2024-01-01T17:00:00+05:00", "2024-01-01 12:00", "2024-01-01T12:00Z", "1704110400000"], NOON
            ),
            ["2024-02-30", "01/02/2024", "1704110400", "20240101", "noon"],
        ),
        (pa.date32(), {"2024-02-29": date(2024, 2, 29)}, ["45335", "2024-02-29T01:00"]),
        (pa.date64(), {"1969-12-31": date(1969, 12, 31)}, ["1"]),
        (pa.time32("s"), {"23:59:01": time(23, 59, 1)}, ["24:00"]),
        (pa.duration("s"), {"-5": timedelta(seconds=-5)}, ["5s"]),
        (pa.null(), {"NA": None}, ["1"]),
        (pa.dictionary(pa.int32(), pa.string()), {" a ": " a ", "NA": "NA"}, []),
        (pa.large_binary(), {"é": "é".encode()}, []),
    ],
)
def test_cells_convert_exactly_or_not_at_all(type, good, bad):
    values, rows = convert(pa.array(["passed over", None, *good, *bad]).slice(1), type, exact=False)
    values.validate(full=True)
    assert values.type == type
    assert values.slice(0, 1 + len(good)).to_pylist() == [None, *good.values()]
    assert rows.tolist() == list(range(1 + len(good), len(values)))


def test_numbers_agree_with_python():
    rng = random.Random(0)
    cells = ["".join(rng.choices("0011223456789.-+e", k=rng.randint(1, 21))) for _ in range(20_000)]

    def parsed(cell):
        try:
            return float(cell) if math.isfinite(float(cell)) else None
        except ValueError:
            return None

    def whole(cell):
        if parsed(cell) is None:
            return None
        if parsed(cell) == 0:  # Its exponent may be more than Decimal takes.
            return 0 if Decimal(cell.partition("e")[0]) == 0 else None
        return int(value) if (value := Decimal(cell)) == int(value) and -(2**63) <= value < 2**63 else None

    for type, oracle in ((pa.float64(), parsed), (pa.int64(), whole)):
        values, bad = convert(pa.array(cells), type, exact=False)
        found = values.to_pylist()
        for row in bad:
            found[row] = None
        assert found == list(map(oracle, cells))
        assert len(bad) == found.count(None)


@pytest.mark.parametrize(
    ("cells", "type"),
    [
        (["1", None, "-20", "0", "NA", " 3"], pa.int64()),
        (["1", "2.0"], pa.float64()),
        (["0.5", "NaN", "1e-3"], pa.float64()),
        (["True", "false"], pa.bool_()),
        (["2024-01-01"], pa.date32()),
        (["2024-01-01", "2024-01-01 10:00:00.5", "2024-01-01T10:00:00+01:00"], pa.timestamp("us", "UTC")),
        (["2024-01-01T10:00:00.123456789Z"], pa.timestamp("ns", "UTC")),
        (["2024-01-01 10:00"], pa.timestamp("us")),
        (["10001", "02134"], pa.string()),
        (["+14155550100"], pa.string()),
        (["1", str(2**63)], pa.string()),
        (["0.5", str(2**53 + 1)], pa.decimal128(38, 1)),
        (["1", "x"], pa.string()),
        (["t", "f"], pa.string()),
        (["Nan", "INF"], pa.string()),
        (["01/02/2024"], pa.string()),
        (["2024-01-01", "2024-13-01"], pa.string()),
        ([None], pa.string()),
    ],
)
def test_inference_keeps_as_text_what_another_type_would_alter(cells, type):
    assert infer_type(pa.chunked_array([cells], pa.string())) == type
