"""Translates MATCH_RECOGNIZE to the DSL's patterns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

import pyarrow as pa
from sqlglot import exp

from streamgpu.core.time import parse_duration
from streamgpu.dsl import patterns
from streamgpu.expr.api import Expr, col, lit
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.operators.patterns.references import MATCH_TIME_TYPE, split_conditions, split_measures
from streamgpu.operators.patterns.syntax import Pattern, PatternError, parse_skip, parse_variables
from streamgpu.sql.calls import aggregate_call, aggregate_name, is_aggregate, is_subquery
from streamgpu.sql.errors import SqlError, error, only, place_of, pointing_at, unsupported
from streamgpu.sql.expressions import condition, constant, translate
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.rewriting import column_of, columns_read, substitute
from streamgpu.sql.row_order import key_of, ordering
from streamgpu.sql.scope import PROCTIME, Bindings, Field, Scope, lookup, pick

_NAVIGATION = "FIRST", "LAST", "PREV"
_UNSUPPORTED = "NEXT", "CLASSIFIER", "MATCH_NUMBER"
_ROWTIME, _PROCTIME = "MATCH_ROWTIME", "MATCH_PROCTIME"
_SKIP = re.compile(r"AFTER MATCH SKIP (PAST LAST ROW|TO NEXT ROW|TO \w+ )(.*)", re.DOTALL)
_ANY_ROW = Field(" row", lit(True), hidden=True)
"""A column that is never null, which COUNT(A.*) counts."""


def match_recognize(node: exp.MatchRecognize, source: Relation, bindings: Bindings) -> Relation:
    """Return the matches: the columns of PARTITION BY, and then the measures."""
    only(
        node,
        "this",
        "partition_by",
        "order",
        "measures",
        "rows",
        "after",
        "pattern",
        "within",
        "define",
        "alias",
        "joins",
    )
    if node.text("rows").startswith("ALL"):
        raise _error_at(node, r"(?=ALL\s+ROWS)", "ALL ROWS PER MATCH is not supported. Use ONE ROW PER MATCH.")
    scope = source.scope(bindings)
    order, pattern = ordering(node, "MATCH_RECOGNIZE", source, scope), _pattern(node, scope)
    partition = [_partition_field(each, scope) for each in node.args.get("partition_by") or ()]
    measures, defined = (node.args.get(clause) or [] for clause in ("measures", "define"))

    # The pattern reads columns of its own, since a variable's name can only qualify a plain column.
    names, mentioned = ColumnNames(), _mentioned([*measures, *defined])
    clocks = [each for each in source.fields if PROCTIME in columns_read(each.expr)]
    unread = [
        each for each in source.fields if each.hidden or (each in clocks and each.name.casefold() not in mentioned)
    ]
    fields = [*(each for each in source.fields if each in partition or each not in unread), _ANY_ROW]
    columns = {names.fresh(each.name): each for each in fields}
    keys = {name: each for key in partition for name, each in columns.items() if each is key}
    ties = {names.fresh("tie"): tie for tie in order.ties}
    selected = {name: each.expr for name, each in columns.items()} | {name: tie[0] for name, tie in ties.items()}
    with pointing_at(node):
        stream = source.with_clock(selected.values()).stream.select(**selected)
    rows = Relation(stream, [replace(each, expr=col(name), table=None) for name, each in columns.items()])
    order = replace(order, ties=[(col(name), descending) for name, (_, descending) in ties.items()])

    time = None if order.time is None or order.is_processing else source.field("", order.time)
    translator = _PatternTranslator(pattern, rows, bindings, time and scope.type_of(time.expr))
    define = translator.conditions(defined)
    outputs, computed = [Field(each.name, col(name)) for name, each in keys.items()], {}
    for place, measure in enumerate(measures):
        only(measure, "this", "window_frame")  # With one row for a match, RUNNING and FINAL are the same.
        value, label = measure.this.unalias(), measure.this.alias or f"EXPR${place}"
        if aggregate_name(value) == _PROCTIME:
            outputs.append(Field(label, col(PROCTIME)))
            continue
        computed[name := names.fresh(label)] = translator.measure(value)
        own = time if time and aggregate_name(value) == _ROWTIME else Field(label, col(name))
        outputs.append(Field(label, col(name), is_time=own.is_time, time_lag_us=own.time_lag_us))
    typed = {name: key_of(col(name), rows) for name in keys}
    with pointing_at(node.args["pattern"]):
        port = patterns.match(stream._bolt("match"), typed, pattern, define, computed, True, order.row_order(rows))
    return Relation(stream._at(port), outputs)


def _mentioned(nodes: Iterable[exp.Expr]) -> set[str]:
    return {each.name.casefold() for node in nodes for each in node.find_all(exp.Identifier)}


def _partition_field(node: exp.Expr, scope: Scope) -> Field:
    field, rest = scope.find(node) if isinstance(node, exp.Column) else (None, ())
    if field is None or rest:
        raise error(node, "MATCH_RECOGNIZE can only be partitioned by columns. Compute this in a subquery.")
    return field


def _pattern(node: exp.MatchRecognize, scope: Scope) -> Pattern:
    if not node.args.get("pattern"):
        raise error(node, "MATCH_RECOGNIZE needs a PATTERN.")
    try:
        variables = parse_variables(node.text("pattern"))
    except PatternError as problem:
        raise _error_at(node, r"\bPATTERN\s*\(\s*", problem.problem, problem.offset) from None
    skip = _SKIP.fullmatch(
        node.text("after") or "AFTER MATCH SKIP TO NEXT ROW"
    )  # Flink's default, unlike the standard.
    assert skip is not None
    target = lookup(skip[2], {each.name: each.name for each in variables}) or skip[2]
    try:
        pattern = Pattern(variables, parse_skip(skip[1].replace("TO TO", "TO LAST") + target, variables))
    except PatternError as problem:
        raise _error_at(node, r"\bAFTER\s+MATCH\s+", problem.problem) from None
    if (within := node.args.get("within")) is None:
        return pattern
    if not isinstance(limit := constant(within, scope), timedelta):
        raise error(within, "WITHIN needs an interval of days or less, such as INTERVAL '10' MINUTE.")
    with pointing_at(within):
        return replace(pattern, within_us=parse_duration(limit, "WITHIN"))


def _error_at(node: exp.MatchRecognize, before: str, message: str, offset: int = 0) -> SqlError:
    """Point into a clause that sqlglot keeps as plain text, and so with no place. It follows the ORDER BY."""
    text, start, _ = place_of(node.args.get("order") or node)
    found = re.compile(before, re.IGNORECASE).search(text.text, start)
    return text.error(message, found.end() + offset if found else start)


class _PatternTranslator:
    """Translates the expressions of DEFINE and MEASURES, in which a variable's name qualifies a column."""

    def __init__(self, pattern: Pattern, rows: Relation, bindings: Bindings, time_type: pa.DataType | None) -> None:
        self._pattern, self._schema, self._time_type = pattern, rows.schema, time_type
        qualified = [
            Field(each.name, col(f"{variable}.{column_of(each.expr)}"), variable, hidden=True)
            for variable in pattern.names
            for each in rows.fields
            if not each.hidden
        ]
        types = {f"{variable}.{each.name}": each.type for variable in pattern.names for each in rows.schema}
        schema = pa.schema([*rows.schema, *types.items()])
        self._scope = Scope([*rows.fields, *qualified], schema, bindings, special=_refuse_special)

    def conditions(self, definitions: Sequence[exp.Expr]) -> Mapping[str, Expr]:
        define: dict[str, Expr] = {}
        for definition in definitions:
            if not isinstance(definition, exp.Alias):
                raise error(definition, "DEFINE takes a variable, AS and a condition.")
            name = pick(definition.args["alias"], "variable", {each: each for each in self._pattern.names})
            if name in define:
                raise error(definition.args["alias"], f'"{name}" is defined twice.')
            define[name] = self._translate(definition.this, name)
            with pointing_at(definition.this):
                split_conditions(self._pattern.variables, {name: define[name]}, self._schema)
        return define

    def measure(self, node: exp.Expr) -> Expr:
        expr = self._translate(node, None)
        with pointing_at(node):
            self._type_of(expr)
        return expr

    def _type_of(self, measure: Expr) -> pa.DataType:
        return split_measures(self._pattern.variables, {"it": measure}, self._schema).results["it"].type

    def _translate(self, root: exp.Expr, defined: str | None) -> Expr:
        """Calls that read other rows stand as columns while the rest is translated, since that needs their types."""
        calls = [each for each in root.walk(prune=_reads_rows) if _reads_rows(each)]
        columns, exprs, types = {}, {}, {}
        for place, call in enumerate(calls):
            columns[id(call)] = col(name := f" call {place}")
            with pointing_at(call):
                exprs[name], types[name] = self._call(call, defined)
        scope = replace(
            self._scope,
            schema=pa.schema([*self._scope.schema, *types.items()]),
            special=lambda node, scope: columns[id(node)] if id(node) in columns else _refuse_special(node, scope),
        )
        return substitute(translate(root, scope) if defined is None else condition(root, scope), exprs)

    def _call(self, node: exp.Expr, defined: str | None) -> tuple[Expr, pa.DataType]:
        name, scope = aggregate_name(node), self._scope
        if name == _ROWTIME:
            return self._match_time(node)
        if name not in _NAVIGATION:
            expr = self._aggregate(node)
            return expr, self._type_of(expr)
        only(node, "this", "expressions")
        if not 1 <= len(node.expressions) <= 2:
            raise error(node, f"{name} takes a value, and then perhaps a number of rows.")
        value, *more = node.expressions
        expr, rows = translate(value, scope), constant(more[0], scope) if more else int(name == "PREV")
        if type(rows) is not int or not 0 <= rows < 1 << 30:
            raise error(more[0], "This must be a number of rows, from 0 up.")
        if name == "PREV" and rows:
            return self._previous(node, expr, rows, defined), scope.type_of(expr)
        return Expr(SyntaxNode("first" if name == "FIRST" else "last", (expr._node,), {"n": rows})), scope.type_of(expr)

    def _aggregate(self, node: exp.Expr) -> Expr:
        """FIRST_VALUE and LAST_VALUE skip nulls, which in the DSL takes a filter."""
        star = node.expressions[0] if aggregate_name(node) == "COUNT" and len(node.expressions) == 1 else None
        if isinstance(star, exp.Column) and isinstance(star.this, exp.Star):
            variable = pick(star.args["table"], "variable", {each: each for each in self._pattern.names})
            return col(f"{variable}.{_ANY_ROW.name}").count()
        return aggregate_call(
            node, self._scope, [lit(True)] if aggregate_name(node) in ("FIRST_VALUE", "LAST_VALUE") else []
        )

    def _previous(self, node: exp.Expr, value: Expr, rows: int, defined: str | None) -> Expr:
        """The rows just before the one that is being tested are the last of its partial match, if that has so many."""
        earlier = self._pattern.variables[: 0 if defined is None else self._pattern.names.index(defined)]
        bare = substitute(value, {f"{defined}.{name}": col(name) for name in self._schema.names})
        if rows > sum(each.least for each in earlier) or not columns_read(bare) <= set(self._schema.names):
            instead = "Use LAST with an offset, or LAG in a subquery."
            raise unsupported(node, "PREV of another variable, or of a row that may come before the match,", instead)
        return bare.shift(rows)

    def _match_time(self, node: exp.Expr) -> tuple[Expr, pa.DataType]:
        """As in Flink, it has a time zone only if it is given the time attribute as an argument."""
        if (type := self._time_type) is None:
            raise error(node, f"{_ROWTIME} needs an ORDER BY that starts with the event time.")
        given = [self._scope.find(each)[0] for each in node.expressions if isinstance(each, exp.Column)]
        if len(node.expressions) > sum(each.is_time for each in given[:1]):
            raise error(node, f"{_ROWTIME} takes the time attribute, or nothing.")
        type = type if pa.types.is_timestamp(type) else MATCH_TIME_TYPE
        type = type if given else pa.timestamp(type.unit)
        return patterns.match_time().cast(type), type


def _reads_rows(node: exp.Expr) -> bool:
    is_call = isinstance(node, exp.Anonymous) and node.name.upper() in (*_NAVIGATION, _ROWTIME)
    return is_call or is_aggregate(node)


def _refuse_special(node: exp.Expr, scope: Scope) -> None:
    name = aggregate_name(node)
    if _reads_rows(node):
        raise error(node, f"{name} cannot be inside FIRST, LAST, PREV or an aggregate.")
    if name in _UNSUPPORTED:
        raise unsupported(node, name)
    if name == _PROCTIME:
        raise error(node, f"{_PROCTIME}() can only be a measure by itself.")
    if isinstance(node, exp.Window) or is_subquery(node):
        raise unsupported(node, "OVER or a subquery in MATCH_RECOGNIZE")
