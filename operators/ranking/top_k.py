"""The best rows of each key: in each window, or so far as an updating stream. Ties go to the earlier row."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, TIME, WEIGHT, Batch
from streamgpu.columns.column import Column
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Bytes, Longs, address_of, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.buffering import windowing
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, OneInputSpec, Settings, Tables
from streamgpu.operators.buffering.columns import (
    KEY_LAST,
    BufferedColumns,
    StandIns,
    due_after,
    listed,
    stable_names,
    stored_times,
    with_words,
)
from streamgpu.operators.buffering.windowing import FIRST, LAST
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.operators.windows import Window
from streamgpu.primitives.compact import kept_rows
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.lists import KeyLists, find_lists, set_lists
from streamgpu.state.rows.runs import SortedRun, SortedRuns
from streamgpu.state.rows.sorting import SortKey, changes_in, contenders, segments_of, sift_rows
from streamgpu.state.rows.store import RowStore
from streamgpu.state.rows.waiting import WaitingRows, with_keys
from streamgpu.state.store.tables import Times
from streamgpu.state.words import Words, joined, numbered, picked, put, where, words_of, zeros


@kernel
def rank_segments(segments: int, starts: Longs, order: Longs, changes: Bytes, k: int, ranks: Longs) -> None:
    """Rank each segment's first `k` rows from 1. With `changes`, rows that tie share a rank, and so all get in."""
    for segment in range(thread_index(), segments, thread_count()):
        rank = 1
        for at in range(starts[segment], starts[segment + 1]):
            if address_of(changes) == 0 or changes[at] != 0:
                rank = at - starts[segment] + 1
            if rank > k:
                break
            ranks[order[at]] = rank


@kernel
def compare_ranks(count: int, before: Longs, after: Longs, shown: int, gone: Bytes, come: Bytes) -> None:
    """A rank of 0 is outside the top. A row that moves within it matters only if its rank is `shown`."""
    for at in range(thread_index(), count, thread_count()):
        moved = before[at] != after[at] if shown else (before[at] == 0) != (after[at] == 0)
        gone[at], come[at] = moved and before[at] != 0, moved and after[at] != 0


@kernel
def find_lives(keys: int, starts: Longs, order: Longs, ttl: int, lasts: Longs, alive: Longs) -> None:
    """Give each row its key's latest time in place of its own, and flag the rows since the key last started afresh."""
    for key in range(thread_index(), keys, thread_count()):
        born, last = starts[key], lasts[order[starts[key]]]
        for at in range(starts[key], starts[key + 1]):
            born = at if lasts[order[at]] - last >= ttl else born
            last = max(last, lasts[order[at]])
        for at in range(starts[key], starts[key + 1]):
            lasts[order[at]], alive[order[at]] = last, at >= born


