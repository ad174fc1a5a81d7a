"""The commands that manage the jobs of a cluster, and serve their dashboard."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamgpu.cli.loading import load_topology
from streamgpu.cli.logs import configure, print_table, reported
from streamgpu.cli.options import JOB, AsJson, File, LogFormat, LogLevel, Params, run_flags
from streamgpu.core.errors import TopologyError
from streamgpu.core.masking import sanitize
from streamgpu.core.options import RunOptions
from streamgpu.web.settings import WebSettings

if TYPE_CHECKING:
    from streamgpu.checkpoints.savepoints import Savepoint
    from streamgpu.cluster.session import Session

Address = Annotated[
    str, typer.Option("--cluster", metavar="ADDRESS", envvar="STREAMGPU_CLUSTER", help="HOST:PORT of Ray's head node.")
]
Name = Annotated[str, typer.Argument(help="The topology's name.")]


def register(app: typer.Typer) -> None:
    for command in (submit, list_jobs, kill, activate, deactivate, rebalance, drain, ui):
        app.command(command.__name__.removesuffix("_jobs"), rich_help_panel="On a cluster")(command)


@run_flags(*JOB)
def submit(file: File, params: Params = None, *, options: RunOptions, cluster: Address = "auto") -> None:
    """Give a topology to a cluster, where it runs on after this command."""
    from streamgpu.cluster import client

    with reported():
        _refuse_local(cluster)
        topology = load_topology(file, params or [])
        options = topology._completed(options)
        topology._check(options)
        update = client.submit(topology._graph, options, cluster)
    state = f"waits for room: {update.reason}" if update.state == "waiting" else "is running"
    print(update.record.report or f'Topology "{topology.name}" {state}.')


def list_jobs(
    cluster: Address = "auto",
    workers: Annotated[bool, typer.Option("--workers", help="List the workers instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the jobs that run, wait or have lately ended."""
    from streamgpu.cluster.session import NoMasterError

    found: list[dict[str, Any]] = []
    with reported(), contextlib.suppress(NoMasterError), _session(cluster, for_jobs=False) as session:
        found = session.call("workers" if workers else "jobs")
    found = [each | {"reason": each["reason"] and sanitize(each["reason"])} for each in found]
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found:
        print(f"The cluster has no {'workers yet. They start with its first job' if workers else 'jobs'}.")
    else:
        rows = list(map(_worker_row if workers else _job_row, found))
        print_table(list(rows[0]), [list(row.values()) for row in rows])
        for each in found:
            if each["reason"]:
                print(f'"{each["name"]}" {"waits" if each["state"] == "waiting" else "failed"}: {each["reason"]}')


def kill(
    name: Name,
    cluster: Address = "auto",
    drain: Annotated[bool, typer.Option("--drain", help="Close its windows, and finish it for good.")] = False,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for what it has read to be written.")] = False,
) -> None:
    """Stop a job. With checkpoints it is suspended, and submitting it again resumes it."""
    from streamgpu.cluster.client import follow

    if drain and now:
        raise typer.BadParameter("--drain and --now exclude each other.")
    with _job(cluster, name) as (session, id):
        before = session.call("poll", id, 0, False).serial
        if now:
            session.call("cancel", id, "It was ended by `streamgpu kill --now`.", False)
        else:
            session.call("request", id, drain=drain)
        record = follow(session, id, after=before).record
        if record.error is not None and not now:
            raise record.error
    print(record.report or f'Topology "{name}" was ended. What it did after its last checkpoint is discarded.')


def activate(name: Name, cluster: Address = "auto") -> None:
    """Let a job's spouts read again."""
    with _job(cluster, name) as (session, id):
        session.call("request", id, paused=False)
    print(f'Topology "{name}" is active.')


def deactivate(name: Name, cluster: Address = "auto") -> None:
    """Pause a job's spouts. It keeps its state and its tasks."""
    with _job(cluster, name) as (session, id):
        session.call("request", id, paused=True)
    print(f'Topology "{name}" is inactive.')


