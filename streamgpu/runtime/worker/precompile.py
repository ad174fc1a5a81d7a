"""Which kernels an assignment needs, so that they are compiled before any row waits for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamgpu.devices import recording
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.spec import StatefulSpec
from streamgpu.planner.plan import Link, Plan, SpecExec, Stage, Target
from streamgpu.runtime.assignment import Assignment, Subtask


def as_placed(plan: Plan, assignment: Assignment, devices: Mapping[str, str] | None = None) -> Plan:
    """Return a copy of the plan with each stage's tasks, and the device of its first unless `devices` names one."""
    copies = {}
    for stage in plan.stages:
        subtasks = assignment.stages[stage.name].subtasks
        device = (devices or {}).get(stage.name, subtasks[0].slot.device)
        copies[stage] = replace(stage, tasks=len(subtasks), device=device, reasons=list(stage.reasons))

    def copy(target: Target, sender: Stage) -> Target:
        if isinstance(target, Link):
            return Link(target.operator, [copy(each, sender) for each in target.targets])
        to = copies[target.to]
        return replace(target, to=to, to_host=to.takes_arrow or to.device != sender.device)

    for stage in copies.values():
        stage.ports = {name: [copy(target, stage) for target in targets] for name, targets in stage.ports.items()}
    return replace(plan, stages=list(copies.values()))


def kernels_of(plan: Plan, assignment: Assignment, tasks: Sequence[tuple[Stage, Subtask]]) -> list[Kernel]:
    """Return the kernels that these tasks need. The tasks share a device."""
    devices = {stage.name: subtask.slot.device for stage, subtask in tasks}
    placed = as_placed(plan, assignment, devices)
    stages = [stage for stage in placed.stages if stage.name in devices]
    kernels = [kernel for stage in stages for kernel in placed.kernels(stage)]
    # Partial aggregates also cross between workers, and are the form in which state moves.
    for stage in stages if assignment.epoch or len(assignment.workers) > 1 else ():
        for operator in (link.operator for link in stage.links() if link.stateful_bolt):
            assert isinstance(operator, SpecExec)
            spec, on_gpu = operator.spec, stage.device != "cpu"
            kernels += spec.kernels(replace(operator.use, merges=True), on_gpu)
            if assignment.epoch and isinstance(spec, StatefulSpec):
                kernels += spec.moving_kernels(operator.use, on_gpu)
    return [*kernels, *recording.KERNELS] if kernels else []
