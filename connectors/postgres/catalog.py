"""What Postgres's catalog says of a table whose changes are read, and whether they can be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from streamgpu.connectors.postgres.database import Cursor
from streamgpu.connectors.postgres.tables import quote
from streamgpu.core.errors import DROP_SPOUT, ConnectorError
from streamgpu.formats.pgoutput.log import RelationMessage

NEW_SNAPSHOT = f"To take a new snapshot, {DROP_SPOUT}."

_TEXT, _VARCHAR, _NUMERIC = 25, 1043, 1700
_TYPES = {
    16: pa.bool_(),
    17: pa.binary(),
    20: pa.int64(),
    21: pa.int16(),
    23: pa.int32(),
    26: pa.int64(),
    700: pa.float32(),
    701: pa.float64(),
    1082: pa.date32(),
    1083: pa.time64("us"),
    1114: pa.timestamp("us"),
    1184: pa.timestamp("us", "UTC"),
}
"""By the OID of a built-in type, which is the same in every server."""
_ANY_NUMERIC = pa.decimal128(38, 18)

_TABLE = """
SELECT c.oid, nspname, relname, relkind = 'r' AND relpersistence = 'p', relreplident,
    ARRAY(SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = c.oid ORDER BY 1),
    (SELECT (indkey::int2[])[0 : indnkeyatts - 1] FROM pg_index
        WHERE indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(%s)
"""
_COLUMNS = """
SELECT attname, attnum, atttypid, atttypmod FROM pg_attribute
WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""
_INNER_TYPE = """
SELECT typbasetype, typtypmod, (SELECT e.oid FROM pg_type e WHERE e.typarray = t.oid AND e.typdelim = ',')
FROM pg_type t WHERE oid = %s
"""
_PUBLISHED = """
SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND to_jsonb(t) ->> 'rowfilter' IS NULL,
    to_jsonb(t) -> 'attnames'
FROM pg_publication JOIN pg_publication_tables t USING (pubname)
WHERE pubname = %s AND schemaname = %s AND tablename = %s
"""


class SourceColumn(NamedTuple):
    """A column's number in its table, and its type as Postgres has it."""

    number: int
    type: int
    modifier: int

    def has_type(self, type: int, modifier: int) -> bool:
        """Whether its values are as they were if it has become of this type. A limit on text's length plays no part."""
        return (type, modifier) == (self.type, self.modifier) or {type, self.type} <= {_TEXT, _VARCHAR}


@dataclass(frozen=True)
class SourceTable:
    """A table as it was at some moment, with the columns that a spout follows."""

    oid: int
    name: tuple[str, str]
    key: tuple[str, ...]
    """The columns by which the log names a row. With none, it repeats the whole row."""
    columns: Mapping[str, SourceColumn]

    def __str__(self) -> str:
        return quote(*self.name)

    @staticmethod
    def read(cursor: Cursor, name: Sequence[str]) -> "SourceTable":
        """Raise if the table's changes cannot be followed. Postgres logs no generated column, so those are left out."""
        if (row := cursor.execute(_TABLE, [quote(*name)]).fetchone()) is None:
            raise ConnectorError(f"Postgres has no table {quote(*name)}. Letter case counts.")
        oid, schema, table, is_logged, identity, children, key_numbers = row
        shown = quote(schema, table)
        if children:
            raise ConnectorError(
                f"Postgres table {shown} is made of other tables, such as {children[0]}, and Postgres does not log "
                "the rows that come and go with one of those. Give each a spout, and union() them."
            )
        if not is_logged:
            raise ConnectorError(f"{shown} is not an ordinary, logged table, so Postgres logs no changes to it.")
        columns = {name: SourceColumn(*facts) for name, *facts in cursor.execute(_COLUMNS, [oid]).fetchall()}
        names = {column.number: name for name, column in columns.items()}
        has_key = identity != "n" and key_numbers and names.keys() >= set(key_numbers)
        if not has_key and identity != "f":
            raise ConnectorError(
                f"Postgres table {shown} has no primary key that its log can name rows by. If its changes were "
                "published, every UPDATE and DELETE of it would fail. Add a primary key that is not deferrable or "
                f"generated, or run: ALTER TABLE {shown} REPLICA IDENTITY FULL"
            )
        return SourceTable(oid, (schema, table), tuple(map(names.__getitem__, key_numbers)) if has_key else (), columns)

    def only(self, names: Sequence[str]) -> "SourceTable":
        return replace(self, columns={name: self.columns[name] for name in names if name in self.columns})

    def to_json(self) -> dict[str, Any]:
        columns = {name: list(column) for name, column in self.columns.items()}
        return {"oid": self.oid, "key": list(self.key), "columns": columns}

    def as_stored(self, facts: Mapping[str, Any]) -> "SourceTable":
        """Return the table as `to_json` once saw it, less the columns that are no longer followed."""
        columns = {name: SourceColumn(*column) for name, column in facts["columns"].items()}
        return SourceTable(facts["oid"], self.name, tuple(facts["key"]), columns).only(list(self.columns))

    def check_unchanged(self, cursor: Cursor) -> None:
        """Raise if the table has been altered in a way that changes its rows, since the log has no word of those."""
        now = SourceTable.read(cursor, self.name)
        if now.oid != self.oid:
            raise ConnectorError(f"Postgres table {self} is not the one that this job has been reading. {NEW_SNAPSHOT}")
        for name, column in self.columns.items():
            found = now.columns.get(name)
            self._check_column(name, found[1:] if found and found.number == column.number else None)
        if now.key != self.key:
            raise self._key_has_changed()

    def check_published(self, cursor: Cursor, publication: str) -> None:
        is_whole, columns = cursor.execute(_PUBLISHED, [publication, *self.name]).fetchone() or (False, None)
        if not is_whole or (columns is not None and not self.columns.keys() <= set(columns)):
            raise ConnectorError(
                f"Postgres has no publication {quote(publication)} with every change to every row and column of "
                f"{self}. If it had, changes may have been missed. {NEW_SNAPSHOT}"
            )

    def columns_in(self, relation: RelationMessage) -> list[str | None]:
        """Return the name of each column that the log's next changes have, or None for one that is not followed."""
        sent = {column.name: (column.type, column.modifier) for column in relation.columns}
        for name in self.columns:
            self._check_column(name, sent.get(name))
        identity = {column.name for column in relation.columns if column.is_identity}
        if not relation.has_full_identity and not (self.key and identity == set(self.key)):
            raise self._key_has_changed()
        return [name if name in self.columns else None for name in sent]

    def _check_column(self, name: str, type: tuple[int, int] | None) -> None:
        if type is None or not self.columns[name].has_type(*type):
            what = "has been dropped or renamed" if type is None else "has been given another type"
            raise ConnectorError(
                f'Column "{name}" of Postgres table {self} {what} since the job\'s snapshot. If the job does not need '
                f"it, leave it out with columns=. {NEW_SNAPSHOT}"
            )

    def _key_has_changed(self) -> ConnectorError:
        return ConnectorError(
            f"The primary key or replica identity of Postgres table {self} has changed. {NEW_SNAPSHOT}"
        )


def arrow_type(cursor: Cursor, type: int, modifier: int) -> pa.DataType:
    """Return the Arrow type for a Postgres type. It is a string, with Postgres's text, where Arrow has no equal."""
    if type == _NUMERIC:
        return _decimal(modifier)
    if type in _TYPES or type in (_TEXT, _VARCHAR):
        return _TYPES.get(type, pa.string())
    base, base_modifier, element = cursor.execute(_INNER_TYPE, [type]).fetchone()
    if base:
        return arrow_type(cursor, base, base_modifier)
    if element and not (inner := arrow_type(cursor, element, modifier)).num_fields:
        return pa.list_(inner)
    return pa.string()


def _decimal(modifier: int) -> pa.DataType:
    """Postgres's scale may be negative, or more than the precision."""
    if modifier < 0:
        return _ANY_NUMERIC
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    precision, scale = max(precision, scale, precision - scale), max(scale, 0)
    return pa.string() if precision > 76 else (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def log_name(cursor: Cursor) -> str:
    """Name the server's write-ahead log, if it has what changes are decoded from.

    Copies of a server share its identifier, but not its start time.
    """
    query = "SELECT current_setting('wal_level'), extract(epoch FROM pg_postmaster_start_time())::text"
    level, started = cursor.execute(query).fetchone()
    if level != "logical":
        raise ConnectorError(
            f"Postgres has wal_level = {level}, so it does not log what change capture needs. Run "
            "ALTER SYSTEM SET wal_level = logical, and restart the server. On a hosted server, turn on logical "
            "replication."
        )
    return f"postgres {started}"
