"""Top-N of rows that may be retracted. Any row may move up, so every row is kept, in order within its key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, TIME, WEIGHT, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.buffering import windowing
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, due_after, listed, stable_names, with_words
from streamgpu.operators.buffering.windowing import END, FIRST, LAST, START
from streamgpu.operators.ranking.top_k import Top
from streamgpu.operators.spec import InputSpec, OperatorContext, Use
from streamgpu.state.rows.keys import KeyIndex, by_position
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.trees import Leaders, OrderedRows, change_trees, list_leaders
from streamgpu.state.rows.weights import consolidate, net_weights, unknown_retraction, weights_of
from streamgpu.state.words import Words, allocated, joined, numbered, picked, put, scale_words, scaled, where, words_of

_COPIES = "row copies"


@kernel
def measure_ranges(count: int, firsts: Longs, lasts: Longs, every: int, out: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        out[at] = (lasts[at] - firsts[at]) // every + 1


@dataclass(frozen=True)
class UpdatingTop(Top):
    """The spec of top-N and `unique` on an updating stream, and of top-N in windows that late rows may correct.

    Retractions have no order, so of rows that tie the earlier in time wins, and then the one with the lesser values.
    """

    keeps_first: bool = False
    """With nothing to rank by: whether the earliest row is the best."""
    lateness_us: int | None = None
    """How long a window is kept after its end. With None it is kept for ever."""

    kind = "updating top"
    passes_late_rows = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_time", self.window is not None)

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use, also=self.by)]

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [replace(spec, time=self.source.timed) for spec in super().input_specs(use)]

    def settings(self, use: Use) -> Settings:
        """The columns are among them, since a retraction is matched by them all."""
        columns = stable_names(self.buffered(use)[0].input_spec.columns.values())
        order = ["earliest first" if self.keeps_first else "the usual", f"{'with' if self.source.timed else 'no'} time"]
        lateness = [] if self.lateness_us is None else [format_duration(self.lateness_us)]
        return {**super().settings(use), "columns": columns, "order": order, "allowed lateness": lateness}

    def kept_schema(self, use: Use) -> pa.Schema:
        """A row is kept once for each window that it is in."""
        own = (field for field in self.buffered(use)[0].schema if self.source.timed or field.name != TIME)
        return with_words(pa.schema(own), [START, END, LAST] if self.window else [])

    def tables(self, use: Use) -> Tables:
        (buffered,), schema = self.buffered(use), with_words(self.kept_schema(use), [_COPIES])
        if self.lateness_us is None:
            return {"rows": replace(buffered.table(schema), outlasts_stream=True)}
        return {"rows": buffered.table(schema, due_after(LAST, self.lateness_us), expires=True)}

    def summary(self) -> str:
        best = f"top {self.k} by {listed(self.by)}" if self.by else f"{'first' if self.keeps_first else 'last'} row"
        keys = f" for each {listed(self.source.keys)}" if self.source.keys else ""
        return f"{best}{keys}{f' in {self.window!r}' if self.window else ''}, keeping every row"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [change_trees, list_leaders, net_weights, scale_words, *windowing.kernels(self.window)]

    def ordered_by(self, use: Use) -> Sequence[str]:
        return use.columns

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _UpdatingTop(self, use, context.stream)


class _UpdatingTop(BufferingOperator):
    """The operator of `UpdatingTop`. It lists the top of a batch's keys before and after, and emits the difference."""

    def __init__(self, spec: UpdatingTop, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._spec, self._emits_time = spec, use.time and spec.source.timed
        self._bolt, (self._buffered,) = use.bolt, spec.buffered(use)
        by = [(typed.identity, not reverse) for typed, reverse in zip(spec.by, spec.reverse, strict=True)]
        ranking = [(LAST, False)] * bool(spec.window) + by
        self._tied = len(ranking) * spec.ties
        order = ranking + [(TIME, not (by or spec.keeps_first))] * spec.source.timed
        self._rows = OrderedRows(spec.kept_schema(use), self._buffered.key_schema(), order, stream)
        self._sweep_at_rows, self._sweep_at_us = SLACK_ROWS, BEFORE_ALL_US

    @property
    def state_bytes(self) -> int:
        return self._rows.held_bytes

    def process(self, batch: Batch) -> Iterator[Batch]:
        spec, stream = self._spec, self._stream
        if spec.window and spec.lateness_us is not None and ARRIVAL in batch.columns:
            # A late row is judged as if it had come that much sooner.
            arrivals = batch.columns[ARRIVAL]
            sooner = scaled(words_of(batch, ARRIVAL, stream), stream, plus=-spec.lateness_us)
            put(sooner, None, words_of(batch, TIME, stream), stream, larger=True)
            batch, left_out = late.admit(batch.with_columns({ARRIVAL: sooner.column}), spec.window, stream)
            yield from (late.LateBatch(each.rows, each.columns | {ARRIVAL: arrivals}, each.keep) for each in left_out)
        for rows in self._in_windows(batch.compact(stream)):
            if rows.rows:
                yield from self._change(rows)
        if self._rows.store.count > self._sweep_at_rows:
            self._sweep()

    def output_watermark(self, input_us: int) -> int:
        return input_us if input_us == AFTER_ALL_US else max(input_us - (self._spec.lateness_us or 0), BEFORE_ALL_US)

    def current(self) -> Iterator[Batch]:
        stream = self._stream
        rows = self._rows.store.take(self._live(None), [*self._buffered.keys, *[LAST] * bool(self._spec.window)])
        top = self._leaders(*self._distinct(self._rows.key_ids(self._buffered.keys_of(rows)), rows))
        copies, _ = Spans(None, top.weights, stream).all_pairs()
        ids, ranks = picked(top.ids, copies, stream), picked(top.ranks, copies, stream)
        return self._outputs(Leaders(ids, ranks, numbered(1, ids.count, stream, step=0)))

    def _in_windows(self, batch: Batch) -> Iterator[Batch]:
        """Yield each row once for each window that it is in, and that is still kept."""
        window, stream = self._spec.window, self._stream
        if window is None or not windowing.overlaps(window):
            yield batch if window is None else windowing.in_windows(batch, window, stream)
            return
        batch = consolidate(batch, stream)  # It is cut into pieces, so no retraction may be left ahead of its own row.
        ranges, counts = windowing.in_windows(batch, window, stream), allocated(batch.rows, stream)
        firsts, lasts = words_of(ranges, FIRST, stream), words_of(ranges, LAST, stream)
        stream.launch(
            measure_ranges, batch.rows, batch.rows, firsts.buffer, lasts.buffer, window._every_us, counts.buffer
        )
        most = max(stream.batch_bytes * batch.rows // max(batch.nbytes, 1), 1)
        for places, windows in windowing.each_window(firsts, counts, window, most, stream):
            yield batch.take(places.buffer, places.count, stream).with_columns(windows.columns)

    def _change(self, batch: Batch) -> Iterator[Batch]:
        stream, key_ids = self._stream, self._rows.key_ids(self._buffered.keys_of(batch))
        probes = self._distinct(key_ids, batch)
        before = self._leaders(*probes)
        if not self._rows.change(key_ids, batch, weights_of(batch, stream)):
            raise unknown_retraction(self._bolt)
        after = self._leaders(*probes)
        weights = joined([scaled(before.weights, stream, times=-1), after.weights], stream)
        ids, ranks = joined([before.ids, after.ids], stream), joined([before.ranks, after.ranks], stream)
        moves = consolidate(Batch(ids.count, {"id": ids.column, "rank": ranks.column, WEIGHT: weights.column}), stream)
        return self._outputs(Leaders(*(words_of(moves, name, stream) for name in ("id", "rank", WEIGHT))))

    def _distinct(self, key_ids: Words, batch: Batch) -> tuple[Words, Words | None]:
        """Return each key's id once, or with windows each pair of that and a window."""
        stream, columns = self._stream, [key_ids.column, *([batch.columns[LAST]] if self._spec.window else [])]
        index = KeyIndex(by_position(pa.int64() for _ in columns), stream)
        index.add(Batch(batch.rows, dict(zip(index.keys.schema.names, columns, strict=True))))
        found = index.keys.take(numbered(0, index.count, stream))
        return words_of(found, "0", stream), words_of(found, "1", stream) if self._spec.window else None

    def _leaders(self, key_ids: Words, windows: Words | None) -> Leaders:
        return self._rows.leaders(key_ids, windows, self._spec.k, tied=self._tied, ranked=self._spec.rank is not None)

    def _outputs(self, leaders: Leaders) -> Iterator[Batch]:
        spec, store, first = self._spec, self._rows.store, 0
        for piece in store.pieces(leaders.ids):
            rows = store.take(piece)
            columns = windowing.bounds_of(rows, self._stream) if spec.adds_bounds else {}
            columns |= self._buffered.renamed(rows) | {WEIGHT: leaders.weights.slice(first, piece.count).column}
            if spec.rank is not None:
                columns[spec.rank] = leaders.ranks.slice(first, piece.count).column
            if self._emits_time:
                columns[TIME] = rows.columns[LAST if spec.window else TIME]
            first += piece.count
            yield Batch(piece.count, columns)

    def _advance(self) -> Iterable[Batch]:
        if self._spec.window and self._spec.lateness_us is not None and self._watermark_us >= self._sweep_at_us:
            self._sweep()
            kept_us = self._spec.window._size_us + self._spec.lateness_us
            self._sweep_at_us = min(self._watermark_us + kept_us, AFTER_ALL_US)
        return ()

    def _live(self, keys: Batch | None) -> Words:
        stream, ids = self._stream, self._rows.ids(keys)
        if self._spec.lateness_us is None:
            return ids
        lasts = picked(self._rows.store.column(LAST), ids, stream)
        return picked(ids, where(lasts, stream, self.output_watermark(self._watermark_us)), stream)

    def _sweep(self) -> None:
        self._rows.keep(live := self._live(None), self._buffered.keys_of)
        self._sweep_at_rows = self._rows.store.count + live.count + SLACK_ROWS

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        return self._rows.with_copies(self._live(keys), _COPIES, borrow=True)

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        for batch in batches:
            key_ids = self._rows.key_ids(self._buffered.keys_of(batch))
            self._rows.change(key_ids, batch, words_of(batch, _COPIES, self._stream))
