"""The contract between a built-in operator and the planner, so that a new operator changes neither planner nor runtime.

A spec describes an operator to the planner, and makes the `Operator` that each task runs. A spec is small, never
changes, and survives cloudpickle: tables, models and compiled kernels belong in the operators that it makes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import Path
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import Operator, StatefulOperator


@dataclass(frozen=True)
class RowCost:
    """A rough estimate of what an operator's kernels do for one row, from which "auto" judges whether a GPU would pay.

    Work that stays on the host whatever the device is no part of it.
    """

    operations: float = 0
    """Additions, multiplications, comparisons and the like, for each row."""
    copied_bytes: float = 0
    """What goes to a GPU and comes back, for each row."""
    resident_bytes: int = 0
    """What the operator keeps on a GPU from the start, such as a reference set."""


@dataclass(frozen=True)
class Use:
    """What the planner has found out about one bolt: its name, and what later steps read of its output."""

    bolt: str
    columns: tuple[str, ...]
    """The output columns that something reads, in order, but `_op`. The operator may emit others too."""
    time: bool = False
    """Whether something reads its output's `TIME`, or may do so through a user's bolt."""
    order: bool = False
    """Whether something reads its output's `ORDER`."""
    lateness: bool = False
    """Whether late rows may reach it, and something reads its output's `LATENESS`."""
    for_late: tuple[pa.Schema, ...] = ()
    """For each input of a step that needs time: the further columns that it receives for its `.late` stream."""
    automatic: bool = False
    """Whether its device is left to "auto", under which nothing may fail that the CPU could run."""
    merges: bool = False
    """Whether its partial phase runs. That can change at a rescale, so this is only for `kernels` and `describe`."""


@dataclass(frozen=True)
class OperatorContext:
    """The task that an operator runs in: its device stream, its clock, and its place among the stage's tasks."""

    stream: DeviceStream
    now_us: Callable[[], int]
    """The job's wall clock, which a test may fake. It can go back."""
    task: int = 0
    tasks: int = 1
    shuffle_is_cheap: Callable[[], bool] = lambda: False
    """For a partial phase: whether its receivers are threads of this process that have kept up since it last asked."""


@dataclass(frozen=True)
class InputSpec:
    """The columns that a stateful operator receives of one input, and how rows are partitioned among its tasks."""

    columns: Mapping[str, Typed]
    """Computed by the sender. A batch has these, its `TIME`, `LATENESS` and `WEIGHT`, and `ORDER` if asked for."""
    keys: tuple[str, ...] = ()
    """The names in `columns` whose hash picks a row's task. With none, the bolt has one task."""
    order: bool = False
    partitioning: Literal["keys", "all", "shuffle"] = "keys"
    """In place of keys, "all" sends every row to every task, and "shuffle" sends each row to any task."""
    time: bool = False
    """Whether it goes by `TIME`, though its spec needs no watermark and so does not say `needs_time`."""


class OperatorSpec:
    """The base of `StatelessSpec` and `StatefulSpec`. `Stream.apply` adds either to a topology."""

    accepts_updates = False
    """Whether the operator is right on rows that have a `WEIGHT`. If not, the DSL refuses such an input."""

    @property
    def name(self) -> str:
        """The stem of a bolt's automatic name: "every_nth" for the class `EveryNth`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def bind(self, *inputs: pa.Schema) -> tuple[Self, pa.Schema]:
        """Check the inputs' schemas. Return the spec to plan, which may hold resolved expressions, and its schema.

        `Stream.apply` calls it, so an error from `mistake` or `resolve` shows the user's line.
        """
        return self, inputs[0]

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        """Return the kernels that an ordinary batch launches on the task's stream, to be compiled ahead."""
        return ()

    def work(self, use: Use) -> RowCost:
        """Only a bolt with much arithmetic for each row need say, since that is what earns a GPU under "auto"."""
        return RowCost()

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        """Lines for `explain`: what it does, and then "(on the host: ...)" for any work that is not on the device."""
        return [self.name]


class StatelessSpec(OperatorSpec, ABC):
    """An operator that is chained in its input's stage. It answers each batch at once, and keeps hidden columns.

    On an updating stream it must give a retraction just what it gave the row that is retracted.
    """

    one_to_one = True
    """Whether a row gives one row at most, so that an updating stream keeps its key."""

    def reads(self, use: Use) -> Iterable[Path] | None:
        """Return the visible columns that it needs or passes on, or None for all. A batch may have more."""
        return None

    @abstractmethod
    def operator(self, use: Use, context: OperatorContext) -> Operator: ...


class PartialSpec(OperatorSpec, ABC):
    """The phase of a `StatefulSpec` that runs before the shuffle, and merges rows so that fewer are sent.

    Its operator holds rows only until a `flush`. It is left out where there is nothing to shuffle, so the stateful
    operator must take both its output and the input's rows.
    """

    @property
    @abstractmethod
    def columns(self) -> Sequence[str]:
        """The columns that its batches may have, beside the input's."""

    @abstractmethod
    def operator(self, use: Use, context: OperatorContext) -> Operator: ...


class StatefulSpec(OperatorSpec, ABC):
    """An operator that heads a stage of its own, behind an exchange from each input."""

    kind: str
    """The "kind" that its snapshots record, by which a restore knows them."""
    tick_us: int | None = None
    """How often its operators' `tick` is called, by the wall clock."""
    needs_time = True
    """Whether its inputs must have event time, even if nothing reads that of its output."""
    timeless_inputs: frozenset[int] = frozenset()
    """The inputs whose time and watermarks play no part, such as a table's changes. Their end is not seen either."""
    untimed_inputs: frozenset[int] = frozenset()
    """The inputs that have no time, and whose end it waits for. Its output takes its time from the other inputs."""
    makes_time = False
    """Whether its output's time and watermark come from the wall clock, and not from its inputs."""
    passes_late_rows = True
    """Whether a row that it emits can be late."""
    runs_to_latest = False
    """Whether the latest event time that was read comes to it as a watermark, just before the input ends.

    What has expired by the end then depends on the rows alone, and not on which watermarks happened to be sent.
    """
    update_key: tuple[str, ...] | None = None
    """If its output is updating: the columns that identify a row."""

    @abstractmethod
    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        """Return an `InputSpec` for each input. The keys of all the inputs have the same types."""

    @abstractmethod
    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator: ...

    def partial(self, use: Use) -> PartialSpec | None:
        """For a spec with one input: return the phase that runs before the shuffle, if it has one."""
        return None

    def moving_kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        """Return the kernels that `remove` and `load` launch. At a rescale, rows wait while any is being compiled."""
        return ()

    def clocked(self, operator: Operator, context: OperatorContext) -> Operator:
        """For a spec that `makes_time`: wrap its operator, once that has its store, in one that reads the clock.

        The wrapper closes the operator when it is closed itself.
        """
        return operator

    @abstractmethod
    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        """Return why the operator cannot be restored from this state of its own kind, or None if it can."""

    def null_columns(self, use: Use, stored: StoredBolt) -> set[str]:
        """Return the output's columns that are new, and so null wherever they come from the stored state."""
        return set()

    def takes_time_from(self, input: int) -> bool:
        return not (self.makes_time or input in self.timeless_inputs or input in self.untimed_inputs)

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        """The output columns whose hash gives `ORDER`, if that is read. None if the operator emits `ORDER` itself."""
        return use.columns
