"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streamgpu.core.errors import TopologyError
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl.options import Options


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
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster, or `local` for a private one.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Workers for `--cluster local`.", show_default="cores")]
Scheduler = Annotated[
    str, typer.Option(help="How tasks are placed: default, round-robin, resource-aware, heft, auction, genetic, hgema.")
]
Autoscale = Annotated[bool, typer.Option(help="Resize and move tasks as the load changes.")]
Sharing = Annotated[str | None, typer.Option(metavar="POLICY", help="How topologies share a device.")]


def options(**arguments: Any) -> Options:
    """Takes the arguments of `Topology.run`."""
    try:
        return Options.checked(**arguments)
    except TopologyError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None
