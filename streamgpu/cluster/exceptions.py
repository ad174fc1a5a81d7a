"""Carries an exception between processes, with its cause and its traceback.

It may pass through a process that lacks its class, such as one from the user's file. There it is a stand-in with the
same name and text, and the next process that has the class gets the real one.
"""

import pickle
import sys
import traceback
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any

from streamgpu.cluster.namespace import users_name

_KEPT_FRAMES = 60
"""At each end of a traceback."""
_KEPT_LINKS = 8
_KEPT_STATE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Remains:
    classes: tuple[tuple[str, str], ...]
    """The module and name of its class and of each base."""
    text: str
    state: bytes | None
    notes: tuple[str, ...]
    frames: tuple[tuple[str, str, str, int], ...]
    """The module, file, function and line of each, outermost first."""
    cause: "_Remains | None"
    context: "_Remains | None"


def reduce_exception(error: BaseException) -> Any:
    return _revive, (_remains(error, _KEPT_LINKS),)


def _remains(error: BaseException, links: int) -> _Remains:
    frames = [
        (users_name(str(frame.f_globals.get("__name__", ""))), frame.f_code.co_filename, frame.f_code.co_name, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    del frames[_KEPT_FRAMES:-_KEPT_FRAMES]
    cause, context = error.__cause__, None if error.__suppress_context__ else error.__context__
    remains = _Remains(
        classes=tuple((users_name(each.__module__), each.__qualname__) for each in type(error).__mro__),
        text=_text(error),
        state=_state(error),
        notes=tuple(map(str, getattr(error, "__notes__", ()))),
        frames=tuple(frames),
        cause=_remains(cause, links - 1) if cause is not None and links else None,
        context=_remains(context, links - 1) if context is not None and links else None,
    )
    first = getattr(type(error), "_stands_for", None)
    return remains if first is None else replace(remains, classes=first.classes, state=first.state)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ failed)"


def _state(error: BaseException) -> bytes | None:
    try:
        # An OSError keeps its file's name apart from its arguments.
        arguments = error.__reduce__()[1] if isinstance(error, OSError) else error.args
        state = pickle.dumps((arguments, vars(error)))
    except Exception:
        return None  # Its text still says what happened.
    return state if len(state) <= _KEPT_STATE_BYTES else None


def _revive(remains: _Remains) -> BaseException:
    error = _original(remains)
    if error is None:
        error = _stand_in(remains)
    if remains.notes:
        error.__notes__ = list(remains.notes)
    if remains.context is not None:
        error.__context__ = _revive(remains.context)
    if remains.cause is not None:
        error.__cause__ = _revive(remains.cause)
    return error.with_traceback(_traceback(remains))


def _original(remains: _Remains) -> BaseException | None:
    """Return it in its own class, if that gives the same text."""
    kind = _loaded(*remains.classes[0])
    if kind is None:
        return None
    try:
        arguments, attributes = pickle.loads(remains.state) if remains.state else ((remains.text,), {})
        # A user's __init__ seldom takes what it passes to its base.
        error = kind(*arguments) if kind.__module__ == "builtins" else kind.__new__(kind, *arguments)
        if not isinstance(error, OSError):
            error.args = arguments
        vars(error).update(attributes)
    except Exception:
        return None
    return error if _text(error) == remains.text else None


def _stand_in(remains: _Remains) -> BaseException:
    module, name = remains.classes[0]
    # Other bases may need arguments, or attributes that are lost.
    bases = (_loaded(*each) for each in remains.classes if each[0].partition(".")[0] in ("builtins", "streamgpu"))
    base = next(each for each in bases if each and not issubclass(each, BaseExceptionGroup | SyntaxError))
    members = {"__module__": module, "__qualname__": name, "__str__": BaseException.__str__, "_stands_for": remains}
    kind: Any = type(name.rpartition(".")[2], (base,), members)
    error: BaseException = kind.__new__(kind)
    error.args = (remains.text,)
    return error


def _loaded(module: str, name: str) -> type[BaseException] | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def _traceback(remains: _Remains) -> TracebackType | None:
    from tblib import Traceback

    inner = None
    for module, file, function, line in reversed(remains.frames):
        code = {"co_filename": file, "co_name": function}
        frame = {"f_globals": {"__name__": module}, "f_code": code, "f_lineno": line}
        inner = {"tb_frame": frame, "tb_lineno": line, "tb_next": inner}
    trace: TracebackType | None = Traceback.from_dict(inner).as_traceback() if inner else None
    return trace
