"""What a job has written, and the transactional sink that writes it."""

import itertools
from dataclasses import dataclass, field

import pyarrow as pa

from streamgpu.core.errors import EngineError
from streamgpu.core.sink import Sink


@dataclass
class Destination:
    """All of an output that outlives a crash. It is as strict as Kafka: only the latest commit can be repeated."""

    committed: list[pa.RecordBatch] = field(default_factory=list)
    prepared: dict[bytes, list[pa.RecordBatch]] = field(default_factory=dict)
    latest: bytes | None = None
    tokens: "itertools.count[int]" = field(default_factory=itertools.count)


class TransactionalSink(Sink):
    """Stands in for a user's sink, in one run."""

    def __init__(self, destination: Destination, schema: pa.Schema) -> None:
        self._destination = destination
        self.schema = schema
        self._written: list[pa.RecordBatch] = []

    def table(self, committed: bool) -> pa.Table:
        pending = [] if committed else [*itertools.chain(*self._destination.prepared.values()), *self._written]
        tables = [pa.table(batch) for batch in (*self._destination.committed, *pending)]
        # An earlier topology may have written other columns.
        return pa.concat_tables([self.schema.empty_table(), *tables], promote_options="permissive")

    def sever(self) -> None:
        """Keep whatever the run does from now on from the destination."""
        self._destination = Destination()

    def write(self, batch: pa.RecordBatch) -> None:
        self._written.append(batch)

    def prepare(self, checkpoint: int) -> bytes:
        if not self._written:
            return b""
        token = b"%d" % next(self._destination.tokens)
        self._destination.prepared[token], self._written = self._written, []
        return token

    def commit(self, prepared: bytes) -> None:
        destination = self._destination
        if prepared in (b"", destination.latest):
            return
        if prepared not in destination.prepared:
            raise EngineError("was asked to commit what had been aborted, or has had another commit since.")
        destination.committed += destination.prepared.pop(prepared)
        destination.latest = prepared

    def abort(self) -> None:
        self._written = []
        self._destination.prepared.clear()
        self._destination.latest = None
