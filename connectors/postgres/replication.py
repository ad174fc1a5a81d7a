"""One replication connection, whose thread takes a table's snapshot if need be, and then receives its changes."""

import logging
import re
import secrets
import selectors
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from streamgpu.connectors.postgres.catalog import NEW_SNAPSHOT, SourceTable
from streamgpu.connectors.postgres.copy_reader import CopyReader
from streamgpu.connectors.postgres.database import Database
from streamgpu.connectors.postgres.tables import quote
from streamgpu.core.errors import ConnectorError, TransientError
from streamgpu.formats.pgoutput.log import EPOCH_US, CopyMessages
from streamgpu.formats.pgoutput.values import TEXT_SETTINGS

_STATUS_SECONDS, _CHECK_SECONDS, _WAKE_SECONDS, _GOODBYE_SECONDS, _SLOW_SECONDS = 0.25, 10.0, 0.05, 1.0, 10.0
_TRICKLE_BYTES, _TRICKLE_SECONDS = 64 << 10, 0.005
"""The server sends each message by itself. Waiting for a few more costs far less than a system call for each."""
_EVENT_BYTES = 512
"""About what an event weighs in the queue, beside its data."""

# A snapshot lasts as long as the job takes to read it. With row security, it would lack rows that the log has.
_SETTINGS = f"""{TEXT_SETTINGS};
SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; SET row_security = off
"""
_TEMPORARY = "_streamgpu_temp"
_ORPHANS = f"""
SELECT pubname FROM pg_publication
WHERE pubname ~ '^{_TEMPORARY}_[0-9]+_[0-9a-f]+$' AND pg_has_role(pubowner, 'USAGE')
    AND split_part(pubname, '_', 4) NOT IN (SELECT pid::text FROM pg_stat_activity)
"""
_SLOT = """
SELECT confirmed_flush_lsn - '0/0', restart_lsn IS NULL OR to_jsonb(s) ->> 'wal_status' = 'lost'
FROM pg_replication_slots s WHERE slot_name = %s AND database = current_database()
"""
_SLOT_NAMES = """
SELECT slot_name FROM pg_replication_slots WHERE database = current_database() UNION SELECT pubname FROM pg_publication
"""
_DROP_SLOT = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
_ADVICE = {
    r"replication role|REPLICATION attribute|start (walsender|WAL sender)": "Run: ALTER ROLE {role} REPLICATION",
    r"must be owner|permission denied for database": (
        "To make its own publication, the role must own the table and have CREATE on the database. Or have the "
        "owner run CREATE PUBLICATION changes FOR TABLE {table}, and give publication='changes'."
    ),
    r"permission denied for (table|schema)": "Run: GRANT SELECT ON {table} TO {role}",
    r"row-level security": "The log has every row, so the role needs BYPASSRLS.",
    r"all replication slots": "Raise max_replication_slots, or drop the slots of jobs that will not run again.",
    r"slot .* is active": "Another run of this job, or of a copy of its checkpoints, is reading it.",
    r"publication .* does not exist|no longer get changes": NEW_SNAPSHOT,
}
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class Subscription:
    """What a session reads, and through what."""

    options: dict[str, str] = field(repr=False)
    table: SourceTable
    slot: str | None
    """None for a temporary slot, which ends with its session."""
    publication: str | None
    """The user's own. With None, one is made that has the slot's name."""


@dataclass(frozen=True)
class SnapshotBegins:
    """The event that rows follow, which are the table as it was at `place` in the log."""

    place: int
    time_us: int


@dataclass(frozen=True)
class LogBegins:
    """The event that the log's messages follow. When the stream began, the log ended at `end`."""

    end: int


Event = SnapshotBegins | LogBegins | CopyMessages | Exception
"""An exception is a session's last event."""


class _ClosedError(Exception):
    """Unwinds the thread of a session that has been closed."""


def slot_name(topology: str, spout: str, table: SourceTable) -> str:
    """Return a name that no other slot has had, and that tells an administrator whose it is.

    It also has the number of the last column that is read, since a job needs its columns before it has its checkpoint.
    """
    last = max(column.number for column in table.columns.values())
    return f"{_slot_prefix(topology, spout, table)}{last}_{secrets.token_hex(4)}"


def slot_names(cursor: Any) -> list[str]:
    """Return this database's slots. A failover loses a slot, but not the publication that has its name."""
    return [name for (name,) in cursor.execute(_SLOT_NAMES).fetchall()]


