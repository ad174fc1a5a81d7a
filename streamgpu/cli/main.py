"""The commands."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from streamgpu.cli import checkpoints, simulate
from streamgpu.cli import cluster as cluster_commands
from streamgpu.cli.errors import ToStderr, reported
from streamgpu.cli.loading import load_topologies, load_topology
from streamgpu.cli.options import (
    AtEnd,
    Autoscale,
    Checkpoint,
    Cluster,
    DeviceName,
    File,
    Interval,
    Params,
    Scheduler,
    Sharing,
    Threads,
    Workers,
    options,
)
from streamgpu.cli.running import run_topology
from streamgpu.cli.schema import schema
from streamgpu.cli.tenants import run_topologies

app = typer.Typer(
    help="Stream processing in Python, on compiled CPU and CUDA kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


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
) -> None:
    """Run topologies to the end of their input, or until Ctrl-C. Several share this machine's devices."""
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
        if len(files) > 1:
            raise typer.Exit(run_topologies(load_topologies(files, params or []), chosen))
        run_topology(load_topology(files[0], params or []), chosen)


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
        print(load_topology(file, params or [])._explain(chosen, kernels))


@app.command()
def demo(
    events: Annotated[int, typer.Option(min=1, help="How many bids to make.")] = 3_000_000,
    threads: Threads = None,
    device: DeviceName = "auto",
) -> None:
    """Run the reference job on made-up bids. It needs no broker, GPU or data."""
    from streamgpu.cli.demo import run_demo

    with reported():
        run_demo(events, threads, device)


@app.command()
def doctor() -> None:
    """Report devices, extras and the kernel cache, and check each device's answers."""
    from streamgpu.cli.doctor import run_doctor

    raise typer.Exit(0 if run_doctor() else 1)


app.command()(schema)
cluster_commands.register(app)
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(simulate.app, name="simulate")


def main() -> None:
    log = logging.getLogger("streamgpu")
    log.addHandler(ToStderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    app()
