"""Sampled rows as text."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from streamgpu.core.masking import SECRET_NAME, mask
from streamgpu.runtime.samples import SHOWN_ROWS

_LONGEST_CELL = 300
_SECRET_COLUMN = re.compile(SECRET_NAME, re.I)


def as_text(samples: Sequence[tuple[float, pa.RecordBatch]]) -> dict[str, Any]:
    """Return the newest first. A null is None."""
    rows: list[list[str | None]] = []
    for _, batch in samples:
        for row in reversed(range(batch.num_rows)[-SHOWN_ROWS:]):
            if len(rows) < SHOWN_ROWS:
                rows.append([_cell(name, batch.column(at)[row]) for at, name in enumerate(batch.schema.names)])
    return {"at": samples[0][0], "columns": samples[0][1].schema.names, "rows": rows}


def _cell(column: str, scalar: pa.Scalar) -> str | None:
    if not scalar.is_valid:
        return None
    if _SECRET_COLUMN.search(column):
        return "***"
    try:
        text = _text(_with_objects(scalar.as_py()))
    except (ValueError, OverflowError, pa.ArrowException):  # Python has no nanoseconds, and no year after 9999.
        text = f"{getattr(scalar, 'value', '?')} as {scalar.type}"
    return mask(text[: 2 * _LONGEST_CELL])[:_LONGEST_CELL] + ("…" if len(text) > _LONGEST_CELL else "")


def _with_objects(value: object) -> object:
    """Arrow gives a map as a list of pairs, in which no name would mark a secret."""
    if isinstance(value, dict):
        return {name: _with_objects(each) for name, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {_text(key): _with_objects(each) for key, each in value}
    return list(map(_with_objects, value)) if isinstance(value, list) else value


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime):
        return value.isoformat(" ").replace("+00:00", "Z")
    return json.dumps(value, default=_text, ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value)