def last_column_read(slots: Iterable[str], topology: str, spout: str, table: SourceTable) -> tuple[int, str] | None:
    """Return the number of the last column that an earlier run of a spout has read, and that run's slot."""
    found = (re.fullmatch(rf"{_slot_prefix(topology, spout, table)}(\d+)_\w+", slot) for slot in slots)
    return max(((int(match[1]), match[0]) for match in found if match), default=None)


def _slot_prefix(topology: str, spout: str, table: SourceTable) -> str:
    whose = re.sub("[^a-z0-9]+", "_", f"{topology}_{spout}".lower())[:30]
    return f"streamgpu_{whose}_{zlib.crc32(ascii((topology, spout, table.oid)).encode()):08x}_"


def drop_slot(subscription: Subscription) -> None:
    """Drop a slot that no run will read, and its publication. If that fails, the job's next run does so."""
    slot = subscription.slot or ""

    def drop(cursor: Any) -> None:
        cursor.execute(_DROP_SLOT, [slot])
        cursor.execute(f"DROP PUBLICATION IF EXISTS {quote(slot)}")

    with closing(Database(subscription.options, f'drop the replication slot "{slot}"', 0)) as database:
        try:
            database.attempt(drop)
        except ConnectorError as error:
            _log.warning("%s", error)


