"""The in-memory spouts and sinks that stand in for a topology's own, and the data that outlives a crash."""

import bisect
import copy
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pyarrow as pa

from streamgpu.columns.conform import conform
from streamgpu.core.bolt import Context
from streamgpu.core.connector import SchedulingTraits
from streamgpu.core.errors import BoltError, EngineError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Partition, Position, Spout
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.arrow import decode_arrow
from streamgpu.formats.base import Chunk, Decoded, Decoder, DecodingSpout, Rows
from streamgpu.formats.encoded import JsonMessageDecoder
from streamgpu.formats.messages import Messages

Records: TypeAlias = pa.RecordBatch | pa.BinaryArray
"""Rows, or the bytes of one JSON record each."""


@dataclass
class Log:
    """The records that have been pushed to one partition. They outlive a crash."""

    pieces: list[Records] = field(default_factory=list)
    bounds: list[int] = field(default_factory=lambda: [0])

    def __len__(self) -> int:
        return self.bounds[-1]

    def append(self, records: Records) -> None:
        if len(records):
            self.pieces.append(records)
            self.bounds.append(len(self) + len(records))

    def read(self, first: int, max_bytes: int) -> Records:
        """Return records from `first` on, up to the end of the piece that it is in."""
        index = bisect.bisect_right(self.bounds, first) - 1
        piece = self.pieces[index]
        return piece.slice(first - self.bounds[index], max(1, max_bytes * len(piece) // max(1, piece.nbytes)))


def as_records(rows: Any, spout: Spout, who: str) -> Records:
    """Check what was given to `Harness.push`."""
    schema = spout.schema
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, bytes) for row in rows):
        if not isinstance(spout, DecodingSpout):
            raise mistake(f"{who} is given rows, not bytes. Only a spout of files or of Kafka decodes them.")
        if spout.changelog is not None:
            raise mistake(f'{who} is given its changes as rows with an "_op", and not as the bytes of events.')
        return pa.array(rows, pa.binary())
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        for name in (name for row in rows for name in row if name not in schema.names):
            near = suggest(str(name), schema.names)
            raise mistake(f'{who} has no column "{name}". {near}Its columns are {", ".join(schema.names)}.')
        rows = {name: [row.get(name) for row in rows] for name in schema.names}
    if not isinstance(rows, pa.RecordBatch | pa.Table | Mapping):
        raise mistake(f"push() takes a list of dicts, a list of bytes, a dict of columns or a table, not {rows!r:.80}.")
    try:
        return conform(rows, schema)
    except BoltError as error:
        raise mistake(f"push() to {who} {str(error).partition(' Declare ')[0]}") from None


class LogSpout(Spout):
    """A stand-in for a user's own spout. It is unbounded, since more may be pushed."""

    def __init__(self, schema: pa.Schema, logs: Mapping[str, Log]) -> None:
        self.schema = schema
        self._logs = logs

    def partitions(self) -> Sequence[str]:
        return list(self._logs)

    def open(self, partition: str, position: Position | None) -> Partition:
        return _Cursor(self, partition, self._logs[partition], position or 0)

    def serve(self, records: Records, partition: str, first: int) -> pa.RecordBatch | Chunk:
        return _fitted(records, self.schema)


class DecodingLogSpout(LogSpout, DecodingSpout):
    """A stand-in for a spout of files or of Kafka, which takes bytes too."""

    scheduling_traits = SchedulingTraits(replayable=True)

    def serve(self, records: Records, partition: str, first: int) -> Chunk:
        fitted = _fitted(records, self.schema) if isinstance(records, pa.RecordBatch) else records
        return _Pushed(fitted, partition, first, records.nbytes)

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        return _PushedDecoder(wanted)


class _Cursor(Partition):
    """A reader of one log."""

    def __init__(self, spout: LogSpout, name: str, log: Log, position: int) -> None:
        self._spout = spout
        self._name = name
        self._log = log
        self._position = position

    def poll(self, max_bytes: int) -> pa.RecordBatch | Chunk | None:
        if not self.lag():
            return None
        first, records = self._position, self._log.read(self._position, max_bytes)
        self._position += len(records)
        return self._spout.serve(records, self._name, first)

    def position(self) -> Position:
        return self._position

    def lag(self) -> int:
        return len(self._log) - self._position


