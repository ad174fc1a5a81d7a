"""Aggregation with no window."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.columns.column import Column
from streamgpu.core.time import AFTER_ALL_US, MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MIN, Bytes, Longs, thread_count, thread_index
from streamgpu.operators.aggregate.base import (
    FEW_MEMBERS,
    MEMBERS_PER_ROW,
    Aggregator,
    AggregatorConfig,
    DeferringAggregator,
)
from streamgpu.operators.aggregate.changelog import ChangelogEmitter
from streamgpu.operators.aggregate.group_state import GroupState
from streamgpu.operators.aggregate.layout import GROUPS, LATEST, ROW_TIME, STORED_LATEST, STORED_TIMES
from streamgpu.operators.aggregate.stored_form import due_after
from streamgpu.operators.base import RecordableStep
from streamgpu.state.panes import Panes
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.table import Insertion, TableRoom
from streamgpu.state.words import NO_ROW, Words, picked, put, where, words_of, zeros

_ONE_PANE = Panes(MILLISECOND_US, MILLISECOND_US)


class RunningAggregator(Aggregator, RecordableStep):
    """The aggregator with no window. It keeps one group for each key, and emits a changelog."""

    outlasts_stream = True

    def __init__(self, config: AggregatorConfig, eager: bool, stream: DeviceStream) -> None:
        """If `eager`, results follow each batch, and do not wait for a tick."""
        super().__init__(config, _ONE_PANE, stream)
        self._changes = ChangelogEmitter(config, self._totals, _timeless_results(self._totals), stream)
        self._pending.append(self._changes.pending)
        self._declare(self._totals, None)
        self._eager = eager
        self._pending_rows = 0

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._changes.pending.held_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        if not (batch := batch.compact(self._stream)).rows:
            return ()
        self._changes.pending.add(*_in_one_pane(batch, self._stream))
        return self._after_adding(batch.rows)

    def prepare(self, batch: Batch) -> TableRoom | None:
        pending = self._changes.pending
        is_usual = pending.only_inserts(batch) and not self._config.facts["processing"]
        return pending.groups.make_room(batch.rows) if is_usual else None

    def apply(self, batch: Batch, prepared: TableRoom, stream: DeviceStream) -> Insertion:
        batch, pane_times = _in_one_pane(batch, stream)
        return self._changes.pending.insert(batch, prepared, stream, pane_times)

    def finish(self, applied: Insertion) -> Iterable[Batch]:
        self._changes.pending.groups.finish(applied)
        return self._after_adding(applied.rows)

    def _after_adding(self, rows: int) -> Iterable[Batch]:
        self._pending_rows += rows
        # Emitting may read every member. With many members, it waits for enough rows to amortise that, or for a tick.
        is_due = self._totals.member_count() <= FEW_MEMBERS + MEMBERS_PER_ROW * self._pending_rows
        return self.flush() if self._eager and is_due else ()

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        if watermark_us == AFTER_ALL_US:
            yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        self._pending_rows = 0
        return self._changes.publish()

    def current(self) -> Iterable[Batch]:
        return self._changes.current(())


def _in_one_pane(batch: Batch, stream: DeviceStream) -> tuple[Batch, Column]:
    """Return the rows, with an event time if they have none, and the times that pick their pane."""
    nothing = zeros(batch.rows, stream).column
    return Batch(batch.rows, {TIME: nothing, **batch.columns}, batch.keep), nothing


@kernel
def find_silences(
    keys: int,
    starts: Longs,
    order: Longs,
    times: Longs,
    ttl: int,
    emitted: Longs,
    emitted_latest: Longs,
    pending: Longs,
    pending_latest: Longs,
    counts: Bytes,
) -> None:
    """`counts` marks each key's rows since its last silence of `ttl`.

    `emitted` and `pending` have the records of each row's key. They are left only in the first row of a key that has
    been silent since those records were.
    """
    for key in range(thread_index(), keys, thread_count()):
        head, fresh = order[starts[key]], NO_ROW
        last = emitted_latest[head] if emitted[head] != NO_ROW else times[head]
        last = pending_latest[head] if pending[head] != NO_ROW else last
        for at in range(starts[key], starts[key + 1]):
            fresh = at if times[order[at]] - ttl >= last else fresh
            last = max(last, times[order[at]])
        for at in range(starts[key], starts[key + 1]):
            counts[order[at]] = at >= fresh
            if at > starts[key] or fresh == NO_ROW:
                emitted[order[at]], pending[order[at]] = NO_ROW, NO_ROW


class ExpiringAggregator(DeferringAggregator):
    """The aggregator with no window whose keys have a time to live. It retracts the result of a key that it forgets.

    Rows wait for the watermark, so that a silence is judged by their times in order. A late row counts at its arrival.
    """

    outlasts_stream = True

    def __init__(self, config: AggregatorConfig, ttl_us: int, eager: bool, stream: DeviceStream) -> None:
        super().__init__(config, _ONE_PANE, stream)
        self._changes = ChangelogEmitter(config, self._totals, _timeless_results(self._totals), stream)
        self._pending.append(self._changes.pending)
        self._ttl_us, self._eager = ttl_us, eager
        self._waiting = self._declare_waiting([TIME])
        self.tables[GROUPS] = replace(self.tables[GROUPS], due=due_after(STORED_LATEST, ttl_us))

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._changes.pending.held_bytes

    def flush(self) -> Iterator[Batch]:
        yield from super().flush()
        yield from self._changes.publish()

    def current(self) -> Iterable[Batch]:
        return self._changes.current(self.advance(AFTER_ALL_US))

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        """A key from before there was a ttl lives as if its last row had come at the watermark."""
        if table == GROUPS and STORED_LATEST not in rows.schema.names:
            watermark_us = max(facts["watermark_us"] for facts in stored.facts)
            rows = rows.append_column(STORED_TIMES, pa.repeat(1, rows.num_rows))
            rows = rows.append_column(STORED_LATEST, pa.repeat(watermark_us, rows.num_rows))
        return super().upgrade(stored, table, rows)

    def _add(self, batch: Batch) -> None:
        self._waiting.add(batch)

    def _advance(self) -> Iterator[Batch]:
        has_ended = self._watermark_us == AFTER_ALL_US
        for batch in self._late.release_with(self._waiting, self._watermark_us):
            yield from self._take(batch)
            if self._eager and self._changes.pending.used_bytes > self._stream.batch_bytes:
                yield from self._changes.publish()
        if not has_ended:
            self._changes.pending.remove(self._expired(self._changes.pending), recurring=True)
            yield from self._changes.retract(self._expired(self._totals))
        if self._eager or has_ended:
            yield from self._changes.publish()

    def _take(self, batch: Batch) -> Iterator[Batch]:
        """The batch is in order of arrival."""
        stream, totals, pending = self._stream, self._totals, self._changes.pending
        times, nothing = (
            words_of(batch, ARRIVAL if ARRIVAL in batch.columns else TIME, stream),
            zeros(batch.rows, stream),
        )
        keys, counts = batch.with_columns({TIME: nothing.column}), stream.allocate(batch.rows)
        by_key = segments_of(KeyIndex(self._config.layout.keys, stream).add(batch), stream)
        emitted, unsent = totals.groups.find(keys), pending.groups.find(keys)
        latest = [
            picked(state.measure(LATEST), found, stream) for state, found in ((totals, emitted), (pending, unsent))
        ]
        # A key is renewed at once, though its rows are merged in only when they are emitted.
        put(totals.measure(LATEST), emitted, times, stream, larger=True)
        order = by_key.count, by_key.starts.buffer, by_key.order.buffer, times.buffer, self._ttl_us
        records = emitted.buffer, latest[0].buffer, unsent.buffer, latest[1].buffer
        stream.launch(find_silences, by_key.count, *order, *records, counts)
        pending.remove(picked(unsent, where(unsent, stream, 0), stream), recurring=True)
        yield from self._changes.retract(picked(emitted, where(emitted, stream, 0), stream))
        pending.add(Batch(batch.rows, batch.columns | {ROW_TIME: times.column}, counts), nothing.column)

    def _expired(self, state: GroupState) -> Words:
        if (found := state.groups.everything()) is None:
            return zeros(0, self._stream)
        latest = picked(state.measure(LATEST), found.records, self._stream)
        return picked(
            found.records, where(latest, self._stream, INT_MIN, self._watermark_us - self._ttl_us), self._stream
        )


def _timeless_results(totals: GroupState) -> Callable[[Words], Batch]:
    def results(records: Words) -> Batch:
        batch = totals.results(records)
        return batch.select(name for name in batch.columns if name != TIME)

    return results
