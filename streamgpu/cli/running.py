"""Runs topologies in the foreground, alone or as tenants of this process, and shows their progress and summaries.

Progress goes to standard error: a live table on a terminal, and plain lines elsewhere. `--report` writes the summaries
as JSON.
"""

import json
import logging
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import typer

from streamgpu.checkpoints.listing import StoreListing
from streamgpu.checkpoints.storage import LocalStorage, find_storage
from streamgpu.cli.logs import as_json, message, say, show
from streamgpu.core.errors import StreamError, TopologyError
from streamgpu.core.options import RunOptions
from streamgpu.core.time import MILLISECOND_US, format_time
from streamgpu.planner.logical import Write
from streamgpu.runtime.control.job import Job
from streamgpu.runtime.control.report import Report
from streamgpu.runtime.control.signals import CutShort, run_all, run_to_end
from streamgpu.topology import Topology

Outcomes = dict[str, Report | StreamError]
"""By topology."""


_TABLE_SECONDS = 0.5
_LINE_SECONDS = 2.0
_LONGEST_LINE_SECONDS = 30.0

Row = dict[str, str]


def summarise(report: Report, prints_rows: bool) -> None:
    """Where rows go to standard output, nothing else does."""
    if prints_rows:
        say(str(report))
    else:
        print(report, flush=True)


@contextmanager
def reporting(file: Path | None, names: list[str]) -> Iterator[Outcomes]:
    """Give a dict for the run to fill. The file is tried first, or a long run might end with nowhere to write.

    `names` may be filled later, once the topologies have been loaded.
    """
    outcomes: Outcomes = {}
    if file is not None:
        _empty(file)
    try:
        yield outcomes
    except CutShort as cut:
        outcomes[cut.report.name] = cut.report
        raise typer.Exit(cut.status) from None
    except StreamError as error:
        if file and not names:
            _write(file, _as_json(None, error))
        outcomes |= {name: error for name in names if name not in outcomes}
        raise
    finally:
        every = [_as_json(name, outcomes[name]) for name in names if name in outcomes]
        if file and every:
            _write(file, every if len(names) > 1 else every[0])


def _empty(file: Path) -> None:
    """An earlier run's summary must not pass for that of one which is killed."""
    if file.suffix in (".py", ".sql"):  # As in `run --report a.py b.py`.
        raise TopologyError(f"--report would overwrite {file}. Give it a file of its own, such as report.json.")
    try:
        file.write_text("")
    except OSError as error:
        raise TopologyError(f"--report {file} cannot be written: {error.strerror}.") from None


def _write(file: Path, value: object) -> None:
    try:
        file.write_text(json.dumps(value, indent=2) + os.linesep)
    except OSError as error:
        raise StreamError(f"The run has ended, but --report {file} cannot be written: {error.strerror}.") from None


def _as_json(name: str | None, outcome: Report | StreamError) -> dict[str, Any]:
    if isinstance(outcome, StreamError):
        return {"name": name, "error": {"type": type(outcome).__name__, "message": message(outcome)}}
    found = {each.name: getattr(outcome, each.name) for each in fields(outcome) if not each.name.startswith("_")}
    needed = {spout: delay.total_seconds() for spout, delay in found.pop("max_delay_needed").items()}
    return found | {"max_delay_needed_seconds": needed, "error": None}


def run_topology(topology: Topology, options: RunOptions) -> Report:
    prints_rows = _prints_rows([topology])
    try:
        report = run_watched(topology, options)
    except CutShort as cut:
        summarise(cut.report, prints_rows)
        raise
    summarise(report, prints_rows)
    return report


def run_watched(topology: Topology, options: RunOptions, seconds: float = math.inf) -> Report:
    """Show its progress, but no summary. It is drained after `seconds`."""
    _check_alone(topology, options)
    job = topology._prepare(options)
    with _watcher() as show:

        def watch(job: Job) -> None:
            show(job)
            if seconds < math.inf and job.metrics()["seconds"] > seconds:
                job._ask_to_stop(drain=True)

        return run_to_end(job, watch)


