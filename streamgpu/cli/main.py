"""The commands."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from streamgpu.cli import checkpoints, simulate
from streamgpu.cli import cluster as cluster_commands
from streamgpu.cli.examples import add_examples, epilog
from streamgpu.cli.loading import is_script, load_topologies, load_topology
from streamgpu.cli.logs import configure, reported
from streamgpu.cli.options import CLUSTER, JOB, UI, File, LogFormat, LogLevel, Params, ReportFile, one_of, run_flags
from streamgpu.cli.running import reporting, run_topologies, run_topology
from streamgpu.cli.sources import peek, schema
from streamgpu.core.options import RunOptions
from streamgpu.core.time import SECOND_US, parse_duration
from streamgpu.scripts.advice import advising_in_sql

app = typer.Typer(
    help="Stream processing in Python, on compiled CPU and CUDA kernels.",
    no_args_is_help=True,
    epilog=epilog("demo", "run job.py --ui", "run --help"),
    pretty_exceptions_enable=False,
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"streamgpu {version('streamgpu')}")
        raise typer.Exit


@app.callback()
def _before(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@run_flags(*JOB, *CLUSTER, *UI)
def run(
    files: Annotated[
        list[Path], typer.Argument(help="Python files, each with a `topology` or a `build()`, or scripts of SQL.")
    ],
    params: Params = None,
    *,
    options: RunOptions,
    report: ReportFile = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run topologies to the end of their input, or until Ctrl-C. Several share this machine's devices."""
    configure(log_level, log_format)
    names: list[str] = []
    with reported(), reporting(report, names) as outcomes:
        topologies = load_topologies(files, params or [])
        names += [topology.name for topology in topologies]
        if len(topologies) > 1:
            raise typer.Exit(run_topologies(topologies, options, outcomes))
        with advising_in_sql() if is_script(files[0]) else contextlib.nullcontext():
            outcomes[names[0]] = run_topology(topologies[0], topologies[0]._completed(options))


@app.command()
@run_flags(*JOB, *CLUSTER)
def explain(
    file: File,
    params: Params = None,
    *,
    options: RunOptions,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also print the kernels' source.")] = False,
    format: Annotated[str, typer.Option(callback=one_of("text", "mermaid"), help="text, or mermaid.")] = "text",
) -> None:
    """Show what would run where, and why."""
    with reported():
        topology = load_topology(file, params or [])
        options = topology._completed(options)
        print(topology._mermaid(options) if format == "mermaid" else topology._explain(options, kernels))


@app.command()
@run_flags("threads", "device", "ui", "ui_port", "ui_host", "ui_token", ui=True)
def demo(
    events: Annotated[int, typer.Option(min=1, help="How many bids to make.")] = 3_000_000,
    *,
    options: RunOptions,
    live: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="How long it then runs on live bids, with the dashboard.",
            show_default="2m on a terminal, else 10s",
        ),
    ] = None,
    report: ReportFile = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run the reference job on made-up bids: at full speed, then live. It needs no broker, GPU or data."""
    from streamgpu.cli.demo import run_demo

    configure(log_level, log_format)
    with reported(), reporting(report, ["hot-auctions"]) as outcomes:
        live_us = parse_duration(live or ("2m" if sys.stdout.isatty() else "10s"), "live", allow_zero=True)
        outcomes["hot-auctions"] = run_demo(events, options, live_us / SECOND_US)


@app.command()
@run_flags("threads", "device")
def sql(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="Tables, as [NAME=]SOURCE: a file, a folder, a glob or kafka://HOST:PORT/TOPIC. Or a .sql file of "
            "definitions.",
            show_default=False,
        ),
    ] = None,
    execute: Annotated[str | None, typer.Option("--execute", "-e", metavar="SQL", help="Run this, and exit.")] = None,
    params: Params = None,
    *,
    options: RunOptions,
    format: Annotated[
        str, typer.Option(callback=one_of("table", "json"), help="table, or json for every row as a line.")
    ] = "table",
    rows: Annotated[int, typer.Option("--rows", "-n", min=1, max=100_000, help="The most that a table shows.")] = 40,
) -> None:
    """Explore files and topics in SQL, with a live view of a result that changes."""
    from streamgpu.cli.shell import Shell

    configure("warning")
    with reported():
        shell = Shell(params or [], options, format, rows)
        for source in sources or []:
            shell.attach(source)
        if execute is None and sys.stdin.isatty():
            shell.converse()
        else:
            shell.execute(sys.stdin.read() if execute is None else execute)


@app.command()
def doctor() -> None:
    """Report devices, extras and the kernel cache, and check each device's answers."""
    from streamgpu.cli.doctor import run_doctor

    raise typer.Exit(0 if run_doctor() else 1)


app.command()(schema)
app.command()(peek)
app.command()(checkpoints.savepoint)
cluster_commands.register(app)
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(simulate.app, name="simulate")
add_examples(app)


def main() -> None:
    configure()
    app(prog_name="streamgpu")
