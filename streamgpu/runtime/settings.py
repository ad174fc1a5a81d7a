"""How a job is to be run, as every process that takes part needs to know it."""

from dataclasses import dataclass

from streamgpu.checkpoints.locations import Location


@dataclass(frozen=True, kw_only=True)
class Settings:
    threads: int | None = None
    """On each worker. None is all that it has."""
    device: str = "auto"
    checkpoint: Location | None = None
    interval_us: int = 0
    suspend_at_end: bool = False
    scheduler: str = "default"
    autoscale: bool = True
    sharing: str | None = None
