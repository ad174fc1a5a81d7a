"""The flags that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from streamgpu.cli.logs import FORMATS, LEVELS
from streamgpu.core.errors import TopologyError
from streamgpu.core.options import RunOptions
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl.options import checked
from streamgpu.web.settings import DEFAULT_PORT, LOOPBACK

_FLAG_TYPES = (int | None, str, bool)
"""An option of any other type, such as a duration or a path, is given as text."""
_OTHER_TYPES = {"ui": bool | None, "rename_state": list[str] | None, "drop_state": list[str] | None}


def _device(name: str) -> str:
    try:
        check_device_name(name)
    except TopologyError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None
    return name


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(value: str) -> str:
        if value.lower() not in choices:
            raise typer.BadParameter(f'"{value}" is not one of {", ".join(choices)}.')
        return value.lower()

    return choose


def _setting(name: str, help: str, **more: Any) -> Any:
    """A flag, which a variable gives if the command line does not."""
    return typer.Option(envvar=f"STREAMGPU_{name}", help=help, **more)


# A panel's columns are as wide as its widest flags. Mixed in one, these are cut short on a terminal of 80 columns.
_saving = functools.partial(_setting, rich_help_panel="Checkpoints")
_upgrading = functools.partial(_setting, rich_help_panel="Restoring an edited job")
_placing = functools.partial(_setting, rich_help_panel="Placing its tasks")
_watching = functools.partial(_setting, rich_help_panel="Watching it")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
File = Annotated[Path, typer.Argument(help="A Python file with a `topology` or a `build()`, or a script of SQL.")]
Params = Annotated[
    list[str] | None, typer.Option("--param", metavar="NAME=VALUE", help="For `build`, or for a script.")
]
ReportFile = Annotated[Path | None, _watching("REPORT", "Write the summary here, as JSON.", metavar="FILE")]
LogLevel = Annotated[str, _watching("LOG_LEVEL", "debug, info, warning or error.", callback=one_of(*LEVELS))]
LogFormat = Annotated[str, _watching("LOG_FORMAT", "text, or json for one object a line.", callback=one_of(*FORMATS))]


_CLUSTER_FLAGS = {
    "cluster": _placing("CLUSTER", "A Ray cluster, or `local` for a private one.", metavar="ADDRESS"),
    "workers": _placing("WORKERS", "Workers for `--cluster local`.", min=1, show_default="cores"),
}
_JOB_FLAGS = {
    "threads": _setting("THREADS", "Threads for built-in bolts.", min=1, max=1024, show_default="cores"),
    "device": _setting("DEVICE", "auto, cpu, cuda, cuda:N or emulated.", callback=_device),
    "checkpoint": _saving("CHECKPOINT", "Save state here, and resume from it. Or a URI.", metavar="FOLDER"),
    "checkpoint_interval": _saving(
        "CHECKPOINT_INTERVAL", "Time between checkpoints.", metavar="DURATION", show_default="10s"
    ),
    "keep_checkpoints": _saving("KEEP_CHECKPOINTS", "How many checkpoints stay.", metavar="N", show_default="3"),
    "restore_from": _upgrading(
        "RESTORE_FROM", "Start from a savepoint, a checkpoint's number, or STORE#NUMBER.", metavar="SAVEPOINT"
    ),
    "rename_state": _upgrading("RENAME_STATE", "Give a step's state to a step of another name.", metavar="OLD=NEW"),
    "drop_state": _upgrading("DROP_STATE", "Discard a step's state, once.", metavar="NAME"),
    "at_end": _saving("AT_END", "At the end of the input: finish, or suspend to keep windows open."),
    "spill_dir": _saving("SPILL_DIR", "Where state beyond the memory limit goes.", metavar="FOLDER"),
    "scheduler": _placing(
        "SCHEDULER", "How tasks are placed: default, round-robin, resource-aware, heft, auction, genetic, hgema."
    ),
    "autoscale": _placing("AUTOSCALE", "Resize and move tasks as the load changes."),
    "sharing": _placing("SHARING", "How topologies share a device.", metavar="POLICY"),
}
_UI_FLAGS = {
    "ui": _watching("UI", "Serve a dashboard, health checks and metrics."),
    "ui_port": _watching(
        "UI_PORT", "Serve them on this port, or on any for 0.", metavar="PORT", show_default=str(DEFAULT_PORT)
    ),
    "ui_host": _watching("UI_HOST", "Listen on this address.", metavar="ADDRESS", show_default=LOOPBACK),
    "ui_token": _watching(
        "UI_TOKEN", "In place of a random one. Other users can see a flag, so prefer the variable.", metavar="TOKEN"
    ),
    "stall_after": _watching(
        "STALL_AFTER", "Health fails after this long with no progress.", metavar="DURATION", show_default="30s"
    ),
}
JOB, CLUSTER, UI = tuple(_JOB_FLAGS), tuple(_CLUSTER_FLAGS), tuple(_UI_FLAGS)


def run_flags(*names: str, **defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of the run options in `names`, and pass it their values as `options`.

    A flag's type and default come from `RunOptions`, unless `defaults` has another default.
    """

    def flag(option: dataclasses.Field[Any]) -> Parameter:
        kind = _OTHER_TYPES.get(option.name, option.type if option.type in _FLAG_TYPES else str | None)
        annotation = Annotated[kind, (_JOB_FLAGS | _CLUSTER_FLAGS | _UI_FLAGS)[option.name]]  # type: ignore[valid-type]
        default = defaults.get(option.name, None if option.name == "ui" else option.default)
        return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def call(**arguments: Any) -> None:
            given = defaults | {name: arguments.pop(name) for name in names}
            command(options=_checked(given.pop("ui", None), given), **arguments)

        flags = [flag(option) for option in dataclasses.fields(RunOptions) if option.name in names]
        written = inspect.signature(command).parameters.values()
        parameters = [each for own in written for each in (flags if own.name == "options" else [own])]
        vars(call)["__signature__"] = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters])
        return functools.update_wrapper(call, command)

    return decorate


def _checked(ui: bool | None, given: dict[str, Any]) -> RunOptions:
    given["rename_state"] = _renames(given.get("rename_state") or ())
    options = RunOptions(ui=bool(ui), **given)
    try:
        # A port or a host implies --ui, but one that a variable gives must not override --no-ui.
        return checked(options.without_ui() if ui is False else options)
    except TopologyError as error:
        raise typer.BadParameter(str(error).splitlines()[0]) from None


def _renames(pairs: Iterable[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, _, new = pair.partition("=")
        if not (old and new):
            raise typer.BadParameter(f'"{pair}" must be two names, as in --rename-state old=new.')
        if renames.setdefault(old, new) != new:
            raise typer.BadParameter(f'--rename-state gives "{old}" two new names.')
    return renames
