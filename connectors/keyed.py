"""What the sinks that apply changes to a table by key have in common."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import INSERT, OP, RETRACT
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake

NEEDS_KEY = f'the stream has an "{OP}" column but no key. Give key=, a constant column if there is only one row.'


def column_names(given: Any, option: str) -> list[str]:
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise mistake(f"{option}={given!r} must be a column's name, or a list of different ones.")
    return names


def table_key(given: Sequence[str], of_stream: Sequence[str]) -> list[str]:
    """Changes are in order only within one key of the stream, so two such keys must not share a table row."""
    key = list(given or of_stream)
    if missing := [name for name in of_stream if name not in key]:
        raise mistake(f'its key lacks "{missing[0]}", which the stream is updated by. Add that, or give no key=.')
    if not key:
        raise mistake(NEEDS_KEY)
    return key


def retractions(batch: pa.RecordBatch) -> pa.Array:
    if OP not in batch.schema.names:
        return pa.repeat(False, len(batch))
    places = pc.index_in(batch[OP].cast(pa.string()), pa.array([INSERT, RETRACT]))
    if places.null_count:
        odd = batch[OP].filter(places.is_null())[0].as_py()
        raise DataError(f'column "{OP}" must be "{INSERT}" or "{RETRACT}", not {odd!r}.')
    return places.cast(pa.bool_())
