"""The sink that writes files."""

import contextlib
import copy
import functools
import logging
import math
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, BinaryIO, Literal, get_args

import pyarrow as pa

from streamgpu.columns.sizes import plain_bytes
from streamgpu.connectors.files.formats import check_format
from streamgpu.connectors.files.hive import FolderLayout, PartitionUnit
from streamgpu.connectors.files.output.names import (
    TOKEN_BYTES,
    OutputFile,
    RunStamp,
    file_name,
    made_from,
    output_files,
)
from streamgpu.connectors.files.output.pending import FileCommit, Folder, LocalFolder, pending_prefix
from streamgpu.connectors.files.output.writers import (
    EXTENSIONS,
    FileWriter,
    OutputFormat,
    TextStyle,
    check_schema,
    make_writer,
)
from streamgpu.connectors.files.paths import local_path
from streamgpu.core.bolt import Context
from streamgpu.core.connector import InputOrigin, RunStart, SchedulingTraits
from streamgpu.core.errors import ConnectorError, TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.object_store import StoreAddress
from streamgpu.core.sink import Sink
from streamgpu.core.time import SECOND_US, Duration, parse_duration
from streamgpu.expr.arguments import check
from streamgpu.formats.options import JsonStyle, check_json_style

IfExists = Literal["fail", "append", "replace"]

MAX_OPEN_FILES = 32
HELD_BYTES = 32 << 20
"""How much waits to be sorted into partitions. The more there is, the fewer files many partitions make."""
_HELD_BATCHES = 4096
_LARGEST_COPY_BYTES = 4 << 30
"""S3 copies no object of more than 5 GiB in one request."""
_SLICES_PER_FILE = 8
_TICKS_PER_AGE = 10
_log = logging.getLogger("streamgpu")


@dataclass
class _OpenFile:
    """An output file that is being written, and the time by which it must be closed."""

    name: str
    file: BinaryIO
    writer: FileWriter
    deadline: float


