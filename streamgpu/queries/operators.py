"""The views of aggregates, top-N and changing tables, and their descriptions in a checkpoint.

Each loads the copied rows into a new operator of the step's own kind, and asks what that would give if its input ended
now. So a row that is read is computed by the same code as a row that is emitted.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol, Self, cast

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.devices.cpu import HOST
from streamgpu.expr import stored as stored_exprs
from streamgpu.expr.aggregate import AggregateCall
from streamgpu.expr.api import Expr, lit
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.expr.terms import host_type
from streamgpu.operators.aggregate.base import Aggregator, AggregatorConfig
from streamgpu.operators.aggregate.functions import AggregateFunction, function_of
from streamgpu.operators.aggregate.layout import GROUPS
from streamgpu.operators.aggregate.spec import AggregateSpec, Trigger
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.buffering.columns import OperatorInput, stored_type
from streamgpu.operators.changes.base import INSERTS
from streamgpu.operators.changes.upserts import Upserts
from streamgpu.operators.ranking.top_k import Top
from streamgpu.operators.ranking.updating import UpdatingTop
from streamgpu.operators.spec import OperatorContext, StatefulSpec, Use
from streamgpu.operators.windows import END, START, Window
from streamgpu.queries.view import (
    Facts,
    RowSource,
    StateView,
    StepState,
    StoredRows,
    collected,
    in_order,
    source_of,
    view_schema,
)
from streamgpu.state.layout import BOUND

Description = Mapping[str, Any]

_ON_HOST = OperatorContext(HOST, lambda: 0)
_LATER_TRIGGER_FIELDS, _LATER_CALL_FIELDS = (
    ("lateness_us", "weighted", "revised"),
    ("interpolation", "weighted", "timed"),
)
"""What the description of an aggregate may lack, since it is from before there were such things."""
_RANK = " rank"
"""The column by which top-N is put in order, if the step shows no rank."""


class _Readable(Protocol):
    """An operator that has a view."""

    def current(self) -> Iterable[Batch]: ...


class OperatorView(StateView):
    """The base of the views of built-in steps."""

    def __init__(self, spec: StatefulSpec, use: Use) -> None:
        self._spec, self._use = spec, use

    @abstractmethod
    def description(self) -> Description:
        """Return, as JSON, what `described` needs. It is a stored format."""

    @classmethod
    @abstractmethod
    def described(cls, name: str, description: Description) -> Self:
        """Make a view again. Raises `UnstoredError` if a result needs a user's code."""

    def operator(self) -> StatefulOperator:
        return self._spec.operator(self._use, _ON_HOST)

    def _current(self, stored: StoredRows, facts: Facts, schema: pa.Schema) -> pa.Table:
        operator = self.operator()
        operator.resume(facts)
        for table, batches in stored.items():
            operator.load(table, batches, sum(map(len, batches)))
        return collected(cast(_Readable, operator).current(), schema)


