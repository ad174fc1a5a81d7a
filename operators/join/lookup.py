"""Joins each row of a stream to a table, at once. The table is not in checkpoints: each run reads it afresh."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns import convert
from streamgpu.columns.batch import HIDDEN, WEIGHT, Batch, Path
from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.sizes import ceiling_bytes, cuts, row_sizes
from streamgpu.core.errors import DataError
from streamgpu.core.spout import Spout
from streamgpu.core.time import BEFORE_ALL_US, SECOND_US
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import Typed
from streamgpu.formats.base import DecodingSpout
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX
from streamgpu.operators.base import Operator, RecordableStep, StatefulOperator
from streamgpu.operators.buffering.base import arrow_lines, common_kernels
from streamgpu.operators.buffering.columns import BufferedColumns, OperatorInput, listed
from streamgpu.operators.join.base import How, makes_pairs
from streamgpu.operators.join.condition import JoinCondition, PairFilter, read_by
from streamgpu.operators.join.lookup_table import LookupTable, TableContents
from streamgpu.operators.join.table_reader import TableReader
from streamgpu.operators.spec import InputSpec, OperatorContext, StatefulSpec, StatelessSpec, Use
from streamgpu.state.rows.lists import find_lists, set_lists
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.weights import consolidate
from streamgpu.state.words import NO_ROW, Words, between, joined, numbered, picked, put, where


@dataclass(frozen=True)
class Lookup:
    """A description of a lookup join, which `ChainedLookup` or `StagedLookup` runs."""

    stream: OperatorInput
    table: OperatorInput
    spout: Spout
    identity: Typed | None
    """The column by which the table's records replace one another, if they do."""
    how: How
    condition: JoinCondition | None = None
    retracts: bool = False
    """Whether the stream is updating."""

    def stream_side(self, use: Use) -> BufferedColumns:
        return self.stream.buffered(use, also=read_by(self.condition, 0))

    def table_side(self, use: Use) -> BufferedColumns:
        return self.table.buffered(use, also=[*filter(None, [self.identity]), *read_by(self.condition, 1)])

    def wanted(self, use: Use) -> pa.Schema:
        names = {path[0] for typed in self.table_side(use).input_spec.columns.values() for path in typed.paths}
        return pa.schema(field for field in self.spout.schema if field.name in names)

    def kernels(self, use: Use, on_gpu: bool) -> list[Kernel]:
        table = self.table_side(use)
        own = self.condition.program(use.bolt).kernels() if self.condition else []
        return [*common_kernels([table], on_gpu), find_lists, set_lists, *_program(table, use).kernels(), *own]

    def describe(self, use: Use) -> list[str]:
        table, spout = self.table_side(use), self.spout
        kind = "a fixed table" if spout.bounded else "a table that it keeps up to date"
        kind = "a table that it reads again when that changes" if spout.changes_in_place else kind
        summary = f"{self.how} join of {listed(self.stream.keys)} to {listed(self.table.keys)} in {kind}"
        on_host = _program(table, use).on_host
        if self.condition:
            summary += f" where {self.condition.predicate}"
            on_host = [*on_host, *self.condition.program(use.bolt).on_host]
        if isinstance(spout, DecodingSpout) and not spout.make_decoder(self.wanted(use)).on_device:
            on_host = ["decoding the table", *on_host]
        return [summary, *arrow_lines(on_host)]


def _program(buffered: BufferedColumns, use: Use) -> Program:
    return Program([Project(use.bolt, buffered.input_spec.columns)])


@dataclass(frozen=True)
class ChainedLookup(StatelessSpec):
    """The spec of a lookup join that is chained to its input. No row has two results, so no rows are added."""

    lookup: Lookup

    def reads(self, use: Use) -> Iterable[Path]:
        return {path for typed in self.lookup.stream_side(use).input_spec.columns.values() for path in typed.paths}

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [*self.lookup.kernels(use, on_gpu), *_program(self.lookup.stream_side(use), use).kernels()]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        on_host = _program(self.lookup.stream_side(use), use).on_host
        return [*self.lookup.describe(use), *arrow_lines(on_host)]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _ChainedJoiner(self.lookup, use, context.stream)


