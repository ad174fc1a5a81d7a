"""Cuts the graph into stages. A bolt joins its input's stage unless its rows must first be dealt out afresh."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from streamgpu.columns.batch import TIME
from streamgpu.core.groupings import GLOBAL, Grouping
from streamgpu.expr.program import Filter, Project
from streamgpu.formats.base import DecodingSpout
from streamgpu.operators.aggregate import Phase, WindowAggregation
from streamgpu.operators.collector import MAIN, RECEIVER, Output
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner import graph
from streamgpu.planner.devices import CPU, choose_device
from streamgpu.planner.graph import Edge, Node, Port
from streamgpu.planner.plan import Aggregating, Calling, Computing, Exchange, Link, Stage, Target
from streamgpu.planner.pushdown import Needs, decoded_schema, reads, wanted_columns

# More lanes than this only queue behind one another on the bus.
_GPU_READERS = 4


def cut_stages(nodes: Sequence[Node], needs: Needs, *, threads: int, device: str, key_groups: int) -> list[Stage]:
    cutter = _Cutter(nodes, needs, threads, device, key_groups)
    for node in nodes:
        cutter.add(node)
    return cutter.stages


class _Cutter:
    def __init__(self, nodes: Sequence[Node], needs: Needs, threads: int, device: str, key_groups: int) -> None:
        self._nodes = nodes
        self._needs = needs
        self._threads = threads
        self._device = device
        self._key_groups = key_groups
        self.stages: list[Stage] = []
        self._ends: dict[Port, tuple[Stage, list[Target]]] = {}
        """For each stream: the stage that makes it, and the list that its readers join."""

    def add(self, node: Node) -> None:
        step = node.step
        if isinstance(step, graph.Read):
            self._add_spout(node, step)
        elif isinstance(step, graph.Aggregate):
            self._add_aggregate(node, step)
        elif isinstance(step, graph.Keep):
            self._chain(node, Computing([Filter(node.name, step.predicate)]))
        elif isinstance(step, graph.Select):
            self._chain(node, Computing([Project(node.name, wanted_columns(step.columns, self._needs[Port(node)]))]))
        elif isinstance(step, BatchFunction):
            self._chain(node, Calling(node.name, step))
        else:
            self._add_receiver(node)

    def _add_spout(self, node: Node, step: graph.Read) -> None:
        decoded = decoded_schema(node, self._needs)
        on_device = isinstance(step.spout, DecodingSpout) and step.spout.decoder(decoded).on_device
        device, why = choose_device(node, self._device, on_device)
        if device == CPU:
            default = self._threads, "one for each thread, since even one partition's chunks decode in parallel"
        else:
            default = min(self._threads, _GPU_READERS), "while one task's chunk is uploaded, another's is decoded"
        self._stage(node, default, device, why).decoded = decoded

    def _add_receiver(self, node: Node) -> None:
        """A union, a user's bolt or a sink."""
        if isinstance(node.step, graph.Write):
            stage = self._stage(node, (1, "a sink has one"), CPU, "a sink writes Arrow from the host")
        elif isinstance(node.step, graph.Union):
            on_gpu = all(self._ends[edge.source][0].device != CPU for edge in node.inputs)
            default = 1, "which keeps each input's order"
            stage = self._stage(node, default, *choose_device(node, self._device, on_gpu))
        else:
            # The bolt itself is Python. The device is for the built-in bolts that join its stage.
            device, why = choose_device(Node(node.name, node.step, node.where, (), {}), self._device, False)
            stage = self._stage(node, (1, "the default for a Bolt"), device, why)
            stage.outputs = {name: self._output(Port(node, name)) for name in node.schemas}
        for edge in node.inputs:
            wanted = {path[0] for path in reads(node, edge, self._needs)}
            schema = Port(node).schema if isinstance(node.step, graph.Union) else edge.source.schema
            columns = [name for name in schema.names if name in wanted]
            columns += [] if isinstance(node.step, graph.Write) else [TIME]
            columns += [RECEIVER] if edge.grouping and edge.grouping.kind == "direct" else []
            self._exchange(*self._ends[edge.source], stage, edge, columns)

    def _add_aggregate(self, node: Node, step: graph.Aggregate) -> None:
        source = node.inputs[0].source
        upstream, targets = self._ends[source]
        keys = pa.schema([(name, typed.type) for name, typed in step.keys.items()])
        key_names = [typed.stable_name for typed in step.keys.values()]
        aggregation = WindowAggregation(node.name, step.window, keys, step.measures, key_names)
        targets = _link(targets, Computing([Project(node.name, {**step.keys, **step.inputs})]))
        device, why = choose_device(node, self._device, upstream.device != CPU)
        stage = upstream
        phase: Phase = "whole"
        if upstream.tasks > 1 or (node.parallelism or 1) > 1 or device != upstream.device:
            if device == upstream.device:
                targets, phase = _link(targets, Aggregating(aggregation, "partial", node)), "final"
            stage = self._stage(node, self._merging_tasks(step, device), device, why)
            by_key = Grouping("fields", tuple((name,) for name in keys.names), tuple(keys.types))
            self._exchange(upstream, targets, stage, Edge(source, by_key if step.keys else GLOBAL), None)
            targets = stage.ports[MAIN]
        targets = _link(targets, Aggregating(aggregation, phase, node))
        results = wanted_columns(step.results, self._needs[Port(node)])
        self._ends[Port(node)] = stage, _link(targets, Computing([Project(node.name, results)]))

    def _merging_tasks(self, step: graph.Aggregate, device: str) -> tuple[int, str]:
        if not step.keys:
            return 1, "there are no keys to share out"
        if device != CPU:
            return 1, "one table on the GPU holds every key"
        return max(1, min(self._threads // 2, self._key_groups)), "one for every two threads, as merging is light"

    def _chain(self, node: Node, operator: Computing | Calling) -> None:
        stage, targets = self._ends[node.inputs[0].source]
        self._ends[Port(node)] = stage, _link(targets, operator)

    def _stage(self, node: Node, default: tuple[int, str], device: str, why: str) -> Stage:
        tasks, how = default if node.parallelism is None else (node.parallelism, f"{node} asks for it")
        stage = Stage(node, tasks, device, [how, why], {name: [] for name in node.schemas})
        self._ends |= {Port(node, name): (stage, targets) for name, targets in stage.ports.items()}
        self.stages.append(stage)
        return stage

    def _exchange(
        self, sender: Stage, targets: list[Target], to: Stage, edge: Edge, columns: Sequence[str] | None
    ) -> None:
        to_host = to.takes_arrow or to.device != sender.device
        targets.append(Exchange(to, edge.source, edge.grouping or GLOBAL, columns, to_host))

    def _output(self, port: Port) -> Output:
        direct: Mapping[Node, int] = {
            node: node.parallelism or 1
            for node in self._nodes
            for edge in node.inputs
            if edge.source == port and edge.grouping is not None and edge.grouping.kind == "direct"
        }
        return Output(port.schema, (TIME,) in self._needs[port], min(direct.values(), default=0))


def _link(targets: list[Target], operator: Computing | Calling | Aggregating) -> list[Target]:
    link = Link(operator)
    targets.append(link)
    return link.targets
