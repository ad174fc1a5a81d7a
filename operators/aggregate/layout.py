"""The tables that hold an aggregation's groups, and what of them an earlier version of the job has stored."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import Batch
from streamgpu.expr.identity import identity
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.aggregate.functions import MEMBER, AggregateFunction, Measure, MemberTable
from streamgpu.operators.aggregate.members import MemberStore
from streamgpu.operators.aggregate.signed_sums import SignedSums
from streamgpu.operators.aggregate.sketches import fill_members
from streamgpu.operators.aggregate.stored_form import StoredForm, column_identity
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.codegen import find_kernel, partial_kernel
from streamgpu.state.layout import RecordLayout
from streamgpu.state.table import AccumulatorTable

GROUPS, PANES = "groups", "panes"
WINDOWS = "windows"
"""What format 1 may call `GROUPS`, beside `PANES`."""
OUTPUTS = "outputs"
"""A fact of updating aggregates: the formulas of the columns that they have emitted."""
UNKNOWN = "unknown"
"""The table that says, of a group that began before an upgrade, which of its accumulators have missed rows."""
EARLIEST, LATEST = " #earliest", " #latest"
"""Measures of a group's event times."""
ROW_TIME = " #time"
"""A row's event time, where `TIME` only picks its pane."""
STORED_LATEST, STORED_TIMES = "max(#time)", "count(#time)"


