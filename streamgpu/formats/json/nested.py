"""Fills the columns of one table from one chunk, and by a table of their own those of each list's elements."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamgpu.columns import convert
from streamgpu.columns.column import (
    WIDE_DIGITS,
    WORD_BYTES,
    ArrowColumn,
    Column,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
)
from streamgpu.columns.select import take_columns
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.host.spellings import placed
from streamgpu.formats.base import ListsTooLargeError, Rows, numbered
from streamgpu.formats.json import passes
from streamgpu.formats.json.lists import drop_repeated_keys, split_json_lists
from streamgpu.formats.json.reasons import describe
from streamgpu.formats.json.records import (
    BAD_COUNT,
    EMPTY_COUNT,
    HAS_NULLS,
    HAS_WALL_CLOCKS,
    decode_json,
    work_words,
)
from streamgpu.formats.json.staged import decode_staged
from streamgpu.formats.json.table import (
    READ_ESCAPED,
    READ_EXACT,
    READ_FLOAT,
    READ_SPELLING,
    ConstantText,
    FieldNode,
    JsonTable,
)
from streamgpu.formats.json.tokens import CAUSE_BITS, CAUSE_MASK, MAX_LENGTH, OUT_OF_RANGE, TOO_DEEP

MAX_LIST_BYTES = 256 << 20
"""What the columns of one list's elements may take. Each "{}" of three bytes takes a word in every one."""
NO_ROWS: Rows = np.empty(0, np.int64)

_USUAL_ELEMENT_BYTES = 32
"""A first guess. Shorter elements cost one more pass, the first time."""


@dataclass(slots=True)
class JsonInput:
    """A chunk's text, and what all the tables that decode it share."""

    host: pa.Buffer
    data: Buffer
    size: int
    """Of the text, less its padding."""
    stream: DeviceStream
    powers: ConstantText
    words: ConstantText
    element_bytes: dict[str, int] = field(default_factory=dict)
    """By a list's path, the least input that an element is expected to come with. A decoder keeps it between chunks."""
    room: int | None = None
    """The bytes that are left for the elements of lists, if the caller can come back with fewer records."""
    trusting: bool = True
    """Whether a list's text may go unchecked until its elements are decoded, which saves a pass over it."""
    unescaped: Buffer | None = None
    """As large as `data`. A string with escapes goes to the same place in it."""


