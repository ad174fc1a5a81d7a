"""The sink that writes files."""

import contextlib
import errno
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import BinaryIO

import pyarrow as pa

from streamgpu.connectors.files.paths import check_format, local_path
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

    def __repr__(self) -> str:
        return f"FileSink({self._folder!r}, format={self._format!r})"

    def check(self, schema: pa.Schema) -> None:
        if not schema.names:
            raise mistake("A FileSink needs at least one column to write.")
        check_schema(self._format, schema)

    def open(self, ctx: Context) -> None:
        self._schema = ctx.schema
        # Numbers carry on from the folder's last, and the token keeps apart writers that run at the same time.
        self._token = secrets.token_hex(6)
        with self._writing():
            with contextlib.suppress(FileExistsError):  # Something that is not a folder: listing it says so.
                os.makedirs(self._folder)
            numbers = (int(match[1]) for match in map(_NUMBERED.match, os.listdir(self._folder)) if match)
            self._number = max(numbers, default=0)
            # A hidden folder, since DuckDB's `*` matches hidden files.
            self._pending = f".pending-{self._token}"
            os.mkdir(self._path(self._pending))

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
        return json.dumps({"pending": self._pending, "files": self._finish()}).encode()

    def commit(self, prepared: bytes) -> None:
        files = json.loads(prepared)
        self._publish(files["pending"], files["files"])

    def abort(self) -> None:
        current, self._current = self._current, None
        if current is None:
            return
        # Closing flushes, which fails again on a full disk. These bytes are not wanted.
        with contextlib.suppress(OSError):
            current.writer.discard()
        with contextlib.suppress(OSError):
            current.file.close()
        with self._writing(), contextlib.suppress(FileNotFoundError):
            os.remove(self._path(self._pending, current.name))

    def close(self) -> None:
        self.abort()
        pending, self._pending = self._pending, ""
        if pending:
            with self._writing():
                try:
                    os.rmdir(self._path(pending))
                except OSError as error:  # A file that was prepared stays, for a later commit.
                    if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                        raise

    def _start(self) -> _OpenFile:
        self._number += 1
        name = f"part-{self._number:010d}-{self._token}{EXTENSIONS[self._format]}"
        with contextlib.ExitStack() as undo:
            file = open(self._path(self._pending, name), "xb")  # noqa: SIM115
            undo.callback(os.remove, file.name)
            undo.enter_context(file)
            writer = make_writer(self._format, file, self._schema, self._max_file_bytes)
            undo.pop_all()
        self._current = _OpenFile(name, file, writer, time.monotonic() + self._max_age_seconds)
        return self._current

    def _roll(self) -> None:
        self._publish(self._pending, self._finish())

    def _finish(self) -> list[str]:
        """Make the open file whole and durable, and return its name, if there is one."""
        current = self._current
        if current is None:
            return []
        with self._writing():
            current.writer.finish()
            current.file.flush()
            os.fsync(current.file.fileno())
            current.file.close()
            _sync_folder(self._path(self._pending))
        self._current = None
        return [current.name]

    def _publish(self, pending: str, names: list[str]) -> None:
        with self._writing():
            for name in names:
                if not os.path.exists(self._path(name)):
                    os.rename(self._path(pending, name), self._path(name))
                _sync_folder(self._folder)

    def _path(self, *names: str) -> str:
        return os.path.join(self._folder, *names)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConnectorError(f'Cannot write to folder "{self._folder}": {error.strerror or error}.') from error


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
