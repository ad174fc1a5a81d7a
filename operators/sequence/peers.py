"""Gives rows that tie the features of the last of them, as SQL's RANGE frames do."""

from collections.abc import Iterator

import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.buffering.columns import BufferedColumns
from streamgpu.state.rows.keys import KeyIndex, by_position
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import Words, numbered, picked, put, where, words_of


class Peers:
    """Holds rows until all their peers have come: the rows of the same key that are equal in all that orders them.

    A watermark releases all the rows of one time together, though perhaps in many batches. So this is no state: it is
    empty again by the end of the call that releases them.
    """

    def __init__(self, buffered: BufferedColumns, features: pa.Schema, stream: DeviceStream) -> None:
        self._buffered, self._stream = buffered, stream
        types = (buffered.schema.field(name).type for name in (*buffered.keys, TIME, *buffered.ties))
        self._groups = KeyIndex(by_position(types), stream, state_words=1)
        """The state of a group of peers is its last row in `_features`."""
        self._features = RowStore(features, stream)
        self._held: list[tuple[Batch, Words]] = []
        self._held_us: int | None = None

    def add(self, batch: Batch, known: Batch) -> Iterator[Batch]:
        """Take the next rows in order of arrival, and the same rows with their features. Yield those that are final."""
        stream, rows = self._stream, batch.rows
        arrivals = words_of(batch, ARRIVAL if ARRIVAL in batch.columns else TIME, stream)
        (last_us,) = stream.read(arrivals.slice(rows - 1, 1).buffer)
        earlier = rows - where(arrivals, stream, last_us).count
        if last_us != self._held_us:
            if earlier:
                self._hold(batch.slice(0, earlier), known.slice(0, earlier))
            yield from self.release()
        self._hold(batch.slice(earlier, rows - earlier), known.slice(earlier, rows - earlier))
        self._held_us = last_us

    def release(self) -> Iterator[Batch]:
        """Yield the rows that are held, which can get no more peers."""
        held, self._held, self._held_us = self._held, [], None
        for known, groups in held:
            lasts = picked(self._groups.keys.spare(0), groups, self._stream)
            for first, piece in _places(self._features.pieces(lasts)):
                yield known.slice(first, piece.count).with_columns(self._features.take(piece).columns)
        if held:
            self._groups.clear()
            self._features.clear()

    def _hold(self, batch: Batch, known: Batch) -> None:
        groups = self._groups.add(self._buffered.keys_of(batch, TIME, *self._buffered.ties))
        rows = numbered(self._features.append(known), batch.rows, self._stream)
        put(self._groups.keys.spare(0), groups, rows, self._stream, larger=True)
        self._held.append((known, groups))


def _places(pieces: Iterator[Words]) -> Iterator[tuple[int, Words]]:
    first = 0
    for piece in pieces:
        yield first, piece
        first += piece.count
