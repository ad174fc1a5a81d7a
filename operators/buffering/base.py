"""The base classes of operators that buffer rows, which handle their tables and their lines in `explain`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns import convert, select
from streamgpu.columns.batch import TIME, Batch
from streamgpu.columns.column import Kind, word_kind
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import identity, readable
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.buffering.columns import (
    BufferedColumns,
    OperatorInput,
    StandIns,
    changed_type,
    from_stored,
    to_stored,
    upgraded,
)
from streamgpu.operators.late import LateRowBuffer
from streamgpu.operators.processing_time import ProcessingTimeWindows
from streamgpu.operators.spec import InputSpec, OperatorContext, StatefulSpec, Use
from streamgpu.primitives.compact import list_kept
from streamgpu.primitives.sort import SORT_KERNELS
from streamgpu.state import strings, words
from streamgpu.state.rows import keys, runs, sorting, spans, store
from streamgpu.state.rows.waiting import WaitingRows, with_keys
from streamgpu.state.slots import rehash_slots
from streamgpu.state.store.tables import TableSpec

SLACK_ROWS = 1 << 12
"""Garbage that is not worth a sweep."""
_CLOCK_TICK_US = 20 * MILLISECOND_US
"""How often rows that go by processing time are released."""

Settings = Mapping[str, list[str]]
Tables = Mapping[str, TableSpec]


def common_kernels(buffered: Iterable[BufferedColumns], on_gpu: bool) -> list[Kernel]:
    kernels = [words.pick_words, words.put_words, words.flag_between, store.pack_rows, store.unpack_rows]
    kernels += [keys.probe_slots, keys.settle_slots, rehash_slots, sorting.rank_rows, *SORT_KERNELS]
    kernels += [list_kept, select.gather, spans.expand_spans]
    if any(word_kind(type) is Kind.STRING for each in buffered for type in each.schema.types):
        kernels += [strings.list_cells, strings.copy_loans]
        kernels += [convert.view_strings, convert.measure_strings, convert.pack_strings]
    return list(dict.fromkeys(kernels))


def arrow_lines(work: Sequence[str]) -> list[str]:
    return [f"(on the host: {', '.join(work)})"] if work else []


class BufferingSpec(StatefulSpec):
    """The base spec of a bolt that buffers rows. A subclass declares its columns, settings and stored tables."""

    @abstractmethod
    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        """Return the columns that are buffered of each input."""

    @abstractmethod
    def settings(self, use: Use) -> Settings:
        """Return the settings that the state depends on, by readable names. Expressions go by their stable names."""

    @abstractmethod
    def tables(self, use: Use) -> Tables:
        """Describe the tables of its state, each by `BufferedColumns.table`."""

    @abstractmethod
    def summary(self) -> str: ...

    def own_kernels(self, use: Use) -> list[Kernel]:
        return []

    def host_work(self, use: Use) -> Sequence[str]:
        """Return what the operator does on the host whatever its device, for `explain`."""
        return ()

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [each.input_spec for each in self.buffered(use)]

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [*common_kernels(self.buffered(use), on_gpu), runs.search_runs, runs.merge_runs, *self.own_kernels(use)]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [self.summary(), *arrow_lines(self.host_work(use))]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        """A column may be added, and is then null in the rows that were kept. None may change its type."""
        settings = stored.facts[0]["settings"]
        for name, now in self.settings(use).items():
            before = settings.get(name, [])
            if list(map(identity, before)) != list(map(identity, now)) and (why := self.refusal(name, before, now)):
                return why
        columns = {name: typed for each in self.buffered(use) for name, typed in each.input_spec.columns.items()}
        for name, table in self.tables(use).items():
            if (part := stored.parts.get(name)) and part.rows and (change := changed_type(part.schema, table.schema)):
                column, was, type = change
                shown = readable(columns[column].stable_name) if column in columns else column
                return f'column "{shown}" changed from {was} to {type}, and it has kept rows of the old type'
        return None

    def null_columns(self, use: Use, stored: StoredBolt) -> set[str]:
        held = {name for part in stored.parts.values() for name in part.schema.names}
        return {name for each in self.buffered(use) for name, column in each.outputs.items() if column not in held}

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        """Say why the state cannot follow this change to one of the `settings`, or return None if it can."""
        return f"its {setting} changed from {_shown(before)} to {_shown(now)}"

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        return None


@dataclass(frozen=True)
class OneInputSpec(BufferingSpec):
    """The base spec of a bolt that buffers one input, and goes by event time if that input has it."""

    source: OperatorInput

    def __post_init__(self) -> None:
        processing = self.source.row_order.processing
        object.__setattr__(self, "needs_time", self.source.timed and not processing)
        if processing:
            object.__setattr__(self, "makes_time", True)
            object.__setattr__(self, "tick_us", _CLOCK_TICK_US)

    def clocked(self, operator: Operator, context: OperatorContext) -> Operator:
        return ProcessingTimeWindows(operator, context, None) if self.makes_time else operator


def _shown(values: Iterable[str]) -> str:
    return ", ".join(map(readable, values)) or "nothing"


class BufferingOperator(StatefulOperator):
    """The base of operators that buffer rows. It converts between their batches and their tables' stored rows.

    A table's rows are those of its entry in `_buffers`, if it has one, and those that a subclass's `_save` gives.
    """

    def __init__(self, spec: BufferingSpec, use: Use, stream: DeviceStream) -> None:
        self.tables = spec.tables(use)
        self.input_keys = [each.keys for each in spec.buffered(use)]
        self._facts: dict[str, Any] = {"kind": spec.kind, "settings": spec.settings(use)}
        self._buffers: dict[str, WaitingRows] = {}
        """Where a table's rows wait for the watermark. Rows that are loaded go there too."""
        self._stream = stream
        self._watermark_us = BEFORE_ALL_US

    @property
    def state_bytes(self) -> int:
        return sum(buffer.held_bytes for buffer in self._buffers.values())

    @abstractmethod
    def _advance(self) -> Iterable[Batch]:
        """Act on `_watermark_us`. It may not have moved, if rows have been loaded since the last call."""

    @abstractmethod
    def _save(self, table: str, keys: Batch | None) -> Iterable[Batch]:
        """Yield the rows outside `_buffers` that can still matter: all of them, or those of some distinct keys.

        Each batch is copied before the operator is next called, so it may borrow strings.
        """

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        """Add about this many rows that `_save` gave, in any order, to a table that has no entry in `_buffers`."""
        raise NotImplementedError

    def _stand_ins(self, stored: StoredBolt) -> StandIns:
        return {}

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        return self._advance()

    def facts(self) -> dict[str, Any]:
        return {**self._facts, "watermark_us": self._watermark_us}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._watermark_us = max(each["watermark_us"] for each in facts)

    def scan(self, table: str) -> Iterator[pa.RecordBatch]:
        return self._stored(table, None)

    def find(self, table: str, keys: Batch) -> Iterator[pa.RecordBatch]:
        return self._stored(table, keys)

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        loaded = (from_stored(batch) for batch in batches if batch.num_rows)
        if table not in self._buffers:
            self._load(table, loaded, rows)
            return
        self._buffers[table].store.reserve(rows)
        for batch in loaded:
            self._buffers[table].add(batch)

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        if table not in self.tables:
            return []
        return [(table, upgraded(rows, self.tables[table].schema, self._stand_ins(stored)))]

    def _stored(self, table: str, keys: Batch | None) -> Iterator[pa.RecordBatch]:
        spec, stream = self.tables[table], self._stream
        if (buffer := self._buffers.get(table)) is not None and buffer.count:
            rows = buffer.rows()
            rows = rows if keys is None else with_keys(buffer.store, rows, spec.keys or (), keys, stream)
            for piece in buffer.store.pieces(rows):
                yield to_stored(buffer.store.take(piece, borrow=True), spec.schema, stream)
        for batch in self._save(table, keys):
            yield to_stored(batch, spec.schema, stream)


