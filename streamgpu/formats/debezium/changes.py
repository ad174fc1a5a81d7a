"""Turns decoded change events into an updating spout's rows, which `Changelog` describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import INSERT, OP, RETRACT, Batch
from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.columns.convert import to_arrow
from streamgpu.core.spout import OLD_KEY, TRUNCATE, UNCHANGED
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Chunk, Decoded, Decoder
from streamgpu.formats.debezium.events import AFTER, BEFORE, UNAVAILABLE
from streamgpu.formats.debezium.table import COMMIT_TIME, NEEDS_KEY, DebeziumTable
from streamgpu.formats.debezium.values import flags
from streamgpu.formats.messages import MessageDecoder, Messages, spread
from streamgpu.formats.rejects import Rejects
from streamgpu.kernels.kernel import Kernel

Mask = NDArray[np.bool_]

_OPS = "crudtm"
_FULL = "or make the table's REPLICA IDENTITY FULL"


@dataclass(frozen=True)
class MessageKeys:
    """The keys of a topic's messages, which say what a tombstone deletes."""

    decoder: MessageDecoder
    is_table_key: bool
    """False if the user named the table's key, so that a message's key may be something else."""
    key: str
    tombstone: str
    timestamp: str
    """The columns that have each message's key, whether it is a tombstone, and its time."""


class ChangeDecoder(Decoder):
    """The decoder of chunks of change events. `events` decodes the columns that `DebeziumTable.event_columns` gives."""

    on_device = False

    def __init__(
        self,
        table: DebeziumTable,
        wanted: pa.Schema,
        events: Decoder,
        keys: MessageKeys | None = None,
        is_ordered: Callable[[], bool] = lambda: True,
    ) -> None:
        """`events` also gives the wanted columns that the table lacks. `is_ordered` says if there is one partition."""
        self._table, self._wanted, self._events, self._keys, self._is_ordered = table, wanted, events, keys, is_ordered
        self.name, self.partition_bytes = events.name, events.partition_bytes

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return () if on_gpu else self._events.kernels(False)

    def decode(self, chunk: Chunk, stream: DeviceStream) -> Decoded:
        return self._changes(self._events.decode(chunk, HOST if stream.device.is_gpu else stream), stream)

    def _changes(self, decoded: Decoded, stream: DeviceStream) -> Decoded:
        events, rest = _Events(self._table, decoded), decoded.rest
        if self._table.key:
            events.find_keys(self._keys)
        events.check(self._is_ordered)
        parents, inserts = events.rows()
        columns: dict[str, Column] = {f.name: ArrowColumn(events.column(f, parents, inserts)) for f in self._wanted}
        _, bad_rows, reasons = events.rejects.result(HOST)
        kept = events.rejects.good[parents]
        return replace(
            decoded,
            batch=Batch(len(parents), columns, None if kept.all() else stream.upload(kept.view(np.uint8))),
            payloads=lambda rows: decoded.payloads(parents[rows]),
            origins=lambda rows, ahead: decoded.origins(parents[rows], ahead),
            skipped=decoded.skipped + events.skipped,
            bad_rows=np.searchsorted(parents, bad_rows),
            reasons=reasons,
            rest=rest and (lambda: self._changes(rest(), stream)),
        )


