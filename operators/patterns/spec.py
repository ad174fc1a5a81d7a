"""The spec and the operator of pattern matching.

A match has the time at which it became certain: that of the row or the deadline that decided it, or decided an earlier
attempt that it had to wait for. So the operator never holds back its watermark.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, ORDER, ORIGIN, SERIAL, TIME, Batch
from streamgpu.columns.column import Column
from streamgpu.columns.select import take_or_null
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import readable
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX
from streamgpu.operators import late
from streamgpu.operators.buffering.base import InOrderOperator, OneInputSpec, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, due_after, listed, stable_names, with_words
from streamgpu.operators.patterns import kernels
from streamgpu.operators.patterns.conditions import CompiledPattern
from streamgpu.operators.patterns.matcher import DEADLINE, PLACE, Matcher, Matches
from streamgpu.operators.patterns.measures import MeasureProgram
from streamgpu.operators.patterns.references import Conditions, Measures, RowPlace
from streamgpu.operators.patterns.syntax import Pattern
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.words import picked, put, words_of

_PENDING, _CLOCKS = "pending", "clocks"
_MOST_LATENESS_US = 3600 * SECOND_US
_FIRST_ROW = RowPlace(from_first=True)


@dataclass(frozen=True)
class Match(OneInputSpec):
    """The spec of pattern matching. Its source's columns are its keys, which start each row of its output."""

    pattern: Pattern
    conditions: Conditions
    measures: Measures

    kind = "match"
    runs_to_latest = True

    @property
    def lateness_us(self) -> int:
        """No row that is this late is taken, so a key's clock need not be kept for longer."""
        return min(self.pattern.lifetime_us or INT_MAX, _MOST_LATENESS_US)

    def values(self, use: Use) -> dict[str, Typed]:
        """Return what the matcher keeps of each row."""
        measures = self.measures.only(use.columns)
        reads = *self.conditions.reads.values(), *measures.reads.values()
        return {read.value.identity: read.value for read in reads} | dict(measures.values)

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use, order=True, also=self.values(use).values())]

    def compiled(self, use: Use) -> CompiledPattern:
        schema = with_words(pa.schema({name: typed.type for name, typed in self.values(use).items()}), (TIME, *ORDER))
        return CompiledPattern(
            self.pattern, self.conditions, schema, self.lateness_us, bool(self.source.row_order.then_by)
        )

    def program(self, use: Use) -> MeasureProgram:
        return MeasureProgram(use.bolt, self.measures.only(use.columns))

    def settings(self, use: Use) -> Settings:
        return {
            "keys": stable_names(self.source.keys),
            "pattern": [self._text()],
            "conditions": list(self.conditions.stable_names),
            "order": self.source.row_order.stable_names,
        }

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        """A new measure may read a column that is null in the rows that were kept, but may not aggregate one.

        A condition may read none. What is kept for the same condition can change with the types of its columns.
        """
        if difference := super().difference_from(use, stored):
            return difference
        parts = [part for name, part in stored.parts.items() if part.rows and name != _CLOCKS]
        needs = [(read.value, "a condition now reads") for read in self.conditions.reads.values()]
        needs += [(typed, "a measure now aggregates") for typed in self.measures.only(use.columns).values.values()]
        for typed, why in needs:
            if any(typed.identity not in part.schema.names for part in parts):
                return f'its partial matches have not kept "{readable(typed.stable_name)}", which {why}'
        return None

    def null_columns(self, use: Use, stored: StoredBolt) -> set[str]:
        held = {name for part in stored.parts.values() for name in part.schema.names}
        reads = {name: self.measures.only([name]).reads.values() for name in use.columns}
        return {name for name, own in reads.items() if any(read.value.identity not in held for read in own)}

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        keys = pa.schema(map(buffered.schema.field, buffered.keys))
        due = due_after(DEADLINE, -1) if self.pattern.lifetime_us else None
        clocks = buffered.table(with_words(keys, buffered.order), due_after(TIME, self.lateness_us - 1), expires=True)
        return buffered.waiting_tables(use) | {_PENDING: buffered.table(self.pending(use), due), _CLOCKS: clocks}

    def pending(self, use: Use) -> pa.Schema:
        """Return the columns of the table of pending rows."""
        types = {typed.identity: typed.type for typed in (*self.source.keys, *self.values(use).values())}
        return with_words(pa.schema(types), (TIME, *ORDER, PLACE, DEADLINE))

    def summary(self) -> str:
        return f"match {self._text()}, by {listed(self.source.keys)}"

    def host_work(self, use: Use) -> Sequence[str]:
        return self.program(use).on_host

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        own = self.compiled(use).kernel, kernels.list_pending, kernels.move_pending
        return [*super().kernels(use, on_gpu), *own, *self.program(use).kernels(on_gpu)]

    def operator(self, use: Use, context: OperatorContext) -> InOrderOperator:
        return _MatchOperator(self, use, context.stream)

    def _text(self) -> str:
        limits = {"within": self.pattern.within_us, "forgetting after": self.pattern.forget_us}
        given = "".join(f" {name} {format_duration(limit_us)}" for name, limit_us in limits.items() if limit_us)
        return f"({self.pattern}){given}, skipping {self.pattern.skip}"


