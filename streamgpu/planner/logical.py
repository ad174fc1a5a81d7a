"""The steps of a logical plan. Each node of a `Graph` holds one.

A step is plain data. A relational step (a join, an aggregate, top-N, deduplication or rolling features) says what to
compute, and not how: the DSL builds it, and a rule in `rules/operators.py` replaces it with the operator that runs it.
Every expression here is resolved against the schema of the input that it reads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from streamgpu.core.bolt import Bolt
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Spout
from streamgpu.expr.features import Feature
from streamgpu.expr.resolve import Typed
from streamgpu.operators.aggregate.functions import AggregateFunction
from streamgpu.operators.aggregate.spec import Trigger
from streamgpu.operators.buffering.columns import EVENT_ORDER, RowOrder
from streamgpu.operators.changes.upserts import PartialRows
from streamgpu.operators.event_time import EventTime
from streamgpu.operators.join.base import How
from streamgpu.operators.join.condition import JoinCondition
from streamgpu.operators.patterns.references import Conditions, Measures
from streamgpu.operators.patterns.syntax import Pattern
from streamgpu.operators.python.device_bolt import DeviceBolt
from streamgpu.operators.spec import StatefulSpec, StatelessSpec
from streamgpu.operators.stateless import BatchFunction
from streamgpu.operators.windows import Window


@dataclass(frozen=True)
class Read:
    """A source: a spout, and how its rows get their event time."""

    spout: Spout
    time: EventTime | None
    stops_at_mass_loss: bool = True
    written_whole: bool = False
    """Set by `prune_nodes` if a sink would write any column that the spout had."""


@dataclass(frozen=True)
class Write:
    """A sink."""

    sink: Sink
    tick_us: int | None
    upserts: bool = False
    """Whether the sink applies an updating stream's changes by their key."""
    why_one_task: str | None = "a sink has one task"
    """None if it can run as several tasks."""
    is_sample: bool = False
    """Whether it only shows some rows, so that a column which inference missed is no loss."""


@dataclass(frozen=True)
class Process:
    """A user's bolt."""

    bolt: Bolt
    tick_us: int | None
    needs_one_task: bool = False
    """Set by `protect_sink_keys` if more tasks would put the changes to an upsert sink's key out of order."""

    @property
    def on_device(self) -> bool:
        return isinstance(self.bolt, DeviceBolt)


@dataclass(frozen=True)
class Where:
    """A filter."""

    predicate: Typed
    pushed: bool = False
    """Whether `push_filters` has put the predicate on edges upstream, which leaves this step nothing to do."""


@dataclass(frozen=True)
class Select:
    """A projection."""

    columns: Mapping[str, Typed]
    keeps_others: bool = False
    """Whether it would pass on any further column of its input, as `with_columns` does and `select` does not."""


@dataclass(frozen=True)
class Union:
    """All the rows of several inputs that have the same columns."""


@dataclass(frozen=True)
class JoinKey:
    """The columns that tell the rows of a join's updating output apart."""

    columns: tuple[str, ...]
    in_order: bool
    """Whether a key's old row is always retracted before its new row is inserted."""


@dataclass(frozen=True)
class EquiJoin:
    """The base of every join. Rows match on equal keys and the `condition`. The left columns come before the right."""

    how: How
    left_keys: Sequence[Typed]
    right_keys: Sequence[Typed]
    left_columns: Mapping[str, Typed]
    right_columns: Mapping[str, Typed]
    """By their names in the output."""
    condition: JoinCondition | None
    key: JoinKey | None = field(default=None, kw_only=True)
    """Set by `derive_join_key` if the output is updating, and has a key."""


@dataclass(frozen=True)
class LookupJoin(EquiJoin):
    """A join of a stream to a table that each run reads afresh. The table is not an input of the node."""

    table: Spout
    primary_key: Typed | None
    """The column by which the table's records replace one another, if they do."""
    unique_keys: bool
    """Whether the table is in memory, and no row of the stream can have two results."""

    def is_row_wise(self, parallelism: int | None, device: str | None) -> bool:
        """Whether it acts like a projection: a row has one match at most, and need not leave its task to find it."""
        return self.unique_keys and parallelism is None and device is None


@dataclass(frozen=True)
class IntervalJoin(EquiJoin):
    """A join of two streams whose rows match only if they are close in event time."""

    between_us: tuple[int, int]
    """The least and the most by which a right row may be later than a left row."""


