"""A column is in Arrow on the host, or in words on a device. It is converted only when someone needs the other."""

from dataclasses import dataclass, field
from enum import Enum

import pyarrow as pa

from streamgpu.columns.types import underlying
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.lang import ON_GPU, Bytes, Longs, address_of, bytes_at, inline

WORD_BYTES = 8
WORD_DIGITS, WIDE_DIGITS = 18, 38
"""The most digits of a decimal that is one word, and of one that is two."""


class Kind(Enum):
    """The form in which kernels see a value. Values are widened to whole words, so that few kernels serve all types."""

    INT = "int"
    """One word. Integers (a uint64 as its bits), booleans as 0 or 1, times in their own unit, and the null type."""
    FLOAT = "float"
    """One word, a float64. A float32 column holds only values that a float32 can."""
    STRING = "string"
    """Two words: the address of its bytes on the device, then their count. Text and binary."""

    @property
    def words(self) -> int:
        return 2 if self is Kind.STRING else 1


def kind_of(type: pa.DataType) -> Kind | None:
    """Return None unless a value's words are simply the value: for lists and decimals, say. See `word_kind`."""
    id = type.id
    if id == _DICTIONARY_ID:
        return kind_of(type.value_type)
    if id not in _KINDS:
        _KINDS[id] = _find_kind(type)
    return _KINDS[id]


def word_kind(type: pa.DataType) -> Kind:
    """Return the form of any type's `WordColumn`, in which state keeps, compares and hashes it.

    A decimal of up to 18 digits is its unscaled integer. Any other type that has no `kind_of` is a string of bytes.
    """
    if (kind := kind_of(type)) is not None:
        return kind
    type = underlying(type)
    return kind_of(type) or (Kind.INT if pa.types.is_decimal(type) and type.precision <= WORD_DIGITS else Kind.STRING)


def is_wide(type: pa.DataType) -> bool:
    """Return whether it is a `WideColumn`'s type."""
    type = underlying(type)
    return bool(pa.types.is_decimal(type) and WORD_DIGITS < type.precision <= WIDE_DIGITS)


def is_packed(type: pa.DataType) -> bool:
    """Return whether the type's `WordColumn` is only for state, and must be unpacked before it is passed on."""
    return kind_of(type) is None and (pa.types.is_nested(underlying(type)) or is_wide(type))


def _find_kind(type: pa.DataType) -> Kind | None:
    types = pa.types
    if types.is_integer(type) or types.is_boolean(type) or types.is_null(type):
        return Kind.INT
    if types.is_timestamp(type) or types.is_date(type) or types.is_time(type) or types.is_duration(type):
        return Kind.INT
    if types.is_floating(type):
        return Kind.FLOAT
    return Kind.STRING if type in _STRING_TYPES else None


_STRING_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()}
_DICTIONARY_ID = pa.dictionary(pa.int8(), pa.string()).id
WORD_TYPE_IDS = frozenset(
    type.id
    for type in (
        pa.int64(),
        pa.uint64(),
        pa.float64(),
        pa.date64(),
        pa.timestamp("s"),
        pa.duration("s"),
        pa.time64("us"),
    )
)
"""The types whose values in Arrow are words already. They are so common that conversions test for them first."""
_KINDS: dict[int, Kind | None] = {}
"""By the id of a type, since it is asked for each column of each batch, and to hash a type formats it."""


@dataclass(slots=True)
class WordColumn:
    """A column of words on a device. The words of a null row, or of a row that is not kept, may be anything."""

    type: pa.DataType
    values: Buffer
    valid: Buffer | None = None
    """A byte for each row, 0 for null and 1 otherwise. None means that no row is null."""
    owners: tuple[Buffer, ...] = ()
    """The buffers that a string column's addresses point into."""


@dataclass(slots=True)
class ArrowColumn:
    """A column in Arrow, on the host."""

    array: pa.Array
    uploaded: dict[DeviceStream | None, WordColumn] = field(default_factory=dict, repr=False)
    """The column's words for each `DeviceStream` of a GPU that has asked, and under None for the CPU.

    They last as long as it does, since tasks on other threads may share it and hold their bare addresses.
    """

    @property
    def type(self) -> pa.DataType:
        return self.array.type


@dataclass(slots=True)
class StructColumn:
    """A struct whose fields are columns. Where the struct is null, so is every field."""

    type: pa.DataType
    fields: dict[str, "Column"]
    valid: Buffer | None = None


@dataclass(slots=True)
class ListColumn:
    """Lists on a device. A map is a list of structs, each of a key and a value."""

    type: pa.DataType
    ranges: Buffer
    """Two words for each row: the place of its first element, and how many it has. So to pick rows moves no element."""
    elements: "Column"
    """Those that belong to no kept row, or to a null one, may be anything."""
    valid: Buffer | None = None


@dataclass(slots=True)
class WideColumn:
    """Decimals of 19 to 38 digits on a device."""

    type: pa.DataType
    values: Buffer
    """Two words for each row, as in Arrow: the low half of the unscaled integer, then the high half."""
    valid: Buffer | None = None


Column = WordColumn | ArrowColumn | StructColumn | ListColumn | WideColumn


@inline
def is_set(flags: Bytes, row: int) -> bool:
    """In a kernel: whether a row is valid, or kept. A buffer that is None means that all are."""
    return address_of(flags) == 0 or flags[row] != 0


@inline
def flag_at(flags: Bytes, row: int, column: Longs) -> bool:
    """`is_set`, which reads a byte of `column` in place of absent flags, and ignores it.

    Vectorised, `is_set` makes masked loads from address 0. Those do not fault, but take hundreds of cycles each.
    """
    if ON_GPU:
        return is_set(flags, row)
    absent = address_of(flags) == 0
    return absent | (bytes_at(address_of(column) if absent else address_of(flags))[row] != 0)