class _MatchOperator(InOrderOperator):
    """The operator of pattern matching.

    Pending rows are loaded in any order, so they wait in a buffer for the next watermark, and are then matched again.
    That emits nothing, since their key's attempt was undecided.
    """

    def __init__(self, spec: Match, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream, spec.pattern.lifetime_us)
        self._matcher = Matcher(use.bolt, spec.compiled(use), self._buffered.key_schema(), stream)
        self._program, self._use, self._lateness_us = spec.program(use), use, spec.lateness_us
        self._groups = self._program.new_groups(stream)
        self._buffers[_PENDING] = WaitingRows(spec.pending(use), [PLACE], stream)
        self._latest_us = BEFORE_ALL_US
        self._settled_us = BEFORE_ALL_US
        """The time before which every row has been handled, even while a watermark's rows are on their way."""

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._matcher.held_bytes

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        if self._watermark_us < AFTER_ALL_US:
            self._latest_us = self._watermark_us
        return iter(super().advance(watermark_us))

    def _advance(self) -> Iterator[Batch]:
        matcher = self._matcher
        for batch in self._buffers[_PENDING].release(INT_MAX):
            yield from self._output(matcher.add(self._buffered.keys_of(batch), batch))
        yield from super()._advance()
        if self._watermark_us == AFTER_ALL_US:
            yield from self._output(matcher.finish(self._latest_us))
        else:
            yield from self._output(matcher.time_out(self._watermark_us))
        self._settled_us = self._watermark_us

    def _handle(self, batch: Batch) -> Iterator[Batch]:
        stream = self._stream
        flags = stream.filled(batch.rows) if ARRIVAL in batch.columns else None
        yield from self._output(self._matcher.add(self._buffered.keys_of(batch), batch, flags), batch)
        if flags is not None:
            yield from late.leave_out(batch, flags, stream)[1]
        if self._matcher.is_cluttered:
            self._matcher.sweep(self._settled_us - self._lateness_us + 1)

    def _output(self, found: Iterator[Matches], causes: Batch | None = None) -> Iterator[Batch]:
        matcher, buffered = self._matcher, self._buffered
        for each in found:
            for matches, batch in self._program.run(each, matcher.rows, self._groups):
                keys = self._named(matcher.index.keys.take(matches.word(kernels.KEY)))
                columns = buffered.renamed(keys) | ({TIME: matches.word(kernels.TIME).column} if buffered.timed else {})
                if self._use.order:
                    columns |= matcher.rows.take(matches.rows_at(_FIRST_ROW), ORDER).columns
                if causes is not None and ARRIVAL in causes.columns:
                    columns |= self._lateness(matches, causes)
                yield batch.with_columns(columns)

    def _lateness(self, matches: Matches, batch: Batch) -> Mapping[str, Column]:
        """A match is as late as the row that decided it."""
        stream, causes = self._stream, matches.word(kernels.CAUSE)
        serials = picked(words_of(batch, SERIAL, stream), causes, stream)
        put(serials, None, 0, stream, larger=True)
        origins = take_or_null(batch.columns[ORIGIN], causes.buffer, None, matches.count, stream)
        return {ARRIVAL: matches.word(kernels.ARRIVAL).column, SERIAL: serials.column, ORIGIN: origins}

    def _named(self, keys: Batch) -> Batch:
        return Batch(keys.rows, {name: keys.columns[str(place)] for place, name in enumerate(self._buffered.keys)})

    def _least_clock_us(self) -> int:
        handled_us = self._handled_us()
        return INT_MAX if handled_us == AFTER_ALL_US else handled_us - self._lateness_us + 1

    def _sweep(self) -> None:
        self._matcher.sweep(self._least_clock_us())

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        if table in (_PENDING, _CLOCKS):
            matcher = self._matcher
            found = matcher.pending(keys) if table == _PENDING else matcher.clocks(keys, self._least_clock_us())
            yield from (self._named(own).with_columns(rows.columns) for own, rows in found)

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        self._settled_us = BEFORE_ALL_US  # These keys may have rows from an earlier watermark.
        for batch in batches:
            self._matcher.set_clocks(self._buffered.keys_of(batch), batch)
