"""Finds a checkpoint in a store or a savepoint, and checks its files. It takes no lock and changes nothing."""

import logging
from collections.abc import Sequence

from streamgpu.checkpoints import manifest as manifests
from streamgpu.checkpoints.documents import DamagedFileError
from streamgpu.checkpoints.listing import COMMITTED, COMMITTING, MANIFEST, CheckpointId, RunRecord, StoreListing
from streamgpu.checkpoints.reader import Checkpoint, damage_in
from streamgpu.checkpoints.storage import Storage
from streamgpu.core.errors import CheckpointError

_log = logging.getLogger("streamgpu")


class CheckpointFinder:
    """The checkpoints that a store or a savepoint has at one moment. A running job may prune them at any time."""

    def __init__(self, storage: Storage, listing: StoreListing, record: RunRecord | None) -> None:
        self.storage, self.listing = storage, listing
        listing.pass_over_torn(storage, record)
        self.lineage: Sequence[CheckpointId] = listing.lineage(record)
        """The checkpoints that count, whole or not, with the newest last."""

    @staticmethod
    def of(storage: Storage) -> "CheckpointFinder":
        with storage.doing("read"):
            while True:
                listing = StoreListing(storage.list())
                record, damage = listing.record(storage)
                # A record that a running job has just replaced is not damaged.
                if not damage or StoreListing(storage.list()).names.issuperset(listing.names):
                    return CheckpointFinder(storage, listing, record)

    def has_pruned(self, id: CheckpointId) -> bool:
        kept = [each.number for each in self.lineage if self.listing.has(each, MANIFEST)]
        return bool(kept) and id.number < kept[0]

    def finder(self) -> "CheckpointFinder":
        """Look again."""
        return self.of(self.storage)

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint, or an earlier one in place of a damaged one if no commit began after it."""
        found: list[str] = []
        for id in reversed(self.lineage):
            try:
                checkpoint = self._load(id, checks_files=True)
            except DamagedFileError as damage:
                found.append(f"{self.named(id)} is damaged: {damage}.")
                if id == self.lineage[0] or self.listing.has(id, COMMITTING) or not self.listing.was_written(id):
                    raise CheckpointError("\n".join([*found, self._advice(id)])) from None
                continue
            for each in found:
                _log.warning("%s No sink had begun to commit it, so checkpoint %d is used.", each, id.number)
            return checkpoint
        return None

    def newest_readable(self) -> Checkpoint | None:
        """Return the newest checkpoint whose manifest can be read. Its state files are not checked."""
        for id in reversed(self.lineage):
            try:
                return self._load(id, checks_files=False)
            except DamagedFileError:
                continue  # `latest` names it.
        return None

    def is_whole(self, id: CheckpointId) -> bool:
        try:
            self._load(id, checks_files=True)
        except DamagedFileError:
            return False
        return True

    def numbered(self, number: int | None, *, checks_files: bool = True) -> Checkpoint:
        """Return the checkpoint of this number, or with None the newest, and never another in its place."""
        ids = [id for id in self.lineage if number in (None, id.number)]
        if not ids:
            raise CheckpointError(self._absence(number))
        try:
            return self._load(ids[-1], checks_files)
        except DamagedFileError as damage:
            raise CheckpointError(
                f"{self.named(ids[-1])} is damaged: {damage}. Put the file back from a copy, or choose another "
                "checkpoint or savepoint."
            ) from None

    def named(self, id: CheckpointId) -> str:
        label = self.storage.label
        return f'Savepoint "{label}"' if self.listing.is_savepoint else f'Checkpoint {id.number} in "{label}"'

    def _load(self, id: CheckpointId, checks_files: bool) -> Checkpoint:
        with self.storage.doing("read"):
            manifest = manifests.load(self.storage, id)
            for file in manifest.files.values() if checks_files else ():
                if fault := damage_in(self.storage, file):
                    raise DamagedFileError(fault)
        return Checkpoint(self.storage, id, manifest, self.listing.is_savepoint or self.listing.has(id, COMMITTED))

    def _absence(self, number: int | None) -> str:
        label = self.storage.label
        if self.lineage:
            kept = ", ".join(str(id.number) for id in self.lineage)
            return f'"{label}" has no checkpoint {number}. It has {kept}. keep_checkpoints= says how many stay.'
        if self.listing.is_savepoint:
            return f'Savepoint "{label}" was never finished, so it cannot be used.'
        if self.listing.names:
            return f'The checkpoint store "{label}" has no checkpoint yet.'
        return f'There is no savepoint or checkpoint store at "{label}".'

    def _advice(self, id: CheckpointId) -> str:
        ways = (
            "Put the file back from a copy, or give restore_from= a savepoint. With neither, start afresh with a new "
            "checkpoint folder and new outputs."
        )
        if id == self.lineage[0]:
            return f"There is no earlier checkpoint to go back to. {ways}"
        before = self.lineage[self.lineage.index(id) - 1].number
        ways += f" To go back all the same, and accept repeated rows, run with restore_from={before}."
        if not self.listing.was_written(id):
            return f"Sinks may have committed it, so going back to the one before could repeat their output. {ways}"
        return f"Sinks have begun to commit it, so going back to the one before would repeat their output. {ways}"
