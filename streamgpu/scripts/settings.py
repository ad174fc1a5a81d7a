"""What SET can say: the settings of a script's topology, and of its runs."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlglot import exp

from streamgpu.core.errors import TopologyError
from streamgpu.core.options import RunOptions
from streamgpu.dsl.options import checked
from streamgpu.expr.host.zones import find_zone
from streamgpu.scheduler.dispatch import PRIORITIES
from streamgpu.scripts.options import KnownOptions, Options
from streamgpu.topology import Topology

ZONE, _IDLE = "table.local-time-zone", "table.exec.source.idle-timeout"
_STORES = "execution.checkpointing.dir", "state.checkpoints.dir"
JOB_IDENTITY = ("pipeline.name", *_STORES)
"""The settings by which a run is taken for another run of the same job."""
_KEPT = "execution.checkpointing.num-retained", "state.checkpoints.num-retained"
_INTERVAL, _TTL = "execution.checkpointing.interval", "table.exec.state.ttl"
# These are listed, since a misspelt folder or interval must not pass for one of them.
_CHECKPOINT_TUNING = """mode timeout min-pause max-concurrent-checkpoints tolerable-failed-checkpoints unaligned*
externalized-checkpoint-retention aligned-checkpoint-timeout alignment-timeout incremental storage savepoint-dir
local-backup.* file-merging.* checkpoints-after-tasks-finish* interval-during-backlog cleaner.* create-subdir
data-inline-threshold write-buffer-size"""
_KNOWN = KnownOptions(
    used=(
        *("pipeline.name", "pipeline.max-parallelism", "parallelism.default", "execution.runtime-mode", "io.tmp.dirs"),
        *(ZONE, _IDLE, _TTL, _INTERVAL, *_STORES, *_KEPT),
        *("streamgpu.latency", "streamgpu.memory-limit", "streamgpu.priority"),
    ),
    tuning=(
        *("table.exec.mini-batch.*", "table.optimizer.*", "table.exec.resource.*", "table.dml-sync"),
        *("table.exec.sink.upsert-materialize", "table.exec.sink.keyed-shuffle", "execution.buffer-timeout*"),
        *("pipeline.object-reuse", "pipeline.auto-watermark-interval", "pipeline.operator-chaining*"),
        *(f"execution.checkpointing.{name}" for name in _CHECKPOINT_TUNING.split()),
        *("state.backend*", "state.savepoints.dir", "state.checkpoint-storage"),
        *("restart-strategy*", "jobmanager.*", "taskmanager.*", "rest.*", "sql-client.*", "metrics.*"),
    ),
    refused=dict.fromkeys(
        ("execution.savepoint.*", "execution.state-recovery.*"),
        "Flink's savepoints cannot be read. For one of ours, give --restore-from.",
    ),
)
_log = logging.getLogger("streamgpu")


class ScriptTopology(Topology):
    """A script's topology, with the run options that the script has set."""

    run_options: Mapping[str, Any] = {}

    def _completed(self, options: RunOptions) -> RunOptions:
        """A flag comes before a SET."""
        settings = {name: value for name, value in self.run_options.items() if getattr(options, name) is None}
        if options.checkpoint is None and "checkpoint" not in settings:
            settings.pop("keep_checkpoints", None)
            if settings.pop("checkpoint_interval", None):
                _log.warning("No checkpoint will be taken, since there is no '%s' and no --checkpoint.", _STORES[0])
        return checked(replace(options, **settings))


class Settings:
    """The checked values of some SET statements, of which a later one replaces an earlier."""

    def __init__(self, statements: Iterable[exp.Expr], variables: Mapping[str, str]) -> None:
        options = self._options = Options(None, statements, variables)
        options.check(_KNOWN, "SET")
        options.choice("execution.runtime-mode", {"streaming": True}, "streaming")
        if options.duration(_TTL):
            raise options.error(
                _TTL,
                f"'{_TTL}' is not supported, since results would depend on the wall clock. Leave it out: state beyond "
                "the memory limit goes to disk, and `streamgpu explain` says which steps keep theirs for ever.",
            )
        self.time_zone = (options.text(ZONE) or "UTC").replace("GMT+", "+").replace("GMT-", "-")
        try:
            find_zone(self.time_zone)
        except TopologyError as problem:
            raise options.error(ZONE, f"{problem}.") from None
        self.idle_timeout: timedelta | None = options.duration(_IDLE) or None
        self._of_topology = {
            "latency": options.duration("streamgpu.latency"),
            "priority": options.choice("streamgpu.priority", {each: each for each in PRIORITIES}, "normal"),
            "key_groups": options.integer("pipeline.max-parallelism"),
            "memory_limit": options.size("streamgpu.memory-limit"),
        }
        store = next(filter(None, map(options.text, _STORES)), None)
        self._of_run = {
            "threads": options.integer("parallelism.default"),
            "checkpoint": store,
            "checkpoint_interval": options.duration(_INTERVAL),
            "keep_checkpoints": next(filter(None, map(options.integer, _KEPT)), None),
            "spill_dir": (options.text("io.tmp.dirs") or "").split(",")[0] or None,
        }

    def topology(self, name: str, suffix: str = "") -> ScriptTopology:
        """Make an empty topology. `name` is for one that the script has not named."""
        topology = ScriptTopology((self._options.text("pipeline.name") or name) + suffix, **_given(self._of_topology))
        topology.run_options = _given(self._of_run)
        return topology


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