class GroupLayout:
    """The record layouts and stored forms of a `GroupState`'s tables, by the names that a checkpoint gives them.

    Each accumulator, each weight of a member and each updating output has a mark: a name that is the same in every
    version of the job. An upgrade sets the marks that are new for all the groups that it finds, in `UNKNOWN`. Marks
    then merge and move with their groups, and a result that depends on one that is set is null.
    """

    def __init__(
        self,
        bolt: str,
        keys: pa.Schema,
        key_names: Sequence[str],
        functions: Sequence[AggregateFunction],
        times: Sequence[str] = (),
        formulas: Iterable[str] = (),
        weighted: bool = False,
    ) -> None:
        """`key_names` are what a checkpoint knows the keys by. `times` are `EARLIEST` or `LATEST`, if they are kept.

        `formulas` are those of the outputs, if they update. The input has weights if it is `weighted`.
        """
        self.bolt, self.keys, self.functions, self.weighted = bolt, keys, functions, weighted
        self.signed_sums = SignedSums(functions)
        self.compacts = any(function.compacts for function in functions)
        measures = [measure for function in functions for measure in function.measures]
        for name in times:
            measures.append(
                Measure(name, "min" if name == EARLIEST else "max", ROW_TIME, pa.int64(), label="its window")
            )
        self.labels = {measure.name: measure.label for measure in measures}
        self.member_tables: dict[str, dict[MemberTable, AggregateFunction]] = {}
        """For each member table, a function that fills each of its weights."""
        for function in functions:
            if function.member_table:
                sharers = self.member_tables.setdefault(table_name(function.member_table), {})
                sharers.setdefault(function.member_table, function)
        scanned = (each.member_table for each in functions if each.member_table and each.scans_members)
        self.scanned_tables = set(map(table_name, scanned))
        """The member tables whose results take time in proportion to their groups, which may be of any size."""
        formulas_of = [(m.name, m.column, aggregate_of(m.function, m.type, m.ddof)) for m in measures]
        self.layouts = {GROUPS: RecordLayout(keys, formulas_of, spare=int(bool(self.member_tables)), weighted=weighted)}
        """Of the records in memory. A group's spare word is its serial."""
        self.forms = {GROUPS: StoredForm(self.layouts[GROUPS], key_names, self.labels)}
        for name, sharers in self.member_tables.items():
            member = pa.field(member_column(name), next(iter(sharers)).type)
            self.layouts[name] = _member_layout(pa.schema([member]), sharers, weighted)
            labels = {member_table.weight: function.label for member_table, function in sharers.items()}
            with_keys = _member_layout(keys.append(member), sharers, weighted)
            self.forms[name] = StoredForm(with_keys, [*key_names, MEMBER[1:]], labels, len(keys))
        self._accumulators = self._marked_accumulators()
        self.marks_of = {function.name: self._marks_of(function) for function in functions}
        """By the name of a function's result."""
        self._formulas = {formula: mark_of(formula) for formula in formulas}
        self.marks = [*self._accumulators, *self._formulas.values()]
        self.layouts[UNKNOWN] = RecordLayout(keys, [], flags=self.marks)
        self.forms[UNKNOWN] = StoredForm(self.layouts[UNKNOWN], key_names, dict.fromkeys(self.marks, ""))

    @property
    def partial_columns(self) -> list[str]:
        """The columns that a partial aggregator may send."""
        tables = GROUPS, *self.member_tables
        return list(dict.fromkeys(output.name for name in tables for output in self.forms[name].outputs))

    def table_of(self, batch: Batch) -> str | None:
        """Return the table whose partial form a batch is in, or None if it has the input's rows."""
        for name in self.member_tables:
            if member_column(name) in batch.columns:
                return name
        return GROUPS if self.layouts[GROUPS].parts[0].name in batch.columns else None

    def kernels(self, on_gpu: bool, *, adds: bool, merges: bool, reads: bool) -> list[Kernel]:
        """Return what a `GroupState` launches to take rows, to take the partial form, and to give it."""
        kernels = [each for function in self.functions for each in function.kernels]
        kernels += [fill_members] if any(len(sharers) > 1 for sharers in self.member_tables.values()) else []
        for layout in (self.layouts[name] for name in (GROUPS, *self.member_tables)):
            kernels += AccumulatorTable.kernels(layout, False, on_gpu) if adds else []
            kernels += AccumulatorTable.kernels(layout, True, on_gpu) if merges else []
            kernels += [partial_kernel(layout)] if reads else []
        return kernels + ([*MemberStore.kernels(on_gpu), find_kernel(self.layouts[GROUPS])] * bool(self.member_tables))

    def difference_from(self, stored: StoredBolt) -> str | None:
        """Every table of groups has the same columns, and members cannot differ but in name."""
        filled = (part for name, part in stored.parts.items() if part.rows and name in (GROUPS, PANES, WINDOWS))
        return next(filter(None, map(self.forms[GROUPS].difference_in, filled)), None)

    def new_marks(self, stored: StoredBolt) -> list[str]:
        """Return the marks of all that the stored groups have nothing for."""
        held = {
            (GROUPS if name == PANES else name, column_identity(column))
            for name, part in stored.parts.items()
            for column in self.signed_sums.names(part.schema)
        }
        formulas = stored.facts[0].get(OUTPUTS, self._formulas)
        new = [mark for mark, column in self._accumulators.items() if column not in held]
        return new + [mark for formula, mark in self._formulas.items() if formula not in formulas]

    def _marked_accumulators(self) -> dict[str, tuple[str, str]]:
        """Return each mark's table and first stored column. A count that nothing shows may serve a later upgrade."""
        found = {}
        for table, layout in self.layouts.items():
            identities = self.forms[table].identities()
            for name, parts in layout.parts_of.items():
                for part in (parts[0], parts[-1]) if name not in (EARLIEST, LATEST) else ():
                    found[mark_of(table, identities[part])] = table, identities[part]
        return found

    def _marks_of(self, function: AggregateFunction) -> list[str]:
        names = [(GROUPS, measure.name) for measure in function.measures]
        names += [(table_name(function.member_table), function.member_table.weight)] if function.member_table else []
        return [
            mark_of(table, self.forms[table].identities()[self.layouts[table].parts_of[name][0]])
            for table, name in names
        ]


def mark_of(*names: str) -> str:
    return " mark #" + hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]


def table_name(member_table: MemberTable) -> str:
    return "members " + identity(member_table.name)


def member_column(table: str) -> str:
    """Each table's members have a column of their own, by which a batch of them is known after the shuffle."""
    return f"{MEMBER} of {table}"


def _member_layout(keys: pa.Schema, sharers: Mapping[MemberTable, AggregateFunction], weighted: bool) -> RecordLayout:
    weights = [
        (column, column, aggregate_of(each.keeps, type, 0))
        for each in sharers
        if each.keeps != "any"
        for column, type in each.sums or [(each.weight, pa.int64())]
    ]
    return RecordLayout(
        keys, weights, flags=[each.weight for each in sharers if each.keeps == "any"], weighted=weighted
    )
