"""The steps from `key_by` through `window` to `aggregate`, which together add one bolt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import pyarrow as pa

from streamgpu.core.location import mistake
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl import checks
from streamgpu.dsl.joining import KeyedJoining, WindowedJoining
from streamgpu.dsl.nodes import add_node, automatic_name
from streamgpu.dsl.scoring import KeyedScoring
from streamgpu.dsl.stream import Stream
from streamgpu.dsl.timing import require_time
from streamgpu.expr.aggregate import split_aggregates
from streamgpu.expr.api import Expr, col
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.operators.aggregate import Measure, WindowAggregation
from streamgpu.operators.collector import MAIN
from streamgpu.operators.windows import Window
from streamgpu.planner.graph import Aggregate, Edge, Port

_BOUNDS = ("window_start", "window_end")


class KeyedStream(KeyedJoining, KeyedScoring):
    """What `Stream.key_by` returns."""

    def __init__(self, stream: Stream, keys: Mapping[str, Typed]) -> None:
        self._stream = stream
        self._keys = keys

    def window(self, window: Window, *, parallelism: int | None = None, device: str | None = None) -> "WindowedStream":
        """Group each key's rows by event time. `parallelism` and `device` are for the bolt that `aggregate` adds."""
        if not isinstance(window, Window):
            raise mistake(f'window() needs a window such as sg.tumbling("10s"), not {window!r}.')
        require_time(self._stream._port)
        most = min(self._stream._graph.key_groups, checks.MAX_PARALLELISM) if self._keys else 1
        tasks = None if parallelism is None else checks.count(parallelism, "parallelism", most)
        if device is not None:
            check_device_name(device)
        return WindowedStream(self._stream, self._keys, window, tasks, device)

    def aggregate(self, **aggregates: Expr) -> Stream:
        """Refused: an aggregate needs a window."""
        raise mistake('aggregate() needs a window. Put .window(sg.tumbling("10s")) or the like before it.')

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"key_by() is followed by .window(...).aggregate(...), not by .{name}")


class WindowedStream(WindowedJoining):
    """What `window` returns."""

    def __init__(
        self, stream: Stream, keys: Mapping[str, Typed], window: Window, parallelism: int | None, device: str | None
    ) -> None:
        self._stream = stream
        self._keys = keys
        self._window = window
        self._parallelism = parallelism
        self._device = device

    def aggregate(self, /, **aggregates: Expr) -> Stream:
        """Give a row for each window and key as the window closes: its bounds, the keys, then these."""
        graph, source = self._stream._graph, self._stream._port
        name = automatic_name(graph, "aggregate")
        who = f'bolt "{name}"'
        for output, expr in aggregates.items():
            if not isinstance(expr, Expr):
                raise mistake(f'{who} needs an aggregate such as sg.col("x").sum() for "{output}", not {expr!r}.')
        if not aggregates:
            raise mistake(f"{who} has nothing to compute. Name an aggregate, as in aggregate(rows=sg.count()).")
        checks.column_names([*_BOUNDS, *self._keys, *aggregates], who)
        with checks.reading(who, source):
            step = self._step(name, aggregates)
        schema = pa.schema({output: typed.type for output, typed in step.results.items()})
        node = add_node(graph, name, step, [Edge(source)], {MAIN: schema}, self._parallelism, self._device)
        return Stream(graph, Port(node))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"window() is followed by .aggregate(...), not by .{name}")

    def _step(self, name: str, aggregates: Mapping[str, Expr]) -> Aggregate:
        schema = self._stream.schema
        calls, outputs = split_aggregates(aggregates, schema)
        inputs: dict[str, Typed] = {}
        measures = []
        for call_name, call in calls.items():
            column = None
            if call.input is not None:
                # Aggregates of the same values share them. The space keeps the name apart from any key's.
                column = " " + call.input.stable_name
                inputs[column] = call.input
            type = call.input.type if call.input else None
            measures.append(Measure(call_name, call.function, column, type, ddof=call.ddof, label=call_name))
        keys = pa.schema({key: typed.type for key, typed in self._keys.items()})
        raw = WindowAggregation(name, self._window, keys, measures).schema
        results = {**{key: col(key) for key in (*_BOUNDS, *self._keys)}, **outputs}
        typed = {output: resolve(expr, raw) for output, expr in results.items()}
        # An error about a measure names the first of the user's columns that is made from it.
        labels = {path[0]: output for output in reversed(outputs) for path in typed[output].paths}
        labelled = tuple(replace(measure, label=labels[measure.name]) for measure in measures)
        return Aggregate(self._window, self._keys, inputs, labelled, typed)