@dataclass(slots=True)
class _Pushed(Chunk):
    """A chunk of pushed records."""

    records: Records
    partition: str
    first: int
    nbytes: int


class _PushedDecoder(Decoder):
    """A decoder of pushed rows, or of pushed JSON."""

    name = "decode what was pushed"
    on_device = False

    def __init__(self, wanted: pa.Schema) -> None:
        self._wanted = wanted

    def decode(self, chunk: _Pushed, stream: DeviceStream) -> Decoded:
        def origins(rows: Rows, ahead: int) -> pa.Array:
            return pa.array([f"partition {chunk.partition}, row {chunk.first + row + 1}" for row in rows], pa.string())

        if isinstance(chunk.records, pa.RecordBatch):
            return replace(decode_arrow(chunk.records, self._wanted, chunk.partition), origins=origins)
        messages = Messages.of(chunk.records.to_pylist())
        values = JsonMessageDecoder(self._wanted).decode(messages, stream)
        return values.as_chunk(len(messages), messages.payloads, origins, maskable=True)


def _fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A restored topology may have other columns than were pushed. Those that are missing are null."""
    if batch.schema.equals(schema):
        return batch
    names = batch.schema.names
    return conform({f.name: batch[f.name] if f.name in names else pa.nulls(len(batch), f.type) for f in schema}, schema)


@dataclass
class TaskOutput:
    """The uncommitted output of one task number. As with Kafka, only its latest commit can be repeated."""

    written: list[pa.RecordBatch] = field(default_factory=list)
    prepared: dict[bytes, list[pa.RecordBatch]] = field(default_factory=dict)
    latest: bytes | None = None


@dataclass
class Destination:
    """An output, which outlives a crash."""

    committed: list[pa.RecordBatch] = field(default_factory=list)
    tasks: dict[int, TaskOutput] = field(default_factory=lambda: defaultdict(TaskOutput))
    tokens: "itertools.count[int]" = field(default_factory=itertools.count)


class TransactionalSink(Sink):
    """A stand-in for a user's sink, in one run."""

    def __init__(self, destination: Destination, schema: pa.Schema, parallel: bool) -> None:
        self._connection = [destination]
        """Shared with its copies, so that `sever` reaches them all."""
        self.schema = schema
        self.parallel = parallel
        self._task = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "TransactionalSink":
        return copy.copy(self)

    @property
    def _destination(self) -> Destination:
        return self._connection[0]

    @property
    def _output(self) -> TaskOutput:
        return self._destination.tasks[self._task]

    def table(self, committed: bool) -> pa.Table:
        batches = list(self._destination.committed)
        for output in () if committed else self._destination.tasks.values():
            batches += itertools.chain(*output.prepared.values(), output.written)
        # An earlier topology may have written other columns.
        return pa.concat_tables([self.schema.empty_table(), *map(pa.table, batches)], promote_options="permissive")

    def sever(self) -> None:
        """Disconnect from the destination, so that a killed run can no longer change it."""
        self._connection[0] = Destination()

    def open(self, ctx: Context) -> None:
        self._task = ctx.task

    def write(self, batch: pa.RecordBatch) -> None:
        self._output.written.append(batch)

    def prepare(self, checkpoint: int) -> bytes:
        if not (output := self._output).written:
            return b""
        token = b"%d" % next(self._destination.tokens)
        output.prepared[token], output.written = output.written, []
        return token

    def commit(self, prepared: bytes) -> None:
        if prepared in (b"", (output := self._output).latest):
            return
        if prepared not in output.prepared:
            raise EngineError("was asked to commit what had been aborted, or has had another commit since.")
        self._destination.committed += output.prepared.pop(prepared)
        output.latest = prepared

    def abort(self) -> None:
        for task in [self._task] if self.parallel else list(self._destination.tasks):
            self._destination.tasks.pop(task, None)
