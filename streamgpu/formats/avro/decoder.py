"""Decodes Avro messages of one writer's schema: launches the kernel, and makes columns of what it has stored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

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
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.avro.read import decode_avro
from streamgpu.formats.avro.resolution import Reader, check_shares_field
from streamgpu.formats.avro.schema import Type
from streamgpu.formats.avro.table import AvroSlot, AvroTable, ValueForm, address_outputs
from streamgpu.formats.base import ListsTooLargeError, Rows
from streamgpu.formats.fit import fit
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.json.nested import MAX_LIST_BYTES
from streamgpu.formats.messages import ABSENT, MessageDecoder, Messages, Values, screen
from streamgpu.formats.rejects import Rejects
from streamgpu.formats.replay import runner_for
from streamgpu.formats.unscaled import from_unscaled
from streamgpu.kernels.kernel import Kernel
from streamgpu.primitives.scan import prefix_sums, read_total, scan_words


class AvroDecoder(MessageDecoder):
    """The decoder of Avro messages that have one writer's schema."""

    name = "Avro"
    on_device = True

    def __init__(
        self,
        writer: Type,
        wanted: pa.Schema,
        *,
        declared: pa.Schema | None = None,
        reader: Reader | None = None,
        skip_empty: bool = False,
    ) -> None:
        """Raises SchemaError. Without `skip_empty`, a message of no bytes is decoded as a record.

        `declared` is the spout's whole schema, from which `wanted` was pruned. The writer must share a field with it.
        """
        if declared is not None:
            check_shares_field(writer, declared, reader)
        self._table = AvroTable(writer, wanted, declared, reader)
        self._skip_empty = skip_empty
        self._host_fields = {name for name, slot in self._table.root.fields.items() if _needs_host(slot)}

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return [decode_avro, address_outputs, *([scan_words] if self._table.levels else [])]

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        messages = messages.without_empty() if self._skip_empty else messages
        rejects, table, runner = screen(messages), self._table, runner_for(stream)
        data, root = runner.upload(messages.data.slice(0, messages.size + PADDING)), table.root
        while True:
            lengths = np.where(rejects.good, messages.lengths, ABSENT)
            places = runner.upload(pa.py_buffer(np.concatenate((messages.starts, lengths), dtype=np.int64)))
            filled = runner.run(self._fill, data.size + places.size, data, places, len(messages), messages.room)
            if filled.too_large is None:
                break
            rejects.add(filled.too_large, f"the message's lists and maps would take over {MAX_LIST_BYTES >> 20} MiB")
        if filled.faults is not None:
            pairs = stream.download_array(filled.faults).reshape(-1, 2)
            distinct, which = np.unique(pairs[:, 1], return_inverse=True)
            rejects.add(pairs[:, 0], pa.array([table.describe(fault) for fault in distinct.tolist()]).take(which))
        columns = filled.batch.columns.copy()  # The runner keeps that batch, to tell whose times it has measured.
        if (outputs := filled.outputs) is not None:
            if root.nullable:  # A message that is null as a whole has no row, as a tombstone has none.
                flags = outputs.buffers[root.outputs[ValueForm(root.type)]][1] if root.outputs else None
                present = np.zeros(len(messages)) if flags is None else stream.download_array(flags, np.uint8)
                rejects.skip(np.flatnonzero(present == 0))
            columns = {
                name: columns.get(name) or outputs.column(slot, rejects, stream) for name, slot in root.fields.items()
            }
        return Values.of(columns, rejects, stream)

    def _fill(self, stream: DeviceStream, data: Buffer, places: Buffer, rows: int, room: int | None) -> "_Filled":
        """This is recorded. `places` has the messages' starts, and then their lengths."""
        table, half = self._table, rows * WORD_BYTES
        given, level_rows = (data, rows, places.slice(0, half), places.slice(half, half)), [rows]
        cursors = sums = None
        if table.levels:
            cursors, counts = stream.allocate(table.levels * half), stream.allocate(table.levels * half)
            stream.launch(decode_avro, rows, *given, table.words.on(stream), cursors, counts, None, None)
            sums = prefix_sums(counts, table.levels * rows, stream)
            ends = [read_total(sums, (level + 1) * rows, stream) for level in range(table.levels)]
            level_rows += [end - start for start, end in itertools.pairwise([0, *ends])]
            if (too_large := self._too_large(level_rows, sums, room, stream)) is not None:
                return _Filled(Batch(0, {}), too_large=too_large)
        buffers = _allocate(table, level_rows, stream)
        words = table.storing_in([buffer.address for pair in buffers for buffer in pair], stream)
        faults, count = stream.allocate(2 * half), stream.filled(WORD_BYTES)
        stream.launch(decode_avro, rows, *given, words, cursors, sums, faults, count)
        (bad,), outputs = stream.read(count), _Outputs(level_rows, sums, buffers, (data, words))
        fields = table.root.fields.items()
        columns = {name: outputs.column(slot, None, stream) for name, slot in fields if name not in self._host_fields}
        return _Filled(
            Batch(rows, columns),
            outputs if self._host_fields or table.root.nullable else None,
            faults.slice(0, 2 * bad * WORD_BYTES) if bad else None,
        )

    def _too_large(self, level_rows: list[int], sums: Buffer, room: int | None, stream: DeviceStream) -> Rows | None:
        """Return the messages whose own lists are over the limit, if there are any."""
        (rows, *totals), widths = level_rows, self._table.row_bytes[1:]
        nbytes = sum(width * total for width, total in zip(widths, totals, strict=True))
        if room is not None and nbytes > room:
            raise ListsTooLargeError
        if nbytes <= MAX_LIST_BYTES:
            return None
        elements = np.diff(stream.download_array(sums)[: len(totals) * rows + 1]).reshape(len(totals), rows)
        too_large = np.flatnonzero(np.array(widths) @ elements > MAX_LIST_BYTES)
        return too_large if len(too_large) else None


