"""What a stage's inputs and contents allow to be done with it."""

from streamgpu.core.connector import SchedulingTraits
from streamgpu.core.groupings import Kind
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Graph, Node
from streamgpu.planner.logical import Operate, Process, Read, Write
from streamgpu.planner.plan import Exchange, Plan, SpecExec, Stage
from streamgpu.runtime.assignment import MOST_TASKS


def groupings_into(plan: Plan, stage: Stage) -> set[Kind]:
    every = (target for each in plan.stages for target in each.walk())
    return {target.grouping.kind for target in every if isinstance(target, Exchange) and target.to is stage}


def feeder_of(plan: Plan, sink: Stage) -> Stage:
    return next(each for each in plan.stages for to in each.walk() if isinstance(to, Exchange) and to.to is sink)


def is_keyed(plan: Plan, stage: Stage) -> bool:
    return "fields" in groupings_into(plan, stage)


def most_tasks(plan: Plan, stage: Stage) -> int:
    return min(plan.graph.key_groups, MOST_TASKS) if is_keyed(plan, stage) else MOST_TASKS


def bounded_spouts(graph: Graph) -> list[str]:
    return [node.name for node in graph.nodes if isinstance(node.step, Read) and node.step.spout.bounded]


def aligned_spouts(graph: Graph) -> dict[str, tuple[str, ...]]:
    """Return, for each spout, the spouts whose rows meet its rows in a stateful bolt. A spout is in its own group."""
    upstream: dict[Node, set[str]] = {}
    groups: dict[str, tuple[str, ...]] = {}
    for node in graph.nodes:
        timed = (edge.source for edge in node.timed_inputs if not edge.source.is_set_aside)
        upstream[node] = set().union(*(upstream[port.node] for port in timed))
        if isinstance(node.step, Read):
            upstream[node], groups[node.name] = {node.name}, (node.name,)
        elif isinstance(node.step, Operate | Process):
            joined = tuple(spout for spout, group in groups.items() if upstream[node].intersection(group))
            groups |= dict.fromkeys(joined, joined)
    return groups


def runs_python(stage: Stage) -> bool:
    step = stage.head.step
    if isinstance(step, Write):
        return step.sink.scheduling_traits.holds_gil
    specs = (link.operator.spec for link in stage.links() if isinstance(link.operator, SpecExec))
    return isinstance(step, Process) or any(isinstance(spec, BatchFunction) for spec in specs)


def in_client(stage: Stage) -> bool:
    return connector_traits(stage).in_client != "no"


def connector_traits(stage: Stage) -> SchedulingTraits:
    """Return the traits of the stage's spout or sink, or the defaults if it has neither."""
    step = stage.head.step
    if isinstance(step, Read | Write):
        return (step.spout if isinstance(step, Read) else step.sink).scheduling_traits
    return SchedulingTraits()


def why_fixed(plan: Plan, stage: Stage) -> str | None:
    """Say why its number of tasks cannot change, if it cannot."""
    step, kinds = stage.head.step, groupings_into(plan, stage)
    if isinstance(step, Write):
        return step.why_one_task
    if isinstance(step, Process) and step.needs_one_task:
        return "its grouping would put an upsert sink's changes out of order. Group it by the stream's key"
    if "direct" in kinds:
        return "the bolts that feed it by direct_grouping() choose its tasks by number"
    if "all" in kinds:
        return "a new task would have missed the rows that went to all"
    return "it has no keys to share out" if kinds == {"global"} and not isinstance(step, Process) else None
