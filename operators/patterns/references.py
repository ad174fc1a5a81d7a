"""Takes conditions and measures apart: into values that the bolt keeps of each row, and the rows that they are read in.

A variable's rows are consecutive, so a match is only its first row and a count for each variable. Any row that an
expression names is then found by arithmetic.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.columns.types import decoded
from streamgpu.expr.aggregate import AggregateCall, split_aggregates
from streamgpu.expr.api import Expr, coalesce, col, lit, when
from streamgpu.expr.codegen import can_fail
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.logic import as_condition
from streamgpu.expr.identity import identity, stable_name
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.expr.syntax import AGGREGATES, SEQUENTIAL, SyntaxNode, describe, nodes_of, walk, without_alias
from streamgpu.expr.terms import Call, Form, Require, Term
from streamgpu.expr.types import MAX_DECIMAL_DIGITS, Family, family_of, in_kernel
from streamgpu.operators.aggregate.functions import AggregateFunction, function_of
from streamgpu.operators.patterns.syntax import PatternVariable

MATCH_TIME, MATCH_TIME_TYPE = "match_time()", pa.timestamp("us", "UTC")
VARIABLE = " variable"
"""The column that tells a measure's aggregates which variable took a row."""
WHOLE_MATCH = -1
"""In place of a variable's index: all the rows of the match."""

_Change = Callable[[SyntaxNode], SyntaxNode]


@dataclass(frozen=True)
class RowPlace:
    """One row of a match: a variable's last or first, or the one that is `offset` rows from that."""

    variable: int = WHOLE_MATCH
    from_first: bool = False
    offset: int = 0


CURRENT = RowPlace()
"""In a condition, the row that is being tested."""


@dataclass(frozen=True)
class RowValue:
    """A value in one row of a match. It is null if the match has no such row."""

    place: RowPlace
    value: Typed


@dataclass(frozen=True)
class Condition:
    """What a row must meet to be taken by a variable, and what taking it does to the running totals."""

    test: Typed | None
    """None takes any row."""
    updates: Mapping[str, Typed]
    watched: frozenset[int]
    """The variables whose earlier rows the test depends on."""


@dataclass(frozen=True)
class Conditions:
    """The conditions of all a pattern's variables. Their expressions are over `reads` and `totals`."""

    by_variable: Sequence[Condition]
    reads: Mapping[str, RowValue]
    totals: Mapping[str, pa.DataType]
    """The running aggregates that a partial match carries. Each starts as null."""
    stable_names: Sequence[str]


@dataclass(frozen=True)
class Measures:
    """The columns of a match, as expressions over `reads`, `aggregates` and `MATCH_TIME`."""

    results: Mapping[str, Typed]
    reads: Mapping[str, RowValue]
    aggregates: Mapping[str, AggregateFunction]
    """Their inputs are over `VARIABLE` and `values`."""
    values: Mapping[str, Typed]

    def only(self, names: Collection[str]) -> "Measures":
        """Return these measures, with no more than they need."""
        results = {name: typed for name, typed in self.results.items() if name in names}
        used = {path[0] for typed in results.values() for path in typed.paths}
        aggregates = {name: function for name, function in self.aggregates.items() if name in used}
        used |= {path[0] for each in aggregates.values() for typed in each.inputs.values() for path in typed.paths}
        reads = {name: read for name, read in self.reads.items() if name in used}
        return Measures(results, reads, aggregates, {name: each for name, each in self.values.items() if name in used})


