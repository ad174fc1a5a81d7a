"""The fluent calls. Each checks its arguments against the stream's schema, and adds a logical node."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.columns.types import decoded, is_list_like
from streamgpu.core.bolt import Bolt
from streamgpu.core.errors import TopologyError, suggest
from streamgpu.core.groupings import Grouping, Kind
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Spout
from streamgpu.core.time import SECOND_US, Duration
from streamgpu.core.verbs import no_such_verb
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl import changes, checks, exploring, joins, models, patterns, sequences
from streamgpu.dsl.aggregates import aggregate, whole_windows
from streamgpu.dsl.builder import BoltBuilder, add_node, automatic_name, free_name
from streamgpu.dsl.checks import CallScope, Columns
from streamgpu.dsl.models import Vector
from streamgpu.expr.api import Expr, col
from streamgpu.expr.arguments import check_choice
from streamgpu.expr.resolve import Typed, columns_of
from streamgpu.operators.aggregate.functions import ROWS
from streamgpu.operators.aggregate.spec import Trigger
from streamgpu.operators.explode import Explode
from streamgpu.operators.patterns.syntax import Pattern
from streamgpu.operators.python.collector import MAIN
from streamgpu.operators.python.window_bolt import WindowBolt
from streamgpu.operators.spec import OperatorSpec, StatefulSpec, StatelessSpec
from streamgpu.operators.stateless import BatchFunction
from streamgpu.operators.windows import END, START, Window
from streamgpu.planner.changelog import give_key, keeps_keys_in_order, known_key
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import LATE, REJECTED, Edge, Graph, Port, schema_of, with_op, with_reason
from streamgpu.planner.logical import ApplyChanges, Operate, Process, Read, Select, Transform, Union, Where, Write
from streamgpu.planner.sinks import sink_grouping
from streamgpu.runtime.assignment import MOST_TASKS
from streamgpu.state.rows.weights import rows_left

_ON = "on", "left_on", "right_on"


class StreamOwner(Protocol):
    """What a stream needs of its `Topology`."""

    _graph: Graph

    @property
    def start(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Input:
    """A stream with its grouping, for `Topology.bolt`."""

    _edge: Edge


class Output:
    """A sink's place in a topology, as `Stream.sink` returns it."""

    def __init__(self, rejected: Stream) -> None:
        self._rejected = rejected

    def __repr__(self) -> str:
        return f"<{self._rejected._port.node}>"

    @property
    def rejected(self) -> Stream:
        """The rows that the sink's server can never take, with a `reason`. If nothing reads it, one ends the run."""
        return self._rejected


