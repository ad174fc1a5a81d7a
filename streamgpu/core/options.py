"""The one definition of the run options, for `Topology`'s methods, the command line and the runtime."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from streamgpu.core.time import Duration, parse_duration

KEPT_CHECKPOINTS = 3
PREVIEW_SUFFIX = "-preview"
"""Ends the name of the topology that `head` and `collect` run."""

_Keywords = ParamSpec("_Keywords")
_Options = TypeVar("_Options")
_Owner = TypeVar("_Owner")
_Result = TypeVar("_Result")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of one run, as the user gave them. `Topology.run` documents them, and `dsl.options` checks them."""

    threads: int | None = None
    device: str = "auto"
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_interval: Duration | None = None
    keep_checkpoints: int | None = None
    restore_from: str | os.PathLike[str] | int | None = None
    rename_state: Mapping[str, str] | None = None
    drop_state: Sequence[str] | None = None
    at_end: Literal["finish", "suspend"] = "finish"
    spill_dir: str | os.PathLike[str] | None = None
    cluster: str | None = None
    workers: int | None = None
    scheduler: str = "default"
    autoscale: bool = True
    sharing: str | None = None
    ui: bool = False
    ui_port: int | None = None
    ui_host: str | None = None
    ui_token: str | None = field(default=None, repr=False)
    stall_after: Duration | None = None

    @property
    def interval_us(self) -> int:
        interval = "10s" if self.checkpoint_interval is None else self.checkpoint_interval
        return parse_duration(interval, "checkpoint_interval")

    @property
    def suspend_at_end(self) -> bool:
        return self.at_end == "suspend"

    @property
    def wants_ui(self) -> bool:
        return self.ui or self.ui_port is not None or self.ui_host is not None

    def without_ui(self) -> Self:
        """Return the options with no dashboard, and so with no token, as they are sent to a cluster."""
        return replace(self, ui=False, ui_port=None, ui_host=None, ui_token=None)


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(RunOptions):
    """The options of `Topology.explain`."""

    kernels: bool = False


def keywords_of(
    kind: Callable[_Keywords, _Options],
) -> Callable[[Callable[[_Owner, _Options], _Result]], Callable[Concatenate[_Owner, _Keywords], _Result]]:
    """Turn `method(self, options)` into a method that takes the fields of the dataclass `kind` as keywords.

    Type checkers and editors see the keywords through the annotations here, and `help` through `__signature__`.
    """

    def decorate(method: Callable[[_Owner, _Options], _Result]) -> Any:
        written = inspect.signature(method)
        signature = written.replace(
            parameters=[written.parameters["self"], *inspect.signature(kind).parameters.values()]
        )

        def call(self: _Owner, *args: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            try:
                signature.bind(self, *args, **keywords)
            except TypeError as error:
                raise TypeError(f"{method.__qualname__}() {error}") from None
            return method(self, kind(*args, **keywords))

        vars(call)["__signature__"] = signature
        return functools.update_wrapper(call, method)

    return decorate
