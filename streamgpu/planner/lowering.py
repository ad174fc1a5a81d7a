"""`make_plan`: applies the rules to a topology's graph, and lowers the result to stages of chained operators.

A bolt is chained in its input's stage, unless its rows must first be repartitioned. Planning reads no data, and never
changes the user's graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from streamgpu.columns.batch import ARRIVAL, LATENESS, OP, ORDER, TIME, WEIGHT
from streamgpu.core.errors import TopologyError
from streamgpu.core.groupings import GLOBAL, Grouping
from streamgpu.core.location import mistake
from streamgpu.expr.program import Filter, Project
from streamgpu.expr.resolve import Typed
from streamgpu.operators.changes.op_column import ReadOps, WriteOps
from streamgpu.operators.python.collector import MAIN, RECEIVER, BoltOutput
from streamgpu.operators.spec import StatefulSpec, Use
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner import devices
from streamgpu.planner.changelog import may_cancel
from streamgpu.planner.devices import AUTO, CPU
from streamgpu.planner.graph import REJECTED, Graph, Node, Port
from streamgpu.planner.logical import Operate, Process, Read, Select, Transform, Union, Where, Write
from streamgpu.planner.plan import (
    Exchange,
    Link,
    OrderExec,
    PhysicalOperator,
    Plan,
    ProgramExec,
    SpecExec,
    Stage,
    Target,
)
from streamgpu.planner.rules import RULES
from streamgpu.planner.rules.pruning import decoded_schema, for_late, reads, use_of, wanted_columns

GPU_READERS = 4
"""The most tasks that a spout has on a GPU. More would only queue behind one another on the bus."""


def make_plan(graph: Graph, *, threads: int, device: str, find_gpus: devices.GpuFinder = devices.no_gpus) -> Plan:
    """`find_gpus` is asked only if `device` is "auto" and some stage would gain from a GPU."""
    for rule in RULES:
        graph = rule(graph)
    if all(isinstance(node.step, Read) for node in graph.used_nodes):
        missing = (
            "sink. End a stream with .sink(name, sink)" if graph.nodes else "spout. Add one with .spout(name, spout)"
        )
        raise TopologyError(f'topology "{graph.name}" has no {missing}.')
    stages, auto = _Lowering(graph, threads, device, {}).run(), devices.AutoChoices()
    if device == AUTO:  # A stage's work decides its device, and the device its number of tasks, so lower it again.
        auto = devices.choose_automatically(graph, stages, find_gpus)
        stages = _Lowering(graph, threads, device, auto.by_stage).run()
    return Plan(graph, threads, stages, auto.gpu_bytes, auto.warning)


@dataclass(frozen=True)
class _Tail:
    """The point in a stage's operator chain at which a stream is produced, and to which its readers are attached."""

    stage: Stage
    targets: list[Target]
    ordered: bool = False
    """Whether only stateless operators lie between a spout and here, so that rows can be put in the order read."""
    program: ProgramExec | None = None
    """The last operator, if further expressions may be fused into it."""

    def then(self, operator: PhysicalOperator) -> "_Tail":
        self.targets.append(link := Link(operator))
        ordered = self.ordered and not link.is_partial
        return _Tail(self.stage, link.targets, ordered, operator if isinstance(operator, ProgramExec) else None)

    def compute(self, step: Filter | Project) -> "_Tail":
        if self.program is None:
            return self.then(ProgramExec([step]))
        self.program.steps.append(step)
        return self

    def send(self, to: Stage, source: Port, grouping: Grouping, columns: Sequence[str], input: int = 0) -> None:
        stays = grouping.kind in ("fields", "global") or (isinstance(to.head.step, Process) and to.tasks == 1)
        to_host = to.takes_arrow or to.device != self.stage.device or not stays
        self.targets.append(Exchange(to, source, grouping, columns, to_host, self.ordered, input))


