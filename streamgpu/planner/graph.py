"""A plan as a graph: each `Node` holds a step, its inputs, and what is known of its output.

The DSL builds a graph of the steps in `logical.py`, and the rules in `rules/` return new graphs. Every node comes after
its inputs.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pyarrow as pa

from streamgpu.columns.batch import OP, Path
from streamgpu.core.groupings import Grouping
from streamgpu.core.location import Location
from streamgpu.expr.program import Filter
from streamgpu.expr.resolve import Typed
from streamgpu.expr.types import Family, family_of
from streamgpu.operators.join.versions import TableVersions
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.logical import (
    Aggregate,
    LookupJoin,
    Operate,
    PatternMatch,
    Process,
    Read,
    RegularJoin,
    Relational,
    RollingFeatures,
    Step,
    Transform,
    UpdatingJoin,
    Where,
    Write,
)

LATE, REJECTED = "late", "rejected"
INPUT = "_input"
"""In the `.late` stream of a bolt with several inputs: the name of the stream that a row came from."""
REJECTED_SCHEMA = pa.schema({"payload": pa.binary(), "origin": pa.string(), "reason": pa.string()})


@dataclass(frozen=True)
class TimeAttribute:
    """What is known of a stream's event time, and of its end."""

    lost_at: "Port | None" = None
    """A stream upstream, or this one, that has no event time or a watermark that never moves. None if all is well."""
    columns: frozenset[Path] = frozenset()
    """The columns that are known to hold the event time."""
    bounded: bool = True
    """Whether every spout that leads to the stream ends."""
    is_table: bool = False
    """Whether the stream ends, and has neither event time nor any watermark before its end."""
    stamped: bool = False
    """Whether its rows have event times, which a retraction repeats, even if it has no watermark that moves."""
    revised: bool = False
    """Whether it is updating, and a row may change however far the watermark has passed it, as a table's rows do.

    A step that reads such a stream cannot close a window or forget a row by time, and is given no `LATENESS`.
    """


@dataclass(frozen=True)
class LateStream:
    """The side output for the late rows that a bolt leaves out. It has the columns of all the bolt's inputs."""

    port: str
    schema: pa.Schema
    sources: tuple[Mapping[str, str], ...]
    """For each input: the input's name for each column of `schema` that it has."""

    @staticmethod
    def of(port: str, inputs: Sequence[pa.Schema]) -> "LateStream":
        """Inputs share a column of the same name and type. A column of another type gets a suffix, as in a join."""
        types: dict[str, pa.DataType] = {INPUT: pa.string()} if len(inputs) > 1 else {}
        sources: list[dict[str, str]] = []
        for schema in inputs:
            sources.append({})
            for column in schema:
                name = column.name
                while (
                    name in sources[-1]
                    or (name == INPUT and len(inputs) > 1)
                    or types.setdefault(name, column.type) != column.type
                ):
                    name += "_right"
                sources[-1][name] = column.name
        return LateStream(port, pa.schema(sorted(types.items(), key=lambda each: each[0] == INPUT)), tuple(sources))


@dataclass(eq=False)
class Node:
    """A spout, bolt or sink in a plan, with the line of the user's code that added it."""

    name: str
    step: Step
    where: Location
    inputs: tuple["Edge", ...]
    schemas: Mapping[str, pa.Schema]
    """The schema of each output, by the output's name."""
    parallelism: int | None = None
    device: str | None = None
    update_key: tuple[str, ...] | None = None
    """If the main output is updating: the columns that identify a row. `changelog.py` derives it."""
    time: TimeAttribute = field(default_factory=TimeAttribute)
    """`event_time.py` derives it."""
    unused: bool = False
    """Set by `prune_nodes` if nothing reads the node, which then does not run."""
    needs: Mapping[str, frozenset[Path]] = field(default_factory=dict)
    """Set by `prune_columns`: what is read of each output."""

    @property
    def is_stateful(self) -> bool:
        """Whether it is a built-in bolt that keeps rows or groups between batches, and so heads a stage."""
        if isinstance(self.step, LookupJoin):
            return not self.step.is_row_wise(self.parallelism, self.device)
        return isinstance(self.step, Relational | Operate)

    @functools.cached_property
    def late(self) -> LateStream | None:
        """None for a kind of step that never leaves a row out. A spout's late rows are among its `schemas`."""
        if not (self.is_stateful or isinstance(self.step, Process)):
            return None
        port = LATE if LATE not in self.schemas else "left out"  # A user's bolt may have an output of that name.
        return LateStream.of(port, [edge.source.schema for edge in self.inputs])

    @property
    def timed_inputs(self) -> list["Edge"]:
        """The inputs from which the output takes its event time and watermark."""
        match self.step:
            case Operate(spec):
                return [edge for input, edge in enumerate(self.inputs) if spec.takes_time_from(input)]
            case Aggregate(trigger) if trigger.processing:
                return []
            case RollingFeatures(order=order) | PatternMatch(order=order) if order.processing:
                return []
            case RegularJoin(right_is_table=True):
                return [self.inputs[0]]
            case UpdatingJoin(between_us=None, window=None, time_from=inputs):
                return [self.inputs[input] for input in inputs]
        return list(self.inputs)

    @property
    def kind(self) -> str:
        return "spout" if isinstance(self.step, Read) else "sink" if isinstance(self.step, Write) else "bolt"

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'


