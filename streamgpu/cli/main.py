"""The commands. A mistake in the call or the topology exits with 2, and a failed run with 1."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from streamgpu.cli import checkpoints
from streamgpu.cli.loading import load_topology
from streamgpu.cli.running import run_topology
from streamgpu.core.errors import BoltError, EngineError, StreamError, TopologyError
from streamgpu.core.location import is_engine, redact
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl.options import Options

app = typer.Typer(
    help="Stream processing in Python, on compiled CPU and CUDA kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(checkpoints.app, name="checkpoints")


def _device(name: str) -> str:
    try:
        check_device_name(name)
    except TopologyError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None
    return name


File = Annotated[Path, typer.Argument(help="A Python file with a `topology`, or a `build()` that returns one.")]
Params = Annotated[list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="An argument for `build`.")]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, help="Threads for built-in bolts.", show_default="cores")]
DeviceName = Annotated[str, typer.Option(callback=_device, help="auto, cpu, cuda, cuda:N or emulated.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="Save state here, and resume from it. Or a URI.")
]
Interval = Annotated[str | None, typer.Option(metavar="DURATION", help="Time between checkpoints.", show_default="10s")]
AtEnd = Annotated[str, typer.Option(help="At the end of the input: finish, or suspend to keep windows open.")]


def _options(threads: int | None, device: str, checkpoint: str | None, interval: str | None, at_end: str) -> Options:
    try:
        return Options.checked(threads, device, checkpoint, interval, at_end)
    except TopologyError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None


@app.command()
def run(
    file: File,
    params: Params = None,
    threads: Threads = None,
    device: DeviceName = "auto",
    checkpoint: Checkpoint = None,
    checkpoint_interval: Interval = None,
    at_end: AtEnd = "finish",
) -> None:
    """Run a topology to the end of its input, or until Ctrl-C."""
    options = _options(threads, device, checkpoint, checkpoint_interval, at_end)
    with _reported():
        run_topology(load_topology(file, params or []), options)


@app.command()
def explain(
    file: File,
    params: Params = None,
    threads: Threads = None,
    device: DeviceName = "auto",
    checkpoint: Checkpoint = None,
    checkpoint_interval: Interval = None,
    at_end: AtEnd = "finish",
    kernels: Annotated[bool, typer.Option("--kernels", help="Also print the kernels' source.")] = False,
) -> None:
    """Show what would run where, and why."""
    options = _options(threads, device, checkpoint, checkpoint_interval, at_end)
    with _reported():
        print(load_topology(file, params or [])._explain(options, kernels))


@app.command()
def demo(
    events: Annotated[int, typer.Option(min=1, help="How many bids to make.")] = 3_000_000,
    threads: Threads = None,
    device: DeviceName = "auto",
) -> None:
    """Run the reference job on made-up bids. It needs no broker, GPU or data."""
    from streamgpu.cli.demo import run_demo

    with _reported():
        run_demo(events, threads, device)


@app.command()
def doctor() -> None:
    """Report devices, extras and the kernel cache, and check each device's answers."""
    from streamgpu.cli.doctor import run_doctor

    raise typer.Exit(0 if run_doctor() else 1)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the live table replaces sys.stderr to keep lines above itself.
        print(f"{record.levelname.capitalize()}: {self.format(record)}", file=sys.stderr)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        _print_cause(error)
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, TopologyError) else 1) from None
    except KeyboardInterrupt:
        _exit_at_once(128 + signal.SIGINT)
    except SystemExit as leaving:
        if leaving.code == 128 + signal.SIGTERM:
            _exit_at_once(128 + signal.SIGTERM)
        raise


def _print_cause(error: StreamError) -> None:
    """A user's exception is shown from their first frame, and a bug of ours in full. The rest need no traceback."""
    cause = error.__cause__
    if cause is None or not isinstance(error, BoltError | TopologyError | EngineError):
        return
    trace = cause.__traceback__
    while trace is not None and is_engine(trace.tb_frame) and not isinstance(error, EngineError):
        trace = trace.tb_next
    print(redact("".join(traceback.format_exception(type(cause), cause, trace))), end="", file=sys.stderr)


def _exit_at_once(status: int) -> None:
    """An ordinary exit would wait for the compiler, and for whatever a stuck bolt has started."""
    os.write(2, b"Interrupted. Output that was not yet complete is left unpublished.\n")
    os._exit(status)


def main() -> None:
    log = logging.getLogger("streamgpu")
    log.addHandler(_ToStderr())
    log.propagate = False
    app()
