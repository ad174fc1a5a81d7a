"""Compiles a writer's schema, a reader's and the wanted columns into the Avro kernel's table of steps."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS, WORD_BYTES, WORD_DIGITS, Kind, kind_of
from streamgpu.core.time import DAY_SECONDS
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.avro import read
from streamgpu.formats.avro.resolution import (
    PROMOTIONS,
    Reader,
    counterpart,
    encode_default,
    match_fields,
    same_name,
)
from streamgpu.formats.avro.schema import NO_DEFAULT, PRIMITIVES, Type, row_type
from streamgpu.formats.fit import fits, is_list, mismatch
from streamgpu.formats.json.table import TICKS, ConstantText
from streamgpu.formats.messages import NO_SHARED_FIELD, Authority, SchemaError
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Longs, signed, thread_count, thread_index

types = pa.types

_STEPS_PER_BYTE = 64
_MAP_KEY = Type("string", pa.string(), "string")
_SIZED = {"boolean": (read.BOOLEAN, 1), "float": (read.FLOAT, 4), "double": (read.DOUBLE, 8)}
_FAULTS = {
    read.CUT_SHORT: "the message ends within {}, or gives it a wrong length",
    read.LONG_VARINT: "{} has an integer of over 64 bits",
    read.OUT_OF_RANGE: "{} has a value or an index that is out of range",
    read.NOT_UTF8: "{} is not UTF-8",
    read.LEFT_OVER: "the message goes on after its record ends",
    read.TOO_DEEP: "{} is nested too deeply",
    read.TOO_MANY: "the message claims too many values for its size",
}


@dataclass(frozen=True)
class ValueForm:
    """The form in which the kernel stores a value. The host converts any form that is not its column's type."""

    type: pa.DataType
    scale: int | None = None
    """Set if the value is the bytes of a decimal's unscaled integer."""
    rounds: bool = False
    """Whether the value is an integer that the reader's schema promotes to a float."""

    @property
    def words(self) -> int:
        if types.is_decimal(self.type):
            return 1 if self.type.precision <= WORD_DIGITS else 2
        return 0 if types.is_struct(self.type) else 1 if kind_of(self.type) in (Kind.INT, Kind.FLOAT) else 2


@dataclass
class AvroSlot:
    """A wanted column, a struct's field or a list's elements."""

    type: pa.DataType
    declared: pa.DataType
    """`type` before unused fields were pruned. What a message means must not depend on which fields are used."""
    path: str
    level: int
    fields: dict[str, "AvroSlot"] = field(default_factory=dict)
    elements: "AvroSlot | None" = None
    outputs: dict[ValueForm, int] = field(default_factory=dict)
    """A union's branches may fill one slot in several forms."""
    nullable: bool = False


@kernel
def address_outputs(count: int, words: Longs, which: Longs, addresses: Longs, table: Longs) -> None:
    """Copy a table's words, with one of the `addresses` in place of each for which `which` is not negative."""
    for at in range(thread_index(), count, thread_count()):
        table[at] = addresses[which[at]] if which[at] >= 0 else words[at]


