"""The arguments that `run`, `start` and `explain` share."""

import os
from dataclasses import dataclass

from streamgpu.core.location import mistake
from streamgpu.core.time import SECOND_US, Duration, parse_duration
from streamgpu.devices.cpu import core_count
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl import checks
from streamgpu.runtime.coordinator import Checkpointing

Location = str | os.PathLike[str]

_DEFAULT_INTERVAL = "10s"


@dataclass(frozen=True)
class Options:
    threads: int
    device: str
    checkpoint: Location | None
    interval_us: int
    suspend_at_end: bool

    @staticmethod
    def checked(
        threads: int | None, device: str, checkpoint: Location | None, interval: Duration | None, at_end: str
    ) -> "Options":
        check_device_name(device)
        if at_end not in ("finish", "suspend"):
            raise mistake(f'at_end={at_end!r} must be "finish" or "suspend".')
        if checkpoint is None and (interval is not None or at_end == "suspend"):
            given = "checkpoint_interval" if interval is not None else 'at_end="suspend"'
            raise mistake(f"{given} needs checkpoint=, a folder to keep the job's state in.")
        if checkpoint is not None and not (isinstance(checkpoint, str | os.PathLike) and os.fspath(checkpoint)):
            raise mistake(f"checkpoint={checkpoint!r} must be a folder, or a URI such as s3://bucket/folder.")
        interval_us = parse_duration(_DEFAULT_INTERVAL if interval is None else interval, "checkpoint_interval")
        count = checks.optional_count(threads, "threads") or core_count()
        return Options(count, device, checkpoint, interval_us, at_end == "suspend")

    def open_store(self) -> Checkpointing | None:
        if self.checkpoint is None:
            return None
        from streamgpu.checkpoints.store import open_store

        return Checkpointing(open_store(self.checkpoint), self.interval_us / SECOND_US, self.suspend_at_end)
