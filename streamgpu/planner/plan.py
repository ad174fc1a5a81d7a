"""The physical plan, which the runtime runs: stages of chained operators, joined by exchanges."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from streamgpu.columns.concat import concat_ranges
from streamgpu.core.groupings import Grouping
from streamgpu.expr.program import Filter, Program, Project
from streamgpu.formats.base import DecodingSpout
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import Operator
from streamgpu.operators.order import OrderByValue, number_rows
from streamgpu.operators.python.collector import BoltOutput
from streamgpu.operators.spec import OperatorContext, PartialSpec, StatefulSpec, StatelessSpec, Use
from streamgpu.operators.stateless import FusedProgram
from streamgpu.planner.graph import Graph, Node, Port
from streamgpu.planner.logical import Operate, Process, Read, Write
from streamgpu.state.partition import KeyPartitioner


@dataclass
class ProgramExec:
    """Filters and projections that run as one program."""

    steps: list[Filter | Project]

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.steps)


@dataclass
class SpecExec:
    """An operator that a spec makes. A stateful one is always the only reader of its stage's input."""

    spec: StatelessSpec | PartialSpec | StatefulSpec
    use: Use


@dataclass
class OrderExec:
    """An operator that gives rows their `ORDER` by a hash of these columns."""

    columns: Sequence[str]


PhysicalOperator = ProgramExec | SpecExec | OrderExec


@dataclass(eq=False)
class Link:
    """A link in a stage's operator chain: an operator, and all that reads its output."""

    operator: PhysicalOperator
    targets: list["Target"] = field(default_factory=list)

    @property
    def stateful_bolt(self) -> str | None:
        """The name of the operator's bolt, if the operator holds memory between batches."""
        if isinstance(self.operator, SpecExec) and isinstance(self.operator.spec, PartialSpec | StatefulSpec):
            return self.operator.use.bolt
        return None

    @property
    def is_partial(self) -> bool:
        """Whether the operator is the partial phase of an aggregate."""
        return isinstance(self.operator, SpecExec) and isinstance(self.operator.spec, PartialSpec)

    def make_operator(self, context: OperatorContext) -> Operator:
        """Return one task's instance of the operator."""
        planned, stream = self.operator, context.stream
        if isinstance(planned, ProgramExec):
            return FusedProgram(planned.program, stream)
        if isinstance(planned, OrderExec):
            return OrderByValue(planned.columns, stream)
        return planned.spec.operator(planned.use, context)


@dataclass(eq=False)
class Exchange:
    """A repartitioning of rows, from one stage's tasks to another's."""

    to: "Stage"
    source: Port
    grouping: Grouping
    columns: Sequence[str] | None
    """The columns to send. A batch may lack a hidden column. None sends all."""
    to_host: bool
    """Whether it sends Arrow. If not, columns stay on the device that both stages use."""
    ordered: bool = False
    """Whether the tasks of a spout's stage put their output back in the order that it was read."""
    input: int = 0
    """Which of the receiver's inputs it is."""

    @property
    def is_timeless(self) -> bool:
        """Whether the receiver has no use for its watermarks, and is not held back by them."""
        step = self.to.head.step
        return isinstance(step, Operate) and self.input in step.spec.timeless_inputs

    def fragments(self, senders: int, receivers: int) -> bool:
        """Return whether a receiver gets batches in small parts: because they are cut up, or from many senders."""
        return receivers > 1 or (senders > 1 and not self.ordered)


Target = Link | Exchange


