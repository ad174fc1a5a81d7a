"""Joins each left row to the right row of its key that is next before it in time, or next after it.

Both sides wait for the watermark. Right rows then go into a history in event order, so that of two rows of one key
the later has the higher number. A left row is matched once every right row that could suit it is there.

Looking backward, a late right row serves the left rows from its arrival on, unless a later right row has come first. A
late left row is matched at its arrival, and is left out unless its key's latest right row is then known to be the one.
Looking forward, a left row is taken until its tolerance has passed, and a late right row is left out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Bytes, Longs, longs_at, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, BufferingSpec, Settings, Tables
from streamgpu.operators.buffering.columns import (
    BufferedColumns,
    OperatorInput,
    due_after,
    listed,
    stable_names,
    stored_times,
)
from streamgpu.operators.join.base import SIDES
from streamgpu.operators.join.condition import JoinCondition, PairFilter, read_by
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.operators.windows import Window
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.runs import SortedRun, SortedRuns
from streamgpu.state.rows.store import RowStore, micro_batches
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.store.tables import Times
from streamgpu.state.words import NO_ROW, Words, allocated, between, numbered, picked, put, where, words_of

_FOREVER_US = AFTER_ALL_US - 1
_LATE_SIDES = "late left", "late right"


@kernel
def choose_partners(probes: int, rows: Longs, runs: int, starts: Longs, counts: Longs, last: int, out: Longs) -> None:
    """Of each probe's spans, choose the row with the highest number if `last`, or else the lowest."""
    for at in range(thread_index(), probes, thread_count()):
        best = NO_ROW
        for span in range(at * runs, at * runs + runs):
            if counts[span] > 0:
                row = longs_at(starts[span])[counts[span] - 1 if last else 0]
                best = row if best == NO_ROW or (row > best) == (last != 0) else best
        out[rows[at]] = best


@kernel
def check_partners(
    rows: int, times: Longs, arrivals: Longs, their_times: Longs, width: int, reach: int, partners: Longs, flags: Bytes
) -> None:
    """Hold partners that were found by their arrivals to the tolerance, and flag late rows that have no sure one."""
    for row in range(thread_index(), rows, thread_count()):
        if partners[row] != NO_ROW and arrivals[row] - their_times[partners[row] * width] <= reach:
            flags[row] = their_times[partners[row] * width] > times[row]
        else:
            partners[row], flags[row] = NO_ROW, (times[row] < arrivals[row]) & (reach != _FOREVER_US)


@dataclass(frozen=True)
class AsOf(BufferingSpec):
    """The spec of an as-of join."""

    left: OperatorInput
    right: OperatorInput
    inner: bool
    forward: bool
    tolerance_us: int | None
    condition: JoinCondition | None = None
    """Set where the right rows are a table's versions. If the version in force fails it, the left row has no match."""

    kind = "as-of join"

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        left = self.left.buffered(use, order=use.order, also=read_by(self.condition, 0))
        return left, self.right.buffered(use, order=True, also=read_by(self.condition, 1))

    def settings(self, use: Use) -> Settings:
        keys = {"left keys": stable_names(self.left.keys), "right keys": stable_names(self.right.keys)}
        read = stable_names([*read_by(self.condition, 0), *read_by(self.condition, 1)])
        return {**keys, "search": [self._search()], "columns that decide a match": read}

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        if setting == "search":
            return f"it looked {before[0]}, and would now look {now[0]}"
        return super().refusal(setting, before, now)

    def tables(self, use: Use) -> Tables:
        """A right row is needed only by a left row of its key, which has it read back. So it need only expire."""
        left, right = sides = self.buffered(use)
        expiry = None if self.tolerance_us is None else due_after(TIME, self.tolerance_us)
        tables = {"left": left.table(left.schema, expiry if self.forward else due_after(TIME))}
        if self.forward or self.tolerance_us is not None:
            tables["right"] = right.table(right.schema, expiry, expires=True)
        else:
            tables["right"] = right.table(right.schema, _due_to_supersede)
        for input, side in enumerate(sides):
            tables[_LATE_SIDES[input]] = side.table(side.late_schema(use, input), due_after(ARRIVAL))
        return tables

    def summary(self) -> str:
        return f"{'inner' if self.inner else 'left'} as-of join by {listed(self.left.keys)}, {self._search()}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [choose_partners, *(self.condition.program(use.bolt).kernels() if self.condition else ())]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _AsOfJoiner(self, use, context.stream)

    def _search(self) -> str:
        limit = "with no limit" if self.tolerance_us is None else f"up to {format_duration(self.tolerance_us)}"
        return f"{'forward' if self.forward else 'backward'} {limit}"


