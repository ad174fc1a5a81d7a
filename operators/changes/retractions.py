"""Makes an updating stream of changes that have no key, in which a retraction repeats its whole row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.core.errors import DataError
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MIN, Longs, atomic_add, atomic_max, thread_count, thread_index
from streamgpu.operators.base import ToAllKeys
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, stable_names, with_words
from streamgpu.operators.changes.base import ACTION, ChangeApplier, ChangelogSpec
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.weights import nonzero
from streamgpu.state.words import Words, allocated, picked, put, scaled, where, words_of

_STORED_COPIES = "row copies"
# The words of state that each distinct row has.
_COPIES, _LAST_SERIAL, _ROW_TIME, _STATE_WORDS = range(4)


@kernel
def count_copies(
    settles: int,
    rows: int,
    serial: int,
    ids: Longs,
    weights: Longs,
    before: Longs,
    state: Longs,
    width: int,
    out: Longs,
) -> None:
    """The first launch adds up the weights. The one that `settles` gives a row's last place the change that shows."""
    for row in range(thread_index(), rows, thread_count()):
        at = ids[row] * width
        if not settles:
            atomic_add(state, at + _COPIES, weights[row])
            atomic_max(state, at + _LAST_SERIAL, serial + row)
        elif state[at + _LAST_SERIAL] == serial + row:
            out[row] = max(state[at + _COPIES], 0) - max(before[row], 0)
        else:
            out[row] = 0


@dataclass(frozen=True)
class Retractions(ChangelogSpec):
    """The spec of a changelog with no key. Its `source` has every column as a key, and is timed by one of them.

    A retraction may be read before its row, from another partition. It then waits, as a count below zero.
    """

    bounded: bool
    """Whether the input ends, so that a retraction that still waits at its end is an error."""
    is_log: bool
    """Whether each row's changes come in order, so that a retraction that would have to wait is an error at once."""

    kind = "retractions"

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [replace(self.source, timed=self.source.timed and use.time).buffered(use)]

    def settings(self, use: Use) -> Settings:
        return {"columns": stable_names(self.source.keys)}

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        keys = pa.schema(map(buffered.schema.field, buffered.keys))
        return {"rows": buffered.table(with_words(keys, [_STORED_COPIES, *buffered.passed]))}

    def summary(self) -> str:
        return "match each retraction to its row"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [count_copies]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _RetractionMatcher(self, use, context.stream)


class _RetractionMatcher(ChangeApplier):
    """The operator of `Retractions`: a hash table of whole rows, each with its number of copies."""

    def __init__(self, spec: Retractions, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._bounded, self._is_log = spec.bounded, spec.is_log
        self._index = KeyIndex(self._buffered.key_schema(), stream, state_words=_STATE_WORDS)
        self._serial, self._sweep_at_rows = 1, SLACK_ROWS

    @property
    def state_bytes(self) -> int:
        return self._index.held_bytes

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, index = self._stream, self._index
        if isinstance(batch, ToAllKeys):
            ids = where(self._copies, stream, 1)
            for piece in index.keys.pieces(ids):
                yield self._changes(self._rows(piece), scaled(picked(self._copies, piece, stream), stream, times=-1))
            index.clear()
            return
        ids, shown = self._add(batch), allocated(batch.rows, stream)
        weights, before = words_of(batch, ACTION, stream), picked(self._copies, ids, stream)
        given = ids.count, self._serial, ids.buffer, weights.buffer, before.buffer, self._copies.buffer
        for settles in 0, 1:
            stream.launch(count_copies, ids.count, settles, *given, index.keys.width, shown.buffer)
        self._serial += batch.rows
        if self._is_log:
            self._check_inserted(picked(self._copies, ids, stream))
        if (changed := nonzero(shown, stream)).count:
            yield self._changes(self._rows(picked(ids, changed, stream)), picked(shown, changed, stream))
        if index.count > self._sweep_at_rows:
            index.keep(nonzero(self._copies, stream))
            self._sweep_at_rows = 2 * index.count + SLACK_ROWS

    @property
    def _copies(self) -> Words:
        return self._index.keys.spare(_COPIES)

    def _add(self, batch: Batch) -> Words:
        ids = self._index.add(self._buffered.keys_of(batch))
        if self._buffered.timed:  # A row keeps the time that it was emitted with, even if an upgrade gives it another.
            stream = self._stream
            new = where(picked(self._copies, ids, stream), stream, 0, 0)
            times = picked(words_of(batch, TIME, stream), new, stream)
            put(self._index.keys.spare(_ROW_TIME), picked(ids, new, stream), times, stream)
        return ids

    def _rows(self, ids: Words, *, borrow: bool = False) -> Batch:
        store = self._index.keys
        columns = dict(zip(self._buffered.keys, store.take(ids, borrow=borrow).columns.values(), strict=True))
        times = {TIME: picked(store.spare(_ROW_TIME), ids, self._stream).column} if self._buffered.timed else {}
        return Batch(ids.count, columns).with_columns(times)

    def _changes(self, rows: Batch, weights: Words) -> Batch:
        return rows.select(self._buffered.passed).with_columns(self._buffered.renamed(rows) | {WEIGHT: weights.column})

    def _advance(self) -> Iterable[Batch]:
        if self._watermark_us == AFTER_ALL_US:
            if self._bounded:
                self._check_inserted(self._copies)
            self._index.clear()
        return ()

    def _check_inserted(self, copies: Words) -> None:
        if where(copies, self._stream, INT_MIN, -1).count:
            raise DataError(
                f'bolt "{self._bolt}" got a retraction of a row that was never inserted. With no key, an update or a '
                "delete must repeat every column of its row. If it has only the key, give key= to the spout of "
                "changes, or to as_changelog()."
            )

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        stream = self._stream
        if keys is None:
            ids = nonzero(self._copies, stream)
        else:
            ids = self._index.known(keys)
            ids = picked(ids, nonzero(picked(self._copies, ids, stream), stream), stream)
        for piece in self._index.keys.pieces(ids):
            copies = picked(self._copies, piece, stream)
            yield self._rows(piece, borrow=True).with_columns({_STORED_COPIES: copies.column})

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        for batch in batches:
            ids = self._add(batch)
            put(self._copies, ids, words_of(batch, _STORED_COPIES, self._stream), self._stream)
