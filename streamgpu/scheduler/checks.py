"""Refuses a description of a cluster or a workload that makes no sense."""

import math
from collections import Counter
from collections.abc import Iterable

from streamgpu.core.errors import TopologyError, suggest
from streamgpu.scheduler.model import Cluster, Workload
from streamgpu.scheduler.problem import slot_name


def check(cluster: Cluster, workload: Workload) -> None:
    if not cluster.processors:
        raise TopologyError("the cluster has no worker to run tasks on.")
    if not workload.demands:
        raise TopologyError("the workload has no stage.")
    _once("the cluster has", (slot_name(each.slot) for each in cluster.processors))
    _once("the workload has", (f'stage "{each.name}"' for each in workload.demands))
    for link in ("node_bytes_per_second", "rack_bytes_per_second", "far_bytes_per_second"):
        check_number(getattr(cluster, link), f"the cluster's {link}", positive=True)
    for processor in cluster.processors:
        for name in ("capacity", "speed"):
            check_number(getattr(processor, name), f"the {name} of {slot_name(processor.slot)}", positive=True)
    for demand in workload.demands:
        of = f'of stage "{demand.name}"'
        for name in ("tasks", "most_workers"):
            check_number(getattr(demand, name), f"the {name} {of}", positive=True)
        for name in ("rows_per_second", "cpu_share", "state_bytes"):
            check_number(getattr(demand, name), f"the {name} {of}")
        if not demand.seconds_per_row:
            raise TopologyError(f'stage "{demand.name}" needs seconds_per_row for "cpu", "gpu" or both.')
        for seconds in demand.seconds_per_row.values():
            check_number(seconds, f"the seconds_per_row {of}")
    order = {each.name: number for number, each in enumerate(workload.demands)}
    for flow in workload.flows:
        what = f'the flow from "{flow.source}" to "{flow.target}"'
        for name in (flow.source, flow.target):
            if name not in order:
                raise TopologyError(f'{what} names no stage "{name}". {suggest(name, order)}'.rstrip())
        if order[flow.source] >= order[flow.target]:
            raise TopologyError(f"{what} runs backwards. List each stage after those that feed it.")
        check_number(flow.bytes_per_second, f"the bytes_per_second of {what}")


def check_number(value: float, what: str, *, positive: bool = False) -> None:
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        raise TopologyError(f"{what} is {value}, and must be {'above 0' if positive else '0 or more'}.")


def check_policy(name: str, known: Iterable[str], what: str) -> None:
    if name not in known:
        raise TopologyError(f'there is no {what} "{name}". {suggest(name, known)}Choose from {", ".join(known)}.')


def _once(owner: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise TopologyError(f"{owner} {name} {count} times.")
