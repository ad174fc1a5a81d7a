"""The names of a store's files, and which checkpoints count by those names. It changes nothing.

A file with any other name is not ours, and is never touched.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from streamgpu.checkpoints import documents
from streamgpu.checkpoints.documents import DamagedFileError
from streamgpu.checkpoints.storage import TEMPORARY, Storage
from streamgpu.core.options import KEPT_CHECKPOINTS

MANIFEST = "json"
COMMITTING = "committing"
COMMITTED = "committed"
FENCE = "fence"

_COUNT = r"0|[1-9][0-9]*"
_RUN = rf"(?P<run>{_COUNT})-(?P<token>[0-9a-f]{{8}})"
_CHECKPOINT_FILE = re.compile(
    rf"checkpoint-(?P<number>[0-9]{{8}}|[1-9][0-9]{{8,}})-{_RUN}\.(?P<kind>json|committing|committed|[0-9-]+\.arrows)"
)
_RUN_FILE = re.compile(rf"run-{_RUN}\.(?:fence|(?P<serial>{_COUNT})\.json)")
_SAVEPOINT_MARK = re.compile(r"savepoint-[0-9a-f]{8}\.mark")


class RunId(NamedTuple):
    """The identity of one run of a job.

    A later run is greater. Two runs that start at the same instant differ by their tokens.
    """

    number: int
    token: str

    def __str__(self) -> str:
        return f"{self.number}-{self.token}"

    @property
    def fence(self) -> str:
        return f"run-{self}.{FENCE}"

    def record(self, serial: int) -> str:
        return f"run-{self}.{serial}.json"


class CheckpointId(NamedTuple):
    """The identity of a checkpoint.

    It includes the run, so that a fenced run cannot overwrite a file of its successor.
    """

    number: int
    run: RunId

    def __str__(self) -> str:
        return f"checkpoint-{self.number:08}-{self.run}"

    def file(self, kind: str) -> str:
        return f"{self}.{kind}"

    def state_file(self, subtask: int, index: int) -> str:
        return self.file(f"{subtask}-{index}.arrows")


def checkpoint_file(name: str) -> tuple[CheckpointId, str] | None:
    """Return whose file it is and its kind, if it is a checkpoint's."""
    match = _CHECKPOINT_FILE.fullmatch(name)
    if match is None:
        return None
    return CheckpointId(int(match["number"]), RunId(int(match["run"]), match["token"])), match["kind"]


def savepoint_mark(token: str) -> str:
    return f"savepoint-{token}.mark"


def run_file(name: str) -> tuple[RunId, int | None] | None:
    """Return whose file it is, and its serial number unless it is a fence, if it is a run's."""
    match = _RUN_FILE.fullmatch(name)
    if match is None:
        return None
    return RunId(int(match["run"]), match["token"]), None if match["serial"] is None else int(match["serial"])


@dataclass(frozen=True)
class RunRecord:
    """The checkpoints that a run has taken over or written. It is durable before sinks discard or commit anything.

    A manifest that it leaves out never counts again, since the output that it would commit is gone: one that was
    passed over as damaged, or one that lands late, from a fenced run or from a write that seemed to fail.
    """

    run: RunId
    serial: int
    job_id: str
    inherits: Sequence[CheckpointId]
    first_number: int
    """The run's own checkpoints count from this one on."""
    keep: int
    """How many of the newest checkpoints outlive a pruning."""

    @property
    def name(self) -> str:
        return self.run.record(self.serial)

    def encode(self) -> bytes:
        inherits = [id.file(MANIFEST) for id in self.inherits]
        body = {"job_id": self.job_id, "inherits": inherits, "first_number": self.first_number, "keep": self.keep}
        return documents.encode(body)

    def admits(self, id: CheckpointId) -> bool:
        # A later run has checkpoints only if its own record has been lost.
        return id in self.inherits or (id.run >= self.run and id.number >= self.first_number)


class StoreListing:
    """The store's files at one moment, grouped by checkpoint and by run."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names: set[str] = set()
        """Temporary files too."""
        self.kinds: dict[CheckpointId, set[str]] = {}
        self.runs: set[RunId] = set()
        self.is_savepoint = False
        self._records: list[tuple[RunId, int]] = []
        for name in names:
            final = name.removesuffix(TEMPORARY)
            if of_checkpoint := checkpoint_file(final):
                id, kind = of_checkpoint
                self.kinds.setdefault(id, set()).add(kind if name == final else TEMPORARY)
                self.runs.add(id.run)
            elif of_run := run_file(final):
                run, serial = of_run
                self.runs.add(run)
                if serial is not None and name == final:
                    self._records.append((run, serial))
            elif _SAVEPOINT_MARK.fullmatch(final):
                self.is_savepoint = True
            else:
                continue
            self.names.add(name)

    def has(self, id: CheckpointId, kind: str) -> bool:
        return kind in self.kinds.get(id, ())

    def was_written(self, id: CheckpointId) -> bool:
        """Whether the checkpoint's manifest has ever appeared. Its commit marks are written after the manifest."""
        return any(self.has(id, kind) for kind in (MANIFEST, COMMITTING, COMMITTED))

    def record(self, storage: Storage) -> tuple[RunRecord | None, list[str]]:
        """Return the newest record that can be read, and what is wrong with any newer."""
        damage: list[str] = []
        for run, serial in sorted(self._records, reverse=True):
            try:
                return _load_record(storage, run, serial), damage
            except DamagedFileError as error:
                damage.append(str(error))
        return None, damage

    def pass_over_torn(self, storage: Storage, record: RunRecord | None) -> None:
        """Take a manifest that cannot be read for one that has not appeared, unless something shows that it was whole.

        Azure makes a blob empty and fills it later, so a crash or a reader can come in between. Commit marks, and the
        record that names a checkpoint, are written only once its manifest is whole, and before any sink commits.
        """
        named = record.inherits if record else ()
        for id, kinds in () if self.is_savepoint else self.kinds.items():
            was_whole = id in named or COMMITTING in kinds or COMMITTED in kinds
            if MANIFEST in kinds and not was_whole and documents.is_torn(storage, id.file(MANIFEST)):
                kinds.remove(MANIFEST)

    def lineage(self, record: RunRecord | None) -> list[CheckpointId]:
        """Return the checkpoints that count, whole or not, with the newest last."""
        found = [id for id in self.kinds if self.was_written(id) and (record is None or record.admits(id))]
        # Pruning takes the oldest, so an inherited one that has gone with none left before it is no loss.
        oldest = min((id.number for id in found), default=0)
        vanished = [id for id in record.inherits if id.number > oldest] if record else []
        return sorted({*found, *vanished}, key=lambda id: (id.run, id.number))

    def unfinished(self, record: RunRecord | None) -> list[CheckpointId]:
        """Return those after the newest that counts, whose manifest has not appeared."""
        newest = max((id.number for id in self.lineage(record)), default=0)
        return sorted(id for id in self.kinds if id.number > newest and not self.was_written(id))


def _load_record(storage: Storage, run: RunId, serial: int) -> RunRecord:
    name = run.record(serial)
    body = documents.load(storage, name)
    try:
        inherits = [checkpoint_file(each) for each in body["inherits"]]
        if all(inherits):
            ids, keep = [each[0] for each in inherits if each], body.get("keep", KEPT_CHECKPOINTS)
            return RunRecord(run, serial, body["job_id"], ids, body["first_number"], keep)
    except (KeyError, TypeError):
        pass
    raise DamagedFileError(f"{name} is not a run's record")
