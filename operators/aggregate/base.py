"""The base classes of the aggregators, which `fixed_windows`, `sessions`, `count_windows` and `running` extend."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.columns.column import WordColumn
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.program import Program
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.operators.aggregate.group_state import Flags, GroupState, nulled
from streamgpu.operators.aggregate.layout import EARLIEST, GROUPS, LATEST, PANES, UNKNOWN, GroupLayout
from streamgpu.operators.aggregate.stored_form import LATE, WAITING, Due, StoredRowsForm
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.late import LateRowBuffer
from streamgpu.operators.windows import END, START
from streamgpu.state.layout import BOUND
from streamgpu.state.panes import Panes
from streamgpu.state.rows.waiting import WaitingRows, with_keys
from streamgpu.state.store.tables import TableSpec
from streamgpu.state.words import Words, allocated, joined, put, words_of

_CLOCK = "clock_us"
"""A fact in processing time: the latest reading of the clock by any task whose rows are here."""


@dataclass(frozen=True)
class AggregatorConfig:
    """The settings that an `AggregateSpec` gives each aggregator: the state's layout, and how results are computed."""

    layout: GroupLayout
    program: Program
    """Computes the output's columns from the results of the aggregate functions."""
    marks: Mapping[str, Collection[str]]
    """For each of those columns: the marks that make it null."""
    rows: str
    """The measure that counts a group's rows."""
    facts: Mapping[str, Any]
    forms: Mapping[str, StoredRowsForm]
    """The tables that hold rows and not groups."""

    def output(self, results: Batch, marks: Mapping[str, Flags], stream: DeviceStream) -> Batch:
        """Compute the output. A column that depends on a mark is null, whatever its expression makes of null."""

        def masked(batch: Batch, marks_of: Mapping[str, Collection[str]]) -> Batch:
            flags = {name: [marks[mark] for mark in own if mark in marks] for name, own in marks_of.items()}
            return batch.with_columns(
                {
                    name: nulled(batch.columns[name], np.any(each, axis=0), stream)
                    for name, each in flags.items()
                    if each
                }
            )

        if not marks:
            return self.program.run(results, stream)
        return masked(self.program.run(masked(results, self.layout.marks_of), stream), self.marks)


@kernel
def bound_spans(
    rows: int, earliest: Longs, latest: Longs, after: int, starts: Longs, ends: Longs, times: Longs
) -> None:
    """A window ends `after` its latest row. Its bounds are rounded outwards, to milliseconds."""
    for row in range(thread_index(), rows, thread_count()):
        times[row] = latest[row] + after - 1
        starts[row] = earliest[row] // MILLISECOND_US
        ends[row] = times[row] // MILLISECOND_US + 1


def held_back(watermark_us: int, lateness_us: int) -> int:
    """Return the time before which no result can be corrected any more."""
    return watermark_us if watermark_us >= AFTER_ALL_US else max(watermark_us - lateness_us, BEFORE_ALL_US)


def pane_table(table: str) -> str:
    return PANES if table == GROUPS else f"{table} by pane"