class Decoding:
    """The columns of one table, filled from the values at some places of a chunk."""

    def __init__(
        self,
        table: JsonTable,
        source: JsonInput,
        rows: int,
        starts: Buffer | None,
        lengths: Buffer | None,
        max_bytes: int,
    ) -> None:
        """With no `starts`, a GPU finds the lines. If they are more than `rows`, all that it gives is their count."""
        stream, nodes = source.stream, len(table.nodes)
        self._table, self._source, self.rows, self._stream = table, source, rows, stream
        self._stride = rows + -rows % 8
        self._values = stream.allocate(table.row_words * self._stride * WORD_BYTES)
        self._valid = stream.allocate(nodes * self._stride)
        self._keep = stream.allocate(rows)
        self._placed: dict[int, tuple[Buffer, Buffer]] = {}
        self._lists: dict[int, tuple[Decoding, Buffer]] = {}
        self.bad_rows, self.reasons = NO_ROWS, None
        self.malformed = NO_ROWS
        """The rows that are not JSON."""
        self.misplaced_trust = False
        """Whether an element is not JSON. Only the complete parser can then say what is wrong with its record."""

        faults = self._run(starts, lengths, max_bytes)
        self.empty, self.is_whole = self._control[EMPTY_COUNT], self.rows <= rows
        if not self.is_whole:
            return
        if bad := self._control[BAD_COUNT]:
            pairs = stream.download_array(faults.slice(0, 2 * bad * WORD_BYTES)).reshape(bad, 2)
            self.malformed = np.sort(pairs[pairs[:, 1] & CAUSE_MASK >= TOO_DEEP, 0])
            self._add_bad(pairs[:, 0], describe(pairs[:, 1], table, max_bytes))
        if self._control[HAS_WALL_CLOCKS]:
            self._place_wall_clocks()
        for node in table.lists:
            self._decode_list(node)
        if len(self.bad_rows) > bad:
            keep = stream.download_array(self._keep, np.uint8).copy()
            keep[self.bad_rows] = 0
            self._keep = stream.upload(keep)

    @property
    def keep(self) -> Buffer | None:
        return self._keep if self.empty or len(self.bad_rows) else None

    def column(self, node: FieldNode) -> Column:
        values, flags = self._buffers(node)
        valid = flags if self._control[HAS_NULLS + node.index] else None
        if node.elements is not None:
            return self._list_column(node, valid)
        if pa.types.is_struct(node.plain):
            return StructColumn(node.type, {name: self.column(each) for name, each in node.fields.items()}, valid)
        if pa.types.is_decimal(node.plain) and node.words == 2:
            if node.plain.precision <= WIDE_DIGITS:
                return WideColumn(node.type, values, valid)
            wide = WideColumn(pa.decimal128(WIDE_DIGITS, node.plain.scale), values, valid)
            return ArrowColumn(convert.to_arrow(wide, self.rows, self._stream).cast(node.type, safe=False))
        owners = self._source.data, self._source.unescaped
        return WordColumn(node.type, values, valid, tuple(o for o in owners if o is not None and node.words == 2))

    def absent(self) -> Iterator[str]:
        """Yield the paths of the fields that no row has."""
        yield from (each.path for node in self._table.nodes for each in node.fields.values() if not self._has(each))
        for inner, _ in self._lists.values():
            yield from inner.absent()

    def probed(self) -> Iterator[tuple[str, Rows]]:
        """Yield the path of each key that the schema lacks, and the good rows that have a value under it."""
        found = [(node.path, self._valued(node)) for node in self._table.probes if self._has(node)]
        for inner, ranges in self._lists.values():
            found += [(path, np.unique(self._holders(ranges, elements))) for path, elements in inner.probed()]
        yield from ((path, np.setdiff1d(rows, self.bad_rows)) for path, rows in found)

    def new_keys(self) -> Iterator[tuple[str, str]]:
        """Yield a struct's path and a key of it that the table has no node for, for each struct that has one."""
        for path, node in self._table.others.items():
            if self._has(node):
                tokens = self._stream.download_array(self._buffers(node)[0], np.uint64)
                yield path, _key_before(self._source.host, int(tokens[tokens != 0][0]) >> 32)
        for inner, _ in self._lists.values():
            yield from inner.new_keys()

    def _run(self, starts: Buffer | None, lengths: Buffer | None, max_bytes: int) -> Buffer:
        stream, source, rows, nodes = self._stream, self._source, self.rows, len(self._table.nodes)
        line_count = HAS_NULLS + 2 * nodes
        control = stream.filled((line_count + 1) * WORD_BYTES)
        faults = stream.allocate(2 * rows * WORD_BYTES)
        table = (self._table.trusting_words if source.trusting else self._table.words).on(stream)
        outputs = self._stride, self._values, self._valid, self._keep, control, faults
        if stream.device.is_gpu:
            text, count = (source.data, source.size), control.slice(line_count * WORD_BYTES, WORD_BYTES)
            decode_staged(stream, text, rows, (starts, lengths), count, max_bytes, table, nodes, outputs)
        else:
            work = stream.allocate(work_words(nodes) * WORD_BYTES)
            stream.launch(decode_json, rows, source.data, rows, starts, lengths, max_bytes, table, work, *outputs)
        flags = self._control = stream.read(control)
        if starts is None:
            self.rows = flags[line_count]
            if self.rows > rows:
                return faults
            rows, self._keep = self.rows, self._keep.slice(0, self.rows)
        if any(flags[READ_FLOAT:HAS_NULLS]):
            given = source.data, rows, table, *outputs
            if flags[READ_FLOAT]:
                stream.launch(passes.read_json_floats, rows, *given, source.powers.on(stream))
            if flags[READ_SPELLING]:
                stream.launch(passes.read_json_spellings, rows, *given, source.words.on(stream))
            if flags[READ_EXACT]:
                stream.launch(passes.read_json_exact, rows, *given)
            if flags[READ_ESCAPED]:
                if source.unescaped is None:
                    source.unescaped = stream.allocate(source.data.size)
                stream.launch(passes.read_json_escapes, rows, *given, source.unescaped)
            self._control = stream.read(control)
        return faults

    def _has(self, node: FieldNode) -> bool:
        return bool(self._control[HAS_NULLS + len(self._table.nodes) + node.index])

    def _valued(self, node: FieldNode) -> Rows:
        return np.flatnonzero(self._stream.download_array(self._buffers(node)[1], np.uint8))

    def _add_bad(self, rows: Rows, reasons: pa.Array) -> None:
        """A row keeps the first reason that it was given."""
        if self.reasons is not None:
            rows, reasons = np.concatenate((self.bad_rows, rows)), pa.concat_arrays((self.reasons, reasons))
        self.bad_rows, first = np.unique(rows, return_index=True)
        self.reasons = reasons.take(first)

    def _buffers(self, node: FieldNode) -> tuple[Buffer, Buffer]:
        values = self._values.slice(node.place * self._stride * WORD_BYTES, node.words * self.rows * WORD_BYTES)
        return self._placed.get(node.index) or (values, self._valid.slice(node.index * self._stride, self.rows))

    def _place_wall_clocks(self) -> None:
        """A zone's rules are on the host."""
        stream = self._stream
        for node in self._table.local_times:
            values, valid = self._buffers(node)
            states = stream.download_array(valid, np.uint8)
            if len(rows := np.flatnonzero(states == passes.WALL_CLOCK_STATE)):
                ticks = stream.download_array(values).copy()
                ticks[rows], fits = placed(ticks[rows], node.plain)
                self._placed[node.index] = stream.upload(ticks), stream.upload((states != 0).view(np.uint8))
                if len(bad := rows[~fits]):
                    self._add_bad(
                        bad, describe(np.full(len(bad), node.index << CAUSE_BITS | OUT_OF_RANGE), self._table, 0)
                    )

    def _decode_list(self, node: FieldNode) -> None:
        """A bad element makes its row bad."""
        assert node.elements is not None
        stream, source, rows = self._stream, self._source, self.rows
        size = node.plain.list_size if pa.types.is_fixed_size_list(node.plain) else None
        most = MAX_LIST_BYTES // (node.elements.row_words * WORD_BYTES) if size is None else size
        ranges = stream.allocate(2 * rows * WORD_BYTES)
        room = source.data.size // source.element_bytes.get(node.path, _USUAL_ELEMENT_BYTES)
        while True:
            starts, lengths = (stream.allocate(room * WORD_BYTES) for _ in range(2))
            control = stream.filled(2 * WORD_BYTES)
            given = source.data, rows, *self._buffers(node), size or 0, most, int(source.trusting), ranges
            stream.launch(split_json_lists, rows, *given, room, starts, lengths, control)
            count, any_unfit = stream.read(control)
            if count <= room:
                break
            room, source.element_bytes[node.path] = count, max(1, source.data.size // (2 * count))
        if source.room is not None:
            source.room -= count * node.elements.row_words * WORD_BYTES
            if source.room < 0:
                raise ListsTooLargeError
        inner = Decoding(node.elements, source, count, starts, lengths, MAX_LENGTH)
        self._lists[node.index] = inner, ranges
        self.misplaced_trust |= bool(inner.misplaced_trust or inner.empty or len(inner.malformed) or any_unfit)
        if any_unfit:
            pairs = stream.download_array(ranges).reshape(rows, 2)
            unfit = np.flatnonzero(pairs[:, 0] < 0)
            kind = f"a vector of {size}" if size is not None else f"limited to {most} elements"
            self._add_bad(
                unfit, numbered(f'column "{node.path}" is {kind}, but the value has a length of ', pairs[unfit, 1])
            )
        if inner.reasons is not None:
            self._add_bad(self._holders(ranges, inner.bad_rows), inner.reasons)

    def _holders(self, ranges: Buffer, elements: Rows) -> Rows:
        """Return the row of each element."""
        pairs = self._stream.download_array(ranges).reshape(self.rows, 2)
        rows = np.flatnonzero((pairs[:, 0] >= 0) & (pairs[:, 1] > 0))
        rows = rows[np.argsort(pairs[rows, 0])]
        return rows[np.searchsorted(pairs[rows, 0], elements, "right") - 1]

    def _list_column(self, node: FieldNode, valid: Buffer | None) -> ListColumn:
        assert node.elements is not None
        (inner, ranges), stream = self._lists[node.index], self._stream
        elements, count = inner.column(node.elements.root), inner.rows
        key = next(iter(node.elements.root.fields.values())) if pa.types.is_map(node.plain) else None
        if key is not None and count > 1:
            is_text = key.words == 2 and not pa.types.is_decimal(key.plain)
            slots, dropped = stream.filled(2 * count * WORD_BYTES), stream.filled(WORD_BYTES)
            places = stream.allocate(count * WORD_BYTES)
            given = self.rows, ranges, inner._buffers(key)[0], key.words, int(is_text), inner._keep
            stream.launch(drop_repeated_keys, self.rows, *given, slots, places, dropped)
            if stream.read(dropped)[0]:
                elements = take_columns({"": elements}, places, count, stream)[""]
        return ListColumn(node.type, ranges, elements, valid)


def _key_before(host: pa.Buffer, value: int) -> str:
    """Return the key of the well-formed member whose value starts at `value`."""
    text = host[:value].to_pybytes()
    stop = start = text.rindex(b'"')
    while True:
        start = text.rindex(b'"', 0, start)
        if text[start - 1] != ord("\\"):  # An opening quote follows a brace, a comma or a space.
            key: str = json.loads(text[start : stop + 1])
            return key