@dataclass(frozen=True)
class StagedLookup(StatefulSpec):
    """The spec of a lookup join in a stage of its own, where it can pause in the middle of a hot key's matches."""

    lookup: Lookup
    kind = "lookup join"
    needs_time = False

    def __post_init__(self) -> None:
        # So that changes do not pile up while the stream is quiet.
        object.__setattr__(self, "tick_us", None if self.lookup.spout.bounded else SECOND_US)

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        """A retraction must not overtake its row, so it goes to the same task."""
        spec = replace(self.lookup.stream_side(use).input_spec, order=use.order)
        return [spec if self.lookup.retracts else replace(spec, keys=(), partitioning="shuffle")]

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return self.lookup.kernels(use, on_gpu)

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return self.lookup.describe(use)

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _StagedJoiner(self.lookup, use, context.stream)

    def difference_from(self, use: Use, stored: StoredBolt) -> None:
        return None

    def ordered_by(self, use: Use) -> None:
        return None


class _TableReplica:
    """One copy of a lookup table, with its reader. CPU tasks share one copy of a fixed table."""

    _shared: ClassVar["weakref.WeakValueDictionary[object, _TableReplica]"] = weakref.WeakValueDictionary()
    _sharing = threading.Lock()

    def __init__(self, lookup: Lookup, use: Use, stream: DeviceStream) -> None:
        self._lookup, self._use, self._stream = lookup, use, stream
        self._buffered = lookup.table_side(use)
        self._program = _program(self._buffered, use)
        self._identity = lookup.identity.identity if lookup.identity else None
        self._reader = TableReader(use.bolt, lookup.spout, lookup.wanted(use), stream)
        self._lock = threading.Lock()
        self.table: LookupTable | None = None

    @classmethod
    def of(cls, lookup: Lookup, use: Use, stream: DeviceStream) -> "_TableReplica":
        if stream.device.is_gpu or not lookup.spout.bounded:
            return cls(lookup, use, stream)
        with cls._sharing:
            return cls._shared.setdefault((id(lookup), use), cls(lookup, use, stream))

    def current(self) -> LookupTable:
        with self._lock:
            if self.table is None or self._reader.is_outdated():
                self.table = self._apply(LookupTable(self._buffered, self._identity, self._stream), self._reader.load())
            elif not self._lookup.spout.bounded:
                self._apply(self.table, self._reader.changes())
            return self.table

    def close(self) -> None:
        with self._lock:
            self._reader.close()

    def _apply(self, table: LookupTable, batches: Iterable[Batch]) -> LookupTable:
        for batch in (
            piece for each in batches if each.rows for piece in self._program.run_in_pieces(each, self._stream)
        ):
            if self._identity and convert.to_arrow(batch.columns[self._identity], batch.rows, self._stream).null_count:
                raise DataError(
                    f'the table of bolt "{self._use.bolt}" has a message with no key. A topic is a table only if '
                    "each message has a key, by which later ones replace or delete it."
                )
            table.apply(batch)
        return table


@dataclass(slots=True)
class _Found:
    """A batch with no `keep`, and the id of each row's key in the table."""

    batch: Batch
    ids: Words