class Aggregator(StatefulOperator):
    """The base of operators that aggregate by key. Its tables are those of a `GroupState`."""

    outlasts_stream = False
    """Whether its groups are kept after the input has ended, so that they can still be read."""

    def __init__(self, config: AggregatorConfig, panes: Panes, stream: DeviceStream) -> None:
        self._config, self._stream = config, stream
        self._totals = GroupState(config.layout, panes, stream, rows=config.rows if config.facts["updating"] else None)
        self._totals.added_bytes = config.program.added_bytes
        self._watermark_us = self._clock_us = BEFORE_ALL_US
        self.input_keys = [config.layout.keys.names]
        self.tables: dict[str, TableSpec] = {}
        self._sources: dict[str, tuple[GroupState, str]] = {}
        """For each table of groups, members or marks: the state that has it, and its name there."""
        self._pending: list[GroupState] = []
        """The state whose groups the next flush merges into the totals, if there is one."""

    @property
    def state_bytes(self) -> int:
        return self._totals.held_bytes

    def tick(self) -> Iterable[Batch]:
        return self.flush()

    def receive(self, batch: Batch, input: int) -> Iterable[Batch]:
        """In processing time, a clock that is behind the state's stands still until it has caught up."""
        if self._config.facts["processing"]:
            times = joined([words_of(batch, TIME, self._stream)], self._stream)
            put(times, None, self._latest_reading(), self._stream, larger=True)
            batch = batch.with_columns({TIME: times.column})
        return self.process(batch)

    def facts(self) -> dict[str, Any]:
        clock = {_CLOCK: self._latest_reading()} if self._config.facts["processing"] else {}
        return {**self._config.facts, "watermark_us": self._watermark_us, **clock}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        """In processing time each task read its own clock, so a window may be closed for one key and not another."""
        self._watermark_us = min(each["watermark_us"] for each in facts)
        self._clock_us = max(each.get(_CLOCK, each["watermark_us"]) for each in facts)

    def scan(self, table: str) -> Iterable[pa.RecordBatch]:
        state, name = self._sources[table]
        return state.scan(name)

    def find(self, table: str, keys: Batch) -> Iterable[pa.RecordBatch] | None:
        state, name = self._sources[table]
        return state.find(name, keys)

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        state, name = self._sources[table]
        state.load(name, batches, rows)

    def remove(self, leaving: NDArray[np.bool_]) -> Mapping[str, Iterable[pa.RecordBatch]]:
        exported = {state: state.export(leaving) for state, name in self._sources.values() if name == GROUPS}
        return {table: exported[state][name] for table, (state, name) in self._sources.items()}

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        """Each stored group gets the marks of all that is new."""
        if table not in self._sources or not rows.num_rows:
            return []
        layout, (state, name) = self._config.layout, self._sources[table]
        rows = layout.signed_sums.converted(rows) if name == GROUPS else rows
        upgraded = [(table, rows := layout.forms[name].upgraded(rows))]
        if name == GROUPS and (new := layout.new_marks(stored)):
            unknown = next(each for each, source in self._sources.items() if source == (state, UNKNOWN))
            upgraded.insert(0, (unknown, layout.forms[UNKNOWN].flagged(rows, new)))
        return upgraded

    def group_tables(self) -> list[tuple[str, GroupState, str]]:
        """List where groups are, pending ones too: the table that `load` takes them as, their state, and its name."""
        pending = [(name, state, name) for state in self._pending for name in self._config.layout.forms]
        return [*((table, state, name) for table, (state, name) in self._sources.items()), *pending]

    def current(self) -> Iterable[Batch]:
        """Yield the rows that its output would have if its input ended now, less closed windows. That spends it."""
        return self.advance(AFTER_ALL_US)

    def _declare(self, state: GroupState, due: Due | None, *, expires: bool = False, by_pane: bool = False) -> None:
        for name, form in self._config.layout.forms.items():
            table = pane_table(name) if by_pane else name
            self.tables[table], self._sources[table] = (
                TableSpec(form.schema, form.keys, due, expires, outlasts_stream=self.outlasts_stream),
                (state, name),
            )

    def _latest_reading(self) -> int:
        return max(self._clock_us, self._watermark_us)

    def _results_with_bounds(self, records: Words, after_us: int) -> Batch:
        """Return the results of windows that start with their earliest row and end `after_us` their latest."""
        batch, stream = self._totals.results(records), self._stream
        earliest, latest = (words_of(batch, name, stream).buffer for name in (EARLIEST, LATEST))
        starts, ends, times = (allocated(batch.rows, stream) for _ in range(3))
        stream.launch(
            bound_spans, batch.rows, batch.rows, earliest, latest, after_us, starts.buffer, ends.buffer, times.buffer
        )
        bounds = {START: WordColumn(BOUND, starts.buffer), END: WordColumn(BOUND, ends.buffer), TIME: times.column}
        return self._config.output(batch.with_columns(bounds), self._totals.marks(records), stream)


FEW_MEMBERS = 1 << 14
MEMBERS_PER_ROW = 2
"""How many members may be scanned for each batch, and for each row, without costing more than the batch does."""
_GROUPS_PER_MEMBER = 8
"""How many groups cost as much to scan as one member. A group is only read, whereas a member is looked up."""


