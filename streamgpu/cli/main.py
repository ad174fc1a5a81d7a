"""The commands."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from streamgpu.cli import checkpoints, simulate
from streamgpu.cli import cluster as cluster_commands
from streamgpu.cli.dashboard import ui as serve_dashboard
from streamgpu.cli.errors import reported
from streamgpu.cli.examples import add_examples, epilog
from streamgpu.cli.loading import load_topologies, load_topology
from streamgpu.cli.logs import configure
from streamgpu.cli.options import (
    AtEnd,
    Autoscale,
    Checkpoint,
    Cluster,
    DeviceName,
    File,
    Interval,
    LogFormat,
    LogLevel,
    Params,
    ReportFile,
    Scheduler,
    Sharing,
    StallAfter,
    Threads,
    Ui,
    UiHost,
    UiPort,
    UiToken,
    Workers,
    one_of,
    options,
)
from streamgpu.cli.reporting import reporting
from streamgpu.cli.running import run_topology
from streamgpu.cli.schema import schema
from streamgpu.cli.tenants import run_topologies
from streamgpu.core.time import SECOND_US, parse_duration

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
def run(
    files: Annotated[list[Path], typer.Argument(help="Python files, each with a `topology` or a `build()`.")],
    params: Params = None,
    threads: Threads = None,
    device: DeviceName = "auto",
    checkpoint: Checkpoint = None,
    checkpoint_interval: Interval = None,
    at_end: AtEnd = "finish",
    cluster: Cluster = None,
    workers: Workers = None,
    scheduler: Scheduler = "default",
    autoscale: Autoscale = True,
    sharing: Sharing = None,
    ui: Ui = None,
    ui_port: UiPort = None,
    ui_host: UiHost = None,
    ui_token: UiToken = None,
    stall_after: StallAfter = None,
    report: ReportFile = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run topologies to the end of their input, or until Ctrl-C. Several share this machine's devices."""
    configure(log_level, log_format)
    chosen = options(
        threads=threads,
        device=device,
        checkpoint=checkpoint,
        checkpoint_interval=checkpoint_interval,
        at_end=at_end,
        cluster=cluster,
        workers=workers,
        scheduler=scheduler,
        autoscale=autoscale,
        sharing=sharing,
        # A port or a host implies --ui, but one that a variable gives must not override --no-ui.
        **({} if ui is False else {"ui": bool(ui), "ui_port": ui_port, "ui_host": ui_host}),
        ui_token=ui_token,
        stall_after=stall_after,
    )
    names: list[str] = []
    with reported(), reporting(report, names) as outcomes:
        topologies = load_topologies(files, params or [])
        names += [topology.name for topology in topologies]
        if len(topologies) > 1:
            raise typer.Exit(run_topologies(topologies, chosen, outcomes))
        outcomes[names[0]] = run_topology(topologies[0], chosen)


@app.command()
def explain(
    file: File,
    params: Params = None,
    threads: Threads = None,
    device: DeviceName = "auto",
    checkpoint: Checkpoint = None,
    checkpoint_interval: Interval = None,
    at_end: AtEnd = "finish",
    cluster: Cluster = None,
    workers: Workers = None,
    scheduler: Scheduler = "default",
    autoscale: Autoscale = True,
    sharing: Sharing = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Also print the kernels' source.")] = False,
    format: Annotated[str, typer.Option(callback=one_of("text", "mermaid"), help="text, or mermaid.")] = "text",
) -> None:
    """Show what would run where, and why."""
    chosen = options(
        threads=threads,
        device=device,
        checkpoint=checkpoint,
        checkpoint_interval=checkpoint_interval,
        at_end=at_end,
        cluster=cluster,
        workers=workers,
        scheduler=scheduler,
        autoscale=autoscale,
        sharing=sharing,
    )
    with reported():
        topology = load_topology(file, params or [])
        print(topology._mermaid(chosen) if format == "mermaid" else topology._explain(chosen, kernels))


@app.command()
def demo(
    events: Annotated[int, typer.Option(min=1, help="How many bids to make.")] = 3_000_000,
    threads: Threads = None,
    device: DeviceName = "auto",
    live: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="How long it then runs on live bids, with the dashboard.",
            show_default="2m on a terminal, else 10s",
        ),
    ] = None,
    ui: Ui = True,
    ui_port: UiPort = None,
    ui_host: UiHost = None,
    ui_token: UiToken = None,
    report: ReportFile = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run the reference job on made-up bids: at full speed, then live. It needs no broker, GPU or data."""
    from streamgpu.cli.demo import run_demo

    configure(log_level, log_format)
    web = {"ui": True, "ui_port": ui_port, "ui_host": ui_host, "ui_token": ui_token} if ui else {}
    chosen = options(threads=threads, device=device, **web)
    with reported(), reporting(report, ["hot-auctions"]) as outcomes:
        live_us = parse_duration(live or ("2m" if sys.stdout.isatty() else "10s"), "live", allow_zero=True)
        outcomes["hot-auctions"] = run_demo(events, chosen, live_us / SECOND_US)


@app.command()
def doctor() -> None:
    """Report devices, extras and the kernel cache, and check each device's answers."""
    from streamgpu.cli.doctor import run_doctor

    raise typer.Exit(0 if run_doctor() else 1)


app.command()(schema)
cluster_commands.register(app)
app.command("ui", rich_help_panel="On a cluster")(serve_dashboard)
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(simulate.app, name="simulate")
add_examples(app)


def main() -> None:
    configure()
    app(prog_name="streamgpu")
