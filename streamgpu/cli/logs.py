"""What the command says on standard error: text, or one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

from streamgpu.core.location import redact

LEVELS = "debug", "info", "warning", "error"
FORMATS = "text", "json"
_log = logging.getLogger("streamgpu")


class _ToStderr(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(self.format(record))
        if self.as_json:
            at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            fields = {"time": at, "level": record.levelname.lower(), "logger": record.name, "message": message}
            line = json.dumps(fields | getattr(record, "facts", {}))
        else:
            line = f"{record.levelname.capitalize()}: {message}"
        # Looked up each time, since the live table replaces sys.stderr to keep lines above itself.
        sys.stderr.write(f"{line}\n")


_HANDLER = _ToStderr()


def configure(level: str = "info", format: str = "text") -> None:
    _HANDLER.as_json = format == "json"
    _log.addHandler(_HANDLER)
    _log.setLevel(level.upper())
    _log.propagate = False
    if _HANDLER.as_json:  # A collector chokes on one line of text, so libraries' warnings go the same way.
        logging.getLogger().addHandler(_HANDLER)
        logging.captureWarnings(True)


def as_json() -> bool:
    return _HANDLER.as_json


def say(text: str, level: int = logging.INFO, **facts: object) -> None:
    """For what needs no level in front of it. `facts` are further fields of a JSON line."""
    if as_json():
        _log.log(level, "%s", text, extra={"facts": facts})
    else:
        print(text, file=sys.stderr, flush=True)