class DeferringAggregator(Aggregator):
    """The base of aggregators whose groups close one key at a time: by sessions, by counts or by a time to live.

    To act on a watermark, such an aggregator must scan all its groups. With a large state it therefore defers
    watermarks until enough rows and watermarks have arrived to amortise the scan, or until a tick or a barrier. So a
    row costs the same beside any size of state. Results are the same, but come later.
    """

    def __init__(self, config: AggregatorConfig, panes: Panes, stream: DeviceStream) -> None:
        super().__init__(config, panes, stream)
        self._late = LateRowBuffer(config.forms[LATE].schema, stream)
        self._buffers: dict[str, WaitingRows] = {LATE: self._late}
        """The rows that are kept beside the groups: a buffer for each of the config's `forms`."""
        self._declare(self._totals, None)
        self.tables[LATE] = config.forms[LATE].table(ARRIVAL, 1)
        self._pending_watermark_us = BEFORE_ALL_US
        self._scan_credit = 0

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + sum(rows.held_bytes for rows in self._buffers.values())

    @abstractmethod
    def _add(self, batch: Batch) -> None:
        """Take a batch with no `keep`, of rows that are on time."""

    @abstractmethod
    def _advance(self) -> Iterator[Batch]:
        """Act on `_watermark_us`."""

    def process(self, batch: Batch) -> Iterable[Batch]:
        if (batch := self._late.take_from(batch).compact(self._stream)).rows:
            self._scan_credit += MEMBERS_PER_ROW * batch.rows
            self._add(batch)
        return ()

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        self._pending_watermark_us = max(self._pending_watermark_us, watermark_us)
        self._scan_credit += FEW_MEMBERS
        price = self._totals.member_count() + self._totals.groups.count() // _GROUPS_PER_MEMBER
        return self._catch_up() if price <= self._scan_credit or watermark_us == AFTER_ALL_US else ()

    def flush(self) -> Iterator[Batch]:
        return self._catch_up()

    def output_watermark(self, input_us: int) -> int:
        return min(input_us, self._watermark_us) if self._pending_watermark_us > self._watermark_us else input_us

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        super().resume(facts)
        self._pending_watermark_us = self._watermark_us

    def scan(self, table: str) -> Iterable[pa.RecordBatch]:
        return self._stored_rows(table, None) if table in self._buffers else super().scan(table)

    def find(self, table: str, keys: Batch) -> Iterable[pa.RecordBatch] | None:
        return self._stored_rows(table, keys) if table in self._buffers else super().find(table, keys)

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        if table in self._buffers:
            self._config.forms[table].load(batches, self._buffers[table])
        else:
            super().load(table, batches, rows)

    def remove(self, leaving: NDArray[np.bool_]) -> Mapping[str, Iterable[pa.RecordBatch]]:
        keys, removed = self._config.layout.keys.names, dict(super().remove(leaving))
        for name, rows in self._buffers.items():
            removed[name] = list(self._config.forms[name].stored(rows.export(keys, leaving), self._stream))
        return removed

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        """A row that waits passes the marks of all that is new to its group. Only `LATE` has a column for them."""
        if table not in self._buffers or not rows.num_rows:
            return super().upgrade(stored, table, rows)
        if table in (LATE, WAITING) and (new := self._config.layout.new_marks(stored)):
            return [(LATE, self._config.forms[LATE].marked(rows, new))]
        return [(table, self._config.forms[table].upgraded(rows))]

    def _stored_rows(self, table: str, keys: Batch | None) -> Iterable[pa.RecordBatch]:
        """Rows that wait have no index by key. They are few beside the groups, since the watermark soon takes them."""
        if not (buffer := self._buffers[table]).count:
            return ()
        store, rows = buffer.store, buffer.rows()
        rows = rows if keys is None else with_keys(store, rows, self._config.layout.keys.names, keys, self._stream)
        return self._config.forms[table].stored(map(store.take, store.pieces(rows)), self._stream)

    def _declare_waiting(self, order: Sequence[str]) -> WaitingRows:
        """Add the buffer of the rows that are on time, and wait for the watermark."""
        form = self._config.forms[WAITING]
        self.tables[WAITING], self._buffers[WAITING] = (
            form.table(TIME, 1),
            WaitingRows(form.schema, order, self._stream),
        )
        return self._buffers[WAITING]

    def _catch_up(self) -> Iterator[Batch]:
        if self._pending_watermark_us > self._watermark_us:
            self._watermark_us, self._scan_credit = self._pending_watermark_us, 0
            yield from self._advance()

    def _latest_reading(self) -> int:
        return max(self._clock_us, self._pending_watermark_us)
