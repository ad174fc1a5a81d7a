"""Makes the batches of an updating spout from a table's copied rows and changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import INSERT, OP, RETRACT
from streamgpu.core.errors import DROP_SPOUT, ConnectorError, DataError
from streamgpu.core.masking import MASK, is_secret
from streamgpu.core.spout import OLD_KEY, TRUNCATE, UNCHANGED
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.arrow import decode_arrow
from streamgpu.formats.base import Chunk, Decoded, Decoder
from streamgpu.formats.pgoutput import cells as layout
from streamgpu.formats.pgoutput.cells import gather_cells, index_changes, index_copied_rows, text_of
from streamgpu.formats.pgoutput.log import COMMITTED_US, CopyMessages, damaged, list_changes
from streamgpu.formats.pgoutput.values import approximated, converted, first_unfit

HOST_KERNELS = list_changes, index_changes, index_copied_rows, gather_cells
COMMIT_TIME = pa.timestamp("us", "UTC")
_SHOWN_CHARACTERS = 60

_Indexed = tuple[pa.Buffer, NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]
"""The text that cells point into; and each row's cells, action and commit time."""


@dataclass
class TableRows(Chunk):
    """Some rows of a snapshot. With no messages, it is the truncation that comes before them."""

    messages: CopyMessages
    columns: Sequence[str]
    time_us: int

    def __post_init__(self) -> None:
        self.nbytes = self.messages.nbytes


@dataclass
class TableChanges(Chunk):
    """Some changes that a `LogCursor` has listed in `data`."""

    data: pa.Buffer
    changes: NDArray[np.int64]
    columns: Sequence[str | None]
    """The name of each column that they have, or None if the spout does not follow it."""
    nbytes: int


def changelog_schema(columns: pa.Schema, key: Sequence[str], commit_time: str | None) -> pa.Schema:
    """Return the schema of a spout that reads these columns. `Changelog` describes those that are added."""
    added = [(commit_time, COMMIT_TIME)] * (commit_time is not None) + [(OP, pa.string())]
    if key:
        added += [(UNCHANGED, pa.binary()), (OLD_KEY, pa.struct(map(columns.field, key)))]
    return pa.schema([*columns, *added])