def rebalance(
    name: Name,
    executors: Annotated[
        list[str], typer.Option("--executors", "-e", metavar="BOLT=N", help="A bolt's or sink's tasks.")
    ],
    cluster: Address = "auto",
    device: Annotated[str | None, typer.Option(help="Also move those tasks to this device.")] = None,
    worker: Annotated[str | None, typer.Option(help="Also move those tasks to this worker.")] = None,
) -> None:
    """Change how many tasks a bolt or sink has, or where they are, while rows keep flowing."""
    from streamgpu.cluster.client import LONG_CALL_SECONDS

    parallelism = {}
    for each in executors:
        bolt, _, count = each.rpartition("=")
        if not bolt or not count.isdecimal():
            raise typer.BadParameter(f'"{each}" must be a bolt and a number of tasks, as in -e count=4.')
        parallelism[bolt] = int(count)
    with _job(cluster, name) as (session, id):
        session.call("rebalance", id, parallelism, device=device, worker=worker, timeout_seconds=LONG_CALL_SECONDS)
    print(f'Topology "{name}" is rebalanced: {", ".join(executors)}.')


def drain(
    node: Annotated[str, typer.Argument(help="As `streamgpu list --workers` names it.")],
    cluster: Address = "auto",
    undo: Annotated[bool, typer.Option("--undo", help="Let it have tasks again.")] = False,
) -> None:
    """Move tasks off a node, and place no more there."""
    with reported(), _session(cluster, for_jobs=True) as session:
        session.call("drain", node, undo)
    watch = "`streamgpu list --workers` shows when no job is left on it"
    print(f'Node "{node}" may have tasks again.' if undo else f'Node "{node}" is draining. {watch}.')


@run_flags("ui_port", "ui_host", "ui_token", "stall_after", ui=True)
def ui(
    cluster: Address = "auto",
    *,
    options: RunOptions,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Serve the dashboard, health and metrics of every job on a cluster, until Ctrl-C. The jobs run on."""
    from streamgpu.cluster.session import LOCAL, Session
    from streamgpu.web.server import Server
    from streamgpu.web.submitted import ClusterBoard

    configure(log_level, log_format)
    settings = WebSettings.of(options)
    with reported():
        if cluster == LOCAL:
            raise TopologyError('a "local" cluster lasts for one run. Use `streamgpu run --cluster local --ui`.')
        with Session(cluster) as session:
            stop = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            server = Server(ClusterBoard(session, settings.stall_seconds), settings)
            stop.wait()
            server.close()


def savepoint_of_job(address: str, name: str, path: str) -> "Savepoint":
    from streamgpu.cluster.client import savepoint

    with _job(address, name) as (session, id):
        return savepoint(session, id, path)


def _refuse_local(address: str) -> None:
    if address == "local":
        raise TopologyError('a "local" cluster lasts for one `streamgpu run`. Give the address of a Ray cluster.')


def _session(address: str, *, for_jobs: bool) -> "Session":
    from streamgpu.cluster.session import Session

    _refuse_local(address)
    return Session(address, for_jobs=for_jobs)


@contextlib.contextmanager
def _job(address: str, name: str) -> Iterator[tuple["Session", str]]:
    from streamgpu.cluster.session import NoMasterError

    with reported():
        try:
            session = _session(address, for_jobs=False)
        except NoMasterError:
            raise TopologyError(f'the cluster is running no job named "{name}", nor any other.') from None
        with session:
            yield session, session.call("find", name)


def _job_row(job: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Name": job["name"],
        "State": job["state"],
        "Time": str(timedelta(seconds=round(job["seconds"]))),
        "Tasks": str(sum(stage["tasks"] for stage in job["stages"].values())),
        "Read": f"{job['rows_read']:,}",
        "Written": f"{job['rows_written']:,}",
        "Restarts": str(job["restarts"]),
    }


def _worker_row(worker: Mapping[str, Any]) -> dict[str, str]:
    return {
        "Worker": worker["name"],
        "Node": worker["node"],
        "State": worker["state"],
        "Process": str(worker["pid"] or ""),
        "Threads": f"{worker['threads']:.3g}",
        "GPU": "yes" if worker["gpu"] else "no",
        "Jobs": ", ".join(worker["jobs"]),
    }
