"""The table of a lookup join.

In a table that changes, each record also has an identity, such as its Kafka key, which need not be its join key. A
record replaces the row of the same identity, and a tombstone deletes it.
"""

import copy
from collections.abc import Iterator

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.buffering.base import SLACK_ROWS
from streamgpu.operators.buffering.columns import BufferedColumns
from streamgpu.primitives.compact import kept_rows
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.lists import KeyLists, ListContents
from streamgpu.state.rows.sorting import SortKey, segments_of
from streamgpu.state.rows.store import RowContents, RowStore
from streamgpu.state.store.run import hashes_of
from streamgpu.state.words import Words, allocated, joined, numbered, picked, put, where, zeros

_KEY_ID, _DELETED, _ROW_WORDS = range(3)
_PRESENT, _ROW, _IDENTITY_WORDS = range(3)

TableContents = tuple[RowContents, ListContents]


class LookupTable:
    """A lookup table on a device: its rows, and a list of rows for each join key."""

    def __init__(self, buffered: BufferedColumns, identity: str | None, stream: DeviceStream) -> None:
        self._buffered = buffered
        self._identity = identity
        self._stream = stream
        self._schema = pa.schema(field for field in buffered.schema if field.name in buffered.input_spec.columns)
        self._empty()

    def _empty(self) -> None:
        self.store = RowStore(self._schema, self._stream, spare=_ROW_WORDS)
        self.lists = KeyLists(self._buffered.key_schema(), self._stream, nulls_match=False)
        identity = pa.schema(field for field in self._schema if field.name == self._identity)
        self._identities = KeyIndex(identity, self._stream, state_words=_IDENTITY_WORDS)
        self._listed = 0

    @property
    def held_bytes(self) -> int:
        return self.store.held_bytes + self.lists.held_bytes + self._identities.held_bytes

    def contents(self) -> TableContents:
        return self.store.contents(), self.lists.contents()

    def view(self, contents: TableContents, stream: DeviceStream) -> "LookupTable":
        """See `RowStore.view`."""
        view = copy.copy(self)
        view.store, view.lists = self.store.view(contents[0], stream), self.lists.view(contents[1], stream)
        return view

    def checksums(self) -> dict[str, int]:
        """Return a checksum of each column beside the keys, and of all together. The order of rows plays no part."""
        names, keys = self._schema.names, self._buffered.keys
        groups = {name: [*keys, name] for name in names} | {" ".join(sorted(names)): sorted(names)}
        sums = dict.fromkeys(groups, 0)
        for piece in self.store.pieces(self.lists.rows()):
            rows = self.store.take(piece, borrow=True)
            for name, columns in groups.items():
                sums[name] = (sums[name] + int(hashes_of(rows.select(columns), self._stream).sum())) % (1 << 64)
        return sums

    def apply(self, batch: Batch) -> None:
        self._apply(batch)
        if max(self.store.count, self._identities.count, self.lists.written // 2) > 2 * self._listed + SLACK_ROWS:
            live: Iterator[Batch] = map(self.store.take, self.store.pieces(self.lists.rows()))
            self._empty()
            for piece in live:
                self._apply(piece)

    def _apply(self, batch: Batch) -> None:
        stream, store = self._stream, self.store
        batch, stale_ids = (
            (batch.compact(stream), allocated(0, stream)) if self._identity is None else self._supersede(batch)
        )
        new_ids = self.lists.index.add(self._buffered.keys_of(batch))
        new_rows = numbered(store.append(batch), batch.rows, stream)
        put(store.spare(_KEY_ID), new_rows, new_ids, stream)
        old_ids, old_rows = self.lists.remove(joined([stale_ids, new_ids], stream))
        stay = where(picked(store.spare(_DELETED), old_rows, stream), stream, 0, 0)
        ids = joined([picked(old_ids, stay, stream), new_ids], stream)
        rows = joined([picked(old_rows, stay, stream), new_rows], stream)
        written = self.lists.written
        self.lists.replace(ids, rows)
        self._listed += self.lists.written - written - old_rows.count

    def _supersede(self, batch: Batch) -> tuple[Batch, Words]:
        """Delete the rows that the batch replaces. Return the rows to append, and the deleted rows' join keys."""
        assert self._identity is not None
        stream, store, state, count = self._stream, self.store, self._identities.keys, batch.rows
        identities = self._identities.add(Batch(count, {self._identity: batch.columns[self._identity]}))
        places = numbered(0, count, stream)
        last = segments_of(identities, stream, [SortKey(places.column, descending=True)]).firsts(places, stream)
        identities = picked(identities, last, stream)

        known = picked(identities, where(picked(state.spare(_PRESENT), identities, stream), stream, 1), stream)
        stale = picked(state.spare(_ROW), known, stream)
        put(store.spare(_DELETED), stale, 1, stream)

        kept = zeros(count, stream)
        put(kept, places if batch.keep is None else Words(*kept_rows(batch.keep, count, stream)), 1, stream)
        present = picked(kept, last, stream)
        fresh = where(present, stream, 1)
        put(state.spare(_PRESENT), identities, present, stream)
        put(state.spare(_ROW), picked(identities, fresh, stream), numbered(store.count, fresh.count, stream), stream)
        appended = batch.take(picked(last, fresh, stream).buffer, fresh.count, stream)
        return appended, picked(store.spare(_KEY_ID), stale, stream)
