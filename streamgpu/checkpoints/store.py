"""The checkpoint store: which checkpoint to restore, how the next is written, and what is pruned.

Fencing keeps two runs apart. Every step that lets a sink commit or abort writes a file, and then checks for a newer
run's fence. A new run writes its fence before it reads any state. So either the older run stops, or the newer run sees
what the older run wrote. Any file of a run serves as its fence, so a bucket's expiry rule may take the first.
"""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime

from streamgpu.checkpoints import manifest as manifests
from streamgpu.checkpoints.documents import DamagedFileError
from streamgpu.checkpoints.finder import CheckpointFinder
from streamgpu.checkpoints.listing import (
    COMMITTED,
    COMMITTING,
    MANIFEST,
    CheckpointId,
    RunId,
    RunRecord,
    StoreListing,
)
from streamgpu.checkpoints.manifest import Manifest
from streamgpu.checkpoints.model import BoltEntry, Header
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.checkpoints.storage import Data, RemoteStorage, Storage, find_storage
from streamgpu.checkpoints.uploader import StateUploader
from streamgpu.core.errors import CheckpointError, EngineError, StreamError
from streamgpu.core.options import KEPT_CHECKPOINTS

_MARKS = (MANIFEST, COMMITTING, COMMITTED)
_log = logging.getLogger("streamgpu")


def open_store(location: str | os.PathLike[str] | Storage, keep: int = KEPT_CHECKPOINTS) -> "CheckpointStore":
    storage = find_storage(location)
    with storage.doing("keep checkpoints in"):
        if StoreListing(storage.list()).is_savepoint:
            raise CheckpointError(
                f'"{storage.label}" is a savepoint, and a job would prune it. Give it as restore_from=, and give '
                "checkpoint= another folder."
            )
        unlock = storage.lock()
        try:
            return CheckpointStore(storage, unlock, keep)
        except BaseException:
            unlock()
            raise