class _Events:
    """One chunk's events, as they are checked and become rows."""

    def __init__(self, table: DebeziumTable, decoded: Decoded) -> None:
        batch, self._table = decoded.batch, table
        self._count = count = batch.rows
        self._columns = {name: to_arrow(column, count, HOST) for name, column in batch.columns.items()}
        self.rejects, self.skipped = Rejects(count), 0
        """`skipped` is what to add to the number that were skipped in decoding."""
        self.rejects.add(decoded.bad_rows, decoded.reasons)
        if batch.keep is not None:
            self.rejects.skip(np.flatnonzero(HOST.download_array(batch.keep, np.uint8)[:count] == 0))
        codes = pc.index_in(self._columns["op"], pa.array(list(_OPS))).fill_null(-1).to_numpy()
        self._is = {op: self.rejects.good & (codes == code) for code, op in enumerate(_OPS)}
        self._reject(codes < 0, 'the message is not a change event, whose "op" is c, r, u, d or t')
        self._inserts, self._deletes = self._is["c"] | self._is["r"] | self._is["u"], self._is["d"]
        self._old, self._new = self._fields(BEFORE), self._fields(AFTER)
        self._lacking = {name: flags(array) & self._inserts for name, array in self._fields(UNAVAILABLE).items()}
        self._incomplete = np.logical_or.reduce([np.zeros(count, np.bool_), *self._lacking.values()])
        source = self._fields("source")
        in_ms = pc.multiply(source["ts_ms"], 1000)
        self._committed = pc.coalesce(source["ts_us"], in_ms).cast(COMMIT_TIME)

    def find_keys(self, keys: MessageKeys | None) -> None:
        """Read the key of each tombstone, and of each delete that has no row before it, from its message's key."""
        if keys is None:
            return
        tombstones = flags(self._columns[keys.tombstone])
        rows = np.flatnonzero(tombstones | (self._deletes & ~self._has_key(self._old)))
        if not len(rows):
            return
        values = keys.decoder.decode(Messages.of_array(self._columns[keys.key].take(rows)), HOST)
        found = {name: to_arrow(column, len(rows), HOST) for name, column in values.batch.columns.items()}
        present = [flags(array.is_valid()) for array in found.values()]
        usable = np.logical_or.reduce(present) if keys.is_table_key else np.logical_and.reduce(present)
        usable[values.bad_rows] = False
        revived = rows[tombstones[rows] & (usable | keys.is_table_key)]
        self.rejects.good[revived] = self._deletes[revived] = True
        self.skipped -= len(revived)
        self.rejects.add(rows[values.bad_rows], "the message's key cannot be read: ", values.reasons)
        sources = np.arange(self._count)
        sources[rows[usable]] = self._count + np.flatnonzero(usable)
        self._old = {name: pa.concat_arrays([old, found[name]]).take(sources) for name, old in self._old.items()}
        self._committed = pc.if_else(tombstones, self._columns[keys.timestamp].cast(COMMIT_TIME), self._committed)

    def check(self, is_ordered: Callable[[], bool]) -> None:
        self.skipped += int(self._is["m"].sum())  # What an application wrote to the log changes no row.
        self.rejects.skip(np.flatnonzero(self._is["m"]))
        self._reject(self._inserts & flags(self._columns[AFTER].is_null()), 'the change has no row "after" it')
        if self._is["t"].any() and not is_ordered():
            self._reject(self._is["t"], "the table was truncated, which has no place among several partitions' changes")
        if self._table.key:
            unnamed = (self._inserts & ~self._has_key(self._new)) | (self._deletes & ~self._has_key(self._old))
            self._reject(unnamed, f"the change has no value for its key, {', '.join(self._table.key)}")
        else:
            unnamed = (self._is["u"] | self._deletes) & flags(self._columns[BEFORE].is_null())
            self._reject(unnamed, f'the change has no row "before" it, and the table has no key. {NEEDS_KEY}, {_FULL}')
        advice = "Add Debezium's ReselectColumnsPostProcessor" if self._table.key else NEEDS_KEY
        for name, lacking in self._lacking.items():
            can_inherit = self._is["u"] & bool(self._table.key) & (name not in self._table.key)
            self._reject(lacking & ~can_inherit, f'Debezium left out the large value of "{name}". {advice}, {_FULL}')

    def rows(self) -> tuple[NDArray[np.int64], Mask]:
        """Return the event of each row, and which rows insert. With no key, an update makes two rows."""
        if self._table.key:
            return np.arange(self._count), self._inserts
        doubled = self._is["u"] & self.rejects.good
        parents = np.repeat(np.arange(self._count), 1 + doubled)
        return parents, self._inserts[parents] & (np.diff(parents, append=self._count) != 0)

    def column(self, field: pa.Field, parents: NDArray[np.int64], inserts: Mask) -> pa.Array:
        name, table = field.name, self._table
        if name == OP:
            return pa.array([RETRACT, INSERT, TRUNCATE]).take(inserts + 2 * self._is["t"][parents])
        if name in self._new:
            array = self._new[name]
            if name in self._old and not inserts.all():  # Otherwise the table has a key, and a delete needs no more.
                array = pa.concat_arrays([array, self._old[name]]).take(parents + self._count * ~inserts)
            return array
        if name == UNCHANGED:
            return self._unchanged()
        if name == OLD_KEY:
            return self._old_key(field.type)
        return (self._committed if name == table.commit_time else self._columns[name]).take(parents)

    def _unchanged(self) -> pa.Array:
        if not len(rows := np.flatnonzero(self._incomplete)):
            return pa.nulls(self._count, pa.binary())
        bits = np.zeros((len(rows), len(self._table.columns)), np.bool_)
        for name, lacking in self._lacking.items():
            bits[:, self._table.columns.get_field_index(name)] = lacking[rows]
        packed = np.packbits(bits, axis=1, bitorder="little")
        array = pa.Array.from_buffers(pa.binary(packed.shape[1]), len(rows), [None, pa.py_buffer(packed.reshape(-1))])
        return spread(array.cast(pa.binary()), rows, self._count)

    def _old_key(self, type: pa.StructType) -> pa.Array:
        """Debezium itself makes a delete and an insert of a change to a primary key, but `key=` may name any column."""
        moved = self._is["u"] & self._has_key(self._old)
        if moved.any():
            pairs = [(self._old[name], self._new[name]) for name in self._table.key]
            moved &= np.logical_or.reduce([_differ(*pair) for pair in pairs])
        return pa.StructArray.from_arrays([self._old[name] for name in type.names], type.names, mask=pa.array(~moved))

    def _fields(self, name: str) -> dict[str, pa.Array]:
        return dict(zip(self._columns[name].type.names, self._columns[name].flatten(), strict=True))

    def _has_key(self, row: dict[str, pa.Array]) -> Mask:
        return np.asarray(np.logical_or.reduce([flags(row[name].is_valid()) for name in self._table.key]))

    def _reject(self, rows: Mask, reason: str) -> None:
        self.rejects.add(np.flatnonzero(rows), reason)


def _differ(old: pa.Array, new: pa.Array) -> Mask:
    """A key that is nested is taken to differ, since to move a row to its own key does no harm."""
    if old.type.num_fields:
        return np.ones(len(old), np.bool_)
    return ~flags(pc.equal(old, new))
