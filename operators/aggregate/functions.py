"""The aggregate functions.

A simple function, such as a sum, is accumulators in its group's record. A function that needs many values for each
group, such as a distinct count, keeps them as members in a `MemberTable`. So does one whose accumulator could not take
a row back, such as a minimum, if its input is updating.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pyarrow as pa

from streamgpu.columns.batch import ORDER, TIME, Batch
from streamgpu.columns.column import Column, Kind, ListColumn, StructColumn, WordColumn, kind_of, word_kind
from streamgpu.columns.convert import copy_strings, on_device
from streamgpu.columns.lists import ranges_of
from streamgpu.columns.select import take_columns
from streamgpu.columns.types import decoded
from streamgpu.core.errors import DataError
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.aggregate import AggregateCall
from streamgpu.expr.identity import stable_name
from streamgpu.expr.resolve import Typed
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.operators.aggregate import decimals, exact_sums, packing, ranks, sketches
from streamgpu.operators.aggregate.members import GroupMembers
from streamgpu.operators.aggregate.ranks import Ranking
from streamgpu.primitives.compact import kept_rows
from streamgpu.primitives.scan import prefix_sums, read_total
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.rows.sorting import SortKey, changes_in, sort_rows
from streamgpu.state.words import Words, allocated, picked, put

MEMBER, _LARGEST = " #member", " #weight"
"""A member table's extra key, and the column whose maximum it keeps."""
ROWS = " rows"
"""The column of a whole window's rows. The space keeps it apart from users' names."""

_IN_ORDER = (TIME, *ORDER)


@dataclass(frozen=True)
class Measure:
    """One aggregate that is an accumulator in a group's record, such as the sum of a column."""

    name: str
    function: str
    """count, sum, min, max, mean or var."""
    column: str | None
    """None for a count of rows."""
    type: pa.DataType | None
    """The column's."""
    ddof: int = 1
    label: str = ""
    """The user's name for the output, for errors."""


@dataclass(frozen=True)
class MemberTable:
    """A description of a table with a record for each member of each group, such as each distinct value.

    Functions that give the same name share the table.
    """

    name: str
    type: pa.DataType
    keeps: Literal["count", "max", "any", "sum"] = "count"
    weight: str = MEMBER
    """The column whose count, maximum or presence is kept. Functions that share a table may differ in it."""
    sums: tuple[tuple[str, pa.DataType], ...] = ()
    """For a table that keeps sums: their columns, of which the first is the `weight`."""


class AggregateFunction(ABC):
    """One aggregate call: the state that it needs for each group, and how its result is computed from that state.

    Its methods get batches that have the columns of `inputs`.
    """

    type: pa.DataType
    measures: Sequence[Measure] = ()
    member_table: MemberTable | None = None
    scans_members = True
    """Whether a result reads all its group's members, which may be any number."""
    needs_order = needs_time = False
    compacts = True
    """Whether its `prepare` needs a batch with no `keep`."""
    kernels: Sequence[Kernel] = ()
    call: AggregateCall | None = None
    """What `function_of` made it from."""

    def __init__(self, name: str, label: str, read: Sequence[Typed]) -> None:
        """`name` is the result's column, and `label` the user's name for it."""
        self.name, self.label, self.read = name, label, read
        self.inputs = {_column(typed): typed for typed in read}

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        """Return the columns, beyond `inputs`, that the function's measures or member table read."""
        return {}

    @abstractmethod
    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        """Return the function's result for each group. `groups` has the results of the measures."""

    def _named(self, role: str, *nodes: SyntaxNode) -> str:
        """Return the name by which a checkpoint knows state made from the inputs, or from `nodes` if given."""
        types = ", ".join(str(decoded(typed.type)) for typed in self.read)
        return stable_name(SyntaxNode(role, nodes or tuple(typed.node for typed in self.read), {"type": types}))

    def _words(self, typed: Typed, batch: Batch, stream: DeviceStream, *, exact: bool = True) -> list[WordColumn]:
        """Return an input as columns of its `_word_types`. See `convert.pack` for `exact`."""
        if decimals.has_halves(typed.type):
            return decimals.split(batch.columns[_column(typed)], batch.rows, batch.keep, stream)
        return [batch.words((_column(typed),), stream, exact=exact)]


