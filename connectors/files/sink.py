"""The sink that writes files."""

import contextlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, BinaryIO

import pyarrow as pa

from streamgpu.connectors.files.paths import check_format, local_path
from streamgpu.connectors.files.pending import UNPUBLISHED, fence, pending_prefix, publish, remove_if_empty, sync_folder
from streamgpu.connectors.files.writers import EXTENSIONS, Writer, check_schema, make_writer
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.time import SECOND_US, Duration, parse_duration

_NUMBERED = re.compile(r"part-(\d{10})-")
_SLICES_PER_FILE = 8
_TICKS_PER_AGE = 10


@dataclass
class _OpenFile:
    name: str
    file: BinaryIO
    writer: Writer
    deadline: float


class FileSink(Sink):
    """Writes JSON lines, CSV or Parquet files into `folder`. A file appears whole or not at all.

    A file is closed when it reaches about `max_file_bytes`, when its first row is `max_file_age` old, and at the end.
    With checkpoints it is also closed at each one, and appears when that is complete, so each row is written once.
    """

    _own_thread = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: str = "parquet",
        max_file_bytes: int = 128 << 20,
        max_file_age: Duration = "1m",
    ) -> None:
        self._folder = local_path(folder, "folder")
        check_format(format)
        if type(max_file_bytes) is not int or max_file_bytes <= 0:
            raise mistake(f"max_file_bytes={max_file_bytes!r} must be a whole number of bytes, more than zero.")
        age_us = parse_duration(max_file_age, "max_file_age")
        self.tick_every = timedelta(microseconds=min(max(age_us // _TICKS_PER_AGE, 1_000), SECOND_US))
        self._format = format
        self._max_file_bytes = max_file_bytes
        self._max_age_seconds = age_us / SECOND_US
        self._current: _OpenFile | None = None
        self._pending = ""
        self._holds_back = False
        self._number = 0
        self._closed: list[str] = []
        """The files that wait for the next checkpoint."""
        self._prepared: list[str] = []
        self._earlier: list[str] = []
        """The pending folders of this job's earlier runs."""

    def __repr__(self) -> str:
        return f"FileSink({self._folder!r}, format={self._format!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be opened in another working directory."""
        return vars(self) | {"_folder": os.path.join(os.getcwd(), self._folder)}

    def check(self, schema: pa.Schema) -> None:
        if not schema.names:
            raise mistake("A FileSink needs at least one column to write.")
        check_schema(self._format, schema)

    def open(self, ctx: Context) -> None:
        self._schema = ctx.schema
        self._holds_back = ctx.job_id is not None
        self._closed, self._prepared = [], []
        # Numbers carry on from the folder's last, and the token keeps apart writers that run at the same time.
        self._token = secrets.token_hex(6)
        prefix = pending_prefix(ctx)
        with self._writing():
            with contextlib.suppress(FileExistsError):  # Something that is not a folder: listing it says so.
                os.makedirs(self._folder)
                sync_folder(os.path.dirname(os.path.abspath(self._folder)))
            names = os.listdir(self._folder)
            self._number = _last_number(names)
            # Listed only now, so that a run which has itself been fenced cannot remove a later one's folder.
            self._earlier = [name for name in names if self._holds_back and name.startswith(prefix)]
            self._pending = prefix + self._token
            os.mkdir(self._path(self._pending))
            if self._holds_back:
                sync_folder(self._folder)

    def write(self, batch: pa.RecordBatch) -> None:
        slices = 1 + batch.nbytes * _SLICES_PER_FILE // self._max_file_bytes
        step = max(1, batch.num_rows // slices)
        with self._writing():
            for start in range(0, batch.num_rows, step):
                current = self._current or self._start()
                current.writer.write(batch.slice(start, step))
                if current.file.tell() >= self._max_file_bytes:
                    self._roll()
        self.on_tick()

    def on_tick(self) -> None:
        if self._current is not None and time.monotonic() >= self._current.deadline:
            self._roll()

    def prepare(self, checkpoint: int) -> bytes:
        self._finish()
        if not self._closed:
            return b""
        with self._writing():
            sync_folder(self._path(self._pending))
        self._prepared, self._closed = self._closed, []
        return json.dumps({"pending": self._pending, "files": self._prepared}).encode()

    def commit(self, prepared: bytes) -> None:
        if prepared:
            files = json.loads(prepared)
            self._number = max(self._number, _last_number(files["files"]))  # They may be an earlier run's.
            with self._writing():
                publish(self._folder, files["pending"], files["files"])
            self._prepared = []

    def abort(self) -> None:
        if self._holds_back:
            self._closed, self._prepared = self._closed + self._prepared, []
        self._discard()
        with self._writing():
            while self._earlier:
                fence(self._folder, self._earlier.pop())

    def close(self) -> None:
        """A file that was prepared stays, for a later commit."""
        self._discard()
        pending, self._pending = self._pending, ""
        if pending:
            with self._writing():
                remove_if_empty(self._path(pending))

    def _start(self) -> _OpenFile:
        self._number += 1
        name = f"part-{self._number:010d}-{self._token}{EXTENSIONS[self._format]}"
        with contextlib.ExitStack() as undo:
            file = open(self._path(self._pending, name + UNPUBLISHED), "xb")  # noqa: SIM115
            undo.callback(os.remove, file.name)
            undo.enter_context(file)
            writer = make_writer(self._format, file, self._schema, self._max_file_bytes)
            undo.pop_all()
        self._current = _OpenFile(name, file, writer, time.monotonic() + self._max_age_seconds)
        return self._current

    def _roll(self) -> None:
        self._finish()
        if not self._holds_back:
            self.commit(self.prepare(0))

    def _finish(self) -> None:
        """Make the open file whole and durable, if there is one."""
        if (current := self._current) is not None:
            with self._writing():
                current.writer.finish()
                current.file.flush()
                os.fsync(current.file.fileno())
                current.file.close()
            self._current = None
            self._closed.append(current.name)

    def _discard(self) -> None:
        """Remove what has not been prepared."""
        current, self._current = self._current, None
        if current is not None:
            # Closing flushes, which fails again on a full disk. These bytes are not wanted.
            with contextlib.suppress(OSError):
                current.writer.discard()
            with contextlib.suppress(OSError):
                current.file.close()
            self._closed.append(current.name)
        while self._closed:
            with self._writing(), contextlib.suppress(FileNotFoundError):
                os.remove(self._path(self._pending, self._closed.pop() + UNPUBLISHED))

    def _path(self, *names: str) -> str:
        return os.path.join(self._folder, *names)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = error.strerror or error
            if isinstance(error, FileNotFoundError) and self._holds_back:
                why = f'"{self._pending}" is gone. It was removed, or a later run of this job has taken over'
            raise ConnectorError(f'Cannot write to folder "{self._folder}": {why}.') from error


def _last_number(names: Iterable[str]) -> int:
    return max((int(match[1]) for match in map(_NUMBERED.match, names) if match), default=0)