class FileSink(Sink):
    """A sink of JSON lines, CSV or Parquet files in `folder`, local or at "s3://". A file appears whole or not at all.

    A file is closed when it reaches about `max_file_bytes`, when its first row is `max_file_age` old, and at the end.
    With checkpoints it is also closed at each one, and appears when that is complete, so each row is written once.

    `if_exists` is for a folder that has an earlier run's output, which this run's checkpoint does not account for.
    "fail" refuses to run if that output may be of the same input. "append" writes beside it. "replace" deletes it once
    the new output is complete. Files that no FileSink wrote are left alone.

    Rows go into a subfolder for each `partition_unit` of the column `partition_time`, and for each value of the columns
    `partition_by`. With `escape_formulas`, CSV text that a spreadsheet would run gets a ' before it. With
    `header=False` a CSV file has no line of names. `json_style` can spell times and maps as Flink does. An S3 that is
    out of reach is retried for `retry_for`.

    Each task writes files of its own.
    """

    parallel = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: OutputFormat = "parquet",
        if_exists: IfExists = "fail",
        partition_by: str | Sequence[str] = (),
        partition_time: str | None = None,
        partition_unit: PartitionUnit = "day",
        max_file_bytes: int = 128 << 20,
        max_file_age: Duration = "1m",
        escape_formulas: bool = True,
        header: bool = True,
        json_style: JsonStyle = "default",
        retry_for: Duration = "1m",
    ) -> None:
        self._place = _place(folder)
        self.scheduling_traits = SchedulingTraits(blocking=isinstance(self._place, StoreAddress), holds_gil=False)
        check_format(format, EXTENSIONS)
        if if_exists not in get_args(IfExists):
            raise mistake(f'if_exists={if_exists!r} must be "fail", "append" or "replace".')
        if type(max_file_bytes) is not int or max_file_bytes <= 0:
            raise mistake(f"max_file_bytes={max_file_bytes!r} must be a whole number of bytes, more than zero.")
        if isinstance(self._place, StoreAddress) and max_file_bytes > _LARGEST_COPY_BYTES:
            raise mistake(f"max_file_bytes={max_file_bytes!r} must be at most 4 GiB on S3.")
        age_us = parse_duration(max_file_age, "max_file_age")
        self.tick_every = timedelta(microseconds=min(max(age_us // _TICKS_PER_AGE, 1_000), SECOND_US))
        self._format = format
        self._if_exists = if_exists
        self._layout = FolderLayout(partition_by, partition_time, partition_unit)
        self._max_file_bytes = max_file_bytes
        self._max_age_seconds = age_us / SECOND_US
        check_json_style(json_style, format == "json")
        self._style = TextStyle(escape_formulas, check("header", header, bool), json_style)
        self._retry_us = parse_duration(retry_for, "retry_for")
        self._pending = ""
        self._holds_back = False
        self._number = 0
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._held_deadline = 0.0
        self._open: dict[str, _OpenFile] = {}
        """By partition, from the one that has gone longest without a row."""
        self._closed: list[str] = []
        """The files that wait for the next checkpoint."""
        self._prepared: list[str] = []
        self._earlier: list[str] = []
        """The pending folders of this job's earlier runs."""
        self._deferred = FileCommit()
        """What the next commit owes: the files that are held back, and the output that they are to replace."""
        self._inherited: list[str] = []
        """The pending folders of earlier runs that have some of those files."""

    def __repr__(self) -> str:
        return f"FileSink({self._label!r}, format={self._format!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be opened in another working directory."""
        place = self._place if isinstance(self._place, StoreAddress) else os.path.join(os.getcwd(), self._place)
        return {name: value for name, value in vars(self).items() if name != "_folder"} | {"_place": place}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FileSink":
        """A copy in this process keeps the folder as the user spelled it, for messages."""
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo), _place=self._place)
        return twin

    def check(self, schema: pa.Schema) -> None:
        if not schema.names:
            raise mistake("A FileSink needs at least one column to write.")
        check_schema(self._format, schema)
        self._layout.check(schema)

    def open(self, ctx: Context) -> None:
        self._buffer_bytes = ctx.buffer_bytes
        self._schema = self._layout.stored(ctx.schema)
        self._holds_back = ctx.job_id is not None
        self._job_id, self._task, self._tasks = ctx.job_id, ctx.task, ctx.tasks
        self._closed, self._prepared, self._inherited, self._deferred = [], [], [], FileCommit()
        self._stamp, self._after = RunStamp.of(ctx.job_id, ()), 0
        self._bounded = self._complete = False
        # Numbers carry on from the folder's last, and the token keeps apart writers that run at the same time.
        self._token = secrets.token_hex(TOKEN_BYTES)
        prefix = pending_prefix(ctx)
        with self._writing():
            self._folder = self._make_folder(prefix + self._token)
            names = self._folder.open()
        self._pending = self._folder.pending
        self._number = _last_number(names)
        # Listed only now, so that a run which has itself been fenced cannot remove a later one's folder.
        self._earlier = [name for name in names if self._holds_back and name.startswith(prefix)]

    def write(self, batch: pa.RecordBatch) -> None:
        deadline = time.monotonic() + self._max_age_seconds
        if not self._layout:
            self._write("", batch, deadline)
        else:
            self._held_deadline = self._held_deadline if self._held else deadline
            self._held.append(batch)
            self._held_bytes += max(batch.get_total_buffer_size(), plain_bytes(batch))
            if self._held_bytes >= min(HELD_BYTES, self._buffer_bytes) or len(self._held) >= _HELD_BATCHES:
                self._write_held()
        self.on_tick()

    def on_tick(self) -> None:
        now = time.monotonic()
        if self._held and now >= self._held_deadline:
            self._write_held()
        for partition in [partition for partition, each in self._open.items() if now >= each.deadline]:
            self._finish(partition)
        if self._closed and not self._holds_back:
            self.commit(prepared := self._seal())
            self.after_commit([prepared])

    def prepare(self, checkpoint: int) -> bytes:
        self._write_held()
        for partition in list(self._open):
            self._finish(partition)
        self._after = checkpoint
        return self._seal()

    def commit(self, prepared: bytes) -> None:
        if not prepared:
            return
        commit = FileCommit.decode(prepared)
        self._count_past(commit)
        if not commit.deferred:
            with self._writing():
                self._folder.publish(commit.files)
        self._prepared, self._deferred = [], commit if commit.deferred else FileCommit()

    def after_commit(self, prepared: Sequence[bytes]) -> None:
        """Delete the output that is replaced. Every task has published by now, so a crash in between loses nothing."""
        commits = map(FileCommit.decode, prepared)
        if tokens := {token for commit in commits if not commit.deferred for token in commit.replaces}:
            with self._writing():
                self._folder.delete([file.name for file in self._output() if file.token in tokens])

    def abort(self) -> None:
        if self._holds_back:
            self._closed, self._prepared = self._closed + self._prepared, []
        else:
            self._give_up_replacing()
        self._discard()
        with self._writing():
            while self._earlier:
                self._folder.fence(self._earlier.pop())

    def close(self) -> None:
        """A file that was prepared stays, for a later commit."""
        self._discard()
        pending, self._pending = self._pending, ""
        if pending:
            with self._writing():
                self._folder.close()
                for spent in () if self._deferred.files else self._inherited:
                    self._folder.fence(spent)

    def before_first_write(self, start: RunStart) -> None:
        commits = {self._task: FileCommit.decode(start.prepared)}
        commits |= {task: FileCommit.decode(prepared) for task, prepared in start.other_tasks.items()}
        held_back = {task: commit for task, commit in commits.items() if commit.deferred}
        # An earlier run's folder stays while a file is held back in it, whichever task is to publish that.
        self._earlier = [name for name in self._earlier if not any(name in each.files for each in held_back.values())]
        if self._task >= self._tasks:  # It is opened only to abort.
            return
        origins = start.origins()
        self._stamp = RunStamp.of(start.branch or self._job_id, origins)
        self._after, self._bounded = start.checkpoint or 0, start.bounded
        for commit in commits.values():
            self._count_past(commit)
        self._take_over(held_back)
        if (own := commits[self._task]).replaces and not own.deferred and self._bounded and self._holds_back:
            self._earlier += own.files  # They are spent, and some may be of tasks that no checkpoint lists any more.
        judges = self._if_exists != "append" and not start.moved
        if judges or (start.moved and self._layout):
            with self._writing():
                files = self._output()
            self._number = max([self._number, *(file.number for file in files)])
            if judges:
                self._judge_earlier_output(files, start, origins)

    def before_last_prepare(self, complete: bool) -> None:
        self._complete = complete
        if self._deferred.replaces and not (complete or self._holds_back):
            _log.warning(
                'The run was cut short, so "%s" keeps its earlier output and gets none of the new.', self._label
            )
            self._give_up_replacing()
            self._discard()

    def _local_example(self) -> tuple[str, list[str]] | None:
        """Return a local folder, and the names within it of a typical file's partitions and of that file."""
        if isinstance(self._place, StoreAddress):
            return None
        name = file_name(1, secrets.token_hex(TOKEN_BYTES), RunStamp.of(None, ()), 0, EXTENSIONS[self._format])
        return self._place, [*self._layout.folder_prefixes, name]

    def _take_over(self, held_back: Mapping[int, FileCommit]) -> None:
        """Go on with a replacement. Task 0 also takes the files of the tasks that no longer exist."""
        files: dict[str, list[str]] = {}
        for task, commit in held_back.items():
            if self._task == (task if task < self._tasks else 0):
                files |= commit.files
        with self._writing():
            self._folder.check(files)
        tokens = {token for commit in held_back.values() for token in commit.replaces if self._if_exists != "append"}
        self._deferred, self._inherited = FileCommit(files, sorted(tokens)), list(files)

    def _judge_earlier_output(self, files: list[OutputFile], start: RunStart, origins: Sequence[InputOrigin]) -> None:
        """Refuse the output that the checkpoint does not account for, or note that it is to be replaced."""
        if start.checkpoint is None:
            doomed, foreign = (files, []) if self._if_exists == "replace" else ([], files)
        else:
            # The job's files are newer than its checkpoint after restore_from, or if the store is an older copy.
            covered = {RunStamp.of(branch, ()).job: number for branch, number in start.ancestors.items()}
            tokens, jobs = set(self._deferred.replaces), {file.stamp and file.stamp.job for file in files}
            foreign = [file for file in files if not (file.stamp and file.stamp.job in (self._stamp.job, *covered))]
            if start.prepared is not None and (tokens or None in jobs):
                foreign = []
            if start.prepared is not None and self._stamp.job in jobs:
                foreign, covered = [], {}  # The sink has written here, so the rest was judged then, or came later.
            covered[self._stamp.job] = start.checkpoint
            later = {file for file in files if file.stamp and file.after >= covered.get(file.stamp.job, math.inf)}
            doomed = [file for file in files if file.token in tokens or file in later]
        if self._if_exists == "replace" and not (refused := made_from(foreign, origins)):
            self._deferred = replace(self._deferred, replaces=sorted({file.token for file in doomed}))
        elif self._if_exists == "replace":
            raise self._refusal(
                refused,
                "This job has read part of its input already, so its output from now on cannot replace them. Give "
                'if_exists="append", or delete them, or choose another folder.',
            )
        elif refused := doomed + made_from(foreign, origins):
            note = "If that run had a checkpoint folder, give the same one to resume it."
            if doomed and start.ancestors:
                note = '"replace" keeps the files from before the checkpoint that was restored.'
            raise self._refusal(
                refused,
                'This run could write their rows again. Give the FileSink if_exists="replace" to replace them or '
                f'if_exists="append" to add to them, or delete them, or choose another folder. {note}',
            )

    def _refusal(self, files: Sequence[OutputFile], advice: str) -> TopologyError:
        count = f"{len(files):,} file{'s' * (len(files) > 1)}"
        first = min(file.name for file in files)
        return TopologyError(
            f'folder "{self._label}" has an earlier run\'s output: {count}, such as "{first}". {advice}'
        )

    def _output(self) -> list[OutputFile]:
        return list(output_files(self._folder.published()))

    def _count_past(self, commit: FileCommit) -> None:
        """Its files may be an earlier run's."""
        self._number = max([self._number, *map(_last_number, commit.files.values())])

    def _give_up_replacing(self) -> None:
        """For a run with no checkpoints, whose files no later run can use."""
        self._closed += self._deferred.files.get(self._pending, [])
        self._deferred = FileCommit()

    @property
    def _label(self) -> str:
        return self._place.label if isinstance(self._place, StoreAddress) else self._place

    @functools.cached_property
    def _folder(self) -> Folder:
        """Until it is opened, it has no pending folder of its own, but can commit."""
        return self._make_folder("")

    def _make_folder(self, pending: str) -> Folder:
        if not isinstance(self._place, StoreAddress):
            return LocalFolder(self._place, pending, self._holds_back)
        from streamgpu.connectors.files.output.bucket import BucketFolder

        return BucketFolder(self._place, pending, self._holds_back, self._retry_us)

    def _write_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for partition, rows in self._layout.split(held) if held else ():
            self._write(partition, rows, self._held_deadline)
            if partition in self._open:
                with self._writing():
                    self._open[partition].writer.flush()

    def _write(self, partition: str, batch: pa.RecordBatch, deadline: float) -> None:
        slices = 1 + batch.nbytes * _SLICES_PER_FILE // self._max_file_bytes
        step = max(1, batch.num_rows // slices)
        with self._writing():
            for start in range(0, batch.num_rows, step):
                current = self._open.pop(partition) if partition in self._open else self._start(partition, deadline)
                self._open[partition] = current
                current.writer.write(batch.slice(start, step))
                if current.file.tell() >= self._max_file_bytes:
                    self._finish(partition)

    def _start(self, partition: str, deadline: float) -> _OpenFile:
        if len(self._open) >= MAX_OPEN_FILES:
            self._finish(next(iter(self._open)))
        self._number += 1
        extension = EXTENSIONS[self._format]
        name = os.path.join(partition, file_name(self._number, self._token, self._stamp, self._after, extension))
        with contextlib.ExitStack() as undo:
            file = self._folder.create(name)
            undo.callback(self._folder.remove, [name])
            undo.enter_context(file)
            held_bytes = min(self._max_file_bytes, self._buffer_bytes)
            writer = make_writer(self._format, file, self._schema, held_bytes, self._style)
            undo.pop_all()
        return _OpenFile(name, file, writer, deadline)

    def _finish(self, partition: str) -> None:
        """Make an open file whole and durable."""
        current = self._open[partition]
        with self._writing():
            current.writer.finish()
            self._folder.keep(current.name, current.file)
            current.file.close()
        del self._open[partition]
        self._closed.append(current.name)

    def _seal(self) -> bytes:
        if self._closed:
            with self._writing():
                self._folder.seal(self._closed)
        self._prepared, self._closed = self._closed, []
        files, replaces = self._deferred.with_files(self._pending, self._prepared), self._deferred.replaces
        # A job that has no end cannot wait for it, so its first files replace the old output.
        ready = self._complete or (bool(files) and not self._bounded)
        return FileCommit(files, replaces, deferred=bool(replaces) and not ready).encode()

    def _discard(self) -> None:
        """Remove what has not been prepared."""
        self._held, self._held_bytes = [], 0
        while self._open:
            current = self._open.popitem()[1]
            # Closing flushes, which fails again on a full disk. These bytes are not wanted.
            with contextlib.suppress(OSError):
                current.writer.discard()
            with contextlib.suppress(OSError):
                current.file.close()
            self._closed.append(current.name)
        names, self._closed = self._closed, []
        if names:
            with self._writing():
                self._folder.remove(names)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = error.strerror or error
            if isinstance(error, FileNotFoundError) and self._pending:
                why = f'"{self._pending}" is gone. It was removed'
                why += ", or a later run of this job has taken over" * self._holds_back
            raise ConnectorError(f'Cannot write to folder "{self._label}": {why}.') from error


def _place(folder: Any) -> str | StoreAddress:
    if not (isinstance(folder, str) and folder.startswith("s3://")):
        return local_path(folder, "folder", "a local path or an s3:// address")
    try:
        return StoreAddress(folder)
    except ValueError as error:
        raise mistake(f"The folder's {error}") from None


def _last_number(names: Iterable[str]) -> int:
    return max((file.number for file in output_files(names)), default=0)