@kernel
def deal_windows(
    count: int, firsts: Longs, lasts: Longs, origin: int, every: int, closed: int, block: int, turn: int, turns: int
) -> None:
    """Turn ranges of windows into the first and the count of those that have this `turn`, among the `closed` ones.

    Windows are counted from `origin`, and dealt to the turns `block` at a time. No range has two blocks of one turn.
    """
    for at in range(thread_index(), count, thread_count()):
        first, last = (firsts[at] - origin) // every, (lasts[at] - origin) // every
        start = (first // block + (turn + turns - first // block % turns) % turns) * block
        first, end = max(first, start), min(min(last + 1, closed), start + block)
        firsts[at], lasts[at] = origin + first * every, max(end - first, 0)


@dataclass(frozen=True)
class Top(OneInputSpec):
    """The spec of top-N, and of deduplication that keeps each key's last row."""

    k: int
    by: Sequence[Typed]
    """The sort keys. If there are none, the latest rows are the best."""
    reverse: Sequence[bool]
    ties: bool = False
    rank: str | None = None
    window: Window | None = None
    adds_bounds: bool = False
    ttl_us: int | None = None
    """With no window: how long a key is kept after its last row."""

    kind = "top"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "runs_to_latest", self.ttl_us is not None)

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use, order=True, also=self.by)]

    def settings(self, use: Use) -> Settings:
        return {
            "keys": stable_names(self.source.keys),
            "ranking": stable_names(self.by),
            "reverse": list(map(str, self.reverse)),
            "k": [f"{self.k}{' with ties' * self.ties}"],
            "window": [repr(self.window)] if self.window else [],
            "ttl": [format_duration(self.ttl_us)] if self.ttl_us else [],
        }

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        if setting == "ttl":
            return None if now else "its ttl= has gone, but it holds rows for that. A very long ttl= would be accepted"
        if setting == "reverse":
            return "it has kept the rows at the other end of its ranking, since reverse= has changed"
        return super().refusal(setting, before, now)

    def kept_schema(self, use: Use) -> pa.Schema:
        return with_words(self.buffered(use)[0].schema, [KEY_LAST] if self.ttl_us else windowing.columns(self.window))

    @property
    def closes_by(self) -> str:
        """The column that has the next of a row's windows to close."""
        return FIRST if windowing.overlaps(self.window) else LAST

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        schema = self.kept_schema(use)
        if self.window:
            return {"rows": buffered.table(schema, due_after(self.closes_by))}
        if self.ttl_us:
            rows = buffered.table(schema, self._expiry)
            return {"rows": rows, "waiting": buffered.table(schema, due_after(KEY_LAST))}
        return {"rows": replace(buffered.table(schema), outlasts_stream=True)}

    def _expiry(self, rows: pa.RecordBatch, watermark_us: int) -> Times:
        """The keys that are left at the end of the stream stay, so that they can still be read."""
        assert self.ttl_us is not None
        if watermark_us == AFTER_ALL_US:
            return np.full(rows.num_rows, INT_MAX)
        return due_after(KEY_LAST, self.ttl_us - 1)(rows, watermark_us)

    def summary(self) -> str:
        best = f"top {self.k} by {listed(self.by)}" if self.by else "latest row"
        keys = f" for each {listed(self.source.keys)}" if self.source.keys else ""
        ttl = f", forgetting a key after {format_duration(self.ttl_us)}" if self.ttl_us else ""
        return f"{best}{keys}, {f'in {self.window!r}' if self.window else 'updating'}{ttl}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        own = windowing.kernels(self.window) if self.window else [compare_ranks, find_lists, set_lists]
        own += [deal_windows] if windowing.overlaps(self.window) else []
        return [rank_segments, find_lives if self.ttl_us else sift_rows, *own]

    def host_work(self, use: Use) -> Sequence[str]:
        return windowing.host_work(self.window)

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return (_WindowTop if self.window else _ExpiringTop if self.ttl_us else _RunningTop)(self, use, context.stream)