class _Splitter:
    """What conditions and measures share: the meaning of a column's name, of `first`, `last` and `shift`."""

    def __init__(self, variables: Sequence[PatternVariable], schema: pa.Schema) -> None:
        self.reads: dict[str, RowValue] = {}
        self._variables, self._input = variables, schema
        self._names: dict[tuple[RowPlace, str], str] = {}
        for variable in variables:
            if taken := [name for name in schema.names if name.startswith(f"{variable.name}.")]:
                raise ExpressionError(f'Column "{taken[0]}" could be one of variable "{variable.name}". Rename either.')

    def _split(self, expr: Expr, leaf: Callable[[SyntaxNode, RowPlace], SyntaxNode], aggregate: _Change) -> SyntaxNode:
        """Replace each column by `leaf` of its bare name and its row, and each aggregate by `aggregate` of it."""

        def change(node: SyntaxNode) -> SyntaxNode:
            if node.op == "col":
                return node if node.options["name"] == MATCH_TIME else at(node, RowPlace())
            if node.op in SEQUENTIAL and node.op != "shift":
                raise ExpressionError(f"`{describe(node)}` belongs in a with_columns() before the pattern.")
            if node.op != "shift" and (node.op not in ("first", "last") or without_alias(node.args[0]).op == "filter"):
                return aggregate(node)
            if any(inner.op in (*AGGREGATES, *SEQUENTIAL) for inner in nodes_of(node.args[0])):
                raise ExpressionError(f"`{describe(node)}` has one choice of rows inside another.")
            place = RowPlace(from_first=node.op == "first", offset=node.options.get("n", 0))
            return _rewritten(node.args[0], ("col",), lambda column: at(column, place))

        def at(column: SyntaxNode, place: RowPlace) -> SyntaxNode:
            variable, bare = self._qualified(column)
            return leaf(bare, replace(place, variable=variable))

        return _rewritten(expr._node, ("col", *AGGREGATES, *SEQUENTIAL), change)

    def _qualified(self, column: SyntaxNode) -> tuple[int, SyntaxNode]:
        """Return the variable that a column's name starts with, and the column without it."""
        name: str = column.options["name"]
        for index, variable in enumerate(self._variables):
            if name.startswith(prefix := f"{variable.name}."):
                return index, replace(column, options={**column.options, "name": name.removeprefix(prefix)})
        return WHOLE_MATCH, column

    def _of_one_variable(self, aggregate: SyntaxNode) -> tuple[int, SyntaxNode]:
        """Return the variable whose rows an aggregate is of, and the aggregate with bare columns."""
        variables = {self._qualified(node)[0] for node in nodes_of(aggregate) if node.op == "col"}
        if len(variables) > 1:
            raise ExpressionError(f"`{describe(aggregate)}` must name the same variable in each of its columns.")
        variable = min(variables, default=WHOLE_MATCH)
        self._check_has_rows(variable)
        return variable, _rewritten(aggregate, ("col",), lambda column: self._qualified(column)[1])

    def _check_has_rows(self, variable: int) -> None:
        if variable != WHOLE_MATCH and self._variables[variable].kind == "absent":
            raise ExpressionError(f"A match has no rows of {self._variables[variable]} to read.")

    def _read(self, node: SyntaxNode, place: RowPlace) -> SyntaxNode:
        """Return the column that stands for an expression of the input, in one row of the match."""
        value = resolve(Expr(node), self._input)
        name = self._names.setdefault((place, value.identity), f"read {len(self._names)}")
        self.reads.setdefault(name, RowValue(place, value))
        text = describe(node) if node.op == "col" else f"({describe(node)})"
        if place.variable != WHOLE_MATCH:
            text = f"{self._variables[place.variable].name}.{text}"
        return SyntaxNode("col", options={"name": name, "text": text})

    def _types(self) -> dict[str, pa.DataType]:
        return {name: read.value.type for name, read in self.reads.items()}