def run_topologies(topologies: Sequence[Topology], options: RunOptions, outcomes: Outcomes) -> int:
    """Return the exit status. A mistake in any is raised before a row is read; a failure is that tenant's alone."""
    by_name = {topology._graph.name: topology for topology in topologies}
    for name, count in Counter(topology._graph.name for topology in topologies).items():
        if count > 1:
            raise TopologyError(f'{count} topologies are named "{name}". Those that run together need a name each.')
    if options.restore_from is not None or options.rename_state or options.drop_state:
        raise TopologyError(
            "--restore-from, --rename-state and --drop-state are for one topology. Run it alone once, with its "
            "subfolder as --checkpoint."
        )
    if _is_store(options):
        raise TopologyError(
            f"{_named(options)} holds the checkpoints of a topology that ran alone, and those that run together keep "
            "theirs in a subfolder each. To resume it, move the files into a subfolder with its topology's name."
        )
    if options.checkpoint is not None:
        storage = find_storage(options.checkpoint)
        if isinstance(storage, LocalStorage):  # Or it would be made as any other folder above a store is.
            with storage.doing("keep checkpoints in"):
                storage.create()
    tenants = _Tenants(_prints_rows(topologies), outcomes)
    try:
        for name, topology in by_name.items():
            try:
                tenants.running[name] = topology._prepare(topology._completed(_own_store(options, name)))
            except TopologyError:
                raise
            except StreamError as error:
                tenants.fail(name, error)
    except BaseException:
        for job in tenants.running.values():
            job._abandon()
        raise
    status = run_all(list(tenants.running.values()), tenants.watch)
    tenants.watch()
    if any(isinstance(outcome, Report) and outcome.cut_short for outcome in outcomes.values()):
        return status
    return 1 if tenants.failed else 0


def _check_alone(topology: Topology, options: RunOptions) -> None:
    """Refuse to start afresh beside the checkpoints that it left as a tenant, since it would repeat its output."""
    name = topology._graph.name
    if not _is_store(options) and _is_store(own := _own_store(options, name)):
        raise TopologyError(
            f'topology "{name}" last ran with others, so its checkpoints are in a subfolder. '
            f"To resume it alone, give --checkpoint {_named(own)}"
        )


def _prints_rows(topologies: Sequence[Topology]) -> bool:
    steps = [node.step for topology in topologies for node in topology._graph.nodes]
    return any(isinstance(step, Write) and step.sink.writes_to_stdout for step in steps)


def _is_store(options: RunOptions) -> bool:
    if options.checkpoint is None:
        return False
    storage = find_storage(options.checkpoint)
    with storage.doing("read"):
        return bool(StoreListing(storage.list()).kinds)


def _named(options: RunOptions) -> str:
    assert options.checkpoint is not None
    return find_storage(options.checkpoint).label


def _own_store(options: RunOptions, name: str) -> RunOptions:
    if options.checkpoint is None:
        return options
    location = os.fspath(options.checkpoint)
    folder = re.sub(r"[%/]|^\.", lambda unsafe: f"%{ord(unsafe[0]):02X}", name)
    if "://" in location:
        place, mark, query = location.partition("?")
        location = f"{place.rstrip('/')}/{quote(folder)}{mark}{query}"
    else:
        location = os.path.join(location, folder)
    return replace(options, checkpoint=location)