@dataclass(frozen=True)
class WindowJoin(EquiJoin):
    """A join of two streams whose rows match only within the same window."""

    window: Window
    adds_bounds: bool


@dataclass(frozen=True)
class AsOfJoin(EquiJoin):
    """A join that gives each left row the nearest right row in event time: the last before it, or the first after."""

    forward: bool
    tolerance_us: int | None


@dataclass(frozen=True)
class RegularJoin(EquiJoin):
    """A join of two streams with no bound in time."""

    right_is_table: bool
    """Whether the right stream ends and has no event time, so that the output keeps the left stream's time."""


@dataclass(frozen=True)
class UpdatingJoin(EquiJoin):
    """A join of two streams that retracts its results as they change. It may have a bound in time."""

    between_us: tuple[int, int] | None
    window: Window | None
    adds_bounds: bool
    closes: bool
    """Whether it has a bound, and no input's rows change behind the watermark, so that its own do not."""
    time_from: tuple[int, ...]
    """The inputs whose times a result takes the later of."""


@dataclass(frozen=True)
class Aggregate:
    """An aggregation by key, in windows or over the whole stream."""

    trigger: Trigger
    keys: Mapping[str, Typed]
    functions: Sequence[AggregateFunction]
    row_count: AggregateFunction
    """Counts a group's rows, less its retractions."""
    results: Mapping[str, Typed]
    """The output's columns, from the window's bounds, the keys and the functions."""


@dataclass(frozen=True)
class TopN:
    """The `k` best rows of each key, in each window or so far."""

    keys: Mapping[str, Typed]
    columns: Mapping[str, Typed]
    """The input's columns, and the computed keys."""
    k: int
    by: Sequence[Typed]
    """With none, the latest rows are the best."""
    reverse: Sequence[bool]
    ties: bool
    rank: str | None
    window: Window | None
    adds_bounds: bool
    ttl_us: int | None
    keeps_first: bool = False
    """With no `by`: whether the earliest rows are the best instead."""
    lateness_us: int | None = None
    """How long late rows may correct a window."""


@dataclass(frozen=True)
class Deduplicate:
    """The first row of each key, for ever or in each span of `within_us`."""

    keys: Mapping[str, Typed]
    within_us: int | None


@dataclass(frozen=True)
class RollingFeatures:
    """Columns that look back over each key's earlier rows, like SQL's OVER."""

    keys: Mapping[str, Typed]
    features: Mapping[str, Feature]
    results: Mapping[str, Typed]
    """The output's columns, from the input's columns and the features."""
    forget_us: int | None
    order: RowOrder = EVENT_ORDER


@dataclass(frozen=True)
class PatternMatch:
    """A row for each run of a key's rows that matches a pattern, like SQL's MATCH_RECOGNIZE."""

    keys: Mapping[str, Typed]
    pattern: Pattern
    conditions: Conditions
    measures: Measures
    order: RowOrder = EVENT_ORDER


@dataclass(frozen=True)
class ApplyChanges:
    """The start of an updating stream: rows that describe changes are applied to a table, whose changes go on."""

    columns: Mapping[str, Typed]
    """The table's columns."""
    key: tuple[str, ...]
    """With none, a retraction repeats its whole row."""
    action: Typed
    """What each row does: one of the numbers in `operators/changes/base.py`."""
    timed: bool
    """Whether the table's rows keep their event time."""
    by_time: bool
    by_offset: bool
    """What says which of a key's rows is the last: event time, then offsets, and otherwise the order of arrival."""
    truncates: bool = False
    partial: PartialRows | None = None
    is_log: bool = False
    """Whether the changes come from a spout that gives each row's changes in order."""
    versions: bool = False
    """Whether it gives an append-only stream of the table's versions, for an as-of join."""


Relational = EquiJoin | Aggregate | TopN | Deduplicate | RollingFeatures | PatternMatch | ApplyChanges
"""The steps for which a rule chooses an operator."""


@dataclass(frozen=True)
class Transform:
    """A built-in operator that is chained in its input's stage."""

    spec: StatelessSpec

    @property
    def one_to_one(self) -> bool:
        return self.spec.one_to_one


@dataclass(frozen=True)
class Operate:
    """A built-in operator that heads a stage of its own."""

    spec: StatefulSpec


Physical = Transform | Operate
"""The steps that name the operator that runs them."""

Step = Read | Write | Process | Where | Select | BatchFunction | Union | Relational | Physical