class AvroTable:
    """The table of steps that the Avro kernel follows. Steps are made last to first, so each step knows the next."""

    def __init__(
        self,
        writer: Type,
        wanted: pa.Schema,
        declared: pa.Schema | None = None,
        reader: Reader | None = None,
        *,
        checks_values: bool = True,
    ) -> None:
        """Raises SchemaError. Without `checks_values` the steps only find where a record ends."""
        self.outputs: list[tuple[int, int]] = []
        """The level of each output, and the words in each of its rows."""
        self.levels = 0
        self.row_bytes = [0]
        """What each row of each level takes once it is decoded, whether or not it has values."""
        self._authority = Authority.HINT if reader is None else reader.authority
        self._checks_values, self._has_declared = checks_values, declared is not None
        self._words = [0] * read.HEADER_WORDS
        self._words[read.STEPS_PER_BYTE] = _STEPS_PER_BYTE
        self._labels = {0: ""}
        self._stores: list[tuple[int, int]] = []
        """Each step that stores a value, and its output."""
        self._routines: dict[Type, int] = {}
        declared = wanted if declared is None else declared
        try:
            self.root = self._slot(pa.struct(wanted), pa.struct(declared), "", 0)
            rows, read_as = row_type(writer, declared), None if reader is None else row_type(reader.type, declared)
            self._words[read.FIRST_STEP] = self._rows(rows, read_as, self._step(read.RETURN, 0, ""))
        except RecursionError:
            raise SchemaError("is nested too deeply") from None
        self._words[read.LEVELS] = self.levels
        words = np.array([*self._words, 0], np.int64)  # The kernel reads 8 bytes at a time.
        addresses = np.full(len(words), -1, np.int64)
        for step, output in self._stores:
            addresses[[step + read.VALUES, step + read.FLAGS]] = 2 * output, 2 * output + 1
        self.words = ConstantText(words)
        """The table as it stores nothing."""
        self._addresses, self._word_count = ConstantText(addresses), len(words)

    def storing_in(self, addresses: Sequence[int], stream: DeviceStream) -> Buffer:
        """Return the table for one chunk, given the address of each output's values and then of its flags."""
        count, table = self._word_count, stream.allocate(self._word_count * WORD_BYTES)
        given = self.words.on(stream), self._addresses.on(stream), stream.write(addresses)
        stream.launch(address_outputs, count, count, *given, table)
        return table

    def describe(self, fault: int) -> str:
        step, kind = divmod(fault, read.FAULTS)
        label = self._labels[step]
        return label if kind == read.REFUSED else "malformed Avro: " + _FAULTS[kind].format(f'field "{label}"')

    def _slot(self, type: pa.DataType, declared: pa.DataType, path: str, level: int) -> AvroSlot:
        slot = AvroSlot(type, declared, path, level)
        self.row_bytes[level] += 1 + ValueForm(type).words * WORD_BYTES
        for member in type if types.is_struct(type) else ():
            whole = declared.field(member.name).type
            slot.fields[member.name] = self._slot(member.type, whole, _inside(path, member.name), level)
        if is_list(type) or types.is_map(type):
            self.levels += 1
            self.row_bytes.append(0)
            slot.elements = self._slot(type.field(0).type, declared.field(0).type, path + "[]", self.levels)
        return slot

    def _output(self, slot: AvroSlot, form: ValueForm, nullable: bool) -> tuple[int, int, int]:
        """Return the output for a slot's values of one form, the words in each, and its level."""
        slot.nullable |= nullable
        if form not in slot.outputs:
            slot.outputs[form] = len(self.outputs)
            self.outputs.append((slot.level, form.words))
        return slot.outputs[form], form.words, slot.level

    def _step(
        self,
        action: int,
        after: int,
        label: str,
        output: tuple[int, int, int] | None = None,
        *,
        low: int = 0,
        high: int = 0,
        detail: int = 0,
        factor: int = 1,
    ) -> int:
        step = len(self._words)
        index, words, level = output or (0, 0, 0)
        self._words += [action, after, 0, 0, words, level, low, high, detail, factor]
        self._stores += [(step, index)] * (output is not None)
        self._labels[step] = label
        return step

    def _refuse(self, reason: str) -> int:
        return self._step(read.REFUSE, 0, reason)

    def _text(self, text: bytes) -> int:
        """Put bytes in the table, and return their offset."""
        offset = len(self._words) * WORD_BYTES
        self._words += np.frombuffer(text + bytes(-len(text) % WORD_BYTES), np.int64).tolist()
        return offset

    def _branches(self, steps: list[int], path: str) -> int:
        self._words += steps
        return self._step(read.UNION, 0, path, high=len(steps) - 1, detail=len(self._words) - len(steps))

    def _rows(self, type: Type, reader: Type | None, after: int) -> int:
        """Return the first step for a whole message, which is a record or a union of records."""
        if type.kind != "union":
            return self._record(type, counterpart(type, reader), self.root, after, False)
        steps = []
        for branch in type.within:
            read_as = counterpart(branch, reader)
            if branch.kind == "null":
                self.root.nullable = True
                steps.append(after)
            elif read_as is None and self._authority is Authority.GIVEN:
                steps.append(self._refuse(f"the message is a {branch.name}, which the reader's schema lacks"))
            elif self._has_declared and not self._matched(branch, read_as, self.root):
                steps.append(self._refuse(f"the message is a {branch.name}, which {NO_SHARED_FIELD}"))
            else:
                steps.append(self._struct(self.root, self._record(branch, read_as, self.root, after, True), False))
        return self._branches(steps, "")

    def _value(
        self, type: Type, reader: Type | None, slot: AvroSlot | None, path: str, after: int, nullable: bool = False
    ) -> int:
        """Return the first of the steps that read a value of `type`, into `slot` if there is one."""
        if type.kind != "union":
            return self._branch(type, None, reader, slot, path, after, nullable)
        nullable = nullable or len(type.within) > 1
        steps = [self._branch(each, type, reader, slot, path, after, nullable) for each in type.within]
        return self._branches(steps, path)

    def _branch(
        self,
        type: Type,
        union: Type | None,
        reader: Type | None,
        slot: AvroSlot | None,
        path: str,
        after: int,
        nullable: bool,
    ) -> int:
        """`type` is no union, but may be a branch of one. Its slot may be a struct with a field for each branch."""
        if slot is None:
            return self._unwanted(type, path, after)
        read_as = counterpart(type, reader)
        if reader is not None and read_as is None and self._authority is Authority.GIVEN:
            return self._refuse(f'field "{path}" is an Avro {type.name}, which the reader\'s schema does not take')
        if type.kind == "null":
            slot.nullable = True
            return after
        if not types.is_struct(slot.type):
            return self._stored(type, read_as, slot, after, nullable)
        several = any(each is not None and len(each.choices) > 1 for each in (union, reader))
        names = [*_branch_name(read_as, reader), *_branch_name(type, union), type.short_name]
        names += PROMOTIONS.get(type.kind, ())
        name = next((name for name in names if name in slot.declared.names and name not in type.fields), None)
        if name is not None and (several or not self._matched(type, read_as, slot)):
            chosen = self._branch(type, None, read_as, slot.fields.get(name), _inside(path, name), after, True)
            return self._struct(slot, chosen, nullable)
        if type.kind != "record" or (several and self._has_declared and not self._matched(type, read_as, slot)):
            return self._refuse(mismatch(path, f"an Avro {type.name}", slot.declared))
        return self._struct(slot, self._record(type, read_as, slot, after, nullable), nullable)

    def _struct(self, slot: AvroSlot, after: int, nullable: bool) -> int:
        return self._step(read.STRUCT, after, slot.path, self._output(slot, ValueForm(slot.type), nullable))

    def _matched(self, type: Type, reader: Type | None, slot: AvroSlot) -> dict[str, str]:
        return match_fields(type, reader, slot.declared.names, self._authority is not Authority.HINT)

    def _record(self, type: Type, reader: Type | None, slot: AvroSlot, after: int, nullable: bool) -> int:
        matched, members = self._matched(type, reader, slot), {} if reader is None else reader.fields
        for name in (name for name in slot.fields if name not in matched.values()):
            if reader is not None and name in members:
                after = self._default(type, reader, name, slot.fields[name], after, nullable)
        for name, member in reversed(type.fields.items()):
            column = matched.get(name)
            inner = None if column is None else slot.fields.get(column)
            path = _inside(slot.path, name) if inner is None else inner.path
            after = self._value(member, members.get(column or ""), inner, path, after, nullable)
        return after

    def _default(self, written: Type, reader: Type, name: str, slot: AvroSlot, after: int, nullable: bool) -> int:
        """Return the first step for a field that only the reader has. The kernel reads its default as it would data."""
        type, default = reader.fields[name], reader.defaults.get(name, NO_DEFAULT)
        encoded = None if default is NO_DEFAULT else encode_default(type, default)
        if self._authority is Authority.HINT and (encoded is None or not same_name(written, reader)):
            return after
        if encoded is None:
            return self._refuse(f'the message has no field "{slot.path}", and the reader\'s schema has no default')
        if default is None:
            slot.nullable = True
            return after
        before, end = len(self._words), self._step(read.END_DEFAULT, after, slot.path)
        value = self._value(type, type, slot, slot.path, end, nullable)
        # A default takes steps, but none of the message's bytes.
        steps = (len(self._words) - before) // read.STEP_WORDS
        self._words[read.STEPS_PER_BYTE] += (steps + read.ELEMENT_STEPS) * len(encoded) if slot.type.num_fields else 4
        return self._step(read.BEGIN_DEFAULT, value, slot.path, high=len(encoded), detail=self._text(encoded))

    def _unwanted(self, type: Type, path: str, after: int) -> int:
        if type.kind == "null":
            return after
        if type.kind == "record":
            return self._step(read.CALL, after, path, detail=self._routine(type, path))
        if type.kind in ("array", "map"):
            return self._blocks(type, None, None, path, after)
        if self._checks_values:
            return self._leaf(type, None, None, path, after)
        if type.kind in ("int", "long", "enum"):
            return self._step(read.INTEGER, after, path, low=INT_MIN, high=INT_MAX)
        return self._step(read.BYTES, after, path, detail=_SIZED.get(type.kind, (0, type.size))[1])

    def _routine(self, type: Type, path: str) -> int:
        """A record that is only checked has one set of steps for all its uses, among which may be its own fields."""
        if type not in self._routines:
            entry = self._routines[type] = self._step(read.STRUCT, 0, path)
            after = self._step(read.RETURN, 0, path)
            for name, member in reversed(type.fields.items()):
                after = self._value(member, None, None, _inside(path, name), after)
            self._words[entry + read.NEXT] = after
        return self._routines[type]

    def _stored(self, type: Type, reader: Type | None, slot: AvroSlot, after: int, nullable: bool) -> int:
        """Return the first step for a value whose slot is no struct."""
        path = slot.path
        if slot.elements is not None and type.kind == ("map" if types.is_map(slot.type) else "array"):
            output, level = self._output(slot, ValueForm(slot.type), nullable), slot.elements.level
            size = slot.type.list_size if types.is_fixed_size_list(slot.type) else None
            low, high = (0, INT_MAX) if size is None else (size, size)
            label = mismatch(path, "an array of another length", slot.type)
            close = self._step(read.CLOSE_LIST, after, label, output, low=low, high=high, detail=level)
            blocks = self._blocks(type, reader, slot.elements, path, close)
            return self._step(read.OPEN_LIST, blocks, path, output, detail=level)
        if reader is not None and self._authority is not Authority.HINT and _adds_meaning(type, reader):
            type = dataclasses.replace(type, arrow=reader.arrow, precision=reader.precision)
        if (form := self._form(type, reader, slot.type)) is None:
            return self._refuse(mismatch(path, f"an Avro {type.kind}", slot.type))
        return self._leaf(type, reader, (form, self._output(slot, form, nullable)), path, after)

    def _blocks(self, type: Type, reader: Type | None, slot: AvroSlot | None, path: str, after: int) -> int:
        block = self._step(read.BLOCK, after, path, low=-INT_MAX, high=INT_MAX)
        item = item_end = self._step(read.ITEM, block, path)
        key, value = slot.fields.values() if slot is not None and type.kind == "map" else (None, slot)
        item = self._value(type.within[0], reader and reader.within[0], value, path + "[]", item)
        if type.kind == "map":
            item = self._value(_MAP_KEY, None, key, path, item)
            item = item if slot is None else self._struct(slot, item, False)
        if slot is not None:
            item = self._step(read.ELEMENT, item, path, detail=slot.level)
        self._words[block + read.DETAIL] = self._words[item_end + read.DETAIL] = item
        return block

    def _form(self, type: Type, reader: Type | None, column: pa.DataType) -> ValueForm | None:
        """Return None if the column can hold no value of the type."""
        if (source := type.arrow) is None:
            return None
        if type.precision and kind_of(column) is Kind.STRING:
            is_text = column in (pa.string(), pa.large_string())
            return ValueForm(pa.binary(), source.scale if is_text else None)
        if not fits(source, column):
            return None
        if type.precision:
            in_kernel = types.is_decimal(column) and column.precision <= WIDE_DIGITS
            in_kernel = in_kernel and 0 <= column.scale - source.scale <= WORD_DIGITS
            return ValueForm(column) if in_kernel else ValueForm(pa.binary(), source.scale)
        promoted = reader is not None and reader.kind in ("float", "double") and types.is_integer(source)
        return ValueForm(column) if _factor(source, column) else ValueForm(source, rounds=promoted)

    def _leaf(
        self,
        type: Type,
        reader: Type | None,
        stored: tuple[ValueForm, tuple[int, int, int]] | None,
        path: str,
        after: int,
    ) -> int:
        assert type.arrow is not None
        form, output = stored or (ValueForm(type.arrow), None)
        if type.kind in ("int", "long"):
            factor, (low, high), (least, most) = _factor(type.arrow, form.type), _range(type.arrow), _range(form.type)
            low, high = max(low, -(-least // factor)), min(high, most // factor)
            return self._step(read.INTEGER, after, path, output, low=low, high=high, factor=factor)
        if type.kind == "enum":
            symbols = self._symbols(type, reader, path)
            return self._step(read.ENUM, after, path, output, high=len(type.symbols) - 1, detail=symbols)
        if types.is_decimal(form.type) and (output is not None or type.precision <= WIDE_DIGITS):
            shift = form.type.scale - type.arrow.scale
            high, low = divmod(10 ** max(0, min(type.precision, form.type.precision - shift)), 1 << 64)
            settings = {"low": signed(low), "high": high, "detail": type.size, "factor": 10**shift}
            return self._step(read.DECIMAL, after, path, output, **settings)
        is_text = type.kind == "string" or form.type in (pa.string(), pa.large_string())
        action, size = _SIZED.get(type.kind, (read.STRING if is_text else read.BYTES, type.size))
        return self._step(action, after, path, output, detail=size)

    def _symbols(self, type: Type, reader: Type | None, path: str) -> int:
        """Return where the offset and the length of each symbol's text are, as the reader has it."""
        views: list[int] = []
        for symbol in type.symbols:
            if reader is not None and self._authority is not Authority.HINT and symbol not in reader.symbols:
                if reader.fallback is None and self._authority is Authority.GIVEN:
                    views += [self._refuse(f'field "{path}" is {symbol}, which the reader\'s enum lacks'), -1]
                    continue
                symbol = reader.fallback or symbol
            views += [self._text(text := symbol.encode()), len(text)]
        self._words += views
        return len(self._words) - len(views)


def _inside(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _branch_name(branch: Type | None, union: Type | None) -> list[str]:
    return [name for name, each in union.choices.items() if each is branch] if union is not None else []


def _adds_meaning(written: Type, reader: Type) -> bool:
    """Whether the reader gives a logical type to a value that was written with none."""
    beneath = PRIMITIVES.get(written.kind, pa.binary())
    return written.kind == reader.kind != "enum" and written.arrow == beneath != reader.arrow


def _factor(source: pa.DataType, target: pa.DataType) -> int:
    """Return what the words of a value that fits are multiplied by, or 0 if the kernel cannot convert them."""
    if types.is_integer(source):
        return int(kind_of(target) is Kind.INT and not types.is_dictionary(target))
    if (types.is_timestamp(source) and types.is_timestamp(target)) or (types.is_time(source) and types.is_time(target)):
        return TICKS[target.unit] // TICKS[source.unit]
    is_bytes = kind_of(source) is Kind.STRING and kind_of(target) is Kind.STRING
    if is_bytes and (source == pa.string() or not (types.is_dictionary(target) or target == pa.string_view())):
        return 1
    return int(source == target or (source, target) == (pa.float32(), pa.float64()))


def _range(type: pa.DataType) -> tuple[int, int]:
    if types.is_time(type):
        return 0, DAY_SECONDS * TICKS[type.unit] - 1
    if types.is_unsigned_integer(type):
        return 0, min((1 << type.bit_width) - 1, INT_MAX)
    return INT_MIN >> 64 - type.bit_width, INT_MAX >> 64 - type.bit_width
