"""Which kernels a layout needs, so that they are compiled before any row waits for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamgpu.kernels.kernel import Kernel
from streamgpu.planner.plan import Aggregating, Link, Plan, Stage, Target
from streamgpu.runtime.layout import Layout, Seat


def as_laid_out(plan: Plan, layout: Layout, devices: Mapping[str, str] | None = None) -> Plan:
    """Return a copy of the plan with each stage's tasks, and the device of its first unless `devices` names one."""
    copies = {}
    for stage in plan.stages:
        seats = layout.stages[stage.name].seats
        device = (devices or {}).get(stage.name, seats[0].slot.device)
        copies[stage] = replace(stage, tasks=len(seats), device=device, reasons=list(stage.reasons))

    def copy(target: Target, sender: Stage) -> Target:
        if isinstance(target, Link):
            return Link(target.operator, [copy(each, sender) for each in target.targets])
        to = copies[target.to]
        return replace(target, to=to, to_host=to.takes_arrow or to.device != sender.device)

    for stage in copies.values():
        stage.ports = {name: [copy(target, stage) for target in targets] for name, targets in stage.ports.items()}
    return replace(plan, stages=list(copies.values()))


def kernels_of(plan: Plan, layout: Layout, tasks: Sequence[tuple[Stage, Seat]]) -> list[Kernel]:
    """The tasks share a device."""
    devices = {stage.name: seat.slot.device for stage, seat in tasks}
    laid_out = as_laid_out(plan, layout, devices)
    stages = [stage for stage in laid_out.stages if stage.name in devices]
    kernels = [kernel for stage in stages for kernel in laid_out.kernels(stage)]
    # Partial aggregates also cross between workers, and are the form in which state moves.
    for stage in stages if layout.epoch or len(layout.workers) > 1 else ():
        for link in stage.walk():
            if isinstance(link, Link) and isinstance(link.operator, Aggregating):
                aggregation, phase, on_gpu = link.operator.aggregation, link.operator.phase, stage.device != "cpu"
                kernels += aggregation.kernels(phase, on_gpu)
                kernels += aggregation.moving_kernels(on_gpu) if layout.epoch and phase == "final" else []
    return kernels
