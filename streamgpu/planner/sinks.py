"""Decides how a stream is shared among a sink's tasks, so that rows whose order matters stay in one task."""

from streamgpu.columns.batch import OP
from streamgpu.core.errors import suggest
from streamgpu.core.groupings import GLOBAL, Grouping
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.planner.graph import Port


def sink_grouping(sink: Sink, port: Port) -> tuple[Grouping, str | None]:
    """Return the grouping into a sink, and the reason why it must have one task, if it must.

    Both the sink's key and the stream's update key may need their order. Rows that agree on either key agree on the
    columns that the two have in common, so those columns choose the task.
    """
    if not sink.parallel:
        return GLOBAL, f"a sink has one task unless its class says parallel = True, as {type(sink).__name__} does not"
    schema, key = port.schema, sink.partition_key()
    for name in key or ():
        if name not in schema.names:
            raise mistake(f'its partition_key() has "{name}", which is no column. {suggest(name, schema.names)}')
    if port.changelog != "append":
        update_key = _known_update_key(port)
        if key is None and update_key is None:
            return GLOBAL, f'its stream has an "{OP}" column but no known key, so one task keeps the changes in order'
        if update_key is not None:
            key = [name for name in update_key if key is None or name in key]
    if key is None:
        return Grouping("shuffle"), None
    names = [name for name in key if name != OP]
    if not names:
        return GLOBAL, "no column of its key can choose a task and keep each key's rows in order"
    types = tuple(schema.field(name).type for name in names)
    return Grouping("fields", tuple((name,) for name in names), types), None


def _known_update_key(port: Port) -> tuple[str, ...] | None:
    """A stream that has lost its key has all its columns in that place, though a reader may apply it by fewer."""
    key = port.update_key
    return None if key is None or {*key, OP} >= set(port.schema.names) else key
