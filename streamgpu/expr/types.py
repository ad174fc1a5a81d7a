"""Questions about Arrow's types that the rules of expressions ask."""

from enum import Enum

import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS, kind_of
from streamgpu.columns.types import decoded
from streamgpu.kernels.lang import INT_MAX, INT_MIN

BOOL, INT64, UINT64, FLOAT64 = pa.bool_(), pa.int64(), pa.uint64(), pa.float64()

UNIT_NS = {"s": 1_000_000_000, "ms": 1_000_000, "us": 1_000, "ns": 1}
SECOND_NS = UNIT_NS["s"]
DAY_NS = 86_400 * SECOND_NS
OVERFLOWS = "overflows 64 bits"
"""The reason that an error gives for an integer result that does not fit."""
MAX_DECIMALS = 308
"""The most decimal places that a float is rounded to."""
MAX_DECIMAL_DIGITS = WIDE_DIGITS


class Family(Enum):
    """A group of Arrow types that expressions treat alike."""

    NULL = "null"
    BOOL = "boolean"
    INTEGER = "integer"
    FLOAT = "float"
    DECIMAL = "decimal"
    TEXT = "string"
    BINARY = "binary"
    TIMESTAMP = "timestamp"
    DATE = "date"
    TIME = "time"
    DURATION = "duration"
    OTHER = "other"


NUMBERS = frozenset({Family.INTEGER, Family.FLOAT, Family.DECIMAL})
INSTANTS = frozenset({Family.TIMESTAMP, Family.DATE})
TEMPORAL = INSTANTS | {Family.TIME, Family.DURATION}
STRINGS = frozenset({Family.TEXT, Family.BINARY})

_TESTS = {
    Family.NULL: [pa.types.is_null],
    Family.BOOL: [pa.types.is_boolean],
    Family.INTEGER: [pa.types.is_integer],
    Family.FLOAT: [pa.types.is_floating],
    Family.DECIMAL: [pa.types.is_decimal],
    Family.TEXT: [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view],
    Family.BINARY: [pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view],
    Family.TIMESTAMP: [pa.types.is_timestamp],
    Family.DATE: [pa.types.is_date],
    Family.TIME: [pa.types.is_time],
    Family.DURATION: [pa.types.is_duration],
}


def family_of(type: pa.DataType) -> Family:
    type = decoded(type)
    return next((family for family, tests in _TESTS.items() if any(test(type) for test in tests)), Family.OTHER)


def in_kernel(type: pa.DataType) -> bool:
    """Return whether a generated kernel can hold such a value, in one word or in two."""
    return kind_of(type) is not None or (family_of(type) is Family.DECIMAL and decoded(type).precision <= WIDE_DIGITS)


def are_comparable(left: Family, right: Family) -> bool:
    return left is right or any({left, right} <= group for group in (NUMBERS, INSTANTS, STRINGS))


def tick_ns(type: pa.DataType) -> int:
    """How long one step of a temporal type's integer is."""
    if pa.types.is_date(type):
        return DAY_NS if type == pa.date32() else UNIT_NS["ms"]
    return UNIT_NS[type.unit]


def bounds(type: pa.DataType) -> tuple[int, int]:
    """The least and greatest integer that an integer or temporal type holds."""
    if pa.types.is_time(type):
        return 0, DAY_NS // tick_ns(type) - 1
    if pa.types.is_unsigned_integer(type):
        return 0, (1 << type.bit_width) - 1
    return INT_MIN >> (64 - type.bit_width), INT_MAX >> (64 - type.bit_width)


def digits_of(type: pa.DataType) -> tuple[int, int]:
    """How many digits a decimal or an integer has before its point, and after."""
    return (type.precision - type.scale, type.scale) if pa.types.is_decimal(type) else (len(str(bounds(type)[1])), 0)


def zone_of(type: pa.DataType) -> str | None:
    """Return None where the wall clock is UTC's, as it is for a timestamp with no zone."""
    zone: str | None = getattr(type, "tz", None)
    return None if zone in ("UTC", "Etc/UTC", "+00:00") else zone
