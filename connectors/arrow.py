"""Any Arrow stream as a source, a batch at a time."""

import contextlib
import queue
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns.conform import conform
from streamgpu.columns.sizes import bounded_arrow
from streamgpu.columns.types import plain_schema
from streamgpu.core.connector import TopologyContext
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.core.spout import Partition, Position, Spout
from streamgpu.formats.arrow import rows_as_json
from streamgpu.formats.checksums import RowChecksums
from streamgpu.formats.table import stream_of

_BATCHES_AHEAD = 2
_CONVERTED_BYTES = 1 << 20
_WAIT_SECONDS = 0.05
_CLOSING_SECONDS = 1.0


class ArrowSpout(Spout):
    """An object with `__arrow_c_stream__`, or a function that returns one, as one bounded partition.

    Only a few batches are held at a time. To resume from a checkpoint it reads the stream again and passes over the
    rows that were read, so they must come in the same order.
    """

    bounded = True
    partitioned_by_key = True
    _checkpointed = True

    def __init__(self, source: Any) -> None:
        self._source = source
        self._spent = False
        self._is_function = callable(source) and not hasattr(source, "__arrow_c_stream__")
        reader = stream_of(source() if self._is_function else source, "ArrowSpout")
        if len(set(reader.schema.names)) < len(reader.schema):
            raise mistake(f"the stream has two columns of one name: {', '.join(reader.schema.names)}.")
        self.schema = plain_schema(reader.schema)
        self._once = not self._is_function and any(hasattr(source, name) for name in ("__next__", "read_next_batch"))
        if self._once:
            self._source = reader
        else:
            reader.close()  # DuckDB runs no other query while a result is open.

    def __getstate__(self) -> dict[str, Any]:
        if self._once:
            raise mistake("An ArrowSpout's reader cannot be sent to another process. Give a function that makes it.")
        return vars(self)

    def partitions(self) -> Sequence[str]:
        return ["0"]

    def open(self, partition: str, position: Position | None) -> Partition:
        if self._spent:
            raise ConnectorError("its Arrow stream can be read only once. Give ArrowSpout a function that makes it.")
        self._spent = self._once
        reader = self._source if self._once else stream_of(self._source() if self._is_function else self._source, "It")
        return _StreamPartition(reader, self.schema, position or {"rows": 0}, self._checkpointed)

    def set_topology_context(self, context: TopologyContext) -> None:
        self._checkpointed = context.checkpointed


def _conformed(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Convert a batch in bounded pieces, since undoing runs and views can multiply its size."""
    pieces = [batch] if batch.schema.types == schema.types else bounded_arrow(batch, _CONVERTED_BYTES)
    return (conform(piece, schema) for piece in pieces)


class _StreamPartition(Partition):
    """An Arrow stream, read by a thread. Its position is `{"rows": how many were read, "checksums": theirs}`."""

    def __init__(self, reader: pa.RecordBatchReader, schema: pa.Schema, position: Position, checkpointed: bool) -> None:
        self._start = position
        self._rows: int = position["rows"]
        self._checkpointed = checkpointed
        self._checksums = RowChecksums()
        """The thread adds the rows that it passes over, before it hands any to `poll`, which adds the rest."""
        self._rest: pa.RecordBatch | None = None
        self._ended = False
        self._arrived: queue.Queue[pa.RecordBatch | BaseException | None] = queue.Queue(_BATCHES_AHEAD)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._fetch, args=(reader, schema), name="streamgpu-arrow", daemon=True)
        self._thread.start()

    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        if self._rest is None:
            try:
                self._rest = self._arrived.get_nowait()
            except queue.Empty:
                return None
        if isinstance(self._rest, BaseException):
            raise self._rest
        if self._rest is None:
            self._ended = True
            return None
        rows = max(1, len(self._rest) * max_bytes // max(1, self._rest.nbytes))
        batch, self._rest = self._rest[:rows], self._rest[rows:] if rows < len(self._rest) else None
        self._rows += len(batch)
        if self._checkpointed:
            self._checksums.add(batch)
        return batch

    def position(self) -> Position:
        if self._rows == self._start["rows"]:
            return self._start
        return {"rows": self._rows, "checksums": self._checksums.by_column() if self._checkpointed else {}}

    def finished(self) -> bool:
        return self._ended

    def caught_up(self) -> bool:
        return False

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)  # A stream cannot be interrupted while it makes a batch.

    def _fetch(self, reader: pa.RecordBatchReader, schema: pa.Schema) -> None:
        try:
            with reader:
                for batch in self._unread(piece for each in reader if len(each) for piece in _conformed(each, schema)):
                    if not self._hand_over(batch):
                        return
        except (pa.ArrowException, OSError) as error:
            self._hand_over(ConnectorError(f"Its Arrow stream failed: {error}"))
        except BaseException as error:
            self._hand_over(error)
        else:
            self._hand_over(None)

    def _unread(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        left = self._start["rows"]
        for batch in batches:
            if left:
                self._checksums.add(batch[:left])
            if 0 < left <= len(batch) and not self._is_as_read(batch[left - 1 : left]):
                break
            if left < len(batch):
                yield batch[left:]
            left = max(0, left - len(batch))
        if left:
            raise ConnectorError(
                f"Cannot resume: the Arrow stream does not start with the {self._start['rows']:,} rows that were read "
                "of it before. It must give the same rows in the same order, as a query with ORDER BY does."
            )

    def _is_as_read(self, last_row: pa.RecordBatch) -> bool:
        if "checksums" in self._start:
            return self._checksums.difference_from(self._start["checksums"]) is None
        # An older checkpoint has only a checksum of the last row's JSON, with null for a float that is not finite.
        text = rows_as_json(last_row, np.array([0]))[0].as_py()
        return self._start["last"] in (zlib.crc32(text), zlib.crc32(re.sub(rb'"(NaN|-?Infinity)"', b"null", text)))

    def _hand_over(self, item: pa.RecordBatch | BaseException | None) -> bool:
        while not self._closing.is_set():
            with contextlib.suppress(queue.Full):
                self._arrived.put(item, timeout=_WAIT_SECONDS)
                return True
        return False