class AggregateView(OperatorView):
    """The view of an aggregate: a row for each key, or for each of its open windows."""

    def __init__(self, spec: AggregateSpec, use: Use) -> None:
        self._trigger, self._keys, self._functions, self._row_count, self._results = spec.definition
        super().__init__(spec, replace(use, columns=tuple(self._results), time=False))
        self._aggregate = spec
        self.keys = pa.schema({name: host_type(typed.type) for name, typed in self._keys.items()})
        self.schema = view_schema(self._keys, {name: typed.type for name, typed in self._results.items()})

    def operator(self) -> StatefulOperator:
        return self._aggregate.aggregator(self._config, self._use, HOST)

    @functools.cached_property
    def _config(self) -> AggregatorConfig:
        """To make it takes longer than a lookup does."""
        return self._aggregate.config(self._use)

    def rows(self, stored: StoredRows, facts: Facts) -> pa.Table:
        rows = self._current(stored, facts, self.schema)
        return rows if self._trigger.window is None else in_order(rows, [*self._keys, START, END])

    def sources(self, state: StepState) -> list[RowSource]:
        """Rows that are pending are not in the aggregator's tables until its next flush."""
        if (aggregator := state.resident) is None:
            return []
        assert isinstance(aggregator, Aggregator)
        keys, groups = aggregator.tables[GROUPS].keys or (), aggregator.group_tables()
        sources = [
            source_of(table, keys, held, name)._replace(lists_keys=name == GROUPS) for table, held, name in groups
        ]
        of_groups = {source.table for source in sources}
        return sources + [source for source in super().sources(state) if source.table not in of_groups]

    def description(self) -> Description:
        trigger = self._trigger
        return {
            "window": _encode_window(trigger.window),
            "processing": trigger.processing,
            "emit_us": trigger.emit_us,
            "ttl_us": trigger.ttl_us,
            **{name: getattr(trigger, name) for name in _LATER_TRIGGER_FIELDS},
            "keys": {name: stored_exprs.encode_input(typed) for name, typed in self._keys.items()},
            "functions": list(map(_encode_function, self._functions)),
            "row_count": _encode_function(self._row_count),
            "results": {name: stored_exprs.encode(typed.node) for name, typed in self._results.items()},
        }

    @classmethod
    def described(cls, name: str, description: Description) -> Self:
        window = _decode_window(description["window"])
        trigger = Trigger(window, description["processing"], description["emit_us"], description["ttl_us"])
        trigger = replace(trigger, **{each: description[each] for each in _LATER_TRIGGER_FIELDS if each in description})
        keys = {key: stored_exprs.decode_input(each) for key, each in description["keys"].items()}
        functions = [_decode_function(each, trigger.updating) for each in description["functions"]]
        types = dict.fromkeys([START, END] if window else [], BOUND) | {key: each.type for key, each in keys.items()}
        schema = pa.schema(types | {function.name: function.type for function in functions})
        results = {
            column: resolve(Expr(stored_exprs.decode(nodes, column)), schema)
            for column, nodes in description["results"].items()
        }
        row_count = _decode_function(description["row_count"], False)
        return cls(AggregateSpec(trigger, keys, functions, row_count, results), Use(name, ()))


class TopView(OperatorView):
    """The view of top-N, and of `unique(keep="last")`: each key's rows, best first.

    A column that no later step reads is not kept, and so is not in the view.
    """

    _spec_class: type[Top] = Top
    _settings: tuple[str, ...] = "k", "ties", "rank", "adds_bounds", "ttl_us"

    def __init__(self, spec: Top, use: Use) -> None:
        keys, kept = _kept_columns(spec.source, use)
        self._top = replace(spec, source=replace(spec.source, columns=kept))
        self._rank = spec.rank or _RANK
        super().__init__(replace(self._top, rank=self._rank), replace(use, columns=tuple(kept)))
        self.keys = pa.schema({name: stored_type(typed.type) for name, typed in keys.items()})
        self._bounds = dict.fromkeys([START, END] if spec.adds_bounds else [], BOUND)
        output = self._bounds | {name: typed.type for name, typed in kept.items()}
        self._ranked = view_schema(keys, output | {self._rank: pa.int64()})
        self.schema = pa.schema(field for field in self._ranked if field.name != _RANK)

    def rows(self, stored: StoredRows, facts: Facts) -> pa.Table:
        rows = self._current(stored, facts, self._ranked)
        if self._top.window is not None or self._top.k > 1:
            rows = in_order(rows, [*self.keys.names, *self._bounds, self._rank])
        return rows.select(self.schema.names)

    def description(self) -> Description:
        top = self._top
        return {
            **_encode_rows(top.source),
            "by": list(map(stored_exprs.encode_input, top.by)),
            "reverse": list(top.reverse),
            "window": _encode_window(top.window),
            **{name: getattr(top, name) for name in self._settings},
        }

    @classmethod
    def described(cls, name: str, description: Description) -> Self:
        top = cls._spec_class(
            _decode_rows(description),
            by=list(map(stored_exprs.decode_input, description["by"])),
            reverse=description["reverse"],
            window=_decode_window(description["window"]),
            **{setting: description[setting] for setting in cls._settings},
        )
        return cls(top, Use(name, tuple(top.source.columns)))


class UpdatingTopView(TopView):
    """The view of top-N on an updating stream."""

    _spec_class, _settings = UpdatingTop, (*TopView._settings, "keeps_first", "lateness_us")


