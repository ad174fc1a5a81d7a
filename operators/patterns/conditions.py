"""Compiles a pattern: into the matcher's table, and into source for the conditions that read a partial match."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import OFFSET, SOURCE, TIME
from streamgpu.columns.column import WORD_BYTES, Kind, is_wide, kind_of
from streamgpu.columns.packing import unpacked_decimal
from streamgpu.devices.cpu import HOST
from streamgpu.expr.codegen import Check, KernelSource, TermSource, all_true, can_fail, is_pair
from streamgpu.expr.functions.logic import as_condition
from streamgpu.expr.syntax import describe
from streamgpu.expr.terms import ReadColumn, Term, compute
from streamgpu.expr.types import BOOL, Family
from streamgpu.kernels.kernel import Kernel, define
from streamgpu.kernels.lang import INT_MAX, inline, signed
from streamgpu.operators.patterns import kernels, syntax
from streamgpu.operators.patterns.references import CURRENT, WHOLE_MATCH, Condition, Conditions
from streamgpu.operators.patterns.syntax import Pattern
from streamgpu.state.rows.store import RowStore

_KINDS = {"plain": kernels.PLAIN, "greedy": kernels.GREEDY, "reluctant": kernels.RELUCTANT, "absent": kernels.ABSENT}
_SKIPS = {
    "past last row": kernels.PAST_LAST_ROW,
    "next row": kernels.TO_NEXT_ROW,
    "first": kernels.TO_FIRST,
    "last": kernels.TO_LAST,
}
_TOTAL_WORDS = 3
"""Whether a running total is not null, and up to two words of its value."""
_PARAMETERS = "way, taken, rows, row, records, constants"


class CompiledPattern:
    """A pattern in the form that `kernels.match_rows` takes, for rows that are stored with this schema."""

    def __init__(
        self, pattern: Pattern, conditions: Conditions, schema: pa.Schema, lateness_us: int, sorts_ties: bool
    ) -> None:
        self.pattern, self.schema = pattern, schema
        layout, variables = RowStore(schema, HOST), pattern.variables
        self.way_words = kernels.COUNTS + len(variables) + _TOTAL_WORDS * len(conditions.totals)
        self.table = [len(variables), self.way_words, layout.width, *map(layout.word_of, (TIME, SOURCE, OFFSET))]
        self.table += int(sorts_ties), pattern.within_us or kernels.NEVER, pattern.forget_us or kernels.NEVER
        self.table += lateness_us, syntax.MOST_ROWS, _SKIPS[pattern.skip.to]
        self.table.append(pattern.names.index(pattern.skip.variable) if pattern.skip.variable else 0)
        self.key_words = kernels.KEY_WORDS
        self.constants: list[int] = []
        self._sources: dict[int, _TestSource] = {}
        for index, (variable, condition) in enumerate(zip(variables, conditions.by_variable, strict=True)):
            if (test := _stored_test(condition, conditions, layout)) is None:
                self._sources[index] = source = _TestSource(condition, conditions, layout)
                test = ~len(self.constants)
                self.constants += source.words
            watched = frozenset().union(*(later.watched for later in conditions.by_variable[index:]))
            self.table += _KINDS[variable.kind], variable.least, variable.most or INT_MAX, *_ends(variables, index)
            steady = _steady_rows(variable, index, conditions)
            self.table += sum(1 << each for each in watched), test, steady, self.key_words
            self.key_words += kernels.STRETCH_WORDS * (steady != INT_MAX)

    @functools.cached_property
    def kernel(self) -> Kernel:
        """Patterns whose conditions each read only the row that they test all share one kernel."""
        if not self._sources:
            return Kernel(kernels.match_rows)
        tests = {f"test_{index}": source.function(f"test_{index}") for index, source in self._sources.items()}
        cases = (
            f"    if variable == {index}:\n        return test_{index}({_PARAMETERS})\n" for index in self._sources
        )
        test_row = define("test_row", f"def test_row(variable, {_PARAMETERS}):\n{''.join(cases)}    return 0\n", tests)
        return Kernel(_calling(kernels.match_rows, step=_calling(kernels.step, test_row=inline(test_row))))

    def fault(self, number: int) -> str:
        """Say what went wrong in a condition."""
        index, fault = divmod(number, 1 << kernels.FAULT_BITS)
        term, reason = self._sources[index].faults[fault - 1]
        assert term.source is not None
        return f'cannot test a row for "{self.pattern.names[index]}": `{describe(term.source)}` {reason}'


def _ends(variables: Sequence[syntax.PatternVariable], index: int) -> tuple[int, int]:
    """Return a variable's `ENOUGH` and `SETTLED`."""
    variable, last = variables[index], variables[-1]
    if any(later.least for later in variables[index + 1 :]):
        return INT_MAX, INT_MAX
    if last.kind not in ("greedy", "absent"):
        return variable.least, INT_MAX
    return (last.most or INT_MAX) if variable is last else INT_MAX, variable.least


def _steady_rows(variable: syntax.PatternVariable, index: int, conditions: Conditions) -> int:
    """Return a variable's `STEADY`. It has none if a count, a total or a row from a way's start can matter later."""
    rest = conditions.by_variable[index:]
    if variable.most is not None or rest[0].updates or any(each < index for later in rest for each in later.watched):
        return INT_MAX
    names = {path[0] for later in rest if later.test is not None for path in later.test.paths}
    places = (read.place for name, read in conditions.reads.items() if name in names)
    reaches = (
        INT_MAX if each.from_first else each.offset + 1 for each in places if each.variable in (index, WHOLE_MATCH)
    )
    return max(variable.least, 1, *reaches)