class PgoutputDecoder(Decoder):
    """The decoder of `TableRows` and `TableChanges`. It converts only the columns that are wanted."""

    name = "decode pgoutput"
    on_device = False

    def __init__(
        self, table: str, columns: pa.Schema, key: Sequence[str], wanted: pa.Schema, lossy: Collection[str] = ()
    ) -> None:
        self._table, self._columns, self._key, self._wanted, self._lossy = table, columns, key, wanted, lossy
        names = dict.fromkeys([*key, *(name for name in wanted.names if name in columns.names)])
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._width = max(len(names) + len(key), 1)

    def decode(self, chunk: TableRows | TableChanges, stream: DeviceStream) -> Decoded:
        index = self._index_rows(chunk) if isinstance(chunk, TableRows) else self._index_changes(chunk)
        data, cells, actions, times_us = index
        arrays = {OP: pa.array([INSERT, RETRACT, TRUNCATE]).take(actions)}
        for field in self._wanted:
            if field.name in self._slots:
                arrays[field.name] = self._column(data, cells[:, self._slots[field.name]], field)
            elif field.name == UNCHANGED:
                arrays[UNCHANGED] = self._unchanged(cells, actions)
            elif field.name == OLD_KEY:
                arrays[OLD_KEY] = self._old_key(data, cells, field.type)
            elif field.name != OP:
                arrays[field.name] = pa.array(times_us, COMMIT_TIME)
        return decode_arrow(pa.record_batch(arrays), self._wanted, self._table)

    def _index_rows(self, chunk: TableRows) -> _Indexed:
        messages, count = chunk.messages, len(chunk.messages)
        cells = np.full((count or 1, self._width, 2), layout.UNSENT, np.int64)
        text, result = HOST.allocate(messages.nbytes), HOST.write([0])
        given = messages.data, HOST.upload(messages.bounds), count, *self._slots_of(chunk.columns)
        HOST.launch(index_copied_rows, 1, *given, self._width, HOST.upload(cells), text, result)
        if HOST.read(result)[0] < 0:
            raise damaged()
        actions = np.full(len(cells), layout.INSERTS if count else layout.TRUNCATES, np.uint8)
        return text, cells, actions, np.full(len(cells), chunk.time_us)

    def _index_changes(self, chunk: TableChanges) -> _Indexed:
        most, result = len(chunk.changes) * (1 if self._key else 2), HOST.write([0])
        cells, actions = np.empty((most, self._width, 2), np.int64), np.empty(most, np.uint8)
        causes = np.empty(most, np.int64)
        given = chunk.data, HOST.upload(chunk.changes), len(chunk.changes), *self._slots_of(chunk.columns)
        out = map(HOST.upload, (cells, actions, causes))
        HOST.launch(index_changes, 1, *given, len(self._key), self._width, *out, result)
        [rows] = HOST.read(result)
        if rows < 0:
            raise damaged()
        return chunk.data, cells[:rows], actions[:rows], chunk.changes[causes[:rows], COMMITTED_US]

    def _slots_of(self, sent: Sequence[str | None]) -> tuple[int, pa.Buffer]:
        """Postgres logs no change for the rows that a new column's default fills, so only a snapshot has its values."""
        if new := [name for name in self._slots if name not in sent]:
            raise ConnectorError(
                f'Column "{new[0]}" of Postgres table {self._table} was not in this job\'s snapshot, so its values are '
                f"not known. Leave it out with columns=. Or, to take a new snapshot, {DROP_SPOUT}."
            )
        return len(sent), HOST.write([self._slots.get(name or "", -1) for name in sent] or [0])

    def _column(self, data: pa.Buffer, cells: NDArray[np.int64], field: pa.Field) -> pa.Array:
        text = text_of(data, cells)
        try:
            return converted(text, field.type)
        except ValueError:
            if field.name in self._lossy:
                return approximated(text, field.type)
            value = first_unfit(text, field.type).decode(errors="backslashreplace")
        shown = value[:_SHOWN_CHARACTERS] + "..." * (len(value) > _SHOWN_CHARACTERS)
        way_on = f' To go on with the job\'s state, lossy=["{field.name}"] rounds such values or makes them null.'
        raise DataError(
            f'Column "{field.name}" of Postgres table {self._table} has the value '
            f"{MASK if is_secret(field.name) else repr(shown)}, which {field.type} cannot hold. Give it a type that "
            f'can, such as types={{"{field.name}": pa.string()}}, or leave it out with columns=.'
            + way_on
            * (field.name not in self._key)
        )

    def _unchanged(self, cells: NDArray[np.int64], actions: NDArray[np.uint8]) -> pa.Array:
        unsent = (cells[:, : len(self._slots), 1] == layout.UNSENT) & (actions == layout.INSERTS)[:, None]
        if not unsent.any():
            return pa.nulls(len(cells), pa.binary())
        flags = np.zeros((len(cells), len(self._columns)), np.bool_)
        flags[:, [self._columns.get_field_index(name) for name in self._slots]] = unsent
        bits, valid = np.packbits(flags, axis=1, bitorder="little"), np.packbits(unsent.any(axis=1), bitorder="little")
        buffers = [pa.py_buffer(valid), pa.py_buffer(bits)]
        return pa.Array.from_buffers(pa.binary(bits.shape[1]), len(cells), buffers).cast(pa.binary())

    def _old_key(self, data: pa.Buffer, cells: NDArray[np.int64], type: pa.StructType) -> pa.Array:
        first = len(self._slots)
        stays = cells[:, first, 1] == layout.UNSENT
        if stays.all():
            return pa.nulls(len(cells), type)
        fields = [self._column(data, cells[:, first + self._key.index(field.name)], field) for field in type]
        return pa.StructArray.from_arrays(fields, fields=list(type), mask=pa.array(stays))