@dataclass(eq=False)
class Stage:
    """A chain of bolts that run in one task, with no queue between them. It is the unit of parallelism."""

    head: Node
    tasks: int
    device: str
    reasons: list[str]
    """Why that many tasks, and why that device."""
    ports: dict[str, list[Target]] = field(default_factory=dict)
    """What reads each output of the head."""
    decoded: pa.Schema | None = None
    """For a spout: the columns that it must produce."""
    outputs: Mapping[str, BoltOutput] = field(default_factory=dict)
    """For a user's bolt."""
    spout_rank: int = 0
    """For a spout: its place among the spouts."""
    numbers_rows: bool = False
    """Whether it is a spout whose rows need `ORDER`."""
    marks_late_rows: bool = False
    """Whether it is a spout whose late rows need `LATENESS`."""
    time_is_read: bool = False
    """Whether it is a spout whose event time a built-in bolt needs."""

    @property
    def name(self) -> str:
        return self.head.name

    @property
    def takes_arrow(self) -> bool:
        """Whether its input is Arrow. A `DeviceBolt`'s is only if some grouping into it partitions on the host."""
        step = self.head.step
        if isinstance(step, Process) and step.on_device:
            kinds = {edge.grouping.kind for edge in self.head.inputs if edge.grouping}
            return bool(kinds & {"direct", "custom", "partial_key"})
        return isinstance(step, Process | Write)

    def walk(self) -> Iterator[Target]:
        for targets in self.ports.values():
            yield from walk(targets)

    def links(self) -> list[Link]:
        return [target for target in self.walk() if isinstance(target, Link)]

    def leaves_out(self, link: Link) -> bool:
        """Whether the link is a partial aggregate that would save no traffic, so raw rows go to the final phase."""
        if not link.is_partial:
            return False
        [exchange] = link.targets
        assert isinstance(exchange, Exchange)
        return self.tasks == exchange.to.tasks == 1 or self.device != exchange.to.device


def walk(targets: Sequence[Target]) -> Iterator[Target]:
    for target in targets:
        yield target
        if isinstance(target, Link):
            yield from walk(target.targets)


@dataclass
class Plan:
    """A topology's stages, as `make_plan` lowers them."""

    graph: Graph
    """The graph after every rule."""
    threads: int
    stages: list[Stage]
    gpu_bytes: Mapping[str, int] = field(default_factory=dict)
    """The stages that "auto" would have on a GPU, with the memory that each needs there."""
    warning: str | None = None
    """Why "auto" leaves a GPU unused that the job would gain from."""

    def kernels(self, stage: Stage) -> list[Kernel]:
        """Return the kernels that an ordinary batch launches on the stage's device."""
        on_gpu, step = stage.device != "cpu", stage.head.step
        kernels: list[Kernel] = []
        if isinstance(step, Read):
            if isinstance(step.spout, DecodingSpout):
                kernels += step.spout.make_decoder(stage.decoded).kernels(on_gpu)
            kernels += step.time.kernels(on_gpu) if step.time else []
            kernels += [number_rows] if stage.numbers_rows else []
        if isinstance(step, Operate) and self._gets_fragments(stage):
            kernels.append(concat_ranges)
        for target in stage.walk():
            if isinstance(target, Exchange):
                if target.grouping.keys and target.to.tasks > 1 and not (on_gpu and target.to_host):
                    kernels += KeyPartitioner(target.grouping.key_types, self.graph.key_groups).kernels(on_gpu)
            elif isinstance(target.operator, ProgramExec):
                kernels += target.operator.program.kernels()
            elif isinstance(target.operator, SpecExec) and not stage.leaves_out(target):
                kernels += target.operator.spec.kernels(self.use_of(target.operator), on_gpu)
            elif isinstance(target.operator, OrderExec):
                kernels += OrderByValue.kernels()
        return list({kernel.digest: kernel for kernel in kernels}.values())

    def _gets_fragments(self, stage: Stage) -> bool:
        """Return whether the stage's tasks gather ranges of batches that are on their device."""
        return any(
            isinstance(each, Exchange)
            and each.to is stage
            and not each.to_host
            and each.fragments(feeder.tasks, stage.tasks)
            for feeder in self.stages
            for each in feeder.walk()
        )

    def use_of(self, operator: SpecExec) -> Use:
        """Return the operator's `Use`, which says whether its partial phase runs with the stages as they are."""
        partials = (
            link.stateful_bolt
            for stage in self.stages
            for link in stage.links()
            if link.is_partial and not stage.leaves_out(link)
        )
        return replace(operator.use, merges=operator.use.bolt in partials)
