"""A plan as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from streamgpu.core.groupings import GLOBAL
from streamgpu.core.time import format_duration
from streamgpu.expr.program import Filter, Project
from streamgpu.formats.base import DecodingSpout
from streamgpu.planner.logical import Process, Read, Union, Write
from streamgpu.planner.plan import Exchange, OrderExec, PhysicalOperator, Plan, SpecExec, Stage, Target
from streamgpu.planner.retention import kept_for_ever

_INDENT = "  "

_Places = Mapping[str, tuple[str, Sequence[str]]]


def explain(
    plan: Plan, *, checkpoint_interval_us: int | None = None, kernels: bool = False, where: _Places | None = None
) -> str:
    """`where` gives, by a stage's name, the text that says where it runs, and further lines of reasons."""
    graph = plan.graph
    lines = [
        f'topology "{graph.name}": latency {format_duration(graph.latency_us)}, {_count(plan.threads, "thread")}, '
        f"{graph.key_groups} key groups"
    ]
    if checkpoint_interval_us is not None:
        lines[0] += f", a checkpoint every {format_duration(checkpoint_interval_us)}"
    for stage in plan.stages:
        place, reasons = (where or {}).get(stage.name, (f"on {stage.device}, node local", ()))
        lines += ["", f'stage "{stage.name}": {_count(stage.tasks, "task")} {place}']
        lines += _indented([f"(tasks: {stage.reasons[0]})", f"(device: {stage.reasons[1]})", *reasons, *_head(stage)])
        for name, targets in stage.ports.items():
            body = list(_targets(targets, stage, plan))
            lines += _indented([f"{name}:", *_indented(body)] if name and body else body)
    lines += [f"\n{node} is left out: nothing reads it" for node in graph.unread_nodes]
    if kernels:
        for kernel in {k.digest: k for stage in plan.stages for k in plan.kernels(stage)}.values():
            lines += ["", f"# kernel {kernel.name}", kernel.source.rstrip()]
    return "\n".join(lines)


def _head(stage: Stage) -> Iterator[str]:
    node, step = stage.head, stage.head.step
    if isinstance(step, Read):
        yield f"{node}: {type(step.spout).__name__}, {'bounded' if step.spout.bounded else 'unbounded'}"
        action = "take from Arrow"
        if isinstance(step.spout, DecodingSpout):
            decoder = step.spout.make_decoder(stage.decoded)
            action = decoder.name + (" in kernels" if decoder.on_device else " on the host")
        yield f"{action}: {', '.join(_leaves(stage.decoded or ())) or 'no columns'}"
        if step.time is not None:
            delay = step.time.max_delay_us
            lateness = "no row is late" if delay is None else f"max_delay {format_duration(delay)}"
            for name, limit in (("max_ahead", step.time.max_ahead_us), ("idle_timeout", step.time.idle_timeout_us)):
                lateness += "" if limit is None else f", {name} {format_duration(limit)}"
            yield f"event time: {step.time.source} in {step.time.unit}, {lateness}"
    elif isinstance(step, Process):
        place = "with device columns" if step.on_device else "on the host"
        yield f"{node}: {type(step.bolt).__name__}, in Python {place}"
    elif isinstance(step, Write):
        yield f"{node}: {type(step.sink).__name__}"
    elif isinstance(step, Union):
        yield f"{node}: union of {', '.join(edge.source.label for edge in node.inputs)}"


def _targets(targets: Sequence[Target], stage: Stage, plan: Plan) -> Iterator[str]:
    for target in targets:
        if isinstance(target, Exchange):
            lines = [_exchange(target, stage)]
        else:
            lines = [] if stage.leaves_out(target) else list(_operator(target.operator, stage, plan))
            lines += _targets(target.targets, stage, plan)
        yield from lines if len(targets) == 1 else ["branch:", *_indented(lines)]


def _exchange(exchange: Exchange, stage: Stage) -> str:
    to_one_writer = isinstance(exchange.to.head.step, Write) and exchange.to.tasks == 1
    notes = [
        str(GLOBAL if to_one_writer else exchange.grouping),
        *(["in the order read"] if exchange.ordered and stage.tasks > 1 else []),
    ]
    if stage.device != "cpu":
        notes.append("downloaded to the host" if exchange.to_host else "staying on the device")
    return f'-> stage "{exchange.to.name}": {", ".join(notes)}'


def _operator(operator: PhysicalOperator, stage: Stage, plan: Plan) -> Iterator[str]:
    if isinstance(operator, SpecExec):
        first, *rest = operator.spec.describe(plan.use_of(operator), stage.device != "cpu")
        yield from [f'bolt "{operator.use.bolt}": {first}', *rest]
        if kept := kept_for_ever(operator.spec, operator.use):
            yield f"(keeps for ever: {kept})"
    elif isinstance(operator, OrderExec):
        yield f"order rows of equal time by a hash of {', '.join(operator.columns) or 'nothing'}"
    else:
        steps = [text for step in operator.steps if (text := _step(step))]
        fused = len(steps) > 1 and operator.program.kernels()
        yield from ["fused:", *_indented(steps)] if fused else steps
        yield from (f"(on the host, by Arrow: {part})" for part in operator.program.on_host)


def _step(step: Filter | Project) -> str | None:
    if isinstance(step, Filter):
        return f'bolt "{step.bolt}": keep {step.predicate}'
    computed = [f"{name} = {typed}" for name, typed in step.columns.items() if typed.path is None]
    return f'bolt "{step.bolt}": compute {", ".join(computed)}' if computed else None


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _indented(lines: Iterable[str]) -> list[str]:
    return [_INDENT + line for line in lines]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
