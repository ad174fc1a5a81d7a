"""Checks a pattern, its conditions and its measures, and builds their node."""

from collections.abc import Mapping, Sequence
from typing import Any

from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder
from streamgpu.expr.api import Expr, as_expr, col
from streamgpu.expr.resolve import Typed
from streamgpu.operators.buffering.columns import EVENT_ORDER, RowOrder
from streamgpu.operators.patterns.references import MATCH_TIME, split_conditions, split_measures
from streamgpu.operators.patterns.syntax import Pattern, PatternError, parse_skip, parse_variables
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Port, schema_of
from streamgpu.planner.logical import PatternMatch


def match_time() -> Expr:
    """In a pattern's measures: the event time of the match, which is when it became certain."""
    return col(MATCH_TIME)


def parse(text: Any, skip: Any, within_us: int | None, forget_us: int | None) -> Pattern:
    if not isinstance(text, str) or not isinstance(skip, str):
        raise mistake(
            f'match() needs text, as in match("start down+ up", skip="to last up"), not {text!r} and {skip!r}.'
        )
    try:
        variables = parse_variables(text)
    except PatternError as error:
        raise mistake(f"{error.problem}\n    {' '.join(text.splitlines())}\n    {' ' * error.offset}^") from None
    try:
        return Pattern(variables, parse_skip(skip, variables), within_us, forget_us)
    except PatternError as error:
        raise mistake(error.problem) from None


def check_defined(pattern: Pattern, names: Sequence[str]) -> None:
    for name in names:
        if name not in pattern.names:
            raise mistake(f'The pattern "{pattern}" has no variable "{name}". {suggest(name, pattern.names)}'.rstrip())


def match(
    bolt: BoltBuilder,
    keys: Mapping[str, Typed],
    pattern: Pattern,
    define: Mapping[str, Any],
    measures: Mapping[str, Any],
    unbounded: bool,
    order: RowOrder = EVENT_ORDER,
) -> Port:
    who, port, last = bolt.who, bolt.source, pattern.variables[-1]
    for variable in pattern.variables[:-1]:
        if variable.kind == "greedy" and variable.name not in define:
            raise mistake(
                f"{who} could never get past {variable}, which is greedy and has no condition, and so takes every row. "
                f"Give it a condition, or make it reluctant: {variable}?"
            )
    if last.kind == "absent" and (pattern.within_us is None or pattern.forget_us is not None):
        raise mistake(f"{who} must be told for how long {last} is to hold, by WITHIN or within= alone.")
    if pattern.lifetime_us is None and keys and not unbounded and not port.time.bounded:
        raise mistake(
            f"{who} would keep a silent key's partial match for ever, as {port} is unbounded. Say how long a match "
            'may take, as in within="1h". If the keys are few, use in_order(unbounded=True).'
        )
    checks.column_names([*keys, *measures], who)
    if not keys and not measures:
        raise mistake(f'{who} has nothing to give. Name a measure, as in measures(price=sg.col("{last.name}.price")).')
    with checks.reading(who, port):
        conditions = split_conditions(pattern.variables, _expressions(define), port.row_schema)
        split = split_measures(pattern.variables, _expressions(measures), port.row_schema)
    reads_time = any((MATCH_TIME,) in typed.paths for typed in split.results.values())
    if not order.processing and (pattern.lifetime_us is not None or reads_time or not port.time.bounded):
        require_time(port, "a pattern", "would never match")
    return bolt.add(PatternMatch(keys, pattern, conditions, split, order), schema_of({**keys, **split.results}))


def _expressions(given: Mapping[str, Any]) -> dict[str, Expr]:
    return {name: as_expr(value) for name, value in given.items()}