def function_of(name: str, label: str, call: AggregateCall, updating: bool) -> AggregateFunction:
    function = _chosen(name, label, call, updating)
    function.call = call
    return function


def _chosen(name: str, label: str, call: AggregateCall, updating: bool) -> AggregateFunction:
    function, given = call.function, call.input
    is_decimal = given is not None and decimals.has_halves(given.type)
    if given is None or (call.is_plain and (not call.weighted or _is_linear(function, given))):
        return _Accumulated(name, label, call, updating)
    if function == "implode":
        return _Imploded(name, label, given, call)
    if function == "quantile":
        return _Ranked(name, label, given, Ranking(call.quantile, call.interpolation))
    if call.weighted and function in ("min", "max", "n_unique"):
        return _Ranked(name, label, given, None if function == "n_unique" else Ranking(function == "max"))
    if call.weighted and function in ("first", "last", "min_by", "max_by"):
        return _RankedPick(name, label, function, [given] if call.by is None else [given, call.by])
    if call.is_plain:
        return _ExactSum(name, label, given, call)
    if function == "sum":
        return _DecimalSum(name, label, given)
    if function in ("min", "max") and is_decimal:
        return _PickedValue(name, label, f"{function}_by", [given, given])
    if function == "n_unique":
        return _DistinctCount(name, label, given, call.unfiltered or given.node)
    if function == "approx_n_unique":
        return _ApproxDistinctCount(name, label, given)
    if function == "approx_quantile":
        return _ApproxQuantile(name, label, given, call.quantile)
    return _PickedValue(name, label, function, [given] if call.by is None else [given, call.by])


def _is_linear(function: str, given: Typed) -> bool:
    """Whether its accumulator takes a row back exactly when it subtracts it."""
    return function == "count" or (function in ("sum", "mean") and kind_of(given.type) is Kind.INT)


class _Accumulated(AggregateFunction):
    """A function that is one accumulator: count, sum, min, max, mean or variance."""

    compacts = False

    def __init__(self, name: str, label: str, call: AggregateCall, updating: bool) -> None:
        given = call.input
        super().__init__(name, label, [] if given is None else [given])
        function = "steady_var" if call.function == "var" and updating else call.function
        column, type = (None, None) if given is None else (_column(given), given.type)
        self.measures = [Measure(name, function, column, type, call.ddof, label)]
        self.type = aggregate_of(function, type, call.ddof).type

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        return groups.columns[self.name]


