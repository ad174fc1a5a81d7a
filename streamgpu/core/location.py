"""Finds the user's line, so that an error can point at it."""

import linecache
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from streamgpu.core.errors import TopologyError
from streamgpu.core.masking import mask_source


@dataclass(frozen=True)
class Location:
    """A line of the user's source, which prints with its secrets masked."""

    file: str
    line: int

    def __str__(self) -> str:
        text = mask_source(linecache.getline(self.file, self.line).strip())
        return f"{os.path.basename(self.file)}:{self.line}  {text}".rstrip()


_ATTRIBUTED: ContextVar[Location | None] = ContextVar("attributed", default=None)


@contextmanager
def attributed_to(line: Location) -> Iterator[None]:
    """Have `user_line` give this line meanwhile. A script of SQL has no frames on the stack."""
    token = _ATTRIBUTED.set(line)
    try:
        yield
    finally:
        _ATTRIBUTED.reset(token)


def user_line() -> Location:
    """Return the innermost line on the stack that is not the engine's."""
    if (attributed := _ATTRIBUTED.get()) is not None:
        return attributed
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and is_engine(frame):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def is_engine(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__", ""))
    if module == "contextlib":  # It stands between our context managers and our own code.
        return True
    return module.startswith("streamgpu.") and not module.startswith("streamgpu.topologies.")


def mistake(message: str, where: Location | None = None) -> TopologyError:
    """Make the error for a user's mistake, pointing at `where` or else at the user's current line."""
    where = where or user_line()
    # One of the engine's own threads has no line of the user's beneath it.
    return TopologyError(message if where.file == threading.__file__ else f"{message}\n  {where}")
