"""The one partition of a `PostgresCdcSpout`: a snapshot, and then the log, through as many connections as it takes."""

import time
from collections.abc import Callable, Sequence

from streamgpu.connectors.postgres.replication import (
    LogBegins,
    ReplicationSession,
    SnapshotBegins,
    Subscription,
    drop_slot,
)
from streamgpu.core.errors import TransientError
from streamgpu.core.retry import Backoff
from streamgpu.core.spout import Partition, Position
from streamgpu.formats.base import Chunk
from streamgpu.formats.pgoutput.decoder import TableChanges, TableRows
from streamgpu.formats.pgoutput.log import NO_MESSAGES, CopyMessages, LogCursor, damaged


class CdcPartition(Partition):
    """A reader of one table's changes.

    A snapshot counts as one transaction, which first truncates the table. So no checkpoint has a part of one, and a
    snapshot that is cut short is simply taken again. A new slot is made only at the first poll, by when a checkpoint
    has its name, so that no kill can leave a slot that the next run does not know of.
    """

    def __init__(self, subscription: Subscription, place: int, buffer_bytes: int, retry_us: int) -> None:
        """`place` is 0 until a snapshot has been read."""
        self._subscription, self._table = subscription, subscription.table
        self._buffer_bytes = buffer_bytes
        self._retry_us = retry_us
        self._cursor = LogCursor(self._table.oid, place)
        self._snapshot: SnapshotBegins | None = None
        """The snapshot whose rows are being returned."""
        self._session: ReplicationSession | None = None
        self._messages = NO_MESSAGES
        self._columns: Sequence[str | None] | None = None
        self._limit: int | None = None
        self._log_end: int | None = None
        """Where the log ended as this connection began to follow it."""
        self._acknowledged = 0
        self._is_slot_needed, self._has_connected = place > 0, False
        """Whether a checkpoint may have a place in the slot."""
        self._backoff: Backoff | None = None
        self._connect_at = 0.0
        self._arrived: Callable[[], None] = lambda: None

    def poll(self, max_bytes: int) -> Chunk | None:
        if self._session is None and time.monotonic() >= self._connect_at:
            self._connect()
        room = max_bytes  # Other tables' changes give no rows, and must not keep the poll going for ever.
        while self._session is not None and room > 0:
            if not self._messages:
                match event := self._session.take(max_bytes):
                    case None:
                        return None
                    case CopyMessages():
                        self._messages = event
                    case SnapshotBegins():
                        self._snapshot = event
                        return TableRows(NO_MESSAGES, list(self._table.columns), event.time_us)
                    case LogBegins():
                        self._on_log(event.end)
                    case _:
                        self._on_failure(event)
                continue
            messages, rest = self._messages.cut(max_bytes)
            if self._snapshot is not None:
                self._messages = rest
                return TableRows(messages, list(self._table.columns), self._snapshot.time_us)
            listed, columns, self._backoff = self._cursor.advance(messages, self._limit), self._columns, None
            if self._subscription.slot is None:  # Nothing can be asked for again.
                self._session.acknowledge(self._cursor.latest)
            passed, self._messages = self._messages.split(len(messages) - len(listed.rest))
            if listed.relation is not None:
                self._columns = self._table.columns_in(listed.relation)
            if len(listed.changes):
                if columns is None:
                    raise damaged()
                return TableChanges(messages.data, listed.changes, columns, passed.nbytes)
            room = 0 if listed.is_at_limit else room - passed.nbytes
        return None

    def position(self) -> Position:
        """A temporary slot ends with its run, so a savepoint of that run starts with a new snapshot."""
        if (slot := self._subscription.slot) is None:
            return {"slot": None}
        self._is_slot_needed |= self._cursor.latest > 0
        return {"slot": slot, "lsn": self._cursor.latest, "table": self._table.to_json()}

    def next_boundary(self) -> int:
        return self._snapshot.place if self._snapshot else self._cursor.earliest

    def stop_at(self, boundary: int | None) -> bool:
        self._limit = boundary
        return boundary is not None and not self._snapshot and self._cursor.earliest <= boundary <= self._cursor.latest

    def caught_up(self) -> bool:
        at_end = self._log_end is not None and max(self._log_end, self._cursor.earliest) <= self._cursor.latest
        return at_end and not self._messages

    def notify_on_arrival(self, arrived: Callable[[], None]) -> bool:
        self._arrived = arrived
        return True

    def acknowledge(self, place: int) -> None:
        """Any thread may call this."""
        self._acknowledged = place
        if (session := self._session) is not None:
            session.acknowledge(place)

    def close(self) -> None:
        """A first run that fails is often started afresh, so it must leave no slot to hold the server's log."""
        self._disconnect()
        if self._subscription.slot is not None and self._has_connected and not self._is_slot_needed:
            drop_slot(self._subscription)

    def _disconnect(self) -> None:
        session, self._session, self._messages = self._session, None, NO_MESSAGES
        if session is not None:
            session.close()

    def _connect(self) -> None:
        """A temporary slot is lost with its connection, and a snapshot cannot be resumed."""
        resumes = self._subscription.slot is not None and self._snapshot is None
        self._cursor.reconnect()
        self._has_connected = True
        place = self._cursor.latest if resumes else 0
        self._session = ReplicationSession(self._subscription, place, self._buffer_bytes, self._arrived)
        if self._acknowledged:
            self._session.acknowledge(self._acknowledged)

    def _on_log(self, end: int) -> None:
        self._log_end = end
        if self._snapshot is not None:
            self._cursor, self._snapshot = LogCursor(self._table.oid, self._snapshot.place), None

    def _on_failure(self, error: Exception) -> None:
        self._disconnect()
        self._log_end = self._columns = None
        if not isinstance(error, TransientError):
            raise error
        self._backoff = backoff = self._backoff or Backoff(self._retry_us)
        what, reason = f"the changes of Postgres table {self._table}", str(error).rstrip(".")
        if not backoff.may_retry():
            raise TransientError(backoff.gave_up(what, reason))
        backoff.warn(what, reason)
        self._connect_at = time.monotonic() + backoff.wait_seconds