def _stored_test(condition: Condition, conditions: Conditions, layout: RowStore) -> int | None:
    """Return a variable's `TEST`, if it needs no generated code."""
    if condition.updates or condition.test is None:
        return None if condition.updates else kernels.ANY_ROW
    read = conditions.reads.get(condition.test.path[0]) if condition.test.path else None
    return layout.word_of(read.value.identity) if read and read.place == CURRENT else None


def _calling(function: Callable[..., Any], **names: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a kernel's function in which these global names mean other functions."""
    assert isinstance(function, FunctionType)
    copy = FunctionType(function.__code__, function.__globals__ | names)
    copy.__annotations__, copy.__doc__ = function.__annotations__, function.__doc__
    copy.__dict__.update({name: value for name, value in vars(function).items() if name != "captured"})
    return copy


class _TestSource(KernelSource):
    """The source of one variable's part of `kernels.test_row`. It reads records and ways in place of columns."""

    def __init__(self, condition: Condition, conditions: Conditions, layout: RowStore) -> None:
        self._reads, self._layout, self._variables = conditions.reads, layout, len(conditions.by_variable)
        first = kernels.COUNTS + self._variables
        self._totals = {name: first + _TOTAL_WORDS * place for place, name in enumerate(conditions.totals)}
        always = compute(BOOL, "True")
        self._holds = always if condition.test is None else as_condition(condition.test.term)
        self._updates: Mapping[Term, str] = {typed.term: name for name, typed in condition.updates.items()}
        checks = [Check(self._holds, always, ""), *(Check(term, self._holds, "") for term in self._updates)]
        super().__init__(list(self._updates.items()), [], checks)

    def function(self, name: str) -> Callable[..., Any]:
        names = {**self._functions, "position_of": kernels.position_of, "unpacked_decimal": unpacked_decimal}
        return inline(define(name, f"def {name}({_PARAMETERS}):\n{self._text}", names))

    def _check(self, check: Check) -> None:
        if can_fail(check.term):
            keep, fault = self._emit(check.keep).name, self._fault(self._emit(check.term))
            self._add("", f"if {keep} & ({fault} != 0):")
            self._add("", f"    return -{fault}")

    def _store(self, term: Term, name: str) -> None:
        value, at = self._emit(term), self._totals[self._updates[term]]
        self._add("", f"taken[{at}] = {all_true(value.valid)}")
        if is_pair(term):
            self._add("", f"taken[{at + 1}], taken[{at + 2}] = {value.name}")
        else:
            self._add("", f"taken[{at + 1}] = {'float_bits' * (kind_of(term.type) is Kind.FLOAT)}({value.name})")

    def _load(self, term: Term, stem: str) -> TermSource:
        assert isinstance(term.op, ReadColumn)
        name, source = self._fresh(stem), term.op.path[0]
        if source in self._totals:
            at = self._totals[source]
            self._add(f"{name}_ok", f"way[{at}] != 0")
            word, pair = f"way[{at + 1}]", f"(way[{at + 1}], way[{at + 2}])"
        else:
            word = self._load_word(name, source)
            view = f"longs_at({word})"
            pair = f"unpacked_decimal({view}[0])" if is_wide(term.type) else f"({view}[0], {view}[1])"
        if is_pair(term):
            self._add(name, f"{pair} if {name}_ok else (0, 0)")
        elif kind_of(term.type) is Kind.FLOAT:
            self._add(name, f"float_from_bits({word})")
        else:
            self._add(name, word + " != 0" * (term.family is Family.BOOL))
        return TermSource(name, (f"{name}_ok",))

    def _load_word(self, name: str, source: str) -> str:
        """Write the lines that find a read's record and validity, and return the source of its word."""
        read, is_there, row = self._reads[source], "True", "row"
        if (place := read.place) != CURRENT:
            counts = f"longs_at(address_of(taken) + {WORD_BYTES * kernels.COUNTS}), {self._variables}"
            at = self._let("position", f"position_of({counts}, {place.variable}, {place.from_first:d}, {place.offset})")
            is_there, row = f"({at} >= 0)", f"rows[max({at}, 0)]"
        record, word = self._let("record", f"{row} * {self._layout.width}"), self._layout.word_of(read.value.identity)
        self._add(f"{name}_ok", f"{is_there} & (records[{record} + {word >> 6}] >> {word & 63} & 1 == 0)")
        return f"records[{record} + {word}]"

    def _finish(self) -> None:
        """`words` has the constants, and then the pool of strings."""
        self._add("", f"return 1 if {self._emit(self._holds).name} else 0")
        body, used = self._needed_lines()
        self.constants, self.pool = [], bytearray()
        passed = [self._pass(name, term) for name, term in self._literals.items() if name in used]
        parameters = [parameter.split(": ") for each in passed for parameter in each.split(", ")]
        lines = [
            f"strings = bytes_at(address_of(constants) + {WORD_BYTES * len(parameters)})",
            *(
                f"{name} = {'float_from_bits' * (type == 'float')}(constants[{at}])"
                for at, (name, type) in enumerate(parameters)
            ),
            *body,
        ]
        self._text = "".join(f"    {line}\n" for line in lines)
        bits = (np.float64(each).view(np.int64) if isinstance(each, float) else signed(each) for each in self.constants)
        self.words = [*map(int, bits), *np.frombuffer(self.pool, np.int64).tolist()]
