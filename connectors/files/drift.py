"""Files of one spout whose columns differ: the one schema that holds them all, and each file's layout within it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from streamgpu.columns import convert
from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column
from streamgpu.columns.types import decoded
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.csv.header import distinct, folded
from streamgpu.formats.fit import is_list

_types = pa.types
_UNITS = ["s", "ms", "us", "ns"]
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 20}
_MOST_DIGITS = 38
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class _DisagreementError(Exception):
    """A signal that no type holds both of a column's types. Its arguments are the column's path and those types."""


def pair_names(names: Iterable[str], found: Iterable[str]) -> dict[str, str]:
    """Return how a file spells each of `names` that it has: just so, or else in the one other case or spacing."""
    names, found = list(names), set(found)
    pairs = {name: name for name in names if name in found}
    if len(pairs) < min(len(names), len(found)):
        ours, theirs = (_by_folded(name for name in each if name not in pairs) for each in (names, found))
        pairs |= {ours[key][0]: theirs[key][0] for key in ours if len(ours[key]) == len(theirs.get(key, ())) == 1}
    return pairs


def _by_folded(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(folded(name), []).append(name)
    return groups


def union_schema(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema | None:
    """Return every column of the files at these paths, in the order and spelling in which each is first seen."""
    seen: dict[pa.StructType, str] = {}
    for path, schema in schemas:
        # Whether a column may be null is the writer's habit, and no difference between files.
        seen.setdefault(pa.struct(zip(distinct(schema.names), schema.types, strict=True)), path)
    if not seen:
        return None
    try:
        return pa.schema(functools.reduce(widened, seen))
    except _DisagreementError:
        raise _disagreement(seen) from None


def check_widens(path: str, found: pa.Schema, inferred: pa.Schema) -> None:
    """Refuse a file that came after inference, if inference would have refused it."""
    try:
        widened(pa.struct(inferred), pa.struct(found))
    except _DisagreementError as error:
        where, ours, theirs = error.args
        raise ConnectorError(
            f'"{path}" has column "{".".join(where)}" as {theirs}, and it was inferred from the other files as {ours}. '
            "Give schema= with the type to convert both to."
        ) from None


def _disagreement(seen: Mapping[pa.StructType, str]) -> ConnectorError:
    for type, path in seen.items():
        for other, other_path in seen.items():
            try:
                widened(type, other)
            except _DisagreementError as error:
                where, first, second = error.args
                return ConnectorError(
                    f'The files disagree about column "{".".join(where)}": "{other_path}" has it as {second}, and '
                    f'"{path}" as {first}. Give schema= with the type to convert both to.'
                )
    return ConnectorError("No one schema holds the columns of all the files. Give schema=.")


def widened(first: pa.DataType, second: pa.DataType, path: Path = ()) -> pa.DataType:
    """Return the narrowest type that holds the values of both."""
    if first == second or _types.is_null(second):
        return first
    if _types.is_null(first):
        return second
    first, second = decoded(first), decoded(second)
    if _types.is_struct(first) and _types.is_struct(second):
        if any(len(set(each.names)) < each.num_fields for each in (first, second)):
            raise _DisagreementError(path, first, second)
        pairs = pair_names(first.names, second.names)
        types = {each.name: each.type for each in first}
        for name, other in pairs.items():
            types[name] = widened(types[name], second.field(other).type, (*path, name))
        taken = set(pairs.values())
        return pa.struct(types | {each.name: each.type for each in second if each.name not in taken})
    if _types.is_map(first) and _types.is_map(second):
        return pa.map_(widened(first.key_type, second.key_type, path), widened(first.item_type, second.item_type, path))
    if is_list(first) and is_list(second):
        return pa.list_(widened(first.value_type, second.value_type, path))
    if (type := first if first == second else _wider(first, second) or _wider(second, first)) is None:
        raise _DisagreementError(path, first, second)
    return type


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Each rule is written for one order of the two."""

    def are(is_first: Callable[[pa.DataType], bool], is_second: Callable[[pa.DataType], bool] | None = None) -> bool:
        return is_first(first) and (is_second or is_first)(second)

    def is_exact(type: pa.DataType) -> bool:
        return bool(_types.is_integer(type) or _types.is_decimal(type))

    if are(_types.is_signed_integer) or are(_types.is_unsigned_integer) or are(_types.is_floating):
        return max(first, second, key=lambda type: type.bit_width)
    if are(_types.is_signed_integer, _types.is_unsigned_integer) and second.bit_width < 64:
        return pa.type_for_alias(f"int{max(first.bit_width, 2 * second.bit_width)}")
    if are(_types.is_unsigned_integer, _types.is_signed_integer) and first.bit_width < 64:
        return None  # The rule above takes it, in the other order.
    if are(is_exact):
        wholes, scales = zip(*map(_digits, (first, second)), strict=True)
        return pa.decimal128(min(max(wholes) + max(scales), _MOST_DIGITS), min(max(scales), _MOST_DIGITS))
    if are(_types.is_floating, is_exact):
        return pa.float64()
    if are(_TEXT.__contains__):
        return pa.string()
    if are(lambda type: type in _BYTES or _types.is_fixed_size_binary(type), (_TEXT + _BYTES).__contains__):
        return pa.binary()
    if are(_types.is_timestamp, _types.is_date):
        return first
    if are(_types.is_date):
        return pa.date32()
    if are(_types.is_timestamp):
        return pa.timestamp(_finer(first, second).unit, first.tz if first.tz == second.tz else "UTC")
    return _finer(first, second) if are(_types.is_time) or are(_types.is_duration) else None


