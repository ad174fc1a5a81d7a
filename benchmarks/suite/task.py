"""What an engine is asked to do, in the same words for every engine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Task:
    job: str
    """ "windows" is the reference job, "relay" filters and projects, and "nexmark" runs `query`. Others are rows."""
    source: str
    """A file, a topic of `servers`, or the folder that holds a file for each of `tables`."""
    events: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    """Those to read, with their SQL types. The reference job also sums any after the third."""
    out: str = ""
    """An empty folder for this run. Files of results go in its subfolder `auctions`."""
    threads: int = 1
    device: str = "cpu"
    checkpoints: bool = False
    """One a second."""
    servers: str | None = None
    target: str | None = None
    """The topic that a relay writes."""
    live: bool = False
    """A relay that never ends, at least once and tuned for latency. Otherwise it is exactly-once."""
    query: int = 0
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    memory_limit: int | None = None
    """In bytes, for the jobs of `spilling.py`, whose `tables` are Parquet files."""
    keep_rows: bool = False
    """Whether a query's results are written out, or only counted."""
