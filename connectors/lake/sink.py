"""The two-phase commit that the sinks of lake tables share."""

import contextlib
import functools
import json
import re
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import NamedTuple, TypeVar, get_args

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.columns.sizes import bounded_arrow
from streamgpu.connectors.files.output.names import RunStamp, made_from
from streamgpu.connectors.files.output.pending import pending_prefix
from streamgpu.connectors.files.sink import IfExists
from streamgpu.connectors.keyed import column_names, retractions
from streamgpu.connectors.lake.conversion import RowConverter, lake_schema, misfit
from streamgpu.connectors.lake.staging import PendingFolder
from streamgpu.connectors.lake.table import DELETED, MARKER_PREFIX, CommitConflict, LakeTable, StagedFile
from streamgpu.connectors.lake.writers import HELD_BYTES, ChangeFileWriter, DataFileWriter, StagingWriter
from streamgpu.core.bolt import Context
from streamgpu.core.connector import RunStart, SchedulingTraits
from streamgpu.core.errors import ConnectorError, TopologyError, TransientError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.retry import Backoff
from streamgpu.core.sink import Sink
from streamgpu.core.time import SECOND_US, Duration, parse_duration

_T = TypeVar("_T")
_RUN = re.compile(MARKER_PREFIX + r"([0-9a-f]{8})-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]+")
_TOKEN_BYTES = 8
_PARTITION_TYPES = pa.types.is_integer, pa.types.is_boolean, pa.types.is_date, pa.types.is_string


@dataclass(frozen=True)
class TableCommit:
    """What one task has prepared for a checkpoint."""

    run: str
    """The name of its marker, which no other task or run has."""
    number: int
    """The marker's value once it is committed. Each file of changes is a commit, and they count up to this."""
    pending: str
    files: list[StagedFile]
    key: list[str] | None
    """None unless the files are of changes."""
    replaces: bool
    """Whether the table's earlier rows have yet to be removed."""
    complete: bool
    alone: bool
    """Whether its task commits it. Otherwise task 0 commits what all the tasks prepared, together."""

    @property
    def is_due(self) -> bool:
        """A replacement waits for its first row, or for the end of the input."""
        return bool(self.files) or (self.replaces and self.complete)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() if self.files or self.replaces else b""

    @staticmethod
    def decode(prepared: bytes | None) -> "TableCommit | None":
        """A sink of another kind may have had this one's name, and what that prepared is no concern of a table."""
        if not (prepared and prepared.startswith(b'{"run": "' + MARKER_PREFIX.encode())):
            return None
        fields = json.loads(prepared)
        files = [StagedFile(file["name"], tuple(file["partition"])) for file in fields["files"]]
        return TableCommit(**fields | {"files": files})


class _EarlierRun(NamedTuple):
    """A run that has written to the table, as its marker describes it."""

    stamp: RunStamp
    checkpoint: int