class _TopK(BufferingOperator):
    """The base of the top-N operators, which store candidate rows and rank them within each key."""

    def __init__(self, spec: Top, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._spec = spec
        (self._buffered,) = spec.buffered(use)
        self._store = RowStore(spec.kept_schema(use), stream, spare=0 if spec.window else 1)

    def current(self) -> Iterable[Batch]:
        """Yield the rows that its output would have if its input ended now, less closed windows. That spends it."""
        return self.advance(AFTER_ALL_US)

    def _sifted(self, batch: Batch, *more: str) -> Batch:
        """Drop most of the rows that lose within the batch, before any is copied or sorted. `more` are further keys."""
        stream, spec, buffered = self._stream, self._spec, self._buffered
        if batch.rows <= 2 * spec.k:
            return batch
        index = KeyIndex(buffered.key_schema(*more), stream)
        ids = index.add(buffered.keys_of(batch, *more))
        if index.count * spec.k >= batch.rows:
            return batch
        name, descending = (spec.by[0].identity, not spec.reverse[0]) if spec.by else (TIME, True)
        keep = contenders(SortKey(batch.words((name,), stream), descending), spec.k, ids, index.count, stream)
        return Batch(batch.rows, batch.columns, keep).compact(stream)

    def _ranks(self, ids: Words, rows: Words) -> Words:
        """Return each row's rank among these rows of its id, or 0 if it is outside the top."""
        stream, spec, order = self._stream, self._spec, self._buffered.order
        names = [typed.identity for typed in spec.by]
        batch = self._store.take(rows, {*names, *order}, borrow=True)
        by = [
            SortKey(batch.words((name,), stream), not reverse)
            for name, reverse in zip(names, spec.reverse, strict=True)
        ]
        in_order = [] if spec.ties else [SortKey(batch.words((name,), stream), not by) for name in order]
        groups, ranks = segments_of(ids, stream, [*by, *in_order]), zeros(rows.count, stream)
        changes = changes_in(by, groups.order, stream) if spec.ties else None
        segments = groups.count, groups.starts.buffer, groups.order.buffer
        stream.launch(rank_segments, groups.count, *segments, changes, spec.k, ranks.buffer)
        return ranks

    def _outputs(self, rows: Words, ranks: Words) -> Iterator[tuple[Batch, dict[str, Column]]]:
        """Yield these rows in pieces, as they are kept and as they are emitted."""
        first = 0
        for piece in self._store.pieces(rows):
            batch = self._store.take(piece)
            columns = self._buffered.renamed(batch) | batch.select(self._buffered.passed).columns
            if self._spec.rank is not None:
                columns[self._spec.rank] = ranks.slice(first, piece.count).column
            first += piece.count
            yield batch, columns


class _WindowTop(_TopK):
    """The operator of top-N in windows.

    Rows pile up until they have doubled, and only then are the losers dropped, so a large `k` costs no more. Where
    windows overlap a row is kept once, unless it loses among the rows that are in just the same windows as itself.
    """

    independent_rows = True

    def __init__(self, spec: Top, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        assert spec.window is not None
        self._window = spec.window
        self._range = (FIRST, LAST) if windowing.overlaps(spec.window) else (LAST,)
        """The columns that say which windows a row is in."""
        self._by_end = SortedRuns(stream)
        self._prune_at_rows = SLACK_ROWS

    @property
    def state_bytes(self) -> int:
        return self._store.held_bytes + self._by_end.held_bytes

    def reads(self, input: int) -> Iterable[str]:
        return ()

    def process(self, batch: Batch) -> Iterable[Batch]:
        stream = self._stream
        batch, left_out = late.admit(batch, self._window, stream)
        if (batch := self._buffered.received(batch, stream)).rows:
            self._add(self._sifted(windowing.in_windows(batch, self._window, stream), *self._range))
            if self._store.count > self._prune_at_rows:
                self._prune()
        return left_out

    def _advance(self) -> Iterator[Batch]:
        if windowing.overlaps(self._window):
            yield from self._close_overlapping()
        elif (closed := self._by_end.pop_before(self._watermark_us)).count:
            places, ranks = self._best(closed)
            yield from self._emit(picked(closed, places, self._stream), ranks, None)
        if self._store.count and 2 * self._by_end.count <= self._store.count:
            self._prune()

    def _close_overlapping(self) -> Iterator[Batch]:
        """Rank the rows of the windows that have closed. They take turns, so that few are expanded at once."""
        stream, store, window, watermark_us = self._stream, self._store, self._window, self._watermark_us
        if (origin_us := self._by_end.earliest()) >= watermark_us:
            return
        rows, open_us = self._by_end.pop_before(watermark_us), windowing.first_open(window, watermark_us)
        closed, block = (open_us - origin_us) // window._every_us, max(store.piece_rows // rows.count, 1)
        turns = -(-(windowing.most_per_row(window) - 1) // block) + 1
        for turn in range(min(turns, -(-closed // block))):
            firsts, counts = (picked(store.column(name), rows, stream) for name in (FIRST, LAST))
            deal = origin_us, window._every_us, closed, block, turn, turns
            stream.launch(deal_windows, rows.count, rows.count, firsts.buffer, counts.buffer, *deal)
            for at, windows in windowing.each_window(firsts, counts, window, rows.count * block, stream):
                copies = picked(rows, at, stream)
                places, ranks = self._best(copies, windows)
                yield from self._emit(
                    picked(copies, places, stream), ranks, windows.take(places.buffer, places.count, stream)
                )
        rows = picked(rows, where(picked(store.column(LAST), rows, stream), stream, watermark_us), stream)
        put(store.column(FIRST), rows, open_us, stream)
        self._schedule(rows)

    def _emit(self, rows: Words, ranks: Words, windows: Batch | None) -> Iterator[Batch]:
        """Where windows overlap, `windows` has the one in which each row has its rank."""
        first = 0
        for batch, columns in self._outputs(rows, ranks):
            window = batch if windows is None else windows.slice(first, batch.rows)
            bounds = windowing.bounds_of(window, self._stream) if self._spec.adds_bounds else {}
            yield Batch(batch.rows, bounds | columns | {TIME: window.columns[LAST]})
            first += batch.rows

    def _best(self, rows: Words, windows: Batch | None = None) -> tuple[Words, Words]:
        """Rank rows within their keys and `windows`, or else their ranges. Return the winners' places and ranks."""
        stream, buffered = self._stream, self._buffered
        more = self._range if windows is None else (LAST,)
        batch = self._store.take(rows, (*buffered.keys, *more), borrow=True)
        keys = buffered.keys_of(batch if windows is None else batch.with_columns(windows.columns), *more)
        ranks = self._ranks(KeyIndex(buffered.key_schema(*more), stream).add(keys), rows)
        best = where(ranks, stream, 1)
        return best, picked(ranks, best, stream)

    def _winners(self, rows: Words) -> Words:
        return picked(rows, self._best(rows)[0], self._stream) if rows.count else rows

    def _prune(self) -> None:
        self._store.keep(self._winners(self._by_end.rows()))
        self._by_end.clear()
        self._schedule(numbered(0, self._store.count, self._stream))
        self._prune_at_rows = 2 * self._store.count + SLACK_ROWS

    def _add(self, batch: Batch) -> None:
        self._schedule(numbered(self._store.append(batch), batch.rows, self._stream))

    def _schedule(self, rows: Words) -> None:
        lasts = picked(self._store.column(self._spec.closes_by), rows, self._stream)
        self._by_end.add(SortedRun.sorted(None, lasts, rows, self._stream))

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        store, rows = self._store, self._by_end.rows()
        rows = rows if keys is None else with_keys(store, rows, self._buffered.keys, keys, self._stream)
        return (store.take(piece, borrow=True) for piece in store.pieces(self._winners(rows)))

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        self._store.reserve(rows)
        for batch in batches:
            self._add(batch)

    def _stand_ins(self, stored: StoredBolt) -> StandIns:
        """Format 1 has a copy of a row for each of its windows. Each copy becomes a row of that one window."""
        return {FIRST: LAST}


class _RunningTop(_TopK):
    """The operator of top-N with no window, which emits a changelog.

    A batch is ranked together with the stored rows of its own keys. Each row's spare word has its rank.
    """

    def __init__(self, spec: Top, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._lists = KeyLists(self._buffered.key_schema(), stream)
        self._listed = 0

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._store.held_bytes + self._lists.held_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        if (batch := self._buffered.received(batch, self._stream)).rows:
            yield from self._changes(*self._add(self._sifted(batch)), BEFORE_ALL_US)
            self._free_losers()

    def current(self) -> Iterator[Batch]:
        deque(super().current(), maxlen=0)
        rows = self._lists.rows()
        for piece, columns in self._outputs(rows, picked(self._store.spare(0), rows, self._stream)):
            yield Batch(piece.rows, columns)

    def _changes(self, rows: Words, before: Words, after: Words, least_us: int | None) -> Iterator[Batch]:
        """Retract and insert the rows whose ranks changed, no earlier than `least_us` or else their `KEY_LAST`.

        Without a TTL a row keeps its own time, so that its retraction repeats that.
        """
        stream, shown = self._stream, int(self._spec.rank is not None)
        gone, come = stream.allocate(rows.count), stream.allocate(rows.count)
        stream.launch(compare_ranks, rows.count, rows.count, before.buffer, after.buffer, shown, gone, come)
        for weight, flags, ranks in (-1, gone, before), (1, come, after):
            moved = Words(*kept_rows(flags, rows.count, stream))
            for piece, columns in self._outputs(picked(rows, moved, stream), picked(ranks, moved, stream)):
                least = words_of(piece, KEY_LAST, stream) if least_us is None else least_us
                put(words_of(piece, TIME, stream), None, least, stream, larger=True)
                yield Batch(piece.rows, columns | {WEIGHT: numbered(weight, piece.rows, stream, step=0).column})

    def _free_losers(self) -> None:
        if not self._listed or max(2 * self._store.count, self._lists.written) > 6 * self._listed + SLACK_ROWS:
            live = map(self._store.take, self._store.pieces(self._lists.rows()))
            self._forget()
            for piece in live:
                self._add(piece)

    def _add(self, batch: Batch, ttl_us: int = INT_MAX) -> tuple[Words, Words, Words]:
        """Return the batch's rows and their keys' listed rows, with their ranks before and after."""
        stream, store = self._stream, self._store
        new_ids = self._lists.index.add(self._buffered.keys_of(batch))
        old_ids, old_rows = self._lists.remove(new_ids)
        ids = joined([old_ids, new_ids], stream)
        rows = joined([old_rows, numbered(store.append(batch), batch.rows, stream)], stream)
        before, after = picked(store.spare(0), rows, stream), self._new_ranks(ids, rows, ttl_us)
        put(store.spare(0), rows, after, stream)
        best = where(after, stream, 1)
        self._lists.replace(picked(ids, best, stream), picked(rows, best, stream))
        self._listed += best.count - old_rows.count
        return rows, before, after

    def _new_ranks(self, ids: Words, rows: Words, ttl_us: int) -> Words:
        return self._ranks(ids, rows)

    def _advance(self) -> Iterable[Batch]:
        return ()

    def _forget(self) -> None:
        self._store = RowStore(self._store.schema, self._stream, spare=1)
        self._lists, self._listed = KeyLists(self._buffered.key_schema(), self._stream), 0

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        store, lists = self._store, self._lists
        if table == "rows":
            rows = lists.rows() if keys is None else lists.spans(lists.index.find(keys)).all_pairs()[1]
            yield from (store.take(piece, borrow=True) for piece in store.pieces(rows))

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        """Ranks are not stored. Once all of a key's rows are back, they rank as they did."""
        self._store.reserve(rows)
        for batch in batches:
            self._add(batch)


class _ExpiringTop(_RunningTop):
    """The operator of top-N with a TTL, which retracts and forgets a key's rows once the key has been silent that long.

    Whether a key was silent is known only in event order, so rows wait for the watermark. While a row waits, its
    `KEY_LAST` is the time at which it counts: its own, or its arrival if it is late.
    """

    def __init__(self, spec: Top, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        assert spec.ttl_us is not None
        self._ttl_us = spec.ttl_us
        self._waiting = self._buffers["waiting"] = WaitingRows(self._store.schema, [KEY_LAST], stream)
        self._by_last = SortedRuns(stream)
        """The keys' ids by their last times. A key's earlier entries stay, and are passed over when they come up."""

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._by_last.held_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        self._waiting.add(batch.with_columns({KEY_LAST: batch.columns[ARRIVAL if ARRIVAL in batch.columns else TIME]}))
        return ()

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        """A key that was stored with no TTL is taken to have had its last row at the watermark, or later."""
        if KEY_LAST not in rows.schema.names:
            watermark_us = max(facts["watermark_us"] for facts in stored.facts)
            rows = rows.append_column(KEY_LAST, pa.array(stored_times(rows, TIME).clip(min=watermark_us)))
        return super().upgrade(stored, table, rows)

    def _advance(self) -> Iterator[Batch]:
        for batch in self._waiting.release(self._watermark_us):
            yield from self._changes(*self._add(batch, self._ttl_us), None)
            self._free_losers()
        if self._watermark_us < AFTER_ALL_US:
            yield from self._expire(self._watermark_us - self._ttl_us)

    def _expire(self, last_us: int) -> Iterator[Batch]:
        """Forget the keys whose last row is no later than this."""
        stream, store = self._stream, self._store
        if (ids := self._by_last.pop_before(last_us + 1)).count == 0:
            return
        ids = segments_of(ids, stream).firsts(ids, stream)
        owners, rows = self._lists.spans(ids).all_pairs()
        silent = where(picked(store.column(KEY_LAST), rows, stream), stream, INT_MIN, last_us)
        _, rows = self._lists.remove(picked(ids, picked(owners, silent, stream), stream))
        self._listed -= rows.count
        ranks = picked(store.spare(0), rows, stream)
        yield from self._changes(rows, ranks, zeros(rows.count, stream), self._watermark_us)
        self._free_losers()

    def _new_ranks(self, ids: Words, rows: Words, ttl_us: int) -> Words:
        """Renew the rows' keys. A row from before a silence of `ttl_us` is outside the top."""
        stream, column = self._stream, self._store.column(KEY_LAST)
        keys, lasts, alive = segments_of(ids, stream), picked(column, rows, stream), zeros(rows.count, stream)
        segments = keys.count, keys.starts.buffer, keys.order.buffer
        stream.launch(find_lives, keys.count, *segments, ttl_us, lasts.buffer, alive.buffer)
        put(column, rows, lasts, stream)
        self._by_last.add(SortedRun.sorted(None, keys.firsts(lasts, stream), keys.firsts(ids, stream), stream))
        places, ranks = where(alive, stream, 1), zeros(rows.count, stream)
        put(ranks, places, self._ranks(picked(ids, places, stream), picked(rows, places, stream)), stream)
        return ranks

    def _forget(self) -> None:
        super()._forget()
        self._by_last.clear()
