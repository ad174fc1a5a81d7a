"""Jobs' counters as Prometheus metrics. The label is `topology`, since Prometheus keeps `job` for itself."""

import itertools
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from streamgpu.runtime.metrics.counters import LATENCY_BOUNDS_SECONDS
from streamgpu.runtime.metrics.view import View
from streamgpu.web.monitor import JobMonitor

_DEVICE = "worker", "device"
_FAMILIES: dict[str, tuple[Sequence[str], str]] = {
    "healthy": ((), "1 while the job has no problem."),
    "problem": (("kind",), "1 while the job has a problem of this kind."),
    "state": (("state",), "1 for the state that the job is in."),
    "restarts_total": ((), "Restarts from a checkpoint."),
    "rows_read_total": (("spout",), "Records read, the late, rejected and skipped included."),
    "rows_late_total": (("spout",), "Rows that came behind the watermark."),
    "rows_dropped_total": (("stage",), "Late rows that a bolt left out, with no reader for them."),
    "rows_rejected_total": (("spout",), "Bad records."),
    "sink_rows_rejected_total": (("sink",), "Rows that a sink's server can never take."),
    "rows_skipped_total": (("spout",), "Tombstones and empty messages."),
    "read_bytes_total": (("spout",), "Bytes read."),
    "lag_records": (("spout",), "Records that wait to be read."),
    "watermark_timestamp_seconds": (("spout",), "The watermark, since the epoch."),
    "rows_written_total": (("sink",), "Rows given to a sink."),
    "stage_tasks": (("stage",), "Parallelism."),
    "stage_rows_total": (("stage",), "Rows taken in."),
    "stage_replays_total": (("stage",), "Times that a batch ran as a recording."),
    "stage_general_runs_total": (("stage",), "Times that a batch took the general path through recordable steps."),
    "stage_busy_seconds_total": (("stage",), "Time at work, over all tasks."),
    "stage_backpressure_ratio": (("stage",), "The share of the last few seconds spent waiting on a full channel."),
    "stage_queued_bytes": (("stage",), "What waits in its channels."),
    "stage_bottleneck": (("stage",), "1 for the stage that limits the job."),
    "state_bytes": (("bolt",), "The size of a bolt's state in memory."),
    "spilled_bytes": (("bolt",), "The size of a bolt's state that has spilled."),
    "device_busy_seconds_total": (_DEVICE, "Time for which the built-in bolts had the device."),
    "device_wait_seconds_total": (_DEVICE, "Time for which they waited for it."),
    "device_memory_bytes": (_DEVICE, "A GPU's memory in use."),
    "checkpoints_completed_total": ((), "Checkpoints that were committed."),
    "checkpoints_failed_total": ((), "Checkpoints that an error cut short."),
    "checkpoint_duration_seconds": ((), "How long the last good checkpoint took."),
    "checkpoint_timestamp_seconds": ((), "When the last good checkpoint ended, since the epoch."),
}
_KINDS = "stalled", "watermark", "checkpoint", "failed", "unreachable"

Sample = tuple[str, Sequence[str], float | None]


def exposition(monitors: Sequence[JobMonitor], accept: str) -> tuple[bytes, str]:
    """Return the body and its content type."""
    registry = CollectorRegistry()
    registry.register(_JobCollector(monitors))
    encode, content_type = choose_encoder(accept)
    return encode(registry), content_type


class _JobCollector(Collector):
    """The Prometheus collector of every job's metrics."""

    def __init__(self, monitors: Sequence[JobMonitor]) -> None:
        self._monitors = monitors

    def collect(self) -> list[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                f"streamgpu_{name}", text, labels=["topology", *labels]
            )
            for name, (labels, text) in _FAMILIES.items()
        }
        text = "For each row, the time from a spout's read to a sink's write."
        latency = HistogramMetricFamily("streamgpu_latency_seconds", text, labels=["topology", "sink"])
        bounds = [*(str(float(bound)) for bound in LATENCY_BOUNDS_SECONDS), "+Inf"]
        for monitor in self._monitors:
            view = monitor.view
            for name, labels, value in itertools.chain(_judged(monitor), _counted(view)):
                if value is not None:
                    families[name].add_metric([monitor.name, *labels], value)
            for sink in view["metrics"]["sinks"] if "stages" in view else ():
                stage = view["stages"][sink]
                buckets = list(zip(bounds, itertools.accumulate(stage["latency_rows"]), strict=True))
                latency.add_metric([monitor.name, sink], buckets, stage["latency_seconds"])
        return [family for family in (*families.values(), latency) if family.samples]


def _judged(monitor: JobMonitor) -> Iterator[Sample]:
    facts = monitor.facts
    yield "healthy", (), not facts["problems"]
    yield "state", (facts["state"],), 1
    yield "restarts_total", (), facts["restarts"]
    for kind in _KINDS:
        yield "problem", (kind,), any(problem["kind"] == kind for problem in facts["problems"])
    for name, stage in facts["stages"].items():
        yield "stage_backpressure_ratio", (name,), stage["backpressure"]
        yield "stage_bottleneck", (name,), name == facts["bottleneck"]
    for device in facts["devices"]:
        yield "device_memory_bytes", (device["worker"], device["device"]), device["memory_bytes"]
    if checkpoints := facts["checkpoints"]:
        yield "checkpoints_completed_total", (), checkpoints["completed"]
        yield "checkpoints_failed_total", (), checkpoints["failed"]
        for last in [each for each in checkpoints["history"] if not each["error"]][-1:]:
            yield "checkpoint_duration_seconds", (), last["seconds"]
            yield "checkpoint_timestamp_seconds", (), last["at"]


def _counted(view: View) -> Iterator[Sample]:
    metrics = view["metrics"]
    for name, spout in metrics.get("spouts", {}).items():
        for count in ("read", "late", "rejected", "skipped"):
            yield f"rows_{count}_total", (name,), spout[f"rows_{count}"]
        yield "read_bytes_total", (name,), spout["bytes_read"]
        yield "lag_records", (name,), spout["lag"]
        yield "watermark_timestamp_seconds", (name,), spout["watermark_ms"] and spout["watermark_ms"] / 1000
    for name, sink in metrics.get("sinks", {}).items():
        yield "rows_written_total", (name,), sink["rows_written"]
        yield "sink_rows_rejected_total", (name,), sink["rows_rejected"]
    for name, stage in metrics.get("stages", {}).items():
        yield "stage_tasks", (name,), stage["tasks"]
        yield "stage_rows_total", (name,), stage["rows_in"]
        yield "stage_replays_total", (name,), stage["replays"]
        yield "stage_general_runs_total", (name,), stage["general_runs"]
        yield "rows_dropped_total", (name,), stage["rows_dropped"]
        yield "stage_busy_seconds_total", (name,), stage["busy_seconds"]
        yield "stage_queued_bytes", (name,), stage["queued_bytes"]
    for family in "state_bytes", "spilled_bytes":
        for name, nbytes in metrics.get(family, {}).items():
            yield family, (name,), nbytes
    for worker, tenant in metrics.get("workers", {}).items():
        for device, used in tenant.get("devices", {}).items():
            yield "device_busy_seconds_total", (worker, device), used["busy_seconds"]
            yield "device_wait_seconds_total", (worker, device), used["waited_seconds"]