class InOrderOperator(BufferingOperator):
    """The base of operators that handle rows in event order. Rows wait until the watermark passes them.

    A late row is handled at its arrival. The tables "waiting" and "late" have the rows of each kind. A key's state
    lasts for `memory_us`.
    """

    def __init__(self, spec: BufferingSpec, use: Use, stream: DeviceStream, memory_us: int | None) -> None:
        super().__init__(spec, use, stream)
        (self._buffered,) = spec.buffered(use)
        self._memory_us = memory_us
        buffered = self._buffered
        self._waiting = buffered.waiting_rows(buffered.schema, stream)
        self._late = LateRowBuffer(buffered.late_schema(use), stream, buffered.ties, buffered.descending)
        self._buffers |= {"waiting": self._waiting, "late": self._late}
        self._sweep_at_us = BEFORE_ALL_US

    def _handled_us(self) -> int:
        """Return the time before which every row has been handled. Loaded rows may be behind the watermark."""
        return min(self._watermark_us, self._waiting.earliest(), self._late.earliest())

    @abstractmethod
    def _handle(self, batch: Batch) -> Iterable[Batch]:
        """Take the next rows, in order of arrival, and return their output."""

    @abstractmethod
    def _sweep(self) -> None:
        """Free the keys that have expired."""

    def process(self, batch: Batch) -> Iterable[Batch]:
        if self._buffered.processing:  # A clock that is behind the state's stands still until it has caught up.
            times = words.joined([words.words_of(batch, TIME, self._stream)], self._stream)
            words.put(times, None, self._watermark_us, self._stream, larger=True)
            batch = batch.select(self._buffered.schema.names).with_columns({TIME: times.column})
        on_time = self._late.take_from(batch) if self._buffered.timed else batch
        self._waiting.add(self._buffered.received(on_time, self._stream))
        return ()

    def _advance(self) -> Iterator[Batch]:
        if not self._buffered.timed and self._watermark_us < AFTER_ALL_US:
            return
        for batch in self._late.release_with(self._waiting, self._watermark_us):
            yield from self._handle(batch)
        # By then each key has expired or has had a row since the last sweep, so sweeps cost little for each row.
        if self._watermark_us >= self._sweep_at_us:
            self._sweep()
            self._sweep_at_us = min(self._watermark_us + (self._memory_us or INT_MAX), AFTER_ALL_US)
