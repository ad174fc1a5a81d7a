"""Writes a task's state to the store: the runs that are new, and which rows of the others have been deleted."""

import itertools
import logging
from collections.abc import Collection, Generator, Iterator, Sequence

import pyarrow as pa

from streamgpu.checkpoints.documents import crc32
from streamgpu.checkpoints.listing import CheckpointId, RunId, StoreListing
from streamgpu.checkpoints.model import DELETIONS, PartEntry, RunEntry, StateFile
from streamgpu.checkpoints.reader import damage_in
from streamgpu.checkpoints.storage import Storage
from streamgpu.core.errors import CheckpointError
from streamgpu.state.store.store import RunVersion, Version
from streamgpu.state.store.table import StateTable

_RECHECKED_BYTES = 1 << 20
"""A reused file of N times this size is read back and checked once in about N checkpoints."""
_log = logging.getLogger("streamgpu")


class StateUploader:
    """A task's access to the store, which can be pickled.

    It only adds files, under names that no other task, attempt or run has. They count for nothing until the coordinator
    lists them in a manifest. So a task that has been given up for lost can do no harm, and its files are pruned.
    """

    def __init__(self, storage: Storage, run: RunId, *, is_for_savepoint: bool = False) -> None:
        self._storage = storage
        self._run = run
        self.is_for_savepoint = is_for_savepoint
        """If so, the folder has no earlier files to refer to."""

    def check_reach(self, who: str) -> None:
        """Raise CheckpointError unless this process sees the store, as shown by a file of this run."""
        with self._storage.doing(f"read, from {who},"):
            if self._run not in StoreListing(self._storage.list()).runs:
                raise CheckpointError(
                    f'The checkpoint store "{self._storage.label}" cannot be seen from {who}. On a cluster it must be '
                    "on a file system that every node mounts at the same path, or a URI such as s3://bucket/folder."
                )

    def upload(
        self, version: Version, number: int, subtask: int, task: int, key_groups: int
    ) -> Generator[None, None, dict[str, PartEntry]]:
        """Write what the store lacks of these tables, pausing after each file. Return their part of the manifest."""
        names = (CheckpointId(number, self._run).state_file(subtask, index) for index in itertools.count())
        parts = {}
        with self._storage.writing(number):
            aging = () if self.is_for_savepoint else self._storage.aging()
        for name, (table, versions) in version.items():
            for run in (each.run for each in versions):
                if not self._is_reusable(run.file, number, aging):
                    run.check()
                    run.file = self._put(next(names), run.data, run.crc32, number)
                    yield
            deletions = self._put_deletions(table, versions, number, names, aging)
            runs = [
                RunEntry(
                    task,
                    each.live_rows,
                    each.run.groups(key_groups),
                    each.run.file,
                    deletions if each.deletions else None,
                )
                for each in versions
            ]
            parts[name] = PartEntry(table.spec.schema, table.spec.keys, runs)
        return parts

    def _put_deletions(
        self,
        table: StateTable,
        versions: Sequence[RunVersion],
        number: int,
        names: Iterator[str],
        aging: Collection[str],
    ) -> StateFile | None:
        masks = {each.run.file.name: each.deletions for each in versions if each.deletions}
        written, file = table.deletions_file or ({}, None)
        if not masks:
            file = None
        elif masks != written or not self._is_reusable(file, number, aging):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, DELETIONS, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
                writer.write_batch(pa.record_batch([list(masks), list(masks.values())], DELETIONS))
            data = sink.getvalue()
            file = self._put(next(names), data, crc32([data]), number)
        table.deletions_file = masks, file
        return file

    def _put(self, name: str, data: pa.Buffer, checksum: int, number: int) -> StateFile:
        with self._storage.doing("write a savepoint to") if self.is_for_savepoint else self._storage.writing(number):
            self._storage.put(name, [memoryview(data)])
        return StateFile(name, data.size, checksum)

    def _is_reusable(self, file: StateFile | None, number: int, aging: Collection[str]) -> bool:
        """Large files are read back in turns, and only measured in between."""
        if file is None or self.is_for_savepoint or file.name in aging:
            return False
        read_back = (number + file.crc32) % (file.size // _RECHECKED_BYTES + 1) == 0
        with self._storage.writing(number):
            damage = damage_in(self._storage, file, only_size=not read_back)
        if damage:
            _log.warning('In the checkpoint store "%s", %s. Its rows are written again.', self._storage.label, damage)
        return damage is None