@dataclass(frozen=True)
class Port:
    """One output of a node: a stream."""

    node: Node
    name: str = MAIN

    @property
    def schema(self) -> pa.Schema:
        late = self.node.late
        return late.schema if late is not None and self.name == late.port else self.node.schemas[self.name]

    @property
    def is_set_aside(self) -> bool:
        """Whether it is a `.late` or `.rejected` stream, whose rows have no event time."""
        return self.name != MAIN and (isinstance(self.node.step, Read | Write) or self.name not in self.node.schemas)

    @property
    def time(self) -> TimeAttribute:
        if self.is_set_aside:
            return replace(self.node.time, lost_at=self, columns=frozenset(), stamped=False, revised=False)
        return self.node.time if self.name == MAIN else replace(self.node.time, revised=False)

    @property
    def has_time(self) -> bool:
        """Whether its rows have event time, and it has a watermark that moves or an end."""
        return self.time.lost_at is None

    @property
    def update_key(self) -> tuple[str, ...] | None:
        return self.node.update_key if self.name == MAIN else None

    @property
    def is_updating(self) -> bool:
        return self.update_key is not None

    @property
    def row_schema(self) -> pa.Schema:
        """The columns that built-in operators get: all but an updating stream's `_op`."""
        return pa.schema(field for field in self.schema if field.name != OP or not self.is_updating)

    @property
    def changelog(self) -> Literal["append", "updating", "undeclared"]:
        """An "undeclared" stream has an `_op` column that no updating bolt made, and that no filter has looked at."""
        if self.is_updating:
            return "updating"
        step = self.node.step
        if OP not in self.schema.names or family_of(self.schema.field(OP).type) is not Family.TEXT:
            return "append"
        if isinstance(step, Where) and (OP,) in step.predicate.paths:
            return "append"
        inherited = [edge.source.changelog for edge in self.node.inputs if OP in edge.source.schema.names]
        return "undeclared" if not inherited or isinstance(step, Process) or "undeclared" in inherited else "append"

    @property
    def needs(self) -> frozenset[Path]:
        """What later steps read. A path stands for all that lies beneath it, and hidden columns are listed too."""
        return self.node.needs.get(self.name, frozenset())

    @property
    def label(self) -> str:
        return f"{self.node.name}.{self.name}" if self.name else self.node.name

    def __str__(self) -> str:
        return f'stream "{self.label}"' if self.name else str(self.node)


@dataclass(frozen=True)
class Edge:
    """One input of a node."""

    source: Port
    grouping: Grouping | None = None
    """None leaves the choice to the planner."""
    filters: tuple[Filter, ...] = ()
    """Set by `push_filters`: filters from further downstream, which the sender applies."""
    fused: bool = False
    """Set by `fuse_expressions` if the expressions at both ends are to run as one program."""


@dataclass
class Graph:
    """A topology's nodes and settings."""

    name: str
    latency_us: int
    key_groups: int
    memory_limit_bytes: int | None
    nodes: list[Node] = field(default_factory=list)
    priority: str = "normal"
    share: float | None = None
    step_prefix: str = ""
    """Starts the automatic names of the steps that are being added, while those are a named query's."""

    @property
    def used_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not node.unused]

    @property
    def unread_nodes(self) -> list[Node]:
        """The unused nodes, less those whose work an as-of join repeats."""
        specs = (node.step.spec for node in self.used_nodes if isinstance(node.step, Transform))
        repeated = {name for spec in specs if isinstance(spec, TableVersions) for name in spec.stands_for}
        return [node for node in self.nodes if node.unused and node.name not in repeated]

    def map_nodes(self, change: Callable[[Node], Node]) -> "Graph":
        """Return a new graph that has `change(node)` in place of each node, wired to the new nodes."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            changed = change(node)
            inputs = (replace(edge, source=Port(copies[edge.source.node], edge.source.name)) for edge in changed.inputs)
            copies[node] = replace(changed, inputs=tuple(inputs))
        return replace(self, nodes=list(copies.values()))

    def upstream(self, ends: Iterable[Node]) -> set[Node]:
        """Return these nodes, and all that lead to them."""
        reached = set(ends)
        for node in reversed(self.nodes):
            if node in reached:
                reached.update(edge.source.node for edge in node.inputs)
        return reached

    def downstream(self, start: Node) -> set[Node]:
        """Return the nodes that `start` leads to."""
        reached = {start}
        for node in self.nodes:
            if any(edge.source.node in reached for edge in node.inputs):
                reached.add(node)
        return reached - {start}

    def timed_by(self, spout: Node) -> set[Node]:
        """Return the spout, and the nodes whose watermark depends on the spout's."""
        reached = {spout}
        for node in self.nodes:
            if any(edge.source.node in reached and not edge.source.is_set_aside for edge in node.timed_inputs):
                reached.add(node)
        return reached


def schema_of(columns: Mapping[str, Typed]) -> pa.Schema:
    return pa.schema({name: typed.type for name, typed in columns.items()})


def with_reason(rows: pa.Schema) -> pa.Schema:
    """Return the schema of a sink's `.rejected` stream. The last column is "reason", after a `_` if that is taken."""
    name = "reason"
    while name in rows.names:
        name = "_" + name
    return rows.append(pa.field(name, pa.string()))


def with_op(rows: pa.Schema) -> pa.Schema:
    """Return the schema of an updating stream of these rows."""
    return rows.append(pa.field(OP, pa.string()))
