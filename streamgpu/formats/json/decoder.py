"""Decodes JSON records to columns on a device."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns import convert
from streamgpu.columns.batch import Batch
from streamgpu.columns.column import (
    WORD_BYTES,
    ArrowColumn,
    Column,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    is_wide,
)
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.expr.rows.spellings import vocabulary
from streamgpu.formats.base import MAX_RECORD_BYTES, Rows, value_bytes
from streamgpu.formats.json import passes
from streamgpu.formats.json.concatenated import split_lines
from streamgpu.formats.json.lines import end_lines_at_returns, find_lines, line_starts
from streamgpu.formats.json.lists import split_json_lists
from streamgpu.formats.json.nested import NO_ROWS, Decoding, JsonInput
from streamgpu.formats.json.numbers import powers_of_ten
from streamgpu.formats.json.records import decode_json
from streamgpu.formats.json.staged import STAGED_KERNELS
from streamgpu.formats.json.table import (
    MAX_NAME_BYTES,
    READ_EXACT,
    READ_FLOAT,
    READ_SPELLING,
    ConstantText,
    FieldNode,
    JsonTable,
)
from streamgpu.formats.json.tokens import MAX_LENGTH, MAX_START, NEWLINE, RETURN
from streamgpu.formats.replay import runner_for
from streamgpu.kernels.kernel import Kernel

PADDING = 128
"""How many bytes must follow the input in its buffer, since kernels read many at a time."""

_SPARSE_BYTES = 16 << 20
_SPARSE_GROWTH = 16
"""Empty lines are given no rows if the columns would take more than both: those bytes, and the input times this."""
_USUAL_PASSES = {
    READ_FLOAT: passes.read_json_floats,
    READ_SPELLING: passes.read_json_spellings,
    READ_EXACT: passes.read_json_exact,
}
_MOST_PROBES = 32
_SAMPLE_BYTES, _SAMPLED_CHUNK_BYTES = 4 << 10, 256 << 10
_SPARE_ROWS = 64
_SEVERAL_RECORDS = re.compile(rb"\0|\}\s*\{")


@dataclass(slots=True)
class JsonRows:
    """The result of decoding a chunk of JSON: its rows, and which of them were rejected."""

    batch: Batch
    """A row for each line or message, but see `lines`. Empty and bad ones are not kept."""
    empty: int
    bad_rows: Rows
    """In ascending order."""
    reasons: pa.Array | None
    """A string for each of `bad_rows`."""
    payloads: Callable[[Rows], pa.Array]
    """The bytes of any rows, less the line ending, as a binary array. It uses no stream, so any thread may call it."""
    lines: Rows | None = None
    """The line of each row, from 0, if empty lines were left out or a line has several records."""
    left_out: int = 0
    """How many more lines there are than rows. It may be negative."""
    unknown_keys: dict[str, Rows] = field(default_factory=dict)
    """For the path of each key that the `known` schema lacks, the good rows that have a value there, in order.

    Once 32 keys have been met, the others of an object are together under the name "*".
    """
    absent: frozenset[str] = frozenset()
    """The paths of the wanted fields that no row has, not even as null. Only with `notes_absent`."""


@dataclass(slots=True)
class _LinePayloads:
    """The bytes of a chunk's lines. They are seldom asked for, so the lines are only then found again, on the host."""

    host: pa.Buffer
    size: int

    def spans(self, wanted: Rows) -> tuple[Rows, Rows]:
        bounds = HOST.download_array(line_starts(self.host, self.size, HOST)[0])
        first, end = bounds[wanted], bounds[wanted + 1] - 1
        end -= (end > first) & (np.frombuffer(self.host, np.uint8)[end - 1] == RETURN)
        return first, end - first

    def __call__(self, wanted: Rows) -> pa.Array:
        return gather(self.host, *self.spans(wanted))


@dataclass(slots=True)
class _MessagePayloads:
    """The bytes of a chunk's messages."""

    host: pa.Buffer
    starts: Rows
    lengths: Rows

    def __call__(self, wanted: Rows) -> pa.Array:
        return gather(self.host, self.starts[wanted], np.maximum(self.lengths[wanted], 0))


def check_schema(schema: pa.Schema) -> None:
    """Raise TopologyError if JSON cannot fill one of the columns."""
    JsonTable(pa.struct(schema))