def _needs_host(slot: AvroSlot) -> bool:
    """Return whether Arrow must make some part of its column."""
    inner = [*slot.fields.values(), *filter(None, [slot.elements])]
    return list(slot.outputs) != [ValueForm(slot.type)] or any(map(_needs_host, inner))


def _allocate(table: AvroTable, level_rows: Sequence[int], stream: DeviceStream) -> list[tuple[Buffer, Buffer]]:
    shapes = [(level_rows[level], words * WORD_BYTES) for level, words in table.outputs]
    values = stream.allocate(sum((rows + -rows % 8) * width for rows, width in shapes))
    flags = stream.filled(sum(rows + -rows % 8 for rows, _ in shapes))
    buffers, value_at, flag_at = [], 0, 0
    for rows, width in shapes:
        buffers.append((values.slice(value_at, rows * width), flags.slice(flag_at, rows)))
        value_at, flag_at = value_at + (rows + -rows % 8) * width, flag_at + rows + -rows % 8
    return buffers


@dataclass(slots=True)
class _Filled:
    """The result of the kernels for one chunk."""

    batch: Batch
    """The columns that need nothing of the host. The rows of bad and absent messages have yet to be dropped."""
    outputs: "_Outputs | None" = None
    """Given only if the host needs them."""
    faults: Buffer | None = None
    """A row and its fault for each bad message."""
    too_large: Rows | None = None
    """If there are such messages, nothing has been decoded."""


@dataclass(slots=True)
class _Outputs:
    """What the kernel has stored for one chunk."""

    rows: list[int]
    """For each level."""
    sums: Buffer | None
    buffers: list[tuple[Buffer, Buffer]]
    """The values and the flags of each output."""
    owners: tuple[Buffer, ...]

    def column(self, slot: AvroSlot, rejects: Rejects | None, stream: DeviceStream) -> Column:
        """`rejects` is needed only for a slot that needs the host."""
        if not slot.outputs:
            return ArrowColumn(pa.nulls(self.rows[slot.level], slot.type))
        if list(slot.outputs) != [ValueForm(slot.type)]:
            assert rejects is not None
            return ArrowColumn(self._converted(slot, rejects, stream))
        values, flags = self.buffers[slot.outputs[ValueForm(slot.type)]]
        valid = flags if slot.nullable else None
        if pa.types.is_struct(slot.type):
            fields = {name: self.column(field, rejects, stream) for name, field in slot.fields.items()}
            return StructColumn(slot.type, fields, valid)
        if slot.elements is not None:
            return ListColumn(slot.type, values, self.column(slot.elements, rejects, stream), valid)
        return self._words(ValueForm(slot.type), values, valid)

    def _words(self, form: ValueForm, values: Buffer, valid: Buffer | None) -> Column:
        if is_wide(form.type):
            return WideColumn(form.type, values, valid)
        return WordColumn(form.type, values, valid, self.owners * (form.words - 1))

    def _converted(self, slot: AvroSlot, bad_messages: Rejects, stream: DeviceStream) -> pa.Array:
        """Convert each form of a slot's values on the host. An element that does not fit makes its message bad."""
        rows, arrays = self.rows[slot.level], []
        rejects = Rejects(rows)
        for form, output in slot.outputs.items():
            array = convert.to_arrow(self._words(form, *self.buffers[output]), rows, stream)
            if form.scale is not None:
                array = from_unscaled(array, form.scale, slot.type, slot.path, rejects)
            array = array.cast(pa.float64(), safe=False) if form.rounds else array
            arrays.append(fit(array, slot.type, slot.path, rejects))
        if not rejects.good.all():
            firsts = np.arange(messages := self.rows[0])
            if slot.level and self.sums is not None:
                firsts = stream.download_array(self.sums)[(slot.level - 1) * messages : slot.level * messages]
            bad_messages.add_elements(rejects, firsts - firsts[0])
        return arrays[0] if len(arrays) == 1 else pc.coalesce(*arrays)
