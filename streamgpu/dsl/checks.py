"""Checks of users' arguments, which point at the user's line."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN
from streamgpu.columns.types import plain_schema
from streamgpu.core.bolt import Bolt
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.time import Duration, parse_duration
from streamgpu.expr.api import Expr, as_expr
from streamgpu.expr.errors import ExpressionError, UnknownColumnError
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.operators.windows import Window
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Graph, Port
from streamgpu.runtime.assignment import MOST_TASKS

Columns = str | Expr | Sequence[str | Expr]
_SHOWN_COLUMNS = 40


@dataclass(frozen=True)
class CallScope:
    """The columns that a call's expressions may read. Its errors name both the call and the stream or table."""

    who: str
    label: str
    schema: pa.Schema

    @staticmethod
    def of(who: str, port: Port) -> "CallScope":
        return CallScope(who, str(port), port.schema)

    def expression(self, value: Any) -> Typed:
        if callable(value) and not isinstance(value, Expr):
            raise mistake(f'{self.who} needs an expression such as sg.col("x") > 0. For a function, use map_batches.')
        with reading(self.who, self.label):
            return resolve(as_expr(value), self.schema)

    def columns(self, unnamed: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Typed]:
        pairs = [(typed.name, typed) for typed in map(self.expression, flat(unnamed))]
        pairs += [(name, self.expression(value)) for name, value in named.items()]
        column_names((name for name, _ in pairs), self.who)
        return dict(pairs)

    def argument(self, what: str, given: Any) -> list[Typed]:
        """Resolve an argument of type `Columns`."""
        values = flat([given])
        if not values or not all(isinstance(value, str | Expr) for value in values):
            raise mistake(
                f"{self.who} needs a column's name, an expression or a list of them for {what}=, not {given!r}."
            )
        return list(map(self.expression, values))

    def keys(self, what: str, given: Any) -> list[Typed]:
        keys = self.argument(what, given)
        for typed in keys:
            key(typed, self.who)
        if len({typed.identity for typed in keys}) < len(keys):
            raise mistake(
                f"{self.who} has the same key twice in {what}=. To compare it with two columns, filter afterwards."
            )
        return keys


def flat(values: Iterable[Any]) -> list[Any]:
    """Take `("a", "b")` and `(["a", "b"])` alike, as Polars does."""
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


@contextmanager
def reading(who: str, source: Port | str) -> Iterator[None]:
    """Turn an expression's error into one that names both ends."""
    try:
        yield
    except UnknownColumnError as error:
        known = list(error.known)
        shown = ", ".join(known[:_SHOWN_COLUMNS]) + (", ..." if len(known) > _SHOWN_COLUMNS else "")
        raise mistake(
            f'{who} reads column "{error.column}", which {source} does not have.\n'
            f"{suggest(error.column, known)}Its columns are {shown}."
        ) from None
    except ExpressionError as error:
        raise mistake(f"{who}: {error}") from None


def instance(value: object, kind: type, what: str) -> None:
    if isinstance(value, type) and issubclass(value, kind):
        raise mistake(f"{what} is the class {value.__name__}. Pass an instance of it: {value.__name__}(...).")
    if not isinstance(value, kind):
        raise mistake(f"{what} must be a {kind.__name__}, not {type(value).__name__}.")


def plain_methods(value: object, contract: type, who: str) -> None:
    """Calling a generator or a coroutine runs none of it, so its rows would be lost."""
    for method in (name for name, member in vars(contract).items() if inspect.isfunction(member)):
        function = getattr(value, method)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise mistake(f"{method}() of {who} is async, and must be a plain method. It may block.")
        if inspect.isgeneratorfunction(function):
            raise mistake(f"{method}() of {who} has a yield, and must be a plain method. A bolt calls out.emit().")


def count(value: Any, what: str, most: int = MOST_TASKS) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise mistake(f"{what}={value!r} must be a whole number from 1 to {most}.")
    return int(value)


def most_keyed_tasks(graph: Graph) -> int:
    return min(graph.key_groups, MOST_TASKS)


def optional_count(value: Any, what: str, most: int = MOST_TASKS) -> int | None:
    return None if value is None else count(value, what, most)


def optional_duration(value: Duration | None, what: str, *, allow_zero: bool = False) -> int | None:
    return None if value is None else parse_duration(value, what, allow_zero=allow_zero)


def ttl(value: Duration | None, source: Port) -> int | None:
    if value is None:
        return None
    ttl_us = parse_duration(value, "ttl")
    if source.changelog == "updating":
        raise mistake(
            f"ttl= cannot be used on {source}, which is an updating stream: a retraction could come for a key that had "
            "been forgotten. Give ttl= to the step that makes the updates, which then retracts what it forgets."
        )
    require_time(source, "ttl=", "would never forget a key")
    return ttl_us


def name(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise mistake(f"{what} must be a string of printable characters, not {value!r}.")
    return value


def schema(value: object, what: str) -> pa.Schema:
    if not isinstance(value, pa.Schema):
        raise mistake(f'{what} must be a pyarrow schema, as in pa.schema({{"id": pa.int64()}}), not {value!r}.')
    column_names(value.names, what)
    return plain_schema(value)


def outputs(bolt: Bolt, who: str) -> dict[str, pa.Schema]:
    """Return the schemas of a bolt's further streams."""
    return {
        name(output, f"an output of {who}"): schema(each, f'output "{output}" of {who}')
        for output, each in bolt.outputs.items()
    }


def column_names(names: Iterable[str], who: str) -> None:
    seen = set()
    for each in names:
        if each in seen:
            raise mistake(f'{who} has two columns named "{each}". Rename one.')
        if each.startswith(HIDDEN):
            raise mistake(f"{who} has a column named {each!r}. Names that start with {HIDDEN!r} are reserved.")
        seen.add(each)


def key(typed: Typed, who: str) -> None:
    if pa.types.is_union(typed.type):
        raise mistake(f"{who} cannot use {typed} as a key, since it is a union. Use one of its members.")


def fixed_window(window: Any, what: str) -> None:
    if not isinstance(window, Window) or window._kind != "fixed":
        raise mistake(f'{what} needs sg.tumbling("10s") or sg.hopping("10s", every="2s"), not {window!r}.')