class JsonDecoder:
    """One task's decoder of JSON records.

    `data` is host memory from `stream.staging`, with `PADDING` bytes to spare after `size`. Given `room`, a call raises
    ListsTooLargeError if the elements of lists would take more bytes than that.
    """

    def __init__(
        self,
        schema: pa.Schema,
        *,
        max_record_bytes: int = MAX_RECORD_BYTES,
        inferred: bool = False,
        known: pa.Schema | None = None,
        notes_absent: bool = False,
        returns_end_lines: bool = False,
    ) -> None:
        """Nobody chose an `inferred` schema's types, so they refuse a value that they would alter.

        `known` is `schema` with the fields that are not wanted. Give it to learn of keys that it lacks.
        With `returns_end_lines`, a lone return is no white space: `decode_lines` writes a newline in its place.
        """
        if not 0 < max_record_bytes <= MAX_LENGTH:
            raise mistake(f"max_record_bytes={max_record_bytes} must be more than 0 and less than 512 MiB.")
        self._probed: dict[str, list[str]] = {}
        self._watches = self._must_sample = known is not None
        self._notes_absent = notes_absent
        self._make_table = functools.partial(
            JsonTable,
            pa.struct(schema),
            inferred=inferred,
            known=None if known is None else pa.struct(known),
            probed=self._probed,
        )
        self._table = self._make_table()
        self._constants = ConstantText(powers_of_ten()), ConstantText(vocabulary())
        self._element_bytes: dict[str, int] = {}
        self._max_record_bytes, self._returns_end_lines = max_record_bytes, returns_end_lines
        self._line_bytes = 0
        """The mean in the last chunk."""

    def kernels(self, on_gpu: bool) -> list[Kernel]:
        """Those that ordinary input launches on the stream. The rest are compiled if they are ever needed."""
        usual = [*STAGED_KERNELS] if on_gpu else [decode_json, find_lines]
        usual += [_USUAL_PASSES[action] for action in sorted(self._table.passes)]
        return [*usual, split_json_lists] if self._table.lists else usual

    def decode_lines(self, data: pa.Buffer, size: int, stream: DeviceStream, room: int | None = None) -> JsonRows:
        """Return a row for each record of `data[:size]`. If it ends with no newline, one is written in the padding."""
        if size == 0:
            return self.decode_messages(data, size, NO_ROWS, NO_ROWS, stream)
        host = _padded(data, size)
        if self._returns_end_lines and stream.device.is_gpu:
            end_lines_at_returns(host, size)
        if host[size - 1] != NEWLINE:
            ctypes.memset(host.address + size, NEWLINE, 1)  # Arrow marks a slice read-only.
            size += 1
        if self._must_sample and size > _SAMPLED_CHUNK_BYTES:
            self._must_sample = False
            self._sample(host.slice(0, _SAMPLE_BYTES + PADDING), stream)
        runner, most_rows = runner_for(stream), self._most_rows(host, size) if stream.device.is_gpu else None
        given = _LinePayloads(host, size), runner.upload(host), most_rows, room, self._table, self._element_bytes
        decoded = runner.run(self._decode_lines, size, *given)
        self._line_bytes = size // (decoded.batch.rows + decoded.left_out)
        return decoded

    def _sample(self, head: pa.Buffer, stream: DeviceStream) -> None:
        """Each new key costs a decoding, so the usual ones are found in the first few lines."""
        if rows := _newlines(head, _SAMPLE_BYTES):
            uploaded = stream.upload(head)
            starts = None if stream.device.is_gpu else line_starts(uploaded, _SAMPLE_BYTES, stream)[0]
            self._decode(head, uploaded, _SAMPLE_BYTES, rows, starts, None, stream, None, {})

    def _most_rows(self, host: pa.Buffer, size: int) -> int:
        """Guess how many rows a GPU must have room for, since it counts the lines only as it decodes them."""
        line_bytes = self._line_bytes or min(size, _SAMPLE_BYTES) // max(_newlines(host, min(size, _SAMPLE_BYTES)), 1)
        affordable = max(_SPARSE_BYTES, _SPARSE_GROWTH * size) // (self._table.row_words * WORD_BYTES)
        return max(min(5 * size // (4 * line_bytes) + _SPARE_ROWS, affordable), 1)

    def decode_messages(
        self, data: pa.Buffer, size: int, starts: Rows, lengths: Rows, stream: DeviceStream, room: int | None = None
    ) -> JsonRows:
        """Return a row for each message within `data[:size]`. One whose length is 0 or -1 is empty."""
        host, runner = _padded(data, size), runner_for(stream)
        places = runner.upload(pa.py_buffer(np.concatenate((starts, lengths), dtype=np.int64)))
        given = _MessagePayloads(host, starts, lengths), runner.upload(host), places, room
        return runner.run(self._decode_messages, size + places.size, *given, self._table, self._element_bytes)

    def _decode_lines(
        self,
        stream: DeviceStream,
        payloads: _LinePayloads,
        uploaded: Buffer,
        most_rows: int | None,
        room: int | None,
        table: JsonTable,
        element_bytes: dict[str, int],
    ) -> JsonRows:
        """This is recorded, so the table and the guesses, which may change, are among its inputs."""
        host, size = payloads.host, payloads.size
        if most_rows is None:
            decoding, (starts, rows) = None, line_starts(uploaded, size, stream, self._returns_end_lines)
        else:
            decoding = self._decode(host, uploaded, size, most_rows, None, None, stream, room, element_bytes)
            starts, rows = None, decoding.rows
        # Each line is a row in every column, so newlines alone would take many times their own size.
        if size <= 2 * rows and size == rows + host.slice(0, size).to_pybytes().count(b"\r\n"):
            zeros = stream.filled(2 * rows * WORD_BYTES)
            columns = {name: _nulls(node, rows, zeros) for name, node in self._table.root.fields.items()}
            batch, absent = (
                Batch(rows, columns, zeros.slice(0, rows)),
                frozenset(_paths(self._table) if self._notes_absent else ()),
            )
            return JsonRows(batch, rows, NO_ROWS, None, payloads, absent=absent)
        column_bytes = rows * table.row_words * WORD_BYTES
        if (column_bytes > _SPARSE_BYTES) & (column_bytes > _SPARSE_GROWTH * size):  # One check for every size.
            return self._decode_records(host, payloads.spans(np.arange(rows)), stream, room)
        if decoding is None or not decoding.is_whole:
            decoding = self._decode(host, uploaded, size, rows, starts, None, stream, room, element_bytes)
        if len(decoding.malformed) and _SEVERAL_RECORDS.search(
            value_bytes(payloads(decoding.malformed).cast(pa.large_binary()))
        ):
            return self._decode_records(host, payloads.spans(np.arange(rows)), stream, room)
        return self._result(decoding, rows, payloads)

    def _decode_messages(
        self,
        stream: DeviceStream,
        payloads: _MessagePayloads,
        uploaded: Buffer,
        places: Buffer,
        room: int | None,
        table: JsonTable,
        element_bytes: dict[str, int],
    ) -> JsonRows:
        half = places.size // 2
        rows, halves = half // WORD_BYTES, (places.slice(0, half), places.slice(half, half))
        size = uploaded.size - PADDING
        decoding = self._decode(payloads.host, uploaded, size, rows, *halves, stream, room, element_bytes)
        return self._result(decoding, rows, payloads)

    def _decode_records(
        self, host: pa.Buffer, spans: tuple[Rows, Rows], stream: DeviceStream, room: int | None
    ) -> JsonRows:
        """Return a row for each record on the lines, which have these starts and lengths. Blank lines have none."""
        starts, lengths = spans
        overlong = lengths > self._max_record_bytes  # Perhaps only its start is here.
        lines, firsts, sizes = split_lines(host, starts, starts + lengths * ~overlong)
        kept = (sizes > 0) | overlong[lines]
        lines, firsts, sizes = lines[kept], firsts[kept], sizes[kept]
        # A line that is one record stays whole, so that its payload and reason do not depend on the other lines.
        whole = (np.bincount(lines, minlength=len(starts)) == 1)[lines]
        size, ends = host.size - PADDING, (starts + lengths)[lines]
        nuls = np.flatnonzero(np.frombuffer(host, np.uint8, size) == 0)
        whole &= np.searchsorted(nuls, starts[lines]) == np.searchsorted(nuls, firsts)
        whole &= np.searchsorted(nuls, firsts + sizes) == np.searchsorted(nuls, ends)
        whole |= overlong[lines]
        firsts, sizes = np.where(whole, starts[lines], firsts), np.where(whole, lengths[lines], sizes)
        rows = self.decode_messages(host, size, firsts, sizes, stream, room)
        rows.lines, rows.left_out = lines, len(starts) - len(lines)
        return rows

    def _decode(
        self,
        host: pa.Buffer,
        data: Buffer,
        size: int,
        rows: int,
        starts: Buffer | None,
        lengths: Buffer | None,
        stream: DeviceStream,
        room: int | None,
        element_bytes: dict[str, int],
    ) -> Decoding:
        """Decode again if a list was not what it seemed, or there is a new key to count."""
        source = JsonInput(host, data, size, stream, *self._constants, element_bytes)
        while True:
            source.room = room
            decoding = Decoding(self._table, source, rows, starts, lengths, self._max_record_bytes)
            if decoding.misplaced_trust and source.trusting and not stream.device.is_gpu:
                source.trusting = False
            elif not (self._watches and decoding.is_whole and self._add_probes(decoding)):
                return decoding

    def _add_probes(self, decoding: Decoding) -> bool:
        before = count = sum(map(len, self._probed.values()))
        for path, key in decoding.new_keys() if count < _MOST_PROBES else ():
            name = key.encode(errors="replace")
            # A key with half a surrogate pair, or a very long one, can be no node's name.
            if name.decode() == key and len(name) <= MAX_NAME_BYTES and key not in self._probed.get(path, ()):
                self._probed.setdefault(path, []).append(key)
                count += 1
        if count > before:
            self._table = self._make_table()
        return count > before

    def _result(self, decoding: Decoding, rows: int, payloads: Callable[[Rows], pa.Array]) -> JsonRows:
        unknown = {path: found for path, found in decoding.probed() if len(found)} if self._watches else {}
        absent = frozenset(decoding.absent() if self._notes_absent else ())
        columns = {name: decoding.column(node) for name, node in self._table.root.fields.items()}
        batch = Batch(rows, columns, decoding.keep)
        return JsonRows(batch, decoding.empty, decoding.bad_rows, decoding.reasons, payloads, None, 0, unknown, absent)


def check_type(type: pa.DataType) -> None:
    """Raise TopologyError if `decode_texts` cannot fill the type."""
    _table_of(type)


def decode_texts(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Decode each text as one JSON value of any type, on the host. A null or bad text gives null."""
    texts = texts.cast(pa.large_binary()).fill_null(b"")
    if not (size := texts.total_values_length):
        return pa.nulls(len(texts), type)
    host = _padded(pa.py_buffer(b"".join((value_bytes(texts), bytes(PADDING)))), size)
    lengths = np.asarray(pc.binary_length(texts))
    places = HOST.upload(np.cumsum(lengths) - lengths), HOST.upload(lengths)
    source = JsonInput(host, host, size, HOST, ConstantText(powers_of_ten()), ConstantText(vocabulary()))
    source.trusting, table = False, _table_of(type)
    decoding = Decoding(table, source, len(texts), *places, MAX_LENGTH)
    values = Batch(len(texts), {"": decoding.column(table.root)}, decoding.keep).to_arrow(HOST).column(0)
    if decoding.keep is None:
        return values
    good = HOST.download_array(decoding.keep, np.uint8) != 0
    return values.take(pa.array(np.cumsum(good) - 1, mask=~good))


@functools.lru_cache(64)
def _table_of(type: pa.DataType) -> JsonTable:
    return JsonTable(type, "")


def _paths(table: JsonTable) -> Iterator[str]:
    for node in table.nodes:
        yield from (each.path for each in node.fields.values())
        yield from () if node.elements is None else _paths(node.elements)


def _nulls(node: FieldNode, rows: int, zeros: Buffer) -> Column:
    valid, values = zeros.slice(0, rows), zeros.slice(0, node.words * rows * WORD_BYTES)
    if node.elements is not None:
        return ListColumn(node.type, zeros, _nulls(node.elements.root, 0, zeros), valid)
    if pa.types.is_struct(node.plain):
        return StructColumn(node.type, {name: _nulls(each, rows, zeros) for name, each in node.fields.items()}, valid)
    if pa.types.is_decimal(node.plain) and node.words == 2:
        return WideColumn(node.type, values, valid) if is_wide(node.type) else ArrowColumn(pa.nulls(rows, node.type))
    return WordColumn(node.type, values, valid)


def _newlines(host: pa.Buffer, size: int) -> int:
    return bytes(host.slice(0, size)).count(NEWLINE)


def _padded(data: pa.Buffer, size: int) -> pa.Buffer:
    if size >= MAX_START:
        raise DataError(f"a chunk of JSON has {size} bytes, and the most is 4 GiB")
    return data.slice(0, size + PADDING)


def gather(host: pa.Buffer, starts: Rows, lengths: Rows) -> pa.Array:
    """Copy ranges of `host` into a binary array."""
    views = np.column_stack((starts + host.address, lengths))
    return convert.to_arrow(WordColumn(pa.binary(), HOST.upload(views)), len(starts), HOST)
