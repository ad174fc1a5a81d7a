"""One task's state store: which keys are dirty, and how rows pass between their owner's memory and the runs."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.state.rows.keys import KeyIndex, by_position
from streamgpu.state.store.run import (
    DELETED,
    RESIDENT,
    SPILLED,
    TAG_END,
    Run,
    Tags,
    distinct,
    groups_of,
    hashes_of,
    keys_in,
    ranges,
)
from streamgpu.state.store.spill import SpillArea
from streamgpu.state.store.table import Selection, StateTable, StoredRun, joined, nbytes_of
from streamgpu.state.store.tables import Resident, TableSpec

_FEW_KEYS = 1 << 9
"""With fewer, writing them all costs less than knowing which are dirty."""
_SAMPLED_ROWS = 1 << 12
_PIECES_ON_DEVICE = 8

Selections = Mapping[str, Selection]
"""Spilled rows, by table."""
Upgrade = Callable[[pa.RecordBatch], Iterable[tuple[str, pa.RecordBatch]]]


@dataclass(frozen=True)
class RunVersion:
    """A run as it was at a barrier."""

    run: Run
    live_rows: int
    deletions: bytes | None


Version = Mapping[str, tuple[StateTable, Sequence[RunVersion]]]
"""Every table as it was at a barrier."""


class StateStore:
    """The durable and spilled form of one task's state. Its owner's memory is a write-back cache over it.

    The owner says which keys it may have changed (`touch`), and before it works on a key it has that key's spilled rows
    loaded (`find`, `load`). A write-back copies the dirty keys' rows into a new run, and deletes their old rows. It
    serves a checkpoint, after which the rows stay in memory, and an eviction, after which they do not.

    All calls come from the task. Only what `checkpoint` and `write_behind` return may run on another thread.
    """

    def __init__(self, stream: DeviceStream, area: SpillArea, key_groups: int) -> None:
        self.tables: dict[str, StateTable] = {}
        self.spilled_bytes = 0
        """The size of the rows that are not in their owner's memory. While it is 0, nothing need be looked for."""
        self._stream, self._area, self._key_groups = stream, area, key_groups
        self._keyed: set[str] = set()
        self._touched: set[str] = set()
        self._is_clean = True
        """Whether no table with key columns has been touched."""
        self._dirty: KeyIndex | None = None
        """The keys that are dirty in the touched tables. None if they all are."""
        self._resident_keys = 0.0
        self._lock = threading.Lock()
        self._unsettled: deque[Callable[[], None]] = deque()
        """The write-backs that were left for later. Each stays here until it is done."""
        self._failure: BaseException | None = None

    def declare(self, name: str, spec: TableSpec) -> None:
        self.tables[name] = StateTable(spec, self._area)
        self._keyed = {name for name, table in self.tables.items() if table.spec.keys}

    @property
    def held_bytes(self) -> int:
        return 0 if self._dirty is None else self._dirty.held_bytes

    @property
    def dirty_keys(self) -> int:
        """How many keys are dirty, or 0 if that is not being tracked."""
        return 0 if self._dirty is None else self._dirty.count

    @property
    def held_us(self) -> int:
        """The time at which spilled rows hold the output watermark."""
        if not self.spilled_bytes:
            return AFTER_ALL_US
        holding = [table for table in self.tables.values() if table.spec.holds]
        if holding:
            self._settle()
        return min((run.held_us for each in holding for run in each.runs if run.counts[SPILLED]), default=AFTER_ALL_US)

    def touch(self, tables: Iterable[str], keys: Callable[[], Batch] | None = None) -> None:
        """Note that some keys' rows may change, or with None that any may.

        `keys` gives a batch with no `keep`, whose columns are named "0", "1" and so on. It is called only while few
        enough keys are dirty for it to pay to know which.
        """
        tables = list(tables)
        self._touched.update(tables)
        if self._keyed.isdisjoint(tables):
            return  # Such a table is written whole.
        if self._is_clean:
            self._is_clean = False
            # With spilled rows, many keys may yet be loaded only to be read.
            is_worth_it = self._resident_keys >= _FEW_KEYS or self.spilled_bytes
            self._dirty = KeyIndex(self._key_schema(), self._stream) if is_worth_it else None
        if self._dirty is not None and keys is not None:
            self._dirty.add(keys())
        if keys is None or (self._dirty is not None and 2 * self._dirty.count > max(self._resident_keys, _FEW_KEYS)):
            self._dirty = None

    # Reading back.

    def find(self, tables: Iterable[str], tags: Tags) -> Selections:
        """Select the spilled rows that have these tags, which are sorted and distinct."""
        self._settle()
        return {name: self.tables[name].find(tags) for name in tables}

    def load(self, resident: Resident, selections: Selections) -> None:
        for name, selection in selections.items():
            if selection:
                rows = sum(len(places) for _, places in selection)
                resident.load(name, self.read(selection), rows)
                for run, places in selection:
                    run.mark(places, SPILLED, RESIDENT)
        self._count()

    def read(self, selection: Selection) -> Iterator[pa.RecordBatch]:
        """Yield the rows, in micro-batches. They stay spilled."""
        most = self._stream.batch_bytes
        steps = ((run, places, max(int(most / run.row_bytes), 1)) for run, places in selection)
        taken = (run.take(places[at : at + step]) for run, places, step in steps for at in range(0, len(places), step))
        return joined(taken, most)

    def spilled(self, name: str) -> Iterator[pa.RecordBatch]:
        """Yield all of a table's spilled rows, in micro-batches. They stay spilled."""
        self._settle()
        return (batch for each in self.tables[name].marked(SPILLED) for batch in self.read([each]))

    def earliest(self, name: str, overhead_bytes: int) -> tuple[Selections, int]:
        """Select a piece of the spilled rows that are due first, and give a time before which no other is due.

        `overhead_bytes` is what each row takes in its owner's memory beyond its stored size.
        """
        self._settle()
        table = self.tables[name]
        row_bytes = max((run.row_bytes for run in table.runs), default=0) + overhead_bytes
        selection, rest_us = table.earliest(max(int(self._piece_bytes / row_bytes), 1))
        return {name: selection}, rest_us

    def is_piece(self, selections: Selections) -> bool:
        """Whether the rows are few enough to be loaded at once."""
        return sum(map(nbytes_of, selections.values())) <= self._piece_bytes

    def due(self, watermark_us: int, whole_keys: bool) -> Selections | None:
        """Select the spilled rows that a watermark acts on, or return None if they are more than a piece."""
        self._settle()
        due: dict[str, Selection] = {}
        for name, table in self._acted_on().items():
            for each in table.due(watermark_us, SPILLED):
                due.setdefault(name, []).append(each)
                if not self.is_piece(due):
                    return None
        due_keys = self.find(self.tables, _tags_in(due)) if whole_keys and due else due
        return due_keys if self.is_piece(due_keys) else None

    def pieces(self, watermark_us: int | None = None, whole_keys: bool = True) -> Iterator[Selections]:
        """Select the spilled rows that a watermark acts on, or all of them, a range of keys at a time.

        The store may be changed between one piece and the next.
        """
        self._settle()
        tables = self.tables if watermark_us is None else self._acted_on()

        def select(table: StateTable, low: int = 0, high: int = TAG_END) -> Iterator[tuple[Run, NDArray[np.int64]]]:
            if watermark_us is None:
                return table.marked(SPILLED, low, high)
            return table.due(watermark_us, SPILLED, low, high)

        sizes = [(run.tagged.tags, len(rows) * run.row_bytes) for each in tables.values() for run, rows in select(each)]
        waiting = ranges(sizes, self._piece_bytes * 3 // 4)[::-1]
        del sizes  # It would keep the runs' files.
        while waiting:
            low, high = waiting.pop()
            piece: Selections = {name: list(select(table, low, high)) for name, table in tables.items()}
            if watermark_us is not None and whole_keys:
                piece = self.find(self.tables, _tags_in(piece))
            if not self.is_piece(piece) and len(tags := _tags_in(piece)) > 1:
                middle = int(tags[len(tags) // 2])
                waiting += [(middle, high), (low, middle)]
            elif any(piece.values()):
                yield piece

    def rows_per_key(self) -> float:
        """Estimate how many spilled rows a key has, from the keys with the least tags."""
        self._settle()
        runs = [run for table in self.tables.values() for run in table.runs if run.counts[SPILLED]]
        if not runs:
            return 1.0
        end = min(int(run.tagged.tags[:_SAMPLED_ROWS][-1]) for run in runs) + 1
        tags = np.concatenate([run.tagged.tags[run.marked(SPILLED, 0, end)] for run in runs])
        return len(tags) / max(len(distinct(tags)), 1)

    # Writing back. The owner has flushed, and `watermark_us` is the last that it has acted on.

    def checkpoint(self, resident: Resident, watermark_us: int) -> Callable[[], Version]:
        """Copy the dirty rows. Return the function that does the rest, and gives the tables as they are now."""
        write, version = self._copy_dirty(resident, watermark_us, RESIDENT, True), {}

        def write_and_note() -> None:
            write()
            for name, table in self.tables.items():
                version[name] = table, [RunVersion(run, run.live_rows, run.deletions()) for run in table.runs]

        def finish() -> Version:
            self._settle()
            return version

        self._unsettled.append(write_and_note)
        return finish

    def write_behind(self, resident: Resident, watermark_us: int) -> Callable[[], None]:
        """Like `checkpoint`, between two checkpoints, so that the next has less to copy."""
        self._unsettled.append(self._copy_dirty(resident, watermark_us, RESIDENT, True))
        return self._settle

    def evict(self, resident: Resident, watermark_us: int, forget: Callable[[], None], is_last: bool = True) -> None:
        """Spill every keyed row. `forget` empties the owner's memory, which is done before the rows are sorted.

        Until the eviction that `is_last` in a pass over pieces, nothing expires, since later pieces have yet to see
        the watermark. Nor is anything compacted, which would rewrite rows that the pass is about to take.
        """
        self._settle()
        write = self._copy_dirty(resident, watermark_us, SPILLED, is_last)
        del resident
        forget()
        write()

    def expire(self, watermark_us: int) -> None:
        """Delete the rows that have expired, without waiting for a write-back."""
        self._settle()
        for table in self.tables.values():
            table.expire(watermark_us)
        self._count()

    def drop_expired_runs(self, watermark_us: int) -> None:
        """Free the runs whose rows have all expired. A job that has no checkpoints may never write back again."""
        for table in self.tables.values() if not self._unsettled else ():
            if expired := table.expired_runs(watermark_us):
                for run in expired:
                    run.mark_all(SPILLED, DELETED)
                    run.mark_all(RESIDENT, DELETED)
                table.drop_empty_runs()
                self._count()

    # Restoring and rescaling.

    def restore(
        self,
        name: str,
        keys: Sequence[str],
        stored: StoredRun,
        upgrade: Upgrade,
        owned: NDArray[np.bool_],
        time_us: int,
    ) -> None:
        """Take the `owned` key groups of a checkpoint's run, as spilled rows. `time_us` is the restored watermark."""
        is_own = owned[groups_of(hashes_of(keys_in(stored.rows, keys)), self._key_groups)]
        tables = list(upgrade(stored.rows))
        if len(tables) == 1 and tables[0][0] == name and tables[0][1] is stored.rows:
            self.tables[name].adopt(stored, is_own, time_us)
        else:
            # An upgrade need not keep rows in their places, so it is repeated on the live rows alone.
            is_live = is_own if stored.deleted is None else is_own & ~stored.deleted
            if not is_live.all():
                tables = list(upgrade(stored.rows.filter(is_live))) if is_live.any() else []
            for table, rows in tables:
                if rows.num_rows:
                    self.tables[table].adopt(StoredRun(rows, None), np.ones(rows.num_rows, np.bool_), time_us)
        self._count()

    def load_all(self, resident: Resident, tables: Iterable[str]) -> None:
        self._settle()
        for name in tables:
            if rows := sum(run.counts[SPILLED] for run in self.tables[name].runs):
                resident.load(name, self.spilled(name), rows)
                for run in self.tables[name].runs:
                    run.mark_all(SPILLED, RESIDENT)
        self._count()

    def export(self, leaving: NDArray[np.bool_]) -> dict[str, list[pa.RecordBatch]]:
        """Forget these key groups, and return their spilled rows. The owner gives up those in its memory."""
        self._settle()
        rows = {name: each.remove_groups(leaving) for name, each in self.tables.items() if each.spec.keys is not None}
        self._count()
        return rows

    def ingest(self, resident: Resident, name: str, batches: Sequence[pa.RecordBatch]) -> None:
        """Give the owner rows that another task exported."""
        keys = self.tables[name].spec.keys
        for batch in batches:
            self.touch([name], None if keys is None else functools.partial(keys_in, batch, keys))
        if batches:
            resident.load(name, joined(batches, self._stream.batch_bytes), sum(map(len, batches)))

    @property
    def _piece_bytes(self) -> int:
        """About how much is loaded at a time. A GPU may have less room than the host."""
        if (quota := self._stream.quota) is None:
            return self._area.piece_bytes
        return min(self._area.piece_bytes, max(quota.state_room_bytes // _PIECES_ON_DEVICE, quota.batch_bytes))

    def _acted_on(self) -> dict[str, StateTable]:
        return {name: table for name, table in self.tables.items() if not table.spec.expires}

    def _key_schema(self) -> pa.Schema:
        """The two sides of a join may have keys of two widths, and the narrower could not hold the other's."""
        specs = (table.spec for table in self.tables.values())
        tables = ([spec.schema.field(name).type for name in spec.keys] for spec in specs if spec.keys)
        return by_position(map(_widest, zip(*tables, strict=True)))

    def _copy_dirty(self, resident: Resident, watermark_us: int, mark: int, tidies: bool) -> Callable[[], None]:
        """Copy the dirty rows out of the owner. Return the function that puts them in place of the old, with `mark`."""
        if watermark_us >= AFTER_ALL_US or any(table.spec.due for table in self._acted_on().values()):
            self._settle()
            self._touch_due(watermark_us)
        dirty, touched, self._dirty, self._touched = self._dirty, self._touched, None, set()
        self._is_clean = True
        keys = [] if dirty is None else [dirty.keys.take(ids) for ids in dirty.keys.pieces()]
        by_key = {name for name in touched if dirty is not None and self.tables[name].spec.keys}
        rows = {
            name: list(self._find(resident, name, dirty, keys) if dirty and name in by_key else resident.scan(name))
            for name in self.tables
            if name in touched
        }
        host_keys = [batch.to_arrow(self._stream) for batch in keys]
        if dirty is None and rows:  # A guess, for the batches that come before the rows have been written.
            self._resident_keys = max(self._resident_keys, *(sum(map(len, each)) for each in rows.values()))

        def write() -> None:
            for name, table in self.tables.items():
                stays = mark == RESIDENT or table.spec.keys is None
                for batch in host_keys if name in by_key else ():
                    table.delete_keys(batch)
                for run in table.runs:
                    if name in rows and name not in by_key:
                        run.mark_all(RESIDENT, DELETED)
                    elif not stays:
                        run.mark_all(RESIDENT, SPILLED)
                table.add(rows.get(name, []), watermark_us, RESIDENT if stays else SPILLED)
                if tidies:
                    table.expire(watermark_us)
                table.drop_empty_runs()
                if tidies:
                    table.compact()
            self._count()

        return write

    def _touch_due(self, watermark_us: int) -> None:
        """A watermark changes the keys that have a row which is due."""
        keyed = [name for name, table in self.tables.items() if table.spec.keys is not None]
        for table in self._acted_on().values():
            for run in table.runs if table.spec.keys is not None else ():
                if not self._is_clean and self._dirty is None and self._touched.issuperset(keyed):
                    return
                if len(places := run.due(watermark_us, RESIDENT)):
                    self.touch(keyed, functools.partial(run.keys, places))

    def _find(self, resident: Resident, name: str, dirty: KeyIndex, keys: Sequence[Batch]) -> Iterator[pa.RecordBatch]:
        for batch in keys:
            if (found := resident.find(name, batch)) is None:
                break
            yield from found
        else:
            return
        for rows in resident.scan(name):
            yield rows.filter(dirty.contains(keys_in(rows, self.tables[name].spec.keys)))

    def _settle(self) -> None:
        """Finish the write-backs that are waiting now, or wait for the thread that is finishing them."""
        for write in list(self._unsettled):
            with self._lock:
                if self._failure is not None:
                    raise self._failure  # The runs lack rows now, so no checkpoint may be made of them.
                try:
                    if self._unsettled and self._unsettled[0] is write:
                        write()
                        self._unsettled.popleft()
                except BaseException as error:
                    self._failure = error
                    raise

    def _count(self) -> None:
        tables = [table for table in self.tables.values() if table.spec.keys is not None]
        self.spilled_bytes = sum(table.bytes_with(SPILLED) for table in tables)
        keyed = (table.runs for table in tables if table.spec.keys)
        self._resident_keys = max((sum(r.counts[RESIDENT] / r.rows_per_key for r in runs) for runs in keyed), default=0)


def _widest(types: Sequence[pa.DataType]) -> pa.DataType:
    """Return a type that has the same words as each of these."""
    if len(set(types)) > 1 and pa.types.is_integer(types[0]):
        return pa.int64()
    return pa.float64() if len(set(types)) > 1 and pa.types.is_floating(types[0]) else types[0]


def _tags_in(selections: Selections) -> Tags:
    tags = [run.tagged.tags[places] for selection in selections.values() for run, places in selection]
    return distinct(np.concatenate(tags)) if tags else np.empty(0, np.int32)
