"""The spout that reads a PostgreSQL table or view as it stands, with no replication slot."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from streamgpu.connectors.postgres.catalog import arrow_type
from streamgpu.connectors.postgres.copy_reader import CopyReader, receive_copy_data
from streamgpu.connectors.postgres.database import Cursor, Database, connection_options
from streamgpu.connectors.postgres.tables import quote
from streamgpu.core.connector import InputOrigin, SchedulingTraits
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.retry import retrying
from streamgpu.core.spout import Partition, Position
from streamgpu.core.time import SECOND_US
from streamgpu.devices.cpu import CPU
from streamgpu.formats.base import Decoder, DecodingSpout
from streamgpu.formats.pgoutput.decoder import HOST_KERNELS, PgoutputDecoder, TableRows
from streamgpu.formats.pgoutput.log import CopyMessages
from streamgpu.formats.pgoutput.values import TEXT_SETTINGS

_RETRY_US = 60 * SECOND_US
_SLOW_SECONDS = 1
# The snapshot moves whenever a transaction that wrote anything ends. A view or a foreign table can change without one.
_VERSION = "SELECT txid_current_snapshot()::text FROM pg_class WHERE oid = to_regclass(%s) AND relkind IN ('r', 'p')"
_log = logging.getLogger("streamgpu")


class PostgresScanSpout(DecodingSpout):
    """A bounded spout of a table's rows, from one COPY. That cannot be resumed, so no checkpoint holds a part of it.

    `columns` has those to read, each with the type to read it as, or None for its own. One that the table lacks is
    sought in lower case, as a name with no quotes is. A lookup join reads the table again once it may have changed,
    but keeps a copy for `keep_seconds`.
    """

    bounded = changes_in_place = True
    scheduling_traits = SchedulingTraits(splittable=False)

    def __init__(
        self, dsn: str, table: Sequence[str], columns: Mapping[str, pa.DataType | None] | None, keep_seconds: float = 0
    ) -> None:
        self._options, self._name = connection_options(dsn, "The connector 'jdbc'"), tuple(table)
        self.table, self.keep_seconds = quote(*table), keep_seconds
        self.transaction_log = f"postgres scan of {self.table}"
        with closing(self.database()) as database:
            own = database.transact(self._types)
        stored = {name: name if name in own else name.lower() for name in columns or own}
        for name in (name for name, there in stored.items() if there not in own):
            raise mistake(
                f'Postgres table {self.table} has no column "{name}". {suggest(name, own)}They are {", ".join(own)}.'
            )
        self.schema = pa.schema((name, (columns or {}).get(name) or own[there]) for name, there in stored.items())
        self.statement = f"COPY (SELECT {', '.join(map(quote, stored.values()))} FROM {self.table}) TO STDOUT"
        self.has_warned = False

    def __repr__(self) -> str:
        return f"PostgresScanSpout({'.'.join(self._name)!r})"

    def database(self) -> Database:
        return Database(self._options, f"read Postgres table {self.table}", _RETRY_US)

    def _types(self, cursor: Cursor) -> dict[str, pa.DataType]:
        result = cursor.execute(f"SELECT * FROM {self.table} LIMIT 0").pgresult
        found = [(result.fname(at).decode(), result.ftype(at), result.fmod(at)) for at in range(result.nfields)]
        return {name: arrow_type(cursor, type, modifier) for name, type, modifier in found}

    def partitions(self) -> Sequence[str]:
        return ["rows"]

    def open(self, partition: str, position: Position | None) -> Partition:
        CPU.prepare([receive_copy_data, *HOST_KERNELS])
        return _Scan(self, is_done=bool(position))

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        return PgoutputDecoder(self.table, self.schema, (), wanted)

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        return [InputOrigin(("postgres", *self._name))]


class _Scan(Partition):
    """One COPY, which begins at the first poll. It counts as a transaction between the places 0 and 1."""

    def __init__(self, spout: PostgresScanSpout, is_done: bool) -> None:
        self._spout, self._database = spout, spout.database()
        self._is_done = self._has_begun = is_done
        self._limit: int | None = None
        self._reader: CopyReader | None = None
        self._connection: Any = None
        self._opened_at = self._done_at = time.monotonic()
        self._version = None if is_done else retrying(self._connect, _RETRY_US)

    def _connect(self) -> object:
        import psycopg

        try:
            self._connection = self._database.connect()
            self._connection.execute(TEXT_SETTINGS)
            return self._present_version()
        except psycopg.Error as error:
            failure = self._database.failure(error, "", was_connected=self._connection is not None)
        self.close()
        raise failure  # Outside the handler, since psycopg's error holds the connection's options.

    def _present_version(self) -> object:
        return self._connection.execute(_VERSION, [self._spout.table]).fetchone()

    def poll(self, max_bytes: int) -> TableRows | None:
        import psycopg

        if self._is_done or (not self._has_begun and self._limit == 0):
            return None
        try:
            blocks = self._receive(max_bytes)
        except psycopg.Error as error:
            failure = self._database.failure(error, "", was_connected=True)
        else:
            return TableRows(CopyMessages.joined(blocks), self._spout.schema.names, 0) if blocks else None
        raise failure

    def _receive(self, room_bytes: int) -> list[CopyMessages]:
        connection, blocks = self._connection.pgconn, list[CopyMessages]()
        if not self._has_begun:
            self._has_begun = True
            connection.send_query(self._spout.statement.encode())
        if self._reader is None:
            connection.flush()
            connection.consume_input()
            if connection.is_busy():
                return blocks
            self._take_result()
            self._reader = CopyReader(connection)
        is_drained = is_last = False
        while room_bytes > 0 and not (is_drained or is_last):
            messages, is_drained, is_last = self._reader.read()
            blocks += [messages] * bool(messages)
            room_bytes -= messages.nbytes
        if is_last:
            while self._take_result():  # A COPY that fails part of the way says so only here.
                pass
            self._is_done, self._done_at = True, time.monotonic()
        return blocks

    def _take_result(self) -> bool:
        import psycopg

        result = self._connection.pgconn.get_result()
        if result is not None and result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        return result is not None

    def is_outdated(self) -> bool:
        import psycopg

        spout = self._spout
        if time.monotonic() - self._done_at < spout.keep_seconds:
            return False
        try:
            if self._version is not None and self._present_version() == self._version:
                return False
        except psycopg.OperationalError:
            return True  # An idle connection may be dropped. The next scan connects again, or says why it cannot.
        seconds = self._done_at - self._opened_at
        if seconds > max(_SLOW_SECONDS, spout.keep_seconds) and not spout.has_warned:
            spout.has_warned = True
            _log.warning(
                "Postgres table %s is read again for a lookup join, which takes %.0f s. To do so less often, give it "
                "a longer 'lookup.partial-cache.expire-after-write'.",
                spout.table,
                seconds,
            )
        return True

    def position(self) -> Position:
        return self._is_done

    def finished(self) -> bool:
        return self._is_done

    def next_boundary(self) -> int:
        return int(self._has_begun)

    def stop_at(self, boundary: int | None) -> bool:
        self._limit = boundary
        return self._is_done or (boundary == 0 and not self._has_begun)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