class Stream:
    """Rows of one schema, on their way from a spout or a bolt. Any number of bolts and sinks may read it."""

    def __init__(self, topology: StreamOwner, port: Port) -> None:
        self._topology = topology
        self._graph = topology._graph
        self._port = port

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name}: {field.type}" for field in self.schema)
        return f'<Stream "{self._port.label}" of {columns}>'

    @property
    def schema(self) -> pa.Schema:
        return self._port.schema

    @property
    def late(self) -> Stream:
        """The late rows that this step leaves out. They have no event time.

        Reading it on a spout takes every late row out of the spout's stream. On a window, a join or another bolt that
        needs time, it has the input rows that came too late for that bolt. If nothing reads it, those are dropped.
        """
        node = self._port.node
        if isinstance(node.step, ApplyChanges):
            raise mistake(f"{node} applies every change, however late it comes, so it has no .late stream.")
        if isinstance(node.step, Process) and isinstance(node.step.bolt, WindowBolt):
            node = node.inputs[0].source.node
        if self._port.name != MAIN or not (node.late or isinstance(node.step, Read)):
            raise mistake(
                f".late belongs to a spout's own stream, or to that of a bolt that needs time. This is {self._port}."
            )
        return self._at(Port(node, node.late.port if node.late else LATE))

    @property
    def rejected(self) -> Stream:
        """A spout's bad records: `payload`, `origin` and `reason`. If nothing reads it, a bad record ends the run."""
        port = changes.spout_before(self._port) or self._port
        if not isinstance(port.node.step, Read) or port.name != MAIN:
            raise mistake(f".rejected belongs to a spout's own stream, and this is {port}.")
        return self._at(Port(port.node, REJECTED))

    def output(self, name: str) -> Stream:
        """One of the streams that this bolt declares in `Bolt.outputs`."""
        node = self._port.node
        known = [each for each in node.schemas if each != MAIN]
        if name not in known:
            listed = f"It has {', '.join(known)}." if known else "A Bolt declares them in `outputs`."
            raise mistake(f'{node} has no output "{name}". {suggest(str(name), known)}{listed}')
        return self._at(Port(node, name))

    def named(self, name: str) -> Stream:
        """Name the bolt that makes this stream, in place of its automatic name."""
        if self._port.name != MAIN:
            raise mistake(f"{self._port} takes its name from {self._port.node}, and cannot have its own.")
        if name != self._port.node.name:
            self._port.node.name = free_name(self._graph, name)
        return self

    def filter(self, predicate: Expr) -> Stream:
        """Keep the rows for which `predicate` is true. Null is not true."""
        bolt = self._bolt("filter")
        typed = bolt.scope.expression(predicate)
        if not (pa.types.is_boolean(typed.type) or pa.types.is_null(typed.type)):
            raise mistake(f"{bolt.who} needs a condition, but {typed} is {typed.type}. Compare it with something.")
        return self._at(bolt.add(Where(typed), self.schema))

    def select(self, *columns: str | Expr, **named: Any) -> Stream:
        """Keep only these columns and expressions. Event time stays with the rows, even if its column goes."""
        bolt = self._bolt("select")
        if not columns and not named:
            raise mistake(f"{bolt.who} selects no column.")
        return self._project(bolt, bolt.scope.columns(columns, named), keeps_others=False)

    def with_columns(self, *columns: Expr, **named: Any) -> Stream:
        """Add columns, or replace those of the same name. Every expression sees the columns as they were."""
        bolt = self._bolt("with_columns")
        return self._project(bolt, columns_of(self.schema) | bolt.scope.columns(columns, named))

    def drop(self, *columns: str | Sequence[str]) -> Stream:
        """Keep every column but these."""
        bolt = self._bolt("select")
        gone = self._column_names(bolt, "drop()", checks.flat(columns))
        if not (kept := {name: typed for name, typed in columns_of(self._port.row_schema).items() if name not in gone}):
            raise mistake("drop() would leave no column.")
        return self._project(bolt, kept)

    def rename(self, mapping: Mapping[str, str] | Callable[[str], str]) -> Stream:
        """Give columns new names, by a mapping of old names to new ones, or by a function of each name."""
        bolt, columns = self._bolt("select"), columns_of(self._port.row_schema)
        if callable(mapping):
            mapping = {name: mapping(name) for name in columns}
        if not isinstance(mapping, Mapping):
            raise mistake(f'rename() needs a mapping such as {{"old": "new"}}, or a function, not {mapping!r}.')
        new_names = dict(zip(self._column_names(bolt, "rename()", list(mapping)), mapping.values(), strict=True))
        names = [checks.name(new_names[name], "a new name") if name in new_names else name for name in columns]
        checks.column_names([*names, *[OP] * self._port.is_updating], "rename()")
        return self._project(bolt, dict(zip(names, columns.values(), strict=True)))

    def explode(
        self, columns: str | Sequence[str], *more_columns: str, empty_as_null: bool = False, keep_nulls: bool = True
    ) -> Stream:
        """Make a row of each element of a list, or of each entry of a map. The other columns are repeated.

        By default an empty list gives no row, and a null one gives a row with a null. Several columns are exploded side
        by side, and must have equal lengths.
        """
        bolt = self._bolt("explode")
        names = tuple(dict.fromkeys(self._column_names(bolt, "explode()", checks.flat([columns, *more_columns]))))
        if not names:
            raise mistake("explode() needs the name of a column.")
        for name in names:
            if not is_list_like(type := self.schema.field(name).type):
                raise mistake(f'{bolt.who} needs a list or a map, but "{name}" is {type}.')
        spec, schema = Explode(names, bool(empty_as_null), bool(keep_nulls)).bind(self.schema)
        return self._at(bolt.add(Transform(spec), schema))

    def unnest(self, columns: str | Sequence[str], *more_columns: str) -> Stream:
        """Put a struct's fields in its place, as columns."""
        bolt, pairs = self._bolt("select"), []
        names = self._column_names(bolt, "unnest()", checks.flat([columns, *more_columns]))
        for name, typed in columns_of(self._port.row_schema).items():
            if name not in names:
                pairs.append((name, typed))
            elif pa.types.is_struct(typed.type):
                pairs += ((each, bolt.scope.expression(col(name).struct.field(each))) for each in typed.type.names)
            else:
                raise mistake(f'unnest() needs a struct, but "{name}" is {typed.type}. For a list, explode() it first.')
        checks.column_names([*(name for name, _ in pairs), *[OP] * self._port.is_updating], "unnest()")
        return self._project(bolt, dict(pairs))

    def map_batches(
        self, function: Callable[[pa.RecordBatch], Any], *, schema: pa.Schema | None = None, one_to_one: bool = True
    ) -> Stream:
        """Replace each batch with `function(batch)`, which may be called from several threads at once.

        It returns a batch, a table or a mapping of columns, in `schema` (by default the input's). Row n keeps the
        event time of row n, so to reorder rows ahead of a step that needs time is an error. With `one_to_one=False` it
        may add, drop and reorder rows, and they have no event time.
        """
        bolt = self._bolt("map_batches")
        if not callable(function):
            raise mistake(f"{bolt.who} needs a function of a record batch, not {type(function).__name__}.")
        output = self.schema if schema is None else checks.schema(schema, f"the schema of {bolt.who}")
        return self._at(bolt.add(BatchFunction(function, output, bool(one_to_one)), output))

    def apply(
        self, operator: OperatorSpec, *others: Stream, parallelism: int | None = None, device: str | None = None
    ) -> Stream:
        """Add a built-in operator that has no method of its own. It reads this stream, and then `others`."""
        if not isinstance(operator, StatelessSpec | StatefulSpec):
            raise mistake(f"apply() needs a built-in operator, not {operator!r}. For a function, use map_batches.")
        bolt = self._bolt(operator.name, parallelism, device)
        for other in others:
            checks.instance(other, Stream, f"an input of {bolt.who}")
        ports = [stream._port for stream in (self, *others)]
        with checks.reading(bolt.who, self._port):
            spec, schema = operator.bind(*(port.schema for port in ports))
        if isinstance(spec, StatefulSpec):
            for input, port in enumerate(ports):
                if spec.needs_time and spec.takes_time_from(input):
                    require_time(port, bolt.who)
            return self._at(bolt.add(Operate(spec), schema, *ports[1:]))
        if others or parallelism is not None or device is not None:
            raise mistake(f"{bolt.who} runs in its input's stage, so it takes one stream and no parallelism or device.")
        return self._at(bolt.add(Transform(spec), schema))

    def union(self, *others: Stream) -> Stream:
        """All the rows of these streams, which have the same columns in any order. If one is updating, so is this."""
        bolt = self._bolt("union")
        for other in others:
            checks.instance(other, Stream, f"an input of {bolt.who}")
            if _types(other._port.row_schema) != _types(self._port.row_schema):
                raise mistake(f"{bolt.who} needs the same columns on each side, but has\n  {self!r}\n  {other!r}")
        schema = self.schema
        if not self._port.is_updating and any(other._port.is_updating for other in others):
            schema = with_op(schema)
        return self._at(bolt.add(Union(), schema, *(other._port for other in others)))

    def as_changelog(
        self,
        key: Columns | None = None,
        deleted: str | Expr | None = None,
        *,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Read these rows as changes to a table, and return that table as an updating stream.

        Each row replaces the last with its `key`, in event order or else in the order read. Where `deleted` is true it
        removes that row. With no `key`, an `_op` column inserts and retracts whole rows.
        """
        return self._at(changes.as_changelog(self._bolt("as_changelog", parallelism, device), key, deleted))

    def key_by(
        self,
        *keys: str | Expr,
        emit: Duration | None = None,
        ttl: Duration | None = None,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> KeyedStream:
        """Group rows by these columns or expressions. The options are for the bolt that the next call adds.

        With `emit`, an `aggregate`'s changes go out only that often. With `ttl`, an `aggregate` or `top_k` with no
        window forgets a key that has had no row for that long in event time, and retracts its result.
        """
        typed = CallScope.of("key_by", self._port).columns(keys, {})
        for each in typed.values():
            checks.key(each, "key_by")
        plain = {name: _plain(each) for name, each in typed.items()}
        return KeyedStream(self, plain, emit, parallelism, device, checks.ttl(ttl, self._port))

    def window(
        self,
        window: Window,
        *,
        time: Literal["event", "processing"] = "event",
        emit: Duration | None = None,
        allowed_lateness: Duration | None = None,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> WindowedStream:
        """Group all rows into windows, with no key. The options are as after `key_by`."""
        return self.key_by().window(
            window, time=time, emit=emit, allowed_lateness=allowed_lateness, parallelism=parallelism, device=device
        )

    def aggregate(self, /, **aggregates: Expr) -> Stream:
        """Keep one row up to date with these aggregates of the whole stream, as an updating stream."""
        return self.key_by().aggregate(**aggregates)

    def join(
        self,
        other: Stream | pa.Table | pa.RecordBatch | Spout,
        on: Columns | None = None,
        how: Literal["inner", "left", "right", "full", "semi", "anti"] = "inner",
        *,
        left_on: Columns | None = None,
        right_on: Columns | None = None,
        where: Expr | None = None,
        suffix: str = "_right",
        within: Duration | None = None,
        between: tuple[Duration, Duration] | None = None,
        window: Window | None = None,
        unbounded: bool = False,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Pair each row with those of `other` that have equal keys and meet `where`. A null key matches nothing.

        `where` reads the columns of both rows by their names in the output. Like SQL's ON, it is part of the match.

        `other` may be a table to look rows up in: a pyarrow table or a data frame, a bounded spout, or a
        `KafkaSpout`, whose messages replace and delete one another by their key.

        Or it is a stream, and then two rows match only if they are at most `within` apart, or the right one is later
        by an amount `between` two durations (which may be negative), or they are in the same `window`. With none of
        these every row is kept, which on an unbounded stream needs `unbounded=True`; but a bounded stream with no event
        time serves as a table. If either stream is updating, so is the result.
        """
        bolt = self._bolt("join", parallelism, device)
        check_choice("how", how, ("inner", "left", "right", "full", "semi", "anti"))
        keys = joins.per_side(bolt.who, _ON, on, left_on, right_on)
        if keys[0] is None:
            raise mistake(f"{bolt.who} needs the keys to match: on=, or left_on= and right_on=.")
        options = {"within": within, "between": between, "window": window}
        bounds = [f"{name}=" for name, value in options.items() if value is not None]
        if len(bounds) > 1:
            raise mistake(f"{bolt.who} has {' and '.join(bounds)}. Give one.")
        if isinstance(other, Stream):
            between_us = joins.interval_us(within, between)
            return self._at(joins.streams(bolt, other._port, keys, how, suffix, between_us, window, unbounded, where))
        if not isinstance(other, Spout) and not hasattr(other, "__arrow_c_stream__"):
            raise mistake(f"{bolt.who} joins a stream, a pyarrow table or a spout, not {type(other).__name__}.")
        if bounds:
            raise mistake(
                f"{bolt.who} has {bounds[0]}, but a table has no time. Make it a stream with topology.spout()."
            )
        table = other if isinstance(other, Spout) else pa.table(other)
        return self._at(joins.lookup(bolt, table, keys, how, suffix, where))

    def join_asof(
        self,
        other: Stream,
        *,
        on: str | None = None,
        left_on: str | None = None,
        right_on: str | None = None,
        by: Columns | None = None,
        by_left: Columns | None = None,
        by_right: Columns | None = None,
        strategy: Literal["backward", "forward"] = "backward",
        tolerance: Duration | None = None,
        how: Literal["left", "inner"] = "left",
        suffix: str = "_right",
        unbounded: bool = False,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Give each row the last row of `other` that is no later, has equal keys `by`, and is within `tolerance`.

        With `strategy="forward"` it is the first that is no earlier. The search is by event time, so `on` may only
        name the column that holds it. With no `tolerance`, keys on an unbounded stream need `unbounded=True`.

        `other` may be a table that changes, with its key in `by`. Each row then gets the version in force at its time.
        """
        bolt = self._bolt("join_asof", parallelism, device)
        check_choice("how", how, ("left", "inner"))
        if not isinstance(other, Stream):
            raise mistake(
                f"{bolt.who} needs a stream with event time, not {type(other).__name__}. Make one with "
                "topology.spout(..., event_time=...)."
            )
        times = joins.per_side(bolt.who, _ON, on, left_on, right_on)
        keys = joins.per_side(bolt.who, ("by", "by_left", "by_right"), by, by_left, by_right)
        forward = check_choice("strategy", strategy, ("backward", "forward")) == "forward"
        return self._at(joins.as_of(bolt, other._port, times, keys, how, suffix, forward, tolerance, unbounded))

    def unique(
        self,
        subset: Columns | None = None,
        *,
        keep: Literal["first", "last", "any"] = "first",
        within: Duration | None = None,
        unbounded: bool = False,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> Stream:
        """Drop a row if one with the same `subset` (by default, all columns) was kept less than `within` before it.

        With no `within` each key is kept once, which on an unbounded stream needs `unbounded=True`.
        `keep="last"` gives each key's latest row so far, as an updating stream. "any" is the same as "first".
        """
        typed = CallScope.of("unique()", self._port).keys(
            "subset", self._port.row_schema.names if subset is None else subset
        )
        checks.column_names((key.name for key in typed), "unique()")
        keep_last = check_choice("keep", keep, ("first", "last", "any")) == "last"
        bolt, within_us = self._bolt("unique", parallelism, device), checks.optional_duration(within, "within")
        return self._at(sequences.unique(bolt, {key.name: key for key in typed}, keep_last, within_us, unbounded))

    def top_k(
        self,
        k: int,
        *,
        by: Columns,
        reverse: bool | Sequence[bool] = False,
        ties: bool = False,
        rank: str | None = None,
    ) -> Stream:
        """The `k` largest rows so far, as an updating stream. See `KeyedStream.top_k`."""
        return self.key_by().top_k(k, by=by, reverse=reverse, ties=ties, rank=rank)

    def nearest(
        self,
        vector: Vector,
        reference: Any,
        *,
        k: int | None = None,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        ids: str | None = None,
        reload_every: Duration | None = None,
        device: str | None = None,
    ) -> Stream:
        """Add `neighbor`, the index of the nearest row of the matrix `reference`, and its `distance`.

        With `k` it adds lists, `neighbors` and `distances`, nearest first. `metric` is "euclidean" or "cosine".
        `reference` may also be a table, whose column `ids` then takes the place of indices, or a .npy or Parquet file.
        With `reload_every`, a changed file is taken up as the job runs, and rows get a `reference_version`.
        """
        bolt = self._bolt("nearest", None, device)
        return self._at(models.nearest(bolt, vector, reference, k, metric, ids, reload_every))

    def kmeans(
        self,
        vector: Vector,
        centers: Any,
        *,
        every: Duration,
        half_life: Duration | None = None,
        output: Literal["rows", "centers"] = "rows",
        device: str | None = None,
    ) -> Stream:
        """Add each row's `cluster` and its `distance` from the centre. The centres start as the rows of `centers`.

        They move at the end of each period of `every` in event time. With `half_life`, earlier rows count for less.
        `output="centers"` gives the centres after each move, in place of the rows.
        """
        return self._at(models.kmeans(self._bolt("kmeans", None, device), vector, centers, every, half_life, output))

    def score(
        self,
        model: str | os.PathLike[str] | bytes | Callable[..., Any],
        features: Vector | Mapping[str, Vector],
        *,
        schema: pa.Schema | None = None,
        batch_rows: int = 8192,
        max_wait: Duration | None = None,
        reload_every: Duration | None = None,
        parallelism: int = 1,
        device: str | None = None,
    ) -> Stream:
        """Add a model's outputs to each row. `features` is its input, or a mapping of its inputs by name.

        `model` is an ONNX file, a function of a matrix, or a class whose one instance in each worker is such a
        function. It gets `batch_rows` rows at a time, or fewer after `max_wait` (a quarter of `latency`). `schema`
        has the columns that it adds: by default an ONNX model's outputs, or a float `score`. With `reload_every`, a
        changed ONNX file is taken up as the job runs, and rows get a `model_version`.
        """
        bolt = self._bolt("score", parallelism, device)
        return self._at(models.score(bolt, model, features, schema, batch_rows, max_wait, reload_every))

    def sink(self, name: str, sink: Sink, *, parallelism: int | None = None) -> Output:
        """Write every row to `sink`. What it returns has the rows that the sink's server refuses, as `.rejected`.

        A sink that can run as several tasks has `parallelism` of them, and then keeps order only within a key. By
        default it has one task in one process, and on a cluster as many as keep each sender's rows in order.
        """
        who = f'sink "{free_name(self._graph, name)}"'
        checks.instance(sink, Sink, who)
        checks.plain_methods(sink, Sink, who)
        for node in self._graph.nodes:
            if isinstance(node.step, Write) and node.step.sink is sink:
                raise mistake(f"{who} is the same object as {node}. Give each its own, or join them with union().")
        check_choice("changelog_mode", sink.changelog_mode, ("append", "retract", "upsert"))
        port, upserts = self._port, self._port.is_updating and sink.changelog_mode == "upsert"
        try:
            sink.check(self.schema)
            key = give_key(sink, port) if upserts else ()
            if upserts and not (keeps_keys_in_order(port) and {*(known_key(port) or ())} <= {*key}):
                port = sequences.one_row_per_key(BoltBuilder(self._graph, port, f"{name}-by-key"), key)
            grouping, why_one_task = sink_grouping(sink, port)
        except TopologyError as error:
            raise mistake(f"{who}: {str(error).rsplit(chr(10) + '  ', 1)[0]}") from None
        most = checks.most_keyed_tasks(self._graph) if grouping.keys else MOST_TASKS
        tasks = checks.optional_count(parallelism, "parallelism", most)
        if why_one_task and tasks not in (None, 1):
            raise mistake(f"{who} cannot have parallelism={tasks}, since {why_one_task}.")
        step = Write(sink, checks.optional_duration(sink.tick_every, "tick_every"), upserts, why_one_task)
        edge, schemas = Edge(port, None if why_one_task else grouping), {REJECTED: with_reason(port.schema)}
        return Output(self._at(Port(add_node(self._graph, name, step, [edge], schemas, tasks).node, REJECTED)))

    def batches(self, **options: Any) -> Generator[pa.RecordBatch, None, None]:
        """Run the topology, its sinks too, and yield this stream's rows. `options` are those of `Topology.start`.

        The job starts at the first `next`, waits while the loop is slow, and is stopped when the loop is left.
        """
        return self._run("batches()", self._graph, options)

    def head(self, n: int = 5, *, timeout: Duration | None = None, **options: Any) -> pa.Table:
        """Run the steps that make this stream until it has `n` rows, or for `timeout` at most. No sink is run.

        An updating stream that ends is run to its end, and gives rows that are left. One that does not gives changes.
        """
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 0:
            raise mistake(f"head() needs a whole number of rows, not {n!r}.")
        timeout_us = checks.optional_duration(timeout, "timeout")
        settles, graph = self._port.is_updating and self._port.time.bounded, self._part("head()")
        seconds = math.inf if timeout_us is None else timeout_us / SECOND_US
        batches = self._run("head()", graph, options, seconds, is_sample=True)
        rows = exploring.first_rows(batches, self.schema, math.inf if settles else int(n))
        return rows_left(rows).slice(0, n) if settles else rows

    def collect(self, **options: Any) -> pa.Table:
        """Run the steps that make this stream to its end, and return its rows. No sink is run.

        An updating stream gives the rows that are left, with no `_op`. `options` are those of `Topology.start`.
        """
        if not self._port.time.bounded:
            raise mistake(f"collect() would never return, since {self._port} has no end. Use head() or batches().")
        rows = exploring.first_rows(self._run("collect()", self._part("collect()"), options), self.schema, math.inf)
        return rows_left(rows) if self._port.is_updating else rows

    def shuffle_grouping(self) -> Input:
        """Spread rows evenly."""
        return self._grouped(Grouping("shuffle"))

    def local_or_shuffle_grouping(self) -> Input:
        """Spread rows evenly over the tasks in the sender's process, or over all if there are none there."""
        return self._grouped(Grouping("local_or_shuffle"))

    def fields_grouping(self, *fields: str) -> Input:
        """Send all rows with the same values in these columns to the same task."""
        return self._by_key("fields", fields)

    def partial_key_grouping(self, *fields: str) -> Input:
        """Share each key's rows between two tasks, by load, so that a hot key does not swamp one."""
        return self._by_key("partial_key", fields)

    def all_grouping(self) -> Input:
        """Send every row to every task."""
        return self._grouped(Grouping("all"))

    def global_grouping(self) -> Input:
        """Send every row to task 0."""
        return self._grouped(Grouping("global"))

    def direct_grouping(self) -> Input:
        """Let the sending bolt choose, with `emit(..., task=)`."""
        if not isinstance(self._port.node.step, Process):
            raise mistake(f"direct_grouping() needs a Bolt that emits with task=, which {self._port.node} is not.")
        return self._grouped(Grouping("direct"))

    def custom_grouping(self, choose: Callable[[pa.RecordBatch, int], Any]) -> Input:
        """`choose(batch, tasks)` returns each row's task. It may be called from several threads at once."""
        if not callable(choose):
            raise mistake(f"custom_grouping() needs a function of a batch and a count, not {type(choose).__name__}.")
        return self._grouped(Grouping("custom", choose=choose))

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_verb(self, name, f"a stream has no .{name}.")

    def _part(self, who: str) -> Graph:
        return exploring.leading_to(self._graph, self._port, who)

    def _run(
        self, who: str, graph: Graph, options: Mapping[str, Any], seconds: float = math.inf, *, is_sample: bool = False
    ) -> Generator[pa.RecordBatch, None, None]:
        if options.get("checkpoint") is not None:
            raise mistake(f"{who} takes no checkpoint=, since it cannot know what its caller has kept. Use a sink.")
        topology, sink = copy.copy(self._topology), exploring.QueueSink()
        topology._graph = exploring.with_sink(graph, self._port, sink, is_sample=is_sample)
        return exploring.iterate(lambda: topology.start(**options), sink, seconds)

    def _grouped(self, grouping: Grouping) -> Input:
        return Input(Edge(self._port, grouping))

    def _by_key(self, kind: Kind, fields: tuple[str, ...]) -> Input:
        who, names = f"{kind}_grouping", checks.flat(fields)
        if not names or not all(isinstance(name, str) for name in names):
            raise mistake(f"{who}() needs the names of one or more columns.")
        keys = list(map(CallScope.of(who, self._port).expression, names))
        for typed in keys:
            checks.key(typed, who)
        paths = tuple(typed.path for typed in keys if typed.path)
        return self._grouped(Grouping(kind, paths, tuple(typed.type for typed in keys)))

    def _bolt(self, kind: str, parallelism: int | None = None, device: str | None = None) -> BoltBuilder:
        return BoltBuilder(self._graph, self._port, automatic_name(self._graph, kind), parallelism, device)

    def _at(self, port: Port) -> Stream:
        return Stream(self._topology, port)

    def _column_names(self, bolt: BoltBuilder, who: str, given: Sequence[Any]) -> list[str]:
        """Return the names of these top-level columns, which `who` is to change."""
        paths = [typed.path for typed in map(replace(bolt.scope, who=who).expression, given)]
        for each, path in zip(given, paths, strict=True):
            if path is None or len(path) > 1:
                raise mistake(f"{who} takes the names of whole columns, not {each!r}. Use select().")
            if path == (OP,) and self._port.is_updating:
                raise mistake(f'{who} cannot change "{OP}", which says what each row of an updating stream does.')
        return [path[0] for path in paths if path]

    def _project(self, bolt: BoltBuilder, columns: dict[str, Typed], *, keeps_others: bool = True) -> Stream:
        if self._port.is_updating:
            columns.setdefault(OP, bolt.scope.expression(OP))
        return self._at(bolt.add(Select(columns, keeps_others), schema_of(columns)))


class KeyedStream:
    """A stream with its keys, as `Stream.key_by` returns it. The next call adds the bolt."""

    def __init__(
        self,
        stream: Stream,
        keys: Mapping[str, Typed],
        emit: Duration | None,
        parallelism: int | None,
        device: str | None,
        ttl_us: int | None = None,
    ) -> None:
        self._stream = stream
        self._keys = keys
        self._ttl_us = ttl_us
        self._emit_us = checks.optional_duration(emit, "emit")
        most = checks.most_keyed_tasks(stream._graph) if keys else 1
        self._parallelism = checks.optional_count(parallelism, "parallelism", most)
        if device is not None:
            check_device_name(device)
        self._device = device

    def window(
        self,
        window: Window,
        *,
        time: Literal["event", "processing"] = "event",
        emit: Duration | None = None,
        allowed_lateness: Duration | None = None,
        parallelism: int | None = None,
        device: str | None = None,
    ) -> WindowedStream:
        """Group each key's rows by their event time, or with `time="processing"` by the clock as they arrive.

        With `emit`, results go out that often while the window is open. With `allowed_lateness`, late rows correct a
        result for that long after its window's end. Either gives an updating stream. `parallelism` and `device` are
        for the bolt that the next call adds.
        """
        if not isinstance(window, Window):
            raise mistake(f'window() needs a window such as sg.tumbling("10s"), not {window!r}.')
        self._refuse_ttl("A window forgets its keys as it closes")
        if time not in ("event", "processing"):
            raise mistake(f'time={time!r} must be "event" or "processing". The column is named by event_time=.')
        if time == "event":
            require_time(self._stream._port)
        keyed = KeyedStream(self._stream, self._keys, emit, parallelism, device)
        lateness_us = checks.optional_duration(allowed_lateness, "allowed_lateness", allow_zero=True) or None
        trigger = Trigger(window, time == "processing", keyed._emit_us or self._emit_us, lateness_us=lateness_us)
        if lateness_us is not None and trigger.processing:
            raise mistake('allowed_lateness= is for event time. With time="processing", no row is ever late.')
        if window._kind == "cumulating" and trigger != Trigger(window):
            raise mistake(f"{window} goes by event time, and takes neither emit= nor allowed_lateness=.")
        if lateness_us is not None and window._kind == "count":
            raise mistake(
                f"allowed_lateness= cannot correct {window}, since a late row would shift every later window of its "
                "key. To wait longer for rows, raise the spout's max_delay."
            )
        if trigger.emit_us is not None and window._kind != "fixed":
            raise mistake(f"emit= needs windows whose bounds are known as they open, and those of {window} are not.")
        keyed._parallelism, keyed._device = keyed._parallelism or self._parallelism, device or self._device
        return WindowedStream(keyed, trigger)

    def aggregate(self, /, **aggregates: Expr) -> Stream:
        """Keep a row for each key up to date, as an updating stream: the keys, then these, then `_op`.

        Every key is kept until the stream ends. Where new keys keep coming, use `key_by(..., ttl=)` or a window.
        """
        trigger = Trigger(None, emit_us=self._emit_us, ttl_us=self._ttl_us)
        return self._stream._at(aggregate(self._bolt("aggregate"), self._keys, trigger, aggregates))

    def top_k(
        self,
        k: int,
        *,
        by: Columns,
        reverse: bool | Sequence[bool] = False,
        ties: bool = False,
        rank: str | None = None,
    ) -> Stream:
        """Each key's `k` largest rows so far, or its smallest if `reverse`, as an updating stream. Nulls come last.

        Of rows that are equal in `by` the earlier wins, unless `ties`: then they share a rank, and all get in.
        `rank` names a new column for each row's rank, from 1.
        """
        self._refuse_emit()
        bolt = self._bolt("top_k")
        return self._stream._at(sequences.top_k(bolt, self._keys, k, by, reverse, ties, rank, ttl_us=self._ttl_us))

    def in_order(self, *, forget_after: Duration | None = None, unbounded: bool = False) -> OrderedStream:
        """Take each key's rows in event order, for a `with_columns` that looks back over them, or to `match` a pattern.

        A key starts afresh after a silence of `forget_after`. On an unbounded stream, features that count rows need
        that or `unbounded=True`.
        """
        self._refuse_emit()
        self._refuse_ttl("Here, use forget_after=")
        return OrderedStream(self, checks.optional_duration(forget_after, "forget_after"), unbounded)

    def anomaly_score(
        self,
        value: str | Expr,
        window_size: int | Duration,
        *,
        min_samples: int | None = None,
        forget_after: Duration | None = None,
        unbounded: bool = False,
    ) -> Stream:
        """Add `anomaly_score`: how many standard deviations `value` is from the mean of its key's earlier rows.

        Those are the `window_size` rows, or that much time, up to the row before. The score is null until there are
        `min_samples` values. The other arguments are those of `in_order`.
        """
        score = models.anomaly_score(self._stream._port, value, window_size, min_samples)
        return self.in_order(forget_after=forget_after, unbounded=unbounded).with_columns(anomaly_score=score)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            problem = f"key_by() is followed by .window(...).aggregate(...) or the like, not by .{name}."
            raise no_such_verb(self, name, problem)

    def _bolt(self, kind: str) -> BoltBuilder:
        return self._stream._bolt(kind, self._parallelism, self._device)

    def _refuse_ttl(self, instead: str) -> None:
        if self._ttl_us is not None:
            raise mistake(f"key_by(ttl=) is for aggregate() and top_k() with no window. {instead}.")

    def _refuse_emit(self) -> None:
        if self._emit_us is not None:
            raise mistake("key_by(emit=) is for aggregate(). This bolt emits each change as it happens.")


class WindowedStream:
    """A keyed stream with its window, as `window` returns it. The next call adds the bolt."""

    def __init__(self, keyed: KeyedStream, trigger: Trigger) -> None:
        self._keyed = keyed
        self._stream = keyed._stream
        self._trigger = trigger

    def aggregate(self, /, **aggregates: Expr) -> Stream:
        """Give a row for each window and key as the window closes: its bounds, the keys, then these."""
        return self._stream._at(aggregate(self._keyed._bolt("aggregate"), self._keyed._keys, self._trigger, aggregates))

    def top_k(
        self,
        k: int,
        *,
        by: Columns,
        reverse: bool | Sequence[bool] = False,
        ties: bool = False,
        rank: str | None = None,
    ) -> Stream:
        """The `k` largest rows of each window and key, as the window closes. See `KeyedStream.top_k`."""
        keyed, window = self._keyed, self._trigger.window
        if self._trigger != Trigger(window, lateness_us=self._trigger.lateness_us):
            raise mistake("top_k() needs a window of event time, with no emit=.")
        return self._stream._at(
            sequences.top_k(
                keyed._bolt("top_k"),
                keyed._keys,
                k,
                by,
                reverse,
                ties,
                rank,
                window,
                lateness_us=self._trigger.lateness_us,
            )
        )

    def bolt(self, name: str, bolt: Bolt, *, parallelism: int = 1) -> Stream:
        """Call `bolt.process` once for each window and key as the window closes, with all its rows in order.

        The batch has `window_start`, `window_end` and the stream's columns. What it emits has the window's time.
        """
        graph = self._stream._graph
        who = f'bolt "{free_name(graph, name)}"'
        checks.instance(bolt, Bolt, who)
        checks.plain_methods(bolt, Bolt, who)
        if self._trigger.updating:
            raise mistake(
                f"{who} gets each window once, as it closes, so the window cannot have emit= or allowed_lateness=."
            )
        checks.column_names([START, END, *self._stream.schema.names], f"the input of {who}")
        gatherer = replace(self._keyed._bolt("windows"), name=free_name(graph, f"{name}-windows"))
        windows = whole_windows(gatherer, self._keyed._keys, self._trigger, who)
        given = pa.schema([*list(windows.schema)[:2], *windows.schema.field(ROWS).type.value_type])
        schemas = {MAIN: given if bolt.schema is None else checks.schema(bolt.schema, f"the schema of {who}")}
        schemas |= checks.outputs(bolt, who)
        step = Process(WindowBolt(bolt, given, schemas), checks.optional_duration(bolt.tick_every, "tick_every"))
        edge, tasks = Edge(windows, Grouping("shuffle")), checks.count(parallelism, "parallelism")
        return self._stream._at(add_node(graph, name, step, [edge], schemas, tasks))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_verb(self, name, f"window() is followed by .aggregate(...) or the like, not by .{name}.")


class OrderedStream:
    """A keyed stream whose rows are taken in event order, as `in_order` returns it. The next call adds the bolt."""

    def __init__(self, keyed: KeyedStream, forget_us: int | None, unbounded: bool) -> None:
        self._keyed = keyed
        self._forget_us = forget_us
        self._unbounded = unbounded

    def with_columns(self, /, *columns: Expr, **named: Any) -> Stream:
        """Add columns, or replace those of the same name. They may use `shift`, `rolling_*` and `ewm_mean`."""
        bolt, keys = self._keyed._bolt("rolling"), self._keyed._keys
        port = sequences.rolling(bolt, keys, checks.flat(columns), named, self._forget_us, self._unbounded)
        return self._keyed._stream._at(port)

    def match(self, pattern: str, *, within: Duration | None = None, skip: str = "past last row") -> PatternStream:
        """Find runs of each key's rows that match a pattern of variables, such as "start down+ up" or "a NOT b".

        A match's rows span less than `within`. `skip` says where the search goes on after a match: "past last row",
        "to next row", "to first VARIABLE" or "to last VARIABLE".
        """
        within_us = checks.optional_duration(within, "within")
        return PatternStream(self, patterns.parse(pattern, skip, within_us, self._forget_us), {})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_verb(self, name, f"in_order() is followed by .with_columns() or .match(), not by .{name}.")


class PatternStream:
    """An ordered stream with its pattern, as `match` returns it. `measures` adds the bolt.

    In its expressions `col("down.price")` is the price in the last row that the variable `down` has taken.
    """

    def __init__(self, ordered: OrderedStream, pattern: Pattern, conditions: Mapping[str, Expr]) -> None:
        self._ordered = ordered
        self._pattern = pattern
        self._conditions = conditions

    def define(self, /, **conditions: Expr) -> PatternStream:
        """Say which rows each variable may take. A variable with no condition takes any row."""
        patterns.check_defined(self._pattern, list(conditions))
        return PatternStream(self._ordered, self._pattern, {**self._conditions, **conditions})

    def measures(self, /, **measures: Any) -> Stream:
        """Give a row for each match: the keys, then these. They may have `first`, `last`, `shift` and aggregates."""
        keyed, unbounded = self._ordered._keyed, self._ordered._unbounded
        port = patterns.match(keyed._bolt("match"), keyed._keys, self._pattern, self._conditions, measures, unbounded)
        return keyed._stream._at(port)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_verb(self, name, f"match() is followed by .define(...).measures(...), not by .{name}.")


def _plain(key: Typed) -> Typed:
    """A dictionary key comes out decoded, which is how tables and checkpoints hold it."""
    return replace(key, type=decoded(key.type))


def _types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in schema}
