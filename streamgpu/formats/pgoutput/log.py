"""Follows the transactions in a logical replication stream (pgoutput, protocol 1), and lists one table's changes.

A place in the log is an LSN. A transaction is before a place if its commit record starts before it, which is also the
rule by which the server resumes a stream.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.core.errors import ConnectorError
from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.layout import read_int
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs

EPOCH_US = 946_684_800_000_000
"""Postgres counts time from the year 2000."""
_KEEPALIVE, _DATA = b"kw"
INSERT, UPDATE, DELETE, TRUNCATE, _BEGIN, _COMMIT, _RELATION, _TYPE, _ORIGIN = b"IUDTBCRYO"
_HEADER_BYTES, _KEEPALIVE_BYTES, _BEGIN_BYTES, _COMMIT_BYTES = 25, 18, 21, 26
TABLE_BYTES = 5
"""A change starts with its kind and its table."""

# The words of a listed change: where it starts and ends, and its transaction's commit time.
START, END, COMMITTED_US = range(3)
CHANGE_WORDS = 3

# The words of a cursor.
_EARLIEST, _LATEST, _OPEN, _TIME, _SEEN, _RETURNED = range(6)
_MORE, _AT_LIMIT, _AT_RELATION, _DAMAGED = range(4)


def _is_truncated(data: Bytes, at: int, end: int, table: int) -> int:
    """Return 1 if a TRUNCATE lists the table, 0 if it does not, and -1 if it is damaged."""
    if end - at < 6 or end - at != 6 + 4 * read_int(data, at + 1, 4):
        return -1
    for each in range(at + 6, end, 4):
        if read_int(data, each, 4) & 0xFFFFFFFF == table:
            return 1
    return 0


def _begin(data: Bytes, at: int, limit: int, cursor: Longs) -> int:
    commit = read_int(data, at + 1, 8)
    is_unfinished = cursor[_EARLIEST] > cursor[_LATEST]
    if cursor[_OPEN] != 0 or commit < cursor[_LATEST] or (is_unfinished and commit != cursor[_LATEST]):
        return _DAMAGED
    cursor[_LATEST] = commit
    if commit >= limit:
        return _AT_LIMIT
    cursor[_EARLIEST], cursor[_OPEN], cursor[_SEEN] = commit + 1, 1, 0
    cursor[_TIME] = read_int(data, at + 9, 8) + EPOCH_US
    return _MORE


def _commit(data: Bytes, at: int, cursor: Longs) -> int:
    commit, after = read_int(data, at + 2, 8), read_int(data, at + 10, 8)
    if cursor[_OPEN] == 0 or commit != cursor[_LATEST] or after <= commit or cursor[_SEEN] < cursor[_RETURNED]:
        return _DAMAGED
    cursor[_LATEST], cursor[_OPEN], cursor[_RETURNED] = after, 0, 0
    return _MORE


@kernel
def list_changes(
    data: Bytes, bounds: Longs, count: int, table: int, limit: int, cursor: Longs, changes: Longs, result: Longs
) -> None:
    """`result` is how many messages were passed, how many changes were listed, and why it stopped."""
    message = listed = 0
    stop = _MORE
    while message < count:
        at, end = bounds[message] + _HEADER_BYTES, bounds[message + 1]
        is_ours = 0
        if end - bounds[message] == _KEEPALIVE_BYTES and data[bounds[message]] == _KEEPALIVE:
            if cursor[_EARLIEST] <= cursor[_LATEST]:
                cursor[_LATEST] = max(cursor[_LATEST], read_int(data, bounds[message] + 1, 8))
        elif end - at < TABLE_BYTES or data[bounds[message]] != _DATA:
            stop = _DAMAGED
        elif data[at] == _BEGIN and end - at == _BEGIN_BYTES:
            stop = _begin(data, at, limit, cursor)
        elif data[at] == _COMMIT and end - at == _COMMIT_BYTES:
            stop = _commit(data, at, cursor)
        elif data[at] == INSERT or data[at] == UPDATE or data[at] == DELETE:
            is_ours = 1 if read_int(data, at + 1, 4) & 0xFFFFFFFF == table else 0
        elif data[at] == TRUNCATE:
            is_ours = _is_truncated(data, at, end, table)
        elif data[at] == _RELATION:
            stop = _AT_RELATION if read_int(data, at + 1, 4) & 0xFFFFFFFF == table else _MORE
        elif data[at] != _TYPE and data[at] != _ORIGIN:
            stop = _DAMAGED
        if is_ours < 0 or (is_ours > 0 and cursor[_OPEN] == 0):
            stop = _DAMAGED
        if stop != _MORE:
            break
        cursor[_SEEN] += is_ours
        if is_ours > 0 and cursor[_SEEN] > cursor[_RETURNED]:
            cursor[_RETURNED], row = cursor[_SEEN], CHANGE_WORDS * listed
            changes[row + START], changes[row + END], changes[row + COMMITTED_US] = at, end, cursor[_TIME]
            listed += 1
        message += 1
    result[0], result[1], result[2] = message, listed, stop


@dataclass(frozen=True)
class CopyMessages:
    """The bodies of some CopyData messages, back to back. Message `n` is `data[bounds[n] : bounds[n + 1]]`."""

    data: pa.Buffer
    bounds: NDArray[np.int64]

    @staticmethod
    def joined(parts: Sequence["CopyMessages"]) -> "CopyMessages":
        if len(parts) == 1:
            return parts[0]
        data = b"".join(part.data[part.bounds[0] : part.bounds[-1]] for part in parts)
        lengths = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)])
        return CopyMessages(pa.py_buffer(data), np.cumsum(lengths))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def nbytes(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    def keepalive_place(self) -> int:
        """Return how far the server has read its log, if the last message says so, and otherwise 0."""
        last = self.data[self.bounds[-2] : self.bounds[-1]]
        return int.from_bytes(last[1:9]) if len(last) == _KEEPALIVE_BYTES and last[0] == _KEEPALIVE else 0

    def split(self, count: int) -> tuple["CopyMessages", "CopyMessages"]:
        return CopyMessages(self.data, self.bounds[: count + 1]), CopyMessages(self.data, self.bounds[count:])

    def cut(self, max_bytes: int) -> tuple["CopyMessages", "CopyMessages"]:
        """Return the first message and as many more as fit, and the rest."""
        return self.split(max(1, int(np.searchsorted(self.bounds, self.bounds[0] + max_bytes, "right")) - 1))


NO_MESSAGES = CopyMessages(pa.py_buffer(b""), np.zeros(1, np.int64))


class SentColumn(NamedTuple):
    """A column, as the stream describes it."""

    name: str
    is_identity: bool
    type: int
    modifier: int


class RelationMessage(NamedTuple):
    """A table's columns as they were when the changes that follow were made."""

    has_full_identity: bool
    columns: tuple[SentColumn, ...]


