"""Turns changes to aggregates into a changelog of retractions and insertions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.columns.column import Kind, is_set, word_kind
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, thread_count, thread_index
from streamgpu.operators.aggregate.base import AggregatorConfig
from streamgpu.operators.aggregate.group_state import GroupState
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.weights import row_schema
from streamgpu.state.strings import same_string, view_of
from streamgpu.state.words import NO_ROW, Words, between, joined, numbered, picked, put, words_of, zeros


@kernel
def mark_differences(
    rows: int,
    string: int,
    had: Bytes,
    has: Bytes,
    old: Longs,
    old_valid: Bytes,
    new: Longs,
    new_valid: Bytes,
    differs: Bytes,
) -> None:
    for row in range(thread_index(), rows, thread_count()):
        if had[row] & has[row]:
            if is_set(old_valid, row) != is_set(new_valid, row):
                differs[row] = 1
            elif is_set(new_valid, row):
                same = same_string(view_of(old, row), view_of(new, row)) if string else old[row] == new[row]
                differs[row] |= not same


@kernel
def choose_changes(rows: int, had: Bytes, has: Bytes, differs: Bytes, retracted: Bytes, inserted: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        changed = differs[row] | had[row] ^ has[row]
        retracted[row], inserted[row] = changed & had[row], changed & has[row]


def net_changes(old: Sequence[Batch], new: Iterable[Batch], stream: DeviceStream) -> Iterator[Batch]:
    """Retract the `old` rows and then insert the `new`, less those that are both. Rows are distinct, and all kept."""
    if old:
        index, new = KeyIndex(row_schema(old[0]), stream, exact=True), list(new)
        ids, found = list(map(index.add, old)), list(map(index.find, new))
        stays = zeros(index.count, stream)
        put(stays, joined(found, stream), 1, stream, larger=True)
        for batch, own in zip(old, ids, strict=True):
            yield _marked(replace(batch, keep=between(picked(stays, own, stream), 0, 0, stream)), -1, stream)
        new = (replace(batch, keep=between(own, NO_ROW, NO_ROW, stream)) for batch, own in zip(new, found, strict=True))
    yield from (_marked(batch, 1, stream) for batch in new)


def _marked(batch: Batch, weight: int, stream: DeviceStream) -> Batch:
    kept = batch.compact(stream)
    return kept.with_columns({WEIGHT: numbered(weight, kept.rows, stream, step=0).column})


class ChangelogEmitter:
    """The part of an aggregator that emits a changelog, when its results update.

    New rows are aggregated in `pending`, a separate `GroupState`. So the totals always equal what has been emitted, and
    a group's retraction is its result before the pending rows are merged in. Nothing is pending at a barrier.
    """

    def __init__(
        self, config: AggregatorConfig, totals: GroupState, results: Callable[[Words], Batch], stream: DeviceStream
    ) -> None:
        self.pending = GroupState(config.layout, totals.panes, stream)
        self._config, self._totals, self._results, self._stream = config, totals, results, stream

    def publish(self) -> Iterator[Batch]:
        """Merge what is pending, a piece at a time. Yield the retractions and then the insertions of each piece."""
        if touched := self.pending.groups.everything():
            yield from self.publish_some(touched.records)
        self.pending.clear()

    def publish_some(self, touched: Words) -> Iterator[Batch]:
        """Like `publish`, for some of the pending groups, which the caller must then remove."""
        for piece in touched.pieces(min(self.pending.piece_rows, self._totals.result_rows)):
            yield from self._merge(piece)

    def insert(self, records: Words) -> Iterator[Batch]:
        """Insert the results of some of the totals' groups, which have not been emitted before."""
        for piece in records.pieces(self._totals.result_rows):
            yield _marked(self._read(piece)[0], 1, self._stream)

    def retract(self, records: Words) -> Iterator[Batch]:
        """Retract the results of some of the totals' groups, and remove those."""
        for piece in self._totals.pieces(records):
            yield _marked(self._read(piece)[0], -1, self._stream)
        self._totals.remove(records, recurring=True)

    def current(self, work: Iterable[Batch]) -> Iterator[Batch]:
        """Do the work that brings the totals up to date, without its changes, and yield every group's result."""
        deque(work, maxlen=0)
        if found := self._totals.groups.everything():
            yield from (self._read(piece)[0] for piece in self._totals.pieces(found.records))

    def _merge(self, touched: Words) -> list[Batch]:
        stream, totals = self._stream, self._totals
        keys = totals.start(self.pending.partials(touched))  # So a group that is new has an old result too, of no rows.
        old, had = self._read(totals.groups.find(keys))
        self.pending.copy_into(totals, touched)
        new, has = self._read(groups := totals.groups.find(keys))
        totals.sweep(groups)
        rows, retracted, inserted = old.rows, stream.allocate(old.rows), stream.allocate(old.rows)
        stream.launch(choose_changes, rows, rows, had, has, self._differences(old, had, new, has), retracted, inserted)
        return [
            _marked(Batch(rows, old.columns, retracted), -1, stream),
            _marked(Batch(rows, new.columns, inserted), 1, stream),
        ]

    def _read(self, groups: Words) -> tuple[Batch, Buffer]:
        """Return the groups' results, and a byte for each group that says whether it has rows."""
        batch, marks = self._results(groups), self._totals.marks(groups)
        exists = between(words_of(batch, self._config.rows, self._stream), 1, INT_MAX, self._stream)
        return self._config.output(Batch(batch.rows, batch.columns, exists), marks, self._stream), exists

    def _differences(self, old: Batch, had: Buffer, new: Batch, has: Buffer) -> Buffer:
        stream, rows, differs = self._stream, old.rows, self._stream.filled(old.rows)
        for name in old.columns.keys() - {*self._config.layout.keys.names, TIME}:
            before, after = (batch.words((name,), stream, exact=True) for batch in (old, new))
            string, sides = (
                word_kind(before.type) is Kind.STRING,
                (before.values, before.valid, after.values, after.valid),
            )
            stream.launch(mark_differences, rows, rows, int(string), had, has, *sides, differs)
        return differs