class _LookupJoiner(Operator, RecordableStep):
    """The base of the lookup operators, which probe the table with each batch."""

    def __init__(self, lookup: Lookup, use: Use, stream: DeviceStream) -> None:
        self._how = lookup.how
        self._probe, self._table = lookup.stream_side(use), lookup.table_side(use)
        self._filter = PairFilter(lookup.condition, use.bolt, stream) if lookup.condition else None
        self._copy: _TableReplica | None = _TableReplica.of(lookup, use, stream)
        self._stream = stream
        self._probed: LookupTable | None = None
        """The table of the batch in hand, which must live on even if another task replaces it meanwhile."""

    @property
    def state_bytes(self) -> int:
        return self._copy.table.held_bytes if self._copy and self._copy.table else 0

    def process(self, batch: Batch) -> Iterator[Batch]:
        assert self._copy is not None
        if (batch := batch.compact(self._stream)).rows:
            table = self._copy.current()
            yield from self._output(self._look_up(batch, table, self._stream), table)

    def prepare(self, batch: Batch) -> TableContents | None:
        """The table is an input of the recording, so one recording serves however it changes or is replaced."""
        assert self._copy is not None
        if self._filter:
            return None
        self._probed = self._copy.current()
        return self._probed.contents()

    def apply(self, batch: Batch, prepared: TableContents, stream: DeviceStream) -> Batch | _Found | None:
        assert self._probed is not None
        batch = batch.compact(stream)
        return self._look_up(batch, self._probed.view(prepared, stream), stream) if batch.rows else None

    def finish(self, applied: Batch | _Found | None) -> Iterable[Batch]:
        assert self._probed is not None
        table, self._probed = self._probed, None
        return () if applied is None else self._output(applied, table)

    def _look_up(self, batch: Batch, table: LookupTable, stream: DeviceStream) -> Batch | _Found:
        """Return the output, unless some row has several matches or the output must be cut into pieces."""
        ids = table.lists.index.find(self._probe.keys_of(batch))
        if self._how != "inner" and (self._filter or not makes_pairs(self._how)):
            ids = self._with_matches(batch, ids, table, stream)
        if not makes_pairs(self._how):
            wanted = (0, INT_MAX) if self._how == "semi" else (NO_ROW, NO_ROW)
            return Batch(batch.rows, self._ours(batch).columns, between(ids, *wanted, stream))
        spans = table.lists.spans(ids, pad=True)
        if spans.total > batch.rows or batch.rows * table.store.widest_bytes > ceiling_bytes(stream):
            return _Found(batch, ids)
        return self._paired(batch, self._ours(batch), *spans.all_pairs(), table, stream)

    def _output(self, found: Batch | _Found, table: LookupTable) -> Iterator[Batch]:
        if isinstance(found, Batch):
            yield found
            return
        stream, batch, ours = self._stream, found.batch, self._ours(found.batch)
        for places, rows in _bounded_pairs(table.lists.spans(found.ids, pad=True), batch, table, stream):
            yield self._paired(batch, ours.take(places.buffer, rows.count, stream), places, rows, table, stream)

    def _ours(self, batch: Batch) -> Batch:
        """Return the batch's share of the output's columns."""
        hidden = {name: column for name, column in batch.columns.items() if name.startswith(HIDDEN)}
        return Batch(batch.rows, self._probe.renamed(batch) | hidden)

    def _paired(
        self, batch: Batch, ours: Batch, places: Words, rows: Words, table: LookupTable, stream: DeviceStream
    ) -> Batch:
        """`ours` has the batch's rows at `places`, which match the table's `rows`."""
        theirs = self._table.renamed(table.store.take(rows, self._table.outputs.values(), missing=True))
        return Batch(rows.count, ours.columns | theirs, self._shown(batch, places, rows, table, stream))

    def _with_matches(self, batch: Batch, ids: Words, table: LookupTable, stream: DeviceStream) -> Words:
        """Return the ids of the batch's keys, with `NO_ROW` for each row that has no match."""
        matched = numbered(NO_ROW, ids.count, stream, step=0)
        if self._filter:
            pairs = _bounded_pairs(table.lists.spans(ids), batch, table, stream)
            found: Iterable[Words] = (picked(at, self._passing(batch, at, rows, table), stream) for at, rows in pairs)
        else:
            found = [where(table.lists.lengths(ids), stream, 1)]
        for places in found:
            put(matched, places, picked(ids, places, stream), stream, larger=True)
        return matched

    def _passing(self, batch: Batch, places: Words, rows: Words, table: LookupTable) -> Words:
        assert self._filter is not None
        ours = batch.select(self._filter.reads[0]).take(places.buffer, places.count, self._stream)
        return self._filter.passing(ours, table.store.take(rows, self._filter.reads[1], borrow=True))

    def _shown(
        self, batch: Batch, places: Words, rows: Words, table: LookupTable, stream: DeviceStream
    ) -> Buffer | None:
        """Return the `keep` of some pairs, among which a row with no match is paired with `NO_ROW`."""
        least = 0 if self._how == "inner" else NO_ROW
        if not self._filter:
            return between(rows, 0, INT_MAX, stream) if self._how == "inner" else None
        paired, shown = where(rows, stream, 0), joined([rows], stream)
        passing = self._passing(batch, picked(places, paired, stream), picked(rows, paired, stream), table)
        put(shown, paired, NO_ROW - 1, stream)
        put(shown, picked(paired, passing, stream), 0, stream)
        return between(shown, least, INT_MAX, stream)

    def close(self) -> None:
        if self._copy is not None:
            copy, self._copy, self._probed = self._copy, None, None
            copy.close()