def _due_to_supersede(rows: pa.RecordBatch, watermark_us: int) -> Times:
    """A right row that never expires replaces its key's earlier ones, as the watermark passes it."""
    times = stored_times(rows, TIME)
    return np.where(times < watermark_us, AFTER_ALL_US, times + 1)


class _AsOfJoiner(BufferingOperator):
    """The operator of an as-of join. It keeps a history of right rows, indexed by key and time.

    Rows of the history that are loaded wait with the other right rows, and are released again before any left row.
    """

    def __init__(self, spec: AsOf, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._spec = spec
        self._reach_us = _FOREVER_US if spec.tolerance_us is None else spec.tolerance_us
        self._left, self._right = self._buffered = spec.buffered(use)
        self._waiting = [WaitingRows(each.schema, each.order, stream) for each in self._buffered]
        self._late = [late.LateRowBuffer(each.late_schema(use, at), stream) for at, each in enumerate(self._buffered)]
        self._buffers = dict(zip((*SIDES, *_LATE_SIDES), (*self._waiting, *self._late), strict=True))
        self._indexed_late = False
        """Whether the index has a row at its arrival, and not at its own time."""
        self._history = RowStore(self._right.schema, stream, spare=1)
        """The spare word has each row's key's id."""
        self._by_key = SortedRuns(stream)
        self._keys = KeyIndex(self._left.key_schema(), stream, nulls_match=False)
        self._filter = PairFilter(spec.condition, use.bolt, stream) if spec.condition else None
        self._sweep_at_us, self._sweep_at_rows = BEFORE_ALL_US, 0

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._history.held_bytes + self._by_key.held_bytes + self._keys.held_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        return self.receive(batch, 0)

    def receive(self, batch: Batch, input: int) -> Iterable[Batch]:
        left_out: Iterable[Batch] = ()
        if not self._spec.forward:
            batch = self._late[input].take_from(batch)
        elif self._spec.tolerance_us is not None:
            window = late.ON_TIME if input else Window(self._reach_us + 1, 1)
            batch, left_out = late.admit(batch, window, self._stream, input)
        self._waiting[input].add(batch)
        return left_out

    def output_watermark(self, input_us: int) -> int:
        if not self._spec.forward or input_us == AFTER_ALL_US:
            return input_us
        return BEFORE_ALL_US if self._spec.tolerance_us is None else input_us - self._reach_us

    def _advance(self) -> Iterator[Batch]:
        stream, history, watermark_us = self._stream, self._history, self._watermark_us
        if (until_us := self.output_watermark(watermark_us)) == BEFORE_ALL_US:
            return
        for batch in map(self._not_overtaken, self._late[1].release_with(self._waiting[1], watermark_us)):
            if batch.rows:
                self._index(batch, history.append(batch))
        for batch in self._late[0].release_with(self._waiting[0], until_us):
            yield from self._match(batch)
        # By either time, most of the history is new since the last sweep or can go, so sweeps cost little for each row.
        if watermark_us >= self._sweep_at_us or history.count > self._sweep_at_rows:
            history.keep(self._live(None))
            self._keys.clear()
            self._by_key.clear()
            self._indexed_late = False
            if history.count:
                self._index(history.take(numbered(0, history.count, stream), (*self._right.keys, TIME)), 0)
            self._sweep_at_us = min(watermark_us + self._reach_us, AFTER_ALL_US)
            self._sweep_at_rows = 2 * history.count + SLACK_ROWS

    def _index(self, batch: Batch, first: int) -> None:
        stream, ids = self._stream, self._keys.add(self._right.keys_of(batch))
        put(self._history.spare(0).slice(first, batch.rows), None, ids, stream)
        self._by_key.add(SortedRun.sorted(ids, _arrivals(batch, stream), numbered(first, batch.rows, stream), stream))
        self._indexed_late |= ARRIVAL in batch.columns

    def _not_overtaken(self, batch: Batch) -> Batch:
        """Drop each late right row that is behind a later row of its key, since no future left row can match it."""
        if ARRIVAL not in batch.columns:
            return batch
        stream, keys = self._stream, self._right.keys_of(batch)
        prior = self._history.take(self._search(keys, _arrivals(batch, stream)), self._right.order, missing=True)
        ids = KeyIndex(self._right.key_schema(), stream).add(keys)
        return late.split(batch, late.overtaken(batch, ids, prior, None, stream), stream)[0].compact(stream)

    def _search(self, keys: Batch, times: Words) -> Words:
        """Return the row of the history for each of these keys and times, or `NO_ROW`."""
        stream, rows, forward = self._stream, keys.rows, self._spec.forward
        probes = SortedRun.sorted(self._keys.find(keys), times, numbered(0, rows, stream), stream)
        starts, counts = self._by_key.search(probes, *((0, self._reach_us) if forward else (-self._reach_us, 0)))
        spans, partners = (len(self._by_key), starts.buffer, counts.buffer), allocated(rows, stream)
        stream.launch(choose_partners, rows, rows, probes.rows.buffer, *spans, int(not forward), partners.buffer)
        return partners

    def _match(self, batch: Batch) -> Iterator[Batch]:
        stream, rows, unsure = self._stream, batch.rows, None
        times, arrivals = words_of(batch, TIME, stream), _arrivals(batch, stream)
        partners = self._search(self._left.keys_of(batch), arrivals)
        if self._indexed_late or ARRIVAL in batch.columns:
            unsure, theirs_us = stream.allocate(rows), self._history.column(TIME)
            given = times.buffer, arrivals.buffer, theirs_us.buffer, theirs_us.stride, self._reach_us
            stream.launch(check_partners, rows, rows, *given, partners.buffer, unsure)
        if self._filter:
            passing = self._filter.passing(
                batch, self._history.take(partners, self._filter.reads[1], missing=True, borrow=True)
            )
            partners, chosen = numbered(NO_ROW, rows, stream, step=0), partners
            put(partners, passing, picked(chosen, passing, stream), stream)
        if self._spec.forward:
            found = where(partners, stream, 0)
            put(times, found, picked(self._history.column(TIME), picked(partners, found, stream), stream), stream)
        hidden = {name: batch.columns[name] for name in self._left.passed} | late.lateness_of(batch)
        keep = between(partners, 0, INT_MAX, stream) if self._spec.inner else None
        output = Batch(rows, self._left.renamed(batch) | hidden, keep)
        if unsure is not None and ARRIVAL in batch.columns:
            yield late.LateBatch(rows, batch.columns, unsure)
            output = late.split(output, unsure, stream)[0]
        for first, count in micro_batches([(self._history, partners)], stream):
            theirs = self._history.take(partners.slice(first, count), set(self._right.outputs.values()), missing=True)
            yield (output if count == rows else output.slice(first, count)).with_columns(self._right.renamed(theirs))

    def _live(self, keys: Batch | None) -> Words:
        """Return the rows of the history that a left row could still choose. With no `keys`, a key's are in order."""
        stream, history, watermark_us = self._stream, self._history, self._watermark_us
        if watermark_us == AFTER_ALL_US:
            return allocated(0, stream)
        least_us = INT_MIN if self._spec.tolerance_us is None else watermark_us - self._reach_us
        if keys is None:
            rows = where(history.column(TIME), stream, least_us)
        else:
            rows = self._by_key.rows_of(self._keys.find(keys))
            rows = picked(rows, where(picked(history.column(TIME), rows, stream), stream, least_us), stream)
        if self._spec.forward:
            return rows
        latest = numbered(NO_ROW, self._keys.count, stream, step=0)
        put(latest, picked(history.spare(0), rows, stream), rows, stream, larger=True)
        return picked(latest, where(latest, stream, 0), stream)

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        for rows in self._history.pieces(self._live(keys)) if table == "right" else ():
            yield self._history.take(rows, borrow=True)


def _arrivals(batch: Batch, stream: DeviceStream) -> Words:
    return words_of(batch, ARRIVAL if ARRIVAL in batch.columns else TIME, stream)
