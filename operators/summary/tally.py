"""The groups of one task: a table with a record for each pane and key, and side tables with their members."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import Part, StoredBolt
from streamgpu.columns.batch import TIME, Batch
from streamgpu.columns.column import WORD_BYTES, Column
from streamgpu.columns.convert import to_words
from streamgpu.core.errors import DataError
from streamgpu.core.time import MILLISECOND_US
from streamgpu.devices.base import Lane
from streamgpu.expr.identity import identity
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators.aggregate import Measure
from streamgpu.operators.aggregate_state import StoredForm, partial_batch
from streamgpu.operators.summary.recipes import MEMBER, Recipe, Side
from streamgpu.operators.summary.sketches import Members, any_of, fill_members
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.layout import Layout
from streamgpu.state.moves import leaving_rows
from streamgpu.state.panes import Panes
from streamgpu.state.rows.words import NO_ROW, Words, allocated, joined, numbered, picked, put, where
from streamgpu.state.source import find_kernel, partial_kernel, result_kernel
from streamgpu.state.table import Selection, Table

GROUPS = "groups"
EARLIEST, LATEST = " #earliest", " #latest"
"""Measures of a group's event times, for windows whose bounds are made by their rows."""
ROW_TIME = " #time"
"""A row's event time, where `TIME` only picks its pane."""
FEW_MEMBERS = 1 << 14
MEMBERS_PER_ROW = 2
"""How many members `pick` may look at for each batch, and for each of its rows, without costing more than they do."""


class Blueprint:
    """The layouts of a tally's tables, by their names in a checkpoint."""

    def __init__(
        self, bolt: str, keys: pa.Schema, key_names: Sequence[str], recipes: Sequence[Recipe], spans: bool
    ) -> None:
        """`key_names` are what a checkpoint knows the keys by. `spans` adds `EARLIEST` and `LATEST`."""
        self.bolt, self.keys, self.recipes = bolt, keys, recipes
        measures = [measure for recipe in recipes for measure in recipe.measures]
        for name, function in ((EARLIEST, "min"), (LATEST, "max")) if spans else ():
            measures.append(Measure(name, function, ROW_TIME, pa.int64(), label="its window"))
        self.labels = {measure.name: measure.label for measure in measures}
        self.sides: dict[str, dict[Side, Recipe]] = {}
        """For each side table, a recipe that fills each of its weights."""
        for recipe in recipes:
            if recipe.side:
                self.sides.setdefault(part_name(recipe.side), {}).setdefault(recipe.side, recipe)
        self.layouts = {
            GROUPS: Layout(keys, [(m.name, m.column, aggregate_of(m.function, m.type, m.ddof)) for m in measures])
        }
        self.forms = {GROUPS: StoredForm(self.layouts[GROUPS], key_names, self.labels)}
        for name, sharers in self.sides.items():
            weights = [(side.weight, side.weight, aggregate_of(side.keeps, pa.int64(), 0)) for side in sharers]
            labels = {side.weight: recipe.label for side, recipe in sharers.items()}
            layout = self.layouts[name] = Layout(keys.append(pa.field(MEMBER, next(iter(sharers)).type)), weights)
            self.forms[name] = StoredForm(layout, [*key_names, MEMBER[1:]], labels, len(keys))

    def kernels(self, on_gpu: bool, merges: bool) -> list[Kernel]:
        kernels = [result_kernel(self.layouts[GROUPS]), *(each for recipe in self.recipes for each in recipe.kernels)]
        kernels += [fill_members] if any(len(sharers) > 1 for sharers in self.sides.values()) else []
        for layout in self.layouts.values():
            kernels += Table.kernels(layout, False, on_gpu) + (Table.kernels(layout, True, on_gpu) if merges else [])
            kernels += [partial_kernel(layout)] if merges or self.sides else []
        return kernels + ([find_kernel(self.layouts[GROUPS])] if merges or self.sides else [])

    def difference_from(self, stored: StoredBolt) -> str | None:
        if not stored.parts[GROUPS].rows:
            return None
        for name, sharers in self.sides.items():
            held = self.forms[name].columns_in(stored.parts[name]) if name in stored.parts else {}
            for side, recipe in sharers.items():
                if self.layouts[name].parts_of[side.weight][0] not in held:
                    return f'"{recipe.label}" is new or reads other values, and the open groups have nothing for it'
        return next(filter(None, (form.difference_in(stored.parts[name]) for name, form in self.forms.items())), None)


def part_name(side: Side) -> str:
    return "members " + identity(side.name)