class CheckpointStore:
    """One job's checkpoints, held by one run.

    `open_store` makes it. Its errors are CheckpointError or TransientError.
    """

    def __init__(self, storage: Storage, unlock: Callable[[], None], keep: int) -> None:
        self._storage = storage
        self._keep = keep
        self._unlock = unlock
        self._closing = threading.Lock()
        self._closed = False
        self._begun: CheckpointId | None = None
        """The checkpoint for which tasks may be uploading, until its manifest is attempted."""
        self._files_of: dict[CheckpointId, Collection[str]] = {}
        self._held: set[Checkpoint] = set()
        self._written: tuple[CheckpointId, Manifest] | None = None
        self._write_in_doubt = False
        """Whether a put that failed may yet land."""
        self._serial = 0

        listing = StoreListing(storage.list())
        self._find_job_id(listing, listing.record(storage)[0])  # Refuses a newer format before anything is changed.
        self._run = RunId(max((run.number for run in listing.runs), default=0) + 1, secrets.token_hex(4))
        self._put(self._run.fence, [])
        self._newest_record = self._run.fence
        """With the fence, the file whose presence shows that the store is still the one that this run wrote to."""
        listing = self._list_unless_fenced()
        record, damage = listing.record(storage)
        listing.pass_over_torn(storage, record)
        for each in damage:
            _log.warning('In the checkpoint store "%s", %s. It is being replaced.', storage.label, each)
        self.job_id = self._find_job_id(listing, record) or secrets.token_hex(8)
        """Hexadecimal, the same for every run that uses this store, and durable before the store is handed out."""
        self._next = max([record.first_number if record else 1, *(id.number + 1 for id in listing.kinds)])
        self._write_record(listing.lineage(record))

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint, or an earlier one in place of a damaged one if no commit began after it."""
        with self._storage.doing("restore from"):
            self._begun = None
            listing = self._list_unless_fenced()
            finder = CheckpointFinder(self._storage, listing, self._record)
            lineage = finder.lineage
            if self._write_in_doubt:
                self._write_record(lineage)
            for id in listing.unfinished(self._record):
                _log.warning("%s was never finished, and is passed over.", self._named(id))
            if (checkpoint := finder.latest()) is None:
                self._prune(listing)
                return None
            id, manifest = checkpoint.id, checkpoint.manifest
            if id != lineage[-1]:
                self._write_record(lineage[: lineage.index(id) + 1])
            if manifest.header.has_output and not listing.has(id, COMMITTING):
                self._put(id.file(COMMITTING), [])
            self._files_of[id] = manifest.files
            self._prune(self._list_unless_fenced())
            return checkpoint

    def finder(self) -> CheckpointFinder:
        """Look at the checkpoints, without choosing one or pruning any."""
        with self._storage.doing("restore from"):
            return CheckpointFinder(self._storage, self._list_unless_fenced(), self._record)

    def branch_at(self, number: int) -> None:
        """In place of `latest`, prepare for a job that starts from another checkpoint, which has this number.

        The sinks are about to abort what they have not committed, so a checkpoint that they began to commit is given
        up. Nothing is pruned until the job has a checkpoint of its own.
        """
        with self._storage.doing("restore from"):
            listing, self._begun, self._next = self._list_unless_fenced(), None, max(self._next, number + 1)
            lineage = CheckpointFinder(self._storage, listing, self._record).lineage
            owed = [id for id in lineage[-1:] if listing.has(id, COMMITTING) and not listing.has(id, COMMITTED)]
            self._write_record([id for id in lineage if listing.was_written(id) and id not in owed])

    def hold(self) -> Checkpoint:
        """Return the checkpoint that has just been committed. Its state files are not pruned until its `release`."""
        assert self._written is not None
        self._held.add(checkpoint := Checkpoint(self._storage, *self._written, committed=True))
        return checkpoint

    def release(self, checkpoint: Checkpoint) -> None:
        """Any thread may call it."""
        self._held.discard(checkpoint)

    def uploader(self) -> StateUploader:
        return StateUploader(self._storage, self._run)

    def begin(self) -> int:
        """Return the number of a new checkpoint: from 1, and above any that the store has or that was begun before.

        Tasks may then upload their files. Nothing is pruned until the checkpoint has been written or given up.
        """
        self._begun, self._next = CheckpointId(self._next, self._run), self._next + 1
        return self._begun.number

    def write(self, header: Header, bolts: Mapping[str, BoltEntry]) -> None:
        """Write the manifest of the checkpoint that was begun. On return it is durable, and sinks may commit it.

        However this ends, the previous checkpoint is left whole.
        """
        id, self._begun = self._begun, None
        if id is None or header.number != id.number:
            raise EngineError(f"checkpoint {header.number} is written, but was not the last to be begun")
        write_in_doubt, self._write_in_doubt = self._write_in_doubt, True
        manifest = Manifest(self.job_id, datetime.now(UTC), header, bolts)
        with self._storage.writing(id.number):
            try:
                self._put(id.file(MANIFEST), [manifests.encode(manifest)])
            except OSError:
                self._discard(id)
                raise
            if header.has_output:
                self._put(id.file(COMMITTING), [])
            # Without this, a checkpoint whose files were all deleted would look like one that was never taken.
            self._write_record([*self._record.inherits[-self._keep :], id])
        self._files_of[id], self._written, self._write_in_doubt = manifest.files, (id, manifest), write_in_doubt

    def mark_committed(self, number: int) -> None:
        """Record durably that every sink has committed the checkpoint, and prune what is no longer needed."""
        ids = [id for id in self._files_of if id.number == number]
        if not ids:
            raise EngineError(f"checkpoint {number} is committed, but was neither written nor restored")
        with self._storage.doing(f"record the commit of checkpoint {number} in"):
            self._put(ids[0].file(COMMITTED), [])
        with self._storage.doing("prune old checkpoints in"):
            self._prune(self._list_unless_fenced())

    def close(self) -> None:
        """Let another run have the store. Any later write fails, even one that has begun on another thread.

        It does not wait for a put that has begun. If that put lands late, the next run's record leaves it out.
        """
        with self._closing:
            if not self._closed:
                self._closed = True
                if self._begun is not None:
                    self._discard(self._begun)
                with self._storage.doing("unlock"):
                    self._unlock()

    def _put(self, name: str, chunks: Sequence[Data]) -> None:
        self._check_open()
        self._storage.put(name, chunks)

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(f'The checkpoint store "{self._storage.label}" has been closed.')

    def _list_unless_fenced(self) -> StoreListing:
        """List the store, and fail unless this run still holds it."""
        listing, label = StoreListing(self._storage.list()), self._storage.label
        self._check_open()
        if any(run > self._run for run in listing.runs):
            raise CheckpointError(
                f'A newer run has taken over the checkpoint store "{label}", so this one stops. If they are different '
                "jobs, give each a folder of its own."
            )
        if listing.names.isdisjoint((self._run.fence, self._newest_record)):
            raise CheckpointError(f'The checkpoint store "{label}" was emptied or replaced while the job ran.')
        return listing

    def _write_record(self, lineage: Sequence[CheckpointId]) -> None:
        record = RunRecord(self._run, self._serial, self.job_id, lineage, self._next, self._keep)
        self._serial, self._write_in_doubt = self._serial + 1, True
        self._put(record.name, [record.encode()])
        self._list_unless_fenced()
        self._record, self._newest_record, self._write_in_doubt = record, record.name, False

    def _find_job_id(self, listing: StoreListing, record: RunRecord | None) -> str | None:
        """Prefer a manifest's job id to the run record's, since the sinks' pending commits were made under it."""
        if newest := CheckpointFinder(self._storage, listing, record).newest_readable():
            return newest.manifest.job_id
        return record.job_id if record else None

    def _prune(self, listing: StoreListing) -> None:
        lineage = listing.lineage(self._record)
        kept = lineage[-self._keep :]
        self._files_of = {id: self._files_of[id] if id in self._files_of else self._state_files(id) for id in kept}
        needed = {self._run.fence, self._record.name}
        needed.update(name for held in self._held.copy() for name in held.manifest.files)
        for id, files in self._files_of.items():
            needed.update(files, (id.file(kind) for kind in _MARKS))
        # Oldest first, and a mark after its manifest, so that a crash leaves no checkpoint that seems uncommitted.
        first = [name for id in lineage[: -self._keep] for name in map(id.file, _MARKS) if name in listing.names]
        for name in [*first, *sorted(listing.names.difference(needed, first), reverse=True)]:
            self._check_open()
            self._storage.delete(name)

    def _state_files(self, id: CheckpointId) -> Collection[str]:
        try:
            return manifests.load(self._storage, id).files
        except DamagedFileError as damage:
            _log.warning("%s is damaged: %s. A newer one is whole.", self._named(id), damage)
            return ()

    def _discard(self, id: CheckpointId) -> None:
        """A full disk must not stay full of a checkpoint that failed. Its files stay if its manifest has appeared."""
        if isinstance(self._storage, RemoteStorage):  # It does not fill up, and may be out of reach for long.
            return
        try:
            listing = StoreListing(self._storage.list())
            for name in () if listing.was_written(id) else listing.names:
                if name.startswith(id.file("")):
                    self._storage.delete(name)
        except (OSError, StreamError) as error:
            _log.warning("The files of the checkpoint that failed are left for the next run to remove: %s", error)

    def _named(self, id: CheckpointId) -> str:
        return f'Checkpoint {id.number} in "{self._storage.label}"'