class _PickedValue(AggregateFunction):
    """A function that picks one row's value, such as `first` or `max_by`, as the minimum of the packed rows."""

    kernels = (packing.pack_column, packing.unpack_column)

    def __init__(self, name: str, label: str, function: str, read: Sequence[Typed]) -> None:
        super().__init__(name, label, read)
        self.type, self._function, self._packed = decoded(read[0].type), function, " " + self._named(function)
        self.measures = [Measure(name, "min", self._packed, packing.PACKED, label=label)]
        self.needs_order = len(self.inputs) == len(read)  # Rows that tie on the value itself need no more.

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        value, *by = self.read
        order = [(word, self._function == "max_by") for typed in by for word in self._words(typed, batch, stream)]
        order += [(batch.words((name,), stream), self._function == "last") for name in _IN_ORDER if self.needs_order]
        return {self._packed: packing.pack(order, self._words(value, batch, stream), batch.rows, stream, nulls=False)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        skipped = sum(len(_word_types(typed.type)) for typed in self.read[1:]) + len(_IN_ORDER) * self.needs_order
        words = packing.unpack(groups.words((self.name,), stream), skipped, _word_types(self.type), groups.rows, stream)
        return _joined(self.type, words, groups.rows, stream)


class _Ranked(AggregateFunction):
    """A function of a group's counted values: the one at a rank, such as the least, or with no rank their number."""

    scans_members = False
    kernels = (ranks.note_members, ranks.pick_ranks)

    def __init__(self, name: str, label: str, given: Typed, ranking: Ranking | None) -> None:
        super().__init__(name, label, [given])
        self.type, self._ranking = pa.int64() if ranking is None else decoded(given.type), ranking
        self.member_table = MemberTable(self._named("copies"), decoded(given.type))

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        return {MEMBER: batch.words((_column(self.read[0]),), stream)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        if self._ranking is None:
            return members.distinct()
        return _joined(self.type, [members.ranked(self._ranking)], groups.rows, stream)


class _RankedPick(AggregateFunction):
    """`first`, `last`, `min_by` or `max_by` of updating input: the least or greatest of the counted, packed rows.

    Rows go by their time or their `by`, and then by their value.
    """

    scans_members = False
    kernels = (*_Ranked.kernels, packing.pack_column, packing.unpack_column)

    def __init__(self, name: str, label: str, function: str, read: Sequence[Typed]) -> None:
        super().__init__(name, label, read)
        self.type, self.needs_time = decoded(read[0].type), len(read) == 1
        self._ranking = Ranking(function in ("last", "max_by"))
        self.member_table = MemberTable(self._named("ranked rows"), packing.PACKED)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        value = self._words(self.read[0], batch, stream)
        by = [batch.words((TIME,), stream)] if self.needs_time else self._words(self.read[1], batch, stream)
        order = [(word, False) for word in (*by, *value) if word_kind(word.type) is not Kind.STRING]
        return {MEMBER: packing.pack(order, value, batch.rows, stream, nulls=False, tail=True)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        types = [type for typed in self.read for type in _word_types(typed.type)]
        skipped = self.needs_time + sum(word_kind(type) is not Kind.STRING for type in types)
        packed = members.ranked(self._ranking)
        words = packing.unpack(packed, skipped, _word_types(self.type), groups.rows, stream, tail=True)
        return _joined(self.type, words, groups.rows, stream)


class _ExactSum(AggregateFunction):
    """A sum or mean of floats, or any variance, of updating input. Its members are the bins of `exact_sums`."""

    type = pa.float64()
    scans_members = False
    kernels = (exact_sums.find_bins, exact_sums.total_bins)

    def __init__(self, name: str, label: str, given: Typed, call: AggregateCall) -> None:
        super().__init__(name, label, [given])
        self._function, self._ddof, self._squared = call.function, call.ddof, call.function == "var"
        self._sums = exact_sums.SUMS if self._squared else exact_sums.SUMS[:1]
        table = self._named("squared bins" if self._squared else "bins")
        self.member_table = MemberTable(table, pa.int64(), "sum", exact_sums.MULTIPLE, self._sums)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        columns = exact_sums.binned(self._words(self.read[0], batch, stream)[0], self._squared, batch.rows, stream)
        return dict(zip([MEMBER, *(name for name, _ in self._sums)], columns, strict=True))

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        floats = kind_of(self.read[0].type) is Kind.FLOAT
        return exact_sums.result(self._function, self._ddof, floats, members, stream)


class _DecimalSum(AggregateFunction):
    """A sum of decimals. Each 64-bit half is summed in 128 bits, so no order of the rows can overflow."""

    compacts = False
    kernels = (decimals.split_decimals, decimals.total_decimals)

    def __init__(self, name: str, label: str, given: Typed) -> None:
        super().__init__(name, label, [given])
        self.type = decimals.widest(given.type)
        self._halves = {
            " " + self._named(role): type for role, type in zip(("high", "low"), decimals.HALVES, strict=True)
        }
        self.measures = [
            Measure(f"{column} {word} of {name}", word, column, type, label=label)
            for column, type in reversed(self._halves.items())
            for word in ("sum_low", "sum_high")
        ]

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        return dict(zip(self._halves, self._words(self.read[0], batch, stream), strict=True))

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        sums = [groups.words((measure.name,), stream) for measure in self.measures]
        if (total := decimals.total(self.type, sums, groups.rows, stream)) is None:
            raise DataError(f'the sum for "{self.label}" overflows {self.type}. Cast the column to float64 first.')
        return total


class _DistinctCount(AggregateFunction):
    """An exact distinct count. Counts of the same values under different filters share one member table.

    Each count has a weight of its own in that table.
    """

    type = pa.int64()
    kernels = (sketches.sum_members,)

    def __init__(self, name: str, label: str, given: Typed, unfiltered: SyntaxNode) -> None:
        super().__init__(name, label, [given])
        type = packing.PACKED if decimals.has_halves(given.type) else decoded(given.type)
        self._weight = " " + given.stable_name
        self.member_table = MemberTable(self._named("values", unfiltered), type, "any", self._weight)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        words = self._words(self.read[0], batch, stream, exact=False)
        values = words[0] if len(words) == 1 else packing.pack([], words, batch.rows, stream, nulls=False)
        return {MEMBER: values, self._weight: values}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        return sketches.count_members(members, self._weight, stream)


class _ApproxDistinctCount(AggregateFunction):
    """An approximate distinct count, whose members are HyperLogLog registers."""

    type = pa.int64()
    kernels = (sketches.find_registers, sketches.sum_members, sketches.estimate_distinct)

    def __init__(self, name: str, label: str, given: Typed) -> None:
        super().__init__(name, label, [given])
        self.member_table = MemberTable(self._named("registers"), pa.int64(), "max", _LARGEST)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        words = self._words(self.read[0], batch, stream, exact=False)
        register, rank = sketches.registers(words, batch.rows, stream)
        return {MEMBER: register, _LARGEST: rank}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        return sketches.estimate_members(members, _LARGEST, stream)


class _ApproxQuantile(AggregateFunction):
    """An approximate quantile, whose members are the buckets of a logarithmic histogram."""

    type = pa.float64()
    kernels = (sketches.find_buckets, sketches.sum_members, sketches.pick_quantiles)

    def __init__(self, name: str, label: str, floats: Typed, quantile: float) -> None:
        super().__init__(name, label, [floats])
        self.member_table, self._quantile = MemberTable(self._named("buckets"), pa.int64()), quantile

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        return {MEMBER: sketches.buckets(self._words(self.read[0], batch, stream)[0], batch.rows, stream)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        return sketches.quantile_of(members, MEMBER, self._quantile, stream)


@kernel
def repeat_members(count: int, order: Longs, places: Longs, out: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        for place in range(places[at], places[at + 1]):
            out[place] = order[at]


class _Listing(AggregateFunction):
    """The base of functions that list a group's rows in order. The rows are its members.

    Rows of an updating input go by their event time, if they have one, and then by their values.
    """

    kernels = (packing.pack_column, packing.unpack_column, repeat_members)

    def __init__(self, name: str, label: str, read: Sequence[Typed], weighted: bool, timed: bool) -> None:
        super().__init__(name, label, read)
        self.needs_order, self.needs_time = not weighted, weighted and timed
        self._order = _IN_ORDER if self.needs_order else _IN_ORDER[: self.needs_time]

    def _packed(self, listed: Sequence[Typed], batch: Batch, stream: DeviceStream) -> WordColumn:
        order = [(batch.words((name,), stream), False) for name in self._order]
        values = [word for typed in listed for word in self._words(typed, batch, stream)]
        return packing.pack(order, values, batch.rows, stream, nulls=True)

    def _unpacked(
        self, types: Sequence[pa.DataType], members: GroupMembers, stream: DeviceStream
    ) -> tuple[Buffer, list[Column]]:
        """Return the ranges of each group's rows, and the rows' columns."""
        listed, packed = members.listed, members.values()
        count, word_types = listed.groups.count, [each for type in types for each in _word_types(type)]
        copy_strings(packed, count, stream)
        words = packing.unpack(packed, len(self._order), word_types, count, stream)
        order = self._sorted(listed.groups, packed, words, stream)
        copies = picked(members.weights(MEMBER)[0], order, stream)
        # A group that began before an upgrade may have lost rows that it never had.
        put(copies, None, 0, stream, larger=True)
        places = Words(prefix_sums(copies.buffer, count, stream), count + 1)
        rows, left = allocated(read_total(places.buffer, count, stream), stream), iter(words)
        stream.launch(repeat_members, count, count, order.buffer, places.buffer, rows.buffer)
        columns = {
            str(at): _joined(t, [next(left) for _ in _word_types(t)], count, stream) for at, t in enumerate(types)
        }
        ranges = ranges_of(picked(places, listed.starts, stream).buffer, members.count, stream)
        return ranges, list(take_columns(columns, rows.buffer, rows.count, stream).values())

    def _sorted(self, groups: Words, packed: WordColumn, values: Sequence[WordColumn], stream: DeviceStream) -> Words:
        """The results of a window or a bolt may tie on `ORDER`, so values have the last word there too."""
        keys = [groups.column, *packing.ranks_of(packed, len(self._order), groups.count, stream)]
        order = sort_rows(list(map(SortKey, keys)), groups.count, stream)
        if kept_rows(changes_in(list(map(SortKey, keys)), order, stream), groups.count, stream)[1] == groups.count:
            return order
        # The packed rows tell apart the values that sort alike, such as 0.0 and -0.0.
        ties = [packed] if self.needs_order else [*values, packed]
        return sort_rows(list(map(SortKey, [*keys, *ties])), groups.count, stream)


class _Imploded(_Listing):
    """A list of a group's values, nulls included."""

    def __init__(self, name: str, label: str, given: Typed, call: AggregateCall) -> None:
        super().__init__(name, label, [given] if call.by is None else [given, call.by], call.weighted, call.timed)
        self.type = pa.large_list(decoded(given.type))
        role = "list" if self.needs_order else "list by time" if self.needs_time else "sorted list"
        self.member_table = MemberTable(self._named(role), packing.PACKED)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        chosen = self._words(self.read[1], batch, stream)[0].valid if self.read[1:] else None
        return {MEMBER: replace(self._packed(self.read[:1], batch, stream), valid=chosen)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        ranges, [values] = self._unpacked([self.type.value_type], members, stream)
        return ListColumn(self.type, ranges, values)


class WholeRows(_Listing):
    """A list of a group's rows, for a user's window bolt."""

    def __init__(self, name: str, columns: Mapping[str, Typed], weighted: bool) -> None:
        super().__init__(name, name, list(columns.values()), weighted, timed=True)
        self.type = pa.large_list(pa.struct({column: decoded(typed.type) for column, typed in columns.items()}))
        self.member_table = MemberTable(self._named("rows by time" if weighted else "rows"), packing.PACKED)

    def prepare(self, batch: Batch, stream: DeviceStream) -> Mapping[str, Column]:
        return {MEMBER: self._packed(self.read, batch, stream)}

    def finish(self, groups: Batch, members: GroupMembers | None, stream: DeviceStream) -> Column:
        assert members is not None
        row = self.type.value_type
        ranges, columns = self._unpacked([field.type for field in row], members, stream)
        return ListColumn(self.type, ranges, StructColumn(row, dict(zip(row.names, columns, strict=True))))


def _column(typed: Typed) -> str:
    """Aggregates of the same values share them. The space keeps the name apart from any key's.

    A decimal or nested value that is counted comes as booleans under its own name, so the value itself needs another.
    """
    return (" " if kind_of(typed.type) else " #value ") + typed.stable_name


def _word_types(type: pa.DataType) -> Sequence[pa.DataType]:
    return decimals.HALVES if decimals.has_halves(type) else [type]


def _joined(type: pa.DataType, words: Sequence[WordColumn], rows: int, stream: DeviceStream) -> Column:
    """Return a column that was kept as words, in the form that steps pass on."""
    if len(words) == len(decimals.HALVES):
        return decimals.join(type, words[0], words[1], rows, stream)
    return on_device(words[0], rows, None, stream)
