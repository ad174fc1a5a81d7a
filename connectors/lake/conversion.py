"""The types that lake tables have, and the conversion of a stream's rows to a table's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.column import WIDE_DIGITS
from streamgpu.columns.types import element_type, is_list_like, underlying
from streamgpu.core.location import mistake
from streamgpu.formats.rejects import cast_each
from streamgpu.formats.stand_ins import StandIns, for_json

_types = pa.types
_BOTH = {
    **{type: type for type in (pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.date32())},
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], pa.string()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], pa.binary()),
    **dict.fromkeys([pa.int8(), pa.int16(), pa.uint8(), pa.uint16()], pa.int32()),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.bool8(): pa.bool_(),
}
_TIMES = [pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")]
_SIMPLE_TYPES = {
    "Delta": _BOTH | {pa.int8(): pa.int8(), pa.int16(): pa.int16(), pa.uint8(): pa.int16()},
    "Iceberg": _BOTH | {pa.uuid(): pa.uuid()} | dict.fromkeys(_TIMES, pa.time64("us")),
}


def lake_schema(schema: pa.Schema, format: str) -> pa.Schema:
    """Return the columns of a new table for these rows. Raise TopologyError if the format cannot hold one."""
    if not schema.names:
        raise mistake(f"a table of {format} needs at least one column.")
    return pa.schema(_lake_fields(list(schema), format, ""))


def _lake_fields(fields: Sequence[pa.Field], format: str, prefix: str) -> list[pa.Field]:
    seen: dict[str, str] = {}
    for field in fields:
        if (folded := field.name.lower()) in seen:
            raise mistake(f'{format}\'s readers cannot tell "{prefix}{field.name}" from "{prefix}{seen[folded]}".')
        seen[folded] = field.name
    return [pa.field(field.name, _lake_type(field.type, format, prefix + field.name)) for field in fields]


def _lake_type(type: pa.DataType, format: str, name: str) -> pa.DataType:
    for known, result in _SIMPLE_TYPES[format].items():  # A user's extension type need not be hashable.
        if type == known:
            return result
    if (inner := underlying(type)) is not type:
        return _lake_type(inner, format, name)
    if _types.is_timestamp(type):
        return pa.timestamp("us", type.tz and "UTC")
    if _types.is_fixed_size_binary(type):
        return pa.binary()
    if _types.is_decimal(type):
        scale = max(type.scale, 0)
        if (digits := max(type.precision - type.scale, 0) + scale) <= WIDE_DIGITS:
            return pa.decimal128(digits, scale)
    elif _types.is_struct(type) and type.num_fields:
        return pa.struct(_lake_fields(list(type), format, f"{name}."))
    elif _types.is_map(type):
        return pa.map_(*(_lake_type(each, format, f"{name}[]") for each in (type.key_type, type.item_type)))
    elif is_list_like(type):
        return pa.list_(_lake_type(element_type(type), format, f"{name}[]"))
    raise mistake(f'{format} has no type for column "{name}", which is {type}. Cast it, or drop it.')


def misfit(ours: Sequence[pa.Field], theirs: Sequence[pa.Field], prefix: str = "") -> str | None:
    """Say why rows of a `lake_schema` cannot go in a table with the columns `theirs`. New columns can be added."""
    given, by_folded = {field.name for field in ours}, {field.name.lower(): field for field in theirs}
    for field in ours:
        if (other := by_folded.get(field.name.lower())) is None:
            if prefix:
                return f'has no field "{prefix}{field.name}", and only whole columns are added'
        elif other.name != field.name:
            return f'spells "{prefix}{field.name}" as "{prefix}{other.name}"'
        elif problem := _type_misfit(field.type, other.type, prefix + field.name):
            return problem
    if lacking := [field.name for field in theirs if not field.nullable and field.name not in given]:
        return f'needs a value for "{prefix}{lacking[0]}", which the stream lacks'
    return None


def _type_misfit(ours: pa.DataType, theirs: pa.DataType, name: str) -> str | None:
    def both(*tests: Callable[[pa.DataType], Any]) -> bool:
        return all(any(test(underlying(type)) for test in tests) for type in (ours, theirs))

    if both(_types.is_struct):
        return misfit(list(ours), list(theirs), f"{name}.")
    if both(is_list_like) and _types.is_map(ours) == _types.is_map(theirs):
        return _type_misfit(element_type(ours), element_type(theirs), f"{name}[]")
    # Among these, a value either converts exactly or is rejected.
    if (
        ours == theirs
        or both(_types.is_integer)
        or (both(_types.is_decimal) and ours.scale <= theirs.scale)
        or both(_types.is_string, _types.is_large_string)
        or both(_types.is_binary, _types.is_large_binary, _types.is_fixed_size_binary)
        or (ours, theirs) == (pa.float32(), pa.float64())
    ):
        return None
    return f'has column "{name}" as {theirs}, and the stream has it as {ours}'


class RowConverter:
    """Converts a stream's batches to some of a table's columns, and finds the rows that the table can never take."""

    def __init__(self, stream: pa.Schema, table: pa.Schema, key: Sequence[str], never_empty: Sequence[str]) -> None:
        """Columns of `key` are never rounded. Those of `never_empty` cannot hold an empty string."""
        self._table, self._key, self._never_empty = table, key, never_empty
        self._names = [name for name in table.names if name in stream.names]
        self._stand_ins = StandIns(pa.schema(map(stream.field, self._names)), _for_lake)

    def convert(self, batch: pa.RecordBatch, deleted: pa.Array | None) -> tuple[list[pa.Array], pa.Array | None]:
        """Return the table's columns and, if any row is bad, each row's reason or null."""
        plain, columns = self._stand_ins.convert(batch.select(self._names)), []
        problems: list[tuple[Any, str]] = []
        for field in self._table:
            if (name := field.name) not in self._names:
                columns.append(pa.nulls(len(batch), field.type))
                continue
            is_exact = name in self._key and _types.is_timestamp(batch[name].type)
            column, bad = cast_each((batch if is_exact else plain)[name], field.type)
            columns.append(column)
            problems.append((bad, f'column "{name}" has a value that the table\'s {field.type} cannot hold'))
            if column.null_count and not field.nullable:
                nulls = column.is_null() if deleted is None else pc.and_not(column.is_null(), deleted)
                problems.append((pc.indices_nonzero(nulls), f'column "{name}" is null, which the table forbids'))
            if name in self._never_empty:
                empty = pc.indices_nonzero(pc.equal(column, ""))
                problems.append((empty, f'partition column "{name}" is "", which the table would turn into null'))
        if not (problems := [each for each in problems if len(each[0])]):
            return columns, None
        first = np.full(len(batch), -1)
        for number, (rows, _) in reversed(list(enumerate(problems))):
            first[np.asarray(rows)] = number
        return columns, pa.array([reason for _, reason in problems]).take(pa.array(first, mask=first < 0))


def _for_lake(array: pa.Array) -> pa.Array:
    """Do what a safe cast does not: undo encodings, and round nanoseconds down."""
    type = array.type
    if _types.is_dictionary(type):
        return _for_lake(array.dictionary_decode())
    if isinstance(type, pa.BaseExtensionType):
        return array.storage.cast(pa.bool_()) if type == pa.bool8() else _for_lake(array.storage)
    if _types.is_timestamp(type) and type.unit == "ns":
        ticks = np.asarray(array.view(pa.int64()).fill_null(0)) // 1000
        return pa.array(ticks, pa.timestamp("us", type.tz), mask=np.asarray(array.is_null()))
    if type == pa.time64("ns"):
        return array.cast(pa.time64("us"), safe=False)
    return for_json(array) if _types.is_list_view(type) or _types.is_large_list_view(type) else array
