"""Adds the executors' statuses up into `Job.metrics()`, in values that JSON can hold."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US
from streamgpu.planner.logical import Read, Write
from streamgpu.planner.plan import Plan
from streamgpu.runtime.assignment import Assignment, StageAssignment
from streamgpu.runtime.metrics.counters import ExecutorStatus, SourceStatus, TaskStatus, added

ROW_COUNTS = ("rows_read", "rows_late", "rows_rejected", "rows_skipped")
_TRAFFIC = ("rows", "bytes", "bytes_between_nodes")


def measure(plan: Plan, assignment: Assignment, statuses: Sequence[ExecutorStatus]) -> dict[str, Any]:
    tasks, sources = tasks_by_stage(plan, statuses), [source for status in statuses for source in status.sources]
    spouts, sinks = {}, {}
    for stage in plan.stages:
        name, step = stage.name, stage.head.step
        if isinstance(step, Read):
            spouts[name] = _spout(step, tasks[name], [source for source in sources if source.spout == name])
        elif isinstance(step, Write):
            totals = added(task.totals for task in tasks[name])
            rejected = totals["rows_rejected"]
            sinks[name] = {"rows_written": totals["rows_written"] - rejected, "rows_rejected": rejected}
    return {
        **{count: sum(spout[count] for spout in spouts.values()) for count in ROW_COUNTS},
        "rows_rejected": sum(each["rows_rejected"] for each in (*spouts.values(), *sinks.values())),
        "rows_dropped": sum(task.totals.get("rows_dropped", 0) for each in tasks.values() for task in each),
        "rows_written": sum(sink["rows_written"] for sink in sinks.values()),
        "spouts": spouts,
        "sinks": sinks,
        "stages": {name: _stage(assignment, assignment.stages[name], instances) for name, instances in tasks.items()},
        "edges": [edge for name, instances in tasks.items() for edge in _edges(name, instances)],
        "state_bytes": dict(added(status.state_bytes for status in statuses)),
        "spilled_bytes": dict(added(status.spilled_bytes for status in statuses)),
        "workers": {status.worker: dict(status.tenant) for status in statuses if status.worker in assignment.workers},
    }


def tasks_by_stage(plan: Plan, statuses: Sequence[ExecutorStatus]) -> dict[str, list[TaskStatus]]:
    tasks: dict[str, list[TaskStatus]] = {stage.name: [] for stage in plan.stages}
    for task in (task for status in statuses for task in status.tasks):
        tasks[task.stage].append(task)
    return tasks


def delays_needed(statuses: Sequence[ExecutorStatus]) -> dict[str, timedelta]:
    """Return, for each spout that has read late rows, the `max_delay` with which none would have been late."""
    late = sorted((task.delay_needed_us, task.stage) for status in statuses for task in status.tasks)
    return {spout: timedelta(microseconds=delay_us) for delay_us, spout in late if delay_us}


def _spout(read: Read, tasks: Sequence[TaskStatus], sources: Sequence[SourceStatus]) -> dict[str, Any]:
    totals = added(task.totals for task in tasks)
    watermark_us = min((source.watermark_us for source in sources), default=BEFORE_ALL_US)
    lags = [source.lag for source in sources if source.lag is not None]
    lag, progress = sum(lags) if lags else None, None
    if total_bytes := max((source.total_bytes or 0 for source in sources), default=0):
        progress = min(1.0, totals["bytes_read"] / total_bytes)
    elif read.spout.bounded and lag is not None and totals["rows_read"]:
        progress = totals["rows_read"] / (totals["rows_read"] + lag)
    return {name: totals[name] for name in (*ROW_COUNTS, "bytes_read")} | {
        "lag": lag,
        "watermark_ms": watermark_us // MILLISECOND_US if BEFORE_ALL_US < watermark_us < AFTER_ALL_US else None,
        "progress": progress,
    }


def _stage(assignment: Assignment, stage_assignment: StageAssignment, tasks: Sequence[TaskStatus]) -> dict[str, Any]:
    totals, slots = added(task.totals for task in tasks), stage_assignment.slots
    return {
        "tasks": stage_assignment.tasks,
        "device": ", ".join(dict.fromkeys(slot.device for slot in slots)),
        "placement": [{"node": assignment.sites[s.worker][0], "worker": s.worker, "device": s.device} for s in slots],
        "rows_in": totals["rows_in"],
        "rows_dropped": totals["rows_dropped"],
        "replays": totals["replays"],
        "general_runs": totals["general_runs"],
        "busy_seconds": float(totals["busy_seconds"]),
        "queued_bytes": sum(task.queued_bytes for task in tasks),
    }


def _edges(source: str, tasks: Sequence[TaskStatus]) -> list[dict[str, Any]]:
    edges = []
    for target in dict.fromkeys(target for task in tasks for target in task.sent):
        sent = added(task.sent.get(target, {}) for task in tasks)
        edges.append({"from": source, "to": target} | {name: sent[name] for name in _TRAFFIC})
    return edges