class _Lowering:
    """One pass over a rewritten graph, which gives each node a new stage or a place in its input's stage."""

    def __init__(self, graph: Graph, threads: int, device: str, automatic: Mapping[str, devices.Choice]) -> None:
        self._nodes = graph.used_nodes
        self._key_groups = graph.key_groups
        self._threads = threads
        self._device = device
        self._automatic = automatic
        self._stages: list[Stage] = []
        self._tails: dict[Port, _Tail] = {}

    def run(self) -> list[Stage]:
        for node in self._nodes:
            match node.step:
                case Read():
                    self._add_spout(node, node.step)
                case Operate(spec):
                    self._add_stateful(node, spec)
                case Union() | Process() | Write():
                    self._add_receiver(node)
                case _:
                    self._tails[Port(node)] = self._chain(
                        node, self._input(node, 0, isinstance(node.step, BatchFunction))
                    )
        for stage in self._stages:
            # A Python bolt with no kernel after it has no use for a GPU.
            is_python = isinstance(stage.head.step, Process) and not stage.head.step.on_device
            if is_python and all(isinstance(target, Exchange) and target.to_host for target in stage.walk()):
                stage.device, stage.reasons[1] = CPU, "a Bolt is Python"
        return self._stages

    def _chain(self, node: Node, tail: _Tail) -> _Tail:
        match step := node.step:
            case Where():
                return tail if step.pushed else tail.compute(Filter(node.name, step.predicate))
            case Select():
                return tail.compute(Project(node.name, wanted_columns(node, step.columns)))
            case Transform():
                return tail.then(SpecExec(step.spec, self._use(node, tail.stage)))
        assert isinstance(step, BatchFunction), f"no rule chose an operator for {node}"
        tail = tail.then(SpecExec(step, use_of(Port(node))))
        return tail if step.one_to_one else _with_order(tail, Port(node))

    def _add_spout(self, node: Node, step: Read) -> None:
        device = self._choose_device(node)
        if device[0] == CPU:
            tasks = self._threads, "one for each thread, since even one partition's chunks decode in parallel"
        else:
            tasks = min(self._threads, GPU_READERS), "while one task's chunk is uploaded, another's is decoded"
        rank = sum(isinstance(stage.head.step, Read) for stage in self._stages)
        stage, use = self._add_stage(node, tasks, device), use_of(Port(node))
        stage.decoded, stage.spout_rank = decoded_schema(node, step), rank
        stage.numbers_rows = any(use_of(Port(node, name)).order for name in node.schemas)
        stage.marks_late_rows, stage.time_is_read = use.lateness, use.time

    def _add_receiver(self, node: Node) -> None:
        """Add the stage of a union, a user's bolt or a sink."""
        if isinstance(node.step, Write):
            why = "a sink has one" if node.step.why_one_task else "which keeps the rows in order"
            stage = self._add_stage(node, (1, why), (CPU, "a sink writes Arrow from the host"))
        elif isinstance(node.step, Process):
            if not node.step.on_device:
                devices.require_host(node)
            # A plain Bolt is Python, so its stage's device is for the built-in bolts that are chained after it.
            asking = node if node.step.on_device else replace(node, device=None)
            stage = self._add_stage(node, (1, "the default for a Bolt"), self._choose_device(asking))
            stage.outputs = {name: self._output(Port(node, name)) for name in node.schemas}
        else:
            stage = self._add_stage(node, (1, "which keeps each input's order"), self._choose_device(node))
        for input, edge in enumerate(node.inputs):
            wanted = {path[0] for path in reads(node, input)}
            is_union = isinstance(node.step, Union)
            schema = Port(node).row_schema if is_union else edge.source.schema
            columns = [name for name in (*schema.names, *ORDER) if name in wanted]
            columns += [WEIGHT] * (is_union and edge.source.is_updating)
            columns += [] if isinstance(node.step, Write) else [TIME, *_lateness(node, input)]
            columns += [RECEIVER] if edge.grouping and edge.grouping.kind == "direct" else []
            self._input(node, input, not is_union).send(stage, edge.source, edge.grouping or GLOBAL, columns, input)

    def _add_stateful(self, node: Node, spec: StatefulSpec) -> None:
        input_specs = spec.input_specs(use_of(Port(node)))
        partitioned = any(input_spec.keys or input_spec.partitioning == "shuffle" for input_spec in input_specs)
        if not partitioned and (node.parallelism or 1) > 1:
            raise mistake(f"{node} has no keys to share out, so its parallelism must be 1.", node.where)
        partial = spec.partial(use_of(Port(node)))
        stage = self._add_keyed_stage(node, partitioned, "merging is light" if partial else "the others feed it")
        use = self._use(node, stage)
        for input, (edge, input_spec) in enumerate(zip(node.inputs, input_specs, strict=True)):
            received = {**input_spec.columns, **for_late(node, input)}
            keys = {name: input_spec.columns[name] for name in input_spec.keys}
            grouping = _by_key(keys) if input_spec.partitioning == "keys" else Grouping(input_spec.partitioning)
            columns = [*received, TIME, *_lateness(node, input), *(ORDER if input_spec.order else ())]
            columns += [WEIGHT] * edge.source.is_updating
            reads_op = any((OP,) in typed.paths for typed in received.values())
            sender = self._input(node, input, reads_op).compute(Project(node.name, received))
            if partial is not None:
                sender, columns = sender.then(SpecExec(partial, use)), list(dict.fromkeys([*columns, *partial.columns]))
            sender.send(stage, edge.source, grouping, columns, input)
        tail = self._tails[Port(node)].then(SpecExec(spec, use))
        ordered_by = spec.ordered_by(use)
        self._tails[Port(node)] = tail if ordered_by is None else _with_order(tail, Port(node), ordered_by)

    def _add_keyed_stage(self, node: Node, partitioned: bool, why_few: str) -> Stage:
        device = self._choose_device(node)
        if not partitioned:
            tasks = 1, "there are no keys to share out"
        elif device[0] != CPU:
            tasks = 1, "one table on the GPU holds every key"
        elif all(self._tails[edge.source].stage.tasks == 1 for edge in node.inputs):
            tasks = 1, "as many as feed it"
        else:
            tasks = max(1, min(self._threads // 2, self._key_groups)), f"one for every two threads, as {why_few}"
        return self._add_stage(node, tasks, device)

    def _add_stage(self, node: Node, default_tasks: tuple[int, str], device: devices.Choice) -> Stage:
        """The number of tasks and the device each come with the reason for them."""
        tasks, why = default_tasks if node.parallelism is None else (node.parallelism, f"{node} asks for it")
        self._stages.append(stage := Stage(node, tasks, device[0], [why, device[1]]))
        is_spout = isinstance(node.step, Read)
        for name in [*node.schemas, *([node.late.port] if node.late else ())]:
            port, tail = Port(node, name), _Tail(stage, stage.ports.setdefault(name, []), ordered=is_spout)
            has_no_offsets = name == REJECTED if is_spout else name != MAIN or isinstance(node.step, Process)
            self._tails[port] = _with_order(tail, port) if has_no_offsets else tail
        return stage

    def _input(self, node: Node, input: int, with_op: bool) -> _Tail:
        """Return the point at which a node gets one input's rows, after the filters that were pushed there.

        An updating stream then has its `_op` column if it is wanted `with_op`, and otherwise has weights.
        """
        edge = node.inputs[input]
        source = edge.source
        tail = self._tails[source] if edge.fused else replace(self._tails[source], program=None)
        has_op = source.is_updating and isinstance(source.node.step, Process | BatchFunction)
        if has_op and not (with_op and isinstance(node.step, Process | BatchFunction | Write)):
            tail, has_op = tail.then(SpecExec(ReadOps(), use_of(source))), False
        for pushed in edge.filters:
            tail = tail.compute(pushed)
        if source.is_updating and with_op and not has_op:
            wanted = {path[0] for path in reads(node, input)}
            columns = [name for name in source.schema.names if name in wanted]
            cancels = isinstance(node.step, Write) and may_cancel(source)
            tail = tail.then(SpecExec(WriteOps(columns, cancels), use_of(source)))
        return tail

    def _choose_device(self, node: Node) -> devices.Choice:
        return devices.choose_device(node, self._device, self._automatic)

    def _use(self, node: Node, stage: Stage) -> Use:
        return replace(use_of(Port(node)), automatic=devices.is_automatic(stage.head, self._device))

    def _output(self, port: Port) -> BoltOutput:
        direct_tasks = [
            node.parallelism or 1
            for node in self._nodes
            for edge in node.inputs
            if edge.source == port and edge.grouping is not None and edge.grouping.kind == "direct"
        ]
        return BoltOutput(port.schema, (TIME,) in port.needs, min(direct_tasks, default=0), use_of(port).time)


def _with_order(tail: _Tail, port: Port, columns: Sequence[str] | None = None) -> _Tail:
    """If a later step needs `ORDER`, give it to rows that have no offsets: a hash of `columns`, or of all in use."""
    use = use_of(port)
    return tail.then(OrderExec(use.columns if columns is None else columns)) if use.order else tail


def _lateness(node: Node, input: int) -> Sequence[str]:
    return list(LATENESS) if (ARRIVAL,) in reads(node, input) else ()


def _by_key(keys: Mapping[str, Typed]) -> Grouping:
    types = tuple(typed.type for typed in keys.values())
    return Grouping("fields", tuple((name,) for name in keys), types) if keys else GLOBAL