class ListedChanges(NamedTuple):
    """What one pass over some messages has found."""

    changes: NDArray[np.int64]
    """A row of `CHANGE_WORDS` for each."""
    relation: RelationMessage | None
    """The table's columns for the changes after these, if they were described anew."""
    rest: CopyMessages
    is_at_limit: bool


class LogCursor:
    """A reader's place in the log. It outlasts a connection, so that half a transaction is not returned twice."""

    def __init__(self, table: int, place: int) -> None:
        self._table = table
        self._words = np.array([place, place, 0, 0, 0, 0], np.int64)

    @property
    def earliest(self) -> int:
        """The first place that is after every transaction which has begun."""
        return int(self._words[_EARLIEST])

    @property
    def latest(self) -> int:
        """Every transaction before this place has been returned. In a transaction, it is less than `earliest`."""
        return int(self._words[_LATEST])

    def reconnect(self) -> None:
        """Expect a new stream from `latest`, which begins an unfinished transaction again."""
        self._words[_OPEN] = 0

    def advance(self, messages: CopyMessages, limit: int | None) -> ListedChanges:
        """List changes up to the table's next description, or to the first transaction that is not before `limit`."""
        changes, result = np.empty((len(messages), CHANGE_WORDS), np.int64), HOST.write([0, 0, 0])
        given = HOST.upload(messages.bounds), len(messages), self._table, INT_MAX if limit is None else limit
        HOST.launch(list_changes, 1, messages.data, *given, HOST.upload(self._words), HOST.upload(changes), result)
        (passed, listed, stop), relation = HOST.read(result), None
        if stop == _DAMAGED:
            raise damaged()
        if stop == _AT_RELATION:
            start, end = messages.bounds[passed : passed + 2]
            relation, passed = _read_relation(messages.data[start + _HEADER_BYTES : end].to_pybytes()), passed + 1
        return ListedChanges(changes[:listed], relation, messages.split(passed)[1], stop == _AT_LIMIT)


def damaged() -> ConnectorError:
    return ConnectorError("Postgres has sent a message that is damaged, or out of order.")


def _read_relation(message: bytes) -> RelationMessage:
    try:
        _, _, rest = message[TABLE_BYTES:].split(b"\0", 2)
        identity, count = struct.unpack_from(">cH", rest)
        at, columns = 3, []
        for _ in range(count):
            end = rest.index(0, at + 1)
            type, modifier = struct.unpack_from(">Ii", rest, end + 1)
            columns.append(SentColumn(rest[at + 1 : end].decode(), bool(rest[at] & 1), type, modifier))
            at = end + 9
    except (ValueError, struct.error):
        raise damaged() from None
    return RelationMessage(identity == b"f", tuple(columns))