@dataclass(frozen=True)
class Picked:
    """Some groups and their members. It holds until the tally next changes."""

    groups: Selection
    members: Mapping[str, tuple[Words, Words]]
    """For each side table: the records, and the place of each one's group in `groups`."""


class Tally:
    def __init__(self, blueprint: Blueprint, panes: Panes, lane: Lane) -> None:
        self._blueprint, self._panes, self._lane = blueprint, panes, lane
        self.tables = {name: Table(layout, panes, lane) for name, layout in blueprint.layouts.items()}
        self.groups = self.tables[GROUPS]
        self._read_partials = {name: partial_kernel(layout) for name, layout in blueprint.layouts.items()}
        self._read_results = result_kernel(blueprint.layouts[GROUPS])
        self._saved: dict[str, Part] | None = None

    @property
    def held_bytes(self) -> int:
        return sum(table.held_bytes for table in self.tables.values())

    def member_count(self) -> int:
        return sum(self.tables[name].count() for name in self._blueprint.sides)

    def add(self, batch: Batch, pane_times: Column | None = None) -> None:
        """Take a batch with no `keep`. `pane_times` pick the rows' panes, if their event times do not."""
        self._saved, lane = None, self._lane
        columns = batch.columns | {ROW_TIME: batch.columns[TIME], TIME: pane_times or batch.columns[TIME]}
        for name, sharers in self._blueprint.sides.items():
            prepared = [recipe.prepare(batch, lane) for recipe in sharers.values()]
            member = any_of([to_words(each[MEMBER], lane) for each in prepared], batch.rows, lane)
            weights = {column: values for each in prepared for column, values in each.items()}
            self.tables[name].add(Batch(batch.rows, {**columns, **weights, MEMBER: member}, member.valid))
        for recipe in self._blueprint.recipes:
            columns.update(() if recipe.side else recipe.prepare(batch, lane))
        self.groups.add(Batch(batch.rows, columns))

    def merge(self, table: str, partials: Batch) -> None:
        self._saved = None
        self.tables[table].merge(partials)

    def partials(self, table: str, records: Words) -> Batch:
        """Return records in the partial form, whose strings last until that table next changes."""
        source, panes = self.tables[table], self._panes
        outputs = source.layout.partial
        return source.read(
            self._read_partials[table], outputs, records.buffer, records.count, panes.every_us, panes.cut_us
        )

    def pieces(self, table: str, records: Words) -> Iterator[Words]:
        most = max(self._lane.batch_bytes // self.tables[table].mean_record_bytes(), 1)
        return (records.slice(first, min(most, records.count - first)) for first in range(0, records.count, most))

    def measure(self, name: str) -> Words:
        """Return the first word of a measure's accumulator in every group's record."""
        return self.groups.column(self.groups.layout.words[name])

    def pick(self, groups: Selection) -> Picked:
        """Find the groups' members, by a look at every member in their panes."""
        lane, members = self._lane, {}
        if self._blueprint.sides:
            places = numbered(NO_ROW, self.groups.column(0).count, lane, step=0)
            put(places, groups.records, numbered(0, groups.count, lane), lane)
        for name in self._blueprint.sides:
            found = self.tables[name].select(groups.first_pane, groups.last_pane + 1)
            records = found.records if found else numbered(0, 0, lane)
            owners = allocated(records.count, lane)
            first = 0
            for piece in self.pieces(name, records):
                found_groups = self.groups.find(self.partials(name, piece))
                put(owners.slice(first, piece.count), None, picked(places, found_groups, lane), lane)
                first += piece.count
            ours = where(owners, lane, 0)
            members[name] = picked(records, ours, lane), picked(owners, ours, lane)
        return Picked(groups, members)

    def results(self, chosen: Picked, size_us: int = 0) -> Batch:
        """Return a row for each group: its keys, what each recipe gives, and the bounds of a window of this size."""
        lane, table, rows = self._lane, self.groups, chosen.groups.count
        outputs, overflow = table.layout.results, lane.write([INT_MAX])
        durations_ms = self._panes.every_us // MILLISECOND_US, size_us // MILLISECOND_US
        batch = table.read(self._read_results, outputs, chosen.groups.indices, rows, *durations_ms, overflow)
        bolt = f'bolt "{self._blueprint.bolt}"'
        if (first := lane.read(overflow)[0]) != INT_MAX:
            label = self._blueprint.labels[outputs[first % len(outputs)].name]
            raise DataError(f'{bolt}: the sum for "{label}" overflows int64. Cast the column to float64 first.')
        table.own_strings(batch, outputs)
        try:
            finished = {
                recipe.name: recipe.finish(batch, self._members(recipe.side, chosen) if recipe.side else None, lane)
                for recipe in self._blueprint.recipes
            }
        except DataError as error:
            raise DataError(f"{bolt}: {error}") from None
        return Batch(rows, batch.columns | finished)

    def remove(self, chosen: Picked, *, recurring: bool = False) -> None:
        """`recurring` is whether the same panes and keys may come again."""
        self._saved = None
        for name, records in {GROUPS: chosen.groups.records, **{n: m[0] for n, m in chosen.members.items()}}.items():
            self.tables[name].remove(records, recurring=recurring)

    def remove_before(self, pane: int) -> None:
        for table in self.tables.values():
            if found := table.select(INT_MIN, pane):
                self._saved = None
                table.remove(found.records)

    def move(self, chosen: Picked, times: Words, *, recurring: bool = False) -> None:
        """Merge each group into that of the same key in the pane of its time."""
        moves = {
            name: (records, picked(times, owners, self._lane)) for name, (records, owners) in chosen.members.items()
        }
        moving = {}
        for name, (records, targets) in (moves | {GROUPS: (chosen.groups.records, times)}).items():
            if records.count:
                batch = self.tables[name].own_strings(self.partials(name, records), self.tables[name].layout.partial)
                moving[name] = Batch(batch.rows, batch.columns | {TIME: targets.column})
        self.remove(chosen, recurring=recurring)
        for name, batch in moving.items():
            self.merge(name, batch)

    def pour_into(self, other: "Tally") -> None:
        for name, table in self.tables.items():
            for piece in self.pieces(name, found.records) if (found := table.everything()) else ():
                other.merge(name, self.partials(name, piece))
            table.clear()

    def snapshot(self) -> dict[str, Part]:
        if self._saved is None:
            found = {name: table.everything() for name, table in self.tables.items()}
            self._saved = {
                name: self._part(name, self.tables[name].in_arrival_order(each).records if each else None)
                for name, each in found.items()
            }
        return self._saved

    def hand_over(self, leaving: NDArray[np.bool_]) -> dict[str, Part]:
        self._saved, parts, lane, keys = None, {}, self._lane, self._blueprint.keys.names
        for name, table in self.tables.items():
            pieces = self.pieces(name, found.records) if (found := table.everything()) else ()
            going = [
                picked(piece, leaving_rows(self.partials(name, piece), keys, leaving, lane), lane) for piece in pieces
            ]
            records = joined(going, lane)
            parts[name] = self._part(name, records)
            table.remove(records, recurring=True)
        return parts

    def take_over(self, stored: StoredBolt, read: Callable[[str], Iterable[pa.RecordBatch]]) -> None:
        for name in self.tables:
            for batch in self._stored_pieces(name, stored, read):
                self.merge(name, batch)

    def restore(self, stored: StoredBolt, read: Callable[[str], Iterable[pa.RecordBatch]], tasks: int) -> None:
        for name, table in self.tables.items():
            if name in stored.parts and (part := stored.parts[name]).rows:
                table.load(self._stored_pieces(name, stored, read), -(-part.rows // tasks))

    def _stored_pieces(
        self, name: str, stored: StoredBolt, read: Callable[[str], Iterable[pa.RecordBatch]]
    ) -> Iterator[Batch]:
        columns = self._blueprint.forms[name].columns_in(stored.parts[name])
        most = max(self._lane.batch_bytes // (self.tables[name].layout.width * WORD_BYTES), 1)
        for batch in read(name):
            yield from (partial_batch(batch.slice(at, most), columns) for at in range(0, batch.num_rows, most))

    def _part(self, name: str, records: Words | None) -> Part:
        form, pieces = self._blueprint.forms[name], self.pieces(name, records) if records else ()
        batches = (self.partials(name, piece).to_arrow(self._lane) for piece in pieces)
        return form.part(batch.cast(pa.schema([(out.name, out.type) for out in form.outputs])) for batch in batches)

    def _members(self, side: Side, chosen: Picked) -> Members:
        name, lane = part_name(side), self._lane
        table, (records, groups) = self.tables[name], chosen.members[name]
        weights = picked(table.column(table.layout.words[side.weight]), records, lane)
        return Members(groups, lambda: self.partials(name, records).words((MEMBER,), lane), weights)


def narrowed(selection: Selection, records: Words) -> Selection:
    return replace(selection, indices=records.buffer, count=records.count)
