"""One connection, made again when it is lost. No message here repeats a password.

A sink with no checkpoints has no table of its own, so a `Receipt` tells whether the server still has its last commit.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from streamgpu.core.errors import ConnectorError, DataError, TransientError, missing_extra
from streamgpu.core.location import mistake
from streamgpu.core.masking import MASK, mask_values
from streamgpu.core.retry import retrying

Cursor = Any
_T = TypeVar("_T")

# So that a server which vanishes is noticed. The user's own values come first.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "5",
    "tcp_user_timeout": "60000",
    "fallback_application_name": "streamgpu",
}
# For each transaction and not the session, which a pooler may share. A writer that is stuck must not keep its locks.
_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL TimeZone = 'UTC';
SET LOCAL idle_in_transaction_session_timeout = '1min';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""
# A lost connection, a conflict, a lock not granted, a shutdown, too many clients, a standby after a failover.
# Or a slot that is in use, as it is until the server notices that its last reader is gone.
_IN_USE = "55006"
_TRANSIENT_STATES = (_IN_USE, "08", "40", "55P03", "57P01", "57P02", "57P03", "57P05", "53300", "25006", "25P03")
_DATA_STATES = ("22", "23", "54000")
"""A bad value, a broken constraint, and a row or an index's entry that is too long."""
# libpq reports a refused connection only as text.
_REFUSED = re.compile(
    r"authentication|no password supplied|does not exist|pg_hba|permission denied for|not permitted|certificate|invalid"
    r"|replication role"
)
_COPIED_COLUMN = re.compile(r"COPY \S+ line \d+(, column [^:]+):")
_SECRET_OPTIONS = ("password", "sslpassword")


_TAKE = "SELECT txid_current(), pg_current_wal_insert_lsn()::text, pg_last_wal_replay_lsn()::text"
# A promoted standby gives the ids of the transactions that it never saw to new ones, so an id's status counts only if
# the log was replayed as far as that transaction. The replay position changes only when a server recovers.
_IS_LOST = """
SELECT CASE
    WHEN pg_last_wal_replay_lsn() IS DISTINCT FROM %(replayed)s::pg_lsn
        AND pg_last_wal_replay_lsn() < %(written)s::pg_lsn THEN true
    WHEN %(transaction)s >= txid_snapshot_xmax(txid_current_snapshot()) THEN true
    ELSE txid_status(%(transaction)s) <> 'committed'
END, txid_current()
"""
_log = logging.getLogger("streamgpu")


def connection_options(dsn: Any, who: str) -> dict[str, str]:
    try:
        import psycopg
    except ImportError:
        raise mistake(missing_extra(who, "postgres")) from None
    try:
        options = psycopg.conninfo.conninfo_to_dict(dsn) if isinstance(dsn, str) and "\0" not in dsn else None
    except (psycopg.Error, UnicodeError):  # Its account would quote the text.
        options = None
    # An @ or a / in a URI's password spills the rest of that into the names, which messages show.
    if (
        options is None
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
        or "@" in options.get("host", "")[1:]
        or ("://" in dsn and "@" in dsn.partition("://")[2].partition("/")[2].partition("?")[0])
    ):
        raise mistake(
            'dsn cannot be read. Give "postgresql://user@host:5432/database" or "host=... dbname=...". In a URI\'s '
            "password, write @ as %40, / as %2F and % as %25; or leave it out, and set PGPASSWORD."
        )
    return dict(options)