class LakeSink(Sink):
    """A sink that stages Parquet files until a checkpoint is durable, and then commits them to a table.

    A subclass names its `format`, and opens the table.
    """

    format: str
    scheduling_traits = SchedulingTraits(holds_gil=False)

    def __init__(
        self, partition_by: str | Sequence[str], if_exists: IfExists, commit_every: Duration, retry_for: Duration
    ) -> None:
        if if_exists not in get_args(IfExists):
            raise mistake(f'if_exists={if_exists!r} must be "fail", "append" or "replace".')
        self._partition_by = column_names(partition_by, "partition_by")
        self._if_exists = if_exists
        self._commit_seconds = parse_duration(commit_every, "commit_every") / SECOND_US
        self.tick_every = timedelta(seconds=min(max(self._commit_seconds / 10, 0.001), 1))
        self._retry_us = parse_duration(retry_for, "retry_for")
        self._key: list[str] | None = None
        """None if it appends. Empty if it keeps the table's only row up to date."""
        if if_exists == "replace":
            self.parallel = False  # Another task's first rows could be committed sooner, and be removed with the old.

    @property
    def _upserts(self) -> bool:
        return self._key is not None

    @abstractmethod
    def _open_table(self, columns: pa.Schema) -> LakeTable:
        """Return the table, having made it with these columns if it is missing. It may raise CommitConflict."""

    def check(self, schema: pa.Schema) -> None:
        columns = self._columns(schema)
        for option, names in ("key", self._key or ()), ("partition_by", self._partition_by):
            for name in names:
                if name not in columns.names:
                    known = f"{suggest(name, columns.names)}They are {', '.join(columns.names)}."
                    raise mistake(f'its {option} has "{name}", which is no column. {known}')
        for field in map(columns.field, self._partition_by):
            if not any(test(field.type) for test in _PARTITION_TYPES):
                raise mistake(
                    f'partition_by takes strings, integers, booleans and dates, and column "{field.name}" is '
                    f"{field.type} in the table. For a timestamp, add a column with its date."
                )

    def open(self, ctx: Context) -> None:
        self._ctx, self._token = ctx, secrets.token_hex(_TOKEN_BYTES)
        self._stamp, self._number = RunStamp.of(None if self._upserts else ctx.job_id, ()), 0
        self._replaces = self._if_exists == "replace"
        self._bounded = self._complete = False
        self._writer: StagingWriter | None = None
        self._due: float | None = None
        """With no checkpoints, when the rows that have been written must be committed."""
        self._prepared: list[StagedFile] = []
        self._table = self._retrying(lambda: self._open_table(self._columns(ctx.schema)))
        with self._writing():
            # Listed only now, so that a run which has itself been fenced cannot remove a later one's folder.
            self._earlier = PendingFolder.all_of(self._table, pending_prefix(ctx)) if ctx.job_id else []
            self._folder = PendingFolder(self._table, pending_prefix(ctx) + self._token)
            self._folder.make()

    def before_first_write(self, start: RunStart) -> None:
        if self._ctx.task >= self._ctx.tasks:  # It is opened only to abort.
            return
        self._bounded = start.bounded
        # An upsert's marker does not count checkpoints, so it must not be taken for one of this job's that does.
        self._stamp = RunStamp.of(None if self._upserts else start.branch or self._ctx.job_id, start.origins())
        if start.checkpoint is not None or start.moved:
            last = TableCommit.decode(start.prepared)
            self._replaces &= last is not None and last.replaces and not last.is_due
        if not (self._upserts or self._replaces or start.moved or self._if_exists == "append"):
            with self._writing():
                self._table.refresh()
                self._refuse_repeats(start)
        self._writer = self._retrying(self._fit_table)

    def write(self, batch: pa.RecordBatch) -> None:
        writer = self._writer = self._writer or self._retrying(self._fit_table)
        for piece in bounded_arrow(batch, min(HELD_BYTES, self._ctx.buffer_bytes)):  # Dictionaries are undone.
            deleted = retractions(piece) if self._upserts else None
            columns, reasons = self._converter.convert(piece, deleted)
            rows = pa.RecordBatch.from_arrays(columns if deleted is None else [*columns, deleted], schema=self._staged)
            if reasons is not None:
                self._ctx.reject(piece.filter(reasons.is_valid()), reasons.drop_null())
                rows = rows.filter(reasons.is_null())
            if len(rows):
                with self._writing():
                    writer.write(rows)
        if self._due is None:
            self._due = time.monotonic() + self._commit_seconds

    def on_tick(self) -> None:
        """With no checkpoints, an input that ends is committed whole, and any other by the clock."""
        if self._ctx.job_id is None and not self._bounded and self._due is not None and time.monotonic() >= self._due:
            self.commit(self.prepare(0))

    def before_last_prepare(self, complete: bool) -> None:
        self._complete = complete
        if self._replaces and self._ctx.job_id is None and not complete and self._writer is not None:
            with self._writing():  # No later run could finish the replacement, so the table stays as it was.
                self._writer.discard()

    def prepare(self, checkpoint: int) -> bytes:
        with self._writing():
            self._prepared = self._writer.finish() if self._writer else []
        self._due, checkpointed = None, self._ctx.job_id is not None
        counted = self._number + max(len(self._prepared), 1)
        self._number = checkpoint if checkpointed and not self._upserts else counted
        run = MARKER_PREFIX + "-".join([*self._stamp, self._token])
        facts = self._key, self._replaces, self._complete, self._ctx.tasks == 1 or not checkpointed
        return TableCommit(run, self._number, self._folder.name, self._prepared, *facts).encode()

    def commit(self, prepared: bytes) -> None:
        if (commit := TableCommit.decode(prepared)) and commit.alone:
            self._commit([commit])
        self._prepared = []

    def after_commit(self, prepared: Sequence[bytes]) -> None:
        """Commit for several tasks at once, so that they do not conflict, and readers see a checkpoint whole."""
        self._commit([commit for commit in map(TableCommit.decode, prepared) if commit and not commit.alone])

    def abort(self) -> None:
        with self._writing():
            if self._writer is not None:
                self._writer.discard()
            self._folder.delete(file.name for file in self._prepared)
            while self._earlier:
                self._earlier.pop().remove()

    def close(self) -> None:
        """A file that was prepared stays, for a later commit."""
        try:
            with self._writing():
                if self._writer is not None:
                    self._writer.discard()
                self._folder.remove_if_empty()
        finally:
            self._table.close()
            for name in "_ctx", "_table", "_folder", "_earlier", "_writer":  # They cannot be copied.
                delattr(self, name)

    def _columns(self, stream: pa.Schema) -> pa.Schema:
        return lake_schema(
            pa.schema(field for field in stream if not (self._upserts and field.name == OP)), self.format
        )

    def _refuse_repeats(self, start: RunStart) -> None:
        """Raise if the table may have rows that this run would append again."""
        runs = [
            _EarlierRun(RunStamp(*match.groups()), number)
            for name, number in self._table.markers().items()
            if (match := _RUN.fullmatch(name))
        ]
        covered = {RunStamp.of(branch, ()).job: number for branch, number in start.ancestors.items()}
        if self._ctx.job_id is not None:
            covered[self._stamp.job] = start.checkpoint or 0
            # If this branch of the job has written here, the rest was judged then, or came later.
            runs = [run for run in runs if run.stamp.job == self._stamp.job] or runs
        if not runs or self._table.is_empty():
            return
        if any(run.checkpoint > covered.get(run.stamp.job, run.checkpoint) for run in runs):
            raise TopologyError(
                f"{self._table.label} has rows that this job wrote after the checkpoint that it starts from, and this "
                'run would write them again. Give the sink if_exists="append" to go on, once you have rolled the table '
                "back if you want each row once. Or choose another table."
            )
        if made_from([run for run in runs if run.stamp.job not in covered], start.origins()):
            raise TopologyError(
                f"{self._table.label} has an earlier run's output of the same input, and this run could write its rows "
                'again. Give the sink if_exists="replace" to replace the table\'s rows or if_exists="append" to add to '
                "them, or choose another table. If that run had a checkpoint folder, give the same one to resume it."
            )

    def _fit_table(self) -> StagingWriter:
        """Check the table against the stream, add the columns that it lacks, and return a writer for it."""
        table, ctx, columns = self._table, self._ctx, self._columns(self._ctx.schema)
        table.refresh()
        problem = table.unwritable(self._upserts or self._replaces) or misfit(list(columns), list(table.schema()))
        if self._partition_by not in ([], partitioned_by := table.partition_columns()):
            problem = f"is partitioned by {partitioned_by or 'nothing'}, and not by {self._partition_by}"
        elif lacking := [name for name in partitioned_by if name not in columns.names]:
            problem = f'is partitioned by "{lacking[0]}", which the stream lacks'
        if problem:
            raise TopologyError(f"{table.label} {problem}. Make the two agree, or choose another table.")
        if new := [field for field in columns if field.name not in table.schema().names]:
            table.add_columns(pa.schema(new))
        self._staged = table.schema()
        if self._upserts:  # A merge leaves the table's other columns as they are.
            self._staged = pa.schema(field for field in self._staged if field.name in columns.names)
        in_log = [] if table.stores_partition_columns else map(self._staged.field, partitioned_by)
        never_empty = [field.name for field in in_log if field.type == pa.string()]
        self._converter = RowConverter(ctx.schema, self._staged, self._key or (), never_empty)
        if self._key is None:
            return DataFileWriter(self._folder, self._token, ctx.buffer_bytes, table)
        self._staged = pa.schema([*((field.name, field.type) for field in self._staged), (DELETED, pa.bool_())])
        return ChangeFileWriter(self._folder, self._token, ctx.buffer_bytes, self._key)

    def _commit(self, commits: Sequence[TableCommit]) -> None:
        commits = [commit for commit in commits if commit.is_due]
        if appends := [commit for commit in commits if commit.key is None or not commit.files]:
            self._retrying(lambda: self._append(appends))
        for commit in commits:
            if commit.key is not None:
                for place in range(len(commit.files)):
                    self._retrying(functools.partial(self._upsert, commit, commit.key, place))
            if commit.pending == self._folder.name:
                self._replaces = False

    def _append(self, commits: Sequence[TableCommit]) -> None:
        self._table.refresh()
        owed = [commit for commit in commits if not self._is_committed(commit.run, commit.number)]
        files = [file for commit in owed for file in commit.files]
        if files or (owed and not self._table.is_empty()):
            for commit in owed:
                PendingFolder(self._table, commit.pending).publish(commit.files)
            self._table.append(files, {commit.run: commit.number for commit in owed}, owed[0].replaces)

    def _upsert(self, commit: TableCommit, key: Sequence[str], place: int) -> None:
        folder, file = PendingFolder(self._table, commit.pending), commit.files[place]
        number = commit.number - (len(commit.files) - 1 - place)
        self._table.refresh()
        if not self._is_committed(commit.run, number):
            self._table.upsert(folder.read(file), key, {commit.run: number}, commit.replaces and not place)
        folder.delete([file.name])

    def _is_committed(self, run: str, number: int) -> bool:
        return (marker := self._table.marker(run)) is not None and marker >= number

    def _retrying(self, attempt: Callable[[], _T]) -> _T:
        """Repeat an attempt that another writer has beaten. Each reads the table again, and looks for its marker."""
        backoff = None
        while True:
            try:
                with self._writing():
                    return attempt()
            except CommitConflict as conflict:
                backoff, what = backoff or Backoff(self._retry_us), f"a commit of {self!r}"
                if not backoff.may_retry():
                    raise TransientError(backoff.gave_up(what, str(conflict))) from conflict
                backoff.warn(what, str(conflict))
                time.sleep(backoff.wait_seconds)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConnectorError(f"{self!r} cannot write: {error}") from error