def _digits(type: pa.DataType) -> tuple[int, int]:
    """Before the point, and after it."""
    return (
        (_INTEGER_DIGITS[type.bit_width], 0) if _types.is_integer(type) else (type.precision - type.scale, type.scale)
    )


def _finer(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    return max(first, second, key=lambda type: _UNITS.index(type.unit))


def _elements(type: pa.DataType) -> pa.DataType:
    """Return what is inside any lists and maps. A path has no name for those levels."""
    while _types.is_map(type) or is_list(type):
        type = type.item_type if _types.is_map(type) else type.value_type
    return type


def compare(ours: pa.DataType, found: pa.DataType, path: Path = ()) -> tuple[dict[Path, str], list[Path]]:
    """Return the fields of `ours` that a file spells in another way, with that spelling, and those that it lacks."""
    ours, found = _elements(ours), _elements(found)
    spellings: dict[Path, str] = {}
    missing: list[Path] = []
    if ours != found and _types.is_struct(ours) and _types.is_struct(found):
        types = dict(zip(distinct(found.names), (each.type for each in found), strict=True))
        pairs = pair_names(ours.names, types)
        for member in ours:
            within = (*path, member.name)
            if (name := pairs.get(member.name)) is None:
                missing.append(within)
                continue
            inner_spellings, inner_missing = compare(member.type, types[name], within)
            spellings |= inner_spellings | ({within: name} if name != member.name else {})
            missing += inner_missing
    return spellings, missing


@dataclass(frozen=True)
class FileLayout:
    """Where one file has the spout's columns. A decoder reads `stored(wanted)`, and then calls `restore`."""

    spellings: Mapping[Path, str] = field(default_factory=dict)
    """The columns and fields that the file spells in another way."""
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The columns that the file lacks, each with its folder's value or else a null."""
    defaults: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The columns that only some of its records have, each with its folder's value for the others."""

    def stored(self, wanted: pa.Schema) -> pa.Schema:
        """Return the wanted columns that the file has, as it spells them."""
        if not (self.spellings or self.constants):
            return wanted
        return pa.schema(self._fields([each for each in wanted if each.name not in self.constants], ()))

    def restore(self, batch: Batch, wanted: pa.Schema, stream: DeviceStream) -> Batch:
        if not (self.spellings or self.constants or self.defaults):
            return batch
        columns: dict[str, Column] = {}
        for name, type in zip(wanted.names, wanted.types, strict=True):
            if name in self.constants:
                value = self.constants[name]
                array = pa.repeat(value, batch.rows) if value.is_valid else pa.nulls(batch.rows, type)
                columns[name] = ArrowColumn(array)
            elif (column := batch.columns[self.spellings.get((name,), name)]).type == type:
                columns[name] = column
            else:
                columns[name] = ArrowColumn(convert.to_arrow(column, batch.rows, stream).view(type))
            if name in self.defaults:
                columns[name] = ArrowColumn(
                    convert.to_arrow(columns[name], batch.rows, stream).fill_null(self.defaults[name])
                )
        return Batch(batch.rows, columns, batch.keep)

    @functools.cached_property
    def row_bytes(self) -> int:
        """What the constants add to each row."""
        return sum(max(pa.repeat(value, 1).nbytes, WORD_BYTES) for value in self.constants.values())

    def _fields(self, fields: Sequence[pa.Field], path: Path) -> list[pa.Field]:
        paths = ((each, (*path, each.name)) for each in fields)
        return [
            each.with_name(self.spellings.get(at, each.name)).with_type(self._type(each.type, at)) for each, at in paths
        ]

    def _type(self, type: pa.DataType, path: Path) -> pa.DataType:
        if not any(each[: len(path)] == path != each for each in self.spellings):
            return type
        if _types.is_struct(type):
            return pa.struct(self._fields(list(type), path))
        if _types.is_map(type):
            return pa.map_(type.key_type, self._type(type.item_type, path))
        values = self._type(type.value_type, path)
        return pa.large_list(values) if _types.is_large_list(type) else pa.list_(values, getattr(type, "list_size", -1))