class ReplicationSession:
    """A connection, and the thread that turns what it receives into a bounded queue of events.

    The thread answers the server even while the queue is full, so a paused job is not taken for a dead one.
    """

    def __init__(self, subscription: Subscription, place: int, buffer_bytes: int, arrived: Callable[[], None]) -> None:
        """Read the log from `place`. With 0, make the slot anew and start with a snapshot."""
        self._subscription, self._table = subscription, subscription.table
        self._database = Database(subscription.options, f"read the changes of Postgres table {self._table}", 0)
        self._buffer_bytes = buffer_bytes
        self._arrived = arrived
        self._events: deque[Event] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._connection: Any = None
        self._role = subscription.options.get("user", "the role")
        self._temporary_publication: str | None = None
        self._is_closed = self._is_streaming = False
        self._received = 0
        self._acknowledgements = deque[int](maxlen=1)
        self._status_at = 0.0
        self._thread = threading.Thread(target=self._run, args=(place,), name="streamgpu-postgres", daemon=True)
        self._thread.start()

    def take(self, max_bytes: int) -> Event | None:
        """Return the next event. Messages are merged, up to about `max_bytes`."""
        blocks: list[CopyMessages] = []
        with self._changed:
            while self._events and max_bytes > 0 and isinstance(block := self._events[0], CopyMessages):
                blocks.append(block)
                self._events.popleft()
                max_bytes -= block.nbytes
                self._queued_bytes -= block.nbytes + _EVENT_BYTES
            if not blocks:
                return self._events.popleft() if self._events else None
            self._changed.notify()
        return CopyMessages.joined(blocks)

    def acknowledge(self, place: int) -> None:
        """Let the server forget the transactions before `place`. Any thread may call this."""
        self._acknowledgements.append(place)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_SLOW_SECONDS)

    def _run(self, place: int) -> None:
        import psycopg

        failure: Exception | None = None
        try:
            self._connection = self._database.connect(replication="database", cursor_factory=psycopg.ClientCursor)
            self._read(place)
        except _ClosedError:
            pass
        except psycopg.Error as error:
            advice = next((f" {text}" for sign, text in _ADVICE.items() if re.search(sign, str(error))), "")
            failure = self._database.failure(
                error,
                advice.format(role=quote(self._role), table=self._table),
                was_connected=self._connection is not None,
            )
        except Exception as error:  # It is raised where the partition is polled.
            failure = error
        self._disconnect()
        if failure is not None:
            self._put(failure)

    def _read(self, place: int) -> None:
        self._role, self._reader = self._connection.info.user, CopyReader(self._connection.pgconn)
        self._execute(_SETTINGS)
        cursor, pid = self._connection.cursor(), self._connection.info.backend_pid
        slot = self._subscription.slot or f"{_TEMPORARY}_{pid}_{secrets.token_hex(6)}"
        self._publication = self._subscription.publication or slot
        self._table.check_unchanged(cursor)
        if place:
            self._check_slot(cursor, slot, place)
            self._table.check_published(cursor, self._publication)
        else:
            self._publish(cursor, slot)
            place = self._take_snapshot(cursor, slot)
        [end] = cursor.execute("SELECT pg_current_wal_flush_lsn() - '0/0'").fetchone()
        if end < place:
            raise ConnectorError(f"Postgres has gone back to before this job's place in its log. {NEW_SNAPSHOT}")
        names = quote(self._publication).replace("'", "''")
        options = f"proto_version '1', publication_names '{names}'"
        self._execute(
            f"START_REPLICATION SLOT {quote(slot)} LOGICAL {place >> 32:X}/{place & 0xFFFFFFFF:X} ({options})"
        )
        self._is_streaming, self._check_at = True, time.monotonic() + _CHECK_SECONDS
        self._put(LogBegins(int(end)))
        self._receive()
        raise TransientError(f"Postgres has ended the stream of changes to {self._table}.")

    def _check_slot(self, cursor: Any, slot: str, place: int) -> None:
        """Asked for a place that a slot has passed, the server would start later without a word."""
        row = cursor.execute(_SLOT, [slot]).fetchone()
        if row is None:
            why = "is gone. It was dropped, or the server has failed over or is another"
        elif row[1]:
            why = "has lost the log that it needs, since the job fell behind by more than max_slot_wal_keep_size"
        elif row[0] > place:
            why = "has gone past the job's checkpoint. It was made again, or moved by a later checkpoint or another job"
        else:
            return
        drop = f" Unless another job reads it, drop the old slot: SELECT pg_drop_replication_slot('{slot}')" * bool(row)
        raise ConnectorError(
            f'The replication slot "{slot}" {why}. So changes to {self._table} cannot be read. {NEW_SNAPSHOT}{drop}'
        )

    def _publish(self, cursor: Any, slot: str) -> None:
        """Clear away what a run that was killed has left. A publication must be older than the slot that reads it."""
        stale = [name for (name,) in cursor.execute(_ORPHANS).fetchall()]
        cursor.execute(_DROP_SLOT, [slot])
        for name in [*stale, slot]:
            self._execute(f"DROP PUBLICATION IF EXISTS {quote(name)}")
        if self._subscription.publication is None:
            self._temporary_publication = None if self._subscription.slot else slot
            self._execute(f"CREATE PUBLICATION {quote(slot)} FOR TABLE ONLY {self._table}")
        self._table.check_published(cursor, self._publication)

    def _take_snapshot(self, cursor: Any, slot: str) -> int:
        """Make the slot, and copy the table as it is where the slot starts. Return that place."""
        select = f"SELECT {', '.join(map(quote, self._table.columns))} FROM ONLY {self._table}"
        self._execute(f"{select} LIMIT 0")  # A role that may not read the table must not leave a slot behind.
        [time_us] = cursor.execute("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint").fetchone()
        self._execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        kind = "" if self._subscription.slot else "TEMPORARY"
        made = self._execute(f"CREATE_REPLICATION_SLOT {quote(slot)} {kind} LOGICAL pgoutput USE_SNAPSHOT")
        high, low = made.get_value(0, 1).split(b"/")
        place = int(high, 16) << 32 | int(low, 16)
        _log.info('Taking a snapshot of Postgres table %s, for the replication slot "%s".', self._table, slot)
        # A table that is rewritten after a snapshot looks empty in it, so it must still be in the same file.
        self._execute(f"{select} LIMIT 0")
        query = "SELECT relfilenode = pg_relation_filenode(to_regclass(%s)) FROM pg_class WHERE oid = %s"
        if cursor.execute(query, [str(self._table), self._table.oid]).fetchone() != (True,):
            raise TransientError(f"Postgres table {self._table} was rewritten as its snapshot began.")
        self._table.check_unchanged(cursor)
        self._execute(f"COPY ({select}) TO STDOUT")
        self._put(SnapshotBegins(place, time_us))
        self._receive()
        self._execute("COMMIT")
        return place

    def _execute(self, statement: str) -> Any:
        """Run what may wait for a lock or a transaction, or may start a COPY. Return its result."""
        self._connection.pgconn.send_query(statement.encode())
        return self._result()

    def _result(self) -> Any:
        import psycopg

        connection, status, last = self._connection.pgconn, psycopg.pq.ExecStatus, None
        slow_at = time.monotonic() + _SLOW_SECONDS
        while True:
            while connection.flush() or connection.is_busy():
                if time.monotonic() > slow_at:
                    slow_at = float("inf")
                    _log.warning("Reading %s waits for Postgres's open transactions or locks to end.", self._table)
                self._wait()
                connection.consume_input()
            if (result := connection.get_result()) is None:
                return last
            if result.status == status.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if result.status in (status.COPY_OUT, status.COPY_BOTH, status.COPY_IN):
                return result
            last = result

    def _receive(self) -> None:
        """Queue a COPY's messages until it ends."""
        while True:
            self._wait_for_room()
            messages, is_drained, is_last = self._reader.read()
            if messages:
                self._received = max(self._received, messages.keepalive_place() if self._is_streaming else 0)
                self._put(messages)
            if is_last:
                break
            if is_drained:
                self._wait(is_trickling=0 < messages.nbytes < _TRICKLE_BYTES)
        self._is_streaming = False
        self._result()

    def _wait(self, is_trickling: bool = False) -> None:
        """Wait a moment for the server."""
        if self._is_closed:
            raise _ClosedError
        if is_trickling:
            time.sleep(_TRICKLE_SECONDS)
            return
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection.pgconn.socket, selectors.EVENT_READ)
            selector.select(_WAKE_SECONDS)

    def _wait_for_room(self) -> None:
        while True:
            if self._is_streaming:
                self._do_what_is_due()
            with self._changed:
                if self._is_closed:
                    raise _ClosedError
                if self._queued_bytes < self._buffer_bytes:
                    return
                self._changed.wait(_STATUS_SECONDS)

    def _do_what_is_due(self) -> None:
        if (now := time.monotonic()) >= self._status_at:
            self._status_at = now + _STATUS_SECONDS
            self._send_status()
        if now >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self._check_catalog()

    def _send_status(self) -> None:
        """Ask how far the server has read, which moves an idle table's place in the log on.

        Only an acknowledgement names a flushed place. A server that shuts down waits for it to reach the log's end.
        """
        flushed = self._acknowledgements.popleft() if self._acknowledgements else 0
        now_us = time.time_ns() // 1000 - EPOCH_US
        status = struct.pack(">cqqqq?", b"r", max(self._received, flushed), flushed, flushed, now_us, True)
        self._connection.pgconn.put_copy_data(status)
        self._connection.pgconn.flush()

    def _check_catalog(self) -> None:
        """A table that is dropped, or is taken out of its publication, would only fall silent."""

        def check(cursor: Any) -> None:
            self._table.check_unchanged(cursor)
            self._table.check_published(cursor, self._publication)

        try:
            self._database.attempt(check)
        except TransientError as error:  # The stream's own connection tells whether the server is lost.
            _log.info("%s It is checked again soon.", error)
        self._database.close()

    def _put(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            self._queued_bytes += event.nbytes + _EVENT_BYTES if isinstance(event, CopyMessages) else 0
        self._arrived()

    def _disconnect(self) -> None:
        import psycopg

        if self._connection is not None:
            try:
                self._say_goodbye()
            except psycopg.Error as error:  # The server then finds out by itself, and the next run acknowledges.
                _log.debug("The replication connection for %s did not end cleanly: %s", self._table, error)
            self._connection.close()
        if (name := self._temporary_publication) is not None:
            try:
                self._database.attempt(lambda cursor: cursor.execute(f"DROP PUBLICATION IF EXISTS {quote(name)}"))
            except ConnectorError as error:
                _log.info('%s The publication "%s" is left for the next snapshot to drop.', error, name)
            self._database.close()

    def _say_goodbye(self) -> None:
        """Wait a moment for the server to take the last acknowledgement and release the slot, or stop what it does."""
        connection, deadline = self._connection.pgconn, time.monotonic() + _GOODBYE_SECONDS
        if not self._is_streaming:
            if connection.is_busy():
                self._connection.cancel_safe(timeout=_GOODBYE_SECONDS)
            return
        self._send_status()
        connection.put_copy_end()
        while time.monotonic() < deadline and (connection.flush() or not self._reader.read().is_last):
            time.sleep(_TRICKLE_SECONDS)
        while time.monotonic() < deadline and connection.is_busy():
            time.sleep(_TRICKLE_SECONDS)
            connection.consume_input()
