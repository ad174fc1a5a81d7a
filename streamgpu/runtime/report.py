"""What a run did."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from streamgpu.core.time import format_duration


@dataclass(frozen=True, kw_only=True)
class Report:
    """`str()` gives the summary."""

    name: str
    seconds: float
    rows_read: int
    """Every record, the late, the rejected and the skipped included."""
    rows_late: int
    rows_rejected: int
    rows_skipped: int
    """Tombstones and empty messages."""
    rows_written: int
    """Over all sinks, those of late and rejected rows included."""
    max_delay_needed: Mapping[str, timedelta]
    """For each spout that had late rows: the least `max_delay` that would have kept them all."""
    stopped: bool
    """Whether it was stopped, and did not reach the end of its input."""

    def __str__(self) -> str:
        rate = self.rows_read / self.seconds if self.seconds else 0
        lines = [
            f'Topology "{self.name}" {"was stopped" if self.stopped else "finished"} after {self.seconds:.2f} s.',
            f"  read     {self.rows_read:>14,} rows, {rate:,.0f} a second",
            f"  late     {self.rows_late:>14,}",
            f"  rejected {self.rows_rejected:>14,}",
            f"  skipped  {self.rows_skipped:>14,}",
            f"  written  {self.rows_written:>14,}",
        ]
        for spout, delay in self.max_delay_needed.items():
            needed = format_duration(delay // timedelta(microseconds=1))
            lines.append(f'Spout "{spout}" would have kept its late rows with max_delay="{needed}".')
        if self.stopped:
            lines.append("With no checkpoint store it drained: open windows were closed and written as they stood.")
        return "\n".join(lines)
