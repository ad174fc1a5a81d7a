"""The statements that make a table ready and move rows into it. Every name goes through `quote`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.connectors.postgres.database import Cursor
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.core.location import mistake

_MAX_NAME_BYTES = 63
_NULLS_NOT_DISTINCT_SINCE = _SCHEMAS_PUBLISHED_SINCE = 150_000
_COPY_BYTES = 1 << 20
ORDER, _GONE = '"_streamgpu_order"', '"_streamgpu_gone"'
_KEY_COLUMN = """
SELECT
    CASE b.typtype WHEN 'e' THEN 'enum' ELSE b.typname::text END,
    greatest(atttypmod, t.typtypmod),
    coalesce((to_jsonb(c) ->> 'collisdeterministic')::boolean, true)
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    JOIN pg_type b ON b.oid = CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.oid END
    LEFT JOIN pg_collation c ON c.oid = attcollation
WHERE attrelid = to_regclass(%s) AND attname = %s
"""
_TEXTS = "text", "varchar", "enum"
_TIMESTAMPS = "timestamp", "timestamptz"
_EXACT_TYPES = {
    **dict.fromkeys(["smallint", "integer", "bigint", "numeric(20)"], ("int2", "int4", "int8", "numeric")),
    **dict.fromkeys(_TIMESTAMPS, _TIMESTAMPS),
    "date": ("date", *_TIMESTAMPS),
    "boolean": ("bool",),
}
"""For the type that `create_table` would choose, the types other than itself and text that keep its values apart."""
_MICROSECOND_DIGITS = 6


def check_name(name: Any, what: str) -> None:
    """Postgres would cut a long name short without a word."""
    if not isinstance(name, str) or "\0" in name or not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
        raise mistake(f"{what} {name!r} is not a name that Postgres can hold: 1 to {_MAX_NAME_BYTES} bytes of text.")


def table_name(table: Any) -> tuple[str, ...]:
    """Return the parts of a table's name as a user gives it: its schema if that is given, and its own name."""
    parts = tuple(table.split(".")) if isinstance(table, str) else table
    if not isinstance(parts, tuple) or len(parts) not in (1, 2):
        raise mistake(f'table={table!r} must be "name", "schema.name" or, for a name with a dot, (schema, name).')
    for name in parts:
        check_name(name, "table")
    return parts


def quote(*names: str) -> str:
    """In a statement that takes parameters, each % of the result must be doubled."""
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quote, names))


def schema_of(cursor: Cursor, table: Sequence[str]) -> str | None:
    """Return the schema that a table is in, or None if there is no such table."""
    query = "SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(%s)"
    row = cursor.execute(query, [quote(*table)]).fetchone()
    return row[0] if row else None


def take_turns_to_create(cursor: Cursor) -> None:
    """Two CREATE TABLE IF NOT EXISTS at one moment collide."""
    cursor.execute("SELECT pg_advisory_xact_lock(hashtext('streamgpu creates a table'))")


def create_table(cursor: Cursor, table: Sequence[str], types: Mapping[str, str], key: Sequence[str]) -> None:
    parts = [f"{quote(name)} {type}" for name, type in types.items()]
    if key:  # Not a primary key, since a null key is a group like any other.
        nulls = "NULLS NOT DISTINCT " if cursor.connection.info.server_version >= _NULLS_NOT_DISTINCT_SINCE else ""
        parts.append(f"UNIQUE {nulls}({_listed(key)})")
    take_turns_to_create(cursor)
    if schema_of(cursor, table) is None:
        cursor.execute(f"CREATE TABLE IF NOT EXISTS {quote(*table)} ({', '.join(parts)})")
        if key:  # Or a publication of all tables would forbid its updates.
            cursor.execute(f"ALTER TABLE {quote(*table)} REPLICA IDENTITY FULL")


def is_published_unasked(cursor: Cursor, table: Sequence[str]) -> bool:
    """Whether a table of this role's is published only because all tables are, or all in its schema."""
    by_schema = "OR relnamespace IN (SELECT pnnspid FROM pg_publication_namespace)"
    by_schema *= cursor.connection.info.server_version >= _SCHEMAS_PUBLISHED_SINCE
    query = f"""
        SELECT FROM pg_class c WHERE c.oid = to_regclass(%s) AND pg_has_role(relowner, 'USAGE')
            AND (EXISTS (SELECT FROM pg_publication WHERE puballtables) {by_schema})
            AND c.oid NOT IN (SELECT prrelid FROM pg_publication_rel)
    """
    return bool(cursor.execute(query, [quote(*table)]).rowcount)


@contextmanager
def unpublished(cursor: Cursor, table: Sequence[str]) -> Iterator[None]:
    """Keep writes to one of the sink's own tables from subscribers, which stop at a change to a table that they lack.

    An unlogged table's changes are not decoded, and nor is the rewrite that logs it again before the transaction ends.
    """
    if hides := is_published_unasked(cursor, table):
        cursor.execute(f"ALTER TABLE {quote(*table)} SET UNLOGGED")
    yield
    if hides:
        cursor.execute(f"ALTER TABLE {quote(*table)} SET LOGGED")