class _Tenants:
    """The topologies that run together.

    Each one's summary or error is shown as soon as it ends, since the others may never end.
    """

    def __init__(self, prints_rows: bool, outcomes: Outcomes) -> None:
        self._outcomes = outcomes
        self.running: dict[str, Job] = {}
        self.failed = False
        self._prints_rows = prints_rows
        self._started_at: float | None = None
        self._shown_seconds = 0.0

    def fail(self, name: str, error: StreamError) -> None:
        self.failed, self._outcomes[name] = True, error
        say(f'Topology "{name}" failed.', logging.ERROR)
        show(error)

    def watch(self) -> None:
        for name, job in list(self.running.items()):
            try:
                self._outcomes[name] = report = job.wait(0)
                summarise(report, self._prints_rows)
            except TimeoutError:
                continue
            except StreamError as error:
                self.fail(name, error)
            del self.running[name]
        self._started_at = self._started_at or time.monotonic()
        seconds = time.monotonic() - self._started_at
        if _line_is_due(seconds, self._shown_seconds):
            self._shown_seconds = seconds
            for name, job in self.running.items():
                counts = job.metrics()
                facts = "  ".join(
                    f"{what} {counts[f'rows_{what}']:,}" for what in ("read", "late", "dropped", "rejected", "written")
                )
                rows = {key: count for key, count in counts.items() if key.startswith("rows_")}
                say(f"[{seconds:.0f} s] topology {name}  {facts}", topology=name, **rows)


class _Sampler:
    """The source of progress rows: one for each spout, with its rate since the previous sample."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._read: dict[str, int] = {}

    def rows(self, metrics: dict[str, Any]) -> list[Row]:
        elapsed, self.seconds = metrics["seconds"] - self.seconds, metrics["seconds"]
        rows = []
        for name, spout in metrics["spouts"].items():
            rate = (spout["rows_read"] - self._read.get(name, 0)) / elapsed if elapsed else 0
            self._read[name] = spout["rows_read"]
            watermark_ms = spout["watermark_ms"]
            rows.append({
                "spout": name,
                "read": f"{spout['rows_read']:,}",
                "rate": f"{rate:,.0f}/s",
                "lag": "" if spout["lag"] is None else f"{spout['lag']:,}",
                "watermark": "" if watermark_ms is None else format_time(watermark_ms * MILLISECOND_US),
                "late": f"{spout['rows_late']:,}",
                "rejected": f"{spout['rows_rejected']:,}",
                "progress": "" if spout["progress"] is None else f"{spout['progress']:.0%}",
            })  # fmt: skip
        return rows


@contextmanager
def _watcher() -> Iterator[Callable[[Job], None]]:
    """Give a function to be called with the job several times a second."""
    if as_json() or not sys.stderr.isatty():
        yield _plain_lines()
        return
    from rich.console import Console
    from rich.live import Live

    sampler = _Sampler()
    # Output that is piped must stay in its pipe; on the terminal it scrolls above the table.
    settings = {"auto_refresh": False, "transient": True, "redirect_stdout": sys.stdout.isatty()}
    with Live(console=Console(stderr=True, soft_wrap=False), **settings) as live:  # type: ignore[arg-type]

        def watch(job: Job) -> None:
            metrics = job.metrics()
            if metrics["seconds"] - sampler.seconds >= _TABLE_SECONDS or not sampler.seconds:
                live.update(_table(sampler.rows(metrics), metrics), refresh=True)

        yield watch


def _line_is_due(seconds: float, last_seconds: float) -> bool:
    """Progress lines come often at first, when someone is looking, and then seldom enough for a log."""
    return seconds - last_seconds >= min(max(_LINE_SECONDS, last_seconds / 4), _LONGEST_LINE_SECONDS)


def _plain_lines() -> Callable[[Job], None]:
    sampler = _Sampler()

    def watch(job: Job) -> None:
        metrics = job.metrics()
        if _line_is_due(metrics["seconds"], sampler.seconds):
            for row in sampler.rows(metrics):
                facts = "  ".join(f"{name} {value}" for name, value in row.items() if value)
                counts = {name: count for name, count in metrics.items() if name.startswith("rows_")}
                say(f"[{sampler.seconds:.0f} s] {facts}  written {metrics['rows_written']:,}", **counts)

    return watch


def _table(rows: list[Row], metrics: dict[str, Any]) -> Any:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    caption = f"{metrics['seconds']:.0f} s, {metrics['rows_written']:,} rows written. Ctrl-C stops."
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False, collapse_padding=True)
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    for name in columns:
        table.add_column(name, justify="left" if name == "spout" else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row[name]) for name in columns))  # As Text, a name in brackets is no markup.
    return table