class _ConditionSplitter(_Splitter):
    """Splits conditions. What can be computed from one row alone is computed once, before the bolt.

    The rest goes in the matcher's kernel. So does a part that can fail, which must not fail on rows that never meet it.
    """

    def __init__(self, variables: Sequence[PatternVariable], schema: pa.Schema) -> None:
        super().__init__(variables, schema)
        self._places: dict[SyntaxNode, RowPlace] = {}
        self._totals: dict[str, pa.DataType] = {}
        self._updates: dict[str, tuple[int, SyntaxNode]] = {}
        """For each total: the variable that feeds it, and its next value."""
        self._total_names: dict[tuple[int, str, str], str] = {}

    def split(self, define: Mapping[str, Expr]) -> Conditions:
        tests = [self._test(index, define.get(variable.name)) for index, variable in enumerate(self._variables)]
        conditions = []
        for index, (test, watched) in enumerate(tests):
            updates = {name: node for name, (variable, node) in self._updates.items() if self._feeds(index, variable)}
            conditions.append(
                Condition(test, {name: self._typed(node, index) for name, node in updates.items()}, watched)
            )
        names = [stable_name(define.get(variable.name, lit(True))._node) for variable in self._variables]
        return Conditions(conditions, self.reads, self._totals, names)

    def _feeds(self, index: int, variable: int) -> bool:
        return variable in (index, WHOLE_MATCH) and self._variables[index].kind != "absent"

    def _test(self, index: int, expr: Expr | None) -> tuple[Typed | None, frozenset[int]]:
        if expr is None:
            return None, frozenset()
        watched, own = set(), self._variables[index]

        def watch(variable: int) -> None:
            self._check_has_rows(variable)
            if variable == WHOLE_MATCH and own.kind == "absent":
                raise ExpressionError(f"The condition of {own} must name a variable wherever it reads earlier rows.")
            watched.add(variable)

        def leaf(column: SyntaxNode, place: RowPlace) -> SyntaxNode:
            if place in (CURRENT, RowPlace(index)):
                return self._placed(column, CURRENT)
            watch(place.variable)
            return self._placed(column, place)

        def aggregate(node: SyntaxNode) -> SyntaxNode:
            variable, bare = self._of_one_variable(node)
            watch(variable)
            calls, outputs = split_aggregates({"it": Expr(bare)}, self._input)
            so_far = {name: self._so_far(call, variable, index, node)._node for name, call in calls.items()}
            return _rewritten(outputs["it"]._node, ("col",), lambda column: so_far[column.options["name"]])

        if any(node.op == "col" and node.options["name"] == MATCH_TIME for node in nodes_of(expr._node)):
            raise ExpressionError("The time of a match is not known until its end, so only a measure can have it.")
        test = self._typed(self._split(expr, leaf, aggregate), index)
        as_condition(test.term)
        return test, frozenset(watched - {WHOLE_MATCH})

    def _placed(self, column: SyntaxNode, place: RowPlace) -> SyntaxNode:
        self._places[column := replace(column)] = place
        return column

    def _so_far(self, call: AggregateCall, variable: int, index: int, source: SyntaxNode) -> Expr:
        """Return an aggregate of a variable's rows so far, with the row that variable `index` is testing."""
        if call.function not in ("count", "sum", "min", "max", "mean"):
            raise ExpressionError(
                f"`{describe(source)}` cannot be in a condition, which takes count, sum, min, max, mean, any and all."
            )
        given = call.input or resolve(lit(1), self._input)

        def total(function: str) -> Expr:
            name = self._total_names.setdefault((variable, function, given.identity), f"total {len(self._total_names)}")
            before = Expr(SyntaxNode("col", options={"name": name, "text": f"{function} so far"}))
            if name not in self._totals:
                value = Expr(_rewritten(given.node, ("col",), lambda column: self._placed(column, CURRENT)))
                self._totals[name], after = _next_total(function, before, value, given.type)
                self._updates[name] = variable, after._node
            return Expr(self._updates[name][1]) if self._feeds(index, variable) else before

        if call.function == "mean":
            return total("sum").cast(float) / total("count")
        return total("count").fill_null(0) if call.function == "count" else total(call.function)

    def _typed(self, root: SyntaxNode, index: int) -> Typed:
        """Replace the largest parts that are to be computed before the bolt by reads, and resolve what is left."""
        places: dict[SyntaxNode, frozenset[RowPlace | None]] = {}
        for node in nodes_of(root):
            own = [self._places.get(node)] if node.op == "col" else []
            places[node] = frozenset(own).union(*(places[arg] for arg in node.args))

        @functools.cache
        def is_read(node: SyntaxNode) -> bool:
            if len(places[node]) > 1 or None in places[node]:
                return False
            typed, place = resolve(Expr(node), self._input), next(iter(places[node]), None)
            if typed.path is not None:
                return True
            if _has_calls(typed.term):
                return place is None or self._is_there(place, index) or _keeps_nulls(typed.term)
            return place == CURRENT and not can_fail(typed.term)

        changed: dict[SyntaxNode, SyntaxNode] = {}
        for node in walk([root], lambda node: () if is_read(node) else node.args):
            if is_read(node):
                changed[node] = self._read(node, next(iter(places[node]), None) or CURRENT)
            else:
                changed[node] = replace(node, args=tuple(changed[arg] for arg in node.args))
        typed = resolve(Expr(changed[root]), pa.schema(self._types() | self._totals))
        for term in walk([typed.term], lambda term: term.args):
            if isinstance(term.op, Call) or not in_kernel(term.type):
                raise ExpressionError(
                    f"`{describe(term.source or root)}` cannot be computed from earlier rows of a match. Compute what "
                    "it needs of each row in a step before the pattern."
                )
        return typed

    def _is_there(self, place: RowPlace, index: int) -> bool:
        """Whether a partial match surely has this row when variable `index` tests one."""
        earlier = self._variables[:index]
        if place.variable == WHOLE_MATCH:
            return place.offset <= sum(variable.least for variable in earlier)
        return place.offset < (earlier[place.variable].least if place.variable < index else place.variable == index)


