"""Turns changes into upserts and tombstones, so that an update is one message.

An update comes as a retraction and then an insertion, perhaps batches apart. So a retraction is held, and becomes a
tombstone only if no insertion of its key has followed by the time that it must be written. Meanwhile the keys of later
changes are only listed. They are matched all at once, so a batch costs no more for what is held.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.connectors.keyed import retractions

HELD_BYTES = 32 << 20
_ENTRY_BYTES = 2 << 10  # What a batch's changes cost to keep, beyond their data.

Flags = NDArray[np.bool_]
KeyedRows = tuple[pa.RecordBatch, pa.Array]
"""Rows, and the message key of each."""


@dataclass(slots=True)
class _HeldChanges:
    """Changes to different keys."""

    keys: pa.Array
    retracts: Flags
    rows: pa.RecordBatch
    """The rows of the retractions alone."""
    times: NDArray[np.float64]
    """When each retraction came."""

    @property
    def nbytes(self) -> int:
        return int(self.keys.nbytes + self.retracts.nbytes + self.rows.nbytes + self.times.nbytes) + _ENTRY_BYTES


class UpsertBuffer:
    """The retractions of one sink task that may yet turn out to be half of an update."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = min(max_bytes, HELD_BYTES)
        self._held: list[_HeldChanges] = []
        self._nbytes = 0
        self._oldest = np.inf

    def add(self, batch: pa.RecordBatch, keys: pa.Array, now: float) -> KeyedRows:
        """Hold a batch's retractions, and return the rows to write now: each key's last, if that is an insertion."""
        retracts = retractions(batch).to_numpy(zero_copy_only=False)
        if retracts.any():
            last = _is_last_of_key(keys)
            written, deleted = last & ~retracts, last & retracts
            if self._held or deleted.any():
                times = np.full(np.count_nonzero(deleted), now, np.float64)
                self._hold(_HeldChanges(keys.filter(last), retracts[last], batch.filter(deleted), times))
            return batch.filter(written), keys.filter(written)
        if self._held:
            self._hold(_HeldChanges(keys, retracts, batch.filter(retracts), np.empty(0)))
        return batch, keys

    def take_deletes(self, came_by: float) -> KeyedRows | None:
        """Return the retractions that still stand and came by this time, and more if too much is held."""
        if not self._held or (self._oldest > came_by and self._nbytes <= self._max_bytes):
            return None
        held, self._held, self._nbytes, self._oldest = self._held, [], 0, np.inf
        keys = pa.concat_arrays([each.keys for each in held])
        retracts = np.concatenate([each.retracts for each in held])
        stands = _is_last_of_key(keys) & retracts
        rows = pa.concat_batches([each.rows for each in held]).filter(stands[retracts])
        keys, times = keys.filter(stands), np.concatenate([each.times for each in held])[stands[retracts]]
        # Half of the room is freed, so that the next matching is paid for by as many new changes.
        share = min(1.0, self._max_bytes / 2 / _HeldChanges(keys, stands[stands], rows, times).nbytes)
        due = max(int(np.searchsorted(times, came_by, "right")), len(times) - int(len(times) * share))
        if len(stay := np.arange(due, len(times))):
            self._hold(_HeldChanges(keys.take(stay), np.ones(len(stay), np.bool_), rows.take(stay), times[stay]))
        return (rows[:due], keys[:due]) if due else None

    def _hold(self, changes: _HeldChanges) -> None:
        self._held.append(changes)
        self._nbytes += changes.nbytes
        self._oldest = min(self._oldest, changes.times.min(initial=np.inf))


def _is_last_of_key(keys: pa.Array) -> Flags:
    distinct = keys.dictionary_encode(null_encoding="encode")
    lasts = np.zeros(len(distinct.dictionary), np.int64)
    np.maximum.at(lasts, distinct.indices.to_numpy(), np.arange(len(keys)))
    flags = np.zeros(len(keys), np.bool_)
    flags[lasts] = True
    return flags
