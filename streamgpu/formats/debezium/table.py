"""The table that a spout's change events describe: its columns and its key, as the user or a sample gives them."""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.spout import OLD_KEY, UNCHANGED, Changelog
from streamgpu.formats.debezium.events import AFTER, BEFORE, UNAVAILABLE, ConnectJsonDecoder
from streamgpu.formats.debezium.wire import DecimalSpelling, WireType, decimal_spelling, from_connect, from_sample
from streamgpu.formats.json.infer import infer_schema
from streamgpu.formats.messages import SchemaError

COMMIT_TIME = pa.timestamp("us", "UTC")
SOURCE = pa.struct({"ts_ms": pa.int64(), "ts_us": pa.int64()})
NEEDS_KEY = "Give key=, the columns of the table's primary key"
_ADVICE = "Debezium's events have an op, a before and an after, unless a transform such as ExtractNewRecordState"
_DELETES_TRIED = 20
_log = logging.getLogger("streamgpu")


def unwrapped(message: bytes) -> tuple[Any, Any]:
    """Return the schema, or None, and the payload of a JSON message. Both are None if it is damaged."""
    with suppress(ValueError, RecursionError):
        record = json.loads(message)
        match record:
            case {"schema": dict() | None as schema, "payload": dict() | None as payload}:
                return schema, payload
            case {"payload": {"op": _} as payload}:
                return None, payload
        return None, record
    return None, None


def row_columns(event: WireType) -> pa.Schema:
    """Return the columns of the rows in events of this type. Raises SchemaError."""
    if AFTER not in event.members or event.members[AFTER].form != "struct":
        raise SchemaError(f"is not that of a change event. {_ADVICE} has flattened them")
    return pa.schema(event.members[AFTER].meaning)


class JsonSample:
    """Some of a table's events in JSON, oldest first, which show what their schema or their user does not say."""

    def __init__(self, messages: Iterable[bytes]) -> None:
        pairs = [pair for pair in map(unwrapped, messages) if isinstance(pair[1], dict)]
        self._events = [event for _, event in pairs if "op" in event]
        if pairs and not self._events:
            raise ConnectorError(
                f'No sampled message is a change event. {_ADVICE} has flattened them: see format="json".'
            )
        self._schema = next((schema for schema, event in reversed(pairs) if schema and "op" in event), None)
        self.rows = [
            row for each in self._events for side in (AFTER, BEFORE) if isinstance(row := each.get(side), dict)
        ]

    def columns(self) -> pa.Schema | None:
        if self._schema is None:
            return infer_schema([json.dumps(row).encode() for row in self.rows]) if self.rows else None
        try:
            return row_columns(from_connect(self._schema))
        except SchemaError as error:
            raise ConnectorError(f"The schema of a sampled message {error}.") from None

    def check_columns(self, columns: pa.Schema) -> None:
        names = list({name: None for row in self.rows for name in row})
        for name in (name for name in columns.names if names and name not in names):
            problem = f'No sampled row has a column "{name}". {suggest(name, names)}'
            if set(names).isdisjoint(columns.names):
                raise mistake(f"{problem}schema= is the table's row, which has {', '.join(names[:40])}.")
            _log.warning("%sIt is null until one has.", problem)

    def has_partial_befores(self) -> bool:
        """Whether an update or a delete does not repeat the whole row that it changes.

        Postgres fills the rest of a deleted key's row with nulls and zeros. That shows where the sample has a row with
        the delete's other values, and none with all of them.
        """
        afters = [row for each in self._events if isinstance(row := each.get(AFTER), dict)]
        befores = [each.get(BEFORE) for each in self._events if each["op"] in ("u", "d")]
        least = min(map(len, afters), default=1)
        if any(not isinstance(row, dict) or len(row) < least for row in befores):
            return True
        deleted = [each[BEFORE] for each in self._events if each["op"] == "d"][:_DELETES_TRIED]
        for before in (each for each in deleted if each not in afters):
            given = {name: value for name, value in before.items() if value}
            if given and len(given) < len(before) and any(given.items() <= row.items() for row in afters):
                return True
        return False


@dataclass(frozen=True)
class DebeziumTable:
    """A table that change events keep up to date."""

    columns: pa.Schema
    key: tuple[str, ...]
    commit_time: str | None
    """The name of the column to add, with the time of each change."""
    bare_row: WireType
    """How JSON that has no schema writes a row."""
    decimals: DecimalSpelling | None

    @staticmethod
    def of(columns: pa.Schema, key: Any, commit_time: Any, rows: Sequence[Any] = ()) -> "DebeziumTable":
        """Check a user's arguments. `rows` are sampled from JSON."""
        key = () if key is None else (key,) if isinstance(key, str) else key
        if not isinstance(key, list | tuple) or not all(isinstance(name, str) for name in key):
            raise mistake(f"key={key!r} must be the name of a column, or a list of them.")
        if not columns.names or {BEFORE, AFTER, "op"} <= set(columns.names):
            raise mistake('With format="debezium", schema= has the columns of the table, and not those of an event.')
        for name in (name for name in key if name not in columns.names):
            raise mistake(
                f'The table\'s key has "{name}", which is not in schema=. {suggest(name, columns.names)}Add it.'
            )
        if commit_time is not None and (not isinstance(commit_time, str) or commit_time in ("", *columns.names)):
            raise mistake(f"commit_time={commit_time!r} must be the name of a new column.")
        if commit_time is not None and not key:
            raise mistake(f"commit_time= needs a key, since a delete has not the time of its row. {NEEDS_KEY}.")
        for name in {OP, UNCHANGED, OLD_KEY}.intersection([*columns.names, commit_time]):
            raise mistake(f'A table of changes cannot have a column "{name}". Leave it out of schema=.')
        bare = from_sample(pa.struct(columns), rows)
        return DebeziumTable(columns, tuple(dict.fromkeys(key)), commit_time, bare, decimal_spelling(bare, rows))

    @property
    def schema(self) -> pa.Schema:
        """The spout's columns. `Changelog` describes those that are added."""
        added = [(self.commit_time, COMMIT_TIME)] * (self.commit_time is not None) + [(OP, pa.string())]
        added += [(UNCHANGED, pa.binary()), (OLD_KEY, pa.struct(self.key_columns))] if self.key else []
        return pa.schema([*self.columns, *added])

    @property
    def key_columns(self) -> pa.Schema:
        return pa.schema(map(self.columns.field, self.key))

    @property
    def changelog(self) -> Changelog:
        return Changelog(self.key, truncates=True, partial=bool(self.key), repeats=True)

    def event_columns(self, wanted: pa.Schema) -> pa.Schema:
        """Return what must be decoded of each event, for these of the spout's columns."""
        used = [field for field in wanted if field.name in self.columns.names and field.name not in self.key]
        after = pa.struct([*self.key_columns, *used])
        before = pa.struct(self.key_columns) if self.key else after
        lacking = pa.struct({name: pa.bool_() for name in after.names})
        return pa.schema({"op": pa.string(), BEFORE: before, AFTER: after, "source": SOURCE, UNAVAILABLE: lacking})

    def json_event_decoder(self, events: pa.Schema) -> ConnectJsonDecoder:
        envelope = from_sample(pa.struct({"op": pa.string(), "source": SOURCE}), ())
        bare = WireType("struct", envelope.meaning, envelope.members | dict.fromkeys((BEFORE, AFTER), self.bare_row))
        return ConnectJsonDecoder(events, bare, self.decimals, self.columns.names)

    def json_key_decoder(self) -> ConnectJsonDecoder:
        return ConnectJsonDecoder(self.key_columns, self.bare_row, self.decimals)