class _MeasureSplitter(_Splitter):
    """Splits measures. They are computed once a match is certain, from its rows' columns."""

    def __init__(self, variables: Sequence[PatternVariable], schema: pa.Schema) -> None:
        super().__init__(variables, schema)
        self._values: dict[str, Typed] = {}
        self._functions: dict[str, AggregateFunction] = {}

    def split(self, measures: Mapping[str, Expr]) -> Measures:
        split = {
            name: Expr(self._split(expr, self._leaf, functools.partial(self._aggregate, name)))
            for name, expr in measures.items()
        }
        types = {name: function.type for name, function in self._functions.items()}
        schema = pa.schema(self._types() | types | {MATCH_TIME: MATCH_TIME_TYPE})
        results = {name: resolve(expr, schema) for name, expr in split.items()}
        return Measures(results, self.reads, self._functions, self._values)

    def _leaf(self, column: SyntaxNode, place: RowPlace) -> SyntaxNode:
        self._check_has_rows(place.variable)
        return self._read(column, place)

    def _kept(self, column: SyntaxNode) -> SyntaxNode:
        value = resolve(Expr(column), self._input)
        self._values[value.identity] = value
        return SyntaxNode("col", options={"name": value.identity, "text": describe(column)})

    def _aggregate(self, label: str, source: SyntaxNode) -> SyntaxNode:
        """A variable's aggregate is one of the whole match with a filter, so that all share one table."""
        variable, node = self._of_one_variable(source)
        node = _rewritten(node, ("col",), self._kept)
        if variable != WHOLE_MATCH:
            is_own = col(VARIABLE) == variable
            args = tuple(Expr(arg).filter(is_own)._node for arg in node.args)
            node = Expr(node).filter(is_own)._node if node.op == "filter" else replace(node, args=args)
        schema = pa.schema({VARIABLE: pa.int64()} | {name: value.type for name, value in self._values.items()})
        calls, outputs = split_aggregates({"it": Expr(node)}, schema)
        columns = {}
        for place, (text, call) in enumerate(calls.items()):
            name = f"aggregate {place} of {identity(stable_name(node))}"
            self._functions.setdefault(name, function_of(name, label, call, False))
            columns[text] = SyntaxNode("col", options={"name": name, "text": describe(source)})
        return _rewritten(outputs["it"]._node, ("col",), lambda column: columns[column.options["name"]])


def split_conditions(variables: Sequence[PatternVariable], define: Mapping[str, Expr], schema: pa.Schema) -> Conditions:
    return _ConditionSplitter(variables, schema).split(define)


def split_measures(variables: Sequence[PatternVariable], measures: Mapping[str, Expr], schema: pa.Schema) -> Measures:
    return _MeasureSplitter(variables, schema).split(measures)


def _rewritten(root: SyntaxNode, ops: Collection[str], change: _Change) -> SyntaxNode:
    """Apply `change` to the outermost nodes that have one of these operations."""
    changed: dict[SyntaxNode, SyntaxNode] = {}
    for node in walk([root], lambda node: () if node.op in ops else node.args):
        changed[node] = change(node) if node.op in ops else replace(node, args=tuple(changed[arg] for arg in node.args))
    return changed[root]


def _next_total(function: str, before: Expr, value: Expr, type: pa.DataType) -> tuple[pa.DataType, Expr]:
    """Return a running total's type, and its value once it has had one more row."""
    if function == "count":
        return pa.int64(), before.fill_null(0) + value.is_not_null().cast(pa.int64())
    if function != "sum":
        is_better = value < before if function == "min" else value > before
        return decoded(type), when(before.is_null() | is_better).then(value).otherwise(before)
    if family_of(type) is Family.DECIMAL:
        type = pa.decimal128(MAX_DECIMAL_DIGITS, type.scale)
    else:
        type = pa.float64() if family_of(type) is Family.FLOAT else pa.int64()
    return type, coalesce((before + value.cast(type)).cast(type), before, value.cast(type))


def _has_calls(root: Term) -> bool:
    return any(isinstance(term.op, Call) for term in walk([root], lambda term: term.args))


def _keeps_nulls(root: Term) -> bool:
    """Whether it is null in a row of nulls, and so the same as a read of a row that the match does not have."""
    terms = walk(
        [root], lambda term: term.args[:1] if term.op is Form.NULL_IF or isinstance(term.op, Require) else term.args
    )
    return not any(isinstance(term.op, Form) and term.op is not Form.NULL_IF for term in terms)
