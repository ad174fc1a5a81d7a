"""Reads a running job's counters. It takes no lock that a slow spout or bolt could hold."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US
from streamgpu.planner.plan import Stage
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.receivers import Receiver
from streamgpu.runtime.sink_task import SinkTask
from streamgpu.runtime.spout_task import SpoutTask
from streamgpu.runtime.task import Task

Tasks = Mapping[Stage, Sequence[Task]]

_ROW_COUNTS = ("rows_read", "rows_late", "rows_rejected", "rows_skipped")


def measure(tasks: Tasks, feeds: Mapping[Stage, Feed]) -> dict[str, Any]:
    spouts = {stage.name: _spout(feed, tasks[stage]) for stage, feed in feeds.items()}
    everything = [task for instances in tasks.values() for task in instances]
    sinks = {task.stage.name: {"rows_written": task.rows_written} for task in everything if isinstance(task, SinkTask)}
    return {
        **{count: sum(spout[count] for spout in spouts.values()) for count in _ROW_COUNTS},
        "rows_written": sum(sink["rows_written"] for sink in sinks.values()),
        "spouts": spouts,
        "sinks": sinks,
        "stages": {stage.name: _stage(stage, instances) for stage, instances in tasks.items()},
    }


def delays_needed(tasks: Tasks) -> dict[str, timedelta]:
    needed = {
        stage.name: max((task.counts.delay_needed_us for task in instances if isinstance(task, SpoutTask)), default=0)
        for stage, instances in tasks.items()
    }
    return {name: timedelta(microseconds=delay_us) for name, delay_us in needed.items() if delay_us}


def _spout(feed: Feed, tasks: Sequence[Task]) -> dict[str, Any]:
    counts = [task.counts for task in tasks if isinstance(task, SpoutTask)]
    totals = {name: sum(getattr(each, name) for each in counts) for name in (*_ROW_COUNTS, "bytes_read")}
    watermark_us, lag = feed.watermark_us, feed.partitions.lag
    progress = None
    if feed.total_bytes:
        progress = min(1.0, totals["bytes_read"] / feed.total_bytes)
    elif feed.read.spout.bounded and lag is not None and totals["rows_read"]:
        progress = totals["rows_read"] / (totals["rows_read"] + lag)
    return totals | {
        "lag": lag,
        "watermark_ms": watermark_us // MILLISECOND_US if BEFORE_ALL_US < watermark_us < AFTER_ALL_US else None,
        "progress": progress,
    }


def _stage(stage: Stage, tasks: Sequence[Task]) -> dict[str, Any]:
    return {
        "tasks": stage.tasks,
        "device": stage.device,
        "busy_seconds": sum(task.busy_seconds for task in tasks),
        "queued_bytes": sum(task.inbox.nbytes for task in tasks if isinstance(task, Receiver)),
    }