class Database:
    """A connection to Postgres that runs transactions, and is made again when it is lost."""

    def __init__(self, options: dict[str, str], action: str, retry_us: int, *, secret_rows: bool = False) -> None:
        """Messages say "Cannot" and then `action`. With `secret_rows`, they quote no value that is written."""
        self._options = _DEFAULTS | options | {"client_encoding": "UTF8"}
        self._action = action
        self._retry_us = retry_us
        self._secret_rows = secret_rows
        self._connection: Any = None

    def transact(self, work: Callable[[Cursor], _T], advice: str = "") -> _T:
        """`work` may be repeated, even after a transaction that was committed, if the answer to that was lost."""
        return retrying(lambda: self.attempt(work, advice), self._retry_us)

    def attempt(self, work: Callable[[Cursor], _T], advice: str = "") -> _T:
        import psycopg

        try:
            if self._connection is None:
                self._connection = self.connect()
            with self._connection.transaction(), self._connection.cursor() as cursor:
                cursor.execute(_SETTINGS)
                return work(cursor)
        except psycopg.Error as error:
            failure = self.failure(error, advice, was_connected=self._connection is not None)
        self.close()
        raise failure  # Outside the handler, since psycopg's error holds the connection's options.

    def connect(self, **more: Any) -> Any:
        """Return a new connection, which is the caller's to close."""
        import psycopg

        return psycopg.connect(**self._options | more, autocommit=True, prepare_threshold=None)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def failure(self, error: Any, advice: str, *, was_connected: bool) -> Exception:
        """Return what to raise for one of psycopg's errors."""
        import psycopg

        operational = isinstance(error, psycopg.OperationalError)
        of_data = is_of_data(error)
        reason = " ".join((_without_values(error) if of_data and self._secret_rows else str(error)).split()).rstrip(".")
        if not was_connected:
            transient = operational and not _REFUSED.search(reason)
        else:
            transient = error.sqlstate.startswith(_TRANSIENT_STATES) if error.sqlstate else operational
        reason = mask_values(reason, map(self._options.get, _SECRET_OPTIONS), whole_words=True)
        message = f"Cannot {self._action}: {reason}."
        if transient:
            return TransientError(message + advice * (error.sqlstate == _IN_USE))
        return (DataError if of_data else ConnectorError)(message + advice)

    def refusal(self, error: Any) -> str:
        """Say why one row was refused."""
        column = _COPIED_COLUMN.match(error.diag.context or "")
        reason = f"{error.diag.message_primary}{column[1] if column else ''}"
        return _without_values(error) if self._secret_rows else reason


def is_of_data(error: Any) -> bool:
    return bool((error.sqlstate or "").startswith(_DATA_STATES))


def _without_values(error: Any) -> str:
    """The server quotes a whole row in an error's detail and context, and a bad value in the message itself."""
    message = str(error.diag.message_primary)
    if error.sqlstate.startswith("23"):  # A broken constraint, whose message has only names.
        return message
    column = _COPIED_COLUMN.match(error.diag.context or "")
    return re.sub(r'(?s)".*"', MASK, message) + (column[1] if column else "")


@dataclass(frozen=True)
class Receipt:
    """A transaction's place in the server's write-ahead log."""

    transaction: int
    written: str
    replayed: str | None

    @staticmethod
    def take(cursor: Cursor) -> "Receipt":
        """Call it after the transaction's writes."""
        return Receipt(*cursor.execute(_TAKE).fetchone())

    def check(self, cursor: Cursor, table: str) -> None:
        """A server that is still a standby refuses `txid_current`, and so is waited for rather than judged."""
        if cursor.execute(_IS_LOST, vars(self)).fetchone()[0]:
            raise ConnectorError(
                f"Postgres has lost rows that it had committed to {table}, perhaps in a failover to a standby that "
                "lagged. With no checkpoints they cannot be written again, except by running the whole job again."
            )


def gives_receipts(cursor: Cursor) -> bool:
    """Some servers that speak Postgres's protocol have no such log, or hide it."""
    import psycopg

    try:
        with cursor.connection.transaction():
            Receipt.take(cursor)
    except (psycopg.NotSupportedError, psycopg.ProgrammingError, psycopg.errors.ObjectNotInPrerequisiteState) as error:
        reason = error.diag.message_primary
        _log.warning("With no checkpoints, rows that this Postgres loses in a failover go unnoticed: %s", reason)
        return False
    return True
