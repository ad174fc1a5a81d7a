"""Turns values as Kafka Connect writes them into their columns' types, on the host, a column at a time."""

import base64
import string
import uuid
from dataclasses import dataclass
from hashlib import md5

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.column import Kind, kind_of
from streamgpu.columns.types import decoded
from streamgpu.devices.cpu import HOST
from streamgpu.expr.host.spellings import read_texts
from streamgpu.formats.debezium.scan import plain_decimals
from streamgpu.formats.debezium.wire import (
    BASE64,
    EPOCH_TYPES,
    NUMBER,
    DecimalSpelling,
    WireType,
    is_likely,
    ticks_per_day,
)
from streamgpu.formats.fit import fit, is_list
from streamgpu.formats.json.table import TICKS
from streamgpu.formats.messages import spread
from streamgpu.formats.rejects import Rejects, cast_each
from streamgpu.formats.unscaled import from_unscaled

types = pa.types

_PLACEHOLDER = "__debezium_unavailable_value"
_PLACEHOLDERS = pa.array(
    [
        _PLACEHOLDER,
        base64.b64encode(_PLACEHOLDER.encode()).decode(),
        f'{{"{_PLACEHOLDER}":"{_PLACEHOLDER}"}}',
        ",".join(map(str, _PLACEHOLDER.encode())),
        str(uuid.UUID(bytes=md5(_PLACEHOLDER.encode(), usedforsecurity=False).digest(), version=3)),
    ],
    pa.binary(),
)
"""As text or bytes, as bytes in JSON, as an hstore, and, joined by commas, as an array of integers or of UUIDs."""
_SCALED = pa.struct({"scale": pa.int32(), "value": pa.binary()})
_FIRST_DAY, _DAY_AFTER_LAST = -719_162, 2_932_897
"""The years 1 to 9999. Debezium writes an infinite time as a count far beyond them."""
_SEXTETS = np.zeros(256, np.uint32)
_SEXTETS[list(f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/".encode())] = np.arange(64)


@dataclass(frozen=True)
class ValueReader:
    """The reader of one format's values. `stored` says what to decode, and `convert` makes a column of that."""

    is_json: bool
    decimals: DecimalSpelling | None = None

    def stored(self, wire: WireType, column: pa.DataType) -> pa.DataType:
        if wire.form == "struct" and types.is_struct(column):
            shared = (field for field in column if field.name in wire.members)
            return pa.struct({field.name: self.stored(wire.members[field.name], field.type) for field in shared})
        if wire.form == "list" and is_list(column):
            return pa.list_(self.stored(wire.members["item"], column.value_type))
        if wire.form == "map" and types.is_map(column):
            return pa.map_(pa.string(), self.stored(wire.members["item"], column.item_type))
        if wire.form in ("count", "untold"):
            return pa.string() if self.is_json else pa.int64()
        if wire.form == "plain" and types.is_floating(wire.meaning) and types.is_decimal(column):
            return pa.string() if self.is_json else wire.meaning
        if wire.form in ("text", "base64", "decimal"):
            return pa.string()
        return _SCALED if wire.form == "scaled" else column

    def convert(self, array: pa.Array, wire: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
        """A value that its column cannot hold becomes null, and its row bad."""
        if array.null_count == len(array):
            return pa.nulls(len(array), column)
        if wire.form == "struct" and types.is_struct(column):
            return self._struct(array, wire, column, path, rejects)
        if (wire.form == "list" and is_list(column)) or (wire.form == "map" and types.is_map(column)):
            array = self._many(array, wire.members["item"], column, path, rejects)
        elif wire.form in ("count", "untold") or (wire.form == "text" and types.is_temporal(column)):
            array = _times(array, wire, column, path, rejects)
        elif wire.form == "decimal":
            array = self._decimals(array, wire, column, path, rejects)
        elif wire.form == "scaled":
            scales = pc.struct_field(array, "scale").fill_null(0).to_numpy()
            array = from_unscaled(pc.struct_field(array, "value"), scales, column, path, rejects)
        elif wire.form == "base64":
            array = _from_base64(_matching(array, BASE64, f'column "{path}" is not base64', rejects))
        elif array.type != column and (types.is_decimal(column) or (wire.form == "text" and _is_number(column))):
            array = _parsed(array.cast(pa.string()), column, path, rejects)
        return fit(array, column, path, rejects)

    def _struct(self, array: pa.Array, wire: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
        stored, children = dict(zip(array.type.names, array.flatten(), strict=True)), []
        for field in column:
            inside = f"{path}.{field.name}" if path else field.name
            child = stored.get(field.name)
            children.append(
                pa.nulls(len(array), field.type)
                if child is None
                else self.convert(child, wire.members[field.name], field.type, inside, rejects)
            )
        return struct_of(column, children, array)

    def _many(self, array: pa.Array, item: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
        is_map = types.is_map(column)
        lists = pa.ListArray.from_arrays(array.offsets, array.values) if is_map else array
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        offsets, items = pa.array(np.concatenate(([0], np.cumsum(lengths))), pa.int32()), lists.flatten()
        keys, items = items.flatten() if is_map else (None, items)
        inner = Rejects(len(items))
        items = self.convert(items, item, column.item_type if is_map else column.value_type, path + "[]", inner)
        rejects.add_elements(inner, offsets.to_numpy()[:-1])
        if is_map:
            return pa.MapArray.from_arrays(offsets, keys, items, mask=array.is_null())
        return pa.ListArray.from_arrays(offsets, items, mask=array.is_null())

    def _decimals(self, text: pa.Array, wire: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
        """JSON has a decimal as base64, as a record of that and a scale, or as digits with or without quotes."""
        if self.decimals == "digits" and (plain := plain_decimals(text, column)) is not None:
            return plain
        is_base64 = _matches(text, BASE64) & types.is_decimal(wire.meaning)
        if self.decimals == "base64" and is_base64.sum() == len(text) - text.null_count:
            return from_unscaled(_from_base64(text), wire.meaning.scale, column, path, rejects)
        is_number = _matches(text, NUMBER)
        is_record = _matches(text, r'(?s)\{.*"scale"\s*:\s*-?\d{1,9}\b.*\}')
        spelling = self.decimals or ("base64" if is_base64.any() and wire.meaning.scale else None)
        if spelling is None:
            reason = f'column "{path}" has a decimal that may be digits or base64, and no sampled one has shown which'
            rejects.add(np.flatnonzero(is_number & is_base64), reason)
        is_base64 &= ~is_number | (spelling == "base64")
        encoded = pc.if_else(is_base64, text, None)
        scales = np.full(len(text), wire.meaning.scale if types.is_decimal(wire.meaning) else 0)
        if is_record.any():
            records = pc.if_else(is_record, text, None)
            values = pc.struct_field(pc.extract_regex(records, rf'"value"\s*:\s*"(?P<value>{_bare(BASE64)})"'), "value")
            found = pc.struct_field(pc.extract_regex(records, r'"scale"\s*:\s*(?P<scale>-?\d{1,9})\b'), "scale")
            scales = np.where(is_record, found.cast(pa.int64()).fill_null(0).to_numpy(), scales)
            encoded = pc.coalesce(values, encoded)
        exact = from_unscaled(_from_base64(encoded), scales, column, path, rejects)
        digits = pc.if_else(encoded.is_null(), text, None)
        return pc.coalesce(exact, _parsed(digits, column, path, rejects)) if digits.null_count < len(text) else exact


def struct_of(type: pa.DataType, children: list[pa.Array], like: pa.Array) -> pa.Array:
    """Return a struct that is null where `like` is. It may have no fields."""
    bitmap = like.is_valid().buffers()[1] if like.null_count else None
    return pa.Array.from_buffers(type, len(like), [bitmap], children=children)


def unavailable(array: pa.Array) -> NDArray[np.bool_]:
    """Return where a stored column has the placeholder that Debezium writes for a large value that has not changed."""
    if types.is_map(array.type):
        array = pa.ListArray.from_arrays(array.offsets, array.keys)
    if is_list(array.type) and (types.is_integer(array.type.value_type) or _is_text(array.type.value_type)):
        short = pc.less_equal(pc.list_value_length(array), len(_PLACEHOLDER)).fill_null(False)
        joined = pc.binary_join(array.filter(short).cast(pa.list_(pa.string())), ",")
        array = spread(joined, np.flatnonzero(flags(short)), len(array))
    if kind_of(array.type) is not Kind.STRING:
        return np.zeros(len(array), np.bool_)
    return flags(pc.is_in(array.cast(decoded(array.type)).cast(pa.binary()), _PLACEHOLDERS))


def flags(array: pa.Array) -> NDArray[np.bool_]:
    """Return booleans as a NumPy array, with false for null."""
    if array.null_count == len(array):
        return np.zeros(len(array), np.bool_)
    bits = np.frombuffer((array := array.fill_null(False) if array.null_count else array).buffers()[1], np.uint8)
    return np.unpackbits(bits, count=array.offset + len(array), bitorder="little")[array.offset :].view(np.bool_)


def _is_text(type: pa.DataType) -> bool:
    return decoded(type) in (pa.string(), pa.large_string())


def _is_number(type: pa.DataType) -> bool:
    return bool(types.is_integer(type) or types.is_floating(type))


def _bare(pattern: str) -> str:
    """Arrow refuses a group that has no name."""
    return pattern.replace("(", "(?:")


def _matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def _matching(text: pa.Array, pattern: str, reason: str, rejects: Rejects) -> pa.Array:
    matches = _matches(text, pattern)
    rejects.add(np.flatnonzero(~matches & flags(text.is_valid())), reason)
    return pc.if_else(matches, text, None)


def _parsed(text: pa.Array, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    if (plain := plain_decimals(text, column)) is not None:
        return plain
    reason = f'column "{path}" has a value that does not fit {column}'
    if types.is_decimal(column):  # Arrow lets a number of too many digits wrap around.
        text = _matching(text, r"-?\d{1,38}(\.\d{1,38}0*)?([eE][-+]?[0-2]?\d)?", reason, rejects)
        text = pc.replace_substring_regex(text, r"(\.\d+?)0+$", r"\1")
        text, bad = cast_each(text, pa.decimal256(76, max(column.scale, 0)))
        rejects.add(bad, reason)
    values, bad = cast_each(text, column)
    rejects.add(bad, reason)
    return values


def _from_base64(text: pa.Array) -> pa.Array:
    """Each value is null or valid, with its padding."""
    filled = text.fill_null("").cast(pa.large_binary())
    offsets = np.frombuffer(filled.buffers()[1], np.int64, len(filled) + 1, 8 * filled.offset)
    letters = np.frombuffer(filled.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]].reshape(-1, 4)
    sextets = _SEXTETS[letters]
    words = sextets[:, 0] << 18 | sextets[:, 1] << 12 | sextets[:, 2] << 6 | sextets[:, 3]
    data = words.astype(">u4").view(np.uint8).reshape(-1, 4)[:, 1:][letters[:, 1:] != ord("=")]
    sizes = np.diff(offsets) // 4 * 3 - pc.count_substring(filled, "=").to_numpy()
    bounds = HOST.upload(np.concatenate(([0], np.cumsum(sizes))))
    buffers = [text.is_valid().buffers()[1], bounds, pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(text), buffers)


def _times(array: pa.Array, wire: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    """A time is a count of its unit, or ISO 8601 text. What is finer than its column's unit is floored."""
    counts, text = array, pa.nulls(len(array), pa.string())
    if types.is_string(array.type) and wire.form != "text" and flags(pc.ascii_is_decimal(array.fill_null("0"))).all():
        counts = _parsed(array, pa.int64(), path, rejects)
    elif types.is_string(array.type):
        is_count = _matches(array, r"-?\d+") & (wire.form != "text")
        counts, text = pc.if_else(is_count, array, None), pc.if_else(is_count, None, array)
        counts = _parsed(counts, pa.int64(), path, rejects)
    if types.is_integer(column) and text.null_count == len(text):
        return counts
    target = column if types.is_temporal(column) else wire.meaning
    values = _from_text(text, target, path, rejects)
    if counts.null_count < len(counts):
        values = pc.coalesce(fit(_from_counts(counts, wire, target, path, rejects), target, path, rejects), values)
    return values.cast(column) if _is_text(column) else values


def _from_counts(counts: pa.Array, wire: WireType, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    unit, numbers = wire.meaning, counts.fill_null(0).to_numpy()
    if types.is_time(unit):
        wrong = (numbers < 0) | (numbers >= ticks_per_day(unit))
    elif types.is_duration(unit):
        wrong = np.zeros(len(numbers), np.bool_)
    else:
        days = numbers // ticks_per_day(unit)
        wrong = (days < _FIRST_DAY) | (days >= _DAY_AFTER_LAST) | (np.abs(numbers / 1e18) > 9.223372036)
    reason = f'column "{path}" has a time that is infinite, or out of range as {unit}. An int64 column takes any count'
    rejects.add(np.flatnonzero(wrong), reason)
    for other in (each for each in EPOCH_TYPES if each != unit) if wire.form == "untold" else ():
        reason = f'column "{path}" is read as {unit}, but has a count that looks like {other}. Give it that unit'
        rejects.add(np.flatnonzero(is_likely(np.abs(numbers), other)), reason)
    numbers = np.where(wrong, 0, numbers)
    if types.is_date(column) and types.is_timestamp(unit):
        unit, numbers = pa.date32(), numbers // ticks_per_day(unit)
    elif hasattr(unit, "unit") and hasattr(column, "unit") and (step := TICKS[unit.unit] // TICKS[column.unit]):
        numbers = numbers // step * step
    return pa.array(numbers.astype(f"i{unit.bit_width // 8}"), mask=flags(counts.is_null())).view(unit)


def _from_text(text: pa.Array, column: pa.DataType, path: str, rejects: Rejects) -> pa.Array:
    """Debezium's text ends with a Z even where it is a date or a time of day."""
    if text.null_count == len(text) or types.is_duration(column):
        return fit(text if text.null_count < len(text) else pa.nulls(len(text)), column, path, rejects)
    values = read_texts(pc.replace_substring_regex(text, r"^([\d-]+|[\d:.]+)Z$", r"\1"), column)[0]
    unread = np.flatnonzero(flags(text.is_valid()) & flags(values.is_null()))
    rejects.add(unread, f'column "{path}" has text that is not a finite time of {column}. A string column takes any')
    return values