@dataclass(frozen=True)
class TargetTable:
    """The table that a sink writes to, and the statements that move rows into it.

    With a `key`, or if `numbered`, a staged row has two more columns: its number, and whether it is a retraction.
    """

    table: Sequence[str]
    columns: Sequence[str]
    key: Sequence[str]
    numbered: bool = False

    @property
    def has_order(self) -> bool:
        return self.numbered or bool(self.key)

    def array_columns(self, cursor: Cursor) -> set[str]:
        query = "SELECT attname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = to_regclass(%s)"
        return {name for (name,) in cursor.execute(f"{query} AND typcategory = 'A'", [quote(*self.table)]).fetchall()}

    def check(self, cursor: Cursor) -> None:
        """Fail now, rather than at the first commit, for a missing column, index or privilege."""
        from psycopg.errors import InvalidColumnReference

        table = quote(*self.table)
        found = [column.name for column in cursor.execute(f"SELECT * FROM {table} LIMIT 0").description]
        for name in self.columns:
            if name not in found:
                raise ConnectorError(
                    f'Postgres table {table} has no column "{name}". {suggest(name, found)}Its columns are '
                    f"{', '.join(found)}. Add it, or select() only those."
                )
        try:
            cursor.execute("EXPLAIN " + self._insert(f"{table} WHERE false", upsert=bool(self.key)))
        except InvalidColumnReference:
            raise ConnectorError(
                f"Postgres table {table} has no primary key or unique index on exactly the sink's key. Run: "
                f"CREATE UNIQUE INDEX ON {table} ({_listed(self.key)})"
            ) from None

    def check_exact_key(self, cursor: Cursor, types: Mapping[str, str]) -> None:
        """Refuse a column that may hold two of the stream's values as one, since they would come from two tasks.

        `types` has the columns that choose a row's task, each with the type that `create_table` would give it.
        """
        for name, own in types.items():
            type, precision, is_deterministic = cursor.execute(_KEY_COLUMN, [quote(*self.table), name]).fetchone()
            is_cut = own.startswith("time") and type.startswith("time") and 0 <= precision < _MICROSECOND_DIGITS
            if type not in (own, *_TEXTS, *_EXACT_TYPES.get(own, ())) or is_cut or not is_deterministic:
                raise ConnectorError(
                    f'Column "{name}" of Postgres table {quote(*self.table)} may take two different values for one '
                    "key, and several tasks would then write that key out of order. Give this sink no parallelism."
                )

    def create_stage(self, cursor: Cursor, stage: Sequence[str]) -> None:
        """It has the table's own types, so that a value which does not fit is found before its checkpoint."""
        extra = f", 0::bigint AS {ORDER}, false AS {_GONE}" if self.has_order else ""
        rows = f"SELECT {_listed(self.columns)}{extra} FROM {quote(*self.table)}"
        cursor.execute(f"CREATE TABLE {quote(*stage)} AS {rows} WITH NO DATA")

    def copy(self, cursor: Cursor, into: Sequence[str], rows: Sequence[pa.Buffer]) -> None:
        extra = f", {ORDER}, {_GONE}" if self.has_order else ""
        with cursor.copy(f"COPY {quote(*into)} ({_listed(self.columns)}{extra}) FROM STDIN (FORMAT csv)") as copy:
            for part in rows:
                for start in range(0, part.size, _COPY_BYTES):
                    copy.write(part[start : start + _COPY_BYTES].to_pybytes())

    def move_from(self, cursor: Cursor, stage: Sequence[str]) -> None:
        """Apply the staged rows, and drop their table with any that inherit from it."""
        self.apply(cursor, quote(*stage))
        cursor.execute(f"DROP TABLE {quote(*stage)} CASCADE")

    def apply(self, cursor: Cursor, staged: str) -> None:
        """`staged` is a table or a query in brackets."""
        if self.key:
            self._apply_last_of_each_key(cursor, staged)
        else:
            cursor.execute(self._insert(f"{staged} AS s", upsert=False))

    def _apply_last_of_each_key(self, cursor: Cursor, staged: str) -> None:
        table, key, names = quote(*self.table), _listed(self.key), list(map(quote, self.key))

        def has_null(alias: str) -> str:
            return "(" + " OR ".join(f"{alias}.{name} IS NULL" for name in names) + ")"

        last = f"(SELECT DISTINCT ON ({key}) * FROM {staged} AS s ORDER BY {key}, {ORDER} DESC) AS s"
        found = f"SELECT bool_or({_GONE}), bool_or({has_null('s')}) FROM {staged} AS s"
        any_gone, any_null = cursor.execute(found).fetchone()
        if any_gone:
            same = " AND ".join(f"t.{name} = s.{name}" for name in names)
            cursor.execute(f"DELETE FROM {table} AS t USING {last} WHERE s.{_GONE} AND {same}")
        new = f"NOT s.{_GONE}"
        if any_null:
            # An ordinary unique index sees no conflict between nulls. In arrays they are equal, and can be hashed.
            same = " AND ".join([has_null("t"), *(f"ARRAY[t.{name}] = ARRAY[s.{name}]" for name in names)])
            cursor.execute(f"DELETE FROM {table} AS t USING {last} WHERE s.{_GONE} AND {same}")
            if changes := self._changes("s"):
                cursor.execute(f"UPDATE {table} AS t SET {changes} FROM {last} WHERE {same}")
            new += f" AND NOT EXISTS (SELECT FROM {table} AS t WHERE {same})"
        cursor.execute(self._insert(f"{last} WHERE {new}", upsert=True))

    def _changes(self, source: str) -> str:
        return ", ".join(f"{quote(name)} = {source}.{quote(name)}" for name in self.columns if name not in self.key)

    def _insert(self, rows: str, *, upsert: bool) -> str:
        columns = _listed(self.columns)
        statement = f"INSERT INTO {quote(*self.table)} ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM {rows}"
        if not upsert:
            return statement
        changes = self._changes("excluded")
        return f"{statement} ON CONFLICT ({_listed(self.key)}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"
