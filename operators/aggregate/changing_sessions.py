"""Gives each row of a table the bounds of its session, by which a running aggregate then groups the rows.

A retraction may split a session, and an insertion may join two. So every row is kept, in order of time within its key,
and a row whose session's bounds move is retracted and inserted again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.columns.column import WordColumn
from streamgpu.core.time import MILLISECOND_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, BufferingSpec, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, OperatorInput, listed, stable_names, with_words
from streamgpu.operators.spec import InputSpec, OperatorContext, Use
from streamgpu.state.layout import BOUND
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.trees import OrderedRows, change_trees, list_leaders
from streamgpu.state.rows.weights import consolidate, net_weights, unknown_retraction, weights_of
from streamgpu.state.words import Words, allocated, joined, numbered, picked, scale_words, scaled, words_of

SESSION_BOUNDS = "session start", "session end"
"""The columns that it adds."""
_ID, _COPIES = "row id", "row copies"


@kernel
def bound_sessions(keys: int, offsets: Longs, times: Longs, gap: int, starts: Longs, ends: Longs) -> None:
    """Each key's `times` are in order. The bounds are rounded outwards, to milliseconds."""
    for key in range(thread_index(), keys, thread_count()):
        first = offsets[key]
        for last in range(offsets[key], offsets[key + 1]):
            if last + 1 == offsets[key + 1] or times[last + 1] - times[last] >= gap:
                for row in range(first, last + 1):
                    starts[row] = times[first] // MILLISECOND_US
                    ends[row] = (times[last] + gap - 1) // MILLISECOND_US + 1
                first = last + 1


@dataclass(frozen=True)
class ChangingSessions(BufferingSpec):
    """The spec of the step that adds `SESSION_BOUNDS` to the rows of a table."""

    source: OperatorInput
    gap_us: int

    kind = "updating sessions"
    accepts_updates = True
    needs_time = False
    passes_late_rows = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "update_key", (*self.source.columns, *SESSION_BOUNDS))

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use)]

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [replace(spec, time=True) for spec in super().input_specs(use)]

    def settings(self, use: Use) -> Settings:
        """The columns are among them, since a retraction is matched by them all."""
        columns = sorted(stable_names(self.buffered(use)[0].input_spec.columns.values()))
        return {"keys": stable_names(self.source.keys), "gap": [format_duration(self.gap_us)], "columns": columns}

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        return {"rows": replace(buffered.table(with_words(buffered.schema, [_COPIES])), outlasts_stream=True)}

    def summary(self) -> str:
        keys = f" for each {listed(self.source.keys)}" if self.source.keys else ""
        return f"find sessions with a gap of {format_duration(self.gap_us)}{keys}, keeping every row"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [change_trees, list_leaders, bound_sessions, net_weights, scale_words]

    def ordered_by(self, use: Use) -> Sequence[str]:
        return use.columns

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _SessionFinder(self, use, context.stream)


class _SessionFinder(BufferingOperator):
    """The operator of `ChangingSessions`. It lists a batch's keys' rows before and after, and emits the difference."""

    def __init__(self, spec: ChangingSessions, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        (self._buffered,) = spec.buffered(use)
        self._bolt, self._gap_us, self._hidden = use.bolt, spec.gap_us, [TIME] * use.time
        self._rows = OrderedRows(self._buffered.schema, self._buffered.key_schema(), [(TIME, False)], stream)
        self._sweep_at_rows = SLACK_ROWS

    @property
    def state_bytes(self) -> int:
        return self._rows.held_bytes

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream = self._stream
        if not (batch := batch.compact(stream)).rows:
            return
        keys, index = self._buffered.keys_of(batch), KeyIndex(self._buffered.key_schema(), stream)
        index.add(keys)
        touched = self._rows.key_ids(index.keys.take(numbered(0, index.count, stream)))
        before = self._sessions(touched, -1)
        if not self._rows.change(self._rows.key_ids(keys), batch, weights_of(batch, stream)):
            raise unknown_retraction(self._bolt)
        both = {name: joined([before[name], after], stream) for name, after in self._sessions(touched, 1).items()}
        moves = consolidate(Batch(both[_ID].count, {name: words.column for name, words in both.items()}), stream)
        yield from self._outputs(moves) if moves.rows else ()
        if self._rows.store.count > self._sweep_at_rows:
            self._rows.keep(live := self._rows.ids(None), self._buffered.keys_of)
            self._sweep_at_rows = self._rows.store.count + live.count + SLACK_ROWS

    def _sessions(self, key_ids: Words, sign: int) -> dict[str, Words]:
        """List these keys' rows, each with its bounds, and its copies times `sign`."""
        stream, (rows, offsets) = self._stream, self._rows.by_key(key_ids)
        times = picked(self._rows.store.column(TIME), rows.ids, stream)
        bounds = {name: allocated(times.count, stream) for name in SESSION_BOUNDS}
        starts, ends = (words.buffer for words in bounds.values())
        stream.launch(bound_sessions, key_ids.count, key_ids.count, offsets, times.buffer, self._gap_us, starts, ends)
        return {_ID: rows.ids, **bounds, WEIGHT: scaled(rows.weights, stream, times=sign)}

    def _outputs(self, moves: Batch) -> Iterator[Batch]:
        stream, store, first = self._stream, self._rows.store, 0
        for piece in store.pieces(words_of(moves, _ID, stream)):
            rows, own = store.take(piece), moves.slice(first, piece.count)
            bounds = {name: WordColumn(BOUND, words_of(own, name, stream).buffer) for name in SESSION_BOUNDS}
            columns = self._buffered.renamed(rows) | bounds | {WEIGHT: own.columns[WEIGHT]}
            yield rows.select(self._hidden).with_columns(columns)
            first += piece.count

    def _advance(self) -> Iterable[Batch]:
        return ()

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        return self._rows.with_copies(self._rows.ids(keys), _COPIES, borrow=True)

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        for batch in batches:
            key_ids = self._rows.key_ids(self._buffered.keys_of(batch))
            self._rows.change(key_ids, batch, words_of(batch, _COPIES, self._stream))