class UpsertsView(OperatorView):
    """The view of `as_changelog(key=)` and of an updating spout: the columns that later steps read, of each row."""

    def __init__(self, spec: Upserts, use: Use) -> None:
        keys, kept = _kept_columns(spec.source, use)
        self._upserts = replace(spec, source=replace(spec.source, columns=kept), partial_rows=None)
        super().__init__(self._upserts, replace(use, columns=tuple(kept)))
        self.keys = pa.schema({name: stored_type(typed.type) for name, typed in keys.items()})
        self.schema = view_schema(keys, {name: typed.type for name, typed in kept.items()})

    def rows(self, stored: StoredRows, facts: Facts) -> pa.Table:
        return self._current(stored, facts, self.schema)

    def description(self) -> Description:
        spec = self._upserts
        (buffered,) = spec.buffered(self._use)
        rows = _encode_rows(replace(spec.source, timed=buffered.timed))
        return {**rows, "by_time": spec.by_time, "by_offset": spec.by_offset}

    @classmethod
    def described(cls, name: str, description: Description) -> Self:
        rows, action = _decode_rows(description), resolve(lit(INSERTS), pa.schema([]))
        spec = Upserts(rows, action, False, description["by_time"], description["by_offset"])
        return cls(spec, Use(name, tuple(rows.columns), time=rows.timed))


VIEWS: Mapping[str, type[OperatorView]] = {
    AggregateSpec.kind: AggregateView,
    Top.kind: TopView,
    UpdatingTop.kind: UpdatingTopView,
    Upserts.kind: UpsertsView,
}
"""By the kind that a checkpoint records."""


def operator_view(spec: StatefulSpec, use: Use) -> OperatorView | None:
    """The step that gathers windows for a user's bolt is an aggregate too, but has no result to show."""
    if isinstance(spec, AggregateSpec) and all(function.call for function in spec.definition[2]):
        return AggregateView(spec, use)
    if isinstance(spec, Upserts) and not spec.versions:
        return UpsertsView(spec, use)
    if isinstance(spec, UpdatingTop):
        return UpdatingTopView(spec, use)
    return TopView(spec, use) if isinstance(spec, Top) else None


def _kept_columns(source: OperatorInput, use: Use) -> tuple[dict[str, Typed], dict[str, Typed]]:
    """Return a step's keys by their names, and the columns that it keeps: the keys, and those that are read."""
    names = {typed.identity: name for name, typed in source.columns.items()}
    keys = {names[key.identity]: key for key in source.keys}
    return keys, {name: typed for name, typed in source.columns.items() if name in use.columns or name in keys}


def _encode_rows(source: OperatorInput) -> Description:
    return {
        "columns": {name: stored_exprs.encode_input(typed) for name, typed in source.columns.items()},
        "keys": list(map(stored_exprs.encode_input, source.keys)),
        "timed": source.timed,
    }


def _decode_rows(description: Description) -> OperatorInput:
    columns = {column: stored_exprs.decode_input(each) for column, each in description["columns"].items()}
    return OperatorInput(columns, list(map(stored_exprs.decode_input, description["keys"])), description["timed"])


def _encode_window(window: Window | None) -> Description | None:
    return None if window is None else {name.removeprefix("_"): value for name, value in vars(window).items()}


def _decode_window(fields: Description | None) -> Window | None:
    return None if fields is None else Window(**{f"_{name}": value for name, value in fields.items()})


def _encode_function(function: AggregateFunction) -> Description:
    call = function.call
    assert call is not None
    return {
        "name": function.name,
        "label": function.label,
        "function": call.function,
        "input": call.input and stored_exprs.encode_input(call.input),
        "by": call.by and stored_exprs.encode_input(call.by),
        "unfiltered": call.unfiltered and stored_exprs.encode_name(call.unfiltered),
        "ddof": call.ddof,
        "quantile": call.quantile,
        **{name: getattr(call, name) for name in _LATER_CALL_FIELDS},
    }


def _decode_function(fields: Description, updating: bool) -> AggregateFunction:
    given, by = (fields[name] and stored_exprs.decode_input(fields[name]) for name in ("input", "by"))
    unfiltered = fields["unfiltered"] and stored_exprs.decode_name(fields["unfiltered"])
    call = AggregateCall(fields["function"], given, fields["ddof"], by, fields["quantile"], unfiltered)
    call = replace(call, **{name: fields[name] for name in _LATER_CALL_FIELDS if name in fields})
    return function_of(fields["name"], fields["label"], call, updating)
