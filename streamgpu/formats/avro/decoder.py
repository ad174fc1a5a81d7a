"""Decodes Avro messages of one writer's schema: launches the kernel, and makes columns of what it has stored."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns import convert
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
from streamgpu.columns.scan import prefix_sums, read_total, scan_tiles, sum_tiles
from streamgpu.devices.base import Argument, Buffer, DeviceStream
from streamgpu.formats.avro.read import decode_avro
from streamgpu.formats.avro.resolution import Reader, check_shares_field
from streamgpu.formats.avro.schema import Type
from streamgpu.formats.avro.table import AvroSlot, AvroTable, ValueForm
from streamgpu.formats.base import ListsTooLargeError
from streamgpu.formats.fit import fit
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.json.nested import MAX_LIST_BYTES
from streamgpu.formats.messages import ABSENT, MessageDecoder, Messages, Values, screen
from streamgpu.formats.rejects import Rejects
from streamgpu.formats.unscaled import from_unscaled
from streamgpu.kernels.kernel import Kernel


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

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return [decode_avro, *([scan_tiles, *[sum_tiles] * on_gpu] if self._table.levels else [])]

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        messages = messages.without_empty() if self._skip_empty else messages
        rejects, root = screen(messages), self._table.root
        filled = _Filled(self._table, messages, rejects, stream)
        if root.nullable:  # A message that is null as a whole has no row, as a tombstone has none.
            flags = filled.buffers[root.outputs[ValueForm(root.type)]][1] if root.outputs else None
            present = np.zeros(len(messages)) if flags is None else stream.download_array(flags, np.uint8)
            rejects.skip(np.flatnonzero(present == 0))
        return Values.of({name: filled.column(slot) for name, slot in root.fields.items()}, rejects, stream)


class _Filled:
    """The outputs that the kernel has written for one chunk."""

    def __init__(self, table: AvroTable, messages: Messages, rejects: Rejects, stream: DeviceStream) -> None:
        rows = len(messages)
        self._rejects, self._stream = rejects, stream
        data = stream.upload(messages.data.slice(0, messages.size + PADDING))
        starts = stream.upload(np.ascontiguousarray(messages.starts))
        cursors = stream.allocate(table.levels * rows * WORD_BYTES) if table.levels else None
        self._sums: Buffer | None = None
        self._rows = [rows]
        while True:
            lengths = stream.upload(np.where(rejects.good, messages.lengths, ABSENT))
            if cursors is None or self._count(table, (data, rows, starts, lengths), cursors, messages.room):
                break
        self.buffers = self._allocate(table)
        """The values and the flags of each output."""
        words = stream.upload(table.storing_in([(values.address, flags.address) for values, flags in self.buffers]))
        self._owners = data, words
        faults, count = stream.allocate(2 * rows * WORD_BYTES), stream.filled(WORD_BYTES)
        stream.launch(decode_avro, rows, data, rows, starts, lengths, words, cursors, self._sums, faults, count)
        if bad := stream.read(count)[0]:
            pairs = stream.download_array(faults.slice(0, 2 * bad * WORD_BYTES)).reshape(bad, 2)
            distinct, which = np.unique(pairs[:, 1], return_inverse=True)
            rejects.add(pairs[:, 0], pa.array([table.describe(fault) for fault in distinct.tolist()]).take(which))

    def _count(self, table: AvroTable, given: Sequence[Argument], cursors: Buffer, room: int | None) -> bool:
        """Count each level's rows. Return False if that has rejected some messages, so the others must be recounted."""
        stream, rows, widths = self._stream, self._rows[0], np.array(table.row_bytes[1:])
        counts = stream.allocate(cursors.size)
        stream.launch(decode_avro, rows, *given, table.words.on(stream), cursors, counts, None, None)
        self._sums = prefix_sums(counts, table.levels * rows, stream)
        totals = np.diff(
            [read_total(self._sums, (level + 1) * rows, stream) for level in range(table.levels)], prepend=0
        )
        self._rows[1:] = totals.tolist()
        if room is not None and widths @ totals > room:
            raise ListsTooLargeError
        if widths @ totals <= MAX_LIST_BYTES:
            return True
        elements = np.diff(stream.download_array(self._sums)[: table.levels * rows + 1]).reshape(table.levels, rows)
        too_large = np.flatnonzero(widths @ elements > MAX_LIST_BYTES)
        self._rejects.add(too_large, f"the message's lists and maps would take over {MAX_LIST_BYTES >> 20} MiB")
        return not len(too_large)

    def _allocate(self, table: AvroTable) -> list[tuple[Buffer, Buffer]]:
        shapes = [(self._rows[level], words * WORD_BYTES) for level, words in table.outputs]
        values = self._stream.allocate(sum((rows + -rows % 8) * width for rows, width in shapes))
        flags = self._stream.filled(sum(rows + -rows % 8 for rows, _ in shapes))
        buffers, value_at, flag_at = [], 0, 0
        for rows, width in shapes:
            buffers.append((values.slice(value_at, rows * width), flags.slice(flag_at, rows)))
            value_at, flag_at = value_at + (rows + -rows % 8) * width, flag_at + rows + -rows % 8
        return buffers

    def column(self, slot: AvroSlot) -> Column:
        if not slot.outputs:
            return ArrowColumn(pa.nulls(self._rows[slot.level], slot.type))
        if list(slot.outputs) != [ValueForm(slot.type)]:
            return ArrowColumn(self._converted(slot))
        values, flags = self.buffers[slot.outputs[ValueForm(slot.type)]]
        valid = flags if slot.nullable else None
        if pa.types.is_struct(slot.type):
            return StructColumn(slot.type, {name: self.column(field) for name, field in slot.fields.items()}, valid)
        if slot.elements is not None:
            return ListColumn(slot.type, values, self.column(slot.elements), valid)
        return self._words(ValueForm(slot.type), values, valid)

    def _words(self, form: ValueForm, values: Buffer, valid: Buffer | None) -> Column:
        if is_wide(form.type):
            return WideColumn(form.type, values, valid)
        return WordColumn(form.type, values, valid, self._owners * (form.words - 1))

    def _converted(self, slot: AvroSlot) -> pa.Array:
        """Convert each form of a slot's values on the host. An element that does not fit makes its message bad."""
        rows, arrays = self._rows[slot.level], []
        rejects = Rejects(rows)
        for form, output in slot.outputs.items():
            array = convert.to_arrow(self._words(form, *self.buffers[output]), rows, self._stream)
            if form.scale is not None:
                array = from_unscaled(array, form.scale, slot.type, slot.path, rejects)
            array = array.cast(pa.float64(), safe=False) if form.rounds else array
            arrays.append(fit(array, slot.type, slot.path, rejects))
        if not rejects.good.all():
            firsts = np.arange(messages := self._rows[0])
            if slot.level and self._sums is not None:
                firsts = self._stream.download_array(self._sums)[(slot.level - 1) * messages : slot.level * messages]
            self._rejects.add_elements(rejects, firsts - firsts[0])
        return arrays[0] if len(arrays) == 1 else pc.coalesce(*arrays)