def _bounded_pairs(
    spans: Spans, ours: Batch, table: LookupTable, stream: DeviceStream
) -> Iterator[tuple[Words, Words]]:
    """Yield rows of `ours` and their matches, in pieces that are bounded in bytes however often a long row recurs."""
    our_sizes = row_sizes(ours, stream) if spans.total > ours.rows else 0  # A row that is not repeated adds nothing.
    most_bytes, widest_bytes = ceiling_bytes(stream), int(np.max(our_sizes)) + table.store.widest_bytes
    pair_bytes = WORD_BYTES * (len(ours.columns) + table.store.width)
    for places, rows in spans.pairs(max(ours.rows, stream.batch_bytes // pair_bytes)):
        if rows.count * widest_bytes <= most_bytes:
            yield places, rows
            continue
        sizes = table.store.sizes(rows) + np.broadcast_to(our_sizes, ours.rows)[stream.download_array(places.buffer)]
        for first, count in cuts(sizes, rows.count, most_bytes):
            yield places.slice(first, count), rows.slice(first, count)


class _ChainedJoiner(_LookupJoiner):
    """The operator of a `ChainedLookup`, which computes its own keys."""

    def __init__(self, lookup: Lookup, use: Use, stream: DeviceStream) -> None:
        super().__init__(lookup, use, stream)
        self._program = _program(self._probe, use)

    def process(self, batch: Batch) -> Iterator[Batch]:
        for piece in self._program.run_in_pieces(batch, self._stream):
            yield from super().process(piece)

    def prepare(self, batch: Batch) -> TableContents | None:
        return super().prepare(batch) if self._program.takes_whole(batch.rows, self._stream) else None

    def apply(self, batch: Batch, prepared: TableContents, stream: DeviceStream) -> Batch | _Found | None:
        return super().apply(self._program.run(batch, stream), prepared, stream)


class _StagedJoiner(_LookupJoiner, StatefulOperator):
    """The operator of a `StagedLookup`. It applies the table's changes at each tick, and checkpoints no rows.

    A retraction must find the matches that its row had. So for an updating stream it checkpoints the table's checksums.
    """

    def __init__(self, lookup: Lookup, use: Use, stream: DeviceStream) -> None:
        super().__init__(lookup, use, stream)
        self._bolt, self._must_check = use.bolt, lookup.retracts
        self._checksums: dict[str, int] = {}

    def process(self, batch: Batch) -> Iterator[Batch]:
        if self._must_check:
            assert self._copy is not None
            now = self._copy.current().checksums()
            if any(now.get(name, before) != before for name, before in self._checksums.items()):
                raise DataError(
                    f'the table of bolt "{self._bolt}" has changed since the checkpoint, so retractions would not '
                    "repeat the rows that it has emitted. Put the old table back, or run again with no checkpoint. A "
                    "table that changes must be a stream: topology.spout(...).as_changelog(key=...)."
                )
            self._checksums, self._must_check = now, False
        # The output may be cut into pieces, so no retraction may be left ahead of its own row.
        return super().process(consolidate(batch, self._stream))

    def prepare(self, batch: Batch) -> TableContents | None:
        return None if self._must_check or WEIGHT in batch.columns else super().prepare(batch)

    def tick(self) -> Iterable[Batch]:
        assert self._copy is not None
        self._copy.current()
        return ()

    def facts(self) -> dict[str, Any]:
        checksums = {"checksums": self._checksums} if self._checksums else {}
        return {"kind": StagedLookup.kind, "watermark_us": BEFORE_ALL_US, **checksums}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        for each in facts:
            self._checksums |= each.get("checksums", {})
